"""An adapter from OpenSpiel's games of perfect information to the `Game` interface."""

import itertools
import math
from collections.abc import Iterator, Sequence, Sized
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from lzapp.datamodules.games.chance import sample_uniform
from lzapp.datamodules.games.game import Game
from lzapp.errors import format_suggestion, import_extra, require

if TYPE_CHECKING:
    from pyspiel import State

MAX_HISTORY_LENGTH = 8192  # actions and chance outcomes; it bounds the size of a position
STATE_CACHE_SIZE = 30_000  # in each of the cache's two generations
CHANCE_PLAYER = -1  # values of OpenSpiel's `current_player`
TERMINAL_PLAYER = -4
# OpenSpiel's state, its current player, and the player whose perspective applies: at a chance node,
# that of the previous move. A named tuple would take as long to construct as the state does.
CacheEntry = tuple["State", int, int]


def _create_entry(state: "State", previous_perspective: int) -> CacheEntry:
    player = state.current_player()
    if player == CHANCE_PLAYER:
        return state, player, previous_perspective
    return state, player, 0 if player == TERMINAL_PLAYER else player


def _get_cache_keys(moves: np.ndarray) -> list[bytes]:
    """Return each row's bytes without the zero padding, which NumPy's string dtype strips."""
    width = max(int(np.count_nonzero(moves.max(0, initial=0))), 1)
    return np.ascontiguousarray(moves[:, :width]).view(f"S{width * moves.itemsize}")[:, 0].tolist()


def _get_row_indices(rows: Sequence[Sized]) -> np.ndarray:
    """Return the index of its row for each item of the ragged `rows`."""
    return np.repeat(np.arange(len(rows)), list(map(len, rows)))


