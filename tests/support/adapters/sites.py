"""Simulated machines with their cabling, on which both netpick's RDMA check and the real NCCL run."""

import functools
import tempfile
from pathlib import Path
from unittest import mock

from msgspec import Struct
from msgspec.structs import replace

from netpick import rdma
from netpick.host import fabric
from netpick.model import Node
from netpick.selection.rdma.assessment import decide_rdma
from tests.support.adapters import nccl_oracle, sysfs
from tests.support.adapters.machines import DISCONNECTED, STORAGE_SUBNET
from tests.support.fabrics import FakeFabric
from tests.support.nccl import library

_DISTINCT_ADDRESS_SETS = 4  # the nodes of a large site reuse addresses, because reading a sysfs for each is slow


@functools.cache
def read_inventory(machine, node):
    """Return the inventory that netpick reads from the sysfs of `machine`, with the GIDs that its prober would add."""
    with tempfile.TemporaryDirectory() as directory, mock.patch.object(fabric, "ROOT", Path(directory)):
        sysfs.write_tree(fabric.ROOT, sysfs.build_tree(machine, node))
        environ = {"NCCL_TOPO_FILE": f"{directory}/{sysfs.TOPOLOGY_FILE}"}
        inventory = rdma.add_inventory(Node("", ()), environ).rdma.inventory
        ports = tuple(replace(port, mtu=4096, gids=fabric.read_gids(port)) for port in inventory.ports)
    return replace(inventory, ports=ports, memlock=None, plugin_file="")


class Site(Struct):
    """A cluster of `machines`, with the NCCL variables `settings` and the NCCL `release`."""

    machines: list
    is_routed: bool = False  # the rails reach each other
    cabling_faults: dict = {}  # (node, adapter name) -> the subnet to which it is really cabled
    settings: dict = {}
    release: str = "newest"

    def get_switch(self, node, adapter_name):
        """Return the switch to which an adapter is cabled, or None."""
        subnet = self.cabling_faults.get((node, adapter_name), self._get_adapter(node, adapter_name).subnet)
        if subnet == DISCONNECTED:
            return None
        return 0 if self.is_routed and subnet != STORAGE_SUBNET else subnet

    def make_fabric(self, nccl_version=""):
        inventories = [
            read_inventory(machine, node % _DISTINCT_ADDRESS_SETS) for node, machine in enumerate(self.machines)
        ]

        def get_overrides(node):
            machine = self.machines[node]
            rank_count = machine.rank_count or len(machine.gpus)
            return {"inventory": inventories[node], "rank_count": rank_count, "versions": {"NCCL": nccl_version}}

        return FakeFabric(
            len(inventories),
            lambda node: inventories[node].ports,
            get_overrides,
            self.settings,
            get_custom_switch=self.get_switch,
        )

    def make_decision(self):
        """Run netpick's RDMA check, and return its `RdmaDecision`."""
        return decide_rdma(self.make_fabric(library.get_version(self.release)).run_probes())

    def get_nccl_connections(self, variables=()):
        """Return the adapter pairs that the real NCCL connects, given each node's additional `variables`."""
        variables = variables or [{}] * len(self.machines)
        return nccl_oracle.get_connections(self.release, self.machines, [self.settings | added for added in variables])

    def can_nccl_run(self, variables=()):
        """Return whether every adapter pair that the real NCCL connects under `variables` works."""
        if variables and all(added.get("NCCL_NET") == "Socket" for added in variables):
            return True
        connections = self.get_nccl_connections(variables)
        return bool(connections) and all(self._is_reachable(*connection) for connection in connections)

    def _get_adapter(self, node, name):
        return next(adapter for adapter in self.machines[node].adapters if adapter.name == name)

    def _is_reachable(self, node, name, peer_node, peer_name):
        if self._get_adapter(node, name).roce != self._get_adapter(peer_node, peer_name).roce:
            return False
        switch = self.get_switch(node, name)
        return switch is not None and switch == self.get_switch(peer_node, peer_name)
