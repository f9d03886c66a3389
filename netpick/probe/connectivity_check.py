"""Connects to peers as a backend would, and exchanges more than one full frame with each to expose MTU black holes."""

import asyncio
import errno
import math
import socket
import sys
import time
from collections import deque

from msgspec import Struct

from netpick.backends import BACKEND_RULES
from netpick.model import ConnectFailure, ConnectOutcome, addresses
from netpick.model.probe_results import MAX_FAILURES_PER_NODE
from netpick.net.async_sockets import connect, receive_exactly, set_result_once, wait_for_flag
from netpick.net.event_loop import EventLoop
from netpick.probe import wire
from netpick.probe.listener import ProbeListener
from netpick.probe.requests import ConnectivityParams, ConnectivityReport, ProbeTarget, ProbeTargets

_MAX_ACTIVE_PROBES = 96  # each holds up to three sockets
_IDLE_TIMEOUT_S = 0.02  # a quick check reports after this long without progress, and leaves the other probes running
_SLOW_ERROR_S = 0.9  # an error that takes this long is the kernel's ARP timeout, and not a firewall's reply
_RETRY_INTERVAL_S = 0.2
_TIMEOUT_PER_NODE_S = 0.004  # a large job replies slowly if its nodes share CPUs
_MAX_RTT_S = 1.0
_SMALL_ECHO_BYTES = 64
_MIN_IP_PACKET_BYTES = 576  # every IPv4 host must accept this size
_MAX_SEGMENT_BYTES = 32767  # the largest value of Linux's TCP_MAXSEG
_IPV4_TCP_HEADER_BYTES = 40
_IPV6_TCP_HEADER_BYTES = 60
_MTU_CANDIDATES_PER_ROUND = 24
_OUTCOME_BY_ERRNO: dict[int | None, ConnectOutcome] = {
    errno.ECONNREFUSED: "refused",
    errno.ENETUNREACH: "no-route",
    errno.EADDRNOTAVAIL: "no-route",
    errno.EAFNOSUPPORT: "no-route",
    errno.EINVAL: "no-route",
    errno.ENODEV: "no-route",
    errno.ETIMEDOUT: "dropped",
    errno.EHOSTUNREACH: "rejected",
    errno.EHOSTDOWN: "rejected",
    errno.EACCES: "rejected",
    errno.EPERM: "rejected",
    errno.ENOPROTOOPT: "rejected",
}


