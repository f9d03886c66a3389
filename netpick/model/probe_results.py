"""What the probes observed. A network without a check or test here was not probed, which differs from failing."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from netpick.model.nodes import Backend, Node
from netpick.model.number_types import NonNegativeFloat, NonNegativeInt
from netpick.model.rdma import RdmaProbeResults

MAX_FAILURES_PER_NODE = 4  # a connectivity check lists this many from each node, and only counts the rest
ConnectOutcome = Literal[
    "dropped",  # no answer to the SYN
    "refused",  # a reset
    "rejected",  # an ICMP error, or a local firewall rule
    "no-route",
    "stranger",  # a process other than the peer's probe listener answered
    "silent",  # it connected, and nothing came back
    "big-frames",  # a small message came back and a full frame did not
]
RetryPolicy = Literal[
    "quick",  # return early, and leave slow connections pending
    "settled",  # wait until each connection has succeeded or timed out
    "repeated",  # keep retrying the connections that failed
    "patient",  # retry those once more, in both directions
    "timed",  # connect again where it succeeded, for another round-trip time
]


class ConnectFailure(Struct, frozen=True):
    """A failed connection from node `src` to node `dst`, which are indices into `ProbeResults.nodes`.

    Attributes:
        is_required: False if the backend never connects in this direction.
        is_delayed: Whether the error took a second or more, as when no host answers ARP.
    """

    src: NonNegativeInt
    dst: NonNegativeInt
    outcome: ConnectOutcome
    is_required: bool = field(default=True, name="needed")
    is_delayed: bool = field(default=False, name="late")

    @property
    def is_unanswered(self) -> bool:
        """Whether nothing responded, so that a retry may succeed."""
        return self.outcome in ("dropped", "silent") or (self.outcome == "rejected" and self.is_delayed)


class ConnectivityCheck(Struct, frozen=True):
    """One round of connections across a network, in the directions that `backend` needs.

    Attributes:
        network: A `Network.key`.
        all_pairs: Whether all pairs were checked, or only neighbors in a ring.
        median_rtt_s: The median of each node's longest round-trip time.
        elapsed_s: The time from the start of the first check to the end of this one.
        master_port_clients: The nodes that reached the master port, if that was checked.
        path_mtu: The largest frame that passes an MTU black hole, if that was measured.
        nat_addresses: Maps a node's index to its address after NAT.
    """

    network: str
    backend: Backend
    all_pairs: bool = field(name="everyone")
    retry_policy: RetryPolicy = field(default="quick", name="effort")
    failed_count: NonNegativeInt = field(default=0, name="failed")
    pending_count: NonNegativeInt = field(default=0, name="pending")
    failures: tuple[ConnectFailure, ...] = field(default=(), name="faults")
    max_rtt_s: NonNegativeFloat = field(default=0.0, name="rtt")
    median_rtt_s: NonNegativeFloat = field(default=0.0, name="usual_rtt")
    elapsed_s: NonNegativeFloat = field(default=0.0, name="waited")
    master_port_open: bool = False
    master_port_clients: tuple[int, ...] = field(default=(), name="master_port_from")
    path_mtu: NonNegativeInt = field(default=0, name="largest_frame")
    nat_addresses: dict[str, str] = field(default={}, name="seen_as")


class ThroughputSample(Struct, frozen=True):
    """The throughput from `src` to `dst`. Over several networks, it is the total that their shares of traffic allow.

    Attributes:
        loss: The approximate fraction of segments that were retransmitted.
        cpu_starved: Whether the probe's threads had to wait for a CPU.
        background_gbit: Other traffic on the two interfaces, from their counters.
        core_gbit: The throughput per core, from the CPU time of the busier end. 0 if unknown.
        min_stream_ratio: The bytes of the slowest stream, as a fraction of the mean over the streams.
    """

    src: NonNegativeInt
    dst: NonNegativeInt
    gbit: NonNegativeFloat
    cpu_limited: bool = False
    loss: NonNegativeFloat = 0.0
    cpu_starved: bool = field(default=False, name="starved")
    background_gbit: NonNegativeFloat = field(default=0.0, name="other_gbit")
    core_gbit: NonNegativeFloat = 0.0
    min_stream_ratio: NonNegativeFloat = 1.0


class ThroughputTest(Struct, frozen=True):
    """One round of simultaneous transfers, with a sample for each link.

    Attributes:
        networks: The keys of the networks that were loaded together. A repeated one carried several shares.
        streams: TCP streams on each network.
        is_sustained: Whether it outlasted a token bucket's burst, and was timed at its end.
        duplex: Whether nodes sent and received at once, which lowers the samples.
    """

    networks: tuple[str, ...]
    duration_s: NonNegativeFloat = field(name="seconds")
    samples: Annotated[tuple[ThroughputSample, ...], Meta(min_length=1)]
    streams: Annotated[int, Meta(ge=1)] = 1
    is_sustained: bool = field(default=False, name="long")
    duplex: bool = False


class PathScan(Struct, frozen=True):
    """A comparison of `port_count` source ports from `src` to `dst` on `network`, which is a `Network.key`.

    Each port sent alone, so neither a hash collision nor unfair sharing can make it slow.

    Attributes:
        slow_port_count: The ports that were reproducibly slower than the others.
        slow_gbit: The throughput of the slowest of those. 0 if there is none, or if it stalled.
    """

    network: str
    src: NonNegativeInt
    dst: NonNegativeInt
    port_count: NonNegativeInt = 0
    slow_port_count: NonNegativeInt = 0
    slow_gbit: NonNegativeFloat = 0.0


class ProbeResults(Struct, frozen=True):
    """All the input of a decision, which is saved as a survey. `nodes[0]` is the leader's node.

    Attributes:
        master: The master address as the user or the launcher gave it.
        joined_at_master: False if some rank joined at another address, or rank 0 is not on the leader's node.
        store_client_addresses: The source addresses of the store's connections, as the leader's kernel sees them.
        per_node: Whether one process stood for each node, as with `run` and `env`.
        per_rank_settings: The variables that differ between the ranks of one node.
        retry_timeout_s: How long unanswered connections are retried before the job gets an error.
        path_scans: None in surveys from releases that did not scan paths.
    """

    nodes: tuple[Node, ...]
    backend: Backend = "gloo"
    backend_is_explicit: bool = field(default=False, name="backend_stated")
    override: bool = False
    launcher: str = ""
    master: str = ""
    master_port: NonNegativeInt = 29500
    joined_at_master: bool = field(default=True, name="met_at_master")
    store_client_addresses: tuple[str, ...] = field(default=(), name="callers")
    per_node: bool = False
    per_rank_settings: tuple[str, ...] = field(default=(), name="per_rank")
    retry_timeout_s: NonNegativeFloat = field(default=0.0, name="patience")
    connectivity_checks: tuple[ConnectivityCheck, ...] = field(default=(), name="sweeps")
    throughput_tests: tuple[ThroughputTest, ...] = field(default=(), name="trials")
    rdma: RdmaProbeResults = RdmaProbeResults()
    path_scans: tuple[PathScan, ...] | None = None

    def validate_indices(self) -> None:
        """Raise ValueError if the node ranks or indices are inconsistent, as they may be in a damaged file."""
        count = len(self.nodes)
        if not count or sorted(node.rank for node in self.nodes) != list(range(count)):
            raise ValueError("the nodes are not ranked from 0")
        failures = (failure for check in self.connectivity_checks for failure in check.failures)
        samples = (sample for test in self.throughput_tests for sample in test.samples)
        indices = {index for failure in failures for index in (failure.src, failure.dst)}
        indices |= {index for sample in samples for index in (sample.src, sample.dst)}
        for check in self.connectivity_checks:
            indices.update(check.master_port_clients)
        if not indices <= set(range(count)):
            raise ValueError("a probe names a node that is not listed")
        ports = {(index, port.name) for index, node in enumerate(self.nodes) for port in node.rdma.inventory.ports}
        endpoints = [endpoint for probe in self.rdma.probes for endpoint in (probe.a, probe.b)]
        endpoints += [endpoint for throughput in self.rdma.throughputs for endpoint in (throughput.src, throughput.dst)]
        if unknown := next((each for each in endpoints if (each.node, each.port) not in ports), None):
            raise ValueError(
                f"an RDMA probe names port {unknown.port!r:.60} of node {unknown.node}, which is not listed"
            )

    @property
    def node_names(self) -> tuple[str, ...]:
        """The names, in the order of the node ranks."""
        return tuple(node.name for node in sorted(self.nodes, key=lambda node: node.rank))

    @property
    def has_gpus(self) -> bool:
        return any(node.has_gpu for node in self.nodes)

    @property
    def has_auto_streams(self) -> bool:
        """Whether every node has the option `streams="auto"`."""
        return all(node.options.auto_streams for node in self.nodes)

    @property
    def min_gbit(self) -> float:
        """The highest `min_gbit` option of any node, or 0 if none has one."""
        return max(node.options.min_gbit for node in self.nodes)

    @property
    def rank_zero_index(self) -> int:
        """The index of the node that has rank 0."""
        return next(i for i, node in enumerate(self.nodes) if node.rank == 0)
