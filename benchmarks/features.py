"""Times each feature, from Python and from the command line, on a small and a large input.

python benchmarks/features.py [python] [commands] [presets]
"""

import contextlib
import logging
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from cli_process import TIMED_PHASES, find_single_run, run_command
from search import measure_seconds

import lzapp
from lzapp.datamodules.games.game import sample_openings
from lzapp.datamodules.games.in_a_row import ConnectFour
from lzapp.datamodules.games.opponents import RandomOpponent
from lzapp.metrics_csv import read_metrics
from lzapp.run_config import find_presets

POSITIONS = Path(__file__).parents[1] / "tests/datamodules/connect4_positions.jsonl"
SHORT_RUN_OPTIONS = (
    "--trainer.max_steps 30 --data.val_episodes 2 --data.warmup_steps 1000 --seed_everything 0"
)
PAPER_PRESETS = ("atari", "atari_v1", "dmc_v2", "dmc_pixels")
STARTUP_SCRIPT = """
import os, sys, time, pytorch_lightning
started = time.perf_counter()
class ProgressTimer:
    def write(self, text):
        if text.startswith("steps "):
            os.write(1, str(time.perf_counter() - started).encode())
            os._exit(0)
    def flush(self): pass
sys.stdout = ProgressTimer()
from lzapp.__main__ import main
main("fit --config {}".split())
"""
LOAD_SCRIPT = """
import time, torch
started = time.perf_counter()
import lzapp
lzapp.load("{}").act([0, 0, 0, 0])
print(time.perf_counter() - started)
"""


def print_timings(name: str, *timings: float) -> None:
    """Print one row of `timings`, which are in seconds, as milliseconds."""
    print(
        f"{name:<72}" + "".join(f"{1000 * seconds:>12,.2f} ms" for seconds in timings), flush=True
    )


def time_call(function: Callable[[], object]) -> float:
    """Return the median seconds of a warm call."""
    return measure_seconds(function, torch.device("cpu"), 0.3)


def time_script(script: str) -> float:
    """Run `script` in three new processes, and return the median of the seconds it prints."""
    command = [sys.executable, "-c", script]
    return float(np.median([float(subprocess.check_output(command)) for _ in range(3)]))


def get_checkpoint(root: Path, preset: str) -> Path:
    """Return the checkpoint of a short run of `preset`, which is trained on first use."""
    if not (root / preset).exists():
        run_command(
            f"fit --config {preset} {SHORT_RUN_OPTIONS} --trainer.default_root_dir {root / preset}"
        )
    return find_single_run(root / preset) / "last.ckpt"


def benchmark_python(root: Path) -> None:
    """Time loading, acting, planning and matches through the Python API."""
    path = get_checkpoint(root, "cartpole")
    print_timings(
        "load to first action, beyond importing torch", time_script(LOAD_SCRIPT.format(path))
    )
    agent = lzapp.load(path, simulations=16)
    small = np.zeros((8, 4))
    large = np.random.randn(2560, 4)
    print_timings("act, 16 simulations", time_call(lambda: agent.act(small[0])))
    print_timings(
        "plan, 8 and 2,560 rows",
        time_call(lambda: agent.plan(small)),
        time_call(lambda: agent.plan(large)),
    )
    team = lzapp.Composite({name: lzapp.load(path, simulations=16) for name in "abc"}, "vote")
    print_timings(
        "plan by a vote of 3, the same",
        time_call(lambda: team.plan(small)),
        time_call(lambda: team.plan(large)),
    )

    game, game_agent = ConnectFour(), lzapp.load(get_checkpoint(root, "connect4"), simulations=32)

    def time_uncached(function: Callable[[], object]) -> float:
        """Time `function` with an empty evaluation cache."""
        return time_call(
            lambda: (game_agent.load_weights(game_agent.network.state_dict()), function())
        )

    openings = [sample_openings(game, n, 20, torch.Generator()) for n in (8, 2560)]
    print_timings(
        "Connect Four plan, 8 and 2,560 positions",
        *(time_uncached(lambda x=x: game_agent.plan(x)) for x in openings),
    )
    matches = (
        lambda n=n: lzapp.play_match(game, game_agent, RandomOpponent(), n, 0) for n in (10, 200)
    )
    print_timings("match, 10 and 200 games", *map(time_uncached, matches))


