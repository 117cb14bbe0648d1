"""The learned model of stochastic transitions. B rows, C codes.

The dynamics return an afterstate: the state after the action and before the random outcome. Each of
C codes maps it to one possible next state. In training, a step's code is the one whose result is
nearest to the observed next state, as in k-means. So no labels are needed, and no gradient passes
through a discrete choice.
"""

import dataclasses
import math

import torch
from torch import Tensor, nn

from lzapp.datamodules.spaces.spaces import ActionSpec
from lzapp.lightning_modules.networks.components import NetworkSpec
from lzapp.lightning_modules.networks.dynamics import GridDynamics, VectorDynamics
from lzapp.lightning_modules.networks.layers import create_dense_layer, create_zero_linear

# Cosine similarity per nat. A rarer code must fit better by this margin, or one outcome would split
# over several codes.
CODE_PRIOR_WEIGHT = 0.002


class ChanceModel(nn.Module):
    """A prior over codes, and dynamics that take a code as their action."""

    capturable = True
    codes: Tensor  # [C]

    def __init__(self, blueprint: NetworkSpec) -> None:
        super().__init__()
        settings = blueprint.settings
        code_count = settings.codes
        code_space = ActionSpec(shape=[], dtype="int64", low=[0], high=[code_count - 1])
        spaces = dataclasses.replace(blueprint.spaces, actions=code_space)
        dynamics_class = GridDynamics if settings.spatial else VectorDynamics
        self.dynamics = dynamics_class(dataclasses.replace(blueprint, spaces=spaces))
        hidden_layer = create_dense_layer(math.prod(blueprint.latent), settings.hidden)
        self.prior_head = nn.Sequential(
            nn.Flatten(), hidden_layer, create_zero_linear(settings.hidden, code_count)
        )
        self.register_buffer("codes", torch.arange(code_count), persistent=False)

    def forward(self, afterstate: Tensor, code: Tensor) -> Tensor:
        """Return the next latent state for `afterstate` [B, ...] and `code` [B]."""
        return self.dynamics(afterstate, self.dynamics.prepare_actions(code))[0]

    @torch.no_grad()
    def select_codes(self, afterstate: Tensor, target_latent: Tensor | None = None) -> Tensor:
        """Return the codes [B] that best explain `target_latent`, or without it the most
        probable.
        """
        prior_logits = self.prior_head(afterstate).float()
        if target_latent is None:
            return prior_logits.argmax(1)
        row_count = len(afterstate)
        code_count = len(self.codes)
        self.dynamics.eval()  # candidate codes must not update batch norm statistics
        next_latents = self(
            torch.cat([afterstate] * code_count), self.codes[:, None].repeat(1, row_count).flatten()
        )
        self.dynamics.train(self.training)
        next_latents = next_latents.float().reshape(code_count, row_count, -1)
        target_latent = target_latent.float().reshape(row_count, -1)
        squared_norms = next_latents.square().sum(2) * target_latent.square().sum(1)
        cosines = (next_latents * target_latent).sum(2) / (squared_norms + 1e-10).sqrt()
        # The lower bound on the prior lets an unused code be selected again.
        log_prior = (prior_logits.softmax(1) + 1 / code_count).log()
        return (cosines.T + CODE_PRIOR_WEIGHT * log_prior).argmax(1)
