"""The policy losses: imitation of search, or gradient ascent on the model's Q.

B samples, K unroll steps, D action dimensions.
"""

import torch
from torch import Tensor

from lzapp.configs.model_settings import LossSettings
from lzapp.datamodules.replay.buffer import Batch
from lzapp.lightning_modules.networks.gaussian import SquashedGaussian
from lzapp.lightning_modules.networks.inference import RecurrentInference
from lzapp.lightning_modules.networks.network import Network, UnrollOutput
from lzapp.lightning_modules.networks.supports import cross_entropy

GRADIENT_EPSILON = 1e-12  # the gradient is 0 while the heads are zero-initialized


def compute_policy_losses(
    network: Network, batch: Batch, unrolled: UnrollOutput, settings: LossSettings
) -> dict[str, Tensor]:
    """Return the policy loss and any entropy term by name, each [K + 1, B]."""
    if network.uses_q_gradient:
        return _compute_q_gradient_losses(network, batch, unrolled)
    outputs = unrolled.policy
    target = batch.policy.transpose(0, 1)
    if batch.candidates is None or batch.best_candidate is None:
        # A learned model has no mask below the root, so its policy must learn what is illegal.
        if batch.legal is not None and not network.learns_model:
            outputs = outputs.float().masked_fill(~batch.legal, -1e9)
        terms = {"policy": cross_entropy(outputs, target)}
        if settings.entropy:
            terms["entropy"] = cross_entropy(outputs, outputs.float().softmax(-1))
        return terms
    policy = SquashedGaussian.from_outputs(outputs)
    kind = settings.continuous_policy
    if kind == "full" or (kind == "fitted" and network.spaces.actions.count == 1):
        search_log_likelihood = (policy.log_prob(batch.candidates.transpose(0, 1)) * target).sum(-1)
    else:
        search_log_likelihood = _compute_best_action_log_prob(
            policy, batch.best_candidate.transpose(0, 1), target
        )
    return {"policy": -search_log_likelihood, "entropy": policy.entropy()}


def _compute_best_action_log_prob(policy: SquashedGaussian, best: Tensor, target: Tensor) -> Tensor:
    """Return the log-density of `best`, or 0 for a sample without a policy target."""
    return policy.log_prob(best.unsqueeze(-2))[..., 0] * (target.sum(-1) > 0)


def _compute_q_gradient_losses(
    network: Network, batch: Batch, unrolled: UnrollOutput
) -> dict[str, Tensor]:
    """Return the losses at the root state only, weighted as all K steps of the unroll."""
    policy = SquashedGaussian.from_outputs(unrolled.policy[0])
    unroll = len(unrolled.policy) - 1
    action = policy.sample(torch.randn(policy.mean.shape, device=policy.mean.device))[:, 0]
    objective = (action * _compute_q_gradient(network, unrolled.latent[0], action)).sum(1)
    if batch.is_imitation is not None and batch.best_candidate is not None:
        log_likelihood = _compute_best_action_log_prob(
            policy, batch.best_candidate[:, 0], batch.policy[:, 0]
        )
        objective = log_likelihood.where(batch.is_imitation, objective)
    state_weights = (
        unroll * (torch.arange(unroll + 1, device=objective.device)[:, None] == 0).float()
    )
    return {"policy": -objective * state_weights, "entropy": policy.entropy() * state_weights}


def _compute_q_gradient(network: Network, latent: Tensor, action: Tensor) -> Tensor:
    """Return dQ/da [B, D], detached so that the policy loss does not train the model.

    Its RMS is normalized to about 1 and at most 2. So the entropy weight is independent of the
    reward unit, and a few states with steep gradients do not dominate the batch.
    """
    with torch.enable_grad():
        action = action.detach().requires_grad_()
        model = RecurrentInference(network)
        step = model.step(model.create_initial_state(latent.detach()), action)
        (gradient,) = torch.autograd.grad(
            (step.reward + network.discount * step.value).sum(), action
        )
    magnitude = gradient.square().mean(1, keepdim=True).sqrt()
    return 2 * gradient / (magnitude + magnitude.mean() + GRADIENT_EPSILON)
