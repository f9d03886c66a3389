"""A server for the part of the TCPStore protocol that netpick uses, which needs no torch.

It runs in a thread of its own, because the leader makes blocking calls to it. No socket call blocks that thread, and
its memory is bounded whatever its peers send.

By default it defers plain torch clients, since the job cannot take it over. From torch 2.5, a client sends PING when
it connects, and connects again if it loses the connection before the response. So PING gets no response here, and the
client reaches the job's own store after this server has closed.
"""

import contextlib
import enum
import errno
import selectors
import socket
import ssl
import threading
import time
from collections.abc import Mapping

from netpick.model import addresses
from netpick.output import log
from netpick.store import protocol
from netpick.store.database import ClientState, Database
from netpick.store.requests import RequestDecoder
from netpick.store.server import StoreServer
from netpick.store.tls import TlsContexts

MAX_BUFFERED_SIZE = 128 << 20  # for the incomplete requests, waits and unsent responses of all connections together
_MAX_BACKLOG_SIZE = 1 << 20  # a connection with this much unsent output is not read, until its client catches up
# A connection transfers at most this much before the others get their turn. It must hold a whole TLS record, or
# decrypted data would remain in OpenSSL's buffer, where the selector does not see it.
_RECEIVE_SIZE = 16 << 10
_SEND_SIZE = 256 << 10
_ACCEPT_BATCH_SIZE = 64
_ACCEPT_RETRY_DELAY_S = 0.01
_TLS_HANDSHAKE_RECORD = b"\x16"  # the first byte of a ClientHello
_WOULD_BLOCK_ERRORS = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class _Phase(enum.Enum):
    AWAITING_CLIENT_HELLO = enum.auto()
    HANDSHAKING = enum.auto()
    SERVING = enum.auto()
    DISCARDING = enum.auto()  # input is ignored. The connection stays open, so that no reset overtakes a TLS alert.


class _Connection(ClientState):
    def __init__(self, sock: socket.socket, address: tuple[str, int], phase: _Phase) -> None:
        super().__init__()
        self.sock = sock
        self.descriptor = sock.fileno()  # stays the same when TLS wraps `sock`
        self.address = address
        self.phase = phase
        self.decoder = RequestDecoder()
        self.events = selectors.EVENT_READ  # as registered with the selector
        self.buffered_size = 0  # as counted towards MAX_BUFFERED_SIZE


