"""The prioritised replay buffer: shared transitions, and each learner's targets and priorities.

Axes: B samples, K unroll steps, W = K + td_steps, S stacked frames, F future frames, A actions or
sampled candidates, D action dimensions, E environments.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lzapp.datamodules.policy import PolicyOutput
from lzapp.datamodules.pytree import move_to_device, tree_index, tree_map
from lzapp.datamodules.replay.sequences import SequenceBatch, SequenceIndices
from lzapp.datamodules.replay.storage import (
    RUNNING,
    TERMINATED,
    TRUNCATED,
    RingStorage,
    Segment,
    Transitions,
    allocate_zeros,
    take_rows,
    write_rows,
)
from lzapp.datamodules.replay.sum_tree import SumTree, sample_categorical
from lzapp.errors import require
from lzapp.kernels.execution.jit_function import JitFunction

NEVER_STALE = torch.iinfo(torch.int32).max  # the weight version of a row not to be reanalysed
PRIORITY_EPSILON = 1e-6
MAX_REANALYSIS_SEQUENCES = 8  # in one batch of a recurrent policy
ACTION_TOLERANCE = 0.5  # width of the Gaussian kernel that compares two continuous actions


@dataclass(frozen=True)
class ReplaySpec:
    """What one learner requires of replay."""

    policy_width: int  # A
    unroll: int  # K
    td_steps: int
    future_frames: int  # F, the frames needed after the sampled step
    priority_alpha: float
    priority_beta: float  # at the start of the run; it rises to 1
    reanalyse: int  # searches for each update
    memory_size: int = 0  # entries of the recurrent state; 0 without one
    sequence: int = 0  # steps of a training sequence of the recurrent network
    sequence_samples: int = 0  # samples drawn from each such sequence
    needs_last_frame: bool = False


class Batch(NamedTuple):
    """B sampled steps, each with the W steps that follow it."""

    frames: tuple[Tensor, ...]  # each part [B, S + F, ...]
    legal: Tensor | None  # bool [B, A], at the sampled step
    action: Tensor  # [B, K] or [B, K, D], random from `length` on
    reward: Tensor  # [B, W], 0 from `length` on
    player_sign: Tensor | None  # [B, W], -1 where the other player moves next, otherwise 1
    length: Tensor  # [B], steps until the episode's end or the newest row, at most W
    terminated: Tensor  # bool [B], whether the state after `length` steps is terminal
    value: Tensor  # [B, W + 1], the network's estimate
    search_value: Tensor  # [B, W + 1]
    trace_coefficient: Tensor  # [B, W] in [0, 1], the latest search's preference for the action
    policy: Tensor  # [B, K + 1, A]
    candidates: Tensor | None  # [B, K + 1, A, D]
    best_candidate: Tensor | None  # [B, K + 1, D], the candidate that search chose
    weight: Tensor  # [B], importance weights
    age: Tensor  # [B], environment steps since the sample was collected
    weight_version: Tensor  # [B], of the weights that computed its targets
    indices: Tensor  # [B], into the storage
    insert_step: Tensor  # [B], detects the rows that have been overwritten since
    sequences: SequenceBatch | None = None  # if recurrent, the sequences that hold the samples
    last_frame: Tensor | None = None  # [B, ...], of the first part, after `length` steps
    is_imitation: Tensor | None = None  # bool [B], where the policy target is a teacher's action

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as nested dictionaries, for a checkpoint."""
        return self._asdict() | {"sequences": self.sequences and self.sequences._asdict()}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Batch":
        """Invert `to_dict`."""
        sequences = fields.get("sequences")
        return cls(**fields)._replace(sequences=sequences and SequenceBatch(**sequences))


class TargetRows(NamedTuple):
    """The search results of replay rows. The fields are those of `Batch`."""

    policy: Tensor
    search_value: Tensor
    value: Tensor
    trace_coefficient: Tensor
    best_candidate: Tensor | None
    candidates: Tensor | None
    weight_version: Tensor  # int32
    memory: Tensor | None  # the recurrent state after the row's observation


