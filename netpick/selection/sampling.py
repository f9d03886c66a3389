"""Decides which throughput test to request next."""

from collections.abc import Callable, Iterable, Sequence

from netpick.model import Backend, ProbeResults, schedule
from netpick.model.probe_requests import Plan, ProbeSteps, ThroughputRequest, deduplicate_plan
from netpick.model.schedule import Link, split_into_rounds
from netpick.selection.stream_limits import StreamLimits
from netpick.selection.throughput import (
    MIN_SAMPLE_VOLUME_GBIT,
    MIN_STREAM_GAIN,
    TIE_RATIO,
    PlanThroughput,
    get_best_gbit,
)

_SHORT_DURATION_S = 0.014  # on an idle machine, a sample of this length is accurate to 1%
_SHORT_DURATION_RTTS = 12  # enough for TCP slow start to end within the timed part
_SUSTAINED_DURATION_S = 0.2
_SUSTAINED_WARMUP_FRACTION = 0.7  # only the end is timed, when a token bucket's burst is used up
_LOSSY_DURATION_S = 0.5  # spans TCP's retransmission timeouts, so nearly all of it is timed
_SUBSET_LINK_COUNT = 4  # enough to rule out a network
_INITIAL_STREAM_COUNT = 8  # this many streams rarely all hash to one member of a bond
_MIN_SCALING_EFFICIENCY = 0.66  # if each stream still gets this share of a single stream's throughput, more may help