class BuiltinStoreServer(StoreServer):
    """Serves up to `max_connection_count` clients on `port`, over `tls` if set, starting with `initial_values`."""

    def __init__(
        self,
        port: int,
        tls: TlsContexts | None = None,
        initial_values: Mapping[str, bytes] | None = None,
        max_connection_count: int = 1024,
    ) -> None:
        self._tls = tls
        self._max_connection_count = max_connection_count
        self._database = Database[_Connection](initial_values or {})
        self._connections: dict[_Connection, None] = {}  # oldest first
        self._buffered_size = 0
        self._resources = contextlib.ExitStack()
        super().__init__(port, tls)

    def get_client_addresses(self) -> set[tuple[str, int]]:
        return {connection.address for connection in self._connections.copy()}

    def _start_serving(self, listener: socket.socket) -> None:
        enter_context = self._resources.enter_context
        self._listener = enter_context(socket.socket(fileno=listener.detach()))
        self._listener.setblocking(False)
        self._selector = enter_context(selectors.DefaultSelector())
        stop_receiver, stop_sender = map(enter_context, socket.socketpair())
        for sock in (self._listener, stop_receiver):
            self._selector.register(sock, selectors.EVENT_READ)
        thread = threading.Thread(target=self._run_server, name="netpick-store", daemon=True)
        thread.start()
        self._resources.callback(thread.join)
        self._resources.callback(stop_sender.send, b"\0")

    def _stop_serving(self) -> None:
        self._resources.close()

    def _run_server(self) -> None:
        """Serve until the stop socket is readable. If this fails, the leader notices the loss of its connection."""
        try:
            while True:
                for key, _ in self._selector.select():
                    if key.data:
                        self._serve_connection(key.data)
                    elif key.fileobj is self._listener:
                        self._accept_connections()
                    else:
                        return
                while self._database.woken_clients:
                    self._serve_connection(self._database.woken_clients.pop())
        except Exception as error:
            log.debug("store: the server failed", exc_info=error)
        finally:
            self._listener.close()  # first, so that a client that sees its connection reset cannot connect again
            for connection in self._connections:
                connection.sock.close()

    def _accept_connections(self) -> None:
        for _ in range(_ACCEPT_BATCH_SIZE):
            try:
                sock, (host, port, *_) = self._listener.accept()
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE) and not self._evict_unvalidated_connection():
                    time.sleep(_ACCEPT_RETRY_DELAY_S)  # the listener stays readable
                return
            if len(self._connections) >= self._max_connection_count and not self._evict_unvalidated_connection():
                sock.close()
                continue
            sock.setblocking(False)
            with contextlib.suppress(OSError):  # on macOS, if the peer has already reset the connection
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            phase = _Phase.AWAITING_CLIENT_HELLO if self._tls else _Phase.SERVING
            connection = _Connection(sock, (addresses.normalize_address(host), port), phase)
            self._connections[connection] = None
            self._selector.register(connection.descriptor, connection.events, connection)
            self._serve_connection(connection)

    def _evict_unvalidated_connection(self) -> bool:
        """Close the oldest connection that has sent no valid request, and return whether there was one."""
        connection = next((each for each in self._connections if not each.decoder.is_validated), None)
        if connection:
            self._close_connection(connection, "too many connections")
        return connection is not None

    def _serve_connection(self, connection: _Connection) -> None:
        """Make the progress that `connection` can make without blocking."""
        if connection not in self._connections:  # closed earlier in this iteration
            return
        try:
            events = self._advance_connection(connection)
        except (OSError, ValueError) as error:
            self._close_connection(connection, str(error))
            return
        if events != connection.events:
            connection.events = events
            self._selector.modify(connection.descriptor, events, connection)
        buffered_size = connection.decoder.memory_size + connection.wait_memory_size + len(connection.output)
        self._buffered_size += buffered_size - connection.buffered_size
        connection.buffered_size = buffered_size
        while self._buffered_size > MAX_BUFFERED_SIZE:
            self._close_connection(max(self._connections, key=lambda each: each.buffered_size), "buffers are full")

    def _advance_connection(self, connection: _Connection) -> int:
        """Do the I/O of `connection`'s phase, and return the selector events to wait for."""
        try:
            if connection.phase is _Phase.AWAITING_CLIENT_HELLO:
                self._start_handshake(connection)
            if connection.phase is _Phase.HANDSHAKING:
                self._continue_handshake(connection)
            if connection.phase is _Phase.SERVING:
                return self._exchange_data(connection)
            if not socket.socket.recv(connection.sock, _RECEIVE_SIZE):  # below TLS, which may have failed
                raise ConnectionResetError("closed by the client")
        except ssl.SSLWantWriteError:
            return selectors.EVENT_WRITE
        except _WOULD_BLOCK_ERRORS:
            pass
        return selectors.EVENT_READ

    def _start_handshake(self, connection: _Connection) -> None:
        assert self._tls
        first_byte = connection.sock.recv(1, socket.MSG_PEEK)
        if not first_byte:
            raise ConnectionResetError("closed by the client")
        if first_byte == _TLS_HANDSHAKE_RECORD:
            connection.sock = self._tls.server.wrap_socket(
                connection.sock, server_side=True, do_handshake_on_connect=False
            )
            connection.phase = _Phase.HANDSHAKING
        else:
            connection.sock.send(protocol.TLS_REQUIRED_RESPONSE)
            self._reject_tls_client(connection, "it does not use TLS")

    def _continue_handshake(self, connection: _Connection) -> None:
        assert isinstance(connection.sock, ssl.SSLSocket)
        try:
            connection.sock.do_handshake()
            connection.phase = _Phase.SERVING
        except (*_WOULD_BLOCK_ERRORS, ssl.SSLEOFError):
            raise
        except ssl.SSLError as error:
            self._reject_tls_client(connection, error.reason)

    def _reject_tls_client(self, connection: _Connection, reason: str) -> None:
        log.debug("store: TLS handshake with %s failed: %s", connection.address[0], reason)
        self.rejected_tls_address = connection.address[0]
        connection.phase = _Phase.DISCARDING

    def _exchange_data(self, connection: _Connection) -> int:
        """Receive and execute requests, and send the responses. Return the selector events to wait for."""
        output, is_closed = connection.output, False
        is_backlogged = self._execute_requests(connection)
        if not is_backlogged:
            with contextlib.suppress(*_WOULD_BLOCK_ERRORS):
                data = connection.sock.recv(_RECEIVE_SIZE)
                is_closed = not data
                connection.decoder.feed_data(data)
            is_backlogged = self._execute_requests(connection)
        if output:
            with contextlib.suppress(*_WOULD_BLOCK_ERRORS):
                del output[: connection.sock.send(output[:_SEND_SIZE])]
        if is_closed:
            raise ConnectionResetError("closed by the client")
        if is_backlogged:
            return selectors.EVENT_WRITE
        return selectors.EVENT_READ | (selectors.EVENT_WRITE if output else 0)

    def _execute_requests(self, connection: _Connection) -> bool:
        """Execute the complete requests of `connection`. Return True if its unsent output stopped that early."""
        while len(connection.output) < _MAX_BACKLOG_SIZE:
            request = connection.decoder.decode_request() if connection.phase is _Phase.SERVING else None
            if request is None:
                return False
            if request.query_type is protocol.QueryType.PING and self.defers_torch_clients:
                self._defer_torch_client(connection)
            else:
                self._database.execute_request(connection, request)
        return True

    def _defer_torch_client(self, connection: _Connection) -> None:
        log.debug("store: a plain torch client connected from %s", connection.address[0])
        self.has_deferred_client = True
        connection.phase = _Phase.DISCARDING

    def _close_connection(self, connection: _Connection, reason: str) -> None:
        log.debug("store: closing the connection from %s port %d: %s", *connection.address, reason)
        self._database.cancel_wait(connection)
        self._selector.unregister(connection.descriptor)
        connection.sock.close()
        del self._connections[connection]
        self._buffered_size -= connection.buffered_size
