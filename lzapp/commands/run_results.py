"""Finds run directories and reads their results, without importing PyTorch."""

import dataclasses
import functools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from lzapp.configs.data_settings import DataSettings
from lzapp.configs.migration import migrate_config
from lzapp.configs.nested import read_yaml
from lzapp.datamodules.schedule import UpdateSchedule
from lzapp.errors import LzappError, require
from lzapp.metrics_csv import read_metrics

MetricsRow = dict[str, float]
# These affect a run's storage, speed or reports, but not its score.
IGNORED_SETTINGS = (
    "data.format",
    "model.format",
    "data.subprocess",
    "data.info_metrics",
    "data.validations",
    "model.search.compile",
    "model.optimizer.compile",
)
# The Trainer's options that affect learning, with the values at which they have no effect.
TRAINER_SETTINGS: dict[str, tuple[Any, ...]] = {
    "precision": (32, "32", "32-true"),
    "gradient_clip_val": (0,),
    "gradient_clip_algorithm": ("norm",),
    "accumulate_grad_batches": (1,),
    "sync_batchnorm": (),
    "plugins": (),
}
# Lightning's callbacks that only monitor or stop a run. Any other may change what it learns.
PASSIVE_CALLBACK_PATTERN = re.compile(
    r"pytorch_lightning\..*(Monitor|ProgressBar|Summary|Checkpoint|Timer|EarlyStopping)"
)


