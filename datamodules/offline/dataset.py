"""Validates logged episodes, and concatenates them in the storage layout of replay. N rows."""

import contextlib
import dataclasses
import itertools
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lzapp.configs.data_settings import DataSettings
from lzapp.datamodules.envs.calibration import (
    MAX_EPISODE_SAMPLES,
    SAMPLE_COUNT,
    calibrate_part,
    sample_agent_inputs,
    stack_frames,
)
from lzapp.datamodules.envs.env_factory import EnvFactory
from lzapp.datamodules.envs.vec_env import EnvFrame, EpisodeLimit, VecEnv
from lzapp.datamodules.offline.minari_reader import MinariEpisode, MinariReader
from lzapp.datamodules.pytree import tree_concatenate, tree_index, tree_map
from lzapp.datamodules.replay.storage import TERMINATED, TRUNCATED, RingStorage, Transitions
from lzapp.datamodules.spaces.spaces import (
    MASK_KEY,
    ActionSpec,
    ObservationPart,
    Spaces,
    find_action_mask,
    find_difference,
    find_observation_difference,
)
from lzapp.errors import LzappError, require
from lzapp.kernels.execution.devices import CPU
from lzapp.kernels.execution.host_memory import get_free_host_bytes

CHUNK_BYTES = 2**22  # short episodes are validated in chunks, which is much faster
CHUNK_COPY_COUNT = 6  # peak memory in chunks, including float64 intermediates
MIN_JPEG_RANGE = 64  # values in a narrower range are labels, since JPEG errors are of that size


