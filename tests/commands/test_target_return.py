"""A run that finishes early, once validation confirms data.target_return."""

import pytest
from run_helpers import (
    TINY_RUN_OPTIONS,
    assert_identical,
    load_checkpoint,
    load_training_state,
    read_metric_column,
    run_command,
)

import lzapp
from lzapp.cli import main
from lzapp.configs.data_settings import DataSettings
from lzapp.datamodules.schedule import UpdateSchedule
from lzapp.lightning_modules.training_loop import TrainingLoop

# 96 updates, with a validation after every 16. Any agent balances the pole for 5 steps.
FIT = (
    f"fit --data.env CartPole-v1 {TINY_RUN_OPTIONS} --data.env_steps 400 --data.warmup_steps 16 "
    "--data.validations 6"
)


def test_run_anneals_validates_and_reports_the_target(capsys):
    monitor = "--trainer.callbacks+=LearningRateMonitor --trainer.log_every_n_steps 1"
    directory = run_command(f"{FIT} --data.target_return 5 {monitor}")
    assert "confirmed data.target_return 5 at" in capsys.readouterr().out
    assert load_checkpoint(directory)["global_step"] == 16 + 4 + 4
    rates = read_metric_column(directory, "lr-AdamW")
    assert rates[-3] == pytest.approx(0.002) and rates[-3] > rates[-2] > rates[-1] > 0
    assert load_checkpoint(directory)["optimizer_states"][0]["param_groups"][0]["lr"] == 0
    assert len(read_metric_column(directory, "val/return")) == 2
    main(["compare", str(directory)])
    assert "unfinished" not in capsys.readouterr().out

    run_command(f"fit --ckpt_path {directory}/last.ckpt")
    assert "A larger data.target_return extends it" in capsys.readouterr().out
    directory = run_command(f"fit --ckpt_path {directory}/last.ckpt --data.target_return 21")
    assert load_checkpoint(directory)["global_step"] == 96
    assert "The budget ended before" in capsys.readouterr().out


def test_early_finish_is_the_same_across_resumes_and_threads(cores):
    expected = run_command(f"{FIT} --data.target_return 5")
    cores(2)
    directory = run_command(f"{FIT} --data.target_return 5 --trainer.max_steps 7")
    for max_steps in (16, 22, -1):
        run_command(f"fit --ckpt_path {directory}/last.ckpt --trainer.max_steps {max_steps}")
    assert directory != expected and load_checkpoint(expected)["global_step"] == 24
    assert_identical(load_training_state(directory), load_training_state(expected))


@pytest.mark.parametrize(
    ("returns", "is_confirmed"),
    [([10.0], True), ([10.0, 10.0], True), ([9.0, 13.0], False), ([11.0, 13.0], True), ([], False)],
)
def test_confirmation_allows_for_noise(returns, is_confirmed):
    loop = object.__new__(TrainingLoop)
    loop.settings = DataSettings(env="CartPole-v1", target_return=10)
    loop.schedule, loop.update_count, loop.vector_steps = UpdateSchedule(loop.settings), 100, 300
    loop.check_target_return(returns)
    assert (len(loop) < loop.schedule.budget_updates) == is_confirmed


@pytest.mark.parametrize(
    "options", [{"data": {"val_episodes": 0}}, {"trainer": {"limit_val_batches": 0}}]
)
def test_target_without_validation_is_refused(options):
    data = {"target_return": 5} | options.pop("data", {})
    with pytest.raises(lzapp.LzappError, match=r"data\.target_return needs validation"):
        lzapp.fit("CartPole-v1", data=data, **options)
