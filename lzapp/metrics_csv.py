"""Reads a run's metrics.csv."""

import csv
from pathlib import Path

from lzapp.errors import LzappError


def read_metrics(path: Path) -> list[dict[str, float]]:
    """Return the rows of the file at `path`, without their empty cells.

    Raises:
        LzappError: If a cell is not a number, or the file is not valid CSV.
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
        # Drop an incomplete last line, which a killed run may leave.
        rows = csv.DictReader(text[: text.rfind("\n") + 1].splitlines())
        return [{name: float(value) for name, value in row.items() if value} for row in rows]
    except (ValueError, TypeError, csv.Error) as error:
        raise LzappError(f"{path} is not a metrics file as lzapp writes them: {error}") from error
