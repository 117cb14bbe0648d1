# mypy: disable-error-code="override"
"""Stops a run on a signal: after a save if it still makes progress, and without if it hangs."""

import math
import multiprocessing
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple, NoReturn

from pytorch_lightning import Callback, Trainer

from lzapp.callbacks import slurm
from lzapp.datamodules.envs.env_worker import JOB_SIGNALS
from lzapp.kernels.execution.workers import awaited_worker_ids
from lzapp.lightning_modules.validation import AgentModule

VALIDATION_GRACE_SECONDS = 5.0  # for which a validation may continue after a signal
HANG_TIMEOUT = 20.0  # seconds in one call after a signal, beyond which the run counts as hung
REPEATED_SIGNAL_HANG_TIMEOUT = 3.0  # the same, after a second signal
SIGNAL_DEBOUNCE_SECONDS = 0.5  # within which shells and launchers repeat a signal by themselves
UNWIND_TIMEOUT = 5.0  # seconds for an exception to unwind a hung call, before the process exits
INTERRUPTED_KEY = "validation_interrupted"  # in a checkpoint


def has_interrupted_validation(checkpoint: Mapping[str, Any]) -> bool:
    """Return whether a signal interrupted the validation after which `checkpoint` was saved."""
    return bool(checkpoint.get(INTERRUPTED_KEY))


def validate_before_training(trainer: Trainer) -> None:
    """Make the next `trainer.fit` validate once after `on_train_start`, before any update.

    Lightning resumes after the validation that a checkpoint was saved in, and calls no hook at
    all once `max_steps` is reached.
    """
    fit_loop = trainer.fit_loop
    epoch_loop = fit_loop.epoch_loop
    on_run_start = fit_loop.on_run_start
    max_steps = epoch_loop.max_steps

    def start_and_validate() -> None:
        epoch_loop.max_steps = max_steps
        on_run_start()
        trainer.validating = True
        epoch_loop.val_loop.restarting = False
        epoch_loop.val_loop.run()
        trainer.training = True

    fit_loop.on_run_start = start_and_validate  # type: ignore[method-assign]
    epoch_loop.max_steps = -1


class SignalExit(SystemExit):
    """Ends a run with status 128 + `number`. `was_saved` tells whether it was saved first."""

    def __init__(self, number: int, was_saved: bool) -> None:
        super().__init__(128 + number)
        self.signal_name = signal.Signals(number).name
        self.was_saved = was_saved


