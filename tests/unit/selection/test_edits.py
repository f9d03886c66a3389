"""The edits change as few variables as possible, on simulated clusters."""

import pytest
from msgspec.structs import replace

from netpick.selection.decider import Decider
from tests.support.nodes import update_node
from tests.support.simulated import (
    NetworkSpec,
    SimulatedSession,
    make_nodes,
    override_all_nodes,
    override_settings,
    resolve_hostnames_to,
    run_probe_loop,
    simulate_decision,
)

NCCL = "NCCL_SOCKET_IFNAME"
GLOO = "GLOO_SOCKET_IFNAME"
ONE_NETWORK = [NetworkSpec("eth0", 1)]
SLOW_THEN_FAST = [NetworkSpec("eth0", 1, nominal_mbit=1000), NetworkSpec("eth1", 10, nominal_mbit=10000)]
TWO_TO_ONE = [NetworkSpec("eth0", 2), NetworkSpec("eth1", 1)]
COMMON_PREFIX = [NetworkSpec("eth1", 10), NetworkSpec("eth10", 1)]


def collect_new_values(specs, variable, preset):
    """Return the values that `variable` is changed to from `preset` on three nodes. None stands for no change."""
    backend = "nccl" if variable == NCCL else "gloo"
    decision = simulate_decision(3, specs, override_settings(**{variable: preset}), backend=backend)
    for config in decision.node_configs:
        assert config.kept_variables.get(variable) == (None if variable in config.new_values else preset)
        for edit in config.edits:
            assert edit.reason
            assert edit.old == (preset if edit.name == variable else None)
    return {config.new_values.get(variable) for config in decision.node_configs}


@pytest.mark.parametrize(
    ("specs", "variable", "preset"),
    [
        (ONE_NETWORK, NCCL, "eth0"),
        (ONE_NETWORK, NCCL, "eth"),
        (ONE_NETWORK, NCCL, "^lo,docker"),
        (SLOW_THEN_FAST, NCCL, "eth"),  # NCCL assigns no channel to the slow interface
        (SLOW_THEN_FAST, NCCL, "^lo,docker, eth1"),  # NCCL does not strip the space, so eth1 is not excluded
        (COMMON_PREFIX, NCCL, "eth1"),  # a script may copy the value to Gloo, which cannot parse =eth1
        (ONE_NETWORK, GLOO, "eth0,"),
        (ONE_NETWORK, GLOO, "eth0,eth0"),
        (TWO_TO_ONE, GLOO, "eth0,eth0,eth1"),
        (TWO_TO_ONE, GLOO, "eth1,eth0,eth0,eth0,eth1,eth0"),
    ],
)
def test_a_working_preset_is_not_rewritten(specs, variable, preset):
    assert collect_new_values(specs, variable, preset) == {None}


@pytest.mark.parametrize(
    ("specs", "variable", "preset", "expected"),
    [
        (ONE_NETWORK, NCCL, "ib0", "eth0"),
        (ONE_NETWORK, NCCL, "=ib0", "eth0"),
        (ONE_NETWORK, NCCL, " eth0", "eth0"),
        (COMMON_PREFIX, NCCL, "eth", "=eth1"),
        ([NetworkSpec("eth1", 10), NetworkSpec("eth10", 1, blackholed_nodes=(1,))], NCCL, "eth1", "=eth1"),
        # Both backends ignore a value of one character.
        ([NetworkSpec("e", 10), NetworkSpec("ib0", 1)], NCCL, "e", "e,"),
        # NCCL's bootstrap would use the unreachable interface.
        ([replace(SLOW_THEN_FAST[0], syn_dropping_nodes=(1,)), SLOW_THEN_FAST[1]], NCCL, "eth", "eth1"),
        (ONE_NETWORK, GLOO, "eth0\r", "eth0"),
        (ONE_NETWORK, GLOO, "'eth0'", "eth0"),
        (ONE_NETWORK, GLOO, "eth0,ib0", "eth0"),
        (TWO_TO_ONE, GLOO, "eth0,eth1,eth1", "eth0"),
    ],
)
def test_a_failing_or_slower_preset_is_replaced(specs, variable, preset, expected):
    assert collect_new_values(specs, variable, preset) == {expected}


