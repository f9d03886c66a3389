"""Queries the kernel for this node's interfaces and routes, and the resolver for host names."""

import contextlib
import os
import socket
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import ifaddr
import psutil

from netpick.host.files import read_text_or_empty
from netpick.model import Interface, addresses

# Enough for any GPU server. A container host has hundreds more, which do not connect to other nodes.
MAX_INTERFACES = 64
_CONTAINER_INTERFACE_PREFIXES = ("veth", "cali", "lxc", "br-", "tap", "vnet", "azv", "gke", "eni")
_DEFAULT_MTU = 1500
_DISCARD_PORT = 9


class LocalAddress(NamedTuple):
    """One address of this node, formatted for messages as "10.0.0.1/24 on eth0"."""

    interface: str
    address: str
    prefix: int | None  # known only for an interface's first address

    def __str__(self) -> str:
        subnet = "" if self.prefix is None else f"/{self.prefix}"
        return f"{self.address}{subnet} on {self.interface}"


def list_interfaces() -> tuple[Interface, ...]:
    """Return up to `MAX_INTERFACES` interfaces that have an address, in the kernel's order."""
    adapters = [adapter for adapter in ifaddr.get_adapters() if adapter.ips]
    kept_adapters = set(sorted(adapters, key=_get_retention_sort_key)[:MAX_INTERFACES])
    stats_by_device = {}
    with contextlib.suppress(OSError):  # sandboxes deny the ioctls, and the probes do not need the result
        stats_by_device = psutil.net_if_stats()
    return tuple(_build_interface(adapter, stats_by_device) for adapter in adapters if adapter in kept_adapters)


def list_local_addresses() -> list[LocalAddress]:
    """Return this node's addresses that another node could connect to."""
    with contextlib.suppress(OSError):
        return [
            LocalAddress(interface.name, address, interface.prefix if index == 0 else None)
            for interface in list_interfaces()
            for index, address in enumerate(interface.addresses)
            if interface.is_up and not addresses.is_local_only(address)
        ]
    return []


def has_interfaces(names: set[str]) -> bool:
    """Return whether this node has an interface for each of `names`."""
    with contextlib.suppress(OSError):
        # On a container host, this is ten times faster than `list_interfaces`.
        return names <= psutil.net_if_addrs().keys()
    return names <= {interface.name for interface in list_interfaces()}


def find_egress_interfaces(interfaces: Iterable[Interface], peers: Iterable[str]) -> dict[str, str]:
    """Map each of `peers` that has a route to the interface that holds its source address.

    The value is "?" if that interface is not in `interfaces`.
    """
    names_by_address = {address: interface.name for interface in interfaces for address in interface.addresses}
    sources = {peer: get_source_address(peer) for peer in peers if not addresses.needs_scope(peer)}
    return {peer: names_by_address.get(source, "?") for peer, source in sources.items() if source}


def get_source_address(peer: str) -> str:
    """Return the source address that the kernel selects for `peer`, or "" if there is no route.

    Connecting a UDP socket performs the route lookup without sending a packet.
    """
    with contextlib.suppress(OSError), socket.socket(addresses.get_family(peer), socket.SOCK_DGRAM) as sock:
        sock.connect(get_socket_address(peer, _DISCARD_PORT))
        return addresses.normalize_address(sock.getsockname()[0])
    return ""


def get_socket_address(address: str, port: int) -> tuple[Any, ...]:
    """Return the argument of `connect` for the numeric `address`. In a plain pair, Python ignores an IPv6 zone."""
    if "%" not in address:
        return address, port
    return socket.getaddrinfo(address, port, flags=socket.AI_NUMERICHOST)[0][4]


def is_local_address(address: str) -> bool:
    """Return whether `address` belongs to this node."""
    return addresses.is_loopback(address) or get_source_address(address) == addresses.normalize_address(address)


def resolve_hostname(name: str) -> list[str]:
    """Return the addresses of `name`, or [] if it does not resolve. Blocks for as long as the resolver does.

    A link-local IPv6 address keeps its zone, as in fe80::1%eno1, since it cannot be connected to without one.
    """
    with contextlib.suppress(OSError, UnicodeError):
        address_infos = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
        return list(dict.fromkeys(format_address(socket_address) for *_, socket_address in address_infos))
    return []


def resolve_own_hostname() -> str:
    """Return the local address of this node's host name, on which Gloo listens by default."""
    local_addresses = filter(is_local_address, resolve_hostname(socket.gethostname()))
    return addresses.normalize_address(next(local_addresses, "127.0.0.1"))


def format_address(socket_address: tuple[Any, ...]) -> str:
    """Return the address in `socket_address`, with its zone if it has a scope id."""
    match socket_address:
        case (_, _, _, scope_id) if scope_id:
            return socket.getnameinfo(socket_address, socket.NI_NUMERICHOST | socket.NI_NUMERICSERV)[0]
    return str(socket_address[0])


def _get_adapter_name(adapter: ifaddr.Adapter) -> str:
    """Return the interface name of `adapter`, which on Windows is its friendly name."""
    return adapter.ips[0].nice_name


def _get_address(ip: ifaddr.IP) -> str:
    return ip.ip if isinstance(ip.ip, str) else ip.ip[0]


def _get_retention_sort_key(adapter: ifaddr.Adapter) -> tuple[bool, bool]:
    """Return a sort key that puts link-local and container interfaces last, so that they are dropped first."""
    return addresses.needs_scope(_get_address(adapter.ips[0])), _get_adapter_name(adapter).startswith(
        _CONTAINER_INTERFACE_PREFIXES
    )


def _build_interface(adapter: ifaddr.Adapter, stats_by_device: dict[str, Any]) -> Interface:
    """Combine the addresses of `adapter` with the state and speed of its device. An alias shares its device's."""
    name = _get_adapter_name(adapter)
    device = name.partition(":")[0] if sys.platform == "linux" else name
    stats = stats_by_device.get(device)
    sysfs_speed = read_text_or_empty(Path(f"/sys/class/net/{name}/speed"))
    return Interface(
        name=name,
        addresses=tuple(map(_get_address, adapter.ips)),
        prefix=adapter.ips[0].network_prefix,
        index=adapter.index or 0,
        mtu=stats.mtu if stats else _DEFAULT_MTU,
        mbit=stats.speed if stats and _has_physical_device(device) else 0,
        is_up=stats.isup if stats else True,
        sysfs_mbit=int(sysfs_speed) if sysfs_speed.isdecimal() else 0,
    )


def _has_physical_device(device: str) -> bool:
    """Return whether `device` is a physical NIC or directly above one, so that its reported speed is real.

    Tunnels and veths report 10 Gbit/s regardless of the underlying link. Bonds and VLANs report their members' speed.
    """
    directory = f"/sys/class/net/{device}"
    with contextlib.suppress(OSError):
        lower_devices = [f"{directory}/{entry}" for entry in os.listdir(directory) if entry.startswith("lower_")]
        return any(os.path.exists(f"{path}/device") for path in (directory, *lower_devices))
    return sys.platform != "linux"
