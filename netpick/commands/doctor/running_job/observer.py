"""Takes two readings of the TCP connections and the device counters on every node, and merges them on the leader."""

import dataclasses
import os
import threading
import time
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from netpick.commands.doctor.running_job import connections
from netpick.commands.doctor.running_job.assessment import get_device_gbit, has_traffic
from netpick.commands.doctor.running_job.connections import ConnectionFilter
from netpick.host import counters, interfaces, socket_owners, tcp_sockets
from netpick.host.socket_owners import SocketOwner
from netpick.host.tcp_sockets import TcpSocket
from netpick.model import Node, addresses, group_by
from netpick.model.device_status import DeviceActivity, DeviceSnapshot, compute_activity
from netpick.model.observation import Observation, PeerTraffic
from netpick.model.text import format_list
from netpick.net.event_loop import EventLoop
from netpick.rendezvous import LeaderSession, RequestHandlers, RequestType

INTERVAL_S = 1.0
_READ_TIMEOUT_S = 60.0  # reading 10,000 sockets twice takes 3 s of CPU time, for which the job competes
_OWNER_TIMEOUT_S = 3.0  # /proc/PID/maps blocks while that process is stuck in a driver or a page fault
_MAX_PEERS_PER_NODE = 32
_MAX_REPORTED_ENTRIES = 256  # of traffic, and of devices; every node receives the report


class NodeObservation(Struct, frozen=True):
    """One node's reply. Its size does not depend on the number of connections.

    Attributes:
        traffic: The most significant entries.
        traffic_count: Their number before truncation.
        has_hidden_owners: Whether the process of some connection is not visible.
        error: Why the connections could not be read, or "".
    """

    devices: tuple[DeviceActivity, ...] = ()
    traffic: tuple[PeerTraffic, ...] = ()
    traffic_count: int = 0
    connection_count: int = 0
    has_hidden_owners: bool = False
    error: str = ""


# A node does not know its rank or the name that the leader uses for it, so the leader fills those into the replies.
OBSERVE = RequestType("observe", ConnectionFilter, NodeObservation)
READ_NEW_ERRORS = RequestType("new-errors", bool, tuple[DeviceActivity, ...])  # since OBSERVE; the body is unused


class NodeObserver:
    """Handles OBSERVE and READ_NEW_ERRORS on one node."""

    def __init__(self, loop: EventLoop) -> None:
        self._loop = loop
        self._first_snapshot = DeviceSnapshot(0.0, ())
        self.handlers: RequestHandlers = {OBSERVE: self._observe, READ_NEW_ERRORS: self._read_new_errors}

    def _observe(self, connection_filter: ConnectionFilter) -> NodeObservation:
        self._first_snapshot = counters.read_snapshot()
        end_time = time.monotonic() + INTERVAL_S
        result = self._loop.call_in_thread(lambda: observe_connections(connection_filter), _READ_TIMEOUT_S)
        self._loop.run_until(end_time)
        result = result or NodeObservation(error=f"reading them timed out after {_READ_TIMEOUT_S:.0f} s")
        return replace(result, devices=tuple(filter(_is_reported, self._read_activity())))

    def _read_new_errors(self, _: bool) -> tuple[DeviceActivity, ...]:
        return tuple(device for device in self._read_activity() if device.new_errors)

    def _read_activity(self) -> list[DeviceActivity]:
        return compute_activity(0, self._first_snapshot, counters.read_snapshot())


def observe_cluster(session: LeaderSession, nodes: Sequence[Node], job_store_port: int) -> Observation:
    """Observe `nodes`, which are in the order of `session`. `job_store_port` is the job's master port."""
    # On one node `doctor` opens no store, so whatever uses the master port is the job.
    own_store_port = session.store_port if len(nodes) > 1 else 0
    connection_filter = connections.build_filter(nodes, job_store_port, own_store_port)
    replies = session.broadcast_request(OBSERVE, connection_filter, _READ_TIMEOUT_S)
    return merge_observations([(nodes[index], reply) for index, reply in replies.items()])


def observe_this_node(node: Node, job_store_port: int) -> Observation:
    """Observe the connections of `node` without a rendezvous, so that peers are known only by their addresses."""
    reply = observe_connections(connections.build_filter([node], job_store_port, own_store_port=0))
    return merge_observations([(node, reply)])


