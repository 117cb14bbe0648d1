"""Runs one environment, in this process or in a subprocess."""

import contextlib
import multiprocessing
import multiprocessing.util
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch
from gymnasium.vector.utils import CloudpickleWrapper

from lzapp.datamodules.envs.env_errors import wrap_error
from lzapp.datamodules.envs.rng import seed_global_rngs
from lzapp.datamodules.envs.validated_env import ValidatedEnv
from lzapp.errors import LzappError

# These reach a whole process group. Workers ignore them, as the trainer steps once more to save.
JOB_SIGNALS = (
    "SIGINT",
    "SIGTERM",
    "SIGHUP",
    "SIGQUIT",
    "SIGUSR1",
    "SIGUSR2",
    "SIGXCPU",
    "SIGBREAK",
)
CLOSE_TIMEOUT = 5  # seconds
# The default on Linux, forkserver, runs the user's script again in every worker, and loses the
# environments that the script registered.
PROCESS_CONTEXT: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")


class EnvWorker:
    """Calls functions on an environment in this process.

    Send requests to all workers before receiving any result, so that subprocesses run in parallel.
    """

    def __init__(self, create_env: Callable[[], ValidatedEnv]) -> None:
        self.validated_env = create_env()

    def send_request(self, function: Callable[..., Any], *args: Any) -> None:
        """Start `function(validated_env, *args)`."""
        self._result = function(self.validated_env, *args)

    def receive_result(self) -> Any:
        """Return the result of the last request."""
        return self._result

    def call_function(self, function: Callable[..., Any], *args: Any) -> Any:
        """Return `function(validated_env, *args)`."""
        self.send_request(function, *args)
        return self.receive_result()

    def wait_until_ready(self) -> None:
        """Block until the environment has been created."""

    def close(self) -> None:
        """Close the environment."""
        self.validated_env.close()


class SubprocessEnvWorker(EnvWorker):
    """Calls functions on an environment in a subprocess. Its errors become `LzappError`s."""

    def __init__(self, create_env: Callable[[], ValidatedEnv]) -> None:
        self.pipe, child_pipe = multiprocessing.Pipe()
        args = (CloudpickleWrapper(create_env), child_pipe, self.pipe)  # type: ignore[type-var]
        self.process = PROCESS_CONTEXT.Process(target=_run_worker, args=args)
        # OpenMP's thread pool belongs to the thread that started it and is not forked with it, so
        # a child of that thread would deadlock. A new thread has no pool.
        errors: list[Exception] = []
        thread = threading.Thread(target=_start_process, args=(self.process, errors))
        thread.start()
        thread.join()
        child_pipe.close()
        if errors:
            raise LzappError(f"Cannot start a process for an environment: {errors[0]!r}")
        self._kill_finalizer = multiprocessing.util.Finalize(
            self, self.process.kill, exitpriority=0
        )

    def send_request(self, function: Callable[..., Any], *args: Any) -> None:
        """Send the call to the subprocess, without waiting."""
        with contextlib.suppress(ConnectionError):  # `receive_result` reports it
            self.pipe.send((function, args))

    def receive_result(self) -> Any:
        """Wait for the result of the last request, and return it."""
        try:
            result, error_message = self.pipe.recv()
        except (EOFError, ConnectionError) as error:
            self.process.join(1)
            status = self.process.exitcode
            raise LzappError(f"An environment's process has died, with status {status}.") from error
        if error_message:  # `result` is then the traceback
            raise LzappError(error_message) from RuntimeError(result)
        return result

    def wait_until_ready(self) -> None:
        """Block until the process has started and has created the environment."""
        try:
            self.receive_result()
        except LzappError as error:  # a spawned process imports the main module first
            raise LzappError(
                "An environment's process failed while it imported your script. With "
                "data.subprocess, call lzapp under `if __name__ == '__main__':`."
            ) from error
        self.receive_result()

    def close(self) -> None:
        """Close the environment. Kill the process if that takes over `CLOSE_TIMEOUT`."""
        with contextlib.suppress(OSError):  # the process has died
            self.pipe.send(None)
        self.process.join(CLOSE_TIMEOUT)
        self._kill_finalizer()
        self.process.join()
        self.pipe.close()


def _start_process(process: multiprocessing.Process, errors: list[Exception]) -> None:
    try:
        process.start()
    except Exception as error:
        errors.append(error)


def _run_worker(
    create_env: Callable[[], ValidatedEnv], pipe: Connection, parent_pipe: Connection
) -> None:
    """Serve requests until one is None. A reply is (result, None) or (traceback, message)."""
    parent_pipe.close()
    for name in JOB_SIGNALS:
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    torch.set_num_threads(1)  # the other environments need the other cores
    with contextlib.suppress(EOFError, ConnectionError):  # the parent process has exited
        pipe.send((None, None))
        try:
            env = create_env()
        except Exception as error:
            pipe.send((traceback.format_exc(), str(wrap_error(error))))
            return
        with contextlib.closing(env):
            pipe.send((None, None))
            while request := pipe.recv():
                function, args = request
                if function is ValidatedEnv.reset:  # forked workers share a generator state
                    seed_global_rngs(*args)
                try:
                    reply: tuple[Any, str | None] = function(env, *args), None
                except Exception as error:
                    reply = traceback.format_exc(), str(wrap_error(error))
                pipe.send(reply)


def start_env_workers(
    constructors: list[Callable[[], ValidatedEnv]], use_subprocess: bool
) -> list[EnvWorker]:
    """Return one worker for each constructor. If one fails, close all and raise its error."""
    workers: list[EnvWorker] = []
    worker_class = SubprocessEnvWorker if use_subprocess else EnvWorker
    with contextlib.ExitStack() as stack:
        for create_env in constructors:
            workers.append(worker_class(create_env))
            stack.callback(workers[-1].close)
        for worker in workers:
            worker.wait_until_ready()
        stack.pop_all()
    return workers
