"""Generates LLVM IR for a loop, as a function of its views' addresses and a row count.

Shapes and strides are constants, and vectors are explicit, so the IR needs no optimisation passes
and compiles in milliseconds.
"""

import ctypes
import itertools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from llvmlite import binding

from lzapp.kernels.compiler.ir import COMPARISONS, REDUCTIONS, Expression, Loop, View
from lzapp.kernels.compiler.runtime import BLOCK_ROWS

VECTOR_WIDTH = 16
# A matmul keeps a tile of sums in registers: this many rows of this many vectors.
TILE_ROWS, TILE_VECTORS = 6, 4 if binding.get_host_cpu_features().get("avx512f") else 1
BLOCK_TILE_ROWS = 4  # replaces TILE_ROWS on a batch axis, since it divides BLOCK_ROWS
SINGLE_ROW_VECTORS = 4  # independent sums, which hide the latency of a multiply-add
LLVM_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int8: "i8",
    torch.uint8: "i8",
    torch.bool: "i1",
}


class Value(NamedTuple):
    """An LLVM vector of `width` elements. `str` gives its type and name, as an operand."""

    name: str
    dtype: torch.dtype
    width: int

    @property
    def type(self) -> str:
        """The LLVM type of the vector."""
        return f"<{self.width} x {LLVM_TYPES[self.dtype]}>"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


class Axis(NamedTuple):
    """An axis of a loop nest, with the stride of each of the loop's views."""

    size: int
    is_reduced: bool
    strides: tuple[int, ...]
    is_batch: bool = False


Index = dict[int, tuple[int | str, int]]  # by axis: a loop variable, and a constant to add to it
ValueCache = dict[Expression, Value]


def describe_function(loop: Loop) -> str:
    """Return all that `generate_function` reads of `loop`. It takes a tenth of the time."""
    views = {view: index for index, view in enumerate(loop.views)}
    nodes = {node: index for index, node in enumerate(loop.expressions)}
    expressions = [
        (x.operation, x.dtype, x.value, [nodes[y] for y in x.operands], [views[y] for y in x.views])
        for x in nodes
    ]
    stores = [(views[view], nodes[value]) for view, value in loop.stores]
    layouts = [(view.dtype, view.shape, view.strides) for view in views]
    tiling = loop.matmul and (TILE_VECTORS, _has_padded_rows(loop.matmul.views[1]))
    axes = loop.shape, loop.reduced_axes, loop.batch_axis
    return repr((axes, layouts, expressions, stores, tiling))


def generate_function(loop: Loop) -> tuple[str, set[str]]:
    """Return the body of the function for `loop`, and the declarations that it needs.

    The body reads the parameters `ptr %addresses`, one for each of `loop.views`, and `i64 %rows`.
    """
    emitter = _MatmulEmitter(loop) if loop.matmul else _NestEmitter(loop)
    emitter.emit_body()
    return "\n".join(emitter.lines), emitter.declarations


