"""Groups runs that may be averaged: those with equal settings and independent seeds."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lzapp.commands.run_results import RunResult, find_results
from lzapp.errors import format_suggestion, require


@dataclass(frozen=True, eq=False)
class RunGroup:
    """Independent runs with the same name and settings."""

    name: str | None
    settings: dict[str, Any]  # by dotted name
    runs: list[RunResult]


def find_groups(paths: Sequence[str], metric: str) -> list[RunGroup]:
    """Group the training runs in or under `paths`. Each excluded run is reported on stderr.

    Raises:
        LzappError: If there is no training run, or none has logged `metric`.
    """
    results = [run for run in find_results(paths) if not run.is_validation]
    require(results, "These are results of lzapp validate. Name the directories of training runs.")
    metric_names = {name for run in results for row in run.rows for name in row}
    require(metric_names, "None of these runs has logged anything yet.")
    require(
        metric in metric_names,
        f"No run has the metric '{metric}'.{format_suggestion(metric, metric_names)}",
    )
    groups: list[RunGroup] = []
    origins: dict[RunResult, dict[str, Any]] = {}
    for run in results:
        origins[run] = _get_branch_origin(run, origins)
        if not run.get_rows_with_metric(metric):
            print_notice(f"{run.directory} is left out: it has no {metric}.")
            continue
        settings = run.settings | origins[run]
        for group in groups:
            if (group.name, group.settings) == (run.name, settings):
                group.runs.append(run)
                break
        else:
            groups.append(RunGroup(run.name, settings, [run]))
    groups.sort(key=lambda group: str(group.settings.get("data.env")))
    return [
        RunGroup(group.name, group.settings, _select_independent_runs(group.runs, metric))
        for group in groups
    ]


def _get_branch_origin(run: RunResult, origins: dict[RunResult, dict[str, Any]]) -> dict[str, Any]:
    """Return `branch.*` pseudo-settings if `run` branched from a run with other settings.

    They keep it out of the group of runs that had its settings from the start. `origins` holds
    the result for each run that started before `run`, oldest first.
    """
    relatives = [
        other for other in origins if run.fingerprint and other.fingerprint == run.fingerprint
    ]
    if not relatives:
        return {}
    parent = max(relatives, key=run.find_last_common_step)
    if parent.settings == run.settings:
        return origins[parent]
    parent_settings = parent.settings | origins[parent]
    previous_values = {
        key: parent_settings.get(key)
        for key in find_differing_keys([parent_settings, run.settings])
    }
    return {
        "branch.at": run.get_env_steps_at(run.find_last_common_step(parent)),
        "branch.from": previous_values,
    }


def _select_independent_runs(runs: Sequence[RunResult], metric: str) -> list[RunResult]:
    """Of runs that share a seed or a history, keep the most advanced, and then the newest."""

    def get_priority(run: RunResult) -> tuple[bool, float, float]:
        is_finished = run.is_finished(metric)
        last_step = 0 if is_finished else run.get_rows_with_metric(metric)[-1]["step"]
        return is_finished, last_step, run.start_time

    selected: list[RunResult] = []
    for run in sorted(runs, key=get_priority, reverse=True):
        for other in selected:
            if run.seed == other.seed:
                print_notice(
                    f"{run.directory} is left out: {other.directory} has its settings and its seed."
                )
                break
            if run.fingerprint and run.fingerprint == other.fingerprint:
                print_notice(
                    f"{run.directory} is left out: it shares its past with {other.directory}."
                )
                break
        else:
            selected.append(run)
    return [run for run in runs if run in selected]


def find_differing_keys(settings: Sequence[dict[str, Any]]) -> list[str]:
    """Return the keys whose values are not the same in all of `settings`, in order."""
    keys = dict.fromkeys(key for entry in settings for key in entry)
    return [
        key for key in keys if any(entry.get(key) != settings[0].get(key) for entry in settings)
    ]


def escape_unprintable(text: str) -> str:
    """Replace line breaks and terminal control characters by their escape sequences."""
    return "".join(
        character if character.isprintable() else repr(character)[1:-1] for character in text
    )


def print_notice(text: str) -> None:
    """Print `text` to stderr as one line."""
    print(f"lzapp: {escape_unprintable(text)}", file=sys.stderr)
