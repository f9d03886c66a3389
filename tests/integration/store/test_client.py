"""StoreClient against torch's server, against the built-in one, and against servers that do not follow the protocol."""

import contextlib
import signal
import socket
import struct
import threading
import time
from datetime import timedelta

import pytest
from torch.distributed import TCPStore

from netpick.net.event_loop import EventLoop
from netpick.net.worker import run_in_worker_thread
from netpick.store.builtin_server import BuiltinStoreServer
from netpick.store.client import StoreClient, StoreLostError


def open_client(port, io_timeout_s=5):
    return contextlib.closing(StoreClient.connect("127.0.0.1", port, io_timeout_s))


@pytest.fixture(params=["libuv", "legacy", "built-in"])
def servers(request):
    """Yield a list with the only reference to a running server, and a torch client of that server."""
    with contextlib.ExitStack() as cleanup:
        if request.param == "built-in":
            server = cleanup.enter_context(contextlib.closing(BuiltinStoreServer(0)))
            server.defers_torch_clients = False
        else:
            server = TCPStore("127.0.0.1", 0, None, True, wait_for_workers=False, use_libuv=request.param == "libuv")
        references, torch_client = [server], TCPStore("127.0.0.1", server.port, wait_for_workers=False)
        del server
        yield references, torch_client


@pytest.mark.filterwarnings("ignore:TCPStore use_libuv=False")  # only releases before 2.16 have that server
def test_torchs_client_gets_the_same_responses_from_each_server(servers):
    _, store = servers
    store.multi_set(["a", "b"], ["1", ""])
    store.append("a", "2")
    store.append("c", "3")
    assert store.multi_get(["a", "b", "c"]) == [b"12", b"", b"3"]
    assert (store.add("a", -20), store.get("a")) == (-8, b"-8")
    arguments = [("d", "x", "1"), ("d", "", "2"), ("d", "x", "3"), ("d", "2", "4")]
    assert [store.compare_set(*each) for each in arguments] == [b"x", b"2", b"2", b"4"]
    assert (store.num_keys(), store.delete_key("d"), store.delete_key("d"), store.num_keys()) == (4, True, False, 3)
    with pytest.raises(RuntimeError, match="timeout"):
        store.wait(["a", "never"], timedelta(milliseconds=10))
    assert (store.check(["a", "b"]), store.check(["a", "never"])) == (True, False)


@pytest.mark.filterwarnings("ignore:TCPStore use_libuv=False")
def test_every_request_agrees_with_torch(servers):
    references, store = servers
    large_value = bytes(range(256)) * 4096
    with open_client(store.port) as client, contextlib.closing(EventLoop()) as loop:
        client.set_values([("/a", b"1"), ("/large", large_value)])
        assert [client.increment_counter("/count", amount) for amount in (0, 2, 3)] == [0, 2, 5]
        assert client.check_keys(["/a", "/b"]) == [True, False]
        assert (client.peek_value("/a"), client.peek_value("/b"), store.check(["b"])) == (b"1", None, False)
        assert (store.get("a"), store.add("count", 0)) == (b"1", 5)

        assert not client.wait_for_keys(loop, ["/a", "/b"], time.monotonic() + 0.01)
        client.start_wait(["/a", "/b"])
        client.set_values([("/c", b"while waiting")])
        assert store.get("c") == b"while waiting"
        store.set("b", "2")
        assert client.wait_for_keys(loop, ["/a", "/b"], time.monotonic() + 5)
        assert client.get_values(["/b", "/large"]) == [b"2", large_value]

        client.start_wait(["/never"])  # the next request cancels it
        client.delete_key("/a")
        assert client.check_keys(["/a"]) == [False]
        # With a deadline of 0, the response to each WAIT races its cancellation.
        assert all(client.wait_for_keys(loop, ["/b"], 0) for _ in range(200))

        getattr(references.pop(), "close", lambda: None)()  # torch's server stops with its last reference
        with pytest.raises(StoreLostError, match="closed the connection"):
            client.wait_for_keys(loop, ["/never"], time.monotonic() + 5)


@pytest.mark.parametrize(
    ("response", "message"),
    [(b"", "stopped answering"), (struct.pack("=Q", 1 << 40), "closed")],
    ids=["no response", "oversized value"],
)
def test_missing_or_invalid_response_does_not_block_the_client(response, message):
    with socket.create_server(("127.0.0.1", 0)) as listener, open_client(listener.getsockname()[1], 0.1) as client:
        connection, _ = listener.accept()
        with connection, pytest.raises(StoreLostError, match=message):
            connection.sendall(response)
            client.get_values(["/a"])


def test_interrupt_cancels_a_request_that_is_blocked_in_the_worker_thread():
    worker_errors = []

    def interrupt_main_thread():
        """Runs once the request has blocked for one slice."""
        client.should_keep_waiting = None
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        return True

    def send_request():
        try:
            client.check_keys(["/a"])
        except BaseException as error:
            worker_errors.append(type(error))
            raise

    previous_handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with socket.create_server(("127.0.0.1", 0)) as listener, open_client(listener.getsockname()[1], 60) as client:
            client.should_keep_waiting = interrupt_main_thread
            with pytest.raises(KeyboardInterrupt):
                run_in_worker_thread(send_request)
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    assert worker_errors == [KeyboardInterrupt]
