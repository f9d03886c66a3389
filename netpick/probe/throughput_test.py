"""Measures the throughput and latency of TCP streams.

Each end of a stream runs in its own thread: the socket calls release the GIL, so the streams use several cores.
"""

import contextlib
import functools
import mmap
import os
import socket
import threading
import time
from collections import Counter
from concurrent.futures import Future

from msgspec import Struct

from netpick.model import addresses
from netpick.net.event_loop import EventLoop
from netpick.probe import timing, wire
from netpick.probe.listener import ProbeListener
from netpick.probe.requests import MAX_STREAMS_PER_FLOW, Flow, FlowStats, ThroughputParams
from netpick.probe.timing import InterfaceLoad, ProgressSamples, ThreadLoad

SETUP_TIMEOUT_S = 2.5  # covers one retransmission of a lost SYN, and a peer that gets its request late
MAX_TEST_DURATION_S = 60.0
_MAX_BYTES_PER_S = 50e9  # 400 Gbit/s: no stream gets near it, but it makes the limit on bytes sent explicit
_SEND_CHUNK_BYTES = 1 << 20
_RANDOM_BLOCK_BYTES = 1 << 16
_STALL_POLL_INTERVAL_S = 0.1  # how often a thread on a stalled stream checks its deadline
_MIN_SAMPLE_INTERVAL_S = 0.0002


def run_throughput_test(
    loop: EventLoop, listener: ProbeListener, token: bytes, params: ThroughputParams
) -> tuple[FlowStats, ...]:
    """Run this node's end of each of `params.flows` at once, and return their statistics in the same order.

    A flow that cannot be set up has a throughput of 0.
    """
    setup_deadline = time.monotonic() + SETUP_TIMEOUT_S
    interface_load = InterfaceLoad()
    runners = [_FlowRunner(loop, token, params, flow) for flow in params.flows]
    try:
        _start_streams(loop, listener, runners, setup_deadline)
        deadline = setup_deadline + get_max_test_duration(params.duration_s)
        loop.run_until(deadline, lambda: all(runner.is_done() for runner in runners))
    finally:
        for runner in runners:
            runner.stop()
    interface_load.stop()
    background_gbit = _compute_background_gbit(runners, interface_load)
    return tuple(runner.build_stats(background_gbit[runner.flow.interface]) for runner in runners)


def get_max_test_duration(duration_s: float) -> float:
    """Return the most seconds that a test of `duration_s` can take, if a peer has stopped responding."""
    return 2 * min(duration_s, MAX_TEST_DURATION_S) + SETUP_TIMEOUT_S + 0.5


class _StreamStats(Struct):
    """The measurements of one end of one stream."""

    byte_count: int = 0  # sent or received
    progress: ProgressSamples = []  # only the receiver has any
    cpu_fraction: float = 0.0
    cpu_wait_fraction: float = 0.0
    retransmits: int | None = None
    rtts: tuple[float, ...] = ()
    network_limited_s: float | None = None


