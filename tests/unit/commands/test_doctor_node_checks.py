"""Doctor's checks of a single node: link state, link speed and shared memory."""

import pytest

from netpick.commands.doctor import node_checks
from netpick.commands.doctor.node_checks import SharedMemory
from netpick.model import Interface, Node
from netpick.model.node_parts import NodeOptions, RdmaSupport
from netpick.model.rdma import RdmaInventory, RdmaPort

INTERFACES = (
    Interface("lo", ("127.0.0.1",)),
    Interface("eth0", ("10.0.0.1",), mbit=1000),
    Interface("eth1", ("10.1.0.1",), mbit=25000),
    Interface("veth0", ("10.2.0.1",), sysfs_mbit=10000),
    Interface("docker0", ("172.17.0.1",), is_up=False),
    Interface("eth2", ("10.3.0.1",), is_up=False),
)


def check_links(patterns, min_gbit, physical_names=(), rdma_ports=()):
    options = NodeOptions(min_gbit=min_gbit, interface_patterns=patterns)
    node = Node("node0", INTERFACES, options=options, rdma=RdmaSupport(inventory=RdmaInventory(ports=rdma_ports)))
    return node_checks.check_links(node, physical_names)


@pytest.mark.parametrize(
    ("patterns", "min_gbit", "expected_fault"),
    [
        ((), 20, None),
        ((), 40, ("node-link-slow", "eth1")),
        (("eth1",), 25, None),
        (("eth0", "eth1"), 20, ("node-link-slow", "eth0")),
        (("!eth1",), 20, ("node-link-slow", "eth0")),
        (("eth1", "eth2"), 20, ("node-link-down", "eth2")),
        (("eth1", "eth2"), 0, None),
    ],
)
def test_named_interfaces_must_all_reach_the_threshold_and_otherwise_the_fastest(patterns, min_gbit, expected_fault):
    fault = check_links(patterns, min_gbit).fault
    assert (fault and (fault.code, fault.network)) == expected_fault


@pytest.mark.parametrize(("state", "passes"), [("ACTIVE", True), ("DOWN", False)])
def test_an_active_rdma_port_can_meet_the_threshold(state, passes):
    assert (check_links((), 100, rdma_ports=(RdmaPort("mlx5_0", state=state, gbit=400),)).fault is None) == passes


def test_the_speed_of_a_veth_neither_passes_nor_fails():
    checks = check_links(("veth0",), 5)
    assert (checks.fault, checks.is_threshold_unchecked) == (None, True)
    assert "veth0 is unknown" in checks.not_checked[0]


def test_a_physical_interface_that_is_down_is_a_finding_but_a_bridge_is_not():
    assert [finding.network for finding in check_links((), 0, physical_names=["eth0", "eth2"]).findings] == ["eth2"]


@pytest.mark.parametrize(
    ("free_mib", "gpu_count", "is_too_small"),
    [(64, 8, True), (64, 2, False), (0, 1, True), (64, 0, True), (1024, 8, False), (None, 8, False)],
)
def test_shared_memory_is_compared_with_the_gpu_count(free_mib, gpu_count, is_too_small):
    checks = node_checks.diagnose_shared_memory([("node0", SharedMemory(free_mib, gpu_count))])
    assert [finding.code for finding in checks.findings] == ["node-shm-small"] * is_too_small


def test_shared_memory_is_ignored_if_nccl_does_not_use_it():
    assert node_checks.read_shared_memory({"NCCL_SHM_DISABLE": "1"}).free_mib is None
