"""The default explorer: count-based exploration on a tabular model, without the network.

Axes: E environments, A action indices.
"""

from typing import override

import numpy as np
import torch
from torch import Tensor

from lzapp.datamodules.envs.vec_env import StepResult
from lzapp.datamodules.exploration.action_discretizer import ActionDiscretizer
from lzapp.datamodules.exploration.explorer import ExplorationContext, Explorer, ExplorerSpec
from lzapp.datamodules.exploration.policy_scheduler import (
    NOVELTY_POLICY,
    SEARCH_POLICY,
    TABULAR_GREEDY_POLICY,
    BehaviorPolicyScheduler,
)
from lzapp.datamodules.exploration.state_discretizer import FeatureExtractor
from lzapp.datamodules.exploration.tabular_model import AdaptiveTabularModel, FeatureTransitions
from lzapp.datamodules.exploration.transition_graph import (
    NOVELTY_OBJECTIVE,
    REWARD_DISCOUNT,
    REWARD_OBJECTIVE,
)

MAX_ROLLOUT_STEPS = 250
ACTION_REPEAT_MEANS = (2.0, 4.0, 6.0, 10.0, 24.0)  # in steps; each rollout draws one
# Repeating an action with more dimensions topples a simulated body, and the agent then learns a
# policy for the fallen state.
MAX_REPEAT_DIMENSIONS = 3
GREEDY_POLICY_EPSILON = 0.03  # explores the states next to the greedy path
BACKUPS_PER_STEP = 1000  # state-action pairs and edges of value iteration, per environment step
ILLEGAL_Q_VALUE = -np.inf
UNVISITED_Q_VALUE = -1e300


