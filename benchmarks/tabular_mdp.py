"""Small decision problems given as tables, and their exact returns by dynamic programming."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

Transition = tuple[float, Any, float, bool]  # probability, next state, reward, terminated
TransitionFunction = Callable[[Any, int], Sequence[Transition]]


class ExactReturns(NamedTuple):
    """The expected returns of uniform random play and of an optimal policy."""

    random: float
    optimum: float


def compute_exact_returns(
    get_transitions: TransitionFunction, starts: Mapping[Hashable, float], actions: int, steps: int
) -> ExactReturns:
    """Return the returns of uniform and optimal play, by backward induction."""
    states, rows = list(starts), []
    index = {state: state_index for state_index, state in enumerate(states)}
    for state_index, state in enumerate(states):  # which grows as states are found
        for action in range(actions):
            for probability, next_state, reward, terminated in get_transitions(state, action):
                if not terminated and next_state not in index:
                    index[next_state] = len(states)
                    states.append(next_state)
                successor = -1 if terminated else index[next_state]
                rows.append((state_index * actions + action, probability, successor, reward))
    pair, probability, successor, reward = map(np.array, zip(*rows, strict=True))

    def compute_return(choose: Callable[..., np.ndarray]) -> float:
        values = np.zeros(len(states) + 1)  # the last is the end of the episode
        for _ in range(steps):
            q = np.bincount(pair, probability * (reward + values[successor]))
            values[:-1] = choose(q.reshape(-1, actions), axis=1)
        return float(sum(weight * values[index[state]] for state, weight in starts.items()))

    return ExactReturns(compute_return(np.mean), compute_return(np.max))


class TabularEnv(gym.Env):
    """Samples the transitions of `get_transitions`. The observation is the state, as a Box."""

    start: tuple[int, ...]
    actions: int
    steps: int  # after which an episode is truncated

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (len(self.start),))
        self.action_space = gym.spaces.Discrete(self.actions)

    def get_transitions(self, state: Any, action: int) -> Sequence[Transition]:
        """Return every possible transition for `action` in `state`."""
        raise NotImplementedError

    def get_observation(self) -> np.ndarray:
        return np.float32(self.state)

    def compute_reference_returns(self) -> ExactReturns:
        return compute_exact_returns(
            self.get_transitions, {self.start: 1.0}, self.actions, self.steps
        )

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.state, self.time = self.start, 0
        return self.get_observation(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        sample = self.np_random.random()
        for outcome in self.get_transitions(self.state, int(action)):
            if (sample := sample - outcome[0]) < 0:
                break
        _, self.state, reward, terminated = outcome
        self.time += 1
        truncated = self.time == self.steps and not terminated
        return self.get_observation(), float(reward), terminated, truncated, {}
