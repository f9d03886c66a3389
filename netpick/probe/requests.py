"""The requests that the leader sends to each node's `ProbeAgent`, and their replies."""

from msgspec import Struct

from netpick.model import Backend, ConnectFailure, Node, RetryPolicy
from netpick.rendezvous import RequestType

MAX_STREAMS_PER_FLOW = 64
MAX_PATH_TEST_S = 20.0
MAX_NETWORKS_PER_PATH_TEST = 4  # bounds the open sockets, and the load on a NIC that several networks share
SLOW_LOOKUP_TIMEOUT_S = 30.0  # the C library gives up on three unresponsive DNS servers within this


class DescribeParams(Struct, frozen=True):
    """Asks a node to open its probe listener and describe itself."""

    token: str  # in hex; it authenticates the job's probes, so `__repr__` keeps it out of logs
    node_index: int
    leader_addresses: tuple[str, ...]  # the node looks up its route to each

    def __repr__(self) -> str:
        return f"DescribeParams(node_index={self.node_index}, leader_addresses={self.leader_addresses})"


class ProbeTarget(Struct, frozen=True):
    """One node's probe listener, on one network."""

    node_index: int
    address: str
    port: int
    mtu: int
    rank_count: int = 1  # as in Node. Unless it is 1, the node also connects to itself.
    scope_id: int = 0  # the target's own interface index, which the backends pass on unchanged


class ProbeTargets(Struct, frozen=True):
    """The nodes to connect to on one network. `targets` includes the node that receives the request."""

    targets: tuple[ProbeTarget, ...]
    master_address: str = ""  # if set, also check that `master_port` accepts connections there
    master_port: int = 0


class ConnectivityParams(Struct, frozen=True):
    """Asks a node to connect to its peers on several networks at once."""

    networks: tuple[ProbeTargets, ...]
    backend: Backend  # determines the direction of each connection
    retry_policy: RetryPolicy
    node_count: int  # scales the timeouts
    timeout_s: float = 0.0  # for a peer that does not respond; the "quick" policy ignores it
    report_all_failures: bool = False  # continue after the first failure, and do not truncate the list


class ConnectivityReport(Struct, frozen=True):
    """The result of one node's connectivity check on one network."""

    failed_count: int = 0  # of the connections that the backend requires
    pending_count: int = 0
    failures: tuple[ConnectFailure, ...] = ()
    rtt: float = 0.0  # to the farthest peer, in seconds
    master_port_open: bool = False
    nat_address: str = ""  # this node's address as a peer saw it, if that differs from the source address


class Flow(Struct, frozen=True):
    """One node's end of the parallel TCP streams to or from one peer."""

    first_stream_id: int
    is_sender: bool
    interface: str  # the egress interface
    peer: ProbeTarget | None = None  # None if the peer initiates the connections


class ThroughputParams(Struct, frozen=True):
    """Asks a node to run several flows at once."""

    flows: tuple[Flow, ...]
    duration_s: float
    min_duration_s: float = 0.0  # if above 0, a flow may stop after this long, once its throughput is steady
    ping_count: int = 0  # if above 0, measure this many round trips instead of the throughput
    stream_count: int = 1  # per flow
    warmup_fraction: float = 0.25  # the initial part of the duration that the throughput excludes


class FlowStats(Struct, frozen=True):
    """The measurements at one end of a flow. Only the receiver has `gbit`; only the sender `retransmits` and `rtts`."""

    gbit: float = 0.0
    cpu_fraction: float = 0.0  # of the time, for which a stream's thread ran
    cpu_wait_fraction: float = 0.0  # of the time, for which it waited for a CPU
    retransmits: int | None = None
    rtts: tuple[float, ...] = ()  # seconds
    background_gbit: float = 0.0  # other traffic on the interface during the test
    network_limited_s: float | None = None  # how long the sender's streams waited for the network alone, on average
    elapsed_s: float = 0.0  # from the receiver's first byte to its last
    min_stream_ratio: float = 1.0  # the bytes of the slowest stream, as a fraction of the mean


class PathFlow(Struct, frozen=True):
    """One node's end of a path test. The sender, which initiates the connections, is the end that has a `peer`."""

    first_stream_id: int
    peer: ProbeTarget | None = None
    gbit: float = 0.0  # the link's throughput, which sets the size of a burst and the pace of a loss test
    slow_ratio: float = 0.0  # a path is slow below this fraction of the other paths' throughput


class PathParams(Struct, frozen=True):
    """Asks a node to run several path tests at once: scans, or with `segment_count` loss tests."""

    flows: tuple[PathFlow, ...]
    port_count: int  # connections per flow
    burst_s: float = 0.0  # how long a scan sends on each
    segment_count: int = 0  # per flow


class PathStats(Struct, frozen=True):
    """The sender's result of a path test. `port_count` is 0 if the test did not complete."""

    port_count: int = 0
    slow_port_count: int = 0
    slow_port: int = 0  # the slowest source port, if any is slow
    slow_gbit: float = 0.0  # its throughput
    fast_gbit: float = 0.0  # that of a healthy port
    sent_segments: int = 0  # 0 if the kernel does not count them
    lost_segments: int = 0


GET_NODE_INFO = RequestType("introduce", bool, Node)  # opens no listener and does no name lookup; the body is unused
DESCRIBE_NODE = RequestType("describe", DescribeParams, Node)
CHECK_CONNECTIVITY = RequestType("dial", ConnectivityParams, tuple[ConnectivityReport, ...])
MEASURE_THROUGHPUT = RequestType("flood", ThroughputParams, tuple[FlowStats, ...])
TEST_PATHS = RequestType("paths", PathParams, tuple[PathStats, ...])
MEASURE_PATH_MTU = RequestType("frame", ProbeTarget, int)
