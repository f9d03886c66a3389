"""A private asyncio loop with a synchronous interface, so that one thread serves probes while it waits on the store.

The loop is never installed as the thread's current loop, and asyncio's policy is not used. It cannot run in a thread
whose own loop is running, which is one reason why the public functions use `netpick.net.worker`.
"""

import asyncio
import concurrent.futures
import contextlib
import inspect
import math
import selectors
import socket
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from typing import TYPE_CHECKING, Any

from netpick.net import worker
from netpick.net.async_sockets import set_result_once

type TaskCoroutine = Coroutine[Any, Any, None]

# Throughput tests stop sooner than this. A stalled name lookup never does, and its daemon thread is abandoned.
_THREAD_JOIN_TIMEOUT_S = 0.3
_MAX_POLL_TIMEOUT_S = 60.0
# A cancelled task normally ends within two iterations. The limit is for one whose wakeup was lost, because a
# KeyboardInterrupt was raised inside asyncio itself.
_MAX_CANCEL_ITERATIONS = 10

# Sockets are registered and unregistered at every step. Unlike epoll, poll needs no system call for that.
if TYPE_CHECKING or not hasattr(selectors, "PollSelector"):
    _BaseSelector = selectors.SelectSelector
else:
    _BaseSelector = selectors.PollSelector


class _SingleIterationSelector(_BaseSelector):
    """Makes `run_forever` return after one iteration, in which it blocks for at most `max_timeout_s`.

    asyncio's own way to run one iteration, `stop` before `run_forever`, never blocks.
    """

    max_timeout_s = 0.0
    loop: asyncio.AbstractEventLoop

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        self.loop.stop()
        return super().select(self.max_timeout_s if timeout is None else min(timeout, self.max_timeout_s))


class _AsyncioLoop(asyncio.SelectorEventLoop):
    """A selector loop that only `EventLoop.close` closes."""

    def __del__(self) -> None:
        """Do nothing. asyncio's finalizer prints a traceback if the constructor failed, as it does on EMFILE."""


