"""A TCPStore client that honours timeouts. torch's own client can block indefinitely on a server that never responds.

Discovery tries many endpoints concurrently with the coroutines `connect_to_store` and `peek_keys`. The socket that it
selects then becomes a `StoreClient`.
"""

import contextlib
import socket
import ssl
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Self

from netpick.host.interfaces import get_socket_address
from netpick.model import addresses
from netpick.net.async_sockets import complete_tls_handshake, connect, receive_exactly, send_all
from netpick.net.event_loop import EventLoop
from netpick.net.sockets import enable_reset_on_close
from netpick.net.worker import raise_if_cancelled
from netpick.store import fork_safety, protocol
from netpick.store.tls import TlsContexts

_MAX_SEGMENT_SIZE = 1200  # fits any tunnel, so that an MTU black hole cannot hang the rendezvous
_RECEIVE_BUFFER_SIZE = 1 << 16  # holds a whole TLS record, so that OpenSSL buffers nothing that poll() would miss
_IO_SLICE_S = 0.5  # the longest that one send or recv blocks


class StoreLostError(Exception):
    """The connection is unusable: the store timed out (`is_timeout`), closed it, or violated the protocol."""

    def __init__(self, is_timeout: bool = False) -> None:
        super().__init__("stopped answering" if is_timeout else "closed the connection")
        self.is_timeout = is_timeout


async def connect_to_store(host: str, port: int, deadline: float) -> socket.socket:
    """Return a socket that is connected to the numeric `host`. Raise OSError, or TimeoutError at `deadline`."""
    with contextlib.ExitStack() as cleanup:
        sock = cleanup.enter_context(fork_safety.create_client_socket(addresses.get_family(host)))
        with contextlib.suppress(OSError, AttributeError):  # Windows has no TCP_MAXSEG
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, _MAX_SEGMENT_SIZE)
        await connect(sock, get_socket_address(host, port), deadline)
        if sock.getsockname() == sock.getpeername():  # TCP simultaneous open lets a socket connect to itself
            enable_reset_on_close(sock)
            raise ConnectionRefusedError
        cleanup.pop_all()
    return sock


async def start_tls(sock: socket.socket, tls: TlsContexts | None, deadline: float) -> socket.socket:
    """Return a TLS socket that replaces `sock`, or `sock` itself without `tls`. A failed handshake closes it."""
    if tls is None:
        return sock
    with contextlib.ExitStack() as cleanup:
        tls_sock = cleanup.enter_context(_wrap_socket(sock, tls))
        await complete_tls_handshake(tls_sock, deadline)
        cleanup.pop_all()
    return tls_sock


def _wrap_socket(sock: socket.socket, tls: TlsContexts) -> ssl.SSLSocket:
    with fork_safety.block_forks():
        return fork_safety.register_socket(tls.client.wrap_socket(sock, do_handshake_on_connect=False))


async def peek_keys(
    sock: socket.socket, keys: Sequence[str], deadline: float, *, is_first_request: bool
) -> list[bytes | None]:
    """Return the value of each of `keys`, or None for a missing one, in one round trip.

    Raises ProtocolError if the peer is not a TCPStore, and TlsRequiredError if it is one that requires TLS.
    """
    handshake = protocol.VALIDATE_REQUEST if is_first_request else b""
    # The leading CHECK has a one-byte response, which identifies the peer before any size prefix is trusted.
    request = handshake + protocol.encode_checks(keys[:1]) + b"".join(map(protocol.encode_peek, keys))
    await send_all(sock, request, deadline)
    status = await receive_exactly(sock, protocol.STATUS_SIZE, deadline)
    if protocol.TLS_REQUIRED_RESPONSE.startswith(status):
        remainder = await receive_exactly(sock, len(protocol.TLS_REQUIRED_RESPONSE) - len(status), deadline)
        if status + remainder == protocol.TLS_REQUIRED_RESPONSE:
            raise protocol.TlsRequiredError
    protocol.validate_status(status[0])
    values = []
    for _ in keys:
        size = protocol.decode_value_size(await receive_exactly(sock, protocol.INTEGER_SIZE, deadline))
        values.append(protocol.decode_peeked_value(await receive_exactly(sock, size, deadline)))
    return values


