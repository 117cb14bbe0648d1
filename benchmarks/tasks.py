"""The suite's own environments; task_table.py says what each should score. To train on one:

PYTHONPATH=benchmarks lzapp fit --data.env tasks:Inventory
"""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete
from tabular_mdp import ExactReturns, TabularEnv, Transition

ResetResult = tuple[np.ndarray, dict]
StepResult = tuple[np.ndarray, float, bool, bool, dict]


class Cue(gym.Env):
    """Copying a cue pays 1, for ten steps."""

    observation_space, action_space = Box(-np.inf, np.inf, (1,)), Discrete(2)
    offset = 0.0

    def get_observation(self) -> np.ndarray:
        self.cue = int(self.np_random.integers(2))
        return np.float32([self.offset + self.cue])

    def reset(self, seed: int | None = None, options: Any = None) -> ResetResult:
        super().reset(seed=seed)
        self.time = 0
        return self.get_observation(), {}

    def step(self, action: Any) -> StepResult:
        reward, self.time = float(action == self.cue), self.time + 1
        return self.get_observation(), reward, self.time == 10, False, {}


class FarFromZero(Cue):
    offset = 1e6


class RareEventWrapper(gym.Wrapper):
    """Triggers one event in a run, early in training.

    Only open instances count, so the start-up checks, whose instances are closed before training,
    neither advance nor consume the event.
    """

    instances: ClassVar[list["RareEventWrapper"]] = []

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.opportunity_count, self.has_triggered = 0, False
        self.instances.append(self)

    def try_trigger(self, trigger_count: int) -> bool:
        self.opportunity_count += 1
        if any(x.has_triggered for x in self.instances):
            return False
        self.has_triggered = sum(x.opportunity_count for x in self.instances) >= trigger_count
        return self.has_triggered

    def close(self) -> None:
        self.instances[:] = [x for x in self.instances if x is not self]
        super().close()


class Penalised(RareEventWrapper):
    """The hundredth mistake costs 10,000."""

    def __init__(self) -> None:
        super().__init__(Cue())

    def step(self, action: Any) -> StepResult:
        observation, reward, *rest = self.env.step(action)
        return observation, -1e4 if not reward and self.try_trigger(100) else reward, *rest


class Glitched(RareEventWrapper):
    """The 200th observation that an agent must act on has an outlier as its first entry."""

    def __init__(self, env: gym.Env | None = None, reading: float = 1e6) -> None:
        super().__init__(env or Cue())
        self.reading = reading

    def step(self, action: Any) -> StepResult:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if not (terminated or truncated) and self.try_trigger(200):
            observation = np.float32([self.reading, *observation[1:]])
        return observation, reward, terminated, truncated, info


class GlitchedCartPole(Glitched):
    def __init__(self) -> None:
        super().__init__(gym.make("CartPole-v1"), 9999.0)


class Salaried(TabularEnv):
    """Regulate a noisy position to 0. Every step also pays 1,000, and no episode terminates."""

    start, actions, steps = (0,), 3, 50

    def get_transitions(self, state: Any, action: int) -> Sequence[Transition]:
        disturbances = {-1: 0.25, 0: 0.5, 1: 0.25}
        positions = [
            (p, max(-5, min(state[0] + action - 1 + disturbance, 5)))
            for disturbance, p in disturbances.items()
        ]
        return [(p, (position,), 1000 - abs(position), False) for p, position in positions]


class Gamble(TabularEnv):
    """Passing pays 1 and betting 2, but one bet in 100 loses: 500 at one table, 20 at the other."""

    start, actions, steps = (0,), 2, 20

    def get_transitions(self, state: Any, action: int) -> Sequence[Transition]:
        payouts = [(0.99, 2), (0.01, (-500, -20)[state[0]])] if action else [(1.0, 1)]
        return [(p / 2, (table,), payout, False) for p, payout in payouts for table in (0, 1)]


