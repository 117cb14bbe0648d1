"""Reads the inner layers of a stack of Gymnasium wrappers."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from lzapp.datamodules.spaces.actions import is_unbounded

HOOKED_METHODS = ("reset", "step")


def get_wrapper_stack(env: Any) -> list[Any]:
    """Return the wrappers, outermost first, followed by the base environment."""
    is_wrapper = isinstance(env, gym.Wrapper | gym.vector.VectorWrapper)
    return [env, *get_wrapper_stack(env.env)] if is_wrapper else [env]


class EnvHook:
    """Records the results of an inner layer, before the wrappers around it change them.

    It shadows the layer's methods, since an extra wrapper would hide the layer's attributes from
    the wrapper outside it.
    """

    def __init__(self, layer: gym.Env) -> None:
        self.layer = layer
        self._reset: Callable[..., Any] = layer.reset
        self._step: Callable[..., Any] = layer.step
        self.action: Any = None
        self.observation: Any = None
        self.info: Any = None
        self.rewards: list[Any] = []  # since the last `pop_rewards`
        self.is_recording_rewards = False
        self.reference_count = 0
        self.shadowed_methods = {
            name: vars(layer)[name] for name in HOOKED_METHODS if name in vars(layer)
        }
        vars(layer).update(reset=self.reset, step=self.step)

    @classmethod
    def attach_to(cls, layer: gym.Env) -> "EnvHook":
        """Return the layer's only hook, which remains until every caller has called `detach`."""
        hook = getattr(layer.step, "__self__", None)
        hook = hook if isinstance(hook, EnvHook) else cls(layer)
        hook.reference_count += 1
        return hook

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        """Reset the layer and record the result. Gymnasium's checker requires the name `kwargs`."""
        result = self._reset(*args, **kwargs)
        if isinstance(result, tuple) and len(result) == 2:
            self.observation, self.info = result
        return result

    def step(self, action: Any, *args: Any, **kwargs: Any) -> Any:
        """Step the layer, and record the action and the result."""
        self.action = action
        result = self._step(action, *args, **kwargs)
        if isinstance(result, tuple) and len(result) == 5:
            self.observation, reward, _, _, self.info = result
            if self.is_recording_rewards:
                self.rewards.append(reward)
        return result

    @contextlib.contextmanager
    def override_methods(
        self, reset: Callable[..., Any], step: Callable[..., Any]
    ) -> Iterator[None]:
        """Call `reset` and `step` instead of the layer's methods within the context."""
        original_methods = self._reset, self._step
        self._reset, self._step = reset, step
        try:
            yield
        finally:
            self._reset, self._step = original_methods

    def pop_rewards(self) -> list[Any]:
        """Return the recorded rewards, and clear them."""
        rewards = self.rewards
        self.rewards = []
        return rewards

    def detach(self) -> None:
        """Release one reference. The last one restores the layer's methods."""
        self.reference_count -= 1
        if not self.reference_count:
            for name in HOOKED_METHODS:
                delattr(self.layer, name)
            vars(self.layer).update(self.shadowed_methods)


def get_effective_action_space(env: gym.Env) -> gym.Space:
    """Return the action space, or the inner Box to which a wrapper clips an unbounded one."""
    outer = env.action_space
    wrapper = next((x for x in get_wrapper_stack(env) if isinstance(x, gym.ActionWrapper)), None)
    if not is_unbounded(outer) or wrapper is None or wrapper.action_space != outer:
        return outer
    inner = wrapper.env.action_space
    if not isinstance(inner, gym.spaces.Box) or inner.shape != outer.shape or is_unbounded(inner):
        return outer
    interior = (3 * inner.low + inner.high) / 4
    mapped = [wrapper.action(action) for action in (inner.low - 1, interior, inner.high + 1)]
    return inner if np.allclose(mapped, [inner.low, interior, inner.high]) else outer


def get_time_limits(env: Any) -> list[gym.wrappers.TimeLimit]:
    """Return the `TimeLimit` wrappers of `env`, outermost first."""
    return [layer for layer in get_wrapper_stack(env) if isinstance(layer, gym.wrappers.TimeLimit)]


def get_step_limit(env: Any) -> int | None:
    """Return the declared episode limit, in steps of the layer that declares it.

    Outer wrappers may take more or fewer steps, so it is an estimate and never ends an episode.
    """
    if limits := get_time_limits(env):
        return min(limit._max_episode_steps for limit in limits)
    declared = getattr(env.spec, "max_episode_steps", None)
    return getattr(env.spec, "kwargs", {}).get("max_episode_steps", declared)
