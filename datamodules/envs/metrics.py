"""Reads an episode's metrics from its last `info`."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from lzapp.errors import require

SUCCESS_KEYS = ("is_success", "success")  # the default of data.info_metrics
RESERVED_METRICS = ("return", "length", "human_normalised")


def read_info_metrics(info: Any, keys: Sequence[str]) -> dict[str, float]:
    """Return the scalars under `keys` in `info`, with flags as bools and without None or NaN.

    Raises:
        LzappError: A value is not a scalar, and its key is not one of `SUCCESS_KEYS`.
    """
    metrics: dict[str, float] = {}
    if not isinstance(info, Mapping):
        return metrics
    for key in keys:
        if (value := info.get(key)) is None:
            continue
        try:
            number = np.asarray(value).item()
        except (ValueError, TypeError):
            number = None
        if not isinstance(number, int | float):
            require(
                key in SUCCESS_KEYS,
                f"data.info_metrics needs info['{key}'] to be one number, not {value!r:.60}.",
            )
        elif not math.isnan(number):
            is_flag = isinstance(number, bool) or (key in SUCCESS_KEYS and number in (0, 1))
            name = f"info_{key}" if key in RESERVED_METRICS else key
            metrics[name] = bool(number) if is_flag else float(number)
    return metrics


class InfoMetrics:
    """The `info` keys to report, and the flags that training or validation has seen so far."""

    def __init__(self, keys: Sequence[str]) -> None:
        self.keys = keys
        self.flag_defaults: dict[str, bool] = {}
        if tuple(keys) != SUCCESS_KEYS:  # a success key that the user lists is always reported
            self.flag_defaults = {key: False for key in keys if key in SUCCESS_KEYS}

    def add_missing_flags(self, metrics: dict[str, float]) -> dict[str, float]:
        """Record the flags in `metrics`, and return it with False for each known flag it lacks."""
        self.flag_defaults |= _find_flags(metrics)
        return {**self.flag_defaults, **metrics}


class FlagMetrics:
    """Counts a missing flag as 0, since many environments set a flag only when it is true."""

    def __init__(self) -> None:
        self.flag_defaults: dict[str, bool] = {}

    def fill_missing(
        self, new: Iterable[dict[str, float]], earlier: Iterable[dict[str, float]]
    ) -> None:
        """Add every known flag to `new` in place, and to `earlier` too if `new` has another."""
        episodes = list(new)
        known_count = len(self.flag_defaults)
        for episode in episodes:
            self.flag_defaults |= _find_flags(episode)
        if len(self.flag_defaults) > known_count:
            episodes += earlier
        for episode in episodes:
            episode |= {name: float(episode.get(name, 0)) for name in self.flag_defaults}


def _find_flags(metrics: dict[str, float]) -> dict[str, bool]:
    """Return False for each metric that is a bool."""
    return {name: False for name, value in metrics.items() if type(value) is bool}