class Inventory(gym.Env):
    """Lost sales, Poisson demand and a lead time of 2, for 100 steps."""

    observation_space, action_space = Box(0, np.inf, (2,)), Discrete(11)

    def __init__(self, mean: float = 5.0) -> None:
        self.mean = mean

    def reset(self, seed: int | None = None, options: Any = None) -> ResetResult:
        super().reset(seed=seed)
        self.stock = self.on_order = round(self.mean)
        self.time = 0
        return np.float32([self.stock, self.on_order]), {}

    def step(self, action: Any) -> StepResult:
        demand = self.np_random.poisson(self.mean)
        left, lost = max(self.stock - demand, 0), max(demand - self.stock, 0)
        self.stock, self.on_order, self.time = left + self.on_order, int(action), self.time + 1
        observation = np.float32([self.stock, self.on_order])
        return observation, -float(left + 4 * lost), False, self.time == 100, {}


class Queue(TabularEnv):
    """Admitting a job earns its fee. Each job in the queue costs 0.5 a step until it is served."""

    start, actions, steps = (0, 3), 2, 100  # the queue's length, and the fee on offer

    def get_transitions(self, state: Any, action: int) -> Sequence[Transition]:
        length, fee = state
        admitted = action and length < 10
        length += admitted
        return [
            (p / 4, (max(length - served, 0), offer), fee * admitted - length / 2, False)
            for served, p in enumerate((0.6, 0.4))
            for offer in (1, 3, 5, 8)
        ]


class Machine(TabularEnv):
    """Run, service or replace a machine. With wear it earns less, and may break down."""

    start, actions, steps = (0,), 3, 100

    def get_transitions(self, state: Any, action: int) -> Sequence[Transition]:
        (wear,) = state
        if action == 2:
            return [(1.0, (0,), -6, False)]
        if action == 1:
            return [(0.7, (max(wear - 2, 0),), -2, False), (0.3, state, -2, False)]
        failure_probability = (wear / 20) ** 2
        return [(failure_probability, (0,), -30, False)] + [
            ((1 - failure_probability) * p, (min(wear + added_wear, 20),), 5 - wear / 4, False)
            for added_wear, p in enumerate((0.4, 0.4, 0.2))
        ]


class Fishery(TabularEnv):
    """Catch up to 5 fish a season from a stock that breeds at random, and is gone once empty."""

    start, actions, steps = (10, 50), 6, 50  # the stock, and the seasons left

    def get_transitions(self, state: Any, action: int) -> Sequence[Transition]:
        caught = min(action, state[0])
        left = state[0] - caught
        p = left * (30 - left) / 450  # of each of five births: a half, at most
        probabilities = [math.comb(5, n) * p**n * (1 - p) ** (5 - n) for n in range(6)]
        terminated = not left or state[1] == 1
        return [
            (probabilities[n], (min(left + n, 30), state[1] - 1), caught, terminated)
            for n in range(6)
        ]


class Regulator(gym.Env):
    """A noisy oscillator with quadratic costs. The best policy almost never reaches the bounds."""

    observation_space, action_space = Box(-np.inf, np.inf, (2,)), Box(-1, 1, (1,))
    state_matrix, input_matrix = np.array([[0.95, 0.3], [-0.3, 0.95]]), np.array([0.0, 0.5])
    noise, action_cost, steps = 0.15, 2.0, 50

    def reset(self, seed: int | None = None, options: Any = None) -> ResetResult:
        super().reset(seed=seed)
        self.state, self.time = self.np_random.normal(0, 2 * self.noise, 2), 0
        return np.float32(self.state), {}

    def step(self, action: Any) -> StepResult:
        force, disturbance = (
            min(max(float(action[0]), -1), 1),
            self.np_random.normal(0, self.noise, 2),
        )
        cost = self.state @ self.state + self.action_cost * force**2
        self.state, self.time = (
            self.state_matrix @ self.state + self.input_matrix * force + disturbance,
            self.time + 1,
        )
        return np.float32(self.state), -float(cost), False, self.time == self.steps, {}

    def compute_reference_returns(self) -> ExactReturns:
        """The cost to go is `state @ cost_matrix @ state + rest`, by Riccati's recursion."""

        def compute_return(controlled: bool) -> float:
            cost_matrix, rest = np.zeros((2, 2)), 0.0
            for _ in range(self.steps):
                force_cost = (
                    self.action_cost + self.input_matrix @ cost_matrix @ self.input_matrix
                )  # of a squared force
                cross_term = self.input_matrix @ cost_matrix @ self.state_matrix
                rest += self.noise**2 * cost_matrix.trace() + (0 if controlled else force_cost / 3)
                cost_matrix = np.eye(2) + self.state_matrix.T @ cost_matrix @ self.state_matrix
                cost_matrix -= controlled * np.outer(cross_term, cross_term) / force_cost
            return -float((2 * self.noise) ** 2 * cost_matrix.trace() + rest)

        return ExactReturns(compute_return(False), compute_return(True))


