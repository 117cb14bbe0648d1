"""Builds and validates the replaceable components, both the built-in ones and the user's."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lzapp.configs.class_paths import ClassPath
from lzapp.configs.model_settings import NetworkSettings
from lzapp.datamodules.spaces.spaces import ActionSpec, ObservationPart, Spaces

DRY_RUN_BATCH_SIZE = 3


@dataclass(frozen=True)
class NetworkSpec:
    """The sizes that a component must match. A constructor's `blueprint` parameter receives it."""

    spaces: Spaces
    latent: tuple[int, ...]  # of one latent state: (width,), or (channels, rows, columns)
    settings: NetworkSettings

    @property
    def actions(self) -> int:
        """The number of discrete actions, or of continuous dimensions."""
        return self.spaces.actions.count

    @property
    def policy(self) -> int:
        """The policy output size: a logit per action, or a mean and a scale per dimension."""
        return 2 * self.actions if self.spaces.actions.continuous else self.actions

    @property
    def bins(self) -> int:
        """The number of value logits."""
        return self.settings.bins

    def create_example_latent(self) -> Tensor:
        """Return a batch of latent states with both signs, so that an in-place ReLU is detected."""
        element_count = DRY_RUN_BATCH_SIZE * math.prod(self.latent)
        return torch.linspace(-1, 1, element_count).view(DRY_RUN_BATCH_SIZE, *self.latent)

    def create_zero_actions(self, *batch_shape: int) -> Tensor:
        """Return zero actions [*batch_shape], or [*batch_shape, D] if they are continuous."""
        return self.spaces.actions.create_zeros(*batch_shape)


class ComponentFactory(ClassPath):
    """Builds and validates a component that is an `nn.Module`. Errors name its setting."""

    def build_module(self, blueprint: NetworkSpec) -> nn.Module:
        """Return a new component. Raises LzappError if it cannot be built or is not a module."""
        component = self.instantiate(blueprint)
        if not isinstance(component, nn.Module):
            raise self.create_error(
                f"must make a torch.nn.Module, not {_describe_output(component)}"
            )
        return component

    @contextmanager
    def dry_run(
        self, module: nn.Module, description: str, *shared_inputs: Tensor
    ) -> Iterator[None]:
        """Run the block with `module` in eval mode and without gradients.

        Raises:
            LzappError: If the block raises or modifies `shared_inputs`. `description` describes the
                inputs in the message.
        """
        originals = [tensor.clone() for tensor in shared_inputs]
        with self.wrap_errors(f"failed on {description}"), torch.no_grad():
            module.eval()
            yield
            module.train()
        if not all(map(torch.equal, shared_inputs, originals)):
            raise self.create_error(
                "changes its input, which other components also read: "
                "avoid `+=` and `inplace=True` on it"
            )

    def require_output_shapes(self, result: object, **shapes: Sequence[Sequence[int]]) -> None:
        """Raise LzappError unless `result` has one float32 tensor for each entry of `shapes`.

        Each entry lists the allowed shapes of one output, in which -1 matches any size.
        """
        outputs = result if isinstance(result, tuple | list) and len(shapes) > 1 else [result]
        if len(outputs) == len(shapes) and all(map(_has_allowed_shape, outputs, shapes.values())):
            return
        expected = " and ".join(
            f"{name} {' or '.join(dict.fromkeys(str([*shape]) for shape in allowed))}"
            for name, allowed in shapes.items()
        )
        raise self.create_error(
            f"must return {expected.replace('-1', 'any')} in float32 for a batch of "
            f"{DRY_RUN_BATCH_SIZE}, not {_describe_output(result)}"
        )


def prepare_actions(dynamics: nn.Module, space: ActionSpec, actions: Tensor) -> Tensor:
    """Return `actions`, with any leading axes, as `dynamics` takes them: by default one-hot."""
    if (prepare := getattr(dynamics, "prepare_actions", None)) is not None:
        return prepare(actions)
    if space.continuous:
        return actions
    choices = torch.arange(space.count, device=actions.device)
    return (actions.unsqueeze(-1) == choices).float()


def sample_observation_part(
    part: ObservationPart, batch_shape: Sequence[int], generator: torch.Generator | None
) -> Tensor:
    """Return uniformly random values [*batch_shape, *part.shape] for one part of an observation."""
    uniform = torch.rand(*batch_shape, *part.shape, generator=generator)
    if part.sizes:
        starts, sizes = (torch.tensor(x).view(part.shape) for x in (part.starts, part.sizes))
        return starts + (uniform * sizes).long()
    if part.dtype == "bool":
        return uniform > 0.5
    return (uniform * part.peak).to(getattr(torch, part.dtype))


def are_capturable(*components: nn.Module) -> bool:
    """Return whether all `components` set `capturable`, and so can run in a CUDA graph.

    The flag is not inherited, since a subclass may synchronize with the host where its base class
    does not.
    """
    return all(
        ({**vars(type(component))} | vars(component)).get("capturable") for component in components
    )


def _has_allowed_shape(output: object, allowed: Sequence[Sequence[int]]) -> bool:
    return (
        isinstance(output, Tensor)
        and output.dtype == torch.float32
        and any(
            len(shape) == output.ndim
            and all(
                expected in (size, -1) for expected, size in zip(shape, output.shape, strict=True)
            )
            for shape in allowed
        )
    )


def _describe_output(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_describe_output, value))})"
    if not isinstance(value, Tensor):
        return type(value).__name__
    shape = str([*value.shape])
    return shape if value.dtype == torch.float32 else f"{shape} of {value.dtype}"
