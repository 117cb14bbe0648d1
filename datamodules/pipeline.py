"""The data pipeline: it collects, reanalyses and samples on request, on up to three threads.

A request returns immediately, and takes effect as if all earlier ones were complete. The batches
therefore depend on the order of the requests, and never on the speed of a thread.
"""

import contextlib
import copy
import dataclasses
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lzapp.datamodules.collector import Collector
from lzapp.datamodules.distributed import RankInfo
from lzapp.datamodules.envs.env_factory import EnvFactory
from lzapp.datamodules.envs.rng import GLOBAL_RNG_LOCK, use_fixed_seed
from lzapp.datamodules.envs.vec_env import VecEnv
from lzapp.datamodules.games.openspiel import OpenSpielGame
from lzapp.datamodules.offline.dataset import OfflineDataset
from lzapp.datamodules.offline.offline_replay import OfflineReplay
from lzapp.datamodules.policy import Actors, Policy, PolicyOutput
from lzapp.datamodules.pytree import tree_map
from lzapp.datamodules.replay.allocation import allocate_replay
from lzapp.datamodules.replay.buffer import Batch, ReplaySpec, TargetBuffer
from lzapp.datamodules.replay.imitation import ImitationTargets
from lzapp.datamodules.replay.reanalysis import Reanalysis
from lzapp.datamodules.replay.sampler import BatchSampler
from lzapp.datamodules.replay.storage import Segment, Transitions
from lzapp.datamodules.seeding import derive_seed
from lzapp.kernels.execution.devices import CPU
from lzapp.kernels.execution.workers import Worker, create_completed_future

ReplayShard = dict[int, dict[str, Any]]  # the saved state of each environment, by its index


class SampledBatches(NamedTuple):
    """The data of one update."""

    batches: list[Batch]  # one for each learner
    episode_metrics: list[dict[str, float]]  # of the episodes stored since the previous update


class CollectedSegments(NamedTuple):
    """Experience that is not yet in replay."""

    vector_steps: int  # of the run, at the end of the segments
    segments: list[Segment]
    episode_metrics: list[dict[str, float]]


