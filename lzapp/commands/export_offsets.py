"""Moves the subtraction of observation offsets into an exported model."""

from collections.abc import Sequence

import onnx

from lzapp.datamodules.spaces.observations import ObservationPart


def add_offset_inputs(graph: onnx.GraphProto, parts: Sequence[ObservationPart]) -> None:
    """Make `graph` take each part that has an offset as raw int64 or float64 values.

    Args:
        graph: Changed in place. Its input for a part is `NAME_in` if that exists, or else `NAME`.
        parts: The parts of the observation.
    """
    inputs = {entry.name: entry for entry in graph.input}
    for part in parts:
        entry = inputs.get(f"{part.name}_in", inputs.get(part.name))
        if not part.offset or entry is None:
            continue
        offset_name, difference, cast = (f"/{entry.name}/{x}" for x in ("offset", "sub", "cast"))
        for node in graph.node:
            node.input[:] = [cast if name == entry.name else name for name in node.input]
        offset = onnx.numpy_helper.from_array(part.get_offset(part.source_dtype), offset_name)
        entry.type.tensor_type.elem_type = offset.data_type
        graph.initializer.append(offset)
        make_node = onnx.helper.make_node
        graph.node.insert(0, make_node("Sub", [entry.name, offset_name], [difference]))
        graph.node.insert(1, make_node("Cast", [difference], [cast], to=onnx.TensorProto.FLOAT))
