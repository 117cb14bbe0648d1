"""Rejects unsupported Trainer options and callbacks, and names their alternatives."""

from collections.abc import Iterator
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer, callbacks, strategies

from lzapp.errors import LzappError

AUTOCAST_DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}

_REPLAY_SIDE_EFFECT_REASON = (
    "the updates that it tries or skips would stay in replay and in the schedules"
)
UNSUPPORTED_CALLBACKS: dict[type[Callback], str] = {
    callbacks.BaseFinetuning: "the networks are built after it looks for layers to freeze",
    callbacks.BasePredictionWriter: "there is no predict loop; use lzapp.load",
    callbacks.BatchSizeFinder: "set data.batch_size",
    callbacks.GradientAccumulationScheduler: "each batch is one update; raise data.batch_size",
    callbacks.LearningRateFinder: _REPLAY_SIDE_EFFECT_REASON,
    callbacks.ModelPruning: "self-play searches with copies of the weights that it would not reach",
    callbacks.OnExceptionCheckpoint: "it saves half an update, and later runs resume from that",
    callbacks.SpikeDetection: _REPLAY_SIDE_EFFECT_REASON,
    callbacks.StochasticWeightAveraging: "set model.optimizer.averaged",
    callbacks.ThroughputMonitor: "speed/env_steps and speed/updates are logged already",
    callbacks.WeightAveraging: "set model.optimizer.averaged",
}


def require_supported_trainer(trainer: Trainer) -> None:
    """Raise an LzappError for the first option or callback of `trainer` that is unsupported."""
    for option, reason in _find_unsupported_options(trainer):
        raise LzappError(f"{option} is not supported: {reason}.")


def allow_unused_parameters(trainer: Trainer) -> None:
    """Stop DDP from waiting for every gradient: a user's component may not use a parameter."""
    if isinstance(trainer.strategy, strategies.DDPStrategy):
        trainer.strategy._ddp_kwargs.setdefault("find_unused_parameters", True)


def _find_unsupported_options(trainer: Any) -> Iterator[tuple[str, str]]:
    """Yield (option, reason) pairs. `Trainer` does not declare most of these attributes."""
    for callback in trainer.callbacks:
        for callback_class, reason in UNSUPPORTED_CALLBACKS.items():
            if isinstance(callback, callback_class):
                yield f"The callback {type(callback).__name__}", reason
    strategy = trainer.strategy
    if strategy.root_device.type not in ("cpu", "cuda", "mps"):
        yield "This trainer.accelerator", "use cpu, cuda or mps"
    # Ranks that are spawned or forked would build the networks outside the caller's process.
    is_plain_ddp = (
        isinstance(strategy, strategies.DDPStrategy) and strategy._start_method == "popen"
    )
    is_sharded = isinstance(strategy, strategies.DeepSpeedStrategy)
    if is_sharded or not (is_plain_ddp or isinstance(strategy, strategies.SingleDeviceStrategy)):
        yield "This trainer.strategy", "use auto or ddp"
    is_timed = not hasattr(trainer, "val_check_interval")  # Lightning sets it only for a count
    if is_timed and trainer.world_size > 1:
        yield "A time as trainer.val_check_interval", "the ranks' clocks differ; give updates"
    if getattr(strategy, "_layer_sync", None):
        yield "trainer.sync_batchnorm", "the ranks share the statistics of rank 0"

    one_epoch_reason = "a run is one epoch, which trainer.max_steps and max_time cut short"
    batch_limit = trainer.limit_train_batches
    uses_all_batches = isinstance(batch_limit, float) and batch_limit == 1
    rules = {
        "precision": (
            trainer.precision in ("32-true", *AUTOCAST_DTYPES),
            "use 32, bf16-mixed or 16-mixed",
        ),
        "accumulate_grad_batches": (
            trainer.accumulate_grad_batches == 1,
            UNSUPPORTED_CALLBACKS[callbacks.GradientAccumulationScheduler],
        ),
        "overfit_batches": (
            not trainer.overfit_batches,
            "every batch is newly sampled from replay",
        ),
        "limit_train_batches": (uses_all_batches or trainer.fast_dev_run, one_epoch_reason),
        "limit_val_batches": (not 0 < trainer.limit_val_batches < 1, "set data.val_episodes"),
        "min_steps": (not trainer.min_steps, one_epoch_reason),
        "min_epochs": (not trainer.min_epochs, one_epoch_reason),
        "max_epochs": (trainer.max_epochs != 0, one_epoch_reason),
        "max_steps": (trainer.max_steps != 0, "a run makes at least one update"),
        "check_val_every_n_epoch": (
            trainer.check_val_every_n_epoch in (None, 1),
            "a run is one epoch; set data.validations",
        ),
        "val_check_interval": (
            is_timed or trainer.val_check_interval > 0,
            "it counts updates; trainer.limit_val_batches 0 turns validation off",
        ),
        "gradient_clip_val": ((trainer.gradient_clip_val or 0) >= 0, "it is a magnitude"),
        "log_every_n_steps": (trainer.log_every_n_steps >= 0, "it counts updates"),
    }
    for name, (is_supported, reason) in rules.items():
        if not is_supported:
            yield f"trainer.{name} {getattr(trainer, name)}", reason
