"""Minari datasets for tests, environments to log, and teachers."""

import warnings

import gymnasium as gym
import minari
import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.vector.utils import concatenate, create_empty_array
from minari.data_collector import EpisodeBuffer

VECTOR_SPACE = Box(-1, 1, (3,))


def stack_rows(space, rows):
    return concatenate(space, rows, create_empty_array(space, len(rows)))


def collect_episodes(env, count, policy=None, max_steps=30):
    """Return each episode's EpisodeBuffer fields. The default policy is random and legal."""
    env.action_space.seed(0)
    episodes = []
    for seed in range(count):
        observation, info = env.reset(seed=seed)
        observations, infos = [observation], [info]
        actions, outcomes = [], []
        while len(actions) < max_steps and not (outcomes and any(outcomes[-1][1:])):
            mask = {"mask": info["action_mask"]} if "action_mask" in info else {}
            actions.append(policy(observation) if policy else env.action_space.sample(**mask))
            observation, *outcome, info = env.step(actions[-1])
            observations.append(observation)
            infos.append(info)
            outcomes.append(outcome)
        columns = map(np.array, zip(*outcomes, strict=True))
        episodes.append(
            dict(zip(("rewards", "terminations", "truncations"), columns, strict=True))
            | {"observations": stack_rows(env.observation_space, observations)}
            | {"actions": stack_rows(env.action_space, actions)}
            | {"infos": {key: np.array([x[key] for x in infos]) for key in infos[0]}}
        )
    return episodes


def create_dataset(env, episodes=4, name="logs-v0", **options):
    """Store `episodes`, a list or a number of random ones, and return the dataset's id."""
    episodes = collect_episodes(env, episodes) if isinstance(episodes, int) else episodes
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    with warnings.catch_warnings(action="ignore"):  # Minari warns about optional metadata
        buffers = [EpisodeBuffer(**episode) for episode in episodes]
        minari.create_dataset_from_buffers(name, buffers, **spaces, **options)
    return name


def make_env_class(action_space, observation_space=VECTOR_SPACE, info=None):
    """Return a class with five-step episodes of random observations, each with `info`."""

    class FiveStepEnv(gym.Env):
        def __init__(self):
            self.observation_space, self.action_space = observation_space, action_space

        def sample_observation(self):
            return self.observation_space.sample()

        def reset(self, seed=None, options=None):
            super().reset(seed=seed)
            self.step_count = 0
            self.observation_space.seed(seed)
            return self.sample_observation(), dict(info or {})

        def step(self, action):
            self.step_count += 1
            return self.sample_observation(), 1.0, self.step_count == 5, False, dict(info or {})

    return FiveStepEnv


class CliffCost(gym.Env):
    """One step, which costs less the larger the action is, up to a cliff at 2.5."""

    observation_space = Box(-1, 1, (1,))

    def __init__(self, continuous=False):
        self.action_space = Box(0, 4, (1,)) if continuous else Discrete(5)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 1).astype(np.float32), {}

    def step(self, action):
        action = np.ravel(action)[0]
        return np.float32([0]), float(action - 9 if action < 2.5 else -99), True, False, {}


class MaskedActionEnv(gym.Env):
    """The action that the observation names is forbidden, by a mask in `info`."""

    observation_space, action_space = Discrete(3), Discrete(3)

    def _sample_observation(self):
        self.illegal_action = int(self.np_random.integers(3))
        return self.illegal_action, {"action_mask": np.int8(np.arange(3) != self.illegal_action)}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self._sample_observation()

    def step(self, action):
        assert action != self.illegal_action
        self.step_count += 1
        observation, info = self._sample_observation()
        return observation, float(action), False, self.step_count == 5, info


def balance_cartpole(observation):
    """Return the action of a linear controller that solves CartPole."""
    return int(observation[2] + 0.3 * observation[3] > 0)
