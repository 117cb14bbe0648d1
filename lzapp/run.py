"""Builds and executes one run of `fit` or `validate` from parsed options."""

import functools
import itertools
import logging
import math
import os
import re
import secrets
import shlex
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Trainer, seed_everything
from pytorch_lightning.accelerators import CUDAAccelerator
from pytorch_lightning.callbacks import ProgressBar
from pytorch_lightning.plugins import CheckpointIO
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from rich.text import Text

from lzapp.callbacks import slurm
from lzapp.callbacks.broken_pipe import ignore_broken_pipe
from lzapp.callbacks.checkpoints import AtomicCheckpointIO, CheckpointCallback, find_task_changes
from lzapp.callbacks.diagnosis import DiagnosisCallback
from lzapp.callbacks.model_selection import ModelSelectionCallback
from lzapp.callbacks.progress import ProgressCallback, console, create_score_table
from lzapp.callbacks.run_directory import RunDirectory, find_requeued_directory, is_in_run_directory
from lzapp.callbacks.signals import (
    SignalExit,
    SignalHandler,
    has_interrupted_validation,
    validate_before_training,
)
from lzapp.callbacks.warm_start import WarmStartCallback
from lzapp.checkpoint_io import LoadedCheckpoint
from lzapp.configs.data_settings import ImportPurpose, to_builtin_types
from lzapp.configs.import_policy import get_required_import_options
from lzapp.configs.migration import FORMAT_VERSION
from lzapp.datamodules.datamodule import SelfPlayDataModule
from lzapp.datamodules.evaluation import format_number
from lzapp.datamodules.schedule import UpdateSchedule
from lzapp.errors import LzappError, disable_warning_errors, require
from lzapp.kernels.execution.devices import find_cuda_incompatibility
from lzapp.kernels.execution.fallbacks import report_fallback
from lzapp.kernels.execution.threads import shut_down_search_threads
from lzapp.lightning_modules.module import PlanningModule
from lzapp.lightning_modules.trainer_checks import require_supported_trainer
from lzapp.lightning_modules.validation import Validation
from lzapp.loading import is_team_file, load, read_saved_config
from lzapp.run_config import (
    PERSISTENT_TRAINER_OPTIONS,
    Config,
    merge_checkpoint_config,
    merge_warm_start_config,
)

TRAINER_DEFAULTS: Config = {
    "default_root_dir": "runs",
    "devices": 1,
    "max_epochs": -1,
    "check_val_every_n_epoch": None,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
    "use_distributed_sampler": False,
}
SUPPRESSED_WARNINGS = (
    "You're resuming from a checkpoint that ended before",  # TrainingLoop resumes mid-epoch
    "The number of training batches",
    "The loaded checkpoint was produced with Lightning",  # lzapp checks its format version
    "Be aware that when using `ckpt_path`",
    "LightningCLI's args parameter",
    "The `srun` command is available",
    ".*isinstance.treespec, LeafSpec.",
    ".*pkg_resources is deprecated",
)
# PyTorch raises a plain RuntimeError when a CPU allocation fails.
ALLOCATION_FAILURE_PATTERN = re.compile(
    r"DefaultCPUAllocator: |Storage size calculation overflowed"
)
LOG_LEVELS = {
    "pytorch_lightning": logging.WARNING,
    "lightning_fabric": logging.WARNING,
    "pytorch_lightning.profilers": logging.INFO,  # these two log only if the user enables them
    "pytorch_lightning.callbacks.model_summary": logging.INFO,
}


@contextmanager
def translate_errors() -> Iterator[None]:
    """Suppress irrelevant warnings and logs, and convert user-fixable errors to `LzappError`."""
    with disable_warning_errors(), ignore_broken_pipe(), ExitStack() as exit_stack:
        for name, level in LOG_LEVELS.items():
            logger = logging.getLogger(name)
            exit_stack.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
        for message in SUPPRESSED_WARNINGS:
            warnings.filterwarnings("ignore", message)
        print_once = functools.cache(_print_warning)  # every environment instance repeats it
        warnings.showwarning = lambda message, *_, **__: print_once(str(message))
        try:
            yield
        except MisconfigurationException as error:
            raise LzappError(str(error)) from error
        except (RuntimeError, MemoryError) as error:
            is_out_of_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
            if is_out_of_memory or ALLOCATION_FAILURE_PATTERN.search(str(error)):
                raise LzappError(
                    "These settings need more memory than this process may take: lower "
                    "data.capacity, data.batch_size, data.envs or the sizes in model.network. "
                    f"{type(error).__name__}: {error}"
                ) from error
            if re.search("gloo|NCCL", str(error)):
                cause = "Another rank has stopped or cannot be reached"
                raise LzappError(f"{cause}: {error}") from error
            if str(error).startswith("Early stopping conditioned on"):
                raise LzappError(str(error)) from error
            raise


