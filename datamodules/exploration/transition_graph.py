"""Transition counts between cells, and value iteration on them for novelty and for reward.

Axes: N transitions, E environments, A action indices.
"""

from typing import Any

import numpy as np
import torch

from lzapp.kernels.jit import jit_inline, jit_kernel

NOVELTY_OBJECTIVE, REWARD_OBJECTIVE = 0, 1  # indices into a cell's `value`
REWARD_DISCOUNT = 0.99
NOVELTY_DISCOUNT = 0.98
TERMINAL_CELL = 0
OVERFLOW_CELL = 1  # stands for every new cell once the graph is full
MAX_CELLS = 2**14
MAX_PAIRS = 2**18
MAX_EDGES = 2**18

CELL_DTYPE = np.dtype(
    [("key", "i8"), ("value", "f8", 2), ("visits", "i4"), ("is_stochastic", "?")], align=True
)
# A state-action pair: its mean reward, and in `edge` the head of its linked list of successors.
PAIR_DTYPE = np.dtype(
    [("reward", "f8"), ("visit_count", "i4"), ("edge", "i4"), ("is_illegal", "?")], align=True
)
EDGE_DTYPE = np.dtype([("cell", "i4"), ("count", "f4"), ("next", "i4")])  # `next` 0 ends a list


