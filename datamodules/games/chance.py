"""Transitions that sample chance nodes until a player decides. B positions, O outcomes."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lzapp.datamodules.pytree import tree_index, tree_map
from lzapp.errors import LzappError

MAX_CHANCE_STEPS = 1000  # bounds consecutive chance nodes, and attempts at an initial position
CHANCE_LOOP_MESSAGE = (
    f"chance moves {MAX_CHANCE_STEPS:,} times in a row without reaching a decision node"
)


class GameDynamics(Protocol):
    """The members of `Game` that define its transitions, as documented there."""

    outcomes: int

    def initial(self, count: int, generator: torch.Generator) -> Tensor: ...

    def chance(self, state: Tensor) -> Tensor: ...

    def step(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]: ...

    def player(self, state: Tensor) -> Tensor: ...


class GameTransition(NamedTuple):
    """The result of one or more consecutive moves."""

    state: Tensor  # [B, ...]
    reward: Tensor  # [B], for the player who moved first
    done: Tensor  # bool [B]
    sign: Tensor  # [B]: -1 where `state` is from the other player's perspective, otherwise 1


def create_identity_transition(state: Tensor) -> GameTransition:
    """Return the transition of zero moves from the non-terminal CPU positions `state`."""
    reward = torch.zeros(len(state))
    return GameTransition(state, reward, reward.bool(), torch.ones(len(state)))


def apply_action(game: GameDynamics, state: Tensor, action: Tensor) -> GameTransition:
    """Apply one action or chance outcome, int64 [B], to `state`."""
    next_state, reward, done = game.step(state, action)
    sign = torch.where(game.player(state) == game.player(next_state), 1.0, -1.0)
    return GameTransition(next_state, reward, done, sign)


def apply_outcome(
    game: GameDynamics, transition: GameTransition, outcome: Tensor
) -> GameTransition:
    """Extend `transition` by one chance `outcome`, int64 [B]."""
    state, reward, done, sign = apply_action(game, transition.state, outcome)
    reward = transition.reward + transition.sign * reward.float()
    return GameTransition(state, reward, done, transition.sign * sign)


def get_chance_probabilities(game: GameDynamics, transition: GameTransition) -> Tensor:
    """Return [B, O] for `transition.state`, with zeros at decision nodes and terminal nodes."""
    return game.chance(transition.state).float().masked_fill(transition.done[:, None], 0)


def sample_uniform(count: int, generator: torch.Generator | None) -> Tensor:
    """Return [count] uniform samples in [0, 1) on the CPU, where games with chance run."""
    device = generator.device if generator else None
    return torch.rand(count, generator=generator, device=device).cpu()


def select_outcomes(probabilities: Tensor, uniform_samples: Tensor) -> Tensor:
    """Map `uniform_samples`, [B], to outcomes, int64 [B], by the inverse CDF of [B, O].

    An outcome with probability 0 is never selected.
    """
    cumulative = probabilities.cumsum(1)
    return torch.searchsorted(cumulative, (1 - uniform_samples[:, None]) * cumulative[:, -1:])[:, 0]


def sample_outcomes(probabilities: Tensor, generator: torch.Generator | None) -> Tensor:
    """Return one outcome, int64 [B], from each row of `probabilities`, [B, O]."""
    return select_outcomes(probabilities, sample_uniform(len(probabilities), generator))


def resolve_chance_nodes(
    game: GameDynamics, transition: GameTransition, generator: torch.Generator | None
) -> GameTransition:
    """Extend `transition` by sampled outcomes until every row is a decision node or terminal.

    Raises:
        LzappError: There are more than `MAX_CHANCE_STEPS` consecutive chance nodes.
    """
    transition = transition._replace(reward=transition.reward.float())
    for _ in range(MAX_CHANCE_STEPS):
        probabilities = get_chance_probabilities(game, transition)
        rows = probabilities.any(1).nonzero()[:, 0]
        if not len(rows):
            return transition
        uniform_samples = sample_uniform(len(probabilities), generator)
        outcome = select_outcomes(probabilities[rows], uniform_samples[rows])
        extended = apply_outcome(game, tree_index(transition, rows), outcome)
        transition = tree_map(
            lambda old, new, rows=rows: old.index_copy(0, rows, new), transition, extended
        )
    raise LzappError(f"In {type(game).__name__}, {CHANCE_LOOP_MESSAGE}.")


def step_to_decision(
    game: GameDynamics, state: Tensor, action: Tensor, generator: torch.Generator | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Like `game.step`, but also sample the chance nodes that follow `action`."""
    if not game.outcomes:
        return game.step(state, action)
    return resolve_chance_nodes(game, apply_action(game, state, action), generator)[:3]


def advance_to_decision(
    game: GameDynamics, state: Tensor, generator: torch.Generator | None
) -> GameTransition:
    """Sample any pending chance nodes of the non-terminal positions `state`."""
    transition = create_identity_transition(state)
    return resolve_chance_nodes(game, transition, generator) if game.outcomes else transition


def sample_initial_states(game: GameDynamics, count: int, generator: torch.Generator) -> Tensor:
    """Return the first decision nodes of `count` games. One that ends earlier is resampled.

    Raises:
        LzappError: No decision node is reached in `MAX_CHANCE_STEPS` attempts.
    """
    states: list[Tensor] = []
    for _ in range(MAX_CHANCE_STEPS):
        state, _, done, _ = advance_to_decision(game, game.initial(count, generator), generator)
        states.append(state[~done])
        count = int(done.sum())
        if not count:
            return torch.cat(states)
    raise LzappError(f"In {type(game).__name__}, chance ends every game before a player decides.")
