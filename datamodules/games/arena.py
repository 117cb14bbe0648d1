"""Batched matches between two policies, from random openings that are played from both seats."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain

import torch

from lzapp.datamodules.distributed import RankInfo
from lzapp.datamodules.games.checker import find_first_difference
from lzapp.datamodules.games.game import Game, sample_openings
from lzapp.datamodules.games.rollout import play_games
from lzapp.datamodules.policy import Policy
from lzapp.datamodules.seeding import make_generator
from lzapp.errors import LzappError
from lzapp.kernels.execution.devices import CPU

# Called after each step with the number of episodes that have just ended.
ProgressCallback = Callable[[int], object]
SINGLE_PROCESS = RankInfo()
Z_95 = 1.96


@dataclass(frozen=True)
class MatchResult:
    """The games of a match, from the first policy's perspective."""

    returns: list[float]
    distinct_game_count: int | None = None  # differing in seat, opening or moves; None means all
    lengths: list[int] = field(default_factory=list)  # both players' moves after the opening
    truncated_indices: frozenset[int] = frozenset()  # of the games that a move limit ended

    @property
    def wins(self) -> int:
        """The number of games with a positive return."""
        return sum(game_return > 0 for game_return in self.returns)

    @property
    def draws(self) -> int:
        """The number of games that terminated with a return of 0."""
        return sum(map(self._is_draw, range(len(self.returns))))

    @property
    def losses(self) -> int:
        """The number of games with a negative return."""
        return sum(game_return < 0 for game_return in self.returns)

    @property
    def score(self) -> float:
        """The fraction of points won. A draw, or a truncated game with return 0, counts half."""
        return (self.wins + self.returns.count(0) / 2) / len(self.returns)

    def compute_elo(self) -> tuple[float, float, float]:
        """Return the Elo difference and the two ends of its 95% Wilson interval.

        The interval is conservative if there are draws. It counts identical games once, since they
        are not independent samples.
        """
        count = self.distinct_game_count or len(self.returns)
        score = self.score
        denominator = 1 + Z_95**2 / count
        center = (score + Z_95**2 / (2 * count)) / denominator
        variance = score * (1 - score) / count + (Z_95 / (2 * count)) ** 2
        radius = Z_95 * math.sqrt(variance) / denominator
        return _score_to_elo(score), _score_to_elo(center - radius), _score_to_elo(center + radius)

    def get_episode_metrics(self) -> list[dict[str, float]]:
        """Return the metrics of each game. They include "cut" only if some game was truncated."""
        episodes = []
        for index, game_return in enumerate(self.returns):
            metrics = {
                "return": game_return,
                "wins": float(game_return > 0),
                "draws": float(self._is_draw(index)),
                "losses": float(game_return < 0),
                "length": float(self.lengths[index]),
            }
            if self.truncated_indices:
                metrics["cut"] = float(index in self.truncated_indices)
            episodes.append(metrics)
        return episodes

    def _is_draw(self, index: int) -> bool:
        return self.returns[index] == 0 and index not in self.truncated_indices


def _score_to_elo(score: float) -> float:
    if not 1e-9 < score < 1 - 1e-9:
        return math.copysign(math.inf, score - 0.5)
    return 400 * math.log10(score / (1 - score))


def play_match(
    game: Game,
    first: Policy,
    second: Policy,
    games: int,
    seed: int,
    ranks: RankInfo = SINGLE_PROCESS,
    device: torch.device = CPU,
    opening_moves: int | None = None,
    progress_callback: ProgressCallback | None = None,
) -> MatchResult:
    """Play a match without exploration. Games 2i and 2i + 1 share an opening, with seats swapped.

    Args:
        game: A two-player game.
        first, second: The policies. The result is from the perspective of `first`.
        games: The number of games, over all ranks.
        seed: Determines the openings, the chance outcomes and the policies' random numbers.
        ranks: The processes that share the games. Each returns the whole result.
        device: The device of the policies' networks.
        opening_moves: The maximum number of random moves in an opening. The default is from 1 to
            6, so that an opening rarely decides its game.
        progress_callback: Called after each move with the number of games that it ended.

    Raises:
        LzappError: A policy searches the rules of a different game.
    """
    if not games:
        return MatchResult([])
    if opening_moves is None:
        opening_moves = min(max(game.max_moves // 9, 1), 6)
    _require_same_game(game, first)
    _require_same_game(game, second)
    device = game.get_rules_device(device)
    game_indices = torch.tensor(ranks.get_shard_indices(games), dtype=torch.int64)
    generator = make_generator(seed, "openings")
    openings = sample_openings(game, (games + 1) // 2, opening_moves, generator)[game_indices // 2]
    seats = (game_indices % 2).to(device)

    returns = torch.zeros(len(seats), device=device)
    is_truncated = torch.zeros_like(seats, dtype=torch.bool)
    actions = []  # each int64 [games], with -1 in the games that did not move
    generator = make_generator(seed, "match", ranks.rank)
    for moves in play_games(game, first, second, openings.to(device, copy=True), seats, generator):
        actions.append(torch.full_like(seats, -1).index_copy_(0, moves.game_indices, moves.action))
        returns[moves.game_indices] += moves.sign * moves.reward
        is_truncated[moves.game_indices] = moves.is_truncated
        if progress_callback:
            progress_callback(int(moves.done.sum()))

    # Each record is a game's seat followed by its actions.
    records = [[x for x in row if x >= 0] for row in torch.stack([seats, *actions], 1).tolist()]
    local_result = (
        returns.tolist(),
        [(x.numpy().tobytes(), *record) for x, record in zip(openings, records, strict=True)],
        [len(record) - 1 for record in records],
        game_indices[is_truncated.cpu()].tolist(),
    )
    all_returns, trajectories, lengths, truncated_indices = (
        list(chain(*shards)) for shards in zip(*ranks.all_gather(local_result), strict=True)
    )
    # With chance, each game has independent outcomes.
    distinct_count = games if game.outcomes else len(set(trajectories))
    return MatchResult(all_returns, distinct_count, lengths, frozenset(truncated_indices))


def _require_same_game(game: Game, policy: Policy) -> None:
    """Refuse an agent for other rules: it would search those, whichever game the match plays."""
    agent_game = getattr(policy, "game", None)
    if agent_game is None or agent_game is game:
        return
    if method := find_first_difference(game, agent_game):
        raise LzappError(
            f"An agent is for other rules than this match: its {type(agent_game).__name__} and "
            f"the match's {type(game).__name__} differ in {method}."
        )
    for member in getattr(policy, "members", {}).values():
        _require_same_game(game, member)
