"""Which network, or which rails, the ranking selects on simulated clusters."""

import random

import pytest

from netpick.model import ProbeResults, codec
from netpick.selection.decider import Decider
from tests.support.simulated import (
    NetworkSpec,
    SimulatedSession,
    get_chosen_labels,
    get_ifname,
    get_interface_lists,
    override_all_nodes,
    override_settings,
    resolve_hostnames_to,
    simulate_decision,
    simulate_probes,
)

AUTO_STREAMS = override_all_nodes(auto_streams=True)
TWO_RAILS = [NetworkSpec("eth0", 10), NetworkSpec("eth1", 10)]


@pytest.mark.parametrize(
    ("specs", "expected"),
    [
        ([NetworkSpec("eth0", 1), NetworkSpec("eth1", 10)], "eth1"),
        ([NetworkSpec("eth0", 3), NetworkSpec("eth1", 10, lossy_gbit=3)], "eth0"),
        ([NetworkSpec("eth0", 3), NetworkSpec("eth1", 10, lossy_gbit=1)], "eth0"),
        ([NetworkSpec("eth0", 3), NetworkSpec("eth1", 10, lossy_gbit=8)], "eth1"),
        ([NetworkSpec("eth0", 4), NetworkSpec("eth1", 10, node_gbit={2: 1})], "eth0"),
        ([NetworkSpec("eth0", 1), NetworkSpec("eth1", 10, syn_dropping_nodes=(0,))], "eth0"),
        ([NetworkSpec("eth0", 5), NetworkSpec("eth1", 5)], "eth0,eth1"),
        ([NetworkSpec("eth0", 4.2), NetworkSpec("eth1", 5)], "eth1,eth0"),
        ([NetworkSpec("eth0", 10), NetworkSpec("eth1", 1, burst_gbit=4)], "eth0"),
        ([NetworkSpec("eth0", 10, background_share=0.97), NetworkSpec("eth1", 1)], "eth0"),
        ([NetworkSpec("eth0", 3.7), NetworkSpec("eth1", 5)], "eth1"),
        ([NetworkSpec(f"eth{index}", 5) for index in range(4)], "eth0,eth1,eth2,eth3"),
        ([NetworkSpec("eth0", 5, uplink="a"), NetworkSpec("eth1", 5, uplink="a"), NetworkSpec("eth2", 5)], "eth0,eth2"),
        ([NetworkSpec("vxlan", 5, mtu=1450, uplink="a"), NetworkSpec("eth1", 5, uplink="a")], "eth1"),
        (
            [
                NetworkSpec("eth0", 20, nominal_mbit=25000, cpu_limited=True),
                NetworkSpec("eth1", 14, nominal_mbit=100000, cpu_limited=True),
            ],
            "eth1",
        ),
        ([NetworkSpec("eth0", 9.4, nominal_mbit=10000), NetworkSpec("eth1", 1, nominal_mbit=100000)], "eth0"),
    ],
)
@pytest.mark.parametrize("node_count", [3, 20])
def test_the_fastest_plan_is_selected(specs, expected, node_count):
    assert get_interface_lists(simulate_decision(node_count, specs, AUTO_STREAMS)) == (expected, expected)


@pytest.mark.parametrize("seed", range(80))
def test_a_random_noisy_cluster_gets_its_fastest_network_and_replays_identically(seed):
    generator = random.Random(seed)
    node_count = generator.choice([2, 3, 5, 9, 33])
    speeds_gbit = generator.sample([0.1, 0.4, 1, 2.5, 10, 25], generator.randint(1, 5))
    specs = [NetworkSpec(f"eth{index}", gbit) for index, gbit in enumerate(speeds_gbit)]
    for spec in specs[1:]:
        if generator.random() < 0.3:
            spec.syn_dropping_nodes = (generator.randrange(node_count),)
        elif generator.random() < 0.3:
            spec.node_gbit = {generator.randrange(node_count): 0.03}
    healthy_specs = [spec for spec in specs if not spec.syn_dropping_nodes and not spec.node_gbit]
    expected = max(healthy_specs, key=lambda spec: spec.gbit).name

    session = SimulatedSession(node_count, specs, noise=0.1, seed=seed)
    results = simulate_probes(node_count, specs, session=session, backend="nccl")
    decision = Decider(results).make_decision(results)
    assert get_interface_lists(decision) == (expected, expected)

    reloaded = codec.decode(ProbeResults, codec.encode(results))
    assert Decider(reloaded).get_next_request(reloaded) is None
    assert Decider(reloaded).make_decision(reloaded).node_configs == decision.node_configs


