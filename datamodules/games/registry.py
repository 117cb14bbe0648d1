"""The games that `data.env` can name without importing user code."""

import functools
from collections.abc import Callable

from lzapp.datamodules.games.game import Game
from lzapp.datamodules.games.in_a_row import ConnectFour, Gomoku, TicTacToe
from lzapp.datamodules.games.openspiel import OpenSpielGame
from lzapp.datamodules.games.twenty_forty_eight import TwentyFortyEight

BUILT_IN_GAMES: dict[str, Callable[..., Game]] = {
    "tictactoe": TicTacToe,
    "connect4": ConnectFour,
    "gomoku": Gomoku,
    "2048": TwentyFortyEight,
}


def find_built_in_game(name: str) -> Callable[..., Game] | None:
    """Return the constructor of a built-in game or of `openspiel:NAME`, or None for other names."""
    if name.startswith("openspiel:"):
        return functools.partial(OpenSpielGame, name.removeprefix("openspiel:"))
    return BUILT_IN_GAMES.get(name)
