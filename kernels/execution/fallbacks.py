"""The fallback policy: use the first back end that passes verification, and report the others."""

import functools
import logging
from collections.abc import Callable
from typing import Protocol

from lzapp.kernels.compiler.errors import UnsupportedError

_log = logging.getLogger("lzapp.kernels.fallbacks")  # the name that the manual gives


class Named(Protocol):
    """A back end, or its class."""

    @property
    def backend_name(self) -> str:
        """The name that messages show."""


@functools.cache
def report_fallback(subject: str, backend: str, reason: str) -> None:
    """Log a warning, once per process for each distinct set of arguments.

    Args:
        subject: The computation, such as "The update".
        backend: The back end that runs it instead, such as "PyTorch".
        reason: Why the faster back end is not used. Line breaks are removed.
    """
    _log.warning("%s falls back to %s: %s.", subject, backend, " ".join(reason.split()).rstrip("."))


def describe_error(error: BaseException) -> str:
    """Return the first line of the message of `error`, or its type if the message is empty."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def select_backend[Candidate: Named](
    subject: str,
    candidates: list[Candidate],
    verify: Callable[[Candidate], None],
    on_failure: Callable[[], object],
) -> str:
    """Remove leading `candidates` until one passes. If none is left, PyTorch must run `subject`.

    The fallback is reported, unless the removed back ends only lack an operator and another passes.

    Args:
        subject: The computation, for `report_fallback`.
        candidates: The back ends, fastest first.
        verify: Prepares a back end and compares it with PyTorch. Any exception is a failure.
        on_failure: Called after each failure. It raises if the back end is not the cause.

    Returns:
        The reason for the last removal, or an empty string if there was none.
    """
    reason, is_expected = "", True
    while candidates:
        try:
            verify(candidates[0])
            break
        except Exception as error:
            reason = f"{candidates[0].backend_name}: {describe_error(error)}"
            is_expected &= type(error) is UnsupportedError
        on_failure()
        del candidates[0]
    if reason and not (candidates and is_expected):
        report_fallback(subject, candidates[0].backend_name if candidates else "PyTorch", reason)
    return reason
