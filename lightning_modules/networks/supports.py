"""The categorical supports of the value and reward heads. Both are independent of the reward
unit.
"""

import torch
from torch import Tensor, nn

from lzapp.datamodules.distributed import all_gather_stack
from lzapp.datamodules.replay.buffer import Batch

EPSILON = 0.001
# A bin of `SinhTwoHot` is centered at bin_scale * sinh(x).
BIN_SCALE_FRACTION = 0.25  # of a typical reward
MAX_SINH_INPUT = 25.0  # the outermost bins reach 10^10 typical rewards
TAIL_POWER = 24  # so that only the last few bins spread out
# Distant bins start with a probability too small to affect the expected value.
LOGIT_OFFSET_START = 7.0
LOGIT_OFFSET_SLOPE = 1.5
MASKED_BIN_PENALTY = 1e4  # subtracted from the logits of bins outside the range of the targets
BASELINE_THRESHOLD = 3.0  # times the range of the rewards
VALUE_LOSS_FACTOR = 24.0
SCALE_UPDATE_RATE = 0.1
SCALE_TAIL_FRACTION = 0.02  # of the targets may exceed the scale


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """Return the float32 cross-entropy along the last axis, for probabilities `target`."""
    return -(logits.float().log_softmax(-1) * target).sum(-1)


def apply_value_transform(x: Tensor) -> Tensor:
    """Return MuZero's h(x) = sign(x)(sqrt(|x| + 1) - 1) + εx, in a form that is exact near 0."""
    return x / ((x.abs() + 1).sqrt() + 1) + EPSILON * x


def invert_value_transform(y: Tensor) -> Tensor:
    """Return x for y = h(x). With u = sqrt(|x| + 1) - 1, |y| = εu² + (1 + 2ε)u."""
    half = 0.5 + EPSILON
    u = y / (half + (half**2 + EPSILON * y.abs()).sqrt())
    return u * (u.abs() + 2)


def _compute_expectation(logits: Tensor, bin_centers: Tensor) -> Tensor:
    """Return the expected bin center, in float32 even under autocast."""
    with torch.autocast("cuda" if logits.is_cuda else "cpu", enabled=False):
        return logits.float().softmax(-1) @ bin_centers