class _Emitter:
    """Emits vector instructions. Each `emit_` method returns the value that it defines."""

    strides: dict[View, Sequence[int]]
    vector_axis: int

    def __init__(self, loop: Loop) -> None:
        self.loop, self.lines, self.block = loop, ["start:"], "start"
        self.declarations: set[str] = set()
        self.counter, self.base_pointers = itertools.count(), {}
        for index, view in enumerate(loop.views):
            pointer = self.emit(f"getelementptr ptr, ptr %addresses, i64 {index}")
            self.base_pointers[view] = self.emit(f"load ptr, ptr {pointer}")

    def emit(self, instruction: str) -> str:
        name = f"%v{next(self.counter)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def emit_value(self, instruction: str, dtype: torch.dtype, width: int) -> Value:
        return Value(self.emit(instruction), dtype, width)

    def emit_extent(self, size: int) -> str:
        """Emit the part of a batch axis of `size` that the call's rows occupy."""
        return self.emit(f"mul i64 %rows, {size // BLOCK_ROWS}")

    def emit_loop(
        self, start: Any, stop: Any, step: int, body: Callable[..., Any], *carried: Value
    ) -> list[Value]:
        """Emit a loop over `range(start, stop, step)`, whose bounds are integers or LLVM names.

        `body(index, *carried)` returns the values to carry into the next iteration.
        """
        is_static = isinstance(stop, int)
        if is_static and stop - start <= step:
            return body(start, *carried) if stop > start else list(carried)
        entry_block, label = self.block, f"b{next(self.counter)}"
        if is_static:
            self.lines.append(f"br label %{label}")
        else:
            is_entered = self.emit(f"icmp slt i64 {start}, {stop}")
            self.lines.append(f"br i1 {is_entered}, label %{label}, label %{label}.end")
        self.lines.append(f"{label}:")
        self.block, header = label, len(self.lines)
        phis = [value._replace(name=f"%{label}.{n}") for n, value in enumerate(carried)]
        results = body(f"%{label}.i", *phis) or []
        next_index = self.emit(f"add nuw nsw i64 %{label}.i, {step}")
        self.lines[header:header] = [
            f"%{label}.i = phi i64 [{start}, %{entry_block}], [{next_index}, %{self.block}]",
            *(
                f"{x.name} = phi {x.type} [{old.name}, %{entry_block}], [{new.name}, %{self.block}]"
                for x, old, new in zip(phis, carried, results, strict=True)
            ),
        ]
        continues = self.emit(f"icmp slt i64 {next_index}, {stop}")
        self.block = f"{label}.end"
        self.lines += [f"br i1 {continues}, label %{label}, label %{self.block}", f"{self.block}:"]
        return results

    def emit_offset(self, pointer: str, count: int | str, byte_stride: int) -> str:
        if not (count and byte_stride):
            return pointer
        return self.emit(f"getelementptr [{byte_stride} x i8], ptr {pointer}, i64 {count}")

    def emit_pointer(self, view: View, index: Index) -> str:
        pointer, constant = self.base_pointers[view], 0
        for axis, (variable, shift) in index.items():
            byte_stride = self.strides[view][axis] * view.dtype.itemsize
            pointer = self.emit_offset(pointer, variable, byte_stride)
            constant += shift * byte_stride
        return self.emit_offset(pointer, constant, 1)

    def emit_shuffle(self, value: Value, indices: Sequence[int], other: str = "poison") -> Value:
        mask = f"<{len(indices)} x i32> <{', '.join(f'i32 {i}' for i in indices)}>"
        instruction = f"shufflevector {value}, {value.type} {other}, {mask}"
        return self.emit_value(instruction, value.dtype, len(indices))

    def emit_broadcast(self, value: Value, width: int) -> Value:
        if value.width == width:
            return value
        instruction = f"shufflevector {value}, {value.type} poison, <{width} x i32> zeroinitializer"
        return self.emit_value(instruction, value.dtype, width)

    def emit_element_pointer(self, pointer: str, view: View, i: int, offsets: Value | None) -> str:
        """Return the address of element `i` of the vector at `pointer`, moved by `offsets`."""
        stride, size = self.strides[view][self.vector_axis], view.dtype.itemsize
        pointer = self.emit_offset(pointer, i, stride * size)
        if not offsets:
            return pointer
        offset = self.emit(f"extractelement {offsets}, i32 {i % offsets.width}")
        return self.emit_offset(pointer, offset, size)

    def emit_load(
        self, view: View, index: Index, width: int, offsets: Value | None = None
    ) -> Value:
        """Load up to `width` elements, moved by `offsets`. A broadcast value has width 1."""
        stride = self.strides[view][self.vector_axis] if width > 1 else 0
        dtype = torch.uint8 if view.dtype == torch.bool else view.dtype
        pointer, element_type = self.emit_pointer(view, index), LLVM_TYPES[dtype]
        is_gather = offsets is not None and offsets.width > 1
        value = Value("poison", dtype, width if stride or is_gather else 1)
        if stride <= 1 and not is_gather:
            pointer = self.emit_element_pointer(pointer, view, 0, offsets)
            value = value._replace(name=self.emit(f"load {value.type}, ptr {pointer}, align 1"))
        else:  # scalar loads are faster than the processors' gather instructions
            for i in range(width):
                source = self.emit_element_pointer(pointer, view, i, offsets)
                element = self.emit(f"load {element_type}, ptr {source}")
                instruction = f"insertelement {value}, {element_type} {element}, i32 {i}"
                value = self.emit_value(instruction, dtype, width)
        if view.dtype == torch.bool:
            return self.emit_value(f"icmp ne {value}, zeroinitializer", torch.bool, value.width)
        return value

    def emit_store(
        self, view: View, index: Index, value: Value, offsets: Value | None = None
    ) -> None:
        """Store the elements of `value` in ascending order, moved by `offsets`."""
        pointer, stride = self.emit_pointer(view, index), self.strides[view][self.vector_axis]
        if value.dtype == torch.bool:
            value = self.emit_operation("cast", torch.uint8, value)
        if stride == 1 and not (offsets and offsets.width > 1):
            pointer = self.emit_element_pointer(pointer, view, 0, offsets)
            self.lines.append(f"store {value}, ptr {pointer}, align 1")
            return
        for i in range(value.width):
            destination = self.emit_element_pointer(pointer, view, i, offsets)
            element = self.emit(f"extractelement {value}, i32 {i}")
            self.lines.append(f"store {LLVM_TYPES[value.dtype]} {element}, ptr {destination}")

    def emit_constant(self, number: float, dtype: torch.dtype, width: int = 1) -> Value:
        if dtype.is_floating_point:
            rounded = ctypes.c_float(number).value if dtype == torch.float32 else number
            literal = f"0x{struct.pack('>d', rounded).hex()}"
        else:
            literal = str(
                int(bool(number)) if dtype == torch.bool else int(number) % 256**dtype.itemsize
            )
        return self.emit_broadcast(Value(f"<{LLVM_TYPES[dtype]} {literal}>", dtype, 1), width)

    def emit_intrinsic(self, name: str, *operands: Value) -> Value:
        x = operands[0]
        function = f"{x.type} @llvm.{name}.v{x.width}f{8 * x.dtype.itemsize}"
        self.declarations.add(f"declare {function}({', '.join([x.type] * len(operands))})")
        return x._replace(name=self.emit(f"call {function}({', '.join(map(str, operands))})"))

    def emit_expression(
        self, node: Expression, index: Index, width: int, cache: ValueCache
    ) -> Value:
        """Emit `node` for `width` elements. A value that is the same for all has width 1."""
        if node not in cache:
            operands = [self.emit_expression(x, index, width, cache) for x in node.operands]
            if node.operation == "constant":
                cache[node] = self.emit_constant(node.value, node.dtype)
            elif node.views:
                cache[node] = self.emit_load(node.views[0], index, width, *operands)
            else:
                cache[node] = self.emit_operation(node.operation, node.dtype, *operands)
        return cache[node]

    def emit_operation(self, operation: str, dtype: torch.dtype, *operands: Value) -> Value:
        width = max(operand.width for operand in operands)
        x, *others = [self.emit_broadcast(operand, width) for operand in operands]
        is_float, sign = x.dtype.is_floating_point, "s" if x.dtype.is_signed else "u"
        if operation in ("cast", "bitcast"):
            opcode = _get_cast_opcode(x.dtype, dtype) if operation == "cast" else operation
            instruction = f"{opcode} {x} to {x._replace(dtype=dtype).type}"
            if opcode == "fptosi":  # of NaN it is poison, which must not reach an address
                instruction = f"freeze {self.emit_value(instruction, dtype, width)}"
        elif not others:
            return self.emit_intrinsic(operation, x)
        elif operation == "where":
            instruction = f"select {x}, {others[0]}, {others[1]}"
        elif operation in ("div", "rem") and not is_float:
            return self.emit_integer_division(sign + operation, x, others[0])
        else:
            if operation in COMPARISONS and is_float:
                opcode = "fcmp une" if operation == "ne" else f"fcmp o{operation}"
            elif operation in COMPARISONS:
                opcode = f"icmp {'' if operation in ('eq', 'ne') else sign}{operation}"
            elif is_float:
                opcode = f"f{operation} contract"
            else:
                opcode = "or" if (operation, dtype) == ("add", torch.bool) else operation
            instruction = f"{opcode} {x}, {others[0].name}"
        return self.emit_value(instruction, dtype, width)

    def emit_integer_division(self, opcode: str, x: Value, divisor: Value) -> Value:
        """Divide without the processor's traps, which the unused rows of a block could raise."""
        one, minus_one = (self.emit_constant(n, x.dtype, x.width) for n in (1, -1))
        is_zero = self.emit(f"icmp eq {divisor}, zeroinitializer")
        divisor = self.emit_operation(
            "where", x.dtype, Value(is_zero, torch.bool, x.width), one, divisor
        )
        if x.dtype.is_signed:  # x / -1 is -x / 1, which cannot overflow
            negates = self.emit_operation("eq", torch.bool, divisor, minus_one)
            sign = self.emit_operation("where", x.dtype, negates, minus_one, one)
            x, divisor = (self.emit_operation("mul", x.dtype, y, sign) for y in (x, divisor))
        return self.emit_value(f"{opcode} {x}, {divisor.name}", x.dtype, x.width)

    def emit_stores(
        self, stores: Sequence[tuple[View, Expression]], index: Index, width: int, cache: ValueCache
    ) -> None:
        """Emit all loads before the first store, since a loop may work in place."""
        operands = [x.operands if x.operation == "scatter" else [x] for _, x in stores]
        values = [[self.emit_expression(x, index, width, cache) for x in xs] for xs in operands]
        for (view, _), (value, *offsets) in zip(stores, values, strict=True):
            self.emit_store(view, index, self.emit_broadcast(value, width), *offsets)


