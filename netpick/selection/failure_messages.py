"""Builds the report for one network that failed its connectivity check.

This module selects the cause to report and formats the observation. `failure_advice` adds the explanation and the fix.
"""

from collections import Counter

from msgspec import Struct

from netpick.diagnostics.codes import Code
from netpick.model import ConnectFailure, ConnectivityCheck, ConnectOutcome, Network, ProbeResults, group_by
from netpick.model.text import format_list
from netpick.selection import failure_advice
from netpick.selection.failure_causes import (
    CAUSES_BY_PRIORITY,
    FailureCause,
    FailureClassifier,
    StoreConnections,
    joined_through_nat,
)

OUTCOME_TEMPLATES: dict[ConnectOutcome, str] = {
    "dropped": "port {port} times out (packets dropped)",
    "refused": "connection to port {port} is refused",
    "rejected": "port {port} is reported unreachable",
    "no-route": "no route to host",
    "stranger": "an unexpected peer responds on port {port}",
    "silent": "port {port} accepts connections but does not respond",
    "big-frames": "small packets pass, but MTU-sized frames are dropped",
}
_CODE_BY_CAUSE: dict[FailureCause, Code] = {cause: Code(f"network-{cause}") for cause in CAUSES_BY_PRIORITY}


class NetworkFailure(Struct, frozen=True):
    """Why one network cannot carry the job.

    Attributes:
        code: The diagnosis code.
        summary: The cause in a few words, for a table row or the summary line.
        observation: One line with a failed connection, its addresses and its result.
        advice: The lines that explain the observation and give the fix.
        suspect_nodes: The indices of the nodes that the user should inspect.
    """

    code: Code
    summary: str
    observation: str
    advice: tuple[str, ...]
    suspect_nodes: tuple[int, ...]


def describe_network_failure(
    results: ProbeResults, network: Network, check: ConnectivityCheck | None
) -> NetworkFailure:
    """Describe why `network` failed. `check` is None if a duplicate address ruled it out without probing."""
    if check is None or not any(failure.is_required for failure in check.failures):
        return _describe_duplicate_address(results, network)
    classifier = FailureClassifier(results, network, check)
    failures_by_cause = group_by(check.failures, classifier.classify_failure)
    cause = _select_cause(failures_by_cause)

    failed_pairs = {frozenset((failure.src, failure.dst)) for failure in check.failures}
    common_node = _find_common_node(failed_pairs, len(results.nodes))
    example = min(failures_by_cause[cause], key=lambda failure: (not failure.is_required, failure.dst != common_node))
    observation = _format_observation(classifier, example, cause)
    if common_node is not None:
        observation += f" Every failure involves {results.nodes[common_node].name}."
    elif len(failed_pairs) > 1:
        observation += f" At least {len(failed_pairs)} node pairs fail."

    suspect_nodes = tuple(dict.fromkeys((example.src, example.dst))) if common_node is None else (common_node,)
    if cause == "unreachable":
        advice = failure_advice.explain_unreachable(classifier, example, suspect_nodes)
    else:
        advice = failure_advice.explain_proven_causes(classifier, failures_by_cause)
    summary = _format_summary(classifier, example, cause, common_node)
    return NetworkFailure(_CODE_BY_CAUSE[cause], summary, observation, tuple(advice), suspect_nodes)


def _select_cause(failures_by_cause: failure_advice.FailuresByCause) -> FailureCause:
    """Return the highest-priority cause that affects a connection which the backend requires."""
    required_causes = failure_advice.get_required_causes(failures_by_cause)
    cause = min(required_causes, key=CAUSES_BY_PRIORITY.index)
    if cause == "one-way" and "firewall" in failures_by_cause:
        return "firewall"  # both nodes filter, so the code must not depend on the direction in which Gloo connects
    return cause


def _describe_duplicate_address(results: ProbeResults, network: Network) -> NetworkFailure:
    """Describe a `network` on which several nodes have the same address, possibly behind separate NAT routers."""
    node_indices = network.duplicate_address_nodes or (0,)
    address = network.endpoints[node_indices[0]].address
    node_names = format_list(results.nodes[index].name for index in node_indices)
    summary = f"duplicate address {address}"
    observation = f"{node_names} have the same address, {address}."

    connections = StoreConnections(results)
    if forwarded_nodes := [index for index in node_indices if joined_through_nat(connections, network, index)]:
        nat_advice = (
            failure_advice.describe_forwarding(connections, forwarded_nodes),
            "The nodes are on separate private networks, and NCCL and Gloo advertise private addresses.",
            *failure_advice.NAT_FIX,
        )
        return NetworkFailure(Code.NETWORK_NAT, summary, observation, nat_advice, node_indices)
    advice = (
        f"A node that connects to {address} reaches itself instead of its peer.",
        "Give each node a unique address. Run containers on the host's network (docker run --network host).",
    )
    return NetworkFailure(Code.NETWORK_DUPLICATE, summary, observation, advice, node_indices)


def _find_common_node(failed_pairs: set[frozenset[int]], node_count: int) -> int | None:
    """Return the index of the node that is in all `failed_pairs`, if there is one and several pairs failed."""
    if node_count <= 2 or len(failed_pairs) <= 1:
        return None
    node_index, pair_count = Counter(index for pair in failed_pairs for index in pair).most_common(1)[0]
    return node_index if pair_count == len(failed_pairs) else None


def _format_summary(
    classifier: FailureClassifier, failure: ConnectFailure, cause: FailureCause, common_node: int | None
) -> str:
    if cause == "unreachable" and common_node is not None:
        return f"{classifier.get_node(common_node).name} is unreachable"
    src_name = classifier.get_node(failure.src).name
    dst_name = classifier.get_node(failure.dst).name
    summaries: dict[FailureCause, str] = {
        "nat": f"{dst_name} is behind NAT",
        "secondary-address": "only a secondary address works",
        "firewall": f"a firewall on {dst_name}",
        "one-way": f"{src_name} cannot connect to {dst_name}",
        "mtu": "drops MTU-sized frames",
        "unreachable": f"{src_name} cannot reach {'itself' if failure.src == failure.dst else dst_name}",
    }
    return summaries[cause]


def _format_observation(classifier: FailureClassifier, failure: ConnectFailure, cause: FailureCause) -> str:
    """Format `failure` as "SOURCE -> DESTINATION: OUTCOME.", with any successful connection that contrasts with it."""
    outcome = OUTCOME_TEMPLATES[failure.outcome].format(port=classifier.get_node(failure.dst).tcp.probe_port)
    if cause == "firewall":
        outcome = f"port {classifier.results.master_port} accepts connections, {outcome}"
    elif cause != "mtu" and classifier.has_connected(failure.dst, failure.src):
        outcome += ", but the reverse direction works"
    return f"{_format_endpoint(classifier, failure.src)} -> {_format_endpoint(classifier, failure.dst)}: {outcome}."


def _format_endpoint(classifier: FailureClassifier, node_index: int) -> str:
    """Format the node's name and address. Its interface is omitted if it equals the label that prefixes the line."""
    node_name = classifier.get_node(node_index).name
    endpoint = classifier.network.endpoints[node_index]
    if endpoint.name == classifier.network.label:
        return f"{node_name} ({endpoint.address})"
    return f"{node_name} ({endpoint.name}, {endpoint.address})"
