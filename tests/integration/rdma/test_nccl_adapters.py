"""Compares netpick's RDMA decisions with the adapters that the real NCCL connects on simulated machines."""

import pytest
from msgspec.structs import replace

from tests import support
from tests.support.adapters import machines, random_sites
from tests.support.adapters.machines import DISCONNECTED
from tests.support.adapters.sites import Site
from tests.support.nccl import library

DGX = machines.make_dgx_h100()
SUBNET_ROUTING = {"NCCL_IB_SUBNET_AWARE_ROUTING": "1"}


@pytest.fixture(autouse=True)
def _require_nccl():
    if reason := support.get_skip_reason() or library.get_skip_reason():
        pytest.skip(reason)


@pytest.mark.parametrize(
    ("site", "adapter_count"),
    [
        (Site([DGX, DGX.with_ports_down("mlx5_1", "mlx5_2")], cabling_faults={(0, "mlx5_7"): DISCONNECTED}), 8),
        (Site([machines.make_ndv5()] * 2), 8),
        (Site([machines.make_hgx_b200()] * 2), 8),
        (Site([machines.make_spark(0, 1).with_ports_down("rocep1s0f1", "roceP2p1s0f1")] * 2), 2),
        (Site([replace(DGX, rank_count=1)] * 2, cabling_faults={(1, "mlx5_11"): DISCONNECTED}), 1),
    ],
    ids=[
        "DGX H100 with storage ports down and disconnected",
        "NDv5",
        "B200",
        "Spark",
        "a disconnected rail of an unused GPU",
    ],
)
def test_no_variable_or_warning_if_nccl_would_run(site, adapter_count):
    decision = site.make_decision()
    assert (decision.data_transport, decision.variables, decision.warnings) == ("RDMA", (), ())
    assert site.can_nccl_run()
    assert len({adapter for _, adapter, _, _ in site.get_nccl_connections()}) == adapter_count


@pytest.mark.parametrize(
    ("site", "remaining_devices"),
    [
        (
            Site([DGX, DGX.with_ports_down("mlx5_7")], cabling_faults={(1, "mlx5_4"): DISCONNECTED}),
            (0, 3, 5, 6, 9, 10, 11),
        ),
        (Site([DGX.with_ports_down("mlx5_3"), DGX], release="2.21.5"), (0, 4, 5, 6, 9, 10, 11)),
    ],
    ids=["a disconnected rail", "a rail that is down"],
)
def test_repair_excludes_one_rail_and_the_auxiliary_ports_on_every_node(site, remaining_devices):
    names = machines.make_mlx5_names(*remaining_devices)
    variables = site.make_decision().variables
    assert variables == ({"NCCL_IB_HCA": "=" + ",".join(names)},) * 2
    assert not site.can_nccl_run()
    assert site.get_nccl_connections(variables) == {(0, name, 1, name) for name in names}


def test_a_ring_of_sparks_runs_only_with_subnet_aware_routing():
    ring = Site(machines.make_spark_ring(3))
    assert not ring.can_nccl_run()
    assert ring.make_decision().variables == ()
    assert "Set NCCL_IB_SUBNET_AWARE_ROUTING=1" in ring.make_decision().warnings[0].format_text()
    routed = replace(ring, settings=SUBNET_ROUTING)
    assert routed.can_nccl_run()
    assert (routed.make_decision().variables, routed.make_decision().warnings) == ((), ())


@pytest.mark.parametrize("seed", range(12))
def test_a_job_that_would_run_is_never_changed_and_a_changed_job_runs(seed):
    assert random_sites.classify_outcome(random_sites.make_site(seed)) not in (
        random_sites.CHANGED_NEEDLESSLY,
        random_sites.STILL_BROKEN,
    )
