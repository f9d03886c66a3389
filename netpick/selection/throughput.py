"""Estimates the throughput of a plan from its samples, and how reliable that estimate is."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from netpick.model import ProbeResults, ThroughputSample, ThroughputTest
from netpick.model.groups import compute_upper_quartile
from netpick.model.probe_requests import Plan
from netpick.model.schedule import Link

TIE_RATIO = 0.87  # throughputs within this ratio count as equal, so that noise cannot change the choice
MIN_STREAM_GAIN = 1.3  # the speedup below which additional streams count as useless
MIN_SAMPLE_VOLUME_GBIT = 0.001  # data arrives in bursts of up to 64 KiB, and a sample needs two of them
_CPU_LIMITED_TIE_RATIO = 0.4  # replaces TIE_RATIO if the lower throughput is only what Python could send
_HIGH_LOSS_RATIO = 0.012  # above this, TCP stalls for 0.2 s at a time, which a short sample can miss
_SLOW_LINK_RATIO = 0.7  # a link below this fraction of the typical throughput is reported as slow

_REQUIRED_AGREEING_SAMPLES = 3
_REQUIRED_AGREEING_PRECISE_SAMPLES = 2  # for sustained or CPU-limited samples
_MAX_DISAGREEING_SAMPLES = 2  # after this many more than are required, repeating a test would not help
_MIN_LOW_VOLUME_SAMPLES = 4  # required if each carried less than MIN_SAMPLE_VOLUME_GBIT


class Measurement(NamedTuple):
    """A sample, and the throughput test that produced it."""

    sample: ThroughputSample
    test: ThroughputTest

    @property
    def gbit(self) -> float:
        return self.sample.gbit

    @property
    def interface_gbit(self) -> float:
        """The total throughput of the interface, including background traffic."""
        return self.sample.gbit + self.sample.background_gbit

    @property
    def has_background_traffic(self) -> bool:
        """Whether background traffic took enough of the interface to affect a comparison."""
        return self.gbit < TIE_RATIO * self.interface_gbit


class LinkThroughput(Struct, frozen=True, dict=True):
    """All one-way measurements of one link. Noise only lowers a measurement, so the best one is the estimate."""

    link: Link
    measurements: tuple[Measurement, ...]

    def get_single_stream(self, sustained: bool) -> list[Measurement]:
        """Return the measurements with one stream: from sustained tests if `sustained`, and otherwise short ones."""
        return [m for m in self.measurements if m.test.streams == 1 and m.test.is_sustained == sustained]

    def get_multi_stream(self, sustained: bool) -> list[Measurement]:
        """Return the measurements with several streams, selected by `sustained` as in `get_single_stream`."""
        return [m for m in self.measurements if m.test.streams > 1 and m.test.is_sustained == sustained]

    @cached_property
    def relevant_measurements(self) -> list[Measurement]:
        """The measurements that the estimate is based on.

        Sustained measurements supersede short ones. Multi-stream measurements count only if they show a clear gain.
        """
        sustained = any(measurement.test.is_sustained for measurement in self.measurements)
        single_stream, multi_stream = self.get_single_stream(sustained), self.get_multi_stream(sustained)
        if multi_stream and get_best_gbit(multi_stream) >= MIN_STREAM_GAIN * get_best_gbit(single_stream):
            return multi_stream
        return single_stream

    @cached_property
    def best(self) -> Measurement:
        return max(self.relevant_measurements, key=lambda measurement: measurement.gbit)

    @property
    def gains_from_streams(self) -> bool:
        return self.best.test.streams > 1

    @property
    def idle_gbit(self) -> float:
        """The throughput that the link would have without background traffic.

        Some drivers update their counters in batches, so two measurements must show that traffic.
        """
        totals_gbit = sorted(m.interface_gbit for m in self.measurements if m.has_background_traffic)
        second_highest_gbit = totals_gbit[-2] if len(totals_gbit) > 1 else 0.0
        return max(self.best.gbit, second_highest_gbit)

    @property
    def is_reproduced(self) -> bool:
        """Whether enough measurements agree with the best one, or so many were taken that more would not help."""
        is_precise = self.best.test.is_sustained or self.best.sample.cpu_limited
        required_count = _REQUIRED_AGREEING_PRECISE_SAMPLES if is_precise else _REQUIRED_AGREEING_SAMPLES
        measurements = self.relevant_measurements
        agreeing_count = sum(measurement.gbit >= TIE_RATIO * self.best.gbit for measurement in measurements)
        return agreeing_count >= required_count or len(measurements) >= required_count + _MAX_DISAGREEING_SAMPLES


class PlanThroughput(Struct, frozen=True, dict=True):
    """The measured links of one plan. The plan's throughput is that of its slowest link.

    Attributes:
        links: The one-way measurements. Empty if the plan has not been measured.
        duplex_gbit: The results of the sustained test in which every node sent and received at once.
        counts_background_traffic: Whether a link's throughput is its `idle_gbit`.
        path_limit_gbit: The throughput to which a degraded path limits the backend.
    """

    links: dict[Link, LinkThroughput]
    duplex_gbit: dict[Link, float]
    counts_background_traffic: bool = False
    path_limit_gbit: float = math.inf

    @property
    def has_degraded_path(self) -> bool:
        return self.path_limit_gbit < math.inf

    def get_link_gbit(self, link: LinkThroughput) -> float:
        """Return the estimated throughput of `link`."""
        gbit = link.idle_gbit if self.counts_background_traffic else link.best.gbit
        if not link.best.test.is_sustained:
            gbit = max(gbit, self.duplex_gbit.get(link.link, 0.0))  # a duplex test gives a lower bound
        return min(gbit, self.path_limit_gbit)

    @cached_property
    def slowest_link(self) -> LinkThroughput:
        return min(self.links.values(), key=self.get_link_gbit)

    @cached_property
    def gbit(self) -> float:
        """The throughput of the slowest link, or 0 if the plan has not been measured."""
        return self.get_link_gbit(self.slowest_link) if self.links else 0.0

    @cached_property
    def max_gbit(self) -> float:
        """The throughput of the fastest link."""
        return max(map(self.get_link_gbit, self.links.values()), default=0.0)

    @cached_property
    def typical_gbit(self) -> float:
        """The upper quartile of the links' throughputs."""
        return compute_upper_quartile(map(self.get_link_gbit, self.links.values()))

    @property
    def is_cpu_limited(self) -> bool:
        """Whether a CPU core, and not the network, limited the slowest link."""
        return bool(self.links) and not self.has_degraded_path and self.slowest_link.best.sample.cpu_limited

    @cached_property
    def is_lossy(self) -> bool:
        """Whether at least half of the links have high packet loss even with a single stream."""
        lossy_count = 0
        for link in self.links.values():
            samples = [measurement.sample for measurement in link.get_single_stream(sustained=False)]
            if samples and all(sample.loss > _HIGH_LOSS_RATIO and not sample.cpu_starved for sample in samples):
                lossy_count += 1
        return lossy_count > 0 and 2 * lossy_count >= len(self.links)

    def list_links_below(self, threshold_gbit: float) -> list[Link]:
        """Return the links whose throughput is below `threshold_gbit`, slowest first."""
        below = [link for link in self.links.values() if self.get_link_gbit(link) < threshold_gbit]
        return [link.link for link in sorted(below, key=self.get_link_gbit)]

    @cached_property
    def slow_links(self) -> list[Link]:
        """The links that are far below `typical_gbit` and not CPU-limited, slowest first."""
        below = self.list_links_below(_SLOW_LINK_RATIO * self.typical_gbit)
        return [link for link in below if not self.links[link].best.sample.cpu_limited]

    @property
    def slow_node(self) -> int | None:
        """The index of the node whose links, in both directions, are exactly the slow links, if there is one."""
        slow_links = self.slow_links
        common_nodes = set.intersection(*map(set, slow_links)) if len(slow_links) > 1 else set()
        if len(common_nodes) != 1:
            return None
        (node_index,) = common_nodes
        if len(slow_links) < sum(node_index in link for link in self.links):
            return None
        slow_gbit = [self.links[link].best.gbit for link in slow_links]
        links_agree = min(slow_gbit) >= TIE_RATIO * max(slow_gbit)
        return node_index if links_agree or any(self.links[link].is_reproduced for link in slow_links) else None

    @property
    def tie_ratio(self) -> float:
        """The ratio within which the plan's samples cannot tell two throughputs apart."""
        return _CPU_LIMITED_TIE_RATIO if self.is_cpu_limited else TIE_RATIO

    def ties_with(self, gbit: float) -> bool:
        """Return whether the plan reaches `gbit`, within the precision of its samples."""
        return self.gbit >= self.tie_ratio * gbit

    def is_confirmed_below(self, threshold_gbit: float) -> bool:
        """Return whether the estimate is reliable, so that another test is unlikely to raise it to `threshold_gbit`."""
        if self.gbit == self.path_limit_gbit:
            return True  # the path scan has reproduced it
        # One link is enough to show that a plan is slow, so any link that ties with the slowest can confirm it.
        bottlenecks = [link for link in self.links.values() if TIE_RATIO * self.get_link_gbit(link) <= self.gbit]
        max_duration_s = max(m.test.duration_s for link in bottlenecks for m in link.measurements)
        if max_duration_s * threshold_gbit < MIN_SAMPLE_VOLUME_GBIT:
            return any(
                link.is_reproduced and len(link.relevant_measurements) >= _MIN_LOW_VOLUME_SAMPLES
                for link in bottlenecks
            )
        undisturbed = [m for link in self.links.values() for m in link.measurements if not m.has_background_traffic]
        if _are_independent(undisturbed) and self.gbit >= TIE_RATIO * get_best_gbit(undisturbed):
            return True  # all links agree
        return any(link.is_reproduced for link in bottlenecks)


