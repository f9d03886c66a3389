"""Groups the nodes' interfaces into networks that need not include every node."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from netpick.model import Endpoint, Network, Node
from netpick.model.addresses import count_common_prefix_bits, format_subnet, is_v6, needs_scope
from netpick.selection.candidates.networks import CandidateSet
from netpick.selection.candidates.scopes import Scope, list_usable_endpoints

# A node reports the prefix length of only an interface's first address.
_ASSUMED_IPV4_PREFIX = 24
_ASSUMED_IPV6_PREFIX = 64

type _EndpointsByNode = dict[int, Endpoint]


class PartialNetwork(NamedTuple):
    """A network that has at least two of the nodes."""

    label: str  # unique among the partial networks of a job
    network: Network  # has a placeholder endpoint for each node that is not a member
    member_indices: tuple[int, ...]


def find_partial_networks(nodes: Sequence[Node]) -> list[PartialNetwork]:
    """Assign each interface of `nodes` to at most one network: first by the routes to node 0, and then by subnet."""
    node_endpoints = [_list_routable_endpoints(node) for node in nodes]
    assigned: set[tuple[int, str]] = set()  # node index and interface name
    partial_networks: list[PartialNetwork] = []
    for group in (*_group_by_route(nodes, node_endpoints), *_group_by_subnet(node_endpoints)):
        members = {index: endpoint for index, endpoint in group.items() if (index, endpoint.name) not in assigned}
        has_duplicate_address = len({endpoint.address for endpoint in members.values()}) < len(members)
        if len(members) < 2 or has_duplicate_address:
            continue
        assigned |= {(index, endpoint.name) for index, endpoint in members.items()}
        placeholder = next(iter(members.values()))
        endpoints = tuple(members.get(index, placeholder) for index in range(len(nodes)))
        network = Network(endpoints, tuple(endpoint.name for endpoint in endpoints))
        same_label_count = sum(other.network.label == network.label for other in partial_networks)
        label = f"{network.label} ({same_label_count + 1})" if same_label_count else network.label
        partial_networks.append(PartialNetwork(label, network, tuple(members)))
    return partial_networks


def list_expected_members(
    nodes: Sequence[Node], partial_network: PartialNetwork, all_networks: Sequence[PartialNetwork]
) -> Sequence[int]:
    """Return the indices of the nodes that should be on `partial_network`.

    If most nodes are members, all are expected. Otherwise the network is taken to be intentionally limited to its
    members. Another node is then expected only if its interface of the same name is down, or if it is on none of
    `all_networks`.
    """
    members = partial_network.member_indices
    if 2 * len(members) > len(nodes):
        return range(len(nodes))
    interface_names = {partial_network.network.endpoints[index].name for index in members}
    on_any_network = {index for network in all_networks for index in network.member_indices}
    return [
        index
        for index, node in enumerate(nodes)
        if index in members
        or index not in on_any_network
        or any(not interface.is_up and interface.name in interface_names for interface in node.interfaces)
    ]


def _list_routable_endpoints(node: Node) -> list[Endpoint]:
    """Return one endpoint per usable interface of `node`. Skips link-local addresses, which Windows lists first."""
    interfaces = []
    for interface in node.interfaces:
        routable = [address for address in interface.addresses if not needs_scope(address)]
        if routable and routable[0] == interface.addresses[0]:
            interfaces.append(interface)
        elif routable:
            address = min(routable, key=is_v6)  # IPv4 is preferred
            prefix = _ASSUMED_IPV6_PREFIX if is_v6(address) else _ASSUMED_IPV4_PREFIX
            interfaces.append(replace(interface, addresses=(address,), prefix=prefix))
    endpoints = list_usable_endpoints(replace(node, interfaces=tuple(interfaces)), "gloo")
    return [endpoint for endpoint in endpoints if endpoint.selector == "first"]


def _group_by_route(nodes: Sequence[Node], node_endpoints: Sequence[list[Endpoint]]) -> Iterator[_EndpointsByNode]:
    """Yield each endpoint of node 0, together with the endpoints by which the other nodes route to it."""
    node_indices = [index for index, endpoints in enumerate(node_endpoints) if endpoints]
    if len(node_indices) < 2 or node_indices[0] != 0:
        return
    scope = Scope(tuple(node_endpoints[index] for index in node_indices))
    networks = CandidateSet([nodes[index] for index in node_indices], scope).networks
    # A default route matches every anchor, so the network with the most similar addresses gets its interfaces first.
    for network in sorted(networks, key=lambda network: (len(network.misrouted_nodes), -_sum_prefix_bits(network))):
        misrouted = set(network.misrouted_nodes) - {0}
        yield {node_indices[i]: endpoint for i, endpoint in enumerate(network.endpoints) if i not in misrouted}


def _sum_prefix_bits(network: Network) -> int:
    """Return the total length of the prefixes that the addresses of `network` share with node 0's address."""
    anchor_address = network.endpoints[0].address
    return sum(count_common_prefix_bits(anchor_address, endpoint.address) for endpoint in network.endpoints)


def _group_by_subnet(node_endpoints: Sequence[list[Endpoint]]) -> Iterator[_EndpointsByNode]:
    """Yield the endpoints in each subnet. This finds a network on which node 0's own interface is down."""
    subnets: dict[str, _EndpointsByNode] = {}
    for node_index, endpoints in enumerate(node_endpoints):
        for endpoint in endpoints:
            members = subnets.setdefault(format_subnet(endpoint.address, endpoint.interface.prefix), {})
            members.setdefault(node_index, endpoint)  # a node's second interface in one subnet carries no traffic
    yield from subnets.values()
