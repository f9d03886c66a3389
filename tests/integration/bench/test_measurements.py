"""What `bench` measures and finds on emulated clusters."""

import json

import pytest

import netpick
from tests.support import Cluster, NetworkSpec, build_nft_command, get_return_values
from tests.support.helpers import FAST_NETWORK, SLOW_NETWORK, TWO_HOST_CLUSTER, UNSHAPED_NETWORK, run_cli
from tests.support.racks import build_racked_cluster, build_rate_limit_script, count_rack_crossings, interleave_racks
from tests.support.reports import run_bench, run_bench_json


@pytest.mark.alone
def test_a_slow_node_a_slow_link_and_an_asymmetric_link_are_found_among_8_hosts(run_cluster):
    network = NetworkSpec("eth0", UNSHAPED_NETWORK.address, [500, 500, 500, 150, 500, 500, 500, 500])
    setup = {host: build_rate_limit_script(peer, 100, 500) for host, peer in ((1, 6), (6, 1), (2, 4))}
    result = run_bench_json(run_cluster, Cluster(8, [network], setup))
    assert len({(link["src"], link["dst"]) for link in result["links"]}) == 56
    assert [(finding["code"], finding["nodes"]) for finding in result["findings"]] == [
        ("bench-slow-node", ["node3"]),
        ("bench-slow-link", ["node1", "node6"]),
        ("bench-asymmetric", ["node2", "node4"]),
    ]
    slow_node, slow_link, asymmetric_link = result["findings"]
    assert slow_node["headline"] == "node3 is slow on eth0."
    assert "Retested in isolation against" in slow_node["lines"][0]
    assert [line.partition(":")[0] for line in slow_link["lines"][:-1]] == ["node1 <-> node6"]
    assert [line.partition(":")[0] for line in asymmetric_link["lines"][:-1]] == ["node2 -> node4"]


@pytest.mark.alone
def test_every_network_is_measured_and_only_node_0_prints(run_cluster, tmp_path):
    networks = [
        SLOW_NETWORK,
        NetworkSpec(["a0", "b0"], FAST_NETWORK.address, 400),
        NetworkSpec("docker0", "172.17.0.1/16", is_disconnected=True),
    ]
    html_path, result_path = tmp_path / "page.html", tmp_path / "result.json"
    leader, participant = run_bench(
        run_cluster, Cluster(2, networks), "--json", "--html", html_path, "--save", result_path
    )
    assert (leader.code, participant) == (0, (0, "", ""))
    assert leader.err.splitlines()[-1] == "netpick: measured 4 of 4 rounds"
    links = json.loads(leader.out)["links"]
    assert sorted((link["src"], link["dst"], link["interface"]) for link in links) == [
        (0, 1, "a0"),
        (0, 1, "eth0"),
        (1, 0, "b0"),
        (1, 0, "eth0"),
    ]
    for link in links:
        assert link["gbit_per_s"] == pytest.approx(0.0956 if link["interface"] == "eth0" else 0.383, rel=0.2)
        assert 0 < link["rtt_median_ms"] <= link["rtt_p99_ms"] and link["retransmits"] >= 0
    assert run_cli("explain", result_path, "--json").out == leader.out
    assert html_path.read_text().count("<td class=") == 3 * 4  # in each colour mode


@pytest.mark.parametrize(
    ("setup", "broken_link_count", "expected_text"),
    [
        pytest.param(
            {1: build_nft_command("ip saddr 10.1.0.3 drop")},
            2,
            "broken links on eth1. [bench-broken-link]\n  node1 -> node2: port ",
            id="firewall-between-two-nodes",
        ),
        pytest.param(
            {"switch": "ip link set dev p1h2 nomaster"},
            6,
            "node2 is unreachable on eth1. [bench-broken-node]",
            id="switch-port-detached",
        ),
        pytest.param(
            {0: "ip link set eth1 down"},
            6,
            "node0 is unreachable on eth1. [bench-broken-node]\n  node0: no interface on this network.",
            id="leader-interface-down",
        ),
        pytest.param(
            {3: "ip link set eth1 down; ip route add default via 10.0.0.1"},
            6,
            "node3: no interface on this network.",
            id="interface-down-with-default-route",
        ),
    ],
)
def test_broken_links_are_reported_and_do_not_stop_the_run(run_cluster, setup, broken_link_count, expected_text):
    output = run_bench(run_cluster, Cluster(4, TWO_HOST_CLUSTER.networks, setup))[0]
    assert output.code == 0
    assert output.out.startswith("4 nodes, 24 links")
    assert output.out.partition("Rows send")[0].count(" X") == broken_link_count
    assert expected_text in output.out


@pytest.mark.alone
def test_a_large_cluster_is_sampled_with_a_note(run_cluster):
    result = run_bench_json(run_cluster, Cluster(18, [SLOW_NETWORK]))
    assert len(result["links"]) == 18 * 4
    assert result["notes"] == ["Each node was measured against 4 of its 17 peers. --all-pairs measures every pair."]
    assert result["findings"] == []


@pytest.mark.alone
def test_interleaved_racks_get_a_better_order_and_all_at_once_finds_oversubscription(run_cluster, tmp_path):
    racks, good_hosts_path = interleave_racks(6, 2), tmp_path / "good"
    result = run_bench_json(run_cluster, build_racked_cluster(racks), "--all-at-once", "--good-hosts", good_hosts_path)
    assert [finding["code"] for finding in result["findings"]] == ["ring-order", "bench-oversubscribed"]
    hosts = good_hosts_path.read_text().split()
    assert result["findings"][0]["lines"][-1] == f"  --hosts {','.join(hosts)}"
    order = [int(host.removeprefix("node")) for host in hosts]
    assert (order[0], len(order), count_rack_crossings(racks, order)) == (0, 6, 2)


def test_the_python_api_returns_all_links_on_rank_0_and_the_nodes_own_elsewhere(run_cluster):
    results = get_return_values(
        run_cluster(TWO_HOST_CLUSTER, lambda rank: netpick.bench(interfaces="eth1"), ranks_per_host=2)
    )
    pairs_by_rank = [[(link.src, link.dst) for link in result.links] for result in results]
    assert pairs_by_rank == [[(0, 1), (1, 0)], [(0, 1)], [(1, 0)], [(1, 0)]]
    assert results[0].slowest_gbit_per_s == results[2].slowest_gbit_per_s > 0
