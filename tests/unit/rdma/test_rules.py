"""NCCL's rules for RDMA ports, GIDs and plugins."""

import pytest
from msgspec.structs import replace

from netpick.model.rdma import Gid
from netpick.selection.rdma import gid_rules, report, rules
from netpick.selection.rdma.assessment import decide_rdma
from tests.support.fabrics import FakeFabric, are_assignable, make_efa_port, make_infiniband_port, make_roce_port


def make_node_with_ports(ports, versions=None, **settings):
    return FakeFabric(1, lambda i: ports, lambda i: {"versions": versions or {}}, settings).make_nodes()[0]


PORTS = [
    make_roce_port("mlx5_1", 0, 0),
    make_roce_port("mlx5_10", 0, 1),
    make_infiniband_port("mlx4_0", 0, 2),
    make_infiniband_port("mlx4_0", 0, 2, number=2),
    make_roce_port("mlx5_2", 0, 3, state="DOWN"),
    make_roce_port("mlx5_3", 0, 4, unusable_reason="no file"),
    make_efa_port(),
]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("", "mlx5_1 mlx5_10 mlx4_0 mlx4_0:2"),
        ("mlx5_1", "mlx5_1 mlx5_10"),
        ("=mlx5_1", "mlx5_1"),
        ("^mlx5_1", "mlx4_0 mlx4_0:2"),
        ("^=mlx5_1,mlx4_0:1", "mlx5_10 mlx4_0:2"),
        ("mlx4_0:2,,=mlx5_10", "mlx4_0:2"),
        ("=mlx5_10,mlx5_1", "mlx5_1 mlx5_10"),
        ("=mlx5_1::0:1", "mlx5_1"),
        ("=mlx5_1, mlx5_10", "mlx5_1"),
        ("=", "mlx5_1 mlx5_10 mlx4_0 mlx4_0:2"),
        ("^", ""),
        ("mlx5_2", ""),
    ],
)
def test_hca_setting_selects_the_usable_ports(value, expected):
    assert (
        " ".join(port.name for port in rules.list_usable_ports(make_node_with_ports(PORTS, NCCL_IB_HCA=value)))
        == expected
    )


@pytest.mark.parametrize(
    ("preset", "port_indexes", "expected"),
    [
        ("", [0], "=mlx5_1"),
        ("", [1, 3], "=mlx5_10,mlx4_0:2"),
        ("", [2], "=mlx4_0:1"),
        ("mlx5::4:1", [0], "=mlx5_1:1:4:1"),
    ],
)
def test_formatted_hca_selects_exactly_its_ports(preset, port_indexes, expected):
    ports = [PORTS[i] for i in port_indexes]
    assert rules.format_hca(make_node_with_ports(PORTS, NCCL_IB_HCA=preset), ports) == expected
    assert rules.list_usable_ports(make_node_with_ports(PORTS, NCCL_IB_HCA=expected)) == ports
    assert are_assignable({"NCCL_IB_HCA": expected})


DEFAULT_PORT = make_roce_port("mlx5_0", 0)


VLAN_PORT = replace(
    DEFAULT_PORT, gids=(*DEFAULT_PORT.gids, Gid(4, "10.9.0.1", 1), Gid(5, "10.9.0.1", 2), Gid(6, "fd00::1", 2))
)


@pytest.mark.parametrize(
    ("port", "versions", "settings", "expected"),
    [
        (VLAN_PORT, {}, {}, 3),
        (VLAN_PORT, {"NCCL": "2.21.5"}, {"NCCL_IB_GID_INDEX": "-1"}, 3),
        (VLAN_PORT, {"NCCL": "2.20.5", "torch": "2.13.0"}, {}, 0),
        (VLAN_PORT, {"torch": "2.4.1+cu121"}, {}, 0),
        (VLAN_PORT, {}, {"NCCL_IB_GID_INDEX": "7"}, 7),
        (VLAN_PORT, {}, {"NCCL_IB_ROCE_VERSION_NUM": "1"}, 2),
        (VLAN_PORT, {}, {"NCCL_IB_ADDR_RANGE": "10.9.0.0/16"}, 5),
        (VLAN_PORT, {}, {"NCCL_IB_ADDR_RANGE": "192.0.2.0/24"}, 0),
        (VLAN_PORT, {}, {"NCCL_IB_ADDR_RANGE": "nonsense/8"}, 3),
        (VLAN_PORT, {}, {"NCCL_IB_ADDR_FAMILY": "AF_INET6"}, 6),
        (replace(DEFAULT_PORT, gids=DEFAULT_PORT.gids[:2]), {}, {}, 0),
        (replace(DEFAULT_PORT, gids=VLAN_PORT.gids[4:]), {}, {}, 5),  # a container sees only its own entries
        (make_infiniband_port("mlx5_0", 0), {}, {"NCCL_IB_GID_INDEX": "3"}, 0),
        (make_infiniband_port("mlx5_0", 0, gids=(Gid(0, "fe80::1"), Gid(1, "fec0:0:12:1::1"))), {}, {}, 1),
    ],
)
def test_effective_gid_index_follows_nccl(port, versions, settings, expected):
    assert gid_rules.get_effective_gid_index(make_node_with_ports([port], versions, **settings), port) == expected


