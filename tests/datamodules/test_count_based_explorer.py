"""The default explorer, with an agent that never learns."""

import io

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from lzapp.configs.data_settings import DataSettings
from lzapp.datamodules.envs.vec_env import StepResult
from lzapp.datamodules.exploration import transition_graph as graph
from lzapp.datamodules.exploration.explorer import ExplorationContext
from lzapp.datamodules.exploration.validated_explorer import ValidatedExplorer
from lzapp.datamodules.policy import AgentInput
from lzapp.datamodules.spaces.spaces import Spaces

ENV_COUNT = 4


class CombinationLock(gym.Env):
    """Twelve correct actions in a row give reward 1. Any other ends the episode with 0.01."""

    action_space, code = Discrete(3), (2, 1, 1, 2, 0, 1, 2, 0, 0, 1, 2, 1)

    def __init__(self, get_observation=lambda position, rng: [position]):
        self.get_observation = get_observation
        self.observation_space = Box(-np.inf, np.inf, np.shape(self.reset(seed=0)[0]))

    def reset(self, seed=None):
        super().reset(seed=seed)
        self.position = 0
        return self.get_observation(0, self.np_random), {}

    def step(self, action):
        wrong = action != self.code[self.position]
        self.position += 1
        observation = self.get_observation(self.position, self.np_random)
        opened = self.position == len(self.code)
        return observation, 0.01 if wrong else float(opened), wrong or opened, False