class OpenSpielGame(Game):
    """An OpenSpiel game. A position is its move history, each move plus one, padded with zeros.

    Positions are thus plain tensors, as in any other game. A cache maps them to OpenSpiel's states.

    Args:
        name: A registered name, optionally with parameters, such as `go(board_size=9)`.
        parameters: The game's parameters, if `name` has none.

    Raises:
        LzappError: The game is unknown, or search on its rules is not possible.
    """

    def __init__(self, name: str, **parameters: Any) -> None:
        pyspiel = import_extra("pyspiel", "openspiel", f"openspiel:{name}")
        known_names = pyspiel.registered_names()
        base_name = name.partition("(")[0]
        require(
            base_name in known_names,
            f"OpenSpiel has no game '{base_name}'.{format_suggestion(base_name, known_names)}",
        )
        game = pyspiel.load_game(name, parameters) if parameters else pyspiel.load_game(name)
        self.pyspiel_game = game
        self.players = game.num_players()
        self.actions = game.num_distinct_actions()
        info = game.get_type()
        for is_supported, reason in (
            (self.players <= 2, "has more than two players"),
            (info.dynamics == info.Dynamics.SEQUENTIAL, "has simultaneous moves"),
            (info.information == info.Information.PERFECT_INFORMATION, "has hidden information"),
            (
                info.chance_mode != info.ChanceMode.SAMPLED_STOCHASTIC,
                "has no outcome probabilities",
            ),
            (info.utility == info.Utility.ZERO_SUM or self.players == 1, "is not zero-sum"),
            (info.provides_observation_tensor, "has no observation tensor"),
        ):
            require(
                is_supported,
                f"OpenSpiel's {name} {reason}, which search on the rules cannot handle.",
            )
        max_length = game.max_game_length()
        if info.chance_mode != info.ChanceMode.DETERMINISTIC:
            self.outcomes = game.max_chance_outcomes()
            max_length = game.max_history_length()
        self.max_moves = min(max_length, MAX_HISTORY_LENGTH)
        if info.reward_model == info.RewardModel.TERMINAL and self.players == 2:
            self.win = game.max_utility()
        self.observation_shape = game.observation_tensor_shape()
        self._recent_cache: dict[bytes, CacheEntry] = {}
        self._older_cache: dict[bytes, CacheEntry] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_recent_cache": {}, "_older_cache": {}}

    def _get_entries(self, state: Tensor) -> list[CacheEntry]:
        if len(self._recent_cache) > STATE_CACHE_SIZE:
            self._older_cache = self._recent_cache
            self._recent_cache = {}
        cache = self._recent_cache
        moves = state.numpy()
        keys = _get_cache_keys(moves)
        entries: list[Any] = list(map(cache.get, keys))
        if not all(entries):
            for row, key in enumerate(keys):
                entry = cache.get(key) or self._older_cache.get(key)
                entries[row] = cache[key] = entry or self._replay_moves(moves[row])
        return entries

    def _replay_moves(self, moves: np.ndarray) -> CacheEntry:
        state = self.pyspiel_game.new_initial_state()
        perspective = 0
        for move in moves[moves > 0].tolist():
            *_, perspective = _create_entry(state, perspective)
            state.apply_action(move - 1)
        return _create_entry(state, perspective)

    def initial(self, count: int, generator: torch.Generator) -> Tensor:
        dtype = torch.int16 if max(self.actions, self.outcomes) < 2**15 else torch.int32
        return torch.zeros(count, self.max_moves, dtype=dtype)

    def legal(self, state: Tensor) -> Tensor:
        action_lists = [
            node.legal_actions() if player >= 0 else ()
            for node, player, _ in self._get_entries(state)
        ]
        actions = np.fromiter(itertools.chain.from_iterable(action_lists), np.intp)
        legal = np.zeros((len(state), self.actions), bool)
        legal[_get_row_indices(action_lists), actions] = True
        return torch.from_numpy(legal)

    def chance(self, state: Tensor) -> Tensor:
        outcome_lists = [
            node.chance_outcomes() if player == CHANCE_PLAYER else ()
            for node, player, _ in self._get_entries(state)
        ]
        flat_pairs = itertools.chain.from_iterable(itertools.chain.from_iterable(outcome_lists))
        outcomes, values = np.fromiter(flat_pairs, float).reshape(-1, 2).T
        probabilities = np.zeros((len(state), self.outcomes), np.float32)
        probabilities[_get_row_indices(outcome_lists), outcomes.astype(np.intp)] = values
        return torch.from_numpy(probabilities)

    def step(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        next_state = state.numpy().copy()
        lengths = (next_state == 0).argmax(1)
        next_state[np.arange(len(state)), lengths] = action.numpy() + 1
        parents = self._get_entries(state)
        children = [
            _create_entry(node.child(move), perspective)
            for (node, _, perspective), move in zip(parents, action.tolist(), strict=True)
        ]
        self._recent_cache.update(zip(_get_cache_keys(next_state), children, strict=True))
        done = np.array([player == TERMINAL_PLAYER for _, player, _ in children], bool)
        reward = np.zeros(len(state), np.float32)
        rewarded_rows = np.flatnonzero(done).tolist() if self.win else range(len(state))
        for row in rewarded_rows:
            parent, _, perspective = parents[row]
            child = children[row][0]
            reward[row] = child.player_return(perspective) - parent.player_return(perspective)
        done |= lengths + 1 == self.max_moves
        return torch.from_numpy(next_state), torch.from_numpy(reward), torch.from_numpy(done)

    def player(self, state: Tensor) -> Tensor:
        perspectives = [perspective for _, _, perspective in self._get_entries(state)]
        return torch.from_numpy(np.array(perspectives, np.int64))

    def observe(self, state: Tensor) -> Tensor:
        """Return OpenSpiel's tensor followed by the player to move, which many games omit."""
        from open_spiel.python.observation import make_observation

        entries = self._get_entries(state)
        observer = make_observation(self.pyspiel_game)
        size = len(observer.tensor)
        plane_shape = self.observation_shape[1:] if len(self.observation_shape) == 3 else []
        observation = np.empty((len(entries), size + math.prod(plane_shape)), np.float32)
        for row, (node, _, perspective) in zip(observation[:, :size], entries, strict=True):
            observer.set_from(node, perspective)  # 10 times as fast as `observation_tensor`
            row[:] = observer.tensor
        observation[:, size:] = np.array([perspective for _, _, perspective in entries])[:, None]
        return torch.from_numpy(observation).unflatten(1, (-1, *plane_shape))

    def is_truncated(self, state: Tensor) -> Tensor:
        is_full = state[:, -1] != 0
        players = [player for _, player, _ in self._get_entries(state[is_full])]
        return is_full.masked_scatter(is_full, torch.tensor(players) != TERMINAL_PLAYER)

    def random_returns(self, state: Tensor, generator: torch.Generator | None) -> Tensor:
        """Run each rollout in one call to OpenSpiel, instead of several calls for each move."""
        import pyspiel

        if self.pyspiel_game.max_history_length() > self.max_moves:
            return super().random_returns(state, generator)  # OpenSpiel would not truncate
        seeds = iter((sample_uniform(self.players + len(state), generator) * 2**24).long().tolist())
        bots = [pyspiel.make_uniform_random_bot(seat, next(seeds)) for seat in range(self.players)]
        returns = [
            pyspiel.evaluate_bots(node.clone(), bots, seed)[player] - node.player_return(player)
            for (node, _, player), seed in zip(self._get_entries(state), seeds, strict=True)
        ]
        return torch.tensor(returns)

    def render(self, state: Tensor) -> str:
        return str(self._get_entries(state[None])[0][0])

    def action_name(self, state: Tensor, action: int) -> str:
        return self._get_entries(state[None])[0][0].action_to_string(action)

    def outcome_name(self, state: Tensor, outcome: int) -> str:
        return self.action_name(state, outcome)

    def require_playable(self, state: Tensor) -> None:
        for row, length in zip(state.tolist(), state.count_nonzero(1).tolist(), strict=True):
            node = self.pyspiel_game.new_initial_state()
            for move_number, move in enumerate(row[:length], 1):
                is_legal = move - 1 in node.legal_actions()
                require(is_legal, f"Move {move_number} of the position is not legal.")
                node.apply_action(move - 1)
            require(length < self.max_moves, "The game is already over.")

    def pad_positions(self, state: Tensor) -> Tensor:
        """Pad positions, [..., moves], that were stored under a lower `max_moves`."""
        return torch.nn.functional.pad(state, (0, self.max_moves - state.shape[-1]))

    def iterate_moves(self, state: Tensor) -> Iterator[tuple[int, str]]:
        """Yield the player and the name of each move that led to one position."""
        node = self.pyspiel_game.new_initial_state()
        for move in state[state > 0].tolist():
            yield node.current_player(), node.action_to_string(move - 1)
            node.apply_action(move - 1)