OFI, HPCX = "/opt/amazon/ofi-nccl/lib/libnccl-net-ofi.so", "/opt/hpcx/nccl_rdma_sharp_plugin/lib/libnccl-net.so"


@pytest.mark.parametrize(
    ("ports", "overrides", "settings", "expected_transport"),
    [
        ([], {"plugin": "spcx"}, {}, ""),
        ([], {"plugin": OFI}, {}, ""),
        ([make_efa_port()], {}, {}, ""),
        ([make_efa_port()], {"plugin": HPCX}, {}, ""),
        ([make_efa_port()], {"plugin": OFI}, {}, "EFA"),
        ([make_efa_port()], {"plugin": OFI}, {"NCCL_IB_DISABLE": "1"}, "EFA"),
        ([make_efa_port()], {"plugin": OFI}, {"NCCL_NET": "Socket"}, ""),
        ([replace(make_efa_port(), unusable_reason="no file")], {"plugin": OFI}, {}, ""),
        ([], {"slingshot": True}, {}, ""),
        ([], {"slingshot": True, "plugin": "/sw/librccl-net.so"}, {}, "Slingshot"),
        ([], {}, {"NCCL_FASTRAK_IFNAME": "eth1,eth2"}, "GPUDirect-TCPXO"),
        ([], {}, {"NCCL_GPUDIRECTTCPX_SOCKET_IFNAME": "eth1", "NCCL_NET_PLUGIN": "none"}, ""),
        ([DEFAULT_PORT], {}, {"NCCL_NET": "gIB"}, "the plugin gIB"),
        ([], {}, {"NCCL_NET": "FastSocket"}, ""),
        ([], {}, {"NCCL_NET": "IB"}, "RDMA"),
        ([DEFAULT_PORT], {"plugin": HPCX}, {}, "RDMA"),
        ([DEFAULT_PORT], {}, {"NCCL_IB_DISABLE": "1"}, ""),
        ([DEFAULT_PORT], {}, {"NCCL_IB_HCA": "bnxt"}, ""),
        ([replace(DEFAULT_PORT, state="DOWN")], {}, {}, ""),
        ([replace(DEFAULT_PORT, link_layer="Unknown")], {}, {}, ""),
        ([replace(DEFAULT_PORT, unusable_reason="there is no libibverbs")], {}, {}, ""),
    ],
)
def test_only_hardware_or_a_forced_network_bypasses_tcp(ports, overrides, settings, expected_transport):
    fabric = FakeFabric(2, lambda i: ports, lambda i: overrides, settings)
    results = fabric.run_probes()
    decision = decide_rdma(results)
    assert decision.variables == ()
    if expected_transport in ("", "RDMA"):
        assert decision.data_transport == expected_transport
    else:
        assert decision.data_transport == "a network plugin"
        assert expected_transport in report.build_fabric_report(results).not_checked[0]
    assert bool(fabric.request_counts) == (expected_transport == "RDMA" and bool(ports))


@pytest.mark.parametrize(
    "variables",
    [
        {"LD_PRELOAD": "x"},
        {"NCCL_NET_PLUGIN": "/tmp/x.so"},
        {"NCCL_NET": "IB"},
        {"NCCL_IB_HCA": "=a;b"},
        {"NCCL_IB_HCA": "=a\n"},
        {"NCCL_IB_GID_INDEX": "3 "},
    ],
)
def test_values_that_netpick_would_not_write_are_rejected(variables):
    assert not are_assignable(variables)
