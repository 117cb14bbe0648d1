"""Signal handling, closed terminals, hung environments and SLURM requeues."""

import errno
import os
import pty
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import toys
from pytorch_lightning import Callback
from run_helpers import (
    TINY_RUN_OPTIONS,
    assert_identical,
    find_latest_run,
    fork_process,
    load_checkpoint,
    load_training_state,
    read_metric_column,
    run_command,
    start_process,
    wait_for_process,
)

from lzapp.callbacks import run_directory, signals
from lzapp.callbacks.checkpoints import CheckpointCallback
from lzapp.datamodules.evaluation import Evaluator

FIT_COMMAND = f"fit --config cartpole {TINY_RUN_OPTIONS}"
UNSEEDED_FIT_COMMAND = FIT_COMMAND.replace("--seed_everything 0", "")
WORKER_THREAD_NAMES = ("lzapp-acting", "lzapp-sampling")


def call_at_update(monkeypatch, update, action):
    def hook(_, trainer, *__):
        if trainer.global_step + 1 == update:
            action()

    monkeypatch.setattr(CheckpointCallback, "on_train_batch_start", hook)


def get_process_state():
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    wakeup = signal.set_wakeup_fd(-1)
    signal.set_wakeup_fd(wakeup)
    return handlers, wakeup, set(threading.enumerate()), sys.stdout, sys.stderr


@pytest.mark.parametrize("name", [name for name in signals.JOB_SIGNALS if hasattr(signal, name)])
def test_signal_saves_first_and_process_state_is_restored(name, monkeypatch):
    number = getattr(signal, name)

    def raise_signal_twice():
        signal.raise_signal(number)
        signal.raise_signal(number)

    call_at_update(monkeypatch, 3, raise_signal_twice)
    previous = signal.signal(number, lambda *_: pytest.fail("the caller's handler ran"))
    try:
        before = get_process_state()
        with pytest.raises(SystemExit) as stop:
            run_command(FIT_COMMAND)
        assert get_process_state() == before
    finally:
        signal.signal(number, previous)
    assert (stop.value.code, load_checkpoint(find_latest_run())["global_step"]) == (128 + number, 3)


def test_sighup_stays_ignored_under_nohup(monkeypatch):
    call_at_update(monkeypatch, 3, lambda: signal.raise_signal(signal.SIGHUP))
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert (
            load_checkpoint(run_command(f"{FIT_COMMAND} --trainer.max_steps 5"))["global_step"] == 5
        )
    finally:
        signal.signal(signal.SIGHUP, previous)


@pytest.mark.parametrize("open_channel", [pty.openpty, os.pipe])
def test_run_continues_after_terminal_or_pipe_closes(open_channel, monkeypatch):
    reader, writer = open_channel()
    call_at_update(monkeypatch, 3, lambda: os.close(reader))
    monkeypatch.setattr(Callback, "on_before_backward", lambda *_: print("output"))
    with open(writer, "w", buffering=1) as output, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", output)
        directory = run_command(f"{FIT_COMMAND} --trainer.max_steps 6")
    assert load_checkpoint(directory)["global_step"] == 6


@pytest.mark.parametrize(
    ("timeout_name", "core_count"),
    [("HANG_TIMEOUT", 1), ("REPEATED_SIGNAL_HANG_TIMEOUT", 1), ("HANG_TIMEOUT", 2)],
)
def test_signal_stops_a_hung_environment(timeout_name, core_count, cores, monkeypatch, capsys):
    step = toys.Counter.step
    hang_lock = threading.Lock()
    hang_lock.acquire()
    cores(core_count)

    def hanging_step(env, action):
        if env.steps == 25 and hang_lock.locked():
            signal.raise_signal(signal.SIGTERM)
            if timeout_name != "HANG_TIMEOUT":
                time.sleep(signals.SIGNAL_DEBOUNCE_SECONDS + 0.2)
                signal.raise_signal(signal.SIGTERM)
            if hang_lock.acquire(timeout=15):
                hang_lock.release()
        return step(env, action)

    monkeypatch.setattr(signals, timeout_name, 0.3)
    monkeypatch.setattr(toys.Counter, "step", hanging_step)
    with pytest.raises(SystemExit, match="143"):
        run_command(f"fit --data.env toys:Counter {TINY_RUN_OPTIONS}")
    hang_lock.release()
    for thread in threading.enumerate():
        if thread.name in WORKER_THREAD_NAMES:
            thread.join()
    assert "hanging_step (" in capsys.readouterr().err
    assert load_checkpoint(find_latest_run())["global_step"] == 1


