"""The AlphaZero agent, which searches with a game's rules instead of a learned model. B rows."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lzapp.datamodules.games.chance import GameTransition, apply_action, sample_uniform
from lzapp.datamodules.games.chance_search import pad_root_to_outcomes, step_with_chance
from lzapp.datamodules.games.game import Game, restrict_to_preferred
from lzapp.datamodules.policy import AgentInput, PolicyOutput
from lzapp.errors import require
from lzapp.kernels.execution.cpu_runner import CpuRunner
from lzapp.kernels.search.api import Searcher
from lzapp.kernels.search.records import Found, Root, Step
from lzapp.kernels.search.rules import SelectionRule, Temperature, create_rule
from lzapp.lightning_modules.agents.agent import is_interactive
from lzapp.lightning_modules.agents.search_agent import SearchAgent, TreeSearch
from lzapp.lightning_modules.networks.components import are_capturable
from lzapp.lightning_modules.networks.inference import PolicyValueInference

CACHE_BYTES = 2**24  # for each thread
MIN_CACHED_MULTIPLY_ADDS = 200_000  # from this network size on, a lookup is faster than evaluation
MIN_SHARD_ROWS = 16
INTERACTIVE_LEAVES = 4  # the default `parallel_leaves` when a user waits for one position


class AlphaZeroAgent(SearchAgent):
    """Searches with the rules of a game. Raises LzappError if the environment is not a game."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        require(self.game, "AlphaZero searches a game's rules, and this environment has none.")
        components = (self.network.representation, self.network.prediction)
        self.run_network = self._create_runner(PolicyValueInference(self.network), *components)
        self.is_search_capturable = are_capturable(*components)
        self._count_multiply_adds(self.network)

    def _count_shards(self, row_count: int) -> int:
        # With a small network or batch the Python rules dominate, and threads only slow them down.
        if self.multiply_adds < MIN_CACHED_MULTIPLY_ADDS:
            return 1
        return min(super()._count_shards(row_count), row_count // MIN_SHARD_ROWS)

    def _create_tree_search(self) -> TreeSearch:
        return AlphaZeroSearch(self)


class EvaluationCache:
    """Caches the logits and value from `evaluate` by position, across searches and games."""

    def __init__(self, evaluate: Callable[[Tensor], tuple[Tensor, ...]], action_count: int) -> None:
        self.evaluate = evaluate
        self.row_by_key: dict[bytes, int] = {}
        self.outputs = np.zeros(
            (CACHE_BYTES // (4 * action_count + 256), action_count + 1), np.float32
        )

    def __call__(self, observation: Tensor, needed: Tensor) -> tuple[Tensor, Tensor]:
        """Return logits [B, A] and values [B], which are arbitrary where `needed` is false."""
        row_by_key = self.row_by_key
        flat = observation.numpy().reshape(len(observation), -1)
        flat = np.packbits(flat, 1) if flat.dtype == bool else np.ascontiguousarray(flat)
        keys = flat.view(f"V{flat[0].nbytes}")[:, 0].tolist()
        if len(row_by_key) + len(keys) > min(len(self.outputs), CACHE_BYTES // len(keys[0])):
            row_by_key.clear()
        if len(keys) > len(self.outputs):
            self.outputs = np.zeros((len(keys), self.outputs.shape[1]), np.float32)
        old_count = len(row_by_key)
        requests = zip(keys, needed.tolist(), strict=True)
        row_indices = np.array(
            [
                row_by_key.setdefault(key, len(row_by_key)) if is_needed else 0
                for key, is_needed in requests
            ]
        )
        if len(row_by_key) > old_count:
            sources = np.empty(len(row_by_key) - old_count, np.int64)
            new_indices = np.flatnonzero((row_indices >= old_count) & needed.numpy())
            sources[row_indices[new_indices] - old_count] = new_indices
            try:
                logits, value = self.evaluate(torch.from_numpy(observation.numpy()[sources]))
            except BaseException:
                row_by_key.clear()  # the new keys would otherwise map to stale outputs
                raise
            self.outputs[old_count : len(row_by_key), :-1] = logits.numpy()
            self.outputs[old_count : len(row_by_key), -1] = value.numpy()
        return torch.from_numpy(self.outputs[row_indices, :-1]), torch.from_numpy(
            self.outputs[row_indices, -1]
        )


class GameStep(nn.Module):
    """The part of a search step that the rules of `game` compute, with `discount` for each move."""

    def __init__(self, game: Game, discount: float) -> None:
        super().__init__()
        self.game, self.discount = game, discount

    def forward(self, state: Tensor, action: Tensor) -> tuple[Tensor, ...]:
        """Return `describe_leaves` for the moves `action` [B] in the positions `state`."""
        return self.describe_leaves(apply_action(self.game, state, action))

    def describe_leaves(self, transition: GameTransition) -> tuple[Tensor, ...]:
        """Return (observation, is not terminal, state, reward, discount, legal) of its leaves."""
        game = self.game
        state, reward, done, sign = transition
        discount = sign * self.discount
        legal = game.legal(state)
        if game.win is not None and (tactics := game.tactics(state)):
            # Treat a position with an immediate win, or with only blunders, as terminal.
            legal = legal & ~tactics.blunders
            won = tactics.wins.any(1)
            is_decided = (won | ~legal.any(1)) & ~done
            outcome = torch.where(won, game.win, -game.win * self.discount)
            reward = reward + is_decided * discount * outcome
            done = done | is_decided
        is_live = ~done
        return game.observe(state), is_live, state, reward, discount * is_live, legal


class AlphaZeroSearch(TreeSearch):
    """One thread's search over game positions."""

    def __init__(self, agent: AlphaZeroAgent) -> None:
        assert agent.game is not None
        self.agent = agent
        self.game = agent.game
        self.discount = agent.settings.discount
        self.game_device = self.game.get_rules_device(agent.device)
        self.return_scale = agent.network.value_support.return_scale.to(self.game_device)
        self.game_step = GameStep(self.game, self.discount)
        # For a few rows, compiled rules are about ten times faster.
        self.run_rules = CpuRunner(self.game_step) if self.game.is_traceable else self.game_step
        self._create_searchers()
        # [B * L]; all moves in a tree use the same sampled outcomes
        self.chance_offset = torch.zeros(0)
        self.cache = None
        if agent.device.type == "cpu" and agent.multiply_adds >= MIN_CACHED_MULTIPLY_ADDS:
            self.cache = EvaluationCache(agent.run_network, self.game.actions)

    def _create_rule(self, default_leaves: int = 1) -> SelectionRule:
        """Return the selection rule, with the value of a win in units of the return scale."""
        if not self.game.win or self.discount != 1:  # a discounted win is no longer the best
            return create_rule(self.agent.settings, math.inf, default_leaves)
        win = 1.0 if self.return_scale.is_meta else self.game.win / float(self.return_scale)
        return create_rule(self.agent.settings, (1 - 1e-6) * win, default_leaves)

    def _create_searchers(self) -> None:
        agent = self.agent
        self.searcher = Searcher(self._step, self._create_rule(), agent.is_search_capturable)
        self.interactive_searcher = self.searcher
        # With chance nodes, the outcomes of one leaf already make a batch.
        if agent.is_cpu and not self.game.outcomes:
            self.interactive_searcher = Searcher(
                lambda state, action: self._evaluate_leaves(self.run_rules(state, action)),
                self._create_rule(INTERACTIVE_LEAVES),
            )

    def on_weights_changed(self) -> None:
        self.return_scale.copy_(self.agent.network.value_support.return_scale)
        if self._create_rule() != self.searcher.rule:
            self._create_searchers()
        if self.cache:
            self.cache.row_by_key.clear()

    def _evaluate_positions(self, observation: Tensor, needed: Tensor) -> tuple[Tensor, ...]:
        observation = observation[:, None]
        if self.cache:
            return self.cache(observation, needed)
        row_count = len(observation)
        if self.game.outcomes and not self.agent.is_cpu:
            # The number of rows varies, and powers of four bound the number of graphs to capture.
            observation = observation[
                torch.arange(4 ** math.ceil(math.log2(row_count) / 2)) % row_count
            ]
        outputs = self.agent.run_network(observation.to(self.agent.device))
        return tuple(output[:row_count].to(self.game_device) for output in outputs)

    def _step(self, state: Tensor, action: Tensor) -> Step:
        transition = apply_action(self.game, state, action)
        if not self.game.outcomes:
            return self._evaluate_transition(transition)
        return step_with_chance(
            self.game, transition, self._evaluate_transition, self.chance_offset, self.return_scale
        )

    def _evaluate_transition(self, transition: GameTransition) -> Step:
        return self._evaluate_leaves(self.game_step.describe_leaves(transition))

    def _evaluate_leaves(self, leaves: tuple[Tensor, ...]) -> Step:
        observation, is_live, state, reward, discount, legal = leaves
        logits, value = self._evaluate_positions(observation, is_live)
        return Step(state, logits, value, reward / self.return_scale, discount, legal)

    def run_search(
        self,
        agent_input: AgentInput,
        explore: bool,
        generator: torch.Generator | None,
        temperature: Temperature,
        keep_tree: bool = False,
    ) -> tuple[PolicyOutput, Found]:
        assert agent_input.position is not None and agent_input.legal is not None
        state = agent_input.position.to(self.game_device)
        legal = agent_input.legal.to(self.game_device)
        if tactics := self.game.tactics(state):
            legal = restrict_to_preferred(
                restrict_to_preferred(legal, tactics.wins), ~tactics.blunders
            )
        logits, value = self._evaluate_positions(
            self.game.observe(state), torch.ones_like(legal[:, 0])
        )
        is_explained = keep_tree and len(state) == 1  # it must show the search of `act`
        searcher = (
            self.interactive_searcher if is_interactive.get() or is_explained else self.searcher
        )
        if self.game.outcomes:  # a fixed sample of outcomes would bias the self-play targets
            self.chance_offset = (
                sample_uniform(len(state), generator) if explore else torch.full_like(value, 0.5)
            ).repeat_interleave(searcher.rule.parallel_leaves)
        found = searcher(
            pad_root_to_outcomes(self.game, Root(state, logits, value, legal)),
            explore,
            generator=generator,
            keep_tree=keep_tree,
            temperature=temperature,
        )
        policy = found.policy[:, : self.game.actions]
        return PolicyOutput(found.action, policy, self.agent.get_search_value(found), value), found
