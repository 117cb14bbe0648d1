# mypy: disable-error-code="override"
"""Implements `init_from`: a new run takes a checkpoint's weights, and none of its other state."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
from pytorch_lightning import Callback, Trainer

from lzapp.checkpoint_io import LoadedCheckpoint
from lzapp.datamodules.distributed import all_gather_stack
from lzapp.datamodules.replay.buffer import Batch
from lzapp.datamodules.spaces.spaces import Spaces
from lzapp.errors import require
from lzapp.lightning_modules.compatibility import apply_trained_encoding
from lzapp.lightning_modules.module import PlanningModule
from lzapp.lightning_modules.networks.representation import Representation, VectorPreprocessor
from lzapp.lightning_modules.networks.supports import BIN_SCALE_FRACTION, SinhTwoHot
from lzapp.lightning_modules.settings_checks import get_shapes

RESCALE_THRESHOLD = 8.0  # the ratio of reward magnitudes beyond which the bins are rescaled


class WarmStartCallback(Callback):
    """Loads the weights of `source`, and adapts them to new observation offsets and rewards."""

    def __init__(self, source: LoadedCheckpoint) -> None:
        self.path = source.path
        self.weights = source.checkpoint["state_dict"]
        self.spaces = Spaces.from_dict(source.checkpoint["lzapp"]["spaces"])

    def setup(self, trainer: Trainer, pl_module: PlanningModule, stage: str) -> None:
        """Use the checkpoint's encoding, with the offsets that the new observations require."""
        env_factory = pl_module.data.env_factory
        new_parts = env_factory.spaces.parts
        apply_trained_encoding(env_factory, self.spaces)
        parts = []
        for part, new_part in zip(self.spaces.parts, new_parts, strict=True):
            if new_part.offset and part.kind == "vector":
                part = dataclasses.replace(
                    part, offset=new_part.offset, source_dtype=new_part.source_dtype
                )
            parts.append(part)
        env_factory.spaces = dataclasses.replace(env_factory.spaces, parts=parts)

    def on_fit_start(self, trainer: Trainer, pl_module: PlanningModule) -> None:
        """Load the weights.

        Raises:
            LzappError: If the names or shapes of the weights differ, other than by a loss.
        """
        shapes = get_shapes(pl_module.state_dict())
        saved_shapes = get_shapes(self.weights)
        # Either run may have a loss, with weights of its own, that the other lacks.
        loss_prefixes = tuple(
            f"members.{name}.network.{loss}."
            for name, learner in pl_module.learners.items()
            for loss in (*vars(learner.settings.loss), *learner.settings.loss.extra)
        )
        for key in shapes | saved_shapes:
            is_in_both = key in shapes and key in saved_shapes
            require(
                shapes[key] == saved_shapes[key] if is_in_both else key.startswith(loss_prefixes),
                f"The networks in {self.path} do not fit these settings, as at {key}: keep its "
                "algorithm, its members and its model.network.",
            )
        pl_module.load_state_dict(self.weights, strict=False)
        for layer in pl_module.modules():
            if isinstance(layer, SinhTwoHot):
                layer.scale.zero_()  # no weight depends on it, and it decays only slowly
            elif isinstance(layer, Representation):
                self._shift_means(layer)

    def _shift_means(self, representation: Representation) -> None:
        """Express the saved observation means relative to the new offsets."""
        for saved_part, part, encoder in zip(
            self.spaces.parts, representation.parts, representation.part_encoders, strict=True
        ):
            if (
                saved_part.offset != part.offset
                and isinstance(encoder, VectorPreprocessor)
                and encoder.normalizer
            ):
                shift = np.ravel(saved_part.get_offset("float64") - part.get_offset("float64"))
                mean = encoder.normalizer.mean.view(-1, len(shift))
                mean += torch.from_numpy(shift).to(mean)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: PlanningModule, batches: Sequence[Batch], _: int
    ) -> None:
        """Before the first update, rescale the bins if rewards have another scale or offset."""
        if trainer.global_step > 0:
            return
        for index, learner in enumerate(pl_module.learners.values()):
            batch = batches[index]
            value_support = learner.network.value_support
            prefix_support = getattr(learner.network, "prefix_support", None)
            if not isinstance(prefix_support, SinhTwoHot):
                continue
            if not _has_different_reward_scale(batch, prefix_support):
                continue
            assert isinstance(value_support, SinhTwoHot)
            old_baseline_return = value_support.baseline_return
            above, below = prefix_support.target_range
            skew = ((below - above) / (below + above)).nan_to_num()
            prefix_support.rescale_bins(batch, skew)
            ratio = value_support.rescale_bins(batch, skew)
            shift = value_support.baseline_return - old_baseline_return * ratio
            pl_module.loop.rescale_values(index, batch, ratio.item(), shift.item())


def _has_different_reward_scale(batch: Batch, support: SinhTwoHot) -> bool:
    """Return whether all rewards are far below the trained range, or most nonzero ones far above.

    The test is this strict because a better or worse policy changes the rewards too.
    """
    magnitudes = (batch.reward[:, 0] - support.baseline).abs()
    nonzero_count = (magnitudes > 0).sum()
    outlier_count = (magnitudes > RESCALE_THRESHOLD * support.target_range.max()).sum()
    gathered = all_gather_stack(magnitudes.max(), (2 * outlier_count - nonzero_count).float())
    min_magnitude = support.bin_scale / BIN_SCALE_FRACTION / RESCALE_THRESHOLD
    is_too_small = 0 < gathered[:, 0].max() < min_magnitude
    is_too_large = gathered[:, 1].sum() > 0
    return bool(support.bin_scale > 0 and (is_too_small or is_too_large))
