"""Gloo's interface selection rules (gloo/transport/tcp/device.cc, and ProcessGroupGloo in torch)."""

import math
from collections import Counter
from collections.abc import Sequence

from netpick.model import Endpoint, Node
from netpick.model.addresses import pack_address

DISPLAY_NAME = "Gloo"
IFNAME_VARIABLE = "GLOO_SOCKET_IFNAME"
RPC_IFNAME_VARIABLE = "TP_SOCKET_IFNAME"
TORCHCOMMS_IFNAME_VARIABLE = "TORCHCOMM_GLOO_INTERFACE"
TORCHCOMMS_HOSTNAME_VARIABLE = "TORCHCOMM_GLOO_HOSTNAME"
TRANSPORT_VARIABLE = "GLOO_DEVICE_TRANSPORT"


def list_endpoints(node: Node) -> list[Endpoint]:
    """Return the first address of each interface that is up and can be named, then the host name's address."""
    named_endpoints = [
        Endpoint(interface, interface.addresses[0])
        for interface in node.interfaces
        if interface.is_up and "," not in interface.name
    ]
    return named_endpoints + [endpoint for endpoint in _get_hostname_endpoints(node) if endpoint not in named_endpoints]


def get_preset_endpoints(node: Node) -> list[Endpoint] | None:
    """Return the distinct endpoints that GLOO_SOCKET_IFNAME is intended to select, or None if it is unset."""
    names = _parse_preset_names(node)
    if names is None:
        return None
    endpoints_by_name = _index_endpoints_by_name(node)
    return [endpoints_by_name[name] for name in dict.fromkeys(names) if name in endpoints_by_name]


def count_preset_repeats(node: Node) -> int:
    """Return how many times GLOO_SOCKET_IFNAME repeats its list of names. Each repetition adds one stream."""
    return math.gcd(*Counter(_parse_preset_names(node) or ()).values()) or 1


def get_default_endpoints(node: Node) -> list[Endpoint]:
    """Return the endpoints that Gloo uses without netpick, including repeats, or [] if it fails on an unknown name."""
    if _parse_preset_names(node) is None:
        return _get_hostname_endpoints(node)
    literal_names = node.settings[IFNAME_VARIABLE].removesuffix(",").split(",")
    endpoints_by_name = _index_endpoints_by_name(node)
    if not endpoints_by_name.keys() >= set(literal_names):
        return []
    return [endpoints_by_name[name] for name in literal_names]


def is_default_known(node: Node) -> bool:
    """Return False if Gloo's default depends on the host name of `node`, and that lookup has not finished."""
    return node.lookups.hostname_address is not None or _parse_preset_names(node) is not None


def initiates_connection(src: str, dst: str) -> bool:
    """Return whether the rank at `src` connects to the rank at `dst`. In Gloo, the larger address connects."""
    return pack_address(src) >= pack_address(dst)


def format_ifname_value(names: Sequence[str]) -> str:
    """Return the value of GLOO_SOCKET_IFNAME that selects the interfaces in `names`."""
    value = ",".join(names)
    return value + "," if len(value) == 1 else value  # Gloo treats a one-character value as unset


def get_transport(node: Node) -> str:
    """Return the lowercase name of the transport that Gloo uses on `node`."""
    return node.settings.get(TRANSPORT_VARIABLE, "").strip().lower() or ("tcp" if node.system == "Linux" else "uv")


def _parse_preset_names(node: Node) -> list[str] | None:
    """Return the names in GLOO_SOCKET_IFNAME without the spaces and quotes that Gloo keeps, or None if it is unset."""
    value = node.settings.get(IFNAME_VARIABLE, "")
    if len(value) <= 1:
        return None
    names = (name.strip() for name in value.strip().strip("'\"").split(","))
    return [name for name in names if name]


def _index_endpoints_by_name(node: Node) -> dict[str, Endpoint]:
    return {endpoint.name: endpoint for endpoint in list_endpoints(node) if endpoint.selector == "first"}


def _get_hostname_endpoints(node: Node) -> list[Endpoint]:
    """Return a list with the endpoint that the host name resolves to, or [] if no interface has that address."""
    address = node.lookups.hostname_address or ""
    interface = node.find_interface(address)
    if interface is None:
        return []
    is_selectable_by_name = interface.is_up and address == interface.addresses[0]
    return [Endpoint(interface, address, "first" if is_selectable_by_name else "unnamed")]
