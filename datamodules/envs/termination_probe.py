"""Tests, without running the agent, whether a long validation episode would ever end."""

import contextlib
import random
from collections.abc import Callable
from typing import Any

import torch

from lzapp.datamodules.envs.env_worker import EnvWorker
from lzapp.datamodules.envs.validated_env import ValidatedEnv
from lzapp.errors import LzappError

# After this many probes that reached their limit, a probe lasts a multiple of the episode's length.
MAX_FULL_PROBES, SHORT_PROBE_FACTOR = 3, 10


class TerminationProbe:
    """Separates long episodes from those of an endless task, or of an agent in a loop.

    A second instance of the environment replays the episode, and continues with random samples of
    its recent actions. That reaches an end by elapsed time, by accident or by further progress, at
    a small fraction of the cost of search. Results are cached by the set of those actions.
    """

    def __init__(self) -> None:
        self._results: dict[frozenset[int], bool] = {}

    def can_episode_end(
        self,
        start_workers: Callable[[], list[EnvWorker]],
        max_steps: int,
        seed: int,
        actions: list[Any],
    ) -> bool:
        """Return whether the continuation of an episode ends, or fails, within `max_steps`.

        Args:
            start_workers: Returns a list of one new worker.
            max_steps: The length at which an episode counts as non-terminating.
            seed: The episode's seed.
            actions: Its actions so far: indices, or lists of floats in [-1, 1].
        """
        recent_actions = actions[len(actions) // 2 :]
        key = frozenset(action for action in recent_actions if isinstance(action, int))
        if key not in self._results:
            if [*self._results.values()].count(False) >= MAX_FULL_PROBES:
                max_steps = min(max_steps, SHORT_PROBE_FACTOR * len(actions))
            continuation = random.Random(seed).choices(recent_actions, k=max_steps - len(actions))
            self._results[key] = True
            with contextlib.suppress(LzappError), contextlib.closing(start_workers()[0]) as worker:
                self._results[key] = worker.call_function(
                    _reaches_end, seed, actions + continuation
                )
        return self._results[key]


def _reaches_end(env: ValidatedEnv, seed: int, actions: list[Any]) -> bool:
    spec = env.spaces.actions
    generator = torch.Generator().manual_seed(seed)
    transition = env.reset(seed)
    for action, env_action in zip(actions, spec.decode(torch.tensor(actions)), strict=True):
        if transition.mask is not None:
            legal = spec.encode_mask(transition.mask, 1)
            if not legal[0, action]:
                scores = legal + torch.rand(legal.shape, generator=generator)
                env_action = spec.decode(scores.argmax(1))[0]
        transition = env.step(env_action)
        if transition.terminated or transition.truncated:
            return True
    return False
