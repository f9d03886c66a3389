"""The TCP listener that the other nodes' probes connect to."""

import asyncio
import contextlib
import hmac
import socket
import sys

from netpick.model import addresses
from netpick.net.async_sockets import receive_exactly, wait_readable
from netpick.net.event_loop import EventLoop
from netpick.net.sockets import create_listener
from netpick.probe import wire

# With the connectivity check's sockets and the leader's store, this stays under the usual limit of 1024 open files.
_MAX_CONNECTIONS = 256
_ACCEPT_BATCH_SIZE = 32
_ACCEPT_RETRY_DELAY_S = 0.01
_DEFER_ACCEPT_S = 5


class ProbeListener:
    """Serves probes that carry `token` and are addressed to `node_index`, until `loop` is closed.

    It replies to echo requests itself. It never starts a throughput test: a stream's connection stays in
    `pending_streams` until a request from the leader claims it.
    """

    def __init__(self, loop: EventLoop, token: bytes, node_index: int) -> None:
        self.pending_streams: dict[int, socket.socket] = {}  # by stream id
        self.request_count = 0  # valid requests so far
        self._loop = loop
        self._token = token
        self._node_index = node_index
        self._connection_tasks: dict[socket.socket, asyncio.Task[None]] = {}  # oldest first

        listener = create_listener(0)  # an ephemeral port, as NCCL and Gloo use
        listener.setblocking(False)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if sys.platform == "linux":  # wake up once for each connection, when its request has arrived
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, _DEFER_ACCEPT_S)
        self.port: int = listener.getsockname()[1]
        loop.spawn(self._accept_connections(listener))

    async def _accept_connections(self, listener: socket.socket) -> None:
        """Accept on `listener` until cancelled, and then close it and all pending streams."""
        try:
            while await wait_readable(listener):
                try:
                    for _ in range(_ACCEPT_BATCH_SIZE):
                        sock, peer = listener.accept()
                        self._start_serving(sock, addresses.normalize_address(peer[0]))
                except (BlockingIOError, ConnectionError):
                    pass
                except OSError:  # temporarily out of file descriptors
                    await asyncio.sleep(_ACCEPT_RETRY_DELAY_S)
        finally:
            for sock in (listener, *self.pending_streams.values()):
                sock.close()

    def _start_serving(self, sock: socket.socket, peer_address: str) -> None:
        """Serve `sock` in a task. At the limit, drop the oldest connection, so idle clients cannot block the job's."""
        if len(self._connection_tasks) >= _MAX_CONNECTIONS:
            oldest_socket = next(iter(self._connection_tasks))
            self._loop.cancel(self._connection_tasks.pop(oldest_socket))
        sock.setblocking(False)
        task = self._loop.spawn(self._serve_connection(sock, peer_address))
        if not task.done():
            self._connection_tasks[sock] = task

    async def _serve_connection(self, sock: socket.socket, peer_address: str) -> None:
        """Handle the one request on `sock`. An invalid request gets no reply."""
        is_pending_stream = False
        try:
            with contextlib.suppress(OSError):
                header = await receive_exactly(sock, wire.REQUEST_HEADER.size)
                token, node_index, kind, argument = wire.REQUEST_HEADER.unpack(header)
                if not hmac.compare_digest(token, self._token) or node_index != self._node_index:
                    return
                self.request_count += 1
                if kind == wire.KIND_STREAM:
                    is_pending_stream = self._add_pending_stream(argument, sock)
                elif wire.REPLY_HEADER.size <= argument <= wire.MAX_ECHO_BYTES:
                    await receive_exactly(sock, argument - wire.REQUEST_HEADER.size)
                    reply_header = wire.REPLY_HEADER.pack(wire.REPLY_MAGIC, peer_address.encode())
                    await wire.send_padded(sock, reply_header, argument)
        finally:
            self._connection_tasks.pop(sock, None)
            if not is_pending_stream:
                sock.close()

    def _add_pending_stream(self, stream_id: int, sock: socket.socket) -> bool:
        """Keep `sock` for a throughput test. Return False if `stream_id` is a duplicate or too many are pending."""
        if stream_id in self.pending_streams or len(self.pending_streams) >= _MAX_CONNECTIONS:
            return False
        self.pending_streams[stream_id] = sock
        return True
