"""The interface and inputs of an auxiliary loss. B samples, K unroll steps, S stacked frames."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lzapp.configs.model_settings import LossSettings
from lzapp.datamodules.replay.buffer import Batch
from lzapp.lightning_modules.losses.targets import Targets
from lzapp.lightning_modules.networks.images import Augmentation
from lzapp.lightning_modules.networks.network import Network, UnrollOutput


class LossInputs(NamedTuple):
    """The argument of an auxiliary loss: the network, a batch, its targets and its unroll."""

    network: Network
    batch: Batch
    targets: Targets
    unrolled: UnrollOutput
    settings: LossSettings

    def observations(self, first: int = 0) -> list[Tensor]:
        """Return each observation part [K + 1 - first, B, S, ...] at the states from `first` on."""
        return _stack_observations(self.network, self.batch, first)

    def real_latents(self) -> Tensor:
        """Return the detached latent states [K, B, ...] of the observations after each step."""
        if self.unrolled.target_latent is not None:
            return self.unrolled.target_latent
        return compute_target_latents(self.network, self.batch, self.settings)


class AuxiliaryLoss(Protocol):
    """A `model.loss.extra` component, or a built-in loss with parameters."""

    def forward(self, inputs: LossInputs, /) -> Tensor:
        """Return a loss for each state [K + 1, B], or for each step [K, B]."""

    def __call__(self, inputs: LossInputs, /) -> Tensor: ...


def _stack_observations(network: Network, batch: Batch, first: int) -> list[Tensor]:
    stack = network.spaces.frame_stack
    states = range(first, batch.action.shape[1] + 1)
    return [torch.stack([frames[:, k : k + stack] for k in states]) for frames in batch.frames]


def compute_target_latents(network: Network, batch: Batch, settings: LossSettings) -> Tensor:
    """Return the detached latent states [K, B, ...] of the augmented next observations."""
    step_count = batch.action.shape[1]
    next_observations = [
        part.flatten(0, 1) for part in _stack_observations(network, batch, first=1)
    ]
    augmentation = sample_augmentation(batch, settings, repeats=step_count)
    with torch.no_grad():
        return network.representation(next_observations, augmentation).unflatten(
            0, (step_count, -1)
        )


def sample_augmentation(
    batch: Batch, settings: LossSettings, repeats: int = 1
) -> Augmentation | None:
    """Return one augmentation per sample, tiled `repeats` times, or None if it is disabled."""
    if not settings.shift and not settings.intensity:
        return None
    augmentation = Augmentation.sample_random(
        len(batch.weight), settings.shift, settings.intensity, batch.weight.device
    )
    return augmentation.repeat_rows(repeats)
