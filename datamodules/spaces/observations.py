"""The arrays that make up an observation, and the validation and encoding of their values."""

import functools
import hashlib
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from torch import Tensor

from lzapp.errors import LzappError

MIN_IMAGE_SIDE = 5  # smaller grids are flattened instead of convolved
MIN_CAMERA_SIDE = 64  # from this side, an array with channels is an image whatever its bounds
TEXT_BUCKET_COUNT = 256


@dataclass(frozen=True)
class ObservationPart:
    """One array of an observation, stored in the shape that the environment gives it."""

    path: list[str | int]  # keys and indices that lead to it
    kind: Literal["vector", "category", "image"]
    shape: list[int]
    dtype: str
    starts: list[int] | None = None  # category: the lowest value of each entry
    sizes: list[int] | None = None  # category: the number of values of each entry
    channels_last: bool = False  # image
    peak: float = 1.0  # image: the value of the brightest pixel
    is_text: bool = False  # vector: a string, encoded as counts of hashed words
    is_sketch: bool = False  # vector: a downsampled image; see sketch.py
    reset_dtype_kind: str = field(default="", compare=False)  # image: `dtype.kind` at reset
    is_table: bool = False  # vector: it has an image's shape, but holds features
    offset: list[float] | None = None  # vector: flattened; subtracted before the cast to float32
    source_dtype: str = field(default="float32", compare=False)  # the dtype that the Box declares

    @property
    def name(self) -> str:
        """The dotted path of the part, for messages and exported inputs."""
        is_named = self.path and isinstance(self.path[0], str) and not self.path[0].isdigit()
        return ".".join(map(str, self.path if is_named else ["observation", *self.path]))

    @property
    def sides(self) -> list[int]:
        """The height and width of an image."""
        return self.shape[-3:-1] if self.channels_last else self.shape[-2:]

    def extract_value(self, observation: Any) -> Any:
        """Return this part's value in `observation`, or raise LzappError if it is missing."""
        value = observation
        try:
            for key in self.path:
                value = value[key]
        except (LookupError, TypeError) as error:
            received = (
                f"the keys {list(value)}" if isinstance(value, dict) else type(value).__name__
            )
            raise LzappError(f"The observation has no '{self.name}': got {received}.") from error
        return value

    def encode_values(self, values: Any, from_environment: bool = False) -> np.ndarray:
        """Return a copy of a batch of values as [B, *shape], in `dtype` and without `offset`.

        Args:
            values: An array, a tensor, or a list of B values.
            from_environment: Whether the environment produced them. It defines the scale of its
                images, against which the values of other callers are checked.

        Raises:
            LzappError: The shape or the scale is wrong, or a value is out of range or not finite.
        """
        if self.is_text:
            return self._encode_text(values)
        try:
            array = np.array(values) if isinstance(values, list) else as_array(values).copy()
            array = array.astype(float) if array.dtype.hasobject else array
        except (ValueError, TypeError, RuntimeError) as error:
            if isinstance(values, list) and len(values) > 1:  # the rows may differ in shape
                return np.concatenate(
                    [self.encode_values([row], from_environment) for row in values]
                )
            if isinstance(values, list) and isinstance(values[0], Tensor):
                return self.encode_values(values[0][None], from_environment)
            raise self._create_error(f"must be numbers of shape {self.shape}: {error}") from error
        if array.dtype.kind not in "biuf":
            raise self._create_error(
                f"must be numbers, but holds {array.ravel()[:1].tolist()!r:.60}."
            )
        if not array.ndim or list(array.shape[1:]) != self.shape:
            array = self._reshape_values(array)
        if self.offset:
            array = array - self.get_offset(array.dtype)
        if array.dtype != self._dtype:
            array = self._cast_values(array, from_environment)
        if self.sizes:
            self._require_within(array.reshape(len(array), len(self.sizes)), *self._category_bounds)
        elif array.dtype.kind == "f" and np.count_nonzero(np.isfinite(array)) < array.size:
            raise self._create_error("holds NaN or infinity.")
        return array

    def get_offset(self, dtype: np.dtype | str) -> np.ndarray:
        """Return `offset` in the part's shape: int64 if that is exact for `dtype`, else float64."""
        offset = self._offset_array
        is_integer = np.dtype(dtype).kind == "i" and not (offset % 1).any()
        return offset.astype(np.int64) if is_integer else offset

    def restore_offset(self, frames: np.ndarray) -> np.ndarray:
        """Undo the subtraction in `encode_values`, for frames [..., *shape].

        Returns:
            `frames` itself if the part has no offset; otherwise an int64 or float64 array.
        """
        if not self.offset:
            return frames
        offset = self.get_offset(self.source_dtype)
        return frames.astype(offset.dtype) + offset

    @functools.cached_property
    def _offset_array(self) -> np.ndarray:
        return np.reshape(self.offset, self.shape) if self.offset else np.zeros(self.shape)

    def _create_error(self, message: str) -> LzappError:
        return LzappError(f"'{self.name}' {message}")

    @functools.cached_property
    def _dtype(self) -> np.dtype:
        return np.dtype(self.dtype)

    @functools.cached_property
    def _category_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.starts), np.array(self.starts) + self.sizes - 1

    def _encode_text(self, texts: Any) -> np.ndarray:
        if isinstance(texts, str) or not np.iterable(texts):
            raise self._create_error(f"must be a batch of texts, not one {type(texts).__name__}.")
        for text in texts:
            if not isinstance(text, str):
                raise self._create_error(f"must be text, not {type(text).__name__}.")
        return np.array([count_words(str(text)) for text in texts])

    def _reshape_values(self, array: np.ndarray) -> np.ndarray:
        """Add or remove axes of length 1, to match `shape`."""
        actual, expected = ([n for n in shape if n != 1] for shape in (array.shape[1:], self.shape))
        if actual != expected or not array.ndim:
            raise self._create_error(f"has shape {array.shape[1:]}, not {tuple(self.shape)}.")
        return array.reshape(len(array), *self.shape)

    def _cast_values(self, array: np.ndarray, from_environment: bool) -> np.ndarray:
        kind = array.dtype.kind
        is_unexpected_dtype = (
            self.kind == "image" and not from_environment and kind != self.reset_dtype_kind
        )
        if self._dtype.kind == "f":
            if (
                is_unexpected_dtype
                and array.dtype == np.uint8
                and self.peak == 1
                and array.max(initial=0) > 1
            ):
                raise self._create_error(
                    f"must be floats up to 1, but holds bytes up to {array.max()}."
                )
            return array.astype(self._dtype)
        if kind == "f":
            if not np.isfinite(array).all():
                raise self._create_error("holds NaN or infinity.")
            fractions = array[array != np.floor(array)]
            max_value = array.max(initial=0)
            if self.peak > 1 and 0 < max_value <= 1 and (is_unexpected_dtype or fractions.size):
                raise self._create_error(
                    f"must be whole numbers up to {self.peak:g}, but holds floats up to "
                    f"{max_value:.3g}. Do not scale it."
                )
            # An image may drop the fractions that resizing or grayscale conversion leaves.
            if fractions.size and (is_unexpected_dtype or self.peak < 127):
                raise self._create_error(f"must be whole numbers, but holds {fractions[0]:g}.")
        if self.dtype == "bool":
            self._require_within(array, 0, 1)
        else:
            self._require_within(array, np.iinfo(self.dtype).min, np.iinfo(self.dtype).max)
        return array.astype(self.dtype)

    def _require_within(
        self, array: np.ndarray, low: np.ndarray | int, high: np.ndarray | int
    ) -> None:
        is_outside = (array < low) | (array > high)
        if np.count_nonzero(is_outside):  # 3 times as fast as `any`
            value, low, high = (x[is_outside][0] for x in np.broadcast_arrays(array, low, high))
            raise self._create_error(f"is out of range: it holds {value:g}, not {low} to {high}.")


