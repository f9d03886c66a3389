"""Finds the links on which some source ports are much slower than the others, as with one bad path under ECMP."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from netpick.model import Network
from netpick.model.reports import DegradedPath, LinkResult
from netpick.model.schedule import Link
from netpick.probe.coordinator import NetworkLink, ProbeCoordinator
from netpick.probe.requests import MAX_NETWORKS_PER_PATH_TEST, PathFlow, PathParams, PathStats

MAX_RTT_MS = 5.0  # beyond this, a burst measures TCP's slow start and not the path
_BURST_S = 0.006  # outlasts the tokens that an idle shaper has saved up
# With one bad path in four, a scan of 16 ports misses it once in 100 times, and one of 24 once in 1000.
_PORT_COUNT = 16
_TWO_NODE_PORT_COUNT = 24  # their two links get no second chance
_CONFIRMING_PORT_COUNT = 32
_MAX_ROUNDS_FOR_FULL_SCAN = 6  # four nodes
_SLOW_PATH_RATIO = 0.7
# A source port also selects the NIC's queue and thus a core, which matters where the CPU is the limit.
_CPU_LIMITED_SLOW_PATH_RATIO = 0.3
_MAX_CONFIRMED_LINKS = 3  # once this many were slow again in isolation, the others are not repeated
_MAX_ADDED_GBIT = 2.0  # that slower networks add to a concurrent scan, since one thread serves all of them
_MIN_CONCURRENT_RATIO = 0.8  # of a link's own throughput; with less, a shared bottleneck may hide a degraded path


class NetworkScan:
    """The scan of the links in `rounds` on one network. `results` starts as their measurements, and gains the scan's.

    Many links share a path. So unless `scan_all` is set, a larger cluster first scans only a link out of and into each
    node and the links that had a slow sample, and the others only if that finds a degraded path.
    """

    def __init__(
        self,
        coordinator: ProbeCoordinator,
        network: Network,
        rounds: Sequence[list[Link]],
        results: Mapping[Link, LinkResult],
        scan_all: bool,
    ) -> None:
        self.results = {link: results[link] for links in rounds for link in links}
        self.port_count = _PORT_COUNT if len(rounds) > 2 else _TWO_NODE_PORT_COUNT
        self.required_rounds: list[list[Link]] = []
        self._deferred_rounds: list[list[Link]] = []
        self._coordinator = coordinator
        self._network = network
        self._confirmed_count = 0

        covered_ends: set[tuple[int, int]] = set()  # (0, sender) and (1, receiver)
        for links in rounds:
            ends = {end for link in links for end in enumerate(link)}
            is_required = scan_all or len(rounds) <= _MAX_ROUNDS_FOR_FULL_SCAN or not ends <= covered_ends
            if is_required or any(results[link].retested for link in links):
                self.required_rounds.append(links)
                covered_ends |= ends
            else:
                self._deferred_rounds.append(links)

    @property
    def max_gbit(self) -> float:
        return max((result.gbit_per_s for result in self.results.values()), default=0.0)

    @property
    def is_cpu_limited(self) -> bool:
        return any(result.cpu_limited for result in self.results.values())

    def build_flows(self, links: Iterable[Link]) -> dict[NetworkLink, PathFlow]:
        return {NetworkLink(self._network, link): _build_flow(self.results[link]) for link in links}

    def finish_round(self, links: list[Link], stats: Mapping[NetworkLink, PathStats], was_concurrent: bool) -> None:
        """Record the `stats` of `links`. If other networks ran too, the links that they slowed are scanned again."""
        self._record(links, stats)
        slowed_links = [
            link for link in links if _was_slowed(self.results[link], stats[NetworkLink(self._network, link)])
        ]
        if was_concurrent and slowed_links:
            self._scan_links(slowed_links, self.port_count)
        self._confirm_degraded_paths(links)

    def scan_deferred_rounds(self) -> None:
        for links in self._deferred_rounds if self._confirmed_count else ():
            self._scan_links(links, self.port_count)
            self._confirm_degraded_paths(links)

    def _confirm_degraded_paths(self, links: list[Link]) -> None:
        """Repeat each of `links` that has a degraded path alone, since two flows may have shared a healthy one."""
        for link in links:
            if self.results[link].degraded_path and self._confirmed_count < _MAX_CONFIRMED_LINKS:
                self._scan_links([link], _CONFIRMING_PORT_COUNT)
                self._confirmed_count += bool(self.results[link].degraded_path)

    def _scan_links(self, links: list[Link], port_count: int) -> None:
        params = PathParams((), port_count, _BURST_S)
        self._record(links, self._coordinator.run_path_tests(self.build_flows(links), params))

    def _record(self, links: list[Link], stats_by_link: Mapping[NetworkLink, PathStats]) -> None:
        for link in links:
            stats = stats_by_link[NetworkLink(self._network, link)]
            path = DegradedPath(stats.slow_port, stats.slow_port_count, stats.slow_gbit, stats.fast_gbit)
            self.results[link] = replace(
                self.results[link], source_ports=stats.port_count, degraded_path=path if stats.slow_port_count else None
            )


def run_scans(coordinator: ProbeCoordinator, scans: Sequence[NetworkScan]) -> None:
    """Run `scans`, those of slow networks concurrently with that of a faster one."""
    for group in _group_concurrent_scans(scans):
        params = PathParams((), max(scan.port_count for scan in group), _BURST_S)
        for rounds in itertools.zip_longest(*(scan.required_rounds for scan in group)):
            links_by_scan = {scan: links for scan, links in zip(group, rounds, strict=True) if links}
            flows = dict(item for scan, links in links_by_scan.items() for item in scan.build_flows(links).items())
            stats = coordinator.run_path_tests(flows, params)
            for scan, links in links_by_scan.items():
                scan.finish_round(links, stats, was_concurrent=len(links_by_scan) > 1)
    for scan in scans:
        scan.scan_deferred_rounds()


def _group_concurrent_scans(scans: Sequence[NetworkScan]) -> Iterator[list[NetworkScan]]:
    """Yield groups of `scans`: the fastest one that is left, and the slowest ones that add little load to it."""
    remaining = sorted(scans, key=lambda scan: scan.max_gbit)
    while remaining:
        group, added_gbit = [remaining.pop()], 0.0
        while remaining and len(group) < MAX_NETWORKS_PER_PATH_TEST and not group[0].is_cpu_limited:
            added_gbit += remaining[0].max_gbit
            if added_gbit > _MAX_ADDED_GBIT:
                break
            group.append(remaining.pop(0))
        yield group


def _build_flow(result: LinkResult) -> PathFlow:
    slow_ratio = _CPU_LIMITED_SLOW_PATH_RATIO if result.cpu_limited else _SLOW_PATH_RATIO
    return PathFlow(0, gbit=result.gbit_per_s, slow_ratio=slow_ratio)


def _was_slowed(result: LinkResult, stats: PathStats) -> bool:
    """Return whether the healthy ports in `stats` fell short of what a burst on the link of `result` should reach."""
    expected_gbit = result.gbit_per_s * _BURST_S / (_BURST_S + (result.rtt_median_ms or 0) / 1000)
    return stats.fast_gbit < _MIN_CONCURRENT_RATIO * expected_gbit