def test_signal_stops_an_environment_deadlocked_in_c_code():
    Path("deadlock.py").write_text(
        "import ctypes, os, signal, threading, toys\n"
        "from lzapp.callbacks import signals\n"
        "signals.HANG_TIMEOUT = signals.UNWIND_TIMEOUT = 0.3\n"
        "class DeadlockedEnv(toys.Counter):\n"
        "    def step(self, action):\n"
        "        if self.steps < 25: return super().step(action)\n"  # after the start-up checks
        "        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGTERM]).start()\n"
        "        mutex = ctypes.create_string_buffer(256)\n"
        "        while True: ctypes.CDLL(None).pthread_mutex_lock(mutex)\n"
    )
    assert "hangs in DeadlockedEnv.step" in wait_for_process(
        fork_process(f"fit --data.env deadlock:DeadlockedEnv {TINY_RUN_OPTIONS}"), 143
    )


@pytest.fixture
def enter_slurm_job(monkeypatch):
    """Return a function that simulates a SLURM job, with an scontrol that logs its arguments."""
    Path("scontrol").write_text('#!/bin/sh\necho "$@" >> scontrol.log\n')
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()))

    def enter_job(number, restarts=0):
        values = {"JOB_ID": number, "RESTART_COUNT": restarts, "NTASKS": 1, "JOB_NAME": "train"}
        for name, value in (values | {"PROCID": 0, "LOCALID": 0, "NODEID": 0}).items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    return enter_job


def run_until_signal(command, monkeypatch, number=signal.SIGUSR1):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=str(128 + number)):
        call_at_update(patch, 7, lambda: signal.raise_signal(number))
        run_command(command)
    return find_latest_run()


def read_seed(directory):
    return load_checkpoint(directory)["lzapp"]["config"]["seed_everything"]


def test_requeued_job_resumes_and_new_job_starts_a_new_run(enter_slurm_job, monkeypatch):
    enter_slurm_job(41)
    directory = run_until_signal(UNSEEDED_FIT_COMMAND, monkeypatch)
    assert Path("scontrol.log").read_text() == "requeue 41\n"
    Path("runs/hpc_ckpt_1.ckpt").write_bytes((directory / "last.ckpt").read_bytes())
    enter_slurm_job(42, restarts=1)
    other = run_command(f"{UNSEEDED_FIT_COMMAND} --trainer.max_steps 1")
    assert other != directory and load_checkpoint(other)["global_step"] == 1
    enter_slurm_job(41, restarts=1)
    assert run_command(UNSEEDED_FIT_COMMAND) == directory
    enter_slurm_job(43)
    assert_identical(
        load_training_state(directory),
        load_training_state(run_command(f"{FIT_COMMAND} --seed_everything {read_seed(directory)}")),
    )


