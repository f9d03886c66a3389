"""The state of store discovery, without I/O: each endpoint's status, the retry delays and the deadlines.

Its inputs are the outcomes of name lookups and connection attempts, and the time. `EndpointScanner` and
`StoreDiscovery` do the I/O.
"""

import errno
import ssl
from collections.abc import Callable
from typing import NamedTuple

from netpick.launch.spec import derive_side_port
from netpick.output import log
from netpick.rendezvous.context import RendezvousContext
from netpick.rendezvous.endpoint_status import STORE_STATUSES, Endpoint, EndpointStatus
from netpick.rendezvous.messages import Heartbeat, decode_heartbeat
from netpick.store.protocol import TlsRequiredError

_BACKOFF_FACTOR = 1.3
_SLOW_RECONNECT_DELAY_S = 0.25
_MIN_BUSY_STORE_POLL_DELAY_S = 0.1
_NON_STORE_RESPONSES = (EndpointStatus.PROTOCOL_MISMATCH, EndpointStatus.CLOSED)


class StoreSnapshot(NamedTuple):
    """The values of the keys that show what a store is used for. A missing key is None."""

    heartbeat: bytes | None
    joined: bytes | None
    torch_client_count: bytes | None


class TlsMismatch(NamedTuple):
    """A store that uses TLS has rejected this process, or failed its verification, since `first_seen_at`."""

    error: OSError | ValueError
    first_seen_at: float


class Backoff:
    """The delays between one endpoint's retries. They grow with `job_size`, or a large job would overload rank 0."""

    def __init__(self, job_size: int) -> None:
        self.min_delay_s = min(0.25, 0.002 + job_size / 8000)
        self.max_delay_s = min(1.0, 0.02 + job_size / 2000)
        self._delay_s = self.min_delay_s

    def get_reconnect_delay_s(self, status: EndpointStatus) -> float:
        """Return the delay after a connection ended with `status`.

        Only a closed port is likely to open at any moment. Anything else is retried slowly, so as not to disturb it.
        """
        if status is EndpointStatus.REFUSED:
            return self._increase_delay()
        self._delay_s = _SLOW_RECONNECT_DELAY_S
        return self._delay_s

    def get_poll_delay_s(self, status: EndpointStatus) -> float:
        """Return the delay before reading the keys again, in a store with `status`."""
        delay_s = self._increase_delay()
        return delay_s if status is EndpointStatus.NO_LEADER else max(delay_s, _MIN_BUSY_STORE_POLL_DELAY_S)

    def _increase_delay(self) -> float:
        self._delay_s = min(self._delay_s * _BACKOFF_FACTOR, self.max_delay_s)
        return self._delay_s