def get_best_gbit(measurements: Sequence[Measurement]) -> float:
    """Return the highest throughput in `measurements`, or 0 if there are none."""
    return max((measurement.gbit for measurement in measurements), default=0.0)


def _are_independent(measurements: Sequence[Measurement]) -> bool:
    """Return whether `measurements` come from two tests, or from three if the probe's threads were CPU-starved."""
    test_ids = {id(measurement.test) for measurement in measurements}
    unstarved_test_ids = {id(measurement.test) for measurement in measurements if not measurement.sample.cpu_starved}
    return len(unstarved_test_ids) >= 2 or len(test_ids) >= 3


class ThroughputCache:
    """Caches `PlanThroughput` values, since the leader restarts the selection after every request."""

    def __init__(self) -> None:
        # (network keys, stream count of each test) -> counts_background_traffic -> throughput
        self._entries: dict[tuple[tuple[str, ...], tuple[int, ...]], dict[bool, PlanThroughput]] = {}

    def get_throughput(
        self, results: ProbeResults, plan: Plan, counts_background_traffic: bool, max_streams: int | None
    ) -> PlanThroughput:
        """Return the throughput of `plan`, from the tests in `results` that used at most `max_streams` streams."""
        network_keys = sorted(network.key for network in plan)
        tests = [
            test
            for test in results.throughput_tests
            if sorted(test.networks) == network_keys and (max_streams is None or test.streams <= max_streams)
        ]
        # Tests are only ever appended, so the networks and the stream counts identify a set of tests.
        cache_key = (tuple(network_keys), tuple(test.streams for test in tests))
        if cache_key not in self._entries:
            throughput = _aggregate_tests(tests)
            self._entries[cache_key] = {False: throughput, True: replace(throughput, counts_background_traffic=True)}
        return self._entries[cache_key][counts_background_traffic]


def _aggregate_tests(tests: Sequence[ThroughputTest]) -> PlanThroughput:
    """Group the samples of `tests` by link."""
    one_way: dict[Link, list[Measurement]] = {}
    duplex_gbit: dict[Link, float] = {}
    for test in tests:
        for sample in test.samples:
            link = Link(sample.src, sample.dst)
            if test.duplex:
                duplex_gbit[link] = sample.gbit
            else:
                one_way.setdefault(link, []).append(Measurement(sample, test))
    links = {link: LinkThroughput(link, tuple(measurements)) for link, measurements in one_way.items()}
    return PlanThroughput(links, duplex_gbit)