def interrupt_validation(command, monkeypatch, update, call_index=0):
    """Send SIGTERM in call `call_index` of `play_episodes` after `update`, with no grace period."""
    play = Evaluator.play_episodes
    calls = []

    def play_with_signal(*arguments, **options):
        calls.append(None)
        if len(calls) == call_index + 1:
            signal.raise_signal(signal.SIGTERM)
        return play(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(signals, "VALIDATION_GRACE_SECONDS", 0)
        call_at_update(
            patch, update, lambda: patch.setattr(Evaluator, "play_episodes", play_with_signal)
        )
        run_command(command)
    assert load_checkpoint(find_latest_run())["global_step"] == update
    return find_latest_run()


def assert_same_run(actual, expected):
    assert_identical(load_training_state(actual), load_training_state(expected))
    best = [load_checkpoint(directory, "best.ckpt") for directory in (actual, expected)]
    assert_identical(*(checkpoint["state_dict"] for checkpoint in best))
    assert best[0]["lzapp"]["best_history"] == best[1]["lzapp"]["best_history"]
    for name in ("step", "env_steps", "val/return"):
        assert read_metric_column(actual, name) == read_metric_column(expected, name)


def test_resume_repeats_an_interrupted_validation(monkeypatch, capsys):
    command = f"fit --data.env toys:NoisyBandit {TINY_RUN_OPTIONS} --data.val_share 0.5"
    expected = run_command(command)
    # The last validation plays the trained weights, their mean, and extra episodes.
    for update, call_index in [(10, 0), (20, 0), (20, 1), (20, 2)]:
        directory = interrupt_validation(command, monkeypatch, update, call_index)
        resume = f"fit --ckpt_path {directory}/last.ckpt --data.env toys:NoisyBandit"
        run_command(f"{resume} --trainer.accelerator cpu")
        assert_same_run(directory, expected)
    capsys.readouterr()
    run_command(resume)
    assert "This run is finished" in capsys.readouterr().out


def test_requeued_job_repeats_validation_interrupted_at_max_steps(enter_slurm_job, monkeypatch):
    command = f"{FIT_COMMAND} --trainer.max_steps 4"
    expected = run_command(command)
    enter_slurm_job(41)
    directory = interrupt_validation(command, monkeypatch, 4)
    enter_slurm_job(41, restarts=1)
    run_command(command)
    assert_same_run(directory, expected)


@pytest.mark.parametrize("error_code", [errno.ENOLCK, errno.ENOSYS])
def test_job_without_flock_resumes_after_a_kill_on_another_host(
    error_code, enter_slurm_job, monkeypatch
):
    def fail_flock(*_):
        raise OSError(error_code, os.strerror(error_code))

    def resume_concurrently():
        lease_text.append((find_latest_run() / run_directory.LEASE_FILE).read_text())
        with ThreadPoolExecutor(1) as pool, pytest.raises(SystemExit, match="in use by a run"):
            pool.submit(run_command, f"fit --ckpt_path {find_latest_run()}/last.ckpt").result()
        signal.raise_signal(signal.SIGTERM)

    lease_text = []
    monkeypatch.setattr("fcntl.flock", fail_flock)
    monkeypatch.setattr(run_directory, "LEASE_SECONDS", 1.0)
    enter_slurm_job(41)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        call_at_update(patch, 7, resume_concurrently)
        run_command(FIT_COMMAND)
    directory = find_latest_run()
    assert socket.gethostname() in lease_text[0]
    lease = directory / run_directory.LEASE_FILE
    lease.write_text(lease_text[0].replace(socket.gethostname(), "another-node"))
    enter_slurm_job(41, restarts=1)
    assert run_command(FIT_COMMAND) == directory and load_checkpoint(directory)["global_step"] == 20
    assert not lease.exists()


def test_requeued_script_resumes_each_of_its_runs(enter_slurm_job, monkeypatch):
    enter_slurm_job(41)
    first, second = (
        run_command(UNSEEDED_FIT_COMMAND),
        run_until_signal(UNSEEDED_FIT_COMMAND, monkeypatch, signal.SIGTERM),
    )
    assert not Path("scontrol.log").exists()  # the sender of SIGTERM decides whether to requeue
    drawn_seed = read_seed(second)
    (second / "last.ckpt").unlink()  # as if it was preempted before its first save
    enter_slurm_job(41, restarts=1)
    run_command(UNSEEDED_FIT_COMMAND)
    assert run_command(UNSEEDED_FIT_COMMAND) == second and set(Path("runs").iterdir()) == {
        first,
        second,
    }
    assert (read_seed(second), load_checkpoint(second)["global_step"]) == (drawn_seed, 20)


def test_exit_flushes_open_files_and_runs_exit_handlers():
    Path("logging_env.py").write_text(
        "import atexit, sys, gymnasium as gym\n"
        "notes = open('notes.txt', 'w')\n"
        "atexit.register(print, 'exit handler', file=sys.stderr)\n"
        "def make():\n"
        "    notes.write('made ')\n"
        "    return gym.make('CartPole-v1')\n"
    )
    output = wait_for_process(start_process(f"fit --data.env logging_env:make {TINY_RUN_OPTIONS}"))
    assert Path("notes.txt").read_text().startswith("made")
    assert output.endswith("exit handler\n")