def benchmark_commands(root: Path) -> None:
    """Time each command as a whole process."""
    cartpole, connect4 = get_checkpoint(root, "cartpole"), get_checkpoint(root, "connect4")
    starts = (time_script(STARTUP_SCRIPT.format(preset)) for preset in ("cartpole", "connect4"))
    print_timings("first progress line beyond importing Lightning, both", *starts)
    Path("many.jsonl").write_text(POSITIONS.read_text() * 10)
    validate, resume = "validate --ckpt_path", "fit --trainer.max_steps 31 --ckpt_path"
    commands = {
        "--help": ("{}", ["--help"]),
        "fit --help": ("{}", ["fit --help"]),
        "resume, 1 update, and save, both": (f"{resume} {{}}", [cartpole, connect4]),
        "validate, 10 and 1,000 episodes": (
            f"{validate} {cartpole} --data.val_episodes {{}}",
            [10, 1000],
        ),
        "validate, 200 and 2,000 positions": (
            f"{validate} {connect4} --data.val_episodes 0 --data.positions {{}}",
            [POSITIONS, "many.jsonl"],
        ),
        "arena, 10 and 200 games": (
            f"arena {connect4} random --simulations 32 --games {{}}",
            [10, 200],
        ),
        "explain, 50 and 5,000 simulations": (
            f"explain {connect4} -o a.svg --simulations {{}}",
            [50, 5000],
        ),
        "record, CartPole and Connect Four": ("record {}", [cartpole, connect4]),
        "plot": ("plot {}", [cartpole.parent]),
        "export, CartPole and Connect Four": ("export {}", [cartpole, connect4]),
    }
    for name, (template, inputs) in commands.items():
        print_timings(
            f"lzapp {name}", *(run_command(template.format(entry)).seconds for entry in inputs)
        )


def benchmark_presets(root: Path) -> None:
    """Print each phase's fraction of an update's time, early in a run and with no overlap."""
    for preset in find_presets():
        run_directory = root / "phases" / preset
        options = "--trainer.max_steps 320 --trainer.log_every_n_steps 160"
        if preset == "connect4":
            options = "--trainer.max_steps 40 --trainer.log_every_n_steps 20"
        if preset in PAPER_PRESETS:  # on a CPU their first copy of the weights is far off
            options = "--trainer.max_steps 8 --trainer.log_every_n_steps 4 "
            options += "--data.warmup_steps 520 --model.targets.target_every 1"
        run_command(
            f"fit --config {preset} {options} --data.val_episodes 0 --data.lag 0 "
            f"--trainer.enable_checkpointing false --trainer.default_root_dir {run_directory}"
        )
        rows = read_metrics(find_single_run(run_directory) / "metrics.csv")
        first, last = (row for row in rows if "time/total" in row)
        total, *seconds = (last[f"time/{x}"] - first[f"time/{x}"] for x in ("total", *TIMED_PHASES))
        phases = zip((*TIMED_PHASES, "learning"), (*seconds, total - sum(seconds)), strict=True)
        fractions = ", ".join(f"{name} {part / total:.0%}" for name, part in phases)
        print_timings(f"{preset}: {fractions}", total / (last["step"] - first["step"]))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    groups = {
        "python": benchmark_python,
        "commands": benchmark_commands,
        "presets": benchmark_presets,
    }
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        contextlib.chdir(temporary_directory),
    ):
        for group in sys.argv[1:] or groups:
            groups[group](Path(temporary_directory))
