"""Layout conversion and augmentation of image observations. B rows."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lzapp.datamodules.spaces.spaces import ObservationPart

# Before torch 2.14, channels-last norms and pooling have wrong gradients on MPS.
MEMORY_FORMATS = {"cuda": torch.channels_last, "mps": torch.contiguous_format}


class Augmentation(NamedTuple):
    """A random shift and intensity gain for each row."""

    offsets: Tensor  # int64 [B, 2], in pixels
    gain: Tensor  # [B]
    max_shift: int  # the largest offset

    @classmethod
    def sample_random(
        cls, row_count: int, shift: int, intensity: float, device: torch.device
    ) -> "Augmentation":
        """Sample offsets of up to `shift` pixels, and gains with standard deviation `intensity`."""
        offsets = torch.randint(-shift, shift + 1, (row_count, 2), device=device)
        return cls(
            offsets, 1 + intensity * torch.randn(row_count, device=device).clamp(-2, 2), shift
        )

    def repeat_rows(self, times: int) -> "Augmentation":
        """Return the augmentation tiled `times` along the batch axis."""
        return Augmentation(self.offsets.repeat(times, 1), self.gain.repeat(times), self.max_shift)

    def shift_image(self, image: Tensor) -> Tensor:
        """Pad `image` [B, C, H, W] by replication, and crop it at the offsets."""
        row_count, channels, height, width = image.shape
        max_shift = self.max_shift
        if not max_shift:
            return image
        if not image.is_cpu:  # on a GPU a gather is as fast as a copy, and can be fused
            for axis, offsets in zip((2, 3), self.offsets.T, strict=True):
                side = image.shape[axis]
                indices = torch.arange(side, device=image.device) + offsets[:, None]
                indices = indices.clamp(0, side - 1)[:, None].unsqueeze(5 - axis)
                image = image.gather(axis, indices.expand(image.shape))
            return image
        edges = [
            image[..., side].expand(-1, -1, -1, max_shift) for side in (slice(1), slice(-1, None))
        ]
        padded = torch.cat([edges[0], image, edges[1]], 3).contiguous()
        # Copying whole rows of pixels is many times faster than gathering single pixels.
        starts = torch.arange(0, padded.numel(), width + 2 * max_shift, device=image.device)
        row_indices = torch.arange(height, device=image.device) + self.offsets[:, :1]
        row_indices = row_indices.clamp(0, height - 1)[:, None].expand(-1, channels, -1)
        starts = starts.view(row_count, channels, height).gather(2, row_indices)
        starts = starts + (self.offsets[:, 1] + max_shift).view(-1, 1, 1)
        cropped = padded.flatten().unfold(0, width, 1).index_select(0, starts.flatten())
        return cropped.view(image.shape)

    def augment_raw_frames(self, part: ObservationPart, frames: Tensor) -> Tensor:
        """Return augmented `frames`, in the environment's shape and units."""
        if part.kind != "image":
            return frames
        image = self.shift_image(to_image_planes(part, frames)) * self.gain.view(-1, 1, 1, 1)
        if part.channels_last:
            image = image.view(len(image), -1, part.shape[-1], *part.sides).movedim(2, -1)
        return image.contiguous().view(frames.shape)


def to_image_planes(part: ObservationPart, frames: Tensor) -> Tensor:
    """Return `frames` as [B, planes, H, W], with the frame stack folded into the planes."""
    plane_count = math.prod(frames.shape[1:]) // math.prod(part.sides)
    frames = frames.transpose(-1, -2).transpose(-2, -3) if part.channels_last else frames
    return frames.reshape(-1, int(plane_count), *part.sides)


def preprocess_image(
    part: ObservationPart, mean_image: nn.Module, frames: Tensor, augmentation: Augmentation | None
) -> Tensor:
    """Return the augmented, centered and scaled float input of the first convolution.

    Each pass over the image costs as much as that convolution, so most operations are in place.
    """
    image = to_image_planes(part, frames)
    if augmentation is not None:
        image = augmentation.shift_image(image)
    if image.is_cpu and mean_image.training:  # channels-last, 5 times faster than `contiguous`
        image = torch.stack(image.unbind(1), 3).permute(0, 3, 1, 2)
    use_bfloat16 = image.dtype is torch.uint8 and torch.is_autocast_enabled("cpu")
    dtype = torch.bfloat16 if use_bfloat16 else torch.float32
    memory_format = MEMORY_FORMATS.get(image.device.type, torch.preserve_format)
    image = mean_image(image.to(dtype, copy=True, memory_format=memory_format))
    if augmentation is None:
        return image.div_(part.peak)
    return image.mul_((augmentation.gain / part.peak).view(-1, 1, 1, 1).to(image.dtype))
