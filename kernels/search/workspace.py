"""The buffers and the loop of a search. The loop alternates model calls and kernel calls."""

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lzapp.errors import LzappError, require
from lzapp.kernels.execution.cuda_graphs import CudaGraph
from lzapp.kernels.execution.deferred_checks import run_or_defer_check
from lzapp.kernels.execution.devices import CPU, get_free_bytes, uses_triton
from lzapp.kernels.execution.runner import BoundModel
from lzapp.kernels.execution.threads import SingleThreaded, count_shards, run_in_threads, split_rows
from lzapp.kernels.search import tree as layout
from lzapp.kernels.search.records import (
    BindableModel,
    Found,
    Root,
    SearchTree,
    State,
    Step,
    StepFunction,
    flatten_state,
)
from lzapp.kernels.search.rules import SelectionRule, Temperature

if TYPE_CHECKING:
    from lzapp.kernels.search.compiled_step import CompiledStep
    from lzapp.kernels.search.numba_backend import NumbaBackend

TREE_MULTIPLY_ADDS = 10_000  # they take as long as one simulation's work in the tree


class TreeBackend(Protocol):
    """The kernel that applies the search rules: Numba's or Triton's."""

    def bind_outputs(self, outputs: Sequence[Tensor | None], states: Sequence[Tensor]) -> None:
        """Set the tensors to read: the fields of a `Step` after its state, and its states.

        The root's outputs have B rows and no reward. All other tensors have B * L rows.
        """

    def advance_trees(self, call: int) -> int:
        """Add the outputs of `call` to every tree, and select the next leaves. Call 0 is the root.

        Returns:
            An error code, FINISHED, or 0 to continue until the last call of the schedule.
        """


