"""Background worker threads of the training loop, and the division of cores among them."""

import os
import queue
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from lzapp.kernels.execution.threads import disable_thread_parallelism

Job = tuple[Future[Any], Callable[[], Any]]
# Seconds that `close` waits while such an exception unwinds, since a hung thread cannot be killed.
JOIN_TIMEOUTS = {SystemExit: 1.5, KeyboardInterrupt: 20.0}

# Maps the id of a blocked thread to the id of the worker thread that it is waiting for.
awaited_worker_ids: dict[int, int] = {}
_pending_jobs: set[Future[Any]] = set()  # the unfinished non-blocking jobs of all workers


class ThreadBudget(NamedTuple):
    """The number of threads that each kind of work may use."""

    total: int  # for acting, whose batches are seldom large enough to split
    learning: int
    reanalysis: int

    @classmethod
    def from_available_cores(cls) -> "ThreadBudget":
        """Divide PyTorch's threads, at most the process's CPU affinity, between the workers."""
        total = torch.get_num_threads()
        if hasattr(os, "sched_getaffinity"):
            total = min(total, len(os.sched_getaffinity(0)))
        return cls(total, max(total // 2, 1), max((total + 1) // 2, 1))


def has_pending_jobs() -> bool:
    """Return whether a worker may be running concurrently with the learner."""
    return bool(_pending_jobs)


def create_completed_future[Result](result: Result) -> Future[Result]:
    """Return a future that already holds `result`."""
    future: Future[Result] = Future()
    future.set_result(result)
    return future


class Worker:
    """Runs jobs in submission order: on a daemon thread if `threaded`, otherwise on the caller's.

    After a job has failed on the thread, all later ones fail with its exception. The thread ends
    with the process, with `close`, or when the Worker is garbage-collected.

    A `ThreadPoolExecutor` cannot replace the thread: the interpreter joins an executor's threads
    at exit, so an environment call that hangs would keep the process alive.
    """

    def __init__(self, name: str, threaded: bool) -> None:
        self.thread: threading.Thread | None = None
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._submitted_jobs: list[Future[Any]] = []  # oldest first; ends with the latest job
        if threaded:
            self.thread = threading.Thread(
                target=_run_jobs, name=f"lzapp-{name}", args=(self._jobs,), daemon=True
            )
            self.thread.start()
            self._finalizer = weakref.finalize(self, self._jobs.put, None)
            self.run_blocking(disable_thread_parallelism)

    def submit[Result](
        self, function: Callable[[], Result], blocking: bool = False
    ) -> Future[Result]:
        """Queue `function`, and return its future. If `blocking`, wait for it and raise its error.

        Without a thread, or when called on that thread, `function` runs immediately.
        """
        if self.thread in (None, threading.current_thread()):
            return create_completed_future(function())
        job: Future[Result] = Future()
        if not blocking:
            _pending_jobs.add(job)
        self._submitted_jobs = [*(other for other in self._submitted_jobs if not other.done()), job]
        self._jobs.put((job, function))
        if blocking:
            self.wait_for_result(job)
        return job

    def run_blocking[Result](self, function: Callable[[], Result]) -> Result:
        """Run `function` after the queued jobs, and return its result."""
        return self.submit(function, blocking=True).result()

    def wait_for_result[Result](self, job: Future[Result]) -> Result:
        """Return `job.result()`, and record the wait in `awaited_worker_ids`."""
        if job.done() or not self.thread:
            return job.result()
        with _record_wait(self.thread):
            return job.result()

    def wait_until_idle(self) -> None:
        """Wait for every submitted job, and raise the exception of any that failed."""
        if self._submitted_jobs:
            self.wait_for_result(self._submitted_jobs[-1])

    def close(self, on_close: Callable[[], object] | None = None) -> None:
        """Cancel the queued jobs, wait for the running one, and join the thread.

        A cancelled job's `result` raises `CancelledError`.

        Args:
            on_close: Runs last on the worker's thread, even after a job has failed. Its
                exception is raised here.
        """
        thread = self.thread
        self.thread = None
        if not thread:
            if on_close:
                on_close()
            return
        for job in reversed(self._submitted_jobs):  # so no job runs after a cancelled one
            if job.cancel():
                _pending_jobs.discard(job)
        final_job: Future[object] = Future()
        if on_close:
            final_job.set_running_or_notify_cancel()
            self._jobs.put((final_job, on_close))
        self._finalizer()
        error = sys.exception()
        timeouts = (seconds for kind, seconds in JOIN_TIMEOUTS.items() if isinstance(error, kind))
        with _record_wait(thread):
            thread.join(next(timeouts, None))
        if final_job.done():
            final_job.result()


@contextmanager
def _record_wait(thread: threading.Thread) -> Iterator[None]:
    awaited_worker_ids[threading.get_ident()] = thread.ident or 0
    try:
        yield
    finally:
        del awaited_worker_ids[threading.get_ident()]


def _run_jobs(jobs: queue.SimpleQueue[Job | None]) -> None:
    """Run `jobs` until None arrives. A job that is already marked as running is `on_close`."""
    failure: BaseException | None = None
    while entry := jobs.get():
        job, function = entry
        is_final_job = job.running()
        if is_final_job or job.set_running_or_notify_cancel():
            result = None
            error = None if is_final_job else failure
            if error is None:
                try:
                    result = function()
                except BaseException as raised:
                    error = failure = raised
            _pending_jobs.discard(job)
            if error is None:
                job.set_result(result)
            else:
                job.set_exception(error)
            del result
        del entry, job, function  # otherwise the idle thread would keep its Worker alive
