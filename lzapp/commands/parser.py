"""The options of the commands other than `fit` and `validate`. It must not import PyTorch.

Each `parse_COMMAND` returns the options in `arguments`, or raises `LzappError`. Its docstring is
the description in the command's help.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from lzapp.configs.nested import parse_yaml
from lzapp.errors import LzappError, require

SIMULATIONS_BY_STRENGTH = {"easy": 2, "medium": 32, "hard": 600}
X_AXES = {"steps": ("env_steps", "environment steps"), "time": ("seconds", "seconds")}


class CommandParser(argparse.ArgumentParser):
    """An argument parser that reports errors as one-line `LzappError`s."""

    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(f"lzapp {command}", description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        """Raise `message` instead of printing the usage and exiting."""
        raise LzappError(f"{message}. See {self.prog} --help.")


def add_agent_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `load_agent` and `create_env_factory_from_options` read."""
    add = parser.add_argument
    add("--simulations", "--model.search.simulations", type=int, metavar="N", help="per decision")
    add("--env", "--data.env", help="a custom environment, named again, or a different one")
    add("--wrappers", "--data.wrappers", type=parse_yaml, help="custom wrappers, named again")
    add("--parts", metavar="PATH,...", help="custom encoder, dynamics and heads, named again")
    add("--device", default="cpu", help="where the networks run (default: cpu)")
    add("--seed", type=int, default=0, help="seed of episodes and openings (default: 0)")


def parse_play(arguments: Sequence[str]) -> argparse.Namespace:
    """Play a board game against a trained agent, in the terminal."""
    parser = CommandParser("play", parse_play.__doc__)
    parser.add_argument("checkpoint", help="a checkpoint or a team file")
    parser.add_argument("--side", choices=["first", "second"], default="first", help="your side")
    parser.add_argument(
        "--strength", choices=SIMULATIONS_BY_STRENGTH, default="hard", help="default: hard"
    )
    add_agent_options(parser)
    return parser.parse_args(arguments)


def parse_arena(arguments: Sequence[str]) -> argparse.Namespace:
    """Play two agents against each other, from varied openings and as both players."""
    parser = CommandParser("arena", parse_arena.__doc__)
    for name in ("first", "second"):
        parser.add_argument(
            name, help="a checkpoint, a team file, random, mcts, mcts:SIMULATIONS or gtp:COMMAND"
        )
    parser.add_argument("--games", type=int, default=100, help="default: 100")
    parser.add_argument("--opening_moves", type=int, help="maximum random moves in an opening")
    parser.add_argument(
        "--engine_seconds",
        type=float,
        default=120,
        help="timeout of an engine's move (default: 120)",
    )
    add_agent_options(parser)
    return parser.parse_args(arguments)


def parse_explain(arguments: Sequence[str]) -> argparse.Namespace:
    """Show the search tree at one step of an episode, or at one position of a game."""
    parser = CommandParser("explain", parse_explain.__doc__)
    add = parser.add_argument
    add("checkpoint")
    add("--step", type=int, default=0, help="index in the agent's episode (default: 0)")
    add("--moves", help="in a game, the moves and chance outcomes so far, such as '4 4 3'")
    add("--member", help="the team member whose search to show")
    add("--log", action="store_true", help="list every simulation")
    add("--depth", type=int, default=4, help="levels shown (default: 4)")
    add("--width", type=int, default=7, help="moves shown at a node (default: 7)")
    add("--imagine", type=int, default=10, help="steps of the model to compare (default: 10)")
    add("--output", "-o", help="also draw the tree, in a .svg or .html file")
    add_agent_options(parser)
    return parser.parse_args(arguments)


def parse_record(arguments: Sequence[str]) -> argparse.Namespace:
    """Write a GIF or MP4 of one episode or game."""
    parser = CommandParser("record", parse_record.__doc__)
    parser.add_argument("checkpoint", help="a checkpoint or a team file")
    parser.add_argument("--output", "-o", default="episode.gif", help="a .gif or .mp4 file")
    parser.add_argument("--steps", type=int, default=1000, help="step limit (default: 1000)")
    parser.add_argument("--fps", type=float, help="default: 50, or 2 for a game")
    parser.add_argument("--opponent", help="the second player: random or mcts[:N]; else the agent")
    add_agent_options(parser)
    return parser.parse_args(arguments)


def parse_compare(arguments: Sequence[str]) -> argparse.Namespace:
    """Print final scores by setting: the mean over seeds, with a 95% interval."""
    parser = CommandParser("compare", parse_compare.__doc__)
    parser.add_argument("runs", nargs="+", help="run directories, or their parents")
    parser.add_argument("--metric", default="val/return", help="a column of metrics.csv")
    parser.add_argument("--csv", action="store_true", help="print CSV instead of the table")
    parser.add_argument("--output", "-o", help="also write a .csv file")
    return parser.parse_intermixed_args(arguments)


def parse_plot(arguments: Sequence[str]) -> argparse.Namespace:
    """Draw learning curves. Runs that differ only in their seed become one curve with a band."""
    parser = CommandParser("plot", parse_plot.__doc__)
    parser.add_argument("runs", nargs="+", help="run directories, or their parents")
    parser.add_argument("--metric", default="val/return", help="a column of metrics.csv")
    parser.add_argument("--x", choices=X_AXES, default="steps", help="default: steps")
    parser.add_argument("--output", "-o", default="curves.png", help="a .png, .svg or .pdf file")
    return parser.parse_intermixed_args(arguments)


def parse_export(arguments: Sequence[str]) -> argparse.Namespace:
    """Write an agent's policy and networks as ONNX, with preprocessing and a dynamic batch axis."""
    parser = CommandParser("export", parse_export.__doc__)
    parser.add_argument("checkpoint", help="a checkpoint or a team file")
    parser.add_argument("--output", "-o", default="onnx", help="a directory (default: onnx)")
    help_text = "to score agent.onnx on; 0 for none (default: as in the run's validations)"
    parser.add_argument("--episodes", type=int, metavar="N", help=help_text)
    add_agent_options(parser)
    return parser.parse_args(arguments)


def prepare_output_path(name: str, suffixes: tuple[str, ...]) -> Path:
    """Return the path `name` and create its directory. Raises unless it has one of `suffixes`."""
    path = Path(name).expanduser()
    require(path.suffix.lower() in suffixes, f"{path} must end in {' or '.join(suffixes)}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
