"""A `VecEnv` that restores unfinished episodes by replaying their actions from their seeds."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lzapp.datamodules.envs.metrics import InfoMetrics
from lzapp.datamodules.envs.vec_env import VecEnv, VecEnvArgs
from lzapp.errors import LzappError

MAX_REPLAYED_STEPS = 100_000  # a longer unfinished episode restarts on resume


class ResumableVecEnv(VecEnv):
    """The base of the Gymnasium adapters, whose environments' state cannot be saved.

    Args:
        info_metrics: The keys of an episode's last `info` to report.
        args: The arguments of `VecEnv`.
    """

    def __init__(self, info_metrics: InfoMetrics, *args: *VecEnvArgs) -> None:
        super().__init__(*args)
        self.info_metrics = info_metrics
        self.action_history: list[list[Any]] = [[] for _ in self.env_ids]

    def _record_actions(self, actions: Tensor) -> None:
        for history, action in zip(self.action_history, actions.tolist(), strict=True):
            if len(history) < MAX_REPLAYED_STEPS:
                history.append(action)

    def _clear_autoreset(self) -> None:
        """Discard an autoreset, so that the next episode starts from its seed."""

    def _read_part(self, part_index: int, values: Any, done: Any) -> Tensor:
        """Encode one observation part, [E, ...]. `done` is None, or one flag per environment."""
        part = self.spaces.parts[part_index]
        try:
            return torch.from_numpy(part.encode_values(values, from_environment=True))
        except LzappError:
            rows = [
                self._read_part_row(part_index, index, values[index], done)
                for index in range(self.num_envs)
            ]
            return torch.from_numpy(np.stack(rows))

    def _read_part_row(self, part_index: int, env_index: int, value: Any, done: Any) -> np.ndarray:
        """No action follows a last observation, so the previous one replaces an invalid one."""
        try:
            if isinstance(value, LzappError):
                raise value
            return self.spaces.parts[part_index].encode_values([value], from_environment=True)[0]
        except LzappError:
            if done is None or not done[env_index]:
                raise
            return self.agent_input.observation[part_index][env_index, -1].cpu().numpy()

    def _compute_checksum(self, env_index: int) -> int:
        parts = (part[env_index].cpu().numpy().tobytes() for part in self.agent_input.observation)
        return zlib.crc32(b"".join(parts))

    def _get_env_state(self, env_index: int) -> dict[str, Any]:
        return {
            "actions": torch.tensor(self.action_history[env_index]),
            "checksum": self._compute_checksum(env_index),
        }

    def _restore_episodes(self, states: Sequence[dict[str, Any]]) -> np.ndarray:
        # The environments can only step together, so their replays are aligned to end at offset 0.
        start_offsets = np.array([-len(state["actions"]) for state in states])
        episode_indices = self.episode_indices.copy()
        self.reset()
        for offset in range(start_offsets.min(), 1):
            if (is_starting := start_offsets == offset).any():
                self.episode_indices[is_starting] = episode_indices[is_starting] - 1
                self._clear_autoreset()
                self.start_next_episodes(is_starting)
            if offset == 0:
                break
            legal = self.agent_input.legal
            actions = self.get_default_actions().cpu()
            for index in np.flatnonzero(start_offsets <= offset).tolist():
                action = states[index]["actions"][offset]
                if legal is None or legal[index, action]:  # a divergence is detected below
                    actions[index] = action
            self.step(actions)
        self._clear_autoreset()
        return np.array(
            [
                self._compute_checksum(index) == state["checksum"]
                and self.episode_lengths[index] == state["length"]
                and self.episode_returns[index] == state["score"]
                for index, state in enumerate(states)
            ]
        )
