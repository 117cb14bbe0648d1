"""Games won by a line of stones: tic-tac-toe, Gomoku and Connect Four."""

import itertools
import string
from collections.abc import Sequence

import torch
from torch import Tensor

from lzapp.datamodules.games.game import Game, Symmetry, Tactics
from lzapp.errors import require


class InARow(Game):
    """An m,n,k-game: the first player with `connect` stones in a line wins.

    A position is int8 [cells], top row first: 1 for the first player, -1 for the second.

    Args:
        rows, columns: The size of the board.
        connect: The length of a winning line.
        hints: Whether to provide threat planes in the observation, and `tactics`.

    Raises:
        LzappError: No line fits the board, or it has more than 26 columns.
    """

    win = 1.0
    runs_on_device = True

    def __init__(self, rows: int, columns: int, connect: int, hints: bool = True) -> None:
        require(
            min(rows, columns) >= 1 and columns <= 26 and 2 <= connect <= max(rows, columns),
            f"A board of {rows} by {columns} with lines of {connect} cannot be played.",
        )
        self.rows = rows
        self.columns = columns
        self.connect = connect
        self.hints = hints
        self.actions = self.max_moves = rows * columns
        self.grid = torch.arange(rows * columns).view(rows, columns)
        directions = ((0, 1), (1, 0), (1, 1), (1, -1))
        lines = [
            [(row + i * row_step) * columns + column + i * column_step for i in range(connect)]
            for row, column, (row_step, column_step) in itertools.product(
                range(rows), range(columns), directions
            )
            if row + (connect - 1) * row_step < rows
            and 0 <= column + (connect - 1) * column_step < columns
        ]
        line_masks = torch.zeros(len(lines), rows * columns).scatter_(1, torch.tensor(lines), 1.0)
        self._line_masks = {line_masks.device: line_masks}  # [lines, cells], cached by device

    @property
    def is_traceable(self) -> bool:
        return type(self).__module__ == __name__  # a subclass may keep Python state

    def _get_line_masks(self, state: Tensor) -> Tensor:
        if state.device not in self._line_masks:
            self._line_masks[state.device] = self._line_masks[torch.device("cpu")].to(state.device)
        return self._line_masks[state.device]

    def _get_current_stone(self, state: Tensor) -> Tensor:
        """Return [B, 1]: the stone, 1 or -1, of the player to move."""
        return (1 - 2 * state.sum(1, keepdim=True)).to(torch.int8)

    def _get_target_cell(self, state: Tensor, action: Tensor) -> Tensor:
        return action[:, None]

    def initial(self, count: int, generator: torch.Generator) -> Tensor:
        return torch.zeros(count, self.rows * self.columns, dtype=torch.int8)

    def legal(self, state: Tensor) -> Tensor:
        return state[:, : self.actions] == 0  # in Connect Four, the top row

    def step(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        stone = self._get_current_stone(state)
        state = state.scatter(1, self._get_target_cell(state, action), stone)
        has_won = ((state * stone).float() @ self._get_line_masks(state).T).amax(1) == self.connect
        return state, has_won.float(), has_won | (state != 0).all(1)

    def player(self, state: Tensor) -> Tensor:
        return state.sum(1)

    def _find_threats(self, board: Tensor) -> Tensor:
        """Return bool [B, 2, cells]: the empty cells that complete a line for each player.

        `board` is 1 for the mover's stones and -1 for the opponent's, and the mover comes first.
        """
        lines = self._get_line_masks(board)
        counts = board.float() @ lines.T
        is_one_short = torch.stack([counts, -counts], 1).sub_(self.connect - 2).relu_()
        return (is_one_short @ lines > 0) & (board == 0)[:, None]

    def observe(self, state: Tensor) -> Tensor:
        """Return planes of each player's stones and threats, and of the player to move."""
        stone = self._get_current_stone(state)
        board = state * stone
        stone_planes = [(board > 0)[:, None], (board < 0)[:, None]]
        threat_planes = [self._find_threats(board)] if self.hints else []
        player_plane = (stone < 0).expand_as(state)[:, None]
        planes = torch.cat([*stone_planes, *threat_planes, player_plane], 1)
        return planes.unflatten(2, (self.rows, self.columns))

    def tactics(self, state: Tensor) -> Tactics | None:
        return self._compute_tactics(state) if self.hints else None

    def _compute_tactics(self, state: Tensor) -> Tactics:
        wins, opponent_wins = self._find_threats(state * self._get_current_stone(state)).unbind(1)
        leaves_threat = opponent_wins.sum(1, keepdim=True) > opponent_wins
        return Tactics(wins, leaves_threat & ~wins)

    def symmetries(self) -> Sequence[Symmetry]:
        grids = [self.grid, self.grid.T] if self.rows == self.columns else [self.grid]
        flipped = [grid.flip(axes).flatten() for grid in grids for axes in ((), (0,), (1,), (0, 1))]
        return [Symmetry(cells, cells) for cells in flipped[1:]]

    def _get_axis_labels(self) -> tuple[Sequence[object], Sequence[object]]:
        return string.ascii_lowercase[: self.columns], range(1, self.rows + 1)

    def render(self, state: Tensor) -> str:
        columns, rows = self._get_axis_labels()
        board = state.view(self.rows, self.columns).tolist()
        lines = ["   " + " ".join(map(str, columns))]
        for label, row in zip(rows, board, strict=True):
            lines.append(f"{label:>2} " + " ".join(".XO"[stone] for stone in row))
        return "\n".join(lines)

    def action_name(self, state: Tensor, action: int) -> str:
        return f"{string.ascii_lowercase[action % self.columns]}{action // self.columns + 1}"

    def from_board(self, board: Sequence[int]) -> Tensor:
        cells = self.rows * self.columns
        require(len(board) == cells, f"The board has {len(board)} cells, not {cells}.")
        require(all(stone in (0, 1, 2) for stone in board), "A cell is not 0, 1 or 2.")
        state = torch.tensor([(0, 1, -1)[int(stone)] for stone in board], dtype=torch.int8)
        self.require_playable(state[None])
        return state

    def require_playable(self, state: Tensor) -> None:
        cells = state.numpy()
        require(
            cells.min() >= -1 and cells.max() <= 1,
            "A cell of a position is 0, 1 for the first player or -1 for the second. "
            "game.from_board reads a board of 0, 1 and 2.",
        )
        require(
            {*cells.sum(1).tolist()} <= {0, 1},
            "The stone counts are impossible for players taking turns.",
        )
        longest_line = abs((state.float() @ self._get_line_masks(state).T).numpy()).max()
        require(longest_line < self.connect and not cells.all(1).any(), "The game is already over.")


class TicTacToe(InARow):
    """Tic-tac-toe on a square board. `connect` defaults to `size`."""

    def __init__(self, size: int = 3, connect: int | None = None, hints: bool = True) -> None:
        super().__init__(size, size, connect or size, hints)


class Gomoku(InARow):
    """Free-style Gomoku, in which a line longer than `connect` also wins."""

    def __init__(self, size: int = 9, connect: int = 5, hints: bool = True) -> None:
        super().__init__(size, size, connect, hints)


class ConnectFour(InARow):
    """Connect Four: an action is a column, and the stone takes its lowest empty cell."""

    def __init__(
        self, rows: int = 6, columns: int = 7, connect: int = 4, hints: bool = True
    ) -> None:
        super().__init__(rows, columns, connect, hints)
        self.actions = columns

    def _get_landing_rows(self, state: Tensor) -> Tensor:
        """Return [B, columns]: the lowest empty row of each column, or -1 if it is full."""
        return (state == 0).view(-1, self.rows, self.columns).sum(1) - 1

    def observe(self, state: Tensor) -> Tensor:
        """Add a plane of row parity, which decides which player can use a threat."""
        planes = super().observe(state)
        if not self.hints:
            return planes
        row_parity = (torch.arange(self.rows, device=state.device) % 2 == 0)[:, None]
        return torch.cat([planes, row_parity.expand_as(planes[:, :1])], 1)

    def _compute_tactics(self, state: Tensor) -> Tactics:
        threats = self._find_threats(state * self._get_current_stone(state))
        threats = threats.unflatten(2, (self.rows, self.columns))
        empty_row = torch.zeros_like(threats[:, :, :1])
        threats = torch.cat([empty_row, empty_row, threats], 2)  # two rows above the board
        row = self._get_landing_rows(state)[:, None] + 2
        wins, opponent_wins = (side.gather(1, row)[:, 0] for side in threats.unbind(1))
        enables_threat = threats[:, 1].gather(1, row - 1)[:, 0]
        return Tactics(
            wins, ((opponent_wins.sum(1, keepdim=True) > opponent_wins) | enables_threat) & ~wins
        )

    def _get_target_cell(self, state: Tensor, action: Tensor) -> Tensor:
        row = self._get_landing_rows(state).gather(1, action[:, None]).clamp_min(0)
        return row * self.columns + action[:, None]

    def symmetries(self) -> Sequence[Symmetry]:
        return [Symmetry(self.grid.flip(1).flatten(), self.grid[0].flip(0))]

    def _get_axis_labels(self) -> tuple[Sequence[object], Sequence[object]]:
        return [column % 10 for column in range(1, self.columns + 1)], [""] * self.rows

    def action_name(self, state: Tensor, action: int) -> str:
        return str(action + 1)

    def require_playable(self, state: Tensor) -> None:
        super().require_playable(state)
        cells = state.numpy()
        is_floating = (cells[:, : -self.columns] != 0) & (cells[:, self.columns :] == 0)
        require(not is_floating.any(), "A stone floats; the board is read top row first.")
