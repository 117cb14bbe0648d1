"""Converts modules to ONNX models with PyTorch's exporter, which uses `torch.export`."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx
import torch
from onnxscript import ir, optimizer
from torch import Tensor, nn

OPSET = 18


class ModelSpec(NamedTuple):
    """A module to convert, which maps tensors [B, ...] to a tuple of tensors [B, ...]."""

    module: nn.Module
    inputs: dict[str, Tensor]  # an example of each, with B > 1; the model takes any B
    output_names: Sequence[str]
    dynamic_widths: Sequence[str] = ()  # the inputs whose second axis is dynamic too


class _IndependentModules(nn.ModuleList):
    """Calls each module on its own tuple of inputs."""

    def forward(self, *inputs: tuple[Tensor, ...]) -> list[tuple[Tensor, ...]]:
        return [module(*arguments) for module, arguments in zip(self, inputs, strict=True)]


def convert_to_onnx(specs: Sequence[ModelSpec]) -> list[onnx.ModelProto]:
    """Return the model of each spec, with its weights, and without the inputs that it ignores.

    The modules are exported as one graph, since each call of the exporter takes seconds to start.

    Raises:
        Exception: The cause of a failure of the exporter.
    """
    dynamic_shapes = tuple(
        tuple(
            {0: "batch", 1: "choices"} if name in spec.dynamic_widths else {0: "batch"}
            for name in spec.inputs
        )
        for spec in specs
    )
    try:
        with _silence_exporter():
            program = torch.onnx.export(
                _IndependentModules(spec.module for spec in specs).eval(),
                tuple(tuple(x.detach().clone() for x in spec.inputs.values()) for spec in specs),
                opset_version=OPSET,
                dynamic_shapes=(dynamic_shapes,),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:  # its own message is a page of general advice
        # A module that calls len() needs the exporter's strict mode, which another may not support.
        if len(specs) > 1:
            return [model for spec in specs for model in convert_to_onnx([spec])]
        raise error.__cause__ or error from None
    assert program is not None
    return [_extract_model(program.model_proto, specs, index) for index in range(len(specs))]


def _extract_model(
    combined: onnx.ModelProto, specs: Sequence[ModelSpec], index: int
) -> onnx.ModelProto:
    """Return the part of `combined` that computes `specs[index]`, with that spec's names."""
    model = ir.from_proto(combined)
    for values, names in (
        (model.graph.outputs, [spec.output_names for spec in specs]),
        (model.graph.inputs, [list(spec.inputs) for spec in specs]),
    ):
        selected = values[sum(map(len, names[:index])) :][: len(names[index])]
        for value, name in zip(selected, names[index], strict=True):
            value.name = name
        values.clear()
        values.extend(x for x in selected if x.producer() or x.uses())
        optimizer.remove_unused_nodes(model)
    ir.passes.common.NameFixPass()(model)  # an inner value may have the name of an input
    result = ir.to_proto(model)
    for entry in (result.graph, *result.graph.node):
        entry.ClearField("metadata_props")  # PyTorch's signature, and paths of this machine
    result.graph.ClearField("value_info")  # it would contradict the casts that callers add
    return result


@contextlib.contextmanager
def _silence_exporter() -> Iterator[None]:
    """Suppress its warnings and log records, and the graph that it prints on failure."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(previous_level)
