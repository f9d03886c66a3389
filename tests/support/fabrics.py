"""Simulated RDMA clusters, on which the real RDMA coordinator and decision code run.

None of these inventories was recorded. They follow what the kernel and the vendors document for such hardware.
"""

from collections import Counter

from msgspec import Struct, field
from msgspec.structs import replace

from netpick import rdma
from netpick.model import ProbeResults
from netpick.model.rdma import Gid, PciLocation, RdmaInventory, RdmaPort
from netpick.rdma import prober
from netpick.rdma.prober import EndpointResult
from netpick.variables import find_variable
from tests.support import simulated
from tests.support.nodes import update_node

TCP_NETWORKS = [simulated.NetworkSpec("eth0", 1), simulated.NetworkSpec("eth1", 10)]
SOCKET_VARIABLES = {"NCCL_NET": "Socket", "NCCL_NET_PLUGIN": "none"}
_FIRST_RAIL_BUS = 0x18


def make_roce_port(device, node, rail=0, **overrides):
    """Return an mlx5 port whose GID table has a link-local and then an IPv4 address, each as RoCE v1 and v2."""
    link_local, ipv4 = f"fe80::{rail + 1:x}:{node + 1:x}", f"10.{100 + rail}.{node // 250}.{node % 250 + 1}"
    gids = (Gid(0, link_local, 1), Gid(1, link_local, 2), Gid(2, ipv4, 1), Gid(3, ipv4, 2))
    return replace(_make_mlx5_port(device, rail, "Ethernet", gids), **overrides)


def make_infiniband_port(device, node, rail=0, **overrides):
    gids = (Gid(0, f"fe80::a088:c203:{rail + 1:x}:{node + 1:x}"),)
    return replace(_make_mlx5_port(device, rail, "InfiniBand", gids), **overrides)


def make_efa_port(device="rdmap79s0"):
    return RdmaPort(device, link_layer="Unknown", gbit=100, driver="efa")


def make_rails(rail_count, make_port=make_roce_port):
    """Return a `FakeFabric.get_ports` function that gives each node `rail_count` ports."""
    return lambda node: [make_port(f"mlx5_{rail}", node, rail) for rail in range(rail_count)]


def make_hca_variable(*device_numbers):
    return {"NCCL_IB_HCA": "=" + ",".join(f"mlx5_{number}" for number in device_numbers)}


def are_assignable(variables):
    """Return whether a rank accepts all of `variables` from the leader."""
    return all((validator := find_variable(name).validator) and validator(value) for name, value in variables.items())


def _make_mlx5_port(device, rail, link_layer, gids):
    address = f"0000:{_FIRST_RAIL_BUS + rail:02x}:00.0"
    location = PciLocation(address, switches=(str(rail),))
    return RdmaPort(
        device, link_layer=link_layer, gbit=400, driver="mlx5_core", pci=address, mtu=4096, gids=gids, location=location
    )


class FakeEndpoint(Struct, frozen=True):
    node: int
    port: RdmaPort
    gid: Gid | None


