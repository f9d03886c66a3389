"""The leader's side of the RDMA check. A healthy fabric takes one round, and later rounds isolate a failure."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from netpick.model import Node, ProbeResults
from netpick.model.rdma import RdmaProbe, RdmaProbeResults, RdmaThroughput
from netpick.model.schedule import split_into_rounds
from netpick.output import log
from netpick.rdma import prober
from netpick.rdma.probe_round import ProbeRound
from netpick.rendezvous import LeaderSession
from netpick.selection.rdma import assessment, diagnoses, repairs, rules
from netpick.selection.rdma.topology import EndpointPair, RdmaTopology, make_pair

# NCCL can be configured to retry for hours. Above this limit, netpick warns without that wait and changes nothing.
_MAX_RETRY_TIMEOUT_S = 300.0
_SLOW_LINK_RETEST_COUNT = 2


def collect_probe_results(session: LeaderSession, results: ProbeResults, full_check: bool) -> ProbeResults:
    """Probe the links that the job would use, and return `results` with the outcomes and the ports' GIDs.

    With `full_check`, the auxiliary ports are probed too.
    """
    nodes = _start_probers(session, results.nodes)
    results = replace(results, nodes=nodes, rdma=RdmaProbeResults(started=True, full_check=full_check))
    topology = RdmaTopology(results)
    probe_links(session, topology, topology.links)
    if failed_links := topology.list_unpassed(topology.links):
        self_tests = topology.make_self_tests(itertools.chain.from_iterable(failed_links))
        probe_links(session, topology, self_tests)
        _probe_alternative_links(session, topology)
        _retry_broken_links(session, topology)
    if full_check:
        _probe_auxiliary_ports(session, topology)
    throughputs = _measure_job_links(session, topology) if results.min_gbit and results.backend == "nccl" else ()
    return replace(results, rdma=replace(results.rdma, probes=tuple(topology.probes.values()), throughputs=throughputs))


def probe_links(
    session: LeaderSession,
    topology: RdmaTopology,
    links: Iterable[EndpointPair],
    timeout_s: float = prober.SHORT_TIMEOUT_S,
) -> None:
    """Probe the `links` that have not passed yet, with `timeout_s` per step, and record the outcomes in `topology`."""
    pending_links = (
        link
        for link in topology.list_unpassed(links)
        if not any(topology.nodes[endpoint.node].rdma.inventory.probe_error for endpoint in link)
    )
    max_per_node = prober.MAX_ENDPOINTS - 1  # a self-test adds two endpoints to one node
    for batch in split_into_rounds(pending_links, lambda endpoint: endpoint.node, max_per_node):
        probe_round = ProbeRound(session, topology, batch, timeout_s, for_throughput=False)
        probe_round.test_connectivity()
        log.debug("RDMA probe: %d of %d links failed, timeout_s=%s", len(probe_round.failures), len(batch), timeout_s)
        link_results = ((link, probe_round.failures.get(link, prober.EndpointResult())) for link in batch)
        topology.record_probes(RdmaProbe(*link, result.outcome, result.detail) for link, result in link_results)


def measure_throughput(
    session: LeaderSession, topology: RdmaTopology, links: Sequence[EndpointPair]
) -> Iterator[RdmaThroughput]:
    """Measure writes over all `links` at once, first in one direction and then in the other."""
    probe_round = ProbeRound(session, topology, links, prober.LONG_TIMEOUT_S, for_throughput=True)
    probe_round.test_connectivity()
    for side in (0, 1):
        step_results = probe_round.run_step("measure_throughput", sides=(side,))
        for link in links:
            result = step_results.get((link, side))
            yield RdmaThroughput(link[side], link[1 - side], result.gbit if result else None)


def _start_probers(session: LeaderSession, nodes: Sequence[Node]) -> tuple[Node, ...]:
    """Start the prober on each of `nodes` that has usable ports, and return `nodes` with the updated inventories."""
    inventories = {
        index: node.rdma.inventory
        for index, node in enumerate(nodes)
        if rules.list_usable_ports(node) and not node.rdma.inventory.probe_error
    }
    replies = session.send_requests(prober.START, inventories, prober.WORKER_TIMEOUT_S)
    return tuple(
        replace(node, rdma=replace(node.rdma, inventory=replies[index])) if index in replies else node
        for index, node in enumerate(nodes)
    )


def _probe_alternative_links(session: LeaderSession, topology: RdmaTopology) -> None:
    """Probe the links outside the baseline ring that locate a failure, or that a repair would use."""
    alternatives = list(itertools.chain.from_iterable(topology.list_alternative_links()))
    self_tests = topology.make_self_tests(itertools.chain.from_iterable(alternatives))
    probe_links(session, topology, [*self_tests, *alternatives])

    # A healthy node between two faulty ones has reached no peer yet, so pair each isolated node with a connected one.
    isolated_indexes = topology.list_isolated_nodes()
    connected = [endpoints for index, endpoints in topology.baseline.items() if index not in isolated_indexes]
    links: set[EndpointPair] = set()
    for index, peer_endpoints in zip(isolated_indexes, itertools.cycle(connected), strict=False):
        links.update(topology.pair_endpoints(topology.baseline[index], peer_endpoints))
    if repairs.is_failure_certain(topology):
        for candidate in repairs.generate_repair_candidates(topology):
            links.update(topology.list_ring_links(candidate))
    probe_links(session, topology, sorted(links.difference(topology.links, alternatives)))


def _retry_broken_links(session: LeaderSession, topology: RdmaTopology) -> None:
    """Retry the broken links: for a few seconds before a warning, and for as long as NCCL would before a change."""
    timeout_s = _get_nccl_retry_timeout_s(topology)
    if not 0 < timeout_s <= _MAX_RETRY_TIMEOUT_S or not assessment.predict_assessment(topology).state.changes_links:
        probe_links(session, topology, topology.list_retryable_links(), prober.LONG_TIMEOUT_S)
        return
    session.broadcast_warning(diagnoses.describe_retry_wait(topology, timeout_s))
    for _ in range(math.ceil(timeout_s / prober.LONG_TIMEOUT_S)):
        probe_links(session, topology, topology.list_retryable_links(), prober.LONG_TIMEOUT_S)
    _probe_alternative_links(session, topology)  # these too may have failed only because of an outage
    probe_links(session, topology, topology.list_retryable_links())
    topology.record_probes(
        [replace(topology.probes[link], outlasted_nccl_timeout=True) for link in topology.list_retryable_links()]
    )


def _get_nccl_retry_timeout_s(topology: RdmaTopology) -> float:
    """Return the longest time for which NCCL would retry a broken link, or 0 if no link is retryable."""
    timeouts_s = (
        rules.get_retry_timeout_s(topology.nodes[endpoint.node], topology.probes[link].outcome == "unresolved")
        for link in topology.list_retryable_links()
        for endpoint in link
    )
    return max(timeouts_s, default=0)


def _probe_auxiliary_ports(session: LeaderSession, topology: RdmaTopology) -> None:
    """Probe each auxiliary port against the next node's port of that name, then self-test those that never passed."""
    all_endpoints = {index: topology.make_endpoints(index, ports.values()) for index, ports in topology.ports.items()}
    auxiliary = {
        index: [endpoint for endpoint in endpoints if endpoint not in topology.default_selection[index]]
        for index, endpoints in all_endpoints.items()
    }
    links = (
        make_pair(local, remote)
        for a, b in topology.neighbors
        for local, remote in itertools.product(auxiliary[a], auxiliary[b])
        if local.port == remote.port
    )
    probe_links(session, topology, links)
    untested = itertools.filterfalse(topology.is_probe_reliable, itertools.chain.from_iterable(all_endpoints.values()))
    probe_links(session, topology, topology.make_self_tests(untested))


def _measure_job_links(session: LeaderSession, topology: RdmaTopology) -> tuple[RdmaThroughput, ...]:
    """Return the best sample for each direction of the links that the job will use.

    A link that is below `min_gbit` is measured again while its nodes have no other traffic.
    """
    job_links = topology.list_ring_links(assessment.assess_fabric(topology).selection)
    batches = split_into_rounds(filter(topology.has_passed, job_links))
    best_samples: dict[EndpointPair, RdmaThroughput] = {}
    for _ in range(1 + _SLOW_LINK_RETEST_COUNT):
        samples = list(best_samples.values())
        for batch in batches:
            samples += measure_throughput(session, topology, batch)
        samples.sort(key=lambda sample: sample.gbit or 0)
        best_samples = {(sample.src, sample.dst): sample for sample in samples}  # the last one is the fastest
        slow_links = [
            make_pair(sample.src, sample.dst)
            for sample in best_samples.values()
            if (sample.gbit or 0) < topology.results.min_gbit
        ]
        batches = split_into_rounds(slow_links, lambda endpoint: endpoint.node)
    return tuple(best_samples.values())