def _print_warning(message: str) -> None:
    print(f"lzapp: {Text.from_ansi(message).plain}", file=sys.stderr)  # Gymnasium adds colours


def _select_accelerator(options: Config) -> Config:
    """Return the Trainer options that replace `accelerator: auto`, or none if it is explicit.

    Raises:
        LzappError: If CUDA was requested for a device that PyTorch has no kernels for.
    """
    requested = options.get("accelerator", "auto")
    if requested not in ("auto", "cuda", "gpu") or not torch.cuda.is_available():
        return {"accelerator": "cpu"} if requested == "auto" else {}  # MPS has wrong gradients
    devices = -1 if options["devices"] == "auto" else options["devices"]
    indices = CUDAAccelerator.parse_devices(devices) or []
    reason = next(filter(None, map(find_cuda_incompatibility, indices)), None)
    if reason is None:
        return {"accelerator": "cuda"}
    require(requested == "auto", f"trainer.accelerator {requested} cannot be used: {reason}.")
    report_fallback("CUDA", "the CPU", reason)
    warnings.filterwarnings("ignore", "GPU available but not used")
    return {"accelerator": "cpu", "devices": len(indices)}


class Run:
    """One run. Call `prepare_trainer`, and then `fit` or `validate`.

    Args:
        overrides: Only the options that the user set, in the sections of a config file.
        is_training: Whether the command is `fit`.
        from_python: Whether the caller is `lzapp.fit`, which changes hints and interrupt handling.

    Raises:
        LzappError: If an option or the checkpoint is invalid, here and in every method.
    """

    def __init__(self, overrides: Config, is_training: bool, from_python: bool = False) -> None:
        self.overrides = overrides
        self.is_training = is_training
        self.from_python = from_python
        explicit_root = overrides.get("trainer", {}).get("default_root_dir")
        self.has_explicit_root = explicit_root is not None
        root = str(explicit_root or TRAINER_DEFAULTS["default_root_dir"])
        require(
            "://" not in root,
            f"trainer.default_root_dir must be a directory on a mounted file system, not {root}.",
        )
        self.root_directory = Path(os.path.normpath(os.path.expanduser(root)))
        self._branch_reasons: list[str] = []  # changed settings that require a new directory
        self.checkpoint_interval = overrides.get("checkpoint_every")
        require((self.checkpoint_interval or 0) >= 0, "checkpoint_every must not be negative.")
        ckpt_path = overrides.get("ckpt_path")
        self.checkpoint_path = Path(ckpt_path).expanduser() if ckpt_path else None

        self.job_key = slurm.get_job_key(to_builtin_types(overrides)) if is_training else None
        requeued = find_requeued_directory(self.root_directory, self.job_key)
        self.requeued_directory: Path | None
        self.requeued_directory, owner = requeued or (None, None)
        if self.requeued_directory and (self.requeued_directory / "last.ckpt").exists():
            self.checkpoint_path = self.requeued_directory / "last.ckpt"

        self.checkpoint: LoadedCheckpoint | None = None
        self.warm_start_checkpoint: LoadedCheckpoint | None = None
        self.merged_config = overrides
        if self.checkpoint_path and is_team_file(self.checkpoint_path):
            require(
                not is_training, "A team file cannot be resumed. To train one, set model.members."
            )
            saved = read_saved_config(self.checkpoint_path)
            uses = [ImportPurpose.ENVIRONMENT]
            self.merged_config = merge_checkpoint_config(overrides, saved, is_training, uses)
        elif self.checkpoint_path:
            self.checkpoint = LoadedCheckpoint.from_path(self.checkpoint_path)
            self.merged_config = merge_checkpoint_config(
                overrides, self.checkpoint.config, is_training
            )
        elif is_training and overrides.get("init_from"):
            path = Path(overrides["init_from"]).expanduser()
            self.warm_start_checkpoint = LoadedCheckpoint.from_path(path)
            self.merged_config = merge_warm_start_config(
                overrides, self.warm_start_checkpoint.config
            )
        self.seed = _choose_seed(owner.seed if owner else self.merged_config.get("seed_everything"))

    @property
    def persistent_trainer_options(self) -> Config:
        """The Trainer options that are stored in checkpoints and restored on resume."""
        options = self.merged_config.get("trainer", {})
        return {
            key: to_builtin_types(options[key])
            for key in PERSISTENT_TRAINER_OPTIONS
            if key in options
        }

    @property
    def directory_path(self) -> Path:
        """The run's directory, even if the run was already finished and wrote nothing."""
        return getattr(self.run_directory, "path", None) or Path(str(self.checkpoint_path)).parent

    def get_base_config(self, trainer: Config) -> Config:
        """Return the content of config.yaml, except the sections from `build_modules`."""
        return {
            "format": FORMAT_VERSION,
            "name": self.merged_config.get("name") or None,
            "seed_everything": self.seed,
            "ckpt_path": None,
            "init_from": self.merged_config.get("init_from"),
            "checkpoint_every": self.checkpoint_interval,
            "trainer": trainer | self.persistent_trainer_options,
        }

    def build_modules(self) -> Config:
        """Create the DataModule and the model, and return their resolved settings."""
        seed_everything(self.seed % 2**32, verbose=False)
        self.data = SelfPlayDataModule(**self.merged_config.get("data", {}))
        self.data.seed = self.seed
        self.data.init_from = self.merged_config.get("init_from")
        self.data.allowed_components = self.overrides.get("parts")
        self.model = self._create_model()
        self.data.resolve_settings(self.model)
        model = getattr(self.model, "settings", {})
        return {"data": to_builtin_types(self.data.settings), "model": to_builtin_types(model)}

    def _create_model(self) -> Any:
        if self.checkpoint_path and is_team_file(self.checkpoint_path):
            load_team = functools.partial(
                load,
                self.checkpoint_path,
                env=self.merged_config["data"]["env"],
                parts=self.overrides.get("parts"),
                **self.overrides.get("model", {}).get("search", {}),
            )
            return Validation(load_team)
        model = PlanningModule.from_settings(self.merged_config.get("model", {}))
        model.trainer_options = self.persistent_trainer_options
        model.run_name = self.merged_config.get("name") or None
        return model

    def prepare_trainer(self, listed_options: Config, trainer_options: Config) -> None:
        """Create the modules, the callbacks and the Trainer.

        Args:
            listed_options: Every Trainer option as plain data, for config.yaml.
            trainer_options: The Trainer options that the user set, with their objects.
        """
        config = self.get_base_config(listed_options) | self.build_modules()
        resumed = self.checkpoint if self.is_training else None
        self.datamodule_state = (
            resumed.checkpoint.get(SelfPlayDataModule.__qualname__) if resumed else None
        )
        require(
            self.datamodule_state or not resumed,
            f"{self.checkpoint_path} holds only weights. Resume from last.ckpt.",
        )
        options = TRAINER_DEFAULTS | trainer_options | self.persistent_trainer_options
        self.is_checkpointing = (
            self.is_training and options.get("enable_checkpointing") is not False
        )
        if self.is_training:
            self.schedule = UpdateSchedule(self.data.settings, self.datamodule_state)
            if options.get("val_check_interval") is None:
                validations = self.data.settings.validations
                options["val_check_interval"] = math.ceil(
                    self.schedule.budget_updates / validations
                )
        resume_directory = self.requeued_directory or self._find_resume_directory(resumed, config)
        self.run_directory = RunDirectory(
            config, self.root_directory, resume_directory, resumed, self.job_key
        )
        self.signal_handler = SignalHandler(
            self.is_checkpointing, interrupt_ends_process=not self.from_python
        )
        self._was_deterministic = torch.get_deterministic_debug_mode()
        self.trainer = self._create_trainer(options)

    def _find_resume_directory(
        self, resumed: LoadedCheckpoint | None, config: Config
    ) -> Path | None:
        """Return the directory to resume in, or None if the run branches into a new one."""
        if not (resumed and resumed.path.name == "last.ckpt" and self.is_checkpointing):
            return None
        directory = resumed.path.parent
        has_other_root = (
            self.has_explicit_root and directory.resolve().parent != self.root_directory.resolve()
        )
        if has_other_root or not is_in_run_directory(resumed):
            return None
        self._branch_reasons = find_task_changes(resumed.config, config)
        if config["name"] != resumed.config["name"]:
            self._branch_reasons.append("name")
        return None if self._branch_reasons else directory

    def _create_trainer(self, options: Config) -> Trainer:
        for name in ("barebones", "model_registry"):
            require(
                not options.get(name), f"trainer.{name} is not supported by lzapp fit or validate."
            )
        callbacks = [*_to_list(options.get("callbacks")), self.run_directory, self.signal_handler]
        if self.warm_start_checkpoint:
            callbacks.append(WarmStartCallback(self.warm_start_checkpoint))
        plugins = _to_list(options.get("plugins"))
        require(
            not _contains_instance(plugins, CheckpointIO),
            "A CheckpointIO in trainer.plugins is not supported: last.ckpt must be on disk before "
            "older replay is removed.",
        )
        selection = ModelSelectionCallback()
        self.diagnosis = DiagnosisCallback(selection)
        if self.is_training:
            callbacks += [selection, self.diagnosis]
        if self.is_checkpointing:
            callbacks.append(
                CheckpointCallback(
                    self.run_directory, self.signal_handler, selection, self.checkpoint_interval
                )
            )
        else:
            options["enable_checkpointing"] = options.get("enable_checkpointing") or False
        has_progress_bar = _contains_instance(callbacks, ProgressBar)
        if options.get("enable_progress_bar") is not False and not has_progress_bar:
            callbacks.append(ProgressCallback(self.run_directory))
        options.update(_select_accelerator(options))
        if options["max_epochs"] is None or options["max_epochs"] > 0:
            options["max_epochs"] = -1  # a run is one epoch, though Lightning counts each resume
        loggers = [*_to_list(options.get("logger")), self.run_directory.csv_logger]
        options.update(
            callbacks=callbacks,
            plugins=[*plugins, AtomicCheckpointIO(self.checkpoint)],
            logger=loggers,
        )
        try:
            trainer = Trainer(**options)
        except (ValueError, TypeError, ImportError, RuntimeError) as error:
            raise LzappError(str(error)) from error
        require_supported_trainer(trainer)
        # Under SLURM, Lightning would resume from any hpc_ckpt_*.ckpt that it finds in the root.
        trainer._checkpoint_connector._select_ckpt_path = lambda _, path, **__: path  # type: ignore
        return trainer

    @contextmanager
    def _manage_resources(self) -> Iterator[None]:
        """Hold the directory lock and signal handlers, and release all resources on exit."""
        trainer = self.trainer
        with self.run_directory.hold_lock(trainer), self.signal_handler.install_handlers(trainer):
            try:
                yield
            except BaseException as error:
                if isinstance(error, SignalExit) and error.was_saved:
                    if trainer.is_global_zero:
                        console.print(
                            f"Stopped by {error.signal_name} and saved. To carry on:\n"
                            f"  {self._format_next_command('fit')}"
                        )
                elif trainer.strategy.launcher and hasattr(signal, "SIGKILL"):
                    # Under NCCL the other ranks would wait for this one until their timeout.
                    trainer.strategy.launcher.kill(signal.SIGKILL)
                raise
            finally:
                self.data.close()
                shut_down_search_threads(wait=not isinstance(sys.exception(), SignalExit))
                torch.set_deterministic_debug_mode(self._was_deterministic)

    def fit(self) -> None:
        """Train, unless the run is already finished, and print the result."""
        trainer = self.trainer
        update_count = self.datamodule_state["updates"] if self.datamodule_state else 0
        has_reached_max_steps = 0 < trainer.max_steps <= update_count
        if self.checkpoint and has_interrupted_validation(self.checkpoint.checkpoint):
            validate_before_training(trainer)
        elif update_count >= self.schedule.total_updates or (
            self.requeued_directory and has_reached_max_steps
        ):
            return self._skip_finished_run()
        else:
            require(
                not has_reached_max_steps,
                f"The run has made {update_count:,} updates, so trainer.max_steps must be larger "
                "than that.",
            )
        if self._branch_reasons and trainer.is_global_zero:
            console.print(
                f"With another {', '.join(self._branch_reasons)}, the run gets a new directory."
            )
        with self._manage_resources():
            trainer.fit(self.model, datamodule=self.data, ckpt_path=self.checkpoint_path)
            self.schedule = self.model.loop.schedule  # which data.target_return may have shortened
        if trainer.is_global_zero:
            self._report_fit()
            lines = self.diagnosis.create_report(
                trainer.global_step >= self.schedule.budget_updates, self.is_checkpointing
            )
            labels = itertools.chain(["result", "diagnosis"], itertools.repeat(""))
            for label, line in zip(labels, lines, strict=False):
                console.print(f"{label:<12} {line}")

    def _skip_finished_run(self) -> None:
        strategy: Any = self.trainer.strategy
        if self.requeued_directory:  # a repeat of this command in the job starts a new run
            if strategy.launcher and strategy.cluster_environment.creates_processes_externally:
                strategy.setup_environment()
                strategy.barrier()  # every rank has found this directory
            with self.run_directory.hold_lock(self.trainer):
                if strategy.is_global_zero:
                    self.run_directory.write_metadata()
        if strategy.is_global_zero:
            budget = "env_steps" if self.schedule.total_vector_steps else "final_updates"
            setting = "target_return" if self.schedule.early_finish else budget
            console.print(f"This run is finished. A larger data.{setting} extends it.")

    def _report_fit(self) -> None:
        path = self.run_directory.path
        env = self.data.settings.env
        updates = self.trainer.global_step
        steps = self.data.env_steps
        finished = updates >= self.schedule.total_updates
        spent = f"{format_number(steps)} environment steps" if steps else f"{updates:,} updates"
        console.print(f"\n{'Finished' if finished else 'Stopped'} after {spent}.")
        if finish := self.schedule.early_finish:
            console.print(
                f"Validation confirmed data.target_return {finish.target_return:g} at "
                f"{finish.confirmed_env_steps:,} steps, from where the learning rate anneals."
            )
        elif finished and self.data.settings.target_return is not None:
            console.print("The budget ended before data.target_return could end the run.")
        if not env:
            console.print("Without data.env the run cannot validate, so its score is unknown.")
        if self.model.scores:
            console.print(create_score_table(self.model.scores))
        console.print(f"run folder   {path}")
        if self.is_checkpointing:
            console.print(f"checkpoints  {path / 'best.ckpt'}\n             {path / 'last.ckpt'}")
            if not finished:
                console.print(f"next         {self._format_next_command('fit')}")
            elif not self.from_python:
                command = self._format_next_command("validate")
                if not env:
                    command += " --data.env ID"
                console.print(f"next         {command} --data.val_episodes 100")

    def _format_next_command(self, command: str) -> str:
        """Return the shell command or Python call that applies `command` to last.ckpt."""
        path = str(self.run_directory.path / "last.ckpt")
        import_options = get_required_import_options(
            self.run_directory.config, resuming=command == "fit"
        )
        if self.from_python:  # the variable names of the user's classes are unknown
            placeholder = "..., " if import_options else ""
            return f"lzapp.fit({placeholder}ckpt_path={path!r})"
        return " ".join([f"lzapp {command} --ckpt_path {shlex.quote(path)}", *import_options])

    def validate(self) -> None:
        """Evaluate the checkpoint or team, and print its scores."""
        settings = self.data.settings
        trainer = self.trainer
        require(
            settings.val_episodes or settings.positions, "data.val_episodes must be at least 1."
        )
        require(settings.env, "Name the environment to validate in with --data.env.")
        require(trainer.limit_val_batches, "trainer.limit_val_batches 0 leaves nothing to do.")
        weights = self.checkpoint_path if self.checkpoint else None
        with self._manage_resources():
            trainer.validate(self.model, datamodule=self.data, ckpt_path=weights, verbose=False)
        if trainer.is_global_zero:
            console.print(create_score_table(self.model.scores))
            console.print(f"seed         {self.data.seed}\nrun folder   {self.run_directory.path}")


def _choose_seed(seed: int | bool | None) -> int:
    if seed is None or isinstance(seed, bool):  # Lightning's subprocesses inherit rank 0's seed
        inherited = os.environ.get("PL_GLOBAL_SEED") if "LOCAL_RANK" in os.environ else None
        seed = int(inherited or secrets.randbelow(2**31))
    require(0 <= seed < 2**64, f"seed_everything must be from 0 to 2**64, not {seed}.")
    return seed


def _to_list(value: Any) -> list[Any]:
    if isinstance(value, list):
        return list(value)
    return [] if value in (None, True, False) else [value]


def _contains_instance(items: Sequence[object], kind: type) -> bool:
    return any(isinstance(item, kind) for item in items)
