"""Fixed opponents: random play, and Monte Carlo tree search with random rollouts."""

import re

import torch
from torch import Tensor

from lzapp.datamodules.games.chance import GameTransition, apply_action, sample_uniform
from lzapp.datamodules.games.chance_search import pad_root_to_outcomes, step_with_chance
from lzapp.datamodules.games.game import Game, sample_legal_actions
from lzapp.datamodules.policy import AgentInput, Policy, PolicyOutput
from lzapp.errors import LzappError
from lzapp.kernels.search.api import search
from lzapp.kernels.search.records import Root, Step
from lzapp.kernels.search.rules import Puct

OPPONENT_PATTERN = re.compile(r"random|mcts(?::(\d+))?")


def make_opponent(name: str, game: Game) -> Policy:
    """Create the opponent `random`, `mcts:SIMULATIONS`, or `mcts`, which runs 100 simulations.

    Raises:
        LzappError: `name` is none of these.
    """
    if not (match := OPPONENT_PATTERN.fullmatch(name)):
        raise LzappError(f"Unknown opponent '{name}': use random, mcts or mcts:SIMULATIONS.")
    return RandomOpponent() if name == "random" else RolloutOpponent(game, int(match[1] or 100))


class RandomOpponent:
    """A `Policy` that is uniform over the legal actions."""

    def select_actions(
        self,
        agent_input: AgentInput,
        explore: bool = False,
        generator: torch.Generator | None = None,
    ) -> PolicyOutput:
        """Sample one legal action for each row. The values are 0."""
        legal = agent_input.legal
        assert legal is not None
        value = torch.zeros(len(legal), device=legal.device)
        policy = legal / legal.sum(1, keepdim=True)
        return PolicyOutput(sample_legal_actions(legal, generator), policy, value, value)


class RolloutOpponent:
    """A `Policy` that runs PUCT search, and evaluates each leaf by one random rollout."""

    def __init__(self, game: Game, simulations: int) -> None:
        self.game = game
        self.rule = Puct(simulations=simulations, c_init=2.0, proven_win=game.win or torch.inf)

    def select_actions(
        self,
        agent_input: AgentInput,
        explore: bool = False,
        generator: torch.Generator | None = None,
    ) -> PolicyOutput:
        """Search from `agent_input.position`. `explore` has no effect."""
        game = self.game
        state = agent_input.position
        assert state is not None

        def sample_logits(row_count: int) -> Tensor:
            """Return an almost uniform prior, which expands the actions in random order."""
            device = generator.device if generator else state.device
            noise = torch.rand(row_count, game.actions, generator=generator, device=device)
            return noise.to(state.device) / 100

        def evaluate_leaves(transition: GameTransition) -> Step:
            leaf, reward, done, sign = transition
            value = self._estimate_rollout_values(leaf, ~done, generator)
            logits = sample_logits(len(leaf))
            return Step(leaf, logits, value, reward, sign * ~done, game.legal(leaf))

        def step(parent: Tensor, action: Tensor) -> Step:
            transition = apply_action(game, parent, action)
            if not game.outcomes:
                return evaluate_leaves(transition)
            sample_offset = sample_uniform(len(parent), generator)
            return step_with_chance(game, transition, evaluate_leaves, sample_offset)

        legal = game.legal(state)
        value = self._estimate_rollout_values(state, legal.any(1), generator)
        root = pad_root_to_outcomes(game, Root(state, sample_logits(len(state)), value, legal))
        result = search(root, step, self.rule, explore=False)
        return PolicyOutput(result.action, result.policy[:, : game.actions], result.value, value)

    def _estimate_rollout_values(
        self, state: Tensor, is_active: Tensor, generator: torch.Generator | None
    ) -> Tensor:
        value = torch.zeros(len(state), device=state.device)
        if is_active.any():
            value[is_active] = self.game.random_returns(state[is_active], generator)
        return value
