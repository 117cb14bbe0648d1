"""Validates and converts a caller's positions and masks without loss. B rows, A actions."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lzapp.datamodules.games.game import Game
from lzapp.datamodules.policy import AgentInput
from lzapp.datamodules.spaces.observations import as_array
from lzapp.datamodules.spaces.spaces import ActionSpec
from lzapp.errors import LzappError, require


def parse_numeric_array(value: Any, name: str) -> np.ndarray:
    """Return `value` as an array. Raises LzappError, naming `name`, if it is not numeric."""
    try:
        array = as_array(value)
    except (TypeError, ValueError) as error:
        raise LzappError(f"Cannot read {name}: {error}") from error
    if array.dtype.kind not in "biuf":
        raise LzappError(f"Cannot read {name}: it must hold numbers, not {array.dtype}.")
    return array


def parse_bool_array(value: Any, name: str) -> np.ndarray:
    """Return `value` as a bool array. Raises LzappError unless it holds only 0 and 1.

    A plain cast would also accept indices, probabilities and logits.
    """
    array = parse_numeric_array(value, name)
    flags = array.astype(bool)
    if array.dtype != bool and (invalid := array[array != flags]).size:
        raise LzappError(f"Cannot read {name}: it must hold only 0 and 1, not {invalid[0]}.")
    return flags


def parse_action_mask(actions: ActionSpec, mask: Any, row_count: int) -> Tensor:
    """Return `mask` as bool [B, A]. Raises LzappError if it does not match `actions` and B."""

    def parse_part(part: Any) -> np.ndarray:
        array = parse_bool_array(part, "the action mask")
        if row_count > 1 and (array.ndim < 2 or len(array) != row_count):
            raise LzappError(
                f"The action mask has shape {list(array.shape)}, "
                f"but the batch has {row_count} rows."
            )
        return array

    if isinstance(mask, np.ndarray) and mask.dtype == object:  # how `info` batches tuples
        require(len(mask) == row_count, f"There are {len(mask)} action masks for {row_count} rows.")
        return torch.cat([parse_action_mask(actions, row, 1) for row in mask])
    if isinstance(mask, list | tuple | dict) and (row_count == 1 or actions.container):
        mask = actions.flatten_mask(mask, row_count)  # the entries' masks may differ in length
        return actions.encode_mask(parse_part(mask), row_count)
    is_per_entry = isinstance(mask, tuple) and len(mask) == len(actions.sizes) > 1
    mask = tuple(map(parse_part, mask)) if is_per_entry else parse_part(mask)
    return actions.encode_mask(actions.flatten_mask(mask, row_count), row_count)


def parse_positions(game: Game, example: np.ndarray, value: Any, batched: bool) -> AgentInput:
    """Return the agent input for one position of `game`, or a batch of them if `batched`.

    Raises:
        LzappError: If a position does not fit the shape and dtype of `example`, is terminal, or is
            a chance node.
    """
    array = parse_numeric_array(value, "the position")
    array = array if batched else array[None]
    if array.shape[1:] != example.shape or not array.ndim:
        raise LzappError(f"A position has shape {[*example.shape]}, not {[*array.shape[1:]]}.")
    require(len(array), "The batch of positions is empty.")
    with np.errstate(invalid="ignore", over="ignore"):
        cast = array.astype(example.dtype, order="C")
    is_exact = np.isfinite(cast) if example.dtype.kind == "f" else cast == array
    if not is_exact.all():
        raise LzappError(
            f"A position holds {example.dtype} numbers, and not {array[~is_exact][0]}."
        )
    state = torch.from_numpy(cast)
    game.require_playable(state)
    is_chance_node = game.outcomes and game.chance(state).any()
    require(
        not is_chance_node, "Chance moves in this position: step with one of its outcomes first."
    )
    agent_input = game.create_agent_input(
        state.to(value.device) if isinstance(value, Tensor) else state
    )
    assert agent_input.legal is not None
    require(agent_input.legal.any(1).all(), "The game is already over: no move is legal.")
    return agent_input
