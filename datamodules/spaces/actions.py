"""An action space as plain data, and the conversion of its actions and masks.

B rows, A discrete joint actions, D continuous dimensions. An entry is one scalar of an action.
"""

import functools
import itertools
import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from lzapp.datamodules.spaces.observations import as_array, get_discrete_ranges
from lzapp.errors import LzappError, require

MAX_ACTIONS = 65_536
UNBOUNDED_THRESHOLD = 1e12  # a bound this large is treated as infinite
ROUNDING_TOLERANCE = 1e-3  # relative to a bound; it covers float16


@dataclass(frozen=True)
class ActionSpec:
    """An action space, and the mapping between its actions and encoded ones.

    An encoded discrete action is one joint index from 0. A continuous one lies in [-1, 1].
    """

    shape: list[int]
    dtype: str
    low: list[float]  # flattened, like high; both bounds are inclusive
    high: list[float]
    continuous: bool = False
    container: Literal["Tuple", "Dict", "OneOf"] | None = None
    branches: list["ActionSpec"] = field(default_factory=list)  # the container's spaces
    keys: list[str] = field(default_factory=list)  # of a Dict's branches

    @classmethod
    def from_space(cls, space: gym.Space) -> "ActionSpec":
        """Convert a Gymnasium space.

        Raises:
            LzappError: The space is unsupported or unbounded, or has over `MAX_ACTIONS` actions.
        """
        actions = _create_action_spec(space)
        require(
            actions.continuous or actions.count <= MAX_ACTIONS,
            f"{space} has {actions.count:,} joint actions; search takes at most {MAX_ACTIONS:,}.",
        )
        return actions

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "ActionSpec":
        """Invert `dataclasses.asdict`."""
        return cls(**{**data, "branches": list(map(cls.from_dict, data.get("branches", ())))})

    @functools.cached_property
    def sizes(self) -> list[int]:
        """The number of values of each discrete entry."""
        return [int(high - low + 1) for low, high in zip(self.low, self.high, strict=True)]

    @functools.cached_property
    def count(self) -> int:
        """The number of discrete actions, or of continuous dimensions."""
        return len(self.low) if self.continuous else math.prod(self.sizes)

    def create_zeros(self, *batch_shape: int) -> Tensor:
        """Return encoded zeros: int64 [*batch_shape], or float32 [*batch_shape, D]."""
        if self.continuous:
            return torch.zeros(*batch_shape, self.count)
        return torch.zeros(batch_shape, dtype=torch.int64)

    @functools.cached_property
    def _bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.low), np.array(self.high)

    @property
    def entry_count(self) -> int:
        """The number of branches or else of entries, each of which may have a separate mask."""
        return len(self.branches or self.sizes)

    def decode(self, action: Tensor) -> np.ndarray:
        """Return the environment's actions, [B, *shape]. Tuples and dicts have dtype object."""
        if self.container:
            return np.fromiter(map(self._decode_container, action.cpu()), object, len(action))
        encoded = action.cpu().numpy()
        low, high = self._bounds
        if self.continuous:
            decoded = np.clip(low + (encoded + 1) / 2 * (high - low), low, high)
        elif len(low) == 1:
            decoded = encoded + low
        else:
            decoded = np.stack(np.unravel_index(encoded, self.sizes), -1) + low
        return decoded.astype(self.dtype).reshape(len(encoded), *self.shape)

    def decode_first(self, action: Tensor) -> Any:
        """Decode the first action of a batch. A scalar becomes a Python number."""
        decoded = self.decode(action)[0]
        return decoded.item() if isinstance(decoded, np.generic) else decoded

    def _decode_container(self, action: Tensor) -> Any:
        counts = [branch.count for branch in self.branches]
        if self.container == "OneOf":
            branch_index = np.searchsorted(np.cumsum(counts), int(action), "right")
            branch_action = action[None] - sum(counts[:branch_index])
            return branch_index, self.branches[branch_index].decode(branch_action)[0]
        if self.continuous:
            branch_actions = list(action.split(counts))
        else:
            branch_actions = list(map(torch.tensor, np.unravel_index(int(action), counts)))
        values = [
            x.decode(part[None])[0] for x, part in zip(self.branches, branch_actions, strict=True)
        ]
        return dict(zip(self.keys, values, strict=True)) if self.keys else tuple(values)

    def encode(self, action: Any, clip: bool = False) -> Tensor:
        """Convert an action, or a list or array of actions, from the environment's space.

        Args:
            action: Continuous values may exceed their bounds by a rounding error.
            clip: Whether they may exceed them by any amount. They are clipped in both cases.

        Returns:
            int64 [B], or float32 [B, D] in [-1, 1].

        Raises:
            LzappError: An action is not in the space.
        """
        if self.container:
            actions = action if isinstance(action, list | np.ndarray) else [action]
            action = [self._flatten_action(item) for item in actions]
        decoded = np.asarray(action).reshape(-1, len(self.low))
        low, high = self._bounds
        if self.continuous:
            tolerance = np.inf if clip else ROUNDING_TOLERANCE * np.maximum(abs(low), abs(high))
            is_valid = (low - tolerance <= decoded) & (decoded <= high + tolerance)
        else:
            is_valid = (low <= decoded) & (decoded <= high) & (decoded % 1 == 0)
        if not is_valid.all():
            raise LzappError(f"An action lies outside {self}: it holds {decoded[~is_valid][0]}.")
        if self.continuous:
            scaled = 2 * (decoded.clip(low, high) - low) / np.maximum(high - low, 1e-30) - 1
            return torch.tensor(scaled).float()
        return torch.tensor(np.ravel_multi_index(tuple((decoded - low).astype(int).T), self.sizes))

    def _flatten_action(self, action: Any) -> np.ndarray:
        """Return the entries of one action, in the order of `low` and `high`."""
        if not self.container:
            return as_array(action).ravel()
        try:
            if self.container == "OneOf":
                branch_index, value = action
                start = sum(branch.count for branch in self.branches[:branch_index])
                return self.branches[branch_index].encode([value]).numpy() + start
            values = [action[key] for key in self.keys] or action
            pairs = zip(self.branches, values, strict=True)
            return np.concatenate([branch._flatten_action(value) for branch, value in pairs])
        except (LookupError, TypeError, ValueError) as error:
            raise LzappError(f"{action!r} is not an action of this {self.container}.") from error

    def encode_mask(self, mask: Any, batch: int) -> Tensor:
        """Return the joint mask, bool [B, A], from the result or the input of `flatten_mask`.

        Raises:
            LzappError: The actions are continuous, or the layout or a value is invalid.
        """
        require(not self.continuous, "An action mask needs discrete actions.")
        sizes = self.sizes
        is_array = isinstance(mask, np.ndarray) and mask.dtype.kind in "biuf"
        is_flat = is_array and mask.shape == (batch, sum(sizes))
        flat = mask.copy() if is_flat else self.flatten_mask(mask, batch)
        if flat.dtype != bool:
            if np.count_nonzero(flat >= 0) < flat.size:
                raise LzappError(
                    f"The action_mask must be 1 where legal and 0 elsewhere, not {flat.min()}."
                )
            flat = flat.astype(bool)
        if flat.shape[1] == sum(sizes) and len(sizes) > 1:
            joint = np.ones((batch, 1), bool)
            for entry in np.split(flat, np.cumsum(sizes)[:-1], 1):
                joint = (joint[:, :, None] & entry[:, None]).reshape(batch, -1)
            flat = joint
        return torch.from_numpy(flat)

    def split_mask(self, legal: np.ndarray) -> np.ndarray:
        """Project a joint mask, bool [B, A], onto each entry: bool [B, sum(sizes)]."""
        grid = legal.reshape(-1, *self.sizes)
        axes = range(1, len(self.sizes) + 1)
        return np.concatenate([grid.any(tuple(set(axes) - {axis})) for axis in axes], 1)

    def flatten_mask(self, mask: Any, batch: int) -> np.ndarray:
        """Validate the layout of an environment's mask, and return a flat copy.

        Args:
            mask: An array over the joint actions or over the choices of each entry in turn; or a
                tuple, dict or ragged list of one mask for each entry or branch.
            batch: B, the number of rows. With 1, the arrays need no batch axis.

        Returns:
            [B, sum(sizes)] for a per-entry mask, or [B, A] for a joint one. If both widths are
            equal, it is per-entry.

        Raises:
            LzappError: The layout does not fit the actions, or is ambiguous.
        """
        try:
            return self._flatten_mask(mask, batch)
        except LzappError:
            raise
        except (LookupError, TypeError, ValueError) as error:
            raise LzappError(f"The action_mask cannot be read as numbers: {error}") from error

    def _flatten_mask(self, mask: Any, batch: int) -> np.ndarray:
        if isinstance(mask, Mapping):
            if not self.keys:
                raise TypeError("it is a dict, and the action space is not")
            mask = tuple(mask[key] for key in self.keys)
        if isinstance(mask, list) and batch == 1 and self._is_list_of_masks(mask):
            mask = tuple(mask)
        is_structured = self.container or self.entry_count > 1
        if isinstance(mask, tuple) and is_structured and not all(map(np.isscalar, mask)):
            return self._concatenate_masks(mask, batch)
        array = as_array(mask)
        if array.dtype == object and not np.isscalar(array.flat[0]):
            # A vector environment batches tuples and dicts as an array of objects.
            rows = [self._flatten_mask(row, 1) for row in array.flat]
            return np.concatenate(rows).reshape(batch, -1)
        array = array.astype(float) if array.dtype == object else array
        if array.dtype.kind not in "biuf":
            raise TypeError(f"it holds {array.dtype}")
        flat = array.reshape(batch, -1).copy()
        if len(self.sizes) > 1:
            row_shape = array.shape[1:] if batch > 1 and array.ndim > 1 else array.shape
            self._require_mask_shape(row_shape, flat.shape[1])
        elif flat.shape[1] != self.count:
            raise LzappError(
                f"The action_mask has {flat.shape[1]} entries, but there are {self.count} actions."
            )
        return flat

    def _is_list_of_masks(self, mask: list[Any]) -> bool:
        if len(mask) not in (self.entry_count, len(self.sizes)):
            return False
        is_nested = any(isinstance(x, tuple | Mapping) for x in mask)
        return bool(self.container) or is_nested or len({*map(np.size, mask)}) > 1

    def _concatenate_masks(self, masks: tuple[Any, ...], batch: int) -> np.ndarray:
        """Join the masks of the branches or entries, and validate the width of each."""
        if len(masks) == len(self.branches):
            pairs = zip(self.branches, masks, strict=True)
            columns = [branch._flatten_mask(mask, batch) for branch, mask in pairs]
            is_union = self.container == "OneOf"
            expected = [x.count if is_union else sum(x.sizes) for x in self.branches]
        else:
            while len(masks) < len(self.sizes) and all(isinstance(x, tuple) for x in masks):
                masks = tuple(itertools.chain(*masks))  # the rows of a MultiDiscrete matrix
            columns = [as_array(x).reshape(batch, -1) for x in masks]
            expected = self.sizes
        widths = [column.shape[1] for column in columns]
        if widths != expected:
            raise LzappError(f"The masks in action_mask have sizes {widths}, not {expected}.")
        return np.concatenate(columns, 1)

    def _require_mask_shape(self, shape: tuple[int, ...], width: int) -> None:
        """The axes of an array must be the entries, or else one row of choices for each entry."""
        sizes = self.sizes
        axes = [length for length in shape if length != 1]
        is_joint = width == self.count
        is_per_entry = width == sum(sizes)
        if len(axes) > 1:
            # Joint axes may merge consecutive entries, or split an entry.
            mask_ends, entry_ends = (
                {1, *itertools.accumulate(x, operator.mul)} for x in (axes, sizes)
            )
            is_joint &= mask_ends <= entry_ends or entry_ends <= mask_ends
            is_per_entry &= set(sizes) == {axes[-1]}
        if is_joint and is_per_entry:
            raise LzappError(
                f"An action_mask of {width} flags is ambiguous for entries of sizes {sizes}: it "
                "may cover the joint actions or each entry's choices. Give a tuple with one mask "
                f"for each entry, or use Discrete({width}) with the joint mask."
            )
        if not is_joint and not is_per_entry:
            raise LzappError(
                f"The action_mask has shape {tuple(axes)}, but entries of sizes {sizes} need "
                f"{sum(sizes)} flags, for each entry's choices in turn without padding, or "
                f"{self.count} flags of shape {tuple(sizes)}, for the joint actions."
            )

    def may_be_padded(self, mask: Any) -> bool:
        """Whether one valid joint mask could also be a zero-padded row for each entry."""
        sizes = self.sizes
        if len(sizes) * max(sizes) != self.count or sum(sizes) == self.count:
            return False
        if isinstance(mask, tuple | Mapping) or (
            isinstance(mask, list) and self._is_list_of_masks(mask)
        ):
            return False
        rows = as_array(mask).squeeze()
        is_padding = np.arange(max(sizes)) >= np.c_[sizes]
        return rows.shape == is_padding.shape and is_padding.any() and not rows[is_padding].any()

    def __str__(self) -> str:
        if self.continuous:
            return f"{self.count} continuous actions from {self.low} to {self.high}"
        return f"{self.count} discrete actions" + (f" from {self.low}" if any(self.low) else "")


