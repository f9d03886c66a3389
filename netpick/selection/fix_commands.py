"""Formats the shell commands that fix a proven network failure, as lines of a diagnosis.

The commands for a cause must be sufficient to fix it: the integration tests run them and then run the job. They are
Linux commands, so other systems get only the instruction.
"""

import ipaddress
import shlex
from collections.abc import Mapping, Sequence

from netpick.model import Network, Node, addresses, group_by
from netpick.model.text import format_list
from netpick.selection.failure_causes import FailureClassifier

_MAX_LISTED_NODES = 3  # more nodes than this share one block of commands or one subnet rule
_MAX_LISTED_RULES = 6
_FALLBACK_MTU = 1280  # the minimum for IPv6, which nearly every tunnel supports
_MIN_PRIVATE_PREFIX_BITS = 8
_DUMMY_INTERFACE = "netpick0"


def format_port_range(nodes: Sequence[Node], separator: str = "-") -> str:
    """Return the range that covers the ephemeral ports of all `nodes`, such as "32768-60999"."""
    bounds = [port for node in nodes for port in node.tcp.ephemeral_ports]
    return f"{min(bounds)}{separator}{max(bounds)}"


def format_inbound_firewall_fix(classifier: FailureClassifier, blocked_nodes: Sequence[int]) -> list[str]:
    """Return the rules that open the ephemeral ports of `blocked_nodes` to the other nodes."""
    nodes = classifier.results.nodes
    all_indices = range(len(nodes))
    if len(blocked_nodes) > _MAX_LISTED_NODES:
        # The check truncates its list of failures, so more nodes than these may be blocked.
        rules_by_node = {"every node": _build_inbound_rules(classifier, all_indices, nodes)}
    else:
        rules_by_node = {}
        for index in blocked_nodes:
            peer_indices = [peer for peer in all_indices if peer != index]
            rules_by_node[nodes[index].name] = _build_inbound_rules(classifier, peer_indices, [nodes[index]])

    listeners = [nodes[index] for index in blocked_nodes]
    instruction = f"Allow TCP {format_port_range(listeners)} from the other nodes"
    if any(node.system != "Linux" for node in listeners):
        return [f"{instruction}, in the firewall of {format_list(rules_by_node)}."]
    return [
        f"{instruction}, in the security group or in the node's own firewall. With ufw:",
        *_format_command_blocks(rules_by_node),
    ]


def format_outbound_firewall_fix(classifier: FailureClassifier, src: int, blocked_nodes: Sequence[int]) -> list[str]:
    """Return the rules that let node `src` connect to the ephemeral ports of `blocked_nodes`."""
    nodes = classifier.results.nodes
    instruction = f"If {nodes[src].name} filters outbound traffic, allow the same ports there"
    if nodes[src].system != "Linux":
        return [f"{instruction}."]
    peer_addresses = [classifier.get_address(index) for index in range(len(nodes)) if index != src]
    port_range = format_port_range([nodes[index] for index in blocked_nodes], separator=":")
    rules = [
        f"ufw allow out proto tcp to {destination} port {port_range}"
        for destination in _aggregate_addresses(peer_addresses, classifier.network)
    ]
    return [f"{instruction}:", *_format_command_blocks({nodes[src].name: _truncate_rules(rules)})]


def format_mtu_fix(classifier: FailureClassifier) -> list[str]:
    """Return the commands that lower each node's MTU to the measured path MTU, or else to a safe value."""
    nodes, network = classifier.results.nodes, classifier.network
    mtu = classifier.check.path_mtu or _FALLBACK_MTU
    instruction = f"Raise the switch's or tunnel's MTU to {network.mtu}, or lower the nodes' MTU to {mtu}"
    if any(node.system != "Linux" for node in nodes):
        return [f"{instruction}."]
    commands_by_node = {}
    for node, endpoint, egress_name in zip(nodes, network.endpoints, network.egress_interfaces, strict=True):
        interface_name = endpoint.name if egress_name in ("", "?", "lo") else egress_name
        device = interface_name.partition(":")[0]  # an alias such as eth0:1 is not a device
        commands_by_node[node.name] = [f"ip link set dev {shlex.quote(device)} mtu {mtu}"]
    lines = [f"{instruction}:", *_format_command_blocks(commands_by_node)]
    if not classifier.check.path_mtu:
        lines.append(f"`netpick doctor` measures the path MTU, which may be higher than {mtu}.")
    return lines


