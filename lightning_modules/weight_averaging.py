"""Averages a network's weights over the end of a run. final_weights.py may select the result.

A policy that learns from its own values does not converge, even as the learning rate falls to 0,
so the mean of its last weights often scores better than the final ones. It can also score worse.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lzapp.lightning_modules.networks.normalization import RunningMeanImage, RunningNormalizer
from lzapp.lightning_modules.networks.rnn import EMANorm

MIN_SAMPLES = 50  # if the averaging window has that many updates
NORMALIZERS = (nn.BatchNorm1d, nn.BatchNorm2d, RunningNormalizer, RunningMeanImage, EMANorm)


def get_averaged_tensors(network: nn.Module) -> dict[str, Tensor]:
    """Return the trainable parameters and the built-in normalisation statistics, by name.

    Value scales, frozen parameters, and a user's buffers and extra state are not included.
    """
    tensors = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
    return tensors | dict(_iterate_statistics(network))


def _iterate_statistics(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for name, child in module.named_children():
        if not type(child).__module__.startswith(("lzapp.", "torch.nn.")):
            continue
        if isinstance(child, NORMALIZERS):
            for key, buffer in child.named_buffers(prefix + name):
                if buffer.is_floating_point():
                    yield key, buffer
        yield from _iterate_statistics(child, f"{prefix}{name}.")


class TailAverager:
    """A running mean of `get_averaged_tensors` over the last `fraction` of a run's updates."""

    def __init__(self, fraction: float) -> None:
        self.fraction = fraction
        self.clear()

    def clear(self) -> None:
        """Discard all samples."""
        self.weights: dict[str, Tensor] = {}
        self.sample_count = 0

    @torch.no_grad()
    def update_average(self, network: nn.Module, update_count: int, total_updates: int) -> None:
        """Add a sample of `network` if one is due after `update_count` of `total_updates`."""
        remaining = total_updates - update_count
        window = int(self.fraction * total_updates)
        if not 0 <= remaining < window:  # also in a resumed run that has been extended
            self.clear()
        elif remaining % max(window // MIN_SAMPLES, 1) == 0:
            self._add_sample(network)

    def _add_sample(self, network: nn.Module) -> None:
        self.sample_count += 1
        sample = get_averaged_tensors(network)
        means = {
            name: self.weights.get(name, tensor).to(tensor.device)
            for name, tensor in sample.items()
        }
        rates: dict[str, Any] = dict.fromkeys(sample, 1 / self.sample_count)
        # A RunningNormalizer computes gain * (x - mean). Weighting `mean` by `gain` averages that
        # function, where two separate averages would shift its output by their covariance.
        for name, layer in network.named_modules():
            if isinstance(layer, RunningNormalizer) and f"{name}.gain" in sample:
                gain_sum = means[f"{name}.gain"] * (self.sample_count - 1) + layer.gain
                rates[f"{name}.mean"] = (layer.gain / gain_sum).nan_to_num(1 / self.sample_count)
        self.weights = {
            # Interpolating an infinite constant would give NaN.
            name: mean.where(mean == sample[name], mean.lerp(sample[name], rates[name]))
            for name, mean in means.items()
        }

    def state_dict(self) -> dict[str, Any]:
        """Return the mean and its sample count, or an empty dict if there is no sample."""
        if not self.sample_count:
            return {}
        return {"mean": dict(self.weights), "mean_sample_count": self.sample_count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        self.weights = dict(state.get("mean", {}))
        self.sample_count = state.get("mean_sample_count", 0)


@torch.no_grad()
def load_averaged_weights(network: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Copy `weights` in place into those tensors of `network` that are averaged."""
    for name, tensor in get_averaged_tensors(network).items():
        tensor.copy_(weights.get(name, tensor))


@contextlib.contextmanager
def use_averaged_weights(network: nn.Module, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Load `weights` for the duration of the context, then restore the trained weights."""
    trained = {
        name: tensor.detach().clone() for name, tensor in get_averaged_tensors(network).items()
    }
    try:
        load_averaged_weights(network, weights)
        yield
    finally:
        load_averaged_weights(network, trained)
