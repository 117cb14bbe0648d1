"""Runs `lzapp` as its users do, and measures the whole process."""

import os
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from lzapp.metrics_csv import read_metrics

TIMED_PHASES = ("acting", "reanalysis", "sampling")  # logged by a run as time/PHASE


class ProcessResult(NamedTuple):
    """The cost of one finished process."""

    seconds: float
    megabytes: float  # peak resident memory
    cpu_seconds: float


def start_command(command: str, threads: int | None = None) -> subprocess.Popen[bytes]:
    """Start `lzapp COMMAND` with `threads` OpenMP threads, and discard its output."""
    environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    arguments = [sys.executable, "-m", "lzapp", *shlex.split(command)]
    return subprocess.Popen(arguments, env=environment, stdout=subprocess.DEVNULL)


def run_command(command: str, threads: int | None = None) -> ProcessResult:
    """Run `lzapp COMMAND` and return its cost. Exits if the command fails."""
    start_time = time.perf_counter()
    _, status, usage = os.wait4(start_command(command, threads).pid, 0)
    if status:
        sys.exit(f"Failed: lzapp {command}")
    seconds = time.perf_counter() - start_time
    return ProcessResult(seconds, usage.ru_maxrss / 1024, usage.ru_utime + usage.ru_stime)


def find_single_run(root: Path) -> Path:
    """Return the only run directory in `root`."""
    (run_directory,) = root.iterdir()
    return run_directory


def read_last_metrics(run_directory: Path) -> dict[str, float]:
    """Return the last logged value of each metric."""
    return {k: v for row in read_metrics(run_directory / "metrics.csv") for k, v in row.items()}


def read_update_seconds(run_directory: Path) -> float:
    """Return the mean seconds of an update, with its share of acting, in a run's second half."""
    rows = [row for row in read_metrics(run_directory / "metrics.csv") if "time/total" in row]
    middle, last = rows[(len(rows) - 1) // 2], rows[-1]
    return (last["time/total"] - middle["time/total"]) / (last["step"] - middle["step"])
