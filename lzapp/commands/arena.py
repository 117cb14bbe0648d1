"""Play two agents against each other, from varied openings and as both players."""

import argparse
import contextlib
import re
import signal
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table

from lzapp.commands.agent_options import load_agent
from lzapp.configs.data_settings import DataSettings
from lzapp.datamodules.envs.factories import create_env_factory
from lzapp.datamodules.games import gtp
from lzapp.datamodules.games.arena import play_match
from lzapp.datamodules.games.game import Game
from lzapp.datamodules.games.opponents import OPPONENT_PATTERN, make_opponent
from lzapp.datamodules.policy import Policy
from lzapp.errors import LzappError, require
from lzapp.lightning_modules.agents.agent import Agent
from lzapp.lightning_modules.compatibility import require_compatible_spaces
from lzapp.loading import read_saved_config


def run_arena(options: argparse.Namespace) -> None:
    """Run `lzapp arena` with the options from `parse_arena`."""
    require(options.games >= 1, "--games must be at least 1.")
    require((options.opening_moves or 0) >= 0, "--opening_moves must not be negative.")
    require(0 < options.engine_seconds <= 1e6, "--engine_seconds must be above 0, and at most 1e6.")

    names = (options.first, options.second)
    agents = {name: load_agent(name, options) for name in names if _is_agent_path(name)}
    game = _get_game(agents, options.env)
    with contextlib.ExitStack() as stack:

        def create_player(name: str) -> Policy:
            if not name.startswith(gtp.GTP_PREFIX):
                return agents.get(name) or make_opponent(name, game)
            stack.enter_context(_exit_on_signals())
            command = name.removeprefix(gtp.GTP_PREFIX)
            return stack.enter_context(gtp.start_engine(command, game, options.engine_seconds))

        match = play_match(
            game,
            create_player(options.first),
            create_player(options.second),
            options.games,
            options.seed,
            device=torch.device(options.device),
            opening_moves=options.opening_moves,
        )

    elo, low, high = match.compute_elo()
    table = Table("wins", "draws", "losses", "score", "Elo", "95% interval")
    counts = map(str, (match.wins, match.draws, match.losses))
    table.add_row(*counts, f"{match.score:.1%}", f"{elo:+.0f}", f"{low:+.0f} to {high:+.0f}")
    console = Console(markup=False, highlight=False, soft_wrap=True)
    title = f"{options.first} against {options.second}, {options.games} games"
    if match.distinct_game_count != options.games:
        title += f", of which {match.distinct_game_count} differ"
    console.print(title, table)
    if match.truncated_indices:
        console.print(
            f"{len(match.truncated_indices)} games were cut at the limit of {game.max_moves:,} "
            "moves, and are not counted as draws."
        )


def _is_agent_path(name: str) -> bool:
    if name.startswith(gtp.GTP_PREFIX):
        return False
    return Path(name).exists() or not OPPONENT_PATTERN.fullmatch(name)


def _get_game(agents: Mapping[str, Agent], env: str | None) -> Game:
    """Return the two-player game of `agents` (keyed by path), or `env` if there are none."""
    if env:
        # --env replaces each agent's game, so only the saved names can reveal a mismatch.
        saved_envs = [read_saved_config(path)["data"]["env"] or "a dataset" for path in agents]
        require(
            len({re.split("[.:]", name)[-1] for name in saved_envs}) <= 1,
            f"The agents are for different rules: {' and '.join(saved_envs)}.",
        )
    if agents:
        game = next(iter(agents.values())).game
    else:
        require(env, "Name the game for two fixed opponents with --env.")
        game = create_env_factory(DataSettings(env=env)).game
    if game is None or game.players != 2:
        raise LzappError("The arena needs a two-player game.")
    for agent in agents.values():
        require_compatible_spaces(agent.spaces, game.get_spaces())
    return game


@contextlib.contextmanager
def _exit_on_signals() -> Iterator[None]:
    """Raise SystemExit on SIGTERM or SIGHUP, whose default action would orphan the engines."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    default_handled = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in default_handled:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in default_handled:
            signal.signal(number, signal.SIG_DFL)
