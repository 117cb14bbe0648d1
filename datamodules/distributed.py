"""Ranks under DDP: dividing work among them, and gathering their results."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor


def is_distributed() -> bool:
    """Return whether a process group is initialised."""
    return dist.is_available() and dist.is_initialized()


@dataclass(frozen=True)
class RankInfo:
    """This process's rank, and the number of ranks. Every rank must call each collective."""

    rank: int = 0
    world_size: int = 1

    def get_shard_indices(self, total: int) -> range:
        """Return this rank's indices below `total`. Each index belongs to exactly one rank."""
        return range(self.rank, total, self.world_size)

    def all_gather[Item](self, item: Item) -> list[Item]:
        """Return every rank's picklable `item`, in the order of the ranks."""
        if self.world_size == 1:
            return [item]
        items = [item] * self.world_size
        dist.all_gather_object(items, item)
        return items

    def all_gather_samples(self, samples: Mapping[str, list[float]]) -> dict[str, list[float]]:
        """Return all ranks' `samples`, concatenated under each name."""
        merged: dict[str, list[float]] = {}
        for rank_samples in self.all_gather(dict(samples)):
            for name, values in rank_samples.items():
                merged.setdefault(name, []).extend(values)
        return merged


def all_gather_stack(*tensors: Tensor) -> Tensor:
    """Return all ranks' `tensors`, which have one shape, stacked as [ranks, tensors, ...]."""
    local = torch.stack(tensors)
    if not is_distributed():
        return local[None]
    gathered = [torch.empty_like(local) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, local)
    return torch.stack(gathered)
