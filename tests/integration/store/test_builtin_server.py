"""The built-in server's limits, and its handling of plain torch clients, on loopback."""

import contextlib
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from torch.distributed import TCPStore

from netpick.store import builtin_server, protocol
from netpick.store.builtin_server import BuiltinStoreServer

LARGE_VALUE = bytes(range(256)) * 4096


@pytest.fixture
def server():
    with contextlib.closing(BuiltinStoreServer(0, None, {"large": LARGE_VALUE}, max_connection_count=4)) as server:
        yield server


def connect_socket(server, data=b""):
    sock = socket.create_connection(("127.0.0.1", server.port), timeout=30)
    sock.sendall(data)
    return sock


def assert_is_reset(sock):
    with pytest.raises(ConnectionError):
        sock.recv(1)


def test_clients_that_stall_do_not_block_others_and_lose_no_response(server):
    request_count = 200
    with (
        connect_socket(server, protocol.VALIDATE_REQUEST + protocol.encode_set("a", b"value")[:-1]) as slow_writer,
        connect_socket(
            server, protocol.VALIDATE_REQUEST + request_count * protocol.encode_multi_get(["large"])
        ) as slow_reader,
        slow_reader.makefile("rb") as responses,
    ):
        expected = protocol.encode_bytes(LARGE_VALUE)
        assert responses.read(len(expected)) == expected
        assert server.client.check_keys(["a", "large"]) == [False, True]
        # The responses exceed MAX_BUFFERED_SIZE, so this connection survives only if they are produced on demand.
        assert all(responses.read(len(expected)) == expected for _ in range(request_count - 1))
        slow_writer.sendall(b"e" + protocol.encode_checks(["a"]))
        assert protocol.is_ready(slow_writer.recv(1)[0])


def test_connection_with_the_largest_buffer_is_closed_at_the_limit(server, monkeypatch):
    monkeypatch.setattr(builtin_server, "MAX_BUFFERED_SIZE", 10_000)
    with connect_socket(server, protocol.VALIDATE_REQUEST + protocol.encode_set("a", bytes(20_000))[:12_000]) as sock:
        assert_is_reset(sock)
    assert server.client.check_keys(["a"]) == [False]


def test_idle_connection_makes_room_for_a_client(server):
    with contextlib.ExitStack() as cleanup:
        oldest, *_ = [cleanup.enter_context(connect_socket(server)) for _ in range(3)]
        client = cleanup.enter_context(
            connect_socket(server, protocol.VALIDATE_REQUEST + protocol.encode_checks(["large"]))
        )
        assert protocol.is_ready(client.recv(1)[0])
        assert_is_reset(oldest)


def test_invalid_request_closes_only_its_connection(server):
    with connect_socket(server, b"GET / HTTP/1.1\r\n\r\n") as sock:
        assert_is_reset(sock)
    assert server.client.check_keys(["large"]) == [True] and not server.has_deferred_client


def test_plain_torch_client_is_noticed_and_reaches_the_next_store_on_the_port(server):
    with ThreadPoolExecutor() as pool:
        pending_client = pool.submit(TCPStore, "127.0.0.1", server.port, timeout=timedelta(seconds=60))
        while not (server.has_deferred_client or pending_client.done()):
            time.sleep(0.005)
        assert not pending_client.done()
        server.close()
        job_store = TCPStore("127.0.0.1", server.port, None, True, wait_for_workers=False)
        job_store.set("owner", "job")
        assert pending_client.result().get("owner") == b"job"
