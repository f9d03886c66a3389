"""The report of `doctor` on emulated clusters, and its replay by `explain`."""

import json
import os
import re

import pytest

from tests.support import Cluster, NetworkSpec, get_return_values
from tests.support.helpers import TWO_HOST_CLUSTER, UNSHAPED_NETWORK, make_configure_job, run_cli
from tests.support.links import make_flow_limited_cluster
from tests.support.racks import build_racked_cluster, build_rate_limit_script, count_rack_crossings, interleave_racks
from tests.support.reports import run_doctor, run_single_node_doctor, unwrap_text


def test_a_healthy_cluster_gives_the_same_report_on_every_node_and_in_explain(run_cluster, tmp_path):
    cluster = Cluster(2, TWO_HOST_CLUSTER.networks, etc_hosts=["127.0.1.1 node0", "10.0.0.1 node0\n10.0.0.2 node1"])
    survey_path = tmp_path / "survey.json"
    leader, participant = run_doctor(
        run_cluster, cluster, "--save", survey_path, env={"API_KEY": "hunter2"}, with_all_reduce=True
    )
    assert (leader.code, participant.code, leader.out) == (0, 0, participant.out)
    assert max(map(len, leader.out.splitlines())) <= 80 and "\x1b" not in leader.out

    text = unwrap_text(leader.out)
    assert text.startswith("2 nodes: node0 and node1. Launcher: none (explicit options). Backend: gloo (guessed).")
    network_rows = [line.split() for line in leader.out.split("\n\n")[1].splitlines()[1:]]
    assert [(row[:-3], row[-1]) for row in network_rows] == [
        (["*", "eth1", "10.1.0.1"], "chosen"),
        (["eth0", "10.0.0.1"], "slower"),
    ]
    assert "NCCL would use eth0 and eth1 on every node." in leader.out
    assert "Gloo would use 127.0.1.1, which no other node can reach, on node0." in leader.out
    assert text.endswith("is healthy: a real Gloo all-reduce across all 2 nodes returned the correct sum.")

    assert run_cli("explain", survey_path) == (0, leader.out, "")
    survey_text = survey_path.read_text()
    assert "hunter2" not in survey_text and "token" not in survey_text


@pytest.mark.alone
def test_json_has_the_throughput_of_the_only_network_and_an_mtu_mismatch(run_cluster):
    cluster = Cluster(2, [NetworkSpec("eth0", UNSHAPED_NETWORK.address, 200, mtu=[1500, 1400])])
    report = json.loads(run_doctor(run_cluster, cluster, "--json")[0].out)
    assert (report["sound"], report["all_reduce"]) == (True, "not run")
    assert report["networks"][0]["gbit_per_s"] == pytest.approx(0.19, rel=0.3)
    (finding,) = report["findings"]
    assert finding["code"] == "network-mtu-mismatch"
    assert finding["lines"][:2] == ["node0: MTU 1500.", "node1: MTU 1400."]


@pytest.mark.alone
def test_a_slow_node_is_reported(run_cluster):
    cluster = Cluster(4, [NetworkSpec("eth0", UNSHAPED_NETWORK.address, [300, 300, 60, 300])])
    output = run_doctor(run_cluster, cluster)[0]
    assert output.code == 0, output.out
    assert "warning: node2 is slow on eth0. [network-slow-node]" in output.out
    assert "is healthy" not in unwrap_text(output.out)


@pytest.mark.alone
def test_interleaved_racks_get_a_better_order_that_explain_reproduces(run_cluster, tmp_path):
    racks, survey_path = interleave_racks(8, 2), tmp_path / "survey.json"
    output = run_doctor(run_cluster, build_racked_cluster(racks), "--save", survey_path)[0]
    hosts = re.search(r"\n    --hosts (\S+)\n", output.out)[1].split(",")
    order = [int(host.removeprefix("node")) for host in hosts]
    assert (output.code, output.out.count("warning:")) == (0, 1), output.out
    assert (order[0], count_rack_crossings(racks, order)) == (0, 2), output.out
    assert run_cli("explain", survey_path).out == output.out


