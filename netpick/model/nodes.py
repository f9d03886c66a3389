"""What a node reports about itself, and the networks that nodes may share."""

import hashlib
import re
from functools import cached_property
from typing import Literal, NamedTuple

from msgspec import Struct, field

from netpick.model import addresses
from netpick.model.groups import group_by
from netpick.model.node_parts import (
    AddressLookups,
    DivertedRoute,
    NodeOptions,
    PodInfo,
    RdmaSupport,
    ResourceLimits,
    StoreConnection,
    TcpSettings,
)
from netpick.model.number_types import NonNegativeInt

Backend = Literal["nccl", "gloo"]
# How a backend comes to use an address: as the interface's first, as its first under NCCL_SOCKET_FAMILY=AF_INET6,
# or in a egress that no exact name selects. Those are the host name's address for Gloo, and for NCCL an alias or the
# address in the subnet of NCCL_COMM_ID.
AddressSelector = Literal["first", "ipv6", "unnamed"]


class Endpoint(NamedTuple):
    """One address that a backend could listen on."""

    interface: "Interface"
    address: str
    selector: AddressSelector = "first"

    @property
    def name(self) -> str:
        return self.interface.name


class Interface(Struct, frozen=True):
    """A network interface with at least one address.

    Attributes:
        addresses: In getifaddrs order, which decides the one that the backends use.
        prefix: The prefix length of the first address.
        mbit: The nominal link speed, or 0 if it is unknown or the device is virtual.
        sysfs_mbit: The speed in sysfs, which NCCL uses even for a virtual device.
    """

    name: str
    addresses: tuple[str, ...]
    prefix: NonNegativeInt = 0
    index: NonNegativeInt = 0
    mtu: NonNegativeInt = 1500
    mbit: NonNegativeInt = 0
    is_up: bool = field(default=True, name="up")
    sysfs_mbit: NonNegativeInt = field(default=0, name="stated_mbit")

    def __post_init__(self) -> None:
        if not [addresses.pack_address(address) for address in self.addresses]:
            raise ValueError("an interface has no address")
        if self.prefix > 8 * len(addresses.pack_address(self.addresses[0])):
            raise ValueError(f"the prefix {self.prefix} is longer than the address {self.addresses[0]}")


class ParticipantInfo(Struct, frozen=True):
    """What one process writes to the store when it joins the rendezvous. Other releases read it too.

    Attributes:
        rdzv_id: torchrun's --rdzv-id, if all nodes must have the same one.
        store_address, store_port: What this process connected to, which NAT may translate.
        source_address, source_port: The local end of that connection.
        joined_at_master: Whether it connected through the master address that it was given.
        is_inferred: Whether its size, rank or endpoint is inferred, and not stated.
    """

    name: str
    node_id: str = field(name="node")
    size: int
    rank: int | None = None
    per_node: bool = False
    purpose: str = "choose"
    backend: Backend | None = None
    override: bool = False
    presets: dict[str, str] = {}
    rdzv_id: str = ""
    store_address: str = field(default="", name="met_at")
    store_port: int = field(default=0, name="met_port")
    source_address: str = field(default="", name="source")
    source_port: int = 0
    joined_at_master: bool = field(default=True, name="met_directly")
    is_inferred: bool = False


