"""Scores a policy on solved positions in Kaggle's refmoves1k format."""

import itertools
import json
import math
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from lzapp.datamodules.distributed import RankInfo
from lzapp.datamodules.games.game import Game
from lzapp.datamodules.policy import Policy
from lzapp.errors import LzappError, require

POSITION_BATCH_SIZE = 512


class SolvedPositions(NamedTuple):
    """P positions, with the exact score of each of the A actions."""

    state: Tensor  # [P, ...]
    move_scores: Tensor  # [P, A]: above 0 wins, 0 draws, below 0 loses


def read_positions(path: str | Path, game: Game) -> SolvedPositions:
    """Read a JSON Lines file whose objects have the keys "board" and "move score".

    Raises:
        LzappError: The file is unreadable or empty, or a line is invalid.
    """
    try:
        text = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise LzappError(f"Cannot read {path} as UTF-8 text: {error}") from error
    rows = []
    for line_number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                rows.append(_parse_line(line, game))
        except ValueError as error:
            cause = f"not JSON ({error.msg})." if isinstance(error, json.JSONDecodeError) else error
            raise LzappError(f"{path}, line {line_number}: {cause}") from error
    require(rows, f"{path} holds no positions.")
    return SolvedPositions(*map(torch.stack, zip(*rows, strict=True)))


def _parse_line(line: str, game: Game) -> tuple[Tensor, Tensor]:
    record = json.loads(line)
    require(isinstance(record, dict), "each line must be one JSON object.")
    for key in ("board", "move score"):
        values = record.get(key)
        require(
            isinstance(values, list)
            and all(type(value) in (int, float) and math.isfinite(value) for value in values),
            f"'{key}' must be a list of numbers.",
        )
    scores = record["move score"]
    require(len(scores) == game.actions, f"{len(scores)} move scores for {game.actions} moves.")
    return game.from_board(record["board"]), torch.tensor(scores, dtype=torch.float32)


def score_positions(
    positions: SolvedPositions, game: Game, agent: Policy, ranks: RankInfo, device: torch.device
) -> dict[str, list[float]]:
    """Score the actions of `agent` on this rank's shard of `positions`.

    Returns:
        For each position 0 or 1 under "good_moves", if the action keeps the game-theoretic result,
        and under "perfect_moves", if it also has the best score.
    """
    good_moves, perfect_moves = [], []
    indices = ranks.get_shard_indices(len(positions.state))
    for rows in map(list, itertools.batched(indices, POSITION_BATCH_SIZE)):
        state = positions.state[rows]
        scores = positions.move_scores[rows]
        agent_input = game.create_agent_input(state.to(game.get_rules_device(device)))
        action = agent.select_actions(agent_input).action.cpu()[:, None]
        legal = game.legal(state)
        best_score = scores.masked_fill(~legal, -math.inf).amax(1)
        score = scores.gather(1, action)[:, 0]
        is_legal = legal.gather(1, action)[:, 0]
        good_moves += (is_legal & (score.sign() == best_score.sign())).float().tolist()
        perfect_moves += (is_legal & (score == best_score)).float().tolist()
    return {"good_moves": good_moves, "perfect_moves": perfect_moves}
