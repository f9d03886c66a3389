"""NCCL jobs on a real GPU. The hosts can share one GPU, because each has its own NCCL_HOSTID."""

import json
import os

import pytest

from tests.support import Cluster, NetworkSpec, links, training
from tests.support.helpers import (
    FAST_NETWORK,
    SLOW_NETWORK,
    TWO_HOST_CLUSTER,
    configure_with_leak_check,
    get_return_values,
    make_cli_job,
)

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not os.path.exists("/dev/nvidiactl"), reason="no GPU")]
TCP_ONLY_ENV = {"NCCL_IB_DISABLE": 1, "NCCL_NET_PLUGIN": "none"}


@pytest.mark.parametrize(
    ("networks", "expected"),
    [
        ([SLOW_NETWORK, FAST_NETWORK, NetworkSpec("eth10", "10.2.0.{n}/24", 300)], ["eth1"]),
        (
            [SLOW_NETWORK, NetworkSpec("eth1", FAST_NETWORK.address, 500), NetworkSpec("eth2", "10.2.0.{n}/24", 500)],
            ["eth1", "eth2"],
        ),
        ([SLOW_NETWORK, NetworkSpec("eth1", "10.5{n}.0.1/24 fd01::{n}/64", 1000)], ["eth1"]),
    ],
    ids=["fastest", "rails", "ipv6"],
)
def test_nccl_runs_on_the_best_network(run_cluster, networks, expected):
    def job(rank):
        configure_with_leak_check()  # the backend is inferred
        return training.run_training(4 << 20, "nccl", timeout_s=90)["carried"]

    assert get_return_values(run_cluster(Cluster(2, networks), job, env=TCP_ONLY_ENV, timeout_s=120)) == [expected] * 2


def test_nccl_opens_more_connections_under_a_per_flow_limit(run_cluster):
    """NCCL already has one connection per channel, so the baseline is a job with only the interface set."""

    def measure_job(**options):
        def job(rank):
            threads = configure_with_leak_check(**options).variables.get("NCCL_SOCKET_NTHREADS")
            return threads, training.run_training(8 << 20, "nccl", timeout_s=90)["mbit"]

        return get_return_values(
            run_cluster(links.make_flow_limited_cluster(flow_mbit=100), job, env=TCP_ONLY_ENV, timeout_s=120)
        )[0]

    baseline_threads, baseline_mbit = measure_job(streams=1)
    tuned_threads, tuned_mbit = measure_job()
    assert baseline_threads is None and tuned_threads
    assert tuned_mbit > 1.3 * baseline_mbit


def test_doctor_ends_with_an_nccl_all_reduce(run_cluster):
    output = get_return_values(
        run_cluster(
            TWO_HOST_CLUSTER,
            make_cli_job("doctor", "--json"),
            set_rank_variables=False,
            env=TCP_ONLY_ENV,
            timeout_s=120,
        )
    )[0]
    report = json.loads(output.out)
    assert (report["backend"], report["all_reduce"]) == ("nccl (guessed)", "passed")
    timing = report["all_reduce_timing"]
    assert timing["with_netpick"]["large"]["busbw_gb_per_s"] == pytest.approx(FAST_NETWORK.rate_mbit / 8000, rel=0.4)
    assert timing["without_netpick"]["status"] == "passed"
