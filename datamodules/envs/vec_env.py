"""The batched environment interface. E is the number of environments, and A of actions."""

import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lzapp.datamodules.policy import AgentInput
from lzapp.datamodules.pytree import move_to_device, tree_where
from lzapp.datamodules.seeding import derive_seed
from lzapp.datamodules.spaces.frame_stack import create_initial_stack, push_frame
from lzapp.datamodules.spaces.spaces import Spaces
from lzapp.errors import require


class EnvFrame(NamedTuple):
    """The current observation of each environment, before frame stacking."""

    parts: tuple[Tensor, ...]  # each [E, ...]
    legal: Tensor | None = None  # bool [E, A]
    position: Tensor | None = None  # [E, ...], the state of a game
    player: Tensor | None = None  # [E]


class RawStepResult(NamedTuple):
    """What a subclass of `VecEnv` returns from a step, before limits and resets are applied."""

    frame: EnvFrame  # where an episode has ended, its last observation
    reward: np.ndarray  # [E]
    terminated: np.ndarray  # bool [E]
    truncated: np.ndarray  # bool [E]
    info: dict[str, Any]
    raw_reward: np.ndarray | None = None  # [E], replaces `reward` in reported returns
    is_truncated_by_limit: np.ndarray | None = None  # bool [E]: lzapp ended it, not the environment


class StepResult(NamedTuple):
    """The result of `VecEnv.step`."""

    reward: np.ndarray  # [E]
    terminated: np.ndarray  # bool [E]
    truncated: np.ndarray  # bool [E], never together with `terminated`
    final: AgentInput  # before any environment was reset
    final_player: Tensor | None  # [E]
    episode_metrics: dict[int, dict[str, float]]  # of the finished episodes, by environment index
    is_idle: np.ndarray | None = None  # bool [E]: between two episodes, so the row is no transition


class EpisodeLimit(NamedTuple):
    """When lzapp truncates an episode. Lengths are in agent steps."""

    max_steps: int | None
    initial_cap: int = 0  # a lower limit, which doubles in an environment whenever it is reached
    is_user_limit: bool = False  # an episode counts as complete at `max_steps`
    probe_length: int | None = None  # the length at which `TerminationProbe` tests an episode


type VecEnvArgs = tuple[Spaces, Sequence[int], int, EpisodeLimit, torch.device]


