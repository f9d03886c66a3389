"""The RDMA check on common machines, read from a simulated sysfs. test_nccl_adapters.py compares it with NCCL."""

import random

import pytest
from msgspec.structs import replace

from netpick.rdma import prober
from netpick.selection.rdma import report
from netpick.selection.rdma.assessment import decide_rdma
from tests.support.adapters import machines
from tests.support.adapters.machines import DISCONNECTED, STORAGE_SUBNET
from tests.support.adapters.sites import Site

DGX = machines.make_dgx_h100()
SUBNET_ROUTING = {"NCCL_IB_SUBNET_AWARE_ROUTING": "1"}
BOARDS = {"DGX H100": DGX, "NDv5": machines.make_ndv5(), "B200": machines.make_hgx_b200()}
SPARK = machines.make_spark(0, 1).with_ports_down("rocep1s0f1", "roceP2p1s0f1")


def make_nodes_with_auxiliary_ports_down(machine, node_count):
    rng = random.Random(node_count)
    auxiliary_names = [adapter.name for adapter in machine.adapters if adapter.subnet in (STORAGE_SUBNET, DISCONNECTED)]
    return [
        machine.with_ports_down(*(name for name in auxiliary_names if rng.random() < 0.03)) for _ in range(node_count)
    ]


def assert_one_round_and_no_wait(site):
    fabric = site.make_fabric()
    decision = decide_rdma(fabric.run_probes())
    assert (decision.data_transport, decision.variables, decision.warnings) == ("RDMA", (), ())
    assert fabric.request_counts == {prober.START: 1, prober.OPEN: 1, prober.STEP: 2}
    assert (fabric.elapsed_s, fabric.broadcast_warnings) == (0, [])


@pytest.mark.parametrize("node_count", [2, 1024])
@pytest.mark.parametrize("name", [*BOARDS, "Spark"])
def test_healthy_cluster_needs_one_round_and_no_wait(name, node_count):
    assert_one_round_and_no_wait(Site(make_nodes_with_auxiliary_ports_down(BOARDS.get(name, SPARK), node_count)))


def test_spark_ring_needs_no_wait_with_subnet_routing():
    assert_one_round_and_no_wait(Site(machines.make_spark_ring(3), settings=SUBNET_ROUTING))


@pytest.mark.parametrize(("version", "is_suggested"), [("2.30.7", True), ("2.28.9", False)])
def test_subnet_routing_is_suggested_only_if_nccl_supports_it(version, is_suggested):
    decision = decide_rdma(Site(machines.make_spark_ring(3)).make_fabric(version).run_probes())
    assert decision.variables == ()
    assert ("NCCL_IB_SUBNET_AWARE_ROUTING=1" in decision.warnings[0].format_text()) == is_suggested


def test_failed_auxiliary_ports_do_not_exclude_a_working_rail():
    nodes = [DGX.with_ports_down("mlx5_1") if node < 23 else DGX for node in range(100)]
    decision = decide_rdma(
        Site(nodes, cabling_faults={(57, "mlx5_9"): DISCONNECTED, (60, "mlx5_8"): DISCONNECTED})
        .make_fabric()
        .run_probes()
    )
    assert decision.variables == ({"NCCL_IB_HCA": "=mlx5_0,mlx5_3,mlx5_4,mlx5_5,mlx5_6,mlx5_10,mlx5_11"},) * 100
    assert [(warning.code, warning.nodes) for warning in decision.warnings] == [("rdma-adapter", ("node57",))]


def test_empty_gid_on_an_auxiliary_port_is_ignored():
    fabric = Site([machines.make_dgx_h100(roce=True)] * 2, settings={"NCCL_IB_GID_INDEX": "1"}).make_fabric()
    overrides = fabric.get_overrides(0)
    ports = [
        replace(port, gids=port.gids[:1]) if port.name == "mlx5_1" else port for port in overrides["inventory"].ports
    ]
    fabric.get_overrides = lambda node: overrides | {"inventory": replace(overrides["inventory"], ports=tuple(ports))}
    results = fabric.run_probes()
    assert [port.name for port in results.nodes[0].rdma.inventory.ports if not port.get_gid(1)] == ["mlx5_1"]
    assert (decide_rdma(results).variables, decide_rdma(results).warnings) == ((), ())


@pytest.mark.parametrize(
    ("machine", "settings"),
    [
        (replace(DGX, rank_count=4), {}),
        (replace(DGX, gpu_direct=False), {}),
        (replace(DGX, nvswitch=False), {}),
        (DGX, {"NCCL_NET_MERGE_LEVEL": "PHB"}),
    ],
)
def test_broken_port_that_nccl_may_not_use_gets_a_warning_and_no_edit(machine, settings):
    disconnected_ports = {(1, "mlx5_0"): DISCONNECTED, (1, "mlx5_1"): DISCONNECTED}
    fabric = Site([machine] * 3, cabling_faults=disconnected_ports, settings=settings).make_fabric()
    decision = decide_rdma(fabric.run_probes())
    assert decision.variables == () and not fabric.broadcast_warnings
    assert [(warning.code, warning.nodes) for warning in decision.warnings] == [("rdma-cabling", ("node1",))]


def test_doctor_lists_every_port_and_marks_those_that_carry_the_job():
    fabric_report = report.build_fabric_report(Site([BOARDS["NDv5"]] * 2).make_fabric().run_probes(full_check=True))
    rows = {row.adapter: (row.carries_job, row.status) for row in fabric_report.adapters if row.node == "node0"}
    assert rows == {"mlx5_an0": ("no", "reaches no peer"), **{f"mlx5_ib{i}": ("yes", "works") for i in range(8)}}
    assert (fabric_report.findings, fabric_report.fault) == ((), "")
