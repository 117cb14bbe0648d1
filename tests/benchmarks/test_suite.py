"""The suite's learning curve, its records and the arithmetic of its report."""

import dataclasses
import math
import re
import sys
from pathlib import Path

import pytest
import suite
import suite_lzapp
import suite_records
from suite_records import LearningCurve, ResultRow, append_row, read_rows
from suite_report import (
    Comparison,
    compute_interquartile_mean,
    compute_mean_cost_ratio,
    find_missed_targets,
    format_report,
)
from task_table import TASKS
from torch.testing import assert_close

from lzapp.configs.checkpoint_files import read_checkpoint

CUE = TASKS["Penalised"]  # from 5 to 10


def create_row(
    task="Penalised", agent="lzapp", seed=1, mean=10.0, steps=1000.0, seconds=2.0, run=60.0
):
    return ResultRow(task, agent, seed, mean, 0.0, 30_000.0, run, run, steps, seconds, 7 * seconds)


def create_comparisons(*rows):
    return [Comparison.from_rows(TASKS[name], rows) for name in dict.fromkeys(x.task for x in rows)]


@pytest.mark.parametrize(
    ("curve", "final", "steps"),
    [
        ([5, 10, 5, 9.5, 10, 5], 5, 8000),  # a single pass is not confirmed
        ([5, 10], 10, 2000),
        ([5, 5], 10, 99_000),
        ([5, 10], 9.4, math.inf),
    ],
)
def test_threshold_needs_two_consecutive_passes(curve, final, steps):
    learning_curve = LearningCurve(CUE, 1)
    for index, mean in enumerate(curve):
        learning_curve.after_update(1000 * 2**index, lambda *_, mean=mean: [mean])
    result = learning_curve.finish("lzapp", 99_000, lambda *_: [final - 1, final + 1] * 2)
    assert (result.threshold_steps, result.mean_return, result.standard_error) == (
        steps,
        final,
        0.5,
    )


def test_evaluation_time_is_excluded(monkeypatch):
    clock = [0]
    monkeypatch.setattr(suite_records.time, "process_time", lambda: clock[0])

    def evaluate(episodes, seed):
        clock[0] += 1000
        return [5 if clock[0] < 2000 else 10] * episodes

    curve = LearningCurve(CUE, 1)
    for steps in (1000, 1001, 2000):  # the second is too soon to evaluate
        clock[0] += 1
        curve.validation_timer.start()
        clock[0] += 10
        curve.validation_timer.stop()
        curve.after_update(steps, evaluate)
    result = curve.finish("lzapp", 2000, evaluate)
    assert (result.threshold_steps, result.threshold_cpu_seconds) == (2000, 3)
    assert result.cpu_seconds == 33  # a user waits for lzapp's own validations


@pytest.mark.parametrize(
    ("values", "expected"), [([3], 3), ([100, 1, 2, -50], 1.5), ([0, 6, 60], 14), (range(8), 3.5)]
)
def test_interquartile_mean(values, expected):
    assert compute_interquartile_mean(values) == pytest.approx(expected)


def test_cost_ratio_uses_cheapest_baseline_on_tasks_that_both_solve():
    unsolved = {"steps": math.inf, "seconds": math.inf}
    comparisons = create_comparisons(
        *[create_row(seed=seed, steps=steps) for seed, steps in enumerate([500, 1000, math.inf])],
        create_row(agent="PPO", steps=9000, seconds=1),
        create_row(agent="DQN", steps=2000, seconds=9),
        create_row("Glitched"),
        create_row("Glitched", "PPO", steps=8000, seconds=16),
        create_row("Glitched", "DQN", **unsolved),
        create_row("FarFromZero"),
        create_row("FarFromZero", "PPO", **unsolved),
        create_row("Taxi", **unsolved),
        create_row("Taxi", "PPO"),
    )
    assert compute_mean_cost_ratio(comparisons, "threshold_steps") == (pytest.approx(4), 2)
    assert compute_mean_cost_ratio(comparisons, "threshold_cpu_seconds") == (pytest.approx(2), 2)


@pytest.mark.parametrize(
    ("rows", "missed"),
    [
        ([create_row(mean=9.5)], []),
        ([create_row("Breakout", mean=9.97)], ["Breakout: seed 1 scores 0.193."]),
        ([create_row(mean=9.4)], ["Penalised: seed 1 scores 0.880."]),
        ([create_row(run=181)], ["Penalised: seed 1 takes 181 CPU seconds, over 180."]),
        ([create_row("Inventory", mean=-461)], ["Inventory: seed 1 returns -461, under -450."]),
        (
            [create_row("DoorKey", mean=0.96, steps=31e3)],
            ["DoorKey: seed 1 needs 31,000 steps, over 30,000."],
        ),
        ([create_row(agent="PPO")], ["Penalised: no run with seed 1."]),
        (
            [create_row(), create_row(agent="PPO", steps=4000, seconds=5)],
            ["The lead in steps is 4.00x, under 5x."],
        ),
    ],
)
def test_missed_targets_are_listed(rows, missed):
    assert find_missed_targets(create_comparisons(*rows), [1]) == missed


