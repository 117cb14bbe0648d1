"""An episode's return, length and metrics are those that the environment gave."""

import gymnasium as gym
import numpy as np
import pytest
import real_envs as real
import toys
from gymnasium import wrappers
from run_helpers import SHORT_RUN_SETTINGS, train_module

from .env_variants import create_subclass, create_wrapped_vector_factory, evaluate_random_policy


class RunningRewardScale(gym.RewardWrapper):
    total = count = 0

    def reward(self, reward):
        self.total, self.count = self.total + reward, self.count + 1
        return reward / (1 + self.total)


class Noisy(gym.ObservationWrapper):
    def observation(self, observation):
        return observation + np.random.normal(size=2)


@pytest.mark.parametrize(
    "env",
    [
        real.NormalisedRewards,
        lambda: wrappers.ClipReward(real.NormalisedRewards(), -0.1, 0.1),
        lambda: RunningRewardScale(real.NormalisedRewards.Inner()),
        lambda: Noisy(real.NormalisedRewards.Inner()),
    ],
)
@pytest.mark.parametrize("repeat", [1, 2])
def test_return_sums_unnormalized_rewards(env, repeat):
    assert evaluate_random_policy(env, action_repeat=repeat)["return"] == [5] * 12


def test_limit_beyond_the_default_cap_is_kept():
    long = evaluate_random_policy(
        lambda: wrappers.TimeLimit(toys.Counter(-1), 2100), val_episodes=1
    )
    assert long["length"] == [2100]


@pytest.mark.parametrize(
    "env", [real.SuccessOnlyWhenTrue, create_wrapped_vector_factory(real.SuccessOnlyWhenTrue)]
)
def test_absent_flag_counts_as_false(env):
    scores = evaluate_random_policy(env)
    assert scores["is_success"] == scores["return"] and 0 < sum(scores["return"]) < 12


def test_absent_flag_counts_as_false_in_training():
    data = SHORT_RUN_SETTINGS | {"env_steps": 160}
    logged = train_module(real.SuccessOnlyWhenTrue, **data).trainer.callback_metrics
    assert 0 < logged["train/is_success"] == logged["train/return"] < 1


def test_info_metrics_keep_values_and_do_not_replace_reserved_names():
    env = create_subclass(
        get_info=lambda self: {"return": 77, "gap": 0.5 if self.cue else 0, "far": self.cue or None}
    )
    scores = evaluate_random_policy(env, info_metrics=["return", "gap", "far"])
    assert max(scores["return"]) <= 5 and scores["info_return"] == [77] * 12
    assert set(scores["gap"]) == {0, 0.5} and scores["far"] == [1] * scores["gap"].count(0.5)
