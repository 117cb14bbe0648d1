"""Rewrites the recorded calls of a step function as an inference module for any batch size.

The function may have its root count built in: in the sizes that it reshapes to, in constants with
a row for each root, and in `x[torch.arange(root_count), index]`. Those sizes become dynamic, and
those constants become inputs. These are inferences from shapes, which verification must confirm.
"""

import operator
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from lzapp.kernels.compiler.buffers import get_storage_address
from lzapp.kernels.compiler.errors import require_supported
from lzapp.kernels.compiler.value_reads import get_operator_name
from lzapp.kernels.execution.step_guard import (
    Constant,
    RecordedCall,
    StepGuard,
    Variable,
    replay_calls,
)

LAYERS = {"linear", "matmul", "mm", "addmm", "bilinear", "einsum", "conv1d", "conv2d", "conv3d"}
LAYERS |= {"conv_transpose2d", "gru_cell", "lstm_cell", "rnn_tanh_cell", "rnn_relu_cell"}
LAYERS |= {"gru", "lstm"}
LOOKUPS = {"embedding", "index_select", "getitem", "one_hot"}
LOOKUPS |= {"_gather_per_row", "_scatter_per_row", "_fill_masked"}
JOINS = {"cat", "concat", "stack"}
DATA_MOVEMENTS = {"split", "chunk", "unbind", "squeeze", "unsqueeze", "flatten", "unflatten"}
DATA_MOVEMENTS |= {"view", "reshape", "repeat", "expand", "getitem", "index_select", "contiguous"}
DATA_MOVEMENTS |= {"clone", "detach", "permute", "transpose", "movedim", "narrow", "select", "flip"}
DATA_MOVEMENTS |= {"roll", "tile", "repeat_interleave", "split_with_sizes", "tensor_split"}
DATA_MOVEMENTS |= {"t", "T", "mT"}


