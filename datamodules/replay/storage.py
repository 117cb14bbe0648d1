"""Stores transitions in raw units: one ring buffer for each environment, each frame once.

A row holds an observation and the action taken from it. An episode's final observation has a row
too, marked TERMINATED or TRUNCATED, with no action. The rings are concatenated, so the row of an
environment's n-th step has the index `env_index * capacity_per_env + n % capacity_per_env`.

Axes: T steps of a segment, E environments, B samples, S stacked frames, A actions.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lzapp.datamodules.policy import AgentInput, PolicyOutput
from lzapp.datamodules.pytree import move_to_device, tree_map, tree_where
from lzapp.datamodules.spaces.sketch import get_newest_frames
from lzapp.datamodules.spaces.spaces import Spaces

RUNNING, TERMINATED, TRUNCATED = 0, 1, 2  # values of `step_type`


class Transitions(NamedTuple):
    """The contents of storage rows. In a segment each field is [T, E, ...]."""

    frames: tuple[Tensor, ...]  # the newest frame of each observation part
    legal: Tensor | None  # bool [..., A]
    position: Tensor | None  # the true state of a game
    player: Tensor | None  # the player to move, in a two-player game
    step: Tensor  # decisions since the episode began, which bounds the frame stack
    action: Tensor
    reward: Tensor  # from the perspective of the player who moved
    step_type: Tensor  # uint8


class Segment(NamedTuple):
    """Consecutive vector steps, as a collector passes them to replay."""

    transitions: Transitions
    policy_outputs: tuple[PolicyOutput, ...]  # each learner's search results, fields [T, E, ...]
    is_present: Tensor  # bool [T, E], on the host; only some envs have a final observation
    weight_versions: tuple[int, ...]  # the update at which each learner's weights were copied


class RingStorage:
    """The transitions that all learners share.

    Args:
        spaces: The spaces of the stored frames and actions.
        example: One vector step, [E, ...], which determines the fields, shapes and dtypes.
        env_count: The number of rings.
        capacity_per_env: The rows of each ring.
        device: Where the arrays are allocated.

    Attributes:
        insert_step: int64 [rows], the run's environment steps when each row was written.
        write_counts: int64 [E], the rows ever written to each ring.
    """

    def __init__(
        self,
        spaces: Spaces,
        example: Transitions,
        env_count: int,
        capacity_per_env: int,
        device: torch.device,
    ) -> None:
        self.spaces = spaces
        self.env_count = env_count
        self.capacity_per_env = capacity_per_env
        self.device = device
        row_count = env_count * capacity_per_env
        self.transitions = tree_map(lambda field: allocate_zeros(row_count, field, device), example)
        self.insert_step = torch.zeros(row_count, dtype=torch.int64, device=device)
        self.write_counts = torch.zeros(env_count, dtype=torch.int64, device=device)
        self.env_offsets = torch.arange(env_count, device=device) * capacity_per_env

    def get_arrays(self) -> dict[str, Tensor]:
        """Return the arrays that have one entry for each row, by their stored names."""
        fields = self.transitions._asdict()
        arrays = {f"frames.{index}": part for index, part in enumerate(fields.pop("frames"))}
        arrays |= {name: array for name, array in fields.items() if array is not None}
        return arrays | {"insert_step": self.insert_step}

    def get_indices(self, step_numbers: Tensor) -> Tensor:
        """Return the indices of `step_numbers` [..., E], which count from each ring's first row."""
        return self.env_offsets + step_numbers % self.capacity_per_env

    def get_window_indices(self, indices: Tensor, offsets: Tensor) -> Tensor:
        """Return [B, n] indices, `offsets` ([n] or [B, n]) steps after `indices` in their rings."""
        positions = (indices % self.capacity_per_env)[:, None]
        return indices[:, None] - positions + (positions + offsets) % self.capacity_per_env

    def count_newer_steps(self, indices: Tensor) -> Tensor:
        """Return how many rows of the same ring were written after each of `indices`."""
        write_counts = take_rows(self.write_counts, indices // self.capacity_per_env)
        return (write_counts - 1 - indices) % self.capacity_per_env

    def get_frame_stacks(
        self, indices: Tensor, max_offsets: Tensor | None, future_frames: int
    ) -> tuple[Tensor, ...]:
        """Return each part's frame stack and future frames, [B, S + future_frames, ...].

        An episode's first frame is repeated before its start. The frame `max_offsets` [B] steps
        after each index is repeated beyond that offset.
        """
        window = indices[:, None]
        stack_size = self.spaces.frame_stack
        if stack_size > 1 or future_frames:
            offsets = torch.arange(1 - stack_size, future_frames + 1, device=self.device)
            offsets = offsets.maximum(-take_rows(self.transitions.step, window))
            if max_offsets is not None:
                offsets = offsets.minimum(max_offsets[:, None])
            window = self.get_window_indices(indices, offsets)
        return tuple(take_rows(frames, window) for frames in self.transitions.frames)

    def get_agent_input(self, indices: Tensor) -> AgentInput:
        """Return the agent's input at `indices` [B], without a recurrent state."""
        fields = self.transitions.legal, self.transitions.position, self.transitions.step
        legal, position, step = tree_map(lambda field: take_rows(field, indices), fields)
        return AgentInput(self.get_frame_stacks(indices, None, 0), legal, position, step)

    def move_to_device[Record](self, record: Record, device: torch.device) -> Record:
        """Move a record that was read from this storage, without traversing it if it is there."""
        return record if device == self.device else move_to_device(record, device)


def take_rows(array: Tensor, indices: Tensor) -> Tensor:
    """Return `array[indices]`. This is faster than indexing."""
    return array.index_select(0, indices.reshape(-1)).view(*indices.shape, *array.shape[1:])


def write_rows[Record](arrays: Record, indices: Tensor, rows: Record, mask: Tensor) -> None:
    """Write `rows` to `arrays` at `indices` [N], where `mask` [N] is set.

    The other rows are rewritten unchanged, since boolean indexing has a variable shape, which
    would prevent compilation and synchronise with a GPU.
    """

    def write_array(array: Tensor, new: Tensor) -> Tensor:
        return array.index_copy_(0, indices, tree_where(mask, new, take_rows(array, indices)))

    tree_map(write_array, arrays, rows)


def allocate_zeros(row_count: int, like: Tensor, device: torch.device) -> Tensor:
    """Return zeros [row_count, *like.shape[1:]]. On the CPU, pages are committed when written."""
    shape = (row_count, *like.shape[1:])
    if device.type != "cpu":
        return torch.zeros(shape, dtype=like.dtype, device=device)
    pages = np.zeros(math.prod(shape) * like.element_size(), np.uint8)
    return torch.from_numpy(pages).view(like.dtype).view(shape)


def create_transitions(
    spaces: Spaces, agent_input: AgentInput, player: Tensor | None, action: Tensor, reward: Tensor
) -> Transitions:
    """Return the rows [E, ...] of one vector step, with the step type RUNNING."""
    assert agent_input.step is not None
    return Transitions(
        frames=get_newest_frames(spaces, agent_input.observation),
        legal=agent_input.legal,
        position=agent_input.position,
        player=player if spaces.players == 2 else None,
        step=agent_input.step,
        action=action,
        reward=reward,
        step_type=torch.zeros_like(reward, dtype=torch.uint8),
    )
