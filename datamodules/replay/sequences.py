"""Sequences of consecutive replay steps, over which recurrent states are recomputed.

Axes: N sequences of T steps, which may span episodes; B samples; S stacked frames; D action
dimensions; M entries of a recurrent state.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lzapp.datamodules.policy import RecurrentState
from lzapp.datamodules.replay.storage import RingStorage, take_rows


class SequenceBatch(NamedTuple):
    """The inputs of the recurrent network for N sequences."""

    frames: tuple[Tensor, ...]  # each part [T, N, S, ...]
    action: Tensor  # [T, N] or [T, N, D], the action before each step
    not_first_step: Tensor  # bool [T, N], false at an episode's first step
    memory: Tensor  # [N, M], the stored recurrent state before the first step
    sample_indices: Tensor  # int64 [B], the samples' indices among the T * N steps


class RecurrentPolicy(Protocol):
    """A policy with a recurrent state."""

    def recompute_recurrent_states(self, sequences: SequenceBatch) -> RecurrentState:
        """Return the recurrent state before each of the T * N steps, under the current weights."""


class SequenceIndices:
    """The storage indices of N sequences. Past its environment's newest step, each repeats it.

    Args:
        storage: The storage to index.
        anchors: int64 [N], one storage index for each sequence.
        steps_before: How many steps before its anchor each sequence starts. It starts later if
            those steps have been overwritten.
        sequence_length: T.

    Attributes:
        indices: int64 [T, N].
        previous_indices: int64 [T, N], the index of the step before each.
        is_written: bool [T, N], false past the newest step.
        offsets: int64 [T, N], the steps since the requested start.
    """

    def __init__(
        self,
        storage: RingStorage,
        anchors: Tensor,
        steps_before: Tensor | int,
        sequence_length: int,
    ) -> None:
        capacity = storage.capacity_per_env
        env_indices = anchors // capacity
        write_counts = storage.write_counts[env_indices]
        start = write_counts - 1 - storage.count_newer_steps(anchors) - steps_before
        # In a full ring, the predecessors of the oldest steps have been overwritten.
        oldest = (write_counts - capacity + storage.spaces.frame_stack) * (write_counts > capacity)
        time = torch.arange(sequence_length, device=anchors.device)[:, None]
        step_numbers = start.maximum(oldest) + time
        self.storage = storage
        self.is_written = step_numbers < write_counts
        self.offsets = step_numbers - start
        step_numbers = step_numbers.minimum(write_counts - 1)
        self.indices = env_indices * capacity + step_numbers % capacity
        self.previous_indices = env_indices * capacity + (step_numbers - 1) % capacity

    def gather_batch(self, memory: Tensor, sample_indices: Tensor) -> SequenceBatch:
        """Read the sequences from storage.

        Args:
            memory: [storage rows, M], the recurrent state after each stored observation.
            sample_indices: int64 [B], passed through to the result.
        """
        transitions = self.storage.transitions
        frames = self.storage.get_frame_stacks(self.indices.flatten(), None, 0)
        not_first_step = take_rows(transitions.step, self.indices) > 0
        return SequenceBatch(
            frames=tuple(part.unflatten(0, self.indices.shape) for part in frames),
            action=take_rows(transitions.action, self.previous_indices),
            not_first_step=not_first_step,
            memory=memory[self.previous_indices[0]] * not_first_step[0, :, None],
            sample_indices=sample_indices,
        )
