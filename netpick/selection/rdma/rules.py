"""NCCL's rules for which network it loads on a node, which RDMA ports it opens, and how long it retries."""

import math
from collections.abc import Sequence

from netpick.backends import nccl
from netpick.model import Node
from netpick.model.rdma import RdmaPort

HCA = "NCCL_IB_HCA"
GID_INDEX = "NCCL_IB_GID_INDEX"
NET = "NCCL_NET"
PLUGIN = "NCCL_NET_PLUGIN"
SUBNET_AWARE = "NCCL_IB_SUBNET_AWARE_ROUTING"
MAX_PORTS = 32  # NCCL's limit, both on opened ports and on entries in NCCL_IB_HCA

# The variable that shows that one of Google Cloud's plugins is configured, and the name of its network.
_GOOGLE_NETWORKS = {"NCCL_GPUDIRECTTCPX_SOCKET_IFNAME": "GPUDirect-TCPX", "NCCL_FASTRAK_IFNAME": "GPUDirect-TCPXO"}
# All of NVIDIA's container images include these plugins. They use the same ports as NCCL's own IB transport.
_VERBS_PLUGINS = ("nccl_rdma_sharp", "spcx", "spectrum-x")
_ACK_TIMEOUT_UNIT_S = 4.096e-6  # InfiniBand's ACK timeout is this times 2 ** NCCL_IB_TIMEOUT


def is_nccl_at_least(node: Node, *release: int) -> bool:
    """Return whether the NCCL on `node` is `release` or later. An unknown version counts as the newest."""
    return nccl.is_version_at_least(release, node.versions.get("NCCL", ""))


def forces_sockets(node: Node) -> bool:
    """Return whether NCCL_NET names a TCP network: Socket, or Google's FastSocket."""
    return node.settings.get(NET, "").lower().endswith("socket")


def forces_verbs(node: Node) -> bool:
    """Return whether NCCL_NET names a verbs network: IB, HPC-X's IBext, or RCCL's ROCM-IB."""
    return node.settings.get(NET, "").lower().startswith(("ib", "rocm-ib"))


def get_libfabric_hardware(node: Node) -> str:
    """Return the name of hardware on `node` that only a libfabric plugin can use, or "" if there is none."""
    inventory = node.rdma.inventory
    if any(port.is_efa and not port.unusable_reason for port in inventory.ports):
        return "EFA"
    return "Slingshot" if inventory.slingshot else ""


def get_plugin_network(node: Node) -> str:
    """Return the name of the plugin network that would carry NCCL's data, or "" if verbs or sockets would."""
    if forces_sockets(node) or forces_verbs(node):
        return ""
    if not node.rdma.inventory.is_populated and not node.rdma.active_devices:
        return "a network plugin" if node.rdma.plugin else ""  # older surveys do not record the hardware
    hardware = get_libfabric_hardware(node)
    if hardware and node.rdma.plugin and not has_verbs_plugin(node):
        return hardware
    if node.settings.get(PLUGIN, "").lower() != "none":
        for variable, network in _GOOGLE_NETWORKS.items():
            if variable in node.settings:
                return network
    return f"the plugin {node.settings[NET]}" if NET in node.settings else ""


def has_verbs_plugin(node: Node) -> bool:
    return any(name in node.rdma.plugin for name in _VERBS_PLUGINS)


def has_unknown_plugin(node: Node) -> bool:
    """Return whether `node` loads a plugin that may use other ports than NCCL's IB transport, or none."""
    is_built_in = node.settings.get(NET, "").lower() in ("ib", "rocm-ib")
    return bool(node.rdma.plugin) and not has_verbs_plugin(node) and not is_built_in


def has_rail_or_plane_ids(node: Node) -> bool:
    """Return whether an entry of NCCL_IB_HCA has a rail or plane id, by which NCCL merges and pairs the ports."""
    return any(any(entry.split(":")[2:]) for entry in node.settings.get(HCA, "").split(","))


def is_verbs_enabled(node: Node) -> bool:
    """Return whether the settings of `node` let NCCL use its IB transport."""
    return not (node.get_integer_setting("NCCL_IB_DISABLE", 0) or forces_sockets(node) or get_plugin_network(node))


def supports_subnet_routing(node: Node) -> bool:
    return is_nccl_at_least(node, 2, 30, 7)


