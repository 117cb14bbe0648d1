"""The network functions that search calls, as modules over flat tuples of tensors.

The back ends compile or capture these modules, and `lzapp export` writes them. B rows, A actions or
candidates, D action dimensions.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lzapp.configs.model_settings import SearchSettings
from lzapp.datamodules.policy import RecurrentState
from lzapp.datamodules.replay.sequences import SequenceBatch
from lzapp.lightning_modules.networks.gaussian import SquashedGaussian
from lzapp.lightning_modules.networks.network import Network
from lzapp.lightning_modules.networks.value_prefix import PrefixState


class Inference(nn.Module):
    """The base class of the inference modules.

    Values and rewards are in units of the network's return scale, unless `is_unscaled` is set.
    """

    def __init__(self, network: Network, is_unscaled: bool = False) -> None:
        super().__init__()
        self.network = network
        self.is_unscaled = is_unscaled

    @property
    def return_scale(self) -> Tensor | float:
        """The unit of the values and rewards that this module returns."""
        return 1.0 if self.is_unscaled else self.network.value_support.return_scale

    def predict_policy_value(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        """Return the policy outputs, with any support penalty, and the values [B] of `latent`."""
        policy, value = self.network.prediction(latent)
        behavior_model = self.network.get_behavior_model()
        if behavior_model and not self.network.spaces.actions.continuous:
            policy = policy + behavior_model.compute_support_penalty(latent)
        return policy.float(), self.network.value_support.decode(value, self.return_scale)


class InitialInference(Inference):
    """Evaluates observations at the root of a search."""

    def forward(self, *observation: Tensor) -> tuple[Tensor, ...]:
        """Return (latent, policy, value) for the parts of an observation.

        With memory, the fields of a `RecurrentState` follow the parts, and the next memory is a
        fourth output.
        """
        if self.network.memory is not None:
            features = self.network.representation(observation[:-2])
            latent, memory = self.network.memory.step(features, RecurrentState(*observation[-2:]))
            return latent.float(), *self.predict_policy_value(latent), memory
        latent = self.network.representation(observation).float()
        return latent, *self.predict_policy_value(latent)


class RecurrentStateInference(Inference):
    """Recomputes the recurrent states along stored sequences."""

    def forward(self, *fields: Tensor) -> tuple[Tensor, ...]:
        """Return each step's `RecurrentState`, for the flattened fields of a `SequenceBatch`."""
        network = self.network
        part_count = len(network.spaces.parts)
        assert network.memory is not None
        return network.memory.compute_recurrent_states(
            network.representation, SequenceBatch(fields[:part_count], *fields[part_count:])
        )


class PolicyValueInference(InitialInference):
    """`InitialInference` without the latent state."""

    def forward(self, *observation: Tensor) -> tuple[Tensor, ...]:
        """Return (policy, value), and with memory the next memory."""
        return super().forward(*observation)[1:]


class CandidateActions(NamedTuple):
    """The sampled continuous actions of a search node."""

    actions: Tensor  # [B, A, D], which the tree's actions index
    noise: Tensor  # [B, A, D], from which the child nodes sample their candidates


class SearchState(NamedTuple):
    """The state of a search node. The tree and the runners store it as a flat tuple."""

    latent: Tensor  # [B, ...]
    prefix: PrefixState | None = None  # with an LSTM
    candidates: CandidateActions | None = None  # for continuous actions

    def to_tensors(self) -> tuple[Tensor, ...]:
        """Return the fields as a flat tuple."""
        return self.latent, *(self.prefix or ()), *(self.candidates or ())

    @classmethod
    def from_tensors(cls, tensors: Sequence[Tensor], network: Network) -> "SearchState":
        """Return the state for the result of `to_tensors`."""
        latent, *remaining = tensors
        size = len(PrefixState._fields) if network.prefix.has_state else 0
        prefix, candidates = remaining[:size], remaining[size:]
        return cls(
            latent,
            PrefixState(*prefix) if prefix else None,
            CandidateActions(*candidates) if candidates else None,
        )


class ModelOutput(NamedTuple):
    """The result of one model step."""

    policy: Tensor  # [B, A], or [B, 2D] for continuous actions
    value: Tensor  # [B]
    reward: Tensor  # [B]
    state: SearchState

    def to_tensors(self) -> tuple[Tensor, ...]:
        """Return (policy, value, reward, *state)."""
        return self.policy, self.value, self.reward, *self.state.to_tensors()


