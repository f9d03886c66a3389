"""Diagnoses of the nodes' RDMA hardware, libraries and settings, which need no probe traffic."""

from collections import Counter
from collections.abc import Iterator, Sequence

from netpick.diagnostics.codes import Code
from netpick.model import Diagnosis, Node
from netpick.model.text import format_list, format_throughput, format_value_groups
from netpick.selection.rdma import rules
from netpick.selection.rdma.diagnoses import MAX_LISTED_NAMES, list_nodes_without_rdma, make_diagnosis
from netpick.selection.rdma.topology import RdmaTopology

_LOW_MEMLOCK_BYTES = 64 << 20  # the defaults of Docker, systemd and Ubuntu are no higher


def diagnose_configuration(topology: RdmaTopology) -> Iterator[Diagnosis]:
    """Yield the problems that keep NCCL from using RDMA, or that make it fail."""
    nodes_without_rdma = list_nodes_without_rdma(topology)
    yield from _diagnose_unusable_ports(nodes_without_rdma)
    yield from _diagnose_unmatched_hca(nodes_without_rdma)
    yield from _diagnose_required_rdma(nodes_without_rdma)
    yield from _diagnose_missing_plugin(topology)
    yield from _diagnose_low_memlock(topology)


def diagnose_nodes(topology: RdmaTopology) -> Iterator[Diagnosis]:
    """Yield the findings of `doctor` and `bench`: the configuration problems, and differences that may be harmless."""
    yield from diagnose_configuration(topology)
    yield from _diagnose_unequal_adapters(topology)


def _diagnose_unusable_ports(nodes_without_rdma: Sequence[Node]) -> Iterator[Diagnosis]:
    nodes = [node for node in nodes_without_rdma if node.rdma.active_devices and rules.list_selected_ports(node)]
    if not nodes:
        return
    port = rules.list_selected_ports(nodes[0])[0]
    observation = f"{port.name} is active, but {port.unusable_reason}."
    fix = "Install rdma-core (libibverbs1 and ibverbs-providers)."
    if "/dev/infiniband" in port.unusable_reason:
        fix = "Start the container with --device /dev/infiniband, and give the user access to it."
    yield make_diagnosis(nodes, Code.NODES_RDMA_LIBRARY, "RDMA cannot be used on {nodes}.", observation, fix)


def _diagnose_unmatched_hca(nodes_without_rdma: Sequence[Node]) -> Iterator[Diagnosis]:
    nodes = [
        node
        for node in nodes_without_rdma
        if rules.HCA in node.settings
        and rules.is_verbs_enabled(node)
        and rules.list_active_ports(node)
        and not rules.list_selected_ports(node)
    ]
    if nodes:
        headline = f"{rules.HCA}={nodes[0].settings[rules.HCA]} matches no active adapter on {{nodes}}."
        active_ports = format_list((port.name for port in rules.list_active_ports(nodes[0])), MAX_LISTED_NAMES)
        yield make_diagnosis(nodes, Code.RDMA_HCA, headline, f"To use RDMA, choose from {active_ports}.")


def _diagnose_required_rdma(nodes_without_rdma: Sequence[Node]) -> Iterator[Diagnosis]:
    nodes = [node for node in nodes_without_rdma if rules.forces_verbs(node) and not rules.has_unknown_plugin(node)]
    if nodes:
        headline = f"{rules.NET}={nodes[0].settings[rules.NET]} requires RDMA, and there is none on {{nodes}}."
        yield make_diagnosis(nodes, Code.RDMA_PLUGIN, headline, f"NCCL will fail. Unset {rules.NET} to let it use TCP.")


def _diagnose_missing_plugin(topology: RdmaTopology) -> Iterator[Diagnosis]:
    """Yield a warning if only some nodes have a network plugin, or if none has the plugin that its hardware needs."""
    nodes = topology.nodes
    if any(map(rules.get_plugin_network, nodes)):
        lacking_nodes = [node for node in nodes if not rules.get_plugin_network(node)]
    elif topology.ports:
        lacking_nodes = [node for node in nodes if not node.rdma.inventory.plugin_file]
    else:
        yield from _diagnose_unused_hardware(nodes)
        return
    if 0 < len(lacking_nodes) < len(nodes):
        headline = "the other nodes' network plugin is missing on {nodes}."
        fix = f"NCCL may fail unless all nodes use the same network. Install it on all, or set {rules.PLUGIN}=none."
        yield make_diagnosis(lacking_nodes, Code.RDMA_PLUGIN, headline, fix)


def _diagnose_unused_hardware(all_nodes: Sequence[Node]) -> Iterator[Diagnosis]:
    nodes = [node for node in all_nodes if rules.get_libfabric_hardware(node) and not rules.forces_sockets(node)]
    if nodes:
        headline = (
            f"{rules.get_libfabric_hardware(nodes[0])} is unused on {{nodes}}, because NCCL has no plugin for it."
        )
        yield make_diagnosis(nodes, Code.RDMA_PLUGIN, headline, "Install aws-ofi-nccl, and add it to LD_LIBRARY_PATH.")


def _diagnose_low_memlock(topology: RdmaTopology) -> Iterator[Diagnosis]:
    limits = [(topology.nodes[index], topology.nodes[index].rdma.inventory.memlock) for index in topology.ports]
    low_limits = [(node, limit) for node, limit in limits if limit is not None and limit <= _LOW_MEMLOCK_BYTES]
    if low_limits:
        limit_kib = low_limits[0][1] // 1024
        yield make_diagnosis(
            (node for node, _ in low_limits),
            Code.RDMA_MEMLOCK,
            f"a process may lock only {limit_kib} KiB of memory on {{nodes}}.",
            "NCCL fails in ibv_reg_mr or ibv_create_cq when it needs more.",
            "Run `ulimit -l unlimited` before the job, or start the container with --ulimit memlock=-1.",
        )


def _diagnose_unequal_adapters(topology: RdmaTopology) -> Iterator[Diagnosis]:
    node_speeds = [
        (topology.nodes[index], ", ".join(format_throughput(port.gbit) for port in usage.likely))
        for index, usage in topology.usage.items()
    ]
    lines = format_value_groups((node.name, speeds) for node, speeds in node_speeds)
    if len(lines) > 1:
        ((common_speeds, _),) = Counter(speeds for _, speeds in node_speeds).most_common(1)
        yield make_diagnosis(
            (node for node, speeds in node_speeds if speeds != common_speeds),
            Code.RDMA_UNEQUAL,
            "the nodes' RDMA adapters differ in number or speed.",
            *lines,
            "The slowest node limits the whole job. Look for a port that is down, or a faulty cable.",
        )
