"""Plays a batch of B games between two policies to the end, without exploration."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lzapp.datamodules.games.chance import step_to_decision
from lzapp.datamodules.games.game import Game
from lzapp.datamodules.policy import AgentInput, Policy

RESIGN_ACTION = -1  # a policy returns it instead of an action to resign


class MoveBatch(NamedTuple):
    """One policy's moves, in the R games in which it was to move."""

    sign: int  # 1 for the first policy, and -1 for the second
    game_indices: Tensor  # int64 [R]
    agent_input: AgentInput
    action: Tensor  # [R]
    reward: Tensor  # [R], for the mover, including the chance outcomes that followed
    done: Tensor  # bool [R]
    is_truncated: Tensor  # bool [R]: ended by a move limit, and not by the rules


def play_games(
    game: Game,
    first: Policy,
    second: Policy,
    state: Tensor,
    seats: Tensor,
    generator: torch.Generator,
) -> Iterator[MoveBatch]:
    """Yield the moves of both policies in turn, until every game has ended.

    Args:
        game: The rules.
        first, second: The policies.
        state: [B, ...] decision nodes, which are updated in place.
        seats: int64 [B], the player that `first` controls in each game.
        generator: For the policies and the chance outcomes.
    """
    is_active = torch.ones_like(seats, dtype=torch.bool)
    move_counts = torch.zeros_like(seats)
    while is_active.any():
        for policy, sign, seat in ((first, 1, seats), (second, -1, 1 - seats)):
            rows = (is_active & (game.player(state) == seat)).nonzero()[:, 0]
            if not len(rows):
                continue
            agent_input = game.create_agent_input(state[rows], move_counts[rows])
            action = policy.select_actions(agent_input, False, generator).action.to(state.device)
            state[rows], reward, done = _apply_moves(game, agent_input, action, generator)
            move_counts[rows] += 1
            has_ended = done | (move_counts[rows] >= game.max_moves)
            is_active[rows] = ~has_ended
            is_truncated = has_ended & (~done | game.is_truncated(state[rows]))
            yield MoveBatch(sign, rows, agent_input, action, reward, has_ended, is_truncated)


def _apply_moves(
    game: Game, agent_input: AgentInput, action: Tensor, generator: torch.Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """Like `step_to_decision`. A resignation takes the first legal action, and ends in a loss."""
    assert agent_input.position is not None and agent_input.legal is not None
    has_resigned = action == RESIGN_ACTION
    action = action.where(~has_resigned, agent_input.legal.byte().argmax(1))
    next_state, reward, done = step_to_decision(game, agent_input.position, action, generator)
    return next_state, torch.where(has_resigned, -(game.win or 1.0), reward), done | has_resigned
