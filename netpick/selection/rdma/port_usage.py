"""Predicts which of a node's open RDMA ports carry NCCL's data. NCCL opens them all, but each GPU uses its nearest.

A rail is a port that shares a PCI switch with a GPU and serves it through GPUDirect. An auxiliary port is one that NCCL
opens and does not use, such as a port for storage.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from netpick.model import Node
from netpick.model.rdma import PciLocation, RdmaPort
from netpick.selection.rdma import rules

SINGLE_CARD_LAYOUT = "single card"
_SOFTWARE_LAYOUT = "software adapters"
_SLOW_CARD_GBIT = 40  # below any link between CPUs, so NCCL prefers a faster card at any distance
_MAX_MERGED_PORTS = 2  # every NCCL that merges the ports of a card merges at least this many
# Each of these may change which RDMA adapters NCCL uses.
_TOPOLOGY_OVERRIDES = (
    "NCCL_GRAPH_FILE",
    "NCCL_NET_MERGE_LEVEL",
    "NCCL_NET_FORCE_MERGE",
    "NCCL_NETDEVS_POLICY",
    "NCCL_P2P_DISABLE",
    "NCCL_P2P_LEVEL",
    "NCCL_MAX_NCHANNELS",
    "NCCL_MAX_CTAS",
)
_NEUTRAL_OVERRIDE_VALUES = ("0", "NVL")  # disabled, and NCCL's default behaviour with NVSwitch
# Values of NCCL_NET_GDR_LEVEL that disable GPUDirect, and that limit it to a single PCI switch.
_GDR_DISABLED_LEVELS = ("0", "LOC")
_GDR_SINGLE_SWITCH_LEVELS = ("1", "PIX")

type _CardSpeeds = Mapping[str, float]  # by port name, the Gbit/s of the port's whole card
type _RailsByGpu = Mapping[PciLocation, Sequence[RdmaPort]]


class PortUsage(Struct, frozen=True):
    """How NCCL uses the open ports of one node. Ports outside `possible` are auxiliary.

    Attributes:
        possible: NCCL uses at least one of these ports, whichever GPUs the job runs on.
        likely: The ports that it probably uses, in the order of the GPUs.
        layout: Identifies the hardware layout. Between nodes with equal layouts, NCCL is certain to connect the
            `likely` ports in order. Empty if the pairing cannot be predicted.
    """

    possible: Sequence[RdmaPort]
    likely: Sequence[RdmaPort]
    layout: str = ""


def classify_port_usage(node: Node, assume_all_gpus: bool) -> PortUsage:
    """Predict which ports NCCL uses on `node`, which must have a usable port.

    With `assume_all_gpus`, the job is taken to use every GPU, whatever the node's rank count.
    """
    ports = rules.list_usable_ports(node)
    card_speeds = {port.name: _get_card_gbit(port, ports) for port in ports}
    ports = _exclude_slow_cards(ports, card_speeds)
    rails_by_gpu = _assign_rails(node, ports, card_speeds)
    gpus = node.rdma.inventory.gpus
    uses_all_gpus = assume_all_gpus or node.rank_count >= len(gpus)
    job_gpus = gpus if uses_all_gpus else _predict_job_gpus(node)
    likely = _predict_likely_ports(job_gpus, ports, rails_by_gpu, card_speeds)

    if _has_topology_override(node):
        return PortUsage(ports, likely)
    if _is_single_merged_card(node, ports):
        return PortUsage(ports, ports, SINGLE_CARD_LAYOUT)
    if _are_equal_software_adapters(ports):
        return PortUsage(ports, ports, _SOFTWARE_LAYOUT)
    if not _uses_only_rails(node, ports, rails_by_gpu, card_speeds, uses_all_gpus):
        return PortUsage(ports, likely)
    layout = _describe_rail_layout(rails_by_gpu, card_speeds) if uses_all_gpus else ""
    return PortUsage(_merge_ports(rails_by_gpu.values()), likely, layout)


def get_rail_ids(node: Node) -> dict[str, tuple[int, int]]:
    """Return, by port name, an id that the corresponding ports of other nodes share.

    The id is the index of the port's GPU (-1 for none) and the port's index on that GPU or on its card. It therefore
    depends neither on device names nor on which ports are down.
    """
    gpus = node.rdma.inventory.gpus
    port_counts = Counter[object]()
    rail_ids = {}
    for port in rules.list_all_ports(node):
        gpu_index = next((index for index, gpu in enumerate(gpus) if gpu.count_shared_switches(port.location)), -1)
        group = port.card if gpu_index < 0 and port.pci else gpu_index
        rail_ids[port.name] = (gpu_index, port_counts[group])
        port_counts[group] += 1
    return rail_ids


def _get_card_gbit(port: RdmaPort, ports: Sequence[RdmaPort]) -> float:
    """Return the total speed of those `ports` that are on the card of `port`, limited by its PCI link."""
    total_gbit = sum(other.gbit for other in ports if other.card == port.card)
    return min(total_gbit, port.location.gbit or total_gbit)


def _exclude_slow_cards(ports: list[RdmaPort], card_speeds: _CardSpeeds) -> list[RdmaPort]:
    """Return `ports` without the cards that are too slow for NCCL to use beside the fastest one."""
    max_gbit = max(card_speeds.values())
    if max_gbit <= _SLOW_CARD_GBIT:
        return ports
    slow_gbit = min(_SLOW_CARD_GBIT, max_gbit / 2)
    return [port for port in ports if not 0 < card_speeds[port.name] <= slow_gbit]  # 0 is an unknown speed


def _get_gdr_level(node: Node) -> str:
    return node.settings.get("NCCL_NET_GDR_LEVEL", "").upper()


def _assign_rails(node: Node, ports: Sequence[RdmaPort], card_speeds: _CardSpeeds) -> _RailsByGpu:
    """Return the rails of each GPU of `node`. Without GPUDirect, no GPU has any."""
    inventory = node.rdma.inventory
    has_gpu_direct = inventory.gpu_direct and _get_gdr_level(node) not in _GDR_DISABLED_LEVELS
    return {gpu: _find_nearest_ports(gpu, ports, card_speeds) if has_gpu_direct else [] for gpu in inventory.gpus}


def _find_nearest_ports(gpu: PciLocation, ports: Sequence[RdmaPort], card_speeds: _CardSpeeds) -> list[RdmaPort]:
    """Of the `ports` that share a PCI switch with `gpu`, return the nearest among the fastest."""
    fastest = _find_fastest_ports([port for port in ports if gpu.count_shared_switches(port.location)], card_speeds)
    max_shared_switches = max((gpu.count_shared_switches(port.location) for port in fastest), default=0)
    return [port for port in fastest if gpu.count_shared_switches(port.location) == max_shared_switches]


def _find_fastest_ports(ports: Sequence[RdmaPort], card_speeds: _CardSpeeds) -> list[RdmaPort]:
    max_gbit = max((card_speeds[port.name] for port in ports), default=0)
    return [port for port in ports if card_speeds[port.name] == max_gbit]


def _find_ports_faster_than_rails(
    ports: Sequence[RdmaPort], rails_by_gpu: _RailsByGpu, card_speeds: _CardSpeeds
) -> list[RdmaPort]:
    """Return the `ports` that are faster than every rail, or none if there are no rails."""
    rail_speeds = [card_speeds[rail.name] for rails in rails_by_gpu.values() for rail in rails]
    if not rail_speeds:
        return []
    max_rail_gbit = max(rail_speeds)
    return [port for port in ports if card_speeds[port.name] > max_rail_gbit]


def _predict_job_gpus(node: Node) -> Sequence[PciLocation]:
    """Return the GPUs that the ranks of `node` probably use.

    A script may use any GPU, but nearly all use one per rank, in the order in which the GPUs were assigned.
    """
    gpus = node.rdma.inventory.gpus
    assigned = [gpus[index] for index in node.rdma.inventory.assigned_gpus if 0 <= index < len(gpus)] or gpus
    return assigned[: node.rank_count or None] if len(assigned) >= node.rank_count else gpus


def _predict_likely_ports(
    job_gpus: Sequence[PciLocation], ports: Sequence[RdmaPort], rails_by_gpu: _RailsByGpu, card_speeds: _CardSpeeds
) -> Sequence[RdmaPort]:
    """Return the rails of `job_gpus` and any faster port or, without rails, the fastest ports of their NUMA nodes."""
    if job_rails := _merge_ports(rails_by_gpu[gpu] for gpu in job_gpus):
        return [*job_rails, *_find_ports_faster_than_rails(ports, rails_by_gpu, card_speeds)]
    ports_per_gpu = []
    for gpu in job_gpus:
        local_ports = [port for port in ports if port.location.numa_node == gpu.numa_node]
        ports_per_gpu.append(_find_fastest_ports(local_ports or ports, card_speeds))
    return _merge_ports(ports_per_gpu) or ports


def _has_topology_override(node: Node) -> bool:
    """Return whether a setting of `node` may change NCCL's assignment of ports to GPUs or to peers."""
    values = (node.settings.get(name, "0") for name in _TOPOLOGY_OVERRIDES)
    has_override = any(value not in _NEUTRAL_OVERRIDE_VALUES for value in values)
    return has_override or rules.uses_subnet_routing(node) or rules.has_rail_or_plane_ids(node)


