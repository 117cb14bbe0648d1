"""Refuses a user's component whose output is not determined by its input and its state_dict.

The actor, a loaded agent and an export receive only the state_dict, so with any other state they
would compute a different function than the learner.
"""

import copy
import io
import operator
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from lzapp.datamodules.envs.rng import fork_global_rng
from lzapp.errors import LzappError
from lzapp.kernels.execution.onnx_backend import EXTRA_STATE_SUFFIX
from lzapp.lightning_modules.networks.components import (
    NetworkSpec,
    prepare_actions,
    sample_observation_part,
)
from lzapp.lightning_modules.networks.python_state import (
    PythonState,
    get_component_name,
    has_user_code,
)

TOLERANCE = 1e-5  # relative to the largest magnitude of an output
PARAMETER_NOISE = 0.1
MAX_REPORTED_PATHS = 3
EXAMPLE_ROWS = 8
CPU = torch.device("cpu")
COMPONENT_SETTINGS = {
    "representation": "encoder",
    "dynamics": "dynamics",
    "prediction": "prediction",
}
ForwardFunction = Callable[..., Any]  # (component, *inputs) -> outputs


class ComponentGuard:
    """Compares a component with its initial version after that has loaded its state_dict.

    Attributes may change as long as the output in eval mode does not depend on them.

    Args:
        name: The component's attribute in the network, which prefixes the paths in errors.
        component: The component as it was built.
        forward: Runs a component on one entry of `examples`.
        examples: Tuples of inputs on the CPU.

    Raises:
        LzappError: If a call in eval mode changes the output of the next one, or if a checkpoint
            cannot store the component's extra state.
    """

    def __init__(
        self, name: str, component: nn.Module, forward: ForwardFunction, examples: Sequence[Any]
    ) -> None:
        self.name = name
        self.component = component
        self.layers = list(component.modules())
        self._forward = forward
        self._examples = examples
        self._require_storable_extra_state()
        self._reference = copy.deepcopy(component).cpu()
        generator = torch.Generator().manual_seed(0)
        for parameter in self._reference.parameters():  # zero weights would hide a difference
            if parameter.is_floating_point() and not nn.parameter.is_lazy(parameter):
                parameter.data += PARAMETER_NOISE * torch.randn(
                    parameter.shape, generator=generator
                )
        self._initial_outputs = self._compute_stateless_outputs(copy.deepcopy(self._reference))
        self._initial_state = self._get_state(component)

    def require_rebuildable(self, build: Callable[[], nn.Module]) -> None:
        """Check that a second instance from `build` and a copy agree, given one state_dict.

        A loaded agent is such an instance, and the actor is such a copy.

        Raises:
            LzappError: If the constructor creates random values that are not in the state_dict,
                or if a closure binds copies to the original's layers.
        """
        with fork_global_rng("rebuild component"):
            rebuilt = build()
        if set(rebuilt.parameters()) & set(self.component.parameters()):
            rebuilt = copy.deepcopy(rebuilt)  # loading must not overwrite shared weights
        try:
            rebuilt.load_state_dict(copy.deepcopy(self._reference.state_dict()))
        except RuntimeError as error:
            cause = " ".join(str(error).split()).rstrip(".")
            raise self._create_error(f"cannot load its state_dict: {cause}") from error
        state = self._get_state(rebuilt)
        if not _are_close(self._compute_outputs(rebuilt.cpu()), self._initial_outputs):
            paths = state.find_differences(self._initial_state) or state.untracked or [self.name]
            raise self._create_error(
                f"computes its output from {_join_paths(paths)}, which its state_dict does not "
                "restore, so the actor or a loaded agent would differ from the learner: use "
                "register_buffer for tensors, nn.ModuleList for layers, and methods for closures"
            )

    def require_reproducible(self, device: torch.device) -> None:
        """Check the component, which is on `device`. It runs only if a Python value has changed.

        Raises:
            LzappError: If the output in eval mode depends on a changed value. It names the value.
        """
        state = self._get_state(self.component)
        if not (changed := state.find_differences(self._initial_state)):
            return
        self._require_storable_extra_state()
        restored = copy.deepcopy(self._reference)
        # Globals and class attributes change the reference too.
        if _are_close(self._compute_outputs(copy.deepcopy(restored)), self._initial_outputs):
            restored.load_state_dict(copy.deepcopy(self.component.state_dict()), strict=False)
            unrestored = set(state.find_differences(self._get_state(restored)))
            changed = [path for path in changed if path in unrestored] or changed
            expected = self._compute_stateless_outputs(restored.to(device), device)
            if _are_close(self._compute_outputs(self.component, device), expected):
                return
        raise self._create_error(
            f"computes its output from {_join_paths(changed)}, which changed but is not in its "
            "state_dict, so the actor and a loaded agent would differ from the learner: store it "
            "with register_buffer or get_extra_state"
        )

    def _get_state(self, component: nn.Module) -> PythonState:
        return PythonState(component, self.name)

    def _compute_outputs(self, component: nn.Module, device: torch.device = CPU) -> list[Tensor]:
        """Return the outputs for all examples in eval mode, with fixed seeds."""
        modes = {layer: layer.training for layer in component.modules()}
        cuda_devices = [device] if device.type == "cuda" else []
        outputs: list[Tensor] = []
        with torch.random.fork_rng(cuda_devices), fork_global_rng("component"), torch.no_grad():
            for cuda_device in cuda_devices:
                torch.cuda.default_generators[cuda_device.index].manual_seed(0)
            component.eval()
            for example in tree_map_only(Tensor, lambda x: x.to(device, copy=True), self._examples):
                try:
                    outputs += [x.clone() for x in tree_leaves(self._forward(component, *example))]
                except Exception:  # a synthetic input may be outside the component's domain
                    outputs.append(torch.zeros(0))
        for layer, mode in modes.items():
            layer.training = mode
        return outputs

    def _compute_stateless_outputs(
        self, component: nn.Module, device: torch.device = CPU
    ) -> list[Tensor]:
        """Return `_compute_outputs`. Raises LzappError if a first run changes a second's result."""
        state = self._get_state(component)
        buffers = copy.deepcopy(dict(component.named_buffers()))
        first = self._compute_outputs(component, device)
        second = self._compute_outputs(component, device)
        changed = self._get_state(component).find_differences(state)
        changed += [
            name
            for name, buffer in component.named_buffers()
            if name not in buffers or not torch.equal(buffer, buffers[name])
        ]
        if changed and not _are_close(first, second):
            raise self._create_error(
                f"changes {_join_paths(changed)} in eval mode, and its output with it, so each "
                "copy would compute another function: change it only while self.training"
            )
        return first

    def _require_storable_extra_state(self) -> None:
        for key, value in self.component.state_dict().items():
            if key.endswith(EXTRA_STATE_SUFFIX):
                try:
                    torch.save(value, file := io.BytesIO())
                    torch.load(io.BytesIO(file.getvalue()), weights_only=True)
                except (pickle.PickleError, TypeError, AttributeError) as error:
                    raise self._create_error(
                        f"has a {key} that a checkpoint cannot store: get_extra_state must return "
                        "only tensors, Python numbers, strings, lists, tuples and dicts"
                    ) from error

    def _create_error(self, message: str) -> LzappError:
        return LzappError(f"{get_component_name(self.component)} {message}.")


