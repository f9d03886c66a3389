"""The groups of fields in a `Node`. A saved survey holds them flat, so their JSON keys must all differ."""

import re
from typing import Annotated

from msgspec import Meta, Struct, field

from netpick.model.number_types import NonNegativeFloat, NonNegativeInt
from netpick.model.rdma import RdmaInventory

_IANA_EPHEMERAL_PORTS = (49152, 65535)
_Subnet = Annotated[str, Meta(pattern=r"^[0-9a-f.:]+/[0-9]{1,3}$")]


class NodeOptions(Struct, frozen=True):
    """The options that the node's process was given."""

    streams: NonNegativeInt = 0  # 0 unless `streams` is a number
    auto_streams: bool = False  # `streams` is "auto"
    min_gbit: NonNegativeFloat = 0.0
    interface_patterns: tuple[str, ...] = field(default=(), name="wanted")  # the `interfaces` option


class ResourceLimits(Struct, frozen=True):
    """The CPUs, file descriptors and threads that the node's process may use. 0 means unknown."""

    cpu_count: NonNegativeInt = field(default=1, name="cpus")
    usable_cores: NonNegativeFloat = field(default=0.0, name="cores")  # after CPU affinity and the cgroup's quota
    open_files: NonNegativeInt = 0  # the soft limit
    max_open_files: NonNegativeInt = field(default=0, name="most_open_files")  # the hard limit
    available_tasks: NonNegativeInt = field(default=0, name="spare_tasks")  # threads that it may still start

    @property
    def max_concurrent_senders(self) -> int:
        """How many nodes on this machine can send at once before its CPUs limit the throughput."""
        return 2 * max(self.cpu_count, 1)


class TcpSettings(Struct, frozen=True):
    """The node's listening ports and TCP behaviour."""

    probe_port: NonNegativeInt = field(default=0, name="port")
    port_range: str = ""  # the ephemeral ports, on which the backends listen, as "32768-60999"
    probes_mtu: bool = False  # tcp_mtu_probing is on, so TCP passes an MTU black hole after some seconds

    @property
    def ephemeral_ports(self) -> tuple[int, int]:
        """The first and last port of `port_range`. macOS and Windows report none, and use IANA's range."""
        match = re.fullmatch(r"(\d{1,5})-(\d{1,5})", self.port_range)
        return (int(match[1]), int(match[2])) if match else _IANA_EPHEMERAL_PORTS


class StoreConnection(Struct, frozen=True):
    """The node's connection to the rendezvous store, as the node sees it. NAT may translate either end."""

    store_address: str = field(default="", name="met_at")
    store_port: NonNegativeInt = field(default=0, name="met_port")
    source_address: str = field(default="", name="met_from")


class DivertedRoute(Struct, frozen=True):
    """A route that sends the traffic for `peer` through `egress_device`, although `interface` is in its `subnet`."""

    peer: str
    subnet: _Subnet
    interface: str
    egress_device: str
    destination: _Subnet  # of the routing table's entry
    table: NonNegativeInt


class CommId(Struct, frozen=True):
    """How a node resolves NCCL_COMM_ID."""

    root: str = ""  # the address in it; empty if it is malformed or does not resolve
    local: str = ""  # the node's first address in the subnet of `root`, if any


class AddressLookups(Struct, frozen=True):
    """Name resolution on the node. None means that the variable is unset or the lookup did not finish in time."""

    hostname_address: str | None = None
    master_addr: str | None = field(default=None, name="master")  # the value of MASTER_ADDR
    master_addresses: tuple[str, ...] | None = None  # what `master_addr` resolves to
    comm_id: CommId | None = None


class PodInfo(Struct, frozen=True):
    """The node's Kubernetes pod. The defaults stand for a node that is no pod, or is on its host's network."""

    has_pod_network: bool = False
    pod_namespace: str = ""  # empty if unknown
    pod_label: str = ""  # KEY=VALUE of a label that the pod's controller sets, or empty if unknown


class RdmaSupport(Struct, frozen=True):
    """The node's RDMA devices and NCCL network plugin."""

    active_devices: tuple[str, ...] = field(default=(), name="rdma")  # those with an active port
    missing_requirement: str = field(default="", name="rdma_lacks")  # what NCCL would need to open them
    plugin: str = ""
    inventory: RdmaInventory = field(default=RdmaInventory(), name="fabric")
