"""The selection of best.ckpt, and the final report of a run."""

import re
import statistics

import numpy as np
import pytest
import toys
from run_helpers import (
    TINY_RUN_OPTIONS,
    assert_identical,
    load_checkpoint,
    read_metric_column,
    run_command,
    run_tiny_fit,
    train_module,
)

import lzapp
from lzapp.callbacks.model_selection import ModelSelectionCallback, ValidationResult
from lzapp.datamodules.baselines import RandomPolicy, compute_values_and_returns
from lzapp.datamodules.policy import PolicyOutput
from lzapp.kernels.execution.devices import CPU

BANDIT_FIT_COMMAND = f"fit --data.env toys:NoisyBandit {TINY_RUN_OPTIONS} --data.val_episodes 8"


def simulate_selection(means, sample, runs=200):
    """Return, for each simulated run, the selected validation and the highest-scoring one."""
    generator = np.random.default_rng(0)
    selected = []
    highest = []
    for _ in range(runs):
        selection = ModelSelectionCallback()
        table = sample(generator, np.array(means)[:, None])
        for update, returns in enumerate(table):
            selection.add_result(ValidationResult(update, returns.tolist()))
        selected.append(selection.best_history[-1].update)
        highest.append(table.mean(1).argmax())
    return np.array(selected), np.array(highest)


def sample_returns(generator, means):
    """Return twenty noisy episodes per agent, with a noise term that all agents share."""
    return means + generator.normal(0, 0.85, 20) + generator.normal(0, 0.45, (len(means), 20))


def test_later_agent_is_selected_despite_noise():
    means = np.array([-0.2, -0.12, -0.09, -0.08, -0.07, -0.06, -0.055, -0.05, -0.048, -0.046])
    selected, highest = simulate_selection(means, sample_returns)
    assert (selected == 9).mean() > 0.8 > 0.25 > (highest == 9).mean()
    assert means[-1] - means[selected].mean() < (means[-1] - means[highest].mean()) / 10


def test_many_validations_do_not_select_for_noise():
    assert (simulate_selection([0.0] * 60, sample_returns, runs=30)[0] >= 55).mean() > 0.9


@pytest.mark.parametrize("ending", [[0.0] * 4, [0.85, 0.7, 0.55, 0.4]], ids=["abrupt", "gradual"])
def test_a_run_that_collapses_keeps_its_earlier_best(ending):
    means = np.array([0, 0.5, 0.9, 1, 1, 1, *ending])
    selected = simulate_selection(means, sample_returns)[0]
    assert (selected < 9).mean() > 0.95 and means[selected].mean() > 0.8


def test_a_few_failures_do_not_replace_an_agent_that_had_none():
    def sample_cartpole_returns(generator, failure_rates):
        return np.where(generator.random((len(failure_rates), 20)) < failure_rates, 200.0, 500.0)

    assert (
        simulate_selection([0.9, 0.5, 0, 0, 0.2], sample_cartpole_returns)[0] == 3
    ).mean() > 0.95


def test_resumed_run_keeps_a_later_best_result():
    selection = ModelSelectionCallback()
    for update in (10, 20, 10, 20):
        selection.add_result(ValidationResult(update, [1.0]))
    assert [result.update for result in selection.best_history] == [10, 20]


def read_report(capsys):
    return capsys.readouterr().out.rpartition("\nresult")[2].strip().splitlines()


def test_extra_validation_episodes_are_identical_after_resume(capsys):
    uninterrupted = run_command(BANDIT_FIT_COMMAND + " --data.val_share 1")
    report = read_report(capsys)
    resumed = run_command(BANDIT_FIT_COMMAND + " --data.val_share 1 --trainer.max_steps 10")
    run_command(
        f"fit --ckpt_path {resumed}/last.ckpt --data.env toys:NoisyBandit --trainer.accelerator cpu"
    )
    first, second = (
        load_checkpoint(directory, "best.ckpt") for directory in (uninterrupted, resumed)
    )
    assert_identical(first["state_dict"], second["state_dict"])
    assert first["lzapp"]["best_history"] == second["lzapp"]["best_history"]
    update, returns = first["lzapp"]["best_history"][-1]
    assert len(returns) == 80 and update == first["global_step"]
    assert read_metric_column(uninterrupted, "val/return")[-1] == pytest.approx(
        statistics.fmean(returns[:8])
    )
    assert read_report(capsys) == report and len(report) == 1  # it has learned
    assert report[0].startswith(f"best.ckpt scores {statistics.fmean(returns):.4g} ")


def mock_validation_means(monkeypatch, *means):
    scores = ({"return": [mean - 0.1, mean + 0.1], "length": [99, 99]} for mean in means)
    monkeypatch.setattr("lzapp.datamodules.evaluation.Evaluator.__call__", lambda *_: next(scores))


@pytest.mark.parametrize(
    ("means", "line"),
    [
        ((5, 9, 9, 9, 9), r"scores 9 \+/- 0.1, and random play [^;]*"),
        ((5, 6, 7, 8, 9), r"scores 9 .*; it is still improving, so try --data.env_steps 480"),
        ((5, 9, 9, 0, 0), r"scores 9 \+/- 0.1 \(from update 12; the last agent 0 [^;]*"),
    ],
)
def test_successful_run_reports_one_line(means, line, monkeypatch, capsys):
    mock_validation_means(monkeypatch, *means)
    run_command(
        f"{BANDIT_FIT_COMMAND} --data.env_kwargs.noise_scale 0 "
        "--data.validations 5 --data.val_episodes 2"
    )
    assert re.fullmatch(f"best.ckpt {line}", "\n".join(read_report(capsys)))


def test_constant_reward_is_reported_by_the_command_and_by_fit(capsys):
    run_command(f"fit --data.env MountainCar-v0 {TINY_RUN_OPTIONS}")
    command_report = read_report(capsys)
    run_tiny_fit(lzapp.fit, "MountainCar-v0")
    assert read_report(capsys) == command_report
    assert "No reward was seen" in command_report[1] and "--data.teacher" in command_report[2]


def test_unsuccessful_run_suggests_settings(capsys):
    run_command(
        f"fit --data.env toys:Counter --data.env_kwargs.length 20 {TINY_RUN_OPTIONS} "
        "--model.search.discount .5"
    )
    text = "\n".join(read_report(capsys))
    assert "scores 210, and random play 210" in text and "No reward" not in text
    for part in ("predicts a discounted", "env_steps 480", "memory true", "discount 0.95"):
        assert part in text


def test_game_report_compares_with_a_random_opponent(capsys):
    run_command(
        f"fit --config tictactoe {TINY_RUN_OPTIONS} --model.search.val_simulations 32 "
        "--data.val_opponent mcts"
    )
    (line,) = read_report(capsys)
    assert line.endswith("against random play")


class OptimisticPolicy(RandomPolicy):
    def select_actions(self, agent_input, *_):
        output = super().select_actions(agent_input)
        return PolicyOutput(*output[:3], 100.0 - agent_input.step)


@pytest.mark.parametrize(("ending", "last"), [("terminated", 3), ("truncated", 98)])
def test_empirical_return_is_discounted_and_bootstraps_on_truncation(ending, last):
    data = train_module(lambda: toys.Counter(3, ending), env_steps=8, envs=2, batch_size=2).data
    agent = OptimisticPolicy(data.env_factory.spaces.actions, 0)
    actual = compute_values_and_returns(data.evaluator, agent, 0.5, 2, CPU)
    assert actual == ([100] * 2, [1 + 2 / 2 + last / 4] * 2)
