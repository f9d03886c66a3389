"""What a job would use without netpick is replaced only by a plan that measures faster. On simulated clusters."""

import math
import random

import pytest
from msgspec.structs import replace

from netpick.backends import channels
from netpick.selection.decider import Decider
from tests.support.nodes import update_node
from tests.support.simulated import (
    NetworkSpec,
    SimulatedSession,
    get_chosen_labels,
    get_effective_variables,
    get_ifname,
    make_nodes,
    override_settings,
    resolve_hostnames_to,
    run_probe_loop,
    simulate_decision,
    simulate_probes,
)

FAST = NetworkSpec("eth0", 10)
SLOW = NetworkSpec("eth1", 1)


@pytest.mark.parametrize("node_count", [2, 5, 20])
@pytest.mark.parametrize(
    ("specs", "expected"),
    [
        ([FAST, replace(SLOW, burst_gbit=4)], "eth0"),
        ([replace(FAST, background_share=0.97), SLOW], "eth0"),
        ([NetworkSpec("eth0", 1), NetworkSpec("eth1", 10, background_share=0.97)], "eth0"),
        ([NetworkSpec("eth0", 1), NetworkSpec("eth1", 10, background_share=0.5)], "eth1"),
        ([NetworkSpec("eth0", 10, uplink="a", mtu=1400), NetworkSpec("eth1", 11, uplink="a")], "eth0"),
        ([NetworkSpec("eth0", 10, uplink="a"), NetworkSpec("eth1", 13, uplink="a")], "eth1"),
        ([FAST, replace(SLOW, burst_gbit=4), NetworkSpec("eth2", 20)], "eth2"),
        ([NetworkSpec("eth0", 1, burst_gbit=4), NetworkSpec("eth1", 10)], "eth1"),
    ],
    ids=[
        "burst",
        "busy-baseline",
        "busy-candidate",
        "busy-but-faster",
        "tie",
        "faster",
        "burst-and-faster",
        "burst-on-baseline",
    ],
)
def test_the_gloo_default_is_replaced_only_by_a_faster_network(node_count, specs, expected):
    assert get_ifname(simulate_decision(node_count, specs, resolve_hostnames_to(0)), "gloo") == expected


@pytest.mark.parametrize("node_count", [2, 5, 20])
@pytest.mark.parametrize(
    "specs",
    [
        [NetworkSpec("eth0", 1, burst_gbit=4)],
        [NetworkSpec("eth0", 1, burst_gbit=4, nominal_mbit=100_000), NetworkSpec("eth1", 0.1, nominal_mbit=1000)],
        [NetworkSpec("eth0", 0.1, nominal_mbit=100_000), NetworkSpec("eth1", 1, burst_gbit=4, nominal_mbit=1000)],
    ],
    ids=["only-network", "kept", "replacement"],
)
def test_the_reported_throughput_excludes_a_burst(node_count, specs):
    decision = simulate_decision(node_count, specs, backend="nccl")
    assert [row.gbit for row in decision.rows if row.chosen] == [pytest.approx(1, rel=0.1)]


def test_the_reported_throughput_of_the_only_network_is_that_of_its_slowest_node():
    decision = simulate_decision(20, [NetworkSpec("eth0", 10, node_gbit={13: 1})], backend="nccl")
    assert [row.gbit for row in decision.rows] == [pytest.approx(1, rel=0.1)]


@pytest.mark.parametrize("node_count", [2, 3])
def test_a_burst_on_one_nccl_rail_does_not_remove_the_other(node_count):
    specs = [NetworkSpec("eth0", 1.4, burst_gbit=4), NetworkSpec("eth1", 1)]
    assert get_chosen_labels(simulate_decision(node_count, specs, backend="nccl")) == ["eth0", "eth1"]


@pytest.mark.parametrize("baseline_index", [0, 1], ids=["kept", "replaced"])
def test_healthy_networks_need_one_sustained_test(baseline_index):
    results = simulate_probes(2, [FAST, SLOW], resolve_hostnames_to(baseline_index))
    assert sum(test.is_sustained for test in results.throughput_tests) == 1


def test_gloo_gets_the_fast_network_if_nccl_uses_tcp_only_for_control():
    specs = [NetworkSpec("eno1", 1), NetworkSpec("ens1", 10), NetworkSpec("ens2", 10)]
    decision = simulate_decision(3, specs, resolve_hostnames_to(1, settings={"NCCL_NET": "IB"}), backend="nccl")
    assert get_effective_variables(decision, 1) == {
        "NCCL_SOCKET_IFNAME": "eno1",
        "GLOO_SOCKET_IFNAME": "ens1",
        "TP_SOCKET_IFNAME": "ens1",
    }
    assert (decision.node_configs[1].master_addr, decision.node_configs[1].address) == ("10.1.0.1", "10.1.0.2")


