"""The retries and timeouts of the connectivity search, on simulated clusters."""

import pytest
from msgspec.structs import replace

from netpick.model import ConnectFailure
from netpick.probe.requests import ConnectivityReport
from tests.support.simulated import (
    NetworkSpec,
    SimulatedSession,
    get_chosen_labels,
    get_ifname,
    make_address,
    override_settings,
    resolve_hostnames_to,
    simulate_decision,
)

FAST = NetworkSpec("eth0", 10)
SLOW = NetworkSpec("eth1", 1)
UNRESPONSIVE = replace(FAST, syn_dropping_nodes=(0, 1))


@pytest.mark.parametrize(
    ("overrides", "backend"),
    [
        (override_settings(GLOO_SOCKET_IFNAME="eth0"), "gloo"),
        (resolve_hostnames_to(0), "gloo"),
        (override_settings(), "nccl"),
    ],
    ids=["preset", "host-name", "nccl-default"],
)
@pytest.mark.parametrize(("recovers_after_s", "expected"), [(4.5, "eth0"), (6, "eth1")])
def test_an_unresponsive_baseline_is_replaced_only_after_5_s(overrides, backend, recovers_after_s, expected):
    specs = [replace(UNRESPONSIVE, recovers_after_s=recovers_after_s), SLOW]
    session = SimulatedSession(2, specs)
    decision = simulate_decision(2, specs, overrides, session, retry_timeout_s=30, backend=backend)
    assert get_chosen_labels(decision) == [expected]
    assert session.notices == []


def test_an_unresponsive_candidate_gets_no_grace_period():
    specs = [UNRESPONSIVE, SLOW]
    session = SimulatedSession(2, specs)
    decision = simulate_decision(2, specs, resolve_hostnames_to(1), session, retry_timeout_s=30)
    assert get_chosen_labels(decision) == ["eth1"]
    assert session.elapsed_s < 1.2


@pytest.mark.parametrize(("recovers_after_s", "expected"), [(2, "eth0"), (4, "eth1")])
def test_a_baseline_that_refuses_connections_is_retried(recovers_after_s, expected):
    specs = [replace(UNRESPONSIVE, outcome="refused", recovers_after_s=recovers_after_s), SLOW]
    assert get_chosen_labels(simulate_decision(2, specs, resolve_hostnames_to(0), retry_timeout_s=30)) == [expected]


@pytest.mark.parametrize("presets", [{}, {"GLOO_SOCKET_IFNAME": "eth0"}])
@pytest.mark.parametrize(
    ("recovers_after_s", "retry_timeout_s", "job_starts", "expected_elapsed_s"),
    [(20, 30, True, 20), (99, 30, False, 30), (99, 8, False, 8)],
)
def test_dropped_connections_cause_a_warning_within_5_s_and_an_error_at_the_timeout(
    presets, recovers_after_s, retry_timeout_s, job_starts, expected_elapsed_s
):
    specs = [replace(UNRESPONSIVE, recovers_after_s=recovers_after_s)]
    session = SimulatedSession(2, specs)
    decision = simulate_decision(2, specs, override_settings(**presets), session, retry_timeout_s=retry_timeout_s)
    assert (decision.fault is None) == job_starts
    ((warned_at_s, warning),) = session.notices
    assert warned_at_s < 5
    assert warning.headline == "no network connects all 2 nodes."
    assert session.elapsed_s == pytest.approx(expected_elapsed_s, abs=2)


@pytest.mark.parametrize(("outcome", "retry_timeout_s"), [("refused", 30), ("dropped", 0)], ids=["refused", "doctor"])
def test_refused_connections_or_a_zero_retry_timeout_fail_within_5_s(outcome, retry_timeout_s):
    specs = [replace(UNRESPONSIVE, outcome=outcome)]
    session = SimulatedSession(2, specs)
    assert simulate_decision(2, specs, session=session, retry_timeout_s=retry_timeout_s).fault
    assert session.elapsed_s < 5
    assert session.notices == []


@pytest.mark.parametrize(
    ("rank_count", "baseline_index", "expected", "has_warning"),
    [(1, 1, "eth0", False), (4, 1, "eth1", False), (4, 0, "eth1", False), (0, 1, "eth1", False), (0, 0, "eth0", True)],
)
def test_the_ranks_of_one_node_must_connect_to_each_other(rank_count, baseline_index, expected, has_warning):
    specs = [replace(FAST, self_rejecting_nodes=(1,)), SLOW]
    decision = simulate_decision(2, specs, resolve_hostnames_to(baseline_index, rank_count=rank_count))
    assert get_ifname(decision, "gloo") == expected
    assert [warning.code for warning in decision.warnings] == (["network-own-address"] if has_warning else [])


def test_a_connection_that_the_all_pairs_check_overloaded_is_retried():
    class OverloadedSession(SimulatedSession):
        """In the all-pairs check of eth0, node 15 cannot connect to node 3 until it retries."""

        def check_network(self, node_index, request, targets):
            is_all_pairs_on_eth0 = len(targets) == self.node_count and targets[0].address == make_address(0, 0)
            if node_index != 15 or not is_all_pairs_on_eth0 or request.retry_policy == "repeated":
                return super().check_network(node_index, request, targets)
            if request.retry_policy == "quick":
                return ConnectivityReport(pending_count=1)
            return ConnectivityReport(1, 0, (ConnectFailure(15, 3, "dropped"),))

    decision = simulate_decision(20, [FAST, SLOW], session=OverloadedSession(20, [FAST, SLOW]))
    assert get_ifname(decision, "gloo") == "eth0"
