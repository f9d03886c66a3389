"""Diagnoses of settings that make a job fail or run slowly, on simulated clusters."""

import pytest

from netpick.model import ProbeResults
from netpick.selection import warnings
from tests.support.nodes import make_node
from tests.support.simulated import (
    NetworkSpec,
    SimulatedSession,
    get_chosen_labels,
    override_all_nodes,
    override_settings,
    simulate_decision,
)


def get_codes(settings_by_node, machine_ids="ab", backend="nccl", is_explicit=True):
    """Return the code of the fatal diagnosis, or else a list with the codes of the warnings."""
    nodes = tuple(
        make_node(f"node{index}", settings=settings, machine_id=machine_ids[index])
        for index, settings in enumerate(settings_by_node)
    )
    results = ProbeResults(nodes, backend, is_explicit)
    error = warnings.find_fatal_diagnosis(results)
    return error.code if error else [warning.code for warning in warnings.check_nodes(results)]


def test_one_host_id_on_two_machines_is_an_error_only_for_a_stated_nccl_backend():
    shared = [{"NCCL_HOSTID": "shared"}] * 2
    assert get_codes(shared) == "nodes-host-id"
    assert get_codes(shared, is_explicit=False) == ["nodes-host-id"]
    assert get_codes(shared, backend="gloo") == []
    assert get_codes(shared, machine_ids="aa") == []
    assert get_codes([{"NCCL_HOSTID": "a"}, {"NCCL_HOSTID": "b"}]) == []
    assert get_codes([{}, {}]) == []


@pytest.mark.parametrize(
    ("variable", "value", "equivalent_value"),
    [("NCCL_PROTO", "LL,Simple", "simple,ll"), ("NCCL_BUFFSIZE", "1048576", "0x100000")],
)
def test_a_variable_that_must_agree_is_reported_until_it_does(variable, value, equivalent_value):
    assert get_codes([{variable: value}, {}]) == ["nodes-settings"]
    assert get_codes([{variable: value}, {}], backend="gloo") == []
    assert get_codes([{variable: value}, {variable: equivalent_value}]) == []


def test_a_default_value_and_the_thread_count_may_differ():
    assert get_codes([{"NCCL_BUFFSIZE": "4194304", "NCCL_SOCKET_NTHREADS": "4"}, {}]) == []


@pytest.mark.parametrize(
    ("preset", "other_mbit", "expected_codes"),
    [("eth0", 25_000, ["network-slow-preset"]), ("eth0", 2500, []), ("eth0", 0, []), ("eth1", 25_000, [])],
)
def test_link_speeds_reveal_a_slow_preset_without_traffic(preset, other_mbit, expected_codes):
    specs = [NetworkSpec("eth0", 1, nominal_mbit=1000), NetworkSpec("eth1", 20, nominal_mbit=other_mbit)]
    session = SimulatedSession(4, specs)
    decision = simulate_decision(4, specs, override_settings(GLOO_SOCKET_IFNAME=preset), session=session)
    assert [warning.code for warning in decision.warnings] == expected_codes
    assert get_chosen_labels(decision) == [preset]
    assert session.throughput_test_count == 0


def test_the_interfaces_option_marks_a_slow_preset_as_deliberate():
    specs = [NetworkSpec("eth0", 1, nominal_mbit=1000), NetworkSpec("eth1", 20, nominal_mbit=25_000)]
    overrides = override_all_nodes(settings={"GLOO_SOCKET_IFNAME": "eth0"}, interface_patterns=("eth0",))
    assert simulate_decision(2, specs, overrides).warnings == ()
