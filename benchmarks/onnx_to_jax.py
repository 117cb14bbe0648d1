"""Runs lzapp's ONNX graphs as JAX functions, so that mctx has the same network and weights."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx

ELEMENTWISE = {
    "Abs": jnp.abs,
    "Add": jnp.add,
    "Div": jnp.divide,
    "Greater": jnp.greater,
    "GreaterOrEqual": jnp.greater_equal,
    "Identity": lambda x: x,
    "Less": jnp.less,
    "LessOrEqual": jnp.less_equal,
    "MatMul": jnp.matmul,
    "Mul": jnp.multiply,
    "Neg": jnp.negative,
    "Or": jnp.logical_or,
    "Pow": jnp.power,
    "Reciprocal": jnp.reciprocal,
    "Relu": jax.nn.relu,
    "Sigmoid": jax.nn.sigmoid,
    "Sqrt": jnp.sqrt,
    "Sub": jnp.subtract,
    "Tanh": jnp.tanh,
    "Transpose": jnp.transpose,
    "Where": jnp.where,
}


def apply_operator(operator: str, x: list[Any], options: dict[str, Any]) -> Any:
    """Apply an ONNX operator. Grids are channels last, which XLA runs faster."""
    match operator:
        case "Constant":
            return onnx.numpy_helper.to_array(options["value"])
        case "Gemm":
            return x[0] @ (x[1].T if options.get("transB") else x[1]) + x[2]
        case "Conv":
            padding = list(zip(options["pads"][:2], options["pads"][2:], strict=True))
            layout = ("NHWC", "HWIO", "NHWC")
            weight = x[1].transpose(2, 3, 1, 0)
            return jax.lax.conv_general_dilated(
                x[0], weight, options["strides"], padding, dimension_numbers=layout
            )
        case "BatchNormalization":
            gain = x[1] / np.sqrt(x[4] + options["epsilon"])
            return x[0] * gain + (x[2] - x[3] * gain)
        case "LayerNormalization":
            return jax.nn.standardize(x[0], epsilon=options["epsilon"]) * x[1] + x[2]
        case "Softmax":
            return jax.nn.softmax(x[0], options["axis"])
        case "Concat":
            return jnp.concatenate(x, options["axis"])
        case "Split":
            return jnp.split(x[0], np.cumsum(x[1])[:-1], options["axis"])
        case "Gather":
            return jnp.asarray(x[0])[x[1]]
        case "Flatten":
            return x[0].transpose(0, 3, 1, 2).reshape(len(x[0]), -1)
        case "Unsqueeze":
            return jnp.expand_dims(x[0], 1)
        case "Squeeze":
            return jnp.squeeze(x[0], int(x[1][0]))
        case "Cast":
            return x[0].astype(onnx.helper.tensor_dtype_to_np_dtype(options["to"]))
        case "ConstantOfShape":
            return np.full(x[0], onnx.numpy_helper.to_array(options["value"])[0])
        case "Shape":
            return np.array(x[0].shape, np.int64)
    return ELEMENTWISE[operator](*x)


def convert_to_jax(model: bytes) -> Callable[..., list[jax.Array]]:
    graph = onnx.load_from_string(model).graph
    weights = {entry.name: onnx.numpy_helper.to_array(entry) for entry in graph.initializer}

    def run_graph(*inputs: jax.Array) -> list[jax.Array]:
        values = weights | {entry.name: x for entry, x in zip(graph.input, inputs, strict=True)}
        for node in graph.node:
            options = {
                entry.name: onnx.helper.get_attribute_value(entry) for entry in node.attribute
            }
            results = apply_operator(node.op_type, [values[name] for name in node.input], options)
            values |= zip(node.output, results if len(node.output) > 1 else [results], strict=True)
        return [values[entry.name] for entry in graph.output]

    return run_graph
