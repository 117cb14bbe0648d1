"""Matches a trained agent to an environment, for both training and loading."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lzapp.configs.data_settings import DataSettings
from lzapp.configs.import_policy import find_untrusted_env_imports
from lzapp.configs.model_settings import ModelSettings
from lzapp.datamodules.games.game import Game
from lzapp.datamodules.games.registry import find_built_in_game
from lzapp.datamodules.spaces.spaces import Spaces, find_difference, find_observation_difference
from lzapp.errors import LzappError, require
from lzapp.lightning_modules.agents.agent import Agent
from lzapp.lightning_modules.agents.composite import Composite

if TYPE_CHECKING:
    from lzapp.datamodules.envs.env_factory import EnvFactory


def require_compatible_spaces(trained: Spaces, actual: Spaces) -> None:
    """Raise an LzappError that names the difference, unless the agent can act in `actual`.

    The encodings may differ: see `apply_trained_encoding`.
    """
    difference = find_observation_difference(trained, actual)
    difference = difference or find_difference(trained, actual, ("parts", "players"))
    require(
        not difference,
        f"The agent was trained on {trained}, but this environment has {actual} ({difference}).",
    )


def apply_trained_encoding(env_factory: "EnvFactory", trained: Spaces) -> None:
    """Make `env_factory` encode observations as the agent's spaces, `trained`, do.

    Raises:
        LzappError: The spaces differ in more than their encoding.
    """
    require_compatible_spaces(trained, env_factory.spaces)
    env_factory.spaces = dataclasses.replace(env_factory.spaces, parts=trained.parts)


def apply_image_settings(env_factory: "EnvFactory", settings: ModelSettings) -> None:
    """Make `env_factory` encode tables as images, if it has none and a setting requires one."""
    parts = env_factory.spaces.parts
    needs_image = env_factory.spaces.sketch or any(
        member.network.spatial or member.loss.motion
        for member in settings.get_member_settings().values()
    )
    if needs_image and all(part.kind != "image" for part in parts):
        parts = [
            dataclasses.replace(part, kind="image", is_table=False) if part.is_table else part
            for part in parts
        ]
        env_factory.spaces = dataclasses.replace(env_factory.spaces, parts=parts)


def restore_spaces_and_game(
    metadata: Mapping[str, Any], env: Any, source: object
) -> tuple[Spaces, Game | None]:
    """Return a checkpoint's spaces, and its game if it has one.

    Args:
        metadata: The checkpoint's entry "lzapp".
        env: The game, which is required if the checkpoint may not import it.
        source: The checkpoint's name in error messages.

    Raises:
        LzappError: The game is not trusted, or does not have the saved spaces.
    """
    config = metadata["config"]
    spaces = Spaces.from_dict(metadata["spaces"])
    if not spaces.is_game:
        return spaces, None
    require(
        env or "data.env" not in find_untrusted_env_imports(config),
        f"{source} was trained on the game {config['data']['env']}, which it may not import by "
        "itself. If you trust it, name it again as env.",
    )
    game = _create_game(env or config["data"]["env"], config["data"]["env_kwargs"])
    require_compatible_spaces(spaces, game.get_spaces())
    return spaces, game


def _create_game(env: Any, env_kwargs: dict[str, Any]) -> Game:
    if isinstance(env, str) and (game_constructor := find_built_in_game(env)):
        return game_constructor(**env_kwargs)
    # Imported here, so that loading an agent of a built-in game does not import the environments.
    from lzapp.datamodules.envs.factories import create_env_factory

    game = create_env_factory(DataSettings(env=env, env_kwargs=env_kwargs)).game
    if game is None:
        raise LzappError(f"{env} is not a game.")
    return game


def combine_agents(
    agents: Mapping[str, Agent], settings: ModelSettings, data_config: dict[str, Any]
) -> Agent:
    """Set each agent's `data_config`, and return the only agent or the team of them."""
    for agent in agents.values():
        agent.data_config = data_config
    if not settings.members:
        return next(iter(agents.values()))
    return Composite(agents, settings.decision, settings.decider, settings.observers)
