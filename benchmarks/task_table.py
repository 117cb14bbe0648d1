"""The suite's tasks, and the returns that score 0 and 1 on each."""

import importlib
from dataclasses import dataclass
from typing import Literal

import gymnasium as gym

PASS_THRESHOLD = 0.9
MAX_EPISODE_STEPS = 2_000  # of a scored episode, where the environment declares no limit
EXACT_SOURCE, MAX_RETURN_SOURCE = "dynamic programming", "the most that an episode pays"
ZOO_SOURCE = "RL Baselines3 Zoo, benchmark.md"


@dataclass(frozen=True)
class Task:
    """A task of the suite, with its reference returns and its targets."""

    name: str
    env: str  # as `--data.env` takes it, with this directory on the path
    kind: str
    random: float  # the mean return of uniform play, which ignores masks
    optimum: float
    source: str  # of the optimum, or of the best published return
    episodes: int  # for a standard error near 0.02 of score, or less
    group: Literal["tuned", "held_out", "memory"] = "tuned"
    evaluation_env: str | None = None  # without the rare event that `env` adds to training
    # The targets, beside a score of PASS_THRESHOLD.
    min_return: float | None = None
    max_steps: int | None = None  # to the threshold
    max_seconds: float = 180  # of the whole run

    @property
    def scored_env(self) -> str:
        return self.evaluation_env or self.env

    def score(self, mean_return: float) -> float:
        """Normalise `mean_return` to 0 for random play and 1 for the optimum."""
        return (mean_return - self.random) / (self.optimum - self.random)


def create_env(env: str) -> gym.Env:
    """Create the environment of a Gymnasium id or of `module:factory`."""
    module, _, name = env.rpartition(":")
    return getattr(importlib.import_module(module), name)() if module else gym.make(name)


# fmt: off
TASKS = {task.name: task for task in [
    Task("Penalised", "tasks:Penalised", "scales", 5, 10, MAX_RETURN_SOURCE, 100,
         evaluation_env="tasks:Cue"),
    Task("Glitched", "tasks:Glitched", "scales", 5, 10, MAX_RETURN_SOURCE, 100,
         evaluation_env="tasks:Cue"),
    Task("GlitchedCartPole", "tasks:GlitchedCartPole", "scales", 22.1, 500, MAX_RETURN_SOURCE, 30,
         evaluation_env="CartPole-v1"),
    Task("Salaried", "tasks:Salaried", "scales", 49_871.4, 49_975, EXACT_SOURCE, 100),
    Task("Gamble", "tasks:Gamble", "scales", 2.6, 27.41, EXACT_SOURCE, 2_000),
    Task("Inventory", "tasks:Inventory", "chance", -1_954, -439, EXACT_SOURCE, 500,
         min_return=-450),
    Task("FrozenLake", "FrozenLake-v1", "chance", 0.01394, 0.7442, EXACT_SOURCE, 1_000),
    Task("Regulator", "tasks:Regulator", "chance", -180.8, -11.80, "Riccati's recursion", 100),
    Task("CliffWalking", "CliffWalking-v1", "exploration", -17_588, -13, EXACT_SOURCE, 1,
         min_return=-13),
    Task("DoorKey", "tasks:door_key", "exploration", 0.04, 0.96, f"PPO in {ZOO_SOURCE}", 100,
         max_steps=30_000),
    Task("MountainCar", "MountainCar-v0", "exploration", -200, -101, f"DQN in {ZOO_SOURCE}", 100),
    Task("DeepSea", "tasks:DeepSea", "exploration", -0.005, 0.99, EXACT_SOURCE, 1,
         max_steps=50_000),
    Task("Temptation", "tasks:Temptation", "exploration", 1.062, 100, EXACT_SOURCE, 100),
    Task("Pendulum", "Pendulum-v1", "control", -1_230, -150, f"TQC in {ZOO_SOURCE}", 100),
    Task("Acrobot", "Acrobot-v1", "control", -499, -69, f"QR-DQN in {ZOO_SOURCE}", 100),
    Task("LunarLander", "LunarLander-v3", "control", -180, 242, f"PPO on v2 in {ZOO_SOURCE}", 100,
         max_seconds=360),

    Task("FarFromZero", "tasks:FarFromZero", "scales", 5, 10, MAX_RETURN_SOURCE, 100, "held_out"),
    Task("Blackjack", "Blackjack-v1", "chance", -0.394, -0.0431, EXACT_SOURCE, 20_000, "held_out"),
    Task("Queue", "tasks:Queue", "chance", -87.57, 179.44, EXACT_SOURCE, 200, "held_out"),
    Task("Machine", "tasks:Machine", "chance", -107.44, 287.70, EXACT_SOURCE, 200, "held_out"),
    Task("Fishery", "tasks:Fishery", "chance", 30.26, 128.72, EXACT_SOURCE, 100, "held_out"),
    Task("Taxi", "Taxi-v4", "exploration", -771.1, 7.93, EXACT_SOURCE, 200, "held_out"),
    Task("InvertedPendulum", "InvertedPendulum-v5", "control", 5.2, 1_000, MAX_RETURN_SOURCE, 30,
         "held_out"),
    Task("Breakout", "tasks:breakout", "control", 0.38, 50, "PPO at 20M steps in pgx's examples",
         100, "held_out"),

    Task("Recall", "tasks:Recall", "memory", 0, 1, MAX_RETURN_SOURCE, 200, "memory"),
    Task("CartPolePositions", "tasks:cartpole_positions", "memory", 22.1, 500, MAX_RETURN_SOURCE,
         30, "memory", min_return=475, max_steps=30_000),
    Task("RepeatPrevious", "tasks:repeat_previous", "memory", -0.5, 1, MAX_RETURN_SOURCE, 100,
         "memory", min_return=0.95),
]}
# fmt: on
