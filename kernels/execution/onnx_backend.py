"""The inference back end for convolutions and other operators without a loop: ONNX Runtime."""

import functools
import io
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lzapp.kernels.compiler.value_reads import ValueReadGuard, get_operator_name
from lzapp.kernels.execution.runner import BoundModel, CpuBackend
from lzapp.kernels.execution.verification import Outputs

OPSET = 17
INDEX_POSITIONS = {"embedding": 0, "one_hot": 0}  # of the index among an operator's arguments
INDEX_POSITIONS |= dict.fromkeys(["gather", "index_select", "scatter", "scatter_add"], 2)
EXTRA_STATE_SUFFIX = "_extra_state"  # of the state_dict keys that hold `get_extra_state`
# Importing ONNX Runtime starts a telemetry thread, which a forked process waits for at its exit.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


class OnnxBackend(CpuBackend):
    """Traces the module once, with its weights as inputs of the graph.

    `prepare` writes the weights into the graph as constants, so that ONNX Runtime folds the
    normalisations and packs the matrices.

    Attributes:
        weight_inputs: The weights that the session reads at each call, after `reload_weights`.
    """

    backend_name = "ONNX Runtime"
    _model: Any = None

    def prepare(self, examples: Sequence[Tensor]) -> None:
        if self._model is None:
            # Two rows, since an axis of size 1 may be squeezed or broadcast away.
            examples = [x[[0, -1]] for x in examples]
            with ValueReadGuard():
                self.output_examples = super().__call__(*(x.clone() for x in examples))
            self._input_names = [f"input_{index}" for index in range(len(examples))]
            self._output_names = [f"output_{index}" for index in range(len(self.output_examples))]
            self._model = trace_onnx(self.module, examples, self._input_names, self._output_names)
        self._start_session(embed_weights(self._model, self.module), {})

    def reload_weights(self) -> None:
        """Read the weights at each call, which makes calls slower, until the next `prepare`."""
        if not self.weight_inputs:
            self._start_session(self._model.SerializeToString(), self.module.state_dict())

    def _start_session(self, model: bytes, weights: dict[str, Tensor]) -> None:
        self._session = create_session(model)
        # A trace omits the inputs that the module ignores.
        names = [x.name for x in self._session.get_inputs()]
        self._input_indices = {x: self._input_names.index(x) for x in names if x not in weights}
        self.weight_inputs = {name: weights[name] for name in names if name in weights}

    def _get_feed(self, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        return {name: inputs[i] for name, i in self._input_indices.items()} | self.weight_inputs

    def __call__(self, *inputs: Tensor) -> Outputs:
        feed = {name: tensor.numpy() for name, tensor in self._get_feed(inputs).items()}
        return tuple(map(torch.from_numpy, self._session.run(self._output_names, feed)))

    def bind_buffers(self, inputs: Sequence[Tensor], outputs: Outputs) -> BoundModel:
        binding = self._session.io_binding()
        for bind, tensors in (
            (binding.bind_input, self._get_feed(inputs)),
            (binding.bind_output, dict(zip(self._output_names, outputs, strict=True))),
        ):
            for name, tensor in tensors.items():
                bind(name, "cpu", 0, tensor.numpy().dtype, tensor.shape, tensor.data_ptr())
        run = functools.partial(self._session.run_with_iobinding, binding)
        return BoundModel(run, inputs, outputs)


class _StrictIndices(TorchFunctionMode):
    """Makes a trace reject the indices that PyTorch rejects.

    ONNX's Gather and Scatter operators wrap a negative index, and its OneHot gives zeros.
    """

    def __torch_function__(
        self, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs, name = list(args), dict(kwargs or {}), get_operator_name(function).rstrip("_")
        if name in INDEX_POSITIONS:
            keyword = "tensor" if name == "one_hot" else "index"
            position = 1 if function is torch.embedding else INDEX_POSITIONS[name]
            container: Any = kwargs if keyword in kwargs else args
            key = keyword if keyword in kwargs else position
            index = container[key].masked_fill(container[key] < 0, torch.iinfo(torch.int32).max)
            class_count = args[1] if args[1:] else kwargs.get("num_classes", -1)
            if name == "one_hot" and class_count > 0:
                index = torch.arange(class_count)[index]
            container[key] = index
        return function(*args, **kwargs)


def _drop_extra_state(_module: nn.Module, state_dict: dict[str, Any], *_: Any) -> None:
    for key in [key for key in state_dict if key.endswith(EXTRA_STATE_SUFFIX)]:
        del state_dict[key]


def trace_onnx(
    module: nn.Module, examples: Sequence[Tensor], input_names: list[str], output_names: list[str]
) -> Any:
    """Return an `onnx.ModelProto` of `module` with a dynamic batch axis and its weights as inputs.

    This uses the TorchScript exporter. It takes 50 ms, where its successor, which `lzapp export`
    uses, would add seconds to each `lzapp.load`.
    """
    import onnx

    def disable_log(*_: Any) -> None:
        # The exporter enables its log as it starts, and would print the whole graph on failure.
        torch._C._jit_set_onnx_log_enabled(False)

    file = io.BytesIO()
    with (
        module.register_forward_pre_hook(disable_log),
        module.register_state_dict_post_hook(_drop_extra_state),  # the exporter needs tensors
        _StrictIndices(),
        warnings.catch_warnings(action="ignore"),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        torch.onnx.export(
            module,
            tuple(example.clone() for example in examples),
            file,  # type: ignore[arg-type]
            dynamo=False,
            export_params=False,
            keep_initializers_as_inputs=True,  # or weights that are equal now would be merged
            do_constant_folding=False,
            opset_version=OPSET,
            input_names=input_names,
            output_names=output_names,
            dynamic_axes={name: {0: "batch"} for name in input_names + output_names},
        )
    return onnx.load_from_string(file.getvalue())


def embed_weights(traced_model: Any, module: nn.Module) -> bytes:
    """Serialise a result of `trace_onnx`, with the current weights of `module` as constants."""
    import onnx

    model, weights = onnx.ModelProto(), module.state_dict()
    model.CopyFrom(traced_model)
    for graph_input in [x for x in model.graph.input if x.name in weights]:
        array = weights[graph_input.name].cpu().numpy()
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, graph_input.name))
        model.graph.input.remove(graph_input)
    return model.SerializeToString()


def create_session(model: bytes) -> Any:
    """Return a single-threaded `onnxruntime.InferenceSession` of the serialised `model`."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # callers split the rows among threads instead
    options.log_severity_level = 4  # errors are also raised
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
