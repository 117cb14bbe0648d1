"""Operations on every tensor of a record: nested tuples and dicts of tensors and None.

`torch.utils._pytree.tree_map` takes 3 to 9 times as long on these records, and every update and
every vector step maps several of them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def tree_map[Record](function: Callable[..., Tensor], *records: Record) -> Record:
    """Apply `function` to the corresponding tensors of `records`, which have one structure.

    None stays None, and a list becomes a tuple.
    """
    return _map_nodes(function, records)


def _map_nodes(function: Callable[..., Tensor], nodes: Sequence[Any]) -> Any:
    first = nodes[0]
    if isinstance(first, Tensor):
        return function(*nodes)
    if first is None:
        return None
    if isinstance(first, dict):
        return {key: _map_nodes(function, [node[key] for node in nodes]) for key in first}
    fields = [_map_nodes(function, children) for children in zip(*nodes, strict=True)]
    return getattr(first, "_make", tuple)(fields)


def tree_index[Record](record: Record, rows: Tensor | slice) -> Record:
    """Index the first axis of every tensor with `rows`."""
    return tree_map(lambda tensor: tensor[rows], record)


def tree_where[Record](condition: Tensor, if_true: Record, if_false: Record) -> Record:
    """Select each row from `if_true` or `if_false` by `condition`, bool [B]."""

    def select_rows(first: Tensor, second: Tensor) -> Tensor:
        return first.where(condition.view(-1, *[1] * (first.ndim - 1)), second)

    return tree_map(select_rows, if_true, if_false)


def tree_concatenate[Record](records: Sequence[Record]) -> Record:
    """Concatenate the corresponding tensors along their first axis."""
    return tree_map(lambda *tensors: torch.cat(tensors), *records)


def move_to_device[Record](record: Record, device: torch.device) -> Record:
    """Move every tensor to `device`. A copy from the host to a GPU does not synchronise."""
    return tree_map(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"), record)
