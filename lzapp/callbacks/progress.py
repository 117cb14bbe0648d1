# mypy: disable-error-code="override"
"""The console output of a run: a summary of its settings, live progress and the score table."""

import statistics
import threading
import time
from contextlib import ExitStack
from datetime import timedelta
from typing import NamedTuple

from numba.core import event
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ProgressBar
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar as RichBar
from rich.table import Table

from lzapp.callbacks.notebook import NotebookPanel, is_notebook
from lzapp.callbacks.run_directory import RunDirectory
from lzapp.datamodules.evaluation import Scores, compute_standard_error, format_number
from lzapp.lightning_modules.module import PlanningModule
from lzapp.lightning_modules.update_step import describe_update_backend

# It prints plain text in a notebook too, where rich would create one output for each line.
console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True, force_jupyter=False)
STALL_SECONDS = 15.0  # without a step or an update, after which no remaining time is estimated
UNTIMED_UPDATES = 5  # the first updates include compilation, so the estimate excludes them


def create_score_table(scores: Scores) -> Table:
    """Return a table with one row of summary statistics for each metric."""
    table = Table("metric", "mean", "standard error", "lowest", "highest", "count")
    for name, values in scores.items():
        error = compute_standard_error(values)
        cells = (statistics.fmean(values), error, min(values), max(values), len(values))
        table.add_row(f"val/{name}", *map(format_number, cells))
    return table


def describe_run(
    trainer: Trainer, module: PlanningModule, run_directory: RunDirectory
) -> dict[str, str]:
    """Return the lines that summarise a run before it starts, by their labels."""
    data = module.data
    loop = module.loop
    settings = data.settings
    data_config = run_directory.config["data"]
    lines = {"environment": f"{data_config['env'] or 'none'}: {data.env_factory.spaces}"}
    if data.dataset:
        reader = data.dataset.reader
        lines["dataset"] = (
            f"{reader.name}: {reader.step_count:,} steps in {reader.episode_count:,} episodes"
        )
    if data_config["teacher"]:
        lines["teacher"] = data_config["teacher"]
    if data.init_from:
        lines["weights"] = data.init_from
    for name, learner in module.learners.items():
        search = learner.settings.search
        weight_count = sum(weight.numel() for weight in learner.parameters())
        lines[name] = (
            f"{learner.settings.algorithm}, {weight_count:,} weights, {search.rule} search with "
            f"{search.simulations} simulations, discount {search.discount}"
        )

    budget = f"{len(loop):,} updates of {settings.batch_size} samples"
    if settings.env_steps:
        budget = f"{settings.env_steps:,} steps in {settings.envs} environments, {budget}"
    replay = loop.main_replay
    capacity = settings.capacity if settings.env_steps else len(replay.storage.insert_step)
    megabytes = replay.nbytes * trainer.world_size / 1e6
    device_type = replay.storage.device.type

    validation = f"{settings.val_episodes} episodes"
    limit = data.env_factory.get_episode_limit(False)
    if not settings.env:
        validation = (
            "none: without data.env the run cannot validate, and best.ckpt is its last weights"
        )
    elif limit.is_user_limit:
        validation += f" of at most {limit.max_steps:,} steps"
    return lines | {
        "budget": budget,
        "replay": f"{capacity:,} steps, {megabytes:,.0f} MB when full, on {device_type}",
        "validation": validation,
        "device": f"{trainer.world_size} x {module.device.type}",
        "seed": str(data.seed),
        "run folder": str(run_directory.path),
    }


def describe_backends(module: PlanningModule) -> list[str]:
    """Return one line for the search back end, and one for the update's, of each learner."""
    lines = []
    for name, learner in module.learners.items():
        prefix = f"{name}: " if len(module.learners) > 1 else ""
        update_backend = describe_update_backend(learner, module.compiled_update)
        lines.append(f"{'search':<12} {prefix}{learner.actor.describe_backend()}")
        lines.append(f"{'update':<12} {prefix}{update_backend}")
    return lines


class _ProgressSample(NamedTuple):
    timestamp: float
    env_steps: int
    update_count: int


