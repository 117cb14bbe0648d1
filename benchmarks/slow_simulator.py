"""Measures how well learning overlaps with a slow simulator, on two cores or more.

    python benchmarks/slow_simulator.py

A figure is the time of one update with its share of acting. With perfect overlap it equals the
longer of stepping the simulator and learning.
"""

import contextlib
import io
import tempfile
import time
from typing import Any

import gymnasium as gym
from cli_process import read_update_seconds

import lzapp

SLEEP_SECONDS = 0.005  # in each step of the simulator
CASES = {  # by name: `data` settings, and the sleeps that follow one another in an update
    "8 environments": ({"envs": 8, "updates_per_step": 0.25}, 4),
    "an update for each step": ({"envs": 4, "updates_per_step": 1}, 1),
    "4 processes": ({"envs": 4, "updates_per_step": 0.25, "subprocess": True}, 1),
}


class SleepingEnv(gym.Wrapper[Any, Any, Any, Any]):
    """CartPole, with a sleep of `seconds` in each step."""

    def __init__(self, seconds: float) -> None:
        super().__init__(gym.make("CartPole-v1"))
        self.seconds = seconds

    def step(self, action: Any) -> Any:
        if self.seconds:
            time.sleep(self.seconds)
        return self.env.step(action)


def time_update(data: dict[str, Any], sleep_seconds: float) -> float:
    """Return the seconds of one update, with the `data` settings."""
    data = data | {"warmup_steps": 100, "env_kwargs": {"seconds": sleep_seconds}}
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        trainer = {"default_root_dir": directory, "max_steps": 400, "limit_val_batches": 0}
        run = lzapp.fit("slow_simulator:SleepingEnv", data=data, trainer=trainer, seed=7)
        return read_update_seconds(run.folder)


def main() -> None:
    print(
        "| ms for each update | Stepping | Learning | Both | Over the longer |\n" + "|---" * 5 + "|"
    )
    for name, (data, sleep_count) in CASES.items():
        stepping = 1000 * sleep_count * SLEEP_SECONDS
        learning, both = (1000 * time_update(data, seconds) for seconds in (0, SLEEP_SECONDS))
        ratio = both / max(stepping, learning)
        print(f"| {name} | {stepping:.1f} | {learning:.1f} | {both:.1f} | {ratio:.2f}x |")


if __name__ == "__main__":
    main()
