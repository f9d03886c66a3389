"""Reads the kernel's statistics of every TCP connection in this network namespace, through netlink's sock_diag.

That needs no privileges and no `ss`, and does not involve the processes that own the connections.
"""

import socket
import sys
from typing import Any, NamedTuple

from netpick.model import addresses

_TCP_INFO_EXTENSION = 1 << 1  # the bit of INET_DIAG_INFO in `idiag_ext`


class TcpSocket(NamedTuple):
    """One end of a TCP connection. The counters are totals since it was opened.

    Attributes:
        inode: 0 if no process has a descriptor for it, as with the kernel's NFS client.
        unread_bytes: Received, but not yet read by the process.
        queued_bytes: Written by the process, but not yet acknowledged by the peer.
        timeout_count: Consecutive retransmission timeouts of the oldest unacknowledged segment.
        unanswered_probe_count: Consecutive zero-window or keepalive probes without a reply.
        backoff: How often the retransmission timeout has been doubled.
        rto_s: The current retransmission timeout.
        timer_s: The time until the next retransmission or probe.
        last_ack_s: The time since the last acknowledgement arrived.
        idle_s: The time since data was last sent or received.
    """

    local_address: str
    local_port: int
    peer_address: str
    peer_port: int
    inode: int = 0
    unread_bytes: int = 0
    queued_bytes: int = 0
    acked_bytes: int = 0
    received_bytes: int = 0
    sent_segments: int = 0
    retransmits: int = 0
    timeout_count: int = 0
    unanswered_probe_count: int = 0
    backoff: int = 0
    rto_s: float = 0.2
    timer_s: float = 0.0
    last_ack_s: float = 0.0
    idle_s: float = 0.0


def list_tcp_sockets() -> list[TcpSocket]:
    """Return the connections that are established or being opened. Raises OSError if they cannot be read."""
    if sys.platform != "linux":
        raise OSError("reading TCP statistics needs Linux")
    try:
        from pyroute2.netlink import diag  # takes 0.2 s
        from pyroute2.netlink.exceptions import NetlinkError
    except ImportError:
        raise OSError("the package pyroute2 is not installed") from None

    states = 1 << diag.SS_ESTABLISHED | 1 << diag.SS_SYN_SENT
    try:
        with diag.DiagSocket() as netlink:
            netlink.bind()
            return [
                _convert_message(message, info)
                for family in (socket.AF_INET, socket.AF_INET6)
                for message in netlink.get_sock_stats(family, states, extensions=_TCP_INFO_EXTENSION)
                if isinstance(info := message.get_attr("INET_DIAG_INFO"), dict)
            ]
    except NetlinkError as error:
        raise OSError(f"the kernel rejected the sock_diag request: {error}") from None


def _convert_message(message: Any, info: dict[str, int]) -> TcpSocket:
    """Return the socket that the kernel's inet_diag_msg `message` and its tcp_info `info` describe."""
    return TcpSocket(
        local_address=addresses.normalize_address(message["idiag_src"]),
        local_port=message["idiag_sport"],
        peer_address=addresses.normalize_address(message["idiag_dst"]),
        peer_port=message["idiag_dport"],
        inode=message["idiag_inode"],
        unread_bytes=message["idiag_rqueue"],
        queued_bytes=message["idiag_wqueue"],
        acked_bytes=info["tcpi_bytes_acked"],
        received_bytes=info["tcpi_bytes_received"],
        sent_segments=info["tcpi_data_segs_out"],
        retransmits=info["tcpi_total_retrans"],
        timeout_count=info["tcpi_retransmits"],
        unanswered_probe_count=info["tcpi_probes"],
        backoff=info["tcpi_backoff"],
        rto_s=info["tcpi_rto"] / 1e6,
        timer_s=message["idiag_expires"] / 1e3,
        last_ack_s=info["tcpi_last_ack_recv"] / 1e3,
        idle_s=min(info["tcpi_last_data_sent"], info["tcpi_last_data_recv"]) / 1e3,
    )
