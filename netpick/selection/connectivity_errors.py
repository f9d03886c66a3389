"""The diagnoses for a job whose nodes have no working network in common."""

import dataclasses
from collections.abc import Sequence

from netpick.backends import BACKEND_RULES
from netpick.diagnostics.codes import Code
from netpick.model import Backend, Diagnosis, Endpoint, Network, Node, ProbeResults, addresses
from netpick.model.text import format_list
from netpick.selection.candidates import list_usable_endpoints, matches_interfaces_option
from netpick.selection.diverted_routes import check_routes
from netpick.selection.failure_advice import describe_forwarding, explain_secondary_addresses
from netpick.selection.failure_causes import StoreConnections
from netpick.selection.failure_messages import NetworkFailure, describe_network_failure
from netpick.selection.search import ConnectivityIndex

_MAX_LISTED_NETWORKS = 4
_MAX_LISTED_INTERFACES = 8
_MAX_LISTED_SECONDARY_ADDRESSES = 2
# The network whose code has the lowest value is reported. 0 means that some traffic passed, so the nodes share it.
_PRIORITY_BY_CODE = {
    Code.NETWORK_FIREWALL: 0,
    Code.NETWORK_MTU: 0,
    Code.NETWORK_ONE_WAY: 0,
    Code.NETWORK_SECONDARY_ADDRESS: 1,
    Code.NETWORK_NAT: 2,
    Code.NETWORK_UNREACHABLE: 3,
    Code.NETWORK_DUPLICATE: 4,
}


def diagnose_no_network(results: ProbeResults, backend: Backend, networks: Sequence[Network]) -> Diagnosis:
    """Explain why none of `networks`, the candidates for `backend`, connects all nodes.

    The code and the advice are those of the network that the nodes most probably share.
    """
    backend_suffix = "" if backend == "gloo" else f" for {BACKEND_RULES[backend].DISPLAY_NAME}"
    headline = f"no network connects all {len(results.nodes)} nodes{backend_suffix}."
    connectivity = ConnectivityIndex(results, backend)
    connections = StoreConnections(results)
    failed_networks = {network.key: network for network in connectivity.filter_by_status("fails", networks)}
    failures = {
        network: describe_network_failure(results, network, connectivity.get_check(network))
        for network in failed_networks.values()
        if not network.is_link_local  # link-local IPv6 is only a fallback, so its failure is expected
    }
    if not failures:
        return _diagnose_no_candidates(results, connections, backend, headline)

    ranked_networks = sorted(failures, key=lambda network: _get_report_sort_key(results, network, failures[network]))
    primary_network = ranked_networks[0]
    primary_failure = failures[primary_network]
    # A diverted route gives the same symptoms as a firewall or NAT, so it takes precedence over them.
    peers = {endpoint.address for endpoint in primary_network.endpoints}
    if primary_failure.code != Code.NETWORK_MTU and (diversion := check_routes(results.nodes, peers)):
        observation = f"{primary_network.label}: {primary_failure.observation}"
        return dataclasses.replace(diversion, headline=headline, lines=(observation, *diversion.lines))
    observations: dict[str, str] = {}  # keyed by node 0's interface, which several candidates may include
    for network in [primary_network, *filter(_is_plausibly_shared, ranked_networks)]:
        observations.setdefault(network.endpoints[0].name, f"{network.label}: {failures[network].observation}")
    lines = [*list(observations.values())[:_MAX_LISTED_NETWORKS], *primary_failure.advice]
    if primary_failure.code in (Code.NETWORK_UNREACHABLE, Code.NETWORK_DUPLICATE):
        lines += _describe_rendezvous_path(connections, backend)
    suspect_names = tuple(results.nodes[index].name for index in primary_failure.suspect_nodes)
    return Diagnosis(primary_failure.code, headline, tuple(lines), suspect_names, primary_network.label)


def check_interfaces_option(results: ProbeResults) -> Diagnosis | None:
    """Return a diagnosis if the `interfaces` option leaves a node without a usable endpoint for any backend."""
    is_multi_node = len(results.nodes) > 1
    unmatched_nodes = [
        node
        for node in results.nodes
        if node.options.interface_patterns
        and not any(list_usable_endpoints(node, backend, is_multi_node) for backend in BACKEND_RULES)
    ]
    if not unmatched_nodes:
        return None
    example = unmatched_nodes[0]
    patterns = example.options.interface_patterns
    option = f"interfaces={','.join(patterns)}"
    node_names = tuple(node.name for node in unmatched_nodes)
    down_names = format_list(
        interface.name
        for interface in example.interfaces
        if not interface.is_up and matches_interfaces_option(example, Endpoint(interface, interface.addresses[0]))
    )
    nodes_with_option = sum(node.options.interface_patterns == patterns for node in results.nodes)
    matches_on_other_nodes = len(unmatched_nodes) < nodes_with_option

    if down_names or matches_on_other_nodes:  # the option is not a typo
        observation = f"{down_names} is down" if down_names else "no matching interface has an address"
        headline = f"{option} leaves no network for {format_list(node_names)}: {observation} on {example.name}."
        lines = (_describe_interfaces(example), "Check the interface and its cable, or run without that node.")
        return Diagnosis(Code.NETWORK_UNREACHABLE, headline, lines, node_names, down_names)
    headline = f"{option} matches no usable interface on {format_list(node_names)}."
    lines = (_describe_interfaces(example), "Name one of those interfaces, or omit the option.")
    return Diagnosis(Code.USAGE_INTERFACES, headline, lines, node_names)


