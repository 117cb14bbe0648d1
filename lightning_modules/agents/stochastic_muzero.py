"""The Stochastic MuZero agent, whose tree alternates between decision and chance nodes.

B roots, A actions or candidates, C codes. The tree's width is W = max(A, C). Every edge runs both
the dynamics and the chance model and selects one result, so that all trees step as one batch.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from lzapp.configs.model_settings import SearchSettings
from lzapp.errors import require
from lzapp.kernels.execution.verification import Outputs
from lzapp.kernels.search.records import Root, Step
from lzapp.lightning_modules.agents.muzero import MuZeroAgent, MuZeroSearch
from lzapp.lightning_modules.networks.inference import SearchState, SearchStep
from lzapp.lightning_modules.networks.network import Network


def require_unit_mpc_horizon(settings: SearchSettings) -> None:
    """Raise LzappError unless `mpc_horizon` is 1, which chance codes require."""
    require(settings.mpc_horizon == 1, "Codes need a model.search.mpc_horizon of 1.")


class StochasticSearchStep(SearchStep):
    """One edge: an action with its expected reward and the discount, or a chance code.

    A node's state ends with a flag [B, 1] that is 1 at an afterstate.
    """

    child_indices: Tensor  # [W]

    def __init__(self, network: Network, settings: SearchSettings) -> None:
        super().__init__(network, settings)
        assert network.chance_model is not None
        require_unit_mpc_horizon(settings)  # a loaded agent may override the horizon
        self.code_count = len(network.chance_model.codes)
        self.action_count = settings.candidates if self.actions.continuous else self.actions.count
        self.inner_action_count = self.action_count
        if self.actions.continuous:
            self.inner_action_count = min(settings.inner_candidates, self.action_count)
        child_indices = torch.arange(
            max(self.action_count, self.code_count), device=network.chance_model.codes.device
        )
        self.register_buffer("child_indices", child_indices, persistent=False)

    def unpack_state(self, tensors: Sequence[Tensor]) -> tuple[SearchState, Tensor]:
        return super().unpack_state(tensors[:-1])[0], tensors[-1]

    def forward(self, index: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Return (logits, value, reward, discount, legal, chance, *state) of the children
        `index`.
        """
        parent, from_chance = self.unpack_state(tensors)
        from_decision = 1 - from_chance
        recurrent = self.recurrent
        network = recurrent.network
        assert network.chance_model is not None
        if parent.candidates is None:
            action = self._embed_index(network.prepare_actions, self.action_count, index)
        else:
            action = network.prepare_actions(
                self.gather_candidate(self._tile_to_width(parent.candidates.actions), index)
            )
        reward, afterstate = recurrent.apply_dynamics(parent, action)
        code = self._embed_index(
            network.chance_model.dynamics.prepare_actions, self.code_count, index
        )
        outcome = parent._replace(
            latent=network.chance_model.dynamics(parent.latent, code)[0].float()
        )
        afterstate = afterstate._replace(candidates=parent.candidates)
        pairs = zip(afterstate.to_tensors(), outcome.to_tensors(), strict=True)
        state = SearchState.from_tensors(
            [_blend_by_flag(from_decision, *pair) for pair in pairs], network
        )
        policy, value = recurrent.predict_policy_value(state.latent)
        if parent.candidates is not None:
            policy, state = self.sample_candidates(policy, state)
            assert state.candidates is not None
            # Rotate the noise once per action and code, or antithetic pairs would be skipped.
            noise = _blend_by_flag(from_decision, parent.candidates.noise, state.candidates.noise)
            state = state._replace(candidates=state.candidates._replace(noise=noise))
        code_logits = network.chance_model.prior_head(state.latent).float()
        logits = _blend_by_flag(
            from_decision, self._tile_to_width(code_logits), self._tile_to_width(policy)
        )
        legal = (
            self.child_indices.float()
            < from_decision * self.code_count + from_chance * self.inner_action_count
        )
        reward_weight = from_decision[:, 0]
        continuation = self.continuation_discount
        reward = reward_weight * (reward + (self.step_discount - continuation) * value)
        discount = reward_weight * continuation + from_chance[:, 0]
        return (
            logits,
            value,
            reward,
            discount,
            legal,
            from_chance[:, 0] < 0.5,
            *state.to_tensors(),
            from_decision,
        )

    def _embed_index(
        self, prepare_actions: Callable[[Tensor], Tensor], count: int, index: Tensor
    ) -> Tensor:
        """Embed `index` modulo `count`. It exceeds `count` only where the result is discarded."""
        table = prepare_actions(self.child_indices % count)
        rows = functional.embedding(index, table.reshape(len(table), -1))
        return rows.view(-1, *table.shape[1:])

    def _tile_to_width(self, rows: Tensor) -> Tensor:
        """Return `rows` repeated and truncated to [B, W, ...]."""
        width = len(self.child_indices)
        return torch.cat([rows] * -(-width // int(rows.shape[1])), 1)[:, :width]


def _blend_by_flag(flag: Tensor, if_one: Tensor, if_zero: Tensor) -> Tensor:
    """`torch.where`, in arithmetic."""
    if if_one is if_zero:
        return if_one
    flag = flag.view(-1, *[1] * (if_one.ndim - 1))
    return flag * if_one + (1 - flag) * if_zero


class StochasticMuZeroAgent(MuZeroAgent):
    """A MuZero agent whose search has chance nodes over learned codes."""

    search_step: StochasticSearchStep
    search_step_class = StochasticSearchStep

    def _create_tree_search(self) -> "StochasticMuZeroSearch":
        return StochasticMuZeroSearch(self)


class StochasticMuZeroSearch(MuZeroSearch):
    """One thread's search with chance nodes."""

    agent: StochasticMuZeroAgent

    def _to_step(self, outputs: Outputs) -> Step:
        return Step(tuple(outputs[6:]), *outputs[:6])

    def _create_root(
        self, state: SearchState, logits: Tensor, value: Tensor, legal: Tensor | None
    ) -> Root:
        padding = (0, len(self.agent.search_step.child_indices) - logits.shape[1])
        legal = torch.ones_like(logits, dtype=torch.bool) if legal is None else legal
        tensors = (*state.to_tensors(), value.new_zeros(len(value), 1))
        return Root(tensors, functional.pad(logits, padding), value, functional.pad(legal, padding))
