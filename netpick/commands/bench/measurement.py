"""Measures the links in rounds of disjoint node pairs, retests the slow ones, and tests for loss and degraded paths.

A `Link` holds node indices, as the probes do. A `LinkResult` holds node ranks.
"""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from netpick.commands import device_findings, packet_loss
from netpick.commands.bench import findings, link_analysis, path_scan, threshold
from netpick.commands.bench.baseline import Baseline
from netpick.commands.bench.device_monitor import DeviceMonitor
from netpick.commands.bench.link_analysis import LinkPredicate
from netpick.commands.bench.workload import Workload
from netpick.commands.doctor import ring
from netpick.model import Diagnosis, Interface, schedule
from netpick.model.reports import BenchResult, LinkResult, Ring, get_typical_gbit
from netpick.model.schedule import Link
from netpick.model.text import format_count
from netpick.probe.coordinator import NetworkLink, ProbeCoordinator
from netpick.probe.requests import ThroughputParams
from netpick.rdma import bench as rdma_bench
from netpick.selection import failure_messages
from netpick.selection.candidates import PartialNetwork, find_partial_networks, list_expected_members

ProgressCallback = Callable[[int, int], None]  # called with the completed and the total number of rounds

_MAX_NODES_FOR_ALL_PAIRS = 16
_DEFAULT_PEER_COUNT = 4  # in a larger cluster
_LATENCY_TEST = ThroughputParams((), duration_s=0.1, ping_count=100)
# A sample may end once it is stable, but only well after TCP slow start and a traffic shaper's burst.
_MIN_SAMPLE_S, _MIN_SAMPLE_RTTS = 0.03, 25
_FULL_SAMPLE_S, _FULL_SAMPLE_RTTS = 0.2, 60
_ALL_AT_ONCE_S = 1.0  # opposite flows delay each other's acknowledgements, and need this long to converge
_FINAL_RETEST_S = 1.0  # for a link that is near min_gbit or has busy CPUs; it outlasts transient load
_MAX_CONFIRMED_FAILURES = 32  # more links that fail their retest add no information
_MAX_SLOW_LINK_RETESTS = 256
_RETEST_STEP = 1.01
_IN_USE_RATIO = 0.1  # of a link's capacity, taken by other traffic
_IN_USE_SAMPLE_RATIO = 0.25  # the same for an estimate made during a sample, which is less exact


