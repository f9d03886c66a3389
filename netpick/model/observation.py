"""What `doctor` observes without sending test traffic. Reports and surveys save it: keep the keys."""

from typing import Literal

from msgspec import Struct

from netpick.model.device_status import DeviceActivity

JobState = Literal[
    "unknown",  # the connections could not be read
    "not found",
    "stalled",  # a link does not deliver the job's data
    "blocked",  # a process is stopped, or does not read
    "active",
    "waiting",  # no data moved, and some is queued or being retransmitted
    "idle",
]


class JobProcess(Struct, frozen=True):
    """A process of the running job."""

    pid: int
    name: str
    is_stopped: bool = False


class PeerTraffic(Struct, frozen=True):
    """The job's TCP connections between one node's interface and one peer, as that node saw them during the interval.

    Attributes:
        peer: The peer's node name, or its address if it does not run `doctor`.
        address, peer_address: The two ends of the most significant connection.
        is_active: Whether any connection carried more than heartbeats.
        gbit_per_s: The throughput of the data that the peer acknowledged.
        total_bytes: What was sent and received since the connections were opened, except on the store's.
        idle_s: The time since the connection with the most data last carried any.
        stalled_s: A lower bound on how long the peer has acknowledged nothing, or 0 if no connection is stalled.
        unacked_bytes: The data that was queued for the peer throughout the interval.
        unread_bytes: The data that `process` left in its receive queues throughout the interval.
        process: The owner of the most significant connection, or None if it is not visible.
    """

    node: str
    peer: str
    interface: str
    address: str = ""
    peer_address: str = ""
    connection_count: int = 1
    is_active: bool = False
    gbit_per_s: float = 0.0
    sent_segments: int = 0
    retransmits: int = 0
    total_bytes: int = 0
    idle_s: float = 0.0
    stalled_s: float = 0.0
    unacked_bytes: int = 0
    unread_bytes: int = 0
    process: JobProcess | None = None

    @property
    def retransmit_ratio(self) -> float:
        return self.retransmits / max(self.sent_segments, self.retransmits, 1)

    @property
    def has_stopped_process(self) -> bool:
        return self.process is not None and self.process.is_stopped

    @property
    def significance(self) -> tuple[float, ...]:
        """A sort key that is highest for the traffic that a truncated list must keep."""
        return (
            self.stalled_s,
            self.has_stopped_process,
            self.is_active,
            self.retransmits,
            self.gbit_per_s,
            self.unread_bytes,
            self.unacked_bytes,
            self.total_bytes,
        )


class Observation(Struct, frozen=True):
    """Two readings of the nodes' TCP connections and device counters. Its size does not depend on the job's.

    Attributes:
        nodes: The observed nodes' names, which `DeviceActivity.rank` indexes.
        interval_s: The time between the readings.
        connection_count: The ends of the job's connections, including those that `traffic` omits.
        traffic: The most significant first.
        omitted_traffic_count: The entries that were cut from `traffic`.
        devices: The RDMA ports, and the interfaces that had traffic or errors.
        not_checked: What could not be read, and why.
        is_complete: Whether the connections could be read on every node.
    """

    nodes: tuple[str, ...]
    interval_s: float = 0.0
    connection_count: int = 0
    traffic: tuple[PeerTraffic, ...] = ()
    omitted_traffic_count: int = 0
    devices: tuple[DeviceActivity, ...] = ()
    not_checked: tuple[str, ...] = ()
    is_complete: bool = True

    def __post_init__(self) -> None:
        if any(not 0 <= device.rank < len(self.nodes) for device in self.devices):
            raise ValueError("a device's `rank` is not in the observation's `nodes`")

    @property
    def rdma_ports(self) -> list[DeviceActivity]:
        return [device for device in self.devices if device.status.is_rdma]


class JobSummary(Struct, frozen=True):
    """What an `Observation` shows about the running job.

    Attributes:
        state: The state of its TCP connections.
        interfaces: The interfaces that carry its TCP data, or carried it before it stopped moving.
        notes: The same in sentences.
    """

    state: JobState
    interfaces: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