@pytest.mark.alone
def test_a_slow_pair_is_not_reported_as_a_slow_node(run_cluster):
    setup = {1: build_rate_limit_script(2, 40, 200), 2: build_rate_limit_script(1, 40, 200)}
    cluster = Cluster(4, [NetworkSpec("eth0", UNSHAPED_NETWORK.address, 200)], setup)
    slow_pair, ring_order = json.loads(run_doctor(run_cluster, cluster, "--json")[0].out)["findings"]
    assert slow_pair["code"] == "network-slow-pair"
    assert (slow_pair["nodes"], slow_pair["network"]) == (["node1", "node2"], "eth0")
    assert abs(ring_order["nodes"].index("node1") - ring_order["nodes"].index("node2")) == 2


def test_networks_outside_a_preset_are_measured_to_report_the_gain_of_override(run_cluster):
    output = run_doctor(run_cluster, TWO_HOST_CLUSTER, env={"GLOO_SOCKET_IFNAME": "eth0"})[0]
    text = unwrap_text(output.out)
    assert output.code == 0, text
    assert "GLOO_SOCKET_IFNAME=eth0 restricts the job to eth0. [network-slow-preset]" in text
    assert float(re.search(r"eth1 carries .*?, which is (\S+) times as much", text)[1]) > 2
    assert "--override" in text and "is healthy" not in text


def test_the_stream_count_and_its_gain_are_reported(run_cluster):
    text = unwrap_text(run_doctor(run_cluster, make_flow_limited_cluster(), "--streams", "auto")[0].out)
    assert re.search(r"GLOO_SOCKET_IFNAME=eth0,eth0.* That is \d+ streams, with \S+ times the throughput", text), text


def test_the_gain_of_more_streams_is_reported_without_setting_them(run_cluster):
    text = unwrap_text(run_doctor(run_cluster, make_flow_limited_cluster())[0].out)
    assert float(re.search(r"--streams auto\), Gloo would be (\S+) times as fast", text)[1]) > 1.5, text
    assert "eth0,eth0" not in text


@pytest.mark.parametrize(
    ("network", "expected_text"),
    [
        (UNSHAPED_NETWORK, "This node is healthy."),
        (NetworkSpec("wlan0"), "node0 has no address that another node could reach."),
    ],
    ids=["connected", "offline"],
)
def test_a_single_node_reports_its_interfaces(run_cluster, network, expected_text):
    output = run_single_node_doctor(run_cluster, Cluster(1, [network]))
    assert output.code == 0
    assert expected_text in unwrap_text(output.out) and "up, MTU 1500" in output.out


def test_a_full_disk_gives_the_report_and_a_usage_error(run_cluster):
    output = run_single_node_doctor(run_cluster, Cluster(1, [UNSHAPED_NETWORK]), "--save", "/dev/full")
    assert output.code == 2
    assert "This node is healthy." in output.out
    assert "/dev/full cannot be written: No space left on device. [usage-file]" in output.err


def test_explain_replays_a_survey_that_configure_saved(run_cluster, tmp_path):
    survey_path = tmp_path / "survey.json"
    results = run_cluster(TWO_HOST_CLUSTER, make_configure_job(), env={"NETPICK_SAVE": str(survey_path)})
    choice = get_return_values(results)[0]
    report = json.loads(run_cli("explain", survey_path, "--json").out)
    assert (report["summary"], report["all_reduce"]) == (choice.summary, "not run")


@pytest.mark.parametrize("relative_path", ["no/such/directory", "pipe"])
def test_a_survey_that_cannot_be_saved_does_not_stop_the_job(run_cluster, tmp_path, relative_path):
    os.mkfifo(tmp_path / "pipe")
    results = run_cluster(TWO_HOST_CLUSTER, make_configure_job(), env={"NETPICK_SAVE": str(tmp_path / relative_path)})
    assert get_return_values(results)[0].nnodes == 2
    assert f"warning: {tmp_path / relative_path} cannot be written" in results[0].log
