"""Builds the three ONNX models of an agent, and verifies each against PyTorch."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from lzapp.commands.export_offsets import add_offset_inputs
from lzapp.commands.export_onnx import ModelSpec, convert_to_onnx
from lzapp.datamodules.pytree import tree_concatenate
from lzapp.datamodules.spaces.sketch import compute_sketches
from lzapp.datamodules.spaces.spaces import MASK_KEY
from lzapp.errors import LzappError, require
from lzapp.kernels.compiler.errors import UnsupportedError
from lzapp.kernels.compiler.value_reads import ValueReadGuard
from lzapp.kernels.execution.fallbacks import describe_error
from lzapp.kernels.execution.onnx_backend import create_session
from lzapp.kernels.execution.verification import MismatchError, require_equivalent
from lzapp.lightning_modules.agents.muzero import MuZeroAgent
from lzapp.lightning_modules.agents.search_agent import SearchAgent
from lzapp.lightning_modules.networks.components import sample_observation_part
from lzapp.lightning_modules.networks.export_policy import (
    MEMORY_KEY,
    NEXT_MEMORY_KEY,
    GreedyPolicy,
    get_action_dtypes,
)
from lzapp.lightning_modules.networks.inference import (
    InitialInference,
    PolicyValueInference,
    RecurrentInference,
)
from lzapp.lightning_modules.networks.python_state import get_component_name
from lzapp.lightning_modules.networks.value_prefix import PrefixState

SYNTHETIC_ROWS = 5  # random observations on which each file is verified
INITIAL_FILE, RECURRENT_FILE, AGENT_FILE = "initial.onnx", "recurrent.onnx", "agent.onnx"
ONNX_FILE_NAMES = INITIAL_FILE, RECURRENT_FILE, AGENT_FILE
STATE_NAMES = "latent", *PrefixState._fields
Observations = tuple[Tensor, ...]


class ExportedModel(NamedTuple):
    """A verified model, with its path within the export and a line that describes it."""

    path: Path
    model: onnx.ModelProto
    summary: str


class ExportedInitialInference(nn.Module):
    """The module of initial.onnx: it takes no stack axis for one frame, and returns all state."""

    def __init__(self, agent: SearchAgent) -> None:
        super().__init__()
        self.spaces, self.learns_model = agent.spaces, isinstance(agent, MuZeroAgent)
        inference_class = InitialInference if self.learns_model else PolicyValueInference
        self.initial = inference_class(agent.network, is_unscaled=True)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Map the observation's parts and any memory to policy, value, any memory and state."""
        part_count = len(self.spaces.parts)
        stacks = [x if self.spaces.frame_stack > 1 else x[:, None] for x in inputs[:part_count]]
        outputs = self.initial(*compute_sketches(self.spaces, stacks), *inputs[part_count:])
        if not self.learns_model:
            return outputs
        state = RecurrentInference(self.initial.network).create_initial_state(outputs[0])
        return *outputs[1:], *state.to_tensors()


