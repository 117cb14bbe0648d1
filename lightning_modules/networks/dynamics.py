"""The built-in dynamics components."""

import torch
from torch import Tensor, nn

from lzapp.datamodules.spaces.spaces import ActionSpec
from lzapp.lightning_modules.networks.components import NetworkSpec
from lzapp.lightning_modules.networks.layers import create_conv_layer, create_residual_blocks


def create_action_embedding(
    actions: ActionSpec, output_size: int, hidden_size: int, init_std: float
) -> nn.Module:
    """Return a module that maps action indices [...] or vectors [..., D] to [..., output_size].

    Args:
        actions: The action space.
        output_size: The size of an embedding.
        hidden_size: The size of a hidden layer, or 0 for none.
        init_std: The initial standard deviation of a lookup table without a hidden layer.
    """
    size = hidden_size or output_size
    input_layer = (
        nn.Linear(actions.count, size) if actions.continuous else nn.Embedding(actions.count, size)
    )
    if not actions.continuous:
        nn.init.normal_(input_layer.weight, std=0.5 if hidden_size else init_std)
    if not hidden_size:
        return input_layer
    return nn.Sequential(
        input_layer, nn.LayerNorm(hidden_size), nn.ReLU(), nn.Linear(hidden_size, output_size)
    )


class EmbeddingDynamics(nn.Module):
    """The base class of dynamics that embed each action as a vector of `size` entries."""

    def __init__(self, blueprint: NetworkSpec, size: int, init_std: float = 0.5) -> None:
        super().__init__()
        self.embed = create_action_embedding(
            blueprint.spaces.actions, size, blueprint.settings.action_width, init_std
        )

    def prepare_actions(self, actions: Tensor) -> Tensor:
        """Embed `actions` with any leading axes, so that an unroll needs only one call."""
        return self.embed(actions)


class VectorDynamics(EmbeddingDynamics):
    """A residual MLP over vector latent states."""

    capturable = True

    def __init__(self, blueprint: NetworkSpec) -> None:
        settings = blueprint.settings
        width = blueprint.latent[0]
        hidden = settings.hidden
        # Action embeddings start close together, so that differences must come from the data. With
        # memory, that would hide a rare reward that depends on an action and an earlier
        # observation.
        super().__init__(blueprint, hidden, init_std=0.5 if settings.memory else 0.1)
        self.input_layer = nn.Linear(width, hidden)
        self.output_layer = nn.Linear(hidden, width)
        self.tower = nn.Sequential(
            create_residual_blocks(blueprint.latent, hidden, settings.blocks), nn.LayerNorm(width)
        )

    def forward(self, latent: Tensor, action_embedding: Tensor) -> tuple[Tensor, Tensor]:
        mixed = (self.input_layer(latent) + action_embedding).relu()
        next_latent = self.tower(latent + self.output_layer(mixed))
        # The next state alone does not determine an action-dependent reward, such as a cost.
        return next_latent, torch.cat([next_latent, mixed], 1)


class GridDynamics(EmbeddingDynamics):
    """A residual convolutional network over grid latent states."""

    capturable = True

    def __init__(self, blueprint: NetworkSpec) -> None:
        settings = blueprint.settings
        channels = blueprint.latent[0]
        # Adding an embedding equals convolving action planes, except at the border, and is cheaper.
        super().__init__(blueprint, channels)
        self.input_layer, self.norm = create_conv_layer(channels, channels)
        self.tower = create_residual_blocks(blueprint.latent, settings.hidden, settings.blocks)

    def forward(self, latent: Tensor, action_embedding: Tensor) -> tuple[Tensor, Tensor]:
        mixed = self.norm(self.input_layer(latent) + action_embedding[:, :, None, None])
        next_latent = self.tower((latent + mixed).relu())
        return next_latent, next_latent
