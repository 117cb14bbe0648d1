"""The fixed ratio of updates to vector steps. A vector step is one step of every environment."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from lzapp.configs.data_settings import DataSettings
from lzapp.errors import require

ANNEALING_FRACTION = 0.25  # of the updates so far, which an early finish adds


class EarlyFinish(NamedTuple):
    """The updates into which a run compresses the rest of its schedules, to finish early."""

    start: int
    stop: int
    target_return: float | None  # that validation confirmed
    confirmed_env_steps: int


def require_same_env_count(settings: DataSettings, saved: Mapping[str, Any]) -> None:
    """Raise an LzappError unless `data.envs` equals that of the DataModule state `saved`."""
    require(
        saved["envs"] == settings.envs,
        f"The run was saved with data.envs {saved['envs']}, and its replay is kept by "
        f"environment, so it cannot resume with {settings.envs}.",
    )


class UpdateSchedule:
    """The length of a run, and the vector steps that precede each update.

    Args:
        settings: The run's `data` settings.
        saved: The DataModule's state in the checkpoint from which the run resumes. A changed
            budget or update rate applies from that point on.

    Attributes:
        rate_origin: The vector step and the update from which `updates_per_vector_step` applies.
        collection_updates: The updates until the last vector step. `data.final_updates` follow.
        budget_updates: The updates of the whole budget.
        early_finish: Set by `finish_early`. Another budget or target discards it on resume.

    Raises:
        LzappError: The budget is too small, or `saved` cannot resume with these settings.
    """

    def __init__(self, settings: DataSettings, saved: Mapping[str, Any] | None = None) -> None:
        if saved:
            require_same_env_count(settings, saved)
        is_offline = bool(settings.dataset) and not settings.env_steps
        require(
            is_offline or settings.env_steps >= 2 * settings.envs,
            f"data.env_steps ({settings.env_steps}) must be at least twice data.envs "
            f"({settings.envs}), or 0 with a data.dataset.",
        )
        require(
            not saved or is_offline == (not saved["budget"]["total_vector_steps"]),
            "A run that learns from a dataset alone and one that plays cannot resume each other. "
            "Give the checkpoint as init_from.",
        )
        require(
            settings.final_updates or not is_offline,
            "With data.env_steps 0, data.final_updates is the whole budget, and must be above 0.",
        )
        self.total_vector_steps = settings.env_steps // settings.envs
        warmup = min(settings.warmup_steps // settings.envs, self.total_vector_steps // 2)
        self.warmup_vector_steps = 0 if is_offline else max(1, warmup)
        self.updates_per_vector_step = settings.updates_per_step * settings.envs
        self.rate_origin = [self.warmup_vector_steps, 0]
        is_unchanged = False
        if saved:
            previous = saved["budget"]
            is_unchanged = (
                previous["total_vector_steps"] == self.total_vector_steps
                and previous["updates_per_vector_step"] == self.updates_per_vector_step
            )
            if is_unchanged or is_offline:
                self.rate_origin = previous["rate_origin"]
            else:
                self.rate_origin = [saved["vector_steps"], saved["scheduled_updates"]]
            self.warmup_vector_steps = min(
                self.warmup_vector_steps, previous["warmup_vector_steps"]
            )
        origin_step, self.collection_updates = self.rate_origin
        remaining_steps = self.total_vector_steps - origin_step
        if remaining_steps > 0:
            self.collection_updates += max(int(remaining_steps * self.updates_per_vector_step), 1)
        self.budget_updates = self.collection_updates + settings.final_updates
        self.settings = settings
        self.early_finish: EarlyFinish | None = None
        if is_unchanged and previous["early_finish"]:
            finish = EarlyFinish(**previous["early_finish"])
            if finish.target_return == settings.target_return and finish.stop < self.budget_updates:
                self.early_finish = finish

    @property
    def total_updates(self) -> int:
        """The updates of the run."""
        return self.early_finish.stop if self.early_finish else self.budget_updates

    def get_progress(self, update: int) -> float:
        """Return how far the schedules have advanced before `update`, from 0 to 1."""
        finish = self.early_finish
        if not finish or update <= finish.start:
            return min(update / self.budget_updates, 1.0)
        remaining = max(finish.stop - update, 0) / (finish.stop - finish.start)
        return 1 - remaining * (1 - finish.start / self.budget_updates)

    def finish_early(self, update_count: int, env_steps: int) -> None:
        """Shorten the run after `update_count` updates and `env_steps`, unless it ends sooner."""
        # The data of the updates in between may already have been requested.
        segment_updates = math.ceil(self.updates_per_vector_step * self.settings.segment_steps)
        start = update_count + self.settings.lag + segment_updates
        stop = start + math.ceil(ANNEALING_FRACTION * update_count)
        if stop < self.total_updates:
            self.early_finish = EarlyFinish(start, stop, self.settings.target_return, env_steps)

    def get_required_vector_steps(self, update: int) -> int:
        """Return the number of vector steps in replay before `update`, counted from 0."""
        if update + 1 >= self.collection_updates:
            return self.total_vector_steps
        origin_step, origin_update = self.rate_origin
        return origin_step + math.ceil((update + 1 - origin_update) / self.updates_per_vector_step)

    def state_dict(self) -> dict[str, Any]:
        """Return what the constructor reads as `saved["budget"]`."""
        return {
            "total_vector_steps": self.total_vector_steps,
            "warmup_vector_steps": self.warmup_vector_steps,
            "updates_per_vector_step": self.updates_per_vector_step,
            "rate_origin": self.rate_origin,
            "early_finish": self.early_finish and self.early_finish._asdict(),
        }
