"""When lzapp truncates an episode that the environment does not end."""

import gymnasium as gym
import pytest
import torch
import toys
from gymnasium.vector import SyncVectorEnv

from lzapp.configs.data_settings import DataSettings
from lzapp.configs.migration import migrate_section
from lzapp.datamodules.envs.factories import create_env_factory
from lzapp.datamodules.envs.rollout import run_episodes
from lzapp.datamodules.policy import PolicyOutput
from lzapp.kernels.execution.devices import CPU

from .env_variants import create_subclass


def create_training_vec_env(env, **settings):
    vec_env = create_env_factory(DataSettings(env, **settings)).create_vec_env([0], 0, True, CPU)
    vec_env.reset()
    return vec_env


def run_and_get_endings(vec_env, steps):
    """Return each finished episode's length, and whether it was truncated."""
    results = [vec_env.step(torch.tensor([0])) for _ in range(steps)]
    return [(x.episode_metrics[0]["length"], x.truncated[0]) for x in results if x.episode_metrics]


def test_episode_cap_truncates_looping_agent():
    cliff = next(name for name in gym.registry if name.startswith("CliffWalking-"))
    assert run_and_get_endings(create_training_vec_env(cliff), 800) == [(250, True), (500, True)]


def make_vector(num_envs):
    return gym.vector.VectorWrapper(SyncVectorEnv([lambda: toys.Counter(20)] * num_envs))


@pytest.mark.parametrize("env", [lambda: toys.Counter(20), make_vector])
def test_episode_cap_doubles_until_episodes_end(env):
    scores = run_and_get_endings(create_training_vec_env(env, episode_cap=4), 4 + 8 + 16 + 40)
    assert scores == [(4, True), (8, True), (16, True), (20, False), (20, False)]


def test_episode_that_ends_at_the_cap_does_not_raise_it():
    vec_env = create_training_vec_env(lambda: toys.Counter(4), episode_cap=4)
    run_and_get_endings(vec_env, 8)
    assert not vec_env.cap_doublings.any()


def test_limit_replaces_the_cap():
    limited = create_training_vec_env(
        lambda: gym.wrappers.TimeLimit(toys.Counter(-1), 9), episode_cap=4
    )
    user_limited = create_training_vec_env(
        lambda: toys.Counter(-1), episode_cap=4, max_episode_steps=9
    )
    assert (
        run_and_get_endings(limited, 18) == run_and_get_endings(user_limited, 18) == [(9, True)] * 2
    )


def test_cap_is_resumed():
    first, second = (
        create_training_vec_env(lambda: toys.Counter(-1), episode_cap=4) for _ in range(2)
    )
    run_and_get_endings(first, 4 + 6)
    assert not second.load_state_dict(first.state_dict()).any()
    assert (
        run_and_get_endings(second, 18) == run_and_get_endings(first, 18) == [(8, True), (16, True)]
    )


def test_format_1_run_has_no_cap():
    cap = migrate_section("data", {"format": 1})["episode_cap"]
    assert (
        run_and_get_endings(create_training_vec_env(lambda: toys.Counter(-1), episode_cap=cap), 300)
        == []
    )


class ConstantPolicy:
    def __init__(self, action):
        self.action = action

    def select_actions(self, agent_input):
        action = torch.full((agent_input.batch_size,), self.action)
        return PolicyOutput(action, action, action, action)


def run_validation(env_factory, action):
    """Return the length of two episodes of a constant action, and whether each was cut."""
    with env_factory.open_validation_vec_env([0, 1], 0, CPU) as vec_env:
        vec_env.episode_quota[:] = 1
        vec_env.reset()
        steps = run_episodes(ConstantPolicy(action), vec_env)
        return [(x["length"], "cut" in x) for step in steps for x in step.episode_metrics]


@pytest.fixture
def short_probe(monkeypatch):
    monkeypatch.setattr("lzapp.datamodules.envs.env_factory.MIN_PROBE_LENGTH", 20)
    monkeypatch.setattr("lzapp.datamodules.envs.env_factory.NON_TERMINATING_STEPS", 1000)


@pytest.mark.parametrize("subprocess", [False, True])
@pytest.mark.parametrize(("env_steps", "expected_length"), [(8, 20), (120, 30)])
def test_validation_cut_of_looping_agent_is_proportional_to_training(
    short_probe, env_steps, expected_length, subprocess
):
    settings = DataSettings("CliffWalking-v1", env_steps=env_steps, envs=4, subprocess=subprocess)
    assert run_validation(create_env_factory(settings), 0) == [(expected_length, True)] * 2


def test_validation_cuts_only_episodes_that_make_no_progress(short_probe):
    actions = []

    def get_reward(self, action):
        actions.append(action)
        self.position = (self.position if self.time else 0) + action
        return 0

    env = create_subclass(get_reward=get_reward, is_terminated=lambda self: self.position == 300)
    env_factory = create_env_factory(DataSettings(env, env_steps=8))
    actions.clear()
    for _ in range(2):
        assert run_validation(env_factory, 0) == [(20, True)] * 2
    assert len(actions) == 1000 + 4 * 20  # one probe serves all four episodes
    assert run_validation(env_factory, 1) == [(300, False)] * 2