class Workspace:
    """The trees and the stored states for one batch shape.

    Args:
        root: Gives the shapes, dtypes and devices.
        rule: The selection rule.

    Raises:
        LzappError: If the shapes of `root` are inconsistent, or the trees do not fit in memory.
    """

    def __init__(self, root: Root, rule: SelectionRule) -> None:
        shape, states = root.logits.shape, flatten_state(root.state)
        require(len(shape) == 2 and all(shape), f"Root logits must be [B, A], not {list(shape)}.")
        for state in states:
            require(
                state.shape[:1] == shape[:1],
                f"The root state has shape {list(state.shape)}, but there are {shape[0]} roots.",
            )
        self.rule, self.logits_shape, self.batch_shape = rule, shape, shape[:1]
        self.step_shape = torch.Size([shape[0] * rule.parallel_leaves, shape[1]])
        self.model_device = root.logits.device
        self.device = self.model_device if uses_triton(self.model_device) else CPU
        node_count = rule.simulations + 1
        self.nbytes = node_count * (4 * shape[0] * (shape[1] + layout.FIELD_COUNT))
        self.nbytes += (node_count + rule.parallel_leaves) * sum(state.nbytes for state in states)
        _require_free_memory(self.nbytes, self.device)

        self.tree = layout.allocate_tree(shape[0], shape[1], rule, self.device)
        self.step_inputs = [_allocate_rows(state, self.step_shape[0]) for state in states]
        # The extra row, -1, receives the states of padding.
        self.state_stores = [_allocate_rows(state, shape[0] * node_count + 1) for state in states]
        self.state_layouts = [
            (x.shape, x.dtype, x.device, _get_memory_format(state))
            for x, state in zip(self.step_inputs, states, strict=True)
        ]
        self.pack_state = getattr(type(root.state), "_make", tuple)  # keeps a named tuple's type
        if isinstance(root.state, Tensor):
            self.pack_state = operator.itemgetter(0)
        self.step_state = self.pack_state(self.step_inputs)
        # States on a different device from the tree are stored and gathered by PyTorch.
        self.backend_moves_states = all(state.device == self.device for state in states)
        self.backend = self._create_backend(rule)
        self.is_triton = uses_triton(self.device)
        self.may_have_errors = True  # until a search succeeds; Triton reports none as it runs
        self._noise_weights: tuple[float, float] | None = (0.0, 0.0)  # None if roots differ
        self.is_cpu = self.model_device == CPU and self.backend_moves_states and not self.is_triton
        self._bound_model: BoundModel | None = None  # the model whose buffers are bound
        self._shards: list[tuple[BoundModel, slice]] = []  # its bindings for threads, with roots
        tree = self.tree
        results = tree.action, tree.policy, tree.visits, tree.value, tree.policy_value
        self._results: list[Any] = [x.numpy() if self.is_cpu else x for x in results]
        self.compiled_step: CompiledStep | None = None
        self.graph: CudaGraph | None = None

    def _create_backend(self, rule: SelectionRule) -> TreeBackend:
        states = []
        if self.backend_moves_states:
            states = list(zip(self.state_stores, self.step_inputs, strict=True))
        if uses_triton(self.device):
            from lzapp.kernels.search.triton_backend import TritonBackend

            return TritonBackend(self.tree, rule, states)
        from lzapp.kernels.search.numba_backend import NumbaBackend

        return NumbaBackend(self.tree, rule, states)

    def convert_root(self, root: Root) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the logits, value and mask of `root` as the kernel reads them; see `Root`."""
        device = self.device
        return (
            _convert_tensor("Root.logits", root.logits, self.logits_shape, torch.float32, device),
            _convert_tensor("Root.value", root.value, self.batch_shape, torch.float32, device),
            self._convert_mask("Root.legal", root.legal, self.logits_shape),
        )

    def sample_noise(
        self, explore: bool, generator: torch.Generator | None, temperature: Temperature
    ) -> None:
        """Draw the noise of the next search, or without `explore` give it a weight of 0."""
        tree = self.tree
        scale, weight = self.rule.get_noise_weights(temperature) if explore else (0.0, 0.0)
        if explore:
            self.rule.sample_noise(tree.uniform_noise, tree.gamma_noise, generator)
        if isinstance(scale, Tensor) or (scale, weight) != self._noise_weights:
            tree.noise_weights[0], tree.noise_weights[1] = scale, weight
            self._noise_weights = None if isinstance(scale, Tensor) else (scale, weight)

    def _convert_step(self, result: Step) -> tuple[Tensor | None, ...]:
        device, shape, rows = self.device, self.step_shape, self.step_shape[:1]
        return (
            _convert_tensor("Step.logits", result.logits, shape, torch.float32, device),
            _convert_tensor("Step.value", result.value, rows, torch.float32, device),
            _convert_tensor("Step.reward", result.reward, rows, torch.float32, device),
            _convert_tensor("Step.discount", result.discount, rows, torch.float32, device),
            self._convert_mask("Step.legal", result.legal, shape),
            self._convert_mask("Step.chance", result.chance, rows),
        )

    def _convert_mask(self, name: str, mask: Tensor | None, shape: torch.Size) -> Tensor | None:
        return None if mask is None else _convert_tensor(name, mask, shape, torch.bool, self.device)

    def _convert_states(self, state: State) -> list[Tensor]:
        tensors = flatten_state(state)
        if len(tensors) != len(self.state_layouts):
            raise LzappError(
                f"Step.state has {len(tensors)} tensors, the root {len(self.state_layouts)}."
            )
        states = []
        for tensor, (shape, dtype, device, memory_format) in zip(
            tensors, self.state_layouts, strict=False
        ):
            if tensor.dtype is not dtype and tensor.is_floating_point() > dtype.is_floating_point:
                raise LzappError(f"Step.state is {tensor.dtype}, but the root's is {dtype}.")
            states.append(
                _convert_tensor("Step.state", tensor, shape, dtype, device, memory_format)
            )
        return states

    def _bind_step(self, result: Step) -> list[Tensor]:
        """Bind `result` to the kernel, keep its tensors alive meanwhile, and return its states."""
        outputs, states = self._convert_step(result), self._convert_states(result.state)
        self._bound_tensors = outputs, states
        self._bound_model = None
        self.backend.bind_outputs(outputs, states if self.backend_moves_states else ())
        return states

    def _repeat_rows(self, states: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the root's `states` [B, ...] with the B * L rows of a call."""
        leaf_count = self.rule.parallel_leaves
        return states if leaf_count == 1 else [x.repeat_interleave(leaf_count, 0) for x in states]

    def run_simulations(self, root: Root, step: StepFunction, keep_tree: bool = True) -> None:
        """Search from `root`, as `convert_root` gives it. `get_results` raises any error."""
        backend, step_state, action = self.backend, self.step_state, self.tree.step_action
        backend_moves_states = self.backend_moves_states
        is_same_device = self.device == self.model_device
        states = self._convert_states(self._repeat_rows(root.state))
        outputs = (root.logits, root.value, None, None, root.legal, None)
        backend.bind_outputs(outputs, states if backend_moves_states else ())
        is_reset, self.may_have_errors = self.may_have_errors and not self.is_triton, True
        if is_reset:
            self.tree.error_code.zero_()
        if backend_moves_states and not self.is_triton and isinstance(step, BindableModel):
            # Binding verifies a model on its buffers, which must therefore hold real inputs.
            if is_reset and backend.advance_trees(0):
                return
            status = self._run_bound_model(step, keep_tree)
            self.may_have_errors = status != layout.FINISHED
            if self.may_have_errors and not self.tree.error_code.any():
                # A bounds check failed on these inputs: raise PyTorch's error.
                step(step_state, action)
            return
        for call in range(self.tree.call_schedule.shape[1]):
            if call:
                states = self._bind_step(
                    step(step_state, action if is_same_device else action.to(self.model_device))
                )
            status = backend.advance_trees(call)
            if not backend_moves_states and status <= 0:
                for store, state in zip(self.state_stores, states, strict=True):
                    store[self.tree.target_row.to(store.device)] = state
                for store, step_input in zip(self.state_stores, self.step_inputs, strict=True):
                    rows = self.tree.source_row.to(store.device)
                    torch.index_select(store, 0, rows, out=step_input)
            if status:
                self.may_have_errors = status != layout.FINISHED
                return

    def _run_bound_model(self, step: BindableModel, keep_tree: bool) -> int:
        backend, root_count = cast("NumbaBackend", self.backend), self.batch_shape[0]
        model = step.bind_buffers(self.step_state, self.tree.step_action)
        if model is not self._bound_model:
            states, self._shards = self._bind_step(model.outputs), []
            model_outputs = (*model.outputs[1:], *flatten_state(model.outputs.state))
            # An output of another dtype is bound as a copy, which `run` does not fill.
            if not all(map(operator.is_, (*self._bound_tensors[0], *states), model_outputs)):
                converted = BoundModel(
                    lambda: (model.run(), self._bind_step(model.outputs)), (), ()
                )
                return backend.run_search(converted, slice(0, root_count), keep_tree)
            self._bound_model = model
        work, max_threads = step.get_parallelism()
        leaf_count = self.rule.parallel_leaves
        if model.instructions is None:
            work *= leaf_count
        else:  # a thread runs all its simulations without returning to Python
            work = (work + TREE_MULTIPLY_ADDS) * self.rule.simulations
        if not model.bind_rows or (shard_count := count_shards(root_count, work, max_threads)) == 1:
            return backend.run_search(model, slice(0, root_count), keep_tree)
        if len(self._shards) != shard_count:
            self._shards = [
                (model.bind_rows(slice(roots.start * leaf_count, roots.stop * leaf_count)), roots)
                for roots in split_rows(root_count, shard_count)
            ]

        def search_shard(index: int) -> int:
            return backend.run_search(*self._shards[index], keep_tree)

        try:
            return max(run_in_threads(search_shard, shard_count, is_native=True))
        except Exception:  # unlike `model`, its shards have no fallback
            return backend.run_search(model, slice(0, root_count), keep_tree)

    def run_compiled(
        self, root: Root, step: StepFunction, keep_tree: bool, defer_compilation: bool
    ) -> None:
        """Search with the compiled form of `step` if it has a valid one, and else with `step`."""
        if self.compiled_step is None:
            from lzapp.kernels.search.compiled_step import CompiledStep

            self.compiled_step = CompiledStep(
                self.pack_state, self.logits_shape[1], defer_compilation
            )
        with SingleThreaded():
            is_compiled = self.compiled_step.synchronize(step, self._repeat_rows(root.state))
        if not is_compiled:
            return self.run_simulations(root, step)
        try:
            self.run_simulations(root, self.compiled_step, keep_tree)
        except Exception:  # a back end's; if `step` is the cause, PyTorch raises its error below
            self.may_have_errors = True
        if self.may_have_errors:
            self.run_simulations(root, step)
            if not self.may_have_errors:
                self.compiled_step.disable_backend()

    def run_cuda_graph(self, root: Root, step: StepFunction) -> None:
        """Search as one CUDA graph, which the first call captures."""
        logits = root.logits
        logits = logits if root.legal is None else logits.masked_fill(~root.legal, -torch.inf)
        inputs = Root(list(root.state), logits, root.value)
        if self.graph is None:
            buffers = tree_map_only(Tensor, Tensor.clone, inputs)
            self.graph = CudaGraph(lambda x: self.run_simulations(x, step), [buffers], self.device)
        self.graph(inputs)

    def get_results(self, keep_tree: bool) -> Found:
        """Return copies of the results. Raises LzappError for NaN or a lack of legal actions."""
        tree = self.tree
        if self.is_cpu:  # NumPy copies faster than PyTorch
            results = [torch.from_numpy(array.copy()) for array in self._results]
        else:
            results = [array.to(self.model_device, copy=True) for array in self._results]
        # The only synchronisation with the device, after the last simulation.
        if self.may_have_errors and not tree.error_code.is_meta:
            if self.is_triton:
                run_or_defer_check(_require_no_errors, tree.error_code)
            else:
                _require_no_errors(tree.error_code)
        return Found._make([*results, self._copy_tree() if keep_tree else None])

    def _copy_tree(self) -> SearchTree:
        links = self.tree.links.to(self.model_device, torch.int64)
        is_expanded = links[..., layout.VISITS, None] > 0
        stats = self.tree.stats.to(self.model_device).where(is_expanded, 0)
        return SearchTree(
            parent=links[..., layout.PARENT],
            action=links[..., layout.ACTION],
            prior=stats[..., layout.PRIOR],
            reward=stats[..., layout.REWARD],
            discount=stats[..., layout.DISCOUNT],
            visits=links[..., layout.VISITS],
            value=stats[..., layout.MEAN_VALUE],
            state=self.pack_state(
                [store[:-1].unflatten(0, links.shape[:2]).clone() for store in self.state_stores]
            ),
        )