class DataPipeline:
    """Executes the training loop's requests on the collector, replay, reanalysis and sampler.

    These components never call each other. Only `actor_worker` creates, steps and closes the
    environments, and only `replay_worker` accesses replay.

    Args:
        env_factory: The environment and the `data` settings.
        replay_specs: What each learner needs from replay.
        seed: The run's seed, the same on all ranks.
        rank_info: This process's rank.
        device: The device of the batches.
        lag: The number of updates between the start of a reanalysis search and its write.
        is_threaded: Whether the workers have threads. If not, jobs run on the caller's.
        time_phase: Returns a context that adds its duration to the named phase.
        dataset: Offline experience, if any.
    """

    def __init__(
        self,
        env_factory: EnvFactory,
        replay_specs: Sequence[ReplaySpec],
        seed: int,
        rank_info: RankInfo,
        device: torch.device,
        lag: int,
        is_threaded: bool,
        time_phase: Callable[[str], AbstractContextManager[None]],
        dataset: OfflineDataset | None = None,
    ) -> None:
        self.settings = settings = env_factory.settings
        self.game = env_factory.game
        self.time_phase = time_phase
        self.offline_replay = None
        batch_size = len(rank_info.get_shard_indices(settings.batch_size))
        if dataset:
            self.offline_replay = OfflineReplay(dataset, replay_specs, seed, rank_info, device)
            batch_size -= self.offline_replay.sampler.batch_size
            if not settings.env_steps:
                env_factory = dataset  # so that no environment is created
        self.pending_segments: Future[CollectedSegments] | None = None  # until `store_segments`
        self.pending_batches: deque[Future[SampledBatches]] = deque()  # until `take_batches`
        self.is_blocking = True  # whether each request is complete when it returns
        self._episode_metrics: list[dict[str, float]] = []  # for the next `SampledBatches`
        self._is_first_update = True
        self._workers_use_global_rng = False
        self._rng_lock = threading.Lock()
        self._holds_rng_lock = False
        self._open_vec_env: VecEnv | None = None

        self.actor_worker = Worker("acting", is_threaded)
        self.replay_worker = Worker("sampling", is_threaded)
        self.reanalysis_worker = Worker("reanalysis", is_threaded)
        run_on_actor = self.actor_worker.run_blocking
        rank_seed = derive_seed(seed, "rank", rank_info.rank)
        env_ids = rank_info.get_shard_indices(settings.envs)
        with contextlib.ExitStack() as on_error:
            on_error.callback(self.close)
            if is_threaded and not run_on_actor(lambda: _can_step_on_this_thread(env_factory)):
                self.actor_worker.close()  # its later jobs run on the caller's thread
            if self.actor_worker.thread:
                run_on_actor(lambda: GLOBAL_RNG_LOCK.set(self._rng_lock))
            self.collector = run_on_actor(
                lambda: Collector(env_factory, env_ids, seed, rank_seed, device)
            )
            self._open_vec_env = vec_env = self.collector.vec_env
            vec_env.run_on_env_thread = run_on_actor
            self.replay = allocate_replay(vec_env, replay_specs, settings)
            vec_env.on_episodes_lost = self._truncate_episodes
            self.reanalysis = Reanalysis(
                self.replay, rank_seed, rank_info.world_size, device, lag, self.reanalysis_worker
            )
            imitation = ImitationTargets(settings) if settings.teacher else None
            self.sampler = BatchSampler(
                self.replay, batch_size, env_factory.game, rank_seed, device, imitation
            )
            on_error.pop_all()

    # Requests

    @contextlib.contextmanager
    def accept_requests(self) -> Iterator[None]:
        """Return the context in which an update makes its requests, before `take_batches`.

        The first update's requests block, which shows whether an explorer or a network on a
        worker uses PyTorch's global RNG. If so, all later requests block too, since the learners
        use the same generator.
        """
        self._release_global_rng()
        self.is_blocking = self._is_first_update or self._workers_use_global_rng
        rng_state = torch.get_rng_state() if self._is_first_update else None
        self._is_first_update = False
        yield
        if rng_state is not None and not torch.equal(rng_state, torch.get_rng_state()):
            self._workers_use_global_rng = True

    def submit_collection(
        self, vector_steps: range, actors: Actors, progress: float, is_warmup: bool
    ) -> None:
        """Request `Collector.collect_segment`, whose result is `pending_segments`."""

        def collect_segment() -> CollectedSegments:
            with self.time_phase("acting"):
                segment = self.collector.collect_segment(vector_steps, actors, progress, is_warmup)
            episodes = self.collector.take_episode_metrics()
            return CollectedSegments(vector_steps.stop, [segment], episodes)

        self.pending_segments = self.actor_worker.submit(collect_segment, self.is_blocking)

    def store_segments(self) -> None:
        """Request that `pending_segments` is added to replay."""
        future = self.pending_segments
        assert future
        self.pending_segments = None

        def store_result() -> None:
            collected = self.actor_worker.wait_for_result(future)
            self._episode_metrics += collected.episode_metrics
            with self.time_phase("acting"):
                self._add_segments(collected)

        self.replay_worker.submit(store_result, self.is_blocking)

    def _add_segments(self, collected: CollectedSegments) -> None:
        for segment in collected.segments:
            self.replay.add_segment(segment, collected.vector_steps * self.settings.envs)

    def _truncate_episodes(self, is_lost: np.ndarray) -> None:
        """End in replay the episodes where `is_lost` [envs], after all their collected steps."""
        if is_lost.any() and self.pending_segments:
            collected = self.pending_segments.result()
            self._add_segments(collected)
            self.pending_segments = create_completed_future(collected._replace(segments=[]))
        self.replay.truncate_episodes(torch.from_numpy(is_lost))

    def load_offline_steps(self, update: int, actors: Actors) -> None:
        """Request that the dataset's steps for `update` are searched and stored."""
        offline_replay = self.offline_replay
        assert offline_replay

        def search_steps() -> Segment:
            with self.time_phase("reanalysis"):
                return offline_replay.collect_segment(update, actors)

        future = self.actor_worker.submit(search_steps, self.is_blocking)
        self.replay_worker.submit(
            lambda: offline_replay.add_segment(self.actor_worker.wait_for_result(future)),
            self.is_blocking,
        )

    def submit_reanalysis(
        self, update: int, vector_steps: int, targets: Sequence[Policy], versions: Sequence[int]
    ) -> None:
        """Request the reanalysis searches that start at `update`, and the writes that are due.

        Args:
            update: The update, counted from 0.
            vector_steps: The number that replay has received by then.
            targets: Each learner's target agent.
            versions: The weight version of each target agent.
        """
        is_blocking = self.is_blocking
        step_count = vector_steps * self.replay.storage.env_count

        def reanalyse_replay() -> None:
            with self.time_phase("reanalysis"):
                for index, (target, version) in enumerate(zip(targets, versions, strict=True)):
                    self.reanalysis.submit_searches(
                        index, target, version, update, step_count, is_blocking
                    )
                self.reanalysis.write_due_results(update)

        self.replay_worker.submit(reanalyse_replay, is_blocking)

    def submit_sampling(self, update: int, env_steps: int, progress: float) -> None:
        """Request the batches of `update`, by which replay has received `env_steps` steps."""

        def sample_batches() -> SampledBatches:
            batches = []
            with self.time_phase("sampling"):
                if env_steps:
                    batches = self.sampler.sample_batches(update, progress, env_steps)
                if self.offline_replay:
                    batches = self.offline_replay.append_offline_samples(batches, update)
            sampled = SampledBatches(batches, self._episode_metrics)
            self._episode_metrics = []
            return sampled

        self.pending_batches.append(self.replay_worker.submit(sample_batches, self.is_blocking))

    def take_batches(self) -> SampledBatches:
        """Wait for the oldest result of `submit_sampling`, and remove it from the queue.

        The caller then owns the global RNGs: no environment uses them until the next call of
        `accept_requests`, `wait_until_idle` or `close`.
        """
        sampled = self.replay_worker.wait_for_result(self.pending_batches.popleft())
        if not self._holds_rng_lock:
            self._holds_rng_lock = self._rng_lock.acquire()
        return sampled

    def _release_global_rng(self) -> None:
        """Release the lock, if it is held. Waiting for a worker while it is held can deadlock."""
        if self._holds_rng_lock:
            self._holds_rng_lock = False
            self._rng_lock.release()

    def update_priorities(self, errors: Sequence[tuple[TargetBuffer, Batch, Tensor]]) -> None:
        """Request new priorities, from each learner's buffer, batch and value errors [B]."""

        def write_priorities() -> None:
            with self.time_phase("sampling"):
                for target_buffer, batch, value_error in errors:
                    target_buffer.update_priorities(batch, value_error)

        self.replay_worker.submit(write_priorities, self.is_blocking)

    def run_at_barrier(self, function: Callable[[], None]) -> None:
        """Request a call of `function` after all requested searches, and before any later one."""
        searches = self.replay_worker.submit(
            self.reanalysis_worker.wait_until_idle, self.is_blocking
        )

        def call_after_searches() -> None:
            self.replay_worker.wait_for_result(searches)
            function()

        call = self.actor_worker.submit(call_after_searches, self.is_blocking)
        self.replay_worker.submit(lambda: self.actor_worker.wait_for_result(call), self.is_blocking)

    def reset_episodes(self, vector_steps: int) -> None:
        """Call `Collector.reset_episodes` on the environments' thread."""
        self.actor_worker.run_blocking(lambda: self.collector.reset_episodes(vector_steps))

    def wait_until_idle(self) -> None:
        """Block until every request is complete."""
        self._release_global_rng()
        self.replay_worker.wait_until_idle()
        self.actor_worker.wait_until_idle()
        self.reanalysis_worker.wait_until_idle()

    def close(self) -> None:
        """Close the environments and join all workers, even if one of these raises."""
        self._release_global_rng()
        vec_env = self._open_vec_env
        self._open_vec_env = None
        with contextlib.ExitStack() as stack:
            stack.callback(self.reanalysis_worker.close)
            stack.callback(self.replay_worker.close)
            self.actor_worker.close(None if vec_env is None else vec_env.close)

    # Checkpoints

    def state_dict(self) -> ReplayShard:
        """Wait for all requests, and return each environment's replay, episode and explorer state.

        The first environment's entry also has the prefetched batches, the pending reanalysis
        results and the offline replay.
        """
        self.wait_until_idle()
        states = self.actor_worker.run_blocking(self.collector.state_dict)
        for state, replay_state in zip(states, self.replay.state_dict(), strict=True):
            state["replay"] = replay_state
        if self.pending_segments:
            collected = self.pending_segments.result()
            for index, state in enumerate(states):
                segments = [
                    _serialize_env_segment(segment, index)
                    for segment in collected.segments
                    if segment.is_present[:, index].any()
                ]
                state["pending_segments"] = {
                    "vector_steps": collected.vector_steps,
                    "segments": segments,
                }
        states[0]["prefetched"] = {
            "layout": self._get_layout(),
            "batches": [
                [batch.to_dict() for batch in future.result().batches]
                for future in self.pending_batches
            ],
            "searches": self.reanalysis.state_dict(),
            "workers_use_global_rng": self._workers_use_global_rng,
        }
        if self.offline_replay:
            states[0]["offline_replay"] = self.offline_replay.state_dict()
        return dict(zip(self.collector.vec_env.env_ids, states, strict=True))

    def load_state_dict(self, states: list[dict[str, Any]]) -> int:
        """Restore `state_dict`'s entries for this rank's environments, in order.

        Returns:
            The number of open episodes that could not be restored, and have restarted.
        """
        if self.offline_replay:
            self.offline_replay.load_state_dict(states[0].get("offline_replay"))
        prefetched = copy.deepcopy(states[0].get("prefetched"))  # releases the memory-mapped file
        if isinstance(self.game, OpenSpielGame):
            states = _map_positions(self.game.pad_positions, states)
        self.replay.load_state_dict([state["replay"] for state in states])
        is_lost = self.actor_worker.run_blocking(lambda: self.collector.load_state_dict(states))
        if "pending_segments" in states[0]:
            segments = [
                _deserialize_env_segment(segment, index, len(states))
                for index, state in enumerate(states)
                for segment in state["pending_segments"]["segments"]
            ]
            collected = CollectedSegments(
                states[0]["pending_segments"]["vector_steps"], segments, []
            )
            self.pending_segments = create_completed_future(collected)
        self._truncate_episodes(is_lost)
        # With another layout, the training loop requests these updates again.
        if prefetched and prefetched["layout"] == self._get_layout():
            for batches in prefetched["batches"]:
                sampled = SampledBatches(list(map(Batch.from_dict, batches)), [])
                self.pending_batches.append(create_completed_future(sampled))
            self.reanalysis.load_state_dict(prefetched["searches"])
            self._workers_use_global_rng = prefetched["workers_use_global_rng"]
        return int(is_lost.sum())

    def _get_layout(self) -> list[Any]:
        """Return the values that determine the meaning of replay indices and of batches."""
        specs = [dataclasses.asdict(buffer.spec) for buffer in self.replay.target_buffers]
        sizes = [self.replay.storage.capacity_per_env, self.sampler.batch_size, self.reanalysis.lag]
        return [list(self.collector.vec_env.env_ids), sizes, specs]


