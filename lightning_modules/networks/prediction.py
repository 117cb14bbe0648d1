"""The built-in prediction component."""

from torch import Tensor, nn
from torch.nn import functional

from lzapp.lightning_modules.networks.components import NetworkSpec
from lzapp.lightning_modules.networks.layers import (
    create_dense_layer,
    create_grid_reducer,
    create_residual_blocks,
    create_zero_linear,
)


class Prediction(nn.Module):
    """Policy and value heads on a shared trunk."""

    capturable = True

    def __init__(self, blueprint: NetworkSpec) -> None:
        super().__init__()
        latent = blueprint.latent
        settings = blueprint.settings
        hidden = settings.hidden
        self.trunk = create_residual_blocks(latent, hidden, settings.head_blocks)
        self.policy = nn.Sequential()
        self.value = nn.Sequential()
        if len(latent) == 1:
            self.trunk.append(create_dense_layer(latent[0], hidden))
        else:
            for head in (self.policy, self.value):
                reducer, size = create_grid_reducer(latent, settings.head_channels)
                head.extend([reducer, create_dense_layer(size, hidden, batch_norm=True)])
        self.policy_hidden_size = policy_hidden = settings.policy_hidden if len(latent) == 1 else 0
        if policy_hidden:
            self.policy.extend(
                [
                    create_dense_layer(latent[0], policy_hidden),
                    create_dense_layer(policy_hidden, policy_hidden),
                ]
            )
        self.policy.append(create_zero_linear(policy_hidden or hidden, blueprint.policy))
        self.value.append(create_zero_linear(hidden, blueprint.bins))
        self.cell_policy_head = None
        if settings.cell_policy and len(latent) > 1:
            actions_per_cell, self.non_cell_action_count = divmod(
                blueprint.policy, latent[1] * latent[2]
            )
            self.cell_policy_head = (
                create_zero_linear(latent[0], actions_per_cell) if actions_per_cell else None
            )

    def forward(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        shared = self.trunk(latent)
        policy = self.policy(latent.detach() if self.policy_hidden_size else shared)
        # The cell head shares its weights across cells. The dense head covers action spaces that
        # are not indexed by cell.
        if self.cell_policy_head is not None:
            cell_logits = self.cell_policy_head(shared.permute(0, 2, 3, 1)).flatten(1)
            policy = policy + functional.pad(cell_logits, (0, self.non_cell_action_count))
        return policy, self.value(shared)
