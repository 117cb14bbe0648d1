"""Executable programs: optimised statements, their machine code and their scratch memory."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from lzapp.kernels.compiler.batching import TRACED_ROWS, split_batched
from lzapp.kernels.compiler.buffers import list_tensors
from lzapp.kernels.compiler.errors import require_supported
from lzapp.kernels.compiler.ir import Instruction, Loop, Statement, TorchCall, View
from lzapp.kernels.compiler.linker import compile_loops
from lzapp.kernels.compiler.passes import allocate_scratch, eliminate_dead_stores, fuse_loops
from lzapp.kernels.compiler.runtime import BLOCK_ROWS, CALL_LOOP, run_instructions
from lzapp.kernels.compiler.tracer import Tracer
from lzapp.kernels.compiler.value_reads import ValueReadGuard


class Executable:
    """Optimises and compiles `statements`. Each `Frame` runs them in its own scratch memory."""

    def __init__(self, statements: Sequence[Statement]) -> None:
        self.statements = fuse_loops(eliminate_dead_stores(statements))
        self.scratch_offsets, self.scratch_bytes = allocate_scratch(self.statements)
        loops = [x for x in self.statements if isinstance(x, Loop)]
        self.function_addresses = dict(zip(loops, compile_loops(loops), strict=True))


class Frame:
    """Scratch memory for `executable`, and the table for `run_instructions` that refers to it.

    Args:
        executable: The compiled statements.
        row_count: The rows that each of its instructions' views holds.

    Attributes:
        table: int64 [statements, 6]. It is valid while the frame is alive.
    """

    def __init__(self, executable: Executable, row_count: int = 1) -> None:
        self.executable = executable
        self._scratch = torch.zeros(executable.scratch_bytes, dtype=torch.uint8)
        self._arguments: list[np.ndarray] = []
        self.table = np.zeros((len(executable.statements), 6), np.int64)
        for row, statement in zip(self.table, executable.statements, strict=True):
            if isinstance(statement, Loop):
                addresses = np.array(list(map(self._get_address, statement.views)), np.int64)
                self._arguments.append(addresses)
                row[:3] = CALL_LOOP, executable.function_addresses[statement], addresses.ctypes.data
            elif isinstance(statement, Instruction):
                (view,) = statement.reads + statement.writes
                row[:2] = statement.opcode, self._get_address(view)
                row[3:] = view.buffer.byte_count // row_count, *statement.bounds

    def _locate(self, view: View) -> tuple[torch.UntypedStorage, int]:
        """Return the storage of `view`, and its offset there in elements."""
        if view.buffer.tensor is not None:
            return view.buffer.tensor.untyped_storage(), view.offset
        start = self.executable.scratch_offsets[view.buffer] // view.dtype.itemsize
        return self._scratch.untyped_storage(), start + view.offset

    def _get_address(self, view: View) -> int:
        storage, offset = self._locate(view)
        return storage.data_ptr() + offset * view.dtype.itemsize

    def get_tensor(self, view: Any) -> Any:
        """Return the tensor over `view` in this frame. Any other argument is returned unchanged."""
        if not isinstance(view, View):
            return view
        return torch.empty(0, dtype=view.dtype).set_(*self._locate(view), view.shape, view.strides)


class Program:
    """A trace with static shapes, which works in place on the tensors that it was traced with.

    Consecutive loops run in one call that releases the GIL.

    Args:
        statements: The trace. The buffers of its results must be backed by tensors.
    """

    def __init__(self, statements: Sequence[Statement]) -> None:
        # Random numbers are drawn first if no TorchCall has inputs, so that the rest is one call.
        if not any(x.reads for x in statements if isinstance(x, TorchCall)):
            statements = sorted(statements, key=lambda x: not isinstance(x, TorchCall))
        self._frame = Frame(Executable(statements))
        self.statements = self._frame.executable.statements
        self._stages: list[Callable[[], None]] = []
        start = 0
        for is_call, group in itertools.groupby(self.statements, lambda x: type(x) is TorchCall):
            members: list[Any] = list(group)
            if is_call:
                self._stages += map(self._bind_call, members)
            else:
                table = self._frame.table[start : start + len(members)]
                self._stages.append(functools.partial(self._run_loops, table, members))
            start += len(members)

    @classmethod
    def from_trace(cls, tracer: Tracer, results: Sequence[Tensor]) -> "Program":
        """Return the program of a finished trace. Each run writes the tensors `results` again."""
        for tensor in results:
            tracer.add_external(tensor)
            tracer.buffers.get_buffer(tensor).tensor = tensor
        return cls(tracer.statements)

    def run(self) -> None:
        """Run the program once. An index out of range raises PyTorch's error."""
        for stage in self._stages:
            stage()

    def _run_loops(self, table: np.ndarray, statements: list[Any]) -> None:
        if status := run_instructions(table, 0, 1):
            check = statements[status - 1]
            with torch.no_grad():
                check.raise_error(self._frame.get_tensor(check.reads[0]))
            raise IndexError(f"An index is outside {range(*check.bounds)}.")

    def _bind_call(self, call: TorchCall) -> Callable[[], None]:
        get_tensor = self._frame.get_tensor
        args, kwargs = tree_map(get_tensor, call.arguments, is_leaf=lambda x: isinstance(x, View))
        outputs = list(map(get_tensor, call.writes))

        def run_call() -> None:
            with torch.no_grad():
                results = list_tensors(call.function(*args, **kwargs))
                for output, result in zip(outputs, results, strict=False):
                    output.copy_(result)

        return run_call


