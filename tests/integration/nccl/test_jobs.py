"""Jobs on the real NCCL's network code, with a GPU stub.

Each interface reports a realistic nominal speed, and is rate-limited to less.
"""

import pytest

from tests.support import Cluster, NetworkSpec, links, training
from tests.support.helpers import assert_trained_on, configure_with_leak_check, get_return_values
from tests.support.nccl import job as nccl
from tests.support.nccl import library

THREADS_VARIABLE = "NCCL_SOCKET_NTHREADS"


@pytest.fixture
def run_nccl_job(run_cluster, nccl_release):
    """Return a function that runs an NCCL job on a cluster, and returns each rank's report."""
    library.load_library(nccl_release)

    def run_job(cluster, with_netpick=True, total_bytes=1 << 20, env=None):
        def job(rank):
            nccl.fake_installed_release(nccl_release)
            choice = configure_with_leak_check(backend="nccl") if with_netpick else None
            return {**nccl.run_ring_transfer(nccl_release, total_bytes), "choice": choice}

        return get_return_values(run_cluster(cluster, job, env=env))

    return run_job


def make_cluster(*rows, host_count=2):
    """Return a cluster with one network for each row of (interface name, nominal Mbit/s, actual Mbit/s)."""
    return Cluster(
        host_count,
        [
            NetworkSpec(name, f"10.{index}.0.{{n}}/24", mbit, nominal_speed_mbit=speed)
            for index, (name, speed, mbit) in enumerate(rows)
        ],
    )


def make_flow_limited_cluster(flow_mbit, port_mbit=400):
    return Cluster(
        2,
        [NetworkSpec("eth0", links.ADDRESS_TEMPLATE, nominal_speed_mbit=10000)],
        {"all": links.build_flow_limit_script("eth0", flow_mbit, port_mbit)},
    )


def test_nccl_divides_traffic_by_nominal_speed_without_netpick(run_nccl_job):
    """This verifies the assumption that the other tests make about the test cluster."""
    for report in run_nccl_job(
        make_cluster(("eno1", 1000, None), ("ens2", 2500, None), ("eno3", 100, None)),
        with_netpick=False,
        total_bytes=12 << 20,
    ):
        assert sorted(report["channels"]) == ["eno1"] * 2 + ["ens2"] * 4
        assert report["carried"] == ["eno1", "ens2"]
        assert report["sent"]["ens2"] / report["sent"]["eno1"] == pytest.approx(2, rel=0.05)
        assert report["threads"] == 0


@pytest.mark.alone
@pytest.mark.parametrize(
    ("cluster", "expected"),
    [
        pytest.param(make_cluster(("eth0", 1000, 40), ("eth1", 10000, 400), ("eth10", 10000, 100), host_count=3), ["eth1"], id="10G behind a slow switch"),
        pytest.param(make_cluster(("eth0", 1000, 20), ("eth1", 10000, 200), ("eth2", 10000, 200)), ["eth1", "eth2"], id="two rails"),
        pytest.param(make_cluster(("eno1", 1000, 100), ("enp5s0", 2500, 250)), ["eno1", "enp5s0"], id="1G beside 2.5G"),
        pytest.param(make_cluster(("eth1", 10000, 280), ("eth2", 25000, 200)), ["eth1"], id="10G beside a slower 25G"),
        pytest.param(make_cluster(("eth1", 10000, 160), ("eth2", 25000, 400)), ["eth2"], id="10G beside 25G"),
        pytest.param(make_cluster(("eno1", 1000, 200), ("wlan0", -1, 140)), ["eno1"], id="Ethernet and Wi-Fi"),
    ],
)  # fmt: skip
def test_reported_networks_carry_the_data(run_nccl_job, cluster, expected):
    for report in run_nccl_job(cluster):
        assert sorted(network.interface for network in report["choice"].networks if network.chosen) == expected
        assert report["carried"] == sorted(set(report["channels"])) == expected
        assert THREADS_VARIABLE not in report["env"]


def test_network_that_connects_only_over_ipv6_is_selected(run_nccl_job):
    networks = [
        NetworkSpec("eth0", "10.0.0.{n}/24", 20, nominal_speed_mbit=1000),
        NetworkSpec("eth1", "10.5{n}.0.1/24 fd01::{n}/64", 200, nominal_speed_mbit=10000),
    ]
    assert [report["carried"] for report in run_nccl_job(Cluster(2, networks))] == [["eth1"]] * 2


