"""The environment of format_1/pixels, whose saved episodes replay only if it is unchanged."""

import gymnasium as gym
import numpy as np


class Drift(gym.Env):
    """A pixel moves down. The reward is 1 for each row at which it is in the left half."""

    observation_space = gym.spaces.Box(0, 255, (16, 16), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.column = 0, int(self.np_random.integers(16))
        return self._render_observation(), {}

    def step(self, action):
        self.row, self.column = self.row + 1, (self.column + 2 * int(action) - 1) % 16
        return self._render_observation(), float(self.column < 8), self.row == 15, False, {}

    def _render_observation(self):
        image = np.zeros((16, 16), np.uint8)
        image[self.row, self.column] = 255
        return image
