"""Compiles a training function: to machine code on the CPU, and to a graph on CUDA."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lzapp.datamodules.pytree import tree_map
from lzapp.kernels.compiler.buffers import list_tensors
from lzapp.kernels.execution.compiled_function import CompiledFunction
from lzapp.kernels.execution.cuda_graphs import CudaGraph, clone_contiguous, supports_graphs
from lzapp.kernels.execution.fallbacks import describe_error, report_fallback
from lzapp.lightning_modules.networks.module_guard import ModuleGuard
from lzapp.lightning_modules.networks.python_state import PythonState

MAX_COMPILATIONS = 6  # a callback may change the networks or settings in every update
Compiled = CompiledFunction | CudaGraph


class UpdateCompiler:
    """Caches one compiled function of `networks` for as long as its guards are valid.

    Attributes:
        compiled: The cached function, if there is one.
        compilation_count: The compilations so far. Beyond `MAX_COMPILATIONS` there are no more.
        fallback_reason: Why `get_compiled` last returned None.
    """

    def __init__(self, *networks: nn.Module) -> None:
        self.networks, self.compilation_count = nn.ModuleList(networks), 0
        self.compiled: Compiled | None = None
        self.fallback_reason = ""
        self._guard_key: tuple[Any, ...] = ()

    def get_compiled(
        self, inputs: Any, guard_key: Any, compile_function: Callable[[], Compiled]
    ) -> Compiled | None:
        """Return the compiled function, or None if PyTorch must run it.

        Args:
            inputs: Its arguments. New shapes or dtypes cause a compilation.
            guard_key: The Python values that the trace holds as constants, compared by equality.
            compile_function: Compiles it. An exception causes a reported fallback.
        """
        if self.compilation_count > MAX_COMPILATIONS:
            return None
        if nn.modules.module._has_any_global_hook():
            self._fall_back("a global module hook is registered")
            self._guard_key = ()
            return None
        guard_key = guard_key, [(x.shape, x.dtype) for x in list_tensors(inputs)]
        if guard_key == self._guard_key and self._guard.is_valid():
            return self.compiled
        previous_state = self._guard.python_state if self._guard_key else None
        self._guard: ModuleGuard = ModuleGuard(self.networks)
        self._guard_key, self.compiled = guard_key, None
        if self._guard.python_state or not self._guard.fallback_reason:
            self.compilation_count += 1
        if self._guard.fallback_reason:
            self._fall_back(self._guard.fallback_reason)
        elif self.compilation_count > MAX_COMPILATIONS:
            self._fall_back(f"{self._find_change(previous_state)} changes too often to recompile")
        else:
            self._compile(compile_function)
        return self.compiled

    def _compile(self, compile_function: Callable[[], Compiled]) -> None:
        reason, python_state = "", self._guard.python_state
        try:
            self.compiled = compile_function()
        except Exception as error:  # if the function is the cause, PyTorch raises it again
            reason = describe_error(error)
        if not self._guard.is_valid():
            self.compilation_count += MAX_COMPILATIONS
            reason = f"the forward pass changes {self._find_change(python_state)}"
            if python_state:  # tracing must not count as updates
                python_state.restore_values()
        if reason:
            self._fall_back(reason)

    def _fall_back(self, reason: str) -> None:
        self.compiled, self.fallback_reason = None, reason
        report_fallback("The update", "PyTorch", reason)

    def _find_change(self, state: PythonState | None) -> str:
        paths = state.find_differences(PythonState(self.networks, "networks")) if state else []
        return paths[0] if paths else "an attribute or a setting"


class CompiledLoss:
    """Runs forward and backward as one compiled function, and passes the gradients to autograd.

    The optimiser, DDP and callbacks therefore see an ordinary backward pass.

    Args:
        network: The module to differentiate.
        compute_losses: Takes `network` and the inputs. It returns a named tuple whose first field
            is the total loss.
    """

    def __init__(self, network: nn.Module, compute_losses: Callable[..., Any]) -> None:
        self.network, self.compute_losses = network, compute_losses
        self.compiler = UpdateCompiler(network)
        self._used_weights: list[nn.Parameter] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the network needs a new compilation

    def __call__(self, guard_key: Any, *inputs: Any) -> Any:
        """Return the losses, or None if PyTorch must compute them. See `get_compiled`."""
        compiled = self.compiler.get_compiled(inputs, guard_key, lambda: self._compile(inputs))
        if compiled is None:
            return None
        losses, gradients = compiled(*inputs)
        # Copies, since a subclass may compute another loss before the backward pass.
        losses, gradients = tree_map(Tensor.clone, losses), torch._foreach_mul(gradients, 1)
        total = _PrecomputedGradients.apply(losses[0], gradients, *self._used_weights)
        return losses._make([total, *losses[1:]])

    def _compile(self, examples: Sequence[Any]) -> Compiled:
        def differentiate(*inputs: Any) -> tuple[Any, Sequence[Tensor]]:
            losses = self.compute_losses(network, *inputs)
            with torch.autocast("cuda", enabled=False):
                gradients = torch.autograd.grad(losses[0], leaves, allow_unused=True)
            self._used_weights = [
                w for w, g in zip(weights, gradients, strict=True) if g is not None
            ]
            return tree_map(Tensor.detach, losses), [g for g in gradients if g is not None]

        weights = [weight for weight in self.network.parameters() if weight.requires_grad]
        device = weights[0].device
        network = _alias_network(self.network) if supports_graphs(device) else self.network
        leaves = [weight for weight in network.parameters() if weight.requires_grad]
        if supports_graphs(device):
            return CudaGraph(
                differentiate, clone_contiguous(examples), device, [*network.buffers()]
            )
        return CompiledFunction(differentiate, examples, weights)


class _PrecomputedGradients(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, loss: Tensor, gradients: Sequence[Tensor], *_: Tensor) -> Tensor:
        context.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *torch._foreach_mul(context.gradients, scale)


def _alias_network(network: nn.Module) -> nn.Module:
    """Return a copy of `network` that shares its memory but has new autograd leaves.

    DDP ties the original leaves to a stream that cannot be captured.
    """
    aliases: dict[int, Tensor] = {id(buffer): buffer for buffer in network.buffers()}
    aliases |= {id(w): nn.Parameter(w.detach(), w.requires_grad) for w in network.parameters()}
    return copy.deepcopy(network, aliases)
