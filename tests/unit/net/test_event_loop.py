"""The synchronous interface of `EventLoop`, and the awaitable socket calls."""

import asyncio
import contextlib
import math
import socket
import threading
import time

import pytest

from netpick.net import async_sockets
from netpick.net.event_loop import EventLoop

TIMEOUT_S = 30  # no wait in these tests should run to its end


@pytest.fixture
def loop():
    with contextlib.closing(EventLoop()) as event_loop:
        yield event_loop


@pytest.fixture
def socket_pair():
    reader, writer = socket.socketpair()
    with reader, writer:
        reader.setblocking(False)
        yield reader, writer


async def wait_forever(events):
    try:
        await asyncio.Event().wait()
    finally:
        events.append("cleaned up")


async def raise_error():
    raise ValueError


@pytest.mark.parametrize("has_started", [False, True])
def test_cancel_returns_after_the_tasks_cleanup(loop, has_started):
    events = []
    task = loop.spawn(wait_forever(events))
    if has_started:
        loop.run_until(0)
    loop.cancel(task)
    assert events == ["cleaned up"]


def test_close_cancels_tasks_that_were_spawned_by_tasks():
    events = []

    async def spawn_child():
        loop.spawn(wait_forever(events))

    with contextlib.closing(EventLoop()) as loop:
        loop.spawn(spawn_child())
    assert events == ["cleaned up"]


def test_a_tasks_exception_is_raised_from_the_wait_once(loop):
    loop.spawn(raise_error())
    with pytest.raises(ValueError):
        loop.run_until(time.monotonic() + TIMEOUT_S)
    assert not loop.run_until(0)


def test_a_background_tasks_exception_does_not_outlive_its_block(loop):
    with pytest.raises(ValueError), loop.run_in_background(raise_error()):
        pass
    assert not loop.run_until(0)


def test_run_task_cancels_at_the_deadline(loop):
    events = []
    assert not loop.run_task(wait_forever(events), 0)
    assert events == ["cleaned up"]


def test_a_ready_socket_wins_over_an_expired_deadline(loop, socket_pair):
    reader, writer = socket_pair
    assert not loop.wait_readable(reader, 0)
    writer.send(b"x")
    assert loop.wait_readable(reader, 0)
    assert loop.run_until_complete(async_sockets.wait_readable(reader, 0))


def test_receive_exactly_reports_a_timeout_and_a_closed_peer(loop, socket_pair):
    reader, writer = socket_pair
    writer.send(b"abc")
    assert loop.run_until_complete(async_sockets.receive_exactly(reader, 2)) == b"ab"
    with pytest.raises(TimeoutError):
        loop.run_until_complete(async_sockets.receive_exactly(reader, 2, deadline=0))
    writer.close()
    with pytest.raises(ConnectionResetError):
        loop.run_until_complete(async_sockets.receive_exactly(reader, 1))


def test_blocking_calls_run_in_daemon_threads(loop):
    async def await_current_thread():
        return await loop.await_thread(threading.current_thread)

    assert loop.call_in_thread(threading.current_thread, math.inf).daemon
    assert loop.run_until_complete(await_current_thread()).daemon


def test_a_stalled_thread_times_out_and_does_not_block_close():
    may_return = threading.Event()
    with contextlib.closing(EventLoop()) as loop:
        assert loop.call_in_thread(may_return.wait, timeout_s=0) is None
    may_return.set()