@dataclass(frozen=True, eq=False)
class RunResult:
    """The settings and metrics of one run, as read from its directory."""

    directory: Path
    name: str | None
    seed: Any
    settings: dict[str, Any]  # those that affect the score, by dotted name
    rows: list[MetricsRow]  # of metrics.csv
    start_time: float

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Read config.yaml and metrics.csv in `directory`.

        Raises:
            LzappError: If either file is malformed.
        """
        config = read_yaml(directory / "config.yaml")
        rows = read_metrics(directory / "metrics.csv")
        require(
            all(isinstance(config.get(section), dict) for section in ("data", "model"))
            and {"env", "env_steps", "envs"} <= config["data"].keys()
            and "seed_everything" in config,
            f"{directory / 'config.yaml'} is not as a run wrote it.",
        )
        require(
            all(math.isfinite(row.get("step", math.nan) + row.get("env_steps", 0)) for row in rows),
            f"{directory / 'metrics.csv'} has rows without a step.",
        )
        config = migrate_config(config, directory / "config.yaml")
        name = None if config.get("name") in (None, "") else str(config["name"])
        seed = config["seed_everything"]
        return cls(
            directory,
            name,
            seed,
            _flatten_relevant_settings(config),
            rows,
            _read_start_time(directory),
        )

    @property
    def is_validation(self) -> bool:
        """Whether `lzapp validate` wrote the directory: it has one row, at step 0."""
        return len(self.rows) == 1 and self.rows[0]["step"] == 0 and not self.fingerprint

    @functools.cached_property
    def fingerprint(self) -> str | None:
        """The first row with a timing, which only copies and branches of the run share."""
        timed_rows = (row for row in self.rows if "time/total" in row)
        return next(map(_serialize_row, timed_rows), None)

    def find_last_common_step(self, other: "RunResult") -> float:
        """Return the step of the last row before the two runs diverge, or 0."""
        step = 0.0
        for row, other_row in zip(self.rows, other.rows, strict=False):
            if _serialize_row(row) != _serialize_row(other_row):
                break
            step = row["step"]
        return step

    def get_rows_with_metric(self, metric: str) -> list[MetricsRow]:
        """Return the rows that have a value for `metric`."""
        return [row for row in self.rows if metric in row]

    def get_env_steps_at(self, step: float) -> int:
        """Return the number of environment steps logged up to update `step`."""
        rows = (row for row in self.rows if row["step"] <= step)
        return int(max((row.get("env_steps", 0) for row in rows), default=0))

    def is_finished(self, metric: str) -> bool:
        """Return whether the run reached its end and, for a `val/` metric, then validated.

        Raises:
            LzappError: If the run's settings do not define a budget.
        """
        rows = self.get_rows_with_metric(metric) if metric.startswith("val/") else self.rows
        step = rows[-1]["step"]
        if any(row["step"] == step and row.get("remaining_updates") == 0 for row in self.rows):
            return True  # it has reached data.target_return
        names = (entry.name for entry in dataclasses.fields(DataSettings))
        try:
            data = DataSettings.resolve({name: self.settings.get(f"data.{name}") for name in names})
            schedule = UpdateSchedule(data)
        except (LzappError, TypeError) as error:
            raise LzappError(f"{self.directory / 'config.yaml'} has no budget: {error}") from error
        # Steps count from 0, and a run that was extended may round down to one update fewer.
        has_all_updates = not data.final_updates or step + 2 >= schedule.total_updates
        return (
            has_all_updates
            and self.get_env_steps_at(step) >= schedule.total_vector_steps * data.envs
        )


def find_results(names: Sequence[str]) -> list[RunResult]:
    """Return the runs in or under the paths `names`, oldest first and without duplicates.

    Raises:
        LzappError: If a path does not exist or contains no run.
    """
    directories: dict[Path, Path] = {}
    for name in names:
        path = Path(name).expanduser()
        require(path.exists(), f"There is no directory {path}.")
        found = list(_find_run_directories(path.parent if path.is_file() else path, set()))
        require(found, f"There is no run with a config.yaml and a metrics.csv in {path}.")
        for directory in found:
            directories.setdefault(directory.resolve(), directory)
    return sorted(
        map(RunResult.from_directory, directories.values()),
        key=lambda run: (run.start_time, run.directory),
    )


def _find_run_directories(path: Path, visited: set[Path]) -> Iterator[Path]:
    if (path / "config.yaml").is_file() and (path / "metrics.csv").is_file():
        yield path
    elif path.resolve() not in visited:  # symbolic links may form a cycle
        visited.add(path.resolve())
        for child in sorted(path.glob("[!.]*/")):
            yield from _find_run_directories(child, visited)


def _serialize_row(row: MetricsRow) -> str:
    """Return `row` as text, so that NaN compares equal to NaN."""
    return repr(sorted(row.items()))


def _read_start_time(directory: Path) -> float:
    try:
        return float(json.loads((directory / "run.json").read_bytes())["started"])
    except (OSError, ValueError, LookupError, TypeError):  # not every run has that file
        return (directory / "config.yaml").stat().st_mtime


def _flatten_relevant_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that affect the score, by dotted name.

    A disabled setting is omitted, so it equals one that an older lzapp did not have. Mappings such
    as `env_kwargs` are not flattened, because a missing key is a difference there.
    """
    settings = {f"data.{key}": value for key, value in config["data"].items()}
    settings["init_from"] = config.get("init_from")
    for key, value in config["model"].items():
        if isinstance(value, dict) and key != "members":
            settings |= {f"model.{key}.{child}": item for child, item in value.items()}
        else:
            settings[f"model.{key}"] = value
    trainer = config["trainer"] if isinstance(config.get("trainer"), dict) else {}
    for key, neutral_values in TRAINER_SETTINGS.items():
        if trainer.get(key) not in neutral_values:
            settings[f"trainer.{key}"] = trainer.get(key)
    callbacks = trainer.get("callbacks") or []
    settings["trainer.callbacks"] = [
        callback
        for callback in (callbacks if isinstance(callbacks, list) else [callbacks])
        if not (
            isinstance(callback, dict)
            and PASSIVE_CALLBACK_PATTERN.fullmatch(str(callback.get("class_path")))
        )
    ]
    return {
        key: value
        for key, value in settings.items()
        if key not in IGNORED_SETTINGS and value is not False and value not in (None, [], {})
    }