class ComponentGuards:
    """The guards of a network's encoder, dynamics and prediction, where they are the user's.

    Args:
        blueprint: The sizes of the components' inputs.
        has_subclass: Whether a subclass of the LightningModule may still change their layers.

    Attributes:
        initial_error: Why a component failed `check_initial_state`, or "". It prevents a new run.
            A stored run predates the check, and still opens.
    """

    def __init__(self, blueprint: NetworkSpec, has_subclass: bool) -> None:
        self.blueprint = blueprint
        self.has_subclass = has_subclass
        self.has_final_layers = False  # true once an agent has copied the network
        self.initial_error = ""
        self._guards: dict[str, ComponentGuard] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the network only receives state_dicts

    @torch.inference_mode(False)
    def require_reproducible(self, network: Any) -> None:
        """Check each component of `network`, and create the guards of new components.

        Raises:
            LzappError: As `ComponentGuard` does.
        """
        if self.initial_error:
            return
        for name, setting in COMPONENT_SETTINGS.items():
            component: Any = getattr(network, name, None)
            guard = self._guards.get(name)
            if guard and not self.has_final_layers:
                is_replaced = guard.component is not component
                if is_replaced or (self.has_subclass and guard.layers != list(component.modules())):
                    guard = None
            if guard:
                guard.component = component
                guard.require_reproducible(network.value_support.scale.device)
            elif component is not None and (
                getattr(self.blueprint.settings, setting) or has_user_code(component)
            ):
                self._guards[name] = ComponentGuard(name, component, *self._create_examples(name))

    @torch.inference_mode(False)
    def check_initial_state(self, network: Any, **builders: Callable[[], nn.Module]) -> None:
        """Run all checks on the new `network`, with a builder for each component's name."""
        try:
            self.require_reproducible(network)
            for name, guard in self._guards.items():
                guard.require_rebuildable(builders[name])
        except LzappError as error:
            self.initial_error = str(error)

    def _create_examples(self, name: str) -> tuple[ForwardFunction, list[Any]]:
        blueprint = self.blueprint
        generator = torch.Generator().manual_seed(0)
        spaces = blueprint.spaces
        if name == "representation":
            shape = [EXAMPLE_ROWS, spaces.frame_stack]
            parts = [sample_observation_part(part, shape, generator) for part in spaces.parts]
            scaled = [
                [offset + scale * x if x.is_floating_point() else x for x in parts]
                # The dry run has shown that zeros are in the encoder's domain.
                for offset, scale in ((0, 1), (-3, 6), (0, 255), (0, 0))
            ]
            return operator.call, [(observation,) for observation in scaled]
        latents = [
            scale * torch.randn(EXAMPLE_ROWS, *blueprint.latent, generator=generator)
            for scale in (1, 4)
        ]
        if name == "prediction":
            return operator.call, [(latent,) for latent in latents]
        actions = torch.arange(EXAMPLE_ROWS) % blueprint.actions
        if spaces.actions.continuous:
            actions = 2 * torch.rand(EXAMPLE_ROWS, blueprint.actions, generator=generator) - 1

        def step(dynamics: nn.Module, latent: Tensor, action: Tensor) -> Any:
            return dynamics(latent, prepare_actions(dynamics, spaces.actions, action[None])[0])

        return step, [(latent, actions) for latent in latents]


def copy_extra_state(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Return `state_dict` with copies of its extra state, which a module may keep by reference."""
    result: Any = copy.copy(state_dict)  # keeps the modules' versions, which are an attribute
    for key in state_dict:
        if key.endswith(EXTRA_STATE_SUFFIX):
            result[key] = copy.deepcopy(state_dict[key])
    return result


def _join_paths(paths: Sequence[str]) -> str:
    return ", ".join(paths[:MAX_REPORTED_PATHS]) + (", ..." if paths[MAX_REPORTED_PATHS:] else "")


def _are_close(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    if [x.shape for x in actual] != [x.shape for x in expected]:
        return False
    for first, second in zip(actual, expected, strict=True):
        scale = float(second.nan_to_num(0, 0, 0).abs().max()) if second.numel() else 0.0
        if not torch.allclose(first.float(), second.float(), 0, TOLERANCE * scale, equal_nan=True):
            return False
    return True
