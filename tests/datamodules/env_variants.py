"""Variants of the environments in real_envs.py, and their scores under random play."""

import gymnasium as gym
import real_envs as real
from gymnasium.vector import SyncVectorEnv
from run_helpers import SHORT_RUN_SETTINGS

import lzapp
from lzapp.datamodules.baselines import RandomPolicy
from lzapp.datamodules.distributed import RankInfo
from lzapp.datamodules.evaluation import Evaluator
from lzapp.kernels.execution.devices import CPU


def create_env_factory(env, **settings):
    data = lzapp.SelfPlayDataModule(env, **SHORT_RUN_SETTINGS | {"val_episodes": 12} | settings)
    data.resolve_settings(lzapp.EfficientZero())
    return data.env_factory


def evaluate_factory(env_factory):
    return Evaluator(env_factory, 0, RankInfo())(RandomPolicy(env_factory.spaces.actions, 0), CPU)


def evaluate_random_policy(env, **settings):
    return evaluate_factory(create_env_factory(env, **settings))


def create_subclass(base=real.CueEnv, **members):
    return type("Variant", (base,), members)


def create_step_variant(transform):
    return create_subclass(step=lambda self, action: transform(*real.CueEnv.step(self, action)))


def create_mask_variant(**members):
    return create_subclass(real.IllegalActionEnv, **members)


def create_wrapped_vector_factory(make, vector_class=SyncVectorEnv, **options):
    return lambda num_envs: gym.vector.VectorWrapper(vector_class([make] * num_envs, **options))
