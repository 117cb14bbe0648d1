"""Runs an inference module on the fastest CPU back end that gives PyTorch's results."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lzapp.kernels.compiler.errors import UnsupportedError
from lzapp.kernels.execution.fallbacks import describe_error, report_fallback, select_backend
from lzapp.kernels.execution.llvm_backend import LlvmBackend
from lzapp.kernels.execution.locks import ForkSafeLock
from lzapp.kernels.execution.onnx_backend import OnnxBackend
from lzapp.kernels.execution.runner import BoundModel, CpuBackend, Runner, preserve_rng_state
from lzapp.kernels.execution.verification import Outputs, verify_inference

VERIFIED_ROWS = 5  # differs from the two rows of a trace
# Code that is reused is verified with its first few sets of weights, and then at this interval.
VERIFIED_REUSE_COUNT, VERIFICATION_INTERVAL = 4, 16
TRACING_LOCK = ForkSafeLock()  # the ONNX exporter has global state


class CpuRunner(Runner):
    """Selects a back end at the first call, and verifies it again when that could fail.

    That is after a change of weights, since heads that start at zero hide errors, and whenever the
    batch size has doubled. A back end that fails verification is never tried again.

    Attributes:
        backend_classes: The candidates, fastest first.
        backend: The runner in use.
    """

    backend_classes: tuple[type[CpuBackend], ...] = (LlvmBackend, OnnxBackend)

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.backend = self._reference = Runner(module)
        self.backend_name = ""  # until the first call
        self._candidates = [backend_class(module) for backend_class in self.backend_classes]
        self._verified_rows = 0  # the largest batch on which the first candidate has passed
        self._max_rows = 0  # the largest batch that may run without further verification

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module,)

    def on_weights_changed(self) -> None:
        self._max_rows = 0

    def discard_traces(self) -> None:
        self._candidates = [type(backend)(self.module) for backend in self._candidates]
        self._verified_rows = self._max_rows = 0

    def __call__(self, *inputs: Tensor) -> Outputs:
        if inputs[0].shape[0] > self._max_rows:
            self._select_backend(inputs)
        try:
            return self.backend(*inputs)
        except Exception as error:
            if self.backend is self._reference:
                raise
            reason = describe_error(error)
        return self._run_reference(inputs, reason)

    def bind_inputs(self, *inputs: Tensor) -> BoundModel:
        def run() -> None:
            try:
                binding.run()
                return
            except Exception as error:
                reason = describe_error(error)
            torch._foreach_copy_(list(binding.outputs), self._run_reference(inputs, reason))

        if inputs[0].shape[0] > self._max_rows:
            self._select_backend(inputs)
        if self.backend is self._reference:
            return self._reference.bind_inputs(*inputs)
        try:
            binding = self.backend.bind_inputs(*inputs)
        except UnsupportedError:  # the inputs need a conversion in each call
            return super().bind_inputs(*inputs)
        return binding._replace(run=run)

    def _run_reference(self, inputs: Sequence[Tensor], reason: str) -> Outputs:
        """Repeat a call that failed in a back end. An invalid input raises PyTorch's error."""
        outputs = self._reference(*inputs)
        report_fallback("Inference on some inputs", self._reference.backend_name, reason)
        return outputs

    def _select_backend(self, inputs: Sequence[Tensor]) -> None:
        def verify(backend: CpuBackend) -> None:
            if not (self._verified_rows and self._max_rows):
                backend.prepare(inputs)
            row_counts = set() if self._verified_rows else {VERIFIED_ROWS, 1}
            reuse_count = backend.reuse_count
            if reuse_count <= VERIFIED_REUSE_COUNT or reuse_count % VERIFICATION_INTERVAL == 0:
                row_counts.add(VERIFIED_ROWS)
            if len(inputs[0]) > 2 * max(self._verified_rows, VERIFIED_ROWS):
                row_counts.add(len(inputs[0]))
            for row_count in sorted(row_counts):
                verify_inference(backend, self._reference, inputs, row_count)
            self._verified_rows = max([self._verified_rows, *row_counts])

        def on_failure() -> None:
            self._reference(*(x.clone() for x in inputs))  # raises if the inputs are invalid
            self._verified_rows = 0

        with TRACING_LOCK, preserve_rng_state(), torch.autocast("cpu", enabled=False):
            if len(inputs[0]) <= self._max_rows:  # another thread has done it
                return
            reason = select_backend("Inference", self._candidates, verify, on_failure)
            self.fallback_reason = reason or self.fallback_reason
            self.backend = self._candidates[0] if self._candidates else self._reference
            self.backend_name = self.backend.backend_name
            self._max_rows = 2 * self._verified_rows if self._candidates else sys.maxsize
