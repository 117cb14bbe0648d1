"""Reanalysis: searches stored steps again with newer weights, the stalest first."""

import functools
from collections import deque
from concurrent.futures import Future
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from lzapp.datamodules.policy import AgentInput, Policy, PolicyOutput
from lzapp.datamodules.pytree import tree_index, tree_where
from lzapp.datamodules.replay.buffer import ReplayBuffer, TargetBuffer
from lzapp.datamodules.replay.sequences import RecurrentPolicy, SequenceBatch
from lzapp.datamodules.seeding import make_generator
from lzapp.kernels.execution.workers import Worker, create_completed_future

MIN_SEARCH_BATCH_SIZE = 128
MAX_SEARCH_BATCH_SIZE = 512


class PendingSearch(NamedTuple):
    """A batch of searches whose results have not been written to replay."""

    due_update: int  # the results are written before this update's batches are sampled
    learner_index: int
    indices: Tensor
    insert_step: Tensor  # detects the rows that have been overwritten since
    policy_output: Future[PolicyOutput]


class Reanalysis:
    """Schedules searches on `worker`, and writes their results to `replay`.

    Args:
        replay: The buffer whose targets are refreshed.
        seed: Seeds the search noise.
        world_size: The number of ranks that share the searches of each update.
        device: The policies' device.
        lag: The updates between the submission of a search and the writing of its results.
        worker: Runs the searches.
    """

    def __init__(
        self,
        replay: ReplayBuffer,
        seed: int,
        world_size: int,
        device: torch.device,
        lag: int,
        worker: Worker,
    ) -> None:
        self.replay = replay
        self.seed = seed
        self.world_size = world_size
        self.device = device
        self.lag = lag
        self.worker = worker
        self.pending_searches: deque[PendingSearch] = deque()
        # By learner index: the latest weight version, and the rows searched with it.
        self._searched_counts: dict[int, tuple[int, int]] = {}

    def submit_searches(
        self,
        learner_index: int,
        policy: Policy,
        version: int,
        update: int,
        env_steps: int,
        blocking: bool,
    ) -> None:
        """Submit the batches of searches that are scheduled for `update`.

        Args:
            learner_index: The learner whose targets are refreshed.
            policy: Runs the searches.
            version: The weight version of `policy`.
            update: The index of the update.
            env_steps: The steps that have been added to replay.
            blocking: Whether to wait for each search.
        """
        targets = self.replay.target_buffers[learner_index]
        storage = self.replay.storage
        searches_per_update = targets.spec.reanalyse / self.world_size
        # A recurrent policy needs long sequences, each written before the next one starts.
        batch_size = MAX_SEARCH_BATCH_SIZE
        if self.lag and targets.rows.memory is None:
            # The learner would wait for a batch that exceeds the searches of `lag` updates.
            searches_per_lag = int(searches_per_update * self.lag)
            batch_size = min(max(searches_per_lag, MIN_SEARCH_BATCH_SIZE), batch_size)
        batches_per_update = searches_per_update / batch_size
        for batch_index in range(
            int(update * batches_per_update), int((update + 1) * batches_per_update)
        ):
            # Counting the stale rows on a device would synchronise with it.
            if not targets.rows.weight_version.is_cpu and not self._reserve_searches(
                learner_index, version, batch_size, env_steps
            ):
                return
            indices, insert_step, sequences = _claim_stale_indices(targets, batch_size, version)
            if not len(indices):
                return
            agent_input, sequences = storage.move_to_device(
                (storage.get_agent_input(indices), sequences), self.device
            )
            generator = make_generator(self.seed, "reanalyse", batch_index, device=self.device)
            search = functools.partial(_run_search, policy, agent_input, sequences, generator)
            future = self.worker.submit(search, blocking)
            self.pending_searches.append(
                PendingSearch(update + self.lag, learner_index, indices, insert_step, future)
            )

    def _reserve_searches(
        self, learner_index: int, version: int, batch_size: int, env_steps: int
    ) -> bool:
        """Count a batch and return True, unless `version` has searched as many rows as exist."""
        latest_version, searched_count = self._searched_counts.get(learner_index, (version, 0))
        if latest_version != version:
            searched_count = 0
        if searched_count >= min(env_steps, len(self.replay.storage.insert_step)):
            return False
        self._searched_counts[learner_index] = version, searched_count + batch_size
        return True

    def write_due_results(self, update: int) -> None:
        """Wait for the searches that are due by `update`, and write their results to replay."""
        while self.pending_searches and self.pending_searches[0].due_update <= update:
            search = self.pending_searches.popleft()
            targets = self.replay.target_buffers[search.learner_index]
            indices = search.indices
            output = self.worker.wait_for_result(search.policy_output)
            if self.lag or targets.rows.memory is not None:
                indices, output = targets.drop_overwritten(indices, search.insert_step, output)
            if not indices.is_cpu:
                # The first index pads the batch. Duplicate writes are unordered, so all of them
                # must hold the same result.
                output = tree_where(indices == indices[:1], tree_index(output, slice(1)), output)
            targets.write_targets(indices, output)

    def state_dict(self) -> list[dict[str, Any]]:
        """Wait for the pending searches, and return them with their results."""
        return [
            search._asdict()
            | {"policy_output": self.worker.wait_for_result(search.policy_output)._asdict()}
            for search in self.pending_searches
        ]

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        """Restore the pending searches of `state_dict`."""
        self.pending_searches.clear()
        for state in states:
            future = create_completed_future(PolicyOutput(**state["policy_output"]))
            self.pending_searches.append(PendingSearch(**state)._replace(policy_output=future))


def _claim_stale_indices(
    targets: TargetBuffer, count: int, version: int
) -> tuple[Tensor, Tensor, SequenceBatch | None]:
    """Return about `count` stale indices, their `insert_step`, and their sequences if recurrent.

    Their weight version is set to `version` now, so that no row is claimed twice.
    """
    insert_step = targets.storage.insert_step
    if targets.rows.memory is None:
        indices = targets.find_stalest_indices(count, version)
        targets.rows.weight_version.index_fill_(0, indices, version)
        return indices, insert_step[indices], None
    sequences = targets.find_stalest_sequences(count, version)
    if sequences is None:
        return insert_step[:0], insert_step[:0], None
    indices = sequences.indices.flatten()
    is_stale = sequences.is_written.flatten() & (targets.rows.weight_version[indices] < version)
    targets.rows.weight_version[indices[is_stale]] = version
    batch = sequences.gather_batch(
        targets.rows.memory, torch.arange(len(indices), device=indices.device)
    )
    # The other rows are searched too, to keep the batch's shape. -1 discards their results.
    return indices, insert_step[indices].where(is_stale, -1), batch


def _run_search(
    policy: Policy,
    agent_input: AgentInput,
    sequences: SequenceBatch | None,
    generator: torch.Generator,
) -> PolicyOutput:
    if sequences:  # the stored recurrent states came from older weights
        state = cast(RecurrentPolicy, policy).recompute_recurrent_states(sequences)
        agent_input = agent_input._replace(recurrent_state=state)
    return policy.select_actions(agent_input, True, generator)
