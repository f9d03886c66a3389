"""Real Gloo jobs: the interface counters must show that the data crossed the best network."""

import importlib
import os
import random
import socket
import sys

import pytest

from netpick.backends import gloo
from tests.support import Cluster, NetworkSpec, build_nft_command, training
from tests.support.helpers import (
    FAST_NETWORK,
    SLOW_NETWORK,
    TWO_HOST_CLUSTER,
    UNSHAPED_NETWORK,
    configure_with_leak_check,
    get_return_values,
    make_configure_job,
    make_mtu_black_hole,
    make_nat_cluster,
    make_training_job,
)

ROUTED_SETUP = {
    "switch": "echo 1 >/proc/sys/net/ipv4/ip_forward; for n in 1 2 3; do ip addr add 10.9.$n.1/30 dev net1; done",
    "all": "ip route add 10.9.0.0/16 via 10.9.{n}.1",
}
GATEWAY_SETUP = {
    "switch": "echo 1 >/proc/sys/net/ipv4/ip_forward; ip addr add 10.1.0.9/24 dev net0; ip addr add 10.0.0.9/24 dev net1",
    "all": "ip route add default via 10.0.0.9",
}
DOCKER_BRIDGE = NetworkSpec("docker0", "172.17.0.1/16", is_disconnected=True)
RAILS = [NetworkSpec("eth1", "10.1.0.{n}/24", 400), NetworkSpec("eth2", "10.2.0.{n}/24", 400)]
CASES = {
    "three-speeds": (Cluster(2, [SLOW_NETWORK, FAST_NETWORK, NetworkSpec("eth2", "10.2.0.{n}/24", 300)]), "eth1"),
    "crossed-names": (
        Cluster(
            2,
            [
                NetworkSpec(["a0", "b0"], SLOW_NETWORK.address, 100),
                NetworkSpec(["b0", "a0"], FAST_NETWORK.address, 1000),
            ],
        ),
        ["b0", "a0"],
    ),
    "one-letter-name": (Cluster(2, [SLOW_NETWORK, NetworkSpec("x", FAST_NETWORK.address, 1000)]), "x"),
    "two-rails": (Cluster(3, [SLOW_NETWORK, *RAILS]), "eth1,eth2"),
    "rails-on-one-subnet": (
        Cluster(2, [SLOW_NETWORK, RAILS[0], NetworkSpec("eth2", "10.1.0.1{n}/24", 400, switch_index=1)]),
        "eth1",
    ),
    "one-slow-interface": (
        Cluster(
            5,
            [
                NetworkSpec("eth0", SLOW_NETWORK.address, 300),
                NetworkSpec("eth1", FAST_NETWORK.address, [900, 900, 900, 90, 900]),
            ],
        ),
        "eth0",
    ),
    "ipv6-fabric": (Cluster(2, [SLOW_NETWORK, NetworkSpec("eth1", "fd12::{n}/64", 1000)]), "eth1"),
    "routed": (Cluster(3, [SLOW_NETWORK, NetworkSpec("eth1", "10.9.{n}.2/30", 1000)], ROUTED_SETUP), "eth1"),
    "host-routes": (
        Cluster(
            2, [SLOW_NETWORK, NetworkSpec("vpn", "100.64.{n}.7/32", 500)], {"all": "ip route add 100.64.0.0/10 dev vpn"}
        ),
        "vpn",
    ),
    "same-docker-address": (Cluster(3, [SLOW_NETWORK, DOCKER_BRIDGE]), "eth0"),
    "first-address-dead": (
        Cluster(2, [SLOW_NETWORK, NetworkSpec("eth1", "10.5{n}.0.1/24 10.1.0.{n}/24", 1000)]),
        "eth0",
    ),
    "black-hole": (Cluster(2, [make_mtu_black_hole(), SLOW_NETWORK]), "eth0"),
    "one-pair-cut": (
        Cluster(10, [SLOW_NETWORK, FAST_NETWORK], {2: build_nft_command("ip saddr 10.1.0.7 drop")}),
        "eth0",
    ),
    "link-down-on-one": (Cluster(3, [SLOW_NETWORK, FAST_NETWORK], {1: "ip link set eth1 down"}), "eth0"),
    "bridge-on-node-0-only": (
        Cluster(
            2,
            [SLOW_NETWORK, NetworkSpec("br0", "172.18.0.1/16", is_disconnected=True, host_indices=[0])],
            {1: "ip route add default via 10.0.0.1"},
        ),
        "eth0",
    ),
    "fast-on-some-and-routed-to-the-rest": (
        Cluster(
            3,
            [NetworkSpec("eth1", FAST_NETWORK.address, 1000, host_indices=[0, 1]), SLOW_NETWORK],
            GATEWAY_SETUP,
            etc_hosts="10.0.0.1 node0",
        ),
        "eth0",
    ),
    "gloo-behind-nat": (make_nat_cluster(), "eth0"),
}

