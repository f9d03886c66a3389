"""Tests a link through many connections, whose source ports select different paths under ECMP or on a bond.

A scan times one burst on each connection in turn, to find a slow path. A loss test sends single segments far below the
link's throughput, so that a retransmission cannot be due to congestion that the test itself caused.

A burst is a length and that many bytes. The receiver replies with one byte when it has read them all.
"""

import asyncio
import contextlib
import socket
import statistics
import struct
import sys
import time
from collections.abc import Iterator

from netpick.model import addresses
from netpick.net.async_sockets import connect, receive_exactly, send_all, wait_readable, wait_writable
from netpick.net.event_loop import EventLoop
from netpick.probe import throughput_test, wire
from netpick.probe.listener import ProbeListener
from netpick.probe.requests import MAX_PATH_TEST_S, MAX_STREAMS_PER_FLOW, PathFlow, PathParams, PathStats, ProbeTarget
from netpick.probe.throughput_test import SETUP_TIMEOUT_S

_BURST_HEADER = struct.Struct("!I")
_MIN_BURST_BYTES = 32 << 10
_MAX_BURST_BYTES = 1 << 30
_BURST_TIMEOUT_S = 1.0  # outlasts two retransmission timeouts in a row
_LONG_BURST_S = 0.08  # long enough to be accurate on a busy CPU
_LONG_BURST_COUNT = 3
_SHORT_BURST_MARGIN = 0.15  # a slow path's queue or tokens let a short burst pass faster than a long one
_MAX_CONFIRMATIONS = 2
_BIND_ATTEMPTS = 8
_LOSS_CONNECT_TIMEOUT_S = 0.5  # a loss test does not wait for a lost SYN to be repeated
_LOSS_LOAD_FRACTION = 0.05  # of the link's throughput
_MIN_SEGMENT_INTERVAL_S = 0.001  # on each connection; the event loop's timers are no finer
_MIN_SEGMENT_BYTES, _MAX_SEGMENT_BYTES = 16, 1100
_FRAME_OVERHEAD_BYTES = 66  # the Ethernet, IPv4 and TCP headers
_LOSS_READ_INTERVAL_S = 0.01  # the receiver reads in batches, to save CPU time
_LOSS_SEND_TIMEOUT_S = 5.0
_MSG_EOR = socket.MSG_EOR if sys.platform == "linux" else 0  # keeps the kernel from merging segments


def run_path_test(loop: EventLoop, listener: ProbeListener, token: bytes, params: PathParams) -> tuple[PathStats, ...]:
    """Run this node's end of each of `params.flows` at once. Return the statistics of those that it sends, in order."""
    port_count = min(params.port_count, MAX_STREAMS_PER_FLOW)
    senders = [_Sender(token, flow, flow.peer, port_count) for flow in params.flows if flow.peer]
    started_at = time.monotonic()
    with contextlib.ExitStack() as stack:
        sender_tasks = [stack.enter_context(loop.run_in_background(sender.run(params))) for sender in senders]
        receivers = [
            _Receiver(loop, listener, range(flow.first_stream_id, flow.first_stream_id + port_count), params, stack)
            for flow in params.flows
            if not flow.peer
        ]

        def poll_flows() -> bool:
            for receiver in receivers:
                receiver.start_accepted_streams()
            return all(task.done() for task in sender_tasks) and all(receiver.is_done() for receiver in receivers)

        # The second wait is only for flows that have started.
        if not loop.run_until(started_at + 2 * SETUP_TIMEOUT_S, poll_flows):
            receivers = [receiver for receiver in receivers if receiver.tasks]
            loop.run_until(started_at + MAX_PATH_TEST_S, poll_flows)
    return tuple(sender.stats for sender in senders)


class _Receiver:
    """Serves the streams of one flow, as they arrive at `listener`. Closing `stack` cancels them."""

    def __init__(
        self,
        loop: EventLoop,
        listener: ProbeListener,
        stream_ids: range,
        params: PathParams,
        stack: contextlib.ExitStack,
    ) -> None:
        self.tasks: list[asyncio.Task[None]] = []
        self._loop = loop
        self._pending_streams = listener.pending_streams
        self._stream_ids = stream_ids
        self._read_interval_s = _LOSS_READ_INTERVAL_S if params.segment_count else 0.0
        self._stack = stack

    def start_accepted_streams(self) -> None:
        for stream_id in [stream_id for stream_id in self._pending_streams if stream_id in self._stream_ids]:
            coroutine = self._receive_bursts(self._pending_streams.pop(stream_id))
            self.tasks.append(self._stack.enter_context(self._loop.run_in_background(coroutine)))

    def is_done(self) -> bool:
        """Return whether the sender has finished. It closes all streams together, so one closed stream suffices."""
        return any(task.done() for task in self.tasks)

    async def _receive_bursts(self, sock: socket.socket) -> None:
        buffer = throughput_test.get_receive_buffer()
        with sock, contextlib.suppress(OSError):
            while True:
                await send_all(sock, b"!")  # the first one says that the stream is ready
                (remaining_bytes,) = _BURST_HEADER.unpack(await receive_exactly(sock, _BURST_HEADER.size))
                while remaining_bytes:
                    await (asyncio.sleep(self._read_interval_s) if self._read_interval_s else wait_readable(sock))
                    with contextlib.suppress(BlockingIOError):
                        byte_count = sock.recv_into(buffer, min(remaining_bytes, len(buffer)), wire.DISCARD_FLAGS)
                        if not byte_count:
                            return
                        remaining_bytes -= byte_count


