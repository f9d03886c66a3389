"""The faults that one throughput sample does not show, and other traffic, on emulated clusters."""

import contextlib
import socket
import threading
import time

import pytest

import netpick
from tests.support import Cluster, NetworkSpec, get_return_values
from tests.support.links import ADDRESS_TEMPLATE
from tests.support.paths import build_degraded_path_script, build_packet_loss_script

NETWORK = NetworkSpec("eth0", ADDRESS_TEMPLATE, 200)
pytestmark = pytest.mark.alone


def run_api(run_cluster, cluster, **options):
    return get_return_values(run_cluster(cluster, lambda rank: netpick.bench(**options)))[0]


def test_packet_loss_names_its_node_and_fails_it(run_cluster):
    result = run_api(run_cluster, Cluster(3, [NETWORK], {1: build_packet_loss_script("eth0", 2)}))
    assert [(finding.code, finding.nodes) for finding in result.findings] == [("packet-loss", ("node1",))]
    assert result.bad_hosts == ("node1",)
    assert [0.005 < link.loss < 0.05 for link in result.links if link.dst == 1] == [True, True]


def test_one_degraded_path_of_two_is_found(run_cluster):
    script = build_degraded_path_script("eth0", slow_mbit=20, healthy_mbit=200, path_count=2)
    result = run_api(run_cluster, Cluster(2, [NETWORK], {0: script}), duration=0.2)
    assert [finding.code for finding in result.findings] == ["bench-degraded-path"]
    assert result.links[0].degraded_path.gbit_per_s < 0.03


def test_faults_are_attributed_to_their_own_networks(run_cluster):
    networks = [NetworkSpec(f"eth{index}", f"10.{index}.0.{{n}}/24", 200) for index in range(3)]
    setup = {
        0: build_degraded_path_script("eth1", slow_mbit=20, healthy_mbit=200, path_count=2),
        1: build_packet_loss_script("eth2", 2),
    }
    result = run_api(run_cluster, Cluster(2, networks, setup))
    assert [(link.network, link.src) for link in result.links if link.degraded_path] == [("eth1", 0)]
    assert [(link.network, link.src) for link in result.links if link.loss] == [("eth2", 0)]


def test_a_link_with_other_traffic_is_not_measured_and_fails_no_host(run_cluster):
    def send_datagrams(is_stopped):
        with socket.socket(type=socket.SOCK_DGRAM) as sock, contextlib.suppress(OSError):
            deadline = time.monotonic() + 60
            while not is_stopped.is_set() and time.monotonic() < deadline:
                sock.sendto(bytes(60000), ("10.0.0.2", 9))

    def job(rank):
        is_stopped = threading.Event()
        if rank.host == 0:
            threading.Thread(target=send_datagrams, args=(is_stopped,), daemon=True).start()
        try:
            return netpick.bench(interfaces="eth0", min_gbit=0.15)
        finally:
            is_stopped.set()

    result = get_return_values(run_cluster(Cluster(2, [NETWORK]), job))[0]
    assert (result.links, len(result.in_use), result.gate.code) == ((), 2, "bench-in-use")
    assert result.good_hosts == ("node0", "node1")


def test_a_baseline_shows_a_regression_on_every_node_and_the_result_has_the_devices(run_cluster):
    def job(rank):
        earlier = netpick.bench()
        rank.run_shell("tc qdisc replace dev eth0 root tbf rate 50mbit burst 70kb latency 20ms")
        return netpick.bench(baseline=earlier)

    leader, participant = get_return_values(run_cluster(Cluster(2, [NETWORK]), job))
    assert leader.regression.headline == "2 of 2 links regressed since the baseline."
    assert (participant.regression, leader.bad_hosts) == (leader.regression, ())
    device = leader.devices[1].status
    assert (device.name, device.addresses[0], device.mtu, len(device.mac)) == ("eth0", "10.0.0.2", 1500, 17)