class DiscoveryState:
    """What this process has observed while looking for the store.

    `has_skipping_rank` receives the value of TORCH_CLIENT_COUNT_KEY in a launcher's store, and returns whether a rank
    has reached init_process_group without netpick.
    """

    def __init__(self, context: RendezvousContext, has_skipping_rank: Callable[[bytes | None], bool]) -> None:
        launch = context.launch
        self.is_leader = (
            launch.endpoint.is_leader
        )  # None until this process is found to own the master address, or a leader is
        self.is_scanning = False
        self.statuses: dict[Endpoint, EndpointStatus] = {}
        self.tls_mismatches: dict[Endpoint, TlsMismatch] = {}
        self.resolved_hosts: dict[str, list[str]] = {}  # a name is absent until its first lookup has finished
        # Where `doctor` and `bench` rendezvous if a job holds the master port.
        self.side_port = (
            derive_side_port(launch.endpoint.port) if context.is_diagnostic and not launch.uses_agent_store else None
        )
        self._context = context
        self._has_skipping_rank = has_skipping_rank
        self._store_unused_at_s = 0.0  # the latest elapsed time at which no endpoint was STORE_IN_USE

    @property
    def resolved_addresses(self) -> list[str]:
        return [address for host_addresses in self.resolved_hosts.values() for address in host_addresses]

    def has_store(self, endpoint: Endpoint) -> bool:
        return self.statuses.get(endpoint) in STORE_STATUSES

    def record_lookup(self, host: str, host_addresses: list[str]) -> None:
        """Apply a finished lookup of `host`. A failed one, with no `host_addresses`, keeps the previous result."""
        previous = self.resolved_hosts.get(host)
        self.resolved_hosts[host] = host_addresses or previous or []
        if self.resolved_hosts[host] != previous:
            log.debug("discovery: %s resolves to %s", host, host_addresses)

    def record_connecting(self, endpoint: Endpoint) -> None:
        """Apply the start of a connect. The first counts as dropped until it has an outcome."""
        self.statuses.setdefault(endpoint, EndpointStatus.DROPPED)

    def record_connected(self, endpoint: Endpoint) -> None:
        """Apply a successful connect. An earlier non-store response stays, because the next may be in transit."""
        if self.statuses[endpoint] not in _NON_STORE_RESPONSES:
            self._set_status(endpoint, EndpointStatus.NO_RESPONSE)

    def record_error(self, endpoint: Endpoint, error: OSError | ValueError, now: float) -> None:
        """Apply the `error` that ended a connection attempt. A ValueError is a response that is not a TCPStore's."""
        self._set_status(endpoint, _classify_error(error, self.statuses.get(endpoint)))
        if _is_tls_mismatch(error):
            self.tls_mismatches.setdefault(endpoint, TlsMismatch(error, now))
        elif self.statuses[endpoint] is not EndpointStatus.CLOSED:  # a reset can overtake the TLS alert
            self.tls_mismatches.pop(endpoint, None)

    def find_lasting_tls_mismatch(self, now: float) -> Endpoint | None:
        """Return an endpoint whose TLS mismatch has lasted longer than an exiting job would hold the port."""
        max_first_seen_at = now - self._context.timeouts.port_release_s
        mismatches = self.tls_mismatches.items()
        return next((endpoint for endpoint, each in mismatches if each.first_seen_at < max_first_seen_at), None)

    def record_snapshot(
        self, endpoint: Endpoint, snapshot: StoreSnapshot, accept_leaderless: bool, now: float
    ) -> Heartbeat | None:
        """Classify the store at `endpoint` by `snapshot`, and return its heartbeat.

        The store is usable if its status is now LEADER_FOUND. `accept_leaderless` is set if this process can lead in
        it, and so needs no heartbeat.
        """
        context, launch = self._context, self._context.launch
        self.tls_mismatches.pop(endpoint, None)
        heartbeat = decode_heartbeat(snapshot.heartbeat)
        if heartbeat and context.is_diagnostic and not heartbeat.is_diagnostic and not launch.uses_agent_store:
            status = EndpointStatus.JOB_RENDEZVOUS
        elif heartbeat and heartbeat.is_torchrun_worker and launch.agent.uses_c10d:
            status = EndpointStatus.STORE_IN_USE
        elif heartbeat or accept_leaderless:
            status = EndpointStatus.LEADER_FOUND
        elif endpoint[1] in (launch.endpoint.port, launch.endpoint.job_port) and self._has_job_started(snapshot, now):
            status = EndpointStatus.STORE_IN_USE
        else:
            status = EndpointStatus.NO_LEADER
        self._set_status(endpoint, status)
        return heartbeat

    def record_scan_stopped(self) -> None:
        """Apply the close of all connections. Statuses are kept."""
        self.is_scanning = False

    def update_timer(self, now: float) -> float:
        """Extend the join deadline during a slow lookup. Return the elapsed time."""
        timer, timeouts = self._context.join_timer, self._context.timeouts
        elapsed_s = timer.get_elapsed_s(now)
        is_resolving = self.is_scanning and any(
            host not in self.resolved_hosts for host in self._context.launch.endpoint.hosts
        )
        if is_resolving and timeouts.slow_lookup_s < elapsed_s < timeouts.max_lookup_s:
            timer.extend_deadline(now + timeouts.after_lookup_s)
        return elapsed_s

    def restart_in_use_timeout(self, now: float) -> None:
        self._store_unused_at_s = self.update_timer(now)

    def has_store_stayed_in_use(self, now: float) -> bool:
        """Return whether a store has been STORE_IN_USE for longer than an exiting job would need to release it."""
        if EndpointStatus.STORE_IN_USE not in self.statuses.values():
            self.restart_in_use_timeout(now)
            return False
        timeout_s = min(self._context.timeouts.port_release_s, self._context.join_timer.timeout_s / 2)
        return self.update_timer(now) - self._store_unused_at_s > timeout_s

    def _has_job_started(self, snapshot: StoreSnapshot, now: float) -> bool:
        """Return whether the `snapshot` of a store without a leader shows that a job is using it."""
        launch = self._context.launch
        if launch.uses_agent_store:
            return (
                snapshot.joined is None
                and self.update_timer(now) > self._context.timeouts.skipped_rank_check_s
                and self._has_skipping_rank(snapshot.torch_client_count)
            )
        client_count = snapshot.torch_client_count or b""
        if launch.agent.starts_workers_once and client_count.isdigit() and int(client_count) >= launch.ranks.size:
            return False  # all its agents have joined, so it is an earlier run's store, which is about to close
        # c10d's agents do not increment the client count, but netpick's own store always has the heartbeat key.
        return snapshot.torch_client_count is not None or (launch.agent.uses_c10d and snapshot.heartbeat is None)

    def _set_status(self, endpoint: Endpoint, status: EndpointStatus) -> None:
        if self.statuses.get(endpoint) is not status:
            log.debug("discovery: %s port %d is %s", *endpoint, status.name)
        self.statuses[endpoint] = status


def _is_tls_mismatch(error: OSError | ValueError) -> bool:
    """Return whether `error` shows a peer that uses TLS, and not merely one that speaks another protocol."""
    is_alert = isinstance(error, ssl.SSLError) and "_ALERT_" in (getattr(error, "reason", None) or "")
    return is_alert or isinstance(error, TlsRequiredError | ssl.SSLCertVerificationError)


def _classify_error(error: OSError | ValueError, previous: EndpointStatus | None) -> EndpointStatus:
    """Return the status that `error` implies. The `previous` status shows whether the connect had succeeded."""
    if isinstance(error, ssl.SSLEOFError | ssl.SSLZeroReturnError | ssl.SSLSyscallError):
        return EndpointStatus.CLOSED
    if isinstance(error, ValueError | ssl.SSLError):
        return EndpointStatus.PROTOCOL_MISMATCH
    if isinstance(error, ConnectionRefusedError):
        return EndpointStatus.REFUSED
    if isinstance(error, TimeoutError):
        return EndpointStatus.NO_RESPONSE if previous is EndpointStatus.NO_RESPONSE else EndpointStatus.DROPPED
    if isinstance(error, ConnectionError):
        was_accepted = previous is EndpointStatus.NO_RESPONSE or previous in _NON_STORE_RESPONSES
        return EndpointStatus.CLOSED if was_accepted else EndpointStatus.REFUSED
    if error.errno in (errno.ENETUNREACH, errno.EAFNOSUPPORT):
        return EndpointStatus.NO_ROUTE
    return EndpointStatus.REJECTED
