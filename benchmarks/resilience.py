"""Long runs: random kills, memory once replay is full, large replay, and a second rank.

python benchmarks/resilience.py [kills] [memory] [fits] [frames] [priorities] [ranks]
"""

import contextlib
import io
import random
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from cli_process import find_single_run, read_last_metrics, run_command, start_command

import lzapp
from lzapp.configs.checkpoint_files import read_checkpoint
from lzapp.datamodules.replay.sum_tree import SumTree
from lzapp.metrics_csv import read_metrics

CHECKPOINT_INTERVAL = (
    0.25  # seconds between checkpoints, so short that many kills land inside a save
)


def check_kills(root: Path, count: int = 50) -> None:
    """Kill a run `count` times at random moments, and check that each resume makes progress."""
    common = f"--checkpoint_every {CHECKPOINT_INTERVAL} --trainer.log_every_n_steps 1"
    command = f"fit --config cartpole --data.env_steps 1e6 --trainer.default_root_dir {root}"
    rng, updates, lost_seconds, kills_during_save = random.Random(0), 0, [], 0
    for _ in range(count):
        process = start_command(f"{command} {common}", threads=1)
        previous_shards = set(root.glob("*/replay-*.pt"))
        while (
            not any(root.glob("*/last.ckpt")) or set(root.glob("*/replay-*.pt")) <= previous_shards
        ):
            assert process.poll() is None, "the run did not resume"
            time.sleep(0.02)
        time.sleep(rng.uniform(0.1, 0.1 + 2 * CHECKPOINT_INTERVAL))
        process.kill()
        process.wait()
        run_directory = find_single_run(root)
        checkpoint = read_checkpoint(run_directory / "last.ckpt")
        assert checkpoint["global_step"] > updates, "the run made no progress"
        assert all(
            (run_directory / name).exists() for name in checkpoint["SelfPlayDataModule"]["shards"]
        )
        updates, command = checkpoint["global_step"], f"fit --ckpt_path {run_directory}/last.ckpt"
        timestamps = [
            row["seconds"]
            for row in read_metrics(run_directory / "metrics.csv")
            if row["step"] >= updates - 1
        ]
        lost_seconds.append(timestamps[-1] - timestamps[0] if timestamps else 0)
        kills_during_save += (
            any(run_directory.glob("*.tmp")) or len(list(run_directory.glob("replay-*.pt"))) > 1
        )
    run_command(f"{command} --trainer.max_steps {updates + 1}")
    print(
        f"{count} kills, {kills_during_save} inside a save, {count} resumes; "
        f"lost at most {max(lost_seconds):.2f} s, with {CHECKPOINT_INTERVAL} s between saves"
    )


def measure_memory(root: Path, capacity: int = 10_000) -> None:
    """Print the resident memory of a run while replay wraps around ten times."""
    sizes = f"--data.capacity {capacity} --data.env_steps {12 * capacity} --data.envs 64"
    process = start_command(
        f"fit --config cartpole {sizes} --data.updates_per_step 0.01 --data.validations 20 "
        f"--checkpoint_every 2 --trainer.default_root_dir {root}"
    )
    samples = []
    while process.poll() is None:
        resident = psutil.Process(process.pid).memory_info().rss
        if (
            any(root.glob("*/metrics.csv"))
            and 2 <= read_last_metrics(find_single_run(root))["env_steps"] / capacity < 12
        ):
            samples.append(resident / 2**20)
        time.sleep(0.3)
    spread = max(samples) / min(samples) - 1
    print(f"memory, 2x to 12x capacity: {min(samples):.0f} to {max(samples):.0f} MB, {spread:.1%}")


def measure_repeated_fits(root: Path, count: int = 30) -> None:
    """Print memory, threads and file descriptors over `count` runs in one process."""
    process, samples = psutil.Process(), []
    data = {"env_steps": 400, "warmup_steps": 200, "val_episodes": 2, "validations": 1}
    for seed in range(count):
        with contextlib.redirect_stdout(io.StringIO()):
            lzapp.fit(config="cartpole", seed=seed, data=data, trainer={"default_root_dir": root})
        samples.append(
            (process.memory_info().rss / 2**20, process.num_threads(), process.num_fds())
        )
    for number in (5, count // 2, count):
        megabytes, threads, files = samples[number - 1]
        print(f"after {number} fits: {megabytes:.0f} MB, {threads} threads, {files} descriptors")


def measure_frame_memory(root: Path) -> None:
    """Print the memory of `atari`'s replay with 100,000 frames, using a minimal network."""
    small = (
        "--config atari --data.envs 16 --data.updates_per_step 0.0002 --data.final_updates 0 "
        "--data.batch_size 2 --data.val_episodes 0 --model.network.spatial false "
        "--model.network.channels 2 --model.network.lstm_width 8 --model.network.bins 11 "
        "--model.network.width 8 --model.network.projection_width 0 --model.search.simulations 1 "
        "--model.targets.reanalyse 0 --trainer.accelerator cpu --trainer.default_root_dir"
    )
    empty = run_command(f"fit {small} {root / 'empty'} --data.env_steps 320")
    full = run_command(f"fit {small} {root / 'full'}")
    (saved,) = find_single_run(root / "full").glob("replay-*.pt")
    resumed = run_command(f"fit --ckpt_path {saved.with_name('last.ckpt')} --data.env_steps 100320")
    print(
        f"100,000 frames: {(full.megabytes - empty.megabytes) * 2**20 / 1e9:.2f} GB more memory, "
        f"saving included; resuming and saving again takes {resumed.seconds:.0f} s"
    )


def measure_priorities(_root: Path) -> None:
    """Time sampling and updating priorities in a small and a large sum tree."""
    costs = []
    for size in (10_000, 1_000_000):
        tree = SumTree(size, torch.device("cpu"))
        tree.set_priorities(torch.arange(size), torch.rand(size))
        new_priorities, start_time = torch.rand(128), time.perf_counter()
        for _ in range(5000):
            indices = tree.sample_indices(torch.rand(len(tree.levels), 128))
            tree.set_priorities(indices, new_priorities)
        costs.append((time.perf_counter() - start_time) / 5000 * 1e6)
    print(
        f"sample and update 128: {costs[0]:.0f} us of 10,000 steps, {costs[1]:.0f} us of 1,000,000"
    )


def measure_second_rank(root: Path) -> None:
    """Print the throughput of Connect Four on one rank and on two."""
    rates = []
    for count in (1, 2):
        run_command(
            "fit --config connect4 --data.env_steps 16000 --data.warmup_steps 5000 "
            "--data.val_episodes 0 --model.arena.matches 1 --model.arena.games 2 "
            f"--trainer.devices {count} --trainer.default_root_dir {root / str(count)}",
            threads=1,
        )
        metrics = read_last_metrics(find_single_run(root / str(count)))
        rates.append([metrics["env_steps"] / metrics[f"time/{x}"] for x in ("acting", "total")])
    for name, one, two in zip(("self-play", "whole run"), *rates, strict=True):
        print(f"{name}: {one:.0f} moves/s on one rank, {two:.0f} on two, {two / one:.2f}x")


if __name__ == "__main__":
    checks = {
        "kills": check_kills,
        "memory": measure_memory,
        "fits": measure_repeated_fits,
        "frames": measure_frame_memory,
        "priorities": measure_priorities,
        "ranks": measure_second_rank,
    }
    for name in sys.argv[1:] or checks:
        with tempfile.TemporaryDirectory() as temporary_directory:
            checks[name](Path(temporary_directory))
