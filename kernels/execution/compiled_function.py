"""Compiles a function with gradients and side effects, such as an update, for the CPU."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lzapp.kernels.compiler.buffers import list_tensors
from lzapp.kernels.compiler.program import Program
from lzapp.kernels.compiler.tracer import Tracer
from lzapp.kernels.compiler.value_reads import ValueReadGuard
from lzapp.kernels.execution.cuda_graphs import clone_contiguous
from lzapp.kernels.execution.verification import MismatchError, require_equivalent

WEIGHT_NOISE = 0.05
TRIAL_COUNT = 5  # a majority must pass: rounding can flip a ReLU in a single trial


class CompiledFunction:
    """The CPU's counterpart of `CudaGraph`. Creating it changes no tensor and no random state.

    Args:
        function: Takes pytrees of tensors and returns one. It may mutate other tensors.
        examples: Its arguments, whose shapes become fixed.
        weights: Tensors to perturb for verification, since heads that start at zero hide errors.
        moments: Further tensors to perturb, which must stay non-negative.

    Attributes:
        results: The output buffers, which each call overwrites.

    Raises:
        UnsupportedError: If the function cannot be traced, or the results differ from PyTorch's.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        examples: Sequence[Any],
        weights: Sequence[Tensor] = (),
        moments: Sequence[Tensor] = (),
    ) -> None:
        inputs, tracer = clone_contiguous(examples), Tracer()
        self._input_buffers = list_tensors(inputs)
        for tensor in (*weights, *moments):  # even those that the function does not use
            tracer.add_external(tensor)
        with torch.random.fork_rng(devices=[]):
            try:
                with ValueReadGuard(), tracer:
                    self.results = function(*inputs)
                self.program = Program.from_trace(tracer, list_tensors(self.results))
                state, pass_count = [storage for storage, _ in tracer.external_state], 0
                for seed in range(TRIAL_COUNT):
                    tracer.restore_state()
                    torch.default_generator.manual_seed(seed)
                    _perturb_weights(weights, moments)
                    inputs = tree_map_only(Tensor, _roll_rows, examples)
                    pass_count += self._is_equivalent(function, inputs, state)
                    if pass_count > TRIAL_COUNT // 2:
                        return
                raise MismatchError("its results differ from PyTorch's")
            finally:
                tracer.restore_state()

    def __call__(self, *inputs: Any) -> Any:
        """Run the function on `inputs`, and return `results`."""
        torch._foreach_copy_(self._input_buffers, list_tensors(inputs))
        self.program.run()
        return self.results

    def _is_equivalent(
        self, function: Callable[..., Any], inputs: Any, state: list[Tensor]
    ) -> bool:
        torch._foreach_copy_(self._input_buffers, list_tensors(inputs))
        initial_state, rng_state = [x.clone() for x in state], torch.get_rng_state()
        actual = [x.detach().clone() for x in list_tensors(self(*inputs), state)]
        torch._foreach_copy_(state, initial_state)
        torch.set_rng_state(rng_state)
        results = list_tensors(function(*inputs))
        try:
            require_equivalent(
                actual, results + state, [*map(torch.zeros_like, results), *initial_state]
            )
        except MismatchError:
            return False
        return True


def _roll_rows(tensor: Tensor) -> Tensor:
    return tensor.roll(1, 0) if tensor.ndim else tensor.clone()


def _perturb_weights(weights: Sequence[Tensor], moments: Sequence[Tensor]) -> None:
    for weight in weights:  # through `data`, since autograd may hold a subclass's graph of them
        weight.data.add_(WEIGHT_NOISE * torch.randn(weight.shape))
    for moment in moments:
        moment += WEIGHT_NOISE * torch.randn(moment.shape).abs()