def test_gloo_keeps_a_default_that_ties_with_the_nccl_network():
    specs = [
        NetworkSpec("eth0", 1.07, nominal_mbit=1000, uplink="a"),
        NetworkSpec("eth1", 1, nominal_mbit=10000, uplink="a"),
    ]
    decision = simulate_decision(2, specs, resolve_hostnames_to(0), backend="nccl")
    assert (get_ifname(decision, "nccl"), get_ifname(decision, "gloo")) == ("eth1", "eth0")


def test_gloo_does_not_inherit_nccl_rails_that_are_slower_than_its_default():
    specs = [NetworkSpec("eth0", 10), NetworkSpec("eth1", 7)]
    decision = simulate_decision(3, specs, resolve_hostnames_to(0), backend="nccl")
    assert (get_ifname(decision, "nccl"), get_ifname(decision, "gloo")) == ("eth0,eth1", "eth0")


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
@pytest.mark.parametrize(
    ("speeds_gbit", "kept_count"), [([4, 3, 3, 3], 4), ([10, 6], 2), ([10, 5], 2), ([10, 3], 1), ([10, 10, 1], 2)]
)
def test_rails_are_removed_from_a_working_preset_only_if_that_is_faster(backend, speeds_gbit, kept_count):
    specs = [NetworkSpec(f"eth{index}", gbit) for index, gbit in enumerate(speeds_gbit)]
    names = [spec.name for spec in specs]
    presets = {f"{backend.upper()}_SOCKET_IFNAME": ",".join(names)}
    decision = simulate_decision(3, specs, override_settings(**presets), backend=backend)
    assert get_ifname(decision, backend).lstrip("=").split(",") == names[:kept_count]
    assert decision.warnings == ()


@pytest.mark.parametrize(
    ("baseline_rtt_s", "candidate_rtt_s", "expected"),
    [(1e-4, 0.01, "eth1"), (1e-4, 4e-4, "eth0"), (0.01, 0.015, "eth0")],
)
@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_a_faster_network_with_clearly_higher_latency_is_not_chosen(backend, baseline_rtt_s, candidate_rtt_s, expected):
    specs = [
        replace(FAST, rtt=candidate_rtt_s, nominal_mbit=1000),
        replace(SLOW, rtt=baseline_rtt_s, nominal_mbit=10000),
    ]
    decision = simulate_decision(3, specs, resolve_hostnames_to(1), backend=backend)
    assert (get_chosen_labels(decision), get_ifname(decision, "gloo")) == ([expected], expected)
    assert ("passed over eth0 (higher latency, 10.0 ms round trip)" in decision.summary) == (expected == "eth1")


@pytest.mark.parametrize(
    ("candidate", "baseline", "expected"),
    [
        (replace(FAST, rtt=1e-4, first_rtt=0.004), replace(SLOW, rtt=1e-4), "eth0"),
        (replace(FAST, rtt=0.005), replace(SLOW, rtt=1e-4, first_rtt=0.004), "eth1"),
    ],
)
def test_one_slow_connection_does_not_determine_the_latency(candidate, baseline, expected):
    assert get_chosen_labels(simulate_decision(3, [candidate, baseline], resolve_hostnames_to(1))) == [expected]


@pytest.mark.parametrize(("node_count", "slow_pair"), [(4, (0, 2)), (5, (1, 4)), (8, (2, 6))])
def test_a_candidate_must_be_faster_between_every_pair(node_count, slow_pair):
    specs = [replace(FAST, slow_pair=(*slow_pair, 0.1)), SLOW]
    assert get_chosen_labels(simulate_decision(node_count, specs, resolve_hostnames_to(1))) == ["eth1"]


def test_a_working_baseline_is_kept_if_its_traffic_shares_are_unpredictable():
    specs = [NetworkSpec("eth0", 0.3, nominal_mbit=1000), NetworkSpec("eth1", 1, nominal_mbit=1000)]
    node0, node1 = make_nodes(2, specs, override_settings(NCCL_SOCKET_IFNAME="eth"))
    loopback, eth0, eth1 = node1.interfaces
    node1 = update_node(node1, interfaces=(loopback, eth0, replace(eth1, sysfs_mbit=2500)))
    results = run_probe_loop((node0, node1), SimulatedSession(2, specs), backend="nccl")
    assert get_ifname(Decider(results).make_decision(results), "nccl") == "eth"


