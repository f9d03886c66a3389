"""The probe listener's handling of invalid requests and idle connections, on loopback."""

import contextlib
import socket
import time

import pytest

from netpick.net.event_loop import EventLoop
from netpick.probe import wire
from netpick.probe.listener import ProbeListener
from netpick.probe.requests import DescribeParams

TOKEN = bytes(range(16))
NODE_INDEX = 3
ECHO_BYTES = 100


def build_request(token=TOKEN, node_index=NODE_INDEX, kind=wire.KIND_ECHO, argument=ECHO_BYTES):
    return wire.REQUEST_HEADER.pack(token, node_index, kind, argument).ljust(ECHO_BYTES, b"\0")


def send_request(loop, port, request):
    """Return the reply to `request`, or b"" if the listener closes the connection or sends nothing for 0.2 s."""
    with socket.create_connection(("127.0.0.1", port)) as sock:
        sock.sendall(request)
        with contextlib.suppress(ConnectionError):
            return sock.recv(1 << 20) if loop.wait_readable(sock, time.monotonic() + 0.2) else b""
    return b""


@pytest.mark.parametrize(
    "invalid_request",
    [
        pytest.param(b"", id="empty"),
        pytest.param(b"GET / HTTP/1.1\r\n" * 100, id="HTTP"),
        pytest.param(build_request(token=bytes(16)), id="wrong token"),
        pytest.param(build_request(node_index=NODE_INDEX + 1), id="wrong node"),
        pytest.param(build_request(argument=2**31), id="oversized echo"),
        pytest.param(build_request(kind=wire.KIND_STREAM) + b"!", id="stream that the leader did not request"),
    ],
)
def test_an_invalid_request_gets_no_reply_and_the_listener_continues(invalid_request):
    with contextlib.closing(EventLoop()) as loop:
        port = ProbeListener(loop, TOKEN, NODE_INDEX).port
        assert send_request(loop, port, invalid_request) == b""
        assert send_request(loop, port, build_request()).startswith(wire.REPLY_MAGIC + b"127.0.0.1\0")


def test_many_idle_connections_do_not_block_a_valid_request():
    with contextlib.closing(EventLoop()) as loop, contextlib.ExitStack() as idle_connections:
        port = ProbeListener(loop, TOKEN, NODE_INDEX).port
        for _ in range(300):
            idle_connections.enter_context(socket.create_connection(("127.0.0.1", port))).send(b"x")
            loop.run_until(0)
        assert send_request(loop, port, build_request()).startswith(wire.REPLY_MAGIC)


def test_formatting_a_request_does_not_reveal_the_token():
    params = DescribeParams(TOKEN.hex(), NODE_INDEX, ())
    assert TOKEN.hex() not in f"{params} {params!r}"