class _CompilationListener(event.Listener):
    """Reports the first of lzapp's kernels that Numba compiles. A cache hit raises no event."""

    def __init__(self) -> None:
        self.depth = 0  # of nested compilations, which Numba's lock confines to one thread
        self.end_time = 0.0
        self._has_reported = False

    def on_start(self, compilation: event.Event) -> None:
        self.depth += 1
        if not self._has_reported and compilation.data["dispatcher"].__module__.startswith("lzapp"):
            self._has_reported = True
            console.print(f"{'compiling':<12} kernels for this machine; later runs will reuse them")

    def on_end(self, compilation: event.Event) -> None:
        self.depth -= 1
        self.end_time = time.monotonic()


class ProgressCallback(ProgressBar):
    """Shows a live panel in a terminal or notebook, and periodic lines anywhere else.

    A background thread renders it, so it advances during the warm-up and costs an update nothing.
    """

    def __init__(self, run_directory: RunDirectory) -> None:
        super().__init__()
        self.run_directory = run_directory
        self.is_enabled = True
        self.latest_metrics: dict[str, float] = {}
        self._live: Live | None = None
        self._notebook: NotebookPanel | None = None
        self._has_printed_backends = False
        self._timing_start: _ProgressSample | None = None  # the update rate is measured from here
        self._stop_event = threading.Event()
        self._print_thread: threading.Thread | None = None
        self._compilation = _CompilationListener()
        self._exit_stack = ExitStack()

    def setup(self, trainer: Trainer, pl_module: PlanningModule, stage: str) -> None:
        """Start listening for compilations, on rank 0."""
        super().setup(trainer, pl_module, stage)
        if self.is_enabled:
            listening = event.install_listener("numba:compile", self._compilation)
            self._exit_stack.enter_context(listening)

    def teardown(self, *_: object, **__: object) -> None:
        """Stop listening for compilations."""
        self._exit_stack.close()

    def disable(self) -> None:
        """Turn the output off, as Lightning does on all ranks but 0."""
        self.is_enabled = False

    def enable(self) -> None:
        """Turn the output on."""
        self.is_enabled = True

    def print(self, *arguments: object, **options: object) -> None:
        """Print above the live panel."""
        console.print(*arguments)

    def on_train_start(self, trainer: Trainer, pl_module: PlanningModule) -> None:
        """Print the run's summary, and start the display."""
        if not self.is_enabled:
            return
        for label, text in describe_run(trainer, pl_module, self.run_directory).items():
            console.print(f"{label:<12} {text}")
        self.loop = pl_module.loop
        self._run_start = self._last_progress = self._sample_progress()
        if is_notebook():
            self._notebook = NotebookPanel()
        elif console.is_terminal:
            self._live = Live(
                console=console, get_renderable=self._render_panel, refresh_per_second=4
            )
            self._live.start()
            return
        self._show_progress()
        self._print_thread = threading.Thread(target=self._print_periodically, daemon=True)
        self._print_thread.start()

    def on_train_batch_start(self, trainer: Trainer, *_: object) -> None:
        """Start timing after the first updates, and refresh the metrics at the logging interval."""
        if (
            self.is_enabled
            and not self._timing_start
            and self.loop.update_count >= self._run_start.update_count + UNTIMED_UPDATES
        ):
            self._timing_start = self._sample_progress()
        if trainer.global_step % (trainer.log_every_n_steps or 50) == 0:  # type: ignore[attr-defined]
            self._read_metrics(trainer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: PlanningModule, *_: object) -> None:
        """Print the back ends after the second update, since the first is never compiled."""
        if not self.is_enabled:
            return
        second_update = min(self._run_start.update_count + 2, len(self.loop))
        if self.loop.update_count >= second_update and not self._has_printed_backends:
            self._has_printed_backends = True
            console.print("\n".join(describe_backends(pl_module)))

    def on_validation_end(self, trainer: Trainer, *_: object) -> None:
        """Refresh the metrics."""
        self._read_metrics(trainer)

    def on_train_end(self, *_: object) -> None:
        """Stop the display, leaving the final progress visible. Only the first call acts."""
        if self._stop_event.is_set():
            return
        self._stop_event.set()
        if self._live:
            self._live.stop()
        elif self._print_thread:
            self._print_thread.join()
            self._show_progress()

    def on_exception(self, *_: object) -> None:
        """Stop the display and the listener."""
        self.teardown()
        self.on_train_end()

    def _read_metrics(self, trainer: Trainer) -> None:
        self.latest_metrics = {
            name: float(value) for name, value in trainer.callback_metrics.items()
        }

    def _sample_progress(self) -> _ProgressSample:
        return _ProgressSample(time.monotonic(), self.loop.env_steps, self.loop.update_count)

    def _get_print_interval(self) -> float:
        if self._notebook:
            return 0.5
        return min(max((time.monotonic() - self._run_start.timestamp) / 10, 5), 120)

    def _print_periodically(self) -> None:
        while not self._stop_event.wait(self._get_print_interval()):
            self._show_progress()

    def _show_progress(self) -> None:
        if self._notebook:
            self._notebook.show_progress(self._get_completed_fraction(), self._format_panel_rows())
        else:
            console.print(self._format_line())

    def _get_completed_fraction(self) -> float:
        total_steps = self.loop.settings.env_steps
        return self.loop.env_steps / total_steps if total_steps else self.loop.progress

    def _format_remaining_time(self, now: _ProgressSample, total_updates: int) -> str:
        if now[1:] != self._last_progress[1:]:  # either counter has advanced
            self._last_progress = now
        if self._compilation.depth:
            return "compiling"
        last_activity = max(self._last_progress.timestamp, self._compilation.end_time)
        stalled_seconds = now.timestamp - last_activity
        if stalled_seconds > STALL_SECONDS:
            activity = "validating" if self.trainer.validating else "no progress"
            return f"{activity} for {timedelta(seconds=round(stalled_seconds))}"
        start = self._timing_start
        if not start or now.update_count <= start.update_count:
            return "? left"
        update_seconds = (now.timestamp - start.timestamp) / (now.update_count - start.update_count)
        remaining_seconds = update_seconds * (total_updates - now.update_count)
        return f"{timedelta(seconds=round(remaining_seconds))} left"

    def _format_statistics(self) -> tuple[list[str], list[str], list[str]]:
        """Return the fields that show the counters, the returns and the losses."""
        now = self._sample_progress()
        total_updates = len(self.loop)
        if self.trainer.max_steps > 0:
            total_updates = min(total_updates, self.trainer.max_steps)
        updates = "filling replay"
        if now.update_count:
            updates = f"updates {now.update_count:,}/{total_updates:,}"
        counters = [updates]
        if total_steps := self.loop.settings.env_steps:
            elapsed_seconds = max(now.timestamp - self._run_start.timestamp, 1e-9)
            rate = (now.env_steps - self._run_start.env_steps) / elapsed_seconds
            counters = [f"steps {now.env_steps:,}/{total_steps:,}", updates, f"{rate:,.0f} steps/s"]
        counters.append(self._format_remaining_time(now, total_updates))

        metrics = self.latest_metrics
        names = ["train/return", "val/return", "val/good_moves", "arena/elo"]
        if self.loop.is_two_player:  # the return of self-play does not measure strength
            names.remove("train/return")
        returns = [f"{name} {format_number(metrics[name])}" for name in names if name in metrics]
        losses = [f"{name} {metrics[name]:.3f}" for name in metrics if name.startswith("loss/")]
        return counters, returns, losses

    def _format_line(self) -> str:
        return "  ".join(field for fields in self._format_statistics() for field in fields)

    def _format_panel_rows(self) -> list[str]:
        return ["   ".join(fields) for fields in self._format_statistics()]

    def _render_panel(self) -> RenderableType:
        counters, returns, losses = self._format_panel_rows()
        bar = RichBar(1, self._get_completed_fraction(), width=72)
        return Group("", bar, "", counters, console.render_str(returns, style="bold"), losses)
