"""Runs netpick's work in a cancellable thread, out of reach of the caller's signal handlers and asyncio loop.

Python runs a signal handler in the main thread, on top of whatever that thread is doing. Inside netpick, a handler's
TimeoutError would be indistinguishable from a socket's, and an `except OSError` would swallow it. With the work in
another thread, every exception in the waiting thread comes from a handler, and none in the worker does.
"""

import contextlib
import contextvars
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

# Covers notifying the peers, closing the stores, and distributing a partial bench result, which may take 5 s.
CLEANUP_TIMEOUT_S = 10.0
_REPEATED_SIGNAL_TIMEOUT_S = 1.0
# Handlers run only between waits on Windows, and elsewhere if the kernel delivers the signal to another thread.
_SIGNAL_POLL_INTERVAL_S = 0.1 if sys.platform == "win32" else 0.5


class _WorkerThread[T](threading.Thread):
    """Calls `function` once and keeps its outcome. It is a daemon, so a call that is stuck cannot block exit."""

    result: T

    def __init__(self, function: Callable[[], T]) -> None:
        super().__init__(name="netpick", daemon=True)
        self.error: BaseException | None = None
        self.is_finished = False
        self.is_cancel_pending = False
        self.wake_up: Callable[[], None] | None = None  # interrupts the wait that this thread is in
        self._function = function
        self._caller_context = contextvars.copy_context()
        # A plain lock, because an exception from a signal handler can corrupt an Event or, in Python 3.12, a join().
        self._running_lock = threading.Lock()
        self._running_lock.acquire()

    def try_start(self) -> bool:
        """Start this thread. Return False if a process limit or a sandbox denies it."""
        try:
            self.start()
        except (RuntimeError, PermissionError):
            if self in threading.enumerate() or self.is_finished:  # it did start, so a signal handler raised this
                raise
            return False
        return True

    def run(self) -> None:
        try:
            self.result = self._caller_context.run(self._function)
        except BaseException as error:
            self.error = error
        finally:
            self.is_finished = True
            self._running_lock.release()

    def cancel(self) -> None:
        """Make this thread's current or next wait raise KeyboardInterrupt."""
        self.is_cancel_pending = True
        if wake_up := self.wake_up:
            wake_up()

    def wait_for_exit(self, deadline: float = float("inf")) -> None:
        """Wait until this thread has exited, or until the `time.monotonic()` value `deadline`."""
        while not self.is_finished:
            remaining_s = deadline - time.monotonic()
            if remaining_s <= 0:
                return
            self._running_lock.acquire(timeout=min(remaining_s, _SIGNAL_POLL_INTERVAL_S))
        self.join()


def run_in_worker_thread[T](function: Callable[[], T], *, return_on_interrupt: bool = False) -> T:
    """Call `function` in a new thread, wait for it, and return its result or raise its exception.

    If a signal handler raises in the waiting thread, the worker's current or next wait raises KeyboardInterrupt, so
    that its cleanup runs and its peers are notified. The handler's own exception is re-raised once the worker has
    exited, or after `CLEANUP_TIMEOUT_S` if it is in a call that cannot be cancelled, such as a slow import.

    If no thread can be started, `function` runs in the calling thread, so that it can still fall back.

    Args:
        function: The work. It runs in a copy of the caller's `contextvars` context.
        return_on_interrupt: If the handler raised KeyboardInterrupt, and `function` caught the cancellation and
            returned, return that partial result. Any other exception from a handler is still re-raised.
    """
    worker = _WorkerThread(function)
    try:
        has_started = worker.try_start()
        if has_started:
            worker.wait_for_exit()
    except BaseException as handler_error:
        if worker in threading.enumerate():  # otherwise it has already exited, or was never started
            _cancel_and_wait(worker)
            has_partial_result = worker.is_finished and worker.error is None and not worker.is_cancel_pending
            if return_on_interrupt and has_partial_result and isinstance(handler_error, KeyboardInterrupt):
                return worker.result
        raise
    if not has_started:
        return function()
    if worker.error is not None:
        raise worker.error
    return worker.result


def _cancel_and_wait(worker: _WorkerThread[Any]) -> None:
    """Cancel `worker` and wait for its cleanup. A further signal cancels the cleanup too, and shortens the wait."""
    deadline = time.monotonic() + CLEANUP_TIMEOUT_S
    while True:
        try:
            worker.cancel()
            worker.wait_for_exit(deadline)
            return
        except BaseException:
            deadline = min(deadline, time.monotonic() + _REPEATED_SIGNAL_TIMEOUT_S)
            if time.monotonic() >= deadline:
                return


def raise_if_cancelled() -> None:
    """Raise KeyboardInterrupt if the current thread is a worker with a pending cancellation.

    Like a signal, each cancellation is delivered once, so the cleanup that follows can wait again.
    """
    thread = threading.current_thread()
    if isinstance(thread, _WorkerThread) and thread.is_cancel_pending:
        thread.is_cancel_pending = False
        raise KeyboardInterrupt


@contextlib.contextmanager
def wake_on_cancel(wake_up: Callable[[], None]) -> Iterator[None]:
    """Within the block, have the waiting thread call `wake_up` when it cancels the current worker, if there is one."""
    thread = threading.current_thread()
    if not isinstance(thread, _WorkerThread):
        yield
        return
    thread.wake_up = wake_up
    try:
        yield
    finally:
        thread.wake_up = None
