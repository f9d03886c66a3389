"""The I/O of the RDMA check. The rules and decisions are in `netpick.selection.rdma`.

On the leader, `coordinator` probes the links in rounds. On each node, `prober` executes those requests in a child
process (`child` and `queue_pair`), which is the only one that loads libibverbs.
"""

import os
from collections.abc import Mapping

from msgspec.structs import replace

from netpick.host import fabric
from netpick.model import Node, ProbeResults
from netpick.rendezvous import LeaderSession
from netpick.selection.rdma import rules


def add_inventory(node: Node, environ: Mapping[str, str]) -> Node:
    """Return the local `node` with its RDMA ports, its NUMA layout and NCCL's network plugin under `environ`."""
    settings = {**environ, **node.settings}
    inventory = fabric.read_inventory(settings)
    plugin = settings.get(rules.PLUGIN, "")
    if inventory.plugin_file:
        plugin = os.path.realpath(inventory.plugin_file)
    elif plugin.lower() == "none":
        plugin = ""
    names = [interface.name for interface in node.interfaces if interface.is_up and interface.name != "lo"]
    if len(names) > 1:
        interface_numa_nodes, gpu_numa_nodes = fabric.read_numa_nodes(settings, names)
        node = replace(node, interface_numa_nodes=interface_numa_nodes, gpu_numa_nodes=gpu_numa_nodes)
    active_devices = tuple(dict.fromkeys(port.device for port in inventory.ports if port.state == "ACTIVE"))
    return replace(node, rdma=replace(node.rdma, inventory=inventory, active_devices=active_devices, plugin=plugin))


def probe_fabric(session: LeaderSession, results: ProbeResults, full_check: bool = False) -> ProbeResults:
    """On the leader, return `results` with the RDMA probes that `decide_rdma` reads.

    By default, only an NCCL job on several nodes is probed. With `full_check`, every port is probed, even on a single
    node or for Gloo.
    """
    is_needed = full_check or (results.backend == "nccl" and len(results.nodes) > 1)
    if not is_needed or not any(node.rdma.active_devices and rules.list_usable_ports(node) for node in results.nodes):
        return results
    from netpick.rdma.coordinator import collect_probe_results  # only a leader with RDMA needs this import

    return collect_probe_results(session, results, full_check)