class OfflineDataset(EnvFactory):
    """The Minari dataset `settings.dataset`, in memory once `load_episodes` has run.

    In a run without an environment it is also the `EnvFactory`, whose environments cannot step.
    """

    def __init__(self, settings: DataSettings) -> None:
        super().__init__(settings)
        self.reader = MinariReader(str(settings.dataset))
        self.spaces = self.reader.spaces
        self.storage: RingStorage  # for one environment; set by `load_episodes`
        self.checksum: int | None = None
        self.env_factory: EnvFactory = self  # whose spaces the episodes are encoded in
        self.requires_masks = False
        if not settings.env:
            self._calibrate_spaces()

    def require_compatible(self, env_factory: EnvFactory) -> None:
        """Select the encoding of `env_factory` for the episodes: its dtypes and offsets.

        Raises:
            LzappError: The spaces differ in meaning, or JPEG has changed the environment's labels.
        """
        logged = self.reader.spaces
        spaces = env_factory.spaces
        with self.reader.wrap_errors():
            require(not env_factory.game, "A dataset cannot hold the positions of a game.")
            require(
                self.settings.action_repeat == 1,
                "Each logged step is one decision, so data.action_repeat must be 1.",
            )
            difference = find_observation_difference(logged, spaces, ["dtype"])
            difference = difference or _find_action_difference(logged.actions, spaces.actions)
            require(
                not difference,
                f"Its episodes have {logged}, but the environment has {spaces} ({difference}).",
            )
        agent_inputs = list(sample_agent_inputs(env_factory))
        for part, frames in zip(logged.parts, stack_frames(agent_inputs), strict=False):
            self._require_lossless(part, _has_label_values(frames))
        self.env_factory = env_factory
        self.requires_masks = any(agent_input.legal is not None for agent_input in agent_inputs)

    def _calibrate_spaces(self) -> None:
        """Choose the encoding from the first episodes, for a run without an environment."""
        parts = self.spaces.parts
        if all(part.dtype != "float32" for part in parts):
            return
        with contextlib.suppress(LzappError, ValueError):  # `load_episodes` reports the episode
            episodes = (x["observations"] for x in self.reader.iterate_episodes())
            samples = [
                [
                    np.array(part.extract_value(observations)[:-1][:MAX_EPISODE_SAMPLES])
                    for part in parts
                ]
                for observations in itertools.islice(episodes, SAMPLE_COUNT)
            ]
            values = map(np.concatenate, zip(*samples, strict=True))
            parts = list(map(calibrate_part, parts, values))
            self.spaces = dataclasses.replace(self.spaces, parts=parts)

    def _require_lossless(self, part: ObservationPart, has_labels: bool) -> None:
        with self.reader.wrap_errors():
            require(
                not (has_labels and self.reader.is_lossy(part)),
                f"'{part.name}' is stored as JPEG, which changes values that are labels and not "
                "intensities. Create the dataset again with jpeg_encoding=False.",
            )

    def load_episodes(self, processes: int = 1) -> None:
        """Read the episodes, unless they are in memory in the current encoding.

        Args:
            processes: The number of processes on this machine that each hold a copy.

        Raises:
            LzappError: An episode is invalid, or the memory is insufficient.
        """
        spaces = self.env_factory.spaces
        self.spaces = dataclasses.replace(self.spaces, parts=spaces.parts, actions=spaces.actions)
        if self.checksum is not None:
            if self.storage.spaces == self.spaces:
                return
            del self.storage
        reader = self.reader
        size = reader.step_count + reader.episode_count
        example = self._create_example()
        row_bytes = sum(x.nbytes for x in self._create_storage(example, 1).get_arrays().values())
        chunk_size = max(CHUNK_BYTES // row_bytes, 1)
        temporary_rows = CHUNK_COPY_COUNT * min(max(chunk_size, size // reader.episode_count), size)
        required_bytes = (size + temporary_rows) * row_bytes * processes
        free_bytes = get_free_host_bytes()
        with reader.wrap_errors():
            require(
                required_bytes < free_bytes,
                f"Its {reader.step_count:,} steps need {required_bytes / 1e9:,.1f} GB of memory, "
                f"and {free_bytes / 1e9:,.1f} GB are free.",
            )
        self.storage = self._create_storage(example, size)
        self._fill_storage(size, chunk_size)
        for part, frames in zip(reader.spaces.parts, self.storage.transitions.frames, strict=True):
            if reader.is_lossy(part):
                self._require_lossless(part, 0 < int(frames.max() - frames.min()) < MIN_JPEG_RANGE)
        self.checksum = 0
        for array in self.storage.get_arrays().values():
            self.checksum = zlib.crc32(array.numpy().data, self.checksum)

    def _fill_storage(self, size: int, chunk_size: int) -> None:
        """Encode all `size` rows into `storage`, and drop the masks if every action is legal."""
        transitions = self.storage.transitions
        stop = 0
        has_masks = False
        for first_index, episodes in self._iterate_chunks(chunk_size):
            chunk = self._encode_chunk(first_index, episodes)
            start, stop = stop, stop + len(chunk.step)
            if stop > size:
                break
            tree_map(Tensor.copy_, tree_index(transitions, slice(start, stop)), chunk)
            has_masks |= chunk.legal is not None and not chunk.legal.all()
        with self.reader.wrap_errors():
            require(
                stop == size,
                f"It does not hold the {self.reader.step_count:,} steps that it lists.",
            )
        if not has_masks:
            self.storage.transitions = transitions._replace(legal=None)

    def _create_example(self) -> Transitions:
        actions, parts = self.spaces.actions, self.spaces.parts
        return Transitions(
            frames=tuple(torch.from_numpy(np.zeros((1, *x.shape), x.dtype)) for x in parts),
            legal=None if actions.continuous else torch.ones(1, actions.count, dtype=torch.bool),
            position=None,
            player=None,
            step=torch.zeros(1, dtype=torch.int64),
            action=actions.create_zeros(1),
            reward=torch.zeros(1),
            step_type=torch.zeros(1, dtype=torch.uint8),
        )

    def _create_storage(self, example: Transitions, size: int) -> RingStorage:
        return RingStorage(self.spaces, example, 1, size, CPU)

    def _iterate_chunks(self, min_rows: int) -> Iterator[tuple[int, list[MinariEpisode]]]:
        """Yield runs of episodes that fill at least `min_rows`, each with its first one's index."""
        episodes = []
        row_count = 0
        for count, episode in enumerate(self.reader.iterate_episodes(), 1):
            episodes.append(episode)
            row_count += np.size(episode["rewards"]) + 1
            if row_count >= min_rows or count == self.reader.episode_count:
                yield count - len(episodes), episodes
                episodes = []
                row_count = 0

    def _encode_chunk(self, first_index: int, episodes: Sequence[MinariEpisode]) -> Transitions:
        try:
            return _encode_episodes(episodes, self.spaces, self.requires_masks)
        except Exception:  # retry one by one, to report the invalid episode's index
            encoded = []
            for index, episode in enumerate(episodes, first_index):
                with self.reader.wrap_errors(index):
                    encoded.append(_encode_episodes([episode], self.spaces, self.requires_masks))
            return tree_concatenate(encoded)

    def _get_default_limit(self, is_training: bool) -> None:
        return None

    def create_vec_env(
        self, env_ids: Sequence[int], seed: int, is_training: bool, device: torch.device
    ) -> VecEnv:
        """Return environments that only provide an example observation."""
        first = tree_index(self.storage.transitions, slice(1))
        return PlaceholderVecEnv(
            EnvFrame(first.frames, first.legal),
            self.spaces,
            env_ids,
            seed,
            EpisodeLimit(None),
            device,
        )

    def get_max_validation_envs(self, world_size: int) -> int:
        """Return 0, since a dataset cannot be validated in."""
        return 0


class PlaceholderVecEnv(VecEnv):
    """The environments of a run that takes no step. Each always shows `frame`, of batch size 1."""

    def __init__(self, frame: EnvFrame, *args: Any) -> None:
        super().__init__(*args)
        self.frame = tree_map(lambda x: x.expand(len(self.env_ids), *x.shape[1:]), frame)

    def _reset_envs(self, env_mask: np.ndarray) -> EnvFrame:
        return self.frame

    def _get_env_state(self, env_index: int) -> dict[str, Any]:
        return {}

    def _restore_episodes(self, states: Sequence[dict[str, Any]]) -> np.ndarray:
        return np.ones(len(states), bool)


def _has_label_values(frames: np.ndarray) -> bool:
    """Whether there are few distinct values, of which at least half are consecutive integers."""
    gaps = np.diff(np.unique(frames).astype(float))
    return 0 < len(gaps) < MIN_JPEG_RANGE and (gaps == 1).mean() >= 0.5


def _find_action_difference(logged: ActionSpec, expected: ActionSpec, name: str = "action") -> str:
    """Like `find_difference`, ignoring dtypes, rounding and the order of a Dict's keys."""
    first, second = ((x.container, sorted(x.keys), len(x.branches)) for x in (logged, expected))
    if difference := find_difference(first, second, name=f"{name} container, keys and size"):
        return difference
    for index, branch in enumerate(expected.branches):
        key = expected.keys[index] if expected.keys else index
        logged_branch = logged.branches[logged.keys.index(str(key)) if logged.keys else index]
        if difference := _find_action_difference(logged_branch, branch, f"{name}.{key}"):
            return difference
    if expected.container or (
        (logged.continuous, len(logged.low)) == (expected.continuous, len(expected.low))
        and np.allclose([logged.low, logged.high], [expected.low, expected.high])
    ):
        return ""
    return find_difference(logged, expected, ["dtype"], name)


def _encode_episodes(
    episodes: Sequence[MinariEpisode], spaces: Spaces, requires_masks: bool
) -> Transitions:
    """Return T + 1 rows for each episode of T steps. One that does not terminate is truncated."""
    lengths = np.array([len(episode["rewards"]) for episode in episodes])
    require(lengths.all(), "It has no steps.")

    def concatenate_column(name: str, arrays: Sequence[Any], extra_rows: int = 0) -> np.ndarray:
        for array, length in zip(arrays, lengths.tolist(), strict=True):
            if len(array) != length + extra_rows:
                raise LzappError(
                    f"Its {length} rewards need {length + extra_rows} {name}, not {len(array)}."
                )
        return np.concatenate(arrays)

    frames = []
    for part in spaces.parts:
        arrays = [part.extract_value(episode["observations"]) for episode in episodes]
        values = concatenate_column("observations", arrays, extra_rows=1)
        frames.append(torch.from_numpy(part.encode_values(values)))
    arrays = [_flatten_actions(episode["actions"], spaces.actions) for episode in episodes]
    actions = concatenate_column("actions", arrays)
    require(np.isfinite(actions).all(), "An action is NaN or infinite.")
    require(
        actions[0].size == len(spaces.actions.low),
        f"Its actions have shape {actions.shape[1:]}, which does not fit {spaces.actions}.",
    )
    rewards, terminated, truncated = (
        concatenate_column(name, [episode[name] for episode in episodes]).reshape(lengths.sum())
        for name in ("rewards", "terminations", "truncations")
    )
    require((abs(rewards) <= np.finfo(np.float32).max).all(), "A reward is NaN or infinite.")
    require(
        np.isin([terminated, truncated], (0, 1)).all(),
        "A termination or truncation flag is neither true nor false.",
    )
    last_steps = lengths.cumsum() - 1
    done = np.logical_or(terminated, truncated)
    require(done.sum() == done[last_steps].sum(), "It continues after a step that ends it.")

    final_rows = (lengths + 1).cumsum() - 1  # those of the final observations
    size = int(final_rows[-1]) + 1
    has_action = torch.ones(size, dtype=torch.bool)
    has_action[final_rows] = False
    action = spaces.actions.create_zeros(size)
    action[has_action] = dataclasses.replace(spaces.actions, container=None).encode(actions)
    reward = torch.zeros(size)
    reward[has_action] = torch.from_numpy(rewards.astype(np.float32))
    step_type = torch.zeros(size, dtype=torch.uint8)
    final_types = np.where(terminated[last_steps], TERMINATED, TRUNCATED)
    step_type[final_rows] = torch.from_numpy(final_types).byte()
    step = torch.from_numpy(np.arange(size) - np.repeat(final_rows - lengths, lengths + 1))
    legal = None
    if not spaces.actions.continuous:
        legal = torch.cat([_read_action_masks(x, spaces.actions, requires_masks) for x in episodes])
        is_valid = legal.gather(1, action[:, None])[:, 0] | ~has_action
        first_invalid_step = step[is_valid.byte().argmin()]
        require(is_valid.all(), f"Its mask forbids the action of step {first_invalid_step}.")
        legal |= ~legal.any(1, keepdim=True)  # a final observation may have no legal action
    return Transitions(tuple(frames), legal, None, None, step, action, reward, step_type)


def _flatten_actions(logged: Any, actions: ActionSpec) -> np.ndarray:
    """Return [T, ...], joining Minari's arrays for the branches of a Tuple or a Dict."""
    if not actions.container:
        return np.asarray(logged)
    columns = [logged[key] for key in actions.keys] or logged
    rows = map(_flatten_actions, columns, actions.branches)
    return np.concatenate([x.reshape(len(x), math.prod(x.shape[1:])) for x in rows], 1)


def _read_action_masks(episode: MinariEpisode, actions: ActionSpec, requires_masks: bool) -> Tensor:
    """Return bool [T + 1, A], from the observations or the infos, or all true if it has none."""
    row_count = len(episode["rewards"]) + 1
    mask = find_action_mask(episode["observations"])
    if mask is None:
        mask = find_action_mask(episode.get("infos"), nested=False)
    if mask is None:
        require(
            not requires_masks,
            "It has no action masks, but the environment has. Record each observation's mask as "
            f"info['{MASK_KEY}'], with record_infos=True in a DataCollector.",
        )
        return torch.ones(row_count, actions.count, dtype=torch.bool)
    require(
        not isinstance(mask, np.ndarray) or len(mask) == row_count,
        f"It needs an action mask for each of its {row_count} observations.",
    )
    return actions.encode_mask(actions.flatten_mask(mask, row_count), row_count)
