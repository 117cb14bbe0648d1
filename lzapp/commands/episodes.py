"""Plays one episode or game with a trained agent, for the commands that show it."""

import argparse
import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from lzapp.commands.agent_options import create_env_factory_from_options
from lzapp.datamodules.envs.env_errors import wrap_env_errors
from lzapp.datamodules.envs.rollout import run_episodes
from lzapp.datamodules.envs.vec_env import VecEnv
from lzapp.datamodules.games.chance import sample_initial_states
from lzapp.datamodules.games.opponents import make_opponent
from lzapp.datamodules.games.rollout import play_games
from lzapp.datamodules.policy import AgentInput
from lzapp.datamodules.seeding import make_generator
from lzapp.lightning_modules.agents.agent import Agent


class EpisodeStep(NamedTuple):
    """One decision of an episode, or its final state, where `action` is None."""

    agent_input: AgentInput
    action: torch.Tensor | None  # [1] or [1, D]
    reward: float
    frame: Any  # an RGB array, or a game's text, before the action


def play_episode(
    agent: Agent, options: argparse.Namespace, render: bool = False
) -> Iterator[EpisodeStep]:
    """Return an iterator over the steps of one episode or game, ending with its final state.

    Args:
        agent: The agent that acts.
        options: The options of `add_agent_options`, and optionally a game's `opponent`.
        render: Whether to render an environment's frames. A game is always rendered.
    """
    if agent.game:
        return _play_game(agent, getattr(options, "opponent", None), options.seed)
    env_factory = create_env_factory_from_options(agent, options)
    return _play_env(agent, env_factory.create_single_episode_env(options.seed, render), render)


def _play_env(agent: Agent, vec_env: VecEnv, render: bool) -> Iterator[EpisodeStep]:
    def render_frame(agent_input: AgentInput) -> np.ndarray | None:
        return vec_env.render_frame(agent_input) if render else None

    with contextlib.closing(vec_env), wrap_env_errors():
        vec_env.reset()
        frame = render_frame(vec_env.agent_input)
        previous_return = 0.0
        for agent_input, action, result, metrics in run_episodes(agent, vec_env):
            episode_return = metrics[0]["return"] if metrics else float(vec_env.episode_returns[0])
            yield EpisodeStep(agent_input, action, episode_return - previous_return, frame)
            frame = render_frame(result.final)
            previous_return = episode_return
        yield EpisodeStep(result.final, None, 0.0, frame)


def _play_game(agent: Agent, opponent: str | None, seed: int) -> Iterator[EpisodeStep]:
    game = agent.game
    generator = make_generator(seed)
    assert game is not None
    second_player = make_opponent(opponent, game) if opponent else agent
    state = sample_initial_states(game, 1, generator)
    frame = game.render(state[0])
    for ply in play_games(game, agent, second_player, state, torch.zeros(1).long(), generator):
        yield EpisodeStep(ply.agent_input, ply.action, float(ply.reward), frame)
        frame = game.render(state[0])
    yield EpisodeStep(game.create_agent_input(state), None, 0.0, frame)
