"""A route or a preset that takes the traffic off the fast network. Each test then applies the printed fix."""

import re

import pytest

from tests.support import Cluster, NetworkSpec, get_return_values
from tests.support.helpers import (
    UNSHAPED_NETWORK,
    get_error_messages,
    make_cli_job,
    make_configure_job,
    make_training_job,
)

DEAD_TUNNEL = NetworkSpec("vpn0", "100.64.{n}.7/32", is_disconnected=True)
LIVE_TUNNEL = NetworkSpec("vpn0", "100.64.0.{n}/24")
IPV6_NETWORKS = [NetworkSpec("eth0", "fd00::{n}/64"), NetworkSpec("vpn0", "fd64::{n}/64")]
POLICY_ROUTE = "ip rule add pref 5270 lookup 52; ip route add 10.0.0.0/24 dev vpn0 table 52"
HOST_ROUTE = "ip route add 10.0.0.1 via 100.64.0.1"


def assert_printed_command_fixes(run_cluster, networks, host, setup, message):
    command = re.search(rf"run on node{host}:\n +(ip .*)", message)[1]
    cluster = Cluster(2, networks, {host: f"{setup}; {command}"})
    reports = get_return_values(run_cluster(cluster, make_training_job(), env={"GLOO_SOCKET_IFNAME": "eth0"}))
    assert [(report["size"], list(report["choice"].warnings)) for report in reports] == [(2, [])] * 2


@pytest.mark.parametrize(("host", "code"), [(0, "launch-missing"), (1, "meeting-dropped")])
def test_route_into_a_dead_tunnel_is_named_while_waiting(run_cluster, host, code):
    networks = [UNSHAPED_NETWORK, DEAD_TUNNEL]
    setup = f"{POLICY_ROUTE}; ip link set dev vpn0 arp off"
    results = run_cluster(Cluster(2, networks, {host: setup}), make_configure_job(timeout=2))
    (message,) = get_error_messages([results[host]], code)
    assert "leaves by vpn0, because of the route `10.0.0.0/24 dev vpn0 table 52`" in message
    assert "firewall" not in message
    assert_printed_command_fixes(run_cluster, networks, host, setup, message)


@pytest.mark.parametrize(
    ("networks", "setup", "subnet"),
    [
        ([UNSHAPED_NETWORK, LIVE_TUNNEL], HOST_ROUTE, "10.0.0.0/24"),
        ([UNSHAPED_NETWORK, LIVE_TUNNEL], "ip route del 10.0.0.0/24; ip route add default via 100.64.0.1", "10.0.0.0/24"),
        (IPV6_NETWORKS, "ip -6 route add fd00::1 via fd64::1", "fd00::/64"),
        (IPV6_NETWORKS, "ip -6 rule add pref 5270 lookup 52; ip -6 route add fd00::/64 via fd64::1 table 52", "fd00::/64"),
    ],
    ids=["host-route", "missing-subnet-route", "ipv6-host-route", "ipv6-policy-route"],
)  # fmt: skip
def test_route_into_a_working_tunnel_is_a_warning(run_cluster, networks, setup, subnet):
    reports = get_return_values(run_cluster(Cluster(2, networks, {1: setup}), make_training_job()))
    (warning,) = reports[0]["choice"].warnings
    assert f"traffic for {subnet} is routed through vpn0 on node1. [network-route]" in warning
    assert_printed_command_fixes(run_cluster, networks, 1, setup, warning)


def test_route_into_a_dead_tunnel_is_the_cause_if_no_network_works(run_cluster):
    networks = [UNSHAPED_NETWORK, DEAD_TUNNEL, NetworkSpec("eth1", "10.1.0.{n}/24")]
    setup = f"{POLICY_ROUTE}; ip link set dev vpn0 arp off"
    job = make_configure_job(timeout=3, interfaces="eth0")
    results = run_cluster(Cluster(2, networks, {1: setup}), job, env={"MASTER_ADDR": "10.1.0.1"})
    (message,) = set(get_error_messages(results, "network-route"))
    assert "firewall" not in message
    assert_printed_command_fixes(run_cluster, networks, 1, setup, message)


@pytest.mark.alone
def test_wifi_preset_beside_the_master_network_is_kept_with_a_warning(run_cluster):
    cluster = Cluster(2, [NetworkSpec("eth0", "10.0.0.{n}/24", 500), NetworkSpec("wlan0", "10.1.0.{n}/24", 30)])
    env = {"GLOO_SOCKET_IFNAME": "wlan0"}
    choice = get_return_values(run_cluster(cluster, make_training_job(), env=env))[0]["choice"]
    assert "GLOO_SOCKET_IFNAME=wlan0 restricts the job to wlan0. [network-slow-preset]" in choice.warnings[0]
    assert [network.interface for network in choice.networks if network.chosen] == ["wlan0"]
    choice = get_return_values(run_cluster(cluster, make_training_job(override=True), env=env))[0]["choice"]
    assert [network.interface for network in choice.networks if network.chosen] == ["eth0"]


def test_doctor_reports_a_route_into_a_working_tunnel(run_cluster):
    cluster = Cluster(2, [UNSHAPED_NETWORK, LIVE_TUNNEL], {1: HOST_ROUTE})
    output = get_return_values(run_cluster(cluster, make_cli_job("doctor", "--json")))[0]
    assert "traffic for 10.0.0.0/24 is routed through vpn0 on node1." in output.out
