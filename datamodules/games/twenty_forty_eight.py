"""The game 2048: an action slides and merges tiles, and a chance node adds a new tile."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lzapp.datamodules.games.game import Game, Symmetry
from lzapp.errors import require
from lzapp.kernels.jit import jit_inline, jit_kernel

BOARD_SIDE = 4
CELL_COUNT = 16
TILE_LEVEL_COUNT = 18  # of a cell: empty, or a power of two up to the largest that fits, 2**17
DIRECTIONS = ("up", "right", "down", "left")
GRID = np.arange(CELL_COUNT).reshape(BOARD_SIDE, BOARD_SIDE)
# [direction, line, index]: the cells of each line, starting at the edge toward which tiles slide.
LINES = np.stack([GRID.T, GRID[:, ::-1], GRID.T[:, ::-1], GRID])
ADJACENT_PAIRS = np.stack([LINES[..., :-1], LINES[..., 1:]], -1).reshape(len(LINES), -1, 2)
SIZE_PLANE_COUNT = TILE_LEVEL_COUNT - 1
COMPARISON_PLANE_COUNT = 8
NEW_TILE_PROBABILITIES = torch.tensor([[0.9], [0.1]])  # of a 2 and of a 4
# The rules are public, so their kernels can receive invalid boards and actions.
_jit_with_bounds_check = functools.partial(jit_kernel, boundscheck=True)


@_jit_with_bounds_check
def _slide_tiles(board: np.ndarray, direction: int) -> float:
    """Slide and merge the tiles of `board` in place, and return the points scored."""
    points = 0.0
    for line in LINES[direction]:
        tile_count = 0
        mergeable_tile = 0  # the last tile written, or 0 once it has merged
        for cell in line:
            tile = board[cell]
            board[cell] = 0
            if tile and tile == mergeable_tile and tile < TILE_LEVEL_COUNT - 1:
                board[line[tile_count - 1]] = tile + 1
                mergeable_tile = 0
                points += 2.0 ** (tile + 1)
            elif tile:
                board[line[tile_count]] = mergeable_tile = tile
                tile_count += 1
    return points


@_jit_with_bounds_check
def _step_boards(boards: np.ndarray, actions: np.ndarray, points: np.ndarray) -> None:
    for row, board in enumerate(boards):
        if board[CELL_COUNT]:
            board[actions[row] % CELL_COUNT] = 1 + actions[row] // CELL_COUNT
        else:
            points[row] = _slide_tiles(board, actions[row])
        board[CELL_COUNT] ^= 1


@_jit_with_bounds_check
def _compute_legal_actions(boards: np.ndarray) -> np.ndarray:
    legal = np.zeros((len(boards), len(LINES)), np.bool_)
    for row in range(len(boards)):
        for direction in range(len(LINES)):
            for front_cell, back_cell in ADJACENT_PAIRS[direction]:
                front_tile, tile = boards[row, front_cell], boards[row, back_cell]
                if tile and (not front_tile or front_tile == tile < TILE_LEVEL_COUNT - 1):
                    legal[row, direction] = True
                    break
    return legal


@jit_inline
def _compute_cell_features(board: np.ndarray, cell: int, features: np.ndarray) -> None:
    """Write a thermometer code of the tile's size, and its comparisons with its neighbors.

    The comparisons are independent of the size, so they generalize to large tiles, which are rare.
    """
    tile = board[cell]
    for size in range(SIZE_PLANE_COUNT):
        features[size] = tile > size
    neighbor_count = equal = one_higher = one_lower = higher = far_higher = 0
    for row_step, column_step in ((-1, 0), (0, 1), (1, 0), (0, -1)):
        row = cell // BOARD_SIDE + row_step
        column = cell % BOARD_SIDE + column_step
        if 0 <= row < BOARD_SIDE and 0 <= column < BOARD_SIDE:
            neighbor = board[row * BOARD_SIDE + column]
            neighbor_count += 1
            equal += (neighbor == tile) & (tile > 0)
            one_higher += neighbor == tile + 1
            one_lower += (neighbor == tile - 1) & (neighbor > 0)
            higher += neighbor > tile
            far_higher += neighbor > tile + 2
    comparisons = (
        *(equal > 0, one_higher > 0, one_lower > 0, higher == neighbor_count),
        *(higher == 0, higher > 1, far_higher > 0, far_higher > 1),
    )
    for index in range(COMPARISON_PLANE_COUNT):
        features[SIZE_PLANE_COUNT + index] = comparisons[index]


@jit_kernel
def _compute_planes(boards: np.ndarray) -> np.ndarray:
    planes = np.zeros(
        (len(boards), SIZE_PLANE_COUNT + COMPARISON_PLANE_COUNT, CELL_COUNT), np.bool_
    )
    for row, board in enumerate(boards):
        for cell in range(CELL_COUNT):
            _compute_cell_features(board, cell, planes[row, :, cell])
    return planes


class TwentyFortyEight(Game):
    """2048 for one player, whose return is the score.

    A position is int8 [17]: each tile's exponent, top row first, and then 1 at a chance node.
    Outcome i puts a 2 on cell i, and outcome 16 + i puts a 4 there.
    """

    actions = len(DIRECTIONS)
    outcomes = 2 * CELL_COUNT
    players = 1
    max_moves = 2**17  # no game can last longer
    least_board_side = BOARD_SIDE

    def initial(self, count: int, generator: torch.Generator) -> Tensor:
        cells = torch.rand(count, CELL_COUNT, generator=generator).topk(2).indices
        is_four = torch.rand(count, 2, generator=generator) < NEW_TILE_PROBABILITIES[1]
        state = torch.zeros(count, CELL_COUNT + 1, dtype=torch.int8)
        return state.scatter_(1, cells, is_four.char() + 1)

    def legal(self, state: Tensor) -> Tensor:
        return torch.from_numpy(_compute_legal_actions(state.contiguous().numpy()))

    def chance(self, state: Tensor) -> Tensor:
        is_free = (state[:, :CELL_COUNT] == 0) & (state[:, CELL_COUNT:] == 1)
        cell_probabilities = is_free / is_free.sum(1, keepdim=True).clamp_min(1)
        return (cell_probabilities[:, None] * NEW_TILE_PROBABILITIES).flatten(1)

    def step(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        next_state = state.numpy().copy()
        reward = np.zeros(len(state), np.float32)
        _step_boards(next_state, action.contiguous().numpy(), reward)
        done = ~_compute_legal_actions(next_state).any(1)
        return torch.from_numpy(next_state), torch.from_numpy(reward), torch.from_numpy(done)

    def observe(self, state: Tensor) -> Tensor:
        # The reshape validates the width, since this kernel has no bounds check.
        boards = state.reshape(len(state), CELL_COUNT + 1).contiguous().numpy()
        return torch.from_numpy(_compute_planes(boards)).unflatten(2, (BOARD_SIDE, BOARD_SIDE))

    def symmetries(self) -> Sequence[Symmetry]:
        grids = [
            np.rot90(grid, rotation_count) for grid in (GRID, GRID.T) for rotation_count in range(4)
        ]
        edge_cells = [set(lines[:, 0]) for lines in LINES]
        symmetries = []
        for grid in grids[1:]:
            cells = grid.flatten()
            actions = [edge_cells.index(set(cells[lines[:, 0]])) for lines in LINES]
            symmetries.append(Symmetry(torch.tensor(cells), torch.tensor(actions)))
        return symmetries

    def render(self, state: Tensor) -> str:
        rows = state[:CELL_COUNT].view(BOARD_SIDE, BOARD_SIDE).tolist()
        return "\n".join(" ".join(f"{2**x if x else '.':>5}" for x in row) for row in rows)

    def action_name(self, state: Tensor, action: int) -> str:
        return DIRECTIONS[action]

    def outcome_name(self, state: Tensor, outcome: int) -> str:
        row, column = divmod(outcome % CELL_COUNT, BOARD_SIDE)
        return f"{2 << outcome // CELL_COUNT}@{'abcd'[column]}{row + 1}"

    def require_playable(self, state: Tensor) -> None:
        require(
            state.min() >= 0 and state.max() < TILE_LEVEL_COUNT and state[:, CELL_COUNT].max() <= 1,
            "A position holds each tile's power of two, from 1 to 17, or 0 for none, and then a 0.",
        )
