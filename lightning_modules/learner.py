"""One learner: a network, its losses, and the frozen copies that search. Plain PyTorch."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lzapp.configs.model_settings import ModelSettings, SearchSettings
from lzapp.datamodules.distributed import RankInfo, is_distributed
from lzapp.datamodules.games.arena import MatchResult, play_match
from lzapp.datamodules.games.game import Game
from lzapp.datamodules.replay.buffer import Batch, ReplaySpec
from lzapp.datamodules.spaces.spaces import Spaces
from lzapp.kernels.execution.cuda_graphs import compile_fused, supports_graphs
from lzapp.kernels.execution.devices import CPU, has_bfloat16, uses_triton
from lzapp.lightning_modules.agents.alphazero import AlphaZeroAgent
from lzapp.lightning_modules.agents.muzero import MuZeroAgent
from lzapp.lightning_modules.agents.search_agent import SearchAgent
from lzapp.lightning_modules.agents.stochastic_muzero import StochasticMuZeroAgent
from lzapp.lightning_modules.losses.auxiliary import add_auxiliary_losses
from lzapp.lightning_modules.losses.targets import Targets, compute_targets
from lzapp.lightning_modules.losses.total import LossOutput, compute_losses
from lzapp.lightning_modules.networks.components import are_capturable
from lzapp.lightning_modules.networks.network import Network
from lzapp.lightning_modules.settings_checks import require_consistent_settings
from lzapp.lightning_modules.update_compiler import CompiledLoss
from lzapp.lightning_modules.weight_averaging import TailAverager, load_averaged_weights

ONE_STEP_SEARCH_SETTINGS: dict[str, Any] = {
    "rule": "gumbel",
    "simulations": 1,
    "noise_scale": 0,
    "value": "policy",
}
# Dense weights times latent states in a batch. Above it, PyTorch's threads and bfloat16 may be
# faster than a compiled update; with neither, only the memory of a trace sets a limit.
MAX_COMPILED_MULTIPLY_ADDS = 300_000_000
MAX_COMPILED_CONV_WEIGHTS = 100_000
# Observation elements in a batch. A trace keeps many copies of them.
MAX_COMPILED_FRAME_ELEMENTS = 2**23


class Learner(nn.Module):
    """A trainable network, and the agents that search with frozen copies of its weights.

    The agents are not submodules, so neither DDP nor the optimiser sees them. A copy's version
    is the update count at which it last received the network's weights.

    Args:
        spaces: The observation and action spaces.
        settings: This learner's resolved settings.
        game: The rules, if the environment is a game.

    Raises:
        LzappError: The settings contradict each other or `spaces`.
    """

    def __init__(self, spaces: Spaces, settings: ModelSettings, game: Game | None) -> None:
        super().__init__()
        require_consistent_settings(spaces, settings)
        self.spaces = spaces
        self.settings = settings
        self.game = game
        self.network = Network(spaces, settings)
        self.auxiliary_loss_names = add_auxiliary_losses(self.network, settings)
        self.averager = TailAverager(settings.optimizer.averaged)
        if game and game.win:
            self.network.value_support.scale.clamp_(min=game.win)
        self.autocast: torch.dtype | None = None  # the Trainer's mixed precision
        self.actor_version = self.target_version = 0
        self.may_compile = False  # set by the training loop if the run amortises compilation
        self._compiled_loss: CompiledLoss | None = None
        targets = settings.targets
        actions = spaces.actions
        self.replay_spec = ReplaySpec(
            policy_width=settings.search.candidates if actions.continuous else actions.count,
            unroll=targets.unroll,
            td_steps=targets.td_steps,
            future_frames=targets.unroll if self.auxiliary_loss_names else 0,
            priority_alpha=targets.priority_alpha,
            priority_beta=targets.priority_beta,
            reanalyse=targets.reanalyse,
            memory_size=self.network.memory.state_size if self.network.memory else 0,
            sequence=targets.sequence,
            sequence_samples=targets.sequence_samples,
            needs_last_frame=bool(settings.loss.ending),
        )

    @property
    def is_gated(self) -> bool:
        """Whether the actor receives new weights only when they win a promotion match."""
        return self.settings.arena.gate is not None

    @property
    def device(self) -> torch.device:
        """The device of the network."""
        return self.network.value_support.scale.device

    @property
    def compute_dtype(self) -> torch.dtype | None:
        """The dtype of matrix products, or None for float32."""
        if self.autocast:
            return self.autocast
        if self.settings.optimizer.bfloat16 and has_bfloat16(self.device):
            return torch.bfloat16
        return None

    # Losses

    def forward(self, batch: Batch, progress: float) -> LossOutput:
        """Update the running statistics from `batch`, and return its losses.

        Args:
            batch: Sequences sampled from replay, on `device`.
            progress: The fraction of the run's updates that is complete, from 0 to 1.
        """
        targets = self._prepare_targets(batch, progress)
        return self._update_stochasticity(self._dispatch_losses(batch, targets))

    def compute_traceable_losses(self, batch: Batch, progress: float) -> LossOutput:
        """Compute `forward` in a form that can be compiled or captured as part of an update."""
        targets = self._prepare_targets(batch, progress)
        losses = self._compute_losses_for_tracing(self.network, batch, targets)
        return self._update_stochasticity(losses)

    def _prepare_targets(self, batch: Batch, progress: float) -> Targets:
        """Compute the targets, and update the supports and the observation statistics."""
        settings = self.settings
        network = self.network
        batch = network.value_support.calibrate_bins(batch)
        rollout_weight = None
        if settings.learns_model:
            network.prefix_support.calibrate_bins(batch)
            rollout_weight = network.stochasticity.get_rollout_weight(settings.search.trust)
        targets = compute_targets(
            batch,
            settings.targets,
            settings.search.discount,
            settings.network.prefix_horizon,
            progress,
            network.value_support.baseline,
            rollout_weight,
        )
        root_frames = [frames[:, : network.spaces.frame_stack] for frames in batch.frames]
        network.representation.update_statistics(root_frames)
        network.value_support.update_range(targets.value, targets.has_target)
        if settings.learns_model:
            network.prefix_support.update_range(targets.prefix, targets.has_target[:, :-1])
        return targets

    def _dispatch_losses(self, batch: Batch, targets: Targets) -> LossOutput:
        if self.should_compile(batch):
            if self._compiled_loss is None:
                self._compiled_loss = CompiledLoss(self.network, self._compute_losses_for_tracing)
            if losses := self._compiled_loss(self.guard_key, batch, targets):
                return losses
        return self._compute_losses(self.network, batch, targets)

    def _compute_losses_for_tracing(
        self, network: Network, batch: Batch, targets: Targets
    ) -> LossOutput:
        if supports_graphs(self.device):
            return self._compute_losses(network, batch, targets)
        return compute_losses(
            network, batch, targets, self.settings.loss, self.auxiliary_loss_names
        )

    def _compute_losses(self, network: Network, batch: Batch, targets: Targets) -> LossOutput:
        device = self.device
        use_torch_compile = self.settings.optimizer.compile
        if use_torch_compile == "cuda":
            use_torch_compile = device.type == "cuda" and uses_triton(device)
        loss_function = _get_fused_loss_function() if use_torch_compile else compute_losses
        autocast: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        if dtype := self.compute_dtype:
            # A cached cast of the weights would be stale in a CUDA graph. Lightning caches none.
            cache_enabled = device == CPU and not self.autocast
            autocast = torch.autocast(device.type, dtype, cache_enabled=cache_enabled)
        with autocast:
            return loss_function(
                network, batch, targets, self.settings.loss, self.auxiliary_loss_names
            )

    def _update_stochasticity(self, losses: LossOutput) -> LossOutput:
        if "leak" in losses.terms and self.training:
            self.network.stochasticity.update_estimate(losses.terms["leak"])
        return losses

    def get_learning_rate(self, update: int, total_updates: int, progress: float) -> float:
        """Return the rate of `update`, counted from 0: a warm-up, then a decay by `progress`."""
        settings = self.settings.optimizer
        rate = settings.lr * min(1.0, (update + 1) / max(settings.warmup * total_updates, 1))
        if progress <= settings.decay_from:
            return rate
        linear_factor = max(1 - progress, 0) / max(1 - settings.decay_from, 1e-9)
        return rate * (linear_factor if settings.decay == "linear" else 0.1)

    # Compilation

    def should_compile(self, batch: Batch) -> bool:
        """Return whether to compile or capture the update on `batch`. No timing is involved."""
        is_learning = self.training and torch.is_grad_enabled() and not torch.is_anomaly_enabled()
        if not (self.may_compile and is_learning):
            return False
        if supports_graphs(self.device):
            return self.supports_cuda_graph
        if self.autocast or self.settings.optimizer.compile is True or not batch.weight.is_cpu:
            return False
        max_multiply_adds = MAX_COMPILED_MULTIPLY_ADDS
        if torch.get_num_threads() == 1 and not self.compute_dtype:
            max_multiply_adds *= 10
        return (
            self._dense_weight_count * batch.policy.shape[:2].numel() <= max_multiply_adds
            and sum(map(torch.numel, batch.frames)) <= MAX_COMPILED_FRAME_ELEMENTS
        )

    @property
    def supports_cuda_graph(self) -> bool:
        """Whether the update can be captured.

        A user's component may synchronise with the host, and float16 scales the loss before the
        backward pass.
        """
        return self._is_capturable and self.compute_dtype != torch.float16

    @property
    def guard_key(self) -> tuple[Any, ...]:
        """The values, other than the network, that a compiled update treats as constants."""
        return self.settings, dict(self.settings.loss.extra_weights)

    @functools.cached_property
    def _is_capturable(self) -> bool:
        names = ["representation", "prediction", *self.auxiliary_loss_names]
        if self.settings.learns_model:
            names.append("dynamics")
        return are_capturable(*map(self.network.get_submodule, names))

    @functools.cached_property
    def _dense_weight_count(self) -> float:
        """The number of non-convolutional weights; infinite if oneDNN convolutions dominate."""
        weights = list(self.network.parameters())
        conv_weight_count = sum(weight.numel() for weight in weights if weight.ndim > 2)
        if self.settings.network.spatial or conv_weight_count > MAX_COMPILED_CONV_WEIGHTS:
            return math.inf
        return sum(map(torch.numel, weights)) - conv_weight_count

    # Agents

    def create_agent(self, search: SearchSettings | None = None) -> SearchAgent:
        """Return an agent with a copy of the current weights.

        Args:
            search: Its search settings; by default, the learner's settings for evaluation.
        """
        agent_class: type[SearchAgent] = AlphaZeroAgent
        if self.settings.learns_model:
            agent_class = StochasticMuZeroAgent if self.network.chance_model else MuZeroAgent
        search = search or self.settings.search.for_evaluation()
        # Validation runs in inference mode, whose tensors could not load new weights later.
        with torch.inference_mode(False):
            return agent_class(self.network, search, self.game, self.compute_dtype)

    def get_validation_agent(self) -> SearchAgent:
        """Return a cached evaluation agent, which keeps its CUDA graphs, with current weights."""
        return self._sync_agent(self._validation_agent)

    def _sync_agent(self, agent: SearchAgent) -> SearchAgent:
        agent.load_weights(self.network.state_dict())
        return agent

    @functools.cached_property
    def _validation_agent(self) -> SearchAgent:
        return self.create_agent()

    @functools.cached_property
    def _candidate_agent(self) -> SearchAgent:
        return self.create_agent(self.settings.search)

    @functools.cached_property
    def actor(self) -> SearchAgent:
        """The agent that collects experience."""
        return self.best_agent if self.is_gated else self.create_agent(self.settings.search)

    @functools.cached_property
    def target(self) -> SearchAgent:
        """The agent that reanalyses replay. It is `actor` if both are synchronised together."""
        search = self.settings.search
        if self.network.uses_q_gradient:  # the policy needs no target, and the value one step
            return self.create_agent(dataclasses.replace(search, **ONE_STEP_SEARCH_SETTINGS))
        targets = self.settings.targets
        if targets.target_every == targets.acting_every and not self.is_gated:
            return self.actor
        return self.create_agent(search)

    @functools.cached_property
    def best_agent(self) -> SearchAgent:
        """The agent with the weights that last won a promotion match."""
        return self.create_agent(self.settings.search)

    def get_frozen_agents(self) -> dict[str, SearchAgent]:
        """Return the agents that a checkpoint stores, by name, creating any that do not exist."""
        agents = {"actor": self.actor, "target": self.target}
        if self.spaces.players == 2:
            agents["best_agent"] = self.best_agent
        return agents

    def claim_stale_agents(self, update_count: int) -> set[SearchAgent]:
        """Return the agents that are due for new weights, and set their version to `update_count`.

        The caller must load the network's weights into them.
        """
        targets = self.settings.targets
        stale_agents = set()
        if update_count - self.actor_version >= targets.acting_every and not self.is_gated:
            self.actor_version = update_count
            stale_agents.add(self.actor)
        if update_count - self.target_version >= targets.target_every:
            self.target_version = update_count
            stale_agents.add(self.target)
        if stale_agents:
            self.broadcast_buffers()
        return stale_agents

    def apply_averaged_weights(self, update_count: int) -> None:
        """Load the averaged weights into the network, `target` and `actor`, as `update_count`.

        A gated actor is `best_agent`, which only `play_promotion_match` changes. No search may be
        running.
        """
        load_averaged_weights(self.network, self.averager.weights)
        self.broadcast_buffers()
        self._sync_agent(self.target)
        self.target_version = update_count
        if not self.is_gated:
            self._sync_agent(self.actor)
            self.actor_version = update_count

    def broadcast_buffers(self) -> None:
        """Copy rank 0's buffers to all ranks: batch-norm statistics differ after an update."""
        if is_distributed():
            for buffer in self.network.buffers():
                dist.broadcast(buffer, 0)

    def play_promotion_match(
        self, update_count: int, seed: int, ranks: RankInfo
    ) -> tuple[MatchResult, bool]:
        """Play the current weights against `best_agent`, which loads them if they win.

        Returns:
            The result for the current weights, and whether they were promoted.
        """
        assert self.game is not None
        self.broadcast_buffers()
        arena = self.settings.arena
        candidate = self._sync_agent(self._candidate_agent)
        match = play_match(
            self.game, candidate, self.best_agent, arena.games, seed, ranks, candidate.device
        )
        if arena.gate is None:
            is_promoted = match.wins >= match.losses
        else:
            decisive_games = match.wins + match.losses
            is_promoted = decisive_games > 0 and match.wins / decisive_games >= arena.gate
        if is_promoted:
            self._sync_agent(self.best_agent)
            if self.is_gated:
                self.actor_version = update_count
        return match, is_promoted

    def get_training_state(self) -> dict[str, Any]:
        """Return the frozen agents' weights, their versions and the averager's state."""
        agents = self.get_frozen_agents()
        weights = {name: agent.network.state_dict() for name, agent in agents.items()}
        versions = {"versions": [self.actor_version, self.target_version]}
        return weights | versions | self.averager.state_dict()

    def load_training_state(self, state: dict[str, Any]) -> None:
        """Restore the result of `get_training_state`."""
        self.actor_version, self.target_version = state["versions"]
        self.averager.load_state_dict(state)
        for name, agent in self.get_frozen_agents().items():
            agent.load_weights(state[name])


@functools.cache
def _get_fused_loss_function() -> Callable[..., LossOutput]:
    return compile_fused(compute_losses, dynamic=False)
