"""The suite's rows as Markdown tables, and the targets that they miss."""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from suite_records import CPU_SECONDS_LIMITS, LZAPP_AGENT, STOCHASTIC_AGENT, ResultRow
from task_table import PASS_THRESHOLD, Task

# How many times lzapp's cost to the threshold Stable-Baselines3 should need.
TARGET_COST_RATIOS = {"threshold_cpu_seconds": 2, "threshold_steps": 5}
UNITS = {"threshold_cpu_seconds": "CPU seconds", "threshold_steps": "steps"}


class Result(NamedTuple):
    """One task's runs by one agent. There is at least one."""

    task: Task
    rows: list[ResultRow]

    @property
    def scores(self) -> list[float]:
        return [self.task.score(row.mean_return) for row in self.rows]

    def get_median(self, column: str) -> float:
        """Return the median of `column` over the runs."""
        return statistics.median(getattr(row, column) for row in self.rows)


class Comparison(NamedTuple):
    """One task's results: of lzapp's default, of the baselines and of StochasticMuZero."""

    task: Task
    default: Result | None
    baselines: list[Result]
    stochastic: Result | None = None

    @classmethod
    def from_rows(cls, task: Task, rows: Sequence[ResultRow]) -> "Comparison":
        """Group the `rows` of `task` by agent."""

        def get_result(agent: str) -> Result | None:
            runs = sorted(row for row in rows if (row.task, row.agent) == (task.name, agent))
            return Result(task, runs) if runs else None

        baselines = [x for agent in CPU_SECONDS_LIMITS if (x := get_result(agent))]
        return cls(task, get_result(LZAPP_AGENT), baselines, get_result(STOCHASTIC_AGENT))

    @property
    def best(self) -> Result | None:
        """The baseline with the highest mean score."""
        return max(self.baselines, key=lambda x: statistics.fmean(x.scores), default=None)

    def find_cheapest(self, column: str) -> Result | None:
        """Return the baseline with the lowest median in `column`."""
        return min(self.baselines, key=lambda x: x.get_median(column), default=None)

    def compute_cost_ratio(self, column: str) -> float | None:
        """Return the cheapest baseline's cost over lzapp's, if both reach the threshold."""
        costs = [
            x.get_median(column) if x else math.inf
            for x in (self.find_cheapest(column), self.default)
        ]
        return costs[0] / costs[1] if max(costs) < math.inf else None


def compute_interquartile_mean(values: Iterable[float]) -> float:
    """Return the mean of the middle half. Four copies of each value make the quartiles exact."""
    quarters = sorted([*values] * 4)
    count = len(quarters) // 4
    return statistics.fmean(quarters[count:-count])


def compute_mean_cost_ratio(comparisons: Sequence[Comparison], column: str) -> tuple[float, int]:
    """Return the geometric mean of the cost ratios, and the number of tasks that both solve."""
    ratios = [ratio for x in comparisons if (ratio := x.compute_cost_ratio(column))]
    return statistics.geometric_mean(ratios) if ratios else math.nan, len(ratios)


def find_missed_targets(comparisons: Sequence[Comparison], seeds: Sequence[int]) -> list[str]:
    """Return a sentence for each task or cost ratio that misses its target."""
    lines = []
    for task, default, *_ in comparisons:
        rows = default.rows if default else []
        misses = [f"seed {row.seed} {miss}" for row in rows for miss in _iterate_misses(task, row)]
        if missing_seeds := sorted({*seeds} - {row.seed for row in rows}):
            misses.append(f"no run with seed {', '.join(map(str, missing_seeds))}")
        if misses:
            lines.append(f"{task.name}: {'; '.join(misses)}.")
    for column, target in TARGET_COST_RATIOS.items():
        ratio, count = compute_mean_cost_ratio(comparisons, column)
        if count and ratio < target:
            lines.append(f"The lead in {UNITS[column]} is {ratio:.2f}x, under {target}x.")
    return lines


def _iterate_misses(task: Task, row: ResultRow) -> Iterable[str]:
    if (score := task.score(row.mean_return)) < PASS_THRESHOLD:
        yield f"scores {score:.3f}"
    elif task.min_return is not None and row.mean_return < task.min_return:
        yield f"returns {_format_number(row.mean_return)}, under {task.min_return:g}"
    elif task.max_steps and row.threshold_steps > task.max_steps:
        yield f"needs {row.threshold_steps:,.0f} steps, over {task.max_steps:,}"
    if row.cpu_seconds > task.max_seconds:
        yield f"takes {row.cpu_seconds:.0f} CPU seconds, over {task.max_seconds:g}"