class StepModule(nn.Module):
    """Maps the inputs of `guard`, followed by `row_constants`, to its outputs.

    Attributes:
        row_constants: The constants with a row for each root.
        weights: The other constants, which are the module's buffers.
        structural_constants: Constant indices. If one changes, the module must be rebuilt.
        multiply_adds: The work for one root.
        mixes_roots: Whether a root's outputs may depend on other roots.
        mutates_views: Whether a call mutates a tensor that has other views.

    Raises:
        UnsupportedError: If a call mutates a constant that all roots share.
    """

    def __init__(self, guard: StepGuard) -> None:
        super().__init__()
        self.root_count, self.outputs = len(guard.inputs[0].tensor), guard.outputs
        self.row_constants = _list_constants(guard.outputs)
        self.structural_constants: set[Constant] = set()
        self.multiply_adds = 0
        self.calls = list(map(self._generalize, guard.calls))
        self.mixes_roots = self.root_count > 1 and not all(map(self._is_per_root, self.calls))
        view_counts = Counter(get_storage_address(x.tensor) for x in guard.variables.values())
        mutated = [call.outputs[0].tensor for call in self.calls if call.mutates_input]
        self.mutates_views = any(view_counts[get_storage_address(x)] > 1 for x in mutated)
        self.inputs = [*guard.inputs, *self.row_constants]
        constants = _list_constants([(call.args, call.kwargs) for call in self.calls])
        self.weights = [x for x in constants if x not in self.row_constants]
        for index, constant in enumerate(self.weights):
            self.register_buffer(f"constant_{index}", constant.tensor)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Return the step function's outputs [B, ...] for `inputs` [B, ...]."""
        values: dict[Any, Tensor] = dict(zip(self.weights, self.buffers(), strict=True))
        values |= zip(self.inputs, (x.clone() for x in inputs), strict=True)
        return replay_calls(self.calls, values, self.outputs)

    def _generalize(self, call: RecordedCall) -> RecordedCall:
        """Return `call` without a built-in root count, and classify its constants."""
        name, result = get_operator_name(call.function), call.outputs[0].tensor
        constants = _list_constants((call.args, call.kwargs))
        dynamic_args = (*call.args[:1], (-1, *result.shape[1:]))
        if name in LAYERS:
            self.multiply_adds += (
                sum(x.tensor.numel() for x in constants) * result.shape[2:].numel()
            )
        elif name in ("getitem", "setitem"):
            return self._generalize_indexing(call)
        elif name == "index_select":
            self.structural_constants.update(_list_constants(call.args[-1]))
        elif name in ("view", "reshape", "squeeze"):
            if name == "squeeze" and self.root_count == 1 and result.shape[:1] != (1,):
                dynamic_args = call.args[0], (-1, *result.shape)  # keep the axis of the one root
            keeps_dtype = result.dtype == call.args[0].tensor.dtype
            if keeps_dtype and result.ndim and len(result) % self.root_count == 0:
                function = Tensor.view if name == "squeeze" else call.function
                return call._replace(function=function, args=dynamic_args, kwargs={})
        elif name == "expand" and call.args[0].tensor.ndim == result.ndim:
            if len(call.args[0].tensor) == len(result):
                return call._replace(args=dynamic_args, kwargs={})
        elif name != "embedding":
            self._add_row_constants(
                [x for x in constants if name in JOINS or x.tensor.ndim == result.ndim]
            )
            self._require_per_root_target(call)
        return call

    def _generalize_indexing(self, call: RecordedCall) -> RecordedCall:
        source, index, *value = call.args  # only `setitem` has a value
        indices = list(index) if isinstance(index, tuple) else [index]
        if value:
            self._add_row_constants(source)
            self._require_per_root_target(call)
        if len(indices) == 2 and self._indexes_each_root(source, *indices):
            self.structural_constants.add(indices[0])
            self._add_row_constants([indices[1], *value] if value else [source, indices[1]])
            function: Callable[..., Any] = _scatter_per_row if value else _gather_per_row
            return call._replace(function=function, args=(source, indices[1], *value))
        if any(isinstance(x, Variable) for x in indices):
            if value and isinstance(index, Variable) and index.tensor.dtype == torch.bool:
                return call._replace(function=_fill_masked)
            self._add_row_constants(indices)
            return call
        self.structural_constants.update(_list_constants(indices))
        if _list_constants(value) and value[0].tensor.ndim == source.tensor[_unwrap(index)].ndim:
            self._add_row_constants(value)
        return call

    def _indexes_each_root(self, source: Any, rows: Any, index: Any) -> bool:
        """Return whether `source[rows, index]` is `x[torch.arange(root_count), index]`."""
        return (
            isinstance(rows, Constant)
            and isinstance(index, Variable | Constant)
            and source.tensor.shape[:1] == index.tensor.shape == (self.root_count,)
            and torch.bool not in (rows.tensor.dtype, index.tensor.dtype)
            and rows.tensor.tolist() == list(range(self.root_count))
        )

    def _add_row_constants(self, arguments: Any) -> None:
        constants = _list_constants(arguments)
        self.row_constants += [x for x in constants if x.tensor.shape[:1] == (self.root_count,)]

    def _require_per_root_target(self, call: RecordedCall) -> None:
        if call.mutates_input and isinstance(call.args[0], Constant):
            is_per_root = call.args[0] in self.row_constants
            require_supported(is_per_root, "it mutates a tensor that all roots share")

    def _is_per_root(self, call: RecordedCall) -> bool:
        """Check structurally: verification would miss a rare event that reaches another root."""
        name, outputs = get_operator_name(call.function), _unwrap(call.outputs)
        if any(x.shape[:1] != (self.root_count,) for x in outputs):
            return False
        source, *rest = call.args or (None,)
        if name == "setitem":
            name, rest = "getitem", rest[:1]
        if name in DATA_MOVEMENTS and isinstance(source, Variable):
            function = operator.getitem if name == "getitem" else call.function
            labels = function(_label_rows(source.tensor), *_unwrap(rest), **_unwrap(call.kwargs))
            return all(
                len(x) == self.root_count and x.equal(_label_rows(x)) for x in tree_leaves(labels)
            )
        # Broadcasting would put the roots of an operand with fewer axes along another axis.
        ranks = [x.tensor.ndim for x in (*call.args, *call.kwargs.values()) if type(x) is Variable]
        return name in LOOKUPS or all(rank >= outputs[0].ndim for rank in ranks)


def _list_constants(tree: Any) -> list[Constant]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Constant)]


def _unwrap(tree: Any) -> Any:
    """Return `tree` with the tensor of each variable and constant."""
    return tree_map(lambda x: getattr(x, "tensor", x), tree)


def _label_rows(x: Tensor) -> Tensor:
    """Return a tensor like `x` in which each element is the index of its row."""
    return torch.arange(len(x)).view(-1, *[1] * (x.ndim - 1)).expand(x.shape).contiguous()


def _gather_per_row(x: Tensor, index: Tensor) -> Tensor:
    expanded = index.long().view(-1, *[1] * (x.ndim - 1)).expand(-1, 1, *x.shape[2:])
    return x.gather(1, expanded)[:, 0]


def _scatter_per_row(x: Tensor, index: Tensor, value: Any) -> None:
    value = value.reshape(-1, 1) if isinstance(value, Tensor) and value.ndim else value
    x[:] = torch.where(nn.functional.one_hot(index.long(), x.shape[1]).bool(), value, x)


def _fill_masked(x: Tensor, mask: Tensor, value: Any) -> None:
    x.masked_fill_(mask[(..., *[None] * (x.ndim - mask.ndim))], value)
