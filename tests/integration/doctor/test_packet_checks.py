"""How `doctor` locates dropped packets."""

import sys

import pytest

from tests.support import Cluster, build_nft_command
from tests.support.helpers import (
    ALLOW_ONLY_MASTER_PORT,
    FAST_NETWORK,
    SLOW_NETWORK,
    UNSHAPED_NETWORK,
    make_cli_job,
    make_mtu_black_hole,
)
from tests.support.reports import run_doctor, run_on_each_host, unwrap_text


@pytest.mark.parametrize(
    ("setup", "expected_text"),
    [
        (
            {0: build_nft_command("iifname eth1 drop")},
            "node1's SYNs on eth1 reach node0, but get no SYN-ACK. [packets-host-firewall]",
        ),
        (
            {"switch": "ip link set dev p1h0 nomaster"},
            "node1's SYNs on eth1 never reach node0. [packets-never-arrive]",
        ),
        (
            {1: build_nft_command("iifname eth1 drop")},
            "node1's SYNs on eth1 reach node0 and get a SYN-ACK, but the connection fails. [packets-replies-lost]",
        ),
    ],
    ids=["host-firewall", "switch", "return-path"],
)
def test_the_report_says_where_syns_are_dropped(run_cluster, tmp_path, setup, expected_text):
    output = run_doctor(run_cluster, Cluster(2, [SLOW_NETWORK, FAST_NETWORK], setup), env={"HOME": str(tmp_path)})[0]
    assert expected_text in unwrap_text(output.out)
    assert not list(tmp_path.glob("**/*scapy*"))


def test_without_scapy_the_capture_is_listed_as_not_checked(run_cluster):
    def job(rank):
        sys.modules["scapy"] = None
        return make_cli_job("doctor")(rank)

    output = run_on_each_host(run_cluster, Cluster(2, [UNSHAPED_NETWORK], {0: ALLOW_ONLY_MASTER_PORT}), job)[1]
    assert output.code == 1
    assert "[network-firewall]" in output.out
    assert (
        "Not checked: Whether node1's dropped SYNs reach node0 on eth0: "
        "packet capture needs netpick's scapy extra on that node."
    ) in unwrap_text(output.out)


def test_a_host_firewall_that_drops_the_master_port_is_detected(run_cluster):
    cluster = Cluster(2, [UNSHAPED_NETWORK], {0: build_nft_command("iifname eth0 tcp dport 29500 drop")})
    leader, participant = run_doctor(run_cluster, cluster, "--timeout", 7)
    assert "SYNs for port 29500 from 10.0.0.2 reach node0, but get no SYN-ACK." in unwrap_text(leader.out)
    assert (leader.code, participant.code) == (1, 1)
    assert "[meeting-dropped]" in participant.err


def test_a_node_that_was_never_started_is_not_reported_as_packet_loss(run_cluster):
    job = make_cli_job("doctor", "--timeout", 6)
    output = run_on_each_host(run_cluster, Cluster(4, [UNSHAPED_NETWORK]), job, absent_hosts=[2])[0]
    assert output.code == 1
    assert "[launch-missing]" in output.err
    assert "[packets-" not in output.out
    assert "security group" not in unwrap_text(output.out + output.err)


def test_the_path_mtu_of_a_black_hole_is_reported(run_cluster):
    output = run_doctor(run_cluster, Cluster(2, [SLOW_NETWORK, make_mtu_black_hole(switch_mtu=4000)]))[0]
    expected_text = "the largest frame that passes between node1 and node0 is 4000 bytes. [packets-largest-frame]"
    assert expected_text in unwrap_text(output.out)


def test_in_a_pod_the_advice_names_network_policies(run_cluster):
    cluster = Cluster(2, [UNSHAPED_NETWORK], {0: ALLOW_ONLY_MASTER_PORT})
    report = unwrap_text(run_doctor(run_cluster, cluster, env={"KUBERNETES_SERVICE_HOST": "10.96.0.1"})[0].out)
    assert "Check the NetworkPolicies that select this pod" in report
    assert "ufw" not in report
