"""Resolves NCCL_COMM_ID as NCCL does on this node."""

import contextlib
import socket

import ifaddr

from netpick.model import CommId, addresses

_MAX_HOSTNAME_LENGTH = 63  # NCCL truncates a longer host name


def resolve_comm_id(value: str) -> CommId | None:
    """Return the address in `value` and this node's address in its subnet. Blocks for as long as the resolver does.

    Returns:
        An empty `CommId` if `value` is malformed or its host name is unknown, and None if the resolver itself fails.
    """
    if value.startswith("["):
        bracketed, closing_bracket, _ = value[1:].partition("]")
        root_address, _, zone = bracketed.partition("%")
        if not closing_bracket or not addresses.is_v6(root_address) or not addresses.is_numeric(root_address):
            return CommId()
        return _match_local_subnet(root_address, zone)
    hosts = [entry.partition(":")[0] for entry in value.split(",")]
    host = next(filter(None, hosts), "")[:_MAX_HOSTNAME_LENGTH]
    if len(value) < 2 or not host:
        return CommId()
    try:
        address_infos = socket.getaddrinfo(host.encode(errors="replace"), None, type=socket.SOCK_STREAM)
    except OSError as error:
        return CommId() if error.errno == socket.EAI_NONAME else None
    *_, socket_address = address_infos[0]
    return _match_local_subnet(addresses.normalize_address(str(socket_address[0])), zone="")


def _match_local_subnet(root_address: str, zone: str) -> CommId:
    """Pair `root_address` with this node's first address in the same subnet and IPv6 `zone`, if there is one.

    NCCL considers every address here, including secondary addresses and those of interfaces that are down.
    """
    root_address = socket.inet_ntop(addresses.get_family(root_address), addresses.pack_address(root_address))
    root_scope_id = 0
    with contextlib.suppress(OSError):
        root_scope_id = socket.if_nametoindex(zone)
    for adapter in sorted(ifaddr.get_adapters(), key=lambda adapter: adapter.index or 0):
        for ip in adapter.ips:
            address, _, scope_id = (ip.ip, 0, 0) if isinstance(ip.ip, str) else ip.ip
            if scope_id == root_scope_id and addresses.is_same_subnet(address, root_address, ip.network_prefix):
                return CommId(root_address, address)
    return CommId(root_address)