class _NestEmitter(_Emitter):
    """Loops over the axes that are not reduced. Inside, each reduction is a pass over the rest."""

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self.axes = axes = _merge_axes(loop)
        self.strides = {x: [axis.strides[n] for axis in axes] for n, x in enumerate(loop.views)}
        self.vector_axis = min(reversed(range(len(axes))), key=lambda n: _estimate_cost(axes[n]))
        order = sorted(range(len(axes)), key=lambda n: n == self.vector_axis)
        self.outer_axes = [n for n in order if not axes[n].is_reduced]
        self.reduced_axes = [n for n in order if axes[n].is_reduced]
        if not self.reduced_axes and max(axes[self.vector_axis].strides) > VECTOR_WIDTH:
            # With the vector axis outermost, each element moves along one cache line.
            self.outer_axes.insert(0, self.outer_axes.pop())
        self.inner_expressions: set[Expression] = set()  # those that vary along the reduced axes
        for node in loop.expressions:
            inherits = node.operation not in REDUCTIONS and self.inner_expressions & {
                *node.operands
            }
            if inherits or any(map(self.spans_reduced_axes, node.views)):
                self.inner_expressions.add(node)

    def spans_reduced_axes(self, view: View) -> bool:
        return any(self.strides[view][axis] for axis in self.reduced_axes)

    def emit_body(self) -> None:
        self.emit_nest(self.outer_axes, {}, 1, self.emit_outer_iteration)

    def emit_nest(
        self, axes: list[int], index: Index, width: int, body: Callable[..., None]
    ) -> None:
        if not axes:
            return body(index, width)
        axis, size = axes[0], self.axes[axes[0]].size
        step = VECTOR_WIDTH if axis == self.vector_axis else 1
        tail = size % step

        def emit_inner(variable: str) -> None:
            self.emit_nest(axes[1:], index | {axis: (variable, 0)}, max(width, step), body)

        stop = self.emit_extent(size) if self.axes[axis].is_batch else size - tail
        self.emit_loop(0, stop, step, emit_inner)
        if tail:
            self.emit_nest(axes[1:], index | {axis: (0, size - tail)}, tail, body)

    def emit_outer_iteration(self, index: Index, width: int) -> None:
        def emit_inner_stores(inner_index: Index, inner_width: int) -> None:
            self.emit_stores(inner_stores, inner_index, inner_width, dict(cache))

        cache: ValueCache = {}
        for node in self.loop.expressions:
            if node.operation in REDUCTIONS:
                cache[node] = self.emit_reduction(node, index, width, cache)
            elif node not in self.inner_expressions and node.operation != "scatter":
                self.emit_expression(node, index, width, cache)
        inner_stores = [x for x in self.loop.stores if self.spans_reduced_axes(x[0])]
        if inner_stores:
            self.emit_nest(self.reduced_axes, index, width, emit_inner_stores)
        outer_stores = [x for x in self.loop.stores if x not in inner_stores]
        self.emit_stores(outer_stores, index, width, cache)

    def emit_reduction(
        self, node: Expression, index: Index, width: int, cache: ValueCache
    ) -> Value:
        dtype, identity = node.dtype, _get_identity(node)

        def combine(total: Value, x: Value) -> Value:
            if node.operation == "sum":
                return self.emit_operation("add", dtype, total, x)
            comparison = "gt" if node.operation == "max" else "lt"
            is_better = self.emit_operation(comparison, torch.bool, x, total)
            is_nan = self.emit_operation("ne", torch.bool, x, x)
            is_selected = self.emit_operation("or", torch.bool, is_better, is_nan)
            return self.emit_operation("where", dtype, is_selected, x, total)

        def emit_term(term_index: Index, term_width: int) -> Value:
            term = self.emit_expression(node.operands[0], term_index, term_width, dict(cache))
            return self.emit_broadcast(term, term_width)

        def accumulate(axes: list[int], outer_index: Index, total: Value) -> Value:
            if not axes:
                return combine(total, emit_term(outer_index, total.width))
            axis, size = axes[0], self.axes[axes[0]].size

            def add_terms(variable: str, subtotal: Value) -> list[Value]:
                return [accumulate(axes[1:], outer_index | {axis: (variable, 0)}, subtotal)]

            if axis != self.vector_axis:
                return self.emit_loop(0, size, 1, add_terms, total)[0]
            tail, identities = (
                size % VECTOR_WIDTH,
                self.emit_constant(identity, dtype, VECTOR_WIDTH),
            )
            (vector,) = self.emit_loop(0, size - tail, VECTOR_WIDTH, add_terms, identities)
            if tail:
                term = emit_term(outer_index | {axis: (0, size - tail)}, tail)
                padding = self.emit_constant(identity, dtype, tail).name
                indices = [min(i, tail) for i in range(VECTOR_WIDTH)]
                vector = combine(vector, self.emit_shuffle(term, indices, padding))
            while half := vector.width // 2:
                low = self.emit_shuffle(vector, range(half))
                vector = combine(low, self.emit_shuffle(vector, range(half, 2 * half)))
            return combine(total, vector)

        return accumulate(self.reduced_axes, index, self.emit_constant(identity, dtype, width))


