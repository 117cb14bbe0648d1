"""Selects the behaviour policy of each rollout, from statistics of the recent rollouts."""

from typing import Any

import numpy as np

NOVELTY_POLICY, TABULAR_GREEDY_POLICY, SEARCH_POLICY = range(3)
NOVELTY_THRESHOLD = 0.2  # novelty per rollout at which the novelty policy gets its full fraction
AVERAGING_WINDOW = 8  # rollouts
ADVANTAGE_DECAY = 0.03  # of the greedy policy's mean advantage, per rollout of another policy
MIN_NOVELTY_FRACTION = 0.05  # of the exploration rate
MIN_GREEDY_FRACTION = 0.3
STALL_STEPS = 1000  # consecutive steps of the search policy at the minimum reward
STALL_ODDS_FACTOR = 8  # multiplies the odds of the other policies after STALL_STEPS


class BehaviorPolicyScheduler:
    """Divides the exploration rate between the novelty policy and the tabular greedy policy.

    Attributes:
        rollout_counts: The finished rollouts of each policy.
        mean_length: Each policy's moving average of rollout length.
        mean_novelty: Each policy's moving average of total novelty.
        mean_advantage: Each policy's moving average of the return minus the tabular value.
        min_reward: The minimum of all rewards.
        max_reward: The maximum of all rewards.
        stalled_steps: Steps of the search policy since it last earned more than `min_reward`.
    """

    def __init__(self) -> None:
        self.rollout_counts = [0, 0, 0]
        self.mean_length = [1.0, 1.0, 1.0]
        self.mean_novelty = [1.0, 0.0, 0.0]
        self.mean_advantage = [0.0, 0.0, 0.0]
        self.min_reward = np.inf
        self.max_reward = -np.inf
        self.stalled_steps = 0

    def record_rewards(
        self, reward: np.ndarray, terminated: np.ndarray, is_search: np.ndarray
    ) -> None:
        """Record a vector step. `is_search` marks the environments where the search policy acts."""
        rewards = reward.tolist()
        if terminated.any():
            rewards.append(0.0)  # the reward of the absorbing terminal state
        self.min_reward = min(self.min_reward, *rewards)
        self.max_reward = max(self.max_reward, *rewards)
        exceeds_minimum = (reward > self.min_reward) | (terminated & (self.min_reward < 0))
        if np.count_nonzero(is_search & exceeds_minimum):
            self.stalled_steps = 0
        else:
            self.stalled_steps += int(np.count_nonzero(is_search))

    def record_rollout(self, policy: int, length: float, novelty: float, advantage: float) -> None:
        """Update the moving averages of `policy` with a finished rollout."""
        self.rollout_counts[policy] += 1
        rate = 1 / min(self.rollout_counts[policy], AVERAGING_WINDOW)
        for means, value in (
            (self.mean_length, length),
            (self.mean_novelty, novelty),
            (self.mean_advantage, advantage),
        ):
            means[policy] += rate * (float(value) - means[policy])
        if policy != TABULAR_GREEDY_POLICY:  # the model has changed since its last rollout
            self.mean_advantage[TABULAR_GREEDY_POLICY] *= 1 - ADVANTAGE_DECAY

    def select_policy(self, exploration_rate: float, is_warm_start: bool, draw: float) -> int:
        """Return the policy of the next rollout.

        Args:
            exploration_rate: The maximum fraction of steps for the two tabular policies, unless
                the search policy has stalled.
            is_warm_start: Whether the agent can learn before any two rewards have differed.
            draw: A uniform sample from [0, 1).
        """
        has_learning_signal = self.min_reward < self.max_reward or is_warm_start
        if exploration_rate == 1 or not has_learning_signal:
            return NOVELTY_POLICY
        if self.stalled_steps > STALL_STEPS:
            # The agent's data has no reward signal, and a few rewarded rollouts are not enough.
            boosted = STALL_ODDS_FACTOR * exploration_rate
            exploration_rate = boosted / (1 - exploration_rate + boosted)
        length = np.where(self.rollout_counts, self.mean_length, max(self.mean_length))
        novelty_per_step = self.mean_novelty / length
        # The novelty policy is not needed if the search policy finds as much novelty.
        gain = 1 - novelty_per_step[SEARCH_POLICY] / max(novelty_per_step[NOVELTY_POLICY], 1e-30)
        novelty_level = min(self.mean_novelty[NOVELTY_POLICY] / NOVELTY_THRESHOLD, 1)
        novelty_weight = max(novelty_level * gain, MIN_NOVELTY_FRACTION)
        greedy_weight = 0.0
        if self.mean_advantage[TABULAR_GREEDY_POLICY] > self.mean_advantage[SEARCH_POLICY]:
            greedy_weight = max(1 - novelty_weight, MIN_GREEDY_FRACTION)
        weights = np.array([novelty_weight, greedy_weight])
        step_fractions = exploration_rate * weights / max(novelty_weight + greedy_weight, 1)
        cumulative = np.cumsum(np.append(step_fractions, 1 - step_fractions.sum()) / length)
        return int(np.searchsorted(cumulative, draw * cumulative[-1], "right"))

    def state_dict(self) -> dict[str, Any]:
        """Return copies of the attributes, as built-in types."""
        return {name: np.array(value).tolist() for name, value in vars(self).items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        vars(self).update(state)
