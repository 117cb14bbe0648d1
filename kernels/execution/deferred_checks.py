"""Defers checks of device tensors until synchronising with the device costs nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

from torch import Tensor

DeferredCheck = Callable[[], None]
_deferred_checks: ContextVar[list[DeferredCheck] | None] = ContextVar("checks", default=None)


@contextmanager
def defer_checks(checks: list[DeferredCheck]) -> Iterator[None]:
    """Append this thread's checks to `checks`, for the caller to run later."""
    token = _deferred_checks.set(checks)
    try:
        yield
    finally:
        _deferred_checks.reset(token)


def run_or_defer_check(check: Callable[[Tensor], None], buffer: Tensor) -> None:
    """Call `check(buffer)` now, or within `defer_checks` queue it with a copy of `buffer`."""
    checks = _deferred_checks.get()
    if checks is None:
        check(buffer)
    else:
        checks.append(partial(check, buffer.clone()))
