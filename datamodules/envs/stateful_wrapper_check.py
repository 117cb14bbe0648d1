"""Finds wrappers with running statistics, by perturbing their inputs in an earlier episode.

Noise, a clock or an episode counter also changes a wrapper's output, but is harmless.
"""

import contextlib
import copy
import pickle
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from lzapp.datamodules.envs.random_rollout import CONFIRMATION_COUNT, run_local_rollout
from lzapp.datamodules.envs.rng import preserve_rng_state
from lzapp.datamodules.envs.validated_env import ValidatedEnv
from lzapp.datamodules.envs.wrapper_inspection import EnvHook, get_wrapper_stack
from lzapp.errors import LzappError

FOLLOW_UP_EPISODE_COUNT = 8  # enough to flush a buffer that reset does not clear
MAX_INNER_CALLS = 100  # per call of a wrapper, which may loop until an episode ends


class RecordedCall(NamedTuple):
    """A wrapper's reset or step: its action, and the result of the layer inside it."""

    action: Any
    observation: Any
    info: Any


class WrapperOutput(NamedTuple):
    """The pickled results of a wrapper in one episode."""

    observations: bytes
    rewards: bytes


def create_running_statistics_error(
    wrapper_name: str, output_name: str = "observations"
) -> LzappError:
    """Return the error for a wrapper whose outputs depend on running statistics."""
    return LzappError(
        f"The {output_name} of {wrapper_name} depend on earlier episodes, so validation and a "
        "saved agent would get other values than training. Remove that wrapper: lzapp standardises "
        "observations and returns itself."
    )


def find_reward_normalizer(env: ValidatedEnv) -> int | None:
    """Return the depth of the innermost wrapper whose rewards use running statistics, or None.

    Raises:
        LzappError: A wrapper's observations use running statistics.
    """
    normalizer_depth = None
    for depth, wrapper in enumerate(get_wrapper_stack(env.env)[:-1]):
        if type(wrapper).__module__.startswith(("gymnasium.", "lzapp.")):
            stateful_outputs = set()
        else:
            stateful_outputs = _find_stateful_outputs(env, wrapper)
        if "observations" in stateful_outputs or (
            isinstance(wrapper, gym.wrappers.NormalizeObservation) and wrapper.update_running_mean
        ):
            raise create_running_statistics_error(type(wrapper).__name__)
        if "rewards" in stateful_outputs or isinstance(wrapper, gym.wrappers.NormalizeReward):
            normalizer_depth = depth
    return normalizer_depth


def _find_stateful_outputs(env: ValidatedEnv, wrapper: gym.Wrapper) -> set[str]:
    """Errors are ignored: synthetic values may cause them, and training reports real ones."""
    with contextlib.suppress(Exception), _hook_temporarily(wrapper.env) as inner_hook:
        with _hook_temporarily(wrapper) as outer_hook, preserve_rng_state():
            episode = [
                RecordedCall(
                    outer_hook.action, copy.deepcopy(inner_hook.observation), inner_hook.info
                )
                for _ in run_local_rollout(env, 0)
            ]
        return _WrapperReplay(wrapper, inner_hook, episode).find_stateful_outputs()
    return set()


class _WrapperReplay:
    """Replays one recorded episode to a wrapper, with the inner environment stubbed."""

    def __init__(
        self, wrapper: gym.Wrapper, inner_hook: EnvHook, episode: list[RecordedCall]
    ) -> None:
        self.wrapper = wrapper
        self.inner_hook = inner_hook
        self.episode = episode

    def find_stateful_outputs(self) -> set[str]:
        """Return the fields of `WrapperOutput` that depend on earlier episodes."""
        # Stateless wrappers, the usual case, need not be copied.
        if self._run_after_perturbation() == self._run_after_perturbation(2, 2):
            return set()
        baseline = self._run_on_copy()
        repeated = self._run_on_copy()
        stateful_outputs = {
            name
            for name in WrapperOutput._fields
            if getattr(baseline, name) == getattr(repeated, name)
        }
        for scale in range(3, 3 + CONFIRMATION_COUNT):
            if not stateful_outputs:
                break
            # A curriculum may adapt to rewards and show its level, so observations vary alone.
            perturbed = WrapperOutput(
                self._run_on_copy(scale).observations, self._run_on_copy(scale, scale).rewards
            )
            outputs = zip(
                WrapperOutput._fields, perturbed, baseline, self._run_on_copy(), strict=True
            )
            stateful_outputs &= {
                name for name, changed, first, second in outputs if changed != first == second
            }
        return stateful_outputs

    def _run_on_copy(self, observation_scale: int = 1, reward_scale: int = 1) -> WrapperOutput:
        """Call `_run_after_perturbation` on a deep copy of the wrapper's attributes."""
        attributes = vars(self.wrapper)
        original = dict(attributes)
        memo = {id(layer): layer for layer in get_wrapper_stack(self.wrapper)}
        for name, value in original.items():
            with contextlib.suppress(Exception):  # such as a file or a lock
                if not isinstance(getattr(value, "__self__", None), EnvHook):
                    attributes[name] = copy.deepcopy(value, memo)
        try:
            return self._run_after_perturbation(observation_scale, reward_scale)
        finally:
            attributes.clear()
            attributes.update(original)

    def _run_after_perturbation(
        self, observation_scale: int = 1, reward_scale: int = 1
    ) -> WrapperOutput:
        """Return the episode's output, `FOLLOW_UP_EPISODE_COUNT` episodes after a perturbed one."""
        with preserve_rng_state(get_wrapper_stack(self.wrapper)):
            self._replay_episode(observation_scale, reward_scale)
            return [self._replay_episode(1, 1) for _ in range(FOLLOW_UP_EPISODE_COUNT)][-1]

    def _replay_episode(self, observation_scale: int, reward_scale: int) -> WrapperOutput:
        observations = rewards = b""
        for step, call in enumerate(self.episode):
            observation = _perturb_value(call.observation, observation_scale)
            reward = float(step * reward_scale)  # a real reward of 0 would hide any scaling
            with self._stub_inner_env(observation, reward, call.info):
                result: Any = self.wrapper.step(call.action) if step else self.wrapper.reset(seed=0)
            observations += pickle.dumps(result[0])
            rewards += pickle.dumps(result[1]) if step else b""
        return WrapperOutput(observations, rewards)

    def _stub_inner_env(
        self, observation: Any, reward: float, info: Any
    ) -> contextlib.AbstractContextManager[None]:
        copies = (copy.deepcopy(observation) for _ in range(MAX_INNER_CALLS))
        return self.inner_hook.override_methods(
            lambda *_, **__: (next(copies), copy.copy(info)),
            lambda *_, **__: (next(copies), reward, False, False, copy.copy(info)),
        )


@contextlib.contextmanager
def _hook_temporarily(layer: gym.Env) -> Iterator[EnvHook]:
    hook = EnvHook.attach_to(layer)
    try:
        yield hook
    finally:
        hook.detach()


def _perturb_value(value: Any, scale: int) -> Any:
    if scale == 1:
        return value
    if isinstance(value, Mapping):
        return {key: _perturb_value(entry, scale) for key, entry in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_perturb_value(entry, scale) for entry in value)
    kind = np.asarray(value).dtype.kind
    if kind == "f":
        return value * scale + scale
    return value ^ 1 if kind in "iu" else value
