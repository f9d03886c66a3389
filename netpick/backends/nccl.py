"""NCCL's socket rules (src/misc/socket.cc and src/transport/net_socket.cc, from 2.21 on). RCCL shares them.

`get_default_endpoints` parses the settings literally, as NCCL does. `get_preset_endpoints` first removes stray spaces,
quotes and comments, to recover what the user intended.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from netpick.backends import gloo
from netpick.diagnostics.codes import Code
from netpick.model import Diagnosis, Endpoint, Interface, Network, Node
from netpick.model.addresses import is_loopback, is_v6, needs_scope
from netpick.model.text import format_list

DISPLAY_NAME = "NCCL"
IFNAME_VARIABLE = "NCCL_SOCKET_IFNAME"
FAMILY_VARIABLE = "NCCL_SOCKET_FAMILY"
COMM_ID_VARIABLE = "NCCL_COMM_ID"
THREADS_VARIABLE = "NCCL_SOCKET_NTHREADS"
SOCKETS_VARIABLE = "NCCL_NSOCKS_PERTHREAD"
OOB_IFNAME_VARIABLE = "NCCL_OOB_NET_IFNAME"
MAX_INTERFACES = 16
ADDRESS_FAMILIES = ("AF_INET", "AF_INET6")

# From this version on, NCCL skips interfaces that are down, and tries libvirt's bridges last.
_SKIPS_DOWN_INTERFACES_VERSION = (2, 28)
# Without a setting or an InfiniBand interface, NCCL uses the first of these filters that matches any interface.
_DEFAULT_FILTERS = ("^docker,lo,virbr", "docker", "lo", "virbr")
_LEGACY_DEFAULT_FILTERS = ("^docker,lo", "docker", "lo")


class SocketLayout(NamedTuple):
    """The helper threads and TCP sockets of one NCCL connection."""

    thread_count: int
    sockets_per_thread: int

    @property
    def stream_count(self) -> int:
        return self.thread_count * self.sockets_per_thread


SINGLE_STREAM_LAYOUT = SocketLayout(1, 1)
# NCCL's defaults for Amazon's and Google's NICs, which it identifies by PCI vendor id.
LAYOUT_BY_PCI_VENDOR = {"0x1d0f": SocketLayout(2, 8), "0x1ae0": SocketLayout(4, 1)}


@functools.lru_cache(64)
def is_version_at_least(minimum: tuple[int, ...], version: str) -> bool:
    """Return whether the NCCL `version` is `minimum` or later. An unknown version counts as the newest."""
    parts = re.findall(r"\d{1,6}", version)
    return not parts or tuple(map(int, parts)) >= minimum


def is_supported_on(nodes: Sequence[Node]) -> bool:
    """Return whether NCCL is available for the operating system of all `nodes`."""
    return all(node.system == "Linux" for node in nodes)


def initiates_connection(src: str, dst: str) -> bool:
    """Return True, because NCCL opens connections in both directions."""
    return True


@functools.lru_cache(256)
def compile_name_filter(value: str) -> Callable[[str], bool]:
    """Return a predicate on interface names that applies `value`, a literal NCCL_SOCKET_IFNAME.

    A leading `^` inverts the filter. A leading `=` matches whole names instead of prefixes.
    """
    is_inverted = value.startswith("^")
    value = value.removeprefix("^")
    is_exact = value.startswith("=")
    entries = (entry.partition(":")[0] for entry in value.removeprefix("=").split(","))
    names = tuple(filter(None, entries))[:MAX_INTERFACES]

    def matches_filter(name: str) -> bool:
        is_listed = name in names if is_exact else name.startswith(names)
        return (is_listed or not names) != is_inverted

    return matches_filter


def list_endpoints(node: Node) -> list[Endpoint]:
    """Return the endpoints that an interface name selects, then those that also need NCCL_SOCKET_FAMILY=AF_INET6."""
    primary_endpoints, ipv6_endpoints = [], []
    for interface in node.interfaces:
        if not interface.is_up or not _is_selectable_by_name(interface):
            continue
        primary_endpoints.append(Endpoint(interface, interface.addresses[0]))
        ipv6_address = _get_first_ipv6_address(interface)
        if ipv6_address and ipv6_address != interface.addresses[0] and not needs_scope(ipv6_address):
            ipv6_endpoints.append(Endpoint(interface, ipv6_address, "ipv6"))
    # getifaddrs lists every IPv4 address before any IPv6 address.
    return sorted(primary_endpoints, key=lambda endpoint: is_v6(endpoint.address)) + ipv6_endpoints


def has_ifname_preset(node: Node) -> bool:
    """Return whether NCCL_SOCKET_IFNAME is set on `node`. NCCL treats a one-character value as unset."""
    return len(node.settings.get(IFNAME_VARIABLE, "")) > 1


def get_preset_endpoints(node: Node) -> list[Endpoint] | None:
    """Return the endpoints that NCCL_SOCKET_IFNAME and NCCL_SOCKET_FAMILY are intended to select, or None if unset."""
    ifname = _normalize_value(node.settings.get(IFNAME_VARIABLE, ""))
    family = _normalize_value(node.settings.get(FAMILY_VARIABLE, ""))
    has_ifname = len(ifname) > 1
    if not has_ifname and family not in ADDRESS_FAMILIES:
        return None
    matches_filter = compile_name_filter(ifname if has_ifname else "")
    endpoints = [endpoint for endpoint in list_endpoints(node) if matches_filter(endpoint.name)]
    if family in ADDRESS_FAMILIES:
        return [endpoint for endpoint in endpoints if is_v6(endpoint.address) == (family == "AF_INET6")]
    return endpoints


def get_default_endpoints(node: Node) -> list[Endpoint]:
    """Return the endpoints that carry NCCL's data without netpick, in NCCL's order, or [] if NCCL would fail.

    The result may include endpoints that `list_endpoints` omits, such as an alias or an interface that is down.
    """
    skips_down_interfaces = is_version_at_least(_SKIPS_DOWN_INTERFACES_VERSION, node.versions.get("NCCL", ""))
    interfaces = [interface for interface in node.interfaces if interface.is_up or not skips_down_interfaces]
    visible_endpoints = _list_family_endpoints(interfaces, node.settings.get(FAMILY_VARIABLE))

    def filter_endpoints(value: str) -> list[Endpoint]:
        matches_filter = compile_name_filter(value)
        return [endpoint for endpoint in visible_endpoints if matches_filter(endpoint.name)][:MAX_INTERFACES]

    if has_ifname_preset(node):
        return filter_endpoints(node.settings[IFNAME_VARIABLE])
    if endpoints := filter_endpoints("ib") or _get_comm_id_endpoints(node):
        return endpoints
    for default_filter in _DEFAULT_FILTERS if skips_down_interfaces else _LEGACY_DEFAULT_FILTERS:
        if endpoints := filter_endpoints(default_filter):
            return endpoints
    return []


def has_layout_preset(node: Node) -> bool:
    """Return whether the user's settings fix the socket layout on `node`.

    NCCL_NSOCKS_PERTHREAD alone has no effect unless the NIC's vendor has default threads: the generic default is 0.
    """
    return THREADS_VARIABLE in node.settings or (SOCKETS_VARIABLE in node.settings and bool(node.pci_vendors))


def list_preset_socket_counts(nodes: Sequence[Node]) -> list[int]:
    """Return the distinct values of NCCL_NSOCKS_PERTHREAD on `nodes`, in ascending order."""
    return sorted(
        {node.get_integer_setting(SOCKETS_VARIABLE, 0) for node in nodes if SOCKETS_VARIABLE in node.settings}
    )


def get_default_layout(node: Node, interface_names: Sequence[str]) -> SocketLayout:
    """Return the largest socket layout that NCCL uses on any of `interface_names` without netpick."""
    vendor_layouts = [
        LAYOUT_BY_PCI_VENDOR.get(node.pci_vendors.get(name, ""), SINGLE_STREAM_LAYOUT) for name in interface_names
    ]
    default = max(vendor_layouts, key=lambda layout: layout.stream_count, default=SINGLE_STREAM_LAYOUT)
    thread_count = node.get_integer_setting(
        THREADS_VARIABLE, 0 if default == SINGLE_STREAM_LAYOUT else default.thread_count
    )
    sockets_per_thread = node.get_integer_setting(SOCKETS_VARIABLE, default.sockets_per_thread)
    if min(thread_count, sockets_per_thread) < 1:
        return SINGLE_STREAM_LAYOUT  # without helper threads, the control socket carries the data
    return SocketLayout(thread_count, sockets_per_thread)


def has_oob_preset(node: Node) -> bool:
    """Return whether NCCL on `node` runs its bootstrap on the data device that NCCL_OOB_NET_IFNAME names."""
    return OOB_IFNAME_VARIABLE in node.settings and bool(node.get_integer_setting("NCCL_OOB_NET_ENABLE", 0))


def finds_oob_device(node: Node, device_names: Sequence[str]) -> bool:
    """Return False if NCCL_OOB_NET_IFNAME matches none of NCCL's `device_names`, so that NCCL fails to start."""
    return not has_oob_preset(node) or any(map(compile_name_filter(node.settings[OOB_IFNAME_VARIABLE]), device_names))