def _require_no_errors(error_code: Tensor) -> None:
    if error_code.any():
        root = int(error_code.nonzero()[0])
        if error_code[root] == layout.NOT_FINITE:
            raise LzappError(f"The model gave NaN or infinity while searching root {root}.")
        raise LzappError(
            f"No legal action at root {root}, or at a node below it whose discount is not 0."
        )


def _get_memory_format(state: Tensor) -> torch.memory_format:
    """Keep a channels-last grid on a GPU in that format, which saves two transposes a step."""
    is_channels_last = (
        state.is_cuda and state.ndim == 4 and not state.is_contiguous() and state.stride(1) == 1
    )
    return torch.channels_last if is_channels_last else torch.contiguous_format


def _allocate_rows(state: Tensor, row_count: int) -> Tensor:
    shape, memory_format = (row_count, *state.shape[1:]), _get_memory_format(state)
    return torch.empty(shape, dtype=state.dtype, device=state.device, memory_format=memory_format)


def _require_free_memory(byte_count: int, device: torch.device) -> None:
    # The query takes longer than a small search.
    if byte_count > 2**28 and byte_count > get_free_bytes(device):
        raise LzappError(
            f"The search tree needs {byte_count / 1e9:.1f} GB and "
            f"{get_free_bytes(device) / 1e9:.1f} GB are free: use fewer simulations or fewer roots."
        )


def _convert_tensor(
    name: str,
    tensor: Tensor,
    shape: torch.Size,
    dtype: torch.dtype,
    device: torch.device,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    """Return `tensor` as a kernel reads it; the same object if it needs no conversion."""
    if not isinstance(tensor, Tensor) or tensor.shape != shape:
        actual = list(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
        raise LzappError(f"{name} must be a tensor of shape {list(shape)}, not {actual}.")
    if tensor.dtype is dtype and (tensor.is_cpu if device is CPU else tensor.device == device):
        return tensor.contiguous(memory_format=memory_format)
    return tensor.to(device, dtype).contiguous(memory_format=memory_format)
