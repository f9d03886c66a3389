"""Selects a job's connections from a node's sockets, and reduces two readings of them to one entry for each peer."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from netpick.host.socket_owners import SocketOwner
from netpick.host.tcp_sockets import TcpSocket
from netpick.model import Node, addresses, group_by
from netpick.model.observation import JobProcess, PeerTraffic

# Loss delays a segment by one or two timeouts. The third in a row comes after 1.4 s without any acknowledgement.
_MIN_STALL_TIMEOUTS = 3
_MIN_RTO_S, _MAX_RTO_S = 0.2, 120.0  # Linux's TCP_RTO_MIN and TCP_RTO_MAX
_MAX_HEARTBEAT_BYTES = 1024  # per interval; NCCL's RAS exchanges keepalive messages even in a hung job
# NFS, iSCSI and NVMe/TCP. The kernel owns their connections, and a tuned ip_local_port_range includes these ports.
_STORAGE_PORTS = frozenset((2049, 3260, 4420))


class ConnectionFilter(Struct, frozen=True):
    """What tells a job's connections from all others. NCCL and Gloo use an ephemeral port at both ends.

    Attributes:
        names_by_address: The node that has each address. If it is empty, any remote host may be part of the job.
        ephemeral_ports: The first and the last ephemeral port of any node.
        job_store_port: The master port, on which the job's TCPStore listens.
        own_store_port: The port of `doctor`'s own rendezvous.
    """

    names_by_address: dict[str, str]
    ephemeral_ports: tuple[int, int]
    job_store_port: int = 0
    own_store_port: int = 0

    def is_candidate(self, sock: TcpSocket, node: Node) -> bool:
        """Return whether the addresses and ports of `sock`, a socket of `node`, are those of a job's connection."""
        ports = {sock.local_port, sock.peer_port}
        if not sock.inode or self.own_store_port in ports or node.find_interface(sock.peer_address):
            return False
        first_port, last_port = self.ephemeral_ports
        is_ephemeral = first_port <= min(ports) and max(ports) <= last_port and ports.isdisjoint(_STORAGE_PORTS)
        return is_ephemeral or self.is_store_connection(sock)

    def is_store_connection(self, sock: TcpSocket) -> bool:
        return self.job_store_port in (sock.local_port, sock.peer_port)


def build_filter(nodes: Sequence[Node], job_store_port: int, own_store_port: int) -> ConnectionFilter:
    """Return the filter for a job on `nodes`. An address that several of them have identifies none."""
    owners = group_by(
        {(address, node.name) for node in nodes for interface in node.interfaces for address in interface.addresses},
        lambda entry: entry[0],
    )
    names_by_address = {
        address: entries[0][1]
        for address, entries in owners.items()
        if len(nodes) > 1 and len(entries) == 1 and not addresses.is_loopback(address)
    }
    first_ports, last_ports = zip(*(node.tcp.ephemeral_ports for node in nodes), strict=True)
    return ConnectionFilter(names_by_address, (min(first_ports), max(last_ports)), job_store_port, own_store_port)


def summarize_connections(
    node: Node,
    connection_filter: ConnectionFilter,
    readings: tuple[Iterable[TcpSocket], Iterable[TcpSocket]],
    owners: Mapping[int, SocketOwner],
    interval_s: float,
) -> list[PeerTraffic]:
    """Return the job's traffic between `node` and each peer, the most significant first.

    Args:
        readings: The candidates of `connection_filter`, at the start and the end of `interval_s`.
        owners: The process that owns each socket, by inode. A socket without one is judged by its ports alone.
    """
    earlier = {sock.inode: sock for sock in readings[0]}
    names = connection_filter.names_by_address
    connections = []
    for end in readings[1]:
        start, owner = earlier.get(end.inode), owners.get(end.inode)
        if start is None or (owner and not owner.has_collective_library):
            continue
        interface = node.find_interface(end.local_address)
        connection = _compare_readings(
            PeerTraffic(
                node.name,
                peer=names.get(end.peer_address, end.peer_address),
                interface=interface.name if interface else end.local_address,
                process=JobProcess(owner.pid, owner.name, owner.is_stopped) if owner else None,
            ),
            start,
            end,
            interval_s,
        )
        if connection_filter.is_store_connection(end):  # torch polls its store even in a hung job
            connection = replace(connection, is_active=False, total_bytes=0)
        # A job's node that is down cannot run `doctor`, so a stall counts even if the peer is unknown.
        if not names or end.peer_address in names or (owner and connection.stalled_s):
            connections.append(connection)
    groups = group_by(connections, lambda connection: (connection.peer, connection.interface))
    return sort_by_significance(map(_merge_connections, groups.values()))


