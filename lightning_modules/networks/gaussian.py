"""The policy distribution for continuous actions. D action dimensions, A candidates."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

MAX_ABS_ACTION = 0.999  # keeps atanh finite
ENTROPY_SAMPLES = 4


class SquashedGaussian(NamedTuple):
    """A diagonal Gaussian followed by tanh."""

    mean: Tensor  # [..., 1, D], before tanh
    std: Tensor  # [..., 1, D]

    @classmethod
    def from_outputs(cls, outputs: Tensor) -> "SquashedGaussian":
        """Return the distribution for the policy head's `outputs` [..., 2D]."""
        mean, std = outputs.float().unsqueeze(-2).split([int(outputs.shape[-1]) // 2] * 2, -1)
        return cls(5 * (mean / 5).tanh(), softplus(std + 1) + 0.1)

    def mode(self) -> Tensor:
        """Return the squashed mean [..., D]."""
        return self.mean.squeeze(-2).tanh()

    def sample(self, noise: Tensor) -> Tensor:
        """Return actions [..., A, D] for standard normal `noise` of that shape."""
        return (self.mean + self.std * noise).tanh()

    def log_prob(self, actions: Tensor) -> Tensor:
        """Return the log-density [..., A] of `actions` [..., A, D]."""
        return self._compute_log_density(actions.clamp(-MAX_ABS_ACTION, MAX_ABS_ACTION).atanh())

    def entropy(self) -> Tensor:
        """Return a Monte Carlo estimate [...] of the entropy, using the global RNG."""
        shape = (*self.mean.shape[:-2], ENTROPY_SAMPLES, self.mean.shape[-1])
        noise = torch.randn(shape, device=self.mean.device)
        return -self._compute_log_density(self.mean + self.std * noise).mean(-1)

    def _compute_log_density(self, x: Tensor) -> Tensor:
        normal = -0.5 * ((x - self.mean) / self.std) ** 2 - (self.std * math.sqrt(math.tau)).log()
        return (normal - 2 * (math.log(2) - x - softplus(-2 * x))).sum(-1)
