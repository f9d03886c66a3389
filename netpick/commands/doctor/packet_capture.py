"""Captures TCP handshakes with scapy. A packet socket receives a SYN before the host's firewall can drop it."""

import contextlib
import functools
import logging
import os
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from netpick.host import interfaces
from netpick.model import addresses
from netpick.probe import wire
from netpick.probe.requests import ProbeTarget
from netpick.rendezvous import RequestType

_CAPTURE_DURATION_S = 1.6  # spans a waiting node's next connection attempt
_CONNECT_INTERVAL_S = 0.2


class CaptureRequest(Struct, frozen=True):
    """The sender connects to `target` repeatedly, while the target's node captures the SYNs."""

    target: ProbeTarget
    is_sender: bool


class CaptureResult(Struct, frozen=True):
    unanswered_sources: tuple[str, ...] = ()  # addresses whose SYNs arrived and got no SYN-ACK
    skip_reason: str = ""  # why nothing could be captured
    answered_sources: tuple[str, ...] = ()  # addresses to which a SYN-ACK was sent


PREPARE_CAPTURE = RequestType("prepare-watch", bool, str)
RUN_CAPTURE = RequestType("watch", CaptureRequest, CaptureResult)


@functools.cache
def prepare_capture() -> str:
    """Import scapy, which takes a second. Return why this node cannot capture packets, or "" if it can."""
    if sys.platform != "linux":
        return "packet capture needs Linux"
    try:
        socket.socket(socket.AF_PACKET, socket.SOCK_RAW).close()
    except OSError:
        return "packet capture needs root or CAP_NET_RAW on that node"
    # scapy would otherwise create a cache and a start-up file in the user's home directory.
    with tempfile.TemporaryDirectory() as directory:
        os.environ.update(XDG_CACHE_HOME=directory, XDG_CONFIG_HOME=directory)
        try:
            import scapy.layers.inet6  # noqa: F401
        except ImportError:
            return "packet capture needs netpick's scapy extra on that node"
    logging.getLogger("scapy").setLevel(logging.ERROR)
    return ""


def handle_capture_request(request: CaptureRequest) -> CaptureResult:
    """Send SYNs to `request.target` or capture them. The sender's result is empty."""
    if request.is_sender:
        _send_syns(request.target)
        return CaptureResult()
    return capture_unanswered_syns(request.target.address, request.target.port, should_stop=lambda: False)


def _send_syns(target: ProbeTarget) -> None:
    """Start a new connection to `target` every _CONNECT_INTERVAL_S, for the duration of one capture."""
    for _ in range(int(_CAPTURE_DURATION_S / _CONNECT_INTERVAL_S)):
        next_attempt_time = time.monotonic() + _CONNECT_INTERVAL_S
        with contextlib.suppress(OSError), socket.socket(addresses.get_family(target.address)) as sock:
            sock.settimeout(_CONNECT_INTERVAL_S)
            sock.connect(wire.get_target_address(target))
        time.sleep(max(0, next_attempt_time - time.monotonic()))


def capture_unanswered_syns(address: str | None, port: int, should_stop: Callable[[], bool]) -> CaptureResult:
    """Capture for _CAPTURE_DURATION_S, and return the sources of SYNs that this host did not acknowledge.

    It examines only handshakes on one of the job's own ports, stores no packet, and does not use promiscuous mode.

    Args:
        address: The destination address of the SYNs, or None for any.
        port: Their destination port, on which a socket is listening.
        should_stop: Called for each packet. The capture ends early once it returns True.
    """
    if skip_reason := prepare_capture():
        return CaptureResult(skip_reason=skip_reason)
    from scapy.layers.inet import TCP
    from scapy.sendrecv import sniff

    syn_sources: set[str] = set()
    acknowledged_sources: set[str] = set()

    def record_packet(packet: Any) -> None:
        if TCP not in packet:
            return
        segment = packet[TCP]
        if segment.flags == "S" and segment.dport == port and address in (None, segment.underlayer.dst):
            syn_sources.add(segment.underlayer.src)
        elif segment.flags == "SA" and segment.sport == port:  # the port is open, so only a firewall sends a reset
            acknowledged_sources.add(segment.underlayer.dst)

    device_names = _list_capture_devices()
    if device_names and not should_stop():
        sniff(
            iface=device_names,
            prn=record_packet,
            store=False,
            promisc=False,
            timeout=_CAPTURE_DURATION_S,
            stop_filter=lambda _: should_stop(),
        )
    return CaptureResult(
        tuple(sorted(syn_sources - acknowledged_sources)), answered_sources=tuple(sorted(acknowledged_sources))
    )


def _list_capture_devices() -> list[str]:
    """Return the devices that are up, apart from loopback. An alias such as eth0:1 counts as its device."""
    names = {
        interface.name.partition(":")[0]
        for interface in interfaces.list_interfaces()
        if interface.is_up and not addresses.is_loopback(interface.addresses[0])
    }
    return sorted(names)
