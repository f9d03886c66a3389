"""Gets this process to the rendezvous store before the join deadline, by connecting to it or by hosting it."""

import errno
import functools
import time

from netpick.diagnostics.codes import Code
from netpick.errors import create_error
from netpick.host import interfaces
from netpick.launch import torchrun_worker
from netpick.launch.spec import StoreMode
from netpick.model import Diagnosis, addresses
from netpick.output import log
from netpick.rendezvous import join_diagnoses, tls_diagnoses
from netpick.rendezvous.context import RendezvousContext
from netpick.rendezvous.discovery_state import DiscoveryState
from netpick.rendezvous.endpoint_scanner import EndpointScanner, StoreConnection
from netpick.rendezvous.endpoint_status import Endpoint, EndpointStatus
from netpick.rendezvous.join_timer import WaitStatusProvider
from netpick.rendezvous.messages import HEARTBEAT_KEY, WaitStatus
from netpick.store.builtin_server import BuiltinStoreServer
from netpick.store.connections import describe_port_owner, is_process_connected, is_process_listening
from netpick.store.server import StoreServer
from netpick.store.torch_server import TorchStoreServer

_LOOPBACK = "127.0.0.1"
_POLL_INTERVAL_S = 0.1
_MAX_POLL_INTERVAL_S = 4.0
_CONNECTIONS_PER_RANK = 8  # a rank connects to all of the master's addresses at once
_SPARE_CONNECTION_COUNT = 1024


