"""Ranks that are killed, suspended or interrupted during `configure()`, and links that fail or are slow."""

import itertools
import os
import signal
import threading
import time
from unittest import mock

import pytest

from netpick.net import worker
from netpick.probe import agent, connectivity_check, throughput_test
from netpick.rendezvous import leader, leader_channel, participant
from netpick.selection.decider import Decider
from tests.support import Cluster, NetworkSpec
from tests.support.helpers import (
    FAST_NETWORK,
    TWO_HOST_CLUSTER,
    assert_trained_on,
    configure_with_leak_check,
    get_return_values,
    make_training_job,
)

THREE_HOST_CLUSTER = Cluster(3, TWO_HOST_CLUSTER.networks)
# The function with which each phase starts, as (owner, attribute).
PHASES = {
    "describe": (agent.ProbeAgent, "describe_node"),
    "connectivity": (connectivity_check.ConnectivityChecker, "check_connectivity"),
    "throughput": (throughput_test, "run_throughput_test"),
}
LEADER_PHASES = {**PHASES, "join": (leader.LeaderSession, "__init__"), "decision": (Decider, "make_decision")}


def get_parameter_id(value):
    return getattr(value, "name", value)


def run_before_each_call(owner, attribute, action):
    original = getattr(owner, attribute)

    def run_action_and_original(*args, **kwargs):
        action()
        return original(*args, **kwargs)

    mock.patch.object(owner, attribute, run_action_and_original).start()


def signal_own_process(signal_number):
    """Send `signal_number`. For SIGINT, return only once the main thread has cancelled this worker thread."""
    os.kill(os.getpid(), signal_number)
    while signal_number == signal.SIGINT and not threading.current_thread().is_cancel_pending:
        time.sleep(0.001)


def run_with_signal(run_cluster, target_rank, phase, signal_number):
    """Send `signal_number` to `target_rank` at the start of `phase`. Return the other ranks' fallback warnings."""

    def send_signal():
        signal_own_process(signal_number)
        if phase == "decision":  # no wait follows before the results are sent, so nothing else would deliver it
            worker.raise_if_cancelled()

    def job(rank):
        if rank.rank == target_rank:
            run_before_each_call(*LEADER_PHASES[phase], send_signal)
        return configure_with_leak_check(timeout=2)

    suspended_ranks = [target_rank] if signal_number == signal.SIGSTOP else []
    results = run_cluster(THREE_HOST_CLUSTER, job, unawaited_ranks=suspended_ranks, timeout_s=40)
    target_result = results.pop(target_rank)
    assert isinstance(target_result.error, KeyboardInterrupt) == (signal_number == signal.SIGINT), target_result.log
    choices = get_return_values(results)
    assert all(choice.variables == {} for choice in choices)
    return [choice.warnings[0] for choice in choices]


@pytest.mark.parametrize(
    ("phase", "signal_number"),
    [*itertools.product(PHASES, [signal.SIGKILL, signal.SIGINT]), ("connectivity", signal.SIGSTOP)],
    ids=get_parameter_id,
)
def test_a_lost_participant_is_reported_on_all_other_ranks(run_cluster, phase, signal_number):
    for message in run_with_signal(run_cluster, 2, phase, signal_number):
        assert "own settings: rank 2 on node2 " in message and "[meeting-rank-lost]" in message


@pytest.mark.parametrize(
    ("phase", "signal_number"),
    [*itertools.product(LEADER_PHASES, [signal.SIGKILL, signal.SIGINT]), ("throughput", signal.SIGSTOP)],
    ids=get_parameter_id,
)
def test_a_lost_leader_is_reported_on_all_other_ranks(run_cluster, phase, signal_number):
    expected = "rank 0 on node0 was interrupted" if signal_number == signal.SIGINT else "[meeting-leader-lost]"
    for message in run_with_signal(run_cluster, 0, phase, signal_number):
        assert expected in message


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP], ids=get_parameter_id)
@pytest.mark.parametrize(
    ("target_rank", "owner", "attribute"),
    [(3, participant.SessionKeys, "get_reply_key"), (0, leader_channel.LeaderChannel, "close")],
)
def test_a_rank_lost_after_the_decision_blocks_no_other(run_cluster, target_rank, owner, attribute, signal_number):
    """Rank 3 is not the first of its node, so its first reply is the acknowledgement of its `NodeConfig`."""

    def job(rank):
        if rank.rank == target_rank:
            run_before_each_call(owner, attribute, lambda: signal_own_process(signal_number))
        return configure_with_leak_check(timeout=2).variables["GLOO_SOCKET_IFNAME"]

    results = run_cluster(TWO_HOST_CLUSTER, job, ranks_per_host=2, unawaited_ranks=[target_rank], timeout_s=40)
    del results[target_rank]
    assert get_return_values(results) == ["eth1"] * 3


@pytest.mark.parametrize("completed_test_count", [0, 1, 2])
def test_a_link_that_fails_between_throughput_tests_is_not_selected(run_cluster, completed_test_count):
    def job(rank):
        call_counter = itertools.count()

        def drop_packets_when_due():
            if next(call_counter) == completed_test_count:
                rank.run_shell("tc qdisc replace dev eth1 root pfifo limit 0")

        if rank.rank == 1:
            run_before_each_call(*PHASES["throughput"], drop_packets_when_due)
        return make_training_job()(rank)

    assert_trained_on(get_return_values(run_cluster(TWO_HOST_CLUSTER, job)), 2, "eth0")


def test_more_bandwidth_with_a_higher_latency_does_not_replace_the_baseline(run_cluster, require_program):
    require_program("wirefilter", "vde-switch and vde-wirefilter", root=True)
    networks = [NetworkSpec("eth0", "10.0.0.{n}/24", 40), NetworkSpec("eth1", FAST_NETWORK.address, 100, delay_ms=20)]
    assert_trained_on(get_return_values(run_cluster(Cluster(2, networks), make_training_job())), 2, "eth0")
