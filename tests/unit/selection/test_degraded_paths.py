"""Networks on which some source ports take a slow path, on simulated clusters."""

import pytest
from msgspec.structs import replace

from netpick.selection.decider import Decider
from tests.support.simulated import (
    NetworkSpec,
    SimulatedSession,
    get_chosen_labels,
    override_all_nodes,
    simulate_decision,
    simulate_probes,
)

HEALTHY = NetworkSpec("eth0", 5)
DEGRADED = NetworkSpec("eth1", 15, slow_path_gbit=1)


@pytest.mark.parametrize("node_count", [2, 3, 9])
@pytest.mark.parametrize("nominal_mbit", [1000, 10000, 100000], ids=["unused", "shared", "default"])
def test_nccl_avoids_a_network_with_a_degraded_path(node_count, nominal_mbit):
    decision = simulate_decision(node_count, [HEALTHY, replace(DEGRADED, nominal_mbit=nominal_mbit)], backend="nccl")
    assert get_chosen_labels(decision) == ["eth0"]
    assert "passed over eth1 (a degraded path limits NCCL to about 2 Gbit/s)" in decision.summary


def test_a_degraded_network_is_still_chosen_over_a_much_slower_one():
    decision = simulate_decision(2, [replace(HEALTHY, gbit=0.5), DEGRADED], backend="nccl")
    assert "on eth1 (at least 1 Gbit/s, because some source ports take a degraded path)" in decision.summary


def test_a_degraded_network_gets_no_additional_streams():
    decision = simulate_decision(2, [replace(DEGRADED, flow_cap_gbit=3)], backend="nccl")
    assert decision.node_configs[0].streams == 1


@pytest.mark.parametrize("specs", [[HEALTHY], [HEALTHY, replace(HEALTHY, name="eth1")]])
def test_a_healthy_baseline_is_not_scanned(specs):
    session = SimulatedSession(2, specs)
    simulate_decision(2, specs, session=session, backend="nccl")
    assert session.path_scan_count == 0


def test_a_survey_from_a_release_without_scans_is_complete():
    results = replace(simulate_probes(2, [HEALTHY, NetworkSpec("eth1", 15)], backend="nccl"), path_scans=None)
    assert Decider(results).make_decision(results).missing_data_note == ""


def test_an_estimate_does_not_fail_min_gbit():
    specs = [replace(HEALTHY, gbit=0.5), DEGRADED]
    assert simulate_decision(2, specs, override_all_nodes(min_gbit=10), backend="nccl").fault is None
