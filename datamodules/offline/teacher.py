"""Policies that replace random actions in the warm-up: a user's function, or an agent."""

import contextlib
import copy
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lzapp.configs.class_paths import ClassPath
from lzapp.datamodules.envs.vec_env import VecEnv
from lzapp.datamodules.envs.worker_vec_env import WorkerVecEnv
from lzapp.datamodules.exploration.explorer import ExplorationContext
from lzapp.datamodules.policy import Policy, RecurrentState
from lzapp.datamodules.seeding import make_generator
from lzapp.datamodules.spaces.spaces import (
    MASK_KEYS,
    MASK_METHOD,
    ObservationPart,
    Spaces,
)
from lzapp.errors import LzappError

# Returns an encoded action for each of the E environments: int64 [E], or float32 [E, D].
Teacher = Callable[[VecEnv, ExplorationContext], Tensor]
WARMUP_EPSILON = 0.8  # the fraction of random actions in the warm-up of a pretrained agent


def select_epsilon_greedy(vec_env: VecEnv, context: ExplorationContext) -> Tensor:
    """Return the agent's actions, each replaced at random with probability `WARMUP_EPSILON`.

    This retries actions that a pretrained agent has stopped taking, whose returns may have changed.
    """
    action = context.action
    actions = vec_env.spaces.actions
    noise = torch.rand(len(action), 1 + actions.count, generator=make_generator(context.seed))
    noise = noise.to(action.device)
    is_greedy = noise[:, 0] >= WARMUP_EPSILON
    scores = noise[:, 1:]
    if actions.continuous:
        return action.where(is_greedy[:, None], 2 * scores - 1)
    if context.situation.legal is not None:
        scores = scores + context.situation.legal
    return action.where(is_greedy, scores.argmax(1))


class AgentTeacher:
    """A `Teacher` that runs a trained agent without exploration, as validation does."""

    def __init__(self, agent: Policy) -> None:
        self.agent = agent
        self.recurrent_state: RecurrentState | None = None

    def __call__(self, vec_env: VecEnv, context: ExplorationContext) -> Tensor:
        agent_input = vec_env.agent_input.with_recurrent_state(self.recurrent_state)
        spaces = getattr(self.agent, "spaces", None)
        if isinstance(spaces, Spaces):
            stacks = map(
                _convert_offset, agent_input.observation, vec_env.spaces.parts, spaces.parts
            )
            agent_input = agent_input._replace(observation=tuple(stacks))
        output = self.agent.select_actions(agent_input)
        self.recurrent_state = output.get_recurrent_state(output.action)
        return output.action


def _convert_offset(frames: Tensor, source: ObservationPart, target: ObservationPart) -> Tensor:
    if source.offset == target.offset:
        return frames
    shift = source.get_offset("float64") - target.get_offset("float64")
    return frames + torch.as_tensor(shift).to(frames)


