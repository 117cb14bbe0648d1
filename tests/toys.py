"""Small environments, games and encoders, as a user would write them."""

import os
import signal
import time

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import lzapp


class Counter(gym.Env):
    """The observation counts the steps, and step t has the reward t + 1."""

    observation_space, action_space = Box(0, 1000, (1,)), Discrete(2)

    def __init__(self, length=3, ending="terminated", fault=None, fault_after=0, sleep=0.0):
        self.length = length
        self.ending = ending
        self.sleep = sleep
        self.fault = fault
        self.fault_after = fault_after
        self.steps = 0

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        time.sleep(self.sleep)
        self.time += 1
        self.steps += 1
        reward = float(self.time)
        observation = np.float32([self.time])
        fault = self.fault if self.steps > self.fault_after else None
        if fault == "raise":
            raise RuntimeError("the robot fell over")
        if fault == "signal" and self.steps == self.fault_after + 1:
            signal.raise_signal(signal.SIGINT)
        if fault == "die":
            os._exit(1)
        if fault == "reward":
            reward = np.nan
        if fault == "seen":
            observation += np.nan
        is_done = self.time == self.length
        terminated = is_done and self.ending != "truncated"
        truncated = is_done and self.ending != "terminated"
        return observation, reward, terminated, truncated, {}


class UnevenLengths(Counter):
    """Episodes of `short` steps in every other environment made, and of `long` in the rest."""

    instance_count = 0

    def __init__(self, short=1, long=100):
        rank = int(os.environ.get("RANK", os.environ.get("LOCAL_RANK", -1)))
        UnevenLengths.instance_count += 1
        super().__init__((short, long)[(rank if rank >= 0 else UnevenLengths.instance_count) % 2])

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 1.0, *rest


class Nondeterministic(Counter):
    def step(self, action):
        observation, *rest = super().step(action)
        return observation + np.float32(np.random.default_rng().random()), *rest


class CombinationLock(gym.Env):
    """Copying three successive cues gives the reward `scale`, and an error ends the episode.

    There is no reward in the first `unrewarded_steps` steps. `units` multiplies the observation.
    """

    def __init__(self, scale=1.0, unrewarded_steps=0, units=1.0):
        self.observation_space, self.action_space = Box(-np.inf, np.inf, (2,)), Discrete(2)
        self.scale = scale
        self.unrewarded_steps = unrewarded_steps
        self.units = units

    def _sample_observation(self):
        self.cue = int(self.np_random.integers(2))
        return np.float32([self.cue + 5, self.time]) * self.units

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._sample_observation(), {}

    def step(self, action):
        is_correct = action == self.cue
        self.time += 1
        self.unrewarded_steps -= 1
        won = is_correct and self.time == 3
        reward = self.scale * (won and self.unrewarded_steps < 0)
        return self._sample_observation(), reward, won or not is_correct, False, {"is_success": won}


class BrightHalf(gym.Env):
    """The rewarded action is the index of the half of the image that has a bright patch."""

    observation_space, action_space = Box(0, 255, (16, 16, 3), np.uint8), Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.side = self.np_random.integers(2)
        self.image = np.zeros((16, 16, 3), np.uint8)
        self.image[self.np_random.integers(12) :, 8 * self.side :][:4, :8] = 255
        return self.image, {}

    def step(self, action):
        return self.image, float(action == self.side), True, False, {}


class TargetAction(gym.Env):
    """Asymmetric action bounds and negative returns. The best action depends on the target."""

    observation_space, action_space = Box(-1, 1, (1,)), Box(np.float32([0, -5]), np.float32([1, 9]))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.target = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.target, {}

    def step(self, action):
        assert self.action_space.contains(action)
        best = np.array([0.5, 2]) + self.target * [0.4, -5]
        return self.target, -float(np.abs((action - best) / [1, 14]).sum()), True, False, {}


SPACES = {
    "shifted": (Discrete(4, start=2), Discrete(3, start=-1)),
    "multi": (MultiDiscrete([2, 3]), MultiDiscrete([2, 3], start=[1, -1])),
    "tuple": (Tuple([Discrete(3), Box(-1, 1, (2, 2), np.float64)]), MultiBinary(2)),
    "scalar": (Box(-1, 1, ()), Box(-2, 3, (2, 2))),
    "mixed": (Dict(image=Box(0, 255, (64, 64, 3), np.uint8), speed=Box(-1, 1, (2,))), Discrete(2)),
    "grey": (Box(0, 255, (96, 96), np.uint8), Box(-1, 1, (1,))),
    "channels_first": (Dict(a=Box(0, 1, (2, 37, 50)), b=Box(0, 1, (10, 10, 4), bool)), Discrete(2)),
    "text": (gym.spaces.Text(5), Discrete(2)),
    "sequence": (Dict(items=gym.spaces.Sequence(Discrete(2))), Discrete(2)),
    "unbounded": (Discrete(2), Box(-np.inf, np.inf, (1,))),
}


