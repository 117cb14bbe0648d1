"""Wraps one Gymnasium environment, and converts its results to validated arrays and numbers."""

import dataclasses
import math
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from lzapp.datamodules.envs.action_masks import MaskFinder
from lzapp.datamodules.envs.env_errors import STEP_RESULT_MESSAGE, wrap_error
from lzapp.datamodules.envs.metrics import read_info_metrics
from lzapp.datamodules.envs.rng import IsolatedRng, use_fixed_seed
from lzapp.datamodules.envs.wrapper_inspection import (
    EnvHook,
    get_effective_action_space,
    get_time_limits,
    get_wrapper_stack,
)
from lzapp.datamodules.spaces.actions import ActionSpec
from lzapp.datamodules.spaces.observations import as_array
from lzapp.datamodules.spaces.spaces import Spaces
from lzapp.errors import LzappError, require


class RawTransition(NamedTuple):
    """The result of a reset or a step of one environment."""

    parts: list[Any]  # a copy of each observation part, or the LzappError of extracting it
    mask: np.ndarray | None  # [1, flags]
    reward: float = 0.0  # for the learner
    raw_reward: float = 0.0  # for the reported return
    terminated: bool = False
    truncated: bool = False


class EnvSpec(NamedTuple):
    """What all instances of an environment have in common."""

    spaces: Spaces | None = None  # the first instance's
    action_repeat: int = 1
    reward_normalizer_depth: int | None = None  # see `find_reward_normalizer`
    uses_global_rng: bool = False  # as observed at start-up
    is_mask_layout_known: bool = False  # see `MaskChecker`
    max_episode_steps: int | None = None  # in agent steps; replaces the limit of every TimeLimit