class StoreClient:
    """One connection to a TCPStore, over the connected socket `sock`.

    Each call blocks, and raises StoreLostError after `io_timeout_s` without a response. Only `wait_for_keys` runs the
    event loop's tasks meanwhile.
    """

    def __init__(self, sock: socket.socket, io_timeout_s: float) -> None:
        self.sock = sock
        self.io_timeout_s = io_timeout_s
        self.host, self.port = sock.getpeername()[:2]
        local_host, local_port = sock.getsockname()[:2]
        self.local_address: tuple[str, int] = (addresses.normalize_address(local_host), local_port)
        # Called after each _IO_SLICE_S without a response. While it returns True, `io_timeout_s` does not apply.
        self.should_keep_waiting: Callable[[], bool] | None = None
        self._receive_buffer = bytearray()
        self._send_buffer = b""
        self._blocked_s = 0.0  # in the current read or write
        self._is_response_pending = False
        self._is_wait_pending = False
        sock.settimeout(_IO_SLICE_S)

    @classmethod
    def connect(cls, host: str, port: int, io_timeout_s: float, tls: TlsContexts | None = None) -> Self:
        """Open a connection to the numeric `host`, over `tls` if set. Each step blocks for up to `io_timeout_s`."""
        with contextlib.ExitStack() as cleanup:
            sock = cleanup.enter_context(fork_safety.create_client_socket(addresses.get_family(host)))
            sock.settimeout(io_timeout_s)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.connect((host, port))
            if tls:
                sock = cleanup.enter_context(_wrap_socket(sock, tls))
                sock.do_handshake()
            client = cls(sock, io_timeout_s)
            cleanup.pop_all()
        client._send_buffer = protocol.VALIDATE_REQUEST
        return client

    def set_outage_timeout(self, timeout_s: int | None) -> None:
        """Make Linux close the connection after `timeout_s` without acknowledged packets. None disables that.

        A store process that is merely stalled keeps the connection, because its kernel still acknowledges. After a long
        outage, a new connection works at once, whereas the old one's next retransmission may be minutes away.
        """
        with contextlib.suppress(OSError, AttributeError):
            self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, timeout_s is not None)
            self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * (timeout_s or 0))
            if timeout_s is not None:
                self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, timeout_s)
                self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)

    def set_values(self, items: Iterable[tuple[str, bytes]], flush: bool = True) -> None:
        """Write the `(key, value)` pairs in `items`. SET has no response, so this also works during a pending wait.

        Without `flush`, they are buffered and share a packet with the next request.
        """
        self._send_buffer += b"".join(protocol.encode_set(key, value) for key, value in items)
        if flush:
            self.flush()

    def flush(self) -> None:
        """Send the buffered writes."""
        self._write_bytes(b"")

    def get_values(self, keys: Sequence[str]) -> list[bytes]:
        """Return the values of `keys`. All must exist: the server disconnects a client that gets a missing key."""
        if not keys:
            return []
        self._send_request(protocol.encode_multi_get(keys))
        return self._read_values(len(keys))

    def peek_value(self, key: str) -> bytes | None:
        """Return the value of `key`, or None if it is missing."""
        self._send_request(protocol.encode_peek(key))
        (value,) = self._read_values(1)
        return protocol.decode_peeked_value(value)

    def check_keys(self, keys: Sequence[str]) -> list[bool]:
        """Return whether each of `keys` exists."""
        response = self._execute_request(protocol.encode_checks(keys), len(keys) * protocol.STATUS_SIZE)
        return [protocol.is_ready(status) for status in response]

    def increment_counter(self, key: str, amount: int) -> int:
        """Add `amount` to the counter `key`, which starts at 0, and return its new value."""
        return protocol.decode_integer(self._execute_request(protocol.encode_add(key, amount), protocol.INTEGER_SIZE))

    def delete_key(self, key: str) -> None:
        self._execute_request(protocol.encode_delete(key), protocol.INTEGER_SIZE)

    def start_wait(self, keys: Sequence[str]) -> None:
        """Send a WAIT for `keys`, unless one is pending. `sock` becomes readable once they all exist.

        Any later request cancels it, except for `set_values`, `flush` and `wait_for_keys`.
        """
        if self._is_wait_pending:
            self.flush()
            return
        self._send_request(protocol.encode_wait(keys))
        self._is_response_pending = False
        self._is_wait_pending = True

    def wait_for_keys(self, loop: EventLoop, keys: Sequence[str], deadline: float) -> bool:
        """Run `loop` until all of `keys` exist or until `deadline`, and return whether they exist."""
        self.start_wait(keys)
        if not loop.wait_readable(self.sock, deadline):
            return self._cancel_wait()
        self._is_wait_pending = False
        self._read_status()
        return True

    def close(self) -> None:
        self.sock.close()

    def _cancel_wait(self) -> bool:
        """Cancel the pending WAIT, and return whether it had completed first."""
        self._is_wait_pending = False
        has_completed = protocol.is_ready(self._execute_request(protocol.CANCEL_WAIT_REQUEST, protocol.STATUS_SIZE)[0])
        if has_completed:  # that was the response to WAIT, and the response to CANCEL_WAIT follows
            self._read_status()
        return has_completed

    def _read_status(self) -> None:
        """Consume the status byte of a request that has already been sent."""
        self._execute_request(b"", protocol.STATUS_SIZE)

    def _read_values(self, count: int) -> list[bytes]:
        values = []
        for _ in range(count):
            try:
                size = protocol.decode_value_size(self._read_bytes(protocol.INTEGER_SIZE))
            except protocol.ProtocolError:
                raise StoreLostError from None
            values.append(self._read_bytes(size))
        self._is_response_pending = False
        return values

    def _execute_request(self, request: bytes, response_size: int) -> bytes:
        self._send_request(request)
        response = self._read_bytes(response_size)
        self._is_response_pending = False
        return response

    def _send_request(self, request: bytes) -> None:
        if self._is_response_pending:  # the response to an interrupted request would be mistaken for this one's
            raise StoreLostError
        if self._is_wait_pending:
            self._cancel_wait()
        self._is_response_pending = True
        self._write_bytes(request)

    def _write_bytes(self, data: bytes) -> None:
        self._blocked_s = 0.0
        remaining = memoryview(self._send_buffer + data)
        self._send_buffer = b""
        while remaining:
            sent_size = self._call_with_timeout(self.sock.send, remaining)
            remaining = remaining[sent_size:]

    def _read_bytes(self, size: int) -> bytes:
        self._blocked_s = 0.0
        while len(self._receive_buffer) < size:
            chunk = self._call_with_timeout(self.sock.recv, _RECEIVE_BUFFER_SIZE)
            if not chunk:
                raise StoreLostError
            self._receive_buffer += chunk
        data = bytes(self._receive_buffer[:size])
        del self._receive_buffer[:size]
        return data

    def _call_with_timeout[Result](self, socket_call: Callable[..., Result], argument: object) -> Result:
        """Return `socket_call(argument)`, retrying it until the current read or write has blocked for `io_timeout_s`.

        Each attempt counts as at most _IO_SLICE_S, so time for which this process was suspended is not attributed to
        the store. Cancellation is checked only after an attempt has timed out, because an interrupted request leaves
        the connection unusable for reporting the interrupt.
        """
        is_timeout_suspended = False
        while is_timeout_suspended or self._blocked_s < self.io_timeout_s:
            started_at = time.monotonic()
            try:
                return socket_call(argument)
            except OSError as error:
                if error.errno is not None:  # the socket's own timeout has no errno
                    raise StoreLostError(is_timeout=not isinstance(error, ConnectionError | ssl.SSLError)) from None
            finally:
                self._blocked_s += min(time.monotonic() - started_at, _IO_SLICE_S)
            raise_if_cancelled()
            is_timeout_suspended = self.should_keep_waiting is not None and self.should_keep_waiting()
        raise StoreLostError(is_timeout=True)
