"""An environment's observation and action spaces as plain data, and comparisons of them."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from lzapp.configs.data_settings import OBSERVATION_SETTINGS
from lzapp.datamodules.spaces.actions import ActionSpec
from lzapp.datamodules.spaces.observations import ObservationPart, iterate_parts
from lzapp.errors import require

MASK_KEY = "action_mask"
MASK_METHOD = "action_masks"
# Each of these names implies that 1 means legal. A bare "mask" would be ambiguous.
MASK_SYNONYMS = [
    f"{adjective}_{noun}_mask"
    for adjective in ("legal", "valid")
    for noun in ("action", "actions", "move", "moves")
]
MASK_KEYS = (MASK_KEY, MASK_METHOD, *MASK_SYNONYMS)  # in order of preference
_MASK_KEY_SET = frozenset(MASK_KEYS)
# The fields of `ObservationPart` that lzapp chooses, rather than the environment.
ENCODING_FIELDS = ("kind", "channels_last", "peak", "is_table", "offset")
MAX_PEAK_RATIO = 4


@dataclass(frozen=True)
class Spaces:
    """The observations and actions of an environment or a game, as a checkpoint stores them."""

    parts: list[ObservationPart]
    actions: ActionSpec
    frame_stack: int = 1
    players: int = 1  # the number that take turns in the collected transitions
    is_game: bool = False
    sketch: int = 0  # the side of a downsampled image, or 0; see sketch.py

    @classmethod
    def from_gym_spaces(cls, observations: gym.Space, actions: gym.Space) -> "Spaces":
        """Convert Gymnasium spaces, or raise LzappError if one is empty or not supported."""
        parts = list(iterate_parts(observations, []))
        require(parts, "The observation space is empty.")
        return cls(parts, ActionSpec.from_space(actions))

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Spaces":
        """Invert `dataclasses.asdict`."""
        parts = [ObservationPart(**part) for part in data["parts"]]
        return cls(**{**data, "parts": parts, "actions": ActionSpec.from_dict(data["actions"])})

    @property
    def observation_settings(self) -> dict[str, int]:
        """The values of the `data` settings that transform observations."""
        return {key: getattr(self, key) for key in OBSERVATION_SETTINGS}

    @property
    def traits(self) -> set[str]:
        """The names of the conditions on spaces by which defaults are derived."""
        images = [part for part in self.parts if part.kind == "image"]
        sides = [side for part in images for side in part.sides]
        has_small_images = sides and not self.is_game and min(sides) < 32
        conditions = {
            "discrete": not self.actions.continuous,
            "continuous": self.actions.continuous,
            "pixels": sides and not self.is_game,
            "small_pixels": has_small_images,
            "boolean_images": has_small_images and all(part.dtype == "bool" for part in images),
            "multi_dim_actions": self.actions.continuous and self.actions.count > 1 and not images,
            "environment": not self.is_game,
            "game": self.is_game,
            "board": sides and self.is_game,
            "small_game": self.is_game and sum(math.prod(part.shape) for part in self.parts) <= 48,
            "few_actions": not self.actions.continuous and self.actions.count <= 4,
            "one_player": self.players == 1,
            "two_players": self.players == 2,
        }
        return {trait for trait, is_true in conditions.items() if is_true}

    def encode(self, observation: Any, batched: bool = True) -> tuple[Tensor, ...]:
        """Copy an observation into one tensor, [B, ...], for each part.

        Args:
            observation: In the structure of the environment's observation space.
            batched: Whether its arrays have a batch axis. Otherwise B is 1.

        Raises:
            LzappError: A part is missing, or has invalid values or the wrong shape.
        """
        values = (part.extract_value(observation) for part in self.parts)
        return tuple(
            torch.from_numpy(part.encode_values(value if batched else [value]))
            for part, value in zip(self.parts, values, strict=True)
        )

    def __str__(self) -> str:
        parts = ", ".join(
            f"{part.name} "
            + ("text" if part.is_text else f"{part.kind} {part.sizes or part.shape}")
            for part in self.parts
        )
        stack = f", {self.frame_stack} frames" if self.frame_stack > 1 else ""
        stack += f", sketched at {self.sketch}" if self.sketch else ""
        return f"{parts}{stack}; {self.actions}"


def find_difference(first: Any, second: Any, ignored: Collection[str] = (), name: str = "") -> str:
    """Describe the first difference between two `Spaces`, `ObservationPart`s or `ActionSpec`s.

    Args:
        first, second: The records to compare, or values of the same field of each.
        ignored: Names of fields to skip, at any depth.
        name: The prefix of the description.

    Returns:
        A phrase such as "observation dtype: uint8 versus float32", or "" if there is none.
    """
    if isinstance(first, Spaces | ObservationPart | ActionSpec):
        name = first.name if isinstance(first, ObservationPart) else name
        keys = [x.name for x in fields(first) if x.compare and x.name not in ignored]
        pairs = [(getattr(first, key), getattr(second, key), f"{name} {key}") for key in keys]
    elif isinstance(first, list) and first and isinstance(first[0], ObservationPart | ActionSpec):
        if len(first) != len(second):
            return f"number of {name.strip()}: {len(first)} versus {len(second)}"
        pairs = [(x, y, name) for x, y in zip(first, second, strict=True)]
    else:
        return "" if first == second else f"{name.strip()}: {first} versus {second}"
    return next(filter(None, (find_difference(x, y, ignored, key) for x, y, key in pairs)), "")


def find_observation_difference(
    first: Spaces, second: Spaces, ignored: Collection[str] = ()
) -> str:
    """Like `find_difference`, for the parts alone, and without lzapp's choices of encoding.

    The bounds of two images differ only if their ratio exceeds `MAX_PEAK_RATIO`.
    """
    if difference := find_difference(
        first.parts, second.parts, {*ENCODING_FIELDS, *ignored}, "parts"
    ):
        return difference
    for first_part, second_part in zip(first.parts, second.parts, strict=True):
        is_rescaled = not 1 / MAX_PEAK_RATIO <= first_part.peak / second_part.peak <= MAX_PEAK_RATIO
        if first_part.kind == second_part.kind == "image" and is_rescaled:
            return f"{first_part.name} upper bound: {first_part.peak:g} versus {second_part.peak:g}"
    return ""


def find_action_mask(entries: Any, nested: bool = True) -> Any:
    """Return the action mask in an observation or an `info`, or None.

    With `nested`, inner mappings are searched too, and must hold exactly one mask between them.
    """
    if not isinstance(entries, (dict, Mapping)):  # `dict` avoids the slow check of an ABC
        return None
    if not _MASK_KEY_SET.isdisjoint(entries):
        for key in MASK_KEYS:
            if (mask := entries.get(key)) is not None:
                return mask
    if not nested:
        return None
    inner = [find_action_mask(entry) for entry in entries.values() if type(entry) is not np.ndarray]
    masks = [mask for mask in inner if mask is not None]
    return masks[0] if len(masks) == 1 else None
