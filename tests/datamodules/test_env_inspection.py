"""The start-up checks separate invalid environments from merely random or stateful ones."""

import time

import gymnasium as gym
import numpy as np
import pytest
import real_envs as real
import torch
from gymnasium import spaces
from run_helpers import SHORT_RUN_SETTINGS, create_trainer, train_module

import lzapp
from lzapp.datamodules.games.checker import check_game

from .env_variants import create_subclass


def train_and_get_returns(env, **settings):
    return train_module(env, **SHORT_RUN_SETTINGS | settings).scores["return"]


class Goal(gym.Wrapper):
    def __init__(self, sample_goal):
        super().__init__(real.CueEnv())
        self.sample_goal, self.goals, self.episodes = sample_goal, spaces.Box(0, 1, (2,)), 0

    def reset(self, **options):
        self.episodes += 1
        self.goal = self.sample_goal(self)
        observation, info = self.env.reset(**options)
        return observation - self.goal, info

    def step(self, action):
        observation, _, *rest = self.env.step(action)
        return observation - self.goal, 10 + 1e-9 * self.episodes, *rest


@pytest.mark.parametrize(
    "sample_goal", [lambda x: x.goals.sample(), lambda x: x.episodes % 5, lambda x: time.time() % 1]
)
def test_wrapper_may_sample_goals_and_count_episodes(sample_goal):
    assert train_and_get_returns(lambda: Goal(sample_goal)) == pytest.approx([50] * 4)


def test_reward_normalizer_is_found_with_sparse_rewards_and_unseeded_observations():
    class Scaled(gym.RewardWrapper):
        square = 1

        def reward(self, reward):
            self.square = 0.9 * self.square + 0.1 * reward**2
            return reward / self.square**0.5

    env = create_subclass(
        get_reward=lambda self, action: float(self.time == 4),
        get_observation=lambda self: np.random.default_rng().random(2),
    )
    assert train_and_get_returns(lambda: Scaled(env())) == [1] * 4


def test_instances_may_share_a_generator():
    def reset(self, seed):
        self.observation_space.seed(seed)
        return real.CueEnv.reset(self, seed)

    env = create_subclass(
        reset=reset,
        get_observation=lambda self: self.observation_space.sample(),
        get_reward=lambda *_: 1,
    )
    assert train_and_get_returns(env) == [5] * 4


@pytest.mark.parametrize("first", [1, 3])
def test_intermittent_mask_is_applied(first):
    env = create_subclass(
        real.IllegalActionEnv,
        get_info=lambda self: {"action_mask": np.arange(4) == 2} if self.time == first else {},
        get_reward=lambda self, action: float(self.time == first and action == 2),
    )
    assert train_and_get_returns(env) == [1] * 4


def test_mask_synonym_is_applied_under_casting_wrapper():
    cast = create_subclass(gym.ActionWrapper, action=lambda self, action: int(action))
    env = create_subclass(
        real.IllegalActionEnv,
        valid_action_mask=lambda self: np.arange(4) == self.time % 4,
        get_reward=lambda self, action: float(action == self.time % 4),
    )
    assert train_and_get_returns(lambda: cast(env())) == [5] * 4


def test_bounds_from_a_global_generator_are_the_same_in_every_run():
    def sample(self):
        self.action_space = spaces.Box(0, np.random.uniform(1, 2), (1,))

    env = create_subclass(__init__=sample, get_reward=lambda *_: 0)
    first, second = (lzapp.SelfPlayDataModule(env).env_factory.spaces for _ in range(2))
    assert first == second


def test_success_flag_seen_only_in_training_is_zero_in_validation():
    env = create_subclass(get_info=lambda self: {"is_success": True} if self.done else {})
    assert train_module(env, **SHORT_RUN_SETTINGS, val_max_steps=2).scores["is_success"] == [0] * 4


def test_tensors_may_have_gradients_and_close_may_fail():
    one = torch.ones(2, requires_grad=True)
    env = create_subclass(
        get_observation=lambda _: one, get_reward=lambda *_: one[0], close=lambda self: self.viewer
    )
    with pytest.warns(UserWarning, match="close raised AttributeError"):
        assert train_and_get_returns(env) == [5] * 4


def test_agent_accepts_list_of_masks():
    env = create_subclass(action_space=spaces.MultiDiscrete([2, 3]), get_reward=lambda *_: 0)
    assert train_module(env, **SHORT_RUN_SETTINGS).agent().act(
        [0, 0], [[0, 1], [0, 0, 1]]
    ).tolist() == [1, 2]


def test_fractional_player_is_refused():
    with pytest.raises(lzapp.LzappError, match="player is not 0 or 1"):
        check_game(create_subclass(real.FewOpenings, player=lambda self, state: state[:, 1] / 2)())


def test_wrapper_that_renumbers_actions_above_a_mask_is_refused():
    class Mirrored(gym.Wrapper):
        def step(self, action):
            return self.env.step(3 - action)

    with pytest.raises(lzapp.LzappError, match="mask beneath it forbids"):
        train_and_get_returns(lambda: Mirrored(real.MaskByMethod()))


def test_unmasked_replay_resumes_with_masked_env():
    train_module(
        real.IllegalActionEnv,
        trainer=(trainer := create_trainer(max_steps=3)),
        **SHORT_RUN_SETTINGS,
    )
    trainer.save_checkpoint("plain.ckpt")
    before = trainer.lightning_module.loop.replay.storage.write_counts.sum()
    module, data = (
        lzapp.EfficientZero(),
        lzapp.SelfPlayDataModule(real.MaskByMethod, **SHORT_RUN_SETTINGS),
    )
    create_trainer(max_epochs=-1).fit(module, datamodule=data, ckpt_path="plain.ckpt")
    assert module.scores["return"] == [0] * 4
    assert module.loop.replay.storage.write_counts.sum() > before
