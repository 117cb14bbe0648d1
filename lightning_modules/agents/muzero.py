"""The agent of MuZero and EfficientZero, which searches in its learned model."""

import math
from typing import Any

import torch
from torch import Tensor

from lzapp.datamodules.policy import AgentInput, PolicyOutput, RecurrentState
from lzapp.datamodules.pytree import tree_map
from lzapp.datamodules.replay.sequences import SequenceBatch
from lzapp.datamodules.spaces.sketch import compute_sketches
from lzapp.errors import require
from lzapp.kernels.execution.runner import BoundModel, Runner
from lzapp.kernels.execution.verification import Outputs
from lzapp.kernels.search.api import MAX_CACHED_SHAPES, Searcher
from lzapp.kernels.search.records import BindableModel, Found, Root, Step
from lzapp.kernels.search.rules import Temperature, create_rule
from lzapp.lightning_modules.agents.input_parsing import parse_numeric_array
from lzapp.lightning_modules.agents.search_agent import SearchAgent, TreeSearch
from lzapp.lightning_modules.losses.behavior import RootSupportPenalty
from lzapp.lightning_modules.networks.components import are_capturable
from lzapp.lightning_modules.networks.gaussian import SquashedGaussian
from lzapp.lightning_modules.networks.inference import (
    CandidateActions,
    InitialInference,
    RecurrentStateInference,
    SearchState,
    SearchStep,
)

MIN_PESSIMISM_FACTOR = 0.12
MIN_NOISE_FRACTION = 0.1  # of the farthest candidate's distance from the mode, outside self-play


