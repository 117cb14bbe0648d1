# mypy: disable-error-code="override"
"""Decides when a run writes best.ckpt and last.ckpt, and writes them atomically."""

import math
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pytorch_lightning
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins import TorchCheckpointIO

from lzapp.callbacks.model_selection import ModelSelectionCallback, ValidationResult
from lzapp.callbacks.run_directory import RunDirectory
from lzapp.callbacks.signals import SignalHandler
from lzapp.checkpoint_io import LoadedCheckpoint, get_run_id, move_to_backup, write_atomically
from lzapp.configs.checkpoint_files import read_checkpoint
from lzapp.configs.data_settings import TASK_SETTINGS, to_builtin_types
from lzapp.errors import LzappError
from lzapp.lightning_modules.module import PlanningModule

DEFAULT_SAVE_INTERVAL = 60.0  # seconds
MAX_SAVE_TIME_FRACTION = 0.015  # of the run time; slower saves lengthen the default interval
# replay-STEP-WORLD_SIZE-RANK.pt
REPLAY_FILE_PATTERN = re.compile(r"replay-([1-9]\d*)-[1-9]\d*-(0|[1-9]\d*)\.pt(\.tmp)?")


def find_task_changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """Return the dotted names of the `TASK_SETTINGS` that differ between two run configs."""
    return [
        f"data.{key}" for key in TASK_SETTINGS if before["data"].get(key) != after["data"].get(key)
    ]


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes checkpoints atomically, and reads them without executing code.

    Args:
        preloaded: A checkpoint that is already in memory, and is not read a second time.
    """

    def __init__(self, preloaded: LoadedCheckpoint | None) -> None:
        super().__init__()
        self.preloaded = preloaded

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: object = None
    ) -> None:
        """Write `checkpoint`. The file at `path` is replaced only by a complete one."""
        write_atomically(checkpoint, Path(path))

    def load_checkpoint(self, path: str | Path, *_: object, **__: object) -> dict[str, Any]:
        """Return the checkpoint at `path`, without the state of Lightning's Timer."""
        if self.preloaded and self.preloaded.path == Path(path):
            checkpoint = dict(self.preloaded.checkpoint)
        else:
            checkpoint = read_checkpoint(path)
        # With the saved elapsed time, a run that max_time stopped would stop again at once.
        checkpoint.get("callbacks", {}).pop("Timer", None)
        return checkpoint


