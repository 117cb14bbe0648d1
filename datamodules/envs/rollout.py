"""Runs a policy without exploration, to score or to record its episodes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lzapp.datamodules.envs.env_errors import wrap_env_errors
from lzapp.datamodules.envs.vec_env import StepResult, VecEnv
from lzapp.datamodules.policy import AgentInput, Policy, RecurrentState
from lzapp.datamodules.pytree import tree_index


class RolloutStep(NamedTuple):
    """One vector step."""

    agent_input: AgentInput
    action: Tensor
    result: StepResult
    episode_metrics: list[dict[str, float]]  # of the finished episodes that count towards a quota


def run_episodes(agent: Policy, vec_env: VecEnv) -> Iterator[RolloutStep]:
    """Yield vector steps until each environment has finished its quota of episodes.

    `vec_env` must just have been reset. The caller may lower its `episode_quota` between steps.
    """
    recurrent_state = None
    while (is_active := vec_env.is_below_quota).any():
        agent_input = vec_env.agent_input.with_recurrent_state(recurrent_state)
        action, recurrent_state = _select_actions(agent, agent_input, vec_env, is_active)
        with wrap_env_errors():
            result = vec_env.step(action)
        if recurrent_state:
            result = result._replace(final=result.final.with_recurrent_state(recurrent_state))
        metrics = [value for index, value in result.episode_metrics.items() if is_active[index]]
        yield RolloutStep(agent_input, action, result, metrics)


def _select_actions(
    agent: Policy, agent_input: AgentInput, vec_env: VecEnv, is_active: np.ndarray
) -> tuple[Tensor, RecurrentState | None]:
    """Search only the active rows. The others need an action, as some `VecEnv`s step all rows."""
    if is_active.all():
        output = agent.select_actions(agent_input)
        return output.action, output.get_recurrent_state(output.action)
    rows = torch.tensor(np.flatnonzero(is_active), device=vec_env.device)
    output = agent.select_actions(tree_index(agent_input, rows))
    action = vec_env.get_default_actions().index_copy_(0, rows, output.action)
    if output.memory is None:
        return action, None
    memory = output.memory.new_zeros(vec_env.num_envs, output.memory.shape[1])
    return action, RecurrentState(memory.index_copy_(0, rows, output.memory), action)