class Node(Struct, frozen=True):
    """What one node reports to the leader. A node is one network namespace on one booted kernel.

    Attributes:
        rank: Its node rank.
        machine_id: Equal for nodes that share a kernel, and therefore its CPUs.
        rank_count: The job's processes on this node. 0 if a launcher has yet to start them and has not said how many.
        routes: Maps a peer's address to the local interface that routes to it.
        diverted_routes: The routes to those peers that bypass the interface in the peer's subnet.
        pci_vendors: Maps an interface to its PCI vendor id, if NCCL has defaults for that vendor.
        interface_numa_nodes: Maps an interface to the NUMA node on which NCCL places it. Empty if all share one.
        gpu_numa_nodes: The NUMA node of each GPU that the job was assigned, in order. Empty likewise.
        settings: The user's backend variables, from the environment and NCCL's configuration files.
        typos: Maps a variable that nothing reads to the name that it resembles.
    """

    name: str
    interfaces: tuple[Interface, ...]
    rank: NonNegativeInt = 0
    machine_id: str = field(default="", name="machine")
    rank_count: NonNegativeInt = field(default=1, name="ranks")
    system: str = "Linux"
    versions: dict[str, str] = {}
    has_gpu: bool = field(default=False, name="gpu")
    has_torchcomms: bool = field(default=False, name="torchcomms")
    routes: dict[str, str] = {}
    diverted_routes: tuple[DivertedRoute, ...] = ()
    pci_vendors: dict[str, str] = field(default={}, name="vendors")
    interface_numa_nodes: dict[str, str] = {}
    gpu_numa_nodes: tuple[str, ...] = ()
    settings: dict[str, str] = {}
    typos: dict[str, str] = {}
    options: NodeOptions = NodeOptions()
    limits: ResourceLimits = ResourceLimits()
    tcp: TcpSettings = TcpSettings()
    store_connection: StoreConnection = StoreConnection()
    lookups: AddressLookups = AddressLookups()
    pod: PodInfo = PodInfo()
    rdma: RdmaSupport = field(default=RdmaSupport(), name="rdma_support")

    def get_integer_setting(self, setting: str, default: int) -> int:
        """Parse `setting` as NCCL's strtoll does: hexadecimal, octal or decimal, up to the first other character."""
        if setting not in self.settings:
            return default
        match = re.match(r"\s*([+-]?)(?:0[xX]([0-9a-fA-F]{1,40})|(0[0-7]{0,40})|([0-9]{1,40}))", self.settings[setting])
        if not match:
            return 0
        sign, hexadecimal, octal, decimal = match.groups()
        return int(sign + (hexadecimal or octal or decimal), 16 if hexadecimal else 8 if octal else 10)

    def find_interface(self, address: str) -> Interface | None:
        """Return the interface that has `address`, if any."""
        address = "127.0.0.1" if address.startswith("127.") else address  # Debian's 127.0.1.1 is on no list
        return next((interface for interface in self.interfaces if address in interface.addresses), None)


class Network(Struct, frozen=True, eq=False, dict=True):
    """One endpoint on each node, in the order of `ProbeResults.nodes`.

    Attributes:
        egress_interfaces: The interface through which each node's traffic leaves, or "" if it has no route.
    """

    endpoints: tuple[Endpoint, ...]
    egress_interfaces: tuple[str, ...]

    @cached_property
    def key(self) -> str:
        """The id of this network in `ProbeResults`."""
        description = " ".join(f"{endpoint.name} {endpoint.address}" for endpoint in self.endpoints)
        digest = hashlib.sha256(description.encode(errors="replace")).hexdigest()
        return f"{self.endpoints[0].name} {self.endpoints[0].address} {digest[:8]}"

    @cached_property
    def label(self) -> str:
        names = list(dict.fromkeys(endpoint.name for endpoint in self.endpoints))
        return "/".join([*names[:3], "..."] if len(names) > 3 else names)

    @cached_property
    def misrouted_nodes(self) -> tuple[int, ...]:
        """The nodes whose traffic leaves by another interface than the named one."""
        return tuple(i for i, endpoint in enumerate(self.endpoints) if endpoint.name != self.egress_interfaces[i])

    @cached_property
    def devices(self) -> tuple[str, ...]:
        """The device that carries each node's traffic. eth0:1 is only a label on eth0."""
        pairs = zip(self.egress_interfaces, self.endpoints, strict=True)
        return tuple((egress or endpoint.name).partition(":")[0] for egress, endpoint in pairs)

    @cached_property
    def mbit(self) -> int:
        return min(endpoint.interface.mbit for endpoint in self.endpoints)

    @cached_property
    def mtu(self) -> int:
        return min(endpoint.interface.mtu for endpoint in self.endpoints)

    @cached_property
    def duplicate_address_nodes(self) -> tuple[int, ...]:
        """Nodes that have the same address here, if any do."""
        nodes_by_address = group_by(range(len(self.endpoints)), lambda i: self.endpoints[i].address)
        return next((tuple(nodes) for nodes in nodes_by_address.values() if len(nodes) > 1), ())

    @cached_property
    def is_single_subnet(self) -> bool:
        interface, leader_address, _ = self.endpoints[0]
        return all(
            addresses.count_common_prefix_bits(leader_address, endpoint.address) >= interface.prefix
            for endpoint in self.endpoints
        )

    @cached_property
    def uses_primary_addresses(self) -> bool:
        """Whether interface names alone select it, independent of the interfaces' indices."""
        return not self.is_link_local and all(endpoint.selector == "first" for endpoint in self.endpoints)

    @property
    def is_ipv6(self) -> bool:
        return addresses.is_v6(self.endpoints[0].address)

    @property
    def is_link_local(self) -> bool:
        return addresses.needs_scope(self.endpoints[0].address)

    @cached_property
    def is_selectable_by_name(self) -> bool:
        """Whether some value that netpick could write selects it."""
        return all(endpoint.selector != "unnamed" for endpoint in self.endpoints)
