"""The container of one learner's networks, and their training unroll.

B rows, K unroll steps, A actions, D action dimensions, C chance codes.
"""

import copy
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from lzapp.configs.model_settings import ModelSettings, NetworkSettings
from lzapp.datamodules.replay.sequences import SequenceBatch
from lzapp.datamodules.spaces.sketch import get_sketch_spaces
from lzapp.datamodules.spaces.spaces import Spaces
from lzapp.kernels.compiler.buffers import list_tensors
from lzapp.lightning_modules.networks.chance_model import ChanceModel
from lzapp.lightning_modules.networks.component_guard import ComponentGuards
from lzapp.lightning_modules.networks.components import (
    DRY_RUN_BATCH_SIZE,
    ComponentFactory,
    NetworkSpec,
    prepare_actions,
)
from lzapp.lightning_modules.networks.dynamics import GridDynamics, VectorDynamics
from lzapp.lightning_modules.networks.images import Augmentation
from lzapp.lightning_modules.networks.interfaces import (
    DynamicsComponent,
    DynamicsModule,
    PredictionComponent,
    PredictionModule,
    RepresentationComponent,
    RepresentationModule,
    SupportPenalty,
)
from lzapp.lightning_modules.networks.prediction import Prediction
from lzapp.lightning_modules.networks.representation import CustomRepresentation, Representation
from lzapp.lightning_modules.networks.rnn import GatedLinearRNN
from lzapp.lightning_modules.networks.stochasticity import StochasticityEstimator
from lzapp.lightning_modules.networks.supports import SinhTwoHot, SqrtTwoHot, TwoHotSupport
from lzapp.lightning_modules.networks.value_prefix import ValuePrefix


class AfterstateOutputs(NamedTuple):
    """The predictions at the afterstates of an unroll with chance codes."""

    value: Tensor  # [K, B, bins]
    code_logits: Tensor  # [K, B, C]
    code: Tensor  # [K, B], the code assigned to each step


class UnrollOutput(NamedTuple):
    """The latent states and head outputs of a training unroll."""

    latent: Tensor  # [K + 1, B, ...]
    policy: Tensor  # [K + 1, B, A], or [K + 1, B, 2D] for continuous actions
    value: Tensor  # [K + 1, B, bins]
    prefix: Tensor  # [K, B, bins]
    target_latent: Tensor | None = None  # [K, B, ...], with memory or codes: observed states
    afterstates: AfterstateOutputs | None = None  # with codes