def _is_single_merged_card(node: Node, ports: Sequence[RdmaPort]) -> bool:
    """Return whether NCCL treats all `ports` as one device."""
    is_single_card = len(ports) <= _MAX_MERGED_PORTS and len({port.card for port in ports}) == 1
    return is_single_card and bool(node.get_integer_setting("NCCL_IB_MERGE_NICS", 1))


def _are_equal_software_adapters(ports: Sequence[RdmaPort]) -> bool:
    return not any(port.pci for port in ports) and len({port.gbit for port in ports}) == 1


def _uses_only_rails(
    node: Node, ports: Sequence[RdmaPort], rails_by_gpu: _RailsByGpu, card_speeds: _CardSpeeds, uses_all_gpus: bool
) -> bool:
    """Return whether NCCL is certain to use none of `ports` except the rails."""
    rails = _merge_ports(rails_by_gpu.values())
    if not rails or _find_ports_faster_than_rails(ports, rails_by_gpu, card_speeds):
        return False
    if not node.rdma.inventory.nvswitch or _get_gdr_level(node) in _GDR_SINGLE_SWITCH_LEVELS:
        return False
    gpus = node.rdma.inventory.gpus
    served_gpu_count = sum(1 for gpu in gpus if rails_by_gpu[gpu])
    if len(rails) == len(ports) or served_gpu_count == len(gpus):
        return True
    # NCCL uses other ports if few rails remain, or if the job may run only on a GPU that has no rail.
    return uses_all_gpus and 2 * served_gpu_count > len(gpus)


def _describe_rail_layout(rails_by_gpu: _RailsByGpu, card_speeds: _CardSpeeds) -> str:
    """Return the `PortUsage.layout` of a job on all GPUs, or "" if it is not certain that NCCL uses every rail."""
    rails = _merge_ports(rails_by_gpu.values())
    rail_speeds = {card_speeds[rail.name] for rail in rails}
    gpu_counts = Counter(tuple(shared_rails) for shared_rails in rails_by_gpu.values())
    has_spare_rails = any(len(shared_rails) > gpu_count for shared_rails, gpu_count in gpu_counts.items())
    has_multiport_cards = len({rail.card for rail in rails}) < len(rails)
    if has_spare_rails or has_multiport_cards or len(rail_speeds) > 1:
        return ""
    return f"{len(rails_by_gpu)} GPUs with rails of {rail_speeds.pop()}"


def _merge_ports(groups: Iterable[Sequence[RdmaPort]]) -> list[RdmaPort]:
    """Concatenate `groups` without duplicates."""
    return list({port.name: port for group in groups for port in group}.values())
