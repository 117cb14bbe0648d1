"""The built-in auxiliary losses, and the construction of all of them. B samples, K unroll steps."""

import math
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from lzapp.configs.model_settings import ModelSettings
from lzapp.datamodules.replay.buffer import Batch
from lzapp.errors import require
from lzapp.lightning_modules.losses.behavior import BehaviorModel
from lzapp.lightning_modules.losses.inputs import AuxiliaryLoss, LossInputs
from lzapp.lightning_modules.losses.targets import compute_targets
from lzapp.lightning_modules.networks.components import (
    DRY_RUN_BATCH_SIZE,
    ComponentFactory,
    NetworkSpec,
)
from lzapp.lightning_modules.networks.images import to_image_planes
from lzapp.lightning_modules.networks.layers import create_dense_layer, create_zero_linear
from lzapp.lightning_modules.networks.network import Network
from lzapp.lightning_modules.networks.representation import (
    Representation,
    VectorPreprocessor,
    create_zero_observation,
)

DIAGNOSTIC_NAMES = ("leak", "perplexity")  # logged beside the losses
# a lower bound, so that the model can improve at a rollout weight of 0
MIN_CONSISTENCY_FACTOR = 0.05
EMPTY_CELL_LOGIT = -3.0  # most cells of a boolean image are empty
MAX_SQUARED_ERROR = 4.0  # in variances; keeps one outlier from dominating its batch