class StoreDiscovery:
    """Runs `scanner`, and acts on the `state` that it fills."""

    def __init__(self, context: RendezvousContext) -> None:
        has_skipping_rank = functools.partial(torchrun_worker.has_rank_ahead, context.launch)
        self.state = DiscoveryState(context, has_skipping_rank)
        self.scanner = EndpointScanner(context, self.state)
        self._context = context

    def find_store(self) -> StoreServer | StoreConnection:
        """Return a new server or a connection, which the caller must close. `state.is_leader` then gives the role."""
        try:
            return self._wait_for_store() or self._host_store()
        finally:
            self.scanner.stop_scan()

    def check_timeouts(self, get_status: WaitStatusProvider) -> None:
        """Raise the diagnosis from `get_status` at the join deadline."""
        now = time.monotonic()
        self.state.update_timer(now)
        self._context.check_join_timeout(now, get_status)

    def _wait_for_store(self) -> StoreConnection | None:
        """Scan until a usable store is found. Return None if this process must host the store instead."""
        context, state, scanner = self._context, self.state, self.scanner
        # The many ranks of a large job must not keep their machine's CPUs busy.
        poll_interval_s = min(_POLL_INTERVAL_S + context.launch.ranks.size / 1000, _MAX_POLL_INTERVAL_S)
        can_fall_back = not context.is_diagnostic
        state.restart_in_use_timeout(time.monotonic())
        while not self._must_host_store():
            if scanner.connections:
                return scanner.connections.pop(0)
            scanner.start_scan()
            poll_deadline = min(time.monotonic() + poll_interval_s, context.join_timer.deadline)
            if context.loop.run_until(poll_deadline, lambda: scanner.connections or self._must_host_store()):
                continue
            if can_fall_back and state.has_store_stayed_in_use(time.monotonic()):
                self._check_store_is_scripts_own()
                can_fall_back = False
            # Without credentials, `doctor` and `bench` may be beside a TLS job, and their leader may merely be late.
            if context.tls or not context.is_diagnostic:
                self._raise_on_tls_mismatch(state.find_lasting_tls_mismatch(time.monotonic()))
            self.check_timeouts(self._get_wait_status)
        return None

    def _check_store_is_scripts_own(self) -> None:
        """Raise `launch-skipped` unless the script is a client of the store, in which case rank 0 is merely late."""
        launch = self._context.launch
        self.scanner.stop_scan()  # so that any remaining connection is the script's
        if not is_process_connected(launch.endpoint.port):
            raise create_error(
                join_diagnoses.diagnose_store_in_use(
                    addresses.format_host_port(launch.endpoint.hosts[0], launch.endpoint.port), is_leader=False
                )
            )

    def _get_wait_status(self, elapsed_s: float) -> WaitStatus:
        state, tls = self.state, self._context.tls
        status = join_diagnoses.diagnose_unreachable_leader(
            self._context.launch, state.resolved_hosts, state.statuses, state.side_port, elapsed_s
        )
        if state.tls_mismatches:
            return WaitStatus(status.waiting_for, self._diagnose_tls(next(iter(state.tls_mismatches))), True)
        if tls and EndpointStatus.CLOSED in state.statuses.values():
            return tls_diagnoses.add_plaintext_store_hint(status, tls)
        return status

    def _raise_on_tls_mismatch(self, endpoint: Endpoint | None) -> None:
        if endpoint and endpoint in self.state.tls_mismatches:
            raise create_error(self._diagnose_tls(endpoint))

    def _diagnose_tls(self, endpoint: Endpoint) -> Diagnosis:
        error = self.state.tls_mismatches[endpoint].error
        return tls_diagnoses.diagnose_tls_mismatch(endpoint, error, self._context.tls)

    def _must_host_store(self) -> bool:
        """Return whether this process leads and has no launcher's store to lead in.

        If the launch names no leader, a process that owns the master address becomes the leader here.
        """
        state = self.state
        if state.is_leader is None and any(map(interfaces.is_local_address, state.resolved_addresses)):
            log.debug("discovery: this node owns the master address, so this process leads")
            state.is_leader = True
        return bool(state.is_leader) and not self._context.launch.uses_agent_store

    def _host_store(self) -> StoreServer | StoreConnection:
        """Acquire the master port, or else the side port if there is one. Raise if the port stays in use."""
        context = self._context
        port = context.launch.endpoint.port
        if self.state.side_port:
            if store := self._acquire_port(port, context.timeouts.local_leader_s):
                return store
            port = self.state.side_port
        if store := self._acquire_port(port, context.timeouts.port_release_s):
            return store
        self._raise_on_tls_mismatch((_LOOPBACK, port))
        owner = describe_port_owner(port)
        if not context.is_diagnostic and self.state.has_store((_LOOPBACK, port)):
            store_address = addresses.format_host_port(context.launch.endpoint.hosts[0], port)
            raise create_error(
                join_diagnoses.diagnose_store_in_use(f"{store_address}, held by {owner},", is_leader=True)
            )
        fix = "Stop that process if it is left over from an earlier run, or choose another MASTER_PORT."
        raise create_error(
            Diagnosis(Code.RENDEZVOUS_PORT_HELD, f"the master port, {port}, is held by {owner}.", (fix,))
        )

    def _acquire_port(self, port: int, timeout_s: float) -> StoreServer | StoreConnection | None:
        """Start a server on `port`, retrying for `timeout_s` while it is in use. Return None if it still is.

        If the script's own store or another leader holds the port, return a connection to that store instead.
        """
        context, state, scanner = self._context, self.state, self.scanner
        if server := self._start_server(port):
            return server
        is_scripts_store = is_process_listening(port, include_parents=not context.is_diagnostic)
        scanner.stop_scan()
        scanner.watch_endpoint((_LOOPBACK, port), accept_leaderless=is_scripts_store)
        if (
            not is_scripts_store and context.launch.launcher != torchrun_worker.TORCHRUN_WORKER
        ):  # torchrun starts only one rank 0
            scanner.start_scan()
        max_elapsed_s = state.update_timer(time.monotonic()) + min(timeout_s, context.join_timer.timeout_s)
        while state.update_timer(time.monotonic()) < max_elapsed_s:
            if context.loop.run_until(time.monotonic() + _POLL_INTERVAL_S, lambda: scanner.connections):
                state.is_leader = is_scripts_store
                return scanner.connections.pop(0)
            if server := self._start_server(port):
                return server
        return None

    def _start_server(self, port: int) -> StoreServer | None:
        """Return a server on `port`, or None if the port is in use. Its start-up does not count towards the timeout."""
        started_at = time.monotonic()
        try:
            server = self._create_server(port)
        except OSError as error:
            log.debug("discovery: cannot listen on port %d: %s", port, error)
            has_side_port = self.state.side_port not in (None, port)
            if error.errno == errno.EADDRINUSE or (error.errno == errno.EACCES and has_side_port):
                return None
            if error.errno != errno.EACCES:
                raise
            headline = f"rank 0 may not listen on port {port}: {error.strerror}."
            raise create_error(
                Diagnosis(Code.RENDEZVOUS_PORT_HELD, headline, ("Choose a MASTER_PORT above 1023.",))
            ) from None
        startup_s = time.monotonic() - started_at
        log.debug("discovery: started a store on port %d in %.3f s", port, startup_s)
        self._context.join_timer.exclude_time(startup_s)
        return server

    def _create_server(self, port: int) -> StoreServer:
        launch, tls = self._context.launch, self._context.tls
        if launch.store_mode is not StoreMode.BUILTIN:
            return TorchStoreServer(port, tls)
        max_connection_count = _SPARE_CONNECTION_COUNT + _CONNECTIONS_PER_RANK * launch.ranks.size
        # The key tells this store from a c10d agent's, even before the first heartbeat.
        return BuiltinStoreServer(port, tls, {HEARTBEAT_KEY: b""}, max_connection_count)
