"""Reads files written by `torch.save`, with checksum verification and without running code."""

import zipfile
from pathlib import Path
from typing import Any

import torch

from lzapp.configs.migration import migrate_checkpoint
from lzapp.errors import LzappError, require


def read_archive(path: Path, mmap: bool = False) -> Any:
    """Return the content of a `torch.save` file, on the CPU. `mmap` memory-maps its tensors.

    Raises:
        zipfile.BadZipFile: If a checksum is wrong. `torch.load` alone does not verify them.
    """
    with path.open("rb") as file:
        if damaged_entry := zipfile.ZipFile(file).testzip():
            raise zipfile.BadZipFile(f"{damaged_entry} fails its checksum")
        file.seek(0)
        return torch.load(path if mmap else file, "cpu", weights_only=True, mmap=mmap)


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """Return the checkpoint at `path`, migrated to the current format.

    Raises:
        LzappError: If the file is missing, damaged, not an lzapp checkpoint or of a newer format.
    """
    path = Path(path).expanduser()
    require(not path.is_dir(), f"{path} is a directory. Name its best.ckpt or last.ckpt.")
    require(path.exists(), f"There is no checkpoint at {path}.")
    try:
        checkpoint = read_archive(path)
    except OSError as error:
        if error.filename:
            raise
        raise LzappError(f"{path} is cut short or damaged.") from error
    except Exception as error:
        raise LzappError(f"{path} is cut short, damaged, or holds more than plain data.") from error
    return migrate_checkpoint(checkpoint, path)