class ConsistencyLoss(nn.Module):
    """SimSiam's loss [K, B] between predicted latent states and those of the observations."""

    capturable = True

    def __init__(self, blueprint: NetworkSpec) -> None:
        super().__init__()
        self.projector = nn.Sequential(nn.Flatten())
        self.predictor = nn.Sequential()
        if width := blueprint.settings.projection_width:
            self.projector.extend(
                [
                    create_dense_layer(math.prod(blueprint.latent), width, True),
                    create_dense_layer(width, width, True),
                ]
            )
            self.projector.extend([nn.Linear(width, width), nn.BatchNorm1d(width)])
            self.predictor.extend(
                [create_dense_layer(width, width // 4, True), nn.Linear(width // 4, width)]
            )

    def forward(self, inputs: LossInputs) -> Tensor:
        predicted = inputs.unrolled.latent[1:]
        target = inputs.real_latents()
        distance = self.compute_distance(predicted.flatten(0, 1), target.flatten(0, 1))
        distance = distance.view(len(target), -1)
        if inputs.network.chance_model:
            return distance
        # In a stochastic environment, the value of the mean next state is not the mean value.
        return distance * inputs.targets.rollout_weight.clamp_min(MIN_CONSISTENCY_FACTOR)

    def compute_distance(self, predicted: Tensor, target_latent: Tensor) -> Tensor:
        """Return the cosine distance between the projections of each row."""
        with torch.no_grad():
            target = functional.normalize(self.projector(target_latent).float(), eps=1e-5)
        prediction = self.predictor(self.projector(predicted)).float()
        return 1 - (prediction * target).sum(1) / prediction.norm(dim=1).clamp_min(1e-5)


class MotionLoss(nn.Module):
    """Predicts the largest change between frames in each row and column of the images.

    It teaches a small encoder the positions of objects long before rewards do, at a fraction of the
    cost of reconstructing frames. The loss is [K + 1, B].
    """

    capturable = True

    def __init__(self, blueprint: NetworkSpec) -> None:
        super().__init__()
        spaces = blueprint.spaces
        hidden = blueprint.settings.hidden
        self.image_parts = {i: part for i, part in enumerate(spaces.parts) if part.kind == "image"}
        self.frame_count = spaces.frame_stack
        require(
            self.image_parts and self.frame_count > 1,
            "model.loss.motion needs images, and a data.frame_stack of at least 2.",
        )
        line_count = sum(sum(part.sides) for part in self.image_parts.values())
        self.head = nn.Sequential(
            nn.Flatten(),
            create_dense_layer(math.prod(blueprint.latent), hidden),
            create_zero_linear(hidden, line_count),
        )

    def forward(self, inputs: LossInputs) -> Tensor:
        latent = inputs.unrolled.latent
        changes = []
        for index, part in self.image_parts.items():
            frames = inputs.batch.frames[index][:, self.frame_count - 2 :]
            frames = to_image_planes(part, frames.byte() if part.dtype == "bool" else frames)
            frames = frames.unflatten(1, (len(latent) + 1, -1))  # [B, K + 2, C, H, W]
            previous, current = frames[:, :-1], frames[:, 1:]
            change = previous.maximum(current) - previous.minimum(current)  # uint8 is unsigned
            changes += [change.amax(axis).amax(2) / part.peak for axis in (3, 4)]
        prediction = self.head(latent.flatten(0, 1)).unflatten(0, latent.shape[:2])
        return (prediction - torch.cat(changes, 2).transpose(0, 1)).square().sum(2)


class ReconstructionLoss(nn.Module):
    """Predicts the observation from each latent state of the unroll. The loss is [K + 1, B].

    Rewards alone carry little information about the effects of actions, and a consistency loss is
    also minimized by nearly constant latent states.
    """

    capturable = True

    def __init__(self, blueprint: NetworkSpec) -> None:
        super().__init__()
        spaces = blueprint.spaces
        require(
            not blueprint.settings.encoder
            and all(part.kind != "image" or part.dtype == "bool" for part in spaces.parts),
            "model.loss.observation needs lzapp's encoder, and no images but boolean ones.",
        )
        self.heads = nn.ModuleList()
        for part, frames in zip(spaces.parts, create_zero_observation(spaces, 1), strict=True):
            if part.kind == "image":
                size = frames.numel()
            else:
                size = VectorPreprocessor(part, spaces.frame_stack).output_size
            self.heads.append(create_zero_linear(math.prod(blueprint.latent), size))

    def forward(self, inputs: LossInputs) -> Tensor:
        latent = inputs.unrolled.latent
        losses = []
        part_encoders = cast(Representation, inputs.network.representation).part_encoders
        for head, part_encoder, observation in zip(
            self.heads, part_encoders, inputs.observations(), strict=True
        ):
            prediction = head(latent.flatten(0, 1).flatten(1)).float()
            observation = observation.flatten(0, 1)
            if isinstance(part_encoder, VectorPreprocessor):
                loss = (prediction - part_encoder(observation)).square().mean(1)
                losses.append(loss / (1 + loss.detach() / MAX_SQUARED_ERROR))
            else:
                logits = prediction + EMPTY_CELL_LOGIT
                losses.append(
                    (functional.softplus(logits) - logits * observation.flatten(1)).mean(1)
                )
        return torch.stack(losses).sum(0).view(len(latent), -1)


class OwnershipLoss(nn.Module):
    """KataGo's ownership loss for any board: predicts the positive cells of the final position.

    It is a denser signal than the game's result. The loss [K + 1, B] is 0 except at the root.
    """

    capturable = True

    def __init__(self, blueprint: NetworkSpec) -> None:
        super().__init__()
        board = blueprint.spaces.parts[0].shape
        latent = blueprint.latent
        require(
            blueprint.spaces.is_game and len(board) == 3, "model.loss.ending needs a board game."
        )
        # The final position may be in either player's perspective, so each has separate outputs.
        self.head: nn.Module = (
            nn.Conv2d(latent[0], 2 * board[0], 1)
            if len(latent) > 1
            else nn.Linear(latent[0], 2 * math.prod(board))
        )

    def forward(self, inputs: LossInputs) -> Tensor:
        batch = inputs.batch
        latent = inputs.unrolled.latent
        assert batch.last_frame is not None
        views = self.head(latent[0]).float().chunk(2, 1)
        prediction, opponent_prediction = (view.reshape(batch.last_frame.shape) for view in views)
        if batch.player_sign is not None:
            prediction = prediction.where(
                batch.player_sign.prod(1).view(-1, 1, 1, 1) > 0, opponent_prediction
            )
        loss = functional.softplus(prediction) - prediction * (batch.last_frame > 0)
        return functional.pad(loss.sum(1).mean((1, 2))[None], (0, 0, 0, len(latent) - 1))


def add_auxiliary_losses(network: Network, settings: ModelSettings) -> tuple[str, ...]:
    """Build the auxiliary losses that have a nonzero weight, and return their names.

    Each becomes the submodule of `network` with that name, and so is trained, saved and captured
    with it.

    Raises:
        LzappError: If a loss has an invalid name, does not suit the spaces, or fails its dry run.
    """
    loss = settings.loss
    blueprint = NetworkSpec(network.spaces, network.representation.latent_shape, settings.network)
    built_in: dict[str, Callable[[NetworkSpec], AuxiliaryLoss]] = {}
    if settings.learns_model:
        built_in = {"consistency": ConsistencyLoss, "behaviour": BehaviorModel}
    built_in |= {"motion": MotionLoss, "observation": ReconstructionLoss, "ending": OwnershipLoss}
    factories = {
        name: ComponentFactory(f"model.loss.{name}", loss_class, {})
        for name, loss_class in built_in.items()
    }
    for name, path in sorted(loss.extra.items()):  # the optimizer's state is stored by position
        require(
            name.isidentifier()
            and not (hasattr(loss, name) or hasattr(network, name) or name in DIAGNOSTIC_NAMES),
            f"model.loss.extra.{name} needs another name: a Python identifier that is not in use.",
        )
        factories[name] = ComponentFactory(
            f"model.loss.extra.{name}", path, loss.extra_kwargs.get(name, {})
        )
    factories = {name: factory for name, factory in factories.items() if loss.get_weight(name)}
    for name, factory in factories.items():
        network.add_module(name, factory.build_module(blueprint))
    if user_factories := {name: x for name, x in factories.items() if name in loss.extra}:
        _validate_auxiliary_losses(user_factories, network, blueprint, settings)
    return tuple(factories)


def _validate_auxiliary_losses(
    factories: dict[str, ComponentFactory],
    network: Network,
    blueprint: NetworkSpec,
    settings: ModelSettings,
) -> None:
    """Run each loss on a zero batch, so that errors are raised before the warm-up."""
    batch = _create_zero_batch(blueprint, settings)
    unroll = settings.targets.unroll
    targets = compute_targets(
        batch, settings.targets, settings.search.discount, settings.network.prefix_horizon, 0.0
    )
    observation = create_zero_observation(network.spaces, DRY_RUN_BATCH_SIZE)
    shapes = [(steps, DRY_RUN_BATCH_SIZE) for steps in (unroll + 1, unroll) if steps]
    for name, factory in factories.items():
        with factory.dry_run(
            network, f"a batch of {DRY_RUN_BATCH_SIZE} with {unroll} unroll steps"
        ):
            unrolled = network(observation, batch.action.transpose(0, 1))
            inputs = LossInputs(network, batch, targets, unrolled, settings.loss)
            factory.require_output_shapes(getattr(network, name)(inputs), losses=shapes)


def _create_zero_batch(blueprint: NetworkSpec, settings: ModelSettings) -> Batch:
    spaces = blueprint.spaces
    row_count = DRY_RUN_BATCH_SIZE
    unroll = settings.targets.unroll
    window = unroll + settings.targets.td_steps
    continuous = spaces.actions.continuous
    width = settings.search.candidates if continuous else blueprint.actions
    zeros = torch.zeros(row_count, dtype=torch.int64)
    return Batch(
        frames=tuple(
            stack.new_zeros(row_count, spaces.frame_stack + unroll, *stack.shape[2:])
            for stack in create_zero_observation(spaces)
        ),
        legal=None if continuous else torch.ones(row_count, width, dtype=torch.bool),
        action=blueprint.create_zero_actions(row_count, unroll),
        reward=torch.zeros(row_count, window),
        player_sign=torch.ones(row_count, window) if spaces.players == 2 else None,
        length=zeros + window,
        terminated=zeros.bool(),
        value=torch.zeros(row_count, window + 1),
        search_value=torch.zeros(row_count, window + 1),
        trace_coefficient=torch.ones(row_count, window),
        policy=torch.full((row_count, unroll + 1, width), 1 / width),
        candidates=blueprint.create_zero_actions(row_count, unroll + 1, width)
        if continuous
        else None,
        best_candidate=blueprint.create_zero_actions(row_count, unroll + 1) if continuous else None,
        weight=torch.ones(row_count),
        age=zeros,
        weight_version=zeros,
        indices=zeros,
        insert_step=zeros,
    )