def test_job_runs_despite_a_disconnected_default_interface(run_nccl_job):
    cluster = make_cluster(("eno1", 1000, 100))
    cluster.networks.append(NetworkSpec("ib0", "10.1.0.{n}/24", nominal_speed_mbit=100000, is_disconnected=True))
    assert [report["carried"] for report in run_nccl_job(cluster)] == [["eno1"]] * 2


def test_space_in_an_exclusion_list_does_not_change_the_interface(run_nccl_job):
    """NCCL keeps the space, so that entry matches nothing, and eth0 is not excluded."""
    cluster, env = make_cluster(("eth0", 10000, 200), ("eth1", 1000, 20)), {"NCCL_SOCKET_IFNAME": "^lo,docker, eth0"}
    for with_netpick in (False, True):
        assert [report["carried"] for report in run_nccl_job(cluster, with_netpick, env=env)] == [["eth0"]] * 2


@pytest.mark.alone
def test_per_flow_limit_gets_enough_threads_to_saturate_the_link(run_nccl_job):
    report = run_nccl_job(make_flow_limited_cluster(flow_mbit=80), total_bytes=16 << 20)[0]
    default_mbit = 2 * 80  # NCCL's two channels, each limited to 80 Mbit/s
    assert 0 < report["threads"] <= 8
    assert report["mbit"] > 2 * default_mbit
    assert report["choice"].stream_gain == pytest.approx(400 / default_mbit, rel=0.25)
    assert report["env"]["GLOO_SOCKET_IFNAME"] == "eth0"


@pytest.mark.alone
def test_per_flow_limit_of_half_the_link_gets_no_threads(run_nccl_job):
    for report in run_nccl_job(make_flow_limited_cluster(flow_mbit=220)):
        assert THREADS_VARIABLE not in report["env"] and report["threads"] == 0


@pytest.mark.alone
def test_alias_that_gives_the_faster_rail_two_shares_is_kept(run_nccl_job):
    cluster = make_cluster(("eth0", -1, 200), ("eth1", -1, 100))
    cluster.setup["all"] = "ip addr add 10.50.0.{n}/24 dev eth0 label eth0:1"
    for report in run_nccl_job(cluster):
        assert "NCCL_SOCKET_IFNAME" not in report["env"]
        assert report["carried"] == ["eth0", "eth1"]


def test_secondary_address_selected_by_comm_id_is_kept(run_nccl_job):
    networks = [NetworkSpec("eth0", "10.5{n}.0.1/24 10.0.0.{n}/24", 100)]
    cluster = Cluster(2, networks, etc_hosts="10.0.0.1 node0\n10.0.0.2 node1")
    for report in run_nccl_job(cluster, env={"NCCL_COMM_ID": "10.0.0.1:23456"}):
        assert (report["carried"], report["env"].get("NCCL_SOCKET_IFNAME")) == (["eth0"], None)


def test_gloo_does_not_use_an_nccl_address_that_no_interface_name_selects(run_cluster):
    def job(rank):
        configure_with_leak_check(backend="nccl")
        return training.run_training()

    networks = [NetworkSpec("eth0", "10.5{n}.0.1/24 10.0.0.{n}/24", 100)]
    cluster = Cluster(2, networks, etc_hosts="10.0.0.1 node0\n10.0.0.2 node1")
    reports = get_return_values(run_cluster(cluster, job, env={"NCCL_COMM_ID": "10.0.0.1:23456"}))
    assert_trained_on(reports, 2, "eth0")


@pytest.mark.alone
@pytest.mark.parametrize(("is_disconnected", "expected"), [(False, ["eth0", "eth1"]), (True, ["eth0"])])
def test_link_local_rail_is_kept_only_if_it_works(run_nccl_job, is_disconnected, expected):
    networks = [
        NetworkSpec("eth0", "10.0.0.{n}/24", 100),
        NetworkSpec("eth1", "fe80::{n}/64", 100, is_disconnected=is_disconnected),
    ]
    for report in run_nccl_job(Cluster(2, networks)):
        assert report["carried"] == expected
