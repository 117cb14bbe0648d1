"""The interfaces of a network's components. B rows, A actions, D action dimensions.

Each protocol declares `forward`, which mypy checks in an implementation, and an identical
`__call__`, which it checks at call sites: `nn.Module.__call__` itself accepts any arguments.
`AuxiliaryLoss` is in `losses.inputs`, with its argument.
"""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor, nn

from lzapp.lightning_modules.networks.images import Augmentation


class EncoderComponent(Protocol):
    """A `model.network.encoder`."""

    def forward(self, observation: Tensor | dict[str, Tensor], /) -> Tensor:
        """Return features [B, ...] for a batch of observations, or of their parts by name."""

    def __call__(self, observation: Tensor | dict[str, Tensor], /) -> Tensor: ...


class RepresentationComponent(Protocol):
    """Maps observations to latent states, with the built-in encoder or the user's."""

    latent_shape: tuple[int, ...]

    def update_statistics(self, observation: Sequence[Tensor], /) -> None:
        """Update any running statistics with a training batch."""

    def forward(
        self, observation: Sequence[Tensor], augmentation: Augmentation | None = None, /
    ) -> Tensor:
        """Return latent states [B, *latent_shape] for parts [B, frame_stack, ...]."""

    def __call__(
        self, observation: Sequence[Tensor], augmentation: Augmentation | None = None, /
    ) -> Tensor: ...


class DynamicsComponent(Protocol):
    """A `model.network.dynamics`. It may also define `prepare_actions(actions)`."""

    def forward(self, latent: Tensor, action: Tensor, /) -> tuple[Tensor, Tensor]:
        """Return the next latent state and the reward features, for a prepared `action`."""

    def __call__(self, latent: Tensor, action: Tensor, /) -> tuple[Tensor, Tensor]: ...


class PredictionComponent(Protocol):
    """A `model.network.prediction`."""

    def forward(self, latent: Tensor, /) -> tuple[Tensor, Tensor]:
        """Return the policy outputs [B, A] or [B, 2D], and the value logits [B, bins]."""

    def __call__(self, latent: Tensor, /) -> tuple[Tensor, Tensor]: ...


class SupportPenalty(Protocol):
    """The interface of the behavior model in search."""

    def compute_support_penalty(self, latent: Tensor, candidates: Tensor | None = None) -> Tensor:
        """Return penalties [B, A] to add to the logits of actions that are not in the data."""


# Python has no intersection types. These classes serve only as annotations.
class RepresentationModule(RepresentationComponent, nn.Module):
    """An `nn.Module` that implements `RepresentationComponent`."""


class DynamicsModule(DynamicsComponent, nn.Module):
    """An `nn.Module` that implements `DynamicsComponent`."""


class PredictionModule(PredictionComponent, nn.Module):
    """An `nn.Module` that implements `PredictionComponent`."""
