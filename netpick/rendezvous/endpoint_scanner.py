"""Background tasks that resolve the master's names and poll all candidate endpoints concurrently for a store."""

import asyncio
import contextlib
import errno
import functools
import socket
import time
from collections.abc import Coroutine
from typing import Any, NamedTuple

from netpick.host import interfaces
from netpick.launch import torchrun_worker
from netpick.model import addresses
from netpick.rendezvous.context import RendezvousContext
from netpick.rendezvous.discovery_state import Backoff, DiscoveryState, StoreSnapshot
from netpick.rendezvous.endpoint_status import Endpoint, EndpointStatus
from netpick.rendezvous.messages import HEARTBEAT_KEY, JOINED_KEY, TORCH_CLIENT_COUNT_KEY, Heartbeat
from netpick.store.client import StoreClient, connect_to_store, peek_keys, start_tls

_SNAPSHOT_KEYS = (HEARTBEAT_KEY, JOINED_KEY, TORCH_CLIENT_COUNT_KEY)  # in the order of StoreSnapshot's fields
_LOCAL_ERROR_CODES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)  # these say nothing about an endpoint
_MIN_LOOKUP_INTERVAL_S = 0.5
_FALLBACK_DELAY_S = 0.05  # the master address gets this long to work, before other stores are tried


class StoreConnection(NamedTuple):
    """A connection to a usable store. Whoever takes it from the scanner must close it."""

    client: StoreClient
    heartbeat: Heartbeat | None  # None if the store has no leader yet, and this process can lead in it
    is_direct: bool  # it was reached through the master address that this process was given

    def close(self) -> None:
        self.client.close()