class TargetBuffer:
    """One learner's search results and priorities for every row of `storage`.

    Attributes:
        rows: The search results of every row.
        lookback_steps: How many earlier rows a sample may read.
        priorities: 0 for the rows that cannot be sampled.
        initial_priority: The priority of a row when it becomes sampleable.
        sampleable_counts: int64 [E], how many steps of each ring have become sampleable.
    """

    def __init__(self, spec: ReplaySpec, storage: RingStorage) -> None:
        self.spec = spec
        self.storage = storage
        row_count = len(storage.insert_step)
        device = storage.device
        actions = storage.spaces.actions

        def allocate_array(*shape: int) -> Tensor:
            return allocate_zeros(row_count, torch.empty(1, *shape), device)

        width, is_continuous = spec.policy_width, actions.continuous
        self.rows = TargetRows(
            policy=allocate_array(width),
            search_value=allocate_array(),
            value=allocate_array(),
            trace_coefficient=allocate_array(),
            best_candidate=allocate_array(actions.count) if is_continuous else None,
            candidates=allocate_array(width, actions.count) if is_continuous else None,
            weight_version=torch.full((row_count,), NEVER_STALE, dtype=torch.int32, device=device),
            memory=allocate_array(spec.memory_size) if spec.memory_size else None,
        )
        self.lookback_steps = storage.spaces.frame_stack - 1 + bool(spec.memory_size)
        self.priorities = SumTree(row_count, device)
        self.initial_priority = torch.ones((), device=device)
        self.sampleable_counts = torch.zeros_like(storage.write_counts)
        self._sample_rows_jit = JitFunction(self._sample_rows)
        self._write_priorities_jit = JitFunction(self._write_priorities)

    def get_arrays(self) -> dict[str, Tensor]:
        """Return the arrays that have one entry for each row, by their stored names."""
        arrays = {name: array for name, array in self.rows._asdict().items() if array is not None}
        return arrays | {"priority": self.priorities.leaves[: len(self.rows.value)]}

    def create_rows(self, action: Tensor, output: PolicyOutput, version: Tensor) -> TargetRows:
        """Return the rows for the search results `output`, where `action` was taken.

        All have the same leading axes. `version` is that of the weights that searched.
        """
        best_candidate = None
        if output.candidates is None:
            coefficient = output.policy.gather(-1, action[..., None])[..., 0]
            coefficient = coefficient / output.policy.amax(-1)
        else:
            best_candidate = output.action
            squared_distance = (action - best_candidate).square().mean(-1)
            coefficient = (-squared_distance / (2 * ACTION_TOLERANCE**2)).exp()
        return TargetRows(
            policy=output.policy,
            search_value=output.search_value,
            value=output.value,
            trace_coefficient=coefficient,
            best_candidate=best_candidate,
            candidates=output.candidates,
            weight_version=version,
            memory=output.memory,
        )

    def write_targets(self, indices: Tensor, output: PolicyOutput) -> None:
        """Store the search results `output` at `indices`, whose weight versions are already set."""
        output = tree_map(lambda field: field.to(self.storage.device), output)
        action = take_rows(self.storage.transitions.action, indices)
        rows = self.create_rows(action, output, take_rows(self.rows.weight_version, indices))
        tree_map(lambda array, new: array.index_copy_(0, indices, new), self.rows, rows)

    def drop_overwritten(
        self, indices: Tensor, insert_step: Tensor, output: PolicyOutput
    ) -> tuple[Tensor, PolicyOutput]:
        """Return `indices` and `output` without the rows that changed since `insert_step`."""
        is_valid = take_rows(self.storage.insert_step, indices) == insert_step
        is_valid &= take_rows(self.rows.weight_version, indices) != NEVER_STALE
        return (indices, output) if is_valid.all() else tree_index((indices, output), is_valid)

    def mark_sampleable(self, new_step_count: int, ignore_td_horizon: bool = False) -> None:
        """Give `initial_priority` to the recent steps whose value targets can now be computed.

        A step qualifies once `td_steps` more steps follow it, or its episode has ended.

        Args:
            new_step_count: An upper bound on the rows added to each ring since the last call.
            ignore_td_horizon: Whether to also accept the steps with fewer successors.
        """
        storage = self.storage
        span = min(
            new_step_count + self.spec.td_steps, storage.capacity_per_env - self.lookback_steps
        )
        horizon = 0 if ignore_td_horizon else self.spec.td_steps
        ages = torch.arange(1, span + 1, device=storage.device)[:, None]
        step_numbers = storage.write_counts - ages  # [span, E], newest first
        indices = storage.get_indices(step_numbers)
        is_running = take_rows(storage.transitions.step_type, indices) == RUNNING
        has_target = (ages > horizon) | (ages >= ages.where(~is_running, span + 1).amin(0))
        is_new = has_target & is_running & (step_numbers >= self.sampleable_counts)
        self.set_priorities_where(is_new, indices, self.initial_priority)
        new_counts = ((step_numbers + 1) * has_target).amax(0)
        self.sampleable_counts.copy_(self.sampleable_counts.maximum(new_counts))

    def set_priorities_where(self, mask: Tensor, indices: Tensor, new: Tensor | float) -> None:
        """Set the priorities at `indices` to `new` where `mask` is set. 0 prevents sampling."""
        priorities = take_rows(self.priorities.leaves, indices).where(~mask, new)
        self.priorities.set_priorities(indices.flatten(), priorities.flatten())

    def _get_filled_versions(self) -> Tensor:
        """Return `weight_version` as [E, n], without the columns that no ring has reached."""
        column_count = max(int(self.storage.write_counts.max()), 1)  # no rows in an offline run
        return self.rows.weight_version.view(self.storage.env_count, -1)[:, :column_count]

    def find_stalest_indices(self, count: int, version: int) -> Tensor:
        """Return up to `count` indices whose targets came from weights older than `version`.

        On a device, where counting them would synchronise, the stalest index pads the result.
        """
        if not self.rows.weight_version.is_cpu:
            count = min(count, len(self.rows.weight_version))
            versions, indices = self.rows.weight_version.topk(count, largest=False)
            return indices.where(versions < version, indices[:1])
        filled = self._get_filled_versions()
        count = min(count, filled.numel())
        versions, indices = filled.flatten().topk(count, largest=False, sorted=False)
        indices = indices[versions < version]
        column_count = filled.shape[1]
        return indices // column_count * self.storage.capacity_per_env + indices % column_count

    def find_stalest_sequences(self, count: int, version: int) -> SequenceIndices | None:
        """Return sequences of about `count` steps in total, from the stalest rows of some rings.

        Returns None if no row is older than `version`.
        """
        versions, positions = self._get_filled_versions().min(1)
        env_indices = versions.argsort(stable=True)[:MAX_REANALYSIS_SEQUENCES]
        if versions[env_indices[0]] >= version:
            return None
        anchors = env_indices * self.storage.capacity_per_env + positions[env_indices]
        return SequenceIndices(self.storage, anchors, 0, count // len(env_indices))

    def sample_batch(
        self, count: int, beta: float, env_steps: int, generator: torch.Generator
    ) -> Batch:
        """Draw `count` samples by priority, with importance weights `priority ** -beta`.

        The weights are normalised to a maximum of 1. Ages are relative to `env_steps`.
        """
        spec, device = self.spec, self.storage.device
        actions = self.storage.spaces.actions
        anchor_count = -(-count // spec.sequence_samples) if spec.memory_size else count
        options: dict[str, Any] = {"generator": generator, "device": device}
        draws = [torch.rand(len(self.priorities.levels), anchor_count, **options)]
        if spec.memory_size:
            draws += [
                torch.randint(spec.sequence - spec.unroll, (anchor_count,), **options),
                torch.rand(anchor_count, spec.sequence_samples, dtype=torch.float64, **options),
            ]
        action = self.storage.transitions.action
        random_action = action.new_empty(count, spec.unroll, *action.shape[1:])
        if actions.continuous:
            random_action.uniform_(-1, 1, generator=generator)
        else:
            random_action.random_(actions.count, generator=generator)
        batch = self._sample_rows_jit(random_action, *draws)
        weight = batch.weight**-beta
        return batch._replace(weight=weight / weight.max(), age=batch.age + env_steps)

    def _sample_rows(self, random_action: Tensor, uniforms: Tensor, *window_draws: Tensor) -> Batch:
        """Draw anchors by priority; with memory, a window around each, and samples within it.

        As in Gibbs sampling, each sample has the marginal probability of an independent draw.
        """
        anchors = self.priorities.sample_indices(uniforms)
        if self.rows.memory is None:
            return self.gather_batch(anchors, random_action)
        window_length = self.spec.sequence - self.spec.unroll
        steps_before, time_uniforms = window_draws
        sequences = SequenceIndices(self.storage, anchors, steps_before, self.spec.sequence)
        in_window = sequences.is_written & (sequences.offsets < window_length)
        priorities = take_rows(self.priorities.leaves, sequences.indices) * in_window
        time = sample_categorical(priorities[:, None], time_uniforms.T)
        sample_indices = time * len(anchors) + torch.arange(len(anchors), device=time.device)
        sample_indices = sample_indices.flatten()[: len(random_action)]
        batch = self.gather_batch(sequences.indices.flatten()[sample_indices], random_action)
        return batch._replace(sequences=sequences.gather_batch(self.rows.memory, sample_indices))

    def gather_batch(self, indices: Tensor, random_action: Tensor) -> Batch:
        """Read the samples at `indices` [B], with priorities as weights and ages at step 0.

        `random_action`, [B, K] or [B, K, D], continues a sample beyond the end of its episode.
        """
        storage, rows = self.storage, self.rows
        transitions = storage.transitions
        unroll = self.spec.unroll
        window_length = unroll + self.spec.td_steps
        offsets = torch.arange(window_length + 1, device=indices.device)
        step_type = take_rows(transitions.step_type, storage.get_window_indices(indices, offsets))
        steps_to_end = offsets.where(step_type != RUNNING, window_length).amin(1)
        length = steps_to_end.minimum(storage.count_newer_steps(indices))
        is_valid = offsets[:-1] < length[:, None]
        window = storage.get_window_indices(indices, offsets.minimum(length[:, None]))
        unroll_window = window[:, : unroll + 1]

        def read_rows(array: Tensor | None, row_indices: Tensor) -> Any:
            return None if array is None else take_rows(array, row_indices)

        action = read_rows(transitions.action, unroll_window[:, :-1])
        has_action = is_valid[:, :unroll, None] if action.ndim == 3 else is_valid[:, :unroll]
        player = read_rows(transitions.player, window)
        insert_step = take_rows(storage.insert_step, indices)
        last_frames = transitions.frames[0] if self.spec.needs_last_frame else None
        return Batch(
            frames=storage.get_frame_stacks(indices, length, self.spec.future_frames),
            legal=read_rows(transitions.legal, indices),
            action=action.where(has_action, random_action),
            reward=take_rows(transitions.reward, window[:, :-1]) * is_valid,
            player_sign=None if player is None else 1 - 2.0 * (player[:, 1:] != player[:, :-1]),
            length=length,
            terminated=take_rows(transitions.step_type, window[:, -1]) == TERMINATED,
            value=read_rows(rows.value, window),
            search_value=read_rows(rows.search_value, window),
            trace_coefficient=read_rows(rows.trace_coefficient, window[:, :-1]),
            policy=read_rows(rows.policy, unroll_window),
            candidates=read_rows(rows.candidates, unroll_window),
            best_candidate=read_rows(rows.best_candidate, unroll_window),
            weight=take_rows(self.priorities.leaves, indices),
            age=-insert_step,
            weight_version=read_rows(rows.weight_version, indices),
            indices=indices,
            insert_step=insert_step,
            last_frame=read_rows(last_frames, window[:, -1]),
        )

    def update_priorities(self, batch: Batch, errors: Tensor) -> None:
        """Set the priorities of `batch` from `errors` [B], except in rows overwritten since."""
        if self.spec.priority_alpha:
            priorities = (errors + PRIORITY_EPSILON) ** self.spec.priority_alpha
            fields = batch.indices, batch.insert_step, priorities
            self._write_priorities_jit(*(field.to(self.storage.device) for field in fields))

    def _write_priorities(self, indices: Tensor, insert_step: Tensor, priorities: Tensor) -> None:
        is_valid = take_rows(self.storage.insert_step, indices) == insert_step
        is_valid &= take_rows(self.priorities.leaves, indices) > 0
        self.set_priorities_where(is_valid, indices, priorities)
        self.initial_priority.copy_(priorities.amax())


class ReplayBuffer:
    """A `RingStorage`, and a `TargetBuffer` for each learner's spec."""

    def __init__(self, storage: RingStorage, specs: Sequence[ReplaySpec]) -> None:
        self.storage = storage
        self.target_buffers = [TargetBuffer(spec, storage) for spec in specs]
        self._append_rows_jit = JitFunction(self._append_rows)

    def get_arrays(self) -> dict[str, Tensor]:
        """Return every per-row array. A learner's names start with its index, as in `0.policy`."""
        arrays = self.storage.get_arrays()
        for index, targets in enumerate(self.target_buffers):
            arrays |= {f"{index}.{name}": array for name, array in targets.get_arrays().items()}
        return arrays

    @property
    def nbytes(self) -> int:
        """The size of the arrays when the buffer is full."""
        return sum(array.nbytes for array in self.get_arrays().values())

    def add_segment(self, segment: Segment, env_steps: int) -> None:
        """Append the present rows of `segment`, with `env_steps` as their `insert_step`."""
        storage = self.storage
        transitions, outputs = tree_map(lambda field: field.to(storage.device), segment[:2])
        is_terminal = transitions.step_type == TERMINATED
        target_rows = [
            targets.create_rows(
                transitions.action, output, torch.where(is_terminal, NEVER_STALE, version).int()
            )
            for targets, output, version in zip(
                self.target_buffers, outputs, segment.weight_versions, strict=True
            )
        ]
        is_present = move_to_device(segment.is_present, storage.device)
        insert_step = torch.full_like(transitions.step, env_steps)
        self._append_rows_jit(is_present, (transitions, insert_step, tuple(target_rows)))

    def _append_rows(
        self, is_present: Tensor, rows: tuple[Transitions, Tensor, tuple[TargetRows, ...]]
    ) -> None:
        storage = self.storage
        # The absent rows follow the present ones, so that all indices differ.
        present_count = is_present.sum(0)
        ranks = is_present.cumsum(0).where(is_present, present_count + (~is_present).cumsum(0))
        indices = storage.get_indices(storage.write_counts + ranks - 1)
        target_arrays = tuple(targets.rows for targets in self.target_buffers)
        write_rows(
            (storage.transitions, storage.insert_step, target_arrays),
            indices.flatten(),
            tree_map(lambda field: field.flatten(0, 1), rows),
            is_present.flatten(),
        )
        storage.write_counts.add_(present_count)
        for targets in self.target_buffers:
            targets.set_priorities_where(is_present, indices, 0.0)
            targets.mark_sampleable(len(is_present))
            if targets.lookback_steps:
                self._invalidate_oldest_rows(targets)

    def _invalidate_oldest_rows(self, targets: TargetBuffer) -> None:
        """Exclude the oldest rows of full rings, whose earlier frames or state are overwritten."""
        storage = self.storage
        offsets = torch.arange(targets.lookback_steps, device=storage.device)[:, None]
        indices = storage.get_indices(storage.write_counts + offsets)
        is_full = storage.write_counts > storage.capacity_per_env
        versions = take_rows(targets.rows.weight_version, indices).masked_fill(is_full, NEVER_STALE)
        targets.rows.weight_version.index_copy_(0, indices.flatten(), versions.flatten())
        targets.set_priorities_where(is_full, indices, 0.0)

    def truncate_episodes(self, env_mask: Tensor) -> None:
        """Truncate the open episodes of the environments in `env_mask` [E] at their newest row."""
        storage = self.storage
        newest = storage.get_indices(storage.write_counts - 1)
        is_open = env_mask.to(storage.device) & (storage.transitions.step_type[newest] == RUNNING)
        storage.transitions.step_type[newest[is_open]] = TRUNCATED
        for targets in self.target_buffers:
            targets.set_priorities_where(is_open, newest, 0.0)
            targets.mark_sampleable(1)

    def state_dict(self) -> list[dict[str, Any]]:
        """Return one state for each environment. On the CPU it shares the buffer's memory."""
        capacity = self.storage.capacity_per_env
        arrays = self.get_arrays()
        buffers = self.target_buffers
        states = []
        for env_index, write_count in enumerate(self.storage.write_counts.tolist()):
            start = env_index * capacity
            rows = slice(start, start + min(write_count, capacity))
            states.append(
                {
                    # Through NumPy, since torch.save would write the whole storage of a slice.
                    "arrays": {
                        name: torch.from_numpy(array[rows].cpu().numpy())
                        for name, array in arrays.items()
                    },
                    "write_count": write_count,
                    "sampleable_counts": [
                        int(targets.sampleable_counts[env_index]) for targets in buffers
                    ],
                    "initial_priorities": [float(targets.initial_priority) for targets in buffers],
                }
            )
        return states

    def load_state_dict(self, states: Sequence[dict[str, Any]]) -> None:
        """Restore the result of `state_dict`. Under another capacity, the newest rows are kept.

        Raises:
            LzappError: The saved arrays have other names or row shapes than this buffer's.
        """
        capacity = self.storage.capacity_per_env
        arrays = self.get_arrays()
        saved_shapes = {name: array.shape[1:] for name, array in states[0]["arrays"].items()}
        if "legal" not in arrays:
            saved_shapes.pop("legal", None)
        elif "legal" not in saved_shapes:  # saved before the environment gave any mask
            arrays.pop("legal").fill_(True)
        require(
            saved_shapes == {name: array.shape[1:] for name, array in arrays.items()},
            "The saved replay does not fit these settings: its search results have another shape.",
        )
        for env_index, state in enumerate(states):
            write_count = state["write_count"]
            saved_count = len(state["arrays"]["insert_step"])
            kept_count = min(saved_count, capacity)
            rows = slice(env_index * capacity, env_index * capacity + kept_count)
            # Under another capacity the newest rows move to the start of the ring.
            is_resized = saved_count != min(write_count, capacity)
            dropped_count = 0
            saved_rows: Tensor | slice = slice(None)
            if is_resized:
                dropped_count = write_count - kept_count
                saved_rows = torch.arange(dropped_count, write_count) % max(saved_count, 1)
            for name, array in arrays.items():
                array[rows] = state["arrays"][name][saved_rows]
            self.storage.write_counts[env_index] = write_count - dropped_count
            if is_resized:  # the first rows have no earlier frames to stack
                step = self.storage.transitions.step[rows]
                step.copy_(step.minimum(torch.arange(kept_count, device=step.device)))
            for index, targets in enumerate(self.target_buffers):
                targets.sampleable_counts[env_index] = max(
                    state["sampleable_counts"][index] - dropped_count, 0
                )
                targets.initial_priority.fill_(state["initial_priorities"][index])
        for targets in self.target_buffers:
            targets.priorities.rebuild_sums()