class _FlowRunner:
    """Runs this node's end of one flow. Its streams start together and end together."""

    def __init__(self, loop: EventLoop, token: bytes, params: ThroughputParams, flow: Flow) -> None:
        stream_count = min(params.stream_count, MAX_STREAMS_PER_FLOW)
        self.flow = flow
        self.stream_ids = range(flow.first_stream_id, flow.first_stream_id + stream_count)
        self._loop = loop
        self._token = token
        self._params = params
        self._duration_s = min(params.duration_s, MAX_TEST_DURATION_S)
        self._all_connected = threading.Barrier(stream_count, timeout=SETUP_TIMEOUT_S)
        self._close_lock = threading.Lock()  # so that no thread shuts down a descriptor that another has just freed
        self._sockets: list[socket.socket] = []
        self._futures: list[Future[_StreamStats]] = []
        self._first_byte_at: float | None = None

    def start_stream(self, stream_id: int, sock: socket.socket) -> None:
        """Run one stream in a new thread, which closes `sock`. It connects `sock` first if the flow has a `peer`."""
        self._sockets.append(sock)
        self._futures.append(self._loop.start_thread(functools.partial(self._run_stream, stream_id, sock)))

    def is_done(self) -> bool:
        return all(future.done() for future in self._futures)

    def stop(self) -> None:
        """Interrupt every thread that is still running."""
        self._all_connected.abort()
        self._shut_down_sockets(socket.SHUT_RDWR)

    def estimate_max_bytes(self, elapsed_s: float) -> int:
        """Return the most bytes that this flow moved in `elapsed_s`. Data still arrives after the last read."""
        counted_bytes = sum(stream.byte_count for stream in self._get_finished_streams())
        return max(counted_bytes, int(self._compute_gbit() * 1e9 / 8 * elapsed_s))

    def build_stats(self, background_gbit: float) -> FlowStats:
        streams = self._get_finished_streams() or [_StreamStats()]
        retransmits = [stream.retransmits for stream in streams if stream.retransmits is not None]
        limited_times = [stream.network_limited_s for stream in streams if stream.network_limited_s is not None]
        progress = streams[0].progress
        byte_counts = [stream.byte_count for stream in streams]
        return FlowStats(
            gbit=self._compute_gbit(),
            cpu_fraction=round(sum(stream.cpu_fraction for stream in streams) / len(streams), 3),
            cpu_wait_fraction=round(sum(stream.cpu_wait_fraction for stream in streams) / len(streams), 3),
            retransmits=sum(retransmits) if retransmits else None,
            rtts=streams[0].rtts,
            background_gbit=round(background_gbit, 6),
            network_limited_s=sum(limited_times) / len(limited_times) if limited_times else None,
            elapsed_s=round(progress[-1][0] - progress[0][0], 6) if progress else 0.0,
            min_stream_ratio=round(min(byte_counts) * len(streams) / sum(byte_counts), 3) if any(byte_counts) else 1.0,
        )

    def _get_finished_streams(self) -> list[_StreamStats]:
        return [future.result() for future in self._futures if future.done()]

    def _compute_gbit(self) -> float:
        progress = timing.merge_streams([stream.progress for stream in self._get_finished_streams()])
        return timing.compute_gbit(progress, self._params.warmup_fraction)

    def _shut_down_sockets(self, how: int) -> None:
        with self._close_lock:
            for sock in self._sockets:
                with contextlib.suppress(OSError):
                    sock.shutdown(how)

    def _run_stream(self, stream_id: int, sock: socket.socket) -> _StreamStats:
        """Set up and measure one stream. After a socket error, the statistics hold what was measured until then."""
        stats = _StreamStats()
        try:
            if self._set_up_stream(stream_id, sock):
                thread_load = ThreadLoad()
                self._measure_stream(sock, stats)
                stats.cpu_fraction, stats.cpu_wait_fraction = thread_load.get_cpu_fractions()
        except (OSError, threading.BrokenBarrierError):
            self._all_connected.abort()
        finally:
            with self._close_lock:
                wire.close_with_reset(sock)
        return stats

    def _set_up_stream(self, stream_id: int, sock: socket.socket) -> bool:
        """Connect if needed, and wait until the receiver can time all streams. Return False if it closed instead."""
        sock.settimeout(SETUP_TIMEOUT_S)
        if peer := self.flow.peer:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.connect(wire.get_target_address(peer))
            sock.sendall(wire.REQUEST_HEADER.pack(self._token, peer.node_index, wire.KIND_STREAM, stream_id))
        if self.flow.is_sender:
            return bool(sock.recv(1))
        self._all_connected.wait()
        sock.sendall(b"!")
        return True

    def _measure_stream(self, sock: socket.socket, stats: _StreamStats) -> None:
        """Run this end's part of the latency or throughput test on `sock`, and record it in `stats`."""
        ping_count = self._params.ping_count
        if ping_count and self.flow.is_sender:
            stats.rtts = _measure_rtts(sock, ping_count, self._duration_s)
        elif ping_count:
            _echo_pings(sock, self._duration_s)
        elif self.flow.is_sender:
            stats.byte_count = _send_payload(sock, self._duration_s)
            tcp_info = wire.read_tcp_info(sock)
            stats.retransmits = tcp_info.retransmits if tcp_info else None
            stats.network_limited_s = wire.read_network_limited_s(sock)
        else:
            stats.progress = self._receive_payload(sock)
            _, stats.byte_count = stats.progress[-1]
            self._shut_down_sockets(socket.SHUT_RD)  # ends the flow's other streams

    def _receive_payload(self, sock: socket.socket) -> ProgressSamples:
        """Discard data from `sock` until the test's duration is over or the throughput is steady.

        A sample is taken only after a short read, when the receive queue is empty. A late wakeup therefore cannot
        inflate the throughput.
        """
        buffer, min_duration_s = get_receive_buffer(), self._params.min_duration_s
        sock.settimeout(min(_STALL_POLL_INTERVAL_S, self._duration_s))
        samples: ProgressSamples = []
        total_bytes, now = 0, time.monotonic()
        first_byte_deadline = now + SETUP_TIMEOUT_S
        next_steady_check_s = min_duration_s or self._duration_s
        with contextlib.suppress(ConnectionError):
            while now < (
                first_byte_deadline if self._first_byte_at is None else self._first_byte_at + self._duration_s
            ):
                try:
                    byte_count = sock.recv_into(buffer, 0, wire.DISCARD_FLAGS)
                except TimeoutError:
                    now = time.monotonic()
                    continue
                if not byte_count:
                    break
                now = time.monotonic()
                total_bytes += byte_count
                if self._first_byte_at is None:
                    self._first_byte_at = now
                if not samples or (byte_count < len(buffer) and now - samples[-1][0] > _MIN_SAMPLE_INTERVAL_S):
                    samples.append((now, total_bytes))
                    if now - self._first_byte_at > next_steady_check_s:
                        if timing.is_steady(samples):
                            break
                        next_steady_check_s += min_duration_s / 4
        return [*samples, (now, total_bytes)]


