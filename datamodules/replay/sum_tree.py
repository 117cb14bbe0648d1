"""A sum tree for sampling in proportion to priority, on any device."""

from itertools import pairwise

import torch
from torch import Tensor

FANOUT = 32  # wide levels keep the tree shallow, and each level is one batched operation


class SumTree:
    """Priorities for `size` indices, initially 0.

    Sums are accumulated in float64, so that they do not depend on the order of their terms.

    Attributes:
        levels: The leaves and then their ancestors, each [rows, FANOUT].
        leaves: A flat view of the priorities, padded to a multiple of FANOUT.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        self.levels: list[Tensor] = []
        while not self.levels or size > 1:
            size = -(-size // FANOUT)
            self.levels.append(torch.zeros(size, FANOUT, device=device))
        self.leaves = self.levels[0].view(-1)

    def set_priorities(self, indices: Tensor, priorities: Tensor) -> None:
        """Set the leaves at `indices` [N]. Sums are recomputed, so rounding does not accumulate."""
        self.leaves.index_copy_(0, indices, priorities)
        for level, parents in pairwise(self.levels):
            indices = indices // FANOUT
            parents.view(-1).index_copy_(0, indices, _sum_rows(level.index_select(0, indices)))

    def rebuild_sums(self) -> None:
        """Recompute every sum, after `leaves` has been written directly."""
        for level, parents in pairwise(self.levels):
            parents.view(-1)[: len(level)] = _sum_rows(level)

    def sample_indices(self, uniforms: Tensor) -> Tensor:
        """Return int64 [B] indices, drawn with replacement in proportion to priority.

        Args:
            uniforms: [len(levels), B], in [0, 1). With an independent draw at each level, rounding
                cannot select a zero priority.
        """
        indices = torch.zeros_like(uniforms[0], dtype=torch.int64)
        for level, uniform in zip(reversed(self.levels), uniforms, strict=True):
            children = sample_categorical(level.index_select(0, indices).T, 1 - uniform)
            indices = indices * FANOUT + children
        return indices


def sample_categorical(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Return indices into the first axis of `weights` [N, ...], for `uniforms` [...] in (0, 1]."""
    sums = weights.double().cumsum(0)
    return (sums < uniforms * sums[-1]).sum(0)


def _sum_rows(rows: Tensor) -> Tensor:
    return rows.double().sum(1).float()