class EndpointScanner:
    """Records what it observes in `state`, and appends each store that this process can use to `connections`."""

    def __init__(self, context: RendezvousContext, state: DiscoveryState) -> None:
        self.connections: list[StoreConnection] = []
        self._context = context
        self._state = state
        self._tasks: list[asyncio.Task[None]] = []
        self._watched_endpoints: set[Endpoint] = set()

    def start_scan(self) -> None:
        """Start watching the master's addresses and the fallback endpoints, unless a scan is running."""
        if self._state.is_scanning:
            return
        self._state.is_scanning = True
        for host in self._context.launch.endpoint.hosts:
            self._spawn_task(self._watch_host(host))
        self._spawn_task(self._watch_fallback_endpoints())

    def stop_scan(self) -> None:
        """Cancel all tasks, and close every connection that has not been taken."""
        while self._tasks:  # a task that starts only in order to be cancelled can still spawn others
            tasks, self._tasks = self._tasks, []
            self._context.loop.cancel(*tasks)
        while self.connections:
            self.connections.pop().close()
        self._watched_endpoints.clear()
        self._state.record_scan_stopped()

    def watch_endpoint(self, endpoint: Endpoint, accept_leaderless: bool = False, is_direct: bool = True) -> None:
        """Start polling `endpoint`, unless it is already watched.

        With `accept_leaderless`, a store without a heartbeat is usable too. `is_direct` is as in StoreConnection.
        """
        if endpoint not in self._watched_endpoints:
            self._watched_endpoints.add(endpoint)
            self._spawn_task(self._poll_endpoint(endpoint, accept_leaderless, is_direct))

    def _spawn_task(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = self._context.loop.spawn(coroutine)
        self._tasks.append(task)

    async def _watch_host(self, host: str) -> None:
        """Watch each address of `host`. The lookup repeats, because a new pod's DNS record can be late or change."""
        launch, state = self._context.launch, self._state
        ports = [port for port in (launch.endpoint.port, state.side_port) if port]
        if self._context.is_watch and launch.endpoint.job_port not in ports:
            ports.append(launch.endpoint.job_port)  # a store there shows that the job has started without this node
        interval_s = max(_MIN_LOOKUP_INTERVAL_S, 4 * Backoff(launch.ranks.size).max_delay_s)
        while True:
            if addresses.is_numeric(host):
                host_addresses = [host]
            else:
                lookup = functools.partial(interfaces.resolve_hostname, host)
                host_addresses = await self._context.loop.await_thread(lookup)
            state.record_lookup(host, host_addresses)
            for address in host_addresses:
                for port in ports:
                    self.watch_endpoint(
                        (address, port), accept_leaderless=bool(state.is_leader) and launch.uses_agent_store
                    )
            await asyncio.sleep(interval_s)

    async def _watch_fallback_endpoints(self) -> None:
        """Watch the stores of a torchrun worker's agent, or srun's host, in case the master address does not work."""
        launch, state = self._context.launch, self._state
        await asyncio.sleep(_FALLBACK_DELAY_S)
        if launch.launcher == torchrun_worker.TORCHRUN_WORKER:
            for endpoint in torchrun_worker.find_agent_stores():
                self.watch_endpoint(endpoint, accept_leaderless=bool(state.is_leader), is_direct=False)
        elif addresses.is_numeric(launch.endpoint.fallback_address) and not state.is_leader:
            # This address is inferred, so it is used only if the master's name resolves to loopback or not at all.
            while not state.resolved_hosts or not all(map(addresses.is_loopback, state.resolved_addresses)):
                await asyncio.sleep(_FALLBACK_DELAY_S)
            self.watch_endpoint((launch.endpoint.fallback_address, launch.endpoint.port), is_direct=False)

    async def _poll_endpoint(self, endpoint: Endpoint, accept_leaderless: bool, is_direct: bool) -> None:
        """Reconnect to `endpoint` until it has a usable store, and then append that connection to `connections`."""
        context, state = self._context, self._state
        backoff = Backoff(context.launch.ranks.size)
        while True:
            try:
                self.connections.append(await self._connect_to_usable_store(endpoint, accept_leaderless, is_direct))
                return
            except (OSError, ValueError) as error:
                if getattr(error, "errno", None) in _LOCAL_ERROR_CODES:
                    raise
                state.record_error(endpoint, error, time.monotonic())
            await asyncio.sleep(backoff.get_reconnect_delay_s(state.statuses[endpoint]))

    async def _connect_to_usable_store(
        self, endpoint: Endpoint, accept_leaderless: bool, is_direct: bool
    ) -> StoreConnection:
        context, state = self._context, self._state
        state.record_connecting(endpoint)
        with contextlib.ExitStack() as cleanup:
            sock = await connect_to_store(*endpoint, time.monotonic() + context.timeouts.connect_s)
            cleanup.enter_context(sock)
            state.record_connected(endpoint)
            sock = await start_tls(sock, context.tls, time.monotonic() + context.timeouts.first_response_s)
            cleanup.enter_context(sock)
            heartbeat = await self._wait_for_usable_store(sock, endpoint, accept_leaderless)
            connection = StoreConnection(StoreClient(sock, context.peer_timeout_s), heartbeat, is_direct)
            cleanup.pop_all()
        return connection

    async def _wait_for_usable_store(
        self, sock: socket.socket, endpoint: Endpoint, accept_leaderless: bool
    ) -> Heartbeat | None:
        """Poll the store at `endpoint` over `sock` until it is usable, and return its heartbeat."""
        state, timeouts = self._state, self._context.timeouts
        backoff = Backoff(self._context.launch.ranks.size)
        is_first_request = True
        while True:
            deadline = time.monotonic() + timeouts.first_response_s
            values = await peek_keys(sock, _SNAPSHOT_KEYS, deadline, is_first_request=is_first_request)
            is_first_request = False
            heartbeat = state.record_snapshot(endpoint, StoreSnapshot(*values), accept_leaderless, time.monotonic())
            if state.statuses[endpoint] is EndpointStatus.LEADER_FOUND:
                return heartbeat
            await asyncio.sleep(backoff.get_poll_delay_s(state.statuses[endpoint]))
