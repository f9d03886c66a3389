"""What the nodes' link speeds, error counters and addresses show, for `doctor` and `bench`. Does no I/O.

`node_names` is always indexed by node rank.
"""

import ipaddress
import statistics
from collections.abc import Iterable, Mapping, Sequence

from netpick.commands.link_faults import truncate_lines
from netpick.diagnostics.codes import Code
from netpick.model import Diagnosis, Interface, ProbeResults, addresses, group_by
from netpick.model.device_status import DeviceActivity
from netpick.model.text import format_list, format_throughput
from netpick.selection.candidates.scopes import list_usable_endpoints

# Every node may have the same address on these: they lead to its own containers, virtual machines or BMC.
_NODE_LOCAL_PREFIXES = (
    *("docker", "br-", "virbr", "cni", "cbr", "podman", "lxc", "lxd", "incus", "kube", "nodelocal", "cilium", "vmnet"),
    *("vboxnet", "veth", "tap", "dummy", "usb", "idrac", "bmc", "tmfifo"),
)
# Docker, Podman and QEMU give a guest on each machine the same address in these.
_NODE_LOCAL_SUBNETS = ("172.17.0.0/16", "10.88.0.0/16", "10.0.2.0/24", "192.168.122.0/24", "169.254.0.0/16")


def get_comparable_speeds(interfaces_by_rank: Mapping[int, Interface]) -> dict[int, int]:
    """Return the link speeds of one network's interfaces in Mbit/s, by rank, with 0 for those that are unknown.

    The speed of a virtual interface is comparable only with that of other virtual ones.
    """
    has_physical = any(interface.mbit for interface in interfaces_by_rank.values())
    return {
        rank: interface.mbit if has_physical else interface.sysfs_mbit for rank, interface in interfaces_by_rank.items()
    }


def diagnose_link_speeds(node_names: Sequence[str], network: str, mbit_by_rank: Mapping[int, int]) -> list[Diagnosis]:
    """Return `link-speed-low` for the nodes whose speed in `mbit_by_rank` is known, and below the median."""
    known_speeds = {rank: mbit for rank, mbit in sorted(mbit_by_rank.items()) if mbit > 0}
    typical_mbit = statistics.median_high(known_speeds.values() or [0])
    slow_speeds = {rank: mbit for rank, mbit in known_speeds.items() if mbit < typical_mbit}
    if not slow_speeds:
        return []
    names = tuple(node_names[rank] for rank in slow_speeds)
    headline = f"{format_list(names)} {'has' if len(names) == 1 else 'have'} a low link speed on {network}."
    details = (
        f"{node_names[rank]}: {format_throughput(mbit / 1000)} (typical: {format_throughput(typical_mbit / 1000)})."
        for rank, mbit in slow_speeds.items()
    )
    advice = "A collective runs at the speed of its slowest link. Check the cable and the switch port's speed setting."
    return [Diagnosis(Code.LINK_SPEED_LOW, headline, (*truncate_lines(details), advice), names, network)]


def diagnose_error_counters(node_names: Sequence[str], activities: Iterable[DeviceActivity]) -> list[Diagnosis]:
    """Return `link-errors` for each device name whose error counters rose in some of `activities`."""
    findings = []
    faulty_activities = (activity for activity in activities if activity.new_errors)
    for device, group in group_by(faulty_activities, lambda activity: activity.status.name).items():
        names = tuple(node_names[activity.rank] for activity in group)
        details = (
            f"{node_names[activity.rank]}: {format_counter_increases(activity.new_errors)} in {activity.seconds:.1f} s."
            for activity in group
        )
        advice = "Congestion does not raise these counters. Reseat or replace the cable or the transceiver."
        headline = f"error counters of {device} are rising on {format_list(names)}."
        findings.append(Diagnosis(Code.LINK_ERRORS, headline, (*truncate_lines(details), advice), names, device))
    return findings


def format_counter_increases(increases: Mapping[str, int]) -> str:
    return ", ".join(f"{name} +{count}" for name, count in increases.items())


def diagnose_duplicate_addresses(results: ProbeResults, used_mbit: int = 0) -> list[Diagnosis]:
    """Return `network-duplicate` for each interface name on which several nodes have the same address.

    An interface whose speed is known to be below `used_mbit`, that of the best working network, is ignored. So are
    those on which equal addresses are normal, such as docker0.
    """
    owners = [
        (endpoint, node.name)
        for node in sorted(results.nodes, key=lambda node: node.rank)
        for endpoint in list_usable_endpoints(node, "gloo")
        if endpoint.selector == "first"
        and not _is_node_local(endpoint.name, endpoint.address)
        and not 0 < (endpoint.interface.mbit or endpoint.interface.sysfs_mbit) < used_mbit
    ]
    owners_by_address = group_by(owners, lambda owner: owner[0].address)
    duplicates = [group for group in owners_by_address.values() if len({name for _, name in group}) > 1]
    findings = []
    for interface, groups in group_by(duplicates, lambda group: group[0][0].name).items():
        details = (f"{format_list(name for _, name in group)} have {group[0][0].address}." for group in groups)
        lines = (*truncate_lines(details), "No job can use this network. Give each node its own address on it.")
        names = tuple(dict.fromkeys(name for group in groups for _, name in group))
        findings.append(
            Diagnosis(Code.NETWORK_DUPLICATE, f"{interface} has a duplicate address.", lines, names, interface)
        )
    return findings


def _is_node_local(interface: str, address: str) -> bool:
    return (
        interface.startswith(_NODE_LOCAL_PREFIXES)
        or addresses.is_local_only(address)
        or any(ipaddress.ip_address(address) in ipaddress.ip_network(subnet) for subnet in _NODE_LOCAL_SUBNETS)
    )
