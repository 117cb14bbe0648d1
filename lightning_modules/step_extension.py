"""Makes several compiled updates in one Lightning step, where nothing can observe the difference.

Lightning's hooks take as long as a quarter of a small update.
"""

import time
from typing import Any

from lzapp.lightning_modules.training_loop import TrainingLoop
from lzapp.lightning_modules.update_step import CompiledUpdateStep

MAX_STEP_SECONDS = 0.2  # the delay of a signal or a checkpoint; no result depends on it


def extend_step(
    trainer: Any, loop: TrainingLoop, update: CompiledUpdateStep, log_interval: int
) -> set[str]:
    """Make further updates in the current optimiser step, and count each as a batch of `trainer`.

    It stops at an update after which anything is due: logging, validation, the end of the run, or
    the checkpoint of a promotion.

    Returns:
        The names of the learners that the last update promoted.
    """
    epoch_loop = trainer.fit_loop.epoch_loop
    batches = epoch_loop.batch_progress
    optimizer_progress = epoch_loop.automatic_optimization.optim_progress.optimizer
    intervals = log_interval, trainer.val_check_batch or log_interval
    deadline = time.perf_counter() + MAX_STEP_SECONDS
    promoted_names: set[str] = set()
    while not promoted_names and update.can_repeat(loop.progress):
        counts = loop.update_count, batches.total.ready, batches.current.ready
        is_due = any(count % interval == 0 for count in counts for interval in intervals)
        # Lightning must fetch the last batch itself, to know that it is the last.
        is_last = loop.update_count == trainer.max_steps or loop.update_count + 1 >= len(loop)
        if is_due or is_last or trainer.should_stop or time.perf_counter() > deadline:
            break
        loop.compute_loss(loop.get_next_batches(), update.repeat_update)
        promoted_names = loop.finish_update(update.optimizer)
        for progress in (batches, optimizer_progress.step, optimizer_progress.zero_grad):
            progress.increment_by(1)
        epoch_loop._batches_that_stepped += 1
        trainer.fit_loop._data_fetcher.fetched += 1
    return promoted_names
