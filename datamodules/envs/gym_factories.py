"""The factories of Gymnasium environments, single or vectorised."""

import contextlib
import dataclasses
import functools
import math
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium as gym
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from lzapp.configs.data_settings import DataSettings
from lzapp.datamodules.envs.env_errors import SHARED_INSTANCE_MESSAGE
from lzapp.datamodules.envs.env_factory import EnvFactory
from lzapp.datamodules.envs.env_inspection import has_shared_state, inspect_env, is_non_terminating
from lzapp.datamodules.envs.env_worker import EnvWorker, start_env_workers
from lzapp.datamodules.envs.gym_vec_env import (
    GymVecEnv,
    has_sub_env_attribute,
    require_num_envs,
    supports_partial_reset,
)
from lzapp.datamodules.envs.make_env import is_vector_factory, make_env
from lzapp.datamodules.envs.rng import use_fixed_seed, uses_global_rng
from lzapp.datamodules.envs.stateful_wrapper_check import create_running_statistics_error
from lzapp.datamodules.envs.termination_probe import TerminationProbe
from lzapp.datamodules.envs.validated_env import EnvSpec, ValidatedEnv
from lzapp.datamodules.envs.vec_env import VecEnv
from lzapp.datamodules.envs.worker_vec_env import WorkerVecEnv
from lzapp.datamodules.envs.wrapper_inspection import get_step_limit, get_wrapper_stack
from lzapp.datamodules.games.game import Game
from lzapp.datamodules.spaces.spaces import Spaces
from lzapp.errors import LzappError, require
from lzapp.kernels.execution.devices import CPU

type EnvConstructor = Callable[[], gym.Env]

LONG_EPISODE_STEPS = 1000  # agent steps


def create_gym_factory(settings: DataSettings) -> EnvFactory | Game:
    """Return the factory for what `settings.env` makes, or the game if it makes one."""
    if not is_vector_factory(settings) and settings.subprocess:  # none may start in this process
        return SingleEnvFactory(settings, None)
    env = _create_with_fixed_seed(functools.partial(make_env, settings))
    if isinstance(env, Game):
        return env
    if not isinstance(env, VectorEnv):
        if settings.subprocess:
            env.close()
        return SingleEnvFactory(settings, None if settings.subprocess else env)
    require(
        not settings.wrappers and settings.action_repeat == 1,
        "data.wrappers and data.action_repeat need single environments.",
    )
    if type(env) in (SyncVectorEnv, AsyncVectorEnv):
        return SubEnvFactory(settings, env)
    return VectorEnvFactory(settings, env)


class GymEnvFactory(EnvFactory):
    """The base of the factories of Gymnasium environments."""

    @property
    def traits(self) -> set[str]:
        """The traits of the spaces, and those of the episodes."""
        # A mask can stop a repeat early, and may first appear at any step.
        repeat = self.settings.action_repeat if self.spaces.actions.continuous else 1
        limit = self.settings.max_episode_steps or math.ceil((self.declared_limit or 0) / repeat)
        conditions = {
            "long_episodes": limit >= LONG_EPISODE_STEPS,
            "non_terminating": self.is_non_terminating,
        }
        return super().traits | {trait for trait, applies in conditions.items() if applies}


