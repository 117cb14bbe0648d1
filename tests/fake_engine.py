"""A GTP engine that plays its first legal move: fake_engine.py GAME [FAULT]."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pyspiel


def get_legal_moves(state):
    return {state.action_to_string(x).split()[-1].upper(): x for x in state.legal_actions()}


def pass_until_turn(state, color):
    """Apply Othello's forced pass, which GTP leaves implicit."""
    if state.current_player() != ["black", "white"].index(color):
        assert len(state.legal_actions()) == 1
        state.apply_action(get_legal_moves(state)["PASS"])


def simulate_fault(fault):
    child_process = subprocess.Popen(["sleep", "60"])
    Path("pids").write_text(f"{os.getpid()} {child_process.pid}")
    if fault == "exit":
        sys.exit("out of stones")
    if fault == "sigterm":
        os.kill(os.getppid(), signal.SIGTERM)
    while fault in ("hang", "endless_output", "sigterm"):
        if fault == "endless_output":
            print("thinking", end="", flush=True)
        else:
            time.sleep(1)
    return {"illegal_move": "= D4", "error": "? no", "resign": "= resign"}[fault]


def main(name, fault=None):
    game = pyspiel.load_game(name)
    print("A fake engine", flush=True)
    for line in sys.stdin:
        with Path("commands.log").open("a") as log_file:
            log_file.write(line)
        command, *arguments = line.split()
        response = "="
        if command == "quit":
            return
        if command == "clear_board":
            state = game.new_initial_state()
        elif command == "play":
            pass_until_turn(state, arguments[0])
            state.apply_action(get_legal_moves(state)[arguments[1].upper()])
        elif command == "genmove":
            pass_until_turn(state, arguments[0])
            response = simulate_fault(fault) if fault else f"= {next(iter(get_legal_moves(state)))}"
        print(response, end="\n\n", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
