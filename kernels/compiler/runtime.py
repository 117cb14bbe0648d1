"""Executes a program's instruction table in Numba, so that the search kernel can call it too."""

from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir

from lzapp.kernels.jit import as_pointer, jit_intrinsic, jit_kernel, move_bytes

BLOCK_ROWS = 16  # rows that pass through all loops together, so that they stay in cache
CALL_LOOP, READ_INPUT, WRITE_OUTPUT, CHECK_BOUNDS = range(4)


@jit_intrinsic
def _call_loop(_typing: Any, function: Any, arguments: Any, row_count: Any) -> Any:
    def emit_call(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        loop_type = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 2)
        builder.call(builder.inttoptr(args[0], loop_type.as_pointer()), args[1:])

    return numba.types.void(numba.int64, numba.int64, numba.int64), emit_call


@jit_kernel
def run_instructions(table: np.ndarray, start: int, stop: int) -> int:
    """Run all instructions on each block of the rows `start` to `stop`, without the GIL.

    Args:
        table: int64 [instructions, 6]. The columns are the opcode; the address of a loop's
            function or of a scratch block; the address of a loop's arguments or of the caller's
            tensor; the bytes in a row of the block; and the two bounds of a check.
        start: The first row. A program without a batch axis has the one row 0.
        stop: The row after the last.

    Returns:
        0, or 1 plus the index of a bounds check that failed. The outputs are then undefined.
    """
    for first_row in range(start, stop, BLOCK_ROWS):
        row_count = min(BLOCK_ROWS, stop - first_row)
        for index in range(len(table)):
            opcode, address, argument, row_bytes, low, high = table[index]
            if opcode == CALL_LOOP:
                _call_loop(address, argument, row_count)
            elif opcode == READ_INPUT:
                move_bytes(address, argument + first_row * row_bytes, row_count * row_bytes)
            elif opcode == WRITE_OUTPUT:
                move_bytes(argument + first_row * row_bytes, address, row_count * row_bytes)
            else:
                for value in numba.carray(
                    as_pointer(address), row_count * row_bytes // 8, np.int64
                ):
                    if not low <= value < high:
                        return index + 1
    return 0


def get_cache_directory() -> Path | None:
    """Return the directory in which Numba caches this module, or None if none is writable."""
    path = run_instructions.stats.cache_path  # type: ignore[attr-defined]
    return Path(path) if path else None
