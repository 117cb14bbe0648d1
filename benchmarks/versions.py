"""Runs commands and Python statements in a given version of lzapp, and times them."""

import io
import os
import shlex
import subprocess
import sys
import tarfile
import time
from pathlib import Path
from typing import Any

CHECKOUT = Path(__file__).resolve().parents[1]
# Executes each line of its input, and prints the seconds that it took.
SERVER_CODE = """
import contextlib, io, sys, time
import lzapp
for line in sys.stdin:
    start_time = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        exec(line)
    print(time.perf_counter() - start_time, flush=True)
"""


def extract_revision(revision: str, directory: Path) -> Path:
    """Extract the git `revision` into `directory`, and return that."""
    archive = subprocess.check_output(["git", "archive", revision], cwd=CHECKOUT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(directory, filter="data")
    return directory


class Version:
    """The lzapp in `source`. Its runs and its initially empty compiler cache go in `directory`."""

    def __init__(self, source: Path, directory: Path) -> None:
        directory.mkdir()
        self.directory = directory
        self._variables = {"PYTHONPATH": str(source), "NUMBA_CACHE_DIR": str(directory / "cache")}
        self._server: subprocess.Popen[str] | None = None

    def _start_python(self, arguments: list[str], cores: int, **options: Any) -> Any:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            env=os.environ | self._variables | {"OMP_NUM_THREADS": str(cores)},
            cwd=self.directory,
            text=True,
            **options,
        )
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(process.pid, sorted(os.sched_getaffinity(0))[:cores])
        return process

    def time_command(self, command: str, cores: int = 2) -> float:
        """Return the seconds of the whole process `lzapp COMMAND`. Exits if it fails."""
        start_time = time.perf_counter()
        arguments = ["-m", "lzapp", *shlex.split(command)]
        if self._start_python(arguments, cores, stdout=subprocess.DEVNULL).wait():
            sys.exit(f"Failed: lzapp {command}")
        return time.perf_counter() - start_time

    def time_statement(self, statement: str) -> float:
        """Return the seconds of one line of Python, in a process on two cores that keeps state."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        server = self._server = self._server or self._start_python(["-c", SERVER_CODE], 2, **pipes)
        print(statement, file=server.stdin, flush=True)
        if not (response := server.stdout.readline()):
            sys.exit(f"Failed: {statement}")
        return float(response)

    def find_latest_run(self) -> Path:
        """Return the directory of the latest run."""
        return max(self.directory.glob("runs/*/config.yaml"), key=os.path.getmtime).parent

    def close(self) -> None:
        """End the process of `time_statement`."""
        if self._server:
            self._server.communicate()
