"""Optimisation passes over a list of statements."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from lzapp.kernels.compiler.ir import Buffer, Loop, Statement, View

ALIGNMENT = 64  # bytes
# In expressions. A matmul repeats them for each cell of a tile, and a reduction in each pass.
MAX_FUSED_SIZE, MAX_REPEATED_SIZE = 150, 8


def eliminate_dead_stores(statements: Sequence[Statement]) -> list[Statement]:
    """Return `statements` without the stores to scratch buffers that nothing reads later."""
    live_buffers: set[Buffer] = set()
    live_statements = []
    for statement in reversed(statements):
        if isinstance(statement, Loop):
            stores = tuple(
                (view, value)
                for view, value in statement.stores
                if view.buffer in live_buffers or view.buffer.tensor is not None
            )
            if not stores:
                continue
            statement = dataclasses.replace(statement, stores=stores)
        live_statements.append(statement)
        live_buffers.update(view.buffer for view in statement.reads)
    return live_statements[::-1]


def fuse_loops(statements: Sequence[Statement]) -> list[Statement]:
    """Return `statements` with each loop inlined into its only reader, if that is elementwise."""
    readers, writers = defaultdict(list), defaultdict(list)
    for index, statement in enumerate(statements):
        for view in statement.reads:
            readers[view.buffer].append(index)
        for view in statement.writes:
            writers[view.buffer].append(index)
    fused = dict(enumerate(statements))
    for index, statement in enumerate(statements):
        for view in statement.reads:
            buffer = view.buffer
            if buffer.tensor is not None or not len(readers[buffer]) == len(writers[buffer]) == 1:
                continue
            (producer_index,) = writers[buffer]
            producer, consumer = fused[producer_index], fused[index]
            if not (isinstance(producer, Loop) and isinstance(consumer, Loop)):
                continue
            source_writes = (i for source in producer.reads for i in writers[source.buffer])
            has_hazard = any(producer_index < i <= index for i in source_writes)
            if not has_hazard and _can_fuse(producer, view, consumer):
                fused[index] = consumer.substitute({view: producer.stores[0][1]}, {})
                del fused[producer_index]
    return list(fused.values())


def _can_fuse(producer: Loop, view: View, consumer: Loop) -> bool:
    if producer.reduced_axes or producer.writes != [view] or (producer.matmul and consumer.matmul):
        return False
    if any(view in x.views and x.operation != "load" for x in consumer.expressions):
        return False
    if producer.matmul and consumer.stores[0][1].operation == "scatter":
        return False
    size = len(producer.expressions) + len(consumer.expressions) - 1
    if matmul := producer.matmul or consumer.matmul:
        other_views = {*producer.views, *consumer.views} - {*matmul.views}
        # Tiles overlap, so an update in place would be applied twice.
        mutates_input = {x.buffer for x in consumer.writes} & {x.buffer for x in consumer.reads}
        is_row_major = all(x.strides[1] <= 1 for x in other_views)
        is_elementwise = not (consumer.reduced_axes or mutates_input)
        return is_elementwise and is_row_major and size <= MAX_REPEATED_SIZE
    if consumer.reduced_axes:
        return len(producer.expressions) <= MAX_REPEATED_SIZE
    return size <= MAX_FUSED_SIZE


def allocate_scratch(statements: Sequence[Statement]) -> tuple[dict[Buffer, int], int]:
    """Return the byte offset of each scratch buffer, and the total byte count.

    A buffer reuses the most recently freed block of its size, which is probably still in cache.
    """
    buffer_lists = [
        dict.fromkeys(view.buffer for view in (*x.writes, *x.reads) if view.buffer.tensor is None)
        for x in statements
    ]
    last_uses = {buffer: index for index, buffers in enumerate(buffer_lists) for buffer in buffers}
    offsets: dict[Buffer, int] = {}
    free_offsets, byte_count = defaultdict[int, list[int]](list), 0
    for index, buffers in enumerate(buffer_lists):
        for buffer in buffers:
            if buffer not in offsets and free_offsets[buffer.byte_count]:
                offsets[buffer] = free_offsets[buffer.byte_count].pop()
            elif buffer not in offsets:
                offsets[buffer] = byte_count
                byte_count += buffer.byte_count + -buffer.byte_count % ALIGNMENT
        for buffer in buffers:
            if last_uses[buffer] == index:
                free_offsets[buffer.byte_count].append(offsets[buffer])
    return offsets, byte_count
