"""The less common values of NCCL's RDMA settings."""

import pytest

from netpick.model.rdma import Gid, RdmaPort
from netpick.selection.rdma import gid_rules, rules
from tests.support.nodes import make_node


@pytest.mark.parametrize(
    ("value", "version", "expected"), [("AUTO", "2.32.7", 3), ("auto", "", 3), ("AUTO", "2.28.9", 0), ("1", "", 1)]
)
def test_gid_index_auto_selects_automatically_in_releases_that_parse_it(value, version, expected):
    port = RdmaPort("mlx5_0", link_layer="Ethernet", gids=(Gid(0, "fe80::1", 1), Gid(3, "10.0.0.1", 2)))
    node = make_node("node0", settings={rules.GID_INDEX: value}, versions={"NCCL": version})
    assert gid_rules.get_effective_gid_index(node, port) == expected


def test_rocm_ib_is_the_built_in_verbs_transport():
    node = make_node("node0", settings={rules.NET: "ROCM-IB"}, plugin="librccl-net.so")
    assert rules.is_verbs_enabled(node)
    assert not rules.has_unknown_plugin(node)


@pytest.mark.parametrize(("value", "expected"), [("=mlx5_0:1,mlx5_1", False), ("mlx5_0,mlx5_1:1::2", True)])
def test_plane_ids_are_detected(value, expected):
    assert rules.has_rail_or_plane_ids(make_node("node0", settings={rules.HCA: value})) == expected