def test_held_out_tasks_are_reported_separately():
    baselines = [
        create_row(agent="PPO", mean=8.0, steps=4000, seconds=1),
        create_row(agent="DQN", mean=9.0),
    ]
    text = format_report(
        create_comparisons(
            create_row(),
            create_row(seed=2, mean=7.0),
            create_row("FarFromZero", mean=5.0),
            *baselines,
        )
    )
    assert "| 5 | 10 | 10, 7 | 0.40 | 60 | 1,000 | 2 | 9 (DQN) | 0.80 | 1,000 | 1 |" in text
    assert "| Tuned | lzapp | 0 of 1 | 0.70 | 0.40 (Penalised) |" in text
    assert "| Held out | lzapp | 0 of 1 | 0.00 | 0.00 (FarFromZero) |" in text


def test_counts_include_failed_and_missing_tasks():
    text = format_report(
        create_comparisons(
            create_row("FarFromZero"), create_row("Breakout", mean=9.97), create_row("Taxi", "PPO")
        )
    )
    assert "| Held out | lzapp | 1 of 3 | 0.60 | 0.19 (Breakout) |" in text
    assert "| All | lzapp | 1 of 3 |" in text


def test_recorded_task_cannot_be_removed_from_the_report(monkeypatch):
    append_row(Path("rows.csv"), create_row("Removed"))
    monkeypatch.setattr(sys, "argv", ["suite.py", "--csv", "rows.csv", "--report"])
    with pytest.raises(SystemExit, match="TASKS lacks: Removed"):
        suite.main()


def test_published_tables_and_count_match_the_recorded_runs():
    checkout = Path(__file__).parents[2]
    rows = read_rows(checkout / "docs" / "suite.csv")
    text = format_report([Comparison.from_rows(task, rows) for task in TASKS.values()])
    published = (checkout / "docs" / "suite.md").read_text().splitlines()
    assert {line for line in text.splitlines() if line.startswith("|")} <= set(published)
    count = re.search(r"\| All \| lzapp \| (\d+ of \d+) ", text)[1]
    assert count in (checkout / "README.md").read_text()


def test_stochastic_muzero_is_reported_but_is_not_a_baseline():
    comparisons = create_comparisons(
        create_row(), create_row(agent="StochasticMuZero", mean=9.0, steps=4000.0)
    )
    assert "| Penalised | 0.80 | 4,000 | 2 | 1.00 | 1,000 | 2 |" in format_report(comparisons)
    assert not comparisons[0].baselines and not find_missed_targets(comparisons, [1])


def test_the_command_runs_only_what_is_missing_and_fails_on_a_miss(monkeypatch):
    path, submitted_jobs = Path("rows.csv"), []
    rows = [create_row(), create_row(agent="DQN", steps=math.inf, seconds=math.inf)]
    for entry in rows:
        append_row(path, entry)
    assert read_rows(path) == rows
    monkeypatch.setattr(suite, "run_all", lambda jobs, _: submitted_jobs.extend(jobs))
    command = ["suite.py", "--csv", str(path), "--tasks", "Penalised"]
    monkeypatch.setattr(sys, "argv", [*command, "--report"])
    suite.main()
    monkeypatch.setattr(sys, "argv", [*command, "--seeds", "1", "2"])
    with pytest.raises(SystemExit, match="1"):
        suite.main()
    assert submitted_jobs == [
        ("Penalised", "lzapp", 2),
        ("Penalised", "PPO", 1),
        ("Penalised", "StochasticMuZero", 1),
    ]


def test_curve_callback_does_not_change_final_weights():
    def train_final_weights(*callbacks):
        data = {"env_steps": 400, "batch_size": 8, "validations": 1, "updates_per_step": 0.05}
        run_directory = suite_lzapp.fit_agent("tasks:Cue", ".", [*callbacks], seed=1, data=data)
        return read_checkpoint(run_directory / "last.ckpt")["state_dict"]

    callback = suite_lzapp.CurveCallback(LearningCurve(dataclasses.replace(CUE, optimum=99), 1))
    assert_close(train_final_weights(callback), train_final_weights(), rtol=0, atol=0)
    assert callback.steps == 400 < callback.curve.next_evaluation_step