def test_a_gloo_job_keeps_an_nccl_preset_that_its_script_may_copy():
    config = simulate_decision(2, COMMON_PREFIX, override_settings(NCCL_SOCKET_IFNAME="eth1")).node_configs[0]
    assert (config.kept_variables[NCCL], config.new_values[GLOO]) == ("eth1", "eth1")


def test_only_the_node_with_the_wrong_preset_is_edited():
    presets = ["eth", "ib0", "eth"]
    decision = simulate_decision(3, ONE_NETWORK, lambda index: {"settings": {NCCL: presets[index]}}, backend="nccl")
    assert [config.new_values.get(NCCL) for config in decision.node_configs] == [None, "eth0", None]


@pytest.mark.parametrize(
    ("specs", "resolved_addresses", "per_node", "expected"),
    [
        (ONE_NETWORK, ["10.0.0.1"] * 2, False, None),
        (ONE_NETWORK, ["127.0.1.1", "10.0.0.1"], True, None),
        (ONE_NETWORK, ["127.0.1.1", "10.0.0.1"], False, "10.0.0.1"),
        (ONE_NETWORK, ["10.0.0.1", "10.9.9.9"], True, "10.0.0.1"),
        (ONE_NETWORK, ["10.0.0.1", None], True, "10.0.0.1"),
        (SLOW_THEN_FAST, ["10.0.0.1"] * 2, True, "10.1.0.1"),
    ],
    ids=["correct", "debian-per-node", "debian", "stale", "resolver-timeout", "another-network"],
)
def test_master_addr_is_kept_if_it_resolves_to_the_chosen_address(specs, resolved_addresses, per_node, expected):
    def get_overrides(node_index):
        address = resolved_addresses[node_index]
        return {"master_addr": "node0", "master_addresses": (address,) if address else None}

    for config in simulate_decision(2, specs, get_overrides, per_node=per_node).node_configs:
        assert config.new_values.get("MASTER_ADDR") == expected
        assert config.kept_variables.get("MASTER_ADDR") == (None if expected else "node0")


def test_a_node_behind_a_port_mapping_keeps_its_master_address():
    specs = [NetworkSpec("eth1", 1), NetworkSpec("eth0", 10)]
    node0, node1, node2 = make_nodes(3, specs, override_all_nodes(store_port=29500))
    node2 = update_node(node2, store_address="10.0.0.99", store_port=30500)
    results = run_probe_loop((node0, node1, node2), SimulatedSession(3, specs))
    node_configs = Decider(results).make_decision(results).node_configs
    assert [config.master_addr for config in node_configs] == ["10.1.0.1", "10.1.0.1", "10.0.0.99"]


@pytest.mark.parametrize(
    ("node_fields", "spec_fields", "expected"),
    [
        ({}, {}, {}),
        ({"settings": {NCCL: "eth", GLOO: "eth0"}}, {}, {}),
        ({"master_addr": "node0", "master_addresses": ("127.0.1.1",)}, {}, {}),
        ({"master_addr": "unknown", "master_addresses": ()}, {}, {"MASTER_ADDR": "127.0.0.1"}),
        ({"settings": {NCCL: "=ib0"}}, {}, {NCCL: "lo"}),
        (
            {"interface_patterns": ("eth0",), "hostname_address": "127.0.1.1"},
            {},
            {GLOO: "eth0", "TP_SOCKET_IFNAME": "eth0"},
        ),
        ({}, {"self_rejecting_nodes": (0,)}, {NCCL: "lo", GLOO: "lo", "TP_SOCKET_IFNAME": "lo"}),
    ],
    ids=["no-settings", "presets", "own-name", "unknown-name", "stale-preset", "interfaces", "firewall"],
)
def test_a_single_node_is_edited_only_if_its_default_fails(node_fields, spec_fields, expected):
    overrides = resolve_hostnames_to(0, rank_count=4, **node_fields)
    decision = simulate_decision(1, [NetworkSpec("eth0", **spec_fields)], overrides)
    assert decision.node_configs[0].new_values == expected


