"""Reads a local Minari dataset, without downloading anything or running code that it names."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lzapp.datamodules.spaces.spaces import MASK_KEYS, ObservationPart, Spaces
from lzapp.errors import LzappError, import_extra, require

# As Minari stores it: T + 1 observations and infos, and T values in each other column.
MinariEpisode = dict[str, Any]
COLUMNS = ("observations", "actions", "rewards", "terminations", "truncations")


class MinariReader:
    """The spaces, sizes and episodes of a dataset.

    Args:
        name: The dataset's id or directory.

    Raises:
        LzappError: The dataset is missing, unreadable or empty.
    """

    def __init__(self, name: str) -> None:
        minari = import_extra("minari", "minari", "data.dataset")
        self.name = name
        self.directory = _find_dataset_directory(name)
        with self.wrap_errors():
            metadata = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(self.directory)
            # Without these, Minari would instantiate the environment that the metadata names.
            require(
                {"observation_space", "action_space"} <= metadata.keys(),
                "Its metadata.json must list observation_space and action_space.",
            )
            self.storage = storage = minari.MinariDataset(self.directory).storage
            self.step_count = int(storage.total_steps)
            self.episode_count = int(storage.total_episodes)
            self.spaces = Spaces.from_gym_spaces(storage.observation_space, storage.action_space)
            require(min(self.step_count, self.episode_count) > 0, "It is empty.")

    @contextlib.contextmanager
    def wrap_errors(self, episode: int | None = None) -> Iterator[None]:
        """Convert any exception but MemoryError to a LzappError that names the dataset."""
        location = "" if episode is None else f", episode {episode}"
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:
            cause = error if isinstance(error, LzappError) else f"It cannot be read: {error!r:.200}"
            raise LzappError(f"data.dataset ({self.name}){location}: {cause}") from error

    def is_lossy(self, part: ObservationPart) -> bool:
        """Whether `part`, one of `spaces.parts`, is stored as JPEG."""
        from minari.dataset.minari_storage import is_image_space

        return self.storage.jpeg_encoding and is_image_space(
            part.extract_value(self.storage.observation_space)
        )

    def iterate_episodes(self) -> Iterator[MinariEpisode]:
        """Yield the episodes in order, or raise LzappError at one that cannot be read."""
        storage = self.storage
        part = self.spaces.parts[0]
        is_nested = part.path or self.spaces.actions.container
        if storage.FORMAT == "hdf5" and not (is_nested or part.is_text or part.kind == "image"):
            episodes = self._iterate_flat_episodes()
        else:
            episodes = iter(storage.get_episodes(range(self.episode_count)))
        for episode_index in range(self.episode_count):
            with self.wrap_errors(episode_index):
                episode = next(episodes)
            yield episode | {"infos": _restore_tuples(episode.get("infos"))}

    def _iterate_flat_episodes(self) -> Iterator[MinariEpisode]:
        """Read plain arrays with h5py's low-level API, which is twice as fast as Minari."""
        from h5py import File, Group, h5d, h5o, h5s

        def read_array(group: Any, name: str) -> np.ndarray:
            stored = h5d.open(group, name.encode())
            array = np.empty(stored.shape, stored.dtype)
            stored.read(h5s.ALL, h5s.ALL, array)
            return array

        def read_tree(node: Any) -> Any:
            if isinstance(node, Group):
                return {key: read_tree(node[key]) for key in node}
            return node[()]

        with File(self.directory / "main_data.hdf5") as file:
            for episode_index in range(self.episode_count):
                group = h5o.open(file.id, b"episode_%d" % episode_index)
                episode: MinariEpisode = {name: read_array(group, name) for name in COLUMNS}
                if group.links.exists(b"infos"):
                    infos = file[f"episode_{episode_index}/infos"]
                    episode["infos"] = {x: read_tree(infos[x]) for x in infos if x in MASK_KEYS}
                yield episode


def _restore_tuples(node: Any) -> Any:
    """Minari stores a tuple in `infos` as a dict with the keys `_index_0`, `_index_1` and so on."""
    if not isinstance(node, dict) or not node:
        return node
    values = {key: _restore_tuples(value) for key, value in node.items()}
    keys = [f"_index_{index}" for index in range(len(values))]
    return tuple(values[key] for key in keys) if values.keys() == set(keys) else values


def _find_dataset_directory(name: str) -> Path:
    """Return the directory that holds the metadata.json of the id or path `name`."""
    path = Path(name).expanduser()
    if not path.exists():
        from minari.storage.datasets_root_dir import get_dataset_path

        path = get_dataset_path(name)
    for directory in (path / "data", path):
        if (directory / "metadata.json").is_file():
            return directory
    raise LzappError(
        f"data.dataset ({name}): There is no Minari dataset at {path}. lzapp downloads none; for a "
        f"public one, run: minari download {name}"
    )
