"""Turns a trace of inference on two rows into statements for a block of any number of rows.

A buffer is *batched* if it has one equal slice for each row. The strides prove that no loop reads
one row's slice to write another's, so a row's result never depends on the rest of the batch.
"""

import dataclasses
from collections.abc import Sequence

import torch

from lzapp.kernels.compiler.buffers import view_storage
from lzapp.kernels.compiler.errors import UnsupportedError, require_supported
from lzapp.kernels.compiler.ir import Buffer, Instruction, Loop, Statement, View
from lzapp.kernels.compiler.passes import eliminate_dead_stores
from lzapp.kernels.compiler.runtime import BLOCK_ROWS, CHECK_BOUNDS

TRACED_ROWS = 2  # an axis of size 1 could be squeezed or broadcast away
SCALE = BLOCK_ROWS // TRACED_ROWS
MIXES_ROWS = "an operator mixes the rows of the batch"


def split_batched(statements: Sequence[Statement]) -> tuple[list[Statement], list[Statement]]:
    """Separate the work on the weights from the work on the rows.

    Args:
        statements: A trace on `TRACED_ROWS` rows, with its input and output instructions.

    Returns:
        The statements that depend on the weights alone, such as transposes, and the statements
        for a block of up to `BLOCK_ROWS` rows, which read their results.

    Raises:
        UnsupportedError: If rows depend on each other, or the function mutates external state.
    """
    statements = eliminate_dead_stores(statements)
    block_buffers = {buffer: _enlarge(buffer) for buffer in _find_batched_buffers(statements)}
    hoisted, batched, shared_buffers = [], [], set()
    for statement in statements:
        for view in statement.writes:
            is_private = view.buffer.tensor is None and view.buffer not in shared_buffers
            require_supported(is_private, "an operator mutates a tensor that all rows share")
        if any(view.buffer in block_buffers for view in (*statement.reads, *statement.writes)):
            batched.append(_resize(statement, block_buffers))
            shared_buffers |= {x.buffer for x in statement.reads if x.buffer not in block_buffers}
        else:
            hoisted.append(statement)
    for buffer in shared_buffers:
        if buffer.tensor is None:
            buffer.tensor = torch.zeros(buffer.byte_count, dtype=torch.uint8)
    return hoisted, batched


def _find_batched_buffers(statements: Sequence[Statement]) -> set[Buffer]:
    """Propagate from the inputs and outputs, forwards and backwards, to a fixed point."""
    buffers: set[Buffer] = set()
    previous_count = -1
    while len(buffers) > previous_count:
        previous_count = len(buffers)
        for statement in statements:
            views = [*statement.reads, *statement.writes]
            if isinstance(statement, Instruction) and statement.opcode != CHECK_BOUNDS:
                buffers.add(views[0].buffer)
            elif isinstance(statement, Loop) and any(view.buffer in buffers for view in views):
                axis = _find_batch_axis(statement)
                buffers.update(x.buffer for x in _list_aligned_views(statement) if x.strides[axis])
    return buffers


def _find_batch_axis(loop: Loop) -> int:
    """Return the axis of `loop` that spans the whole buffer of its first store."""
    view = loop.writes[0]
    for axis, (size, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
        spans_buffer = size * stride * view.dtype.itemsize == view.buffer.byte_count
        if spans_buffer and size % TRACED_ROWS == 0 and axis not in loop.reduced_axes:
            return axis
    raise UnsupportedError(MIXES_ROWS)


def _list_aligned_views(loop: Loop) -> list[View]:
    """Return the views that have the batch axis of `loop`: all but a matmul's right operand."""
    if loop.matmul:
        return [*loop.writes, loop.matmul.views[0]]
    return loop.views


def _enlarge(buffer: Buffer) -> Buffer:
    """Return the buffer for a block. A constant such as `torch.ones(len(x))` is repeated."""
    if buffer.tensor is None:
        return Buffer(buffer.byte_count * SCALE)
    rows = view_storage(buffer.tensor).chunk(TRACED_ROWS)
    require_supported(buffer.is_constant and rows[1:] and torch.equal(*rows), MIXES_ROWS)
    return Buffer(buffer.byte_count * SCALE, rows[0].repeat(BLOCK_ROWS))


def _resize(statement: Statement, block_buffers: dict[Buffer, Buffer]) -> Statement:
    def resize_view(view: View, axis: int) -> View:
        shape = list(view.shape)
        if view.buffer in block_buffers:
            require_supported(shape and shape[axis] % TRACED_ROWS == 0, MIXES_ROWS)
            shape[axis] //= TRACED_ROWS
            row_size = view.buffer.byte_count / view.dtype.itemsize / TRACED_ROWS
            extent = sum((n - 1) * stride for n, stride in zip(shape, view.strides, strict=True))
            advances_by_row = shape[axis] * view.strides[axis] == row_size
            require_supported(advances_by_row and view.offset + extent < row_size, MIXES_ROWS)
        shape[axis] = view.shape[axis] * SCALE
        return view._replace(buffer=block_buffers.get(view.buffer, view.buffer), shape=tuple(shape))

    if isinstance(statement, Instruction):
        reads = [resize_view(view, 0) for view in statement.reads]
        writes = [resize_view(view, 0) for view in statement.writes]
        return statement._replace(reads=reads, writes=writes)
    if not isinstance(statement, Loop):
        raise UnsupportedError(f"{statement.function.__name__} is not supported")
    axis = _find_batch_axis(statement)
    if statement.matmul:
        right = statement.matmul.views[1]
        require_supported(axis == 0 and right.buffer not in block_buffers, MIXES_ROWS)
    views = {view: resize_view(view, axis) for view in _list_aligned_views(statement)}
    loop = statement.substitute({}, views)
    return dataclasses.replace(loop, shape=loop.writes[0].shape, batch_axis=axis)