@pytest.mark.parametrize(
    ("node_fields", "expected"),
    [
        ({}, None),
        ({"has_torchcomms": True}, "eth0"),
        ({"has_torchcomms": True, "settings": {"TORCHCOMM_GLOO_HOSTNAME": "a"}}, None),
    ],
)
def test_torchcomms_gets_its_own_variable(node_fields, expected):
    config = simulate_decision(2, ONE_NETWORK, override_all_nodes(**node_fields)).node_configs[0]
    assert config.new_values.get("TORCHCOMM_GLOO_INTERFACE") == expected


@pytest.mark.parametrize(
    ("specs", "fields", "expected"),
    [
        (SLOW_THEN_FAST[::-1], {"settings": {NCCL: "eth0", GLOO: "eth0"}}, None),
        (TWO_TO_ONE, {"settings": {NCCL: "eth1", GLOO: "eth1"}}, None),
        (TWO_TO_ONE[::-1], {"settings": {NCCL: "eth0", GLOO: "eth0"}}, None),
        (SLOW_THEN_FAST, {"settings": {NCCL: "eth1", GLOO: "eth1"}}, "10.1.0.1"),
        (TWO_TO_ONE[::-1], {}, "10.1.0.1"),
        ([NetworkSpec("eth0", 10), NetworkSpec("eth1", 10)], {}, None),
    ],
    ids=["nominally-slower", "unmeasured-slower", "unmeasured-faster", "nominally-faster", "measured-faster", "tie"],
)
def test_master_addr_moves_only_to_a_network_that_is_known_to_be_faster(specs, fields, expected):
    overrides = resolve_hostnames_to(1, master_addr="node0", master_addresses=("10.0.0.1",), **fields)
    for config in simulate_decision(3, specs, overrides).node_configs:
        assert (config.address[:5], config.new_values.get("MASTER_ADDR")) == ("10.1.", expected)


@pytest.mark.parametrize(("specs", "expected"), [(TWO_TO_ONE, "10.0.0.1"), (SLOW_THEN_FAST, "10.1.0.1")])
def test_a_translated_master_address_is_located_by_the_source_address(specs, expected):
    overrides = override_all_nodes(store_address="10.96.0.7", source_address="10.0.0.2")
    assert simulate_decision(2, specs, overrides).node_configs[1].master_addr == expected


def test_master_addr_keeps_a_working_network_if_the_rendezvous_used_another_address():
    overrides = override_all_nodes(master_addr="node0", master_addresses=("10.0.0.1",), settings={GLOO: "eth1"})
    specs = [NetworkSpec("eth0", 10), NetworkSpec("eth1", 1)]
    decision = simulate_decision(2, specs, overrides, backend="nccl", joined_at_master=False)
    assert [config.master_addr for config in decision.node_configs] == ["10.0.0.1"] * 2


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["eth1", "eth2"], "eth1"),
        (["eth10", "eth1"], "eth10"),
        (["eth1", "eth10"], "=eth1"),
        (["eth1", "eth1.100"], "=eth1"),
        (["x", "eth0"], "x,"),
        (["e", "eth0"], "=e"),
    ],
)
def test_nccl_gets_a_plain_name_unless_it_is_a_prefix_of_another_interface(names, expected):
    specs = [NetworkSpec(name, gbit) for name, gbit in zip(names, [10, 1], strict=True)]
    assert simulate_decision(2, specs, backend="nccl").node_configs[0].new_values[NCCL] == expected