class FakeFabric(Struct, dict=True):
    """A fake `LeaderSession` that replies to RDMA requests as the probers of `node_count` nodes would.

    Attributes:
        get_ports: Returns a node's ports, given its index.
        get_overrides: Returns other fields of a node's `Node` or `RdmaInventory`, given its index.
        settings: The NCCL variables of every node.
        gpu_count: GPU i shares a PCI switch with rail i, on an HGX board. None gives one GPU per rail.
        is_routed: All rails share one switch. Otherwise each rail has its own.
        cabling_faults: Maps (node, device) to the rail to which it is cabled by mistake, or to None if unplugged.
        is_dropped: Returns whether the network drops writes between two `FakeEndpoint` values.
        responds_slowly: Only a probe with the long timeout gets a response from another node.
        failing_probe_ports: The (node, device) pairs on which the probe always fails, even in a self-test.
        prober_errors: Maps a node to the reason why its prober cannot start.
        get_custom_switch: Returns the switch of (node, device). It replaces `is_routed` and `cabling_faults`.
        failure_outcome: The outcome of a probe over a broken link.
        outage_s: All links between nodes fail until `elapsed_s` reaches this.
        get_gbit: Returns the throughput from one `FakeEndpoint` to another, or None if the writes time out.
        request_counts: How many requests of each type were sent.
        broadcast_warnings: The warnings that were sent during the probes.
        elapsed_s: The simulated time spent waiting for timeouts.
    """

    node_count: int
    get_ports: object = field(default_factory=lambda: make_rails(2))
    get_overrides: object = lambda node: {}
    settings: dict = {}
    gpu_count: int | None = None
    is_routed: bool = False
    cabling_faults: dict = {}
    is_dropped: object = lambda a, b: False
    responds_slowly: bool = False
    failing_probe_ports: tuple = ()
    prober_errors: dict = {}
    get_custom_switch: object = None
    failure_outcome: str = "silent"
    outage_s: float = 0.0
    get_gbit: object = lambda a, b, is_concurrent: min(a.port.gbit, b.port.gbit)
    request_counts: Counter = field(default_factory=Counter)
    broadcast_warnings: list = []
    elapsed_s: float = 0.0

    def make_nodes(self):
        ports_by_node = [tuple(self.get_ports(index)) for index in range(self.node_count)]
        gpu_count = self.gpu_count
        if gpu_count is None:
            gpu_count = len({port.pci for ports in ports_by_node for port in ports})
        gpus = tuple(PciLocation(f"0000:{0x80 + gpu:02x}:00.0", (str(gpu),)) for gpu in range(gpu_count))
        nodes = []
        for index, node in enumerate(simulated.make_nodes(self.node_count, TCP_NETWORKS)):
            ports, overrides = ports_by_node[index], dict(self.get_overrides(index))
            inventory = RdmaInventory(is_populated=True, ports=ports, gpus=gpus, gpu_direct=True, nvswitch=True)
            inventory_overrides = {name: overrides.pop(name) for name in overrides.keys() & inventory.__struct_fields__}
            fields = {
                "settings": self.settings,
                "rank_count": gpu_count,
                "active_devices": tuple(port.device for port in ports if port.state == "ACTIVE"),
                "inventory": replace(inventory, **inventory_overrides),
            }
            nodes.append(update_node(node, **fields | overrides))
        return tuple(nodes)

    def run_probes(self, full_check=False, **result_fields):
        """Run the leader's RDMA check, and return the `ProbeResults`. The backend defaults to NCCL."""
        self._nodes, self._endpoints_by_address = self.make_nodes(), {}
        return rdma.probe_fabric(self, ProbeResults(self._nodes, **{"backend": "nccl", **result_fields}), full_check)

    def send_requests(self, request_type, bodies, work_timeout_s=0.0):
        self.request_counts[request_type] += 1
        handlers = {prober.START: self._start_prober, prober.OPEN: self._open_endpoints, prober.STEP: self._run_step}
        replies = {node: handlers[request_type](node, body) for node, body in bodies.items()}
        if request_type is prober.STEP:
            outcomes = {result.outcome for results in replies.values() for result in results}
            if outcomes - {"passed"}:
                self.elapsed_s += next(iter(bodies.values())).timeout_s
        return replies

    def broadcast_warning(self, diagnosis):
        self.broadcast_warnings.append(diagnosis)

    def is_reachable(self, a, b):
        """Return whether the network delivers writes between the `FakeEndpoint` values `a` and `b`."""
        if not a.gid or not b.gid or a.gid.roce_version != b.gid.roce_version:
            return False
        if (a.node, a.port) == (b.node, b.port):
            return True
        if self.elapsed_s < self.outage_s:
            return False
        switch = self._get_switch(a)
        return switch is not None and switch == self._get_switch(b) and not self.is_dropped(a, b)

    def _get_switch(self, endpoint):
        if self.get_custom_switch:
            return self.get_custom_switch(endpoint.node, endpoint.port.device)
        default_switch = 0 if self.is_routed else int(endpoint.port.pci[5:7], 16) - _FIRST_RAIL_BUS
        return self.cabling_faults.get((endpoint.node, endpoint.port.device), default_switch)

    def _start_prober(self, node, inventory):
        return replace(inventory, probe_error=self.prober_errors.get(node, ""))

    def _open_endpoints(self, node, configs):
        assert len(configs) <= prober.MAX_ENDPOINTS
        ports = {(port.device, port.number): port for port in self._nodes[node].rdma.inventory.ports}
        results = []
        for index, config in enumerate(configs):
            port, address = ports[config.device, config.port], f"{node} {index}"
            gid = port.get_gid(config.gid_index)
            self._endpoints_by_address[address] = FakeEndpoint(node, port, gid)
            results.append(EndpointResult(address=address) if gid else EndpointResult("no-gid"))
        return results

    def _run_step(self, node, request):
        return [self._run_endpoint_step(node, index, request) for index in range(len(request.peer_addresses))]

    def _run_endpoint_step(self, node, index, request):
        peer_address = request.peer_addresses[index]
        if not peer_address or request.name == "connect":
            return EndpointResult()
        local, remote = self._endpoints_by_address[f"{node} {index}"], self._endpoints_by_address[peer_address]
        probe_fails = any((one.node, one.port.device) in self.failing_probe_ports for one in (local, remote))
        times_out = self.responds_slowly and request.timeout_s < prober.LONG_TIMEOUT_S and remote.node != node
        if probe_fails or times_out or not self.is_reachable(local, remote):
            return EndpointResult(self.failure_outcome)
        if request.name == "measure_throughput":
            return EndpointResult(gbit=self.get_gbit(local, remote, len(request.peer_addresses) > 1))
        return EndpointResult()
