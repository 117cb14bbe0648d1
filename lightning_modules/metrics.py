"""Accumulates training metrics between two reports, and detects divergence."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from lzapp.datamodules.distributed import RankInfo
from lzapp.datamodules.games.arena import MatchResult
from lzapp.errors import LzappError
from lzapp.kernels.execution.deferred_checks import DeferredCheck
from lzapp.lightning_modules.losses.total import LossOutput
from lzapp.lightning_modules.validation import compute_means


class TrainingMetrics:
    """Accumulates metrics. Losses stay on their device: `self.log` is too slow for every update.

    Args:
        model: The module whose weights `require_finite` checks.
        is_team: Whether a metric's key includes the name of its learner.
    """

    def __init__(self, model: nn.Module, is_team: bool) -> None:
        self.model = model
        self.is_team = is_team
        self.phase_seconds: dict[str, float] = defaultdict(float)
        self.deferred_checks: list[DeferredCheck] = []  # run by `require_finite`
        self._losses: dict[str, list[Tensor]] = defaultdict(list)  # one entry for each update
        self._samples: dict[str, list[float]] = defaultdict(list)
        self._matches: dict[str, float] = {}  # the same on all ranks
        self._update = self._env_steps = 0  # of the latest losses
        self._has_unchecked_updates = False  # since the latest `require_finite`

    def start_interval(self, update_count: int, env_steps: int) -> None:
        """Start the interval over which the next report measures speeds."""
        self._interval_start = (time.perf_counter(), env_steps, update_count)

    @contextmanager
    def time_phase(self, phase: str) -> Iterator[None]:
        """Add the context's duration to the metric "time/`phase`"."""
        start_time = time.perf_counter()
        yield
        self.phase_seconds[phase] += time.perf_counter() - start_time

    def add_losses(self, losses: Mapping[str, LossOutput], update: int, env_steps: int) -> None:
        """Record the loss terms of `update`. `losses` is keyed by the learner's name."""
        for learner_name, loss in losses.items():
            for term, value in loss.terms.items():
                self._losses[self._create_key("loss", learner_name, term)].append(value)
        self._update = update
        self._env_steps = env_steps
        self._has_unchecked_updates = True

    def add_scalar(self, section: str, learner_name: str, name: str, value: Tensor) -> None:
        """Record a sample of the metric "`section`/`name`". This synchronises with the device."""
        self._samples[self._create_key(section, learner_name, name)].append(float(value))

    def add_episodes(self, episodes: Iterable[Mapping[str, float]]) -> None:
        """Record the metrics of finished training episodes, under "train/"."""
        for episode in episodes:
            for name, value in episode.items():
                self._samples[f"train/{name}"].append(value)

    def add_match(self, learner_name: str, match: MatchResult, is_promoted: bool) -> None:
        """Record the result of a promotion match, under "arena/"."""
        names = ("wins", "draws", "losses", "elo", "elo_low", "elo_high", "promoted")
        values = (match.wins, match.draws, match.losses, *match.compute_elo(), is_promoted)
        for name, value in zip(names, values, strict=True):
            self._matches[self._create_key("arena", learner_name, name)] = float(value)

    def _create_key(self, section: str, learner_name: str, name: str) -> str:
        return f"{section}/{learner_name}/{name}" if self.is_team else f"{section}/{name}"

    def compute_and_reset(
        self, rank_info: RankInfo, update_count: int, env_steps: int
    ) -> dict[str, float]:
        """Return all ranks' means and the speeds since the previous call, and the phase times."""
        losses = {key: torch.stack(values).tolist() for key, values in self._losses.items()}
        report = compute_means(rank_info.all_gather_samples(losses | self._samples)) | self._matches
        self._losses.clear()
        self._samples.clear()
        self._matches.clear()

        start_time, start_env_steps, start_update_count = self._interval_start
        self.start_interval(update_count, env_steps)
        seconds = self._interval_start[0] - start_time
        self.phase_seconds["total"] += seconds
        report["speed/env_steps"] = (env_steps - start_env_steps) / seconds
        report["speed/updates"] = (update_count - start_update_count) / seconds
        for phase, duration in self.phase_seconds.copy().items():  # a worker may add a phase
            report[f"time/{phase}"] = duration
        report["env_steps"] = float(env_steps)
        return report

    def require_finite(self) -> None:
        """Check the losses and the weights, and run the deferred checks.

        It synchronises with the device, and precedes all logging, validation and saving.

        Raises:
            LzappError: A value is NaN or infinite.
        """
        if not self._has_unchecked_updates:
            return
        self.require_finite_losses()
        is_valid = [weight.isfinite().all() for weight in self.model.parameters()]
        # A buffer may be a mask that holds -inf.
        is_valid += [~buffer.isnan().any() for buffer in self.model.buffers()]
        if not torch.stack(is_valid).all():
            raise self._create_divergence_error(self._update, "the weights")
        while self.deferred_checks:
            self.deferred_checks.pop(0)()
        self._has_unchecked_updates = False

    def require_finite_losses(self) -> None:
        """Raise an LzappError that names the first update with a non-finite loss, if any."""
        keys_by_update = defaultdict(list)
        for key, values in self._losses.items():
            if indices := (~torch.stack(values).isfinite()).nonzero()[:1, 0].tolist():
                keys_by_update[self._update + 1 - len(values) + indices[0]].append(key)
        if keys_by_update:
            update = min(keys_by_update)
            raise self._create_divergence_error(update, ", ".join(keys_by_update[update]))

    def _create_divergence_error(self, update: int, subject: str) -> LzappError:
        return LzappError(
            f"At update {update:,} (by environment step {self._env_steps:,}) {subject} became "
            "NaN or infinite. Try a lower model.optimizer.lr."
        )
