"""The RDMA part of `bench`: the connectivity and write throughput of each link between the nodes' adapters."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from netpick import rdma
from netpick.model import Diagnosis, ProbeResults, schedule
from netpick.model.rdma import RdmaLinkResult, RdmaProbe
from netpick.rdma import prober
from netpick.rdma.coordinator import measure_throughput, probe_links
from netpick.rendezvous import LeaderSession
from netpick.selection.rdma import node_diagnoses, rules
from netpick.selection.rdma.assessment import FabricState, RdmaAssessment, assess_fabric
from netpick.selection.rdma.topology import EndpointPair, PortSelection, RdmaTopology


class RdmaBenchResult(Struct, frozen=True):
    """What RDMA adds to a `BenchResult`."""

    links: tuple[RdmaLinkResult, ...] = ()
    findings: tuple[Diagnosis, ...] = ()
    notes: tuple[str, ...] = ()


def measure_links(session: LeaderSession, results: ProbeResults, peer_count: int | None) -> RdmaBenchResult:
    """Measure the RDMA links between all pairs of nodes, or from each node to `peer_count` others."""
    topology = RdmaTopology(rdma.probe_fabric(session, results, full_check=True))
    assessment = assess_fabric(topology)
    findings = (*assessment.warnings, *node_diagnoses.diagnose_nodes(topology))
    if assessment.state is FabricState.PLUGIN:
        network = rules.get_plugin_network(results.nodes[0])
        note = f"These results are for TCP. NCCL sends its data over {network}, which was not measured."
        return RdmaBenchResult(findings=findings, notes=(note,))
    if len(topology.ports) < 2 or not topology.probes:
        return RdmaBenchResult(findings=findings)

    node_endpoints = list(_select_endpoints(topology, assessment).values())
    rounds = schedule.build_round_robin_rounds(len(node_endpoints), peer_count)
    link_results: list[RdmaLinkResult] = []
    for node_pairs in rounds[::2]:  # each odd round repeats the previous one in the opposite direction
        links = [link for a, b in node_pairs for link in topology.pair_endpoints(node_endpoints[a], node_endpoints[b])]
        link_results += _measure_round(session, topology, links)
    link_results.sort(key=lambda link: (link.src, link.dst))
    return RdmaBenchResult(tuple(link_results), findings, tuple(_generate_notes(link_results, assessment)))


def _select_endpoints(topology: RdmaTopology, assessment: RdmaAssessment) -> PortSelection:
    """Return all likely ports, even those that a job would exclude, with the GIDs that a job would use."""
    keeps_baseline_gids = all(
        set(endpoints) <= set(topology.baseline[index]) for index, endpoints in assessment.selection.items()
    )
    return topology.baseline if keeps_baseline_gids else topology.automatic_gid_selection


def _measure_round(
    session: LeaderSession, topology: RdmaTopology, links: Sequence[EndpointPair]
) -> Iterator[RdmaLinkResult]:
    """Probe and measure `links` at once, and yield a result for each direction."""
    probe_links(session, topology, [link for link in links if link not in topology.probes])
    # An adapter that reaches no peer has already been retried with the long timeout.
    retry_links = [link for link in links if topology.is_broken(link) and all(map(topology.reaches_peer, link))]
    probe_links(session, topology, retry_links, prober.LONG_TIMEOUT_S)
    samples = measure_throughput(session, topology, list(filter(topology.has_passed, links)))
    gbit_by_direction = {(sample.src, sample.dst): sample.gbit for sample in samples}
    for link in links:
        probe = topology.probes.get(link) or RdmaProbe(*link, "not-checked")
        outcome = probe.outcome if all(map(topology.is_probe_reliable, link)) else "not-checked"
        for src, dst in (link, link[::-1]):
            yield RdmaLinkResult(
                src=topology.nodes[src.node].rank,
                dst=topology.nodes[dst.node].rank,
                adapter=src.port,
                peer_adapter=dst.port,
                outcome=outcome,
                gbit_per_s=gbit_by_direction.get((src, dst)),
                detail=probe.detail,
            )


def _generate_notes(link_results: Sequence[RdmaLinkResult], assessment: RdmaAssessment) -> Iterator[str]:
    throughputs = [link.gbit_per_s for link in link_results if link.outcome == "passed"]
    if any(throughputs):
        yield "RDMA throughput is that of one queue pair, from host memory, while all adapters of a node write at once."
    if None in throughputs:
        yield "Some RDMA links were not measured: the probe could not lock 1 MiB of memory, or its writes timed out."
    if any(assessment.variables.values()):
        yield "bench sets no variables. The RDMA findings show what netpick would change for a job."