class _MatmulEmitter(_Emitter):
    """Sums one tile of a matrix product at a time, and applies the loop's stores to it."""

    vector_axis = 1

    def emit_body(self) -> None:
        self.strides = {view: view.strides for view in self.loop.views}
        row_count = self.loop.shape[0]
        if self.loop.batch_axis is None:
            self.emit_panels(0, row_count, min(row_count, TILE_ROWS), TILE_VECTORS)
            return
        extent = self.emit_extent(row_count)
        tiled_extent = self.emit(f"and i64 {extent}, {-BLOCK_TILE_ROWS}")
        self.emit_panels(0, tiled_extent, BLOCK_TILE_ROWS, TILE_VECTORS)
        self.emit_panels(tiled_extent, extent, 1, SINGLE_ROW_VECTORS)

    def emit_panels(self, start: Any, stop: Any, tile_rows: int, tile_vectors: int) -> None:
        """Emit the rows `start` to `stop`, in panels of columns that are `tile_vectors` wide."""

        def emit_panel(column: int | str, width: int) -> None:
            self.emit_loop(
                start, stop, tile_rows, lambda row: self.emit_tile(row, column, tile_rows, width)
            )

        column_count, panel_width = self.loop.shape[1], tile_vectors * VECTOR_WIDTH
        tail = column_count % panel_width
        self.emit_loop(0, column_count - tail, panel_width, lambda x: emit_panel(x, panel_width))
        if tail:
            emit_panel(column_count - tail, tail)

    def emit_tile(self, row: int | str, column: int | str, height: int, width: int) -> None:
        def add_products(k: str, *sums: Value) -> list[Value]:
            xs = [self.emit_load(left, {0: (row, i), 1: (k, 0)}, 1) for i in range(height)]
            ys = [
                self.emit_broadcast(self.emit_load(right, {0: (k, 0), 1: (column, j)}, n), n)
                for j, n in load_vectors
            ]
            return [
                self.emit_intrinsic("fmuladd", self.emit_broadcast(x, y.width), y, total)
                for (x, y), total in zip(itertools.product(xs, ys), sums, strict=True)
            ]

        matmul = self.loop.matmul
        assert matmul
        left, right = matmul.views
        # The last tile overlaps the one before it, since a shorter one would double the code.
        last_row = self.loop.shape[0] - height
        is_inside = self.emit(f"icmp ult i64 {row}, {last_row}")
        row = self.emit(f"select i1 {is_inside}, i64 {row}, i64 {last_row}")
        vectors = [(j, min(VECTOR_WIDTH, width - j)) for j in range(0, width, VECTOR_WIDTH)]
        load_vectors = vectors
        if _has_padded_rows(right):  # a partial vector would take several loads
            load_vectors = [(j, max(4, 1 << (n - 1).bit_length())) for j, n in vectors]
        zeros = [Value("zeroinitializer", torch.float32, n) for _, n in load_vectors] * height
        sums = self.emit_loop(0, left.shape[1], 1, add_products, *zeros)
        for (i, (j, n)), total in zip(itertools.product(range(height), vectors), sums, strict=True):
            cache = {matmul: self.emit_shuffle(total, range(n)) if n < total.width else total}
            self.emit_stores(self.loop.stores, {0: (row, i), 1: (column, j)}, n, cache)