class LinkBenchmark:
    """Runs the tests on the leader. It keeps every result so far, so that an aborted run has a partial result."""

    def __init__(
        self, coordinator: ProbeCoordinator, workload: Workload, progress: ProgressCallback, baseline: Baseline | None
    ) -> None:
        self._coordinator = coordinator
        self._workload = workload
        self._progress = progress
        self._nodes = coordinator.results.nodes
        self._index_by_rank = {node.rank: index for index, node in enumerate(self._nodes)}
        self._baseline = baseline
        self._networks = find_partial_networks(self._nodes)
        interface_names = {endpoint.name for network in self._networks for endpoint in network.network.endpoints}
        self._monitor = DeviceMonitor(coordinator.session, [node.rank for node in self._nodes], interface_names)
        self._link_results: dict[PartialNetwork, dict[Link, LinkResult]] = {}
        self._rounds: dict[PartialNetwork, list[list[Link]]] = {}
        self._in_use: dict[PartialNetwork, dict[Link, LinkResult]] = {network: {} for network in self._networks}
        self._all_at_once_results: list[LinkResult] = []
        self._all_at_once_findings: list[Diagnosis] = []
        self._rdma_result = rdma_bench.RdmaBenchResult()
        self._capacity_gbit: dict[tuple[PartialNetwork, int], float] = {}  # of the busy interfaces, by node index
        self._is_cpu_starved = False  # during the latest sample
        self._ring: Ring | None = None
        self._notes: list[str] = []

    def run(self) -> None:
        """Measure the TCP links, the RDMA links, the ring, and if requested all nodes at once."""
        peer_count = self._choose_peer_count()
        self._monitor.observe_initial_traffic()
        self._measure_pairs(peer_count)
        if any(_has_other_traffic(link) for results in self._link_results.values() for link in results.values()):
            self._exclude_links_in_use()
        for network in self._link_results:
            self._retest_network(network)
        self._measure_loss()
        self._scan_paths()
        if any(self._list_suspect_links(network) for network in self._link_results):
            self._exclude_links_in_use(is_final=True)
        self._measure_rdma(peer_count)
        healthy_ranks = self._list_healthy_ranks()
        if self._link_results and not self._rdma_result.links:  # with RDMA, a job's ring does not use TCP
            self._measure_ring(healthy_ranks)
        if self._workload.all_at_once:
            for network in self._link_results:
                self._measure_all_at_once(network, ring.find_better_order(self._ring) or healthy_ranks)
        self._monitor.read_final_counters()

    def build_result(self) -> BenchResult:
        """Return the measurements so far, with their findings but without the threshold check."""
        node_names = self._coordinator.results.node_names
        all_links: list[LinkResult] = []
        link_findings: list[Diagnosis] = []
        in_use_links: list[LinkResult] = []
        for network, results in self._link_results.items():
            links = [replace(link, other_gbit_per_s=0.0) for link in _sort_links(results.values())]
            interfaces = self._get_interfaces_by_rank(network)
            nominal_mbit = {rank: interface.mbit for rank, interface in interfaces.items()}
            in_use = _sort_links(self._in_use[network].values())
            link_findings += findings.diagnose_network(node_names, network.label, links, nominal_mbit, in_use)
            speeds = device_findings.get_comparable_speeds(interfaces)
            link_findings += device_findings.diagnose_link_speeds(node_names, network.label, speeds)
            all_links += links
            in_use_links += in_use
        devices = self._monitor.list_activities()
        slowest_link = min(all_links, key=lambda link: link.gbit_per_s, default=None)
        return BenchResult(
            nodes=node_names,
            links=tuple(all_links),
            all_at_once=tuple(self._all_at_once_results),
            findings=(
                *link_findings,
                *device_findings.diagnose_error_counters(node_names, devices),
                *device_findings.diagnose_duplicate_addresses(self._coordinator.results, self._get_fastest_mbit()),
                *ring.diagnose_ring_order(self._ring, node_names),
                *self._all_at_once_findings,
                *self._rdma_result.findings,
            ),
            notes=(*self._notes, *self._rdma_result.notes),
            streams=self._workload.streams,
            slowest_gbit_per_s=slowest_link.gbit_per_s if slowest_link else 0.0,
            slowest_link=slowest_link,
            rdma=self._rdma_result.links,
            ring=self._ring,
            min_gbit=self._workload.min_gbit,
            in_use=tuple(in_use_links),
            devices=devices,
            interfaces=tuple(self._nodes[0].options.interface_patterns),
        )

    def _get_interfaces_by_rank(self, network: PartialNetwork) -> dict[int, Interface]:
        return {self._nodes[index].rank: network.network.endpoints[index].interface for index in network.member_indices}

    def _get_fastest_mbit(self) -> int:
        """Return the link speed of the fastest network that was found to connect some nodes, or 0 if it is unknown."""
        speeds = (
            min(device_findings.get_comparable_speeds(self._get_interfaces_by_rank(network)).values())
            for network in self._link_results
        )
        return max(speeds, default=0)

    def _choose_peer_count(self) -> int | None:
        """Return the number of peers for each node, or None for all. Adds a note if some pairs are skipped."""
        node_count = len(self._nodes)
        peer_count = self._workload.peers or (_DEFAULT_PEER_COUNT if node_count > _MAX_NODES_FOR_ALL_PAIRS else None)
        if peer_count and peer_count < node_count - 1:
            self._notes.append(
                f"Each node was measured against {peer_count} of its {node_count - 1} peers. "
                "--all-pairs measures every pair."
            )
        return peer_count

    def _measure_pairs(self, peer_count: int | None) -> None:
        networks = self._networks
        rounds = [
            (network, links) for network in networks for links in self._plan_rounds(network, networks, peer_count)
        ]
        for completed_count, (network, links) in enumerate(rounds):
            self._progress(completed_count, len(rounds))
            self._rounds.setdefault(network, []).append(links)
            if idle_links := [link for link in links if not self._exclude_if_in_use(network, link)]:
                self._measure_round(network, idle_links)
            for link in idle_links:
                self._exclude_if_in_use(network, link)
        self._progress(len(rounds), len(rounds))

    def _plan_rounds(
        self, network: PartialNetwork, all_networks: list[PartialNetwork], peer_count: int | None
    ) -> Iterator[list[Link]]:
        """Check connectivity on `network`, record its broken links, and yield the others in rounds."""
        members = list_expected_members(self._nodes, network, all_networks)
        rounds = [
            [Link(members[src], members[dst]) for src, dst in pairs]
            for pairs in schedule.build_round_robin_rounds(len(members), peer_count)
        ]
        links = [link for round_links in rounds for link in round_links]
        errors = self._find_broken_links(network, links)
        if len(errors) == len(links) and network.label not in self._nodes[0].options.interface_patterns:
            self._notes.append(f"{network.label} was skipped: no two nodes reach each other on it.")
            return
        self._link_results[network] = {
            link: replace(self._create_empty_result(network, link), broken=error) for link, error in errors.items()
        }
        for round_links in rounds:
            yield from schedule.split_by_cpu_capacity((link for link in round_links if link not in errors), self._nodes)

    def _find_broken_links(self, network: PartialNetwork, links: list[Link]) -> dict[Link, str]:
        """Return an error message for each of `links` that cannot connect on `network`."""
        attached_nodes = set(network.member_indices)
        errors = {link: "no interface on this network" for link in links if not attached_nodes.issuperset(link)}
        outcomes = self._coordinator.find_failed_links(network.network, [link for link in links if link not in errors])
        for link, outcome in outcomes.items():
            errors[link] = failure_messages.OUTCOME_TEMPLATES[outcome].format(port=self._nodes[link.dst].tcp.probe_port)
        return errors

    def _create_empty_result(self, network: PartialNetwork, link: Link) -> LinkResult:
        return LinkResult(
            src=self._nodes[link.src].rank,
            dst=self._nodes[link.dst].rank,
            interface=network.network.endpoints[link.src].name,
            gbit_per_s=0.0,
            network=network.label,
        )

    def _measure_round(self, network: PartialNetwork, links: list[Link]) -> None:
        """Measure the latency and then the throughput of `links` concurrently, and record the results."""
        network_links = [NetworkLink(network.network, link) for link in links]
        latency_flows = self._coordinator.run_flows(network_links, "nccl", _LATENCY_TEST)
        sorted_rtts = [sorted(flow.sender.rtts) for flow in latency_flows]
        base_rtt_s = max((rtts[0] for rtts in sorted_rtts if rtts), default=0.0)
        results = self._measure_throughput(network, links, base_rtt_s)
        for link, rtts, result in zip(links, sorted_rtts, results, strict=True):
            self._link_results[network][link] = _add_latency(result, rtts)

    def _measure_throughput(
        self, network: PartialNetwork, links: list[Link], rtt_s: float, min_duration_s: float = 0.0
    ) -> list[LinkResult]:
        """Return one concurrent sample of each of `links`.

        Args:
            network: The network to measure.
            links: The links to run at the same time.
            rtt_s: Their round-trip time. A longer one makes the sample longer.
            min_duration_s: If set, the sample lasts at least this long and does not end early. The workload's own
                `duration` takes precedence.
        """
        workload = self._workload
        duration_s = workload.duration or max(_FULL_SAMPLE_S, _FULL_SAMPLE_RTTS * rtt_s, min_duration_s)
        # The shares of several streams take longer to converge, so only a single stream may end once it is stable.
        has_fixed_duration = workload.duration or min_duration_s or workload.streams > 1
        early_stop_s = 0.0 if has_fixed_duration else max(_MIN_SAMPLE_S, _MIN_SAMPLE_RTTS * rtt_s)
        params = ThroughputParams((), duration_s, early_stop_s, stream_count=workload.streams)
        flows = self._coordinator.run_flows([NetworkLink(network.network, link) for link in links], "nccl", params)
        self._is_cpu_starved = any(flow.is_cpu_starved for flow in flows)
        results = []
        for link, flow in zip(links, flows, strict=True):
            gbit = round(flow.receiver.gbit, 6)
            result = replace(
                self._create_empty_result(network, link),
                gbit_per_s=gbit,
                retransmits=flow.sender.retransmits,
                cpu_limited=flow.is_cpu_limited or flow.was_stalled_by_cpu,
                broken="" if gbit else "no data arrived",
                other_gbit_per_s=flow.receiver.background_gbit,  # the sender's counters include lost packets
            )
            results.append(result)
        return results

    def _exclude_if_in_use(self, network: PartialNetwork, link: Link, is_final: bool = False) -> bool:
        """Move `link` to the links in use if other traffic was seen at its ends, and return whether it is one of them.

        The capacity of a virtual interface is unknown, so one of its links is measured before the others are skipped.
        With `is_final`, the traffic during the link's own samples counts too, and so does any that explains a failure.
        """
        result, in_use = self._link_results[network].get(link), self._in_use[network]
        other_by_index = {i: self._monitor.get_other_gbit(i, network.network.endpoints[i].name) for i in link}
        other_gbit = max(other_by_index.values())
        if result is None:
            is_in_use = any(
                gbit > _IN_USE_RATIO * self._estimate_capacity_gbit(network, index)
                for index, gbit in other_by_index.items()
            )
        else:
            is_in_use = other_gbit > _IN_USE_RATIO * (result.gbit_per_s + other_gbit)
            if is_in_use:
                self._capacity_gbit.update({(network, index): result.gbit_per_s + other_gbit for index in link})
            elif is_final and _has_other_traffic(result):
                is_in_use, other_gbit = True, result.other_gbit_per_s
            elif is_final:
                is_in_use = result.gbit_per_s < self._workload.min_gbit <= result.gbit_per_s + other_gbit
        if is_in_use:
            self._link_results[network].pop(link, None)
            in_use[link] = replace(self._create_empty_result(network, link), other_gbit_per_s=other_gbit)
        return is_in_use

    def _estimate_capacity_gbit(self, network: PartialNetwork, index: int) -> float:
        """Return the link speed of node `index` on `network`, or else what a sample showed, or else infinity."""
        link_gbit = network.network.endpoints[index].interface.mbit / 1000
        return link_gbit or self._capacity_gbit.get((network, index), math.inf)

    def _exclude_links_in_use(self, is_final: bool = False) -> None:
        """Watch the idle links again, since a job's traffic comes in bursts, and exclude those that carry some."""
        self._monitor.observe_traffic()
        for network, results in self._link_results.items():
            suspect_links = set(self._list_suspect_links(network))
            for link in [link for link, result in results.items() if not result.broken]:
                self._exclude_if_in_use(network, link, is_final and link in suspect_links)

    def _list_suspect_links(self, network: PartialNetwork) -> list[Link]:
        """Return the working links that fail some check, for which other traffic is a possible cause."""
        results = self._link_results[network]
        healthy_gbit = link_analysis.estimate_healthy_gbit(list(results.values()))
        return [
            link
            for link, result in results.items()
            if link_analysis.has_path_fault(result)
            or link_analysis.is_slow(result, healthy_gbit)
            or self._is_below_expectation(result)
        ]

    def _is_below_expectation(self, link: LinkResult) -> bool:
        """Return whether `link` works, but is below min_gbit or clearly below the baseline."""
        is_below_threshold = not link.broken and link.gbit_per_s < self._workload.min_gbit
        return is_below_threshold or bool(self._baseline and self._baseline.is_slower(link))

    def _measure_loss(self) -> None:
        gbits = {network.network: self._list_loss_candidates(network) for network in self._link_results}
        losses_by_network = packet_loss.measure_loss(self._coordinator, gbits)
        for network, results in self._link_results.items():
            losses = losses_by_network[network.network]
            results.update({link: replace(results[link], loss=loss) for link, loss in losses.items()})
            if gbits[network.network] and not losses:
                self._notes.append(f"Packet loss on {network.label} was not tested: that needs Linux 4.19 or later.")

    def _list_loss_candidates(self, network: PartialNetwork) -> dict[Link, float]:
        """Return the Gbit/s of each working link, starting with those that had the most retransmits for it."""
        results = self._link_results[network]

        def get_priority(link: Link) -> tuple[float, int]:
            # Among equals, the order of a ring covers every node with the fewest links.
            ring_distance = (link.dst - link.src) % len(self._nodes)
            return -(results[link].retransmits or 0) / results[link].gbit_per_s, ring_distance

        links = sorted((link for link, result in results.items() if not result.broken), key=get_priority)
        return {link: results[link].gbit_per_s for link in links}

    def _scan_paths(self) -> None:
        scans = {network: self._plan_path_scan(network) for network in self._link_results}
        path_scan.run_scans(self._coordinator, list(scans.values()))
        for network, scan in scans.items():
            self._link_results[network] |= scan.results

    def _plan_path_scan(self, network: PartialNetwork) -> path_scan.NetworkScan:
        """Return a scan of each link, except where packet loss would make random source ports slow."""
        results = self._link_results[network]
        lossy_pairs = {frozenset(link) for link, result in results.items() if result.loss}
        links = {link for link, result in results.items() if not result.broken and frozenset(link) not in lossy_pairs}
        distant_links = {link for link in links if (results[link].rtt_median_ms or 0) > path_scan.MAX_RTT_MS}
        if distant_links:
            self._notes.append(
                f"Source ports were not compared on {format_count(len(distant_links), 'link')} of {network.label}, "
                f"where a round trip takes over {path_scan.MAX_RTT_MS:g} ms."
            )
        links -= distant_links
        rounds = [[link for link in round_links if link in links] for round_links in self._rounds.get(network, ())]
        scan_all = (self._workload.peers or 0) >= len(self._nodes)  # --all-pairs
        return path_scan.NetworkScan(self._coordinator, network.network, [*filter(None, rounds)], results, scan_all)

    def _measure_rdma(self, peer_count: int | None) -> None:
        """Measure the RDMA links, unless some port carries other traffic."""
        results = self._coordinator.results
        busy_ports = [
            (self._nodes[index].name, port.name, gbit)
            for index, port in self._monitor.list_rdma_ports()
            if (gbit := self._monitor.get_other_gbit(index, port.name)) > _IN_USE_RATIO * port.mbit / 1000
        ]
        if busy_ports:
            self._rdma_result = rdma_bench.RdmaBenchResult(findings=(findings.diagnose_rdma_in_use(busy_ports),))
        else:
            self._rdma_result = rdma_bench.measure_links(self._coordinator.session, results, peer_count)

    def _retest_network(self, network: PartialNetwork) -> None:
        """Retest the links below min_gbit or the baseline, and then the slow ones.

        Each runs in isolation, so that no node is reported because of transient load, a slow peer or a shared uplink.
        """
        results = self._link_results[network]
        self._retest_links(network, self._is_below_expectation, len(results))
        healthy_gbit = 0.0
        # Retests raise the typical throughput, against which further links can then be slow.
        while (estimate := link_analysis.estimate_healthy_gbit(list(results.values()))) > _RETEST_STEP * healthy_gbit:
            healthy_gbit = estimate
            self._retest_links(network, partial(link_analysis.is_slow, healthy_gbit=estimate), _MAX_SLOW_LINK_RETESTS)

    def _retest_links(self, network: PartialNetwork, is_failing: LinkPredicate, max_retests: int) -> None:
        """Retest up to `max_retests` links for which `is_failing` holds. Each result can change which one is next."""
        results = self._link_results[network]
        confirmed_count = 0
        for _ in range(max_retests):
            pairs = link_analysis.select_retest_pairs(list(results.values()), is_failing)
            candidates = (Link(self._index_by_rank[src], self._index_by_rank[dst]) for src, dst in pairs)
            link = next((link for link in candidates if not results[link].retested), None)
            if link is None or confirmed_count == _MAX_CONFIRMED_FAILURES:
                return
            results[link] = self._retest_link(network, link, is_failing)
            confirmed_count += is_failing(results[link])

    def _retest_link(self, network: PartialNetwork, link: Link, is_failing: LinkPredicate) -> LinkResult:
        """Return the best result for `link` from increasingly long samples, which stop once one passes."""
        best, min_gbit = self._link_results[network][link], self._workload.min_gbit
        for min_duration_s in (0.0, _FULL_SAMPLE_S, _FINAL_RETEST_S):
            is_uncertain = self._is_cpu_starved or min_gbit / 2 < best.gbit_per_s < min_gbit
            if not is_failing(best) or (min_duration_s == _FINAL_RETEST_S and not is_uncertain):
                break
            (sample,) = self._measure_throughput(network, [link], (best.rtt_median_ms or 0) / 1000, min_duration_s)
            if sample.gbit_per_s > best.gbit_per_s:
                best = replace(sample, rtt_median_ms=best.rtt_median_ms, rtt_p99_ms=best.rtt_p99_ms)
        return replace(best, retested=True)

    def _list_healthy_ranks(self) -> ring.Order:
        """Return the ranks without those that a job should exclude, whose throughput would hide the order's effect."""
        result = self.build_result()
        if result.min_gbit:
            excluded_ranks = threshold.find_faulty_nodes(result, threshold.find_failing_links(result))
        else:
            excluded_ranks = threshold.find_faulty_nodes(
                result, [link for link in result.links if link.broken or link_analysis.has_path_fault(link)]
            )
            for links in result.group_links_by_network().values():
                excluded_ranks.update(link_analysis.find_slow_nodes(links))
        return tuple(rank for rank in range(len(self._nodes)) if rank not in excluded_ranks)

    def _measure_ring(self, ranks: ring.Order) -> None:
        """Measure the ring of `ranks` on the fastest network, if all of them are attached to it and it is idle."""
        results = self._link_results
        fastest = max(results, key=lambda network: get_typical_gbit(list(results[network].values())))
        is_in_use = any(self._in_use.values())  # the busy network may be the fastest one
        if not is_in_use and all(self._index_by_rank[rank] in fastest.member_indices for rank in ranks):
            rtt_s = self._get_max_rtt_s(fastest)
            self._ring = ring.measure_ring(self._coordinator, fastest.network, fastest.label, ranks, rtt_s)

    def _measure_all_at_once(self, network: PartialNetwork, order: Sequence[int]) -> None:
        """Let each rank send to the opposite one in the ring `order`. In a good order, that crosses the uplinks."""
        indices = (self._index_by_rank[rank] for rank in order)
        members = [index for index in indices if index in network.member_indices]
        if len(members) < 2 or self._in_use[network]:
            return
        offset = len(members) // 2
        links = [Link(src, dst) for src, dst in zip(members, members[offset:] + members[:offset], strict=True)]
        rtt_s = self._get_max_rtt_s(network)
        samples = self._measure_throughput(network, links, rtt_s, _ALL_AT_ONCE_S)
        if _get_min_gbit(samples) < self._workload.min_gbit:
            samples = max(samples, self._measure_throughput(network, links, rtt_s, _ALL_AT_ONCE_S), key=_get_min_gbit)
        self._all_at_once_results += samples

        # Compare the link at the lower quartile with its own throughput in isolation.
        slowest_first = sorted(zip(links, samples, strict=True), key=lambda pair: pair[1].gbit_per_s)
        link, concurrent_sample = slowest_first[len(links) // 4]
        (isolated_sample,) = self._measure_throughput(network, [link], rtt_s)
        self._all_at_once_findings += findings.diagnose_oversubscription(
            self._coordinator.results.node_names, network.label, concurrent_sample, isolated_sample
        )

    def _get_max_rtt_s(self, network: PartialNetwork) -> float:
        """Return the longest median round-trip time of any link on `network`."""
        return max(result.rtt_median_ms or 0 for result in self._link_results[network].values()) / 1000


def _sort_links(links: Iterable[LinkResult]) -> list[LinkResult]:
    return sorted(links, key=lambda link: (link.src, link.dst))


def _has_other_traffic(sample: LinkResult) -> bool:
    """Return whether the receiver's counters showed much other traffic during `sample`."""
    return sample.other_gbit_per_s > _IN_USE_SAMPLE_RATIO * (sample.gbit_per_s + sample.other_gbit_per_s)


def _get_min_gbit(results: list[LinkResult]) -> float:
    return min(result.gbit_per_s for result in results)


def _add_latency(result: LinkResult, sorted_rtts: Sequence[float]) -> LinkResult:
    """Return `result` with the median and the 99th percentile of `sorted_rtts`, which are in seconds."""
    if not sorted_rtts:
        return result
    median_s = statistics.median(sorted_rtts)
    p99_s = sorted_rtts[(len(sorted_rtts) * 99 - 1) // 100]
    return replace(result, rtt_median_ms=round(median_s * 1000, 3), rtt_p99_ms=round(p99_s * 1000, 3))
