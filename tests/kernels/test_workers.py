"""Worker threads: cancellation, shutdown and PyTorch's thread count."""

import subprocess
import sys
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor

import pytest
import torch

from lzapp.kernels.execution import threads, workers
from lzapp.kernels.execution.workers import Worker


def get_thread_count_of_new_thread():
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.get_num_threads).result()


def test_close_joins_the_thread_and_cancels_queued_jobs():
    worker = Worker("test", threaded=True)
    thread = worker.thread
    started = threading.Event()
    cancelled = threading.Event()
    calls = []

    def run_until_cancellation():
        started.set()
        cancelled.wait(10)
        time.sleep(0.1)  # so that `close` has to wait for this job
        return "result"

    running = worker.submit(run_until_cancellation)
    queued = worker.submit(lambda: calls.append("queued"))
    queued.add_done_callback(lambda _: cancelled.set())
    assert started.wait(10)
    worker.close(lambda: calls.append("on_close"))
    assert not thread.is_alive() and not workers.has_pending_jobs()
    assert running.result(0) == "result" and calls == ["on_close"]
    with pytest.raises(CancelledError):
        queued.result(0)


def test_close_raises_the_error_of_on_close():
    with pytest.raises(ZeroDivisionError):
        Worker("test", threaded=True).close(lambda: 1 / 0)


def test_hung_job_does_not_block_process_exit():
    program = (
        "import threading\n"
        "from lzapp.kernels.execution.workers import Worker\n"
        "Worker('test', threaded=True).submit(threading.Event().wait)\n"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


def test_worker_and_search_threads_keep_the_default_thread_count(cores):
    def get_thread_count(_index=0):
        with threads.SingleThreaded():
            pass
        return torch.get_num_threads()

    threads.shut_down_search_threads(wait=True)
    cores(3)
    worker = Worker("test", threaded=True)
    assert worker.run_blocking(get_thread_count) == 1
    assert threads.run_in_threads(get_thread_count, 2) == [1, 1]
    assert get_thread_count_of_new_thread() == torch.get_num_threads() == 3
    worker.close()
    threads.shut_down_search_threads(wait=True)
    assert not any(thread.name.startswith("lzapp-search") for thread in threading.enumerate())
