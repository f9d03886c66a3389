"""`run_in_worker_thread`: a signal handler's exception cancels the worker, and reaches the caller unchanged."""

import asyncio
import contextlib
import contextvars
import functools
import signal
import socket
import threading
import time

import pytest

from netpick.errors import NetpickError, convert_internal_errors
from netpick.host import interfaces
from netpick.net import worker
from netpick.net.event_loop import EventLoop
from netpick.net.worker import run_in_worker_thread
from netpick.store.client import StoreClient, StoreLostError

TIMEOUT_S = 30  # no wait in these tests should run to its end


def raise_timeout(signal_number, frame):
    del signal_number, frame
    raise TimeoutError


def uninstall_and_raise_timeout(*arguments):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise TimeoutError


class Watchdog:
    def __call__(self, *arguments):
        self.raise_timeout()

    def raise_timeout(self, *arguments):
        raise TimeoutError


def make_handler(error):
    def raise_error(*arguments):
        raise error

    return raise_error


@contextlib.contextmanager
def install_handler(handler):
    previous_handler = signal.signal(signal.SIGUSR1, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)


def send_signal():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)


def signal_and_wait():
    """Send SIGUSR1 from inside an event loop's wait, which only a cancellation ends in time."""

    async def send_signal_from_task():
        send_signal()

    with contextlib.closing(EventLoop()) as loop:
        loop.spawn(send_signal_from_task())
        loop.run_until(time.monotonic() + TIMEOUT_S)
    pytest.fail("the wait was not cancelled")


def signal_and_wait_for_store():
    with (
        socket.create_server(("127.0.0.1", 0)) as unresponsive_server,
        contextlib.closing(StoreClient.connect(*unresponsive_server.getsockname(), TIMEOUT_S)) as store,
    ):
        send_signal()
        store.check_keys(["/a"])


def return_partial_result():
    try:
        signal_and_wait()
    except KeyboardInterrupt:
        return "partial"


@pytest.fixture(autouse=True)
def assert_no_thread_remains():
    threads_before = set(threading.enumerate())
    yield
    assert set(threading.enumerate()) <= threads_before


def test_returns_the_result_from_another_thread():
    assert run_in_worker_thread(threading.get_ident) != threading.get_ident()


@pytest.mark.parametrize("error", [ValueError(), KeyboardInterrupt(), SystemExit(3)])
def test_raises_the_functions_exception(error):
    with pytest.raises(type(error)) as caught:
        run_in_worker_thread(make_handler(error))
    assert caught.value is error


def test_function_sees_the_callers_context_variables():
    variable = contextvars.ContextVar("variable")
    variable.set("caller")
    assert run_in_worker_thread(variable.get) == "caller"


def test_works_inside_a_running_asyncio_loop():
    def run_private_loop():
        with contextlib.closing(EventLoop()) as loop:
            return loop.run_until_complete(asyncio.sleep(0, "result"))

    async def call_from_coroutine():
        callers_loop = asyncio.get_running_loop()
        assert run_in_worker_thread(run_private_loop) == "result"
        assert asyncio.get_running_loop() is callers_loop

    asyncio.run(call_from_coroutine())


def test_runs_in_the_calling_thread_if_no_thread_can_start(monkeypatch):
    monkeypatch.setattr(threading.Thread, "start", make_handler(RuntimeError("can't start new thread")))
    assert run_in_worker_thread(threading.get_ident) == threading.get_ident()


@pytest.mark.parametrize(
    "handler",
    [
        raise_timeout,
        uninstall_and_raise_timeout,
        functools.partial(raise_timeout),
        Watchdog(),
        Watchdog().raise_timeout,
    ],
)
def test_every_kind_of_handler_cancels_the_worker(handler):
    with install_handler(handler), pytest.raises(TimeoutError):
        run_in_worker_thread(signal_and_wait)


def test_the_workers_own_timeout_is_an_internal_error():
    def fail():
        with convert_internal_errors():
            Watchdog().raise_timeout()

    with install_handler(raise_timeout), pytest.raises(NetpickError) as caught:
        run_in_worker_thread(fail)
    assert caught.value.code == "netpick-internal"


@pytest.mark.parametrize("error", [TimeoutError(), KeyboardInterrupt(), SystemExit(3), RuntimeError()])
@pytest.mark.parametrize("wait", [signal_and_wait, signal_and_wait_for_store])
def test_handlers_exception_bypasses_except_clauses_and_cleanup_runs(wait, error):
    events = []

    def wait_and_clean_up():
        try:
            with convert_internal_errors(), contextlib.suppress(OSError, StoreLostError):
                wait()
        except KeyboardInterrupt:
            with contextlib.closing(EventLoop()) as loop:  # the cancellation is delivered once, so this wait works
                events.append(loop.call_in_thread(lambda: "cleaned up"))
            raise

    with install_handler(make_handler(error)), pytest.raises(type(error)) as caught:
        run_in_worker_thread(wait_and_clean_up)
    assert caught.value is error
    assert events == ["cleaned up"]


def test_a_handler_that_returns_cancels_nothing():
    has_run = threading.Event()

    def signal_and_continue():
        send_signal()
        assert has_run.wait(TIMEOUT_S)
        worker.raise_if_cancelled()
        return "complete"

    with install_handler(lambda *arguments: has_run.set()):
        assert run_in_worker_thread(signal_and_continue) == "complete"


def test_a_stalled_name_lookup_delays_the_caller_only_until_the_cleanup_timeout(monkeypatch):
    may_return, worker_threads = threading.Event(), []

    def stall(*args, **kwargs):
        worker_threads.append(threading.current_thread())
        send_signal()
        may_return.wait(TIMEOUT_S)
        return []

    monkeypatch.setattr(socket, "getaddrinfo", stall)
    monkeypatch.setattr(worker, "CLEANUP_TIMEOUT_S", 0.05)
    with install_handler(raise_timeout), pytest.raises(TimeoutError):
        run_in_worker_thread(lambda: interfaces.resolve_hostname("node0"))
    (thread,) = worker_threads
    assert thread.is_alive() and thread.daemon
    may_return.set()
    thread.join()


def test_a_second_signal_cancels_the_cleanup_and_the_first_exception_is_raised():
    errors = [TimeoutError(), KeyboardInterrupt()]
    remaining_errors = iter(errors)

    def raise_next_error(*arguments):
        raise next(remaining_errors)

    def wait_twice():
        try:
            signal_and_wait()
        finally:
            signal_and_wait()

    with install_handler(raise_next_error), pytest.raises(TimeoutError) as caught:
        run_in_worker_thread(wait_twice)
    assert caught.value is errors[0]


def test_return_on_interrupt_returns_the_partial_result():
    with install_handler(signal.default_int_handler):
        assert run_in_worker_thread(return_partial_result, return_on_interrupt=True) == "partial"


@pytest.mark.parametrize(("error", "return_on_interrupt"), [(KeyboardInterrupt(), False), (TimeoutError(), True)])
def test_otherwise_the_partial_result_is_discarded(error, return_on_interrupt):
    with install_handler(make_handler(error)), pytest.raises(type(error)):
        run_in_worker_thread(return_partial_result, return_on_interrupt=return_on_interrupt)
