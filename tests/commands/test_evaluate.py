"""`lzapp.evaluate`, against `lzapp validate`."""

import math
import random
from pathlib import Path

import gymnasium as gym
import pytest
import toys
from networks import create_learner
from run_helpers import SHORT_RUN_SETTINGS, TINY_RUN_OPTIONS, run_command, train_module

import lzapp

FIXTURES = Path(__file__).with_name("format_1")
CARTPOLE, GAME = (FIXTURES / name / "last.ckpt" for name in ("MuZero", "AlphaZero"))


class GlobalRngEnv(gym.Env):
    """Samples its reward from the global RNG, and reports `bonus` only if that is nonzero."""

    observation_space = gym.spaces.Box(0, 1, (4,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        return self.observation_space.low, {}

    def step(self, action):
        reward = random.randrange(3)
        return self.observation_space.low, reward, True, False, {"bonus": reward} if reward else {}


@pytest.fixture
def run_validate(monkeypatch):
    def get_scores(path, options=""):
        tables = []
        monkeypatch.setattr("lzapp.run.create_score_table", tables.append)
        run_command(
            f"validate --ckpt_path {path} --data.val_episodes 5 --seed_everything 7 {options}"
        )
        return tables[0]

    return get_scores


def test_evaluate_uses_the_saved_data_settings(run_validate):
    data = "--data.frame_stack 2 --data.action_repeat 2 --data.val_max_steps 9"
    wrappers = "--data.wrappers [toys.ScaledReward]"
    path = (
        run_command(
            f"fit --config cartpole {TINY_RUN_OPTIONS} {data} {wrappers} --trainer.max_steps 2"
        )
        / "last.ckpt"
    )
    with pytest.raises(lzapp.LzappError, match=r"add wrappers=\['toys.ScaledReward'\]"):
        lzapp.evaluate(path)
    scores = lzapp.evaluate(lzapp.load(path), episodes=5, seed=7, wrappers=[toys.ScaledReward])
    assert scores == run_validate(path, wrappers)
    assert max(scores["length"]) <= 9 < max(scores["return"])
    assert scores != lzapp.evaluate(path, episodes=5, seed=8, wrappers=[toys.ScaledReward])


def test_games_have_an_entry_each(run_validate):
    scores = lzapp.evaluate(GAME, episodes=5, seed=7, val_opponent="mcts:4")
    assert scores == run_validate(GAME, "--data.val_opponent mcts:4")
    assert {len(values) for values in scores.values()} == {5} and min(scores["length"]) >= 4


def test_agent_of_a_custom_game_needs_no_env_argument():
    data = SHORT_RUN_SETTINGS | {"val_episodes": 0, "val_opponent": "random"}
    agent = train_module(toys.Nim, {"arena": {"games": 2}}, **data).agent()
    assert lzapp.evaluate(agent, episodes=3) == lzapp.evaluate(agent, toys.Nim, episodes=3)


def test_a_team_starts_at_its_first_turn(run_validate):
    other = (
        run_command(
            f"fit --config cartpole {TINY_RUN_OPTIONS} --seed_everything 5 --trainer.max_steps 2"
        )
        / "last.ckpt"
    )
    Path("team.yaml").write_text(f"members: {{a: {CARTPOLE}, b: {other}}}")
    team = lzapp.load("team.yaml")
    team.act([0, 0, 0, 0])
    assert (
        lzapp.evaluate(team, episodes=5, seed=7) == run_validate("team.yaml")
        and team.turn_index == 1
    )


def test_scores_are_aligned_and_global_rng_is_unchanged():
    before = random.getstate()
    first, second = (
        lzapp.evaluate(CARTPOLE, GlobalRngEnv, episodes=300, info_metrics=["bonus"])
        for _ in range(2)
    )
    assert first["return"] == second["return"] and random.getstate() == before
    assert [0 if math.isnan(x) else x for x in first["bonus"]] == first["return"]
    assert len(first["return"]) == 300 and set(first["return"]) == {0, 1, 2}


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_only_in_a_terminal(terminal, monkeypatch, capsys):
    monkeypatch.setattr("lzapp.evaluation.PROGRESS_DELAY_SECONDS", 0)
    monkeypatch.setattr("rich.console.Console.is_terminal", terminal)
    monkeypatch.setenv("TERM", "xterm")
    lzapp.evaluate(CARTPOLE, episodes=3)
    output = capsys.readouterr()
    assert ("3/3" in output.err) == terminal == bool(output.err) and not output.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env": "Acrobot-v1"}, "was trained on"),
        ({"episodes": 0}, "episodes must be at least 1"),
        ({"seed": -1}, "seed must be"),
        ({"frame_stak": 2}, "Did you mean 'frame_stack'"),
        ({"agent": print}, "needs an agent"),
        ({"agent": create_learner().create_agent()}, "Name the environment"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(lzapp.LzappError, match=message):
        lzapp.evaluate(**{"agent": CARTPOLE} | arguments)
