"""Value and value-prefix targets for a replay batch. B samples, K unroll steps."""

from typing import NamedTuple

import torch
from torch import Tensor

from lzapp.configs.model_settings import TargetSettings
from lzapp.datamodules.replay.buffer import Batch


class Targets(NamedTuple):
    """The training targets of a batch, with their masks and weights."""

    value: Tensor  # [B, K + 1]
    prefix: Tensor  # [B, K], sums of rewards minus the baseline
    has_action: Tensor  # bool [B, K + 1]: an action was taken here, so a next observation exists
    has_target: Tensor  # bool [B, K + 1]: `has_action`, or an absorbing state
    rollout_weight: (
        Tensor  # in [0, 1], of model steps after the first: see `StochasticityEstimator`
    )
    step_weight: Tensor  # [K + 1], of each state: 1, 1, w, w², ... for the rollout weight w


def compute_targets(
    batch: Batch,
    settings: TargetSettings,
    discount: float,
    horizon: int,
    progress: float,
    baseline: Tensor | float = 0.0,
    rollout_weight: Tensor | None = None,
) -> Targets:
    """Return the targets for `batch`.

    Search cannot detect termination, so steps after one get a reward and a value of 0.

    Args:
        batch: The replay samples.
        settings: The kind of value target and its parameters.
        discount: The discount per step.
        horizon: The number of steps after which the value prefix resets.
        progress: The completed fraction of the run.
        baseline: Subtracted from each reward in the value prefix.
        rollout_weight: The weight of model steps after the first; by default 1.
    """
    state_count = settings.unroll + 1
    offsets = torch.arange(batch.value.shape[1], device=batch.value.device)
    is_valid = offsets < batch.length[:, None]
    has_action = is_valid[:, :state_count]
    has_target = has_action | batch.terminated[:, None]
    if settings.value == "search":
        value = batch.search_value[:, :state_count]
    else:
        value = _compute_td_returns(batch, settings, discount, is_valid)
        if uses_mixed_value_target(settings, progress):
            is_old = batch.age[:, None] >= settings.mixed_age
            value = batch.search_value[:, :state_count].where(is_old, value)
    rollout_weight = value.new_ones(()) if rollout_weight is None else rollout_weight
    weight = rollout_weight.where(offsets[:state_count] > 1, 1.0).cumprod(0)
    prefix = compute_value_prefixes(batch.reward[:, : settings.unroll] - baseline, horizon)
    return Targets(value * has_action, prefix, has_action, has_target, rollout_weight, weight)


def uses_mixed_value_target(settings: TargetSettings, progress: float) -> bool:
    """Return whether old samples use the search value. Nothing else here depends on `progress`."""
    return settings.value == "mixed" and progress >= settings.mixed_after


def _compute_td_returns(
    batch: Batch, settings: TargetSettings, discount: float, is_valid: Tensor
) -> Tensor:
    """Return the λ-returns [B, K + 1], as the value plus a weighted sum of later TD errors."""
    value = batch.value if settings.bootstrap == "network" else batch.search_value
    value = value * (is_valid | ~batch.terminated[:, None])
    signed_discount = discount if batch.player_sign is None else discount * batch.player_sign
    errors = (batch.reward + signed_discount * value[:, 1:] - value[:, :-1]) * is_valid[:, :-1]
    lags = torch.arange(settings.td_steps, device=value.device)
    weights = (discount * settings.td_lambda) ** lags
    if batch.player_sign is not None:
        signs = batch.player_sign.unfold(1, settings.td_steps, 1)
        weights = weights * signs.cumprod(2) * signs  # the exclusive product of the signs
    if settings.cut_traces:
        weights = weights * batch.trace_coefficient.unfold(1, settings.td_steps, 1).cumprod(2)
    if settings.off_policy_steps:
        horizon = (settings.td_steps - batch.age // settings.off_policy_steps).clamp_min(1)
        weights = weights * (lags < horizon[:, None, None])
    windows = errors.unfold(1, settings.td_steps, 1)  # [B, K + 1, td_steps]
    return value[:, : settings.unroll + 1] + (windows * weights).sum(2)


def compute_value_prefixes(rewards: Tensor, horizon: int) -> Tensor:
    """Return the cumulative sums of `rewards` [B, K], reset every `horizon` steps."""
    return torch.cat([chunk.cumsum(1) for chunk in rewards.split(horizon, 1)], 1)