def _map_positions(function: Callable[[Tensor], Tensor], saved: Any, key: object = None) -> Any:
    """Apply `function` to every tensor under the key "position" in nested dicts and lists."""
    if isinstance(saved, dict):
        return {name: _map_positions(function, value, name) for name, value in saved.items()}
    if isinstance(saved, list):
        return [_map_positions(function, value) for value in saved]
    return function(saved) if key == "position" and isinstance(saved, Tensor) else saved


def _serialize_env_segment(segment: Segment, env_index: int) -> dict[str, Any]:
    """Return one environment's column of `segment` as plain data."""
    transitions, outputs, is_present = tree_map(lambda tensor: tensor[:, [env_index]], segment[:3])
    return segment._asdict() | {
        "transitions": transitions._asdict(),
        "policy_outputs": [output._asdict() for output in outputs],
        "is_present": is_present,
    }


def _deserialize_env_segment(saved: dict[str, Any], env_index: int, env_count: int) -> Segment:
    """Return a segment of `env_count` environments, in which only `env_index` is present."""
    saved = copy.deepcopy(saved)  # releases the memory-mapped file
    transitions, outputs = tree_map(
        lambda column: column.expand(-1, env_count, *column.shape[2:]),
        (
            Transitions(**saved["transitions"]),
            tuple(PolicyOutput(**output) for output in saved["policy_outputs"]),
        ),
    )
    is_present = saved["is_present"] & (torch.arange(env_count) == env_index)
    return Segment(transitions, outputs, is_present, saved["weight_versions"])


def _can_step_on_this_thread(env_factory: EnvFactory) -> bool:
    """Return whether the environment works on this thread. Some require the main thread."""
    if env_factory.game or env_factory.settings.subprocess:
        return True
    try:
        with (
            use_fixed_seed(),
            contextlib.closing(env_factory.create_vec_env([0], 0, True, CPU)) as vec_env,
        ):
            vec_env.reset()
            vec_env.step(vec_env.get_default_actions())
    except Exception:  # any other error recurs on the caller's thread, and is reported there
        return False
    return True
