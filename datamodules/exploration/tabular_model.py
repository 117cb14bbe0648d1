"""A tabular model of the environment, whose discretisation adapts to the data.

Axes: N transitions, F features.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from lzapp.datamodules.exploration.state_discretizer import StateDiscretizer
from lzapp.datamodules.exploration.transition_graph import TERMINAL_CELL, TransitionGraph

FIRST_FIT_STEP = 256
LAST_FIT_STEP = 16_384
MAX_BUFFERED_VALUES = 2**21  # feature values kept for fitting; wide observations stop it earlier


class FeatureTransitions(NamedTuple):
    """Transitions between feature vectors."""

    features: np.ndarray  # [N, F]
    action_index: np.ndarray  # int64 [N]
    reward: np.ndarray  # [N]
    next_features: np.ndarray  # [N, F]
    terminated: np.ndarray  # bool [N]


class AdaptiveTabularModel:
    """A `TransitionGraph` and its `StateDiscretizer`, refitted whenever the step count doubles."""

    def __init__(self, feature_count: int, action_count: int) -> None:
        self.discretizer = StateDiscretizer.create_exact(feature_count)
        self.graph = TransitionGraph(action_count)
        self.buffered_transitions: list[FeatureTransitions] = []
        self.buffered_step_count = 0
        self.next_fit_step = FIRST_FIT_STEP
        max_buffered_steps = MAX_BUFFERED_VALUES // (2 * feature_count)
        self.last_fit_step = max(min(LAST_FIT_STEP, max_buffered_steps), FIRST_FIT_STEP)

    def get_cell_indices(self, features: np.ndarray) -> np.ndarray:
        """Return the cells [N] of `features` [N, F]. New cells are added to the graph."""
        return self.graph.get_or_add_cells(self.discretizer.compute_keys(features))

    def record_transitions(
        self, cell: np.ndarray, transitions: FeatureTransitions
    ) -> tuple[np.ndarray, np.ndarray]:
        """Add `transitions`, which start in `cell` [N]. Return their next cells and novelty."""
        continues = ~transitions.terminated
        next_cell = np.full(len(cell), TERMINAL_CELL)
        next_cell[continues] = self.get_cell_indices(transitions.next_features[continues])
        successors = next_cell[:, None]
        if np.count_nonzero(self.discretizer.width):
            keys = self.discretizer.compute_successor_keys(
                transitions.features, transitions.next_features
            )
            successors = self.graph.find_cells(keys, successors)
            successors = np.where(continues[:, None], successors, TERMINAL_CELL)
        novelty = self.graph.record_transitions(
            cell, transitions.action_index, transitions.reward, successors
        )
        return next_cell, novelty

    def buffer_transitions(self, transitions: FeatureTransitions) -> None:
        """Keep `transitions` for fitting, and refit if that is due. A refit renumbers the cells."""
        if self.next_fit_step > self.last_fit_step:
            return
        self.buffered_transitions.append(transitions)
        self.buffered_step_count += len(transitions.action_index)
        if self.buffered_step_count >= self.next_fit_step:
            self.next_fit_step *= 2
            self._refit_discretizer(self._concatenate_buffer()[0])
        if self.next_fit_step > self.last_fit_step:
            self.buffered_transitions.clear()

    def _concatenate_buffer(self) -> list[FeatureTransitions]:
        """Merge the buffer into at most one record, and return it."""
        if self.buffered_transitions:
            fields = zip(*self.buffered_transitions, strict=True)
            self.buffered_transitions = [FeatureTransitions(*map(np.concatenate, fields))]
        return self.buffered_transitions

    def _refit_discretizer(self, transitions: FeatureTransitions) -> None:
        discretizer = StateDiscretizer.fit_transitions(
            transitions.features, transitions.action_index, transitions.next_features
        )
        if not all(map(np.array_equal, discretizer, self.discretizer)):
            self.discretizer = discretizer
            self.graph = TransitionGraph(self.graph.pairs.shape[1])
            self.record_transitions(self.get_cell_indices(transitions.features), transitions)
            self.graph.run_full_value_iteration()

    def state_dict(self) -> dict[str, Any]:
        """Return the discretizer, the graph and the buffered transitions, as tensors."""
        return {
            "discretizer": _to_tensors(self.discretizer),
            "graph": self.graph.state_dict(),
            "buffered_transitions": [_to_tensors(record) for record in self._concatenate_buffer()],
            "next_fit_step": self.next_fit_step,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        self.discretizer = StateDiscretizer(**_to_arrays(state["discretizer"]))
        self.graph.load_state_dict(state["graph"])
        self.next_fit_step = state["next_fit_step"]
        self.buffered_transitions = [
            FeatureTransitions(**_to_arrays(record)) for record in state["buffered_transitions"]
        ]
        self.buffered_step_count = sum(len(record.reward) for record in self.buffered_transitions)


def _to_tensors(record: StateDiscretizer | FeatureTransitions) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array) for name, array in record._asdict().items()}


def _to_arrays(tensors: dict[str, torch.Tensor]) -> dict[str, np.ndarray]:
    return {name: tensor.numpy() for name, tensor in tensors.items()}