def _has_padded_rows(view: View) -> bool:
    """Return whether each row of the matrix `view` can be read in whole vectors."""
    row_count, column_count = view.shape
    end = (
        view.offset
        + (row_count - 1) * view.strides[0]
        + column_count
        + -column_count % VECTOR_WIDTH
    )
    return view.strides[1] == 1 and end * view.dtype.itemsize <= view.buffer.byte_count


def _merge_axes(loop: Loop) -> list[Axis]:
    """Return at least one axis. Neighbours that are contiguous in every view become one."""
    views = loop.views
    axes = [
        Axis(size, n in loop.reduced_axes, tuple(x.strides[n] for x in views), n == loop.batch_axis)
        for n, size in enumerate(loop.shape)
        if size > 1
    ]
    merged: list[Axis] = []
    for axis in sorted(axes, key=lambda axis: (axis.is_reduced, -sum(axis.strides))):
        outer_strides = tuple(axis.size * stride for stride in axis.strides)
        if merged and (merged[-1].is_reduced, merged[-1].strides) == (
            axis.is_reduced,
            outer_strides,
        ):
            outer = merged.pop()
            axis = outer._replace(size=outer.size * axis.size, strides=axis.strides)
        merged.append(axis)
    return merged or [Axis(1, False, (0,) * len(views))]


def _estimate_cost(axis: Axis) -> float:
    """Return the cost of an element if vectors lie along `axis`. Its first stride is a store's."""
    strided_count = sum(stride > 1 for stride in axis.strides) + (axis.strides[0] > 1) / 2
    return (4 + len(axis.strides)) * math.ceil(axis.size / VECTOR_WIDTH) / axis.size + strided_count


def _get_identity(reduction: Expression) -> float:
    dtype, is_max = reduction.dtype, reduction.operation == "max"
    if reduction.operation == "sum":
        return 0
    if dtype == torch.bool:
        return not is_max
    if dtype.is_floating_point:
        return -math.inf if is_max else math.inf
    return torch.iinfo(dtype).min if is_max else torch.iinfo(dtype).max


def _get_cast_opcode(source: torch.dtype, target: torch.dtype) -> str:
    widens = source == torch.bool or target.itemsize > source.itemsize
    if source.is_floating_point and target.is_floating_point:
        return "fpext" if widens else "fptrunc"
    if source.is_floating_point:
        return "fptosi"
    if target.is_floating_point:
        return "sitofp" if source.is_signed else "uitofp"
    if widens:
        return "sext" if source.is_signed else "zext"
    return "trunc" if target.itemsize < source.itemsize else "bitcast"
