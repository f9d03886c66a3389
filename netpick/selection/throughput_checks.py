"""Checks the selected plan's throughput against a network that a few nodes lack, and against `min_gbit`."""

from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from netpick.backends import channels
from netpick.diagnostics.codes import Code
from netpick.model import Diagnosis, Endpoint, Network, Node, addresses
from netpick.model.probe_requests import ConnectivityRequest, Plan, ProbeSteps
from netpick.model.schedule import Link
from netpick.model.text import format_list, format_network_names, format_throughput
from netpick.model.vertex_cover import find_minimum_vertex_cover
from netpick.selection.backend_selector import BackendSelection
from netpick.selection.candidates import PartialNetwork
from netpick.selection.sampling import Sampler
from netpick.selection.search import ConnectivityIndex
from netpick.selection.throughput import TIE_RATIO, PlanThroughput

# Too short for the kernel to repeat a lost ARP request. That is acceptable, because only a warning depends on it.
_CONNECT_TIMEOUT_S = 0.25
_MAX_LISTED_NODES = 3
_MAX_LISTED_PEERS = 2


def check_min_throughput(
    sampler: Sampler, selection: BackendSelection, excluded_warning: Diagnosis | None
) -> ProbeSteps[Diagnosis | None]:
    """Measure `selection.plan` on all nodes, and return an error if its throughput is below `min_gbit`.

    `excluded_warning` is the result of `find_excluded_network`. It explains the error if no single node is slow.
    """
    min_gbit, plan = sampler.results.min_gbit, selection.plan
    yield from sampler.sample_all_nodes(plan)
    yield from sampler.sample_multi_stream(plan[:1])
    yield from sampler.sample_sustained(plan, min_gbit)
    throughput = sampler.get_throughput(plan)
    if not throughput.links or throughput.gbit >= min_gbit:
        return None
    nominal_gbit = sum(network.mbit for network in selection.networks) / 1000
    if throughput.is_cpu_limited and not 0 < nominal_gbit < min_gbit:
        return None  # a CPU-limited sample is only a lower bound
    if not throughput.slowest_link.is_reproduced:
        yield sampler.build_repeat_request(plan, throughput.list_links_below(min_gbit), min_gbit)
    yield from sampler.confirm_slow_links(plan)
    return _build_too_slow_error(sampler, selection, throughput, excluded_warning)


def find_excluded_network(
    sampler: Sampler, selection: BackendSelection, get_partial_networks: Callable[[], Sequence[PartialNetwork]]
) -> ProbeSteps[Diagnosis | None]:
    """Return a warning about a network that would make the job faster, but fails on a minority of the nodes."""
    nodes = sampler.results.nodes
    if len(nodes) == 2:
        return _find_excluded_network_of_pair(nodes, selection)
    allowed_endpoints = selection.search_result.allowed_endpoints
    working_networks = _list_distinct_working_networks(sampler, selection)

    def is_unused(node_index: int, endpoint: Endpoint) -> bool:
        return endpoint in allowed_endpoints[node_index] and all(
            network.endpoints[node_index].name != endpoint.name for network in working_networks
        )

    # `get_partial_networks` is slow on thousands of nodes, so check three nodes first. In most clusters the only
    # unused interface is a bridge that has the same address on every node.
    unused_addresses = [
        endpoint.address
        for index in (0, 1, len(nodes) - 1)
        for endpoint in allowed_endpoints[index]
        if is_unused(index, endpoint)
    ]
    if all(addresses.needs_scope(address) or unused_addresses.count(address) > 1 for address in unused_addresses):
        return None
    for partial_network in get_partial_networks():
        endpoints = {index: partial_network.network.endpoints[index] for index in partial_network.member_indices}
        if not all(is_unused(index, endpoint) for index, endpoint in endpoints.items()):
            continue
        if warning := (yield from _evaluate_partial_network(sampler, selection.plan, endpoints)):
            return warning
    return None


