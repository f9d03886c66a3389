"""Real jobs that work without netpick, under conditions that could lead it to a worse configuration."""

import contextlib
import socket
import subprocess
import threading
import time

import pytest

import netpick
from netpick.host import interfaces
from tests.support import Cluster, NetworkSpec, build_nft_command, training
from tests.support.helpers import (
    ALLOW_ONLY_MASTER_PORT,
    FAST_NETWORK,
    SLOW_NETWORK,
    UNSHAPED_NETWORK,
    assert_trained_on,
    configure_with_leak_check,
    get_return_values,
    make_training_job,
)

FAST_DEFAULT_NETWORKS = [FAST_NETWORK, SLOW_NETWORK]  # host names resolve to the first, so Gloo's default is eth1
BACKGROUND_PORT = 5201
BACKGROUND_TIMEOUT_S = 20
BACKGROUND_TRANSITION_S = 0.3  # for TCP to ramp up, or for its queues to drain


@pytest.mark.alone
def test_a_token_bucket_burst_does_not_move_the_job(run_cluster):
    add_token_bucket = "tc qdisc add dev eth0 root tbf rate 100mbit burst 32mb latency 20ms"
    cluster = Cluster(2, [FAST_NETWORK, UNSHAPED_NETWORK], {"all": add_token_bucket})
    assert_trained_on(get_return_values(run_cluster(cluster, make_training_job())), 2)


@contextlib.contextmanager
def run_background_traffic(rank, stream_count=16):
    """Saturate eth1 between two hosts in both directions, with `stream_count` streams each way."""
    stop_event = threading.Event()
    deadline = time.monotonic() + BACKGROUND_TIMEOUT_S

    def send_chunk(sock):
        sock.sendall(bytes(1 << 16))

    def receive_chunk(sock):
        if not sock.recv(1 << 20):
            stop_event.wait(0.01)  # the peer has closed, so do not spin

    def repeat_until_stopped(transfer_chunk, sock):
        with contextlib.suppress(OSError), sock:
            while not stop_event.is_set() and time.monotonic() < deadline:
                transfer_chunk(sock)

    server = socket.create_server(("", BACKGROUND_PORT), backlog=stream_count)
    rank.barrier("listening")
    peer_address = (f"10.1.0.{2 - rank.host}", BACKGROUND_PORT)
    transfers = [(send_chunk, socket.create_connection(peer_address)) for _ in range(stream_count)]
    transfers += [(receive_chunk, server.accept()[0]) for _ in range(stream_count)]
    for transfer in transfers:
        threading.Thread(target=repeat_until_stopped, args=transfer, daemon=True).start()
    time.sleep(BACKGROUND_TRANSITION_S)
    yield
    stop_event.set()
    rank.barrier("stopped")
    time.sleep(BACKGROUND_TRANSITION_S)


@pytest.mark.alone
def test_background_traffic_does_not_move_the_job_off_the_fast_network(run_cluster):
    def job(rank):
        with run_background_traffic(rank):
            choice = netpick.configure()
        return choice, training.run_training()

    cluster = Cluster(
        2, [NetworkSpec("eth1", FAST_NETWORK.address, 400), NetworkSpec("eth0", SLOW_NETWORK.address, 150)]
    )
    choices, reports = zip(*get_return_values(run_cluster(cluster, job)), strict=True)
    assert_trained_on(reports, 2)
    assert "shared with other traffic now" in choices[0].summary


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_an_nccl_preset_does_not_move_gloo_to_a_slower_network(run_cluster, backend):
    cluster, env = Cluster(2, FAST_DEFAULT_NETWORKS), {"NCCL_SOCKET_IFNAME": "eth0"}
    reports = get_return_values(run_cluster(cluster, make_training_job(backend=backend), env=env))
    assert_trained_on(reports, 2)
    assert (reports[1]["env"]["NCCL_SOCKET_IFNAME"], reports[1]["env"]["MASTER_ADDR"]) == ("eth0", "node0")


@pytest.mark.alone
def test_a_preset_with_rails_of_unequal_speed_is_kept(run_cluster):
    rails = [NetworkSpec(f"eth{i}", f"10.{i}.0.{{n}}/24", mbit) for i, mbit in enumerate([400, 280, 280, 280])]
    for report in get_return_values(
        run_cluster(Cluster(2, rails), make_training_job(), env={"GLOO_SOCKET_IFNAME": "eth0,eth1,eth2,eth3"})
    ):
        assert report["carried"] == ["eth0", "eth1", "eth2", "eth3"]


def test_a_preset_copied_from_a_node_with_other_interface_names_is_replaced(run_cluster):
    cluster = Cluster(2, [SLOW_NETWORK, NetworkSpec(["p0", "p1"], FAST_NETWORK.address, 1000)])
    reports = get_return_values(
        run_cluster(cluster, make_training_job(backend="nccl"), env={"NCCL_SOCKET_IFNAME": "eth0,p0"})
    )
    assert [report["env"]["NCCL_SOCKET_IFNAME"] for report in reports] == ["p0", "p1"]
    assert "was replaced on node1. [network-preset]" in reports[0]["choice"].warnings[0]