def keeps_oob_device(nodes: Sequence[Node], plan: Sequence[Network]) -> bool:
    """Return whether NCCL_OOB_NET_IFNAME, where it applies, matches an interface of `plan` on each of `nodes`."""
    return all(
        finds_oob_device(node, [network.endpoints[index].name for network in plan]) for index, node in enumerate(nodes)
    )


def format_ifname_value(names: Sequence[str], node: Node) -> str:
    """Return the value of NCCL_SOCKET_IFNAME that selects exactly the interfaces in `names` on `node`.

    The names are plain, because scripts copy the value to GLOO_SOCKET_IFNAME, where `=` is an error. The value starts
    with `=` only if a name is also a prefix of another interface of `node`, as eth1 is of eth10.
    """
    plain_value = gloo.format_ifname_value(names)
    matches_filter = compile_name_filter(plain_value)
    matched_names = {interface.name for interface in node.interfaces if matches_filter(interface.name)}
    return plain_value if matched_names <= set(names) else "=" + ",".join(names)


def keeps_gloo_compatible_value(nodes: Sequence[Node], plan: Sequence[Network]) -> bool:
    """Return False if selecting `plan` would add `=` to a NCCL_SOCKET_IFNAME that is now valid for Gloo too.

    A script may copy such a value to GLOO_SOCKET_IFNAME, where `=` is an error.
    """
    for index, node in enumerate(nodes):
        preset_names = set(node.settings.get(IFNAME_VARIABLE, "").removesuffix(",").split(","))
        is_valid_for_gloo = preset_names <= {interface.name for interface in node.interfaces}
        plan_names = [network.endpoints[index].name for network in plan]
        if is_valid_for_gloo and format_ifname_value(plan_names, node).startswith("="):
            return False
    return True


