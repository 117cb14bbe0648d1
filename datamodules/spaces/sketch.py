"""Downsamples images to feature vectors, for `data.sketch`. B rows, S stacked frames.

A sketch is two blurred, downsampled images: the frame, and its positive difference from the
previous frame. It replaces the image in replay and in the networks. It is computed once, when the
step is collected, whereas convolutions would process that step hundreds of times.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lzapp.datamodules.spaces.spaces import ObservationPart, Spaces
from lzapp.errors import require
from lzapp.kernels.execution.devices import CPU

MIN_SKETCH_FRAME_STACK = 3  # gives two sketches, and thus each feature's rate of change


def get_sketch_spaces(spaces: Spaces) -> Spaces:
    """Return the spaces of replay and the networks, in which each image is a sketch vector.

    The stack is one frame shorter, since the oldest frame only provides a difference. If
    `spaces.sketch` is 0, the result is `spaces`.

    Raises:
        LzappError: There is no image, the stack is too short, or the sketch size is out of range.
    """
    if not spaces.sketch:
        return spaces
    sides = [side for part in spaces.parts if part.kind == "image" for side in part.sides]
    require(
        sides and spaces.frame_stack >= MIN_SKETCH_FRAME_STACK,
        f"data.sketch needs images, and a data.frame_stack of at least {MIN_SKETCH_FRAME_STACK}.",
    )
    require(
        2 <= spaces.sketch <= min(sides),
        f"data.sketch must be 0, or from 2 to the images' shortest side, {min(sides)}.",
    )

    def create_sketch_part(image: ObservationPart) -> ObservationPart:
        plane_count = math.prod(image.shape) // math.prod(image.sides)
        gain = math.prod(
            float(_get_blur_matrix(side, spaces.sketch, CPU).sum(1).max()) for side in image.sides
        )
        shape = [2 * plane_count * spaces.sketch**2]
        peak = image.peak * gain
        return ObservationPart(image.path, "vector", shape, "float32", peak=peak, is_sketch=True)

    parts = [create_sketch_part(part) if part.kind == "image" else part for part in spaces.parts]
    return dataclasses.replace(spaces, parts=parts, frame_stack=spaces.frame_stack - 1, sketch=0)


def compute_sketches(spaces: Spaces, observation: Sequence[Tensor]) -> Sequence[Tensor]:
    """Convert stacks [B, S, ...] to [B, S - 1, ...]. Sketches from replay pass unchanged."""
    if not spaces.sketch or observation[0].shape[1] < spaces.frame_stack:
        return observation
    return [
        _downsample_frames(part, stack, spaces.sketch) if part.kind == "image" else stack[:, 1:]
        for part, stack in zip(spaces.parts, observation, strict=True)
    ]


def get_newest_frames(spaces: Spaces, observation: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Return what replay stores of each stack: its newest frame or sketch, [B, ...]."""
    return tuple(stack[:, -1] for stack in compute_sketches(spaces, observation))


def _downsample_frames(part: ObservationPart, stack: Tensor, size: int) -> Tensor:
    frames = (stack.transpose(-1, -2).transpose(-2, -3) if part.channels_last else stack).float()
    row_blur, column_blur = (_get_blur_matrix(side, size, frames.device) for side in part.sides)
    images = frames[:, 1:], (frames[:, 1:] - frames[:, :-1]).relu()
    with torch.autocast(frames.device.type, enabled=False):
        return torch.cat([(row_blur @ (x @ column_blur.T)).flatten(2) for x in images], 2)


@functools.cache
def _get_blur_matrix(side: int, size: int, device: torch.device) -> Tensor:
    """Return [size, side]: overlapping triangular filters, which locate an object within a pixel.

    Integer weights make sums of uint8 pixels exact, so a static region has constant features.
    """
    centers, spacing = np.linspace(0, side - 1, size, retstep=True)
    weights = (spacing - abs(np.arange(side) - centers[:, None])).clip(0).round()
    return torch.tensor(weights, dtype=torch.float32, device=device)
