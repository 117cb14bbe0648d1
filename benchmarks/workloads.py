"""Times training and scoring with each feature, at its usual size and at ten times that.

    python benchmarks/workloads.py [WORD ...]

From Python a figure is one call, in a process that has trained before. A command is timed whole.
"""

import contextlib
import io
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import yaml
from cli_process import run_command
from head_start import write_dataset

import lzapp
from lzapp.configs.nested import merge_nested

Config = dict[str, Any]
SHORT_RUN = {"data": {"val_episodes": 0}, "trainer": {"max_steps": 300}}
SCORED_STEPS = 100  # of an episode, at most
ATARI = "ALE/Pong-v5"
TEACHER = "def lean(observation):\n    return int(observation[2] + 0.3 * observation[3] > 0)\n"


def iterate_workloads(scale: int) -> Iterator[tuple[str, str, Callable[[], Config]]]:
    """Yield a name, an environment and a settings factory, at `scale` times the usual size."""

    def scale_batch(size: int, **model: Any) -> Callable[[], Config]:
        return lambda: {"data": {"batch_size": size * scale}, "model": model}

    def create_dataset_config() -> Config:
        name = write_dataset(gym.make("CartPole-v1"), None, 10_000 * scale, 0)
        return {"data": {"dataset": name, "env_steps": 0}}

    teacher_settings = {"teacher": "rules:lean", "warmup_steps": 2000 * scale}
    yield "plain, batch 128", "CartPole-v1", scale_batch(128)
    yield "memory, batch 128", "CartPole-v1", scale_batch(128, network={"memory": True})
    yield (
        "StochasticMuZero, batch 128",
        "FrozenLake-v1",
        scale_batch(128, algorithm="StochasticMuZero"),
    )
    yield "multi-dimensional actions, batch 128", "Hopper-v5", scale_batch(128)
    yield "sketches, batch 128", ATARI, scale_batch(128)
    yield "chance nodes, 128 games of 40 moves", "2048", lambda: _create_game_config(128 * scale)
    yield "teacher, 2,000 steps", "CartPole-v1", lambda: {"data": teacher_settings}
    yield "dataset, 10,000 steps", "CartPole-v1", create_dataset_config


def _create_game_config(count: int) -> Config:
    steps = {"warmup_steps": 20 * count, "env_steps": 40 * count, "capacity": 400 * count}
    return {"data": {"envs": count, "updates_per_step": 0.01, **steps}}


def time_call[Result](
    call: Callable[..., Result], *arguments: Any, **keywords: Any
) -> tuple[float, Result]:
    """Return the seconds and the result of one call, whose output is discarded."""
    start_time = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        result = call(*arguments, **keywords)
    return time.perf_counter() - start_time, result


def time_fit(env: str, settings: Config) -> tuple[tuple[float, float], Path]:
    """Return the seconds from Python and from the command line, and the last checkpoint."""
    Path("settings.yaml").write_text(yaml.safe_dump(merge_nested(SHORT_RUN, settings)))
    seconds, run = time_call(lzapp.fit, env, "settings.yaml", seed=0)
    command = run_command(f"fit --data.env {env} --config settings.yaml --seed_everything 0")
    return (seconds, command.seconds), run.folder / "last.ckpt"


def time_evaluation(checkpoint: Path, episodes: int) -> tuple[float, float]:
    """Return the seconds to score `checkpoint` from Python and from the command line."""
    seconds, _ = time_call(
        lzapp.evaluate, checkpoint, episodes=episodes, val_max_steps=SCORED_STEPS
    )
    sizes = f"--data.val_episodes {episodes} --data.val_max_steps {SCORED_STEPS}"
    return seconds, run_command(f"validate --ckpt_path {checkpoint} {sizes}").seconds


def print_row(name: str, *sizes: tuple[float, float]) -> None:
    """Print a Markdown row with the timings of each interface at each size."""
    cells = (f"{x:.1f}" for interface in zip(*sizes, strict=True) for x in interface)
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main(words: list[str]) -> None:
    Path("rules.py").write_text(TEACHER)
    os.environ["MINARI_DATASETS_PATH"] = str(Path("datasets").resolve())
    time_call(lzapp.fit, "CartPole-v1", **SHORT_RUN)
    print("| Seconds | Python | x10 | Command | x10 |\n|---|---|---|---|---|")
    for (name, env, usual), (_, _, large) in zip(
        iterate_workloads(1), iterate_workloads(10), strict=True
    ):
        if any(word in name for word in words):
            (seconds, checkpoint), (large_seconds, _) = (
                time_fit(env, usual()),
                time_fit(env, large()),
            )
            print_row(f"`fit`: {name}", seconds, large_seconds)
            if name.startswith(("teacher", "dataset")):  # their agents are plain ones
                continue
            episodes = 10 if env in (ATARI, "2048") else 100
            timings = (time_evaluation(checkpoint, episodes * scale) for scale in (1, 10))
            print_row(f"scoring {episodes} episodes of that", *timings)


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        contextlib.chdir(temporary_directory),
    ):
        main(sys.argv[1:] or [""])
