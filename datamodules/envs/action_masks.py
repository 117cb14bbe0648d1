"""Finds an environment's action mask, in whichever layer of its wrapper stack holds it."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from lzapp.datamodules.envs.env_errors import wrap_error
from lzapp.datamodules.envs.mask_checks import HIDES_MASK_ATTRIBUTE, MaskChecker
from lzapp.datamodules.envs.wrapper_inspection import EnvHook, get_wrapper_stack
from lzapp.datamodules.spaces.actions import ActionSpec
from lzapp.datamodules.spaces.spaces import (
    MASK_KEY,
    MASK_KEYS,
    MASK_METHOD,
    MASK_SYNONYMS,
    find_action_mask,
)
from lzapp.errors import LzappError

type MaskGetter = Callable[[Any, Any], Any]  # from a layer's observation and info to a mask or None


class MaskFinder:
    """Reads the mask of the outermost layer whose mask fits `actions` at the first reset.

    The search stops at a wrapper with a true `hides_action_mask`.
    """

    def __init__(self, env: gym.Env, actions: ActionSpec) -> None:
        self.actions = actions
        self.layers = get_wrapper_stack(env)
        self.hooks: list[EnvHook | None] = [None, *map(EnvHook.attach_to, self.layers[1:])]
        self.hook: EnvHook | None = None  # on the layer with the mask, if that is an inner one
        self.getters: list[MaskGetter] | None = None
        self.last_mask: np.ndarray | None = None
        self.has_sticky_actions = any(isinstance(x, gym.wrappers.StickyAction) for x in self.layers)
        self.checker = MaskChecker(actions, self.layers)

    def __call__(self, observation: Any, info: Any) -> np.ndarray | None:
        """Return the mask, [1, flags], after a reset or a step that returned these values.

        Raises:
            LzappError: The mask does not fit the actions, or would be misread or ignored.
        """
        if self.getters is None:
            self.getters = self._select_getters(observation, info)
        if self.hook:
            observation, info = self.hook.observation, self.hook.info
        self.last_mask = None
        for getter in self.getters:
            if (mask := getter(observation, info)) is not None:
                self.last_mask = self.checker.check_mask(mask, self.actions.flatten_mask(mask, 1))
                return self.last_mask
        self.checker.require_no_unread_mask(observation, info)
        return None

    def _select_getters(self, observation: Any, info: Any) -> list[MaskGetter]:
        try:
            if self.actions.continuous:
                return []
            return self._find_outermost_getters(observation, info)
        finally:
            for hook in self.hooks:
                if hook and hook is not self.hook:
                    hook.detach()

    def _find_outermost_getters(self, observation: Any, info: Any) -> list[MaskGetter]:
        layout_errors: list[LzappError] = []
        empty_getters: list[MaskGetter] = []  # they may return a mask at a later step
        for depth, (layer, hook) in enumerate(zip(self.layers, self.hooks, strict=True)):
            layer_result = (hook.observation, hook.info) if hook else (observation, info)
            getters = list(_iterate_mask_getters(layer))
            if hides_mask := getattr(layer, HIDES_MASK_ATTRIBUTE, False):
                getters.remove(_get_observation_mask)
            for getter in list(getters):
                if (mask := getter(*layer_result)) is None:
                    continue
                if wrapper := self._find_action_wrapper(depth):
                    raise LzappError(
                        f"{type(wrapper).__name__} changes the actions, so the {MASK_KEY} beneath "
                        "it does not apply. Give it an action_masks() method for its own actions."
                    )
                try:
                    self.actions.flatten_mask(mask, 1)
                except LzappError as error:  # such as a stack of masks; an inner layer has one
                    layout_errors.append(error)
                    getters.remove(getter)
                    continue
                self.hook = hook
                return getters
            if depth:
                getters = [getter for getter in getters if getter not in RESULT_MASK_GETTERS]
            if getters and not self._find_action_wrapper(depth):
                empty_getters += getters
            if hides_mask:
                break
        if layout_errors:
            raise layout_errors[0]
        return empty_getters

    def _find_action_wrapper(self, depth: int) -> gym.Wrapper | None:
        """Return a wrapper outside the layer at `depth` that remaps the actions, if any."""
        return next((x for x in self.layers[:depth] if not self._preserves_actions(x)), None)

    def _preserves_actions(self, wrapper: gym.Wrapper) -> bool:
        if wrapper.action_space != wrapper.env.action_space:
            return False
        is_sticky = isinstance(wrapper, gym.wrappers.StickyAction)
        if is_sticky or not isinstance(wrapper, gym.ActionWrapper):
            return True
        indices = torch.arange(self.actions.count)
        try:  # it may only cast them
            mapped = [wrapper.action(action) for action in self.actions.decode(indices)]
            return torch.equal(self.actions.encode(mapped), indices)
        except Exception:
            return False


def _get_observation_mask(observation: Any, info: Any) -> Any:
    return find_action_mask(observation)


def _get_info_mask(observation: Any, info: Any) -> Any:
    return find_action_mask(info, nested=False)


RESULT_MASK_GETTERS = (_get_observation_mask, _get_info_mask)


def _iterate_mask_getters(layer: Any) -> Iterator[MaskGetter]:
    """`action_masks()` comes first, since a layer's results may be those of an inner layer."""
    yield from iterate_attribute_getters(layer, MASK_METHOD)
    yield from RESULT_MASK_GETTERS
    yield from iterate_attribute_getters(layer, MASK_KEY)
    for name in (*MASK_SYNONYMS, *(f"get_{key}" for key in MASK_KEYS)):
        if hasattr(type(layer), name):  # an instance attribute may be a stale cache
            yield from iterate_attribute_getters(layer, name)


def iterate_attribute_getters(layer: Any, name: str) -> Iterator[MaskGetter]:
    """Yield a getter if `layer` has the attribute `name`, or such a method without parameters."""

    def read_attribute(observation: Any, info: Any) -> Any:
        try:
            member = getattr(layer, name)
            return member() if callable(member) else member
        except Exception as error:
            raise wrap_error(error, f"The environment's {name}") from error

    if name not in dir(layer):  # unlike hasattr, this excludes what a wrapper only forwards
        return
    if callable(member := getattr(layer, name, None)):
        try:
            inspect.signature(member).bind()
        except TypeError:
            return
    yield read_attribute
