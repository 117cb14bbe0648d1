"""Loads the agent and the environment that the options of `add_agent_options` name."""

import argparse
from typing import Any

import torch

from lzapp.configs.data_settings import ImportPurpose
from lzapp.configs.import_policy import resolve_allowed_imports
from lzapp.datamodules.envs.env_factory import EnvFactory
from lzapp.errors import LzappError
from lzapp.evaluation import create_agent_env_factory
from lzapp.lightning_modules.agents.agent import Agent
from lzapp.loading import load


def load_agent(path: str, options: argparse.Namespace) -> Agent:
    """Return the agent or team at `path`. Raises `LzappError` if the file or device is unusable."""
    search = {} if options.simulations is None else {"simulations": options.simulations}
    try:
        device = torch.zeros(0, device=options.device).device
    except (RuntimeError, AssertionError) as error:
        raise LzappError(f"The device '{options.device}' cannot be used: {error}") from error
    return load(path, device, env=options.env, parts=options.parts, **search)


def create_env_factory_from_options(
    agent: Agent, options: argparse.Namespace, **data: Any
) -> EnvFactory:
    """Return the factory of the agent's environment, overridden by `options` and then `data`."""
    if agent.game:  # the game was loaded with the agent
        return create_agent_env_factory(agent, data)
    values = {"env": options.env, "wrappers": options.wrappers}
    overrides = {key: value for key, value in values.items() if value is not None}
    dotted = {f"data.{key}": value for key, value in overrides.items()}
    # Check here, so that the error names the missing options in command-line syntax.
    resolve_allowed_imports(
        {"data": agent.data_config, "model": {}}, dotted, uses=[ImportPurpose.ENVIRONMENT]
    )
    return create_agent_env_factory(agent, overrides | data)
