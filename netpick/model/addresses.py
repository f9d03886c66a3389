"""IP addresses as plain strings. `ipaddress` objects are too slow for thousands of nodes."""

import ipaddress
import socket


def is_v6(address: str) -> bool:
    return ":" in address


def get_family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if is_v6(address) else socket.AF_INET


def pack_address(address: str) -> bytes:
    """Return `address` in network byte order. Raises ValueError unless it is numeric."""
    try:
        return socket.inet_pton(get_family(address), address)
    except OSError:
        raise ValueError(f"{address!r:.60} is not an IP address") from None


def is_numeric(host: str) -> bool:
    try:
        return bool(pack_address(host))
    except ValueError:
        return False


def is_loopback(address: str) -> bool:
    return address.startswith("127.") or address == "::1"


def needs_scope(address: str) -> bool:
    """Return whether `address` is link-local IPv6, which is usable only with an interface index."""
    return address.startswith("fe80:")


def is_local_only(address: str) -> bool:
    """Return whether `address` is loopback or link-local, so that another node cannot use it as it is."""
    return is_loopback(address) or needs_scope(address)


def count_common_prefix_bits(first: str, second: str) -> int:
    """Return the length of the common prefix of two addresses of one family."""
    first_bytes, second_bytes = pack_address(first), pack_address(second)
    return len(first_bytes) * 8 - (int.from_bytes(first_bytes) ^ int.from_bytes(second_bytes)).bit_length()


def is_same_subnet(first: str, second: str, prefix: int) -> bool:
    return is_v6(first) == is_v6(second) and count_common_prefix_bits(first, second) >= prefix


def format_subnet(address: str, bits: int) -> str:
    return str(ipaddress.ip_network((address, bits), strict=False))


def normalize_address(address: str) -> str:
    """Strip the zone and the IPv4-mapped prefix that a socket may report in `address`."""
    address = address.partition("%")[0]
    return address.removeprefix("::ffff:") if "." in address else address


def format_host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if is_v6(host) else f"{host}:{port}"
