# mypy: disable-error-code="override"
"""Creates and locks a run's directory, and writes its run.json and config.yaml."""

import errno
import json
import os
import re
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout
from pytorch_lightning import Callback, Trainer

from lzapp.callbacks import slurm
from lzapp.callbacks.csv_logger import ResumableCSVLogger
from lzapp.callbacks.signals import has_interrupted_validation
from lzapp.checkpoint_io import LoadedCheckpoint, get_run_id, move_to_backup, open_atomic
from lzapp.configs.nested import dump_yaml, read_yaml
from lzapp.errors import LzappError, require
from lzapp.lightning_modules.validation import AgentModule

METADATA_FILE = "run.json"
LOCK_FILE = ".lock"
LEASE_FILE = ".lease"
FLOCK_UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
LEASE_SECONDS = 15.0  # without a heartbeat, after which a lease counts as abandoned


def _acquire_lock(directory: Path) -> BaseFileLock:
    """Return the acquired lock of `directory`: flock, or a lease where that is unsupported.

    Raises:
        Timeout: If a running process holds it.
    """
    lock: BaseFileLock = FileLock(directory / LOCK_FILE, timeout=0, fallback_to_soft=False)
    try:
        lock.acquire()
    except OSError as error:
        if error.errno not in FLOCK_UNSUPPORTED:
            raise
        # A killed process on another host leaves its lease behind until it expires.
        timeout = 1.5 * LEASE_SECONDS
        lock = SoftFileLease(directory / LEASE_FILE, lease_duration=LEASE_SECONDS, timeout=timeout)
        lock.acquire()
    return lock


@dataclass(frozen=True)
class RunMetadata:
    """The content of run.json, which identifies the run that a directory belongs to."""

    run: str  # the run id, also stored in its checkpoints and replay files
    seed: int
    started: float  # Unix time
    job: str | None  # the key of the SLURM job and command that last ran it
    restarts: int  # that job's restart count at the time

    @classmethod
    def from_directory(cls, directory: Path) -> Self | None:
        """Read run.json in `directory`. Return None if it is missing or invalid."""
        try:
            return cls(**json.loads((directory / METADATA_FILE).read_bytes()))
        except (OSError, ValueError, TypeError):
            return None


def find_requeued_directory(root: Path, job_key: str | None) -> tuple[Path, RunMetadata] | None:
    """Return the oldest directory in `root` that this job wrote before its latest requeue.

    A directory that the job has resumed since then does not count. None if there is none.
    """
    restart_count = slurm.get_restart_count()
    if not (job_key and restart_count):
        return None
    candidates = []
    for directory in root.glob("*/"):
        metadata = RunMetadata.from_directory(directory)
        if metadata and metadata.job == job_key and metadata.restarts < restart_count:
            candidates.append((directory, metadata))
    return min(candidates, key=lambda candidate: candidate[1].started, default=None)


def is_in_run_directory(saved: LoadedCheckpoint) -> bool:
    """Return whether the files beside `saved` belong to the run that wrote it."""
    directory = saved.path.parent
    if (directory / METADATA_FILE).exists():
        metadata = RunMetadata.from_directory(directory)
        return metadata is not None and metadata.run == get_run_id(saved.checkpoint)
    try:  # without run.json, config.yaml must match the checkpoint
        config = read_yaml(directory / "config.yaml")
        return {"ckpt_path", "checkpoint_every"} <= config.keys() and (
            config["seed_everything"] == saved.config["seed_everything"]
            and config["data"]["env"] == saved.config["data"]["env"]
        )
    except (LzappError, KeyError, TypeError):
        return False


