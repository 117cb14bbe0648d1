"""Measures the overhead of lzapp's checks in one environment step.

The environments do nothing, so what they cost beyond a bare loop is all lzapp's. The checks read,
cast and batch what a step returns. A vector step also decodes actions, counts returns and stacks
frames, mostly at a fixed cost for any number of environments.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, Text

from lzapp.configs.data_settings import DataSettings
from lzapp.datamodules.envs.factories import create_env_factory
from lzapp.datamodules.envs.validated_env import ValidatedEnv

MAX_MICROSECONDS = 10  # of checks in one step
ENV_COUNTS = (1, 8)  # 8 is the default of data.envs
STEP_COUNT, TRIAL_COUNT = 100, 50
VECTOR, IMAGE = Box(-1, 1, (8,)), Box(0, 255, (64, 64, 3), np.uint8)
GRID = Dict(image=Box(0, 255, (7, 7, 3), np.uint8), direction=Discrete(4), mission=Text(20))
CASES: dict[str, tuple[gym.Space, Any, dict[str, Any]]] = {
    "vector": (VECTOR, VECTOR.sample(), {}),
    "vector as float64": (VECTOR, np.zeros(8), {}),
    "category": (Discrete(500), 7, {}),
    "vector, mask, 20 keys of info": (
        VECTOR,
        VECTOR.sample(),
        {"action_mask": np.ones(4, np.int8)} | dict.fromkeys(range(19), 0.0),
    ),
    "64x64 image": (IMAGE, IMAGE.sample(), {}),
    "grid, category and text": (GRID, GRID.sample(), {}),
}


class ConstantEnv(gym.Env):
    """Returns the same observation and info of a case in `CASES` at every step."""

    action_space = Discrete(4)

    def __init__(self, case: str) -> None:
        self.observation_space, self.observation, self.info = CASES[case]

    def reset(self, **_: Any) -> tuple[Any, dict[str, Any]]:
        return self.observation, self.info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self.observation, 1.0, False, False, self.info


def measure_microseconds(step_all: Callable[[], object]) -> float:
    """Return the CPU time of one call, as the minimum over `TRIAL_COUNT` trials."""
    durations = []
    for _ in range(TRIAL_COUNT):
        start_time = time.process_time()
        for _ in range(STEP_COUNT):
            step_all()
        durations.append(time.process_time() - start_time)
    return 1e6 * min(durations) / STEP_COUNT


def measure_overhead(case: str, env_count: int) -> tuple[float, float]:
    """Return the microseconds that the checks, and the whole vector step, add for each env."""
    env_factory = create_env_factory(DataSettings(env=lambda: ConstantEnv(case)))  # type: ignore[arg-type]
    vec_env: Any = env_factory.create_vec_env(range(env_count), 0, True, torch.device("cpu"))
    vec_env.reset()
    action, envs = (
        torch.zeros(env_count, dtype=torch.int64),
        [ConstantEnv(case) for _ in range(env_count)],
    )
    env_indices, actions, done = list(range(env_count)), [0] * env_count, [False] * env_count

    def validate_step() -> None:
        vec_env._call_workers(ValidatedEnv.step, env_indices, actions)
        vec_env._create_frame("step", done)

    baseline = measure_microseconds(lambda: [env.step(0) for env in envs])
    validation, total = (
        measure_microseconds(validate_step),
        measure_microseconds(lambda: vec_env.step(action)),
    )
    return (validation - baseline) / env_count, (total - baseline) / env_count


def main() -> None:
    torch.set_num_threads(1)
    costs = {
        case: [measure_overhead(case, env_count) for env_count in ENV_COUNTS] for case in CASES
    }
    titles = "".join(f"{f'data.envs {env_count}':>16}" for env_count in ENV_COUNTS)
    print(f"{'µs a step: checks (vector step)':<32}{titles}")
    for case, row in costs.items():
        print(f"{case:<32}" + "".join(f"{checks:9.1f} ({total:4.1f})" for checks, total in row))
    if max(checks for row in costs.values() for checks, _ in row) > MAX_MICROSECONDS:
        sys.exit(f"The checks are above the target of {MAX_MICROSECONDS} µs.")


if __name__ == "__main__":
    main()
