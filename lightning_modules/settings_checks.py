"""Checks the model's settings against each other, the environment and a checkpoint."""

from collections.abc import Mapping
from typing import Any

from lzapp.configs.model_settings import ModelSettings
from lzapp.datamodules.envs.env_factory import EnvFactory
from lzapp.datamodules.spaces.spaces import Spaces
from lzapp.errors import require
from lzapp.kernels.execution.onnx_backend import EXTRA_STATE_SUFFIX
from lzapp.lightning_modules.agents.stochastic_muzero import require_unit_mpc_horizon


def require_consistent_settings(spaces: Spaces, settings: ModelSettings) -> None:
    """Raise an LzappError if one learner's `settings` contradict each other or `spaces`."""
    unroll = settings.targets.unroll
    horizon = settings.network.prefix_horizon
    network = settings.network
    loss = settings.loss
    if network.memory:
        require(not spaces.is_game, "model.network.memory is for environments, not board games.")
        require(not network.spatial, "model.network.memory needs spatial false.")
        require(
            settings.targets.sequence > unroll,
            f"model.targets.sequence must be longer than model.targets.unroll ({unroll}).",
        )
    if settings.learns_model:
        require(unroll >= 1, f"{settings.algorithm} needs model.targets.unroll of at least 1.")
        require(
            horizon <= unroll,
            f"model.network.prefix_horizon ({horizon}) exceeds model.targets.unroll ({unroll}), "
            "so search would reach steps of the LSTM that are never trained.",
        )
    else:
        require(spaces.is_game, "AlphaZero needs a game's rules. Use EfficientZero or MuZero here.")
        require(unroll == 0, "AlphaZero learns no model, so model.targets.unroll must be 0.")
        require(settings.search.mpc_horizon == 1, "model.search.mpc_horizon needs a learned model.")
        require(not network.dynamics, "model.network.dynamics needs a learned model.")
        require(not network.codes, "model.network.codes needs a learned model.")
    if network.codes or settings.algorithm == "StochasticMuZero":
        require(network.codes > 1, "Learned chance needs model.network.codes of at least 2.")
        require_unit_mpc_horizon(settings.search)
        require(
            loss.consistency and not network.projection_width,
            "Chance codes are learned by comparing latent states directly: set "
            "model.loss.consistency above 0, and model.network.projection_width to 0.",
        )
    require(
        not (spaces.actions.continuous and loss.uses_q_gradient and loss.behaviour),
        "A policy that climbs the model's Q would leave the actions of model.loss.behaviour: set "
        "model.loss.continuous_policy to simple.",
    )
    require(
        not (loss.shift and (network.centre_images or loss.motion)),
        "model.network.centre_images and model.loss.motion need still frames: set model.loss.shift "
        "to 0.",
    )
    require(
        not (spaces.sketch and settings.needs_full_images),
        "Your own encoder, model.network.spatial and centre_images, and model.loss.motion, shift "
        "and intensity need whole images: set data.sketch to 0.",
    )
    require(
        not (network.centre_images and network.encoder),
        "model.network.centre_images does not apply to your own encoder.",
    )
    require(
        settings.arena.gate is None or spaces.players == 2,
        "model.arena.gate needs self-play of a two-player game.",
    )


def require_supported_turn_order(env_factory: EnvFactory, settings: ModelSettings) -> None:
    """Raise an LzappError if a member's algorithm cannot model who moves next."""
    for member in settings.get_member_settings().values():
        require(
            member.learns_model or "opponent" not in env_factory.traits,
            "AlphaZero learns by self-play. With data.opponent use EfficientZero or MuZero.",
        )
        require(
            not member.learns_model
            or env_factory.has_alternating_turns
            or env_factory.spaces.players == 1,
            f"In this game a player can move twice running, and {member.algorithm}'s model "
            "assumes that turns alternate. Use AlphaZero, or data.opponent.",
        )


def get_shapes(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Return the shape of each entry, or None for extra state, which may have any form."""
    return {
        name: None if name.endswith(EXTRA_STATE_SUFFIX) else value.shape
        for name, value in state_dict.items()
    }


def require_same_shapes(saved: Mapping[str, Any], built: Mapping[str, Any]) -> None:
    """Raise an LzappError unless the two state dicts have the same keys and shapes."""
    require(
        get_shapes(saved) == get_shapes(built),
        "The checkpoint's networks do not fit these settings: keep its algorithm, its members, "
        "its model.network and its extra losses.",
    )


def require_same_baseline_return(checkpoint: dict[str, Any], settings: ModelSettings) -> None:
    """Raise an LzappError if the discount changes for a member that has a reward baseline."""
    saved_settings = ModelSettings.resolve(checkpoint["lzapp"]["config"]["model"])
    for name, saved in saved_settings.get_member_settings().items():
        require(
            not checkpoint["state_dict"].get(f"members.{name}.network.value_support.baseline")
            or saved.search.discount == settings.get_member_settings()[name].search.discount,
            "model.search.discount cannot change when this run resumes: its rewards have a "
            "large offset, which every stored value holds at the old discount.",
        )
