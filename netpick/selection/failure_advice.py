"""Explains each cause of a connectivity failure and gives its fix, as lines of a diagnosis."""

from collections.abc import Mapping, Sequence

from netpick.backends import BACKEND_RULES
from netpick.diagnostics.codes import Code
from netpick.model import Backend, ConnectFailure, addresses
from netpick.model.text import format_explain_hint, format_list
from netpick.selection import fix_commands
from netpick.selection.failure_causes import BLOCKED_OUTCOMES, FailureCause, FailureClassifier, StoreConnections
from netpick.selection.network_policy import format_network_policy_fix

FailuresByCause = Mapping[FailureCause, Sequence[ConnectFailure]]

NAT_FIX = (
    "Connect the nodes with a VPN, or peer their cloud networks.",
    "For a container, use the host's network (docker run --network host). For a VM, use a bridged adapter.",
)
_MAX_EXAMPLES = 3


def get_required_causes(failures_by_cause: FailuresByCause) -> set[FailureCause]:
    """Return the causes that affect a connection which the backend requires."""
    return {cause for cause, failures in failures_by_cause.items() if any(failure.is_required for failure in failures)}


def explain_proven_causes(classifier: FailureClassifier, failures_by_cause: FailuresByCause) -> list[str]:
    """Return the advice for every cause that blocks the backend, because fixing one would only expose the next."""
    required_causes = get_required_causes(failures_by_cause)
    lines = []
    if "nat" in required_causes:
        lines += _explain_nat(classifier, failures_by_cause["nat"])
    if "secondary-address" in required_causes:
        lines += explain_secondary_addresses(classifier.store_connections, classifier.check.backend)
    if "firewall" in failures_by_cause or "one-way" in required_causes:
        lines += _explain_firewall(classifier, failures_by_cause)
    if "mtu" in failures_by_cause:
        lines += _explain_mtu_black_hole(classifier, failures_by_cause["mtu"][0])
    return lines


def explain_unreachable(
    classifier: FailureClassifier, failure: ConnectFailure, suspect_nodes: Sequence[int]
) -> list[str]:
    """Return the most probable cause of `failure` and its fix. It is not proven, so the lines contain no command."""
    src_name = classifier.get_node(failure.src).name
    dst_name = classifier.get_node(failure.dst).name
    dst_address = classifier.get_address(failure.dst)
    port_range = fix_commands.format_port_range(classifier.results.nodes)
    packet_filter = "NetworkPolicy" if _are_all_pods(classifier) else "firewall"
    allow_ports = f"A {packet_filter} or security group must allow TCP {port_range} between the nodes."
    hint = format_explain_hint(Code.NETWORK_UNREACHABLE)

    if failure.src == failure.dst:
        return [
            f"The ranks on {src_name} connect to each other at {dst_address} too.",
            f"Allow all inbound traffic on lo in the firewall of {src_name}.",
        ]
    if failure.outcome == "no-route":
        return [f"{src_name} has no route to {dst_address}. Add a route, or put the nodes on a common network."]
    if failure.outcome not in BLOCKED_OUTCOMES:
        return [
            f"Something other than {dst_name} accepts the connection, typically a proxy or service mesh.",
            f"Exempt TCP {port_range} from the proxy.",
            hint,
        ]
    if all(index != 0 and classifier.reaches_master_port(index) for index in (failure.src, failure.dst)):
        return [
            f"Both nodes reach {classifier.get_node(0).name}, but every node must also reach every other node.",
            allow_ports,
            hint,
        ]
    if failure.outcome == "refused":
        cause = f"{dst_name} is listening on that port, so a firewall probably rejects the connection."
        return [cause, allow_ports, hint]
    suspect_interfaces = format_list(
        f"{classifier.network.endpoints[index].name} on {classifier.get_node(index).name}" for index in suspect_nodes
    )
    # The delay is not proof of a missing host, because a firewall's ICMP errors are rate-limited too.
    if failure.outcome == "rejected" and failure.is_delayed:
        cause = f"The error was delayed, as it is when no host replies to ARP for {dst_address}."
        return [cause, f"Check the cable and the address of {suspect_interfaces}.", hint]
    return [f"The packets do not pass. Check the link of {suspect_interfaces}.", allow_ports, hint]


