"""Exclusive instances, subprocesses and asynchronous vector environments."""

import signal
import sys

import gymnasium as gym
import numpy as np
import pytest
import real_envs as real
import torch
import toys
from gymnasium.vector import AsyncVectorEnv
from run_helpers import SHORT_RUN_SETTINGS, create_trainer, train_module

from lzapp.datamodules.replay.storage import TRUNCATED

from .env_variants import (
    create_env_factory,
    create_subclass,
    evaluate_factory,
    evaluate_random_policy,
)


def create_validating_trainer():
    return create_trainer(val_check_interval=3, check_val_every_n_epoch=None)


def test_validation_of_exclusive_instance_does_not_change_training():
    settings = SHORT_RUN_SETTINGS | {"envs": 1, "val_episodes": 2}
    modules = [
        train_module(env, trainer=create_validating_trainer(), **settings)
        for env in (real.SingleInstance, real.CueEnv)
    ]
    replays = [module.loop.replay.get_arrays() for module in modules]
    modules[0].data.close()
    torch.testing.assert_close(*replays, atol=0, rtol=0)
    assert len(modules[0].scores["return"]) == 2 and not real.SingleInstance.is_open


def test_episode_lost_to_validation_is_stored_as_truncated():
    env = create_subclass(
        real.SingleInstance,
        is_terminated=lambda _: False,
        get_observation=lambda _: np.random.default_rng().random(2),
    )
    settings = SHORT_RUN_SETTINGS | {"envs": 1, "val_episodes": 1, "val_max_steps": 2}
    module = train_module(env, trainer=create_validating_trainer(), **settings)
    replay = module.loop.replay.get_arrays()
    module.data.close()
    starts = (replay["step"][1:64] == 0).nonzero()[:, 0]
    assert len(starts) and (replay["step_type"][starts] == TRUNCATED).all()


def test_once_per_process_env_trains_in_subprocesses(monkeypatch):
    monkeypatch.setattr(real.OncePerProcess, "made", False)
    module = train_module(real.OncePerProcess, subprocess=True, **SHORT_RUN_SETTINGS)
    module.data.close()
    assert module.scores["length"] == [5] * 4 and not real.OncePerProcess.made


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere, processes are spawned.")
def test_subprocess_inherits_registered_id(monkeypatch):
    spec = gym.envs.registration.EnvSpec(
        "Registered-v0", create_subclass(get_reward=lambda self, action: 1.0)
    )
    monkeypatch.setitem(gym.registry, spec.id, spec)
    assert evaluate_random_policy(spec.id, subprocess=True, val_episodes=1)["return"] == [5]


def test_subprocess_uses_openmp_after_parent_without_deadlock():
    def compute_mean(self, action):
        signal.alarm(20)  # a deadlock would otherwise hang the test
        torch.set_num_threads(2)
        return float(torch.ones(1_000_000).mean())

    torch.set_num_threads(2)
    try:
        torch.ones(1_000_000).mean()
        scores = evaluate_random_policy(
            create_subclass(get_reward=compute_mean), subprocess=True, val_episodes=1
        )
    finally:
        torch.set_num_threads(1)
    assert scores["return"] == [5]


def test_subprocesses_have_distinct_global_rng_states():
    env = create_subclass(get_reward=lambda self, action: np.random.random())
    assert len(set(evaluate_random_policy(env, subprocess=True)["return"])) == 12


def test_async_vector_environment_loses_no_action():
    def make_vector(num_envs):
        return AsyncVectorEnv([toys.Counter] * num_envs, shared_memory=False, context="fork")

    scores = evaluate_random_policy(make_vector, envs=2, val_episodes=6)
    assert (scores["return"], scores["length"]) == ([6] * 6, [3] * 6)


def test_validation_steps_no_env_beyond_its_quota():
    steps = []
    env_factory = create_env_factory(
        create_subclass(real.UnevenCueEnv, get_reward=lambda self, action: steps.append(1) or 0)
    )
    steps.clear()
    scores = evaluate_factory(env_factory)
    assert len(steps) == sum(scores["length"]) < 12 * max(scores["length"])
