"""Times this checkout beside a release and beside mctx, and prints the ratios as Markdown.

    python benchmarks/speed.py [--only start-up training agents search] [--against REVISION]

Both versions train with the config.yaml that the release writes, on tasks that the code was not
profiled on. "x10" has ten times the environments, the batch and the reanalysis in each update.
The 16 cells of the search are also written to search_speed.csv, in the working directory.
"""

import argparse
import contextlib
import itertools
import json
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

from cli_process import read_update_seconds
from versions import CHECKOUT, Version, extract_revision

RELEASE = "0939f72"
POSITIONS = CHECKOUT / "tests/datamodules/connect4_positions.jsonl"
TRAINING_TASKS = {  # by name: options, and the default `reanalyse` and `updates_per_step`
    "discrete": ("--data.env MountainCar-v0", 128, 0.25),
    "continuous": ("--data.env MountainCarContinuous-v0", 64, 0.5),
    "memory": ("--data.env Acrobot-v1 --model.network.memory true", 128, 0.25),
}
UPDATES_BY_SCALE = {1: 400, 10: 80}
AGENT_CALLS = 7  # of which the median counts
SEARCH_GRIDS = {
    "The 16 cells": "--roots 8 256 --actions 2 18 --simulations 16 50 --csv search_speed.csv",
    "Other sizes, and ten times the roots": "--roots 50 2560 --actions 5 --simulations 30",
}
Versions = tuple[Version, Version]  # the release, then the checkout


def print_row(name: str, old: float, new: float, unit: str = "s") -> None:
    """Print the two times, given in seconds, in `unit`, and their ratio."""
    factor = 1000 if unit == "ms" else 1
    cells = [f"{factor * seconds:.3g} {unit}" for seconds in (old, new)]
    print(f"| {name} | {' | '.join(cells)} | {old / new:.2f}x |", flush=True)


def measure_start_up(versions: Versions) -> None:
    """Time a first run, which must precede the other sections, `make train` and the help."""
    short_run = "fit --config cartpole --seed_everything 7 --trainer.max_steps 50"
    first, warm = ([x.time_command(short_run) for x in versions] for _ in range(2))
    print_row("added to a machine's first run", first[0] - warm[0], first[1] - warm[1])
    for command in ("fit --config cartpole --seed_everything 7", "fit --help"):
        print_row(f"`lzapp {command}`", *(version.time_command(command) for version in versions))


def measure_training(versions: Versions) -> None:
    """Time an update with its share of acting, and whole short runs through each interface."""
    release, checkout = versions
    for version in versions:  # loads the libraries, and fills the cache
        version.time_statement("lzapp.fit(config='cartpole', trainer={'max_steps': 3})")
    for (task, (options, searches, update_rate)), (scale, update_count) in itertools.product(
        TRAINING_TASKS.items(), UPDATES_BY_SCALE.items()
    ):
        name = task + f" x{scale}" * (scale > 1)
        command = (
            f"fit {options} --seed_everything 7 --data.env_steps {60_000 * scale} "
            f"--data.envs {8 * scale} --data.batch_size {128 * scale} "
            f"--data.updates_per_step {update_rate / scale} --data.warmup_steps {3200 * scale} "
            f"--model.targets.reanalyse {searches * scale} --trainer.max_steps {update_count} "
            "--trainer.log_every_n_steps 40 --trainer.limit_val_batches 0 --trainer.accelerator cpu"
        )
        for cores in (1, 2):
            old = release.time_command(command, cores)
            config = release.find_latest_run() / "config.yaml"
            new = checkout.time_command(f"fit --config {config}", cores)
            update_seconds = (read_update_seconds(x.find_latest_run()) for x in versions)
            print_row(f"{name}: an update on {cores} of 2 cores", *update_seconds, unit="ms")
        print_row(f"{name}: the command, {update_count} updates", old, new)
        call = f"lzapp.fit(config={str(config)!r})"
        print_row(f"{name}: `lzapp.fit`", *(version.time_statement(call) for version in versions))


def measure_agents(versions: Versions) -> None:
    """Time the release's agents in both versions. Their speed does not depend on their training."""

    def compare(name: str, statement: str, repeats: int = 1) -> None:
        loop = f"for _ in range({repeats}): {statement}"
        samples = [[x.time_statement(loop) for x in versions] for _ in range(1 + AGENT_CALLS)]
        medians = (statistics.median(x) / repeats for x in zip(*samples[1:], strict=True))
        print_row(name, *medians, unit="ms")

    def train_agent(preset: str) -> str:
        data = {"warmup_steps": 512, "val_episodes": 0}
        versions[0].time_statement(
            f"lzapp.fit(config={preset!r}, {data=}, trainer={{'max_steps': 30}})"
        )
        return repr(str(versions[0].find_latest_run() / "last.ckpt"))

    path = train_agent("cartpole")
    compare(
        "CartPole `lzapp.load` and a first `act`", f"(agent := lzapp.load({path})).act([0.0] * 4)"
    )
    compare("CartPole `act`", "agent.act([0.0] * 4)", 100)
    path = train_agent("connect4")
    boards = [json.loads(line)["board"] for line in POSITIONS.read_text().splitlines()]
    for simulations, repeats in ((200, 5), (2000, 1)):
        for version in versions:  # a new position for each call, since evaluations are cached
            version.time_statement(f"agent = lzapp.load({path}, {simulations=})")
            version.time_statement(f"positions = map(agent.game.from_board, {boards})")
        name = f"Connect Four `act`, {simulations:,} simulations"
        compare(name, "agent.act(next(positions))", repeats)


def measure_search() -> None:
    """Run benchmarks/search.py on each grid, with both cores."""
    import search  # it imports PyTorch

    for name, grid in SEARCH_GRIDS.items():
        print(f"\n{name}")
        search.main(f"--models compiled mlp lstm {grid}".split())


def main() -> None:
    sections: dict[str, Callable[[Versions], None]] = {
        "start-up": measure_start_up,
        "training": measure_training,
        "agents": measure_agents,
    }
    names = [*sections, "search"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--against", default=RELEASE, help="a git revision")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        release_source = extract_revision(options.against, directory / "source")
        versions = Version(release_source, directory / "old"), Version(CHECKOUT, directory / "new")
        for version in versions:
            stack.callback(version.close)
        print(f"| | {options.against} | Now | Speed |\n|---|---|---|---|", flush=True)
        for name, measure in sections.items():
            if name in options.only:
                measure(versions)
    if "search" in options.only:
        measure_search()


if __name__ == "__main__":
    main()
