"""References for a run's result: a random policy, and the agent's own value predictions."""

import contextlib

import numpy as np
import torch

from lzapp.datamodules.envs.env_errors import wrap_env_errors
from lzapp.datamodules.envs.rollout import run_episodes
from lzapp.datamodules.evaluation import Evaluator
from lzapp.datamodules.games.game import sample_legal_actions
from lzapp.datamodules.policy import AgentInput, Policy, PolicyOutput
from lzapp.datamodules.seeding import make_generator
from lzapp.datamodules.spaces.actions import ActionSpec

# Once the cumulative discount is below it, a value prediction replaces the rest of an episode.
MIN_DISCOUNT_WEIGHT = 0.01


class RandomPolicy:
    """Selects uniformly among the legal actions, with a generator of its own."""

    def __init__(self, actions: ActionSpec, seed: int) -> None:
        self.actions = actions
        self.generator = make_generator(seed, "random play")

    def select_actions(
        self,
        agent_input: AgentInput,
        explore: bool = False,
        generator: torch.Generator | None = None,
    ) -> PolicyOutput:
        """Return random actions with values of 0. `explore` and `generator` are ignored."""
        samples = torch.rand(agent_input.batch_size, self.actions.count, generator=self.generator)
        samples = samples.to(agent_input.observation[0].device)
        if agent_input.legal is not None:
            action = sample_legal_actions(agent_input.legal, self.generator)
        else:
            action = 2 * samples - 1 if self.actions.continuous else samples.argmax(1)
        values = samples.new_zeros(agent_input.batch_size)
        return PolicyOutput(action, samples, values, values)


class _ValueRecorder:
    """Wraps a policy, and keeps the network's values from its latest call."""

    def __init__(self, agent: Policy) -> None:
        self.agent = agent
        self.last_values: np.ndarray

    def select_actions(
        self,
        agent_input: AgentInput,
        explore: bool = False,
        generator: torch.Generator | None = None,
    ) -> PolicyOutput:
        output = self.agent.select_actions(agent_input, explore, generator)
        self.last_values = output.value.numpy(force=True)
        return output


def compute_values_and_returns(
    evaluator: Evaluator, agent: Policy, discount: float, episode_count: int, device: torch.device
) -> tuple[list[float], list[float]]:
    """Play up to `episode_count` episodes with training rewards, to check the agent's values.

    Returns:
        The predicted value at each episode's start, and each episode's discounted return. As in
        training, a truncated episode bootstraps from its last value.
    """
    env_factory = evaluator.env_factory
    recorder = _ValueRecorder(agent)
    env_count = min(episode_count, env_factory.get_max_validation_envs(1))
    initial_values: list[float] = []
    returns = np.zeros(env_count)
    weights = np.ones(env_count)
    is_running = np.ones(env_count, bool)
    with wrap_env_errors():
        vec_env = env_factory.create_vec_env(range(env_count), evaluator.seed, True, device)
    with contextlib.closing(vec_env):
        vec_env.episode_quota[:] = 1
        with wrap_env_errors():
            vec_env.reset()
        for step_count, step in enumerate(run_episodes(recorder, vec_env), 1):
            result = step.result
            values = np.zeros(env_count)
            values[is_running] = recorder.last_values
            if step_count == 1:
                initial_values = values.tolist()
            is_at_limit = step_count == env_factory.get_episode_limit(False).max_steps
            bootstraps = result.truncated | (weights < MIN_DISCOUNT_WEIGHT) | is_at_limit
            returns += weights * np.where(bootstraps, values, result.reward)
            weights *= discount * ~(bootstraps | result.terminated)
            is_running[list(result.episode_metrics)] = False
            if not weights.any():
                break
    return initial_values, returns.tolist()
