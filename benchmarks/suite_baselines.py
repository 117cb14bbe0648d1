"""One run of Stable-Baselines3 with its defaults, until it confirms the threshold or times out."""

import contextlib
import functools

import gymnasium as gym
import numpy as np
import stable_baselines3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from suite_records import CPU_SECONDS_LIMITS, LearningCurve, ResultRow
from task_table import MAX_EPISODE_STEPS, Task, create_env

MAX_EVALUATION_ENVS = 100
BUDGETS = {"PPO": 10**7, "DQN": 100_000, "SAC": 10**7}  # DQN's epsilon falls over a tenth of its


class CurveCallback(BaseCallback):
    """Records the learning curve, and stops at the confirmed threshold or the time limit."""

    def __init__(self, curve: LearningCurve, max_cpu_seconds: float) -> None:
        super().__init__()
        self.curve, self.max_cpu_seconds = curve, max_cpu_seconds

    def _on_rollout_start(self) -> None:
        returns = functools.partial(evaluate_model, self.model, self.curve.task)
        self.curve.after_update(self.num_timesteps, returns)

    def _on_step(self) -> bool:
        return (
            not self.curve.is_confirmed
            and self.curve.get_point(self.num_timesteps).cpu_seconds < self.max_cpu_seconds
        )


def flatten_observations(env: gym.Env) -> gym.Env:
    """Flatten observations: MlpPolicy refuses a Tuple, and scales MiniGrid's codes as pixels."""
    space = env.observation_space
    is_flat = space.shape is not None and len(space.shape) <= 1
    return env if is_flat else gym.wrappers.FlattenObservation(env)


def evaluate_model(model: BaseAlgorithm, task: Task, episodes: int, seed: int) -> list[float]:
    """Return episode returns. Each env plays a fixed count, so short ones are not favoured."""
    env_count, returns = min(episodes, MAX_EVALUATION_ENVS), [0.0] * episodes
    envs = [
        gym.wrappers.TimeLimit(flatten_observations(create_env(task.scored_env)), MAX_EPISODE_STEPS)
        for _ in range(env_count)
    ]
    observations = {episode: env.reset(seed=seed + episode)[0] for episode, env in enumerate(envs)}
    while observations:
        actions, _ = model.predict(np.array([*observations.values()]), deterministic=True)
        for episode, action in zip(list(observations), actions, strict=True):
            env = envs[episode % env_count]
            observations[episode], reward, *done_flags, _ = env.step(
                action if action.ndim else action.item()
            )
            returns[episode] += float(reward)
            if any(done_flags):
                del observations[episode]
                if episode + env_count < episodes:
                    observations[episode + env_count] = env.reset()[0]
    return returns


@functools.cache
def warm_up() -> None:
    """Trigger PyTorch's lazy imports before anything is timed."""
    stable_baselines3.DQN("MlpPolicy", "CartPole-v1", device="cpu").learn(120)


def run_baseline(task: Task, agent: str, seed: int) -> ResultRow:
    """Train the algorithm `agent` on `task`, and return its row."""
    warm_up()
    curve = LearningCurve(task, seed)
    with contextlib.closing(flatten_observations(create_env(task.env))) as env:
        model = getattr(stable_baselines3, agent)("MlpPolicy", env, seed=seed, device="cpu")
        model.learn(BUDGETS[agent], CurveCallback(curve, CPU_SECONDS_LIMITS[agent]))
    return curve.finish(agent, model.num_timesteps, functools.partial(evaluate_model, model, task))
