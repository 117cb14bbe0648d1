"""Writes a run's metrics.csv."""

import csv
import time
from collections.abc import Mapping
from pathlib import Path

from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities import rank_zero_only

from lzapp.checkpoint_io import open_atomic
from lzapp.errors import require
from lzapp.metrics_csv import read_metrics

FIRST_COLUMNS = ["step", "env_steps", "seconds"]


class ResumableCSVLogger(Logger):
    """Writes metrics.csv. Unlike Lightning's CSVLogger, it keeps the rows of a resumed run."""

    def __init__(self) -> None:
        super().__init__()
        self.path: Path | None = None
        self.rows: list[dict[str, float]] = []
        self.columns: list[str] = []
        self.start_time = time.monotonic()

    @property
    def name(self) -> str:
        """Empty, so that Lightning adds no subdirectory."""
        return ""

    @property
    def version(self) -> str:
        """Empty, so that Lightning adds no subdirectory."""
        return ""

    @property
    def save_dir(self) -> str | None:
        """The run directory, or None until `path` is set."""
        return str(self.path.parent) if self.path else None

    def log_hyperparams(self, *_: object, **__: object) -> None:
        """Do nothing: config.yaml records the settings."""

    def load_previous_rows(self, path: Path, update_count: int) -> None:
        """Load the rows of `path` before `update_count`. The resumed run repeats the later ones.

        Raises:
            LzappError: If the file is not a metrics file.
        """
        if path.exists():
            rows = read_metrics(path)
            require(all("step" in row for row in rows), f"{path} has rows without a step.")
            self.rows = [row for row in rows if row["step"] < update_count]
            if self.rows:
                self.start_time -= self.rows[-1].get("seconds", 0)

    def drop_last_validation(self) -> None:
        """Remove the last row if a validation logged it, with or without `val/` metrics."""
        if not self.rows:
            return
        names = self.rows[-1].keys() - set(FIRST_COLUMNS)
        if not names or any(name.startswith("val/") for name in names):
            self.rows.pop()

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Append a row, or rewrite the file if `metrics` adds a column."""
        row = {name: float(value) for name, value in metrics.items() if name != "epoch"}
        row |= {"step": step or 0, "seconds": round(time.monotonic() - self.start_time, 2)}
        self.rows.append(row)
        if not row.keys() <= set(self.columns):
            self.rewrite_file()
        elif self.path:
            with self.path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, self.columns).writerow(_format_row(row))

    def rewrite_file(self) -> None:
        """Atomically write the header and all rows to `path`."""
        assert self.path is not None
        names = {name for row in self.rows for name in row}
        self.columns = FIRST_COLUMNS + sorted(names - set(FIRST_COLUMNS))
        with open_atomic(self.path, "w") as file:
            writer = csv.DictWriter(file, self.columns)
            writer.writeheader()
            writer.writerows(map(_format_row, self.rows))


def _format_row(row: Mapping[str, float]) -> dict[str, str]:
    return {name: f"{value:.9g}" for name, value in row.items()}
