"""Rejects action masks that would be ignored or misread."""

import contextlib
import functools
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from lzapp.datamodules.spaces.actions import ActionSpec
from lzapp.datamodules.spaces.observations import as_array
from lzapp.datamodules.spaces.spaces import MASK_KEY
from lzapp.errors import LzappError

HIDES_MASK_ATTRIBUTE = "hides_action_mask"
KEY_CHECK_STEPS = 16  # of each instance
MASK_KEY_PATTERN = re.compile(
    "mask|legal|valid|avail|allow|feasib|permit|admissib|possible|forbid|prohibit", re.IGNORECASE
)
ACTION_KEY_PATTERN = re.compile("action|move", re.IGNORECASE)
# Matching methods are called, so this is strict: `sample_legal_action` may have side effects.
_ADJECTIVE = (
    "(il|in|un|dis)?(legal|valid|avail|available|allowed|feasible|permitted|admissible|possible"
    "|forbidden|prohibited)"
)
MASK_MEMBER_PATTERN = re.compile(
    "(get|list|compute|current)?_?"
    f"({_ADJECTIVE}_?(actions|moves|(action|move)s?_?(masks?|list|ids|indices))"
    f"|({_ADJECTIVE}|actions?|moves?)_?masks?)"
    "|(get|compute)_?masks?",
    re.IGNORECASE,
)


class MaskChecker:
    """Checks the masks of one environment, and looks for unread ones until it has seen a mask.

    An unread mask is an error and is not used instead, since its name does not say whether it
    holds flags or indices, of legal or of illegal actions.

    Args:
        actions: The action space.
        layers: The environment and its wrappers.

    Attributes:
        is_layout_known: A mask has been seen that cannot be a zero-padded row for each entry.
        defers_layout_error: Accept ambiguous masks, so that start-up can look for such a mask.
        layout_error: The deferred error, while every mask has been ambiguous.
    """

    def __init__(self, actions: ActionSpec, layers: Sequence[Any]) -> None:
        self.actions = actions
        self.layers = layers
        hides_mask = any(getattr(layer, HIDES_MASK_ATTRIBUTE, False) for layer in layers)
        self.checks_unread = not actions.continuous and not hides_mask
        self.remaining_key_checks = KEY_CHECK_STEPS
        self.is_layout_known = False
        self.defers_layout_error = False
        self.layout_error: LzappError | None = None

    def check_mask(self, mask: Any, flat_mask: np.ndarray) -> np.ndarray:
        """Return `flat_mask`, [1, flags], which is the flattened `mask` of one environment.

        While a layout error is deferred, the result has the actions that both layouts allow.

        Raises:
            LzappError: `mask` may be a joint mask, or a zero-padded row for each entry.
        """
        self.checks_unread = False
        if self.is_layout_known or not self.actions.may_be_padded(mask):
            self.is_layout_known = True
            self.layout_error = None
            return flat_mask
        sizes = self.actions.sizes
        self.layout_error = LzappError(
            f"An action_mask of shape {np.shape(mask)} is ambiguous for entries of sizes {sizes}: "
            "it may cover the joint actions, or hold a zero-padded row for each entry. Flatten a "
            "joint mask, or give a tuple of unpadded rows."
        )
        if not self.defers_layout_error:
            raise self.layout_error
        rows = zip(flat_mask.reshape(len(sizes), -1), sizes, strict=True)
        entry_masks = tuple(row[:size] for row, size in rows)
        return flat_mask * self.actions.encode_mask(entry_masks, 1).numpy()

    def require_no_unread_mask(self, observation: Any, info: Any) -> None:
        """Check one environment's reset or step, in which no mask was found.

        Flags in `info` whose key suggests no mask give a warning.

        Raises:
            LzappError: A key such as `valid_actions` holds flags or indices that fit the actions,
                or a method or attribute such as `legal_moves` excludes an action.
        """
        if not self.checks_unread:
            return
        if self.remaining_key_checks:
            self.remaining_key_checks -= 1
            self._check_keys("observation", observation)
            self._check_keys("info", info)
        # At every step, since all actions may be legal for much of an episode.
        for layer, name in self._mask_members:
            if _excludes_actions(self.actions, layer, name):
                raise _create_unread_mask_error(f"{type(layer).__name__}.{name}")

    @functools.cached_property
    def _mask_members(self) -> list[tuple[Any, str]]:
        """The methods and attributes whose name suggests a mask. A reset may create them."""
        outer_space = getattr(self.layers[0], "action_space", None)
        return [
            (layer, name)
            for layer in self.layers
            if getattr(layer, "action_space", None) == outer_space
            for name in filter(MASK_MEMBER_PATTERN.fullmatch, dir(layer))
        ]

    def _check_keys(self, source: str, entries: Any) -> None:
        for key, value in _iterate_entries(entries):
            name = f"{source}['{key}']"
            is_flags = _read_flags(self.actions, value) is not None
            is_indices = ACTION_KEY_PATTERN.search(key) and _is_index_list(self.actions, value)
            if MASK_KEY_PATTERN.search(key) and (is_flags or is_indices):
                raise _create_unread_mask_error(name)
            if is_flags and source == "info":
                warnings.warn(
                    f"{name} is not read as an action mask. Give 1 for each legal action under "
                    f"the key '{MASK_KEY}'.",
                    stacklevel=1,
                )