def _start_streams(loop: EventLoop, listener: ProbeListener, runners: list[_FlowRunner], deadline: float) -> None:
    """Start the streams that this node connects, and then each that a peer connects to `listener` by `deadline`."""
    expected_streams: dict[int, _FlowRunner] = {}
    for runner in runners:
        for stream_id in runner.stream_ids:
            if peer := runner.flow.peer:
                runner.start_stream(stream_id, socket.socket(addresses.get_family(peer.address)))
            else:
                expected_streams[stream_id] = runner

    def get_accepted_ids() -> set[int]:
        return expected_streams.keys() & listener.pending_streams.keys()

    while expected_streams and loop.run_until(deadline, get_accepted_ids):
        for stream_id in get_accepted_ids():
            expected_streams.pop(stream_id).start_stream(stream_id, listener.pending_streams.pop(stream_id))


def _compute_background_gbit(runners: list[_FlowRunner], interface_load: InterfaceLoad) -> dict[str, float]:
    """Return the Gbit/s of other traffic on each interface that `runners` used."""
    sent_bytes: Counter[str] = Counter()
    received_bytes: Counter[str] = Counter()
    for runner in runners:
        own_bytes = sent_bytes if runner.flow.is_sender else received_bytes
        own_bytes[runner.flow.interface] += runner.estimate_max_bytes(interface_load.elapsed_s)
    return {
        interface: interface_load.get_background_gbit(interface, sent_bytes[interface], received_bytes[interface])
        for interface in sent_bytes.keys() | received_bytes.keys()
    }


@functools.cache
def get_payload() -> bytes:
    """Return the chunk that senders repeat. It is random, so that a compressing tunnel gains nothing."""
    return os.urandom(_RANDOM_BLOCK_BYTES) * (_SEND_CHUNK_BYTES // _RANDOM_BLOCK_BYTES)


@functools.cache
def get_receive_buffer() -> mmap.mmap:
    """Return the buffer that all receivers share, since it is never read. It takes no memory unless it is written."""
    return mmap.mmap(-1, 2 * _SEND_CHUNK_BYTES)


def _send_payload(sock: socket.socket, duration_s: float) -> int:
    """Send on `sock` until the receiver resets the connection, and return the number of bytes sent.

    The limits on time and bytes, which follow from `duration_s`, apply only if that RST does not arrive.
    """
    payload, sent_bytes = get_payload(), 0
    deadline = time.monotonic() + 2 * duration_s + 0.25
    sock.settimeout(_STALL_POLL_INTERVAL_S)
    with contextlib.suppress(ConnectionError):
        while sent_bytes < duration_s * _MAX_BYTES_PER_S and time.monotonic() < deadline:
            with contextlib.suppress(TimeoutError):
                sent_bytes += sock.send(payload)
    return sent_bytes


def _measure_rtts(sock: socket.socket, ping_count: int, duration_s: float) -> tuple[float, ...]:
    """Return the seconds that each of up to `ping_count` one-byte round trips took, stopping after `duration_s`."""
    rtts: list[float] = []
    deadline = time.monotonic() + duration_s
    while len(rtts) < ping_count and time.monotonic() < deadline:
        started_at = time.perf_counter()
        sock.sendall(b"?")
        if not sock.recv(1):
            break
        rtts.append(round(time.perf_counter() - started_at, 7))
    return tuple(rtts)


def _echo_pings(sock: socket.socket, duration_s: float) -> None:
    """Send back each byte from `sock`, until the peer closes or a test of `duration_s` must be over."""
    deadline = time.monotonic() + duration_s + SETUP_TIMEOUT_S
    while time.monotonic() < deadline and (byte := sock.recv(1)):
        sock.sendall(byte)