# Their candidates have nearly equal throughput, so they need an idle machine.
NEAR_TIE_CASES = ("two-rails", "rails-on-one-subnet", "fast-on-some-and-routed-to-the-rest")
AUTO_STREAMS_CASES = ("two-rails", "rails-on-one-subnet")
EXCLUDED_NETWORK_CASES = ("one-pair-cut", "link-down-on-one", "fast-on-some-and-routed-to-the-rest")


@pytest.mark.parametrize(
    "case_name", [pytest.param(name, marks=[pytest.mark.alone] if name in NEAR_TIE_CASES else []) for name in CASES]
)
def test_the_job_runs_on_the_best_network(run_cluster, case_name):
    cluster, expected = CASES[case_name]
    env = {"NETPICK_STREAMS": "auto"} if case_name in AUTO_STREAMS_CASES else {}
    for host_index, report in enumerate(get_return_values(run_cluster(cluster, make_training_job(), env=env))):
        interface_list = expected[host_index] if isinstance(expected, list) else expected
        assert report["carried"] == interface_list.split(",")
        assert report["env"]["NCCL_SOCKET_IFNAME"] == gloo.format_ifname_value(interface_list.split(","))
        assert report["env"]["TP_SOCKET_IFNAME"] == interface_list.split(",")[0]
        assert ":" not in report["env"]["MASTER_ADDR"]
        warnings = report["choice"].warnings
        assert len(warnings) == (1 if case_name in EXCLUDED_NETWORK_CASES else 0), warnings
        assert all("[network-missed]" in warning for warning in warnings)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.alone
def test_a_random_cluster_runs_on_its_fastest_working_network(run_cluster, seed):
    generator = random.Random(seed)
    host_count = generator.randint(2, 6)
    speeds_mbit = generator.sample([60, 150, 400, 1000], generator.randint(2, 4))
    network_count = len(speeds_mbit)
    name_pool = ["eth0", "eth1", "eth10", "ib0", "docker1", "wlan0"]
    names_by_host = [generator.sample(name_pool, network_count) for _ in range(host_count)]
    # An index past the end breaks no network. Host names resolve to network 0, so that is always working and IPv4.
    broken_index = generator.randrange(1, network_count + 1)
    networks = []
    for index, mbit in enumerate(speeds_mbit):
        ipv4, ipv6 = f"10.{index}.0.{{n}}/24", f"fd0{index}::{{n}}/64"
        address = generator.choice([ipv4, ipv6] if index else [ipv4])
        networks.append(NetworkSpec([names[index] for names in names_by_host], address, mbit))
    disconnect_command = ""
    if broken_index < network_count:
        disconnect_command = f"ip link set dev p{broken_index}h{generator.randrange(host_count)} nomaster"
    best_index = max(set(range(network_count)) - {broken_index}, key=speeds_mbit.__getitem__)

    cluster = Cluster(host_count, networks, {"switch": disconnect_command})
    for report in get_return_values(run_cluster(cluster, make_training_job(), ranks_per_host=generator.randint(1, 2))):
        host_index = report["rank"] * host_count // report["size"]
        assert report["carried"] == [names_by_host[host_index][best_index]]


def test_the_choice_describes_the_selection_and_only_rank_0_logs_it(run_cluster):
    results = run_cluster(TWO_HOST_CLUSTER, make_configure_job(), ranks_per_host=2)
    choice = get_return_values(results)[3]
    assert dict(choice.variables) == {
        "NCCL_SOCKET_IFNAME": "eth1",
        "GLOO_SOCKET_IFNAME": "eth1",
        "TP_SOCKET_IFNAME": "eth1",
        "MASTER_ADDR": "10.1.0.1",
    }
    assert [(network.interface, network.address, network.chosen, network.reason) for network in choice.networks] == [
        ("eth1", "10.1.0.2", True, "chosen"),
        ("eth0", "10.0.0.2", False, "slower"),
    ]
    assert (choice.node_rank, choice.nnodes) == (1, 2)
    assert choice.summary.startswith("2 nodes on eth1 (") and "; passed over eth0 (" in choice.summary
    log_lines = [[line for line in result.log.splitlines() if "netpick" in line] for result in results]
    assert log_lines == [[f"netpick: {choice.summary}"], [], [], []]


def test_an_ipv6_only_cluster_gets_an_ipv6_master_address(run_cluster):
    cluster = Cluster(2, [NetworkSpec("eth0", "fd00::{n}/64", 100), NetworkSpec("eth1", "fd01::{n}/64", 1000)])
    for report in get_return_values(run_cluster(cluster, make_training_job(), env={"MASTER_ADDR": "fd00::1"})):
        assert (report["env"]["MASTER_ADDR"], report["env"]["NCCL_SOCKET_IFNAME"]) == ("fd01::1", "eth1")
        assert report["carried"] == ["eth1"]