def get_first_row(batch: Any) -> Any:
    """Return the first row of each leaf of `batch`, or None for a leaf that has no rows."""
    if isinstance(batch, Mapping):
        return {key: get_first_row(value) for key, value in batch.items()}
    if isinstance(batch, tuple):
        return tuple(map(get_first_row, batch))
    return next(iter(batch), None) if np.iterable(batch) else None


def _create_unread_mask_error(name: str) -> LzappError:
    return LzappError(
        f"{name} looks like an action mask, but it is not read. Give 1 for each legal action under "
        f"the key '{MASK_KEY}' or from an action_masks() method, or set {HIDES_MASK_ATTRIBUTE} = "
        "True on the environment or a wrapper if every action may be played."
    )


def _iterate_entries(entries: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(entries, Mapping):
        for key, value in entries.items():
            yield str(key), value
            yield from _iterate_entries(value)


def _read_flags(actions: ActionSpec, value: Any) -> np.ndarray | None:
    """Return `value` as a flat array if it has the size and the values of a mask in any layout."""
    with contextlib.suppress(LookupError, TypeError, ValueError):  # any content is allowed
        if isinstance(value, tuple | Mapping):
            value = actions.flatten_mask(value, 1)
        elif isinstance(value, list):
            value = np.concatenate([np.ravel(row) for row in value])
        flags = as_array(value).ravel()
        widths = (actions.count, sum(actions.sizes), len(actions.sizes) * max(actions.sizes))
        if flags.size in widths and np.isin(flags, (0, 1)).all():
            return flags
    return None


def _is_index_list(actions: ActionSpec, value: Any) -> bool:
    with contextlib.suppress(LookupError, TypeError, ValueError):
        return len(value) > 0 and len(actions.encode(list(value)).unique()) == len(value)
    return False


def _excludes_actions(actions: ActionSpec, layer: Any, name: str) -> bool:
    """Whether a member of `layer` gives flags or a list that select only some of the actions."""
    with contextlib.suppress(Exception):  # it may need arguments, or hold anything
        member = getattr(layer, name)
        value = member() if callable(member) else member
        if isinstance(layer, VectorEnv):
            value = get_first_row(value)
        if isinstance(value, Iterator):
            value = list(value) if callable(member) else None
        if (flags := _read_flags(actions, value)) is not None:
            lists_both_actions = flags.dtype != bool and flags.tolist() == [0, 1]
            return flags.min() != flags.max() and not lists_both_actions
        is_action_list = len(actions.sizes) == 1 or _is_index_list(actions, value)
        return is_action_list and 0 < len(value) < actions.count
    return False
