"""The total loss of a batch. Terms stay named and unreduced until one weighted sum.

B samples, K unroll steps.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lzapp.configs.model_settings import LossSettings
from lzapp.datamodules.replay.buffer import Batch
from lzapp.lightning_modules.losses.inputs import (
    AuxiliaryLoss,
    LossInputs,
    compute_target_latents,
    sample_augmentation,
)
from lzapp.lightning_modules.losses.policy import compute_policy_losses
from lzapp.lightning_modules.losses.targets import Targets
from lzapp.lightning_modules.networks.network import Network, UnrollOutput
from lzapp.lightning_modules.networks.supports import cross_entropy

MAX_MEAN_COSINE = 0.75


class LossOutput(NamedTuple):
    """The result of `compute_losses`."""

    total: Tensor
    terms: dict[str, Tensor]  # each a detached scalar, before its weight
    value_error: Tensor  # [B], at the sampled step, in units of the return scale


def compute_losses(
    network: Network,
    batch: Batch,
    targets: Targets,
    settings: LossSettings,
    auxiliary_names: Sequence[str],
) -> LossOutput:
    """Unroll `network` along the actions of `batch`, and return the weighted loss.

    `auxiliary_names` are the attributes of `network` that hold auxiliary losses.
    """
    unroll = batch.action.shape[1]
    observation = [frames[:, : network.spaces.frame_stack] for frames in batch.frames]
    augmentation = sample_augmentation(batch, settings)
    target_latent = None
    if network.chance_model and not network.memory:
        target_latent = compute_target_latents(network, batch, settings)
    unrolled: UnrollOutput = network(
        observation, batch.action.transpose(0, 1), augmentation, batch.sequences, target_latent
    )
    weight = targets.step_weight[:, None] * batch.weight
    action_weight = targets.has_action.T * weight
    target_weight = targets.has_target.T * weight
    step_weight = weight[1:]  # a step has the weight of the state that it leads to

    value = network.value_support.compute_loss(unrolled.value, targets.value.T)
    terms = {"value": value * (target_weight * network.value_support.loss_factor)}
    policy_terms = compute_policy_losses(network, batch, unrolled, settings)
    terms |= {name: term * action_weight for name, term in policy_terms.items()}
    if network.learns_model:
        reward = network.prefix_support.compute_loss(unrolled.prefix, targets.prefix.T)
        terms["reward"] = reward * (targets.has_target.T[:-1] * step_weight)
    if network.chance_model and (afterstates := unrolled.afterstates):
        value = network.value_support.compute_loss(afterstates.value, targets.value.T[1:])
        terms["value"] = torch.cat(
            [terms["value"], value * (target_weight[1:] * network.value_support.loss_factor)]
        )
        one_hot_codes = (afterstates.code[:, :, None] == network.chance_model.codes).float()
        terms["chance"] = cross_entropy(afterstates.code_logits, one_hot_codes) * (
            targets.has_target.T[:-1] * step_weight
        )
    for name in auxiliary_names:
        auxiliary_loss: AuxiliaryLoss = getattr(network, name)
        term = auxiliary_loss(LossInputs(network, batch, targets, unrolled, settings))
        terms[name] = term * (
            targets.has_action.T[:-1] * step_weight if len(term) == unroll else action_weight
        )

    means = {
        name: term.sum() / (len(batch.weight) * max(unroll, 1)) for name, term in terms.items()
    }
    if settings.sameness:
        means["sameness"] = _compute_collapse_penalty(unrolled.latent[0].flatten(1))
    total = torch.stack([settings.get_weight(name) * mean for name, mean in means.items()]).sum()
    error = network.value_support.decode(unrolled.value[0].detach()) - targets.value[:, 0]
    detached = {name: mean.detach() for name, mean in means.items()}
    if network.learns_model and not network.uses_q_gradient:
        detached["leak"] = _compute_leak(policy_terms["policy"].detach(), batch, action_weight[1])
    if network.chance_model:
        detached["perplexity"] = _compute_perplexity(one_hot_codes[0].mean(0))
    # Interpolate priorities toward the batch mean as `rollout_weight` falls: prioritizing by value
    # error biases stochastic transitions.
    error = error.abs() / network.value_support.return_scale
    return LossOutput(total, detached, error.mean().lerp(error, targets.rollout_weight))


def _compute_collapse_penalty(latent: Tensor) -> Tensor:
    """Return the excess of the mean cosine between the rows of `latent` over `MAX_MEAN_COSINE`.

    While all states have the same targets their latent states collapse, and a rare event cannot
    separate them again.
    """
    latent = latent.float()
    directions = latent / latent.norm(dim=1, keepdim=True).clamp_min(1e-5)
    return (directions.mean(0).square().sum() - MAX_MEAN_COSINE).relu()


def _compute_perplexity(frequencies: Tensor) -> Tensor:
    """Return the effective number of codes in use."""
    return (-(frequencies * frequencies.clamp_min(1e-9).log()).sum()).exp()


def _compute_leak(policy_loss: Tensor, batch: Batch, weight: Tensor) -> Tensor:
    """Return the increase in policy loss after one model step: see `StochasticityEstimator`."""
    divergence = policy_loss[:2]
    if batch.candidates is None:  # subtract the target entropy, which varies along an episode
        target = batch.policy[:, :2]
        divergence = divergence + (target * target.clamp_min(1e-9).log()).sum(2).T
    return ((divergence[1] - divergence[0]) * weight).sum() / weight.sum().clamp_min(1)
