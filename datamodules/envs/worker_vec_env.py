"""A `VecEnv` over single Gymnasium environments, each in an `EnvWorker`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lzapp.datamodules.envs.env_worker import EnvWorker
from lzapp.datamodules.envs.metrics import InfoMetrics
from lzapp.datamodules.envs.resumable_vec_env import ResumableVecEnv
from lzapp.datamodules.envs.validated_env import RawTransition, ValidatedEnv
from lzapp.datamodules.envs.vec_env import EnvFrame, RawStepResult, VecEnvArgs
from lzapp.datamodules.policy import AgentInput
from lzapp.errors import LzappError


class WorkerVecEnv(ResumableVecEnv):
    """Steps only the environments that are below their episode quota.

    Args:
        start_workers: Returns one new worker for each environment.
        has_mask: Whether an action mask is known to occur. The first mask sets it too.
        can_episode_end: Takes the seed and the actions of an episode that has reached
            `EpisodeLimit.probe_length`. The episode is truncated if the result is false.
        info_metrics: The keys of an episode's last `info` to report.
        args: The arguments of `VecEnv`.
    """

    def __init__(
        self,
        start_workers: Callable[[], list[EnvWorker]],
        has_mask: bool,
        can_episode_end: Callable[[int, list[Any]], bool],
        info_metrics: InfoMetrics,
        *args: *VecEnvArgs,
    ) -> None:
        super().__init__(info_metrics, *args)
        self.start_workers = start_workers
        self.workers = start_workers()
        self.has_mask = has_mask
        self.can_episode_end = can_episode_end
        self.raw_transitions = [RawTransition([], None)] * self.num_envs  # the latest of each
        self.fixed_seed: int | None = None

    def get_episode_seed(self, env_index: int) -> int:
        """Return `fixed_seed` if it is set, and otherwise the derived seed."""
        return super().get_episode_seed(env_index) if self.fixed_seed is None else self.fixed_seed

    def _call_workers(
        self, function: Callable[..., RawTransition], indices: list[int], arguments: Sequence[Any]
    ) -> None:
        for index in indices:
            self.workers[index].send_request(function, arguments[index])
        for index in indices:
            self.raw_transitions[index] = self.workers[index].receive_result()

    def _reset_envs(self, env_mask: np.ndarray) -> EnvFrame:
        indices = np.flatnonzero(env_mask & self.is_below_quota).tolist()
        seeds = [0] * self.num_envs
        for index in indices:
            self.action_history[index] = []
            seeds[index] = self.get_episode_seed(index)
        self._call_workers(ValidatedEnv.reset, indices, seeds)
        return self._create_frame("reset", (~self.is_below_quota).tolist())

    def _step_envs(self, action: Tensor) -> RawStepResult:
        self._record_actions(action)
        is_active = self.is_below_quota
        env_actions: Any = self.spaces.actions.decode(action)
        self._call_workers(ValidatedEnv.step, is_active.nonzero()[0].tolist(), env_actions)
        scalars = np.array([transition[2:] for transition in self.raw_transitions]).T * is_active
        reward, raw_reward = scalars[:2]
        terminated, truncated = scalars[2:] > 0
        lengths = self.episode_lengths + 1
        done = terminated | truncated | ~is_active | self._is_at_limit(lengths)
        is_endless = None
        if self.episode_limit.probe_length:
            is_endless = ~done & (lengths == self.episode_limit.probe_length)
            for index in is_endless.nonzero()[0].tolist():
                seed = self.get_episode_seed(index)
                is_endless[index] = not self.can_episode_end(seed, self.action_history[index])
            truncated |= is_endless
        frame = self._create_frame("step", done.tolist())
        return RawStepResult(frame, reward, terminated, truncated, {}, raw_reward, is_endless)

    def _create_frame(self, method_name: str, done: list[bool]) -> EnvFrame:
        try:
            columns = zip(*[transition.parts for transition in self.raw_transitions], strict=True)
            parts = tuple(self._read_part(index, list(x), done) for index, x in enumerate(columns))
            return EnvFrame(parts, self._get_legal_actions(done))
        except LzappError as error:
            raise LzappError(f"From the environment's {method_name}: {error}") from error

    def _get_legal_actions(self, done: list[bool]) -> Tensor | None:
        actions = self.spaces.actions
        masks = {i: x.mask for i, x in enumerate(self.raw_transitions) if x.mask is not None}
        if not self.has_mask:
            if not masks:
                return None
            self._enable_masks()
        is_uniform = len(masks) == self.num_envs and len({x.shape for x in masks.values()}) == 1
        if is_uniform and not any(done):
            return actions.encode_mask(np.concatenate([*masks.values()]), self.num_envs)
        legal = torch.ones(self.num_envs, actions.count, dtype=torch.bool)
        is_active = self.is_below_quota
        for index, mask in masks.items():
            if is_active[index]:
                legal[index] = actions.encode_mask(mask, 1)[0]
        return legal

    def _enable_masks(self) -> None:
        self.has_mask = True
        if hasattr(self, "agent_input"):  # a partial reset merges it with rows that have a mask
            legal = torch.ones(self.num_envs, self.spaces.actions.count, dtype=torch.bool)
            self.agent_input = self.agent_input._replace(legal=legal.to(self.device))

    def _get_task_metrics(self, raw_result: RawStepResult, env_index: int) -> dict[str, float]:
        return self.info_metrics.add_missing_flags(
            self.workers[env_index].call_function(ValidatedEnv.get_metrics, self.info_metrics.keys)
        )

    def render_frame(self, agent_input: AgentInput) -> Any:
        """Return the result of the first environment's `render`."""
        return self.workers[0].call_function(ValidatedEnv.render)

    @contextlib.contextmanager
    def close_temporarily(self) -> Iterator[None]:
        """Close the environments within the context, and restore their episodes afterwards."""
        states = self.state_dict()

        def reopen_envs() -> None:
            self.workers = self.start_workers()
            self.on_episodes_lost(self.load_state_dict(states))

        self.run_on_env_thread(self.close)
        yield
        self.run_on_env_thread(reopen_envs)

    def close(self) -> None:
        """Close every worker, even if one of them raises."""
        with contextlib.ExitStack() as stack:
            for worker in self.workers:
                stack.callback(worker.close)
            self.workers = []
