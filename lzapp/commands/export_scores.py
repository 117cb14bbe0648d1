"""Scores an exported agent.onnx and its searching agent on the same episodes."""

import argparse
import math
from pathlib import Path
from typing import Any

import torch

from lzapp.commands.agent_options import create_env_factory_from_options
from lzapp.datamodules.evaluation import format_mean_and_error
from lzapp.datamodules.policy import AgentInput, PolicyOutput
from lzapp.datamodules.spaces.observations import as_array
from lzapp.datamodules.spaces.spaces import MASK_KEY
from lzapp.evaluation import evaluate_agent
from lzapp.kernels.execution.onnx_backend import create_session
from lzapp.lightning_modules.agents.agent import Agent
from lzapp.lightning_modules.networks.export_policy import (
    MEMORY_KEY,
    NEXT_MEMORY_KEY,
    assemble_action,
)


class ExportedAgent(Agent):
    """An agent that runs the agent.onnx at `path`, which was exported from `original`."""

    def __init__(self, path: Path, original: Agent) -> None:
        super().__init__(original.spaces, original.game)
        self.onnx_session = create_session(path.read_bytes())
        if original.memory_size:
            self.memory_size = next(
                x.shape[1] for x in self.onnx_session.get_inputs() if x.name == MEMORY_KEY
            )

    def select_actions(
        self,
        agent_input: AgentInput,
        explore: bool = False,
        generator: torch.Generator | None = None,
    ) -> PolicyOutput:
        """Return the file's actions and memory. The policy and the values are NaN."""
        actions, row_count = self.spaces.actions, agent_input.batch_size
        inputs: dict[str, Any] = {MASK_KEY: agent_input.legal}
        if agent_input.legal is None:
            inputs[MASK_KEY] = torch.ones(row_count, actions.count, dtype=torch.bool)
        if actions.count == sum(actions.sizes):  # the file reads a mask of this width per entry
            inputs[MASK_KEY] = actions.split_mask(as_array(inputs[MASK_KEY]))
        for part, stack in zip(self.spaces.parts, agent_input.observation, strict=True):
            frames = stack if self.spaces.frame_stack > 1 else stack[:, 0]
            raw = part.restore_offset(as_array(frames))
            inputs |= {part.name: raw, f"{part.name}_in": raw}
        if self.memory_size:
            inputs[MEMORY_KEY] = (
                agent_input.recurrent_state or self.create_initial_recurrent_state(row_count)
            ).memory
        feed = {
            graph_input.name: as_array(inputs[graph_input.name])
            for graph_input in self.onnx_session.get_inputs()
        }
        names = [output.name for output in self.onnx_session.get_outputs()]
        arrays = self.onnx_session.run(names, feed)
        outputs = dict(zip(names, arrays, strict=True))
        action = actions.encode(
            [assemble_action(actions, outputs, row) for row in range(row_count)]
        )
        nan_values = torch.full([row_count], math.nan)
        memory = torch.from_numpy(outputs[NEXT_MEMORY_KEY]) if self.memory_size else None
        return PolicyOutput(action, nan_values[:, None], nan_values, nan_values, memory=memory)


def compare_scores(agent: Agent, path: Path, options: argparse.Namespace) -> str:
    """Return a sentence with the scores of the file `path` and of `agent`.

    Raises:
        LzappError: If the environment is unavailable.
    """
    episodes = options.episodes or agent.data_config.get("val_episodes") or 20
    env_factory = create_env_factory_from_options(
        agent, options, val_episodes=episodes, positions=None
    )
    policy_score, search_score = (
        format_mean_and_error(evaluate_agent(policy, env_factory, options.seed)["return"])
        for policy in (ExportedAgent(path, agent), agent)
    )
    return (
        f"{path} scores {policy_score}, and the agent with search {search_score}, "
        f"over {episodes} episodes."
    )