class VecEnv:
    """E environments or games that step together, and reset when their episodes end.

    It stacks frames, enforces the episode limit, and accumulates returns and lengths. A subclass
    implements `_reset_envs`, `_step_envs`, `_get_env_state` and `_restore_episodes`.

    Args:
        spaces: The observation and action spaces.
        env_ids: The index of each environment among those of all ranks.
        seed: Together with an id and an episode index, it determines an episode's seed.
        episode_limit: When to truncate an episode.
        device: The device of `agent_input`.

    Attributes:
        agent_input: The current observations. `reset` and `step` replace it.
        player: In a game, the player to move, [E].
        episode_quota: [E]. An environment that has finished this many episodes need not step.
        is_idle: bool [E]. The environment awaits a reset, so its action has no effect.
        on_episodes_lost: Called with a mask, bool [E], of the environments whose episode was lost
            between two steps and has restarted.
        run_on_env_thread: Calls a function on the thread that created the environments.
    """

    def __init__(
        self,
        spaces: Spaces,
        env_ids: Sequence[int],
        seed: int,
        episode_limit: EpisodeLimit,
        device: torch.device,
    ) -> None:
        self.spaces = spaces
        self.env_ids = env_ids
        self.seed = seed
        self.episode_limit = episode_limit
        self.device = device
        self._is_on_cpu = device.type == "cpu"
        self.num_envs = num_envs = len(env_ids)
        self.episode_indices = np.zeros(num_envs, np.int64)
        self.episode_lengths = np.zeros(num_envs, np.int64)
        self.episode_returns = np.zeros(num_envs)
        self.cap_doublings = np.zeros(num_envs, np.int64)
        self.episode_quota = np.full(num_envs, np.inf)
        self.is_idle = np.zeros(num_envs, bool)
        self.agent_input: AgentInput
        self.player: Tensor | None
        self.on_episodes_lost: Callable[[np.ndarray], object] = lambda env_mask: None
        self.run_on_env_thread: Callable[[Callable[[], Any]], Any] = operator.call

    def _reset_envs(self, env_mask: np.ndarray) -> EnvFrame:
        """Start episodes where `env_mask` is true. The other rows of the result are ignored."""
        raise NotImplementedError

    def _step_envs(self, action: Tensor) -> RawStepResult:
        raise NotImplementedError

    def _get_learner_signals(self, raw_result: RawStepResult) -> tuple[np.ndarray, np.ndarray]:
        """Return the rewards and termination flags that the learner gets."""
        return raw_result.reward, raw_result.terminated

    def _get_task_metrics(self, raw_result: RawStepResult, env_index: int) -> dict[str, float]:
        return {}

    def _get_env_state(self, env_index: int) -> dict[str, Any]:
        raise NotImplementedError

    def _restore_episodes(self, states: Sequence[dict[str, Any]]) -> np.ndarray:
        """Restore the unfinished episodes, and return where that succeeded: bool [E]."""
        raise NotImplementedError

    def render_frame(self, agent_input: AgentInput) -> Any:
        """Return an image of the first environment, which is at `agent_input`, or None."""
        return None

    def close(self) -> None:
        """Release the environments."""

    @property
    def is_below_quota(self) -> np.ndarray:
        """bool [E]: the environment has finished fewer episodes than its `episode_quota`."""
        return self.episode_indices < self.episode_quota

    def get_episode_seed(self, env_index: int) -> int:
        """Return the seed of an environment's current episode."""
        return derive_seed(self.seed, self.env_ids[env_index], int(self.episode_indices[env_index]))

    def get_default_actions(self) -> Tensor:
        """Return an arbitrary legal action for each environment."""
        if (legal := self.agent_input.legal) is not None:
            return legal.byte().argmax(1)
        return self.spaces.actions.create_zeros(self.num_envs).to(self.device)

    def reset(self) -> None:
        """Start the current episode of every environment, and set `agent_input`."""
        frame = self._reset_and_validate(np.ones(self.num_envs, bool))
        self.agent_input = self._create_initial_input(frame)
        self.player = frame.player

    def _reset_and_validate(self, env_mask: np.ndarray) -> EnvFrame:
        frame = self._reset_envs(env_mask)
        _require_legal_actions(frame, env_mask)
        return self._to_device(frame)

    def step(self, action: Tensor) -> StepResult:
        """Step every environment, and reset those whose episode ends.

        Args:
            action: int64 [E], or float32 [E, D] in [-1, 1].

        Raises:
            LzappError: A reward is not finite, or an unfinished episode has no legal action.
        """
        raw = self._step_envs(action)
        require(math.isfinite(sum(raw.reward.tolist())), "The reward is NaN or infinite.")
        is_idle = self.is_idle.copy()
        self.episode_lengths += ~is_idle
        self.episode_returns += raw.reward if raw.raw_reward is None else raw.raw_reward
        done = raw.terminated | raw.truncated | self._is_at_limit(self.episode_lengths)
        metrics = {index: self._finish_episode(raw, index) for index in done.nonzero()[0].tolist()}

        frame = self._to_device(raw.frame)
        previous = self.agent_input
        assert previous.step is not None
        stacks = tuple(map(push_frame, previous.observation, frame.parts))
        self.agent_input = final = AgentInput(
            stacks, frame.legal, frame.position, previous.step + 1
        )
        self.player = frame.player
        reward, terminated = self._get_learner_signals(raw)
        if terminated is not raw.terminated and (terminated & ~done).any():
            self._set_initial_inputs(terminated & ~done, frame)
        if metrics or np.count_nonzero(is_idle):
            self.start_next_episodes(done)
        _require_legal_actions(raw.frame, ~done)
        return StepResult(
            reward, terminated, done & ~terminated, final, frame.player, metrics, is_idle
        )

    def _finish_episode(self, raw: RawStepResult, index: int) -> dict[str, float]:
        """Return the metrics of an episode, and double the cap if that truncated it."""
        length = self.episode_lengths[index]
        metrics = {"return": float(self.episode_returns[index]), "length": float(length)}
        metrics |= self._get_task_metrics(raw, index)
        if raw.terminated[index] or raw.truncated[index]:
            is_cut = raw.is_truncated_by_limit is not None and raw.is_truncated_by_limit[index]
        elif length == self.episode_limit.max_steps:
            is_cut = not self.episode_limit.is_user_limit
        else:
            is_cut = True
            self.cap_doublings[index] += 1
        if is_cut:
            metrics["cut"] = True
        return metrics

    def _is_at_limit(self, lengths: np.ndarray) -> np.ndarray:
        limit = self.episode_limit
        is_at_limit = lengths >= (limit.max_steps or sys.maxsize)
        if limit.initial_cap:
            is_at_limit |= lengths >= limit.initial_cap << self.cap_doublings
        return is_at_limit

    def start_next_episodes(self, env_mask: np.ndarray) -> None:
        """End the current episodes where `env_mask`, bool [E], is true, and start the next."""
        self.episode_indices[env_mask] += 1
        self.episode_lengths[env_mask] = self.episode_returns[env_mask] = 0
        self._start_episodes(env_mask)

    def _start_episodes(self, env_mask: np.ndarray) -> None:
        self._set_initial_inputs(env_mask, self._reset_and_validate(env_mask))

    def _create_initial_input(self, frame: EnvFrame) -> AgentInput:
        stacks = tuple(create_initial_stack(part, self.spaces.frame_stack) for part in frame.parts)
        step = torch.zeros(self.num_envs, dtype=torch.int64, device=self.device)
        return AgentInput(stacks, frame.legal, frame.position, step)

    def _set_initial_inputs(self, env_mask: np.ndarray, frame: EnvFrame) -> None:
        self.agent_input, self.player = tree_where(
            move_to_device(torch.from_numpy(env_mask), self.device),
            (self._create_initial_input(frame), frame.player),
            (self.agent_input, self.player),
        )

    def _to_device(self, frame: EnvFrame) -> EnvFrame:
        return frame if self._is_on_cpu else move_to_device(frame, self.device)

    def state_dict(self) -> list[dict[str, Any]]:
        """Return one state for each environment, so that a resume can move it to another rank."""
        return [
            {
                **self._get_env_state(index),
                "episode": int(self.episode_indices[index]),
                "length": int(self.episode_lengths[index]),
                "score": float(self.episode_returns[index]),
                "cuts": int(self.cap_doublings[index]),
            }
            for index in range(self.num_envs)
        ]

    def load_state_dict(self, states: Sequence[dict[str, Any]]) -> np.ndarray:
        """Restore `states`. Return where an episode was lost and has restarted: bool [E]."""
        counts = [[state[name] for state in states] for name in ("episode", "cuts")]
        self.episode_indices[:], self.cap_doublings[:] = counts
        is_lost = ~self._restore_episodes(states)
        self.episode_indices[:], self.cap_doublings[:] = counts  # replaying actions changes them
        self.episode_lengths[:] = [state["length"] for state in states]
        self.episode_returns[:] = [state["score"] for state in states]
        if is_lost.any():
            self.start_next_episodes(is_lost)
        return is_lost


def _require_legal_actions(frame: EnvFrame, env_mask: np.ndarray) -> None:
    """Check a frame that is still on the CPU, where that needs no device synchronisation."""
    if frame.legal is not None:
        has_action = frame.legal.numpy()[env_mask].any(1)
        require(has_action.all(), "No action is legal, but the episode goes on.")
