"""The RDMA tables of `doctor` and `bench`."""

from netpick.rdma import bench
from netpick.selection.rdma import report
from tests.support.fabrics import FakeFabric, make_rails, make_roce_port


def test_doctor_table_has_a_status_for_every_adapter_even_without_a_gpu():
    def get_ports(node):
        return [
            *make_rails(2)(node),
            make_roce_port("mlx5_2", node, 2, state="DOWN", mtu=0),
            make_roce_port("irdma0", node, 3, gbit=25),
        ]

    fabric = FakeFabric(3, get_ports, settings={"NCCL_IB_HCA": "mlx5"}, cabling_faults={(1, "mlx5_1"): None})
    result = report.build_fabric_report(fabric.run_probes(full_check=True, backend="gloo"))
    assert report.build_adapter_table(result.adapters)[:7] == [
        ("node", "adapter", "link", "speed", "MTU", "GID", "in job", "status"),
        ("node0", "mlx5_0", "RoCE v2", "400 Gbit/s", "4096", "3", "yes", "works"),
        ("node0", "mlx5_1", "RoCE v2", "400 Gbit/s", "4096", "3", "no", "works"),
        ("node0", "mlx5_2", "RoCE", "400 Gbit/s", "-", "-", "no", "its state is DOWN"),
        ("node0", "irdma0", "RoCE", "25 Gbit/s", "4096", "-", "no", "outside NCCL_IB_HCA"),
        ("node1", "mlx5_0", "RoCE v2", "400 Gbit/s", "4096", "3", "yes", "works"),
        ("node1", "mlx5_1", "RoCE v2", "400 Gbit/s", "4096", "3", "no", "reaches no peer"),
    ]
    assert [finding.code for finding in result.findings] == ["rdma-adapter"]


def test_doctor_tests_the_adapters_of_one_node_against_themselves():
    result = report.build_fabric_report(FakeFabric(1, failing_probe_ports=((0, "mlx5_1"),)).run_probes(full_check=True))
    assert [row.status for row in result.adapters] == ["passes a self-test", "not checked"]
    assert "the probe fails from mlx5_1 to itself" in result.not_checked[0]


def test_table_of_a_large_cluster_is_grouped_and_starts_with_the_outlier():
    results = FakeFabric(40, make_rails(8), cabling_faults={(17, "mlx5_5"): None}).run_probes()
    table = report.build_adapter_table(report.build_fabric_report(results).adapters)
    assert len(table) == 10 and table[1][:2] == ("node17", "mlx5_5")


def test_bench_lists_every_direction_with_the_worst_first():
    def get_ports(node):
        return [make_roce_port("mlx5_0", node, gbit=100 if node == 2 else 400), make_roce_port("mlx5_1", node, 1)]

    fabric = FakeFabric(5, get_ports, settings={"NCCL_IB_GID_INDEX": "7"}, cabling_faults={(4, "mlx5_1"): None})
    results = fabric.run_probes(backend="gloo")
    result = bench.measure_links(fabric, results, None)
    assert len(result.links) == 5 * 4 * 2
    table = report.build_link_table(results.node_names, result.links)
    assert table[1] == ("node0 mlx5_1", "node4 mlx5_1", "-", "writes are never acknowledged")
    assert table[9] == ("node0 mlx5_0", "node2 mlx5_0", "100 Gbit/s", "works")
    assert table[-1][0] == "and 8 more rows"
    assert "rdma-unequal" in [finding.code for finding in result.findings]