def explain_secondary_addresses(connections: StoreConnections, backend: Backend) -> list[str]:
    """Return the advice for nodes whose rendezvous address `backend` cannot listen on, or [] if there are none."""
    secondary_addresses = [
        (node, address)
        for index, node in enumerate(connections.nodes)
        if (address := connections.get_secondary_address(index, backend))
    ]
    if not secondary_addresses:
        return []
    observations = [
        f"{address} is a secondary address of {interface.name} on {node.name}, "
        f"whose first address is {interface.addresses[0]}."
        for node, address in secondary_addresses[:_MAX_EXAMPLES]
        if (interface := node.find_interface(address))
    ]
    backend_name = BACKEND_RULES[backend].DISPLAY_NAME
    return [
        *observations,
        f"The rendezvous used the secondary address, but {backend_name} listens only on an interface's first address.",
        *fix_commands.format_dummy_interface_fix(secondary_addresses),
    ]


def describe_forwarding(connections: StoreConnections, node_indices: Sequence[int]) -> str:
    """Describe how the nodes at `node_indices` reached the store at an address that node 0 does not have."""
    node_names = format_list(connections.nodes[index].name for index in node_indices)
    master_name = connections.nodes[0].name
    store_address = connections.nodes[node_indices[0]].store_connection.store_address
    observation = f"{node_names} reached {master_name} at {store_address}"
    if addresses.is_loopback(store_address):
        return f"{observation}, so a tunnel or NAT forwards only the master port."
    return f"{observation}, which is not an address of {master_name}: one-to-one NAT, or a forwarded port."


def _are_all_pods(classifier: FailureClassifier) -> bool:
    return all(node.pod.has_pod_network for node in classifier.results.nodes)


def _explain_nat(classifier: FailureClassifier, failures: Sequence[ConnectFailure]) -> list[str]:
    """Return the advice for `failures` caused by source NAT, or else by a forwarded master port."""
    translated_nodes = sorted({failure.dst for failure in failures if classifier.get_translated_addresses(failure.dst)})
    if translated_nodes:
        observations = [
            f"{classifier.get_node(index).name} has {classifier.get_address(index)}, but its connections arrive from "
            f"{' or '.join(classifier.get_translated_addresses(index)[:_MAX_EXAMPLES])}."
            for index in translated_nodes[:_MAX_EXAMPLES]
        ]
        return [*observations, "That is NAT, and NCCL and Gloo advertise only the untranslated address.", *NAT_FIX]

    connections = classifier.store_connections
    failed_nodes = {index for failure in failures for index in (failure.src, failure.dst)}
    return [
        describe_forwarding(connections, sorted(filter(connections.was_forwarded, failed_nodes))),
        "NCCL and Gloo advertise the private addresses behind the NAT, which cannot reach each other.",
        *NAT_FIX,
        format_explain_hint(Code.NETWORK_NAT),
    ]


def _explain_firewall(classifier: FailureClassifier, failures_by_cause: FailuresByCause) -> list[str]:
    """Return the advice for the "firewall" and "one-way" failures, with the rules that open the ports."""
    proven_failures = [*failures_by_cause.get("firewall", ()), *failures_by_cause.get("one-way", ())]
    # A proven firewall also explains blocked connections between other nodes that are on this network.
    similar_failures = [
        failure
        for failure in failures_by_cause.get("unreachable", ())
        if failure.outcome in BLOCKED_OUTCOMES
        and classifier.reaches_master_port(failure.src)
        and classifier.reaches_master_port(failure.dst)
    ]
    blocked_nodes = sorted({failure.dst for failure in (*proven_failures, *similar_failures)})
    if "firewall" in failures_by_cause:
        explanation = "A firewall allows the master port, but NCCL and Gloo listen on ephemeral ports."
    else:
        node_names = format_list(classifier.get_node(index).name for index in blocked_nodes)
        explanation = f"Outbound connections from {node_names} work, but a firewall blocks inbound connections."
    if _are_all_pods(classifier):
        return [explanation, *format_network_policy_fix(classifier.results.nodes, classifier.results.master_port)]
    lines = [explanation, *fix_commands.format_inbound_firewall_fix(classifier, blocked_nodes)]

    # If only one node's connections fail, the probes cannot tell its outbound filter from its peers' inbound filters.
    src, dst = proven_failures[0].src, proven_failures[0].dst
    if all(failure.src == src for failure in proven_failures) and classifier.has_connected(dst, src):
        lines += fix_commands.format_outbound_firewall_fix(classifier, src, blocked_nodes)
    return lines


def _explain_mtu_black_hole(classifier: FailureClassifier, failure: ConnectFailure) -> list[str]:
    interface_mtus = format_list(
        f"{classifier.network.endpoints[index].interface.mtu} on {classifier.get_node(index).name}"
        for index in (failure.src, failure.dst)
    )
    path_mtu = f"only {classifier.check.path_mtu} bytes" if classifier.check.path_mtu else "lower"
    return [
        f"That is an MTU black hole: the MTU is {interface_mtus}, but the path MTU is {path_mtu}.",
        *fix_commands.format_mtu_fix(classifier),
    ]
