"""Fork safety: locks that stay usable in a forked child, and PyTorch's thread count there."""

import functools
import os
import threading
import weakref

import torch

# In seconds. It prevents a deadlock when a lock's holder is waiting for the forking thread.
FORK_LOCK_TIMEOUT = 10.0

# An ordered weak set, oldest first.
_locks: "weakref.WeakKeyDictionary[ForkSafeLock, None]" = weakref.WeakKeyDictionary()
_fork_lock = threading.RLock()
_acquired_locks: dict["ForkSafeLock", bool] = {}


class ForkSafeLock:
    """A re-entrant lock that `os.fork` acquires, so that the child inherits consistent state.

    Copying or pickling it gives a new, unlocked lock.
    """

    def __init__(self) -> None:
        self.rlock = threading.RLock()
        with _fork_lock:
            _locks[self] = None

    def __enter__(self) -> None:
        self.rlock.acquire()

    def __exit__(self, *_: object) -> None:
        self.rlock.release()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ForkSafeLock, ()


def _acquire_before_fork() -> None:
    _fork_lock.acquire()
    # Newest first, which is their nesting order: an agent's lock, then a global one.
    for lock in reversed(list(_locks)):
        _acquired_locks[lock] = lock.rlock.acquire(timeout=FORK_LOCK_TIMEOUT)


def _release_after_fork(in_child: bool) -> None:
    while _acquired_locks:
        lock, is_acquired = _acquired_locks.popitem()
        if is_acquired:
            lock.rlock.release()
        elif in_child:
            lock.rlock = threading.RLock()
    _fork_lock.release()
    if in_child:  # OpenMP would block forever on the parent's threads
        torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_acquire_before_fork,
        after_in_parent=functools.partial(_release_after_fork, in_child=False),
        after_in_child=functools.partial(_release_after_fork, in_child=True),
    )
