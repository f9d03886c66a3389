"""How many TCP streams a job gets, on simulated clusters."""

import re
from collections import Counter

import pytest
from msgspec.structs import replace

from tests.support.simulated import (
    NetworkSpec,
    SimulatedSession,
    get_chosen_labels,
    get_ifname,
    override_all_nodes,
    resolve_hostnames_to,
    simulate_decision,
)

FLOW_CAPPED = NetworkSpec("eth0", 10, flow_cap_gbit=2)
AUTO_STREAMS = override_all_nodes(auto_streams=True)


def count_gloo_entries(decision):
    """Return the number of names in GLOO_SOCKET_IFNAME, which must be equal on all nodes."""
    node_indices = range(len(decision.node_configs))
    (entry_count,) = {len(get_ifname(decision, "gloo", node_index).split(",")) for node_index in node_indices}
    return entry_count


def get_nccl_layout(decision):
    """Return the threads and the sockets per thread that netpick sets on all nodes, or () if it sets neither."""
    names = ("NCCL_SOCKET_NTHREADS", "NCCL_NSOCKS_PERTHREAD")
    (layout,) = {
        tuple(int(config.new_values[name]) for name in names if name in config.new_values)
        for config in decision.node_configs
    }
    return layout


@pytest.mark.parametrize("node_count", [2, 5])
@pytest.mark.parametrize(
    ("flow_cap_gbit", "expected_count", "expected_gain"),
    [(0, 1, None), (8.5, 1, None), (6, 2, 1.7), (2.5, 4, 4), (2, 8, 5), (0.5, 16, 16)],
)
def test_gloo_on_auto_gets_the_minimum_streams_that_saturate_the_link(
    node_count, flow_cap_gbit, expected_count, expected_gain
):
    decision = simulate_decision(node_count, [NetworkSpec("eth0", 10, flow_cap_gbit=flow_cap_gbit)], AUTO_STREAMS)
    assert count_gloo_entries(decision) == decision.node_configs[0].streams == expected_count
    assert get_nccl_layout(decision) == ()
    assert decision.node_configs[0].stream_gain == (expected_gain and pytest.approx(expected_gain, rel=0.07))


@pytest.mark.parametrize("node_count", [2, 5])
@pytest.mark.parametrize(
    ("flow_cap_gbit", "nominal_mbit", "expected_layout", "expected_gain"),
    [
        (0, 10000, (), None),
        (5.5, 10000, (), None),
        (4.6, 10000, (), None),
        (3, 10000, (1, 2), 1.7),
        (2, 10000, (1, 4), 2.5),
        (1, 10000, (1, 8), 5),
        (3, 40000, (), None),
    ],
)
def test_nccl_gets_the_minimum_sockets_beyond_its_default_connections(
    node_count, flow_cap_gbit, nominal_mbit, expected_layout, expected_gain
):
    specs = [NetworkSpec("eth0", 10, flow_cap_gbit=flow_cap_gbit, nominal_mbit=nominal_mbit)]
    decision = simulate_decision(node_count, specs, AUTO_STREAMS, backend="nccl")
    assert (get_nccl_layout(decision), count_gloo_entries(decision)) == (expected_layout, 1)
    assert decision.node_configs[0].stream_gain == (expected_gain and pytest.approx(expected_gain, rel=0.07))


def test_gloo_gets_one_stream_and_no_throughput_test_by_default():
    session = SimulatedSession(2, [FLOW_CAPPED])
    assert count_gloo_entries(simulate_decision(2, [FLOW_CAPPED], session=session)) == 1
    assert session.throughput_test_count == 0


def test_a_full_check_reports_the_gain_of_auto_streams():
    decision = simulate_decision(3, [FLOW_CAPPED], full_check=True)
    assert (decision.node_configs[0].streams, decision.auto_streams_gain) == (1, pytest.approx(5, rel=0.05))
    assert decision.rows[0].gbit == pytest.approx(2, rel=0.05)
    assert simulate_decision(3, [NetworkSpec("eth0", 10)], full_check=True).auto_streams_gain is None


@pytest.mark.parametrize(
    ("backend", "expected_pattern"),
    [
        ("gloo", r"8 streams, (4.9|5|5.1) times as much as with one"),
        ("nccl", r"4 streams per channel, 2.\d times NCCL's default throughput"),
    ],
)
def test_the_summary_shows_the_stream_count_and_the_gain(backend, expected_pattern):
    summary = simulate_decision(2, [FLOW_CAPPED], AUTO_STREAMS, backend=backend).summary
    assert re.fullmatch(rf"2 nodes on eth0 \([\d.]+ Gbit/s with {expected_pattern}\)", summary)