def test_a_mapped_master_port_is_kept(run_cluster):
    add_port_mapping = (
        "nft 'table ip t { chain c { type nat hook output priority -100; tcp dport 30500 dnat to 10.0.0.1:29500; }; }'"
    )
    env = {"MASTER_ADDR": ["node0", "10.0.0.99"], "MASTER_PORT": [29500, 30500]}
    reports = get_return_values(
        run_cluster(Cluster(2, [SLOW_NETWORK, FAST_NETWORK], {1: add_port_mapping}), make_training_job(), env=env)
    )
    assert_trained_on(reports, 2)
    assert (reports[1]["env"]["MASTER_ADDR"], reports[1]["env"]["MASTER_PORT"]) == ("10.0.0.99", "30500")


@pytest.mark.parametrize(("ranks_per_host", "expected"), [(1, "eth1"), (2, "eth0")])
def test_the_ranks_of_one_host_must_connect_to_each_other(run_cluster, ranks_per_host, expected):
    cluster = Cluster(2, [SLOW_NETWORK, FAST_NETWORK], {1: build_nft_command("iifname lo ip daddr 10.1.0.2 drop")})
    assert_trained_on(
        get_return_values(run_cluster(cluster, make_training_job(), ranks_per_host=ranks_per_host)),
        2 * ranks_per_host,
        expected,
    )


def test_a_slow_hostname_lookup_is_awaited_before_the_job_is_aborted(run_cluster):
    def job(rank):
        resolve_own_hostname = interfaces.resolve_own_hostname

        def resolve_slowly():
            time.sleep(1)
            return resolve_own_hostname()

        interfaces.resolve_own_hostname = resolve_slowly
        return make_training_job(timeout=5)(rank)

    cluster = Cluster(
        2, [NetworkSpec("eth0", "10.5{n}.0.1/24 10.0.0.{n}/24")], etc_hosts="10.0.0.1 node0\n10.0.0.2 node1"
    )
    assert_trained_on(get_return_values(run_cluster(cluster, job)), 2, "eth0")


def make_job_that_opens_firewall(delay_s):
    """Return a training job whose host flushes its firewall rules `delay_s` after all ranks have started."""

    def job(rank):
        rank.barrier("started")
        with subprocess.Popen(["sh", "-c", f"sleep {delay_s}; nft flush ruleset"]):
            return make_training_job()(rank)

    return job


def test_a_firewall_that_opens_late_is_reported_on_every_rank_and_then_the_job_runs(run_cluster):
    results = run_cluster(
        Cluster(2, [UNSHAPED_NETWORK], {"all": ALLOW_ONLY_MASTER_PORT}),
        make_job_that_opens_firewall(delay_s=7),
        ranks_per_host=2,
    )
    assert_trained_on(get_return_values(results), 4, "eth0")
    assert all("still trying: no network connects all 2 nodes. [network-firewall]" in result.log for result in results)


def test_dropped_connections_fail_the_job_at_its_timeout(run_cluster):
    results = run_cluster(
        Cluster(2, [UNSHAPED_NETWORK], {"all": ALLOW_ONLY_MASTER_PORT}),
        lambda rank: configure_with_leak_check(timeout=6),
        timeout_s=25,
    )
    assert [type(result.error) for result in results] == [netpick.NetworkError] * 2


def test_a_preset_that_is_unresponsive_for_3_s_is_kept(run_cluster):
    cluster = Cluster(2, FAST_DEFAULT_NETWORKS, {"all": build_nft_command("iifname eth0 drop")})
    assert_trained_on(
        get_return_values(
            run_cluster(cluster, make_job_that_opens_firewall(delay_s=3), env={"GLOO_SOCKET_IFNAME": "eth0"})
        ),
        2,
        "eth0",
    )


def test_transient_resets_do_not_disqualify_a_network(run_cluster):
    reset_first_syns = build_nft_command(
        "iifname eth1 tcp dport != 29500 tcp flags syn quota until 300 bytes reject with tcp reset"
    )
    assert_trained_on(
        get_return_values(run_cluster(Cluster(2, FAST_DEFAULT_NETWORKS, {0: reset_first_syns}), make_training_job())), 2
    )


def test_working_settings_are_not_rewritten(run_cluster):
    env = {"NCCL_SOCKET_IFNAME": "eth", "GLOO_SOCKET_IFNAME": "eth0,eth0", "MASTER_ADDR": "node0"}
    for report in get_return_values(run_cluster(Cluster(2, [UNSHAPED_NETWORK]), make_training_job(), env=env)):
        assert env.items() <= report["env"].items() and env.items() <= report["choice"].variables.items()


@pytest.mark.parametrize(
    ("setup", "expected"), [("", None), (build_nft_command("iifname lo ip daddr 10.0.0.1 drop"), "lo")]
)
def test_a_single_node_is_moved_to_loopback_only_if_its_default_fails(run_cluster, setup, expected):
    reports = get_return_values(
        run_cluster(
            Cluster(1, [UNSHAPED_NETWORK], {0: setup}),
            make_training_job(),
            env={"MASTER_ADDR": "localhost"},
            ranks_per_host=2,
        )
    )
    assert [report["env"].get("GLOO_SOCKET_IFNAME") for report in reports] == [expected] * 2
