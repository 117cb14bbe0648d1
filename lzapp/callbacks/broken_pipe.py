"""Keeps a run alive when the terminal or pipe of its standard streams is closed."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO


class _BrokenPipeSafeStream:
    """A proxy for a text stream that redirects it to the null device on the first OSError."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._call_ignoring_errors(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._call_ignoring_errors(self._stream.flush)

    def _call_ignoring_errors(self, method: Callable[..., object], *arguments: str) -> None:
        try:
            method(*arguments)
        except OSError:
            # Redirect the descriptor itself, for buffered output and for output of C code.
            with open(os.devnull, "w") as null_device:
                os.dup2(null_device.fileno(), self._stream.fileno())


@contextmanager
def ignore_broken_pipe() -> Iterator[None]:
    """Discard output to stdout or stderr, without an exception, once writing to it fails."""
    stdout = _BrokenPipeSafeStream(sys.stdout) if sys.stdout else None
    stderr = _BrokenPipeSafeStream(sys.stderr) if sys.stderr else None
    with redirect_stdout(stdout), redirect_stderr(stderr):  # type: ignore[type-var]
        yield
