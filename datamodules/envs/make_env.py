"""Constructs the environment or game that the `env` setting names."""

import importlib.util
import inspect
import os
import re
import sys
import warnings
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv

from lzapp.configs.data_settings import DataSettings, to_builtin_types
from lzapp.configs.imports import import_object
from lzapp.datamodules.envs.env_errors import wrap_error
from lzapp.datamodules.envs.registration import find_registering_module, register_plugins
from lzapp.datamodules.games.game import Game
from lzapp.datamodules.games.registry import BUILT_IN_GAMES, find_built_in_game
from lzapp.errors import LzappError, format_suggestion, import_extra, require


def make_env(settings: DataSettings, num_envs: int = 1, **options: Any) -> Any:
    """Return a wrapped `gym.Env`, a `VectorEnv` or a `Game`.

    Args:
        settings: `env`, `env_kwargs`, `wrappers` and the episode limit are read.
        num_envs: Passed to a factory that has this parameter.
        options: Keyword arguments that override `env_kwargs`.

    Raises:
        LzappError: The name is unknown, or the constructor fails.
    """
    name = to_builtin_types(settings.env)
    try:
        return _construct_env(settings, num_envs, options)
    except (gym.error.NameNotFound, gym.error.NamespaceNotFound) as error:
        raise LzappError(f"Unknown environment '{name}'.{_get_unknown_env_hint(name)}") from error
    except LzappError:
        raise
    except gym.error.DependencyNotInstalled as error:
        raise wrap_error(error, name) from error
    except Exception as error:
        if "render_mode" in options and "render_mode" in str(error):
            raise LzappError(
                f"{name} cannot be drawn: it must take render_mode='rgb_array', and its render "
                "must then return an image."
            ) from error
        raise LzappError(f"Cannot make '{name}': {type(error).__name__}: {error}") from error


def is_vector_factory(settings: DataSettings) -> bool:
    """Return whether `settings.env` is a factory with a `num_envs` parameter."""
    env: Any = settings.env
    if isinstance(env, str) and (find_built_in_game(env) or not _is_class_path(env)):
        return False
    factory = import_object(env)
    return callable(factory) and "num_envs" in inspect.signature(factory).parameters


def _get_unknown_env_hint(env: str) -> str:
    name = env.rpartition(":")[2]
    if module := find_registering_module(name):
        return f" {module} registers it: use {module}:{name}."
    return format_suggestion(name, [*gym.registry, *BUILT_IN_GAMES]) or (
        f" If a package registers it, install that and use PACKAGE:{name}."
    )


def _construct_env(settings: DataSettings, num_envs: int, options: dict[str, Any]) -> Any:
    env: Any = settings.env
    options = {**settings.env_kwargs, **options}
    if isinstance(env, Game):
        return env
    if isinstance(env, str) and (game := find_built_in_game(env)):
        return game(**options)
    if isinstance(env, str) and (env_id := _resolve_gymnasium_id(env, "render_mode" in options)):
        if settings.max_episode_steps:
            options["max_episode_steps"] = settings.max_episode_steps * settings.action_repeat
        instance: Any = gym.make(env_id, disable_env_checker=True, **options)
    else:
        factory = import_object(env)
        require(
            callable(factory),
            f"env must be an id, or a class or function that makes environments, not {factory!r}.",
        )
        if is_vector_factory(settings):
            options["num_envs"] = num_envs
        instance = factory(**options)
    if isinstance(instance, Game | VectorEnv):
        return instance
    require(
        isinstance(instance, gym.Env),
        f"{env} gave {type(instance).__name__}, not an Env or a Game.",
    )
    for wrapper in settings.wrappers:
        for path, arguments in (wrapper if isinstance(wrapper, dict) else {wrapper: {}}).items():
            instance = import_object(path)(instance, **arguments)
    return instance


def _resolve_gymnasium_id(env: str, needs_rendering: bool) -> str | None:
    """Import what registers `env`, and return its id; None if it is a class path."""
    module, _, name = env.rpartition(":")
    if name.startswith("dm_control/"):
        if sys.platform == "linux" and not os.environ.get("DISPLAY"):
            # The renderer is chosen once, at import, and looking for a display prints warnings.
            os.environ.setdefault("MUJOCO_GL", "egl" if needs_rendering else "disable")
        with warnings.catch_warnings():  # dm_control enables its deprecation warnings globally
            import_extra("dm_control", "dmc", name)
            import_extra("shimmy", "dmc", name)
    elif module:
        import_object(module)
        register_plugins(module, name)
    elif name.startswith(("MiniGrid-", "BabyAI-")) and name not in gym.registry:
        require(
            importlib.util.find_spec("minigrid"), f"{name} needs MiniGrid: pip install minigrid"
        )
        import_object("minigrid")
    return None if _is_class_path(env) else name


def _is_class_path(env: str) -> bool:
    module, _, name = env.rpartition(":")
    if not re.fullmatch(r"[\w.]+", name) or not (module or "." in name):
        return False
    if module:  # it may register an id that looks like a class's name
        import_object(module)
    return name not in gym.registry