@pytest.mark.parametrize(
    ("speeds_gbit", "expected_nccl", "expected_gloo"),
    [
        ([4, 3, 3], "eth0,eth1,eth2", "eth0"),
        ([10, 7, 2], "eth0,eth1", "eth0"),
        ([10, 4], "eth0", "eth0"),
        ([10, 4.5, 4.5, 4.5], "eth0,eth1,eth2,eth3", "eth0"),
    ],
)
def test_nccl_gets_the_best_rail_count_and_gloo_only_rails_of_similar_speed(speeds_gbit, expected_nccl, expected_gloo):
    specs = [NetworkSpec(f"eth{index}", gbit) for index, gbit in enumerate(speeds_gbit)] + [NetworkSpec("mgmt", 0.1)]
    assert get_interface_lists(simulate_decision(3, specs, backend="nccl"))[0] == expected_nccl
    assert get_interface_lists(simulate_decision(3, specs, AUTO_STREAMS))[1] == expected_gloo


@pytest.mark.parametrize(
    ("nominal_and_actual_speeds", "expected"),
    [
        pytest.param([(1000, 1), (2500, 2.5)], ["eth0", "eth1"], id="1G and 2.5G"),
        pytest.param([(1000, 0.3), (2500, 2.5)], ["eth1"], id="degraded 1G and 2.5G"),
        pytest.param([(10000, 7), (25000, 5)], ["eth0"], id="10G and a slower 25G"),
        pytest.param([(10000, 10), (25000, 25)], ["eth1"], id="10G and 25G"),
        pytest.param([(1000, 1), (0, 0.7)], ["eth0"], id="Ethernet and Wi-Fi"),
        pytest.param([(10000, 10), (10000, 10), (25000, 12)], ["eth0", "eth1"], id="two 10G and a degraded 25G"),
        pytest.param([(10000, 10), (10000, 4.5)], ["eth0"], id="a rail that costs 10%"),
        pytest.param([(10000, 10), (40000, 40)], ["eth0", "eth1"], id="10G and 40G depends on the GPU"),
        pytest.param([(10000, 1), (40000, 40)], ["eth1"], id="degraded 10G and 40G"),
    ],
)
@pytest.mark.parametrize("node_count", [2, 12])
def test_nccl_plans_are_ranked_by_their_channel_assignment(node_count, nominal_and_actual_speeds, expected):
    specs = [
        NetworkSpec(f"eth{index}", gbit, nominal_mbit=nominal_mbit)
        for index, (nominal_mbit, gbit) in enumerate(nominal_and_actual_speeds)
    ]
    decision = simulate_decision(node_count, specs, backend="nccl")
    assert sorted(get_chosen_labels(decision)) == expected
    assert sorted(get_ifname(decision, "nccl").lstrip("=").split(",")) == expected


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
@pytest.mark.parametrize(
    ("node_overrides", "expected"),
    [
        pytest.param(override_all_nodes(), "eth0", id="no default"),
        pytest.param(resolve_hostnames_to(0), "eth0", id="first is the default"),
        pytest.param(resolve_hostnames_to(1), "eth1", id="second is the default"),
        pytest.param(override_settings(NCCL_SOCKET_IFNAME="eth0,eth1"), "eth0", id="NCCL preset"),
        pytest.param(override_settings(GLOO_SOCKET_IFNAME="ib0,ib1"), "eth0", id="stale preset"),
        pytest.param(override_settings(GLOO_SOCKET_IFNAME="eth1,eth0"), "eth1,eth0", id="working preset"),
        pytest.param(AUTO_STREAMS, "eth0,eth1", id="auto"),
    ],
)
def test_gloo_gets_rails_only_on_request(backend, node_overrides, expected):
    assert get_ifname(simulate_decision(3, TWO_RAILS, node_overrides, backend=backend), "gloo") == expected


def test_gloo_gets_the_fastest_single_network_where_rails_would_be_faster():
    specs = [*TWO_RAILS, NetworkSpec("eth2", 12)]
    assert get_ifname(simulate_decision(3, specs, resolve_hostnames_to(0)), "gloo") == "eth2"


@pytest.mark.parametrize(
    ("specs", "node_overrides", "expected_gain"),
    [
        (TWO_RAILS, override_all_nodes(), 2),
        (TWO_RAILS, AUTO_STREAMS, None),
        (TWO_RAILS, override_settings(GLOO_SOCKET_IFNAME="eth0"), None),
        ([NetworkSpec(f"eth{index}", 10, uplink="a") for index in range(2)], override_all_nodes(), None),
        ([NetworkSpec(f"eth{index}", 10, flow_cap_gbit=5) for index in range(2)], override_all_nodes(), 4),
    ],
    ids=["rails", "already-auto", "preset", "shared-uplink", "rails-and-streams"],
)
def test_a_full_check_reports_the_gain_of_gloo_rails(specs, node_overrides, expected_gain):
    decision = simulate_decision(3, specs, node_overrides, full_check=True)
    assert decision.auto_streams_gain == (expected_gain and pytest.approx(expected_gain, rel=0.06))