def check_comm_id(nodes: Sequence[Node]) -> Diagnosis | None:
    """Return a diagnosis if NCCL_COMM_ID prevents NCCL from starting on `nodes`. No other setting can fix that.

    Rank 0 listens on the address in the variable. Every rank then listens on its own node's first address in that
    subnet, regardless of NCCL_SOCKET_IFNAME.
    """
    resolved = [(node, node.lookups.comm_id) for node in nodes if node.lookups.comm_id]
    if invalid_nodes := [node for node, comm_id in resolved if not comm_id.root]:
        return _build_comm_id_diagnosis(
            invalid_nodes,
            "is not a valid address",
            "NCCL expects IPV4:PORT, [IPV6]:PORT or NAME:PORT, with a name that resolves and no other characters.",
        )
    if off_subnet_nodes := [node for node, comm_id in resolved if not comm_id.local]:
        return _build_comm_id_diagnosis(
            off_subnet_nodes,
            "is outside every subnet",
            f"NCCL's bootstrap requires an interface in that address's subnet, regardless of {IFNAME_VARIABLE}.",
        )
    if len(nodes) == 1:
        return None  # loopback works here, and a single node may still join the remote node that the value names
    if loopback_nodes := [node for node, comm_id in resolved if is_loopback(comm_id.root)]:
        return _build_comm_id_diagnosis(
            loopback_nodes, "resolves to loopback", "NCCL would listen on an address that no other node can reach."
        )
    is_resolved_everywhere = len(resolved) == len(nodes) > 0
    if is_resolved_everywhere and not any(node.find_interface(comm_id.root) for node, comm_id in resolved):
        return _build_comm_id_diagnosis(
            nodes, "is not a local address", "Rank 0 must listen on that address, but no node has it."
        )
    return None


