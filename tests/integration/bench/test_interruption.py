"""Signals during a `bench` run."""

import itertools
import json
import os
import signal
import threading

import pytest

import netpick
from netpick.probe import throughput_test
from netpick.probe.requests import ThroughputParams
from tests.support import Cluster, get_return_values
from tests.support.helpers import SLOW_NETWORK, make_cli_job

SECOND_THROUGHPUT_TEST = 3  # each round has a latency test, and then a throughput test


def stall_second_round(signal_number=None):
    """In a rank's process, extend the second round to 60 s, and send `signal_number` to this process during it."""
    run_real_test = throughput_test.run_throughput_test
    test_indices = itertools.count()

    def run_test(loop, listener, token, params):
        if next(test_indices) == SECOND_THROUGHPUT_TEST:
            params = ThroughputParams(params.flows, 60)
            if signal_number:
                threading.Timer(0.2, os.kill, (os.getpid(), signal_number)).start()
        return run_real_test(loop, listener, token, params)

    throughput_test.run_throughput_test = run_test


@pytest.mark.parametrize(
    ("signalled_host", "signal_number"), [(0, signal.SIGINT), (2, signal.SIGINT), (2, signal.SIGKILL)]
)
def test_a_signal_stops_every_node_with_a_partial_result(run_cluster, signalled_host, signal_number):
    def job(rank):
        stall_second_round(signal_number if rank.host == signalled_host else None)
        return make_cli_job("bench", "--json")(rank)

    results = run_cluster(Cluster(4, [SLOW_NETWORK]), job, set_rank_variables=False, timeout_s=30)
    if signal_number == signal.SIGKILL:
        results = [result for result in results if result.host != signalled_host]
    outputs = get_return_values(results)
    assert all(output.code in (1, 130) for output in outputs)
    partial_result = json.loads(outputs[0].out)
    assert len(partial_result["links"]) == 2
    assert f"node{signalled_host} was interrupted" in partial_result["stopped"]["headline"]


def test_the_python_api_returns_a_partial_result_on_keyboard_interrupt(run_cluster):
    def job(rank):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        stall_second_round(signal.SIGINT if rank.host == 0 else None)
        return netpick.bench()

    leader, participant = get_return_values(run_cluster(Cluster(2, [SLOW_NETWORK]), job, timeout_s=30))
    assert (leader.interrupted, participant.interrupted, len(leader.links)) == (True, False, 1)
    assert leader.stopped.headline == participant.stopped.headline == "node0 was interrupted."


def test_the_python_api_propagates_a_signal_handlers_exception(run_cluster):
    def raise_timeout(signal_number, frame):
        raise TimeoutError("the caller's watchdog")

    def job(rank):
        signal.signal(signal.SIGALRM, raise_timeout)
        stall_second_round(signal.SIGALRM if rank.host == 0 else None)
        return netpick.bench()

    leader, participant = run_cluster(Cluster(2, [SLOW_NETWORK]), job, timeout_s=30)
    assert repr(leader.error) == repr(TimeoutError("the caller's watchdog"))
    assert participant.value.stopped.headline == "node0 was interrupted."
