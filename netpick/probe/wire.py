"""The wire format of a probe connection, and the socket calls that the client and the listener share."""

import contextlib
import socket
import struct
import sys
from typing import NamedTuple

from netpick.model import addresses
from netpick.net.async_sockets import send_all
from netpick.net.sockets import enable_reset_on_close
from netpick.probe.requests import ProbeTarget

# Fields: the job's probe token, the index of the node that the client expects to reach, the kind, and an argument.
REQUEST_HEADER = struct.Struct("!16sIBI")
KIND_ECHO = 0  # the argument is the size in bytes of both the request and the reply
KIND_STREAM = 1  # the argument is the id of a throughput test's stream
# Fields: REPLY_MAGIC, and the client's address as the listener saw it.
REPLY_HEADER = struct.Struct("!4s46s")
REPLY_MAGIC = b"npk1"
MAX_ECHO_BYTES = 1 << 17
DISCARD_FLAGS = socket.MSG_TRUNC if sys.platform == "linux" else 0  # recv() then drops the data without copying it

_TCP_INFO_FIELDS = struct.Struct("=100xI44xI")  # tcpi_total_retrans and tcpi_min_rtt of Linux's struct tcp_info
_SEGMENT_COUNT_FIELDS = struct.Struct("=100xI52xI56xI")  # tcpi_total_retrans, tcpi_data_segs_out and tcpi_dsack_dups
_BUSY_TIME_FIELDS = struct.Struct("=168xQQQ")  # tcpi_busy_time, tcpi_rwnd_limited and tcpi_sndbuf_limited


class TcpInfo(NamedTuple):
    """The kernel's statistics for one connection."""

    retransmits: int
    min_rtt: float  # seconds


class SegmentCounts(NamedTuple):
    """The data segments that one connection has sent, and those of them that did not arrive."""

    sent: int
    lost: int


def get_target_address(target: ProbeTarget) -> tuple[object, ...]:
    """Return the argument of `socket.connect` for `target`, with the scope id if its address is link-local."""
    if addresses.needs_scope(target.address):
        return target.address, target.port, 0, target.scope_id
    return target.address, target.port


def close_with_reset(sock: socket.socket) -> None:
    """Close `sock` with a RST, so that no queued data drains into the next sample and no TIME_WAIT remains."""
    with contextlib.suppress(OSError):
        enable_reset_on_close(sock)
    sock.close()


async def send_padded(sock: socket.socket, header: bytes, size: int) -> None:
    """Send `header`, padded with zeros to `size` bytes.

    The first full segment is sent by itself, because virtual switches forward an offloaded burst whatever their MTU.
    """
    data = header.ljust(size, b"\0")
    segment_size = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG) if sys.platform == "linux" else size
    await send_all(sock, data[:segment_size])
    await send_all(sock, data[segment_size:])


def read_tcp_info(sock: socket.socket) -> TcpInfo | None:
    """Return the TCP_INFO statistics of `sock`, or None outside Linux and in sandboxes that truncate or deny them."""
    fields = _read_tcp_info_fields(sock, _TCP_INFO_FIELDS)
    return TcpInfo(fields[0], fields[1] / 1e6) if fields else None


def read_segment_counts(sock: socket.socket) -> SegmentCounts | None:
    """Return the counts for `sock`, or None where `read_tcp_info` does and before Linux 4.19.

    A retransmission that the peer reports as a duplicate (DSACK) is no loss: the original or its ACK was only late.
    """
    if fields := _read_tcp_info_fields(sock, _SEGMENT_COUNT_FIELDS):
        retransmit_count, sent_count, duplicate_count = fields
        return SegmentCounts(sent_count, retransmit_count - duplicate_count)
    return None


def read_network_limited_s(sock: socket.socket) -> float | None:
    """Return the seconds for which `sock` had data to send and waited for neither end's process, or None if unknown."""
    if fields := _read_tcp_info_fields(sock, _BUSY_TIME_FIELDS):
        busy_us, receiver_limited_us, sender_limited_us = fields
        return (busy_us - receiver_limited_us - sender_limited_us) / 1e6
    return None


def _read_tcp_info_fields(sock: socket.socket, layout: struct.Struct) -> tuple[int, ...]:
    if sys.platform == "linux":
        with contextlib.suppress(OSError, struct.error):
            return layout.unpack_from(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, layout.size))
    return ()