class SingleEnvFactory(GymEnvFactory):
    """Creates `WorkerVecEnv`s. It first inspects one instance, and tests a second beside it.

    Args:
        settings: The data settings.
        first_env: The instance to inspect, or None to run every instance in a subprocess.

    Attributes:
        single_instance_reason: Why only one instance can be open at a time; empty if several can.
    """

    def __init__(self, settings: DataSettings, first_env: gym.Env | None) -> None:
        super().__init__(settings)
        self.uses_subprocess = first_env is None
        self.env_spec = EnvSpec(action_repeat=settings.action_repeat)
        self.single_instance_reason = ""
        self._termination_probe = TerminationProbe()
        self._training_vec_env_ref: Callable[[], WorkerVecEnv | None] = lambda: None
        constructor = (
            self._get_constructors(settings, 1)[0] if first_env is None else lambda: first_env
        )
        (worker,) = self._start_workers([functools.partial(_create_with_fixed_seed, constructor)])
        with contextlib.closing(worker):
            properties = worker.call_function(inspect_env)
            self.env_spec, self.spaces, self.declared_limit, self.has_mask = properties
            self._check_second_instance(worker)
            if {"multi_dim_actions", "long_episodes"} <= self.traits:
                self.is_non_terminating = is_non_terminating(worker, self.spaces)

    def _check_second_instance(self, first: EnvWorker) -> None:
        try:
            (second,) = self._start_workers(self._get_constructors(self.settings, 1))
        except LzappError as error:
            self.single_instance_reason = f"a second instance failed: {error}"
            return
        with contextlib.closing(second):
            require(
                self.uses_subprocess
                or first.validated_env.env.unwrapped is not second.validated_env.env.unwrapped,
                SHARED_INSTANCE_MESSAGE,
            )
            if has_shared_state(first, second, self.spaces):
                self.single_instance_reason = "its instances share state"

    def _get_constructors(
        self, settings: DataSettings, num_envs: int, **options: Any
    ) -> list[EnvConstructor]:
        return [functools.partial(_make_single_env, settings, **options)] * num_envs

    def _start_workers(
        self, constructors: list[EnvConstructor], max_episode_steps: int | None = None
    ) -> list[EnvWorker]:
        spec = self.env_spec._replace(max_episode_steps=max_episode_steps)
        return start_env_workers(
            [functools.partial(ValidatedEnv, constructor, spec) for constructor in constructors],
            self.uses_subprocess,
        )

    def _create_worker_vec_env(
        self,
        env_ids: Sequence[int],
        seed: int,
        is_training: bool,
        device: torch.device,
        **options: Any,
    ) -> WorkerVecEnv:
        settings = self.settings
        limit = self.get_episode_limit(is_training)
        time_limit_override = settings.max_episode_steps and limit.max_steps
        if not is_training and settings.val_max_steps:
            settings = dataclasses.replace(settings, max_episode_steps=limit.max_steps)
        if reason := self.single_instance_reason:
            hint = "" if self.uses_subprocess else " or --data.subprocess true"
            require(
                len(env_ids) == 1,
                f"Only one instance of the environment can be open at a time ({reason}). "
                f"Set --data.envs 1{hint}.",
            )
            limit = limit._replace(probe_length=None)  # the probe needs a second instance

        def start_workers(num_envs: int = len(env_ids)) -> list[EnvWorker]:
            try:
                constructors = self._get_constructors(settings, num_envs, **options)
                return self._start_workers(constructors, time_limit_override)
            except LzappError as error:
                if not reason or self.uses_subprocess:
                    raise
                raise LzappError(
                    f"{error}. If it starts only once in a process, set --data.subprocess true."
                ) from error

        can_episode_end = functools.partial(
            self._termination_probe.can_episode_end, lambda: start_workers(1), limit.max_steps or 0
        )
        args = (self.spaces, env_ids, seed, limit, device)
        return WorkerVecEnv(start_workers, self.has_mask, can_episode_end, self.info_metrics, *args)

    def create_vec_env(
        self, env_ids: Sequence[int], seed: int, is_training: bool, device: torch.device
    ) -> VecEnv:
        """Return a `WorkerVecEnv` with one new instance for each id."""
        vec_env = self._create_worker_vec_env(env_ids, seed, is_training, device)
        if is_training and self.single_instance_reason:
            self._training_vec_env_ref = weakref.ref(vec_env)
        return vec_env

    def get_max_validation_envs(self, world_size: int) -> int:
        """Return a lower limit where instances are exclusive, or each takes a process."""
        if self.single_instance_reason:
            return world_size
        if self.uses_subprocess:
            return self.settings.envs
        return super().get_max_validation_envs(world_size)

    @contextlib.contextmanager
    def open_validation_vec_env(
        self, env_ids: Sequence[int], seed: int, device: torch.device
    ) -> Iterator[VecEnv]:
        """Yield a `VecEnv`. If only one instance can be open, training's is closed meanwhile."""
        with contextlib.ExitStack() as stack:
            training_vec_env = self._training_vec_env_ref()
            if training_vec_env and training_vec_env.workers:
                stack.enter_context(training_vec_env.close_temporarily())
            yield stack.enter_context(super().open_validation_vec_env(env_ids, seed, device))

    def create_single_episode_env(self, seed: int, render: bool) -> VecEnv:
        """Return an environment for one episode, whose `reset` gets `seed` itself."""
        options = {"render_mode": "rgb_array"} if render else {}
        vec_env = self._create_worker_vec_env([0], seed, False, CPU, **options)
        vec_env.episode_quota[:] = 1
        vec_env.fixed_seed = seed
        return vec_env