class RecurrentInference(Inference):
    """One step of the learned model."""

    def create_initial_state(self, latent: Tensor) -> SearchState:
        """Return the root state for `latent`, with a reset value prefix."""
        return SearchState(latent, self.network.prefix.create_initial_state(latent))

    def apply_dynamics(
        self, state: SearchState, prepared_action: Tensor
    ) -> tuple[Tensor, SearchState]:
        """Return the reward [B] and the next state, which with chance codes is the afterstate."""
        network = self.network
        latent, features = network.dynamics(state.latent, prepared_action)
        reward, prefix = network.prefix.step(features, state.prefix, self._decode_prefix)
        reward = reward + network.value_support.baseline / self.return_scale
        return reward, SearchState(latent.float(), prefix)

    def step(self, state: SearchState, action: Tensor) -> ModelOutput:
        """Apply `action` [B] or [B, D] to `state`.

        With chance codes, the reward and value are expectations, and the policy and state are those
        of the most probable outcome.
        """
        reward, state = self.apply_dynamics(state, self.network.prepare_actions(action))
        policy, value = self.predict_policy_value(state.latent)
        if chance_model := self.network.chance_model:
            latent = chance_model(state.latent, chance_model.select_codes(state.latent)).float()
            policy, _ = self.predict_policy_value(latent)
            state = state._replace(latent=latent)
        return ModelOutput(policy, value, reward, state)

    def _decode_prefix(self, logits: Tensor) -> Tensor:
        return self.network.prefix_support.decode(logits, self.return_scale)

    def forward(self, action: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        """Return (policy, value, reward, *state)."""
        return self.step(SearchState.from_tensors(state, self.network), action).to_tensors()


class SearchStep(nn.Module):
    """One edge of the search tree: `mpc_horizon` model steps."""

    def __init__(self, network: Network, settings: SearchSettings) -> None:
        super().__init__()
        self.recurrent = RecurrentInference(network)
        self.settings = settings
        self.actions = network.spaces.actions
        self.step_discount = settings.discount * (-1 if network.spaces.players == 2 else 1)

    @property
    def continuation_discount(self) -> Tensor:
        """The discount times the rollout weight, which applies to further model steps.

        The remainder of the discount multiplies the predicted value, and is added to the reward.
        """
        stochasticity = self.recurrent.network.stochasticity
        return self.step_discount * stochasticity.get_rollout_weight(self.settings.trust)

    @property
    def discount(self) -> Tensor:
        """The discount of the subtree below the edge."""
        return self.continuation_discount**self.settings.mpc_horizon

    def unpack_state(self, tensors: Sequence[Tensor]) -> tuple[SearchState, Tensor | None]:
        """Return the nodes' state, and their chance flags [B, 1] if the tree has chance nodes."""
        return SearchState.from_tensors(tensors, self.recurrent.network), None

    def gather_candidate(self, candidates: Tensor, index: Tensor) -> Tensor:
        """Return the actions [B, D] at `index` [B] of `candidates` [B, A, D]."""
        index = index.view(-1, 1, 1).repeat(1, 1, self.actions.count)
        return candidates.gather(1, index).squeeze(1)

    def forward(self, action: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Return (logits, value, reward, *state) of the children at the indices `action` [B]."""
        state, _ = self.unpack_state(tensors)
        if (candidates := state.candidates) is not None:
            action = self.gather_candidate(candidates.actions, action)
        policy, value, reward, state = self.recurrent.step(state, action)
        continuation = self.continuation_discount
        total = reward + (self.step_discount - continuation) * value
        for step in range(1, self.settings.mpc_horizon):
            if self.settings.mpc_policy == "greedy":
                continuous = self.actions.continuous
                action = (
                    SquashedGaussian.from_outputs(policy).mode() if continuous else policy.argmax(1)
                )
            policy, value, reward, state = self.recurrent.step(state, action)
            total = total + continuation**step * (
                reward + (self.step_discount - continuation) * value
            )
        if candidates is not None:
            policy, state = self.sample_candidates(policy, state._replace(candidates=candidates))
        return ModelOutput(policy, value, total, state).to_tensors()

    def sample_candidates(self, policy: Tensor, state: SearchState) -> tuple[Tensor, SearchState]:
        """Return a new node's logits [B, A], and `state` with candidates sampled from `policy`."""
        assert state.candidates is not None
        # The first candidate is the policy's mode. The other noise rows rotate by one per depth.
        noise = state.candidates.noise
        noise = torch.cat([noise[:, :1], noise[:, 2:], noise[:, 1:2]], 1)
        candidates = CandidateActions(SquashedGaussian.from_outputs(policy).sample(noise), noise)
        behavior_model = self.recurrent.network.get_behavior_model()
        if behavior_model:
            logits = behavior_model.compute_support_penalty(state.latent, candidates.actions)
        else:
            logits = noise[:, :, 0] * 0
        return logits, state._replace(candidates=candidates)
