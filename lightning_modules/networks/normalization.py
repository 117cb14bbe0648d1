"""Running statistics of observations, which are saved with the weights."""

import torch
from torch import Tensor, nn

from lzapp.datamodules.distributed import all_gather_stack

MIN_EMA_RATE = 1e-3  # per batch
MEAN_IMAGE_SAMPLES = 16  # per batch
MIN_VARIANCE = 1e-36
MAX_ABS_OBSERVATION = 1e15  # with MIN_VARIANCE, keeps squares within the range of float32
OUTLIER_GAP_FACTOR = 1000.0  # in typical gaps between consecutive rows
MAX_OUTLIER_FRACTION = 0.05  # of a batch
MAX_SQUARED_CHANGE = 16.0  # keeps a rare jump from counting as motion
CHANGE_EMA_RATE = 0.02
MAX_Z_SCORE = 1e4  # outputs saturate here, so that they fit in float16


class RunningNormalizer(nn.Module):
    """Standardizes `size` features by the running mean and variance of training batches.

    The variance has no epsilon, so the result is independent of the unit. It is a geometric mean
    over batches, which is robust to one extreme batch.
    """

    mean: Tensor
    variance: Tensor
    gain: Tensor
    batch_count: Tensor  # the number of batches in which each feature has varied

    def __init__(self, size: int) -> None:
        super().__init__()
        for name in ("mean", "variance", "gain", "batch_count"):
            self.register_buffer(name, torch.zeros(size))

    def update_statistics(self, rows: Tensor) -> None:
        """Update the statistics with `rows` [B, size] of all ranks."""
        rows = rows.float().clamp(-MAX_ABS_OBSERVATION, MAX_ABS_OBSERVATION)
        extremes = all_gather_stack(rows.amax(0), (-rows).amax(0)).amax(0)
        # A mean outside the batch's range is left from initialization or from an outlier.
        mean = self.mean.minimum(extremes[0]).maximum(-extremes[1])
        offsets = _zero_outliers(rows - mean)
        mean_offset, mean_square = all_gather_stack(offsets.mean(0), offsets.square().mean(0)).mean(
            0
        )
        variance = mean_square - mean_offset.square()
        has_varied = variance > 0
        self.batch_count += has_varied
        rate = self.batch_count.clamp_min(1).reciprocal().clamp_min(MIN_EMA_RATE) * has_varied
        log_variance = (
            self.variance.clamp_min(MIN_VARIANCE)
            .log()
            .lerp(variance.clamp_min(MIN_VARIANCE).log(), rate)
        )
        # A feature has a gain of 0 until it has varied.
        self.variance.copy_(log_variance.exp() * (self.batch_count > 0))
        std = self.variance.sqrt()
        self.gain.copy_(torch.where(std > 0, std.reciprocal(), 0))
        clipped_offset = mean_offset.minimum(std).maximum(-std)
        self.mean.copy_(mean + rate * clipped_offset.where(self.batch_count > 1, mean_offset))

    def forward(self, rows: Tensor) -> Tensor:
        offsets = rows - self.mean
        std = self.gain.clamp_min(MIN_VARIANCE).reciprocal()
        return offsets / (std + (offsets.abs() / MAX_Z_SCORE - std).relu())


class MotionWeightedNormalizer(RunningNormalizer):
    """A normalizer for stacked sketches that scales down features that rarely change.

    Slow features, such as a score or a wall of bricks, identify the episode. At full scale they let
    the network memorize each return instead of tracking the moving objects.
    """

    mean_squared_change: Tensor  # between consecutive frames, in units of the variance

    def __init__(self, size: int, frame_count: int) -> None:
        super().__init__(size)
        self.frame_count = frame_count
        self.register_buffer("mean_squared_change", torch.ones(size // frame_count))

    def update_statistics(self, rows: Tensor) -> None:
        """Update the statistics and the motion weights with `rows` [B, size] of all ranks."""
        super().update_statistics(rows)
        frames = self(rows).view(len(rows), self.frame_count, -1)
        change = (frames[:, -1] - frames[:, -2]).square().clamp_max(MAX_SQUARED_CHANGE).mean(0)
        self.mean_squared_change.lerp_(all_gather_stack(change).mean(0)[0], CHANGE_EMA_RATE)
        self.gain.mul_(torch.cat([self.mean_squared_change.clamp_max(1)] * self.frame_count))


def _zero_outliers(offsets: Tensor) -> Tensor:
    """Zero the few `offsets` that are far larger than the typical gap between rows.

    Gaps of 0 are ignored, so the rare 1 of a one-hot feature is not an outlier.
    """
    gaps = (offsets[1:] - offsets[:-1]).abs()
    mean_log_gap = gaps.where(gaps > 0, 1.0).log().sum(0) / (gaps > 0).float().sum(0).clamp_min(1)
    is_outlier = offsets.abs() > OUTLIER_GAP_FACTOR * mean_log_gap.exp()
    return offsets.where(~is_outlier | (is_outlier.float().mean(0) > MAX_OUTLIER_FRACTION), 0.0)


class RunningMeanImage(nn.Module):
    """Subtracts the running mean image in place, so that static pixels do not dominate."""

    mean: Tensor
    batch_count: Tensor

    def __init__(self, shape: torch.Size) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(1, *shape).to(memory_format=torch.channels_last))
        self.register_buffer("batch_count", torch.zeros(()))

    def update_statistics(self, images: Tensor) -> None:
        """Update the mean with the first `MEAN_IMAGE_SAMPLES` of `images` [B, C, H, W]."""
        self.batch_count += 1
        rate = self.batch_count.reciprocal().clamp_min(MIN_EMA_RATE)
        self.mean.lerp_(images[:MEAN_IMAGE_SAMPLES].float().mean(0), rate)

    def forward(self, images: Tensor) -> Tensor:
        return images.sub_(self.mean.to(images.dtype))