def _build_too_slow_error(
    sampler: Sampler, selection: BackendSelection, throughput: PlanThroughput, excluded_warning: Diagnosis | None
) -> Diagnosis:
    """Return the error for a plan whose `throughput` is below `min_gbit`, naming the responsible nodes if any."""
    nodes, min_gbit = sampler.results.nodes, sampler.results.min_gbit
    plan_label = format_network_names(selection.plan)
    slowest_link = throughput.slowest_link.link
    lines = [f"Its slowest link is {nodes[slowest_link.src].name} -> {nodes[slowest_link.dst].name}."]
    faulty_names = tuple(nodes[index].name for index in slowest_link) if throughput.typical_gbit >= min_gbit else ()
    faulty_label = plan_label

    # Look for a single slow node, also on the networks that lost the ranking because of it.
    for plan in (selection.plan, *((network,) for network in selection.search_result.working)):
        measured = sampler.get_throughput(plan)
        if measured.slow_node is not None and measured.typical_gbit >= min_gbit:
            faulty_names = (nodes[measured.slow_node].name,)
            faulty_label = format_network_names(plan)
            typical = format_throughput(measured.typical_gbit)
            lines.append(f"{faulty_names[0]} is slow on {faulty_label}, where the other nodes reach {typical}.")
            break
    if excluded_warning and not faulty_names:
        faulty_names, faulty_label = excluded_warning.nodes, excluded_warning.network
        lines += [excluded_warning.headline, *excluded_warning.lines[:-1]]  # its last line is its own advice

    if faulty_names:
        lines.append(f"Repair or exclude {format_list(faulty_names)}, or lower min_gbit.")
    else:
        lines.append("Run `netpick bench` to measure every link and repair the slow ones, or lower min_gbit.")
    headline = (
        f"{plan_label} carries only {format_throughput(throughput.gbit)}, "
        f"but min_gbit requires {format_throughput(min_gbit)}."
    )
    return Diagnosis(Code.NETWORK_TOO_SLOW, headline, tuple(lines), faulty_names, faulty_label)


def _list_distinct_working_networks(sampler: Sampler, selection: BackendSelection) -> list[Network]:
    """Return the working networks, except routed ones that share an endpoint with a single-subnet network.

    A router may let a node that lacks a network reach it through an interface that belongs to another network.
    """
    connectivity = ConnectivityIndex(sampler.results, sampler.backend)
    networks = connectivity.filter_by_status("works", selection.search_result.tried)
    on_link_endpoints = {endpoint for network in networks if network.is_single_subnet for endpoint in network.endpoints}
    return [
        network for network in networks if network.is_single_subnet or on_link_endpoints.isdisjoint(network.endpoints)
    ]


def _evaluate_partial_network(
    sampler: Sampler, plan: Plan, endpoints: Mapping[int, Endpoint]
) -> ProbeSteps[Diagnosis | None]:
    """Return a warning if the network of `endpoints`, keyed by node index, would have improved on `plan`."""
    nodes = sampler.results.nodes
    connected = yield from _find_connected_majority(sampler, plan, endpoints)
    if connected is None:
        return None
    network, disconnected_reasons = connected
    example = next(iter(endpoints.values()))
    # For each node that has no endpoint: the name of its interface that is down, or "" if it has none there.
    down_names = {
        index: _find_down_interface(node, example) for index, node in enumerate(nodes) if index not in endpoints
    }
    if not disconnected_reasons and not down_names:
        return None

    if not sampler.get_throughput((network,)).links:
        member_indices = [index for index in endpoints if index not in disconnected_reasons]
        yield sampler.build_request((network,), [Link(*member_indices[-2:])], 1)
    yield from sampler.sample_subset(plan[:1])
    # A failed interface is reported even if the job only loses an equally fast rail. A node that has no interface
    # there is reported only if the network is clearly faster.
    has_failed_interface = bool(disconnected_reasons) or any(down_names.values())
    selected_gbit = sampler.get_throughput(plan[:1]).gbit
    excluded_gbit = sampler.get_throughput((network,)).gbit
    threshold_gbit = (TIE_RATIO if has_failed_interface else 1 / TIE_RATIO) * selected_gbit
    yield from sampler.confirm_throughput((network,), max(excluded_gbit, threshold_gbit))
    if excluded_gbit <= threshold_gbit:
        return None
    yield from sampler.confirm_throughput(plan[:1], excluded_gbit)

    reasons = dict(disconnected_reasons)
    for index, down_name in down_names.items():
        node_name = nodes[index].name
        reasons[index] = (
            f"{down_name} is down on {node_name}." if down_name else f"{node_name} has no address on that network."
        )
    comparison = (
        f"The other nodes reach {format_throughput(excluded_gbit)} on {example.name}, "
        f"and {format_throughput(selected_gbit)} on {plan[0].label}."
    )
    return _build_excluded_warning(nodes, plan, example.name, reasons, comparison)