def _build_comm_id_diagnosis(nodes: Sequence[Node], problem: str, explanation: str) -> Diagnosis:
    value = nodes[0].settings.get(COMM_ID_VARIABLE, "")
    headline = f"{COMM_ID_VARIABLE}={value!r} {problem} on {format_list(node.name for node in nodes)}."
    advice = f"Unset {COMM_ID_VARIABLE} on every node, and remove it from nccl.conf. PyTorch does not need it."
    return Diagnosis(Code.NETWORK_COMM_ID, headline, (explanation, advice))


def _get_comm_id_endpoints(node: Node) -> list[Endpoint]:
    """Return a list with the endpoint of `node` in the subnet of NCCL_COMM_ID, or [] if there is none."""
    address = node.lookups.comm_id.local if node.lookups.comm_id else ""
    return [_make_endpoint(interface, address) for interface in node.interfaces if address in interface.addresses][:1]


def _make_endpoint(interface: Interface, address: str) -> Endpoint:
    """Return the endpoint for `address`, with the selector that says which settings can select it."""
    if _is_selectable_by_name(interface):
        if address == interface.addresses[0]:
            return Endpoint(interface, address, "first")
        if address == _get_first_ipv6_address(interface):
            return Endpoint(interface, address, "ipv6")
    return Endpoint(interface, address, "unnamed")


def _is_selectable_by_name(interface: Interface) -> bool:
    """Return whether NCCL_SOCKET_IFNAME can hold the name. A colon starts a port there, and a comma the next name."""
    return ":" not in interface.name and "," not in interface.name


@functools.lru_cache(256)
def _normalize_value(value: str) -> str:
    """Return `value` without the shell syntax that NCCL does not parse: spaces, quotes and a trailing comment."""
    unquoted = value.partition(" #")[0].strip().strip("'\"").strip()
    return re.sub(r"\s*([,^=])\s*", r"\1", unquoted)


def _get_first_ipv6_address(interface: Interface) -> str | None:
    return next((address for address in interface.addresses if is_v6(address) and address != "::1"), None)


def _list_family_endpoints(interfaces: Sequence[Interface], family: str | None) -> list[Endpoint]:
    """Return the first address of each interface that `family`, NCCL_SOCKET_FAMILY, allows, in getifaddrs order."""
    ipv4_endpoints, ipv6_endpoints = [], []
    for interface in interfaces:
        first_address = interface.addresses[0]
        if not is_v6(first_address) and family != "AF_INET6":
            ipv4_endpoints.append(_make_endpoint(interface, first_address))
        elif family != "AF_INET" and (ipv6_address := _get_first_ipv6_address(interface)):
            ipv6_endpoints.append(_make_endpoint(interface, ipv6_address))
    # `interfaces` is ordered by first address, so the IPv6 order of dual-stack interfaces has to be restored.
    return ipv4_endpoints + sorted(ipv6_endpoints, key=lambda endpoint: endpoint.interface.index)