class CountBasedExplorer(Explorer):
    """Splits episodes into rollouts, and assigns one of three behaviour policies to each.

    `SEARCH_POLICY` takes the agent's action. `NOVELTY_POLICY` plans a path to rarely visited
    state-action pairs. `TABULAR_GREEDY_POLICY` maximises the return in the tabular model.

    Attributes:
        behavior_policy: [E], the policy of the current rollout.
        rollout_length: [E], its steps so far.
        rollout_delay: [E], the steps of the search policy that remain before it starts.
        rollout_novelty: [E], its sum of novelty so far.
        rollout_advantage: [E], its discounted sum of TD errors under the tabular values.
        has_moved_within_cell: [E], whether the last step changed the features but not the cell.
    """

    saved = (
        "tabular_model",
        "scheduler",
        "behavior_policy",
        "rollout_length",
        "rollout_delay",
        "rollout_novelty",
        "rollout_advantage",
        "last_action",
        "action_repeat_mean",
        "has_moved_within_cell",
    )

    def __init__(self, blueprint: ExplorerSpec) -> None:
        actions = blueprint.spaces.actions
        env_count = blueprint.lanes
        self.feature_extractor = FeatureExtractor(blueprint.spaces.parts)
        self.action_discretizer = ActionDiscretizer(actions)
        self.is_repeat_disabled = actions.continuous and actions.count > MAX_REPEAT_DIMENSIONS
        self.tabular_model = AdaptiveTabularModel(
            self.feature_extractor.feature_count, self.action_discretizer.action_count
        )
        self.scheduler = BehaviorPolicyScheduler()
        self.behavior_policy = np.full(env_count, SEARCH_POLICY)
        self.rollout_length = np.zeros(env_count, np.int64)
        self.rollout_delay = np.zeros(env_count, np.int64)
        self.rollout_novelty = np.zeros(env_count)
        self.rollout_advantage = np.zeros(env_count)
        self.last_action = actions.create_zeros(env_count).numpy()
        self.action_repeat_mean = np.ones(env_count)
        self.has_moved_within_cell = np.zeros(env_count, bool)
        self._step_start: tuple[np.ndarray, np.ndarray] | None = None  # features and cells

    @override
    @np.errstate(over="ignore", invalid="ignore")  # an overflowing feature gets a separate cell
    def choose(self, proposal: ExplorationContext) -> Tensor:
        """Return the action of each environment's behaviour policy."""
        self._step_start = None
        if not proposal.share:
            return proposal.action
        rng = np.random.default_rng(proposal.seed)
        graph = self.tabular_model.graph
        features = self.feature_extractor(proposal.situation.observation)
        cell = self.tabular_model.get_cell_indices(features)
        self._step_start = features, cell
        is_illegal = None
        if proposal.situation.legal is not None:
            is_illegal = ~proposal.situation.legal.numpy(force=True)
            graph.pairs["is_illegal"][cell] = is_illegal
        for env_index in np.flatnonzero(self.rollout_length + self.rollout_delay == 0).tolist():
            self._start_rollout(env_index, proposal, rng)
        policy = self._get_active_policies()
        action = proposal.action.numpy(force=True).copy()
        is_tabular = policy != SEARCH_POLICY
        if np.count_nonzero(is_tabular):
            tabular_action = self._select_tabular_actions(cell, policy, is_illegal, rng)
            action[is_tabular] = tabular_action[is_tabular]

        # In a stochastic cell a few visits give a noisy estimate, which a policy that has dropped
        # the action never corrects. So each action gets about sqrt(visits of the cell) visits.
        draws = rng.random(len(cell))
        is_epsilon_step = (policy == TABULAR_GREEDY_POLICY) & (draws < GREEDY_POLICY_EPSILON)
        may_retry = ~is_tabular & (draws < proposal.share / 2) & graph.cells["is_stochastic"][cell]
        if np.count_nonzero(is_epsilon_step | may_retry):
            visit_count = graph.pairs["visit_count"][cell]
            deficit = np.sqrt(visit_count.sum(1, keepdims=True)) - visit_count
            deficit = _mask_illegal_actions(deficit, is_illegal)
            is_forced = is_epsilon_step | (may_retry & (deficit.max(1) > 2))
            if np.count_nonzero(is_forced):
                action[is_forced] = self.action_discretizer.sample_greedy_actions(
                    deficit[is_forced], rng
                )
        self.last_action[:] = action
        return torch.from_numpy(action).to(proposal.action.device)

    def _get_active_policies(self) -> np.ndarray:
        """Return the policies [E] of this step: the search policy until a rollout's delay ends."""
        return np.where(self.rollout_delay, SEARCH_POLICY, self.behavior_policy)

    def _start_rollout(
        self, env_index: int, context: ExplorationContext, rng: np.random.Generator
    ) -> None:
        policy_draw, delay_draw, delay_fraction, repeat_draw = rng.random(4)
        scheduler = self.scheduler
        policy = scheduler.select_policy(context.share, context.head_start, policy_draw)
        self.behavior_policy[env_index] = policy
        repeat_mean = ACTION_REPEAT_MEANS[int(repeat_draw * len(ACTION_REPEAT_MEANS))]
        self.action_repeat_mean[env_index] = 1 if self.is_repeat_disabled else repeat_mean
        # Half of the novelty rollouts start from a state that the search policy reaches.
        if (
            policy == NOVELTY_POLICY
            and scheduler.rollout_counts[SEARCH_POLICY]
            and delay_draw < 0.5
        ):
            self.rollout_delay[env_index] = delay_fraction * scheduler.mean_length[SEARCH_POLICY]

    def _select_tabular_actions(
        self,
        cell: np.ndarray,
        policy: np.ndarray,
        is_illegal: np.ndarray | None,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Return the greedy actions. In unvisited cells they are random, with action repeat."""
        graph = self.tabular_model.graph
        seeks_novelty = policy == NOVELTY_POLICY
        backup_count = 4 * BACKUPS_PER_STEP * int(seeks_novelty.sum())
        graph.run_value_iteration(NOVELTY_OBJECTIVE, backup_count)
        objective = np.where(seeks_novelty, NOVELTY_OBJECTIVE, REWARD_OBJECTIVE)
        q_values = np.maximum(graph.compute_q_values(cell, objective), UNVISITED_Q_VALUE)
        q_values = _mask_illegal_actions(q_values, is_illegal)
        last_index = self.action_discretizer.discretize_actions(self.last_action)
        last_q_value = q_values[np.arange(len(cell)), last_index]
        repeats = last_q_value == q_values.max(1)
        repeats |= seeks_novelty & self.has_moved_within_cell & (last_q_value > ILLEGAL_Q_VALUE)
        repeats &= (self.rollout_length > 0) & (rng.random(len(cell)) * self.action_repeat_mean > 1)
        action = self.action_discretizer.sample_greedy_actions(q_values, rng)
        action[repeats] = self.last_action[repeats]
        return action

    @override
    @np.errstate(over="ignore", invalid="ignore")
    def observe(self, outcome: StepResult) -> None:
        """Add the step to the tabular model, and update the statistics of the rollouts."""
        active = np.ones_like(outcome.terminated) if outcome.is_idle is None else ~outcome.is_idle
        if self._step_start is None or not active.any():
            return
        features, cell = self._step_start
        model = self.tabular_model
        next_features = self.feature_extractor(outcome.final.observation)
        action_index = self.action_discretizer.discretize_actions(self.last_action)
        reward = outcome.reward.astype(float)
        fields = features, action_index, reward, next_features, outcome.terminated
        transitions = FeatureTransitions(*(field[active] for field in fields))
        next_cell = cell.copy()
        novelty = np.zeros(len(cell))
        next_cell[active], novelty[active] = model.record_transitions(cell[active], transitions)
        model.graph.run_value_iteration(REWARD_OBJECTIVE, BACKUPS_PER_STEP * len(cell))
        is_search = self._get_active_policies() == SEARCH_POLICY
        self.scheduler.record_rewards(transitions.reward, transitions.terminated, is_search[active])

        value = model.graph.cells["value"][:, REWARD_OBJECTIVE]
        td_error = reward + REWARD_DISCOUNT * value[next_cell] - value[cell]
        in_rollout = (self.rollout_delay == 0) & active
        self.rollout_advantage += in_rollout * REWARD_DISCOUNT**self.rollout_length * td_error
        self.rollout_novelty += in_rollout * novelty
        self.rollout_length += in_rollout
        self.rollout_delay -= ~in_rollout & active
        has_moved = (features != next_features) @ (model.discretizer.width > 0)
        self.has_moved_within_cell = (next_cell == cell) & has_moved
        is_done = outcome.terminated | outcome.truncated
        for env_index in np.flatnonzero(is_done | (self.rollout_length == MAX_ROLLOUT_STEPS)):
            self._finish_rollout(int(env_index))
        model.buffer_transitions(transitions)

    def _finish_rollout(self, env_index: int) -> None:
        totals = self.rollout_length, self.rollout_novelty, self.rollout_advantage
        if self.rollout_length[env_index]:
            self.scheduler.record_rollout(
                self.behavior_policy[env_index], *(total[env_index] for total in totals)
            )
        for array in (*totals, self.rollout_delay):
            array[env_index] = 0


def _mask_illegal_actions(scores: np.ndarray, is_illegal: np.ndarray | None) -> np.ndarray:
    return scores if is_illegal is None else np.where(is_illegal, ILLEGAL_Q_VALUE, scores)
