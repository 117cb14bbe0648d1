"""Replaces many small PyTorch calls on the CPU by one call of machine code."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from lzapp.kernels.compiler.buffers import list_tensors
from lzapp.kernels.compiler.program import Program
from lzapp.kernels.compiler.tracer import Tracer
from lzapp.kernels.execution.cpu_runner import TRACING_LOCK
from lzapp.kernels.execution.cuda_graphs import clone_contiguous

EAGER_CALLS = 32  # for each set of shapes; rarer shapes would not recover the time to compile


class JitFunction:
    """Runs `function` in PyTorch, and as machine code once its input shapes have recurred.

    The trace is itself a call, so the tensors that `function` mutates are never copied, however
    large. There is then nothing to verify against, and a resumed run compiles at another call. So
    `function` must give the same bits both ways: it may move and compare values, and add floats
    in float64, but not use a transcendental function or add to a product.

    Args:
        function: Takes tensors or nested tuples of tensors and None, and returns a pytree. It draws
            no random numbers and reads no values into Python. Any other tensor that it uses must
            change only in place.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._call_counts = collections.Counter[Any]()
        self._programs: dict[Any, Callable[[Sequence[Tensor]], Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.function,)  # a program holds addresses

    def __call__(self, *inputs: Any) -> Any:
        """Return the result of `function`, whose tensors later calls do not overwrite."""
        tensors = list_tensors(inputs)
        shapes = tuple(tensor.shape for tensor in tensors)
        if run_program := self._programs.get(shapes):
            return run_program(tensors)
        self._call_counts[shapes] += 1
        if self._call_counts[shapes] <= EAGER_CALLS or not tensors[0].is_cpu:
            return self.function(*inputs)
        return self._compile(shapes, clone_contiguous(inputs))

    def _compile(self, shapes: Any, inputs: Sequence[Any]) -> Any:
        def copy_results() -> Any:
            # NumPy copies a small array several times faster than PyTorch.
            copies = [x if x is None else torch.from_numpy(x.copy()) for x in arrays]
            return structure.unflatten(copies)

        def run_program(tensors: Sequence[Tensor]) -> Any:
            torch._foreach_copy_(input_buffers, list(tensors))
            program.run()
            return copy_results()

        input_buffers = list_tensors(inputs)
        with TRACING_LOCK, Tracer(copies_state=False) as tracer:
            results, structure = tree_flatten(self.function(*inputs))
        program = Program.from_trace(tracer, list_tensors(results))
        arrays = [x if x is None else x.numpy() for x in results]
        self._programs[shapes] = run_program
        return copy_results()
