"""Estimates how far a deterministic model can be unrolled past its first step.

In a stochastic environment, the next action in replay was chosen after the outcome was observed,
and so leaks that outcome. A model that is unrolled along such actions learns that the action causes
the outcome.
"""

import torch
from torch import Tensor, nn

from lzapp.datamodules.distributed import all_gather_stack

LEAK_EMA_RATE = 0.01  # for each batch
HALF_WEIGHT_LEAK = 0.025  # nats


class StochasticityEstimator(nn.Module):
    """Keeps a moving average of the leak, and derives the rollout weight from it."""

    leak: Tensor  # the policy loss after one model step less that at a real state, in nats

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("leak", torch.zeros(()))

    def update_estimate(self, leak: Tensor) -> None:
        """Update the moving average with one batch's scalar `leak`, averaged over all ranks."""
        self.leak.lerp_(all_gather_stack(leak).mean(), LEAK_EMA_RATE)

    def get_rollout_weight(self, fixed_weight: float | None) -> Tensor:
        """Return the weight in [0, 1] of each model step after the first, in training and
        search.

        `fixed_weight`, if it is not None, replaces the estimate.
        """
        if fixed_weight is not None:
            return torch.full_like(self.leak, fixed_weight)
        return 1 / (1 + (self.leak.relu() / HALF_WEIGHT_LEAK) ** 3)