class RunDirectory(Callback):
    """The directory of a run. Only rank 0 writes to it.

    Args:
        config: The content of config.yaml.
        root_directory: The parent of a new directory.
        existing_directory: The directory to continue in, or None to create one in `setup`.
        resumed_checkpoint: The checkpoint that the run resumes from, if any.
        job_key: The result of `slurm.get_job_key`.

    Attributes:
        path: The directory. It is unset until it has been locked or `setup` has run.
        reuses_directory: Whether the run continues in the directory of `resumed_checkpoint`.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        root_directory: Path,
        existing_directory: Path | None,
        resumed_checkpoint: LoadedCheckpoint | None,
        job_key: str | None,
    ) -> None:
        self.config = config
        self.root_directory = root_directory
        self.existing_directory = existing_directory
        self.resumed_checkpoint = resumed_checkpoint
        self.job_key = job_key
        self.csv_logger = ResumableCSVLogger()
        self.path: Path
        self.reuses_directory = False
        self.run_id = secrets.token_hex(8)
        if resumed_checkpoint and existing_directory == resumed_checkpoint.path.parent:
            self.reuses_directory = True
            self.run_id = get_run_id(resumed_checkpoint.checkpoint)
        self._lock: BaseFileLock | None = None
        self._was_created = False
        self._is_config_written = False

    @contextmanager
    def hold_lock(self, trainer: Trainer) -> Iterator[None]:
        """Hold the directory's lock, which the operating system releases if the process dies.

        On exit, a new directory is removed if the run failed before it wrote anything.

        Raises:
            LzappError: If another process holds the lock, or has replaced the resumed checkpoint.
        """
        try:
            if self.existing_directory and trainer.is_global_zero:
                self._lock_directory(self.existing_directory)
                if self.resumed_checkpoint and self.reuses_directory:
                    require(
                        not self.resumed_checkpoint.is_replaced(),
                        f"Another process has just saved to {self.path}. Try again.",
                    )
            yield
        finally:
            if self._lock:
                self._lock.release()
            if self._was_created and set(os.listdir(self.path)) <= {METADATA_FILE, LOCK_FILE}:
                for name in (METADATA_FILE, LOCK_FILE):
                    (self.path / name).unlink(missing_ok=True)
                self.path.rmdir()

    def _lock_directory(self, path: Path) -> None:
        self.path = path
        hint = "To branch from it, give another --trainer.default_root_dir."
        try:
            self._lock = _acquire_lock(path)
        except Timeout as error:
            raise LzappError(f"{path} is in use by a run that is still going. {hint}") from error
        except OSError as error:
            raise LzappError(f"Cannot write to {path}: {error.strerror}. {hint}") from error

    def write_metadata(self) -> None:
        """Write run.json, keeping the start time of an existing one."""
        previous = RunMetadata.from_directory(self.path)
        metadata = RunMetadata(
            run=self.run_id,
            seed=self.config["seed_everything"],
            started=previous.started if previous else time.time(),
            job=self.job_key,
            restarts=slurm.get_restart_count(),
        )
        with open_atomic(self.path / METADATA_FILE, "w") as file:
            json.dump(asdict(metadata), file)

    def setup(self, trainer: Trainer, pl_module: AgentModule, stage: str) -> None:
        """Create the directory if it is new, and broadcast its path and the run id."""
        path_and_id = None
        if trainer.is_global_zero:
            if not self.existing_directory:
                self._lock_directory(self._create_directory(stage))
                self._was_created = True
            self.write_metadata()
            path_and_id = (self.path, self.run_id)
        self.path, self.run_id = trainer.strategy.broadcast(path_and_id)  # type: ignore[misc]
        self.csv_logger.path = self.path / "metrics.csv"
        pl_module.data.run_id = self.run_id
        resumed = self.resumed_checkpoint
        if trainer.is_global_zero and resumed and is_in_run_directory(resumed):
            self._continue_metrics(resumed)

    def _create_directory(self, stage: str) -> Path:
        suffix = "-validate" if stage == "validate" else ""
        if run_name := self.config["name"]:  # sanitised to one path component on any system
            name = re.sub(r"^\.|[^\w.,=+-]+", "_", run_name)[:60] + suffix
        else:
            data = self.config["data"]
            name = re.sub(r"[^\w-]+", "_", str(data["env"] or data["dataset"]))[-40:]
            name += suffix + time.strftime("-%Y%m%d-%H%M%S")
        root = self.root_directory
        if root.is_relative_to(Path.cwd()):
            root = root.relative_to(Path.cwd())
        path = root / name
        attempt = 1
        while True:
            try:
                path.mkdir(parents=True)
                return path
            except OSError as error:
                if not path.exists():
                    raise LzappError(f"Cannot create a run directory in {root}: {error}") from error
            attempt += 1
            path = root / f"{name}-{attempt}"

    def _continue_metrics(self, resumed: LoadedCheckpoint) -> None:
        path = resumed.path.with_name("metrics.csv")
        try:
            self.csv_logger.load_previous_rows(path, resumed.checkpoint["global_step"])
            if has_interrupted_validation(resumed.checkpoint):
                self.csv_logger.drop_last_validation()
        except LzappError:
            if self.reuses_directory:
                move_to_backup(path, "is not as lzapp wrote it")

    def write_config(self, trainer: Trainer) -> None:
        """Write config.yaml and metrics.csv for this process's settings, on the first call only."""
        if trainer.is_global_zero and not self._is_config_written:
            with open_atomic(self.path / "config.yaml", "w") as file:
                file.write(dump_yaml(dict(self.config)))
            self.csv_logger.rewrite_file()
        self._is_config_written = True

    def on_save_checkpoint(self, *_: object) -> None:
        """Raise LzappError if another process has taken the lease, as after a long suspension."""
        compromise = getattr(self._lock, "compromise", None)
        require(
            not compromise or compromise.reason == "refresh-failed",
            f"Another process has taken over {self.path}, so this run stops without saving.",
        )

    def on_train_start(self, trainer: Trainer, *_: object) -> None:
        """Write config.yaml to a new directory. A reused one keeps it until last.ckpt is saved."""
        if not self.reuses_directory:
            self.write_config(trainer)

    def on_validation_start(self, trainer: Trainer, *_: object) -> None:
        """Write config.yaml for `lzapp validate`."""
        if trainer.state.fn == "validate":
            self.write_config(trainer)