class BatchedProgram:
    """Machine code for an inference function, for any batch size B.

    It reads copies of the weights, since their own memory can move: pickling for another process
    moves it to shared memory. Call `refresh_weights` after they change in place.

    Args:
        function: Takes tensors [B, ...] and returns a sequence of tensors [B, ...].
        examples: Inputs, of any batch size.

    Attributes:
        input_examples: Inputs of the traced shapes and dtypes, with two rows.
        output_examples: The function's outputs for them.
        has_frozen_weights: Whether new weights need a new program.

    Raises:
        UnsupportedError: If an operator has no loop, rows depend on each other, or the function
            reads values of its inputs, draws random numbers or mutates its state.
    """

    def __init__(self, function: Callable[..., Sequence[Tensor]], examples: Sequence[Tensor]):
        with torch.inference_mode(False), torch.no_grad():
            self.input_examples = [x[[0, -1]].contiguous() for x in examples]
            tracer = Tracer(self.input_examples)
            try:
                with ValueReadGuard(tracer.try_freeze), tracer:
                    self.output_examples = function(*self.input_examples)
                for output in self.output_examples:
                    require_supported(len(output) == TRACED_ROWS, "an output has no batch axis")
                tracer.add_batch_outputs(self.output_examples)
            finally:
                tracer.restore_state()
            self.has_frozen_weights = tracer.has_frozen_weights
            self._weight_copies = tracer.external_state
            for weight, weight_copy in self._weight_copies:
                tracer.buffers.get_buffer(weight).tensor = weight_copy
            weight_statements, block_statements = split_batched(tracer.statements)
            self._executable = Executable(block_statements)
            self._weight_program = Program(weight_statements)
        self.refresh_weights()

    def refresh_weights(self) -> None:
        """Copy the weights, and recompute what depends on them alone, for all frames."""
        for weight, weight_copy in self._weight_copies:
            weight_copy.copy_(weight)
        self._weight_program.run()

    def create_frame(self) -> Frame:
        """Return scratch memory for one thread."""
        return Frame(self._executable, BLOCK_ROWS)

    def bind(self, frame: Frame, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> np.ndarray:
        """Return a table for `run_instructions` that reads `inputs` and writes `outputs`.

        The tensors must be contiguous, with the examples' dtypes and row shapes. The caller keeps
        them and `frame` alive.
        """
        table = frame.table.copy()
        table[: len(inputs), 2] = [tensor.data_ptr() for tensor in inputs]
        table[-len(outputs) :, 2] = [tensor.data_ptr() for tensor in outputs]
        return table
