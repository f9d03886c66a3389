"""Keeps Python's full garbage collections out of netpick's probes."""

import contextlib
import gc
import os
from collections.abc import Iterator

_RAISED_THRESHOLDS = (50_000, 10, 1 << 30)
_saved_thresholds: list[tuple[int, int, int]] = []  # of the blocks that are running, outermost first


@contextlib.contextmanager
def suspend_full_collections() -> Iterator[None]:
    """Raise the collector's thresholds within the block.

    With torch imported, a full collection outlasts several throughput samples, and takes seconds in a forked rank.
    """
    thresholds = gc.get_threshold()
    _saved_thresholds.append(thresholds)
    gc.set_threshold(*_RAISED_THRESHOLDS)
    try:
        yield
    finally:
        if gc.isenabled():
            gc.collect(0)  # or the objects allocated in the block would trigger a full collection at once
        gc.set_threshold(*thresholds)
        del _saved_thresholds[-1:]


def _restore_thresholds() -> None:
    """In a child that another thread forks meanwhile, the block never ends."""
    if _saved_thresholds:
        gc.set_threshold(*_saved_thresholds[0])
        _saved_thresholds.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_thresholds)
