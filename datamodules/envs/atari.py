"""Atari under the Atari-100k protocol, through ale-py's native vector environment."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import gymnasium as gym
import numpy as np

from lzapp.datamodules.envs.gym_vec_env import GymVecEnv
from lzapp.datamodules.envs.metrics import InfoMetrics
from lzapp.datamodules.envs.vec_env import RawStepResult, VecEnvArgs
from lzapp.datamodules.policy import AgentInput
from lzapp.errors import format_suggestion, import_extra, require

MAX_TRAINING_EPISODE_STEPS, MAX_VALIDATION_EPISODE_STEPS = 3_000, 27_000  # agent steps
ATARI_100K_OPTIONS = {
    "repeat_action_probability": 0.0,
    "frameskip": 4,
    "noop_max": 30,
    "use_fire_reset": False,
    "img_height": 84,
    "img_width": 84,
    "grayscale": True,
    # Replay stacks frames, and AtariVecEnv clips rewards and counts lives, in training only.
    "stack_num": 1,
    "reward_clipping": False,
}
RANDOM_AND_HUMAN_SCORES = {  # as in the EfficientZero paper, arXiv 2111.00210
    "pong": (-20.7, 14.6),
    "breakout": (1.7, 30.5),
    "qbert": (163.9, 13455.0),
    "ms_pacman": (307.3, 6951.6),
    "boxing": (0.1, 12.1),
}


def get_game_name(env_id: str) -> str:
    """Return ale-py's name for the game that `env_id` registers."""
    import_extra("ale_py", "atari", env_id)
    require(
        env_id in gym.registry,
        f"Unknown environment '{env_id}'.{format_suggestion(env_id, gym.registry)}",
    )
    return gym.spec(env_id).kwargs["game"]


def make_atari_env(
    game_name: str, num_envs: int, options: Mapping[str, Any]
) -> gym.vector.VectorEnv:
    """Return ale-py's vector environment. `options` override `ATARI_100K_OPTIONS`."""
    from ale_py import ALEInterface, AtariVectorEnv, LoggerMode

    ALEInterface.setLoggerMode(LoggerMode.Error)
    return AtariVectorEnv(game_name, num_envs, **{**ATARI_100K_OPTIONS, **options})


class IndependentAtariEnvs(gym.vector.VectorEnv):
    """One ale-py vector environment per game, since ale-py cannot step a subset of its games.

    Each has a thread, so they still run concurrently. Where `is_active` is false, the last frame
    is repeated.
    """

    def __init__(self, game_name: str, num_envs: int, options: Mapping[str, Any]) -> None:
        self.emulators: list[Any] = [make_atari_env(game_name, 1, options) for _ in range(num_envs)]
        self.num_envs = num_envs
        self.is_active = np.ones(num_envs, bool)
        first = self.emulators[0]
        self.single_observation_space = space = first.single_observation_space
        self.single_action_space = first.single_action_space
        self.frames = np.zeros((num_envs, *space.shape), space.dtype)
        self.info: dict[str, np.ndarray] = {}

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Reset the active games in `options["reset_mask"]`. `seed` has one entry for each."""
        seeds = dict(zip(np.flatnonzero(options["reset_mask"]), seed, strict=True))
        indices = [index for index in seeds if self.is_active[index]]
        with ThreadPoolExecutor() as pool:  # seeding reloads the game, which costs 300 steps
            results = pool.map(lambda i: self.emulators[i].reset(seed=int(seeds[i])), indices)
        for index, result in zip(indices, results, strict=True):
            self._store_result(index, *result)
        return self.frames, self.info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Step the active games."""
        indices = np.flatnonzero(self.is_active)
        results = np.zeros((3, self.num_envs, 1))
        for index in indices:
            self.emulators[index].send(actions[index : index + 1])
        for index in indices:
            frames, *result, info = self.emulators[index].recv()
            results[:, index] = result
            self._store_result(index, frames, info)
        reward, terminated, truncated = results[..., 0]
        return self.frames, reward, terminated, truncated, self.info

    def _store_result(
        self, index: np.integer, frames: np.ndarray, info: dict[str, np.ndarray]
    ) -> None:
        self.frames[index] = frames[0]
        for key, values in info.items():
            if key not in self.info:
                self.info[key] = np.zeros((self.num_envs, *values.shape[1:]), values.dtype)
            self.info[key][index] = values[0]

    def close_extras(self, **options: Any) -> None:
        """Release the emulators."""
        self.emulators.clear()


class AtariVecEnv(GymVecEnv):
    """In training, a lost life terminates the learner's episode and rewards are clipped to signs.

    Reported returns are always raw scores of whole games.
    """

    def __init__(
        self,
        game_name: str,
        is_training: bool,
        envs: gym.vector.VectorEnv,
        info_metrics: InfoMetrics,
        *args: *VecEnvArgs,
    ) -> None:
        super().__init__(envs, True, False, info_metrics, *args)
        self.game_name = game_name
        self.is_training = is_training
        # In ale-py, a partial reset cancels a pending autoreset.
        self.has_next_step_autoreset = False
        self.lives = np.zeros(self.num_envs, np.int64)

    def _call_reset(self, env_mask: np.ndarray) -> tuple[Any, dict[str, Any]]:
        if isinstance(self.envs, IndependentAtariEnvs):
            self.envs.is_active = self.is_below_quota
        seeds = np.array(
            [self.get_episode_seed(index) for index in np.flatnonzero(env_mask).tolist()]
        )
        frames, info = self.envs.reset(seed=seeds, options={"reset_mask": env_mask})  # type: ignore[arg-type]
        self.lives[env_mask] = info["lives"][env_mask]
        return frames, info

    def _get_learner_signals(self, raw_result: RawStepResult) -> tuple[np.ndarray, np.ndarray]:
        if not self.is_training:
            return super()._get_learner_signals(raw_result)
        lost_life = raw_result.info["lives"] < self.lives
        self.lives[:] = raw_result.info["lives"]
        return np.sign(raw_result.reward), raw_result.terminated | lost_life

    def render_frame(self, agent_input: AgentInput) -> Any:
        """Return the newest observation, since ale-py's vector environment cannot render."""
        return agent_input.observation[0][0, -1, 0].numpy()

    def _get_task_metrics(self, raw_result: RawStepResult, env_index: int) -> dict[str, float]:
        metrics = super()._get_task_metrics(raw_result, env_index)
        if self.game_name in RANDOM_AND_HUMAN_SCORES:
            random, human = RANDOM_AND_HUMAN_SCORES[self.game_name]
            score = float(self.episode_returns[env_index])
            metrics["human_normalised"] = (score - random) / (human - random)
        return metrics