def uses_subnet_routing(node: Node) -> bool:
    """Return whether NCCL pairs each port of `node` with a peer's port in the same subnet."""
    return bool(node.get_integer_setting(SUBNET_AWARE, 0)) and supports_subnet_routing(node)


def list_all_ports(node: Node) -> list[RdmaPort]:
    """Return every RDMA port of `node`, ordered by PCI address and then by name."""
    ports = node.rdma.inventory.ports
    if not node.rdma.inventory.is_populated:  # older surveys record only the devices' names
        reason = f"there is no {node.rdma.missing_requirement}" if node.rdma.missing_requirement else ""
        ports = tuple(RdmaPort(device, unusable_reason=reason) for device in node.rdma.active_devices)
    return sorted(ports, key=lambda port: (port.pci, len(port.device), port.device, port.number))


def list_active_ports(node: Node) -> list[RdmaPort]:
    """Return the active InfiniBand and RoCE ports of `node`."""
    return [
        port
        for port in list_all_ports(node)
        if port.state == "ACTIVE" and port.link_layer in ("InfiniBand", "Ethernet") and not port.is_efa
    ]


def list_selected_ports(node: Node) -> list[RdmaPort]:
    """Return the active ports that the settings of `node` select, whether or not they can be opened."""
    if not is_verbs_enabled(node):
        return []
    hca_value = node.settings.get(HCA, "")
    is_exclusion = hca_value.startswith("^")
    return [port for port in list_active_ports(node) if (_find_hca_entry(port, hca_value) is None) == is_exclusion]


def list_usable_ports(node: Node) -> list[RdmaPort]:
    """Return the ports that NCCL opens on `node`."""
    return [port for port in list_selected_ports(node) if not port.unusable_reason][:MAX_PORTS]


def format_hca(node: Node, ports: Sequence[RdmaPort]) -> str:
    """Return a value of NCCL_IB_HCA that selects exactly `ports` on `node`.

    The value starts with `=`, because mlx5_1 would otherwise also match mlx5_10. Rail and plane ids in the user's
    value are kept.
    """
    entries = []
    for port in ports:
        user_entry = _find_hca_entry(port, node.settings.get(HCA, "")) or []
        rail_and_plane = user_entry[2:4]
        is_multiport = sum(other.device == port.device for other in node.rdma.inventory.ports) > 1
        if rail_and_plane or is_multiport:
            entries.append(":".join([port.device, str(port.number), *rail_and_plane]))
        else:
            entries.append(port.device)
    return "=" + ",".join(entries)


def get_retry_timeout_s(node: Node, is_connecting: bool) -> float:
    """Return how long NCCL on `node` retries an unresponsive peer before it fails.

    With `is_connecting`, the peer's address does not resolve. Otherwise a write is not acknowledged.
    """
    exponent = node.get_integer_setting("NCCL_IB_TIMEOUT", 20 if is_nccl_at_least(node, 2, 23) else 18)
    attempt_count = node.get_integer_setting("NCCL_IB_RETRY_CNT", 7) + 1
    write_timeout_s = _ACK_TIMEOUT_UNIT_S * (1 << exponent) * attempt_count if 0 < exponent < 32 else math.inf
    if not is_connecting or not is_nccl_at_least(node, 2, 24):
        return write_timeout_s
    # ibv_modify_qp is retried with linear backoff.
    retry_count = node.get_integer_setting("NCCL_IB_MQP_RETRY_CNT", 34)
    backoff_step_s = node.get_integer_setting("NCCL_IB_MQP_RETRY_SLEEP_MSEC", 100) / 1000
    return max(write_timeout_s, backoff_step_s * retry_count * (retry_count + 1) / 2)


def _find_hca_entry(port: RdmaPort, hca_value: str) -> list[str] | None:
    """Return the fields of the first `name:port:rail:plane` entry in `hca_value` that matches `port`, or None.

    A value without entries matches every port.
    """
    hca_value = hca_value.removeprefix("^")
    is_exact = hca_value.startswith("=")
    entries = [entry.split(":") for entry in hca_value.removeprefix("=").split(",")]
    entries = [entry for entry in entries if entry[0]][:MAX_PORTS]
    if not entries:
        return [port.device]
    for entry in entries:
        name_matches = port.device == entry[0] if is_exact else port.device.startswith(entry[0])
        port_number = entry[1].strip() if len(entry) > 1 else ""
        if name_matches and port_number in ("", "-1", str(port.number)):
            return entry
    return None
