"""Computes a throughput from the arrival times of data, and measures the other load on CPUs and interfaces."""

import bisect
import itertools
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from netpick.host.files import read_text_or_empty

ProgressSamples = list[tuple[float, int]]  # (time.monotonic(), bytes received so far), in order of time

_STEADY_TOLERANCE = 0.01
_STEADY_SAMPLE_COUNT = 12  # a steady stream has more samples than this
# Beside the payload, an interface's counters include headers, retransmissions, and the ACKs of the opposite direction.
_WIRE_BYTES_PER_PAYLOAD_BYTE = 1.15
_ACK_BYTES_PER_PAYLOAD_BYTE = 0.1
_MIN_ELAPSED_S = 1e-6  # prevents a division by zero


def compute_gbit(samples: ProgressSamples, warmup_fraction: float) -> float:
    """Return the throughput of `samples` in Gbit/s, excluding the first `warmup_fraction` of their duration.

    TCP slow start is below the link's throughput, and a traffic shaper's initial burst is above it.
    """
    if not samples:
        return 0.0
    first_time, _ = samples[0]
    end_time, end_bytes = samples[-1]
    warmup_end_time = first_time + warmup_fraction * (end_time - first_time)
    start_time, start_bytes = samples[max(0, bisect.bisect(samples, (warmup_end_time, 0)) - 1)]
    if end_time <= start_time:
        return 0.0
    return (end_bytes - start_bytes) * 8 / (end_time - start_time) / 1e9


def is_steady(samples: ProgressSamples) -> bool:
    """Return whether the throughput of the last 50% and the last 30% of `samples` is within 1% of the last 75%."""
    if len(samples) <= _STEADY_SAMPLE_COUNT:
        return False
    overall_gbit = compute_gbit(samples, 0.25)
    recent_gbits = (compute_gbit(samples, 0.5), compute_gbit(samples, 0.7))
    return all(abs(gbit - overall_gbit) < _STEADY_TOLERANCE * overall_gbit for gbit in recent_gbits)


def merge_streams(streams: Sequence[ProgressSamples]) -> ProgressSamples:
    """Return the combined progress of parallel `streams`.

    The sum of their throughputs would count twice the bandwidth that a late stream takes over from an early one.
    """
    if len(streams) == 1:
        return streams[0]
    arrivals = []  # (time, bytes since the same stream's previous sample)
    for samples in streams:
        arrivals += samples[:1]
        for (_, previous_bytes), (sample_time, total_bytes) in itertools.pairwise(samples):
            arrivals.append((sample_time, total_bytes - previous_bytes))
    arrivals.sort()
    totals = itertools.accumulate(byte_count for _, byte_count in arrivals)
    return [(sample_time, total_bytes) for (sample_time, _), total_bytes in zip(arrivals, totals, strict=True)]


class ThreadLoad:
    """Measures the current thread's CPU use, from the construction of this object."""

    def __init__(self) -> None:
        self._start_clocks = _read_thread_clocks()

    def get_cpu_fractions(self) -> tuple[float, float]:
        """Return the fractions of the elapsed time for which the thread ran, and for which it waited for a CPU."""
        elapsed_s, cpu_s, cpu_wait_s = (
            now - start for now, start in zip(_read_thread_clocks(), self._start_clocks, strict=True)
        )
        elapsed_s = max(elapsed_s, _MIN_ELAPSED_S)
        return cpu_s / elapsed_s, cpu_wait_s / elapsed_s


def _read_thread_clocks() -> tuple[float, float, float]:
    """Return the monotonic time, this thread's CPU time, and its time on the run queue (0 if unknown), in seconds."""
    schedstat = read_text_or_empty(Path("/proc/thread-self/schedstat")).split()
    return time.monotonic(), time.thread_time(), int(schedstat[1]) / 1e9 if schedstat else 0.0


class InterfaceLoad:
    """Measures the traffic on all interfaces, from the construction of this object until `stop`."""

    def __init__(self) -> None:
        self._start_counters = self._end_counters = _read_interface_counters()
        self._started_at = time.monotonic()
        self.elapsed_s = 0.0

    def stop(self) -> None:
        self._end_counters = _read_interface_counters()
        self.elapsed_s = time.monotonic() - self._started_at

    def get_background_gbit(self, interface: str, sent_bytes: int, received_bytes: int) -> float:
        """Return the Gbit/s that `interface` carried in its busier direction, beyond the test's own payload.

        `sent_bytes` and `received_bytes` are that payload. The result is 0 if the counters are not readable.
        """
        if interface not in self._start_counters or interface not in self._end_counters:
            return 0.0
        start_tx, start_rx = self._start_counters[interface]
        end_tx, end_rx = self._end_counters[interface]
        own_tx = _WIRE_BYTES_PER_PAYLOAD_BYTE * sent_bytes + _ACK_BYTES_PER_PAYLOAD_BYTE * received_bytes
        own_rx = _WIRE_BYTES_PER_PAYLOAD_BYTE * received_bytes + _ACK_BYTES_PER_PAYLOAD_BYTE * sent_bytes
        background_bytes = max(0, end_tx - start_tx - own_tx, end_rx - start_rx - own_rx)
        return background_bytes * 8 / max(self.elapsed_s, _MIN_ELAPSED_S) / 1e9


def _read_interface_counters() -> dict[str, tuple[int, int]]:
    """Return the bytes sent and received by each interface, or nothing in a sandbox that hides them."""
    try:
        counters = psutil.net_io_counters(pernic=True, nowrap=False)  # nowrap would keep state in the user's psutil
    except OSError:
        return {}
    return {name: (counter.bytes_sent, counter.bytes_recv) for name, counter in counters.items()}