class Sampler:
    """Requests the throughput tests that a conclusion about a plan still needs, for one backend.

    The `sample_*`, `confirm_*` and `measure_*` methods are steps: they yield nothing if `results` already has their
    data. The package's docstring describes the step protocol.

    Attributes:
        limits: The stream limits of `backend`.
        get_throughput: Returns what `results` shows about a plan.
    """

    def __init__(
        self,
        results: ProbeResults,
        backend: Backend,
        limits: StreamLimits,
        get_throughput: Callable[[Plan], PlanThroughput],
    ) -> None:
        self.results = results
        self.backend = backend
        self.limits = limits
        self.get_throughput = get_throughput
        self._node_count = len(results.nodes)

    def sample_subset(self, plan: Plan) -> ProbeSteps[None]:
        """Sample `plan` on a few links of the ring, for a first estimate."""
        if self._node_count > _SUBSET_LINK_COUNT + 1:
            # Node 0 is left out, since saturating its interface delays the rendezvous messages.
            senders = range(1, _SUBSET_LINK_COUNT + 1)
        elif self._node_count == 2:
            senders = range(1)
        else:
            senders = range(min(self._node_count, _SUBSET_LINK_COUNT))
        ring_rounds = schedule.build_ring_rounds(self._node_count)
        rounds = ([link for link in links if link.src in senders] for links in ring_rounds)
        yield from self._sample_missing_links(plan, rounds)

    def sample_all_nodes(self, plan: Plan) -> ProbeSteps[None]:
        """Sample `plan` on every link of the ring, since one slow interface slows the whole job."""
        yield from self._sample_missing_links(plan, schedule.build_ring_rounds(self._node_count))

    def sample_all_pairs(self, plan: Plan) -> ProbeSteps[None]:
        """Sample `plan` between every pair of nodes, in both directions."""
        rounds = schedule.build_round_robin_rounds(self._node_count)
        yield from self._sample_missing_links(plan, rounds, self.get_useful_streams(plan))

    def sample_multi_stream(self, plan: Plan, retry_without_gain: bool = False) -> ProbeSteps[None]:
        """Test whether the slowest link of `plan` is faster with several streams.

        A result below a single stream's is repeated once. With `retry_without_gain`, so is any without a clear gain.
        """
        throughput = self.get_throughput(plan)
        max_streams = self.get_max_streams(plan)
        if not throughput.links or max_streams == 1:
            return
        slowest = throughput.slowest_link
        stream_count = max_streams if self.limits.fixed_count else min(max_streams, _INITIAL_STREAM_COUNT)
        multi_stream = slowest.get_multi_stream(sustained=False)
        if not multi_stream:
            if throughput.slow_links:
                # Otherwise a sample that noise lowered would be mistaken for a per-flow cap.
                yield from self.confirm_throughput(plan, throughput.max_gbit)
            yield from self._start_multi_stream_tests(plan, stream_count)
            return

        single_gbit = get_best_gbit(slowest.get_single_stream(sustained=False))
        multi_gbit = get_best_gbit(multi_stream)
        if multi_gbit < (MIN_STREAM_GAIN if retry_without_gain else TIE_RATIO) * single_gbit:
            if len(multi_stream) < 2:  # several streams are never slower than one, so such a sample is noise
                yield self.build_request(plan, [slowest.link], stream_count)
            return
        still_scales = multi_gbit >= _MIN_SCALING_EFFICIENCY * stream_count * single_gbit
        if still_scales and all(measurement.test.streams < max_streams for measurement in multi_stream):
            yield self.build_request(plan, [slowest.link], max_streams)

    def confirm_throughput(self, plan: Plan, threshold_gbit: float) -> ProbeSteps[None]:
        """Repeat the samples of `plan` that are below `threshold_gbit`, until its estimate is reliable.

        One low sample must neither demote a network nor make it tie with a slower one.
        """
        throughput = self.get_throughput(plan)
        if throughput.links and not throughput.is_confirmed_below(threshold_gbit):
            links = [throughput.slowest_link.link, *throughput.list_links_below(threshold_gbit)]
            yield self.build_repeat_request(plan, links, max(threshold_gbit, throughput.max_gbit))

    def confirm_slow_links(self, plan: Plan) -> ProbeSteps[None]:
        """Reproduce every slow link of `plan`. Ranking needs only the slowest, but naming a slow node needs all."""
        throughput = self.get_throughput(plan)
        if unconfirmed := [link for link in throughput.slow_links if not throughput.links[link].is_reproduced]:
            yield self.build_repeat_request(plan, unconfirmed)

    def sample_sustained(self, plan: Plan, threshold_gbit: float) -> ProbeSteps[None]:
        """Test whether `plan` stays above `threshold_gbit` for longer than a token bucket's burst lasts.

        All links of the ring are tested at once, which is fast but may understate them. A link below the threshold
        then gets a sustained one-way test, which supersedes its short samples.
        """
        throughput, stream_count = self.get_throughput(plan), self.get_useful_streams(plan)
        yield from self._sample_duplex(plan)
        unconfirmed = [
            link
            for link, gbit in throughput.duplex_gbit.items()
            if gbit < threshold_gbit and link in throughput.links and not throughput.links[link].best.test.is_sustained
        ]
        if unconfirmed:
            slowest_first = sorted(unconfirmed, key=throughput.duplex_gbit.__getitem__)
            yield self.build_request(plan, split_into_rounds(slowest_first)[0], stream_count, sustained=True)

    def rule_out_burst(self, plan: Plan) -> ProbeSteps[None]:
        """Test whether the throughput that short samples gave `plan` lasts, with at most two sustained tests.

        If the test of all links at once falls short, its slowest link alone shows whether that test understated them.
        """
        throughput = self.get_throughput(plan)
        if any(link.best.test.is_sustained for link in throughput.links.values()):
            return
        yield from self._sample_duplex(plan)
        duplex_gbit = {link: gbit for link, gbit in throughput.duplex_gbit.items() if link in throughput.links}
        if duplex_gbit and min(duplex_gbit.values()) < throughput.tie_ratio * throughput.slowest_link.best.gbit:
            slowest_link = min(duplex_gbit, key=duplex_gbit.__getitem__)
            yield self.build_request(plan, [slowest_link], self.get_useful_streams(plan), sustained=True)

    def measure_sustained_gbit(self, plan: Plan) -> ProbeSteps[float]:
        """Return the throughput of the slowest link of `plan` in a sustained test, which can separate close values."""
        throughput = self.get_throughput(plan)
        sustained_gbit = [link.best.gbit for link in throughput.links.values() if link.best.test.is_sustained]
        if throughput.links and not sustained_gbit:
            yield self.build_request(
                plan,
                [throughput.slowest_link.link],
                self.get_useful_streams(plan),
                sustained=True,
                expected_gbit=throughput.gbit / len(plan),
            )
        return min(sustained_gbit, default=throughput.gbit)

    def get_max_streams(self, plan: Plan) -> int:
        """Return how many parallel streams the backend may use on each network of `plan`."""
        throughputs = [self.get_throughput((network,)) for network in deduplicate_plan(plan)]
        cpu_limited = any(
            measurement.sample.cpu_limited
            for throughput in throughputs
            if throughput.links
            for measurement in throughput.slowest_link.get_single_stream(sustained=False)
        )
        return self.limits.get_flows_per_network(len(throughputs), cpu_limited)

    def get_useful_streams(self, plan: Plan) -> int:
        """Return the highest stream count that has sped up a network of `plan`, within the limits."""
        throughputs = [self.get_throughput((network,)) for network in plan]
        counts = (throughput.slowest_link.best.test.streams for throughput in throughputs if throughput.links)
        return min(max(counts, default=1), self.get_max_streams(plan))

    def build_repeat_request(self, plan: Plan, links: Sequence[Link], expected_gbit: float = 0.0) -> ThroughputRequest:
        """Return a request that repeats the best test of `links[0]`, with as many other `links` as can run with it.

        The duration doubles with each repetition.
        """
        first_link = self.get_throughput(plan).links[links[0]]
        concurrent_links = schedule.split_by_cpu_capacity(split_into_rounds(links)[0], self.results.nodes)[0]
        best_test = first_link.best.test
        return self.build_request(
            plan,
            concurrent_links,
            best_test.streams,
            sustained=best_test.is_sustained,
            duration_factor=2 ** (len(first_link.relevant_measurements) - 1),
            expected_gbit=expected_gbit,
        )

    def build_request(
        self,
        plan: Plan,
        links: Sequence[Link],
        streams: int,
        sustained: bool = False,
        duration_factor: int = 1,
        expected_gbit: float = 0.0,
    ) -> ThroughputRequest:
        """Return a request to test `plan` on all `links` at once.

        Args:
            streams: The stream count on each network.
            sustained: Whether the test must outlast a token bucket's burst.
            duration_factor: Multiplies the duration of a short test, up to that of a sustained one.
            expected_gbit: If known, extends the test on a slow link, so that enough data arrives.
        """
        network_keys = {network.key for network in plan}
        checks = (check for check in self.results.connectivity_checks if check.network in network_keys)
        rtt_s = max((check.max_rtt_s for check in checks), default=0.0)
        short_s = max(_SHORT_DURATION_S, _SHORT_DURATION_RTTS * rtt_s)
        sustained_s = max(_SUSTAINED_DURATION_S, 2 * short_s)

        if not sustained:
            duration_s = short_s * duration_factor
            if 0 < expected_gbit * short_s < MIN_SAMPLE_VOLUME_GBIT:
                duration_s = max(duration_s, 2 * MIN_SAMPLE_VOLUME_GBIT / expected_gbit)
            return ThroughputRequest(plan, self.backend, tuple(links), round(min(duration_s, sustained_s), 3), streams)

        if any(self.get_throughput((network,)).is_lossy for network in plan):
            duration_s = max(sustained_s, _LOSSY_DURATION_S)
            return ThroughputRequest(plan, self.backend, tuple(links), duration_s, streams, is_sustained=True)

        duration_s = sustained_s
        if expected_gbit:
            timed_s = 4 * MIN_SAMPLE_VOLUME_GBIT / expected_gbit
            duration_s = max(duration_s, min(timed_s / (1 - _SUSTAINED_WARMUP_FRACTION), _LOSSY_DURATION_S))
        return ThroughputRequest(
            plan,
            self.backend,
            tuple(links),
            round(duration_s, 3),
            streams,
            is_sustained=True,
            warmup_fraction=_SUSTAINED_WARMUP_FRACTION,
        )

    def _sample_duplex(self, plan: Plan) -> ProbeSteps[None]:
        """Run one sustained test on all links of the ring at once, if `plan` has short samples."""
        throughput = self.get_throughput(plan)
        if throughput.links and not throughput.duplex_gbit:
            ring = [Link(src, (src + 1) % self._node_count) for src in range(self._node_count)]
            links = schedule.split_by_cpu_capacity(ring, self.results.nodes)[0]
            yield self.build_request(plan, links, self.get_useful_streams(plan), sustained=True)

    def _start_multi_stream_tests(self, plan: Plan, stream_count: int) -> ProbeSteps[None]:
        """Test the slowest link of `plan` with several streams, unless other links have shown that they do not help.

        If they helped another link, the remaining links are tested along with the slowest.
        """
        throughput = self.get_throughput(plan)
        slowest_link = throughput.slowest_link.link
        previous = [m for link in throughput.links.values() for m in link.get_multi_stream(sustained=False)]
        if not previous:
            yield self.build_request(plan, [slowest_link], stream_count)
            return
        any_link_gains = any(link.gains_from_streams for link in throughput.links.values())
        if any_link_gains and get_best_gbit(previous) >= MIN_STREAM_GAIN * throughput.gbit:
            untested = [link.link for link in throughput.links.values() if not link.get_multi_stream(sustained=False)]
            links = split_into_rounds([slowest_link, *untested])[0]
            yield self.build_request(plan, links, max(measurement.test.streams for measurement in previous))

    def _sample_missing_links(self, plan: Plan, rounds: Iterable[Sequence[Link]], streams: int = 1) -> ProbeSteps[None]:
        """Request one test for each of `rounds` that has links without a sample of `plan`.

        A single network is tested with `streams` streams, and a multi-rail plan with as many as are useful.
        """
        measured_links = self.get_throughput(plan).links
        for links in rounds:
            if missing := [link for link in links if link not in measured_links]:
                yield self.build_request(plan, missing, self.get_useful_streams(plan) if len(plan) > 1 else streams)
