"""Several updates in one Lightning step must be indistinguishable from one in each."""

import pytest
from run_helpers import (
    TINY_RUN_OPTIONS,
    StepObserver,
    assert_identical,
    load_checkpoint,
    load_training_state,
    run_command,
)

from lzapp.lightning_modules import step_extension, training_loop
from lzapp.lightning_modules.update_step import CompiledUpdateStep
from lzapp.metrics_csv import read_metrics

TIMED_METRICS = ("seconds", "time/", "speed/")


def read_repeatable_metrics(run_directory):
    return [
        {name: value for name, value in row.items() if not name.startswith(TIMED_METRICS)}
        for row in read_metrics(run_directory / "metrics.csv")
    ]


@pytest.mark.parametrize(
    "options",
    [
        "--data.env CartPole-v1 --model.targets.value mixed --model.targets.mixed_age 8",
        "--data.env tictactoe --model.network.spatial false --model.arena.matches 3",
    ],
)
def test_extended_steps_equal_single_updates_across_a_resume(options, monkeypatch):
    def count_and_repeat(*arguments):
        repeats.append(None)
        return repeat_update(*arguments)

    repeats, repeat_update = [], CompiledUpdateStep.repeat_update
    monkeypatch.setattr(CompiledUpdateStep, "repeat_update", count_and_repeat)
    monkeypatch.setattr(training_loop, "MIN_UPDATES_TO_COMPILE", 0)
    monkeypatch.setattr(step_extension, "MAX_STEP_SECONDS", 1000)
    monkeypatch.setattr(StepObserver, "steps", [])

    def train_and_resume(callbacks):
        command = f"fit {TINY_RUN_OPTIONS} --data.warmup_steps 16 {options} {callbacks}"
        directory = run_command(f"{command} --trainer.max_steps 13")
        assert load_checkpoint(directory)["global_step"] == 13
        return run_command(f"fit --ckpt_path {directory}/last.ckpt {callbacks}")

    expected = train_and_resume("--trainer.callbacks+=run_helpers.StepObserver")
    assert not repeats and StepObserver.steps == list(range(1, 37))
    actual = train_and_resume("")
    assert len(repeats) > 15
    assert_identical(load_training_state(actual), load_training_state(expected))
    assert read_repeatable_metrics(actual) == read_repeatable_metrics(expected)
    for name in ("last.ckpt", "best.ckpt"):
        checkpoints = load_checkpoint(actual, name), load_checkpoint(expected, name)
        assert checkpoints[0]["global_step"] == checkpoints[1]["global_step"]
        assert checkpoints[0].get("loops") == checkpoints[1].get("loops")
