"""A model of the data's behavior policy, which restricts search to actions in the data.

B rows, K unroll steps, A actions or candidates, D action dimensions.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from lzapp.lightning_modules.losses.inputs import LossInputs
from lzapp.lightning_modules.networks.components import NetworkSpec
from lzapp.lightning_modules.networks.layers import create_dense_layer, create_zero_linear

BIN_COUNT = 21  # evenly spaced over each continuous dimension
PENALTY_SLOPE = 20.0  # the logit penalty per nat below `min_support`


class BehaviorModel(nn.Module):
    """Predicts the log-probability, relative to uniform, of each action or bin of a dimension.

    The dynamics are unconstrained for actions outside the data, and offline training cannot correct
    them. The penalty changes only priors, so the values of actions in the data stay unbiased.
    """

    capturable = True
    bin_centers: Tensor
    sum_weights: Tensor

    def __init__(self, blueprint: NetworkSpec) -> None:
        super().__init__()
        actions = blueprint.spaces.actions
        settings = blueprint.settings
        self.is_continuous = actions.continuous
        self.log_min_support = math.log(settings.min_support)
        self.choice_count = BIN_COUNT if actions.continuous else actions.count
        size = actions.count * (BIN_COUNT if actions.continuous else 1)
        hidden_layer = create_dense_layer(math.prod(blueprint.latent), settings.hidden)
        self.logits_head = nn.Sequential(
            nn.Flatten(), hidden_layer, create_zero_linear(settings.hidden, size)
        )
        bin_centers = torch.linspace(-1, 1, BIN_COUNT) if actions.continuous else torch.arange(size)
        self.register_buffer("bin_centers", bin_centers, persistent=False)
        self.register_buffer("sum_weights", torch.ones(1, size), persistent=False)

    def forward(self, inputs: LossInputs) -> Tensor:
        """Return the loss [K, B] of each step."""
        latent = inputs.unrolled.latent[:-1]
        actions = inputs.batch.action.transpose(0, 1)
        logits = self.logits_head(latent.flatten(0, 1)).float() - math.log(self.choice_count)
        targets = self._encode_actions(actions).flatten(2).flatten(0, 1)
        losses = functional.softplus(logits) - logits * targets
        return losses.sum(1).view(latent.shape[:2]) * (self.choice_count / logits.shape[1])

    def _encode_actions(self, actions: Tensor) -> Tensor:
        """Return [..., choice_count]: one-hot, or two-hot for each continuous dimension."""
        if not self.is_continuous:
            return (actions.unsqueeze(-1) == self.bin_centers).float()
        return (1 - (actions.unsqueeze(-1) - self.bin_centers).abs() * ((BIN_COUNT - 1) / 2)).relu()

    def compute_support_penalty(self, latent: Tensor, candidates: Tensor | None = None) -> Tensor:
        """Return penalties [B, A] to add to logits: 0 for actions in the data, else negative.

        Continuous actions need `candidates` [B, A, D].
        """
        penalties = (
            self.log_min_support - self.logits_head(latent).float()
        ).relu() * -PENALTY_SLOPE
        if candidates is None:
            return penalties
        weighted = (
            self._encode_actions(action).flatten(1) * penalties for action in candidates.unbind(1)
        )
        return torch.cat(
            [functional.linear(terms, self.sum_weights) for terms in weighted], 1
        ).float()


class RootSupportPenalty(nn.Module):
    """Wraps `BehaviorModel.compute_support_penalty` as a module for a runner."""

    def __init__(self, behaviour: BehaviorModel) -> None:
        super().__init__()
        self.behaviour = behaviour

    def forward(self, latent: Tensor, candidates: Tensor) -> tuple[Tensor]:
        return (self.behaviour.compute_support_penalty(latent, candidates),)