class Detour(gym.Env):
    """A point mass with an action cost, and a goal behind a wall."""

    action_space, observation_space = Box(-1, 1, (2,)), Box(0, 1, (2,))

    def reset(self, seed=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(0.05, 0.1, 2)
        self.time = 0
        return self.position, {}

    def step(self, action):
        x, y = position = (self.position + 0.05 * action).clip(0, 1)
        if not (0.45 < x < 0.55 and y < 0.8):
            self.position = position
        self.time += 1
        won = x > 0.85 and y < 0.15
        return self.position, 1.0 if won else -0.001 * action @ action, won, self.time == 150


class Bandit(CombinationLock):
    def __init__(self, noise_scale=1.0):
        super().__init__()
        self.noise_scale = noise_scale

    def step(self, action):
        return [0], 1 - action + self.noise_scale * self.np_random.normal(), True, False


class ExplorerDriver:
    """Steps environments with the default explorer. `agent` maps an environment to an action."""

    def __init__(self, create_env, agent=None, legal=None):
        self.envs = [create_env() for _ in range(ENV_COUNT)]
        self.agent = agent
        self.legal = legal
        self.observations = [env.reset(seed=index)[0] for index, env in enumerate(self.envs)]
        env = self.envs[0]
        self.spaces = Spaces.from_gym_spaces(env.observation_space, env.action_space)
        self.explorer = ValidatedExplorer(DataSettings(), self.spaces, ENV_COUNT)
        self.vector_step = 0

    def get_agent_input(self):
        return AgentInput((torch.from_numpy(np.float32(self.observations)[:, None]),), self.legal)

    def run_steps(self, count, exploration_rate):
        """Return the actions taken, their rewards, and whether they differed from the agent's."""
        rows = []
        for _ in range(count // ENV_COUNT):
            self.vector_step += 1
            agent_action = self.spaces.actions.create_zeros(ENV_COUNT)
            if self.agent:
                agent_action = torch.tensor([self.agent(env) for env in self.envs])
            context = ExplorationContext(
                agent_action, self.get_agent_input(), (), exploration_rate, 0.0, self.vector_step
            )
            action = self.explorer.choose(context).numpy()
            results = [env.step(row) for env, row in zip(self.envs, action, strict=True)]
            self.observations, *columns = map(list, zip(*results, strict=True))
            reward, terminated, truncated = map(np.array, columns)
            self.explorer.observe(
                StepResult(reward, terminated, truncated, self.get_agent_input(), None, {})
            )
            for index in np.flatnonzero(terminated | truncated):
                self.observations[index] = self.envs[index].reset()[0]
            rows.append((action, reward, action != agent_action.numpy()))
        return [np.concatenate(column) for column in zip(*rows, strict=True)]

    def reload_explorer(self):
        """Replace the explorer by one that is restored from its serialised state."""
        file = io.BytesIO()
        torch.save(self.explorer.state_dict(), file)
        self.explorer = ValidatedExplorer(DataSettings(), self.spaces, ENV_COUNT)
        self.explorer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


OBSERVATION_FUNCTIONS = {
    "scalar": lambda position, rng: [position],
    "image": lambda position, rng: np.arange(1600).reshape(40, 40) == 700 + position,
    "with noise": lambda position, rng: [position, *rng.normal(size=4)],
    "with random bits": lambda position, rng: [
        *(np.arange(13) == position),
        *rng.integers(2, size=9),
    ],
    "shuffled, with noise": lambda position, rng: [position * 5 % 13, rng.normal()],
    "large offset": lambda position, rng: [1e6 + position],
}


@pytest.mark.parametrize(
    "get_observation", OBSERVATION_FUNCTIONS.values(), ids=OBSERVATION_FUNCTIONS
)
def test_finds_and_revisits_a_sparse_reward_despite_a_deceptive_one(get_observation):
    driver = ExplorerDriver(lambda: CombinationLock(get_observation))
    driver.run_steps(1200, 1.0)
    assert (driver.run_steps(1200, 0.5)[1] == 1).sum() >= 10  # random play: 1 in 500,000 episodes


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_float32_max_observations_cause_no_failure_or_warning():
    def get_observation(position, rng):
        outlier = np.finfo(np.float32).max * rng.choice([-1, 1])
        return [position + rng.random() / 100 if rng.random() > 0.005 else outlier]

    driver = ExplorerDriver(lambda: CombinationLock(get_observation))
    driver.run_steps(2000, 1.0)
    assert (driver.run_steps(1200, 0.5)[1] == 1).any()


def test_reaches_the_goal_with_continuous_actions():
    driver = ExplorerDriver(Detour)
    driver.run_steps(2000, 1.0)
    assert (driver.run_steps(4000, 0.5)[1] == 1).sum() >= 5


def test_rarely_overrides_an_optimal_agent():
    driver = ExplorerDriver(CombinationLock, agent=lambda env: env.code[env.position])
    driver.run_steps(1200, 1.0)
    driver.run_steps(1200, 0.5)
    assert driver.run_steps(1200, 0.5)[2].mean() < 0.03


def test_zero_exploration_rate_overrides_no_action():
    driver = ExplorerDriver(Detour)
    assert driver.run_steps(40, 1.0)[2].mean() > 0.9
    assert not driver.run_steps(400, 0.0)[2].any()


def test_dropped_actions_are_retried_in_stochastic_cells():
    def count_retries(noise_scale):
        driver = ExplorerDriver(lambda: Bandit(noise_scale))
        driver.run_steps(40, 1.0)
        return np.bincount(driver.run_steps(800, 0.1)[0], minlength=3)[1:].min()

    assert count_retries(0.1) >= 10 > count_retries(0.0)


@pytest.mark.parametrize("max_cells", [16, graph.MAX_CELLS])
def test_repeats_random_legal_actions_in_unvisited_cells(max_cells, monkeypatch):
    class NeverRepeating(CombinationLock):
        def step(self, action):
            self.position += 1
            return [self.position + self.np_random.random()], 0.0, False, False

    monkeypatch.setattr(graph, "MAX_CELLS", max_cells)
    driver = ExplorerDriver(NeverRepeating, legal=torch.tensor([[False, True, True]] * ENV_COUNT))
    action = driver.run_steps(240, 1.0)[0].reshape(-1, ENV_COUNT)
    assert set(action.flat) == {1, 2} and (action[1:] == action[:-1]).mean() > 0.7
    assert driver.explorer.explorer.tabular_model.graph.cell_count <= max_cells


@pytest.mark.parametrize(
    "create_env", [Detour, lambda: CombinationLock(OBSERVATION_FUNCTIONS["with noise"])]
)
def test_resumes_bit_identically_between_any_two_fits(create_env):
    uninterrupted = ExplorerDriver(create_env)
    resumed = ExplorerDriver(create_env)
    for exploration_rate in (1.0, 1.0, 0.5, 0.5, 0.5, 0.5):
        np.testing.assert_array_equal(
            uninterrupted.run_steps(200, exploration_rate)[0],
            resumed.run_steps(200, exploration_rate)[0],
        )
        resumed.reload_explorer()


@pytest.mark.parametrize(("action", "is_stalled"), [(0, True), (1, False)])
def test_explores_more_while_the_agent_earns_only_the_minimum_reward(action, is_stalled):
    class ActionReward(CombinationLock):
        """The reward is the action index."""

        def step(self, action):
            return [0], float(action), True, False

    driver = ExplorerDriver(ActionReward, agent=lambda env: action)
    driver.run_steps(200, 1.0)
    assert driver.run_steps(800, 0.1)[2].mean() < 0.15
    driver.run_steps(400, 0.1)
    assert (driver.run_steps(800, 0.1)[2].mean() > 0.3) == is_stalled
    assert not driver.run_steps(200, 0.0)[2].any()
