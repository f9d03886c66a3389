"""Diagnoses of the RDMA probes: what was observed, what it means, and a fix."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping

from netpick.diagnostics.codes import Code
from netpick.model import Diagnosis, Node
from netpick.model.rdma import RdmaEndpoint, RdmaOutcome
from netpick.model.text import format_list, format_throughput, format_value_groups
from netpick.selection.rdma import rules
from netpick.selection.rdma.topology import EndpointPair, PortSelection, RdmaTopology

MAX_LISTED_NAMES = 8
_MAX_LISTED_LINKS = 3
_OUTCOME_DESCRIPTIONS: dict[RdmaOutcome, str] = {
    "passed": "works",
    "no-gid": "the GID is empty",
    "mismatch": "the two ports are incompatible",
    "unresolved": "the peer's address does not resolve",
    "silent": "writes are never acknowledged",
    "big-frames": "small writes pass, and MTU-sized packets are dropped",
    "not-checked": "not checked",
}
_MIXED_NODES_CAUSE = "only some nodes have RDMA"
_MIXED_NODES_FIX = "NCCL cannot mix RDMA and TCP. Repair or exclude the nodes that differ"

type _VariablesByNode = Mapping[int, Mapping[str, str]]


def make_diagnosis(nodes: Iterable[Node], code: Code, headline: str, *lines: str) -> Diagnosis:
    """Return a diagnosis about `nodes`. Their names replace `{nodes}` in `headline`."""
    names = tuple(dict.fromkeys(node.name for node in nodes))
    return Diagnosis(code, headline.replace("{nodes}", format_list(names, MAX_LISTED_NAMES)), lines, names, "RDMA")


def format_outcome(outcome: RdmaOutcome, detail: str) -> str:
    description = _OUTCOME_DESCRIPTIONS[outcome]
    return f"{description} ({detail})" if detail else description


def list_nodes_without_rdma(topology: RdmaTopology) -> list[Node]:
    return [node for index, node in enumerate(topology.nodes) if index not in topology.ports]


def list_probe_errors(topology: RdmaTopology) -> list[tuple[Node, str]]:
    """Return the nodes on which the probe itself failed, each with the error."""
    errors = [
        (node, error)
        for node in topology.nodes
        if (error := node.rdma.inventory.probe_error or topology.results.rdma.error)
    ]
    for (endpoint, peer), probe in topology.probes.items():
        if endpoint == peer and not topology.is_probe_reliable(endpoint):
            detail = probe.detail or _OUTCOME_DESCRIPTIONS[probe.outcome]
            errors.append((topology.nodes[endpoint.node], f"the probe fails from {endpoint.port} to itself ({detail})"))
    return errors


def diagnose_probe_failure(topology: RdmaTopology) -> Diagnosis:
    """Report that links did not pass, and that the probe may be the cause."""
    errors = list_probe_errors(topology)
    nodes = [node for node, _ in errors] or _find_faulty_nodes(topology, topology.list_unpassed(topology.links))
    lines = format_value_groups((node.name, error) for node, error in errors) or _format_failed_links(topology)
    meaning = "This does not indicate a fault in the fabric, so NCCL's adapters are unchanged."
    return make_diagnosis(nodes, Code.RDMA_NOT_CHECKED, "RDMA was not checked.", *lines, meaning)


def describe_retry_wait(topology: RdmaTopology, timeout_s: float) -> Diagnosis:
    """Announce that the broken links are retried for `timeout_s`."""
    nodes, cause = _locate_failure(topology)
    action = f"Retrying for about {timeout_s:.0f} s, as NCCL would, before any variable is changed."
    return make_diagnosis(nodes, Code.RDMA_WAITING, f"{cause}.", *_format_failed_links(topology), action)


def diagnose_uncertain_failure(topology: RdmaTopology, reason: str) -> Diagnosis:
    """Report broken links that are not repaired, because for `reason` the job may not fail."""
    nodes, cause = _locate_failure(topology)
    action = f"No adapter was excluded, because {reason}."
    fix = _choose_fix(topology, f"If the job fails, check the cables, or list the working adapters in {rules.HCA}.")
    return make_diagnosis(nodes, Code.RDMA_CABLING, f"{cause}.", *_format_failed_links(topology), action, fix)


def diagnose_faulty_nodes(topology: RdmaTopology) -> Diagnosis:
    """Report that RDMA works between some nodes, and that no setting repairs the others."""
    nodes, cause = _locate_failure(topology)
    if isolated_indexes := topology.list_isolated_nodes():
        nodes = [topology.nodes[index] for index in isolated_indexes]
        cause = "RDMA works, except on {nodes}"
    meaning = "NCCL will probably fail or hang."
    fix = _choose_fix(topology, "Repair those nodes, or run the job without them.")
    return make_diagnosis(nodes, Code.RDMA_NODES, f"{cause}.", *_format_failed_links(topology), meaning, fix)


def diagnose_mixed_nodes(topology: RdmaTopology) -> Diagnosis:
    """Report that only some nodes have RDMA, and that the job is not moved to TCP."""
    advice = f"{_MIXED_NODES_FIX}, or set NCCL_NET=Socket on all nodes."
    if topology.unpredictable_reason:
        advice = f"Nothing was changed, because {topology.unpredictable_reason}."
    nodes, lines = list_nodes_without_rdma(topology), _format_rdma_presence(topology)
    return make_diagnosis(nodes, Code.NODES_RDMA_MIXED, f"{_MIXED_NODES_CAUSE}.", *lines, advice)


def diagnose_no_connectivity(topology: RdmaTopology, is_rdma_required: bool) -> Diagnosis:
    """Report that RDMA connects no two nodes. Unless `is_rdma_required`, the job was moved to TCP."""
    if nodes := list_nodes_without_rdma(topology):
        code, cause, lines = Code.NODES_RDMA_MIXED, _MIXED_NODES_CAUSE, _format_rdma_presence(topology)
        fix = _choose_fix(topology, f"{_MIXED_NODES_FIX}.")
    else:
        nodes = list(topology.nodes)
        code, cause, lines = Code.RDMA_SOCKETS, "RDMA DOES NOT WORK", _format_failed_links(topology)
        fix = _choose_fix(topology, _choose_fabric_fix(topology))
    if is_rdma_required:
        headline = f"{cause}, and {rules.NET} does not allow TCP."
        workaround = f"To run over TCP, which is much slower, unset {rules.NET}."
        return make_diagnosis(nodes, Code.RDMA_DEMANDED, headline, *lines, fix, workaround)
    action = "NCCL_NET=Socket and NCCL_NET_PLUGIN=none are set, because the job would otherwise fail."
    return make_diagnosis(nodes, code, f"{cause}, so NCCL will use TCP, which is much slower.", *lines, action, fix)


def describe_changes(
    topology: RdmaTopology, selection: PortSelection, variables: _VariablesByNode
) -> Iterator[Diagnosis]:
    """Yield a warning for each RDMA variable that is set in `variables` to make the job use `selection`."""
    if changed_indexes := [index for index in selection if rules.GID_INDEX in variables[index]]:
        yield _describe_gid_change(topology, changed_indexes, variables)
    if any(rules.HCA in node_variables for node_variables in variables.values()):
        yield _describe_hca_change(topology, selection, variables)


def diagnose_slow_links(topology: RdmaTopology, selection: PortSelection) -> Diagnosis | None:
    """Return a fault if a link of `selection` is slower than `min_gbit`. A broken link counts as 0 Gbit/s."""
    min_gbit = topology.results.min_gbit
    certain_links = topology.list_ring_links(topology.select_certainly_used(selection))
    slow_links = dict.fromkeys(filter(topology.is_broken, certain_links), 0.0)
    for sample in topology.results.rdma.throughputs:
        if sample.gbit and sample.gbit < min_gbit:
            slow_links[sample.src, sample.dst] = sample.gbit
    if not slow_links:
        return None
    lines = [
        f"{_format_endpoint(topology, src)} -> {_format_endpoint(topology, dst)}: {format_throughput(gbit)}."
        for (src, dst), gbit in list(slow_links.items())[:_MAX_LISTED_LINKS]
    ]
    headline = f"RDMA on {{nodes}} is slower than min_gbit, which requires {format_throughput(min_gbit)} per adapter."
    fix = "Each link was retested. Check those adapters and cables, or run the job without those nodes."
    return make_diagnosis(_find_faulty_nodes(topology, slow_links), Code.NETWORK_TOO_SLOW, headline, *lines, fix)


def diagnose_unmeasured_throughput(topology: RdmaTopology) -> Iterator[Diagnosis]:
    """Yield a warning if `min_gbit` could not be checked on some link, or on any."""
    throughputs = topology.results.rdma.throughputs
    unmeasured_links = [(sample.src, sample.dst) for sample in throughputs if not sample.gbit]
    if unmeasured_links or not throughputs:
        nodes = _find_faulty_nodes(topology, unmeasured_links) or topology.nodes
        headline = "min_gbit was not checked on {nodes}: the throughput of NCCL's data path could not be measured."
        yield make_diagnosis(nodes, Code.RDMA_NOT_CHECKED, headline)


def _describe_gid_change(topology: RdmaTopology, node_indexes: list[int], variables: _VariablesByNode) -> Diagnosis:
    empty_gid_lines = format_value_groups(
        (_format_endpoint(topology, endpoint), f"GID {endpoint.gid_index} is empty")
        for index in node_indexes
        for endpoint in topology.default_selection[index]
        if topology.has_empty_gid(endpoint)
    )
    return make_diagnosis(
        (topology.nodes[index] for index in node_indexes),
        Code.RDMA_GID,
        "the GID that NCCL would use does not work on {nodes}, and was replaced.",
        *(empty_gid_lines or _format_failed_links(topology)),
        *_format_assignments(topology, variables, rules.GID_INDEX),
        f"Remove or correct {rules.GID_INDEX}. NCCL 2.21.5 and later select each port's GID automatically.",
    )


def _describe_hca_change(topology: RdmaTopology, selection: PortSelection, variables: _VariablesByNode) -> Diagnosis:
    nodes, cause = _locate_failure(topology)
    remaining_count = min(map(len, selection.values()))
    baseline_count = max(map(len, topology.baseline.values()))
    return make_diagnosis(
        nodes,
        Code.RDMA_ADAPTER,
        f"{cause}, so NCCL will use {remaining_count} of {baseline_count} adapters on every node.",
        *_format_failed_links(topology),
        *_format_assignments(topology, variables, rules.HCA),
        _choose_fix(topology, f"Check the cables and addresses, or set {rules.HCA} yourself to skip the retries."),
    )


def _locate_failure(topology: RdmaTopology) -> tuple[list[Node], str]:
    """Return the nodes that cause the broken links, and a headline that contains `{nodes}`."""
    broken_links = topology.list_broken_links()
    endpoints = [endpoint for link in broken_links for endpoint in link]
    max_port_count = max(map(len, topology.baseline.values()))
    if lacking := [endpoint for endpoint in endpoints if len(topology.baseline[endpoint.node]) < max_port_count]:
        nodes = [topology.nodes[endpoint.node] for endpoint in lacking]
        return nodes, "NCCL has fewer RDMA ports on {nodes} than on other nodes"
    if isolated := [endpoint for endpoint in endpoints if not topology.reaches_peer(endpoint)]:
        nodes = [topology.nodes[endpoint.node] for endpoint in isolated]
        port_names = format_list(endpoint.port for endpoint in isolated)
        return nodes, f"RDMA reaches no peer through {port_names} on {{nodes}}"
    return _find_faulty_nodes(topology, broken_links), "RDMA fails between some adapters of {nodes}"


def _find_faulty_nodes(topology: RdmaTopology, links: Collection[EndpointPair]) -> list[Node]:
    """For each of the failed `links`, return the node of the endpoint that is on more of them, or both in a tie."""
    failure_counts = Counter(endpoint for link in links for endpoint in link)
    faulty_indexes: set[int] = set()
    for link in links:
        max_count = max(failure_counts[endpoint] for endpoint in link)
        faulty_indexes.update(endpoint.node for endpoint in link if failure_counts[endpoint] == max_count)
    return [topology.nodes[index] for index in topology.ports if index in faulty_indexes]


def _choose_fix(topology: RdmaTopology, default_fix: str) -> str:
    """Return a specific fix if the failures show an MTU or subnet problem, and otherwise `default_fix`."""
    if {topology.probes[link].outcome for link in topology.list_broken_links()} == {"big-frames"}:
        return "A switch on the path has a smaller MTU than the adapters. Raise the switch's MTU, or lower theirs."
    if _would_subnet_routing_work(topology):
        return f"The ports that share a subnet work. Set {rules.SUBNET_AWARE}=1, so that NCCL pairs those."
    return default_fix


def _would_subnet_routing_work(topology: RdmaTopology) -> bool:
    """Return whether subnet-aware routing is available but off, and all links that it would use have passed."""
    if not all(rules.supports_subnet_routing(node) and not rules.uses_subnet_routing(node) for node in topology.nodes):
        return False
    links_per_pair = (
        topology.pair_by_subnet(topology.baseline[a], topology.baseline[b]) for a, b in topology.neighbors
    )
    return bool(topology.neighbors) and all(links and not topology.list_unpassed(links) for links in links_per_pair)


def _choose_fabric_fix(topology: RdmaTopology) -> str:
    """Return the fix for a fabric in which no link works."""
    ports = [topology.get_port(endpoint) for link in topology.links for endpoint in link]
    if not any(port.is_roce for port in ports):
        return "Check that the nodes share a fabric, and the partition that NCCL is configured to use."
    if not any(port.gids for port in ports):
        return "The adapters have no GID. A container also needs their network interfaces, as with --network host."
    return "Check the cables, the adapters' addresses, and that switches and firewalls allow RoCE (UDP port 4791)."


def _format_failed_links(topology: RdmaTopology) -> list[str]:
    """Return a line for each of the first few failed links of the baseline ring."""
    probes = [topology.probes[link] for link in topology.list_unpassed(topology.links) if link in topology.probes]
    lines = []
    for probe in probes[:_MAX_LISTED_LINKS]:
        link_text = f"{_format_endpoint(topology, probe.a)} <-> {_format_endpoint(topology, probe.b)}"
        lines.append(f"{link_text}: {format_outcome(probe.outcome, probe.detail)}.")
    if len(probes) > _MAX_LISTED_LINKS:
        lines[-1] += f" In total, {len(probes)} pairs failed."
    return lines


def _format_rdma_presence(topology: RdmaTopology) -> list[str]:
    return format_value_groups(
        (node.name, "RDMA" if index in topology.ports else "no RDMA") for index, node in enumerate(topology.nodes)
    )


def _format_assignments(topology: RdmaTopology, variables: _VariablesByNode, name: str) -> list[str]:
    """Return a line for each value that the variable `name` has in `variables`."""
    return format_value_groups(
        (topology.nodes[index].name, f"{name}={node_variables[name]}")
        for index, node_variables in variables.items()
        if name in node_variables
    )


def _format_endpoint(topology: RdmaTopology, endpoint: RdmaEndpoint) -> str:
    return f"{topology.nodes[endpoint.node].name} {endpoint.port}"
