"""Runs a user's step function on a CPU back end, and keeps that valid from search to search."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lzapp.kernels.compiler.errors import require_supported
from lzapp.kernels.execution.cpu_runner import TRACING_LOCK, CpuRunner
from lzapp.kernels.execution.fallbacks import describe_error, report_fallback, select_backend
from lzapp.kernels.execution.llvm_backend import LlvmBackend
from lzapp.kernels.execution.onnx_backend import OnnxBackend
from lzapp.kernels.execution.runner import BoundModel, CpuBackend
from lzapp.kernels.execution.step_guard import Constant, FlatFunction, StepGuard
from lzapp.kernels.execution.step_module import StepModule
from lzapp.kernels.execution.threads import split_rows
from lzapp.kernels.execution.verification import Outputs, verify_inference
from lzapp.kernels.search.records import (
    BindableModel,
    State,
    Step,
    StepFunction,
    flatten_state,
)

SUBJECT = "The step function"
RECOMPILE_BACKOFF_SEARCHES = 8  # also the searches after which weights count as stable


class CompiledStep(BindableModel):
    """The compiled form of a step function, for one batch shape.

    Args:
        pack_state: Builds the function's state from a sequence of tensors.
        action_count: The number of actions.
        defer_compilation: Whether to run the first `RECOMPILE_BACKOFF_SEARCHES` in PyTorch.

    Attributes:
        backend: The verified back end, or None while searches must call the function.
    """

    def __init__(
        self,
        pack_state: Callable[..., State],
        action_count: int,
        defer_compilation: bool,
    ) -> None:
        self.pack_state, self.action_count = pack_state, action_count
        self.backend: CpuBackend | None = None
        self._backend_classes = list(CpuRunner.backend_classes)
        self._binding: BoundModel | None = None
        self._mask_names: list[str] = []  # the optional fields that the function returns
        self._searches_since_compilation = self._searches_since_new_weights = 0
        # The searches to run in PyTorch before compiling: now, and if that is soon invalid too.
        self._backoff = RECOMPILE_BACKOFF_SEARCHES if defer_compilation else 0
        self._next_backoff = 0

    def synchronize(self, step: StepFunction, states: Sequence[Tensor]) -> bool:
        """Adopt the current weights of `step`, and compile it if its operators have changed.

        Args:
            step: The step function.
            states: The tensors of the root state, with the rows [B * L, ...] of a call.

        Returns:
            Whether this object can replace `step` in the next search.
        """

        def flat_step(action: Tensor, *tensors: Tensor) -> Outputs:
            result = step(self.pack_state(tensors), action)
            self._mask_names = [x for x in ("legal", "chance") if getattr(result, x) is not None]
            return _flatten_step(result, dtypes)

        if torch.is_autocast_enabled("cpu"):
            return False
        dtypes = [state.dtype for state in states]
        if self.backend is not None:
            changed = self.guard.update_constants(flat_step)
            if changed is not None and self._reload_constants(self.backend, changed):
                self._searches_since_compilation += 1
                return True
            self._invalidate()
            if self._backoff:
                report_fallback(SUBJECT, "PyTorch", "its operators change too often")
        if self._backoff:
            self._backoff -= 1
            return False
        # Verification must not consume the caller's random numbers.
        with TRACING_LOCK, torch.random.fork_rng([]), torch.inference_mode(False), torch.no_grad():
            try:
                self.backend = self._compile(flat_step, states)
            except Exception as error:
                report_fallback(SUBJECT, "PyTorch", describe_error(error))
        if self.backend is None:
            self._next_backoff = self._next_backoff or RECOMPILE_BACKOFF_SEARCHES
            self._invalidate()
        return self.backend is not None

    def disable_backend(self) -> None:
        """Never use the current back end again, since it failed on inputs that PyTorch accepts."""
        assert self.backend is not None
        reason = f"{self.backend.backend_name} failed on inputs that PyTorch accepts"
        report_fallback(SUBJECT, "a slower back end", reason)
        self._backend_classes.remove(type(self.backend))
        self.backend = self._binding = None

    def _invalidate(self) -> None:
        """Discard the back end. The backoff doubles while compilations keep failing or expiring."""
        is_short_lived = self._searches_since_compilation < RECOMPILE_BACKOFF_SEARCHES
        self._backoff = self._next_backoff if is_short_lived else 0
        self._next_backoff = 2 * self._backoff or RECOMPILE_BACKOFF_SEARCHES
        self.backend, self._binding, self._searches_since_compilation = None, None, 0

    def _reload_constants(self, backend: CpuBackend, changed: list[Constant]) -> bool:
        """Return whether `backend` could adopt the `changed` constants."""
        if not self.module.structural_constants.isdisjoint(changed):
            return False
        self._searches_since_new_weights += 1
        is_stable = self._searches_since_new_weights == RECOMPILE_BACKOFF_SEARCHES
        if not self._weights.isdisjoint(changed):
            self._searches_since_new_weights, self._binding = 0, None
            try:
                backend.reload_weights()
            except Exception:  # a new compilation finds a back end that accepts these weights
                return False
        elif is_stable and isinstance(backend, OnnxBackend) and backend.weight_inputs:
            backend.prepare(())
            self._binding = None
        return True

    def _compile(self, function: FlatFunction, states: Sequence[Tensor]) -> CpuBackend | None:
        def restore_constants() -> None:
            changed = self.guard.update_constants(function)
            require_supported(changed is not None, "its calls differ from run to run")

        def verify(backend: CpuBackend) -> None:
            self._verify(backend, function, inputs)
            restore_constants()
            backend.prepare(self._append_row_constants(inputs))

        require_supported(self._backend_classes, "every back end failed on its inputs")
        actions = self.action_count - 1 - torch.arange(len(states[0])) % self.action_count
        inputs = [actions, *states]
        self.guard = StepGuard(function, inputs)
        is_repeatable = self.guard.update_constants(function) == []
        require_supported(is_repeatable, "its calls or constants differ from run to run")
        self.module = StepModule(self.guard)
        self._weights, self._searches_since_new_weights = set(self.module.weights), 0
        candidates = [backend_class(self.module) for backend_class in self._backend_classes]
        select_backend(SUBJECT, candidates, verify, restore_constants)
        return candidates[0] if candidates else None

    def _append_row_constants(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [*inputs, *(constant.tensor for constant in self.module.row_constants)]

    def _verify(self, backend: CpuBackend, function: FlatFunction, inputs: list[Tensor]) -> None:
        """Compare on the whole batch, in two shards. This leaves the constants perturbed."""

        def run_backend(*arguments: Tensor) -> Outputs:
            tensors = self._append_row_constants(arguments)
            shards = split_rows(root_count, 1 if module.mixes_roots else min(root_count, 2))
            outputs = [backend(*(x[rows] for x in tensors)) for rows in shards]
            return tuple(map(torch.cat, zip(*outputs, strict=True)))

        module, root_count = self.module, len(inputs[0])
        if isinstance(backend, LlvmBackend):
            require_supported(not module.mixes_roots, "a root depends on other roots")
        else:
            require_supported(not module.mutates_views, "it mutates a view, which ONNX ignores")
        backend.prepare(self._append_row_constants(inputs))
        verify_inference(run_backend, function, inputs, root_count)
        # Later weights are not verified, so use random ones too: zeros would hide errors.
        generator = torch.Generator().manual_seed(0)
        for constant in [*module.weights, *module.row_constants]:
            values = constant.tensor
            if values.is_floating_point():
                values += torch.rand(values.shape, generator=generator) / values.shape[-1:].numel()
        backend.reload_weights()
        verify_inference(run_backend, self.guard.replay, inputs, root_count)

    def bind_buffers(self, state: State, action: Tensor) -> BoundModel:
        assert self.backend is not None
        if self._binding is None:
            states = flatten_state(state)
            model = self.backend.bind_inputs(*self._append_row_constants([action, *states]))
            names = ["logits", "value", "reward", "discount", *self._mask_names]
            fields = dict(zip(names, model.outputs[len(states) :], strict=True))
            self._binding = model._replace(outputs=Step(model.outputs[: len(states)], **fields))
        return self._binding

    def get_parallelism(self) -> tuple[int, int | None]:
        return self.module.multiply_adds, 1 if self.module.mixes_roots else None


def _flatten_step(step: Step, state_dtypes: Sequence[torch.dtype]) -> Outputs:
    """Return the states and then the other fields of `step`, in the dtypes that the tree reads."""
    masks = [mask for mask in (step.legal, step.chance) if mask is not None]
    tensors = [
        *flatten_state(step.state),
        step.logits,
        step.value,
        step.reward,
        step.discount,
        *masks,
    ]
    expected_dtypes = [*state_dtypes, *[torch.float32] * 4, *[torch.bool] * len(masks)]
    with torch._C.DisableTorchFunction():  # the guard would slow down each query
        dtypes = [tensor.dtype for tensor in tensors]
    for dtype, root_dtype in zip(dtypes, state_dtypes, strict=False):
        is_castable = root_dtype.is_floating_point or not dtype.is_floating_point
        require_supported(is_castable, "Step.state has floats where the root's has integers")
    triples = zip(tensors, dtypes, expected_dtypes, strict=True)
    return tuple(x if dtype is expected else x.to(expected) for x, dtype, expected in triples)
