"""Creates one optimiser for a team, with a parameter group for each learner."""

from collections.abc import Sequence
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch import nn

from lzapp.errors import require
from lzapp.lightning_modules.learner import Learner
from lzapp.lightning_modules.trainer_checks import AUTOCAST_DTYPES


def create_optimizer(
    learners: Sequence[Learner], added_parameters: Sequence[nn.Parameter], trainer: Trainer
) -> torch.optim.Optimizer:
    """Return SGD or AdamW, with a subclass's `added_parameters` in the first learner's group.

    Raises:
        LzappError: The learners differ in `model.optimizer.name`.
    """
    groups = [{"params": list(learner.parameters())} for learner in learners]
    groups[0]["params"] += added_parameters
    if _uses_sgd(learners):
        return torch.optim.SGD(groups, momentum=0.9, **_get_kernel_options(trainer))
    return torch.optim.AdamW(groups, **_get_kernel_options(trainer))


def adapt_saved_groups(
    groups: Sequence[dict[str, Any]], learners: Sequence[Learner], trainer: Trainer
) -> None:
    """Set the kernel options of a checkpoint's `groups` for `trainer`'s precision, in place.

    Raises:
        LzappError: The checkpoint has another `model.optimizer.name`.
    """
    for group in groups:
        require(
            ("momentum" in group) == _uses_sgd(learners),
            "model.optimizer.name cannot change when a run resumes.",
        )
        group |= _get_kernel_options(trainer)


def _uses_sgd(learners: Sequence[Learner]) -> bool:
    names = {learner.settings.optimizer.name for learner in learners}
    require(len(names) == 1, "The members of a team must share model.optimizer.name.")
    return names == {"sgd"}


def _get_kernel_options(trainer: Trainer) -> dict[str, Any]:
    """Return the optimiser's `fused` and `foreach` arguments.

    A fused step unscales float16 gradients itself, too late for clipping. Lightning therefore
    rejects `gradient_clip_val` with a fused optimiser in any mixed precision.
    """
    trainer_clips_mixed = trainer.gradient_clip_val and trainer.precision in AUTOCAST_DTYPES
    fused = trainer.precision != "16-mixed" and not trainer_clips_mixed
    foreach = not fused and trainer.strategy.root_device.type != "mps"
    return {"fused": fused, "foreach": foreach or None}