def as_array(value: Any) -> np.ndarray:
    """Like `np.asarray`, but also for a tensor that requires grad or is on a GPU."""
    if type(value) is np.ndarray:
        return value
    return value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value)


@functools.lru_cache(4096)
def count_words(text: str) -> np.ndarray:
    """Return uint8 [TEXT_BUCKET_COUNT]: hashed counts of words, bigrams and the whole text.

    The last two make the encoding depend on word order.
    """
    words = re.findall(r"\w+|\S", text)
    counts = np.zeros(TEXT_BUCKET_COUNT, np.int64)
    for token in [*words, *itertools.pairwise(["", *words]), (text,)]:
        digest = hashlib.blake2b(ascii(token).encode(), digest_size=4).digest()
        counts[int.from_bytes(digest) % TEXT_BUCKET_COUNT] += 1
    return counts.clip(max=255).astype(np.uint8)


def iterate_parts(space: gym.Space, path: list[str | int]) -> Iterator[ObservationPart]:
    """Yield the parts of the observation `space`, with paths that start with `path`.

    Raises:
        LzappError: A leaf space has an unsupported type.
    """
    if isinstance(space, gym.spaces.Dict):
        for key in sorted(space.spaces, key=lambda key: (isinstance(key, str), key)):
            yield from iterate_parts(space[key], [*path, key])
    elif isinstance(space, gym.spaces.Tuple):
        for index, entry in enumerate(space.spaces):
            yield from iterate_parts(entry, [*path, index])
    elif isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        starts, sizes = get_discrete_ranges(space)
        yield ObservationPart(path, "category", list(np.shape(space.start)), "int64", starts, sizes)
    elif isinstance(space, gym.spaces.MultiBinary):
        yield _create_box_part(path, gym.spaces.Box(0, 1, space.shape, np.bool_))  # type: ignore[arg-type]
    elif isinstance(space, gym.spaces.Box):
        if space.low.size:
            yield _create_box_part(path, space)
    elif _is_text_space(space):
        yield ObservationPart(path, "vector", [TEXT_BUCKET_COUNT], "uint8", is_text=True)
    else:
        name = ObservationPart(path, "vector", [], "").name
        raise LzappError(
            f"The space of '{name}' is {type(space).__name__}. Use Box, Discrete, MultiDiscrete, "
            "MultiBinary, Text, or a Tuple or Dict of these."
        )