class ValidatedEnv:
    """One environment, with action repeat, its action mask, and private global RNG state.

    Every error of the environment, and every invalid result, raises an `LzappError`.

    Args:
        constructor: Returns the environment.
        spec: Without `spaces`, they are read from the environment after a reset.
    """

    def __init__(self, constructor: Callable[[], gym.Env], spec: EnvSpec) -> None:
        self.env = constructor()
        self.action_repeat = spec.action_repeat
        try:
            self._initialize(spec)
        except BaseException:
            self.close()
            raise

    def _initialize(self, spec: EnvSpec) -> None:
        env = self.env
        self.rng = IsolatedRng(spec.uses_global_rng)
        self.step_count = 0
        self.max_steps = (spec.max_episode_steps or 0) * self.action_repeat
        self.time_limits = get_time_limits(env) if self.max_steps else []
        for name in ("observation_space", "action_space"):
            space = getattr(env, name, None)
            require(
                isinstance(space, gym.Space),
                f"The environment's {name} must be a Gymnasium space, not {type(space).__name__}.",
            )
        if not spec.spaces:  # reset may replace them
            with use_fixed_seed():
                self._reset_env(0)
        self.spaces = spec.spaces or Spaces.from_gym_spaces(
            env.observation_space, get_effective_action_space(env)
        )
        self.action_space: gym.Space | None = None  # from which `action_bounds` was computed
        self.raw_reward_hook: EnvHook | None = None  # on the layer inside the reward normalizer
        if (depth := spec.reward_normalizer_depth) is not None:
            layers = get_wrapper_stack(env)
            self.raw_reward_hook = EnvHook.attach_to(layers[depth + 1])
            self.raw_reward_hook.is_recording_rewards = True
            # lzapp scales returns itself. But a user's wrapper may also shape the rewards.
            self.uses_raw_reward = isinstance(layers[depth], gym.wrappers.NormalizeReward) and all(
                type(layer).__module__.startswith("gymnasium.") for layer in layers[:depth]
            )
        self.mask_finder = MaskFinder(env, self.spaces.actions)
        self.mask_finder.checker.is_layout_known = spec.is_mask_layout_known
        self.info: Any = None

    def _reset_env(self, seed: int) -> Any:
        self.step_count = 0
        self.rng.set_seed(seed)
        try:
            return self.rng.call_function(self.env.reset, seed=seed)
        except Exception as error:
            raise wrap_error(error, "The environment's reset") from error

    def _override_time_limits(self) -> None:
        """Set each TimeLimit to `max_steps`, or disable it if it counts faster than outer steps."""
        for limit in self.time_limits:
            is_ahead = (limit._elapsed_steps or 0) > self.step_count
            limit._max_episode_steps = sys.maxsize if is_ahead else self.max_steps

    def reset(self, seed: int) -> RawTransition:
        """Start an episode with `seed`."""
        result = self._reset_env(seed)
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if not is_pair or not isinstance(result[1], Mapping | None):
            raise LzappError(
                f"The environment's reset returned {_describe_result(result)}. It must return "
                "(observation, info), where info is a dict."
            )
        observation, self.info = result
        if self.raw_reward_hook:
            self.raw_reward_hook.pop_rewards()
        return RawTransition(
            self._copy_observation(observation), self.mask_finder(observation, self.info)
        )

    def step(self, action: Any) -> RawTransition:
        """Repeat `action` for `action_repeat` steps, or until it is illegal or the episode ends."""
        if (space := self.env.action_space) is not self.action_space:
            self.action_space = space
            self.action_bounds = _get_instance_bounds(
                get_effective_action_space(self.env), self.spaces.actions
            )
        if self.action_bounds:
            action = np.clip(action, *self.action_bounds)
        total_reward = 0.0
        for repeat in range(1, self.action_repeat + 1):
            if self.time_limits:
                self._override_time_limits()
            self.step_count += 1
            try:
                result = self.rng.call_function(self.env.step, action)
            except Exception as error:
                raise wrap_error(error, "The environment's step") from error
            try:
                observation, reward, terminated, truncated, self.info = result
            except (TypeError, ValueError) as error:
                raise LzappError(
                    f"The environment's step returned {_describe_result(result)}. "
                    f"{STEP_RESULT_MESSAGE}"
                ) from error
            if self.mask_finder.hook:
                self._require_mask_obeyed(action)
            total_reward += _parse_reward(reward)
            if terminated is not False or truncated is not False:
                terminated = _parse_flag(terminated, "terminated")
                truncated = _parse_flag(truncated, "truncated")
            mask = self._read_mask(observation, terminated, truncated)
            is_last = terminated or truncated or repeat == self.action_repeat
            if is_last or not self._is_action_legal(mask, action):
                break
        raw_reward = total_reward
        if self.raw_reward_hook:
            raw_reward = sum(map(_parse_reward, self.raw_reward_hook.pop_rewards()))
            total_reward = raw_reward if self.uses_raw_reward else total_reward
        return RawTransition(
            self._copy_observation(observation),
            mask,
            total_reward,
            raw_reward,
            terminated,
            truncated,
        )

    def _require_mask_obeyed(self, action: Any) -> None:
        """Detect a wrapper that remaps actions in its `step`, which start-up cannot see."""
        finder = self.mask_finder
        if finder.hook and finder.hook.action is not action and not finder.has_sticky_actions:
            require(
                self._is_action_legal(finder.last_mask, finder.hook.action)
                or not self._is_action_legal(finder.last_mask, action),
                f"A wrapper turned the action {action} into {finder.hook.action}, which the mask "
                "beneath it forbids. Give it an action_masks() method for its own actions.",
            )

    def _read_mask(self, observation: Any, terminated: bool, truncated: bool) -> np.ndarray | None:
        try:
            return None if terminated else self.mask_finder(observation, self.info)
        except LzappError:
            if truncated:  # a last observation needs no valid mask
                return None
            raise

    def _is_action_legal(self, mask: np.ndarray | None, action: Any) -> bool:
        actions = self.spaces.actions
        return mask is None or bool(actions.encode_mask(mask, 1)[0, actions.encode([action])])

    def _copy_observation(self, observation: Any) -> list[Any]:
        """Errors are returned, since only the batch knows whether this observation is the last."""
        values = []
        for part in self.spaces.parts:
            try:
                value = part.extract_value(observation) if part.path else observation
                value = value if isinstance(value, str) else as_array(value).copy()
            except LzappError as error:
                value = error
            except (ValueError, TypeError, RuntimeError) as error:
                value = LzappError(f"'{part.name}' must be numbers of shape {part.shape}: {error}")
            values.append(value)
        return values

    def get_observed_spaces(self, transition: RawTransition) -> Spaces:
        """Return the spaces, with the dtype kind that each image has in `transition`."""
        parts = [
            dataclasses.replace(part, reset_dtype_kind=value.dtype.kind)
            if part.kind == "image" and isinstance(value, np.ndarray)
            else part
            for part, value in zip(self.spaces.parts, transition.parts, strict=True)
        ]
        return dataclasses.replace(self.spaces, parts=parts)

    def get_metrics(self, keys: Sequence[str]) -> dict[str, float]:
        """Return the scalars under `keys` in the latest `info`."""
        return read_info_metrics(self.info, keys)

    def render(self) -> Any:
        """Return the environment's rendering, or None if it has none."""
        try:
            return self.env.render()
        except NotImplementedError:
            return None
        except Exception as error:
            raise wrap_error(error, "The environment's render") from error

    def close(self) -> None:
        """Close the environment. An error becomes a warning."""
        try:
            self.env.close()
        except (Exception, SystemExit) as error:  # no result depends on it
            warnings.warn(f"The environment's close raised {error!r}", stacklevel=1)


def _get_instance_bounds(
    space: gym.Space, expected: ActionSpec
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the bounds to clip actions to, if this instance's Box differs from the first one's."""
    actual = ActionSpec.from_space(space)
    if actual == expected:
        return None
    if isinstance(space, gym.spaces.Box) and (actual.shape, actual.dtype) == (
        expected.shape,
        expected.dtype,
    ):
        return space.low, space.high
    raise LzappError(
        f"The environment's action_space has {expected} after its first reset, and {actual} later "
        "or in another instance. Declare all actions from the start, and give an action_mask."
    )


def _describe_result(result: Any) -> str:
    if isinstance(result, tuple):
        return f"{len(result)} values ({', '.join(type(value).__name__ for value in result):.80})"
    return f"one {type(result).__name__}"


def _parse_reward(reward: Any) -> float:
    try:
        number = float(reward if isinstance(reward, (float, int)) else as_array(reward).item())
    except (TypeError, ValueError, RuntimeError) as error:
        raise LzappError(
            f"The environment's step must give one number as its reward, not {reward!r:.60}."
        ) from error
    if not math.isfinite(number):
        raise LzappError(f"The reward is NaN or infinite: the environment's step gave {number}.")
    return number


def _parse_flag(flag: Any, name: str) -> bool:
    if isinstance(flag, Mapping | str) or np.size(flag) != 1:
        raise LzappError(f"The environment's step must give one bool as {name}, not {flag!r:.60}.")
    return bool(np.asarray(flag).item())