def get_max_check_duration(timeout_s: float, node_count: int) -> float:
    """Return the most seconds that a check of `node_count` peers can take, if each probe is given `timeout_s`."""
    return (timeout_s + _TIMEOUT_PER_NODE_S * node_count) * (2 + node_count // _MAX_ACTIVE_PROBES)


class _Probe(Struct, eq=False):
    """The state of all connection attempts to one target."""

    target: ProbeTarget
    echo_bytes: int  # 0 to connect only
    max_segment_bytes: int = 0  # 0 for the kernel's default
    started_at: float = math.inf
    has_passed: bool = False
    is_done: bool = False
    has_slow_error: bool = False
    immediate_retries_left: int = 1  # a single RST proves nothing
    retries_after_errors: bool = False  # keep trying until the timeout, whatever the error
    outcome: ConnectOutcome = "dropped"  # how far it has got; meaningless once it has passed
    min_rtt: float = 0.0
    nat_address: str = ""  # this node's address as the peer saw it, if that differs from the source address
    attempts: list[asyncio.Task[None]] = []


class _NetworkProbes(Struct):
    """The probes that check one network."""

    peers: dict[_Probe, bool]  # the value is whether the backend needs that connection
    master_port: _Probe | None

    def list_probes(self) -> list[_Probe]:
        return [*self.peers, self.master_port] if self.master_port else list(self.peers)


class ConnectivityChecker:
    """Runs one node's connectivity checks. It keeps its probes, so a check resumes where the last stopped waiting."""

    def __init__(self, loop: EventLoop, listener: ProbeListener, token: bytes, node_index: int) -> None:
        self._loop = loop
        self._listener = listener
        self._token = token
        self._node_index = node_index
        self._probes: dict[tuple[ProbeTarget, int], _Probe] = {}  # by target and echo size
        self._queued_probes: deque[_Probe] = deque()
        self._active_probes: set[_Probe] = set()
        self._finished_count = 0
        self._probe_finished: asyncio.Future[bool] | None = None
        self._max_rtt = 0.0  # of all peers so far; it scales the timeouts

    def check_connectivity(self, params: ConnectivityParams) -> tuple[ConnectivityReport, ...]:
        """Probe the targets of each of `params.networks`, and return one report for each network."""
        networks = [self._get_network_probes(targets, params) for targets in params.networks]
        max_failures = None if params.report_all_failures else MAX_FAILURES_PER_NODE
        self._loop.run_until_complete(self._run_probes(networks, params))
        return tuple(self._build_report(network, max_failures) for network in networks)

    def measure_path_mtu(self, target: ProbeTarget) -> int:
        """Return the size of the largest IP packet that passes to and from `target`, or 0 if it is unknown."""
        return self._loop.run_until_complete(self._search_path_mtu(target)) if sys.platform == "linux" else 0

    async def _search_path_mtu(self, target: ProbeTarget) -> int:
        """Narrow the range of packet sizes in rounds, each of which tries many segment sizes at once."""
        header_bytes = _IPV6_TCP_HEADER_BYTES if addresses.is_v6(target.address) else _IPV4_TCP_HEADER_BYTES
        largest_passed, smallest_failed = _MIN_IP_PACKET_BYTES - 1, target.mtu + 1
        while (untested_count := smallest_failed - largest_passed - 1) > 0:
            sizes = range(largest_passed + 1, smallest_failed, math.ceil(untested_count / _MTU_CANDIDATES_PER_ROUND))
            probes = {
                size: _Probe(target, size + _SMALL_ECHO_BYTES, max_segment_bytes=size - header_bytes) for size in sizes
            }
            for probe in probes.values():
                self._start_attempt(probe, probe.echo_bytes)
            await asyncio.sleep(_RETRY_INTERVAL_S + 6 * self._max_rtt)
            for probe in probes.values():
                self._cancel_probe(probe)
            largest_passed = max([largest_passed, *(size for size in sizes if probes[size].has_passed)])
            smallest_failed = min([smallest_failed, *(size for size in sizes if size > largest_passed)])
        return largest_passed if largest_passed >= _MIN_IP_PACKET_BYTES else 0

    def _get_network_probes(self, network: ProbeTargets, params: ConnectivityParams) -> _NetworkProbes:
        """Return the probes that this node must run on `network`, reusing those of earlier checks."""
        targets = network.targets
        own_position = next(i for i, target in enumerate(targets) if target.node_index == self._node_index)
        own_target = targets[own_position]
        peers = {}
        # Each node starts with its successor, so that they do not all connect to one node at once.
        for target in targets[own_position + 1 :] + targets[:own_position]:
            is_required = BACKEND_RULES[params.backend].initiates_connection(own_target.address, target.address)
            if is_required or params.retry_policy == "patient":  # a diagnosis needs both directions
                echo_bytes = min(own_target.mtu, target.mtu) + _SMALL_ECHO_BYTES  # more than one full frame
                peers[self._get_probe(target, min(echo_bytes, wire.MAX_ECHO_BYTES))] = is_required
        if own_target.rank_count != 1:  # the ranks of one node also connect to each other at this address
            peers[self._get_probe(own_target, _SMALL_ECHO_BYTES)] = own_target.rank_count > 1
        if not network.master_address:
            return _NetworkProbes(peers, None)
        master = ProbeTarget(node_index=-1, address=network.master_address, port=network.master_port, mtu=0)
        return _NetworkProbes(peers, self._get_probe(master, echo_bytes=0))

    def _get_probe(self, target: ProbeTarget, echo_bytes: int) -> _Probe:
        return self._probes.setdefault((target, echo_bytes), _Probe(target, echo_bytes))

    async def _run_probes(self, networks: list[_NetworkProbes], params: ConnectivityParams) -> None:
        """Run the probes of `networks` that `params.retry_policy` selects, and wait for as long as it says."""
        policy = params.retry_policy
        all_probes = dict.fromkeys(probe for network in networks for probe in network.list_probes())
        if policy == "timed":
            probes = [probe for probe in all_probes if probe.min_rtt]
        else:
            probes = [probe for probe in all_probes if not probe.has_passed]
        if policy in ("repeated", "patient", "timed"):
            for probe in probes:
                if probe.is_done:
                    probe.is_done = False
                    probe.started_at = math.inf
                    probe.retries_after_errors = policy == "repeated"
        self._queued_probes = deque(probe for probe in probes if not probe.is_done and probe not in self._active_probes)
        if policy == "quick":
            await self._wait_until_idle(probes)
        else:
            timeout_s = params.timeout_s + _TIMEOUT_PER_NODE_S * params.node_count
            await self._wait_until_done(probes, timeout_s, params.report_all_failures)

    async def _wait_until_idle(self, probes: list[_Probe]) -> None:
        """Wait until all `probes` are done, or until neither they nor the listener make progress."""
        while probes:
            request_count = self._listener.request_count
            has_progress = await self._wait_for_any_probe(time.monotonic() + _IDLE_TIMEOUT_S + 3 * self._max_rtt)
            if not has_progress and request_count == self._listener.request_count:
                return
            while probes and probes[-1].is_done:
                probes.pop()

    async def _wait_until_done(self, probes: list[_Probe], timeout_s: float, report_all_failures: bool) -> None:
        """Retry `probes` until each is done or has run for `timeout_s`.

        Unless `report_all_failures` is set, the first timeout ends the check: one failure rules out a network.
        """
        next_retry_at = last_progress_at = time.monotonic()
        finished_count = self._finished_count
        while probes := [probe for probe in probes if not probe.is_done]:
            now = time.monotonic()
            retry_interval_s = _RETRY_INTERVAL_S + 3 * self._max_rtt
            active_probes = [probe for probe in probes if probe in self._active_probes]
            if now >= next_retry_at:
                next_retry_at = now + retry_interval_s
                await self._retry_probes(active_probes)
                if any(probe.is_done for probe in active_probes):
                    continue
            # While other probes still finish, the network is only busy, so none times out.
            if self._finished_count > finished_count or not active_probes:
                finished_count, last_progress_at = self._finished_count, now
            probe_deadlines = [probe.started_at + timeout_s + 4 * self._max_rtt for probe in active_probes]
            deadline = max([last_progress_at + retry_interval_s, *probe_deadlines])
            if now >= deadline:
                for probe in active_probes:
                    self._finish_probe(probe)
                if report_all_failures:
                    continue
                self._queued_probes.clear()
                return
            if not active_probes and len(self._active_probes) >= _MAX_ACTIVE_PROBES:
                self._cancel_probe(next(iter(self._active_probes)))  # it is left from an earlier check
            await self._wait_for_any_probe(min(deadline, next_retry_at))

    async def _wait_for_any_probe(self, deadline: float) -> bool:
        """Start queued probes up to the concurrency limit, and return whether any probe finished by `deadline`."""
        finished_count = self._finished_count
        self._probe_finished = asyncio.get_running_loop().create_future()
        while self._queued_probes and len(self._active_probes) < _MAX_ACTIVE_PROBES:
            probe = self._queued_probes.popleft()
            probe.started_at = time.monotonic()
            self._active_probes.add(probe)
            self._start_attempt(probe, probe.echo_bytes)
        await wait_for_flag(self._probe_finished, deadline)
        return self._finished_count > finished_count

    async def _retry_probes(self, probes: list[_Probe]) -> None:
        """Replace the earlier retries of `probes`. Each keeps its first attempt, in case the path is only slow."""
        for probe in probes:
            self._loop.cancel(*probe.attempts[1:])
            del probe.attempts[1:]
        await asyncio.sleep(0)  # lets the cancelled attempts close their sockets before more are opened
        for probe in probes:
            if not probe.is_done:
                self._start_attempt(probe, probe.echo_bytes)
            if not probe.is_done and probe.outcome == "silent":  # if a small echo passes, the MTU is the cause
                self._start_attempt(probe, _SMALL_ECHO_BYTES)

    def _start_attempt(self, probe: _Probe, echo_bytes: int) -> None:
        probe.attempts.append(self._loop.spawn(self._run_attempt(probe, echo_bytes)))

    async def _run_attempt(self, probe: _Probe, echo_bytes: int) -> None:
        """Exchange `echo_bytes` with the target of `probe`, record the outcome, and finish `probe` if it is final."""
        started_at = time.monotonic()
        try:
            await self._exchange_echo(probe, echo_bytes)
        except OSError as error:
            if error.errno not in _OUTCOME_BY_ERRNO and not isinstance(error, ConnectionError):
                raise  # a local failure, such as EMFILE, says nothing about the network
            has_connected = probe.outcome in ("silent", "big-frames")
            probe.outcome = "stranger" if has_connected else _OUTCOME_BY_ERRNO.get(error.errno, "refused")
            probe.has_slow_error = time.monotonic() - started_at > _SLOW_ERROR_S
            if probe.retries_after_errors:
                return
            if probe.immediate_retries_left and not probe.has_slow_error:
                probe.immediate_retries_left -= 1
                await self._run_attempt(probe, echo_bytes)
                return
        else:
            if echo_bytes < probe.echo_bytes:
                probe.outcome = "big-frames"
                return
            probe.has_passed = True
        self._finish_probe(probe)

    async def _exchange_echo(self, probe: _Probe, echo_bytes: int) -> None:
        """Connect, send and receive `echo_bytes`, and record the RTT and any NAT in `probe`. Raises OSError."""
        target = probe.target
        sock = socket.socket(addresses.get_family(target.address))
        try:
            if probe.max_segment_bytes:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, min(probe.max_segment_bytes, _MAX_SEGMENT_BYTES))
            started_at = time.monotonic()
            await connect(sock, wire.get_target_address(target))
            if not echo_bytes:
                sock.close()  # a RST would make TCPStore log a warning
                return
            handshake_s = time.monotonic() - started_at
            if probe.outcome != "big-frames":
                probe.outcome = "silent"

            request_header = wire.REQUEST_HEADER.pack(self._token, target.node_index, wire.KIND_ECHO, echo_bytes)
            await wire.send_padded(sock, request_header, echo_bytes)
            magic, padded_address = wire.REPLY_HEADER.unpack_from(await receive_exactly(sock, echo_bytes))
            if magic != wire.REPLY_MAGIC:
                raise ConnectionAbortedError

            tcp_info = wire.read_tcp_info(sock)  # the kernel's RTT excludes the time spent waiting for a CPU
            rtt = min(tcp_info.min_rtt, handshake_s) if tcp_info else handshake_s
            probe.min_rtt = min(rtt, probe.min_rtt or _MAX_RTT_S)
            self._max_rtt = max(self._max_rtt, probe.min_rtt)
            observed_address = padded_address.rstrip(b"\0").decode(errors="replace")
            source_address = addresses.normalize_address(sock.getsockname()[0])
            probe.nat_address = "" if observed_address == source_address else observed_address
        finally:
            wire.close_with_reset(sock)

    def _cancel_probe(self, probe: _Probe) -> None:
        self._active_probes.discard(probe)
        current_task = asyncio.current_task()
        self._loop.cancel(*[attempt for attempt in probe.attempts if attempt is not current_task])
        probe.attempts.clear()

    def _finish_probe(self, probe: _Probe) -> None:
        probe.is_done = True
        self._finished_count += 1
        self._cancel_probe(probe)
        if self._probe_finished is not None:
            set_result_once(self._probe_finished, True)

    def _build_report(self, network: _NetworkProbes, max_failures: int | None) -> ConnectivityReport:
        """Summarize `network`. It lists up to `max_failures` failures, those of needed connections first."""
        failures = [
            ConnectFailure(self._node_index, probe.target.node_index, probe.outcome, is_required, probe.has_slow_error)
            for probe, is_required in network.peers.items()
            if probe.is_done and not probe.has_passed
        ]
        failures.sort(key=lambda failure: not failure.is_required)
        remote_probes = (probe for probe in network.peers if probe.target.node_index != self._node_index)
        return ConnectivityReport(
            failed_count=sum(failure.is_required for failure in failures),
            pending_count=sum(not probe.is_done for probe in network.list_probes()),
            failures=tuple(failures[:max_failures]),
            rtt=max((probe.min_rtt for probe in network.peers), default=0.0),
            master_port_open=network.master_port is not None and network.master_port.has_passed,
            nat_address=next((probe.nat_address for probe in remote_probes if probe.nat_address), ""),
        )