class CheckpointCallback(Checkpoint):
    """Saves best.ckpt for each new best agent, and last.ckpt periodically and after a signal.

    Args:
        run_directory: The directory to write to.
        signal_handler: Reports a signal, and ends the run once last.ckpt is saved.
        model_selection: Decides which validated agent is the best.
        interval: Seconds between saves of last.ckpt. None or 0 selects an adaptive interval.
    """

    def __init__(
        self,
        run_directory: RunDirectory,
        signal_handler: SignalHandler,
        model_selection: ModelSelectionCallback,
        interval: float | None,
    ) -> None:
        self.run_directory = run_directory
        self.signal_handler = signal_handler
        self.model_selection = model_selection
        self.interval = interval
        # Of best.ckpt: its validation return, or its promotion count in a two-player game.
        self.best_score = -math.inf
        self._next_save_time = 0.0  # a new directory gets last.ckpt after the first update
        self._saved_step = 0  # the global step of last.ckpt
        self._replay_file: str | None = None  # of this rank, while last.ckpt is being written

    def on_train_start(self, trainer: Trainer, pl_module: PlanningModule) -> None:
        """Restore the best score and the selection history of a resumed run."""
        resumed = self.run_directory.resumed_checkpoint
        metadata = self._inherit_best(resumed) if resumed and trainer.is_global_zero else None
        if metadata := trainer.strategy.broadcast(metadata):
            self.best_score = metadata["best_score"]
            self.model_selection.best_history = [
                ValidationResult(*entry) for entry in metadata["best_history"]
            ]
        if self.run_directory.reuses_directory:
            self._saved_step = trainer.global_step
            self._next_save_time = time.monotonic() + (self.interval or DEFAULT_SAVE_INTERVAL)

    def _inherit_best(self, resumed: LoadedCheckpoint) -> dict[str, Any] | None:
        """Return the metadata of the best.ckpt beside `resumed`, if it is in this run's history.

        A branch copies that file into its own directory.
        """
        path = resumed.path.with_name("best.ckpt")
        directory = self.run_directory
        if not path.exists():
            return None
        try:
            best = read_checkpoint(path)
            is_same_task = not find_task_changes(best["lzapp"]["config"], directory.config)
            is_same_run = is_same_task and get_run_id(best) == get_run_id(resumed.checkpoint)
        except LzappError:
            is_same_run = False
        if not is_same_run:
            if directory.reuses_directory:
                move_to_backup(path, "is damaged or not this run's")
            return None
        if not directory.reuses_directory:
            if best["global_step"] > resumed.checkpoint["global_step"]:
                return None
            best["lzapp"]["run"] = directory.run_id
            write_atomically(best, directory.path / path.name)
        return best["lzapp"]

    def on_train_batch_end(self, trainer: Trainer, pl_module: PlanningModule, *_: object) -> None:
        """Save best.ckpt after a promotion, and last.ckpt if it is due."""
        if pl_module.promotion_count and pl_module.promotion_count != self.best_score:
            self._save_best(trainer, pl_module, pl_module.promotion_count)
        # A run resumed from here would skip a validation that comes next, so save after that.
        interval = trainer.val_check_batch
        step = trainer.global_step
        is_validation_due = step >= len(pl_module.loop) or (interval and step % interval == 0)
        if not (trainer.enable_validation and is_validation_due):
            self._save_last_if_due(trainer, pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: PlanningModule) -> None:
        """Save best.ckpt if the validated agent is the best, and last.ckpt if it is due."""
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        latest = self.model_selection.latest_result
        if pl_module.spaces.players == 2:
            # The arena selects each member's best weights, once it has promoted that member.
            has_new_promotion = pl_module.promotion_count != self.best_score
            if has_new_promotion or len(pl_module.promoted_members) < len(pl_module.learners):
                self._save_best(trainer, pl_module, pl_module.promotion_count)
        elif latest and latest is self.model_selection.best_history[-1]:
            self._save_best(trainer, pl_module, float(trainer.callback_metrics["val/return"]))
        self._save_last_if_due(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: PlanningModule) -> None:
        """Save last.ckpt, and best.ckpt too if no agent has been scored."""
        if self.best_score == -math.inf:
            self._save_best(trainer, pl_module, self.best_score)
        self._save_last(trainer, pl_module)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: PlanningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Record the replay files' names in last.ckpt. Other checkpoints embed their replay."""
        if self._replay_file:
            pl_module.data.attach_replay(checkpoint, self._replay_file)

    def _save_best(self, trainer: Trainer, module: PlanningModule, score: float) -> None:
        self.best_score = module.best_score = score
        checkpoint: dict[str, Any] = {
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "pytorch-lightning_version": pytorch_lightning.__version__,
            "state_dict": module.get_best_weights(),
        }
        module.on_save_checkpoint(checkpoint)
        checkpoint["lzapp"]["best_history"] = to_builtin_types(self.model_selection.best_history)
        trainer.strategy.save_checkpoint(checkpoint, self.run_directory.path / "best.ckpt")

    def _save_last_if_due(self, trainer: Trainer, module: PlanningModule) -> None:
        """Save if the interval has elapsed on any rank; save and exit if any has got a signal."""
        signal_number = self.signal_handler.received_signal
        is_due = time.monotonic() >= self._next_save_time
        if trainer.world_size > 1:
            flags = torch.tensor([signal_number, is_due], device=module.device)
            torch.distributed.all_reduce(flags, torch.distributed.ReduceOp.MAX)
            signal_number, is_due = flags.tolist()
        if is_due or signal_number:
            self._save_last(trainer, module)
        if signal_number:
            self.signal_handler.exit_after_save(trainer, signal_number)

    def _save_last(self, trainer: Trainer, module: PlanningModule) -> None:
        """Write replay to new files first, so the old last.ckpt is valid until it is replaced."""
        start_time = time.monotonic()
        directory = self.run_directory.path
        prefix = f"replay-{trainer.global_step}-{trainer.world_size}-"
        module.require_finite()
        module.data.settle()  # may hang, so it precedes `is_writing`, which pauses the watchdog
        self._replay_file = f"{prefix}{trainer.global_rank}.pt"
        self.signal_handler.is_writing = True
        try:
            write_atomically(module.data.get_shard(), directory / self._replay_file)
            trainer.save_checkpoint(directory / "last.ckpt", weights_only=False)
        finally:
            self._replay_file = None
            self.signal_handler.is_writing = False
        self.run_directory.write_config(trainer)
        if trainer.is_global_zero:
            self._remove_superseded_replay(trainer.global_step, prefix)
        self._saved_step = trainer.global_step
        now = time.monotonic()
        adaptive_interval = max(DEFAULT_SAVE_INTERVAL, (now - start_time) / MAX_SAVE_TIME_FRACTION)
        self._next_save_time = now + (self.interval or adaptive_interval)

    def _remove_superseded_replay(self, step: int, current_prefix: str) -> None:
        """Delete the replay files of the replaced last.ckpt, and of interrupted saves since."""
        for path in list(self.run_directory.path.iterdir()):
            match = REPLAY_FILE_PATTERN.fullmatch(path.name)
            is_in_range = match and self._saved_step <= int(match[1]) <= step
            if is_in_range and current_prefix not in path.name:
                path.unlink()
