"""Detects hooks and plugins that run between the stages of an update, or between updates."""

from typing import Any

from pytorch_lightning import Callback, LightningModule
from pytorch_lightning.plugins import MixedPrecision, Precision
from pytorch_lightning.profilers import PassThroughProfiler
from pytorch_lightning.strategies import SingleDeviceStrategy

from lzapp.datamodules.datamodule import SelfPlayDataModule
from lzapp.datamodules.distributed import is_distributed

INTERMEDIATE_HOOKS = (
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
)
BATCH_HOOKS = ("on_train_batch_start", "on_train_batch_end")
TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
STEP_METHODS = (
    "configure_optimizers",
    "create_loop",
    "training_step",
    "optimizer_zero_grad",
    "backward",
    "configure_gradient_clipping",
    "optimizer_step",
)


def has_step_hooks(module: LightningModule, base: type[LightningModule]) -> bool:
    """Return whether a strategy, plugin, callback or override runs between an update's stages.

    Args:
        module: A module that is attached to a Trainer.
        base: The class whose hooks the compiled update is equivalent to.
    """
    trainer = module.trainer
    is_plain_trainer = (
        type(trainer.strategy) is SingleDeviceStrategy
        and trainer.strategy.root_device.type in ("cpu", "cuda")
        and type(trainer.precision_plugin) in (Precision, MixedPrecision)
        and trainer.scaler is None
        and not (trainer.gradient_clip_val or is_distributed())
    )
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    return (
        not is_plain_trainer
        or any(_overrides_any(callback, Callback, INTERMEDIATE_HOOKS) for callback in callbacks)
        or _overrides_any(module, base, INTERMEDIATE_HOOKS + STEP_METHODS)
    )


def has_batch_hooks(module: LightningModule, base: type[LightningModule]) -> bool:
    """Return whether code outside lzapp may observe each batch. See `has_step_hooks`."""
    trainer: Any = module.trainer
    callbacks = [x for x in trainer.callbacks if not type(x).__module__.startswith("lzapp.")]
    return (
        type(trainer.profiler) is not PassThroughProfiler
        or any(_overrides_any(callback, Callback, BATCH_HOOKS) for callback in callbacks)
        or _overrides_any(module, base, BATCH_HOOKS + TRANSFER_HOOKS)
        or type(trainer.datamodule) is not SelfPlayDataModule
    )


def _overrides_any(instance: object, base: type, names: tuple[str, ...]) -> bool:
    return any(
        getattr(getattr(instance, name), "__func__", None) is not getattr(base, name)
        for name in names
    )
