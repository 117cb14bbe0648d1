"""Records the ATen operators that a function runs, its backward pass included, as statements.

A storage is *external* if it existed before the trace, as weights do; a program uses it in place.
It is *constant* if it was computed from Python values alone. Any other is *scratch*.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from lzapp.kernels.compiler.buffers import (
    BufferTable,
    get_storage_address,
    list_tensors,
    view_storage,
)
from lzapp.kernels.compiler.codegen import LLVM_TYPES
from lzapp.kernels.compiler.errors import UnsupportedError, require_supported
from lzapp.kernels.compiler.ir import Instruction, Statement, TorchCall
from lzapp.kernels.compiler.lowering import Lowering
from lzapp.kernels.compiler.runtime import READ_INPUT, WRITE_OUTPUT
from lzapp.kernels.compiler.value_reads import SHAPE_ONLY_OPERATORS

COMPOSITE_KEY = torch._C.DispatchKey.CompositeImplicitAutograd
VALUE_READ_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# Their schemas do not say that they return views.
UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}


class DispatchMode(TorchDispatchMode):
    """A dispatch mode whose first operator does not import Dynamo, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class Tracer(DispatchMode):
    """A context manager that runs operators in PyTorch and records them.

    An operator that `Lowering` lacks becomes a `TorchCall`.

    Args:
        batch_inputs: For inference, the contiguous tensors that each call replaces. What depends
            on them must compile to loops. Without them, every external tensor is an input.
        copies_state: Whether to fill `external_state`, which `restore_state` needs.

    Attributes:
        statements: The trace.
        external_state: Each external storage, with a copy of its contents before the trace.
        has_frozen_weights: Whether values of weights were read into Python, so that the trace is
            valid only until they change.

    Raises:
        UnsupportedError: From an operator that cannot be traced.
    """

    def __init__(self, batch_inputs: Sequence[Tensor] = (), copies_state: bool = True) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.buffers = BufferTable()
        self.statements: list[Statement] = []
        self.external_state: list[tuple[Tensor, Tensor]] = []
        self.has_frozen_weights = False
        self._copies_state = copies_state
        self._batch_dependent = set(map(get_storage_address, batch_inputs))
        for tensor in batch_inputs:
            view = self.buffers.get_view(self.buffers.add(tensor))
            self.statements.append(Instruction(READ_INPUT, [], [view]))

    def add_external(self, tensor: Tensor) -> None:
        """Register the storage of `tensor` as external, unless the trace has seen it."""
        if tensor not in self.buffers:
            storage = self.buffers.add(view_storage(tensor), is_scratch=False)
            if self._copies_state:
                self.external_state.append((storage, storage.clone()))

    def add_batch_outputs(self, tensors: Sequence[Tensor]) -> None:
        """End the trace with one instruction for each of `tensors`, which writes that output."""
        views = []
        for tensor in tensors:
            self.add_external(tensor)
            if not _is_dense(tensor):
                with self:
                    tensor = tensor.clone(memory_format=torch.contiguous_format)
            views.append(self.buffers.get_view(tensor))
        self.statements += [Instruction(WRITE_OUTPUT, [view], []) for view in views]

    def restore_state(self) -> None:
        """Undo every change to external storages since the trace first saw them."""
        for storage, initial_value in self.external_state:
            storage.copy_(initial_value)

    def try_freeze(self, tensors: Sequence[Tensor]) -> bool:
        """Return whether Python may read the values of `tensors`, and note it if so."""
        if not self._batch_dependent or self._depends_on_batch(tensors):
            return False
        self.has_frozen_weights = True
        return True

    def _depends_on_batch(self, tensors: Sequence[Tensor]) -> bool:
        return not self._batch_dependent.isdisjoint(map(get_storage_address, tensors))

    def __torch_dispatch__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            if torch.is_inference_mode_enabled() and _is_composite(function):
                with self:  # outside inference mode, autograd has already decomposed it
                    return function._op_dk(COMPOSITE_KEY, *args, **kwargs)
            return self._trace_call(function, args, kwargs)

    def _trace_call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, inputs = function.overloadpacket.__name__, list_tensors(args, kwargs)
        for tensor in inputs:
            if name == "lift_fresh":  # the result of `torch.tensor`
                self.buffers.add_constant(tensor)
            self.add_external(tensor)
        if function.is_view or name in UNDECLARED_VIEWS or torch.Tag.inplace_view in function.tags:
            return function(*args, **kwargs)
        if name in SHAPE_ONLY_OPERATORS:
            inputs = []
        is_variable = not all(self.buffers.get_buffer(x).is_constant for x in inputs)
        if is_variable and _reads_values(function, inputs):
            require_supported(self.try_freeze(inputs), f"{name} reads a tensor's values")
        is_random = torch.Tag.nondeterministic_seeded in function.tags
        require_supported(not (is_random and self._batch_dependent), f"{name} is random")

        mutated = _list_mutated_tensors(function, args, kwargs)
        for tensor in mutated:
            self._make_mutable(tensor)
        results = function(*args, **kwargs)
        created = [x for x in list_tensors(results) if x.numel() and x not in self.buffers]
        if not (mutated or (created and (is_variable or is_random))):
            for tensor in created:
                self.buffers.add_constant(tensor)
            return results
        for tensor in created:
            self.buffers.add(tensor)
        self._record(function, args, kwargs, results, mutated)
        for tensor in mutated:
            self.buffers.get_copies(tensor).clear()
        if self._depends_on_batch(inputs):
            self._batch_dependent.update(map(get_storage_address, created + mutated))
        return results

    def _make_mutable(self, tensor: Tensor) -> None:
        """Turn a constant into a scratch buffer that each run initialises from a copy of it."""
        buffer = self.buffers.get_buffer(tensor)
        if buffer.is_constant:
            storage = view_storage(tensor)
            buffer.tensor = self.buffers.add_constant(storage.clone())
            # The tensor's own shape keeps its batch axis visible.
            shape = tensor.shape if _is_dense(tensor) else storage.shape
            args = self.buffers.add(storage).view(shape), buffer.tensor.view(shape)
            self._record(torch.ops.aten.copy_.default, args, {}, args[0], [args[0]])

    def _record(
        self, function: Any, args: Any, kwargs: Any, results: Any, mutated: list[Tensor]
    ) -> None:
        inputs, outputs = list_tensors(args, kwargs), list_tensors(results)
        try:
            require_supported(
                all(x.dtype in LLVM_TYPES and x.numel() for x in inputs + outputs[:1])
            )
            self.statements += Lowering(self.buffers, function, args, kwargs).lower(results)
        except UnsupportedError:
            name = function.overloadpacket.__name__
            require_supported(not self._depends_on_batch(inputs), f"{name} is not supported")
            for tensor in outputs:
                self.add_external(tensor)  # an empty result has no buffer yet
            get_view = self.buffers.get_view
            reads = list(map(get_view, inputs))
            # Batch norm's schema does not declare that it mutates its running statistics.
            external = [view for view in reads if view.buffer.tensor is not None]
            writes = list(map(get_view, outputs + mutated))
            if not self._batch_dependent:
                writes += external
            arguments = tree_map_only(Tensor, get_view, (args, kwargs))
            self.statements.append(TorchCall(function, arguments, reads, writes))


def _is_composite(function: Any) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(function.name(), COMPOSITE_KEY)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


def _reads_values(function: Any, inputs: list[Tensor]) -> bool:
    """Return whether the operator's result, or its shape, exposes the values of `inputs`."""
    if function is torch.ops.aten.index.Tensor:
        return any(index.dtype.itemsize == 1 for index in inputs[1:])  # a mask
    return not VALUE_READ_TAGS.isdisjoint(function.tags)


def _list_mutated_tensors(function: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    parameters = function._schema.arguments
    values = dict(zip((x.name for x in parameters), args, strict=False)) | kwargs
    mutated = [values.get(x.name) for x in parameters if x.alias_info and x.alias_info.is_write]
    return list_tensors(mutated)
