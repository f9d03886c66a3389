"""The requests, summary line and diagnoses of `Decider`, on simulated clusters."""

import re

import pytest
from msgspec.structs import replace

from netpick.selection.decider import Decider
from tests.support.simulated import (
    NetworkSpec,
    SimulatedSession,
    get_effective_variables,
    get_interface_lists,
    override_all_nodes,
    override_settings,
    simulate_decision,
    simulate_probes,
)

TWO_NETWORKS = [NetworkSpec("eth0", 1), NetworkSpec("eth1", 10)]
THREE_NETWORKS = [*TWO_NETWORKS, NetworkSpec("eth10", 25)]


def test_a_gloo_job_with_one_network_runs_no_throughput_test():
    specs = [NetworkSpec("eth0", 1)]
    session = SimulatedSession(4, specs)
    decision = simulate_decision(4, specs, session=session)
    assert decision.summary == "4 nodes on eth0 (the only candidate, so not measured)"
    assert (session.throughput_test_count, session.request_count) == (0, 1)


def test_the_request_count_does_not_grow_with_the_cluster():
    small_session, large_session = SimulatedSession(128, THREE_NETWORKS), SimulatedSession(1024, THREE_NETWORKS)
    for session in (small_session, large_session):
        nccl_interfaces, _ = get_interface_lists(simulate_decision(len(session), THREE_NETWORKS, session=session))
        assert nccl_interfaces == "eth10"
    assert small_session.request_count == large_session.request_count


def test_a_replay_of_incomplete_results_reports_the_missing_data():
    results = simulate_probes(2, TWO_NETWORKS)
    assert Decider(results).make_decision(results).missing_data_note == ""
    incomplete_results = replace(results, throughput_tests=())
    decision = Decider(incomplete_results).make_decision(incomplete_results)
    assert decision.missing_data_note == "This survey lacks a throughput sample on eth0, so the choice is only a guess."
    assert decision.summary == "2 nodes on eth0 (not measured); passed over eth1 (not measured)"


@pytest.mark.parametrize(("node_count", "slow_node"), [(3, 2), (4, 0), (9, 3), (33, 20)])
def test_the_summary_names_the_slow_node_of_a_losing_network(node_count, slow_node):
    specs = [NetworkSpec("eth0", 4), NetworkSpec("eth1", 10, node_gbit={slow_node: 1})]
    assert f"passed over eth1 (node{slow_node} is slow there, at " in simulate_decision(node_count, specs).summary


def test_a_full_check_names_a_slow_node_on_the_winner_and_measures_networks_outside_a_preset():
    specs = [NetworkSpec("eth0", 1, node_gbit={2: 0.3}), NetworkSpec("eth1", 10)]
    decision = simulate_decision(4, specs, override_settings(GLOO_SOCKET_IFNAME="eth0"), full_check=True)
    assert [(row.reason, row.slow_node, round(row.gbit)) for row in decision.rows] == [
        ("chosen", "node2", 0),
        ("outside GLOO_SOCKET_IFNAME", "", 10),
    ]
    match = re.fullmatch(r"eth1 carries .*, which is (.*) times as much.", decision.slow_preset.lines[0])
    assert round(float(match[1]), -1) == 30


@pytest.mark.parametrize("seed", range(20))
def test_noise_does_not_hide_a_slow_node_from_a_full_check(seed):
    specs = [NetworkSpec("eth0", 1, node_gbit={2: 0.15})]
    decision = simulate_decision(6, specs, session=SimulatedSession(6, specs, noise=0.15, seed=seed), full_check=True)
    assert decision.rows[0].slow_node == "node2"


def test_an_inferred_backend_is_an_error_only_if_neither_backend_can_run():
    specs = [NetworkSpec("eth0", syn_dropping_nodes=(1,))]  # Gloo never connects to the larger address
    inferred = simulate_decision(2, specs, override_all_nodes(has_gpu=True), backend="nccl")
    assert get_effective_variables(inferred) == {"GLOO_SOCKET_IFNAME": "eth0", "TP_SOCKET_IFNAME": "eth0"}
    assert [warning.headline for warning in inferred.warnings] == ["no network connects all 2 nodes for NCCL."]
    explicit = simulate_decision(2, specs, backend="nccl", backend_is_explicit=True)
    assert explicit.fault.code == "network-one-way"


def test_one_faulty_node_among_200_is_reported_in_one_line():
    specs = [NetworkSpec("eth0", syn_dropping_nodes=(137,))]
    fault = simulate_decision(200, specs, backend="nccl", backend_is_explicit=True).fault
    assert [line for line in fault.lines if "eth0" in line] == [
        "eth0: node0 (10.0.0.1) -> node137 (10.0.0.138): port 40000 times out (packets dropped),"
        " but the reverse direction works. Every failure involves node137."
    ]
    assert len(fault.lines) < 6


def test_windows_with_linux_is_an_error_that_lists_the_alternatives():
    systems = ["Windows", "Linux"]
    decision = simulate_decision(2, TWO_NETWORKS, lambda node_index: {"system": systems[node_index]})
    assert decision.fault.format_text() == (
        "netpick: these nodes' operating systems cannot share a job. [nodes-systems]\n"
        "  node0: Windows, Gloo transport uv.\n"
        "  node1: Linux, Gloo transport tcp.\n"
        "  Gloo's tcp and uv transports are incompatible, and NCCL runs only on Linux.\n"
        "  Run Linux on every node: WSL 2 with mirrored networking on Windows, or a bridged VM on macOS."
    )


@pytest.mark.parametrize(
    ("majority_fields", "outlier_fields", "expected_text"),
    [
        ({"system": "Windows"}, {"system": "Darwin"}, "[nodes-systems]\n  node7: macOS.\n  node0, node1"),
        (
            {"versions": {"torch": "2.13.0+cpu"}},
            {"versions": {"torch": "2.9.1"}},
            "torch versions. [nodes-versions]\n  node7: 2.9.1.",
        ),
        (
            {"versions": {"NCCL": "2.28.9"}},
            {"versions": {"NCCL": "2.21.5"}},
            "NCCL versions. [nodes-versions]\n  node7: 2.21.5.",
        ),
    ],
)
def test_mismatched_nodes_get_a_warning_that_names_the_outlier(majority_fields, outlier_fields, expected_text):
    def get_overrides(node_index):
        return outlier_fields if node_index == 7 else majority_fields

    decision = simulate_decision(200, TWO_NETWORKS, get_overrides, backend="nccl")
    (warning,) = decision.warnings
    assert expected_text in warning.format_text()
    assert len(warning.lines) <= 3
    assert decision.fault is None
