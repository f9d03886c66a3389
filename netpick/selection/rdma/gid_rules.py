"""NCCL's rules for which entry of a port's GID table it uses."""

import contextlib
import ipaddress
import re

from netpick.model import Node, addresses
from netpick.model.rdma import Gid, RdmaPort
from netpick.selection.rdma import rules

_FLID_BYTES = slice(4, 6)  # of an InfiniBand GID: the LID by which other subnets reach the port, or zero


def selects_gid_automatically(node: Node) -> bool:
    """Return whether the NCCL on `node` selects a RoCE GID itself. Earlier releases default to index 0.

    That began with NCCL 2.21.5, which torch 2.5 was the first to ship.
    """
    if "NCCL" not in node.versions and re.match(r"1\.|2\.[0-4]\b", node.versions.get("torch", "")):
        return False
    return rules.is_nccl_at_least(node, 2, 21, 5)


def get_effective_gid_index(node: Node, port: RdmaPort) -> int:
    """Return the GID index that NCCL would use for `port` without netpick."""
    if port.is_roce:
        preset_index = node.get_integer_setting(rules.GID_INDEX, -1)
        # Earlier releases parse AUTO as the integer 0.
        is_auto = node.settings.get(rules.GID_INDEX, "").upper() == "AUTO" and rules.is_nccl_at_least(node, 2, 32, 6)
        if preset_index >= 0 and not is_auto:
            return preset_index
        if not selects_gid_automatically(node):
            return 0
    return get_automatic_gid_index(node, port)


def get_automatic_gid_index(node: Node, port: RdmaPort) -> int:
    """Return the GID index that NCCL 2.21.5 and later select for `port` when NCCL_IB_GID_INDEX is unset."""
    return _select_roce_gid_index(node, port) if port.is_roce else _select_infiniband_gid_index(node, port)


def _select_infiniband_gid_index(node: Node, port: RdmaPort) -> int:
    gid = port.get_gid(node.get_integer_setting("NCCL_IB_ROUTABLE_FLID_GID_INDEX", 1))
    return gid.index if gid and any(addresses.pack_address(gid.address)[_FLID_BYTES]) else 0


def _select_roce_gid_index(node: Node, port: RdmaPort) -> int:
    """Follow ncclUpdateGidIndex: start at index 0, and prefer the requested address family, then the RoCE version."""
    requests_ipv6 = node.settings.get("NCCL_IB_ADDR_FAMILY") == "AF_INET6"
    roce_version = node.get_integer_setting("NCCL_IB_ROCE_VERSION_NUM", 2)
    best = port.get_gid(0) or Gid(0, "::")

    def has_requested_family(gid: Gid) -> bool:
        return addresses.is_v6(gid.address) == requests_ipv6

    def is_routable_with_requested_version(gid: Gid) -> bool:
        return gid.roce_version == roce_version and gid.address != "::" and not addresses.needs_scope(gid.address)

    for gid in port.gids:
        if gid.index == 0 or not has_requested_family(gid) or not _is_in_address_range(node, gid):
            continue
        improves_version = is_routable_with_requested_version(gid) and not is_routable_with_requested_version(best)
        if improves_version or not has_requested_family(best):
            best = gid
    return best.index


def _is_in_address_range(node: Node, gid: Gid) -> bool:
    """Return whether NCCL_IB_ADDR_RANGE allows `gid`. NCCL ignores a malformed range, or one of the other family."""
    address_range = node.settings.get("NCCL_IB_ADDR_RANGE", "")
    if "/" in address_range:
        with contextlib.suppress(ValueError):
            subnet = ipaddress.ip_network(address_range, strict=False)
            address = ipaddress.ip_address(gid.address)
            return subnet.version != address.version or address in subnet
    return True