def is_unbounded(space: gym.Space) -> bool:
    """Whether `space` is a float Box with an infinite or practically infinite bound."""
    if not isinstance(space, gym.spaces.Box) or space.low.dtype.kind != "f":
        return False
    max_magnitude = float(np.abs([space.low, space.high]).max(initial=0))
    return max_magnitude >= min(UNBOUNDED_THRESHOLD, float(np.finfo(space.low.dtype).max))


def _create_action_spec(space: gym.Space) -> ActionSpec:
    if isinstance(space, gym.spaces.Tuple | gym.spaces.Dict | gym.spaces.OneOf):
        return _create_container_spec(space)
    shape = [int(side) for side in space.shape or ()]
    dtype = str(space.dtype)
    require(
        not is_unbounded(space),
        f"The action space {space} is unbounded, and the policy squashes its actions into "
        "the bounds. Give the Box the low and high values that actions really have.",
    )
    if isinstance(space, gym.spaces.Box):
        continuous = space.low.dtype.kind == "f"
        # Multiplying by 1 converts bool bounds to integers.
        low, high = ((1 * bound).ravel().tolist() for bound in (space.low, space.high))
        return ActionSpec(shape, dtype, low, high, continuous)
    if isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        starts, sizes = get_discrete_ranges(space)
    elif isinstance(space, gym.spaces.MultiBinary):
        starts, sizes = [0] * math.prod(shape), [2] * math.prod(shape)
    else:
        raise LzappError(
            f"The action space {space} is not supported. Use Discrete, MultiDiscrete, "
            "MultiBinary, a bounded Box, or a Tuple, Dict or OneOf of these."
        )
    highs: list[float] = [start + size - 1 for start, size in zip(starts, sizes, strict=True)]
    return ActionSpec(shape, dtype, list(starts), highs)


def _create_container_spec(
    space: gym.spaces.Tuple | gym.spaces.Dict | gym.spaces.OneOf,
) -> ActionSpec:
    named_spaces = space.spaces if isinstance(space, gym.spaces.Dict) else {}
    branches = [_create_action_spec(entry) for entry in named_spaces.values() or space.spaces]  # type: ignore[arg-type]
    kinds = {branch.continuous for branch in branches}
    require(branches, f"The action space {space} is empty.")
    require(
        kinds == {False} or (kinds == {True} and not isinstance(space, gym.spaces.OneOf)),
        f"The action space {space} mixes discrete choices with continuous ones. Make them all of "
        "one kind.",
    )
    if isinstance(space, gym.spaces.OneOf):
        last_index = sum(branch.count for branch in branches) - 1
        return ActionSpec([], "object", [0], [last_index], False, "OneOf", branches)
    low = [bound for branch in branches for bound in branch.low]
    high = [bound for branch in branches for bound in branch.high]
    container: Literal["Dict", "Tuple"] = "Dict" if named_spaces else "Tuple"
    return ActionSpec([], "object", low, high, kinds.pop(), container, branches, list(named_spaces))
