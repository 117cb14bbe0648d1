"""Measures what a checkpoint, a dataset and a teacher add to the score, and how fast datasets load.

    python benchmarks/head_start.py --seeds 101 102 103
    python benchmarks/head_start.py --seeds 101 --only teacher reading

Each score is that of the last weights on fresh episodes. It fails if a target is missed.
"""

import argparse
import contextlib
import io
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import minari
import numpy as np
from minari.data_collector import EpisodeBuffer
from tasks import Inventory

import lzapp
from lzapp.api import FitResult

Policy = Callable[[np.ndarray], Any]
Measurement = tuple[str, bool]  # and whether it meets its target
INVENTORY_EPISODES = 500  # for a standard error of 2
NO_VALIDATION = {"val_episodes": 0}


def order_up_to_base_stock(observation: np.ndarray) -> int:
    """Return Inventory's base-stock order, at the best level."""
    return int(np.clip(16 - observation.sum(), 0, 10))


def collect_episodes(
    env: gym.Env, policy: Policy | None, noise: float, steps: int, seed: int
) -> list[Any]:
    """Return whole episodes of `policy`, with a fraction `noise` of random actions."""
    rng, episodes = np.random.default_rng(seed), []
    env.action_space.seed(seed)
    while steps > 0:
        observations, actions, outcomes = [env.reset(seed=int(rng.integers(2**31)))[0]], [], []
        while not (outcomes and any(outcomes[-1][1:])):
            uses_policy = policy and rng.random() >= noise
            actions.append(policy(observations[-1]) if uses_policy else env.action_space.sample())
            observation, *outcome, _ = env.step(actions[-1])
            observations.append(observation)
            outcomes.append(outcome)
        columns = map(np.array, (observations, actions, *zip(*outcomes, strict=True)))
        episodes.append(EpisodeBuffer(None, None, None, *columns))
        steps -= len(actions)
    return episodes


def write_dataset(env: gym.Env, policy: Policy | None, steps: int, seed: int) -> str:
    """Record `policy` with 20% random actions, or random play, and return the dataset id."""
    name = f"{type(env.unwrapped).__name__}-{steps}-v{seed}"
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    with warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers(
            name, collect_episodes(env, policy, 0.2, steps, seed), **spaces
        )
    return name


def fit_quietly(env: Any, seed: int, init_from: Any = None, **data: Any) -> FitResult:
    """Run `lzapp.fit` with the `data` settings, and discard its output."""
    with contextlib.redirect_stdout(io.StringIO()):
        return lzapp.fit(env, seed=seed, init_from=init_from, data=data)


def evaluate_run(run: FitResult, env: Any, seed: int) -> float:
    """Return the mean return of the last checkpoint on new episodes."""
    episodes = INVENTORY_EPISODES if env is Inventory else 100
    scores = lzapp.evaluate(run.folder / "last.ckpt", env, episodes, seed + 10_000)
    return statistics.fmean(scores["return"])


def measure_warm_start(seed: int) -> Iterator[Measurement]:
    """Compare `init_from` with training from scratch, after a change of demand."""
    parent_checkpoint = (
        fit_quietly(Inventory, seed, env_steps=15_000, **NO_VALIDATION).folder / "last.ckpt"
    )
    changed = {"env_kwargs": {"mean": 7.0}, "env_steps": 5000, **NO_VALIDATION}
    warm, cold = (
        evaluate_run(fit_quietly(Inventory, seed, x, **changed), Inventory, seed)
        for x in (parent_checkpoint, None)
    )
    text = f"Inventory, demand 5 to 7, 5,000 steps: {warm:.1f}; from scratch {cold:.1f}"
    yield text, warm >= max(-535, cold)


def measure_dataset(seed: int) -> Iterator[Measurement]:
    """Train offline on 50,000 logged steps of each of three tasks."""
    reference_episodes = collect_episodes(Inventory(), order_up_to_base_stock, 0, 2000 * 100, seed)
    for env, policy, target in [
        (
            Inventory,
            order_up_to_base_stock,
            statistics.fmean(episode.rewards.sum() for episode in reference_episodes),
        ),
        ("CartPole-v1", None, 475),
        ("Pendulum-v1", None, -250),
    ]:
        name = write_dataset(Inventory() if policy else gym.make(env), policy, 50_000, seed)
        start_time, cpu_seconds = time.perf_counter(), time.process_time()
        run = fit_quietly(env, seed, dataset=name, env_steps=0, **NO_VALIDATION)
        seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - cpu_seconds
        mean_return = evaluate_run(run, env, seed)
        cost = f"{seconds:.0f} s ({cpu_seconds:.0f} of CPU)"
        text = f"{name}: {mean_return:.1f} against {target:.1f}, in {cost}"
        yield text, mean_return >= target and seconds < 180


def measure_teacher(seed: int) -> Iterator[Measurement]:
    """Train on Inventory with the base-stock policy as teacher."""
    run = fit_quietly(Inventory, seed, teacher=order_up_to_base_stock, val_episodes=100)
    lowest = min(row["val/return"] for row in run.metrics if "val/return" in row)
    last = evaluate_run(run, Inventory, seed)
    text = f"Inventory after base_stock: {last:.1f}; lowest validation {lowest:.1f}"
    yield text, lowest >= -480 and last >= -450


def measure_loading(seed: int) -> Iterator[Measurement]:
    """Time the loading of a million logged steps."""
    name = write_dataset(Inventory(), order_up_to_base_stock, 1_000_000, seed)
    start_time, cpu_seconds = time.perf_counter(), time.process_time()
    lzapp.SelfPlayDataModule(dataset=name).dataset.load_episodes()
    seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - cpu_seconds
    yield (
        f"a million steps in 10,000 episodes: {seconds:.1f} s ({cpu_seconds:.1f} of CPU)",
        seconds < 10,
    )


def main() -> None:
    measures = {
        "weights": measure_warm_start,
        "dataset": measure_dataset,
        "teacher": measure_teacher,
        "reading": measure_loading,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", required=True)
    parser.add_argument("--only", nargs="+", choices=measures, default=list(measures))
    options, miss_count = parser.parse_args(), 0
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        contextlib.chdir(temporary_directory),
    ):
        os.environ["MINARI_DATASETS_PATH"] = os.path.join(temporary_directory, "datasets")
        for name in options.only:
            for seed in options.seeds:
                for text, is_met in measures[name](seed):
                    print(f"{name}, seed {seed}: {text}{'' if is_met else '  MISSED'}", flush=True)
                    miss_count += not is_met
    sys.exit(f"Missed {miss_count} of the targets." if miss_count else 0)


if __name__ == "__main__":
    main()