def format_report(comparisons: Sequence[Comparison]) -> str:
    """Return the suite's tables as Markdown."""
    header = ["Task", "Kind", "Random", "Best", "lzapp's returns", "Worst score", "Run, s"]
    header += ["Steps", "s", "SB3's return", "Score", "Steps", "s"]
    parts, summary = [], []
    for group in dict.fromkeys(x.task.group for x in comparisons):
        members, title = [x for x in comparisons if x.task.group == group], _format_title(group)
        parts.append(f"### {title}\n\n{_format_table(header, map(_format_task_cells, members))}")
        summary += _summarize_group(title, members)
    summary += _summarize_group("All", comparisons)
    header = ["Tasks", "Agent", "Tasks passed", "Interquartile mean", "Worst seed"]
    parts.append(f"### Scores\n\n{_format_table(header, summary)}")
    for column, unit in UNITS.items():
        ratio, count = compute_mean_cost_ratio(comparisons, column)
        if count:
            parts.append(
                f"To the threshold, SB3 needs {ratio:.2f}x lzapp's {unit}: the geometric mean "
                f"over the tasks that both solve ({count})."
            )
    limits = ", ".join(f"{limit} s for {agent}" for agent, limit in CPU_SECONDS_LIMITS.items())
    parts.append(
        "A score is (return - random) / (best - random), of the final agent on fresh episodes. "
        "Steps and s are the median cost to the first of two evaluations in a row at "
        f"{PASS_THRESHOLD} or more, without the time of any evaluation. "
        "Times are CPU seconds on one thread. SB3 is "
        "the best of Stable-Baselines3's algorithms in each column. It stops once it has held the "
        f"threshold, or after {limits}. A task that lzapp has no run of counts as failed."
    )
    if rows := [
        _format_stochastic_cells(x.default, x.stochastic)
        for x in comparisons
        if x.default and x.stochastic
    ]:
        header = ["Task", "Score", "Steps", "s", "The default's score", "Steps", "s"]
        parts.append(f"### {STOCHASTIC_AGENT}\n\n{_format_table(header, rows)}")
    return "\n\n".join(parts)


def _format_stochastic_cells(default: Result, stochastic: Result) -> list[str]:
    cells = [default.task.name]
    for result in (stochastic, default):
        cells.append(f"{statistics.fmean(result.scores):.2f}")
        cells += [_format_cost(result, x) for x in ("threshold_steps", "threshold_cpu_seconds")]
    return cells


def _format_task_cells(comparison: Comparison) -> list[str]:
    task, default, best = comparison.task, comparison.default, comparison.best
    columns = ("threshold_steps", "threshold_cpu_seconds")
    lzapp_cells, baseline_cells = [""] * 5, [""] * 4
    if default:
        costs = [_format_cost(default, column) for column in ("cpu_seconds", *columns)]
        lzapp_cells = [_format_returns(default), f"{min(default.scores):z.2f}", *costs]
    if best:
        costs = [
            _format_cost(x, column) for column in columns if (x := comparison.find_cheapest(column))
        ]
        baseline_cells = [
            f"{_format_returns(best)} ({best.rows[0].agent})",
            f"{min(best.scores):z.2f}",
            *costs,
        ]
    return [
        task.name,
        task.kind,
        _format_number(task.random),
        _format_number(task.optimum),
        *lzapp_cells,
        *baseline_cells,
    ]


def _summarize_group(title: str, comparisons: Sequence[Comparison]) -> list[list[str]]:
    """Return a row for lzapp, out of all tasks, and one for SB3, out of those that it ran."""
    rows = []
    if default := [x.default for x in comparisons if x.default]:
        rows.append([title, LZAPP_AGENT, *_format_summary_cells(default, len(comparisons))])
    if baselines := [x.best for x in comparisons if x.best]:
        rows.append([title, "SB3's best", *_format_summary_cells(baselines, len(baselines))])
    return rows


def _format_summary_cells(results: Sequence[Result], task_count: int) -> list[str]:
    interquartile_mean = compute_interquartile_mean(
        score for result in results for score in result.scores
    )
    worst = sorted((min(x.scores), x.task.name) for x in results)
    passed = f"{sum(score >= PASS_THRESHOLD for score, _ in worst)} of {task_count}"
    return [passed, f"{interquartile_mean:.2f}", f"{worst[0][0]:z.2f} ({worst[0][1]})"]


def _format_returns(result: Result) -> str:
    return ", ".join(_format_number(row.mean_return) for row in result.rows)


def _format_cost(result: Result, column: str) -> str:
    cost = result.get_median(column)
    return "never" if cost == math.inf else f"{cost:,.0f}" if cost >= 10 else f"{cost:.2g}"


def _format_number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _format_title(group: str) -> str:
    return group.replace("_", " ").capitalize()


def _format_table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
