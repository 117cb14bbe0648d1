"""Maps actions to the discrete action indices of the tabular model.

Axes: E environments, A action indices, D action dimensions.
"""

import itertools

import numpy as np

from lzapp.datamodules.spaces.actions import ActionSpec

ACTION_LEVELS = (-1.0, 0.0, 1.0)
MAX_REGIONS = 27
CANDIDATE_COUNT = 16  # random continuous actions, of which one in the best region is taken


class ActionDiscretizer:
    """The identity for discrete actions. A continuous action maps to its nearest region centre."""

    def __init__(self, actions: ActionSpec) -> None:
        self.continuous = actions.continuous
        self.action_count = actions.count
        if not self.continuous:
            return
        if len(ACTION_LEVELS) ** actions.count <= MAX_REGIONS:
            self.centers = np.array(list(itertools.product(ACTION_LEVELS, repeat=actions.count)))
        else:
            self.centers = np.random.default_rng(0).choice([-1, 1], (MAX_REGIONS, actions.count))
        self.action_count = len(self.centers)
        self.half_squared_norms = (self.centers**2).sum(1) / 2

    def discretize_actions(self, action: np.ndarray) -> np.ndarray:
        """Return the action indices [...] of `action`, which is [...] or [..., D]."""
        if not self.continuous:
            return action
        return (action @ self.centers.T - self.half_squared_norms).argmax(-1)

    def sample_greedy_actions(self, q_values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return actions [E] or [E, D] that maximise `q_values` [E, A], with random tie-breaks."""
        if not self.continuous:
            is_best = q_values == q_values.max(1, keepdims=True)
            return (is_best + rng.random(q_values.shape)).argmax(1)
        rows = np.arange(len(q_values))
        shape = len(q_values), CANDIDATE_COUNT, self.centers.shape[1]
        candidates = rng.uniform(-1.5, 1.5, shape).clip(-1, 1)  # the bounds are often optimal
        best = q_values[rows[:, None], self.discretize_actions(candidates)].argmax(1)
        return candidates[rows, best]