class RandomObservations(gym.Env):
    """Random observations, and a check that every action is valid. `mask` locates the mask."""

    def __init__(self, kind="shifted", mask=None):
        self.observation_space, self.action_space = SPACES[kind]
        self.inner = self.observation_space
        self.mask_location = mask
        if mask == "observation":
            self.observation_space = Dict(observation=self.inner, action_mask=MultiBinary(3))

    def _sample_observation(self):
        self.inner.seed(int(self.np_random.integers(1000)))
        observation = self.inner.sample()
        self.mask = np.int8(np.arange(3) != self.np_random.integers(3))
        if self.mask_location == "observation":
            return {"observation": observation, "action_mask": self.mask}, {}
        if self.mask_location == "tuple":
            return observation, {"action_mask": (np.int8([1, 1]), self.mask)}
        return observation, {"action_mask": self.mask} if self.mask_location else {}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self._sample_observation()

    def step(self, action):
        assert self.action_space.contains(action), action
        assert not self.mask_location or self.mask[np.ravel(action)[-1] + 1], "an illegal action"
        observation, info = self._sample_observation()
        return observation, self.np_random.normal(), self.np_random.random() < 0.1, False, info


class Corridor(gym.Env):
    """Walk right to a key at 4, then left to a door at -2. Observes (position, has_key)."""

    observation_space, action_space = Box(-6, 6, (2,)), Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        self.has_key = False
        self.time = 0
        return np.float32([0, 0]), {}

    def step(self, action):
        self.position = np.clip(self.position + 2 * action - 1, -6, 6)
        self.time += 1
        self.has_key |= self.position == 4
        is_done = bool(self.has_key and self.position == -2)
        return (
            np.float32([self.position, self.has_key]),
            float(is_done),
            is_done,
            self.time == 16,
            {},
        )


class ScaledReward(gym.RewardWrapper):
    def __init__(self, env, factor=2):
        super().__init__(env)
        self.factor = factor

    def reward(self, reward):
        return self.factor * reward


class Encoder(torch.nn.Linear):
    def __init__(self, features=7):
        super().__init__(2, features)


class Heads(torch.nn.Module):
    def __init__(self, blueprint):
        super().__init__()
        self.sizes = [blueprint.policy, blueprint.bins]
        self.first = torch.nn.Linear(blueprint.latent[0], 32)
        self.second = torch.nn.Linear(32, sum(self.sizes))

    def forward(self, latent):
        return self.second(self.first(latent).relu()).split(self.sizes, 1)


class HeadsWithUnusedParameter(Heads):
    def __init__(self, blueprint):
        super().__init__(blueprint)
        self.unused = torch.nn.Parameter(torch.ones(2))


class FlatteningEncoder(torch.nn.Conv2d):
    def __init__(self):
        super().__init__(3, 4, 3)

    def forward(self, image):
        return super().forward(image.permute(0, 3, 1, 2).contiguous()).view(len(image), -1)


class NoRender(Counter):
    def __init__(self, render_mode=None):
        super().__init__()


class Unseedable(Counter):
    def reset(self):
        return super().reset()


class CountingExplorer(lzapp.Explorer):
    """Takes the next action instead of one whose count in that env is a multiple of `every`."""

    saved = ("taken",)

    def __init__(self, blueprint, every=3):
        self.taken = np.zeros((blueprint.lanes, blueprint.spaces.actions.count), int)
        self.every = every

    def choose(self, proposal):
        env_indices = range(len(self.taken))
        action = proposal.action.numpy()
        action += self.taken[env_indices, action] % self.every == 0
        action %= self.taken.shape[1]
        self.taken[env_indices, action] += 1
        return action


class Nim(lzapp.Game):
    """Take one or two stones; the last one wins. With `again`, taking two earns another move."""

    actions, win, max_moves = 2, 1.0, 12

    def __init__(self, stones=7, again=False):
        self.stones = stones
        self.again = again

    def initial(self, count, generator):
        return torch.tensor([[self.stones, 0]]).repeat(count, 1)

    def legal(self, state):
        return state[:, :1] > torch.arange(2)

    def step(self, state, action):
        remaining = state[:, 0] - action - 1
        player = torch.where((action == 1) & self.again, state[:, 1], 1 - state[:, 1])
        return torch.stack([remaining, player], 1), (remaining == 0).float(), remaining == 0

    def player(self, state):
        return state[:, 1]

    def observe(self, state):
        return state[:, :1] == torch.arange(self.stones + 1)


class Ring(lzapp.Game):
    """A puzzle whose positions repeat: move along a ring of 9, at a cost, to reach 0."""

    actions, players, max_moves = 2, 1, 12

    def initial(self, count, generator):
        return torch.randint(1, 9, (count, 1), generator=generator)

    def legal(self, state):
        return torch.ones(len(state), 2, dtype=torch.bool)

    def step(self, state, action):
        state = (state + 2 * action[:, None] - 1) % 9
        return state, torch.full((len(state),), -10.0), state[:, 0] == 0

    def observe(self, state):
        return state == torch.arange(9)


gym.register("Lock-v0", CombinationLock)


class NoisyBandit(gym.Env):
    """One step. The reward is `edge * action` plus Gaussian noise of scale `noise_scale`."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def __init__(self, edge=1.0, noise_scale=1.0):
        self.edge = edge
        self.noise_scale = noise_scale

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([0]), {}

    def step(self, action):
        reward = self.edge * action + self.noise_scale * self.np_random.normal(size=2)[action]
        return np.float32([0]), reward, True, False, {}