def test_nccl_uses_ipv6_if_only_that_connects_the_fast_network(run_cluster):
    cluster = Cluster(2, [SLOW_NETWORK, NetworkSpec("eth1", "10.5{n}.0.1/24 fd01::{n}/64", 1000)])
    variables = get_return_values(run_cluster(cluster, make_configure_job(backend="nccl")))[0].variables
    assert [variables[name] for name in ("NCCL_SOCKET_IFNAME", "NCCL_SOCKET_FAMILY", "GLOO_SOCKET_IFNAME")] == [
        "eth1",
        "AF_INET6",
        "eth0",
    ]


def test_gloo_keeps_a_second_address_that_only_the_host_name_selects(run_cluster):
    cluster = Cluster(
        2, [NetworkSpec("eth0", "10.5{n}.0.1/24 10.0.0.{n}/24")], etc_hosts="10.0.0.1 node0\n10.0.0.2 node1"
    )
    for report in get_return_values(run_cluster(cluster, make_training_job())):
        assert report["carried"] == ["eth0"]
        assert "GLOO_SOCKET_IFNAME" not in report["env"]


def test_master_addr_is_kept_if_the_master_port_is_blocked_on_the_best_network(run_cluster):
    cluster = Cluster(2, [SLOW_NETWORK, FAST_NETWORK], {0: build_nft_command("iifname eth1 tcp dport 29500 drop")})
    reports = get_return_values(run_cluster(cluster, make_training_job()))
    assert [(report["carried"], report["env"]["MASTER_ADDR"]) for report in reports] == [(["eth1"], "node0")] * 2


def test_a_service_address_is_replaced_by_the_address_of_rank_0(run_cluster):
    setup = {
        "switch": "echo 1 >/proc/sys/net/ipv4/ip_forward; ip addr add 10.0.0.99/24 dev net0\n"
        "nft 'table ip t { chain a { type nat hook prerouting priority 0; tcp dport 29500 ip daddr 10.0.0.99 dnat to 10.0.0.1; };"
        " chain b { type nat hook postrouting priority 0; ct status dnat masquerade; }; }'"
    }
    reports = get_return_values(
        run_cluster(Cluster(2, [UNSHAPED_NETWORK], setup), make_training_job(), env={"MASTER_ADDR": "10.0.0.99"})
    )
    assert [report["env"]["MASTER_ADDR"] for report in reports] == ["10.0.0.1"] * 2


def test_a_preset_in_nccl_conf_is_respected(run_cluster, tmp_path):
    (tmp_path / ".nccl.conf").write_text("NCCL_SOCKET_IFNAME=^eth1\r\n")
    reports = get_return_values(run_cluster(TWO_HOST_CLUSTER, make_training_job(), env={"HOME": str(tmp_path)}))
    assert [(report["carried"], report["env"]["MASTER_ADDR"]) for report in reports] == [(["eth0"], "node0")] * 2


def test_a_per_rank_setting_is_not_changed(run_cluster):
    def job(rank):
        os.environ["NCCL_SOCKET_IFNAME"] = f"eth{rank.local_rank}"
        configure_with_leak_check()
        return os.environ["NCCL_SOCKET_IFNAME"]

    assert get_return_values(run_cluster(TWO_HOST_CLUSTER, job, ranks_per_host=2)) == ["eth0", "eth1"] * 2


def test_hundreds_of_container_interfaces_do_not_affect_the_selection(run_cluster):
    create_veths = (
        "for i in $(seq 150); do echo link add veth$i up type veth peer name vethp$i; echo link set vethp$i up;"
    )
    cluster = Cluster(
        2,
        [SLOW_NETWORK, FAST_NETWORK],
        {"all": f"{create_veths} echo addr add 172.2{{i}}.$i.1/24 dev veth$i; done | ip -batch -"},
    )
    reports = get_return_values(run_cluster(cluster, make_training_job()))
    assert [report["carried"] for report in reports] == [["eth1"]] * 2


def test_nothing_depends_on_linux_only_socket_options(run_cluster):
    def job(rank):
        importlib.import_module("psutil")  # first, since it selects its implementation by sys.platform
        sys.platform = "darwin"
        for name in ("TCP_MAXSEG", "TCP_INFO", "TCP_DEFER_ACCEPT", "MSG_TRUNC"):
            delattr(socket, name)
        choice = configure_with_leak_check()
        sys.platform = "linux"
        return choice.warnings, training.run_training()["carried"]

    assert get_return_values(run_cluster(TWO_HOST_CLUSTER, job)) == [((), ["eth1"])] * 2
