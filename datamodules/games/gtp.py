"""An external program as a policy for Othello or Go, through the Go Text Protocol (GTP)."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from typing import IO

import torch

from lzapp.datamodules.games.game import Game, find_move, get_legal_moves
from lzapp.datamodules.games.openspiel import OpenSpielGame
from lzapp.datamodules.games.rollout import RESIGN_ACTION
from lzapp.datamodules.policy import AgentInput, PolicyOutput
from lzapp.errors import LzappError, require

GTP_PREFIX = "gtp:"
DEBIAN_GAMES_DIRECTORY = "/usr/games"  # holds Debian's engines, and is often not on the PATH
COLORS = ("black", "white")
MAX_LINE_LENGTH = 1000  # characters for each `readline` call
EXIT_TIMEOUT = 1.0  # seconds between "quit" and SIGKILL


@contextlib.contextmanager
def start_engine(command: str, game: Game, move_timeout: float) -> Iterator["GtpEngine"]:
    """Run an engine, and on exit end it together with its child processes.

    Args:
        command: The program and its arguments. It runs without a shell.
        game: OpenSpiel's Othello, or its Go without a handicap.
        move_timeout: The maximum time for each move, in seconds.

    Raises:
        LzappError: The game is not supported, or the command is malformed or not installed.
    """
    name = game.pyspiel_game.get_type().short_name if isinstance(game, OpenSpielGame) else None
    if not isinstance(game, OpenSpielGame) or name not in ("othello", "go"):
        raise LzappError("GTP engines play only openspiel:othello and openspiel:go.")
    require(
        not game.pyspiel_game.get_parameters().get("handicap"),
        "GTP engines get no handicap stones.",
    )
    lexer = shlex.shlex(command, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    lexer.escape = ""  # a backslash separates the components of a Windows path
    try:
        program, *arguments = lexer
    except ValueError as error:
        raise LzappError(
            f"'{GTP_PREFIX}{command}' is not {GTP_PREFIX} and then a command."
        ) from error
    path = shutil.which(program) or shutil.which(program, path=DEBIAN_GAMES_DIRECTORY)
    if path is None:
        raise LzappError(f"The engine '{program}' is not installed, or is not executable.")
    with tempfile.TemporaryFile("w+", errors="replace") as log_file:
        engine = GtpEngine([path, *arguments], game, move_timeout, log_file)
        try:
            yield engine
        finally:
            engine.close()


class GtpEngine:
    """A `Policy` backed by one engine process, which is sent a game's history before each move.

    Args:
        argv: The program and its arguments.
        game: The rules.
        move_timeout: The maximum time for each move, in seconds.
        log_file: Receives the engine's stderr, whose last line is quoted if the engine exits.
    """

    def __init__(
        self, argv: list[str], game: OpenSpielGame, move_timeout: float, log_file: IO[str]
    ) -> None:
        self.openspiel_game = game
        self.move_timeout = move_timeout
        self.log_file = log_file
        self.name = os.path.basename(argv[0])
        self.has_timed_out = False
        # In Othello a pass is forced, and engines make it implicitly.
        self.has_explicit_passes = game.pyspiel_game.get_type().short_name == "go"
        self.setup_commands = [f"boardsize {game.observation_shape[-1]}"]
        if (komi := game.pyspiel_game.get_parameters().get("komi")) is not None:
            self.setup_commands.append(f"komi {komi}")
        self.process = subprocess.Popen(
            argv,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log_file,
            errors="replace",
            start_new_session=True,  # so that `killpg` also ends the engine's children
        )

    def select_actions(
        self,
        agent_input: AgentInput,
        explore: bool = False,
        generator: torch.Generator | None = None,
    ) -> PolicyOutput:
        """Request a move for each position. A resignation is `RESIGN_ACTION`.

        Raises:
            LzappError: The engine exits, times out, refuses a command or plays an illegal move.
        """
        assert agent_input.position is not None and agent_input.legal is not None
        action = torch.tensor([self._request_move(position) for position in agent_input.position])
        policy = (action[:, None] == torch.arange(self.openspiel_game.actions)).float()
        return PolicyOutput(action, policy, *torch.zeros(2, len(action)))

    def _request_move(self, position: torch.Tensor) -> int:
        moves = {
            _parse_vertex(name): move
            for name, move in get_legal_moves(self.openspiel_game, position).items()
        }
        if not self.has_explicit_passes and "pass" in moves:
            return moves["pass"]
        play_commands = [
            f"play {COLORS[player]} {_parse_vertex(name)}"
            for player, name in self.openspiel_game.iterate_moves(position)
            if self.has_explicit_passes or name != "pass"
        ]
        color = COLORS[int(self.openspiel_game.player(position[None]))]
        response = self._run_commands(
            [*self.setup_commands, "clear_board", *play_commands, f"genmove {color}"]
        )
        self.setup_commands = []
        if (move := find_move({**moves, "resign": RESIGN_ACTION}, response)) is None:
            history = " ".join(play.split()[-1] for play in play_commands) or "no move"
            raise self._create_error(
                f"played the illegal move {response[:40]!r} as {color} after {history}"
            )
        return move

    def _run_commands(self, commands: Sequence[str]) -> str:
        """Send `commands` under one `move_timeout`, and return the last response."""
        finished = threading.Event()
        threading.Thread(target=self._run_watchdog, args=[finished], daemon=True).start()
        try:
            return [self._send_command(command) for command in commands][-1]
        finally:
            finished.set()

    def _send_command(self, command: str) -> str:
        assert self.process.stdin and self.process.stdout
        with contextlib.suppress(OSError):  # the read below detects an exited engine
            print(command, file=self.process.stdin, flush=True)
        # Skip blank lines and log output.
        while line := self.process.stdout.readline(MAX_LINE_LENGTH):
            if line[0] == "=":
                return line[1:].strip()
            if line[0] == "?":
                raise self._create_error(f"refused '{command}': {line[1:].strip()!r}")
        if self.has_timed_out:
            raise self._create_error(
                f"did not answer '{command}' within {self.move_timeout:g} seconds"
            )
        self.close()
        self.log_file.seek(0)
        last_log_line = self.log_file.read().strip().rpartition("\n")[2][:200]
        details = f": {last_log_line!r}" if last_log_line else ""
        raise self._create_error(
            f"ended at '{command}' with status {self.process.returncode}{details}"
        )

    def _create_error(self, message: str) -> LzappError:
        return LzappError(f"The engine {self.name} {message}.")

    def _run_watchdog(self, finished: threading.Event) -> None:
        """Unblock the read on a timeout, or if an exited engine's child holds the pipe open."""
        deadline = time.monotonic() + self.move_timeout
        while not finished.wait(0.05):
            self.has_timed_out = time.monotonic() > deadline
            if self.has_timed_out or self.process.poll() is not None:
                return self._kill_process_group()

    def _kill_process_group(self) -> None:
        if not hasattr(os, "killpg"):
            return self.process.kill()
        with contextlib.suppress(ProcessLookupError, PermissionError):  # the group is empty
            os.killpg(self.process.pid, signal.SIGKILL)

    def close(self) -> None:
        """Send "quit", and then kill the process group. Further calls do nothing."""
        assert self.process.stdin and self.process.stdout
        if self.process.stdout.closed:
            return
        try:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                with self.process.stdin:
                    self.process.stdin.write("quit\n")
                self.process.wait(EXIT_TIMEOUT)
        finally:
            self._kill_process_group()
            self.process.wait()
            self.process.stdout.close()


def _parse_vertex(name: str) -> str:
    """Return the vertex of a move's name, which OpenSpiel's Go prefixes with the color."""
    return name.split()[-1].lower()