@pytest.mark.parametrize("seed", range(60))
def test_a_working_gloo_job_is_never_moved_to_a_slower_plan(seed):
    generator = random.Random(seed)
    node_count = generator.choice([2, 3, 9])
    specs = [
        NetworkSpec(
            f"eth{index}",
            generator.choice([0.5, 1, 4, 5, 10]),
            burst_gbit=generator.choice([0, 0, 3]),
            background_share=generator.choice([0, 0, 0.9]),
        )
        for index in range(generator.randint(2, 4))
    ]
    baseline_index = generator.randrange(len(specs))
    session = SimulatedSession(node_count, specs, noise=0.05, seed=seed)
    decision = simulate_decision(node_count, specs, resolve_hostnames_to(baseline_index), session)
    chosen_gbit = [spec.gbit for spec in specs if spec.name in get_chosen_labels(decision)]
    assert len(chosen_gbit) * min(chosen_gbit) >= specs[baseline_index].gbit, decision.summary


def predict_nccl_gbit(specs, stream_count):
    """Return NCCL's throughput on `specs` with `stream_count` streams per channel, for each channel assignment."""

    def get_gbit_per_channel(spec, channel_count):
        flow_limit_gbit = channel_count * stream_count * (spec.flow_cap_gbit or math.inf)
        return min(spec.lossy_gbit or spec.gbit, *spec.node_gbit.values(), flow_limit_gbit) / channel_count

    return [
        sum(counts) * min(get_gbit_per_channel(spec, count) for spec, count in zip(specs, counts, strict=True) if count)
        for counts in channels.predict_channel_counts(tuple(spec.nominal_mbit for spec in specs))
    ]


@pytest.mark.parametrize("seed", range(100))
def test_nccl_is_never_slower_than_its_baseline(seed):
    generator = random.Random(seed)
    node_count = generator.choice([2, 3, 9])
    nominal_speeds = generator.choice([(1000, 2500), (10000,), (10000, 25000), (25000, 40000)])
    specs = []
    for index in range(generator.randint(2, 4)):
        nominal_mbit = generator.choice(nominal_speeds)
        gbit = nominal_mbit / 1000 * generator.choice([1, 1, 0.7, 0.5, 0.25])
        impairments = [
            {"burst_gbit": 3},
            {"flow_cap_gbit": gbit / 4},
            {"node_gbit": {1: gbit / 4}},
            {"lossy_gbit": gbit / 5},
            {},
            {},
        ]
        specs.append(NetworkSpec(f"eth{index}", gbit, nominal_mbit=nominal_mbit, **generator.choice(impairments)))

    session = SimulatedSession(node_count, specs, noise=0.05, seed=seed)
    decision = simulate_decision(node_count, specs, session=session, backend="nccl")
    chosen_specs = [spec for spec in specs if spec.name in get_chosen_labels(decision)]
    baseline_gbit = predict_nccl_gbit(specs, stream_count=1)
    chosen_gbit = predict_nccl_gbit(chosen_specs, decision.node_configs[0].streams)
    assert chosen_gbit[0] >= 0.95 * baseline_gbit[0], decision.summary
    assert chosen_gbit[-1] >= 0.95 * baseline_gbit[-1], decision.summary


@pytest.mark.parametrize(
    ("speeds_gbit", "gpu_numa_nodes", "rank_count", "expected"),
    [
        ((5, 7.5), ("0",), 1, "eth1"),
        ((7.5, 7.5), ("1",), 1, "eth1"),
        ((7.5, 5), ("0",), 1, "eth0"),
        ((5, 7.5), ("0", "1"), 1, "eth1"),
        ((5, 7.5), ("0", "1"), 2, "eth0,eth1"),
    ],
)
def test_rails_on_a_cpu_socket_without_gpus_are_not_combined(speeds_gbit, gpu_numa_nodes, rank_count, expected):
    specs = [NetworkSpec(f"eth{index}", gbit) for index, gbit in enumerate(speeds_gbit)]
    overrides = resolve_hostnames_to(
        0, interface_numa_nodes={"eth0": "0", "eth1": "1"}, gpu_numa_nodes=gpu_numa_nodes, rank_count=rank_count
    )
    assert get_ifname(simulate_decision(2, specs, overrides, backend="nccl"), "nccl") == expected


@pytest.mark.parametrize(
    ("second", "oob_name", "expected_ifname", "expected_oob_edit"),
    [
        (SLOW, "eth0", "eth0", None),
        (SLOW, "eth1", "eth0,eth1", None),
        (replace(SLOW, nominal_mbit=1000), "eth1", None, None),
        (replace(SLOW, blackholed_nodes=(1,)), "eth1", "eth0", "=eth0"),
    ],
    ids=["selected", "slow", "no-channel", "dead"],
)
def test_the_out_of_band_interface_stays_among_nccl_interfaces(second, oob_name, expected_ifname, expected_oob_edit):
    overrides = override_settings(NCCL_OOB_NET_ENABLE="1", NCCL_OOB_NET_IFNAME=oob_name)
    new_values = simulate_decision(2, [FAST, second], overrides, backend="nccl").node_configs[0].new_values
    assert new_values.get("NCCL_SOCKET_IFNAME") == expected_ifname
    assert new_values.get("NCCL_OOB_NET_IFNAME") == expected_oob_edit
