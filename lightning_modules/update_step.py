"""One update as a single compiled call: targets, losses, gradients, clipping and the optimiser."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from lzapp.datamodules.pytree import tree_map
from lzapp.datamodules.replay.buffer import Batch
from lzapp.kernels.compiler.errors import UnsupportedError
from lzapp.kernels.execution.compiled_function import CompiledFunction
from lzapp.kernels.execution.cuda_graphs import CudaGraph, clone_contiguous, supports_graphs
from lzapp.kernels.execution.fallbacks import report_fallback
from lzapp.lightning_modules.learner import Learner
from lzapp.lightning_modules.losses.targets import uses_mixed_value_target
from lzapp.lightning_modules.losses.total import LossOutput
from lzapp.lightning_modules.networks.module_guard import get_hooks
from lzapp.lightning_modules.update_compiler import Compiled, UpdateCompiler

MIN_UPDATES_TO_COMPILE = 300  # on a CPU; fewer would not recover the second that compiling takes


def clip_gradients(learners: Sequence[Learner], optimizer: Optimizer) -> None:
    """Clip each learner's parameter group in `optimizer` to that learner's `max_grad_norm`."""
    for learner, group in zip(learners, optimizer.param_groups, strict=True):
        max_norm = learner.settings.optimizer.max_grad_norm
        foreach = learner.device.type in ("cpu", "cuda")
        nn.utils.clip_grad_norm_(group["params"], max_norm, foreach=foreach)


def describe_update_backend(learner: Learner, update_step: "CompiledUpdateStep | None") -> str:
    """Return the back end of the latest update of `learner`, and why it is not a faster one.

    Args:
        learner: A learner that has made at least two updates, since the first is never compiled.
        update_step: The run's compiled update, or None if the stages of an update run separately.
    """
    is_cuda = supports_graphs(learner.device)
    backend = "CUDA graph" if is_cuda else "compiled (LLVM)"
    compiler = learner._compiled_loss.compiler if learner._compiled_loss else None
    if update_step and update_step.was_applied:
        return backend
    if compiler and compiler.compiled:
        reason = "DDP, gradient clipping, a hook or a subclass runs between the stages"
        reason = (update_step and update_step.compiler.fallback_reason) or reason
        return f"{backend} forward and backward, PyTorch optimiser: {reason}"
    if compiler:
        return f"PyTorch: {compiler.fallback_reason}"
    if learner.settings.optimizer.compile is True and not is_cuda:
        return "torch.compile"
    if not learner.may_compile:
        return f"PyTorch: a run of fewer than {MIN_UPDATES_TO_COMPILE} updates is not compiled"
    if torch.is_anomaly_enabled():
        return "PyTorch: anomaly detection is enabled"
    if is_cuda:
        return "PyTorch: a CUDA graph needs capturable = True on all components, and no float16"
    if learner.autocast or learner.device.type != "cpu":
        return "PyTorch: only float32 updates on a CPU are compiled"
    return "PyTorch: it is faster for convolutions, large networks and large batches"


class CompiledUpdateStep:
    """A compiled update, which changes the weights and the optimiser's state in place.

    Args:
        learners: The learners to update.
        optimizer: Has one parameter group for each learner.
    """

    def __init__(self, learners: Sequence[Learner], optimizer: Optimizer) -> None:
        self.learners, self.optimizer = learners, optimizer
        self.compiler = UpdateCompiler(*(learner.network for learner in learners))
        self.was_applied = False  # whether the latest call applied the update
        self._mixed_targets: list[bool] = []  # whether each learner's program mixes value targets
        self._learning_rates = [torch.zeros((), device=learner.device) for learner in learners]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # it belongs to one run

    def __call__(self, batches: Sequence[Batch], progress: float) -> list[LossOutput] | None:
        """Apply one update, with a batch for each learner and the training `progress` in [0, 1].

        Returns:
            Each learner's losses before the update; or None, with nothing changed, if PyTorch must
            run it.
        """
        self.was_applied = False
        optimizer, groups = self.optimizer, self.optimizer.param_groups
        if not all(map(Learner.should_compile, self.learners, batches)):
            return None
        if self._has_hooks():
            reason = "the optimiser or a learner has a hook"
            report_fallback("The optimiser's step", "PyTorch", reason)
            return None
        weights = [weight for group in groups for weight in group["params"] if weight.requires_grad]
        state = [tensor for entries in optimizer.state.values() for tensor in entries.values()]
        self._set_learning_rates()
        self._mixed_targets = self._get_mixed_targets(progress)
        guard_key = [
            *(learner.guard_key for learner in self.learners),
            self._mixed_targets,
            *(group | {"lr": None, "params": len(group["params"])} for group in groups),
            *map(Tensor.data_ptr, state),
        ]

        def update(*inputs: Batch) -> tuple[Any, ...]:
            return self._run_update(inputs, progress)

        def compile_update() -> Compiled:
            if not all(map(optimizer.state.get, weights)):
                raise UnsupportedError(
                    "the optimiser has no state for a parameter without a gradient"
                )
            if supports_graphs(weights[0].device):
                buffers = self.compiler.networks.buffers()
                return CudaGraph(
                    update,
                    clone_contiguous(batches),
                    weights[0].device,
                    [*weights, *buffers, *state],
                )
            return CompiledFunction(
                update, batches, weights, [tensor for tensor in state if tensor.ndim]
            )

        if not (compiled := self.compiler.get_compiled(batches, guard_key, compile_update)):
            return None
        losses, gradients = compiled(*batches)
        for weight, gradient in zip(weights, gradients, strict=True):
            if weight.grad is not gradient:  # for callbacks at the batch's end
                weight.grad = gradient
        self.was_applied = True
        return list(tree_map(Tensor.clone, losses))

    def can_repeat(self, progress: float) -> bool:
        """Return whether the latest call's program is also that of the update at `progress`."""
        return self.was_applied and self._get_mixed_targets(progress) == self._mixed_targets

    def repeat_update(self, batches: Sequence[Batch], _progress: float) -> list[LossOutput]:
        """Apply an update without checking the guards, if `can_repeat` and no hook has run."""
        assert self.compiler.compiled
        self._set_learning_rates()
        return list(tree_map(Tensor.clone, self.compiler.compiled(*batches)[0]))

    def _get_mixed_targets(self, progress: float) -> list[bool]:
        return [uses_mixed_value_target(x.settings.targets, progress) for x in self.learners]

    def _set_learning_rates(self) -> None:
        for rate, group in zip(self._learning_rates, self.optimizer.param_groups, strict=True):
            rate.fill_(float(group["lr"]))  # unlike a copy, this does not synchronise

    def _has_hooks(self) -> bool:
        local_hooks = (
            self.optimizer._optimizer_step_pre_hooks,
            self.optimizer._optimizer_step_post_hooks,
        )
        global_hooks = _global_optimizer_pre_hooks, _global_optimizer_post_hooks
        return any(map(any, map(get_hooks, self.learners))) or any(local_hooks + global_hooks)

    def _run_update(self, batches: Sequence[Batch], progress: float) -> tuple[Any, ...]:
        optimizer, groups = self.optimizer, self.optimizer.param_groups
        pairs = zip(self.learners, batches, strict=True)
        losses = [learner.compute_traceable_losses(batch, progress) for learner, batch in pairs]
        optimizer.zero_grad()
        with torch.autocast("cuda", enabled=False):
            torch.autograd.backward([output.total for output in losses])
            clip_gradients(self.learners, optimizer)
            self._step_optimizer()
        gradients = [w.grad for group in groups for w in group["params"] if w.requires_grad]
        return [output._replace(total=output.total.detach()) for output in losses], gradients

    def _step_optimizer(self) -> None:
        groups = self.optimizer.param_groups
        options = [dict(group) for group in groups]
        # A fused step is the same with this flag, which PyTorch requires only in a capture.
        is_capturing = self._learning_rates[0].is_cuda and torch.cuda.is_current_stream_capturing()
        try:
            for group, rate in zip(groups, self._learning_rates, strict=True):
                group |= {"lr": rate, "capturable": is_capturing}  # a float would be a constant
            self.optimizer.step()
        finally:
            for group, original in zip(groups, options, strict=True):
                group.clear()
                group |= original
