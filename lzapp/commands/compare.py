"""Print final scores by setting: the mean over seeds, with a 95% interval."""

import argparse
import csv
import math
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from lzapp.commands.parser import prepare_output_path
from lzapp.commands.run_groups import (
    RunGroup,
    escape_unprintable,
    find_differing_keys,
    find_groups,
    print_notice,
)
from lzapp.commands.run_labels import (
    TITLE_KEYS,
    Label,
    format_full_labels,
    format_value,
    label_groups,
)
from lzapp.commands.run_results import RunResult
from lzapp.errors import require

CONFIDENCE = 0.95
FORMULA_PREFIXES = ("=", "+", "-", "@")


@dataclass(frozen=True)
class GroupScore:
    """The final scores of a group's runs: one row of the table."""

    label: Label
    settings: dict[str, Any]
    is_finished: bool
    env_steps: int
    values: list[float]  # one for each seed

    @property
    def mean(self) -> float:
        """The mean over seeds, or NaN if any score is not finite."""
        return statistics.fmean(self.values) if all(map(math.isfinite, self.values)) else math.nan

    @property
    def interval(self) -> tuple[float, float] | None:
        """The Student's t confidence interval of the mean, or None if it is undefined."""
        count = len(self.values)
        if count < 2 or math.isnan(self.mean):
            return None
        margin = (
            compute_t_critical_value(count - 1) * statistics.stdev(self.values) / math.sqrt(count)
        )
        return self.mean - margin, self.mean + margin


def run_compare(options: argparse.Namespace) -> None:
    """Run `lzapp compare` with the options from `parse_compare`."""
    groups = find_groups(options.runs, options.metric)
    labels = label_groups(groups)
    scores = [
        score
        for group, label in zip(groups, labels, strict=True)
        for score in compute_final_scores(group, label, options.metric)
    ]
    if options.output:
        path = prepare_output_path(options.output, (".csv",))
        require(
            path.name != "metrics.csv" or not path.with_name("config.yaml").exists(),
            f"{path} holds a run's metrics. Choose another name.",
        )
        with path.open("w", newline="", encoding="utf-8") as file:
            write_csv(scores, options.metric, file)
    if options.csv:
        write_csv(scores, options.metric, sys.stdout)
    else:
        print(format_table(scores, options.metric) + format_full_labels(labels))


def compute_final_scores(group: RunGroup, label: Label, metric: str) -> list[GroupScore]:
    """Return one row for the finished runs, and one for each step at which others stopped."""
    runs_by_last_step: dict[float, list[RunResult]] = {}
    for run in group.runs:
        last_row = run.get_rows_with_metric(metric)[-1]
        last_step = math.inf if run.is_finished(metric) else last_row["step"]
        runs_by_last_step.setdefault(last_step, []).append(run)
        if not math.isfinite(last_row[metric]):
            print_notice(
                f"{run.directory} ends with {metric} {last_row[metric]}, so its row has no mean."
            )
    scores = []
    for last_step, runs in sorted(runs_by_last_step.items(), reverse=True):
        values = [run.get_rows_with_metric(metric)[-1][metric] for run in runs]
        steps = runs[0].get_env_steps_at(last_step)
        scores.append(GroupScore(label, group.settings, last_step == math.inf, steps, values))
    return scores


def compute_t_critical_value(degrees_of_freedom: int) -> float:
    """Return the two-sided critical value of Student's t distribution at `CONFIDENCE`.

    With n degrees of freedom, the angle atan(t / sqrt(n)) has a density proportional to
    cos ** (n - 1), which is integrated numerically.
    """
    edges = np.linspace(0, math.pi / 2, 50_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees_of_freedom - 1))
    return math.sqrt(degrees_of_freedom) * math.tan(
        np.interp(CONFIDENCE * mass[-1], mass, edges[1:])
    )


def format_table(scores: Sequence[GroupScore], metric: str) -> str:
    """Return `scores` as aligned text. The label is last, so a long one shifts no column."""
    lines = [
        [escape_unprintable(metric), f"{CONFIDENCE:.0%} interval", "seeds", "steps", "setting"]
    ]
    for score in scores:
        mean, bounds = _format_score(score)
        setting = score.label.text if score.is_finished else f"{score.label.text} (unfinished)"
        lines.append([mean, bounds, str(len(score.values)), f"{score.env_steps:,}", setting])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join([*map(str.rjust, line[:-1], widths), line[-1]]) for line in lines)


def _format_score(score: GroupScore) -> tuple[str, str]:
    """Format the mean and the interval with four digits, or enough to resolve the interval."""
    digits = 4
    if (interval := score.interval) and score.mean and interval[1] > interval[0]:
        precision = abs(score.mean) / (interval[1] - interval[0])
        digits = max(digits, math.ceil(math.log10(precision)) + 2)

    def format_number(value: float) -> str:
        return f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) else f"{value:,.{digits}g}"

    return format_number(score.mean), " to ".join(map(format_number, interval)) if interval else "-"


def write_csv(scores: Sequence[GroupScore], metric: str, file: IO[str]) -> None:
    """Write `scores` to `file`, with a column for each setting in which they differ."""
    keys = list(
        dict.fromkeys([*TITLE_KEYS, *find_differing_keys([score.settings for score in scores])])
    )
    header = [
        "setting",
        "metric",
        "seeds",
        "mean",
        "ci95_low",
        "ci95_high",
        "env_steps",
        "finished",
    ]
    writer = csv.writer(file)
    writer.writerow([*header, *keys])
    for score in scores:
        numbers = [len(score.values), score.mean, *(score.interval or (None, None))]
        row = [score.label.text, metric, *numbers, score.env_steps, score.is_finished]
        writer.writerow(map(_escape_cell, [*row, *map(score.settings.get, keys)]))


def _escape_cell(value: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    if value is None or type(value) in (int, float):
        return value
    text = escape_unprintable(format_value(value))
    return f"'{text}" if text.lstrip().startswith(FORMULA_PREFIXES) else text
