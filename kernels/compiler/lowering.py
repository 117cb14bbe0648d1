"""The operator table: lowers ATen operators to loops. `elementwise` holds the simple ones."""

import functools
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from lzapp.kernels.compiler.buffers import BufferTable
from lzapp.kernels.compiler.elementwise import FLOAT32_OPERATORS, OPERATORS, clamp, exp, log, tanh
from lzapp.kernels.compiler.errors import require_supported
from lzapp.kernels.compiler.ir import COMPARISONS, Expression, Instruction, Loop, Statement
from lzapp.kernels.compiler.runtime import CHECK_BOUNDS

MAX_UNROLLED_SIZE = 64  # of a cumulative operator's axis, and of an embedding with a gradient
Axes = Sequence[int] | int | None
_get_signature = functools.cache(inspect.signature)


class Lowering:
    """Lowers one call of an operator.

    The method `_lower_NAME` handles `aten.NAME`, in place or not. It takes the operator's results,
    which give shapes and dtypes, and then the operator's arguments under ATen's names.

    Args:
        buffers: The buffers of the tensors in the trace.
        function: The ATen overload.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
    """

    def __init__(self, buffers: BufferTable, function: Any, args: Any, kwargs: Any) -> None:
        self._buffers, self._function, self._args, self._kwargs = buffers, function, args, kwargs
        self._statements: list[Statement] = []

    def lower(self, results: Any) -> list[Statement]:
        """Return the statements that compute `results`, the tensors that the call returned.

        Raises:
            UnsupportedError: If the table lacks the operator, or this form of it.
        """
        name, args = self._function.overloadpacket.__name__.strip("_"), self._args
        kwargs = {key: value for key, value in self._kwargs.items() if key != "out"}
        if function := OPERATORS.get(name) or FLOAT32_OPERATORS.get(name):
            require_supported(name in OPERATORS or results.dtype == torch.float32)
            _require_signature(function, args, kwargs)
            self._add_elementwise(name, function, results, kwargs)
        else:
            method: Any = getattr(Lowering, f"_lower_{name}", None)
            require_supported(method)
            _require_signature(method, (self, results, *args), kwargs)
            method(self, results, *args, **kwargs)
        return self._statements

    def _add_elementwise(self, name: str, function: Any, out: Tensor, kwargs: Any) -> None:
        args, dtype = self._args, out.dtype
        if name in (*COMPARISONS, "isnan"):
            dtype = torch.result_type(args[0], args[-1])
        is_division = name in ("div", "floor_divide", "remainder")
        if is_division and not dtype.is_floating_point and torch.is_tensor(args[1]):
            self._add_bounds_check(args[1], 1, torch.iinfo(torch.int64).max, Expression.abs)
        operands = [self._load(x, out.shape, dtype) for x in args]
        operands[0] = Expression("constant", dtype).coerce(operands[0])
        options = {key: self._load(x, out.shape, dtype) for key, x in kwargs.items()}
        value = function(*operands, **options).to(out.dtype)
        self._statements.append(Loop(out.shape, ((self._buffers.get_output_view(out), value),)))

    def _load(self, x: Any, shape: Sequence[int], dtype: torch.dtype | None) -> Any:
        if not isinstance(x, Tensor):
            return x
        view = self._buffers.get_view(x.expand(shape))
        return Expression("load", x.dtype, views=(view,)).to(dtype or x.dtype)

    def _add_loop(
        self,
        outputs: Sequence[Tensor | None],
        function: Callable[..., Any],
        *inputs: Any,
        axes: Sequence[int] = (),
        cast: bool = True,
    ) -> None:
        """Store `function(*inputs)` in `outputs`, with all tensors broadcast together.

        Reductions run over `axes`. With `cast`, the inputs take the first output's dtype.
        """
        tensors = [x for x in outputs if x is not None]
        if not tensors:
            return
        shape = np.broadcast_shapes(*(x.shape for x in (*tensors, *inputs) if torch.is_tensor(x)))
        values = function(
            *(self._load(x, shape, tensors[0].dtype if cast else None) for x in inputs)
        )
        stores = tuple(
            (self._buffers.get_view(out.expand(shape)), value.to(out.dtype))
            for out, value in zip(outputs, values if outputs[1:] else [values], strict=True)
            if out is not None
        )
        self._statements.append(Loop(shape, stores, tuple(axis % len(shape) for axis in axes)))

    def _add_copy(self, out: Tensor, source: Tensor) -> None:
        if out.numel():
            self._add_loop([out], lambda x: x, source)

    def _add_fill(self, out: Tensor, value: float = 0) -> None:
        self._add_loop([out], lambda: Expression("constant", out.dtype, value=value))

    def _add_reduction(
        self, outputs: Sequence[Tensor], x: Tensor, dim: Axes, *rest: Any, cast: bool = True
    ) -> None:
        """Reduce `x` over `dim`. `rest` is a function of the elements, then any other inputs."""
        dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
        axes = [axis % x.ndim for axis in dims] if x.ndim else []
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        outputs = [out.view(shape) for out in outputs]
        self._add_loop(outputs, rest[0], x, *rest[1:], axes=axes, cast=cast)

    def _add_scan(self, out: Tensor, x: Tensor, dim: int, combine: Callable[..., Any]) -> None:
        require_supported(x.ndim and x.shape[dim] <= MAX_UNROLLED_SIZE)
        totals, terms = out.unbind(dim), x.unbind(dim)
        self._add_copy(totals[0], terms[0])
        for total, previous, term in zip(totals[1:], totals, terms[1:], strict=False):
            self._add_loop([total], combine, previous, term)

    def _add_bounds_check(
        self, index: Tensor, low: int, high: int, transform: Callable[..., Any] = lambda x: x
    ) -> None:
        """Stop the program unless `low <= transform(index) < high`."""
        if self._buffers.get_buffer(index).is_constant:
            return

        def raise_error(invalid: Tensor) -> None:
            args = tree_map(lambda x: invalid if x is index else x, self._args)
            self._function(*args, **self._kwargs)

        checked = self._buffers.allocate(index.shape, torch.int64)
        self._add_loop([checked], transform, index)
        reads = [self._buffers.get_view(checked)]
        self._statements.append(Instruction(CHECK_BOUNDS, reads, [], (low, high), raise_error))

    def _add_gather(
        self, out: Tensor, x: Tensor, first_axis: int, base: Tensor, *indices: Tensor
    ) -> None:
        """Look up consecutive axes of `x`, from `first_axis`, at `indices`.

        `base` is the view of `x` at index 0 of those axes. It and `indices` broadcast to `out`.
        """

        def gather(*values: Expression) -> Expression:
            offsets = []
            for axis, value in enumerate(values, first_axis):
                size, value = x.shape[axis], value.to(torch.int64)
                # Clamping protects the unused rows of a block, which the bounds check skips.
                value = clamp(value.where(value >= 0, value + size), 0, size - 1)
                offsets.append(value * x.stride(axis))
            view = self._buffers.get_view(base.expand(out.shape))
            return Expression("gather", x.dtype, (sum(offsets[1:], offsets[0]),), (view,))

        require_supported(all(index.dtype in (torch.int64, torch.int32) for index in indices))
        self._add_loop([out], gather, *indices, cast=False)

    def _add_lookup(self, out: Tensor, x: Tensor, axis: int, *indices: Tensor) -> None:
        """Compute `x[:, ..., :, *indices]`, whose first index applies to `axis`."""
        trailing_count = x.ndim - axis - len(indices)
        new_axes = [None] * (out.ndim - axis - trailing_count)
        base = x[(*[slice(None)] * axis, *[0] * len(indices), *new_axes)]
        aligned = [index.view(*index.shape, *[1] * trailing_count, 1)[..., 0] for index in indices]
        self._add_gather(out, x, axis, base, *aligned)

    def _make_range(self, x: Tensor, dim: int) -> Tensor:
        """Return the indices of the axis `dim`, in a shape that broadcasts with `x`."""
        require_supported(x.ndim)
        trailing_count = x.ndim - 1 - dim % x.ndim
        indices = torch.arange(x.shape[dim]).view(-1, *[1] * trailing_count)
        return self._buffers.add_constant(indices)

    # Matrix products

    def _lower_mm(self, out: Tensor, left: Tensor, right: Tensor) -> None:
        require_supported(out.dtype == torch.float32 and out.is_contiguous())
        get_view = self._buffers.get_view
        if right.stride(1) != 1 and right.shape[1] > 1:
            copies = self._buffers.get_copies(right)  # an unroll uses each weight several times
            if get_view(right) not in copies:
                row_count, column_count = right.shape
                # An odd number of cache lines in a row avoids conflicts between cache sets.
                padded = self._buffers.allocate(
                    [row_count, 16 * (math.ceil(column_count / 16) | 1)]
                )
                copies[get_view(right)] = padded[:, :column_count]
                self._add_copy(padded[:, :column_count], right)
            right = copies[get_view(right)]
        product = Expression("matmul", out.dtype, views=(get_view(left), get_view(right)))
        self._statements.append(Loop(out.shape, ((get_view(out), product),)))

    def _lower_addmm(self, out: Tensor, bias: Tensor, left: Tensor, right: Tensor) -> None:
        product = self._buffers.allocate(out.shape, out.dtype)
        self._lower_mm(product, left, right)
        self._add_loop([out], operator.add, product, bias)

    def _lower_mv(self, out: Tensor, matrix: Tensor, vector: Tensor) -> None:
        self._add_reduction([out], matrix, 1, lambda x, y: (x * y).sum(), vector)

    # Reductions

    def _lower_sum(self, out: Tensor, x: Tensor, dim: Axes = None, keepdim: bool = False) -> None:
        self._add_reduction([out], x, dim, Expression.sum)

    def _lower_mean(self, out: Tensor, x: Tensor, dim: Axes = None, keepdim: bool = False) -> None:
        self._add_reduction([out], x, dim, lambda y: y.sum() / (x.numel() // out.numel()))

    def _lower_amax(self, out: Tensor, x: Tensor, dim: Axes = None, keepdim: bool = False) -> None:
        self._add_reduction([out], x, dim, lambda y: y.apply("max"))

    def _lower_amin(self, out: Tensor, x: Tensor, dim: Axes = None, keepdim: bool = False) -> None:
        self._add_reduction([out], x, dim, lambda y: y.apply("min"))

    def _lower_any(self, out: Tensor, x: Tensor, dim: Axes = None, keepdim: bool = False) -> None:
        self._add_reduction([out], x, dim, lambda y: y.ne(0).apply("max"))

    def _lower_all(self, out: Tensor, x: Tensor, dim: Axes = None, keepdim: bool = False) -> None:
        self._add_reduction([out], x, dim, lambda y: y.ne(0).apply("min"))

    def _lower_max(
        self, outs: Any, x: Tensor, dim: int, keepdim: bool = False, reduction: str = "max"
    ) -> None:
        def find_extremum(y: Expression, index: Expression) -> tuple[Expression, Expression]:
            extremum = y.apply(reduction)
            return extremum, index.where(y.eq(extremum) | y.ne(y), x.shape[dim]).apply("min")

        self._add_reduction(outs, x, dim, find_extremum, self._make_range(x, dim), cast=False)

    def _lower_min(self, outs: Any, x: Tensor, dim: int, keepdim: bool = False) -> None:
        self._lower_max(outs, x, dim, reduction="min")

    def _lower_argmax(self, out: Tensor, x: Tensor, dim: int, keepdim: bool = False) -> None:
        self._lower_max([self._buffers.allocate(out.shape, x.dtype), out], x, dim)

    def _lower_argmin(self, out: Tensor, x: Tensor, dim: int, keepdim: bool = False) -> None:
        self._lower_min([self._buffers.allocate(out.shape, x.dtype), out], x, dim)

    def _lower_linalg_vector_norm(
        self, out: Tensor, x: Tensor, ord: float = 2, dim: Axes = None, keepdim: bool = False
    ) -> None:
        require_supported(ord == 2)
        self._add_reduction([out], x, dim, lambda y: (y * y).sum().sqrt())

    def _lower_cumsum(self, out: Tensor, x: Tensor, dim: int) -> None:
        self._add_scan(out, x, dim, operator.add)

    def _lower_cumprod(self, out: Tensor, x: Tensor, dim: int) -> None:
        self._add_scan(out, x, dim, operator.mul)

    # Data movement

    def _lower_cat(self, out: Tensor, tensors: Sequence[Tensor], dim: int = 0) -> None:
        destinations = out.split([x.shape[dim] for x in tensors], dim)
        for destination, x in zip(destinations, tensors, strict=True):
            self._add_copy(destination, x)

    def _lower_stack(self, out: Tensor, tensors: Sequence[Tensor], dim: int = 0) -> None:
        self._lower_cat(out, [x.unsqueeze(dim) for x in tensors], dim)

    def _lower_repeat(self, out: Tensor, x: Tensor, repeats: Sequence[int]) -> None:
        x = x[(None,) * (out.ndim - x.ndim)]
        for axis in reversed(range(out.ndim)):
            out, x = out.unflatten(axis, (repeats[axis], -1)), x.unsqueeze(axis)
        self._add_copy(out, x)

    def _lower_flip(self, out: Tensor, x: Tensor, dims: Sequence[int]) -> None:
        require_supported(len(dims) == 1 and x.ndim)
        index = torch.arange(x.shape[dims[0]]).flip(0)
        self._lower_index_select(out, x, dims[0], self._buffers.add_constant(index))

    def _lower_roll(self, out: Tensor, x: Tensor, shifts: list[int], dims: list[int]) -> None:
        require_supported(len(dims) == 1 and x.ndim)
        index = torch.arange(x.shape[dims[0]]).roll(shifts)
        self._lower_index_select(out, x, dims[0], self._buffers.add_constant(index))

    def _lower_slice_backward(self, out: Tensor, grad: Tensor, _shape: Any, *window: int) -> None:
        self._add_fill(out)
        self._add_copy(torch.ops.aten.slice(out, *window), grad)

    def _lower_select_backward(self, out: Tensor, grad: Tensor, _shape: Any, *window: int) -> None:
        self._add_fill(out)
        self._add_copy(out.select(*window), grad)

    # Indexing

    def _lower_index_select(self, out: Tensor, x: Tensor, dim: int, index: Tensor) -> None:
        require_supported(x.ndim)
        self._add_bounds_check(index, 0, x.shape[dim])
        self._add_lookup(out, x, dim % x.ndim, index)

    def _lower_embedding(self, out: Tensor, table: Tensor, index: Tensor, *_: Any) -> None:
        self._lower_index_select(out, table, 0, index)

    def _lower_index(self, out: Tensor, x: Tensor, indices: Sequence[Any]) -> None:
        first_axis = [index is None for index in indices].index(False)
        for axis, index in enumerate(indices[first_axis:], first_axis):
            require_supported(index is not None)
            self._add_bounds_check(index, -x.shape[axis], x.shape[axis])
        self._add_lookup(out, x, first_axis, *indices[first_axis:])

    def _lower_gather(self, out: Tensor, x: Tensor, dim: int, index: Tensor) -> None:
        require_supported(x.ndim)
        self._add_bounds_check(index, 0, x.shape[dim])
        base = x.narrow(dim, 0, 1)[tuple(map(slice, index.shape))]
        self._add_gather(out, x, dim % x.ndim, base, index)

    def _lower_scatter(self, out: Tensor, x: Tensor, dim: int, index: Tensor, source: Any) -> None:
        def scatter(old: Expression, new: Any, target: Expression, position: Any) -> Expression:
            return old.where(target.ne(position), new)

        positions = self._make_range(x, dim)
        require_supported(index.shape == x.narrow(dim, 0, 1).shape)
        self._add_bounds_check(index, 0, x.shape[dim])
        if torch.is_tensor(source):
            source = source[tuple(map(slice, index.shape))]
        self._add_loop([out], scatter, x, source, index, positions, cast=False)

    def _lower_index_copy(
        self, out: Tensor, x: Tensor, dim: int, index: Tensor, source: Tensor
    ) -> None:
        def scatter(value: Expression, row: Expression) -> Expression:
            return Expression("scatter", x.dtype, (value, row * x.stride(0)))

        require_supported(out is x and dim == 0 and index.ndim == 1)
        self._add_bounds_check(index, 0, len(x))
        rows = index.view(-1, *[1] * (x.ndim - 1))
        self._add_loop([x[:1]], scatter, source, rows, cast=False)

    def _lower_embedding_dense_backward(
        self, out: Tensor, grad: Tensor, index: Tensor, count: int, padding: int, scaled: bool
    ) -> None:
        require_supported(padding == -1 and not scaled and grad.is_contiguous())
        require_supported(count <= MAX_UNROLLED_SIZE)
        one_hot = self._buffers.allocate((*index.shape, count))
        self._add_loop([one_hot], Expression.eq, index[..., None], self._make_range(one_hot, -1))
        self._lower_mm(out, one_hot.view(-1, count).T, grad.view(-1, out.shape[1]))

    # Normalisation

    def _lower_softmax(self, out: Tensor, x: Tensor, dim: int, _half_to_float: bool) -> None:
        require_supported(out.dtype == torch.float32)
        self._add_loop([out], lambda y: exp(y - y.apply("max")), x, axes=[dim])
        self._add_loop([out], lambda y: y * (1 / y.sum()), out, axes=[dim])

    def _lower_log_softmax(self, out: Tensor, x: Tensor, dim: int, _half_to_float: bool) -> None:
        def log_softmax(y: Expression) -> Expression:
            shifted = y - y.apply("max")
            return shifted - log(exp(shifted).sum())

        require_supported(out.dtype == torch.float32)
        self._add_loop([out], log_softmax, x, axes=[dim])

    def _lower_softmax_backward_data(
        self, out: Tensor, grad: Tensor, y: Tensor, dim: int, _dtype: Any
    ) -> None:
        self._add_loop([out], lambda g, p: p * (g - (g * p).sum()), grad, y, axes=[dim])

    def _lower_log_softmax_backward_data(
        self, out: Tensor, grad: Tensor, y: Tensor, dim: int, _dtype: Any
    ) -> None:
        require_supported(out.dtype == torch.float32)
        self._add_loop([out], lambda g, log_p: g - exp(log_p) * g.sum(), grad, y, axes=[dim])

    def _lower_native_batch_norm(self, outs: Any, x: Tensor, *rest: Any) -> None:
        def normalize(y: Expression, gain: Any, shift: Any, mean: Any, variance: Any) -> Expression:
            return (y - mean) / (variance + eps).sqrt() * gain + shift

        *vectors, training, _, eps = rest
        require_supported(not training)
        shape = -1, *[1] * (x.ndim - 2)
        weight, bias, *statistics = (v if v is None else v.view(shape) for v in vectors)
        self._add_loop(outs[:1], normalize, x, *_fill_affine(weight, bias), *statistics)

    def _lower_native_layer_norm(
        self, outs: Any, x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float
    ) -> None:
        def normalize(y: Expression, gain: Any, shift: Any) -> tuple[Expression, ...]:
            mean = y.sum() * (1 / math.prod(shape))
            centered = y - mean
            inverse_std = 1 / ((centered * centered).sum() * (1 / math.prod(shape)) + eps).sqrt()
            return centered * inverse_std * gain + shift, mean, inverse_std

        self._add_loop(outs, normalize, x, *_fill_affine(weight, bias), axes=range(-len(shape), 0))

    def _lower_native_layer_norm_backward(
        self, outs: Any, grad: Tensor, x: Tensor, shape: list[int], *rest: Any
    ) -> None:
        def get_input_gradient(g: Any, y: Any, mean: Any, inverse_std: Any, gain: Any) -> Any:
            normalized, g, scale = (y - mean) * inverse_std, g * gain, 1 / math.prod(shape)
            return (
                g - g.sum() * scale - normalized * ((g * normalized).sum() * scale)
            ) * inverse_std

        def get_affine_gradients(g: Any, y: Any, mean: Any, inverse_std: Any) -> Any:
            return (g * (y - mean) * inverse_std).sum(), g.sum()

        inputs, (weight, _) = (grad, x, *rest[:2]), _fill_affine(*rest[2:4])
        self._add_loop(outs[:1], get_input_gradient, *inputs, weight, axes=range(-len(shape), 0))
        self._add_loop(outs[1:], get_affine_gradients, *inputs, axes=range(x.ndim - len(shape)))

    # Optimisers

    def _lower_foreach_norm(self, outs: list[Tensor], xs: list[Tensor], ord: float = 2) -> None:
        for out, x in zip(outs, xs, strict=True):
            self._lower_linalg_vector_norm(out, x, ord)

    def _lower_foreach_mul(self, outs: list[Tensor] | None, xs: list[Tensor], factor: Any) -> None:
        require_supported(not isinstance(factor, list))
        for out, x in zip(outs or xs, xs, strict=True):
            self._add_loop([out], operator.mul, x, factor)

    def _lower_foreach_add(self, outs: list[Tensor] | None, xs: list[Tensor], term: Any) -> None:
        require_supported(not isinstance(term, list))
        for out, x in zip(outs or xs, xs, strict=True):
            self._add_loop([out], operator.add, x, term)

    def _lower_fused_adamw(
        self,
        _: None,
        *lists: list[Tensor],
        lr: Tensor | float,
        beta1: float,
        beta2: float,
        weight_decay: float,
        eps: float,
        amsgrad: bool,
        maximize: bool,
    ) -> None:
        def get_bias_corrections(step: Expression) -> tuple[Expression, Expression]:
            # 1 / (1 - β^step), in a form without cancellation where β^step is near 1.
            tangents = [tanh(step * (-math.log(beta) / 2)) for beta in (beta1, beta2)]
            first, second = ((1 + tangent) / (2 * tangent) for tangent in tangents)
            return first, second.sqrt()

        def update(weight: Any, grad: Any, mean: Any, square: Any, rate: Any, *factors: Any) -> Any:
            mean = mean + (grad - mean) * (1 - beta1)
            square = square * beta2 + grad * grad * (1 - beta2)
            change = rate * factors[0] * mean / (square.sqrt() * factors[1] + eps)
            return weight * (1 - rate * weight_decay) - change, mean, square

        require_supported(beta1 and beta2 and not (amsgrad or maximize))
        for weight, grad, mean, square, step in zip(*lists[:4], lists[5], strict=True):
            require_supported(weight.dtype == torch.float32)
            factors = [self._buffers.allocate(()) for _ in range(2)]
            self._add_loop(factors, get_bias_corrections, step)
            self._add_loop([weight, mean, square], update, weight, grad, mean, square, lr, *factors)


def _fill_affine(weight: Tensor | None, bias: Tensor | None) -> tuple[Any, Any]:
    """Replace a normalisation's missing `weight` by 1, and its missing `bias` by 0."""
    return 1 if weight is None else weight, 0 if bias is None else bias


def _require_signature(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
    try:
        _get_signature(function).bind(*args, **kwargs)
    except TypeError:
        require_supported(False)
