"""Splits a batch of searches into shards of roots, and runs each shard on a thread."""

import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

import torch

from lzapp.kernels.execution.locks import ForkSafeLock

# The work between two returns to Python that justifies another thread.
MIN_SHARD_MULTIPLY_ADDS = 2_000_000

_executors: dict[tuple[int, int], ThreadPoolExecutor] = {}  # by process id and shard index
_default_thread_count_lock = ForkSafeLock()


def disable_thread_parallelism() -> None:
    """Limit PyTorch to one thread on the calling thread, which must not have used it yet.

    `torch.set_num_threads` also sets the count that later threads start with. Another thread
    restores that default, which leaves this thread's count at 1.
    """
    with _default_thread_count_lock:
        default_count = torch.get_num_threads()  # also initialises this thread's OpenMP state
        if default_count > 1:
            torch.set_num_threads(1)
            thread = threading.Thread(target=torch.set_num_threads, args=(default_count,))
            thread.start()
            thread.join()


class SingleThreaded:
    """A context manager that limits PyTorch to the calling thread.

    PyTorch wakes its OpenMP threads even for the logarithm of a hundred numbers. That takes
    milliseconds on a busy machine, and on an idle one they then spin on the shards' cores.
    """

    def __enter__(self) -> None:
        self.previous_thread_count = torch.get_num_threads()
        # Without this test, a worker thread would make 1 the default of later threads.
        if self.previous_thread_count > 1:
            torch.set_num_threads(1)

    def __exit__(self, *_: object) -> None:
        if self.previous_thread_count > 1:
            torch.set_num_threads(self.previous_thread_count)


def count_shards(row_count: int, multiply_adds: int, max_threads: int | None = None) -> int:
    """Return how many threads to use for `row_count` rows of `multiply_adds` each.

    `max_threads` defaults to PyTorch's thread count.
    """
    max_by_work = row_count * multiply_adds // MIN_SHARD_MULTIPLY_ADDS
    return max(1, min(max_threads or torch.get_num_threads(), row_count, max_by_work))


def split_rows(row_count: int, shard_count: int) -> list[slice]:
    """Return `shard_count` consecutive slices of nearly equal size that cover `row_count` rows."""
    return [
        slice(row_count * index // shard_count, row_count * (index + 1) // shard_count)
        for index in range(shard_count)
    ]


def run_in_threads[Result](
    task: Callable[[int], Result], shard_count: int, is_native: bool = False
) -> list[Result]:
    """Return `task(index)` for each shard index.

    If `is_native`, the task calls no PyTorch operator. The calling thread then runs the last shard,
    and any whose thread has not started it yet. Otherwise it runs none, since its idle OpenMP
    threads would spin on the other cores. The exception is after the main thread has ended, when a
    server's threads may still search: executors then refuse work, so the shards run here.
    """
    futures = []
    with contextlib.suppress(RuntimeError):
        for index in range(shard_count - is_native):
            futures.append(_get_executor(index).submit(task, index))
    try:
        local_results = [task(index) for index in range(len(futures), shard_count)]
        return [
            task(index) if is_native and future.cancel() else future.result()
            for index, future in enumerate(futures)
        ] + local_results
    except BaseException:  # the shards must not outlive this call, since they share its buffers
        wait([future for future in futures if not future.cancel()])
        raise


def _get_executor(index: int) -> ThreadPoolExecutor:
    key = os.getpid(), index  # a forked process inherits no threads
    if executor := _executors.get(key):
        return executor
    executor = ThreadPoolExecutor(1, f"lzapp-search-{index}", disable_thread_parallelism)
    return _executors.setdefault(key, executor)


def shut_down_search_threads(wait: bool) -> None:
    """End the threads of `run_in_threads`, and join them if `wait`. They restart on demand."""
    while _executors:
        _executors.popitem()[1].shutdown(wait)
