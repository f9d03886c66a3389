"""Finds routes that send the traffic for a directly connected subnet through another interface. Sends no packets.

Every launch makes these lookups, and importing pyroute2 takes 0.2 s, so this module encodes its one netlink request.
"""

import contextlib
import socket
import struct
import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from netpick.host.interfaces import find_egress_interfaces, get_source_address
from netpick.model import Interface, Node, addresses
from netpick.model.node_parts import DivertedRoute

# From linux/netlink.h and linux/rtnetlink.h.
_MESSAGE_HEADER = struct.Struct("=IHHII")  # nlmsghdr: length, type, flags, sequence number, port id
_ROUTE_HEADER = struct.Struct("=BBB5xI")  # rtmsg: family, destination prefix, source prefix, flags
_ATTRIBUTE_HEADER = struct.Struct("=HH")  # rtattr: length, type
_NLM_F_REQUEST = 1
_RTM_NEWROUTE, _RTM_GETROUTE = 24, 26
_RTA_DST, _RTA_SRC, _RTA_OIF, _RTA_TABLE = 1, 2, 4, 15
_RTM_F_LOOKUP_TABLE, _RTM_F_FIB_MATCH = 0x1000, 0x2000  # report the matching entry and its table
_MAX_REPLY_SIZE = 8192
_REPLY_TIMEOUT_S = 0.1  # Linux replies within the request's system call, but a sandbox may never reply


class _RouteEntry(NamedTuple):
    device: str
    destination: str
    table: int


def add_routes(node: Node, peers: Sequence[str]) -> Node:
    """Return `node`, which describes this node, with its routes to the addresses in `peers`."""
    egress_interfaces = find_egress_interfaces(node.interfaces, peers)
    return replace(node, routes=egress_interfaces, diverted_routes=find_diverted_routes(node.interfaces, peers))


def find_diverted_routes(interfaces: Sequence[Interface], peers: Iterable[str]) -> tuple[DivertedRoute, ...]:
    """Return the route of each of `peers` that is in a subnet of `interfaces`, but leaves by a device outside it."""
    diverted_routes = []
    for peer in filter(addresses.is_numeric, peers):
        attached = [
            interface
            for interface in interfaces
            if interface.is_up
            and interface.prefix
            and not addresses.is_local_only(interface.addresses[0])
            and addresses.is_same_subnet(interface.addresses[0], peer, interface.prefix)
        ]
        entry = _look_up_route(peer) if attached else None
        if entry is None or entry.device in ("lo", *(interface.name.partition(":")[0] for interface in attached)):
            continue
        interface = max(attached, key=lambda interface: interface.prefix)
        subnet = addresses.format_subnet(peer, interface.prefix)
        diverted_routes.append(
            DivertedRoute(peer, subnet, interface.name, entry.device, entry.destination, entry.table)
        )
    return tuple(diverted_routes)


def _look_up_route(peer: str) -> _RouteEntry | None:
    """Return the entry that a connection to `peer` uses. None if it is unknown, or has several next hops."""
    source = get_source_address(peer)
    if sys.platform != "linux" or source in ("", peer):
        return None
    # The kernel repeats the lookup with the selected source address, so `ip rule from` applies too.
    bit_count = 8 * len(addresses.pack_address(peer))
    body = _ROUTE_HEADER.pack(addresses.get_family(peer), bit_count, bit_count, _RTM_F_LOOKUP_TABLE | _RTM_F_FIB_MATCH)
    for attribute_type, address in ((_RTA_DST, peer), (_RTA_SRC, source)):
        value = addresses.pack_address(address)
        body += _ATTRIBUTE_HEADER.pack(_ATTRIBUTE_HEADER.size + len(value), attribute_type) + value
    with (
        contextlib.suppress(OSError, KeyError, ValueError, struct.error),
        socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as sock,
    ):
        sock.settimeout(_REPLY_TIMEOUT_S)
        sock.send(_MESSAGE_HEADER.pack(_MESSAGE_HEADER.size + len(body), _RTM_GETROUTE, _NLM_F_REQUEST, 1, 0) + body)
        return _parse_reply(sock.recv(_MAX_REPLY_SIZE), peer)
    return None


def _parse_reply(reply: bytes, peer: str) -> _RouteEntry | None:
    """Return the entry in `reply`, the kernel's response to a lookup of `peer`, or None if it is an error."""
    reply_size, message_type, *_ = _MESSAGE_HEADER.unpack_from(reply)
    if message_type != _RTM_NEWROUTE:
        return None
    _, prefix, *_ = _ROUTE_HEADER.unpack_from(reply, _MESSAGE_HEADER.size)
    numbers = {}
    offset = _MESSAGE_HEADER.size + _ROUTE_HEADER.size
    while offset < reply_size:
        size, attribute_type = _ATTRIBUTE_HEADER.unpack_from(reply, offset)
        if attribute_type in (_RTA_OIF, _RTA_TABLE):
            (numbers[attribute_type],) = struct.unpack_from("=I", reply, offset + _ATTRIBUTE_HEADER.size)
        offset += max(_ATTRIBUTE_HEADER.size, (size + 3) & ~3)  # attributes are aligned to 4 bytes
    device = socket.if_indextoname(numbers[_RTA_OIF])
    return _RouteEntry(device, addresses.format_subnet(peer, prefix), numbers[_RTA_TABLE])