class AgentExporter:
    """Converts the networks of one agent.

    Args:
        agent: The agent, on the CPU.
        directory: Its directory within the export.
        observations: Real observations to verify on, each part [rows, frame_stack, ...].

    Raises:
        LzappError: From any method, if a model would differ from the agent's network.
    """

    def __init__(
        self, agent: SearchAgent, directory: Path, observations: Observations | None = None
    ) -> None:
        self.agent, self.directory = agent, directory
        self.generator = torch.Generator().manual_seed(0)
        spaces, network = agent.spaces, agent.network
        shape = SYNTHETIC_ROWS, spaces.frame_stack
        stacks = tuple(sample_observation_part(x, shape, self.generator) for x in spaces.parts)
        if observations:
            stacks = tree_concatenate([stacks, observations])
        features = compute_sketches(spaces, stacks)
        with _reject_value_reads(network.representation):
            latent = network.representation(features)
        with _reject_value_reads(network.prediction):
            network.prediction(latent)
        self.row_count = len(latent)
        reserved_names = (MEMORY_KEY, "last_action") if agent.memory_size else ()
        self.inputs = _avoid_names(
            {
                part.name: stack if spaces.frame_stack > 1 else stack[:, 0]
                for part, stack in zip(spaces.parts, stacks, strict=True)
            },
            reserved_names,
        )

    def convert_models(
        self, masked: bool, file_names: Sequence[str] = ONNX_FILE_NAMES
    ) -> list[ExportedModel]:
        """Return those of the models `file_names` that the agent has, once they are verified.

        With `masked`, agent.onnx takes an action mask.
        """
        specs = self._create_search_specs() | {AGENT_FILE: self._create_policy_spec(masked)}
        specs = {
            name: spec._replace(inputs=_avoid_names(spec.inputs, spec.output_names))
            for name, spec in specs.items()
            if name in file_names
        }
        for name, spec in specs.items():
            rng_state = torch.get_rng_state()
            spec.module.eval()(*spec.inputs.values())
            require(
                torch.equal(rng_state, torch.get_rng_state()),
                f"{self.directory / name} cannot be checked against PyTorch: a component draws "
                "random numbers. Let it draw only while self.training.",
            )
        results = []
        try:
            for name, model in zip(specs, convert_to_onnx(list(specs.values())), strict=True):
                results.append(_verify_model(self.directory / name, model, specs[name]))
        except LzappError:
            raise
        except Exception as error:  # ONNX Runtime's exceptions have no narrower base class
            message = f"The network cannot be written as ONNX: {describe_error(error)}"
            raise LzappError(message) from error
        for path, model, _ in results:
            if path.name == AGENT_FILE:
                _cast_outputs(model.graph, get_action_dtypes(self.agent.spaces.actions))
            if path.name != RECURRENT_FILE:
                add_offset_inputs(model.graph, self.agent.spaces.parts)
        return results

    def _create_search_specs(self) -> dict[str, ModelSpec]:
        actions, network = self.agent.spaces.actions, self.agent.network
        initial, inputs = ExportedInitialInference(self.agent), dict(self.inputs)
        names = ["policy", "value"]
        if self.agent.memory_size:
            inputs[MEMORY_KEY] = self._sample_rows(self.agent.memory_size)
            inputs["last_action"] = actions.create_zeros(self.row_count)
            names.append(NEXT_MEMORY_KEY)
        outputs = dict(zip([*names, *STATE_NAMES], initial(*inputs.values()), strict=False))
        specs = {INITIAL_FILE: ModelSpec(initial, inputs, list(outputs))}
        if not isinstance(self.agent, MuZeroAgent):
            return specs
        state = {name: outputs[name] for name in STATE_NAMES if name in outputs}
        if actions.continuous:
            action = 2 * self._sample_rows(actions.count) - 1
        else:
            action = torch.randint(actions.count, [self.row_count], generator=self.generator)
        recurrent = RecurrentInference(network, is_unscaled=True)
        with _reject_value_reads(network.dynamics):
            recurrent(action, *state.values())
        names = ["policy", "value", "reward", *(f"next_{name}" for name in state)]
        return specs | {RECURRENT_FILE: ModelSpec(recurrent, {"action": action} | state, names)}

    def _create_policy_spec(self, masked: bool) -> ModelSpec:
        actions, inputs = self.agent.spaces.actions, dict(self.inputs)
        policy, names = GreedyPolicy(self.agent.network, masked), list(get_action_dtypes(actions))
        if policy.memory_sizes:
            inputs[MEMORY_KEY] = self._sample_rows(sum(policy.memory_sizes))
            names.append(NEXT_MEMORY_KEY)
        if policy.takes_mask:
            inputs[MASK_KEY] = self._sample_rows(actions.count) > 0.5
        # Such a mask has a column for each joint action, or for each choice of each entry.
        dynamic_widths = [MASK_KEY] if policy.takes_mask and len(actions.sizes) > 1 else []
        return ModelSpec(policy, inputs, names, dynamic_widths)

    def _sample_rows(self, width: int) -> Tensor:
        return torch.rand(self.row_count, width, generator=self.generator)


def _verify_model(path: Path, model: onnx.ModelProto, spec: ModelSpec) -> ExportedModel:
    """Compare `model` with its module, on the whole batch and on a single row."""
    session = create_session(model.SerializeToString())
    input_names = [x.name for x in session.get_inputs()]
    # Values and rewards are in the environment's units, so each output is scaled to at most 1.
    outputs = spec.module(*spec.inputs.values())
    scales = [x.double().nan_to_num(0, 0, 0).abs().max().clamp_min(1e-6) for x in outputs]
    for rows in (slice(None), slice(-1, None)):
        inputs = {name: x[rows] for name, x in spec.inputs.items()}
        actual = session.run(None, {name: inputs[name].numpy() for name in input_names})
        expected = spec.module(*inputs.values())
        try:
            require_equivalent(
                [torch.from_numpy(x) / scale for x, scale in zip(actual, scales, strict=True)],
                [x / scale for x, scale in zip(expected, scales, strict=True)],
            )
        except MismatchError as error:
            raise LzappError(f"{path} would differ from PyTorch: {error}.") from error
    summary = f"({', '.join(input_names)}) -> ({', '.join(spec.output_names)})"
    return ExportedModel(path, model, summary)


def _avoid_names(inputs: dict[str, Tensor], reserved: Sequence[str]) -> dict[str, Tensor]:
    """Append `_in` to the `reserved` names, since an observation may have a key like "value"."""
    return {f"{name}_in" if name in reserved else name: x for name, x in inputs.items()}


def _cast_outputs(graph: onnx.GraphProto, dtypes: dict[str, str]) -> None:
    """Cast the first outputs to their NumPy dtypes in `dtypes`, which PyTorch may lack."""
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [f"/{name}" if name in dtypes else name for name in names]
    for output in graph.output[: len(dtypes)]:
        onnx_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtypes[output.name]))
        output.type.tensor_type.elem_type = onnx_type
        cast = onnx.helper.make_node("Cast", [f"/{output.name}"], [output.name], to=onnx_type)
        graph.node.append(cast)


@contextlib.contextmanager
def _reject_value_reads(component: nn.Module) -> Iterator[None]:
    """Raise LzappError if `component`, which the block calls, branches on a tensor's values."""
    try:
        with ValueReadGuard():
            yield
    except UnsupportedError as error:
        raise LzappError(
            f"The network cannot be written as ONNX: in {get_component_name(component)}, {error}, "
            "and the file would keep only the branch that it took. Use torch.where."
        ) from error
