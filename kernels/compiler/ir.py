"""The intermediate representation: loops that store expressions into strided views of buffers."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

REDUCTIONS = ("sum", "max", "min")
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


@dataclasses.dataclass(eq=False)
class Buffer:
    """A block of memory.

    Attributes:
        byte_count: Its size.
        tensor: The tensor whose storage it is, or None for scratch memory that a program allocates.
        is_constant: Whether its contents were computed from Python values alone.
    """

    byte_count: int
    tensor: Tensor | None = None
    is_constant: bool = False


class View(NamedTuple):
    """A strided window of a buffer, like a tensor's of its storage."""

    buffer: Buffer
    dtype: torch.dtype
    offset: int  # in elements, like the strides
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # 0 along an axis that is broadcast, or of size 1


def _make_operator(operation: str, reflected: bool = False) -> Callable[[Any, Any], "Expression"]:
    def apply_operator(self: "Expression", other: Any) -> "Expression":
        operands = (self.coerce(other), self) if reflected else (self, self.coerce(other))
        dtype = torch.bool if operation in COMPARISONS else self.dtype
        return Expression(operation, dtype, operands)

    return apply_operator


@dataclasses.dataclass(frozen=True, eq=False)
class Expression:
    """The value of one element. A binary operator casts its other operand to this `dtype`.

    Attributes:
        operation: An LLVM instruction or intrinsic, a reduction, or one of these. "constant" is
            `value`. "load" reads `views[0]`. "gather" reads `operands[0]` elements further on.
            "scatter", the value of a store, writes `operands[0]` `operands[1]` elements further on.
            "matmul" is an element of the matrix product of the two `views`.
    """

    operation: str
    dtype: torch.dtype
    operands: tuple["Expression", ...] = ()
    views: tuple[View, ...] = ()
    value: float = 0

    __add__, __radd__ = _make_operator("add"), _make_operator("add", reflected=True)
    __sub__, __rsub__ = _make_operator("sub"), _make_operator("sub", reflected=True)
    __mul__, __rmul__ = _make_operator("mul"), _make_operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _make_operator("div"), _make_operator("div", reflected=True)
    __and__, __or__, __xor__, __rshift__, fmod = map(
        _make_operator, ("and", "or", "xor", "ashr", "rem")
    )
    __lt__, __le__, __gt__, __ge__, eq, ne = map(_make_operator, COMPARISONS)

    def __neg__(self) -> "Expression":
        return self * -1

    def coerce(self, other: Any) -> "Expression":
        """Return `other`, a number or an expression, as an expression of this `dtype`."""
        if isinstance(other, Expression):
            return other.to(self.dtype)
        return Expression("constant", self.dtype, value=other)

    def to(self, dtype: torch.dtype) -> "Expression":
        """Return the value cast to `dtype`, by PyTorch's rules."""
        if dtype == self.dtype:
            return self
        if dtype == torch.bool:
            return self.ne(0)
        if dtype.itemsize == 1 and self.dtype.is_floating_point:  # so that it wraps around
            return self.to(torch.int64).to(dtype)
        return Expression("cast", dtype, (self,))

    def bitcast(self, dtype: torch.dtype) -> "Expression":
        """Return the same bits as a value of `dtype`."""
        return Expression("bitcast", dtype, (self,))

    def apply(self, operation: str) -> "Expression":
        """Apply an LLVM intrinsic, or one of `REDUCTIONS` over the loop's reduced axes."""
        return Expression(operation, self.dtype, (self,))

    def sum(self) -> "Expression":
        """Return the sum over the loop's reduced axes."""
        return self.apply("sum")

    def sqrt(self) -> "Expression":
        """Return the square root."""
        return self.apply("sqrt")

    def abs(self) -> "Expression":
        """Return the absolute value."""
        if self.dtype.is_floating_point:
            return self.apply("fabs")
        return self.where(self >= 0, -self)

    def where(self, condition: "Expression", other: Any) -> "Expression":
        """Return this value where `condition` is true, and `other` elsewhere."""
        operands = condition.to(torch.bool), self, self.coerce(other)
        return Expression("where", self.dtype, operands)


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    """Stores expressions at each index of `shape`. Every view, except a matmul's, has that shape.

    Attributes:
        stores: Pairs of a destination and its value.
        reduced_axes: The axes over which the reductions among the expressions run.
        batch_axis: The axis whose extent scales with the row count of a call, if there is one.
    """

    shape: tuple[int, ...]
    stores: tuple[tuple[View, Expression], ...]
    reduced_axes: tuple[int, ...] = ()
    batch_axis: int | None = None

    @functools.cached_property
    def expressions(self) -> list[Expression]:
        """All subexpressions, in topological order."""
        visited: dict[Expression, None] = {}

        def visit(expression: Expression) -> None:
            if expression not in visited:
                for operand in expression.operands:
                    visit(operand)
                visited[expression] = None

        for _, expression in self.stores:
            visit(expression)
        return list(visited)

    @functools.cached_property
    def matmul(self) -> Expression | None:
        """The loop's matrix product. It has at most one."""
        return next((x for x in self.expressions if x.operation == "matmul"), None)

    @functools.cached_property
    def reads(self) -> list[View]:
        """The distinct views that the expressions read."""
        return list(dict.fromkeys(view for x in self.expressions for view in x.views))

    @property
    def writes(self) -> list[View]:
        """The destinations of the stores."""
        return [view for view, _ in self.stores]

    @property
    def views(self) -> list[View]:
        """The distinct views, in the order in which the compiled loop takes their addresses."""
        return list(dict.fromkeys([*self.writes, *self.reads]))

    def substitute(self, loads: dict[View, Expression], views: dict[View, View]) -> "Loop":
        """Return a copy in which `loads` replace loads of their keys, and `views` their keys."""
        copies: dict[Expression, Expression] = {}
        for node in self.expressions:
            if node.operation == "load" and node.views[0] in loads:
                copies[node] = loads[node.views[0]]
                continue
            operands = tuple(copies[operand] for operand in node.operands)
            new_views = tuple(views.get(view, view) for view in node.views)
            copies[node] = Expression(node.operation, node.dtype, operands, new_views, node.value)
        stores = tuple((views.get(view, view), copies[value]) for view, value in self.stores)
        return dataclasses.replace(self, stores=stores)


class Instruction(NamedTuple):
    """An opcode of `runtime` on one contiguous view: a transfer, or a bounds check of indices."""

    opcode: int
    reads: list[View]
    writes: list[View]
    bounds: tuple[int, int] = (0, 0)  # the valid indices are `range(*bounds)`
    raise_error: Callable[[Tensor], Any] | None = None  # takes indices that failed the check


class TorchCall(NamedTuple):
    """An operator that PyTorch runs. Views replace the tensors among its arguments."""

    function: Callable[..., Any]
    arguments: tuple[Any, dict[str, Any]]
    reads: list[View]
    writes: list[View]  # its results, then the arguments that it may mutate


Statement = Loop | Instruction | TorchCall
