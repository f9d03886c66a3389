"""The results of `bench`. Their JSON is a released format: add fields with defaults, and remove none."""

from dataclasses import dataclass

from netpick.model.device_status import DeviceActivity
from netpick.model.groups import compute_upper_quartile, group_by
from netpick.model.outputs import Diagnosis
from netpick.model.rdma import RdmaLinkResult

SLOW_LINK_RATIO = 0.75  # a link is slow below this fraction of a healthy link's throughput


@dataclass(frozen=True)
class DegradedPath:
    """The evidence that a link's throughput depends on the source port.

    Attributes:
        source_port: The slowest port.
        slow_ports: How many of the link's `source_ports` were slow.
        gbit_per_s: The throughput of `source_port`.
        healthy_gbit_per_s: That of a healthy port.
    """

    source_port: int
    slow_ports: int
    gbit_per_s: float
    healthy_gbit_per_s: float


@dataclass(frozen=True)
class LinkResult:
    """The measurements of one direction between two nodes, on one network.

    Attributes:
        src: The sender's node rank.
        dst: The receiver's node rank.
        interface: The sender's interface.
        gbit_per_s: The throughput, or 0 if the link is broken.
        network: The network's name in the report.
        rtt_median_ms: The median round-trip time, if it was measured.
        rtt_p99_ms: Its 99th percentile.
        retransmits: The sender's TCP retransmits, or None if its operating system does not report them.
        cpu_limited: Whether netpick's CPU use limited the throughput, so that the link may be faster.
        retested: Whether the link was measured again, in isolation.
        broken: The error that was observed, or "" if the link works.
        loss: The fraction of packets that it loses at a low load, or None if that was not tested.
        source_ports: The number of source ports whose paths were compared.
        degraded_path: Set if some of those are slow.
        other_gbit_per_s: Other traffic at its ends, for a link in `BenchResult.in_use`.
        baseline_gbit_per_s: The throughput in the baseline, if it was compared with one.
    """

    src: int
    dst: int
    interface: str
    gbit_per_s: float
    network: str = ""
    rtt_median_ms: float | None = None
    rtt_p99_ms: float | None = None
    retransmits: int | None = None
    cpu_limited: bool = False
    retested: bool = False
    broken: str = ""
    loss: float | None = None
    source_ports: int = 0
    degraded_path: DegradedPath | None = None
    other_gbit_per_s: float = 0.0
    baseline_gbit_per_s: float | None = None


@dataclass(frozen=True)
class BaselineComparison:
    """A summary of the comparison with an earlier result.

    Attributes:
        time: When the earlier run ended.
        link_count: The links that were compared.
        regression_count: Those of them that are clearly worse.
        median_ratio: The median of their throughput relative to the earlier one.
        new_hosts: The nodes that only this result has.
        missing_hosts: The nodes that only the earlier result has.
    """

    time: str = ""
    link_count: int = 0
    regression_count: int = 0
    median_ratio: float | None = None
    new_hosts: tuple[str, ...] = ()
    missing_hosts: tuple[str, ...] = ()


@dataclass(frozen=True)
class RingRound:
    """One concurrent measurement of all links of a ring."""

    order: tuple[int, ...]  # node ranks
    gbit: tuple[float, ...]  # the throughput between each node and the next


@dataclass(frozen=True)
class Ring:
    """The measurements of the search for a faster node order. The first round is in the job's own order."""

    network: str
    rounds: tuple[RingRound, ...]
    alone_gbit: float = 0.0  # the throughput of the job's slowest link while no other link is active

    def __post_init__(self) -> None:
        if not self.rounds or not self.order:
            raise ValueError("the ring has no rounds, or an empty `order`")
        ranks = sorted(set(self.order))
        for ring_round in self.rounds:
            if sorted(ring_round.order) != ranks or len(ring_round.gbit) != len(ranks):
                raise ValueError("each of the ring's rounds must list every rank once, with one `gbit` value each")
            if min(ring_round.gbit) <= 0:
                raise ValueError("the ring has a `gbit` value that is not positive")

    @property
    def order(self) -> tuple[int, ...]:
        """The job's own order."""
        return self.rounds[0].order

    @property
    def peak_gbit(self) -> float:
        """The highest throughput of any link, which stands for that of an uncongested one."""
        return max(self.alone_gbit, *(max(ring_round.gbit) for ring_round in self.rounds))


