"""Faults that do not stop a job, and that `doctor` must still not call healthy."""

import itertools
import json
from dataclasses import replace
from unittest import mock

import pytest

from netpick.host import counters
from tests.support import Cluster, NetworkSpec, build_nft_command
from tests.support.helpers import UNSHAPED_NETWORK, run_cli
from tests.support.reports import run_doctor, run_on_each_host, skip_all_reduce, unwrap_text

CLUSTER = Cluster(
    1,
    [
        NetworkSpec("eth0", "10.0.0.{n}/24", 50, nominal_speed_mbit=1000),
        NetworkSpec("eth1", "10.1.0.{n}/24", 200, nominal_speed_mbit=25000),
    ],
)


def test_one_node_fails_the_threshold_by_its_link_speed(run_cluster):
    def job(rank):
        with skip_all_reduce():
            return [run_cli("doctor", "--interfaces", name, "--min-gbit", "20") for name in ("eth0", "eth1")]

    ((slow, fast),) = run_on_each_host(run_cluster, CLUSTER, job)
    assert (slow.code, fast.code) == (1, 0)
    assert "eth0 on node0 has a link speed of 1 Gbit/s, below --min-gbit 20." in unwrap_text(slow.out)
    assert "healthy" not in slow.out


@pytest.mark.parametrize(
    ("network", "expected_code"),
    [
        (NetworkSpec("eth1", "10.1.0.{n}/24", nominal_speed_mbit=[25000, 1000, 25000]), "link-speed-low"),
        (NetworkSpec("eth1", ["10.1.0.1/24", "10.1.0.2/24", "10.1.0.2/24"]), "network-duplicate"),
    ],
    ids=["link-speed", "duplicate-address"],
)
def test_a_cluster_with_a_misconfigured_interface_gets_a_finding(run_cluster, network, expected_code):
    report = json.loads(run_doctor(run_cluster, Cluster(3, [CLUSTER.networks[0], network]), "--json")[0].out)
    (finding,) = (finding for finding in report["findings"] if finding["code"] == expected_code)
    assert "node1" in finding["nodes"] and "node0" not in finding["nodes"]


@pytest.mark.alone
def test_a_node_that_loses_packets_is_named(run_cluster):
    setup = {1: build_nft_command("iifname eth0 numgen random mod 100 < 2 drop")}
    cluster = Cluster(4, [replace(UNSHAPED_NETWORK, rate_mbit=200)], setup)
    report = json.loads(run_doctor(run_cluster, cluster, "--json")[0].out)
    assert [finding["nodes"] for finding in report["findings"] if finding["code"] == "packet-loss"] == [["node1"]]


def test_one_node_reports_rising_error_counters_and_a_small_shared_memory(run_cluster):
    def job(rank):
        rank.run_shell("mount -t tmpfs -o size=64m tmpfs /dev/shm").check_returncode()
        read_snapshot, reading_count = counters.read_snapshot, itertools.count()

        def flap_link_and_read_snapshot():
            if next(reading_count) == 1:
                rank.run_shell("ip link set eth1 down; ip link set eth1 up").check_returncode()
            return read_snapshot()

        with skip_all_reduce(), mock.patch.object(counters, "read_snapshot", flap_link_and_read_snapshot):
            return run_cli("doctor", "--backend", "nccl")

    (output,) = run_on_each_host(run_cluster, CLUSTER, job)
    text = unwrap_text(output.out)
    assert "error counters of eth1 are rising on node0. [link-errors]" in text, text
    assert "It has 64 MiB free on node0." in text and "healthy" not in text