def list_new_errors(session: LeaderSession, nodes: Sequence[Node]) -> list[DeviceActivity]:
    """Return the devices of `nodes` whose error counters have risen since `observe_cluster` began."""
    replies = session.broadcast_request(READ_NEW_ERRORS, True)
    return [device for index, devices in replies.items() for device in _assign_rank(devices, nodes[index])]


def observe_connections(connection_filter: ConnectionFilter) -> NodeObservation:
    """Read this node's sockets twice, INTERVAL_S apart, unless `connection_filter` selects none. It blocks."""
    node = Node("", interfaces.list_interfaces())

    def read_candidates() -> tuple[list[TcpSocket], float]:
        sockets = tcp_sockets.list_tcp_sockets()
        return [sock for sock in sockets if connection_filter.is_candidate(sock, node)], time.monotonic()

    try:
        first_reading, first_time = read_candidates()
        if not first_reading:
            return NodeObservation()
        owners = _find_owners(first_reading)
        time.sleep(max(0.0, first_time + INTERVAL_S - time.monotonic()))
        second_reading, second_time = read_candidates()
    except OSError as error:
        return NodeObservation(error=str(error))
    second_reading = [
        sock for sock in second_reading if sock.inode not in owners or owners[sock.inode].pid != os.getpid()
    ]
    traffic = connections.summarize_connections(
        node, connection_filter, (first_reading, second_reading), owners, second_time - first_time
    )
    return NodeObservation(
        traffic=tuple(traffic[:_MAX_PEERS_PER_NODE]),
        traffic_count=len(traffic),
        connection_count=sum(entry.connection_count for entry in traffic),
        has_hidden_owners=any(entry.process is None for entry in traffic),
    )


def merge_observations(replies: Sequence[tuple[Node, NodeObservation]]) -> Observation:
    """Return the observation of all nodes, from each node and its reply."""
    replies = sorted(replies, key=lambda entry: entry[0].rank)
    traffic = connections.sort_by_significance(
        replace(entry, node=node.name) for node, reply in replies for entry in reply.traffic
    )[:_MAX_REPORTED_ENTRIES]
    devices = [device for node, reply in replies for device in _assign_rank(reply.devices, node)]
    devices.sort(key=lambda device: (bool(device.new_errors), get_device_gbit(device)), reverse=True)

    failures = group_by((entry for entry in replies if entry[1].error), lambda entry: entry[1].error)
    not_checked = [
        f"A running job's connections on {format_list(node.name for node, _ in entries)}: {error}."
        for error, entries in failures.items()
    ]
    if names := format_list(node.name for node, reply in replies if reply.has_hidden_owners):
        not_checked.append(
            f"The processes that own the connections on {names}, so they are taken for a job's by their ports alone. "
            "Run doctor as the job's user or as root, and in the job's PID namespace."
        )
    return Observation(
        nodes=tuple(node.name for node, _ in replies),
        interval_s=INTERVAL_S,
        connection_count=sum(reply.connection_count for _, reply in replies),
        traffic=tuple(traffic),
        omitted_traffic_count=sum(reply.traffic_count for _, reply in replies) - len(traffic),
        devices=tuple(devices[:_MAX_REPORTED_ENTRIES]),
        not_checked=tuple(not_checked),
        is_complete=not failures,
    )


def _find_owners(sockets: Sequence[TcpSocket]) -> dict[int, SocketOwner]:
    """Return the owners of `sockets` by inode, or none of them after _OWNER_TIMEOUT_S."""
    owners: dict[int, SocketOwner] = {}
    inodes = [sock.inode for sock in sockets]
    thread = threading.Thread(
        target=lambda: owners.update(socket_owners.find_socket_owners(inodes)), name="netpick", daemon=True
    )
    thread.start()
    thread.join(_OWNER_TIMEOUT_S)
    return dict(owners)


def _assign_rank(devices: Sequence[DeviceActivity], node: Node) -> list[DeviceActivity]:
    return [dataclasses.replace(device, rank=node.rank) for device in devices]


def _is_reported(device: DeviceActivity) -> bool:
    if any(map(addresses.is_loopback, device.status.addresses)):
        return False
    return (device.status.is_rdma and device.status.is_up) or bool(device.new_errors) or has_traffic(device)
