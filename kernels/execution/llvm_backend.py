"""The inference back end for networks without convolutions: lzapp's own compiler."""

import functools
import threading
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from lzapp.kernels.compiler.errors import require_supported
from lzapp.kernels.compiler.program import BatchedProgram, Frame
from lzapp.kernels.compiler.runtime import run_instructions
from lzapp.kernels.execution.runner import BoundModel, CpuBackend
from lzapp.kernels.execution.verification import Outputs


class LlvmBackend(CpuBackend):
    """Runs the module as a `BatchedProgram`. An invalid index raises UnsupportedError."""

    backend_name = "LLVM"
    _weight_addresses: list[int] | None = None

    def prepare(self, examples: Sequence[Tensor]) -> None:
        addresses = _list_weight_addresses(self.module)
        if addresses == self._weight_addresses and not self.program.has_frozen_weights:
            self.reuse_count += 1
            return self.reload_weights()
        self.program: BatchedProgram = BatchedProgram(self.module, examples)
        self.output_examples = self.program.output_examples
        self._input_layouts = [(x.shape[1:], x.dtype) for x in self.program.input_examples]
        self._output_layouts = [
            (x.shape[1:], x.detach().numpy().dtype) for x in self.output_examples
        ]
        self._weight_addresses, self._thread_state = addresses, threading.local()
        self.reuse_count = 0
        self._free_frames: list[Frame] = []  # of discarded bindings; a new frame takes long to fill

    def reload_weights(self) -> None:
        require_supported(not self.program.has_frozen_weights, "Python reads the weights' values")
        self.program.refresh_weights()

    def __call__(self, *inputs: Tensor) -> Outputs:
        if not hasattr(self._thread_state, "frame"):
            self._thread_state.frame = self.program.create_frame()
        inputs, row_count = tuple(map(Tensor.contiguous, inputs)), inputs[0].shape[0]
        # NumPy allocates faster than PyTorch.
        arrays = (np.empty((row_count, *shape), dtype) for shape, dtype in self._output_layouts)
        outputs = tuple(map(torch.from_numpy, arrays))
        frame = self._thread_state.frame
        _run_table(frame, self._bind(frame, inputs, outputs), row_count)
        return outputs

    def bind_buffers(self, inputs: Sequence[Tensor], outputs: Outputs) -> BoundModel:
        require_supported(all(map(Tensor.is_contiguous, inputs)), "an input is not contiguous")
        try:
            frame = self._free_frames.pop()
        except IndexError:
            frame = self.program.create_frame()
        table = self._bind(frame, inputs, outputs)
        weakref.finalize(table, self._free_frames.append, frame)
        return BoundModel(
            functools.partial(_run_table, frame, table, len(inputs[0])), inputs, outputs, table
        )

    def _bind(self, frame: Frame, inputs: Sequence[Tensor], outputs: Outputs) -> np.ndarray:
        row_count = inputs[0].shape[0]
        for x, (shape, dtype) in zip(inputs, self._input_layouts, strict=True):
            is_traced_layout = x.shape == (row_count, *shape) and x.dtype is dtype and x.is_cpu
            require_supported(is_traced_layout, "the shape or dtype of an input has changed")
        return self.program.bind(frame, inputs, outputs)


def _list_weight_addresses(module: nn.Module) -> list[int]:
    """Return the addresses of all parameters and buffers, faster than PyTorch's iterators do."""
    layers = [module]
    for layer in layers:
        layers += [x for x in layer._modules.values() if x is not None and x not in layers]
    tables = [table for layer in layers for table in (layer._parameters, layer._buffers) if table]
    return [x.data_ptr() for table in tables for x in table.values() if x is not None]


def _run_table(_frame: Frame, table: np.ndarray, row_count: int) -> None:
    """Run `table`. A binding holds its frame through the first argument."""
    require_supported(not run_instructions(table, 0, row_count), "an index is out of range")