class EventLoop:
    """Owns a set of asyncio tasks and daemon threads. The tasks run only while the owning thread waits in a method.

    Every `deadline` is a `time.monotonic()` value. A wait raises the exception of any task that has failed, and
    KeyboardInterrupt if the worker thread was cancelled. Tasks may call `spawn`, `cancel` and `await_thread`, but
    none of the methods that wait.
    """

    def __init__(self) -> None:
        self._selector = _SingleIterationSelector()
        self._loop = self._selector.loop = _AsyncioLoop(self._selector)
        self._loop.set_debug(False)  # PYTHONASYNCIODEBUG would record a traceback for every callback
        self._loop.set_exception_handler(self._record_callback_error)
        self._tasks: set[asyncio.Task[None]] = set()  # asyncio itself holds only weak references
        self._threads: list[threading.Thread] = []
        self._errors: list[tuple[asyncio.Task[Any] | None, BaseException]] = []  # not raised yet

    def spawn(self, coroutine: TaskCoroutine) -> asyncio.Task[None]:
        """Run `coroutine` as a task. It starts at once if the caller is a task, and otherwise at the next wait."""
        task = asyncio.Task(self._run_recording_error(coroutine), loop=self._loop, eager_start=True)
        if not task.done():
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        return task

    def cancel(self, *tasks: asyncio.Task[None]) -> None:
        """Cancel `tasks`. One that has not started first runs up to its first `await`, so its cleanup is not skipped.

        If the caller is a task, they end in the next iteration. Otherwise they have ended when this returns, and other
        tasks may have run meanwhile.
        """
        pending_tasks = [task for task in tasks if not task.done()]
        for task in pending_tasks:
            if _has_started(task):
                task.cancel()
            else:
                self._loop.call_soon(task.cancel)
        if self._loop.is_running():
            return
        for _ in range(_MAX_CANCEL_ITERATIONS):
            if all(task.done() for task in pending_tasks):
                return
            self._run_iteration(0.0)

    def run_until(self, deadline: float, condition: Callable[[], object] = lambda: False) -> bool:
        """Run the tasks until `condition()` is true or `deadline` has passed, and return whether it is true.

        The sockets are always polled once after `deadline`, so time without a CPU does not cause a false timeout.
        """
        with worker.wake_on_cancel(self._wake_up):
            while True:
                self._raise_pending_error()
                if condition():
                    return True
                remaining_s = deadline - time.monotonic()
                if remaining_s <= 0:
                    break
                self._run_iteration(min(remaining_s, _MAX_POLL_TIMEOUT_S))
        self._run_iteration(0.0)  # polls the sockets
        self._run_iteration(0.0)  # resumes the tasks whose sockets were ready
        self._raise_pending_error()
        return bool(condition())

    def wait_readable(self, sock: socket.socket, deadline: float) -> bool:
        """Run the tasks until `sock` is readable, and return whether it was by `deadline`."""
        descriptor = sock.fileno()
        is_readable: asyncio.Future[bool] = self._loop.create_future()
        self._loop.add_reader(descriptor, set_result_once, is_readable, True)
        try:
            return self.run_until(deadline, is_readable.done)
        finally:
            self._loop.remove_reader(descriptor)

    def run_task(self, coroutine: TaskCoroutine, deadline: float) -> bool:
        """Run `coroutine` and return whether it finished by `deadline`. If not, it is cancelled."""
        with self.run_in_background(coroutine) as task:
            return self.run_until(deadline, task.done)

    def run_until_complete[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run `coroutine` beside the other tasks, and return its result."""
        results: list[T] = []

        async def store_result() -> None:
            results.append(await coroutine)

        self.run_task(store_result(), math.inf)
        return results[0]

    @contextlib.contextmanager
    def run_in_background(self, coroutine: TaskCoroutine) -> Iterator[asyncio.Task[None]]:
        """Run `coroutine` as a task until the block ends. Its exception is raised in the block, never after it."""
        task = self.spawn(coroutine)
        try:
            yield task
        finally:
            self.cancel(task)
            own_errors = [error for source, error in self._errors if source is task]
            self._errors = [(source, error) for source, error in self._errors if source is not task]
        if own_errors:
            raise own_errors[0]

    def start_thread[T](self, function: Callable[[], T]) -> concurrent.futures.Future[T]:
        """Call the blocking `function` in a daemon thread, and return a future that wakes the loop when it is done.

        An executor would not do: Python joins its threads at exit, and a name lookup can stall for minutes.
        """
        future: concurrent.futures.Future[T] = concurrent.futures.Future()

        def run_function() -> None:
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)
            self._wake_up()

        thread = threading.Thread(target=run_function, name="netpick", daemon=True)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        return future

    def wait_for_future[T](self, future: concurrent.futures.Future[T], deadline: float) -> T | None:
        """Run the tasks until `future`, from `start_thread`, is done. Return its result, or None at `deadline`."""
        return future.result() if self.run_until(deadline, future.done) else None

    def call_in_thread[T](self, function: Callable[[], T], timeout_s: float = math.inf) -> T | None:
        """Call `function` in a daemon thread while the tasks run. Return its result, or None after `timeout_s`."""
        return self.wait_for_future(self.start_thread(function), time.monotonic() + timeout_s)

    async def await_thread[T](self, function: Callable[[], T]) -> T:
        """Call `function` in a daemon thread, and return its result. For use in a task."""
        is_done: asyncio.Future[bool] = self._loop.create_future()
        future = self.start_thread(function)
        future.add_done_callback(lambda _: self._call_from_thread(set_result_once, is_done, True))
        await is_done
        return future.result()

    def close(self) -> None:
        """Cancel all tasks, which closes their sockets, wait briefly for the threads, and close the loop."""
        try:
            self.cancel(*self._tasks)
            self.cancel(*self._tasks)  # any that were spawned by a task that had not started yet
            deadline = time.monotonic() + _THREAD_JOIN_TIMEOUT_S
            for thread in self._threads:
                thread.join(max(0, deadline - time.monotonic()))
        finally:
            self._loop.close()

    def _run_iteration(self, timeout_s: float) -> None:
        """Poll the sockets for at most `timeout_s`, and run the callbacks and task steps that are due."""
        self._selector.max_timeout_s = timeout_s
        self._loop.run_forever()

    async def _run_recording_error(self, coroutine: TaskCoroutine) -> None:
        """Await `coroutine`, and keep its exception for the owning thread's wait. asyncio would only log it."""
        try:
            await coroutine
        except (asyncio.CancelledError, GeneratorExit):
            raise
        except BaseException as error:
            self._errors.append((asyncio.current_task(), error))

    def _record_callback_error(self, _loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if error := context.get("exception"):
            self._errors.append((None, error))

    def _raise_pending_error(self) -> None:
        """Raise KeyboardInterrupt for a cancelled worker thread, or else the first exception of a task.

        Later exceptions are dropped. They usually have the same cause, and would interrupt the cleanup's own waits.
        """
        errors, self._errors = self._errors, []
        worker.raise_if_cancelled()
        if errors:
            _, first_error = errors[0]
            raise first_error

    def _wake_up(self) -> None:
        """Interrupt the current poll. Any thread may call this."""
        self._call_from_thread(lambda: None)

    def _call_from_thread(self, callback: Callable[..., None], *arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(callback, *arguments)


def _has_started(task: asyncio.Task[None]) -> bool:
    coroutine = task.get_coro()
    return not inspect.iscoroutine(coroutine) or inspect.getcoroutinestate(coroutine) != inspect.CORO_CREATED