class MuZeroAgent(SearchAgent):
    """A `SearchAgent` whose tree steps through the learned dynamics."""

    search_step_class = SearchStep

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        network = self.network
        self.search_step = self.search_step_class(network, self.settings)
        self.run_initial = self._create_runner(
            InitialInference(network), network.representation, network.prediction
        )
        self.run_search_step = self._create_runner(
            self.search_step, network.dynamics, network.prediction
        )
        behaviour = getattr(network, "behaviour", None)
        self.run_support_penalty = (
            self._create_runner(RootSupportPenalty(behaviour)) if behaviour else None
        )
        self.is_search_capturable = are_capturable(network.dynamics, network.prediction)
        self._count_multiply_adds(network.dynamics, network.prefix, network.prediction)
        self.has_threaded_kernel = not any(weight.ndim > 2 for weight in network.parameters())
        self.memory_size = network.memory.state_size if network.memory else 0

    def _create_tree_search(self) -> TreeSearch:
        return MuZeroSearch(self)

    def run_initial_inference(self, agent_input: AgentInput) -> Outputs:
        """Return the latent state, policy, value and any memory, for inputs on this device."""
        observation = compute_sketches(self.spaces, agent_input.observation)
        if not self.memory_size:
            return self.run_initial(*observation)
        recurrent_state = agent_input.recurrent_state or self.create_initial_recurrent_state(
            agent_input.batch_size, self.device
        )
        return self.run_initial(*observation, *recurrent_state)

    def update_recurrent_state(self, agent_input: AgentInput) -> Tensor:
        """Return the memory [B, memory_size] after `agent_input`, without a search."""
        with self.lock:
            *_, memory = self.run_initial_inference(
                tree_map(lambda x: x.to(self.device), agent_input)
            )
        return memory.to(agent_input.observation[0].device)

    def recompute_recurrent_states(self, sequences: SequenceBatch) -> RecurrentState:
        """Return the recurrent state before each step of `sequences`, with the current weights."""
        run = Runner(RecurrentStateInference(self.network), None if self.is_cpu else self.autocast)
        return RecurrentState(*run(*sequences.frames, *sequences[1:]))

    def compute_pessimism(self) -> Tensor:
        """With stochastic transitions, only offset the maximisation bias of noisy Q values."""
        rollout_weight = self.network.stochasticity.get_rollout_weight(self.settings.trust)
        return super().compute_pessimism() * rollout_weight.clamp_min(MIN_PESSIMISM_FACTOR)

    def estimate_value(self, observation: Any, actions: Any) -> float:
        """Return the model's discounted return of the sequence `actions`, plus the final value."""
        agent_input = self.prepare_input(observation, batched=False)
        if not self.spaces.actions.continuous:
            is_integer = parse_numeric_array(actions, "the actions") % 1 == 0
            require(is_integer.all(), "Discrete actions are whole numbers.")
        rewards, values = self.rollout_model(agent_input, self.spaces.actions.encode(actions)[None])
        discounts = self.search_step.step_discount ** torch.arange(values.shape[1])
        return float(discounts @ torch.cat([rewards[0], values[0, -1:]]).cpu())

    @torch.no_grad()
    def rollout_model(self, agent_input: AgentInput, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Return unscaled rewards [B, H] and values [B, H + 1] along `actions` [B, H, ...]."""
        with self.lock:
            latent, _, value, *_ = self.run_initial_inference(
                tree_map(lambda x: x.to(self.device), agent_input)
            )
            state, values = self.search_step.recurrent.create_initial_state(latent), [value]
            rewards = [value[:, None][:, :0]]
            for action in actions.to(self.device).unbind(1):
                _, value, reward, state = self.search_step.recurrent.step(state, action)
                rewards.append(reward[:, None])
                values.append(value)
            scale = self.network.value_support.return_scale
        return torch.cat(rewards, 1) * scale, torch.stack(values, 1) * scale


class MuZeroSearch(TreeSearch, BindableModel):
    """The search of a `MuZeroAgent`, and its step function.

    For continuous actions, the actions of the tree index sampled candidates.
    """

    def __init__(self, agent: MuZeroAgent) -> None:
        self.agent, self.settings, self.actions = agent, agent.settings, agent.spaces.actions
        self.searcher = Searcher(
            self, create_rule(self.settings, math.inf), agent.is_search_capturable
        )
        self._bound_models: dict[int, BoundModel] = {}
        # The discount and the mask of a step, by batch size.
        self._step_constants: dict[int, tuple[Tensor, Tensor | None]] = {}
        self._zero_state: SearchState | None = None  # kept for its prefix state, which roots share
        if self.actions.continuous:
            count, device = self.settings.candidates, agent.device
            require(count >= 2, "Continuous actions need model.search.candidates of at least 2.")
            indices = torch.arange(count, device=device)
            self.inner_candidate_mask = indices < self.settings.inner_candidates
            self.std_multipliers = torch.where(
                indices < max(count // 4, 1), 1, self.settings.std_magnification
            )
            policy_free_count = int(count * self.settings.blind_share)
            self.policy_free_mask = indices[:, None] >= count - policy_free_count
            # Far from a policy trained on the gradient of Q, a higher Q is mostly model error.
            max_deviation = (
                1 if agent.network.uses_q_gradient else max(self.settings.std_magnification, 1)
            )
            self.fixed_noise = _create_antithetic_noise(
                count, self.actions.count, max_deviation
            ).to(device)

    @torch.inference_mode()  # the constants are inference tensors
    def on_weights_changed(self) -> None:
        self._bound_models.clear()
        for discount, _ in self._step_constants.values():  # in place, for captured graphs
            discount.copy_(self.agent.search_step.discount)

    def __call__(self, state: tuple[Tensor, ...], action: Tensor) -> Step:
        return self._to_step(self.agent.run_search_step(action, *state))

    def bind_buffers(self, state: tuple[Tensor, ...], action: Tensor) -> BoundModel:
        # A workspace passes the same buffers to every search, and a binding keeps them alive.
        if id(action) not in self._bound_models:
            if len(self._bound_models) == MAX_CACHED_SHAPES:
                del self._bound_models[next(iter(self._bound_models))]
            binding = self.agent.run_search_step.bind_inputs(action, *state)
            self._bound_models[id(action)] = binding._replace(
                outputs=self._to_step(binding.outputs)
            )
        return self._bound_models[id(action)]

    def get_parallelism(self) -> tuple[int, int | None]:
        agent = self.agent
        return agent.multiply_adds, agent.thread_count if agent.has_threaded_kernel else 1

    def _to_step(self, outputs: Outputs) -> Step:
        logits, value, reward, *state = outputs
        if (constants := self._step_constants.get(len(value))) is None:
            legal = (
                self.inner_candidate_mask.repeat(len(value), 1) if self.actions.continuous else None
            )
            constants = self.agent.search_step.discount.repeat(len(value)), legal
            if value.is_cuda:  # where they would cost kernels in every simulation
                self._step_constants[len(value)] = constants
        return Step(tuple(state), logits, value, reward, *constants)

    def run_search(
        self,
        agent_input: AgentInput,
        explore: bool,
        generator: torch.Generator | None,
        temperature: Temperature,
        keep_tree: bool = False,
    ) -> tuple[PolicyOutput, Found]:
        agent, candidates = self.agent, None
        if agent_input.observation[0].device != agent.device:
            agent_input = tree_map(lambda tensor: tensor.to(agent.device), agent_input)
        latent, logits, value, *memory = agent.run_initial_inference(agent_input)
        if self._zero_state is None or self._zero_state.latent.shape != latent.shape:
            self._zero_state = agent.search_step.recurrent.create_initial_state(latent)
        state = SearchState(latent, self._zero_state.prefix)
        if self.actions.continuous:
            noise = self._sample_noise(len(latent), explore, generator)
            scaled_noise = noise * self.std_multipliers[:, None] if explore else noise
            candidates = SquashedGaussian.from_outputs(logits).sample(scaled_noise)
            if explore:  # a policy that has saturated at a bound would never sample other actions
                candidates = torch.where(self.policy_free_mask, noise.tanh(), candidates)
            state = state._replace(candidates=CandidateActions(candidates, noise))
            logits = torch.zeros_like(noise[:, :, 0])
            if agent.run_support_penalty:
                (logits,) = agent.run_support_penalty(latent, candidates)
        elif explore:  # otherwise repeated searches would sharpen the policy without limit
            logits = logits * self.settings.prior_weight
        root = self._create_root(state, logits, value, agent_input.legal)
        found = self.searcher(
            root, explore, generator=generator, keep_tree=keep_tree, temperature=temperature
        )
        action = found.action
        if candidates is not None:
            action = candidates[torch.arange(len(action), device=action.device), action]
        policy = found.policy
        if policy.shape != logits.shape:  # the tree is as wide as the chance codes
            policy = policy[:, : logits.shape[1]]
        output = PolicyOutput(action, policy, self.agent.get_search_value(found), value, candidates)
        return output._replace(memory=memory[0]) if memory else output, found

    def _create_root(
        self, state: SearchState, logits: Tensor, value: Tensor, legal: Tensor | None
    ) -> Root:
        return Root(state.to_tensors(), logits, value, legal)

    def _sample_noise(
        self, row_count: int, explore: bool, generator: torch.Generator | None
    ) -> Tensor:
        """Return noise [B, A, D]. It is zero for the first candidate, the policy's mode."""
        noise = self.fixed_noise.repeat(row_count, 1, 1)
        if explore:
            device = generator.device if generator else noise.device
            noise.copy_(torch.randn(noise.shape, generator=generator, device=device))
        noise[:, 0] = 0
        return noise


def _create_antithetic_noise(count: int, dimension_count: int, max_deviation: float) -> Tensor:
    """Return the noise [1, A, D] of every search outside self-play, so that acting is repeatable.

    The samples come in opposite pairs, up to `max_deviation` standard deviations from the mode.
    """
    generator, pair_count = torch.Generator().manual_seed(0), count // 2
    directions = torch.randn(pair_count, dimension_count, generator=generator)
    directions *= math.sqrt(dimension_count) / directions.norm(dim=1, keepdim=True)
    # With an even `count`, the sample without an opposite is the nearest.
    lengths = max_deviation * MIN_NOISE_FRACTION ** torch.linspace(0, 1, pair_count)
    samples = directions * lengths[:, None]
    return torch.cat(
        [samples[:1] * 0, torch.stack([samples, -samples], 1).flatten(0, 1)[: count - 1].flip(0)]
    )[None]
