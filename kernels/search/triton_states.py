"""Moves model states on a GPU: one launch stores the new nodes' and gathers the next inputs."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from lzapp.kernels.search.tree import TreeArrays

STATE_BLOCK_SIZE = 1024  # entries of a row that one program moves


class StateMover:
    """Launches `move_states`.

    Args:
        tree: Gives the rows to read and to write.
        states: For each part of the state, its store [B * N, ...] and the input [B * L, ...].
    """

    def __init__(self, tree: TreeArrays, states: Sequence[tuple[Tensor, Tensor]]) -> None:
        self.rows = tree.source_row, tree.target_row, len(tree.source_row) // len(tree.links)
        non_empty = [pair for pair in states if pair[1].numel()]
        self.stores = tuple(store for store, _ in non_empty)
        self.inputs = tuple(gathered for _, gathered in non_empty)
        self.sizes = tuple(gathered[0].numel() for gathered in self.inputs)
        self.grid = (
            len(tree.source_row),
            sum(triton.cdiv(size, STATE_BLOCK_SIZE) for size in self.sizes),
        )

    def get_launch_arguments(self, new_states: Sequence[Tensor]) -> tuple[Any, ...]:
        """Return the positional arguments of the kernel."""
        parts = tuple(part for part in new_states if part.numel())
        return parts, self.stores, self.inputs, self.sizes, *self.rows

    def move_states(self, new_states: Sequence[Tensor]) -> None:
        """Store `new_states` at `target_row`, and fill the model's inputs from `source_row`."""
        if self.stores:
            move_states[self.grid](
                *self.get_launch_arguments(new_states),
                BLOCK_SIZE=STATE_BLOCK_SIZE,
                num_warps=2,
            )


@triton.jit(do_not_specialize=["leaf_count"])
def move_states(
    new_states: tl.tuple, stores: tl.tuple, inputs: tl.tuple, sizes: tl.tuple,
    source_row: tl.tensor, target_row: tl.tensor, leaf_count: tl.tensor, BLOCK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Move one block of one row's state. The grid's second axis runs through all the parts."""
    row = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1)
    source = tl.load(source_row + row)
    target = tl.load(target_row + row)
    # A tree's new nodes are consecutive. If the parent is one of them, it is not in the store yet.
    first_row = row - row % leaf_count
    first_target = tl.load(target_row + first_row)
    is_new = (first_target >= 0) & (source >= first_target)
    new_row = first_row + source - first_target
    for part in tl.static_range(len(new_states)):
        size = sizes[part]
        if (block >= 0) & (block * BLOCK_SIZE < size):
            offsets = block * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
            mask = offsets < size
            new_state = tl.load(new_states[part] + row * size + offsets, mask)
            new_size = tl.where(is_new, size, 0)
            next_input = tl.load(new_states[part] + new_row * size + offsets, offsets < new_size, 0)
            load_mask = offsets < size - new_size
            next_input = tl.load(stores[part] + source * size + offsets, load_mask, next_input)
            store_mask = offsets < tl.where(target >= 0, size, 0)
            tl.store(stores[part] + target * size + offsets, new_state, store_mask)
            tl.store(inputs[part] + row * size + offsets, next_input, mask)
        block -= (size + BLOCK_SIZE - 1) // BLOCK_SIZE
