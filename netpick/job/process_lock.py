"""Serializes the calls of `configure()` in one process."""

import contextlib
import os
import threading
from collections.abc import Iterator

_lock = threading.RLock()  # reentrant, since a signal handler may call configure() too


@contextlib.contextmanager
def hold_lock() -> Iterator[None]:
    with _lock:
        yield


def _replace_lock() -> None:
    """In a forked child, the thread that held the lock no longer exists."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_replace_lock)
