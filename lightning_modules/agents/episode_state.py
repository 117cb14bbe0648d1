"""The frame stacks and memory of an agent's episodes, by thread. B rows, S stacked frames."""

import threading
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lzapp.datamodules.policy import AgentInput, RecurrentState
from lzapp.datamodules.spaces.frame_stack import create_initial_stack, push_frame
from lzapp.errors import LzappError, require
from lzapp.lightning_modules.agents.input_parsing import parse_bool_array


@dataclass
class EpisodeState:
    """The state of one caller's batch of episodes since `reset`."""

    frame_stacks: tuple[Tensor, ...] = ()  # each [B, S, ...]
    reset_mask: Tensor | None = None  # bool [B]
    memory: Tensor | None = None  # [B, M]
    action: Tensor | None = None  # the action taken after `memory`, if it is known
    owner_thread: threading.Thread | None = None

    def create_agent_input(self, frames: tuple[Tensor, ...], stack_size: int) -> AgentInput:
        """Return the stacks with `frames` appended and the recurrent state, without storing
        them.

        Raises:
            LzappError: If the batch size has changed, or the memory needs an unknown last action.
        """
        if not self.frame_stacks:
            return AgentInput(tuple(create_initial_stack(frame, stack_size) for frame in frames))
        require(
            len(frames[0]) == len(self.frame_stacks[0]), "Call reset() to change the batch size."
        )
        stacks = tuple(map(push_frame, self.frame_stacks, frames))
        if self.reset_mask is not None:
            for stack, frame in zip(stacks, frames, strict=True):
                stack[self.reset_mask] = create_initial_stack(frame, stack_size)[self.reset_mask]
        return AgentInput(stacks, recurrent_state=self._get_recurrent_state())

    def _get_recurrent_state(self) -> RecurrentState | None:
        is_continuing = None if self.reset_mask is None else ~self.reset_mask
        if self.memory is None or (is_continuing is not None and not is_continuing.any()):
            return None
        if self.action is None:
            raise LzappError("After perceive(), tell an agent with memory the action: call took().")
        return RecurrentState(
            self.memory if is_continuing is None else self.memory * is_continuing[:, None],
            self.action,
        )

    def record_action(self, action: Tensor) -> None:
        """Store the last action. Raises LzappError if it does not match the stored batch."""
        require(self.frame_stacks, "took() needs an observation first, from act, plan or perceive.")
        row_count = len(self.frame_stacks[0])
        require(len(action) == row_count, f"took() has {len(action)} actions for {row_count} rows.")
        self.action = action

    def reset_rows(self, finished: Any) -> None:
        """Mark the rows in the mask `finished`, [B] or a scalar, to restart at the next frame."""
        if not self.frame_stacks:
            return
        flags = np.atleast_1d(parse_bool_array(finished, "reset's mask"))
        row_count = len(self.frame_stacks[0])
        require(
            flags.shape in ((row_count,), (1,)),
            f"reset's mask has shape {list(flags.shape)}, but the batch has {row_count} rows.",
        )
        mask = torch.tensor(flags).expand(row_count)
        self.reset_mask = mask if self.reset_mask is None else self.reset_mask | mask


class EpisodeStore:
    """Stores one episode, which all threads share."""

    def __init__(self, latest: EpisodeState | None = None) -> None:
        self.latest = latest or EpisodeState()

    def start_episode(self) -> None:
        """Replace the caller's episode with an empty one."""
        self.latest = EpisodeState()

    def get_episode(self) -> EpisodeState:
        """Return the caller's episode."""
        return self.latest

    def acquire_episode(self) -> EpisodeState:
        """Return the caller's episode for writing. Raises LzappError if another thread owns it."""
        return self.get_episode()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (replace(self.get_episode(), owner_thread=None),)


class ThreadLocalEpisodeStore(EpisodeStore):
    """Gives each thread the episode that it started, or else the most recently started one."""

    def __init__(self, latest: EpisodeState | None = None) -> None:
        super().__init__(latest)
        self._thread_local = threading.local()

    def start_episode(self) -> None:
        self.latest = self._thread_local.episode = EpisodeState()

    def get_episode(self) -> EpisodeState:
        return getattr(self._thread_local, "episode", self.latest)

    def acquire_episode(self) -> EpisodeState:
        episode = self.get_episode()
        caller = threading.current_thread()
        episode.owner_thread = episode.owner_thread or caller
        # One episode that moved to another thread is indistinguishable from two interleaved ones.
        require(
            episode.owner_thread is caller,
            "The agent holds another thread's episode. Call reset() on the thread that "
            "runs the episode, or use a separate agent.session() for each episode.",
        )
        return episode