class SignalHandler(Callback):
    """Defers a signal until a checkpoint is saved, and aborts the run if it hangs before that.

    It replaces Lightning's handlers, which save nothing or half a step, and can deadlock under DDP.

    Args:
        is_checkpointing: Whether the run saves checkpoints. If not, a signal ends it at once.
        interrupt_ends_process: Whether SIGINT may end the process of a hung run. False keeps a
            notebook's kernel alive.

    Attributes:
        received_signal: The number of the first signal, or 0.
        is_writing: Pauses the watchdog during slow calls to the disk or the scheduler.
    """

    def __init__(self, is_checkpointing: bool, interrupt_ends_process: bool) -> None:
        self.is_checkpointing = is_checkpointing
        self.interrupt_ends_process = interrupt_ends_process
        self.received_signal = 0
        self.is_writing = False
        self._received_at = math.inf
        self._is_hung = False
        self._validation_interrupted = False
        self._previous_handlers: dict[int, Any] = {}

    @contextmanager
    def install_handlers(self, trainer: Trainer) -> Iterator[None]:
        """Handle `JOB_SIGNALS` and run the watchdog in this context, if on the main thread."""
        self._requeue_signal = slurm.get_requeue_signal(trainer)
        self._is_global_zero = trainer.is_global_zero
        trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        numbers = {getattr(signal, name, None) for name in JOB_SIGNALS} | {self._requeue_signal}
        self._previous_handlers = {number: signal.getsignal(number) for number in numbers if number}
        if self._previous_handlers.get(getattr(signal, "SIGHUP", 0)) == signal.SIG_IGN:
            del self._previous_handlers[signal.SIGHUP]  # under nohup it stays ignored
        # Python runs no handler while C code hangs, but it writes to the wakeup socket at once.
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        previous_wakeup_fd = signal.set_wakeup_fd(writer.fileno())
        watchdog = threading.Thread(target=self._run_watchdog, args=[reader], daemon=True)
        watchdog.start()
        _active_handlers.append(self)
        try:
            for number in self._previous_handlers:
                signal.signal(number, self._handle_signal)
            yield
        finally:
            _active_handlers.remove(self)
            signal.set_wakeup_fd(previous_wakeup_fd)
            for number, handler in self._previous_handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
            writer.shutdown(socket.SHUT_WR)
            watchdog.join()
            reader.close()
            writer.close()

    def on_validation_start(self, trainer: Trainer, pl_module: AgentModule) -> None:
        """Make the evaluator stop `VALIDATION_GRACE_SECONDS` after a signal."""
        pl_module.data.evaluator.should_stop = self._interrupt_validation_if_overdue

    def _interrupt_validation_if_overdue(self) -> bool:
        deadline = self._received_at + VALIDATION_GRACE_SECONDS
        self._validation_interrupted = time.monotonic() > deadline
        return self._validation_interrupted

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: AgentModule, checkpoint: dict[str, Any]
    ) -> None:
        """Record whether any rank's validation was interrupted, so that a resume repeats it."""
        flags = pl_module.data.rank_info.all_gather(self._validation_interrupted)
        checkpoint[INTERRUPTED_KEY] = any(flags)

    def _handle_signal(self, number: int, _frame: FrameType | None) -> None:
        is_repeated = time.monotonic() > self._received_at + SIGNAL_DEBOUNCE_SECONDS
        is_second_interrupt = is_repeated and self.received_signal == number == signal.SIGINT
        if self._is_hung or not self.is_checkpointing or is_second_interrupt:
            raise SignalExit(number, was_saved=False)
        if not self.received_signal:
            self.received_signal = number
            self._received_at = time.monotonic()

    def exit_after_save(self, trainer: Trainer, number: int) -> NoReturn:
        """Requeue the job if `number` requests it, and raise SignalExit. Call on all ranks."""
        self.is_writing = True
        self._requeue_job(number)
        if number == self._requeue_signal:
            trainer.strategy.barrier()  # a rank that exits early may end the whole job
        self.is_writing = False
        self._requeue_signal = None
        raise SignalExit(number, was_saved=True)

    def _requeue_job(self, number: int) -> None:
        if self._is_global_zero and number == self._requeue_signal:
            slurm.requeue_job()

    def _run_watchdog(self, reader: socket.socket) -> None:
        """Read signal numbers until `reader` closes. After the first, abort if a call hangs."""
        first_signal = 0
        first_signal_time = last_progress_time = math.inf
        timeout = HANG_TIMEOUT
        last_call = None
        while True:
            if select.select([reader], [], [], 0.1 if first_signal else None)[0]:
                message = reader.recv(1)
                if not message:
                    return
                if message[0] in self._previous_handlers:
                    if not first_signal:
                        first_signal = message[0]
                        first_signal_time = time.monotonic()
                    elif time.monotonic() > first_signal_time + SIGNAL_DEBOUNCE_SECONDS:
                        timeout = REPEATED_SIGNAL_HANG_TIMEOUT
            if not first_signal:
                continue
            call = _get_current_call()
            if call != last_call or self.is_writing:
                last_call = call
                last_progress_time = time.monotonic()
            elif call and time.monotonic() > last_progress_time + timeout:
                self._abort_hung_run(first_signal, reader)
                return

    def _abort_hung_run(self, number: int, reader: socket.socket) -> None:
        """Raise SignalExit in the main thread, and end the process if that does not unwind it."""
        frame = _get_innermost_frame()
        location = f"{frame.f_code.co_qualname} ({frame.f_code.co_filename}:{frame.f_lineno})"
        print(
            f"lzapp: The run hangs in {location}, so it stops without saving. Its last checkpoint "
            "stays as it was.",
            file=sys.stderr,
            flush=True,
        )
        self._is_hung = True
        self._requeue_job(number)
        if hasattr(signal, "pthread_kill"):  # this also interrupts a sleep or a read
            signal.pthread_kill(threading.main_thread().ident or 0, number)
        if number != signal.SIGINT or self.interrupt_ends_process:
            reader.settimeout(UNWIND_TIMEOUT)
        try:
            while reader.recv(1):
                pass
        except TimeoutError:
            for worker in multiprocessing.active_children():
                worker.kill()
            os._exit(128 + number)


class _CallSite(NamedTuple):
    caller: FrameType  # lzapp's innermost frame
    instruction: int
    callee: FrameType | None  # None for a C function


def _get_innermost_frame() -> FrameType:
    """Return the current frame of the main thread, or of the worker that it is waiting for."""
    frames = sys._current_frames()
    awaited_ids = dict(awaited_worker_ids)
    thread_id = threading.main_thread().ident or 0
    while awaited_ids.get(thread_id) in frames:
        thread_id = awaited_ids.pop(thread_id)
    return frames[thread_id]


def _get_current_call() -> _CallSite | None:
    """Return a value that is constant while the main thread waits for one call out of lzapp."""
    frame: FrameType | None = _get_innermost_frame()
    callee = None
    while frame and not frame.f_globals.get("__name__", "").startswith("lzapp."):
        frame, callee = frame.f_back, frame
    return _CallSite(frame, frame.f_lasti, callee) if frame else None


def _restore_handlers_in_child() -> None:
    """Let SIGTERM terminate a process that an environment forks, without stopping the run."""
    while _active_handlers:
        handler = _active_handlers.pop()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, handler._previous_handlers[signal.SIGTERM] or signal.SIG_DFL)


_active_handlers: list[SignalHandler] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_handlers_in_child)
