"""Streams a dataset through a small, separate replay buffer.

`data.dataset_lanes` cursors start spread over the dataset, advance by one step for each update, and
wrap around. Each step is searched when it enters the buffer. Its targets are therefore recent, a
checkpoint is small for any dataset, and the run's online steps never evict logged ones.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from lzapp.datamodules.distributed import RankInfo
from lzapp.datamodules.offline.dataset import OfflineDataset
from lzapp.datamodules.policy import Actors, AgentInput, RecurrentState
from lzapp.datamodules.pytree import tree_concatenate, tree_index, tree_map
from lzapp.datamodules.replay.buffer import Batch, ReplayBuffer, ReplaySpec
from lzapp.datamodules.replay.sampler import BatchSampler
from lzapp.datamodules.replay.sequences import SequenceBatch
from lzapp.datamodules.replay.storage import RingStorage, Segment, Transitions
from lzapp.datamodules.seeding import derive_seed, make_generator
from lzapp.datamodules.spaces.sketch import get_newest_frames, get_sketch_spaces
from lzapp.errors import require

RETAINED_VECTOR_STEPS = 64  # how long a step remains sampleable
OFFLINE_SAMPLE_AGE = 2**30  # logged steps are older than any online step


class OfflineReplay:
    """Collects and samples one rank's logged steps.

    Args:
        dataset: The logged steps, and the `data` settings.
        specs: What each learner needs from replay.
        seed: The run's seed.
        ranks: The processes that share the cursors and each batch.
        device: The device of the buffer and its batches.

    Raises:
        LzappError: There are fewer cursors than ranks.
    """

    def __init__(
        self,
        dataset: OfflineDataset,
        specs: Sequence[ReplaySpec],
        seed: int,
        ranks: RankInfo,
        device: torch.device,
    ) -> None:
        dataset.load_episodes()  # reloads if a checkpoint has changed the encoding
        settings = dataset.settings
        self.dataset_storage = dataset.storage
        self.seed = derive_seed(seed, "dataset", ranks.rank)
        self.device = device
        cursor_count = settings.dataset_lanes
        require(
            cursor_count >= ranks.world_size,
            f"data.dataset_lanes={cursor_count} must be at least the number of ranks, "
            f"{ranks.world_size}.",
        )
        # Stratified sampling: evenly spaced cursors could be at the same step of their episodes.
        jitter = torch.rand(cursor_count, generator=make_generator(seed, "dataset"))
        fractions = (torch.arange(cursor_count) + jitter).double() / cursor_count
        start_indices = (fractions * self.dataset_storage.capacity_per_env).long()
        self.start_indices = start_indices[ranks.get_shard_indices(cursor_count)]
        self.prefill_steps = max(spec.unroll + spec.td_steps for spec in specs) + 1
        retained_steps = max(RETAINED_VECTOR_STEPS, *(spec.sequence for spec in specs))
        length = self.prefill_steps + retained_steps + settings.frame_stack
        example, _ = self._read_transitions(self.start_indices)
        spaces = get_sketch_spaces(dataset.spaces)
        self.replay = ReplayBuffer(
            RingStorage(spaces, example, len(self.start_indices), length, device),
            [dataclasses.replace(spec, priority_alpha=0.0) for spec in specs],
        )
        batch_size = len(ranks.get_shard_indices(settings.batch_size))
        if settings.env_steps:
            batch_size = min(max(round(batch_size * settings.dataset_share), 1), batch_size - 1)
        self.sampler = BatchSampler(self.replay, batch_size, None, self.seed, device)
        self.layout = [dataset.checksum, self.start_indices.tolist(), length]
        self.collected_range = range(0)  # of the cursors' offsets from `start_indices`
        self.recurrent_states: dict[int, RecurrentState] = {}  # by the index of a recurrent learner

    def _read_transitions(self, indices: torch.Tensor) -> tuple[Transitions, AgentInput]:
        storage = self.dataset_storage
        agent_input = storage.get_agent_input(indices)
        frames = get_newest_frames(storage.spaces, agent_input.observation)
        return tree_index(storage.transitions, indices)._replace(frames=frames), agent_input

    def collect_segment(self, update: int, actors: Actors) -> Segment:
        """Advance the cursors by one step, and search the new steps with `actors`.

        The first call starts at the offset `update`, and reads the `prefill_steps` that a sample
        spans.
        """
        if self.collected_range:
            start = self.collected_range.start
            offsets = range(self.collected_range.stop, self.collected_range.stop + 1)
        else:
            start = update
            offsets = range(update, update + self.prefill_steps)
        storage = self.dataset_storage
        rows = []
        for offset in offsets:
            indices = (self.start_indices + offset) % storage.capacity_per_env
            steps, agent_input = storage.move_to_device(
                self._read_transitions(indices), self.device
            )
            generator = make_generator(self.seed, "search", offset, device=self.device)
            outputs = actors.run_policies(agent_input, self.recurrent_states, generator)
            self.recurrent_states = {
                index: state
                for index, output in enumerate(outputs)
                if (state := output.get_recurrent_state(steps.action))
            }
            # A cursor starts within an episode, so the buffer has no earlier frames to stack.
            steps = steps._replace(step=steps.step.clamp_max(offset - start))
            rows.append((steps, outputs, torch.ones(len(indices), dtype=torch.bool)))
        self.collected_range = range(start, offsets.stop)
        stacked = tree_map(lambda *fields: torch.stack(fields), *rows)
        return Segment(*stacked, actors.weight_versions)

    def add_segment(self, segment: Segment) -> None:
        """Insert a result of `collect_segment` into the buffer."""
        self.replay.add_segment(segment, 0)

    def append_offline_samples(self, online: Sequence[Batch], update: int) -> list[Batch]:
        """Return each learner's batch of logged steps, appended to its `online` batch if any."""
        batches = [
            # No online step has the `insert_step` -1, so priority updates skip these samples.
            batch._replace(
                age=torch.full_like(batch.age, OFFLINE_SAMPLE_AGE),
                indices=torch.zeros_like(batch.indices),
                insert_step=torch.full_like(batch.insert_step, -1),
            )
            for batch in self.sampler.sample_batches(update, 1.0, 0)
        ]
        return list(map(_concatenate_batches, online, batches)) if online else batches

    def state_dict(self) -> dict[str, Any]:
        """Return the cursors, the recurrent states and the buffer, for a checkpoint."""
        return {
            "layout": self.layout,
            "vector_steps": [self.collected_range.start, self.collected_range.stop],
            "recurrent_states": {
                index: [x.cpu() for x in state] for index, state in self.recurrent_states.items()
            },
            "replay": self.replay.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Restore `state`. If the dataset or the ranks have changed, the buffer refills instead."""
        if state and state["layout"] == self.layout:
            self.replay.load_state_dict(state["replay"])
            self.collected_range = range(*state["vector_steps"])
            for index, tensors in state["recurrent_states"].items():
                self.recurrent_states[index] = RecurrentState(
                    *(x.to(self.device, copy=True) for x in tensors)
                )


def _concatenate_batches(online: Batch, logged: Batch) -> Batch:
    logged = logged._replace(weight=logged.weight * online.weight.mean())
    if online.is_imitation is not None:
        logged = logged._replace(is_imitation=torch.zeros_like(logged.terminated))
    if (online.legal is None) != (logged.legal is None):
        online, logged = (
            x._replace(legal=torch.ones_like(x.policy[:, 0], dtype=torch.bool))
            if x.legal is None
            else x
            for x in (online, logged)
        )
    batch = tree_concatenate([x._replace(sequences=None) for x in (online, logged)])
    if online.sequences and logged.sequences:
        return batch._replace(sequences=_concatenate_sequences(online.sequences, logged.sequences))
    return batch


def _concatenate_sequences(first: SequenceBatch, second: SequenceBatch) -> SequenceBatch:
    """Join the batch axes, and remap `sample_indices`, which index the flattened [T, B]."""
    first_count, second_count = len(first.memory), len(second.memory)
    sample_indices = [
        first.sample_indices + first.sample_indices // first_count * second_count,
        second.sample_indices + (second.sample_indices // second_count + 1) * first_count,
    ]
    time_major_fields = tree_map(lambda *fields: torch.cat(fields, 1), first[:3], second[:3])
    return SequenceBatch(
        *time_major_fields, torch.cat([first.memory, second.memory]), torch.cat(sample_indices)
    )