def _is_text_space(space: gym.Space) -> bool:
    try:
        return getattr(space.dtype, "kind", "") == "U" or isinstance(space.sample(), str)
    except (AttributeError, NotImplementedError):
        return False


def _create_box_part(path: list[str | int], space: gym.spaces.Box) -> ObservationPart:
    shape = list(map(int, space.shape))
    dtype = space.low.dtype
    peak = float(space.high.max())
    storage_dtype = dtype.name if dtype.itemsize == 1 else "float32"
    vector = ObservationPart(path, "vector", shape, storage_dtype, source_dtype=dtype.name)
    channels_last = (
        len(shape) >= 3
        and shape[-1] != shape[-2]
        and (shape[-3] == shape[-2] or shape[-1] < shape[-3])
    )
    grid = replace(vector, channels_last=channels_last, peak=peak if 0 < peak < 1e6 else 1.0)
    # A small matrix of floats is more often a table of features than an image.
    is_grid = len(shape) >= 3 or (len(shape) == 2 and (dtype.itemsize == 1 or min(shape) >= 32))
    if not is_grid or min(grid.sides) < MIN_IMAGE_SIDE:
        return vector
    if _is_image_space(space, grid.sides):
        return replace(grid, kind="image")
    return replace(grid, is_table=True)


def _is_image_space(space: gym.spaces.Box, sides: list[int]) -> bool:
    """Whether a grid's dtype, bounds or size are those of pixels or of cell labels."""
    dtype = space.low.dtype
    low, high = space.low.min(), space.high.max()
    if dtype.itemsize == 1 or (len(space.shape) >= 3 and min(sides) >= MIN_CAMERA_SIDE):
        return True
    has_pixel_range = low >= -1 and high in (1, 255)
    has_label_range = -1 <= low <= high <= 255 and (dtype.kind != "f" or sides[0] == sides[1])
    return bool(has_pixel_range or has_label_range)


def get_discrete_ranges(
    space: gym.spaces.Discrete | gym.spaces.MultiDiscrete,
) -> tuple[list[int], list[int]]:
    """Return the lowest value and the number of values of each entry, as two flat lists."""
    sizes = space.n if isinstance(space, gym.spaces.Discrete) else space.nvec
    return np.ravel(space.start).tolist(), np.ravel(sizes).tolist()