def _get_report_sort_key(results: ProbeResults, network: Network, failure: NetworkFailure) -> tuple[int, ...]:
    """Return a key that is lowest for the network that the nodes most probably share."""
    master_address = network.endpoints[0].address
    carried_rendezvous = any(node.store_connection.store_address == master_address for node in results.nodes[1:])
    return (
        _PRIORITY_BY_CODE[failure.code],
        not carried_rendezvous,
        bool(network.duplicate_address_nodes),
        network.egress_interfaces.count(""),  # nodes without a route
        len(network.misrouted_nodes),
        not network.is_single_subnet,
    )


def _is_plausibly_shared(network: Network) -> bool:
    """Return False for a speculative candidate such as docker0, whose failure is not informative."""
    return not network.duplicate_address_nodes and not network.misrouted_nodes


def _describe_rendezvous_path(connections: StoreConnections, backend: Backend) -> list[str]:
    """Return what is unusual about the store connections, which is the best evidence if no cause is proven."""
    for index, node in enumerate(connections.nodes):
        interface = node.find_interface(connections.get_local_address(index))
        if not node.options.interface_patterns or not interface:
            continue
        if all(endpoint.name != interface.name for endpoint in list_usable_endpoints(node, backend)):
            option = f"interfaces={','.join(node.options.interface_patterns)}"
            return [f"{node.name} joined the rendezvous over {interface.name}, which {option} excludes."]
    if forwarded_nodes := [index for index in range(len(connections.nodes)) if connections.was_forwarded(index)]:
        return [
            describe_forwarding(connections, forwarded_nodes),
            "If the nodes are on separate private networks, connect them with a VPN.",
        ]
    return []


def _describe_interfaces(node: Node) -> str:
    """Return a line such as "node0 has lo (127.0.0.1) and eth0 (10.0.0.1, down)."."""
    descriptions = []
    for interface in node.interfaces:
        secondary_addresses = [address for address in interface.addresses[1:] if not addresses.is_local_only(address)]
        details = [interface.addresses[0], *secondary_addresses[:_MAX_LISTED_SECONDARY_ADDRESSES]]
        if not interface.is_up:
            details.append("down")
        descriptions.append(f"{interface.name} ({', '.join(details)})")
    return f"{node.name} has {format_list(descriptions, _MAX_LISTED_INTERFACES) or 'no interfaces'}."


def _diagnose_no_candidates(
    results: ProbeResults, connections: StoreConnections, backend: Backend, headline: str
) -> Diagnosis:
    """Explain why the nodes' addresses could not be combined into any candidate network."""
    nodes = results.nodes
    secondary_advice = explain_secondary_addresses(connections, backend)
    if secondary_advice and not any(node.options.interface_patterns for node in nodes):
        return Diagnosis(Code.NETWORK_SECONDARY_ADDRESS, headline, tuple(secondary_advice))

    node_versions = [(node, _get_ip_versions(node, backend)) for node in nodes]
    if addressless_nodes := [node for node, versions in node_versions if not versions]:
        node_names = tuple(node.name for node in addressless_nodes)
        lines = [
            f"No usable address on {format_list(node_names)}.",
            _describe_interfaces(addressless_nodes[0]),
            "Bring up an interface there and assign it an address.",
            *_describe_rendezvous_path(connections, backend),
        ]
        return Diagnosis(Code.NETWORK_UNREACHABLE, headline, tuple(lines), node_names)
    if set.intersection(*(versions for _, versions in node_versions)):
        return Diagnosis(Code.NETWORK_UNREACHABLE, headline, ("This survey has no probe results for their networks.",))

    lines = []
    for version in (4, 6):
        single_stack_names = format_list(node.name for node, versions in node_versions if versions == {version})
        lines.append(f"{single_stack_names} can use only IPv{version}.")
    lines += [
        "All ranks must use the same address family, and Gloo uses IPv4 if an interface has both.",
        "Give every node an IPv4 address.",
    ]
    return Diagnosis(Code.NETWORK_FAMILY, headline, tuple(lines))


def _get_ip_versions(node: Node, backend: Backend) -> set[int]:
    """Return the IP versions of the addresses that `backend` can use on `node`, excluding link-local IPv6."""
    return {
        6 if addresses.is_v6(endpoint.address) else 4
        for endpoint in list_usable_endpoints(node, backend)
        if not addresses.needs_scope(endpoint.address)
    }
