"""The interface through which training and validation create environments."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import torch

from lzapp.configs.data_settings import OBSERVATION_SETTINGS, DataSettings
from lzapp.datamodules.envs.env_errors import wrap_env_errors
from lzapp.datamodules.envs.metrics import InfoMetrics
from lzapp.datamodules.envs.vec_env import EpisodeLimit, VecEnv
from lzapp.datamodules.games.game import Game
from lzapp.datamodules.spaces.spaces import Spaces
from lzapp.kernels.execution.devices import CPU

# An episode counts as non-terminating after this many agent steps, and this multiple of its
# declared limit: wrappers may take many agent steps for each step that the limit counts.
NON_TERMINATING_STEPS, DECLARED_LIMIT_FACTOR = 100_000, 100
MIN_PROBE_LENGTH = 2_000
MAX_VALIDATION_ENVS = 128


class EnvFactory:
    """Describes one environment or game, and creates `VecEnv`s of it.

    Attributes:
        spaces: The observation and action spaces.
        game: The rules, if it is a game.
        has_alternating_turns: In a two-player game, no player moves twice in a row.
        declared_limit: The result of `get_step_limit`. The environment enforces it.
        is_non_terminating: No action ends an episode, even one that rules out further reward.
    """

    spaces: Spaces
    game: Game | None = None
    has_alternating_turns = True
    declared_limit: int | None = None
    is_non_terminating = False

    def __init__(self, settings: DataSettings) -> None:
        self.settings = settings
        self.info_metrics = InfoMetrics(settings.info_metrics)

    @property
    def traits(self) -> set[str]:
        """The properties by which default settings are selected."""
        return self.spaces.traits

    def apply_settings(self, settings: DataSettings) -> None:
        """Replace the settings by the resolved ones, and update `spaces` from them."""
        self.settings = settings
        changes = {key: getattr(settings, key) for key in OBSERVATION_SETTINGS}
        self.spaces = dataclasses.replace(self.spaces, **changes)

    def get_episode_limit(self, is_training: bool) -> EpisodeLimit:
        """Return when lzapp truncates an episode that the environment has not ended."""
        settings = self.settings
        user_limit = (None if is_training else settings.val_max_steps) or settings.max_episode_steps
        max_steps = user_limit or self._get_default_limit(is_training)
        is_unlimited = not (max_steps or self.declared_limit)
        if is_training:
            # Episodes with no known limit may be endless or just long: a growing cap serves both.
            cap = settings.episode_cap if self.is_non_terminating or is_unlimited else 0
            return EpisodeLimit(max_steps, cap, bool(user_limit))
        fallback = max(NON_TERMINATING_STEPS, DECLARED_LIMIT_FACTOR * (self.declared_limit or 0))
        # No training episode can be longer than this.
        probe_length = max(MIN_PROBE_LENGTH, settings.env_steps // settings.envs)
        return EpisodeLimit(
            max_steps or fallback, 0, bool(user_limit), probe_length if is_unlimited else None
        )

    def _get_default_limit(self, is_training: bool) -> int | None:
        """Return the limit, in agent steps, that lzapp must enforce for this environment."""
        return None

    def create_vec_env(
        self, env_ids: Sequence[int], seed: int, is_training: bool, device: torch.device
    ) -> VecEnv:
        """Return a new `VecEnv`, which the caller must reset and close."""
        raise NotImplementedError

    def get_max_validation_envs(self, world_size: int) -> int:
        """Return how many environments validation may open on all ranks together."""
        return MAX_VALIDATION_ENVS

    @contextlib.contextmanager
    def open_validation_vec_env(
        self, env_ids: Sequence[int], seed: int, device: torch.device
    ) -> Iterator[VecEnv]:
        """Yield a new `VecEnv` for validation, and close it afterwards."""
        with wrap_env_errors():
            vec_env = self.create_vec_env(env_ids, seed, False, device)
        with contextlib.closing(vec_env):
            yield vec_env

    def create_single_episode_env(self, seed: int, render: bool) -> VecEnv:
        """Return one validation environment with a quota of one episode."""
        vec_env = self.create_vec_env([0], seed, False, CPU)
        vec_env.episode_quota[:] = 1
        return vec_env