@dataclass(frozen=True)
class BenchResult:
    """The result of `bench()`, and the JSON of `netpick bench`.

    Attributes:
        nodes: The node names, by node rank.
        links: The TCP links, each measured while its two nodes were in no other test.
        all_at_once: The TCP links that were measured while all nodes sent.
        findings: The diagnoses of slow or broken nodes and links.
        notes: What was skipped, and why.
        streams: The number of TCP streams on each link.
        seconds: The duration of the measurements.
        slowest_gbit_per_s: The throughput of `slowest_link`.
        interrupted: Whether this process was interrupted.
        stopped: Why the result is partial, or None if it is complete.
        slowest_link: The slowest link of the whole cluster, even where `links` has only this node's.
        rdma: The RDMA links.
        ring: The search for a faster node order, if it ran.
        min_gbit: The threshold for every link, or 0 if there was none.
        gate: Why the threshold check failed, or None.
        good_ranks: The nodes that pass, in the fastest known order.
        good_hosts: The same nodes, by the user's names for them.
        bad_hosts: The hosts that are faulty, or on which netpick could not be started.
        slurm: Whether those names are Slurm node names.
        time: When the run ended, in UTC as ISO 8601.
        release: netpick's version.
        format: The type of a saved file.
        version: The version of that format.
        in_use: The links that carried other traffic. They were not measured, and are not in `links`.
        devices: The addresses, speed and counters of the measured interfaces and of the RDMA ports.
        interfaces: The `interfaces` option.
        baseline: The comparison with a baseline, if there was one.
        regression: Why that comparison failed, or None.
    """

    nodes: tuple[str, ...]
    links: tuple[LinkResult, ...] = ()
    all_at_once: tuple[LinkResult, ...] = ()
    findings: tuple[Diagnosis, ...] = ()
    notes: tuple[str, ...] = ()
    streams: int = 1
    seconds: float = 0.0
    slowest_gbit_per_s: float = 0.0
    interrupted: bool = False
    stopped: Diagnosis | None = None
    slowest_link: LinkResult | None = None
    rdma: tuple[RdmaLinkResult, ...] = ()
    ring: Ring | None = None
    min_gbit: float = 0.0
    gate: Diagnosis | None = None
    good_ranks: tuple[int, ...] = ()
    good_hosts: tuple[str, ...] = ()
    bad_hosts: tuple[str, ...] = ()
    slurm: bool = False
    time: str = ""
    release: str = ""
    format: str = "netpick-bench"
    version: int = 1
    in_use: tuple[LinkResult, ...] = ()
    devices: tuple[DeviceActivity, ...] = ()
    interfaces: tuple[str, ...] = ()
    baseline: BaselineComparison | None = None
    regression: Diagnosis | None = None

    def __post_init__(self) -> None:
        tcp_links = (*self.links, *self.in_use, *self.all_at_once, *filter(None, [self.slowest_link]))
        ranks = {rank for link in tcp_links for rank in (link.src, link.dst)}
        ranks |= {rank for link in self.rdma for rank in (link.src, link.dst)}
        ranks |= {*self.good_ranks, *(device.rank for device in self.devices), *(self.ring.order if self.ring else ())}
        if unknown_ranks := ranks - set(range(len(self.nodes))):
            raise ValueError(f"node rank {min(unknown_ranks)} is not in `nodes`")
        if any(link.gbit_per_s < 0 for link in tcp_links):
            raise ValueError("a link has a negative `gbit_per_s`")

    @property
    def failures(self) -> tuple[Diagnosis, ...]:
        """The reasons for which `netpick bench` exits with 1."""
        return tuple(filter(None, (self.stopped, self.gate, self.regression)))

    def group_links_by_network(self) -> dict[str, list[LinkResult]]:
        return group_by(self.links, lambda link: link.network)


def get_typical_gbit(links: list[LinkResult]) -> float:
    """Return the upper quartile of the throughput of the `links` that work."""
    return compute_upper_quartile(link.gbit_per_s for link in links if not link.broken)