@pytest.mark.parametrize("node_count", [2, 4, 9])
@pytest.mark.parametrize(("auto_streams", "expected"), [(True, "eth0"), (False, "eth1")])
def test_networks_are_ranked_with_the_streams_that_the_job_will_have(node_count, auto_streams, expected):
    specs = [NetworkSpec("eth1", 3.5), FLOW_CAPPED]
    decision = simulate_decision(node_count, specs, resolve_hostnames_to(0, auto_streams=auto_streams))
    assert get_chosen_labels(decision) == [expected]


def test_the_streams_of_several_rails_are_interleaved():
    specs = [NetworkSpec(name, 10, flow_cap_gbit=5) for name in ("eth0", "eth1")]
    assert get_ifname(simulate_decision(2, specs, AUTO_STREAMS), "gloo") == "eth0,eth1,eth0,eth1"


@pytest.mark.parametrize(
    ("node_count", "node_fields", "expected_count"),
    [(128, {}, 1), (32, {}, 2), (2, {"rank_count": 8}, 4), (2, {"open_files": 128}, 4), (2, {"usable_cores": 0.25}, 2)],
)
def test_gloo_streams_are_bounded_by_resource_limits(node_count, node_fields, expected_count):
    decision = simulate_decision(node_count, [FLOW_CAPPED], override_all_nodes(auto_streams=True, **node_fields))
    assert count_gloo_entries(decision) == expected_count


@pytest.mark.parametrize(
    ("node_count", "node_fields", "expected_layout"),
    [
        (128, {}, (1, 4)),
        (128, {"rank_count": 8, "usable_cores": 64, "port_range": "32768-60999"}, (1, 2)),
        (2, {"max_open_files": 256}, (1, 2)),
        (2, {"port_range": "40000-40050"}, (1, 2)),
        (2, {"available_tasks": 60}, ()),
        (2, {"available_tasks": 100}, (1, 4)),
    ],
    ids=["128-hosts", "1024-ranks", "files", "ports", "too-few-tasks", "enough-tasks"],
)
def test_nccl_streams_are_bounded_by_resource_limits(node_count, node_fields, expected_layout):
    decision = simulate_decision(node_count, [FLOW_CAPPED], override_all_nodes(**node_fields), backend="nccl")
    assert get_nccl_layout(decision) == expected_layout


@pytest.mark.parametrize(
    ("core_count", "expected_gloo_count", "expected_layout"), [(1, 1, ()), (2, 2, ()), (8, 8, (2, 1)), (32, 8, (4, 1))]
)
def test_each_cpu_bound_thread_needs_its_own_core(core_count, expected_gloo_count, expected_layout):
    specs = [NetworkSpec("eth0", 100, flow_cap_gbit=15, cpu_limited=True)]
    overrides = override_all_nodes(auto_streams=True, usable_cores=core_count, cpu_count=core_count)
    assert count_gloo_entries(simulate_decision(2, specs, overrides)) == expected_gloo_count
    assert get_nccl_layout(simulate_decision(2, specs, overrides, backend="nccl")) == expected_layout


@pytest.mark.parametrize(
    ("node_fields", "expected_gloo_count", "expected_layout"),
    [
        ({"streams": 1}, 1, ()),
        ({"streams": 3}, 1, (1, 3)),
        ({"streams": 4}, 1, (2, 2)),
        ({"settings": {"NCCL_SOCKET_NTHREADS": "2"}}, 1, ()),
        ({"settings": {"GLOO_SOCKET_IFNAME": "eth0,eth0,eth0"}}, 3, (1, 8)),
        ({"pci_vendors": {"eth0": "0x1d0f"}}, 1, ()),
        ({"pci_vendors": {"eth0": "0x1ae0"}}, 1, (4, 2)),
        ({"settings": {"NCCL_NET": "IB"}, "streams": 4}, 1, ()),
    ],
    ids=["off", "fixed", "fixed-even", "preset-threads", "preset-repeats", "aws", "google", "rdma"],
)
def test_user_settings_and_nccl_defaults_are_respected(node_fields, expected_gloo_count, expected_layout):
    specs = [NetworkSpec("eth0", 10, flow_cap_gbit=1)]
    decision = simulate_decision(2, specs, override_all_nodes(**node_fields), backend="nccl")
    assert (count_gloo_entries(decision), get_nccl_layout(decision)) == (expected_gloo_count, expected_layout)


def test_the_smallest_fixed_count_applies_to_all_nodes():
    fixed_counts = [0, 4, 2]
    decision = simulate_decision(3, [FLOW_CAPPED], lambda node_index: {"streams": fixed_counts[node_index]})
    assert count_gloo_entries(decision) == 2


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
@pytest.mark.parametrize("seed", range(40))
def test_noise_alone_never_adds_streams(backend, seed):
    specs, node_count = [NetworkSpec("eth0", 10)], 2 + seed % 4
    session = SimulatedSession(node_count, specs, noise=0.15, seed=seed)
    assert simulate_decision(node_count, specs, AUTO_STREAMS, session, backend=backend).node_configs[0].streams == 1