def format_dummy_interface_fix(secondary_addresses: Sequence[tuple[Node, str]]) -> list[str]:
    """Return the commands that make each of `secondary_addresses` the first address of a new interface.

    The address also stays on its current interface, so no route or connection is lost.
    """
    instruction = "Make that address the first address of an interface"
    if any(node.system != "Linux" for node, _ in secondary_addresses):
        return [f"{instruction}."]
    commands_by_node = {
        node.name: [
            f"ip link add {_DUMMY_INTERFACE} up type dummy",
            f"ip address add {ipaddress.ip_interface(address)} dev {_DUMMY_INTERFACE}",
        ]
        for node, address in secondary_addresses
    }
    return [f"{instruction}, for example of a dummy interface:", *_format_command_blocks(commands_by_node)]


def _format_command_blocks(commands_by_node: Mapping[str, Sequence[str]]) -> list[str]:
    """Return an "On NODES:" block for each distinct list of commands."""
    blocks = list(group_by(commands_by_node, lambda name: tuple(commands_by_node[name])).items())
    lines = []
    for commands, node_names in blocks[:_MAX_LISTED_NODES]:
        applies_to_all = len(blocks) == 1 and len(node_names) > _MAX_LISTED_NODES
        lines.append(f"On {'every node' if applies_to_all else format_list(node_names)}:")
        lines += [f"  {command}" for command in commands]
    if omitted_names := [name for _, node_names in blocks[_MAX_LISTED_NODES:] for name in node_names]:
        lines.append(f"Run the equivalent commands on {format_list(omitted_names)}.")
    return lines


def _build_inbound_rules(
    classifier: FailureClassifier, client_indices: Sequence[int], listeners: Sequence[Node]
) -> list[str]:
    """Return the ufw rules that let the nodes at `client_indices` connect to the ephemeral ports of `listeners`."""
    source_addresses = dict.fromkeys(
        address for index in client_indices for address in classifier.get_source_addresses(index)
    )
    port_range = format_port_range(listeners, separator=":")
    sources = _aggregate_addresses(list(source_addresses), classifier.network)
    return _truncate_rules([f"ufw allow proto tcp from {source} to any port {port_range}" for source in sources])


def _truncate_rules(rules: list[str]) -> list[str]:
    omitted_count = len(rules) - _MAX_LISTED_RULES
    if omitted_count <= 0:
        return rules
    return [*rules[:_MAX_LISTED_RULES], f"# repeat for the other {omitted_count} addresses"]


def _aggregate_addresses(peer_addresses: list[str], network: Network) -> list[str]:
    """Return one subnet that covers many `peer_addresses`, or else the addresses unchanged.

    The subnet must be private or within `network`'s own, so that no rule opens the ports to part of the internet.
    """
    has_mixed_families = len(set(map(addresses.is_v6, peer_addresses))) > 1
    if len(peer_addresses) <= _MAX_LISTED_NODES or has_mixed_families:
        return peer_addresses
    prefix_bits = min(addresses.count_common_prefix_bits(peer_addresses[0], address) for address in peer_addresses)
    subnet = ipaddress.ip_network(addresses.format_subnet(peer_addresses[0], prefix_bits))
    is_on_link = network.is_single_subnet and prefix_bits >= network.endpoints[0].interface.prefix > 0
    is_private = prefix_bits >= _MIN_PRIVATE_PREFIX_BITS and not subnet.is_global
    return [str(subnet)] if is_on_link or is_private else peer_addresses