class FunctionTeacher:
    """A `Teacher` that calls a function from one observation to one action, both unencoded.

    Args:
        function: The function or its import path. It receives the action mask if it has a
            parameter named in `MASK_KEYS`.

    Raises:
        LzappError: `function` is not callable; or, in a call, it fails or its action is invalid.
    """

    def __init__(self, function: str | Callable[..., Any]) -> None:
        self.class_path = ClassPath("data.teacher", function, {})
        self.function = self.class_path.import_target()
        if not callable(self.function) or isinstance(self.function, type):
            raise self.class_path.create_error(
                "must be a function of an observation, or a .ckpt file"
            )
        with self.class_path.wrap_errors("cannot be called"):
            parameters = inspect.signature(self.function).parameters
        self.mask_parameter = next((key for key in MASK_KEYS if key in parameters), None)
        self.takes_entry_masks = False  # True once it has rejected a joint mask

    def __call__(self, vec_env: VecEnv, context: ExplorationContext) -> Tensor:
        actions = [
            self._select_action(vec_env, env_index) for env_index in range(len(vec_env.env_ids))
        ]
        return torch.cat(actions).to(vec_env.device)

    def _select_action(self, vec_env: VecEnv, env_index: int) -> Tensor:
        """Pass the joint mask, or the per-entry mask to a function that requires that layout.

        `action_masks`, the parameter of sb3-contrib, gets the environment's layout. Other
        parameters get the joint mask until the function fails or returns an illegal action.
        """
        legal = vec_env.agent_input.legal
        joint_mask = None if legal is None else legal[env_index].numpy(force=True).copy()
        if (
            joint_mask is None
            or not self.mask_parameter
            or not _has_entry_masks(vec_env, env_index, joint_mask)
        ):
            return self._call_function(vec_env, env_index, joint_mask)
        if self.mask_parameter != MASK_METHOD and not self.takes_entry_masks:
            with contextlib.suppress(LzappError):  # an error with another cause recurs below
                return self._call_function(vec_env, env_index, joint_mask)
        self.takes_entry_masks = True
        (entry_mask,) = vec_env.spaces.actions.split_mask(joint_mask[None])
        return self._call_function(vec_env, env_index, entry_mask)

    def _call_function(self, vec_env: VecEnv, env_index: int, mask: np.ndarray | None) -> Tensor:
        """Return the function's validated and encoded action, with a batch size of 1."""
        actions = vec_env.spaces.actions
        observation = _get_raw_observation(vec_env, env_index)
        with self.class_path.wrap_errors("failed"):
            options = {self.mask_parameter: copy.copy(mask)} if self.mask_parameter else {}
            result = self.function(observation, **options)
        try:
            raw_action = result.numpy(force=True) if isinstance(result, Tensor) else result
            (action,) = actions.encode([raw_action], clip=True)  # as a controller saturates
        except (LzappError, TypeError, ValueError) as error:
            raise self.class_path.create_error(
                f"returned {result!r:.60}, which is none of {actions}"
            ) from error
        legal = vec_env.agent_input.legal
        if legal is not None and not legal[env_index, int(action)]:
            raise self.class_path.create_error(f"chose {result!r}, which the action mask forbids")
        return action[None]


def _has_entry_masks(vec_env: VecEnv, env_index: int, joint_mask: np.ndarray) -> bool:
    """Whether the environment has a separate mask for each of several action entries."""
    actions = vec_env.spaces.actions
    if len(actions.sizes) == 1:
        return False
    if (
        isinstance(vec_env, WorkerVecEnv)
        and (mask := vec_env.raw_transitions[env_index].mask) is not None
    ):
        return mask.shape[1] == sum(actions.sizes)
    (product_mask,) = actions.encode_mask(actions.split_mask(joint_mask[None]), 1)
    return np.array_equal(product_mask, joint_mask)


def _get_raw_observation(vec_env: VecEnv, env_index: int) -> Any:
    """Return a copy of one environment's latest observation, or of a game's position."""
    agent_input = vec_env.agent_input
    if agent_input.position is not None:
        return agent_input.position[env_index].numpy(force=True).copy()
    if isinstance(vec_env, WorkerVecEnv):  # it retains text and the original dtypes
        values = vec_env.raw_transitions[env_index].parts
    else:
        frames = [stack[env_index, -1].numpy(force=True) for stack in agent_input.observation]
        values = list(map(ObservationPart.restore_offset, vec_env.spaces.parts, frames))
    leaves = []
    for part, value in zip(vec_env.spaces.parts, values, strict=True):
        if not isinstance(value, str):
            value = value.copy() if value.ndim else value.item()
        leaves.append((part.path, value))
    return _unflatten_observation(leaves)


def _unflatten_observation(leaves: list[tuple[list[Any], Any]]) -> Any:
    """Build nested dicts and tuples from (path, value) pairs."""
    if not leaves[0][0]:
        return leaves[0][1]
    branches = {
        key: _unflatten_observation([(path[1:], value) for path, value in leaves if path[0] == key])
        for key in dict.fromkeys(path[0] for path, _ in leaves)
    }
    return tuple(branches.values()) if [*branches] == [*range(len(branches))] else branches
