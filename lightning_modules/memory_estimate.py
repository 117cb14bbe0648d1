"""Rejects networks and batches that cannot fit in memory, before they are allocated."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from lzapp.errors import require
from lzapp.kernels.execution.devices import get_free_bytes
from lzapp.lightning_modules.learner import Learner
from lzapp.lightning_modules.networks.representation import create_zero_observation

TRAINING_WEIGHT_COPIES = 5  # the weight, its gradient, two moments and the actor's copy
INFERENCE_WEIGHT_COPIES = 2  # the weight and the agent's copy


@contextmanager
def limit_parameter_memory(device: torch.device, copy_count: int) -> Iterator[int]:
    """Count the parameters that are registered in the context, before they are initialised.

    Yields:
        The free bytes of `device` on entry.

    Raises:
        LzappError: `copy_count` copies of the parameters exceed them.
    """
    free_bytes = get_free_bytes(device)
    sizes: dict[int, int] = {}

    def count_parameter(_module: nn.Module, _name: str, weight: Tensor) -> None:
        sizes[id(weight)] = 0 if nn.parameter.is_lazy(weight) else weight.nbytes
        require(
            copy_count * sum(sizes.values()) < free_bytes,
            f"The networks need more than the {free_bytes / 1e9:.1f} GB that are free: lower the "
            "sizes in model.network.",
        )

    with nn.modules.module.register_module_parameter_registration_hook(count_parameter):
        yield free_bytes


def require_training_memory(learners: Sequence[Learner], batch_size: int, free_bytes: int) -> None:
    """Raise an LzappError if a lower bound on an update's memory exceeds `free_bytes`."""
    weight_bytes = sum(weight.nbytes for learner in learners for weight in learner.parameters())
    activation_bytes = batch_size * sum(map(_estimate_sample_bytes, learners))
    required_bytes = TRAINING_WEIGHT_COPIES * weight_bytes + activation_bytes
    require(
        required_bytes < free_bytes,
        f"An update needs at least {required_bytes / 1e9:,.1f} GB and {free_bytes / 1e9:.1f} GB "
        "are free: lower data.batch_size, model.targets.unroll or the sizes in model.network.",
    )


def _estimate_sample_bytes(learner: Learner) -> int:
    """Return the size of the activations that one sample's unroll saves for the backward pass."""
    network = learner.network
    actions = learner.spaces.actions
    unroll = learner.replay_spec.unroll
    observation = [frames[:1] for frames in create_zero_observation(network.spaces)]
    if actions.continuous:
        action = torch.zeros(unroll, 1, actions.count)
    else:
        action = torch.zeros(unroll, 1, dtype=torch.int64)
    saved_tensors: dict[int, Tensor] = {}  # by storage address

    def record_tensor(tensor: Tensor) -> None:
        saved_tensors[tensor.untyped_storage().data_ptr()] = tensor.detach()

    modes = [(module, module.training) for module in network.modules()]
    with (
        torch.random.fork_rng(devices=[]),
        torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda _: torch.empty(0)),
    ):
        network.eval()(observation, action)
    for module, training in modes:
        module.training = training
    for tensor in (*network.parameters(), *network.buffers()):
        saved_tensors.pop(tensor.untyped_storage().data_ptr(), None)
    is_half_precision = learner.autocast or learner.settings.optimizer.bfloat16
    return sum(tensor.nbytes for tensor in saved_tensors.values()) // (
        2 if is_half_precision else 1
    )