class TransitionGraph:
    """An empirical MDP of bounded size, with a value for each cell and objective.

    Attributes:
        cells: CELL_DTYPE [capacity].
        pairs: PAIR_DTYPE [capacity, A].
        edges: EDGE_DTYPE [MAX_EDGES].
        sweep_positions: Where each objective's value iteration resumes.
    """

    def __init__(self, action_count: int) -> None:
        capacity = min(MAX_CELLS, MAX_PAIRS // action_count)
        self.cells = np.zeros(capacity, CELL_DTYPE)
        self.pairs = np.zeros((capacity, action_count), PAIR_DTYPE)
        self.edges = np.zeros(MAX_EDGES, EDGE_DTYPE)
        self.cells["value"][OVERFLOW_CELL:, NOVELTY_OBJECTIVE] = 1
        self.index_by_key: dict[int, int] = {}
        self.edge_count = 1
        self.step_count = 0
        self.total_reward = 0.0
        self.sweep_positions = [0, 0]

    @property
    def cell_count(self) -> int:
        """The number of cells in use, including the two reserved ones."""
        return OVERFLOW_CELL + 1 + len(self.index_by_key)

    def get_or_add_cells(self, keys: np.ndarray) -> np.ndarray:
        """Return the cells of `keys` [N], adding those that are new."""
        cells = [self.index_by_key.get(key) or self._add_cell(key) for key in keys.tolist()]
        return np.array(cells, int)

    def find_cells(self, keys: np.ndarray, default: np.ndarray) -> np.ndarray:
        """Return the cells of `keys`, and `default` (broadcast) where a key is unknown."""
        cells = [self.index_by_key.get(key, TERMINAL_CELL) for key in keys.ravel().tolist()]
        cell = np.array(cells).reshape(keys.shape)
        return np.where(cell == TERMINAL_CELL, default, cell)

    def _add_cell(self, key: int) -> int:
        cell = self.cell_count
        if cell == len(self.cells):
            return OVERFLOW_CELL
        self.index_by_key[key] = cell
        self.cells["key"][cell] = key
        return cell

    def record_transitions(
        self, cell: np.ndarray, action: np.ndarray, reward: np.ndarray, successors: np.ndarray
    ) -> np.ndarray:
        """Count N transitions, each with a row of equally likely `successors`.

        Returns:
            [N], the novelty of each state-action pair before the visit: 1 at the first.
        """
        novelty = np.empty(len(cell))
        tables = self.cells, self.pairs, self.edges
        self.edge_count = _record_transitions(
            *tables, self.edge_count, cell, action, reward, successors, novelty
        )
        self.step_count += len(cell)
        self.total_reward += float(reward.sum())
        return novelty

    def run_value_iteration(self, objective: int, backup_count: int) -> None:
        """Continue value iteration for `objective`, over about `backup_count` pairs and edges."""
        # If rewards are negative on average, an unvisited cell must not appear to avoid them.
        default_value = min(self.total_reward / max(self.step_count, 1), 0) / (1 - REWARD_DISCOUNT)
        tables = self.cells[: self.cell_count], self.pairs, self.edges
        self.sweep_positions[objective] = _sweep_values(
            *tables, objective, self.sweep_positions[objective], backup_count, default_value
        )

    def run_full_value_iteration(self) -> None:
        """Run 100 sweeps for each objective, as a graph needs after it has been rebuilt."""
        backups_per_sweep = self.pairs[: self.cell_count].size + self.edge_count
        for objective in (NOVELTY_OBJECTIVE, REWARD_OBJECTIVE):
            self.run_value_iteration(objective, 100 * backups_per_sweep)

    def compute_q_values(self, cell: np.ndarray, objective: np.ndarray) -> np.ndarray:
        """Return Q values [E, A] in `cell` [E] for `objective` [E].

        Under the reward objective an unvisited action has the value -inf.
        """
        q_values = np.empty((len(cell), self.pairs.shape[1]))
        _fill_q_values(self.cells, self.pairs, self.edges, cell, objective, q_values)
        return q_values

    def _get_used_columns(self) -> dict[str, np.ndarray]:
        tables = {
            "cells": self.cells[: self.cell_count],
            "pairs": self.pairs[: self.cell_count],
            "edges": self.edges[: self.edge_count],
        }
        return {
            f"{name}.{field}": table[field]
            for name, table in tables.items()
            for field in table.dtype.names or ()
        }

    def state_dict(self) -> dict[str, Any]:
        """Return a tensor for each field of the used rows, and the counters."""
        columns = {
            name: torch.from_numpy(column.copy())
            for name, column in self._get_used_columns().items()
        }
        return columns | {
            "sweep_positions": list(self.sweep_positions),
            "steps": self.step_count,
            "total_reward": self.total_reward,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict` into an empty graph."""
        keys = state["cells.key"][OVERFLOW_CELL + 1 :].tolist()
        self.index_by_key = {key: cell for cell, key in enumerate(keys, OVERFLOW_CELL + 1)}
        self.edge_count = len(state["edges.cell"])
        self.sweep_positions = state["sweep_positions"]
        self.step_count = state["steps"]
        self.total_reward = state["total_reward"]
        for name, column in self._get_used_columns().items():
            column[:] = state[name].numpy()


@jit_kernel
def _record_transitions(
    cells: np.ndarray,
    pairs: np.ndarray,
    edges: np.ndarray,
    edge_count: int,
    cell: np.ndarray,
    action: np.ndarray,
    reward: np.ndarray,
    successors: np.ndarray,
    novelty: np.ndarray,
) -> int:
    """Update the tables and fill `novelty`. Return the new edge count."""
    for step in range(len(cell)):
        pair = pairs[cell[step], action[step]]
        novelty[step] = 1 / (1.0 + pair.visit_count) ** 3
        if cell[step] == OVERFLOW_CELL or edge_count + successors.shape[1] > len(edges):
            continue
        previous_edge_count = edge_count
        for successor in successors[step]:
            edge = pair.edge
            while edge and edges[edge].cell != successor:
                edge = edges[edge].next
            if not edge:
                edge = edge_count
                edge_count += 1
                edges[edge].cell = successor
                edges[edge].next = pair.edge
                pair.edge = edge
            edges[edge].count += 1 / successors.shape[1]
        if pair.visit_count and (edge_count > previous_edge_count or reward[step] != pair.reward):
            cells[cell[step]].is_stochastic = True
        cells[cell[step]].visits += 1
        pair.visit_count += 1
        pair.reward += (reward[step] - pair.reward) / pair.visit_count
    return edge_count


@jit_inline
def _compute_q_value(
    cells: np.ndarray, pair: Any, edges: np.ndarray, cell: int, objective: int
) -> tuple[float, int]:
    """Return the value of repeating `pair`'s action until it leaves `cell`, and the backups used.

    `pair` is a PAIR_DTYPE record.
    """
    bonus = -np.inf
    if objective == NOVELTY_OBJECTIVE:  # the frontier lies in the least visited cells
        bonus = 1 / ((1.0 + pair.visit_count) ** 2 * np.sqrt(1.0 + cells[cell].visits))
    if not pair.visit_count:
        return bonus, 1
    successor_sum = 0.0
    self_loop_count = 0.0
    backup_count = 1
    edge = pair.edge
    while edge:
        if edges[edge].cell == cell:
            self_loop_count = edges[edge].count
        else:
            successor_sum += edges[edge].count * cells[edges[edge].cell].value[objective]
        edge = edges[edge].next
        backup_count += 1
    if objective == REWARD_OBJECTIVE:
        total = pair.visit_count * pair.reward + REWARD_DISCOUNT * successor_sum
        return total / (pair.visit_count - REWARD_DISCOUNT * self_loop_count), backup_count
    total = NOVELTY_DISCOUNT * successor_sum
    return max(bonus, total / (pair.visit_count - NOVELTY_DISCOUNT * self_loop_count)), backup_count


@jit_kernel
def _sweep_values(
    cells: np.ndarray,
    pairs: np.ndarray,
    edges: np.ndarray,
    objective: int,
    position: int,
    remaining_backups: int,
    default_value: float,
) -> int:
    """Update cell values from sweep `position` on, and return the position reached.

    Sweeps alternate in direction, so that values propagate quickly both ways.
    """
    last = len(cells) - 1
    while remaining_backups > 0:
        position = (position + 1) % (2 * last)
        cell = 1 + min(position, 2 * last - 1 - position)
        best = -np.inf
        for action in range(pairs.shape[1]):
            q_value, cost = _compute_q_value(cells, pairs[cell, action], edges, cell, objective)
            remaining_backups -= cost
            if not pairs[cell, action].is_illegal:
                best = max(best, q_value)
        cells[cell].value[objective] = best if best > -np.inf else default_value
    return position


@jit_kernel
def _fill_q_values(
    cells: np.ndarray,
    pairs: np.ndarray,
    edges: np.ndarray,
    cell: np.ndarray,
    objective: np.ndarray,
    q_values: np.ndarray,
) -> None:
    for row in range(len(cell)):
        for action in range(pairs.shape[1]):
            pair = pairs[cell[row], action]
            q_value, _ = _compute_q_value(cells, pair, edges, cell[row], objective[row])
            q_values[row, action] = q_value
