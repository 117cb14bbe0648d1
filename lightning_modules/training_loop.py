"""The training loop, which owns the schedule of updates and environment steps.

A run is:

    loop.start_training(optimizer)
    while not loop.is_finished:
        batches = loop.get_next_batches()   # collect, reanalyse and sample what is due
        loop.compute_loss(batches).backward()
        loop.clip_gradients(optimizer)
        optimizer.step()
        loop.finish_update(optimizer)       # priorities, learning rates, weight synchronisation

Lightning executes these lines through the hooks in module.py, and adds precision, DDP and
callbacks. An update's data is requested from the `DataPipeline` `data.lag` updates early, so that
the pipeline's workers run concurrently with the learners.
"""

import bisect
import copy
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lzapp.datamodules.distributed import RankInfo
from lzapp.datamodules.envs.env_factory import EnvFactory
from lzapp.datamodules.envs.metrics import FlagMetrics
from lzapp.datamodules.evaluation import compute_standard_error
from lzapp.datamodules.offline.dataset import OfflineDataset
from lzapp.datamodules.pipeline import DataPipeline, ReplayShard
from lzapp.datamodules.policy import Actors, PolicyOutput
from lzapp.datamodules.replay.buffer import Batch, ReplayBuffer, TargetBuffer, TargetRows
from lzapp.datamodules.schedule import UpdateSchedule
from lzapp.datamodules.seeding import derive_seed
from lzapp.errors import require
from lzapp.kernels.execution.cuda_graphs import supports_graphs
from lzapp.kernels.execution.deferred_checks import defer_checks
from lzapp.kernels.execution.side_stream import SideStream
from lzapp.kernels.execution.workers import ThreadBudget
from lzapp.lightning_modules.agents.composite import DecisionRule
from lzapp.lightning_modules.agents.search_agent import SearchAgent
from lzapp.lightning_modules.learner import Learner
from lzapp.lightning_modules.losses.total import LossOutput
from lzapp.lightning_modules.metrics import TrainingMetrics
from lzapp.lightning_modules.update_step import (
    MIN_UPDATES_TO_COMPILE,
    clip_gradients,
)