class Network(nn.Module):
    """The representation, dynamics and prediction networks of one learner, with their heads.

    Raises:
        LzappError: If a component is invalid.
    """

    def __init__(self, spaces: Spaces, settings: ModelSettings) -> None:
        super().__init__()
        sizes = settings.network
        self.env_spaces = spaces
        self.spaces = get_sketch_spaces(spaces)
        self.learns_model = settings.learns_model
        self.discount = settings.search.discount  # in training; a loaded agent may override it
        self.uses_q_gradient = self.spaces.actions.continuous and settings.loss.uses_q_gradient
        self.representation = _build_representation(self.spaces, sizes)
        blueprint = NetworkSpec(self.spaces, self.representation.latent_shape, sizes)
        self.prediction = _build_prediction(blueprint)
        self.value_support = _create_support(sizes)
        self.value_support.horizon = settings.search.effective_horizon
        if self.learns_model:
            self.dynamics, feature_shape = _build_dynamics(blueprint)
            self.prefix = ValuePrefix(feature_shape, sizes)
            self.prefix_support = _create_support(sizes)
            self.stochasticity = StochasticityEstimator()
        self.memory = GatedLinearRNN(self.spaces.actions, sizes) if sizes.memory else None
        self.chance_model = ChanceModel(blueprint) if sizes.codes else None
        self.component_guards = ComponentGuards(blueprint, bool(settings.subclass))
        self.component_guards.check_initial_state(
            self,
            representation=lambda: _build_representation(self.spaces, sizes),
            prediction=lambda: _build_prediction(blueprint),
            dynamics=lambda: _build_dynamics(blueprint)[0],
        )

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Return the state_dict, through which every copy and checkpoint gets the network.

        Raises:
            LzappError: If it does not determine the output of a user's component.
        """
        if self.component_guards:
            self.component_guards.require_reproducible(self)
        return super().state_dict(*args, **kwargs)

    def create_frozen_copy(self) -> "Network":
        """Return a copy in eval mode, without gradients. Raises as `state_dict` does."""
        if self.component_guards:
            self.component_guards.require_reproducible(self)
            self.component_guards.has_final_layers = True
            if self.component_guards.initial_error:
                warnings.warn(self.component_guards.initial_error, stacklevel=1)
        # deepcopy refuses the activations that a component has stored as attributes.
        tensors = list_tensors(*map(vars, self.modules()))
        detached = {id(x): x.detach() for x in tensors if not x.is_leaf}
        return copy.deepcopy(self, detached).eval().requires_grad_(False)

    def get_behavior_model(self) -> SupportPenalty | None:
        """Return the auxiliary model of `model.loss.behaviour`, if that loss is enabled."""
        return getattr(self, "behaviour", None)

    def prepare_actions(self, actions: Tensor) -> Tensor:
        """Return `actions`, with any leading axes, as the dynamics take them: by default
        one-hot.
        """
        return prepare_actions(self.dynamics, self.spaces.actions, actions)

    def forward(
        self,
        observation: Sequence[Tensor],
        actions: Tensor,
        augmentation: Augmentation | None = None,
        sequences: SequenceBatch | None = None,
        target_latent: Tensor | None = None,
    ) -> UnrollOutput:
        """Unroll the model. Only the dynamics run in a loop; each head runs once on all steps.

        Args:
            observation: The root observation's parts, each [B, frame_stack, ...].
            actions: [K, B], or [K, B, D].
            augmentation: Applied to the images of `observation`.
            sequences: With memory, the sequences that contain the samples. By default each
                observation starts an episode.
            target_latent: The observed latent states [K, B, ...], which select the chance codes.
                With memory they are computed here. Without them the most probable codes are used.
        """
        if self.memory is None:
            root_latent = self.representation(observation, augmentation)
        else:
            sequences = sequences or self.memory.create_initial_sequence(observation)
            root_latent, target_latent = self.memory.compute_training_latents(
                self.representation, sequences, augmentation, len(actions)
            )
        latents = [root_latent]
        features = []
        afterstates = []
        codes = []
        # With K = 0 the network may have no dynamics.
        prepared_actions = self.prepare_actions(actions) if len(actions) else actions
        for step, action in enumerate(prepared_actions):
            latent, step_features = self.dynamics(latents[-1], action)
            if self.chance_model:
                afterstates.append(latent)
                codes.append(
                    self.chance_model.select_codes(
                        latent, None if target_latent is None else target_latent[step]
                    )
                )
                latent = self.chance_model(latent, codes[-1])
            # As in MuZero, scale the gradient by 0.5 at each predicted state.
            latents.append(latent.lerp(latent.detach(), 0.5))
            features.append(step_features)
        flat = torch.cat(latents)
        shape = (len(latents), len(latents[0]))
        policy, value, afterstate_outputs = self._apply_heads(flat, afterstates, codes)
        if features:
            prefix = self.prefix(torch.cat(features).unflatten(0, actions.shape[:2]))
        else:
            prefix = value.new_empty(0, *value.shape)
        flat, policy, value = (output.unflatten(0, shape) for output in (flat, policy, value))
        return UnrollOutput(flat, policy, value, prefix, target_latent, afterstate_outputs)

    def _apply_heads(
        self, states: Tensor, afterstates: list[Tensor], codes: list[Tensor]
    ) -> tuple[Tensor, Tensor, AfterstateOutputs | None]:
        """Run states and afterstates in one batch, so that batch norm treats them as search
        does.
        """
        if not (self.chance_model and codes):
            policy, value = self.prediction(states)
            return policy, value, None
        flat = torch.cat(afterstates)
        code = torch.stack(codes)
        count = len(states)
        policy, value = self.prediction(torch.cat([states, flat]))
        afterstate_value, code_logits = (
            x.unflatten(0, code.shape) for x in (value[count:], self.chance_model.prior_head(flat))
        )
        return policy[:count], value[:count], AfterstateOutputs(afterstate_value, code_logits, code)


def _build_representation(spaces: Spaces, settings: NetworkSettings) -> RepresentationModule:
    build: Callable[[Spaces, NetworkSettings], RepresentationComponent] = Representation
    if settings.encoder:
        build = CustomRepresentation
    return cast(RepresentationModule, build(spaces, settings))


def _build_prediction(blueprint: NetworkSpec) -> PredictionModule:
    settings = blueprint.settings
    default: Callable[[NetworkSpec], PredictionComponent] = Prediction
    factory = ComponentFactory(
        "model.network.prediction", settings.prediction or default, settings.prediction_kwargs
    )
    prediction = cast(PredictionModule, factory.build_module(blueprint))
    latent = blueprint.create_example_latent()
    with factory.dry_run(prediction, f"latent states {[*latent.shape]}", latent):
        factory.require_output_shapes(
            prediction(latent),
            policy=[(DRY_RUN_BATCH_SIZE, blueprint.policy)],
            value=[(DRY_RUN_BATCH_SIZE, blueprint.bins)],
        )
    return prediction


def _build_dynamics(blueprint: NetworkSpec) -> tuple[DynamicsModule, torch.Size]:
    """Return the dynamics, and the shape of one row of their reward features."""
    settings = blueprint.settings
    default: Callable[[NetworkSpec], DynamicsComponent] = VectorDynamics
    if settings.spatial:
        default = GridDynamics
    factory = ComponentFactory(
        "model.network.dynamics", settings.dynamics or default, settings.dynamics_kwargs
    )
    dynamics = cast(DynamicsModule, factory.build_module(blueprint))
    latent = blueprint.create_example_latent()
    description = f"latent states {[*latent.shape]} and actions {[len(latent), blueprint.actions]}"
    with factory.dry_run(dynamics, description, latent):
        actions = blueprint.create_zero_actions(1, DRY_RUN_BATCH_SIZE)
        if not blueprint.spaces.actions.continuous:
            actions[0, -1] = blueprint.actions - 1  # fails if an embedding table is too small
        (action,) = prepare_actions(dynamics, blueprint.spaces.actions, actions)
        outputs = dynamics(latent, action)
        features = [(DRY_RUN_BATCH_SIZE, -1), (DRY_RUN_BATCH_SIZE, -1, -1, -1)]
        factory.require_output_shapes(outputs, latent=[latent.shape], features=features)
    return dynamics, outputs[1].shape[1:]


def _create_support(settings: NetworkSettings) -> TwoHotSupport:
    if settings.spacing:
        return SinhTwoHot(settings.bins, settings.spacing, settings.min_return)
    return SqrtTwoHot(settings.bins, settings.curvature, settings.min_return)
