"""Detects Python code that reads tensor values, which no trace can follow."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from lzapp.kernels.compiler.buffers import list_tensors
from lzapp.kernels.compiler.errors import UnsupportedError

VALUE_READS = {"item", "tolist", "numpy", "array", "dlpack", "data_ptr", "contains", "is_nonzero"}
VALUE_READS |= {"bool", "int", "float", "complex", "index", "equal", "allclose"}
CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor"}  # they read the tensors in a list
SIZE_QUERIES = {"shape", "size", "len", "numel", "nelement", "iter", "unbind"}
DYNAMIC_SHAPE_OPERATORS = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive"}
DYNAMIC_SHAPE_OPERATORS |= {"bincount"}
# These use only the shape and dtype of their first argument.
SHAPE_ONLY_OPERATORS = {"ones_like", "zeros_like", "empty_like", "full_like", "new_empty_strided"}
SHAPE_ONLY_OPERATORS |= {"new_ones", "new_zeros", "new_empty", "new_full", "new_tensor"}


def get_operator_name(function: Callable[..., Any]) -> str:
    """Return "add" for `Tensor.__add__`, "add_" for `Tensor.add_` and "shape" for its getter."""
    named: Any = getattr(function, "__self__", None) if function.__name__ == "__get__" else function
    return getattr(named, "__name__", "").removeprefix("__").removesuffix("__")


def scatter_one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Return `functional.one_hot(tensor, num_classes)`, whose own range check reads values."""
    if num_classes < 0:
        num_classes = int(tensor.max()) + 1
    return tensor.new_zeros(*tensor.shape, num_classes).scatter(-1, tensor.unsqueeze(-1), 1)


class ValueReadGuard(TorchFunctionMode):
    """A context manager that rejects reads of tensor values into Python.

    A trace would keep the branch that it took, and no test input is sure to take the other. The
    size of a tensor such as `x[x > 0]` counts as a value.

    Args:
        allow_read: Takes the tensors of a read, and returns whether to accept it.

    Raises:
        UnsupportedError: At the read, and again on exit if the traced code has caught it.
    """

    def __init__(self, allow_read: Callable[[Sequence[Tensor]], bool] | None = None) -> None:
        super().__init__()
        self._allow_read = allow_read
        self._error: UnsupportedError | None = None
        self._dynamic_tensors: dict[int, Tensor] = {}  # by id; their shapes depend on values

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        if self._error and exception[0] is None:
            raise self._error

    def __torch_function__(
        self, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = get_operator_name(function)
        if name == "one_hot":
            with self:
                return scatter_one_hot(*args, **kwargs or {})
        try:
            result = function(*args, **kwargs or {})
        except UnsupportedError as error:  # from the tracer; the traced code may catch it too
            self._error = error
            raise
        is_dynamic = bool(self._dynamic_tensors) and any(
            id(x) in self._dynamic_tensors for x in tree_leaves((args, kwargs))
        )
        reads_values = (
            (name in VALUE_READS and not isinstance(result, Tensor))
            or (name in SIZE_QUERIES and is_dynamic)
            or (name in CONSTRUCTORS and list_tensors([x for x in args if not torch.is_tensor(x)]))
        )
        if reads_values and not (self._allow_read and self._allow_read(list_tensors(args))):
            self._error = UnsupportedError(f"{name} reads a tensor's values")
            raise self._error
        if name == "getitem":
            is_dynamic |= any(index.dtype is torch.bool for index in list_tensors(args[1]))
        is_nonzero = name == "where" and isinstance(result, tuple)
        if is_dynamic or is_nonzero or name in DYNAMIC_SHAPE_OPERATORS:
            self._dynamic_tensors |= {id(x): x for x in list_tensors(result) if x.ndim}
        return result