class _Sender:
    """Runs one flow to `peer` through `port_count` connections. `stats` is empty unless the test completes."""

    def __init__(self, token: bytes, flow: PathFlow, peer: ProbeTarget, port_count: int) -> None:
        self.stats = PathStats()
        self._token = token
        self._flow = flow
        self._peer = peer
        self._port_count = port_count

    async def run(self, params: PathParams) -> None:
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            sockets = []
            for sock in _bind_consecutive_ports(addresses.get_family(self._peer.address), self._port_count):
                stack.callback(wire.close_with_reset, sock)
                sockets.append(sock)
            connect_timeout_s = _LOSS_CONNECT_TIMEOUT_S if params.segment_count else SETUP_TIMEOUT_S
            is_ready = await asyncio.gather(
                *(self._open_stream(index, sock, connect_timeout_s) for index, sock in enumerate(sockets))
            )
            ready_sockets = [sock for sock, ready in zip(sockets, is_ready, strict=True) if ready]
            if not ready_sockets:
                return
            if params.segment_count:
                self.stats = await self._measure_loss(ready_sockets, params.segment_count)
            elif None in is_ready:
                port = sockets[is_ready.index(None)].getsockname()[1]
                self.stats = PathStats(len(sockets), is_ready.count(None), port, 0.0, self._flow.gbit)
            else:
                self.stats = await self._scan_paths(ready_sockets, params.burst_s)

    async def _open_stream(self, index: int, sock: socket.socket, connect_timeout_s: float) -> bool | None:
        """Connect stream `index`. Return whether the receiver is ready, or None if the handshake got no response."""
        try:
            await connect(sock, wire.get_target_address(self._peer), time.monotonic() + connect_timeout_s)
        except OSError as error:
            return None if isinstance(error, TimeoutError) else False
        stream_id = self._flow.first_stream_id + index
        try:
            await send_all(
                sock, wire.REQUEST_HEADER.pack(self._token, self._peer.node_index, wire.KIND_STREAM, stream_id)
            )
            await receive_exactly(sock, 1, time.monotonic() + SETUP_TIMEOUT_S)
        except OSError:
            return False
        return True

    async def _scan_paths(self, sockets: list[socket.socket], burst_s: float) -> PathStats:
        """Time a burst of about `burst_s` on each of `sockets`, and repeat the slow ones until noise is ruled out."""
        gbits = {sock: await _time_burst(sock, self._flow.gbit, burst_s) for sock in sockets}
        # A shaper's unused tokens make the first burst too fast, so the maximum is no reference.
        fast_sockets = sorted(sockets, key=gbits.__getitem__)[(3 * len(sockets) - 1) // 4 :]
        reference_gbit = gbits[fast_sockets[0]]
        suspect_gbit = (self._flow.slow_ratio + _SHORT_BURST_MARGIN) * reference_gbit
        slow_sockets = []
        for sock in sockets:
            if 0 < gbits[sock] < suspect_gbit:
                gbits[sock] = max(gbits[sock], await _time_burst(sock, self._flow.gbit, burst_s))
            if gbits[sock] < suspect_gbit:
                slow_sockets.append(sock)

        # Each gets another reference, because a socket on the slow path can look fast while that path has tokens.
        slowest_sockets = sorted(slow_sockets, key=gbits.__getitem__)[:_MAX_CONFIRMATIONS]
        for sock, reference_socket in zip(slowest_sockets, fast_sockets, strict=False):
            if not gbits[sock]:
                return PathStats(len(sockets), len(slow_sockets), sock.getsockname()[1], 0.0, self._flow.gbit)
            if confirmed := await self._confirm_slow_path(sock, gbits[sock], reference_socket, reference_gbit):
                return PathStats(len(sockets), len(slow_sockets), sock.getsockname()[1], *confirmed)
        return PathStats(len(sockets), fast_gbit=round(reference_gbit, 6))

    async def _confirm_slow_path(
        self, sock: socket.socket, gbit: float, reference_socket: socket.socket, reference_gbit: float
    ) -> tuple[float, float] | None:
        """Return the Gbit/s of `sock` and of `reference_socket` in long bursts, or None unless the first stays slow.

        `gbit` and `reference_gbit` are those of their short bursts. The long ones alternate and have the same size, so
        that a busy CPU affects both.
        """
        size_gbit = min(max(gbit, reference_gbit / 2), 4 * gbit)
        slow_gbit, fast_gbits = 0.0, []
        for _ in range(_LONG_BURST_COUNT):
            sample_gbit = await _time_burst(sock, size_gbit, _LONG_BURST_S)
            if not 0 < sample_gbit < self._flow.slow_ratio * reference_gbit:
                return None
            slow_gbit = max(slow_gbit, sample_gbit)
            fast_gbits.append(await _time_burst(reference_socket, size_gbit, _LONG_BURST_S))
        fast_gbit = statistics.median(fast_gbits)
        # If the reference falls short of the link's throughput too, the timing is noisy, and the gap must be wider.
        if slow_gbit >= self._flow.slow_ratio * fast_gbit * min(1.0, fast_gbit / self._flow.gbit):
            return None
        return round(slow_gbit, 6), round(fast_gbit, 6)

    async def _measure_loss(self, sockets: list[socket.socket], segment_count: int) -> PathStats:
        """Send about `segment_count` paced segments through `sockets` in turn, and count those that were lost."""
        start_counts = [wire.read_segment_counts(sock) for sock in sockets]
        bytes_per_s = _LOSS_LOAD_FRACTION * max(self._flow.gbit, 0.001) * 1e9 / 8 / len(sockets)
        frame_bytes = int(bytes_per_s * _MIN_SEGMENT_INTERVAL_S)
        segment = bytes(min(max(frame_bytes - _FRAME_OVERHEAD_BYTES, _MIN_SEGMENT_BYTES), _MAX_SEGMENT_BYTES))
        interval_s = max(_MIN_SEGMENT_INTERVAL_S, (len(segment) + _FRAME_OVERHEAD_BYTES) / bytes_per_s)
        step_count = min(segment_count // len(sockets), int(_LOSS_SEND_TIMEOUT_S / 2 / interval_s))
        deadline = time.monotonic() + 2 * _LOSS_SEND_TIMEOUT_S
        for sock in sockets:
            await send_all(sock, _BURST_HEADER.pack(step_count * len(segment)), deadline)
        for _ in range(step_count):
            next_step_at = time.monotonic() + interval_s  # a late step is not made up for, which would be a burst
            for sock in sockets:
                sent_bytes = 0
                with contextlib.suppress(BlockingIOError):
                    sent_bytes = sock.send(segment, _MSG_EOR)
                await send_all(sock, segment[sent_bytes:], deadline)
            await asyncio.sleep(next_step_at - time.monotonic())
        for sock in sockets:
            await receive_exactly(sock, 1, deadline)

        sent_count = lost_count = 0
        for sock, start in zip(sockets, start_counts, strict=True):
            if start and (end := wire.read_segment_counts(sock)):
                sent_count += end.sent - start.sent
                lost_count += max(0, end.lost - start.lost)
        return PathStats(len(sockets), sent_segments=sent_count, lost_segments=lost_count)


def _bind_consecutive_ports(family: socket.AddressFamily, count: int) -> Iterator[socket.socket]:
    """Yield `count` sockets whose ports follow an ephemeral one, skipping those in use.

    Linux gives connect() only even ports, and those never reach half of the paths of a hash such as a bond's XOR.
    """
    port = 0
    for _ in range(count):
        sock = socket.socket(family)
        for candidate in range(port, min(port + _BIND_ATTEMPTS, 1 << 16)):
            with contextlib.suppress(OSError):  # if none can be bound, connect() picks a port
                sock.bind(("", candidate))
                port = sock.getsockname()[1] + 1
                break
        yield sock


async def _time_burst(sock: socket.socket, expected_gbit: float, duration_s: float) -> float:
    """Send what takes `duration_s` at `expected_gbit` on `sock`, and return the Gbit/s that it achieved.

    After a timeout the result is 0, and `sock` is unusable.
    """
    byte_count = min(max(int(expected_gbit * 1e9 / 8 * duration_s), _MIN_BURST_BYTES), _MAX_BURST_BYTES)
    payload = memoryview(throughput_test.get_payload())
    deadline = time.monotonic() + _BURST_TIMEOUT_S + 10 * duration_s
    started_at = time.perf_counter()
    try:
        await send_all(sock, _BURST_HEADER.pack(byte_count), deadline)
        remaining_bytes = byte_count
        while remaining_bytes:
            try:
                remaining_bytes -= sock.send(payload[:remaining_bytes])
            except BlockingIOError:
                if not await wait_writable(sock, deadline):
                    return 0.0
        await receive_exactly(sock, 1, deadline)
    except TimeoutError:
        return 0.0
    return byte_count * 8 / (time.perf_counter() - started_at) / 1e9
