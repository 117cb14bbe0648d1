"""Matches against external GTP engines."""

import re
import shlex
import sys
import time
from pathlib import Path

import pytest
import torch
from run_helpers import TINY_RUN_OPTIONS, run_command

import lzapp
from lzapp.datamodules.games.gtp import start_engine
from lzapp.datamodules.games.openspiel import OpenSpielGame
from lzapp.datamodules.games.opponents import RandomOpponent
from lzapp.datamodules.policy import PolicyOutput

pytest.importorskip("pyspiel")
FAKE_ENGINE = shlex.join([sys.executable, str(Path(__file__).parents[1] / "fake_engine.py")])


class FirstLegalPolicy:
    def select_actions(self, agent_input, *options):
        return PolicyOutput(agent_input.legal.byte().argmax(1), *[None] * 3)


def run_arena(engine, options="", env="openspiel:othello"):
    run_command(f"arena random {shlex.quote(f'gtp:{engine}')} --env {env} --games 2 {options}")


def assert_engine_exited():
    def is_running(pid):
        status = Path(f"/proc/{pid}/status")
        return status.exists() and "zombie" not in status.read_text()

    pids = Path("pids").read_text().split()
    for _ in range(100):  # signal delivery is asynchronous
        if not any(map(is_running, pids)):
            return
        time.sleep(0.05)
    pytest.fail(f"{pids} still run")


@pytest.mark.parametrize(
    ("name", "setup", "has_passes"),
    [
        ("othello", "boardsize 8\nclear", False),
        ("go(board_size=3)", "boardsize 3\nkomi 7.5\n", True),
    ],
)
def test_an_engine_plays_as_the_same_player_would_in_process(name, setup, has_passes):
    game = OpenSpielGame(name)
    with start_engine(f"{FAKE_ENGINE} '{name}'", game, 60) as engine:
        match = lzapp.play_match(game, RandomOpponent(), engine, 4, seed=1)
    assert match == lzapp.play_match(game, RandomOpponent(), FirstLegalPolicy(), 4, seed=1)
    commands = Path("commands.log").read_text()
    assert (
        commands.startswith(setup)
        and commands.endswith("quit\n")
        and (" pass" in commands) == has_passes
    )
    assert has_passes or re.search(r"play (\w+) ..\nplay \1", commands)  # a pass was omitted


def test_an_engine_that_resigns_has_lost(capsys):
    run_arena(f"{FAKE_ENGINE} othello resign", "--games 1")
    assert "100.0%" in capsys.readouterr().out
    assert_engine_exited()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("illegal_move", r"played the illegal move 'D4' as black after no move\.$"),
        ("error", "refused 'genmove black': 'no'"),
        ("exit", "ended at 'genmove black' with status 1: 'out of stones'"),
        ("hang", "did not answer 'genmove black' within 0.2 seconds"),
        ("endless_output", "did not answer 'genmove black' within 0.2 seconds"),
    ],
)
def test_engine_failure_raises_and_leaves_no_process(fault, message):
    game = OpenSpielGame("othello")
    with (
        pytest.raises(lzapp.LzappError, match=message),
        start_engine(f"{FAKE_ENGINE} othello {fault}", game, 60) as engine,
    ):
        engine._run_commands(["clear_board"])  # wait for start-up before lowering the timeout
        engine.move_timeout = 0.2 if fault in ("hang", "endless_output") else 60
        engine.select_actions(game.create_agent_input(game.initial(1, None)))
    assert_engine_exited()


def test_sigterm_to_the_arena_ends_the_engine():
    with pytest.raises(SystemExit, match="143"):
        run_arena(f"{FAKE_ENGINE} othello sigterm")
    assert_engine_exited()


@pytest.mark.parametrize(
    ("engine", "env", "message"),
    [
        ("no-such-engine -x", "openspiel:othello", "'no-such-engine' is not installed"),
        (r"C:\go\engine.exe -x", "openspiel:othello", r"'C:\\go\\engine.exe' is not installed"),
        (r'"C:\My Go\e.exe"', "openspiel:othello", r"'C:\\My Go\\e.exe' is not installed"),
        ("", "openspiel:othello", "and then a command"),
        ("'open", "openspiel:othello", "and then a command"),
        ("true", "openspiel:othello", "The engine true ended at 'boardsize 8' with status 0"),
        ("true", "connect4", "only openspiel:othello and openspiel:go"),
    ],
)
def test_an_engine_that_cannot_play_is_refused(engine, env, message):
    with pytest.raises(SystemExit, match=message):
        run_arena(engine, env=env)


@pytest.mark.parametrize("setting", ["opponent", "val_opponent"])
def test_a_stored_setting_starts_no_program(setting):
    directory = run_command(f"fit --data.env tictactoe {TINY_RUN_OPTIONS} --trainer.max_steps 1")
    checkpoint = torch.load(directory / "last.ckpt", weights_only=True)
    checkpoint["lzapp"]["config"]["data"][setting] = "gtp:touch started"
    torch.save(checkpoint, directory / "last.ckpt")
    with pytest.raises(SystemExit, match="Unknown opponent 'gtp:touch started'"):
        run_command(f"validate --ckpt_path {directory}/last.ckpt")
    assert not Path("started").exists()