class SubEnvFactory(SingleEnvFactory):
    """Steps the sub-environments of a plain `SyncVectorEnv` or `AsyncVectorEnv` directly."""

    def __init__(self, settings: DataSettings, envs: VectorEnv) -> None:
        if isinstance(envs, AsyncVectorEnv):
            envs.close()
        super().__init__(settings, envs.envs[0] if isinstance(envs, SyncVectorEnv) else None)

    def _get_constructors(
        self, settings: DataSettings, num_envs: int, **options: Any
    ) -> list[EnvConstructor]:
        envs = make_env(settings, num_envs, **options)
        require_num_envs(envs, num_envs)
        if isinstance(envs, SyncVectorEnv):
            return [functools.partial(lambda env: env, env) for env in envs.envs]
        envs.close()
        return list(envs.env_fns)


class VectorEnvFactory(GymEnvFactory):
    """Creates `GymVecEnv`s of a native or wrapped vector environment, after inspecting `envs`."""

    def __init__(self, settings: DataSettings, envs: VectorEnv) -> None:
        super().__init__(settings)
        with contextlib.closing(envs):
            self.declared_limit = get_step_limit(envs)
            self.uses_global_rng = uses_global_rng(functools.partial(self._inspect_envs, envs))
            for layer in get_wrapper_stack(envs):
                if getattr(layer, "update_running_mean", False):
                    raise create_running_statistics_error(type(layer).__name__, "values")
            if has_sub_env_attribute(envs, "update_running_mean"):
                raise create_running_statistics_error("a normalising wrapper", "values")

    def _inspect_envs(self, envs: VectorEnv) -> None:
        """Read the spaces after a reset, which may replace them, and probe partial resets."""
        envs.reset(seed=0)
        self.spaces = Spaces.from_gym_spaces(
            envs.single_observation_space, envs.single_action_space
        )
        self.has_partial_reset = supports_partial_reset(envs)

    def create_vec_env(
        self, env_ids: Sequence[int], seed: int, is_training: bool, device: torch.device
    ) -> VecEnv:
        """Return a `GymVecEnv`.

        Raises:
            LzappError: `max_episode_steps` exceeds a limit inside a native vector environment.
        """
        envs = make_env(self.settings, len(env_ids))
        if requested := self.settings.max_episode_steps:
            if has_sub_env_attribute(envs, "_max_episode_steps"):
                envs.unwrapped.set_attr("_max_episode_steps", sys.maxsize)  # `VecEnv` truncates
            elif requested > (self.declared_limit or requested):
                envs.close()
                raise LzappError(
                    f"data.max_episode_steps ({requested}) cannot raise the limit of "
                    f"{self.declared_limit} inside {type(envs.unwrapped).__name__}. Pass it to the "
                    "vector environment in your factory."
                )
        args = (self.spaces, env_ids, seed, self.get_episode_limit(is_training), device)
        return GymVecEnv(
            envs, self.has_partial_reset, self.uses_global_rng, self.info_metrics, *args
        )


def _create_with_fixed_seed(constructor: Callable[[], Any]) -> Any:
    """The first instance's spaces hold for the run, so random ones must repeat on a resume."""
    with use_fixed_seed():
        return constructor()


def _make_single_env(settings: DataSettings, **options: Any) -> gym.Env:
    env = make_env(settings, **options)
    require(isinstance(env, gym.Env), "data.subprocess applies only to single environments.")
    return env