def sort_by_significance(traffic: Iterable[PeerTraffic]) -> list[PeerTraffic]:
    return sorted(traffic, key=lambda entry: entry.significance, reverse=True)


def _compare_readings(template: PeerTraffic, start: TcpSocket, end: TcpSocket, interval_s: float) -> PeerTraffic:
    """Return `template` with what happened on one connection between the readings `start` and `end`."""
    acked_bytes, received_bytes = end.acked_bytes - start.acked_bytes, end.received_bytes - start.received_bytes
    read_bytes = received_bytes - (end.unread_bytes - start.unread_bytes)
    return replace(
        template,
        address=end.local_address,
        peer_address=end.peer_address,
        is_active=acked_bytes + received_bytes > _MAX_HEARTBEAT_BYTES,
        gbit_per_s=acked_bytes * 8 / interval_s / 1e9,
        sent_segments=(end.sent_segments - start.sent_segments) % 2**32,
        retransmits=(end.retransmits - start.retransmits) % 2**32,
        total_bytes=end.acked_bytes + end.received_bytes,
        idle_s=end.idle_s,
        stalled_s=0.0 if acked_bytes else round(_compute_stall_duration(end), 1),
        unacked_bytes=end.queued_bytes if start.queued_bytes and not acked_bytes else 0,
        unread_bytes=end.unread_bytes if start.unread_bytes and not read_bytes else 0,
    )


def _compute_stall_duration(sock: TcpSocket) -> float:
    """Return at least how long the peer of `sock` has not responded, or 0 if ordinary loss could explain that.

    A peer whose receive queue is full also causes backoff, but it replies to every probe.
    """
    if sock.timeout_count >= _MIN_STALL_TIMEOUTS:
        # `last_ack_s` would include the time for which the connection was idle before it sent the lost segment.
        first_rto_s = sock.rto_s / 2**sock.backoff if sock.rto_s < _MAX_RTO_S else _MIN_RTO_S
        expired_s = sum(min(first_rto_s * 2.0**index, _MAX_RTO_S) for index in range(sock.backoff))
        return max(expired_s + max(sock.rto_s - sock.timer_s, 0.0), _MIN_RTO_S * sock.timeout_count)
    # The kernel also counts probes if it cannot transmit at all, as when the interface is down.
    if sock.unanswered_probe_count >= _MIN_STALL_TIMEOUTS:
        return min(sock.last_ack_s, _MIN_RTO_S * (2.0**sock.unanswered_probe_count - 1)) or _MIN_RTO_S
    return 0.0


def _merge_connections(connections: Sequence[PeerTraffic]) -> PeerTraffic:
    """Return the totals of `connections`, with the addresses and the process of the most significant one."""
    return replace(
        max(connections, key=lambda each: (each.has_stopped_process, each.stalled_s, each.unread_bytes)),
        connection_count=len(connections),
        is_active=any(each.is_active for each in connections),
        gbit_per_s=round(sum(each.gbit_per_s for each in connections), 6),
        sent_segments=sum(each.sent_segments for each in connections),
        retransmits=sum(each.retransmits for each in connections),
        total_bytes=sum(each.total_bytes for each in connections) % 2**53,  # the codec's limit
        idle_s=max(connections, key=lambda each: each.total_bytes).idle_s,
        stalled_s=max(each.stalled_s for each in connections),
        unacked_bytes=sum(each.unacked_bytes for each in connections),
        unread_bytes=sum(each.unread_bytes for each in connections),
    )
