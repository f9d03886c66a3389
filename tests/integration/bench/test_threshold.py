"""`bench --min-gbit` and `--good-hosts` on emulated clusters."""

import itertools
import json
import re

import pytest
from msgspec.structs import replace

from netpick.probe import throughput_test
from tests.support import Cluster
from tests.support.helpers import SLOW_NETWORK, TWO_HOST_CLUSTER, make_cli_job
from tests.support.racks import build_racked_cluster
from tests.support.reports import run_bench, run_bench_json, run_on_each_host


@pytest.mark.parametrize(
    ("flags", "exit_code"), [([], 1), (["--interfaces", "!eth0", "--streams", 2, "--duration", 0.1], 0)]
)
def test_every_node_gets_the_same_exit_code(run_cluster, flags, exit_code):
    error_pattern = r"node. -> node. on eth0 reaches \S+ Mbit/s, below --min-gbit 0.2. \[bench-gate\]"
    for output in run_bench(run_cluster, TWO_HOST_CLUSTER, "--min-gbit", 0.2, *flags):
        assert output.code == exit_code
        assert bool(re.search(error_pattern, output.err)) == bool(exit_code)
        if exit_code:
            assert "No slow or broken links" not in output.out


@pytest.mark.alone
def test_the_larger_of_two_groups_with_a_slow_uplink_passes(run_cluster):
    result = run_bench_json(run_cluster, build_racked_cluster([0, 1, 1, 0, 1], uplink_mbit=50), "--min-gbit", 0.1)
    (finding,) = result["findings"]
    assert finding["lines"][:2] == ["Group A: node0 and node3.", "Group B: node1, node2 and node4."]
    assert (result["good_hosts"], result["gate"]["nodes"]) == (["node1", "node2", "node4"], ["node0", "node3"])


def test_a_link_is_retested_before_it_fails_the_threshold(run_cluster, monkeypatch):
    run_real_test = throughput_test.run_throughput_test
    test_indices = itertools.count()
    slow_test_count = 5  # two rounds of a latency and a throughput test, and the first retest

    def run_test_with_initial_load(*arguments):
        flows = run_real_test(*arguments)
        if next(test_indices) < slow_test_count:
            return tuple(replace(flow, gbit=flow.gbit / 10) for flow in flows)
        return flows

    monkeypatch.setattr(throughput_test, "run_throughput_test", run_test_with_initial_load)
    result = run_bench_json(run_cluster, Cluster(2, [SLOW_NETWORK]), "--min-gbit", 0.02)
    assert result["gate"] is None
    assert [link["retested"] for link in result["links"]] == [True, True]


@pytest.mark.parametrize("disconnected_hosts", [[0], [1, 3]])
def test_a_node_whose_requested_interface_has_no_link_fails_the_threshold(run_cluster, tmp_path, disconnected_hosts):
    switch_script = "\n".join(f"ip link set dev p1h{host} down" for host in disconnected_hosts)
    cluster = Cluster(4, TWO_HOST_CLUSTER.networks, {"switch": switch_script})
    hosts_path = tmp_path / "good"
    outputs = run_bench(run_cluster, cluster, "--interfaces", "eth1", "--min-gbit", 0.05, "--good-hosts", hosts_path)
    assert hosts_path.read_text().split() == [f"node{host}" for host in range(4) if host not in disconnected_hosts]
    for output in outputs:
        assert output.code == 1
        assert "[bench-gate]" in output.err and "--interfaces" not in output.err
    assert "unreachable on eth1. [bench-broken-node]" in outputs[0].out


def test_a_failed_rendezvous_prints_json_and_clears_the_old_host_list(run_cluster, tmp_path):
    hosts_path = tmp_path / "good"
    hosts_path.write_text("node0\nnode1\n")
    job = make_cli_job("bench", "--json", "--timeout", 1, "--good-hosts", hosts_path)
    (output,) = run_on_each_host(run_cluster, TWO_HOST_CLUSTER, job, absent_hosts=[1])
    assert (output.code, json.loads(output.out)["stopped"]["code"]) == (1, "launch-missing")
    assert hosts_path.read_text() == ""
