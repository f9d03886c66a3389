"""How presets and the `interfaces` option restrict the selection, on simulated clusters."""

import pytest

from netpick.model import Interface
from netpick.selection.decider import Decider
from tests.support.nodes import update_node
from tests.support.simulated import (
    NetworkSpec,
    SimulatedSession,
    get_ifname,
    get_interface_lists,
    make_address,
    make_nodes,
    override_all_nodes,
    override_settings,
    resolve_hostnames_to,
    run_probe_loop,
    simulate_decision,
)

TWO_NETWORKS = [NetworkSpec("eth0", 1), NetworkSpec("eth1", 10)]
THREE_NETWORKS = [*TWO_NETWORKS, NetworkSpec("eth10", 25)]
FAST_THEN_SLOW = [NetworkSpec("eth0", 10), NetworkSpec("eth1", 1)]


@pytest.mark.parametrize(
    ("presets", "expected", "replaced_presets"),
    [
        ({"NCCL_SOCKET_IFNAME": "=eth1"}, ("eth1", "eth1"), []),
        ({"NCCL_SOCKET_IFNAME": "eth1"}, ("eth10", "eth10"), []),
        ({"NCCL_SOCKET_IFNAME": "^=eth10"}, ("eth1", "eth1"), []),
        ({"NCCL_SOCKET_IFNAME": "= eth0 , eth1"}, ("eth1", "eth1"), []),
        ({"NCCL_SOCKET_IFNAME": "=eth1", "GLOO_SOCKET_IFNAME": "eth0"}, ("eth1", "eth0"), []),
        ({"GLOO_SOCKET_IFNAME": "eth0"}, ("eth10", "eth0"), []),
        ({"NCCL_SOCKET_IFNAME": "=eth0", "GLOO_SOCKET_IFNAME": "ib0"}, ("eth0", "eth0"), ["GLOO"]),
        ({"NCCL_SOCKET_IFNAME": "lo"}, ("eth10", "eth10"), ["NCCL"]),
    ],
)
def test_presets_restrict_the_selection_unless_overridden(presets, expected, replaced_presets):
    decision = simulate_decision(3, THREE_NETWORKS, override_settings(**presets), backend="nccl")
    assert get_interface_lists(decision) == expected
    assert [warning.headline[:4] for warning in decision.warnings] == replaced_presets
    overridden = simulate_decision(3, THREE_NETWORKS, override_settings(**presets), backend="nccl", override=True)
    assert get_interface_lists(overridden) == ("eth10", "eth10")


def test_a_preset_that_fails_its_connectivity_check_is_replaced():
    specs = [NetworkSpec("eth0", 1), NetworkSpec("eth1", 0.1, syn_dropping_nodes=(1,))]
    decision = simulate_decision(3, specs, override_settings(NCCL_SOCKET_IFNAME="eth1"), backend="nccl")
    assert [warning.format_text() for warning in decision.warnings] == [
        "netpick: NCCL_SOCKET_IFNAME=eth1 was replaced on node0, node1 and node2. [network-preset]\n"
        "  It selects eth1, which fails: node0 cannot connect to node1.\n"
        "  Using eth0 instead. The setting can stay, once that network is repaired."
    ]


def test_a_shared_preset_that_pairs_a_fast_interface_with_a_management_interface_is_replaced():
    def get_overrides(node_index):
        management = Interface("mgmt", (make_address(0, node_index),), prefix=16, index=2)
        fast = Interface("fast" if node_index == 0 else "other", (make_address(1, node_index),), prefix=16, index=3)
        return {"interfaces": (management, fast), "settings": {"NCCL_SOCKET_IFNAME": "mgmt,fast"}}

    specs = [NetworkSpec("mgmt", 1), NetworkSpec("fast", 10)]
    node0, node1 = make_nodes(2, specs, get_overrides)
    node1 = update_node(node1, routes={make_address(0, 0): "mgmt", make_address(1, 0): "other"})
    results = run_probe_loop((node0, node1), SimulatedSession(2, specs), backend="nccl")
    decision = Decider(results).make_decision(results)
    assert [get_ifname(decision, "nccl", node_index) for node_index in (0, 1)] == ["fast", "other"]
    assert [warning.headline for warning in decision.warnings] == [
        "NCCL_SOCKET_IFNAME=mgmt,fast was replaced on node1."
    ]


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_an_nccl_preset_does_not_move_gloo_or_the_master_address_to_a_slower_network(backend):
    overrides = resolve_hostnames_to(0, settings={"NCCL_SOCKET_IFNAME": "eth1"})
    decision = simulate_decision(3, FAST_THEN_SLOW, overrides, backend=backend)
    assert (get_ifname(decision, "nccl"), get_ifname(decision, "gloo")) == ("eth1", "eth0")
    assert (decision.node_configs[1].master_addr, decision.node_configs[1].address) == ("10.0.0.1", "10.0.0.2")
    assert decision.warnings == ()


def test_an_nccl_preset_excludes_a_network_for_gloo_too():
    specs = [NetworkSpec("eth1", 1), NetworkSpec("lan", 4), NetworkSpec("storage", 25)]
    decision = simulate_decision(3, specs, resolve_hostnames_to(0, settings={"NCCL_SOCKET_IFNAME": "^storage"}))
    assert get_ifname(decision, "gloo") == "lan"


def test_an_nccl_preset_does_not_restrict_gloo_if_its_default_is_unknown():
    overrides = override_all_nodes(hostname_address=None, settings={"NCCL_SOCKET_IFNAME": "eth1"})
    assert get_ifname(simulate_decision(2, FAST_THEN_SLOW, overrides, backend="nccl"), "gloo") == "eth0"


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (("eth?",), "eth1"),
        (("!eth1*",), "eth0"),
        (("10.1.0.0/16",), "eth1"),
        (("ETH*", "!10.2.0.0/16"), "eth1"),
    ],
)
def test_the_interfaces_option_takes_precedence_over_throughput(patterns, expected):
    decision = simulate_decision(2, THREE_NETWORKS, override_all_nodes(interface_patterns=patterns))
    assert get_interface_lists(decision) == (expected, expected)


def test_an_interfaces_option_without_a_match_lists_the_available_interfaces():
    decision = simulate_decision(2, TWO_NETWORKS, override_all_nodes(interface_patterns=("ib*",)))
    assert decision.fault.format_text() == (
        "netpick: interfaces=ib* matches no usable interface on node0 and node1. [usage-interfaces]\n"
        "  node0 has lo (127.0.0.1), eth0 (10.0.0.1) and eth1 (10.1.0.1).\n"
        "  Name one of those interfaces, or omit the option."
    )