def count_nccl_layouts(spec, noise=0.0):
    """Return how often each layout is selected for `spec`, over 100 seeds."""
    sessions = (SimulatedSession(2, [spec], noise, seed) for seed in range(100))
    return Counter(
        get_nccl_layout(simulate_decision(2, [spec], session=session, backend="nccl")) for session in sessions
    )


def test_a_bond_gets_enough_streams_to_use_both_members():
    """If no sample has a hash collision, the bond looks like a link with a per-flow cap, and keeps the default."""
    layout_counts = count_nccl_layouts(NetworkSpec("eth0", 10, bond_member_count=2))
    assert layout_counts.keys() <= {(1, 4), ()}
    assert layout_counts[()] <= 15


def test_a_low_sample_does_not_classify_a_capped_link_as_a_bond():
    assert count_nccl_layouts(NetworkSpec("eth0", 10, flow_cap_gbit=5.5), noise=0.1)[()] >= 98


def test_a_larger_share_of_a_busy_interface_is_not_a_gain():
    specs = [replace(FLOW_CAPPED, background_share=0.5)]
    assert count_gloo_entries(simulate_decision(2, specs, AUTO_STREAMS)) == 1


def test_a_capped_rail_gets_its_streams_next_to_an_uncapped_one():
    specs = [NetworkSpec("eth0", 10), NetworkSpec("eth1", 10, flow_cap_gbit=2.5)]
    decision = simulate_decision(2, specs, AUTO_STREAMS)
    assert (get_chosen_labels(decision), decision.node_configs[0].streams) == (["eth0", "eth1"], 4)


def test_a_network_that_won_by_its_streams_gets_them_despite_background_traffic():
    specs = [NetworkSpec("eth0", 3), NetworkSpec("eth1", 10, flow_cap_gbit=1, background_share=0.3)]
    decision = simulate_decision(2, specs, resolve_hostnames_to(0, auto_streams=True))
    assert (get_chosen_labels(decision), decision.node_configs[0].streams) == (["eth1"], 8)


def test_gloo_does_not_inherit_an_nccl_network_that_needs_streams():
    specs = [NetworkSpec("eth0", 4), NetworkSpec("eth1", 20, flow_cap_gbit=2)]
    decision = simulate_decision(4, specs, resolve_hostnames_to(0), backend="nccl")
    assert (get_ifname(decision, "nccl"), get_ifname(decision, "gloo")) == ("eth1", "eth0")


@pytest.mark.parametrize(
    ("flow_cap_gbit", "socket_count", "expected_layout", "expected_count"),
    [(0, 4, (), 1), (2, 4, (1,), 4), (2, 2, (2,), 4), (3, 8, (1,), 8), (2, 64, (), 1), (2, 0, (), 1)],
)
def test_a_preset_socket_count_gets_threads_only_if_streams_help(
    flow_cap_gbit, socket_count, expected_layout, expected_count
):
    overrides = override_all_nodes(settings={"NCCL_NSOCKS_PERTHREAD": str(socket_count)})
    decision = simulate_decision(2, [NetworkSpec("eth0", 10, flow_cap_gbit=flow_cap_gbit)], overrides, backend="nccl")
    assert (get_nccl_layout(decision), decision.node_configs[0].streams) == (expected_layout, expected_count)


@pytest.mark.parametrize(
    ("link_gbit", "core_count", "expected_generic", "expected_aws"),
    [
        (25, 32, (), ()),
        (25, 64, (2, 1), ()),
        (25, 96, (2, 1), ()),
        (25, 224, (2, 1), ()),
        (100, 32, (), ()),
        (100, 64, (2, 1), ()),
        (100, 96, (4, 1), (4, 4)),
        (100, 224, (4, 1), (4, 4)),
        (200, 32, (), ()),
        (200, 64, (2, 1), ()),
        (200, 96, (4, 1), (4, 4)),
        (200, 224, (4, 1), (4, 4)),
    ],
)
def test_threads_follow_the_throughput_of_a_core_and_the_cores_of_eight_ranks(
    link_gbit, core_count, expected_generic, expected_aws
):
    fields = {"rank_count": 8, "usable_cores": core_count, "cpu_count": core_count}
    generic = NetworkSpec("eth0", link_gbit, flow_cap_gbit=10, core_gbit=10)
    assert (
        get_nccl_layout(simulate_decision(2, [generic], override_all_nodes(**fields), backend="nccl"))
        == expected_generic
    )
    aws_overrides = override_all_nodes(pci_vendors={"eth0": "0x1d0f"}, **fields)
    aws = replace(generic, flow_cap_gbit=5)
    assert get_nccl_layout(simulate_decision(2, [aws], aws_overrides, backend="nccl")) == expected_aws