class Temptation(TabularEnv):
    """Leaving pays 1 at any time. The end of a slippery corridor, which turns halfway, pays 100."""

    start, actions, steps = (0,), 3, 40

    def get_transitions(self, state: Any, action: int) -> Sequence[Transition]:
        if action == 1:
            return [(1.0, state, 1, True)]
        move = action - 1 if state[0] < 4 else 1 - action
        positions = [(0.9, max(state[0] + move, 0)), (0.1, max(state[0] - move, 0))]
        return [(p, (position,), 100 * (position == 8), position == 8) for p, position in positions]


class DeepSea(TabularEnv):
    """As bsuite defines it: only going right in every row finds the treasure, and that costs.

    Which action goes right is drawn once for each cell.
    """

    start, actions = (0, 0), 2

    def __init__(self, size: int = 20, mapping_seed: int = 42) -> None:
        super().__init__()
        self.steps, self.observation_space = size, Box(0, 1, (size, size))
        self.right = np.random.default_rng(mapping_seed).integers(2, size=(size, size))

    def get_transitions(self, state: Any, action: int) -> Sequence[Transition]:
        (row, column), last = state, self.steps - 1
        if action == self.right[state]:
            return [(1.0, (row + 1, column + 1), (column == last) - 0.01 / self.steps, row == last)]
        return [(1.0, (row + 1, max(column - 1, 0)), 0, row == last)]

    def get_observation(self) -> np.ndarray:
        grid = np.zeros((self.steps, self.steps), np.float32)
        if self.time < self.steps:
            grid[self.state] = 1
        return grid


def door_key() -> gym.Env:
    from minigrid.wrappers import ImgObsWrapper

    return ImgObsWrapper(gym.make("MiniGrid-DoorKey-5x5-v0"))


def breakout() -> gym.Env:
    from minatar.gym import BaseEnv

    return BaseEnv("breakout", use_minimal_action_set=True)  # MinAtar/Breakout-v1


class Recall(gym.Env):
    """A cue shows at the start. Asked for after `delay` steps, it pays 1, and the other -1."""

    observation_space, action_space = Box(-1, 1, (2,)), Discrete(2)

    def __init__(self, delay: int = 50) -> None:
        self.delay = delay

    def reset(self, seed: int | None = None, options: Any = None) -> ResetResult:
        super().reset(seed=seed)
        self.cue, self.time = int(self.np_random.integers(2)), 0
        return np.float32([2 * self.cue - 1, 0]), {}

    def step(self, action: Any) -> StepResult:
        answered, self.time = self.time == self.delay, self.time + 1
        reward = answered * (1.0 if action == self.cue else -1.0)
        return np.float32([0, self.time == self.delay]), reward, answered, False, {}


def cartpole_positions() -> gym.Env:
    """CartPole without its velocities."""
    space = Box(-np.inf, np.inf, (2,))
    return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda x: x[::2], space)


def repeat_previous() -> gym.Env:
    from popgym.envs.repeat_previous import RepeatPreviousEasy

    return RepeatPreviousEasy()
