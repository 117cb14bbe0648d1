"""The interface of the inference back ends, implemented with PyTorch."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lzapp.kernels.execution.fallbacks import report_fallback
from lzapp.kernels.execution.verification import Outputs
from lzapp.kernels.execution.workers import has_pending_jobs


class BoundModel(NamedTuple):
    """A model that is bound to fixed, contiguous CPU buffers, until its weights next change.

    Attributes:
        run: Reads `inputs` and writes `outputs`.
        outputs: A tuple of tensors, or a `Step` for a search.
        instructions: The same as `run`, as a table for `run_instructions`, if it is compiled.
        bind_rows: Binds a slice of the buffers' rows for another thread, if that is possible.
    """

    run: Callable[[], object]
    inputs: Sequence[Tensor]
    outputs: Any
    instructions: np.ndarray | None = None
    bind_rows: Callable[[slice], "BoundModel"] | None = None


class Runner:
    """Runs an inference module in PyTorch, without gradients.

    Args:
        module: Maps tensors [B, ...] to a tuple of tensors [B, ...]. It is put in eval mode.
        autocast: The dtype for mixed precision, if any.
        fallback_reason: Why no faster back end runs `module`. It is reported if it is not empty.
    """

    backend_name = "PyTorch"

    def __init__(
        self, module: nn.Module, autocast: torch.dtype | None = None, fallback_reason: str = ""
    ) -> None:
        self.module, self.autocast, self.fallback_reason = module.eval(), autocast, fallback_reason
        if fallback_reason:
            report_fallback("Inference", self.backend_name, fallback_reason)

    def __call__(self, *inputs: Tensor) -> Outputs:
        """Return the module's outputs, as new tensors."""
        device_type = "cuda" if inputs[0].is_cuda else "cpu"
        # A cached cast of the weights would become stale inside a CUDA graph.
        casts = torch.autocast(device_type, self.autocast, bool(self.autocast), cache_enabled=False)
        with torch.no_grad(), casts:
            return self.module(*inputs)

    def bind_inputs(self, *inputs: Tensor) -> BoundModel:
        """Bind the module to the contiguous CPU buffers `inputs`, and to new output buffers."""
        with preserve_rng_state():  # a resumed run binds again, and must draw the same numbers
            examples = self(*(x.clone() for x in inputs))
        outputs = tuple(x.new_empty(x.shape) for x in examples)

        def run() -> None:
            for output, result in zip(outputs, self(*inputs), strict=True):
                output.copy_(result)

        return BoundModel(run, inputs, outputs)

    def on_weights_changed(self) -> None:
        """Note that the module's weights have changed. Earlier bindings become invalid."""

    def discard_traces(self) -> None:
        """Trace the module again before the next call, since its Python values have changed."""

    def describe_backend(self) -> str:
        """Return the name of the back end, with the reason if it is a fallback."""
        return self.backend_name + (f" ({self.fallback_reason})" if self.fallback_reason else "")


class CpuBackend(Runner):
    """A runner that translates its module. It is unverified: callers compare it with PyTorch."""

    output_examples: Sequence[Tensor]
    reuse_count = 0  # consecutive calls of `prepare` that changed the weights and no code

    def prepare(self, examples: Sequence[Tensor]) -> None:
        """Translate the module with its current weights, for inputs like `examples`."""
        raise NotImplementedError

    def reload_weights(self) -> None:
        """Adopt weights that have changed in place, as quickly as possible."""
        raise NotImplementedError

    def bind_buffers(self, inputs: Sequence[Tensor], outputs: Outputs) -> BoundModel:
        """Bind the module to contiguous buffers. Any one thread may run the result."""
        raise NotImplementedError

    def bind_inputs(self, *inputs: Tensor) -> BoundModel:
        row_count = len(inputs[0])
        outputs = tuple(x.new_empty(row_count, *x.shape[1:]) for x in self.output_examples)

        def bind_rows(rows: slice) -> BoundModel:
            return self.bind_buffers([x[rows] for x in inputs], tuple(x[rows] for x in outputs))

        return self.bind_buffers(inputs, outputs)._replace(bind_rows=bind_rows)


def preserve_rng_state() -> AbstractContextManager[Any]:
    """Return a context that restores the CPU generator, so that a test call consumes no draws.

    It does nothing while worker threads run: their modules draw nothing, and restoring the state
    would undo the learner's draws.
    """
    return torch.random.fork_rng(devices=[], enabled=not has_pending_jobs())
