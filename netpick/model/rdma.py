"""A node's RDMA inventory, the results of the RDMA probes, and the rows that `doctor` and `bench` show.

All of these are saved in files, so a new field needs a default and a renamed one keeps its key.
"""

from dataclasses import dataclass
from typing import Literal

from msgspec import Struct, field

from netpick.model import addresses

RdmaOutcome = Literal[
    "passed",
    "no-gid",  # the entry in the port's GID table is empty
    "mismatch",  # the endpoints differ in link layer or address family, so nothing was sent
    "unresolved",  # the peer's address could not be resolved: NCCL's "error 110"
    "silent",  # no write was acknowledged: NCCL's "status 12"
    "big-frames",  # a small write was acknowledged, and MTU-sized packets were not
    "not-checked",  # the probe itself failed, which says nothing about the network
]


class Gid(Struct, frozen=True):
    """One entry in a port's GID table."""

    index: int
    address: str  # an IPv4-mapped address is written as IPv4
    roce_version: int = 0  # 0 on InfiniBand

    def __post_init__(self) -> None:
        addresses.pack_address(self.address)  # raises ValueError unless it is an IP address


class PciLocation(Struct, frozen=True):
    """The location of a GPU or an adapter in the PCI topology."""

    address: str = ""
    switches: tuple[str, ...] = ()  # the PCI switches above it, from the CPU down
    numa_node: str = field(default="", name="socket")
    gbit: float = 0.0  # the bandwidth of its PCI link; 0 if unknown

    def count_shared_switches(self, other: "PciLocation") -> int:
        return len(set(self.switches).intersection(other.switches))


class RdmaPort(Struct, frozen=True):
    """One port of an RDMA device."""

    device: str
    number: int = 1
    state: str = "ACTIVE"
    link_layer: str = "InfiniBand"  # "Ethernet" is RoCE
    gbit: float = 0.0  # the nominal speed
    driver: str = ""
    pci: str = ""  # the device's PCI address; empty for a software device
    unusable_reason: str = field(default="", name="obstacle")  # why it cannot be opened
    mtu: int = 0  # `mtu` and `gids` are read only when the prober starts
    gids: tuple[Gid, ...] = ()
    location: PciLocation = field(default=PciLocation(), name="place")

    @property
    def name(self) -> str:
        """The port's name in NCCL_IB_HCA. The number is omitted for port 1, since most devices have no other."""
        return self.device if self.number == 1 else f"{self.device}:{self.number}"

    @property
    def is_roce(self) -> bool:
        return self.link_layer == "Ethernet"

    @property
    def is_efa(self) -> bool:
        return self.driver == "efa" or self.device.startswith("efa")

    @property
    def card(self) -> tuple[str, str]:
        """A key that is equal for ports that NCCL merges: those on one card with the same link layer."""
        return self.pci[:-2] or self.device, self.link_layer

    def get_gid(self, index: int) -> Gid | None:
        """Return the entry at `index` in the GID table, or None if it is empty."""
        return next((gid for gid in self.gids if gid.index == index), None)


class RdmaInventory(Struct, frozen=True):
    """One node's RDMA ports, GPUs and network plugin."""

    # False in older surveys, which have only the other fields of `RdmaSupport`.
    is_populated: bool = field(default=False, name="listed")
    ports: tuple[RdmaPort, ...] = ()
    slingshot: bool = False
    plugin_file: str = ""  # the path at which `RdmaSupport.plugin` was found
    memlock: int | None = None  # bytes that a process may lock; None if unlimited
    probe_error: str = field(default="", name="probe_fault")  # why the prober could not start
    gpus: tuple[PciLocation, ...] = ()  # ordered by PCI address
    # The indexes into `gpus` that Slurm or CUDA_VISIBLE_DEVICES assigns to the job; empty if neither does.
    assigned_gpus: tuple[int, ...] = field(default=(), name="named_gpus")
    gpu_direct: bool = False
    nvswitch: bool = False
    multi_node_nvlink: bool = False


class RdmaEndpoint(Struct, frozen=True, order=True):
    """One end of an RDMA connection."""

    node: int  # an index into `ProbeResults.nodes`
    port: str  # `RdmaPort.name`
    gid_index: int = field(name="gid")


class RdmaProbe(Struct, frozen=True):
    """The result of writing in both directions over one reliable connection. If `a == b`, it is a self-test."""

    a: RdmaEndpoint
    b: RdmaEndpoint
    outcome: RdmaOutcome
    detail: str = ""
    # The link was still failing when NCCL would have stopped retrying.
    outlasted_nccl_timeout: bool = field(default=False, name="patient")


class RdmaThroughput(Struct, frozen=True):
    """The write throughput from `src` to `dst`."""

    src: RdmaEndpoint
    dst: RdmaEndpoint
    gbit: float | None  # the best sample; None if no measurement succeeded


class RdmaProbeResults(Struct, frozen=True):
    """The results of the probes between the nodes' ports."""

    started: bool = False  # the nodes that have RDMA were asked to open their ports
    probes: tuple[RdmaProbe, ...] = ()
    error: str = field(default="", name="fault")  # only in older surveys: why the check ended early
    # Every port was probed, and the job is assumed to use every GPU.
    full_check: bool = field(default=False, name="thorough")
    throughputs: tuple[RdmaThroughput, ...] = field(default=(), name="rates")  # measured only for `min_gbit`


class AdapterRow(Struct, frozen=True):
    """One port in `doctor`'s report."""

    node: str
    adapter: str
    link_layer: str
    gbit_per_s: float  # the nominal speed
    mtu: int  # 0 if the port was not opened
    gid_index: int | None  # the index that NCCL would use without netpick; None if the GIDs were not read
    address: str  # the GID at `gid_index`; "" if that entry is empty
    status: str = field(name="verdict")
    carries_job: str = ""  # "yes", "likely", "no", or "" if unknown


@dataclass(frozen=True)
class RdmaLinkResult:
    """One direction of a link between two adapters, as measured by `bench`. `src` and `dst` are node ranks."""

    src: int
    dst: int
    adapter: str
    peer_adapter: str
    outcome: RdmaOutcome = "passed"
    gbit_per_s: float | None = None  # None if the throughput could not be measured
    detail: str = ""
