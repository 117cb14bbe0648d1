"""Maps observations of any space to cells that are coarse enough to be revisited.

Axes: N rows, F features.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from lzapp.datamodules.spaces.observations import ObservationPart

MAX_FEATURES_PER_PART = 512
STEPS_PER_CELL = 24  # continuous features get the finest width that leaves this many on average
# Candidate cell widths, as fractions of a feature's range. Below 2, binary values stay distinct.
CELL_WIDTH_FRACTIONS = 1.5 * 2 ** (-np.arange(24) / 3)
CELL_SAMPLE_COUNT = 8  # start points within a rounded cell, to which each transition is translated
MIN_NOISE_CHANGE_RATE = 0.25  # a feature that changes less often is never classified as noise
SIGNIFICANCE_Z_SCORE = 4.5


class FeatureExtractor:
    """Flattens the newest frame. A part above `MAX_FEATURES_PER_PART` is summed in buckets."""

    def __init__(self, parts: Sequence[ObservationPart]) -> None:
        sizes = [math.prod(part.shape) for part in parts]
        self.feature_count = sum(min(size, MAX_FEATURES_PER_PART) for size in sizes)
        self.bucket_starts = [
            np.arange(MAX_FEATURES_PER_PART) * size // MAX_FEATURES_PER_PART for size in sizes
        ]
        # Unequal weights, so that an object that moves within a bucket changes its sum.
        self.weights = 1 + np.random.default_rng(0).random(max(sizes), np.float32)

    def __call__(self, observation: Sequence[Tensor]) -> np.ndarray:
        """Return float32 [N, F] features of frame stacks, each part [N, stack, ...]."""
        columns = []
        for stack, starts in zip(observation, self.bucket_starts, strict=True):
            flat = stack.numpy(force=True)[:, -1].reshape(len(stack), -1)
            if flat.shape[1] > MAX_FEATURES_PER_PART:
                flat = np.add.reduceat(flat * self.weights[: flat.shape[1]], starts, 1)
            columns.append(flat)
        return np.concatenate(columns, 1, dtype=np.float32)


class StateDiscretizer(NamedTuple):
    """Rounds features to a grid, and hashes the result to a cell key."""

    center: np.ndarray  # [F]
    width: np.ndarray  # [F], 0 for a feature that is not rounded
    hash_weights: np.ndarray  # int64 [F], 0 for a feature that is ignored

    @classmethod
    def create_exact(cls, feature_count: int) -> Self:
        """Return a discretizer that gives each distinct feature vector a separate cell."""
        hash_weights = np.random.default_rng(0).integers(2**63, size=feature_count) | 1
        center = np.zeros(feature_count, np.float32)
        return cls(center, np.zeros_like(center), hash_weights)

    @classmethod
    def fit_transitions(
        cls, features: np.ndarray, action_index: np.ndarray, next_features: np.ndarray
    ) -> Self:
        """Return a discretizer that ignores noise, and rounds features whose values do not recur.

        Args:
            features: [N, F], before each transition.
            action_index: int64 [N].
            next_features: [N, F], after each transition.
        """
        step_count, feature_count = next_features.shape
        result = cls.create_exact(feature_count)
        result.hash_weights[_find_noise_features(features, action_index, next_features)] = 0
        is_varying = (next_features != next_features[0]).any(0)
        columns = np.flatnonzero(is_varying & (result.hash_weights != 0))
        values = next_features[:, columns]
        hash_weights = result.hash_weights[columns]
        low, center, high = np.quantile(values, [0.01, 0.5, 0.99], 0, method="nearest")
        value_range = np.where(high > low, high - low, np.ptp(values, 0))

        def count_cells(width: np.ndarray) -> int:
            return len(np.unique(cls(center, width, hash_weights).compute_keys(values)))

        is_rounded = np.array([_is_continuous(column) for column in values.T], bool)
        max_cells = 2 * count_cells(np.where(is_rounded, np.float32(np.inf), 0))
        if max_cells > 1.5 * step_count:  # the combinations of discrete features rarely recur
            is_rounded[:] = True
            max_cells = 0
        max_cells += step_count // STEPS_PER_CELL
        if not is_rounded.any():
            return result
        for fraction in CELL_WIDTH_FRACTIONS:
            width = np.float32(fraction) * value_range * is_rounded
            if fraction < CELL_WIDTH_FRACTIONS[0] and count_cells(width) > max_cells:
                break
            result.center[columns] = center * is_rounded
            result.width[columns] = width
        return result

    def compute_keys(self, features: np.ndarray) -> np.ndarray:
        """Return the int64 [N] cell keys of `features` [N, F]."""
        if np.count_nonzero(self.width):
            features = self._round_features(self._scale_features(features))
        return self._hash_features(features)

    def compute_successor_keys(self, features: np.ndarray, next_features: np.ndarray) -> np.ndarray:
        """Return the keys that the same displacements reach from across their start cells.

        The position within the start cell often affects the next cell more than the action does.

        Returns:
            int64 [N, CELL_SAMPLE_COUNT].
        """
        start = self._scale_features(features)
        shift = self._round_features(start) - start  # 0 where features are not rounded
        end = self._scale_features(next_features) + shift
        ends = end[:, None] + _get_cell_offsets(len(self.width)) * (self.width > 0)
        return self._hash_features(self._round_features(ends))

    def _scale_features(self, features: np.ndarray) -> np.ndarray:
        return (features - self.center) / np.where(self.width, self.width, 1)

    def _round_features(self, scaled: np.ndarray) -> np.ndarray:
        return np.where(self.width, np.rint(scaled), scaled)

    def _hash_features(self, rounded: np.ndarray) -> np.ndarray:
        return (rounded + 0).view(np.int32) @ self.hash_weights  # adding 0 turns -0 into 0


@functools.cache
def _get_cell_offsets(feature_count: int) -> np.ndarray:
    """Return a Latin hypercube sample [CELL_SAMPLE_COUNT, F] of the cell [-0.5, 0.5]^F."""
    offsets = (np.arange(CELL_SAMPLE_COUNT, dtype=np.float32) + 0.5) / CELL_SAMPLE_COUNT - 0.5
    return np.random.default_rng(0).permuted(np.tile(offsets[:, None], feature_count), axis=0)


def _is_continuous(column: np.ndarray) -> bool:
    if (column == np.rint(column)).all():
        return False
    counts = np.unique(column, return_counts=True)[1]
    return len(counts) > 16 and bool(np.median(counts) == 1)


def _find_noise_features(
    features: np.ndarray, action_index: np.ndarray, next_features: np.ndarray
) -> np.ndarray:
    """Return the indices of features that change often, independently of the state and action."""
    candidates = np.flatnonzero((features != next_features).mean(0) > MIN_NOISE_CHANGE_RATE)
    outcomes = _standardize_columns(next_features[:, candidates])
    linear_score = np.abs(_standardize_columns(features).T @ outcomes).max(0)
    # Detect nonlinear dependence: sort by action and previous value, and correlate neighbours.
    previous = features[:, candidates].T
    order = np.lexsort((previous, np.broadcast_to(action_index, previous.shape))).T
    sorted_outcomes = np.take_along_axis(outcomes, order, 0)
    neighbor_score = (sorted_outcomes[1:] * sorted_outcomes[:-1]).sum(0)
    threshold = SIGNIFICANCE_Z_SCORE * math.sqrt(len(features))
    return candidates[np.maximum(linear_score, neighbor_score) < threshold]


def _standardize_columns(columns: np.ndarray) -> np.ndarray:
    """Clip the outliers of each column, and scale it to mean 0 and variance 1."""
    bounds = np.quantile(columns, [0.005, 0.995], 0, method="nearest")
    columns = columns.clip(*bounds).astype(float)
    return (columns - columns.mean(0)) / (columns.std(0) + 1e-30)
