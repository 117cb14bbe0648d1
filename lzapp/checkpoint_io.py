"""Writes a run's files atomically, and reads them without running code."""

import itertools
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

import torch

from lzapp.configs.checkpoint_files import read_checkpoint
from lzapp.errors import LzappError, require


@contextmanager
def open_atomic(path: Path, mode: str = "wb") -> Iterator[IO[Any]]:
    """Open a temporary file that replaces `path` once it is complete and synced to disk.

    Raises:
        LzappError: If writing fails. An existing file at `path` is then unchanged.
    """
    temporary_path = path.with_name(f"{path.name}.tmp")
    text_options: dict[str, Any] = {} if "b" in mode else {"encoding": "utf-8", "newline": ""}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary_path.open(mode, **text_options) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a failed write as either
        cause: BaseException = error
        while cause.__context__:
            cause = cause.__context__
        raise LzappError(f"Cannot write {path}: {cause}. Earlier files are intact.") from error
    finally:
        if temporary_path.is_file():
            temporary_path.unlink()


def write_atomically(content: Any, path: Path) -> None:
    """Write `content` to `path` with `torch.save`, through `open_atomic`.

    Raises:
        LzappError: If writing fails, or a .ckpt file would not load with `weights_only=True`.
    """
    with open_atomic(path) as file:
        torch.save(content, file)
        if path.suffix == ".ckpt":  # a user's subclass or callback may have added objects
            file.flush()
            objects = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file.name))
            require(
                not objects,
                f"{path} could not be opened again, since it would hold {', '.join(objects)}. Let "
                "your subclass or callback save only numbers, text and tensors.",
            )


def move_to_backup(path: Path, reason: str) -> None:
    """Rename `path` to an unused `NAME.kept-N`, and report it on stderr with `reason`."""
    names = (path.with_name(f"{path.name}.kept-{number}") for number in itertools.count(1))
    backup = path.rename(next(name for name in names if not name.exists()))
    print(f"lzapp: {path} {reason}. It is kept as {backup.name}.", file=sys.stderr)


def get_run_id(checkpoint: Mapping[str, Any]) -> str:
    """Return the id of the run that wrote `checkpoint`, or else one made from its seed."""
    metadata = checkpoint["lzapp"]
    return metadata.get("run") or f"seed-{metadata['config']['seed_everything']}"


@dataclass(frozen=True)
class LoadedCheckpoint:
    """A checkpoint that is read once and shared by the parts of a run."""

    path: Path
    file_signature: tuple[int, ...]  # inode and modification time just before reading
    checkpoint: dict[str, Any]

    @classmethod
    def from_path(cls, path: Path) -> Self:
        """Read the checkpoint. Raises as `read_checkpoint` does."""
        return cls(path, _get_file_signature(path), read_checkpoint(path))

    @property
    def config(self) -> dict[str, Any]:
        """The stored configuration, which is untrusted: see `resolve_allowed_imports`."""
        return self.checkpoint["lzapp"]["config"]

    def is_replaced(self) -> bool:
        """Return whether the file has been changed or removed since it was read."""
        return _get_file_signature(self.path) != self.file_signature


def _get_file_signature(path: Path) -> tuple[int, ...]:
    if not path.exists():
        return ()
    status = path.stat()
    return status.st_ino, status.st_mtime_ns
