"""Diagnoses for missing ranks, duplicate ranks and inconsistent world sizes. Each test asserts the user's message."""

import os
import time

from tests.support import Cluster
from tests.support.helpers import UNSHAPED_NETWORK, configure_with_leak_check, get_error_messages, make_configure_job


def make_cluster(host_count):
    return Cluster(host_count, [UNSHAPED_NETWORK])


def get_common_message(results, code):
    """Assert that all ranks raised the same message with the diagnosis `code`, and return it."""
    (message,) = set(get_error_messages(results, code))
    return message


def test_missing_ranks(run_cluster):
    results = run_cluster(make_cluster(6), make_configure_job(timeout=1.5), absent_hosts=[2, 3, 5])
    message = get_common_message(results, "launch-missing")
    assert message.startswith("netpick: ranks 2-3 and 5 did not reach node0 on port 29500 in 2 s.")
    assert "Present: 3 of 6, on node0, node1 and node4.\n  Other nodes have connected" in message
    assert "firewall" not in message


def test_duplicate_ranks(run_cluster):
    results = run_cluster(make_cluster(3), make_configure_job(), env={"RANK": [0, 1, 1]})
    assert get_common_message(results, "launch-duplicate-rank") == (
        "netpick: more than one process claims rank 1. [launch-duplicate-rank]\n"
        "  rank 1: 2 processes, on node1 and node2.\n"
        "  No process claims rank 2.\n"
        "  Give each process its own rank. The usual cause is one command line copied to several nodes."
    )


def test_duplicate_rank_0(run_cluster):
    results = run_cluster(make_cluster(3), make_configure_job(), env={"RANK": [0, 0, 2]})
    assert "rank 0: 2 processes, on node0 and node1." in get_common_message(results, "launch-two-masters")


def test_local_rank_used_as_the_global_rank(run_cluster):
    def job(rank):
        os.environ["RANK"] = os.environ["LOCAL_RANK"]
        configure_with_leak_check()

    message = get_common_message(run_cluster(make_cluster(2), job, ranks_per_host=2), "launch-local-rank")
    assert "Use node_rank * processes_per_node + local_rank as the rank." in message


def test_different_world_sizes(run_cluster):
    results = run_cluster(make_cluster(2), make_configure_job(), ranks_per_host=2, env={"WORLD_SIZE": [4, 2]})
    assert "world size 2: node1.\n  world size 4: node0." in get_common_message(results, "launch-world-size")


def test_one_based_ranks(run_cluster):
    results = run_cluster(make_cluster(2), make_configure_job(timeout=1), env={"RANK": "{n}"})
    assert "node1 has rank 2, but a world size of 2." in get_common_message(results[1:], "launch-rank-range")


def test_late_rank_receives_the_same_diagnosis(run_cluster):
    def job(rank):
        if rank.rank == 3:
            time.sleep(1.2)  # the scenario: this rank joins after the leader has detected the duplicate
        configure_with_leak_check()

    results = run_cluster(make_cluster(4), job, env={"RANK": [0, 1, 1, 3]})
    assert "claims rank 1" in get_common_message(results, "launch-duplicate-rank")