def _find_connected_majority(
    sampler: Sampler, plan: Plan, endpoints: Mapping[int, Endpoint]
) -> ProbeSteps[tuple[Network, dict[int, str]] | None]:
    """Check connectivity among `endpoints`, and retry once without the nodes that account for the failures.

    Returns:
        The working network and a description of each removed node, or None if no majority of the nodes is connected.
    """
    nodes = sampler.results.nodes
    connectivity = ConnectivityIndex(sampler.results, sampler.backend)
    disconnected_reasons: dict[int, str] = {}
    while True:
        members = {index: endpoint for index, endpoint in endpoints.items() if index not in disconnected_reasons}
        if 2 * len(members) <= len(nodes):
            return None
        network = _build_subset_network(members, plan[0])
        if connectivity.get_status(network) in ("unchecked", "pending"):
            yield ConnectivityRequest(
                (network,), sampler.backend, False, "settled", _CONNECT_TIMEOUT_S, node_indices=tuple(members)
            )
        if connectivity.get_status(network) == "works":
            return network, disconnected_reasons
        check = connectivity.get_check(network)
        failures = check.failures if check else ()
        failed_pairs = {frozenset((failure.src, failure.dst)) for failure in failures if failure.is_required}
        if disconnected_reasons or not failed_pairs:
            return None
        for index in find_minimum_vertex_cover(failed_pairs):
            peer_names = (nodes[peer].name for pair in failed_pairs if index in pair for peer in pair - {index})
            peers = format_list(peer_names, _MAX_LISTED_PEERS) or "itself"
            disconnected_reasons[index] = (
                f"{nodes[index].name} has {endpoints[index].name}, but connections between it and {peers} fail."
            )


def _build_subset_network(members: Mapping[int, Endpoint], selected_network: Network) -> Network:
    """Return a network of `members`. Each other node gets an unnamed placeholder endpoint, and is not probed."""
    endpoints = tuple(
        members[index] if index in members else Endpoint(replace(selected.interface, name=""), selected.address)
        for index, selected in enumerate(selected_network.endpoints)
    )
    return Network(endpoints, tuple(endpoint.name for endpoint in endpoints))


def _find_excluded_network_of_pair(nodes: Sequence[Node], selection: BackendSelection) -> Diagnosis | None:
    """Return a warning if one of two `nodes` has an interface down whose counterpart is as fast as the selected one.

    No link remains to be measured, so this compares nominal speeds.
    """
    for index, allowed_endpoints in enumerate(selection.search_result.allowed_endpoints):
        peer_index = 1 - index
        for endpoint in allowed_endpoints:
            nominal_mbit = endpoint.interface.sysfs_mbit
            if nominal_mbit < channels.get_nominal_mbit(selection.plan[0].endpoints[index]):
                continue
            if down_name := _find_down_interface(nodes[peer_index], endpoint):
                reasons = {peer_index: f"{down_name} is down on {nodes[peer_index].name}."}
                speed = format_throughput(nominal_mbit / 1000)
                comparison = f"On {nodes[index].name}, {endpoint.name} reports a link speed of {speed}."
                return _build_excluded_warning(nodes, selection.plan, endpoint.name, reasons, comparison)
    return None


def _find_down_interface(node: Node, peer: Endpoint) -> str:
    """Return the name of an interface of `node` that is down and has a distinct address in `peer`'s subnet, or ""."""
    for interface in node.interfaces:
        address = interface.addresses[0]
        is_distinct = address != peer.address and not addresses.needs_scope(address)
        if not interface.is_up and is_distinct and addresses.is_same_subnet(address, peer.address, interface.prefix):
            return interface.name
    return ""


def _build_excluded_warning(
    nodes: Sequence[Node], plan: Plan, network_label: str, reasons: Mapping[int, str], comparison: str
) -> Diagnosis:
    """Return the warning for `network_label`. `reasons` maps each node index that lacks the network to one line."""
    node_indices = sorted(reasons)
    node_names = tuple(nodes[index].name for index in node_indices)
    headline = (
        f"{network_label} was excluded because of {format_list(node_names)}, "
        f"so the job runs on {format_network_names(plan)}."
    )
    lines = (
        *(reasons[index] for index in node_indices[:_MAX_LISTED_NODES]),
        comparison,
        "Check the cable and the switch port there, or run without that node.",
    )
    return Diagnosis(Code.NETWORK_EXCLUDED, headline, lines, node_names, network_label)