class TwoHotSupport(nn.Module):
    """The base class of two-hot encodings of scalars. `min_scale` bounds `scale` from below."""

    scale: Tensor  # a large return, which is the unit of values in search
    baseline: Tensor  # subtracted from every reward before encoding
    loss_factor = 1.0  # multiplies the value loss
    has_terminated: Tensor  # 0 until an episode is known to have terminated

    def __init__(self, min_scale: float) -> None:
        super().__init__()
        self.horizon = 0.0  # the discounted number of rewards in a return
        self.register_buffer("scale", torch.tensor(float(min_scale)))

    @property
    def return_scale(self) -> Tensor:
        """The scale, or 1 until the first reward."""
        return torch.where(self.scale > 0, self.scale, torch.ones_like(self.scale))

    @property
    def baseline_return(self) -> Tensor:
        """The return of the baseline alone, which the middle bin represents."""
        return self.baseline * self.horizon

    def calibrate_bins(self, batch: Batch) -> Batch:
        """Calibrate the bins on the rewards of `batch`, and return the batch to compute targets
        from.
        """
        return batch

    def update_range(self, targets: Tensor, mask: Tensor) -> None:
        """Update `scale` from one batch's `targets`. `mask` marks the valid ones."""
        raise NotImplementedError

    def compute_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the cross-entropy [...] of `logits` [..., bins] for scalar `targets` [...]."""
        raise NotImplementedError

    def decode(self, logits: Tensor, unit: Tensor | float = 1.0) -> Tensor:
        """Return the scalars [...] that `logits` [..., bins] predict, divided by `unit`."""
        raise NotImplementedError


class SqrtTwoHot(TwoHotSupport):
    """MuZero's bins, evenly spaced after h(x) and scaled to the largest target so far.

    Args:
        bins: The number of bins.
        curvature: The input of h(x) for a target that equals `scale`.
        min_scale: The initial `scale`.
    """

    bin_centers: Tensor

    def __init__(self, bins: int, curvature: float, min_scale: float) -> None:
        super().__init__(min_scale)
        self.curvature = curvature
        self.max_bin_center = float(apply_value_transform(torch.tensor(curvature)))
        self.register_buffer(
            "bin_centers", torch.linspace(-self.max_bin_center, self.max_bin_center, bins)
        )
        self.register_buffer("baseline", torch.zeros(()), persistent=False)
        self.register_buffer("has_terminated", torch.ones(()), persistent=False)

    def update_range(self, targets: Tensor, mask: Tensor) -> None:
        torch.maximum(self.scale, all_gather_stack(targets.abs().amax()).amax(), out=self.scale)

    def encode(self, targets: Tensor) -> Tensor:
        """Return probabilities [..., bins] that split each target between its two nearest bins."""
        spacing = 2 * self.max_bin_center / (len(self.bin_centers) - 1)
        transformed = apply_value_transform(targets / self.return_scale * self.curvature)
        transformed = transformed.clamp(-self.max_bin_center, self.max_bin_center)
        return (1 - (transformed[..., None] - self.bin_centers).abs_().div_(spacing)).relu_()

    def compute_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(logits, self.encode(targets))

    def decode(self, logits: Tensor, unit: Tensor | float = 1.0) -> Tensor:
        expectation = _compute_expectation(logits, self.bin_centers)
        return invert_value_transform(expectation) * (self.scale / unit / self.curvature)


class SinhTwoHot(TwoHotSupport):
    """Two-hot encoding over fixed bins at `bin_scale * sinh(x)`, which decodes to the mean.

    The first nonzero rewards set `bin_scale`. `scale` tracks a high quantile of the targets.

    Args:
        bins: The number of bins.
        spacing: The distance in x between neighboring bins.
        min_scale: The lower bound of `scale`.
    """

    bin_centers: Tensor  # [3, bins], in `bin_scale`: the previous, current and next center
    logit_offsets: Tensor  # [bins]
    bin_scale: Tensor  # 0 until the first reward
    target_range: Tensor  # [2], the largest distances of targets above and below `baseline_return`

    def __init__(self, bins: int, spacing: float, min_scale: float) -> None:
        super().__init__(min_scale)
        self.min_scale = min_scale
        max_input = spacing * (bins - 1) / 2
        # Far from 0, differences between actions move so little probability mass that the other
        # losses would dominate.
        self.loss_factor = VALUE_LOSS_FACTOR
        steps = torch.linspace(-1, 1, bins, dtype=torch.float64)
        tails = steps.sign() * steps.abs() ** TAIL_POWER * max(MAX_SINH_INPUT - max_input, 0)
        sinh_inputs = steps * min(max_input, MAX_SINH_INPUT) + tails
        centers = sinh_inputs.sinh().float()
        centers = (
            torch.cat([2 * centers[:1], centers, 2 * centers[-1:]]).unfold(0, bins, 1).contiguous()
        )
        logit_offsets = LOGIT_OFFSET_SLOPE * (sinh_inputs.abs() - LOGIT_OFFSET_START).relu().float()
        self.register_buffer("bin_centers", centers)
        self.register_buffer("logit_offsets", logit_offsets)
        for name in ("bin_scale", "baseline", "has_terminated"):
            self.register_buffer(name, torch.zeros(()))
        self.register_buffer("target_range", torch.zeros(2))

    def calibrate_bins(self, batch: Batch) -> Batch:
        has_reward = batch.reward != 0
        is_valid = (
            torch.arange(has_reward.shape[1], device=has_reward.device) < batch.length[:, None]
        )
        extremes = [(sign * batch.reward).where(is_valid, -torch.inf).amax() for sign in (1, -1)]
        log_sum = batch.reward.abs().where(has_reward, 1.0).log().sum()
        gathered = all_gather_stack(
            *extremes, batch.terminated.float().amax(), log_sum, has_reward.float().sum()
        )
        highest, negated_lowest, has_terminated = gathered.amax(0)[:3]
        log_sum, count = gathered.sum(0)[3:]
        reward_range = highest + negated_lowest
        middle = (highest - negated_lowest) / 2
        # If episodes can terminate, a constant offset rewards survival and cannot be removed.
        use_baseline = (
            (reward_range > 0)
            & (middle.abs() > BASELINE_THRESHOLD * reward_range)
            & (has_terminated == 0)
        )
        typical_reward = (reward_range / 2).where(
            use_baseline, (log_sum / count.clamp_min(1)).exp() * (count > 0)
        )
        torch.maximum(self.has_terminated, has_terminated, out=self.has_terminated)
        is_calibrated = self.bin_scale > 0
        self.baseline.copy_(self.baseline.where(is_calibrated, middle.where(use_baseline, 0.0)))
        self.bin_scale.copy_(
            self.bin_scale.where(is_calibrated, typical_reward * BIN_SCALE_FRACTION)
        )
        # Searches before calibration returned exactly 0, which stood for the middle bin.
        values = {name: getattr(batch, name) for name in ("value", "search_value")}
        return batch._replace(
            **{name: x.where(x != 0, self.baseline_return) for name, x in values.items()}
        )

    def rescale_bins(self, batch: Batch, baseline_position: Tensor) -> Tensor:
        """Calibrate again on `batch`, and return the factor by which all predictions are scaled.

        `baseline_position`, from -1 to 1, moves a nonzero baseline from the lowest reward to the
        highest, so that rewards can keep the sign that the network was trained on.
        """
        previous_scale = self.bin_scale.clone()
        self.bin_scale.zero_()
        self.calibrate_bins(batch)
        self.baseline += (
            (self.baseline != 0) * baseline_position * self.bin_scale / BIN_SCALE_FRACTION
        )
        self.target_range *= self.bin_scale / previous_scale
        return self.bin_scale / previous_scale

    def update_range(self, targets: Tensor, mask: Tensor) -> None:
        offsets = (targets - self.baseline_return) * mask
        tail_fraction = (offsets.abs() > self.scale).float().mean()
        gathered = all_gather_stack(offsets.amax(), (-offsets).amax(), tail_fraction).amax(0)
        torch.maximum(self.target_range, gathered[:2], out=self.target_range)
        updated_scale = self.scale * (SCALE_UPDATE_RATE * (gathered[2] - SCALE_TAIL_FRACTION)).exp()
        self.scale.copy_(
            updated_scale.maximum(self.bin_scale / BIN_SCALE_FRACTION).clamp_min(self.min_scale)
        )

    def encode(self, targets: Tensor) -> Tensor:
        """Return probabilities [..., bins] on the two nearest bins, whose mean is the target."""
        lower, centers, upper = self.bin_centers
        scaled_targets = (targets - self.baseline_return) / self.bin_scale.where(
            self.bin_scale > 0, 1.0
        )
        scaled_targets = scaled_targets.minimum(centers[-1]).maximum(centers[0])[..., None]
        rising = (scaled_targets - lower) / (centers - lower)
        falling = (upper - scaled_targets) / (upper - centers)
        return rising.minimum(falling).relu()

    def compute_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the cross-entropy. It includes masked bins, so they are improbable once
        unmasked.
        """
        return cross_entropy(logits.float() - self.logit_offsets, self.encode(targets))

    def decode(self, logits: Tensor, unit: Tensor | float = 1.0) -> Tensor:
        lower, centers, upper = self.bin_centers * self.bin_scale
        is_masked = (lower >= self.target_range[0]) | (upper <= -self.target_range[1])
        logits = logits.float() - (self.logit_offsets + MASKED_BIN_PENALTY * is_masked)
        return _compute_expectation(logits, centers / unit) + self.baseline_return / unit