class TrainingLoop:
    """One rank's training loop: it counts updates and vector steps, and decides what is due.

    A vector step is one step of each of the `data.envs` environments. The pipeline and the
    learners never call each other, and the pipeline has no counters: requests carry them.

    Args:
        env_factory: The environment and the `data` settings.
        learners: One learner for each member of the team, by name.
        decision_rule: Merges the members' actions.
        metrics: Receives losses, episodes and timings.
        seed: The run's seed, the same on all ranks.
        rank_info: This process's rank.
        device: The learners' device.
        dataset: Offline experience, if any.

    Raises:
        LzappError: `data.envs` or `data.batch_size` is too small for the number of ranks.
    """

    def __init__(
        self,
        env_factory: EnvFactory,
        learners: Mapping[str, Learner],
        decision_rule: DecisionRule,
        metrics: TrainingMetrics,
        seed: int,
        rank_info: RankInfo,
        device: torch.device,
        dataset: OfflineDataset | None = None,
    ) -> None:
        self.settings = settings = env_factory.settings
        self.learners = learners
        self.decision_rule = decision_rule
        self.metrics = metrics
        self.seed = seed
        self.rank_info = rank_info
        self.device = device
        self.is_two_player = env_factory.spaces.players == 2
        self.is_closed = False

        self.schedule = UpdateSchedule(settings)
        self.lag = settings.lag if device.type == "cpu" else 0
        self.update_count = 0  # completed updates
        self.vector_steps = 0  # requested to be stored in replay
        self._collected_vector_steps = 0  # the same, plus a prefetched segment
        self._min_vector_steps = self.schedule.warmup_vector_steps  # before the next update
        require(
            min(settings.envs, settings.batch_size // 2) >= rank_info.world_size,
            f"Each of {rank_info.world_size} ranks needs an environment and two samples: raise "
            "data.envs or data.batch_size.",
        )

        self.thread_budget = ThreadBudget.from_available_cores()
        self.is_threaded = self.lag > 0 and self.thread_budget.total > 1
        self._original_thread_count = torch.get_num_threads()
        self.pipeline = DataPipeline(
            env_factory,
            [learner.replay_spec for learner in learners.values()],
            seed,
            rank_info,
            device,
            self.lag,
            self.is_threaded,
            metrics.time_phase,
            dataset,
        )
        self.collector = self.pipeline.collector
        self.replay = self.pipeline.replay
        self.side_stream = SideStream(device) if device.type == "cuda" else None
        # The agents' weight versions when the side stream last waited for them. Emptying the
        # list forces the next wait.
        self._side_stream_versions: list[tuple[int, int]] = []
        self._pending_value_errors: list[tuple[TargetBuffer, Batch, Tensor]] = []
        self._last_batches: Sequence[Batch] = ()
        self._unreported_episodes: list[dict[str, float]] = []
        self._flag_metrics = FlagMetrics()

    @property
    def env_steps(self) -> int:
        """The environment steps of all ranks that are in replay, or requested for it."""
        return self.vector_steps * self.settings.envs

    @property
    def progress(self) -> float:
        """How far the run's schedules have advanced, from 0 to 1."""
        return self.schedule.get_progress(self.update_count)

    @property
    def is_finished(self) -> bool:
        """Whether the run's last update is complete."""
        return self.update_count >= len(self)

    @property
    def main_replay(self) -> ReplayBuffer:
        """`replay`, or the dataset's replay if the run takes no environment steps."""
        offline_replay = self.pipeline.offline_replay
        if offline_replay and not self.settings.env_steps:
            return offline_replay.replay
        return self.replay

    @property
    def _scheduled_update_count(self) -> int:
        return self.update_count + len(self.pipeline.pending_batches)

    def __len__(self) -> int:
        """Return the run's number of updates. A length stops Lightning from prefetching."""
        return self.schedule.total_updates

    def __iter__(self) -> Iterator[list[Batch]]:
        while True:
            yield self.get_next_batches()

    # The stages of an update, in order

    def start_training(self, optimizer: Optimizer) -> None:
        """Set the actors' thread counts and the first learning rates, and start the clock."""
        if self.is_threaded:
            for learner in self.learners.values():
                learner.actor.thread_count = self.thread_budget.total
        self._set_learning_rates(optimizer)
        self.metrics.start_interval(self.update_count, self.env_steps)

    def get_next_batches(self) -> list[Batch]:
        """Schedule the updates up to `lag` ahead, and return this update's batch per learner."""
        self._set_thread_count(self.thread_budget.learning)
        lookahead = min(self.lag, self.update_count, max(len(self) - 1 - self.update_count, 0))
        with self.pipeline.accept_requests():
            for update in range(self._scheduled_update_count, self.update_count + lookahead + 1):
                self._schedule_update(update)
            if self.is_threaded and not self.pipeline.is_blocking:
                self._prefetch_segment()
        batches, episodes = self.pipeline.take_batches()
        self._flag_metrics.fill_missing(episodes, self._unreported_episodes)
        self._unreported_episodes += episodes
        return batches

    def compute_loss(
        self,
        batches: Sequence[Batch],
        compiled_update: Callable[[Sequence[Batch], float], list[LossOutput] | None] | None = None,
    ) -> Tensor:
        """Return the sum of the learners' losses, without synchronising with a GPU.

        Args:
            batches: One batch for each learner.
            compiled_update: A `CompiledUpdateStep`. If it applies, it also runs the backward pass,
                clipping and the optimiser's step.

        Raises:
            LzappError: A loss on the CPU is not finite.
        """
        amortizes_compilation = (
            supports_graphs(self.device) or self.schedule.budget_updates >= MIN_UPDATES_TO_COMPILE
        )
        for learner in self.learners.values():
            # The first update creates the optimiser's state, so it is never compiled.
            learner.may_compile = amortizes_compilation and self.update_count > 0
        losses = compiled_update(batches, self.progress) if compiled_update else None
        if not losses:
            pairs = zip(self.learners.values(), batches, strict=True)
            losses = [learner(batch, self.progress) for learner, batch in pairs]
        total = sum((loss.total for loss in losses[1:]), start=losses[0].total)
        named_losses = dict(zip(self.learners, losses, strict=True))
        self.metrics.add_losses(named_losses, self.update_count, self.env_steps)

        value_errors = [loss.value_error for loss in losses]
        if not total.is_cpu:
            # The check is deferred to avoid synchronising. Until then, priorities must be finite.
            value_errors = [error.nan_to_num(0.0, 0.0, 0.0) for error in value_errors]
        elif not math.isfinite(total.item()):
            self.metrics.require_finite_losses()
        self._last_batches = batches
        self._pending_value_errors = list(
            zip(self.replay.target_buffers, batches, value_errors, strict=True)
        )
        return total

    def clip_gradients(self, optimizer: Optimizer) -> None:
        """Clip the gradient norm of each learner's parameter group."""
        clip_gradients(list(self.learners.values()), optimizer)

    def finish_update(self, optimizer: Optimizer) -> set[str]:
        """Count the update, and do all that follows the optimiser's step.

        Returns:
            The names of the learners that won a promotion match.
        """
        self.update_count += 1
        # A side stream writes the priorities of new steps first: see `_schedule_update`.
        if not self.side_stream:
            self._update_priorities()
        self._set_learning_rates(optimizer)
        for learner in self.learners.values():
            learner.averager.update_average(learner.network, self.update_count, len(self))
            if stale_agents := learner.claim_stale_agents(self.update_count):
                self._sync_weights(learner, stale_agents)
        return self._play_promotion_matches() if self.is_two_player else set()

    def check_target_return(self, returns: Sequence[float]) -> None:
        """Finish early if the mean of `returns` is a standard error above `data.target_return`."""
        target = self.settings.target_return
        if target is not None and returns:
            margin = compute_standard_error(returns) if len(returns) > 1 else 0.0
            if statistics.fmean(returns) - margin >= target:
                self.schedule.finish_early(self.update_count, self.env_steps)

    # Requests to the pipeline

    def _schedule_update(self, update: int) -> None:
        """Request the environment steps, the reanalysis and the batches of `update`."""
        learners = self.learners.values()
        progress = self.schedule.get_progress(update)
        self._set_actor_progress(progress)
        required = max(self.schedule.get_required_vector_steps(update), self._min_vector_steps)
        with self._use_side_stream():
            while self.vector_steps < required:
                if self._collected_vector_steps == self.vector_steps:
                    self._collect_segment(progress)
                self.pipeline.store_segments()
                self.vector_steps = self._collected_vector_steps
            if self.pipeline.offline_replay:
                self.pipeline.load_offline_steps(update, self._create_actors())
            targets = [learner.target for learner in learners]
            if self.is_threaded:
                thread_count = self.thread_budget.reanalysis
                targets = [target.clone_for_thread(thread_count) for target in targets]
            versions = [learner.target_version for learner in learners]
            with defer_checks(self.metrics.deferred_checks) if self.side_stream else nullcontext():
                self.pipeline.submit_reanalysis(update, self.vector_steps, targets, versions)
        self._update_priorities()
        self.pipeline.submit_sampling(update, self.env_steps, progress)
        if self.side_stream:
            self.side_stream.wait_for_main_stream()

    def _prefetch_segment(self) -> None:
        """Collect the next segment early, if no actor receives new weights before it is due."""
        is_prefetched = self._collected_vector_steps > self.vector_steps
        if is_prefetched or self.vector_steps >= self.schedule.total_vector_steps:
            return
        update = bisect.bisect(
            range(len(self)), self.vector_steps, key=self.schedule.get_required_vector_steps
        )
        scheduled_at = max(update - self.lag, (update + 1) // 2)  # the inverse of the lookahead
        for learner in self.learners.values():
            next_sync = learner.actor_version + learner.settings.targets.acting_every
            if learner.is_gated or next_sync <= scheduled_at or update >= len(self):
                return
        self._collect_segment(self.schedule.get_progress(update))

    def _collect_segment(self, progress: float) -> None:
        self._set_actor_progress(progress)
        limit = max(self.schedule.total_vector_steps, self._min_vector_steps)
        stop = min(self.vector_steps + self.settings.segment_steps, limit)
        is_warmup = self.vector_steps < self.schedule.warmup_vector_steps
        self.pipeline.submit_collection(
            range(self.vector_steps, stop), self._create_actors(), progress, is_warmup
        )
        self._collected_vector_steps = stop

    def _set_actor_progress(self, progress: float) -> None:
        for learner in self.learners.values():
            learner.actor.progress = progress

    def _create_actors(self) -> Actors:
        return Actors(
            # A session keeps the progress at which it was created.
            policies=tuple(learner.actor.session() for learner in self.learners.values()),
            weight_versions=tuple(learner.actor_version for learner in self.learners.values()),
            merge_actions=self._merge_actions,
        )

    def _merge_actions(self, outputs: Sequence[PolicyOutput], vector_step: int) -> Tensor:
        named_outputs = dict(zip(self.learners, outputs, strict=True))
        names = self.decision_rule.get_active_members(vector_step)
        return self.decision_rule.merge_actions([named_outputs[name].action for name in names])

    def _use_side_stream(self) -> AbstractContextManager[None]:
        if not self.side_stream:
            return nullcontext()
        versions = [
            (learner.actor_version, learner.target_version) for learner in self.learners.values()
        ]
        if versions != self._side_stream_versions:  # new weights are copied on the main stream
            self._side_stream_versions = versions
            self.side_stream.wait_for_main_stream()
        return self.side_stream.use_stream()

    def _update_priorities(self) -> None:
        if self._pending_value_errors:
            self.pipeline.update_priorities(self._pending_value_errors)
            self._pending_value_errors = []

    def _sync_weights(self, learner: Learner, agents: set[SearchAgent]) -> None:
        weights = learner.network.state_dict()
        if self.is_threaded:  # the optimiser changes them before the worker reads them
            weights = copy.deepcopy(weights)

        def load_weights() -> None:
            for agent in agents:
                agent.load_weights(weights)

        self.pipeline.run_at_barrier(load_weights)

    def rescale_values(self, index: int, batch: Batch, ratio: float, shift: float) -> None:
        """Map a learner's stored values to `ratio * value + shift`, before the first update.

        Args:
            index: The learner whose value support has been rescaled.
            batch: Its current batch, which is changed in place, like replay.
            ratio: The factor by which the support was scaled.
            shift: The offset that was then added.
        """
        pipeline = self.pipeline
        pipeline.wait_until_idle()
        pipeline.reanalysis.pending_searches.clear()
        records: list[Batch | TargetRows] = [batch, self.replay.target_buffers[index].rows]
        if pipeline.offline_replay:
            records.append(pipeline.offline_replay.replay.target_buffers[index].rows)
        for record in records:
            record.value.mul_(ratio).add_(shift)
            record.search_value.mul_(ratio).add_(shift)
        learner = list(self.learners.values())[index]
        self._sync_weights(learner, set(learner.get_frozen_agents().values()))
        self._side_stream_versions = []

    def _set_learning_rates(self, optimizer: Optimizer) -> None:
        """Set the rates before the next update starts, when a LearningRateMonitor reads them."""
        for learner, group in zip(self.learners.values(), optimizer.param_groups, strict=True):
            group["lr"] = learner.get_learning_rate(
                self.update_count, self.schedule.budget_updates, self.progress
            )
            group["weight_decay"] = learner.settings.optimizer.weight_decay

    def _play_promotion_matches(self) -> set[str]:
        promoted_names = set()
        for name, learner in self.learners.items():
            match_count = learner.settings.arena.matches
            if self.update_count * match_count % len(self) < match_count:  # at equal intervals
                self.metrics.require_finite()
                self.wait_until_idle()  # `best_agent` may be the actor
                seed = derive_seed(self.seed, "arena", self.update_count)
                match, is_promoted = learner.play_promotion_match(
                    self.update_count, seed, self.rank_info
                )
                self.metrics.add_match(name, match, is_promoted)
                if is_promoted:
                    promoted_names.add(name)
        return promoted_names

    # Metrics, checkpoints and shutdown

    def collect_metrics(self) -> dict[str, float]:
        """Return the metrics since the previous call, over all ranks. All ranks must call it."""
        self.metrics.require_finite()
        self.metrics.add_episodes(self._unreported_episodes)
        self._unreported_episodes.clear()
        for (name, learner), batch in zip(self.learners.items(), self._last_batches, strict=True):
            target_age = self.update_count - batch.weight_version.float().mean()
            self.metrics.add_scalar("replay", name, "target_age", target_age)
            self.metrics.add_scalar("scale", name, "return", learner.network.value_support.scale)
        metrics = self.metrics.compute_and_reset(self.rank_info, self.update_count, self.env_steps)
        if self.schedule.early_finish:
            metrics["remaining_updates"] = float(len(self) - self.update_count)
        return metrics

    def state_dict(self) -> dict[str, Any]:
        """Return the counters and the schedule, which are the same on all ranks."""
        self.pipeline.wait_until_idle()  # the agents' weights and the global RNG are saved next
        return {
            "vector_steps": self.vector_steps,
            "updates": self.update_count,
            "scheduled_updates": self._scheduled_update_count,
            "budget": self.schedule.state_dict(),
        }

    def get_shard(self) -> ReplayShard:
        """Return this rank's replay, open episodes and prefetched data, by environment index."""
        self._update_priorities()
        self._side_stream_versions = []  # the priorities were written on the main stream
        return self.pipeline.state_dict()

    def restore_state(self, state: dict[str, Any], env_states: ReplayShard) -> str:
        """Resume from the results of `state_dict` and of all ranks' `get_shard`.

        Returns:
            A message for the user if replay or open episodes were lost, or else "".
        """
        self.schedule = UpdateSchedule(self.settings, state)
        self.update_count = state["updates"]
        self.vector_steps = self._collected_vector_steps = state["vector_steps"]
        self._min_vector_steps = 0
        env_ids = self.collector.vec_env.env_ids
        has_replay = all(env_id in env_states for env_id in env_ids)
        if not all(self.rank_info.all_gather(has_replay)):
            self._min_vector_steps = self.vector_steps + self.schedule.warmup_vector_steps
            self.pipeline.reset_episodes(self.vector_steps)
            return "The checkpoint's replay files are missing: refilling replay before learning."
        lost_count = self.pipeline.load_state_dict([env_states[env_id] for env_id in env_ids])
        if prefetched := self.pipeline.pending_segments:
            self._collected_vector_steps = prefetched.result().vector_steps
        if total_lost := sum(self.rank_info.all_gather(lost_count)):
            return f"{total_lost} open episodes could not be restored and restart."
        return ""

    def wait_until_idle(self) -> None:
        """Block until all worker queues are empty. They stay empty until the next update."""
        self.pipeline.wait_until_idle()
        self._set_thread_count(self._original_thread_count)

    def _set_thread_count(self, count: int) -> None:
        if self.is_threaded and not self.is_closed and count != torch.get_num_threads():
            torch.set_num_threads(count)

    def stop_workers(self) -> None:
        """Join the worker threads, if any. That closes the environments but keeps their state."""
        self.pipeline.wait_until_idle()
        if self.is_threaded:
            self.close()

    def close(self) -> None:
        """Close the environments and the workers, and restore PyTorch's thread count."""
        was_closed = self.is_closed
        self.is_closed = True
        try:
            self.pipeline.close()
        finally:
            if self.is_threaded and not was_closed:
                # Unconditionally: the workers have also changed the default for new threads.
                torch.set_num_threads(self._original_thread_count)
