"""CUDA graphs, which launch many small kernels as one."""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from lzapp.kernels.compiler.buffers import list_tensors
from lzapp.kernels.execution.fallbacks import describe_error, report_fallback
from lzapp.kernels.execution.runner import Runner
from lzapp.kernels.execution.verification import Outputs

GRAPH_DEVICE_TYPES = ("cuda",)
MAX_GRAPHS_PER_RUNNER = 8
_CAPTURE_LOCK = threading.Lock()  # PyTorch allows one capture at a time in a process
_thread_state = threading.local()


def supports_graphs(device: torch.device) -> bool:
    """Return whether work on `device` can be captured."""
    return device.type in GRAPH_DEVICE_TYPES


def is_capturing() -> bool:
    """Return whether this thread is inside a capture, so that its work needs no further graph."""
    return getattr(_thread_state, "is_capturing", False)


def clone_contiguous[Tree](tree: Tree) -> Tree:
    """Return a copy of the pytree `tree` with contiguous tensors, for use as input buffers."""
    return tree_map_only(Tensor, lambda x: x.clone(memory_format=torch.contiguous_format), tree)


def compile_fused(function: Callable[..., Any], dynamic: bool | None = None) -> Any:
    """Return `torch.compile(function)` without online softmax, which warns about short rows."""
    return torch.compile(function, dynamic=dynamic, options={"online_softmax": False})


class CudaGraph:
    """A function of fixed input buffers, captured as one graph. The function also runs for real.

    Args:
        function: Takes `inputs`, and returns a pytree of tensors. It must not wait for the device.
        inputs: Pytrees of tensors, which become the graph's input buffers.
        device: The device of the work.
        mutated_state: For a function with side effects, the tensors that it changes. They and the
            random generators are restored afterwards, even on failure. Without it, a function that
            cannot be captured runs in PyTorch at each call, and that is reported.

    Attributes:
        graph: The `torch.cuda.CUDAGraph`, or None after a fallback.
        results: The output buffers, which each call overwrites.

    Raises:
        RuntimeError: If a function with `mutated_state` cannot be captured.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Any],
        device: torch.device,
        mutated_state: Sequence[Tensor] | None = None,
    ) -> None:
        self._run, self._input_buffers = lambda: function(*inputs), list_tensors(inputs)
        self.graph: Any = None
        if mutated_state is None:
            try:
                self.graph, self.results = _capture(self._run, device, check_syncs=False)
                return
            except RuntimeError as error:  # if the function is the cause, it raises again below
                report_fallback("A CUDA graph", "PyTorch", describe_error(error))
            self.results = self._run()
            return
        initial_state = [tensor.detach().clone() for tensor in mutated_state]
        try:
            with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
                self.graph, self.results = _capture(self._run, device, check_syncs=True)
        finally:
            for tensor, initial_value in zip(mutated_state, initial_state, strict=True):
                tensor.data.copy_(initial_value)

    def __call__(self, *inputs: Any) -> Any:
        """Copy `inputs` into the input buffers, replay the graph, and return `results`."""
        for buffer, tensor in zip(self._input_buffers, list_tensors(inputs), strict=True):
            buffer.copy_(tensor)
        if self.graph is not None:
            self.graph.replay()
        else:
            for buffer, result in zip(*map(list_tensors, (self.results, self._run())), strict=True):
                buffer.copy_(result)
        return self.results


class CudaRunner(Runner):
    """Runs an inference module as one `CudaGraph` for each set of input shapes.

    Args:
        module: As for `Runner`. Its weights must change in place.
        autocast: The dtype for mixed precision, if any.
        fuse: Whether to fuse its kernels with `torch.compile` first.
    """

    def __init__(self, module: nn.Module, autocast: torch.dtype | None, fuse: bool) -> None:
        super().__init__(module, autocast)
        self.fuse, self._eager = fuse, Runner(compile_fused(module) if fuse else module, autocast)
        self.graphs: dict[Any, CudaGraph] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module, self.autocast, self.fuse)

    def discard_traces(self) -> None:
        self.graphs.clear()

    def describe_backend(self) -> str:
        return "PyTorch" if any(x.graph is None for x in self.graphs.values()) else "CUDA graph"

    def __call__(self, *inputs: Tensor) -> Outputs:
        if is_capturing():
            return self._eager(*inputs)
        key = tuple((x.shape, x.dtype) for x in inputs)
        with torch.inference_mode():
            if key not in self.graphs:
                if len(self.graphs) == MAX_GRAPHS_PER_RUNNER:
                    del self.graphs[next(iter(self.graphs))]
                self.graphs[key] = CudaGraph(
                    self._eager, clone_contiguous(inputs), inputs[0].device
                )
            outputs = self.graphs[key](*inputs)
        return tuple(output.clone() for output in outputs)


def _capture(run: Callable[[], Any], device: torch.device, check_syncs: bool) -> tuple[Any, Any]:
    """Return a graph of `run`, and the tensors that each replay writes.

    `check_syncs` adds a run that finds a synchronisation before it can break the capture. During
    that run, a synchronisation is an error on every thread.
    """
    with _CAPTURE_LOCK, _mark_capturing(), torch.cuda.device(device):
        caller_stream, stream = torch.cuda.current_stream(), torch.cuda.Stream()
        stream.wait_stream(caller_stream)
        try:
            with torch.cuda.stream(stream):  # a capture that fails does not leave its stream
                run()  # compiles kernels, and lets cuDNN choose algorithms
                if check_syncs:
                    with _forbid_syncs():
                        run()
                return _capture_on_stream(stream, run)
        finally:
            caller_stream.wait_stream(stream)


def _capture_on_stream(stream: torch.cuda.Stream, run: Callable[[], Any]) -> tuple[Any, Any]:
    graph, pool, index = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle(), stream.device_index
    generator = torch.cuda.default_generators[index]
    generator_state = generator.clone_state()
    # Thread-local, since NCCL's watchdog thread calls CUDA at any time.
    capture = torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local")
    # The first capture creates random state for all graphs, which must not be inference tensors.
    is_inference, has_grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    try:
        with _isolate_cublas_workspace(), torch.inference_mode(False), capture:
            with torch.inference_mode(is_inference), torch.set_grad_enabled(has_grad):
                results = run()
            return graph, results
    except Exception:  # PyTorch may leave its generator and its allocator in capture mode
        generator.graphsafe_set_state(generator_state)
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(index, pool)
        raise


@contextmanager
def _forbid_syncs() -> Iterator[None]:
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


@contextmanager
def _mark_capturing() -> Iterator[None]:
    """Also disable garbage collection: freeing an old graph would break the capture."""
    was_gc_enabled, _thread_state.is_capturing = gc.isenabled(), True
    gc.disable()
    try:
        yield
    finally:
        _thread_state.is_capturing = False
        if was_gc_enabled:
            gc.enable()


@contextmanager
def _isolate_cublas_workspace() -> Iterator[None]:
    """Make cuBLAS allocate a workspace from the graph's private memory (pytorch#193402).

    It keeps one for each stream, and freeing one graph would free it for all others.
    """
    torch.cuda.synchronize()
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()
