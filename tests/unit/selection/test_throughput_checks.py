"""The warning about an excluded network and the `min_gbit` error, on simulated clusters."""

import pytest
from msgspec.structs import replace

from netpick.selection.decider import Decider
from tests.support import simulated
from tests.support.simulated import NetworkSpec, SimulatedSession, simulate_decision

MANAGEMENT, FABRIC = NetworkSpec("eth0", 1, nominal_mbit=1000), NetworkSpec("eth1", 10, nominal_mbit=10000)


def summarize_warnings(decision):
    return [(warning.code, warning.nodes, warning.network) for warning in decision.warnings]


def make_min_gbit_override(gbit):
    return lambda node_index: {"min_gbit": gbit}


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
@pytest.mark.parametrize("failure_field", ["blackholed_nodes", "link_down_nodes"])
@pytest.mark.parametrize(("node_count", "failed_nodes"), [(3, (0,)), (3, (2,)), (5, (0, 1)), (40, (0, 7, 21))])
def test_faster_network_that_fails_on_a_few_nodes_gives_a_warning(backend, failure_field, node_count, failed_nodes):
    decision = simulate_decision(
        node_count, [MANAGEMENT, replace(FABRIC, **{failure_field: failed_nodes})], backend=backend
    )
    assert summarize_warnings(decision) == [("network-missed", tuple(f"node{index}" for index in failed_nodes), "eth1")]


@pytest.mark.parametrize(("gbit", "expects_warning"), [(10, True), (1, False)])
def test_node_without_the_interface_is_reported_only_for_a_faster_network(gbit, expects_warning):
    networks = [MANAGEMENT, replace(FABRIC, gbit=gbit, link_down_nodes=(0,))]
    first_node, *other_nodes = simulated.make_nodes(3, networks)
    results = simulated.run_probe_loop(
        (replace(first_node, interfaces=first_node.interfaces[:2]), *other_nodes), SimulatedSession(3, networks)
    )
    assert (
        summarize_warnings(Decider(results).make_decision(results))
        == [("network-missed", ("node0",), "eth1")] * expects_warning
    )


def test_warning_compares_the_throughput_of_both_networks():
    (warning,) = simulate_decision(4, [replace(MANAGEMENT, gbit=0.1), replace(FABRIC, blackholed_nodes=(2,))]).warnings
    assert warning.headline == "eth1 was excluded because of node2, so the job runs on eth0."
    assert warning.lines[0].startswith("node2 has eth1, but connections between it and node")
    assert "Gbit/s on eth1, and " in warning.lines[1] and warning.lines[1].endswith("Mbit/s on eth0.")


@pytest.mark.parametrize(
    ("node_count", "second_network", "expects_warning"),
    [
        (4, replace(FABRIC, blackholed_nodes=(0, 1, 2, 3)), False),
        (4, replace(FABRIC, link_down_nodes=(1, 2, 3)), False),
        (4, replace(FABRIC, gbit=0.1, blackholed_nodes=(1,)), False),
        (4, replace(FABRIC, gbit=1, blackholed_nodes=(1,)), True),
        (2, replace(FABRIC, blackholed_nodes=(1,)), False),
        (2, replace(FABRIC, link_down_nodes=(1,)), True),
    ],
    ids=["disconnected", "on-one-node", "slower", "lost-rail", "two-nodes-blackholed", "two-nodes-down"],
)
def test_warning_requires_a_useful_network(node_count, second_network, expects_warning):
    assert bool(simulate_decision(node_count, [MANAGEMENT, second_network]).warnings) == expects_warning


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
@pytest.mark.parametrize(
    ("networks", "expected_nodes", "expected_network"),
    [
        ([replace(FABRIC, node_gbit={2: 1})], ("node2",), "eth1"),
        ([MANAGEMENT, replace(FABRIC, blackholed_nodes=(3,))], ("node3",), "eth1"),
        ([replace(MANAGEMENT, gbit=3), replace(FABRIC, node_gbit={1: 1})], ("node1",), "eth1"),
        ([MANAGEMENT], (), "eth0"),
        ([replace(MANAGEMENT, burst_gbit=4)], (), "eth0"),
        ([replace(MANAGEMENT, cpu_limited=True)], (), "eth0"),
    ],
    ids=["slow-node", "failed-interface", "slow-node-on-the-faster-network", "all-slow", "burst", "low-nominal-speed"],
)
def test_throughput_below_min_gbit_is_an_error_that_names_the_faulty_node(
    backend, networks, expected_nodes, expected_network
):
    error = simulate_decision(4, networks, make_min_gbit_override(5), backend=backend).fault
    assert (error.code, error.nodes, error.network) == ("network-too-slow", expected_nodes, expected_network)


@pytest.mark.parametrize("seed", range(30))
def test_measurement_noise_never_fails_a_healthy_job(seed):
    assert (
        simulate_decision(6, [FABRIC], make_min_gbit_override(9), SimulatedSession(6, [FABRIC], 0.1, seed)).fault
        is None
    )


def test_cpu_limited_measurement_is_not_an_error():
    assert (
        simulate_decision(
            2, [NetworkSpec("eth0", 20, nominal_mbit=100000, cpu_limited=True)], make_min_gbit_override(50)
        ).fault
        is None
    )


def test_interface_that_is_down_is_not_reported_as_a_wrong_interfaces_option():
    error = simulate_decision(
        3, [MANAGEMENT, replace(FABRIC, link_down_nodes=(2,))], lambda node_index: {"interface_patterns": ("eth1",)}
    ).fault
    assert (error.code, error.nodes, error.network) == ("network-unreachable", ("node2",), "eth1")


@pytest.mark.parametrize("failure_field", ["blackholed_nodes", "link_down_nodes"])
def test_failed_interface_is_not_reported_as_a_wrong_preset(failure_field):
    networks = [MANAGEMENT, replace(FABRIC, **{failure_field: (2,)})]
    preset_warning, excluded_warning = simulate_decision(
        3, networks, lambda node_index: {"settings": {"GLOO_SOCKET_IFNAME": "eth1"}}
    ).warnings
    assert "node2" in preset_warning.lines[0] and "The setting can stay" in preset_warning.lines[1]
    assert excluded_warning.nodes == ("node2",)
