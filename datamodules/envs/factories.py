"""Selects the `EnvFactory` for the `env` setting, and defines those of Atari and of games."""

import dataclasses
from collections.abc import Sequence

import torch

from lzapp.configs.data_settings import DataSettings, to_builtin_types
from lzapp.datamodules.envs import atari
from lzapp.datamodules.envs.env_errors import wrap_env_errors
from lzapp.datamodules.envs.env_factory import EnvFactory
from lzapp.datamodules.envs.game_vec_env import GameVecEnv
from lzapp.datamodules.envs.gym_factories import create_gym_factory
from lzapp.datamodules.envs.vec_env import VecEnv
from lzapp.datamodules.games.checker import check_game
from lzapp.datamodules.games.game import Game
from lzapp.datamodules.games.opponents import make_opponent
from lzapp.datamodules.spaces.spaces import Spaces
from lzapp.errors import require

LONG_GAME_MOVES = 36  # mean moves in random play; Connect Four takes 21, and Othello 60


class AtariEnvFactory(EnvFactory):
    """Creates `AtariVecEnv`s of the game that `env_id` registers."""

    def __init__(self, settings: DataSettings, env_id: str) -> None:
        super().__init__(settings)
        require(
            not settings.wrappers and settings.action_repeat == 1,
            "Atari runs in ale-py's vector environment, which takes no data.wrappers or "
            "data.action_repeat. Set its options, such as frameskip, in data.env_kwargs.",
        )
        self.game_name = atari.get_game_name(env_id)
        envs = atari.make_atari_env(self.game_name, 1, settings.env_kwargs)
        self.spaces = Spaces.from_gym_spaces(
            envs.single_observation_space, envs.single_action_space
        )

    @property
    def traits(self) -> set[str]:
        """The traits of the spaces, and `atari`."""
        return super().traits | {"atari"}

    def _get_default_limit(self, is_training: bool) -> int:
        if is_training:
            return atari.MAX_TRAINING_EPISODE_STEPS
        return atari.MAX_VALIDATION_EPISODE_STEPS

    def create_vec_env(
        self, env_ids: Sequence[int], seed: int, is_training: bool, device: torch.device
    ) -> VecEnv:
        """Return an `AtariVecEnv`. In validation its games step independently."""
        constructor = atari.make_atari_env if is_training else atari.IndependentAtariEnvs
        envs = constructor(self.game_name, len(env_ids), self.settings.env_kwargs)
        args = (self.spaces, env_ids, seed, self.get_episode_limit(is_training), device)
        return atari.AtariVecEnv(self.game_name, is_training, envs, self.info_metrics, *args)


class GameEnvFactory(EnvFactory):
    """Creates `GameVecEnv`s of `game`, for self-play or against `settings.opponent`."""

    game: Game
    mean_game_length = 0.0  # in random play; set by `create_env_factory`

    def __init__(self, settings: DataSettings, game: Game) -> None:
        super().__init__(settings)
        require(
            not settings.wrappers and settings.action_repeat == 1 and not settings.subprocess,
            "data.wrappers, data.action_repeat and data.subprocess do not apply to games.",
        )
        require(settings.frame_stack == 1, "data.frame_stack does not apply to games.")
        require(game.players == 2 or not settings.opponent, "A one-player game has no opponent.")
        self.game = game
        self.opponent = make_opponent(settings.opponent, game) if settings.opponent else None
        players = 1 if self.opponent else game.players
        self.spaces = dataclasses.replace(game.get_spaces(), players=players)

    @property
    def traits(self) -> set[str]:
        """The traits of the spaces, and those of the rules."""
        conditions = {
            "opponent": self.opponent,
            "chance_nodes": self.game.outcomes,
            "long_game": self.mean_game_length >= LONG_GAME_MOVES,
        }
        return super().traits | {trait for trait, applies in conditions.items() if applies}

    def _get_default_limit(self, is_training: bool) -> int:
        return self.game.max_moves

    def create_vec_env(
        self, env_ids: Sequence[int], seed: int, is_training: bool, device: torch.device
    ) -> VecEnv:
        """Return a `GameVecEnv`. Only training starts with random opening moves."""
        args = (self.spaces, env_ids, seed, self.get_episode_limit(is_training), device)
        opening_moves = self.settings.opening_moves if is_training else 0
        return GameVecEnv(self.game, self.opponent, opening_moves, *args)


def create_env_factory(settings: DataSettings) -> EnvFactory:
    """Create and check what `settings.env` names, and return its factory.

    Raises:
        LzappError: It cannot be created, fails a start-up check, or does not fit the settings.
    """
    env = settings.env
    require(env, "Name an environment with --data.env, or a preset with --config.")
    with wrap_env_errors(f"Making '{to_builtin_types(env)}'"):
        if isinstance(env, str) and env.removeprefix("ale_py:").startswith("ALE/"):
            source: EnvFactory | Game = AtariEnvFactory(settings, env.removeprefix("ale_py:"))
        else:
            source = create_gym_factory(settings)
        if isinstance(source, Game):
            factory = GameEnvFactory(settings, source)
            factory.has_alternating_turns, factory.mean_game_length = check_game(source)
            return factory
    require(not settings.opponent, f"data.opponent needs a two-player game, and {env} is not one.")
    return source
