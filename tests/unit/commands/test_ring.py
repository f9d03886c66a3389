"""The search for a faster ring order, on simulated clusters. The integration tests run it on emulated racks."""

import itertools
import random
import shlex
from collections import Counter
from types import SimpleNamespace

import pytest

from netpick.commands.doctor import ring
from netpick.remote import hostlist
from tests.support.racks import count_rack_crossings, interleave_racks

NODE_NAMES = [f"n{rank}" for rank in range(16)]


def simulate_network(racks, uplink_gbit=1.0, get_max_gbit=lambda src, dst: 1.0, seed=0):
    """Return a `measure_links` function in which links share their racks' uplinks, unevenly and with noise."""
    rng = random.Random(seed)

    def measure_links(links):
        uplink_flow_counts = Counter(racks[src] for src, dst in links if racks[src] != racks[dst])
        throughputs = []
        for src, dst in links:
            gbit = get_max_gbit(src, dst)
            if racks[src] != racks[dst]:
                flow_count = max(uplink_flow_counts[racks[src]], uplink_flow_counts[racks[dst]])
                gbit = min(gbit, uplink_gbit / flow_count * (rng.uniform(0.7, 1.3) if flow_count > 1 else 1))
            throughputs.append(gbit * rng.uniform(0.9, 1))
        return tuple(throughputs)

    return measure_links


def run_search(racks, **network_options):
    return ring.search_ring_order("eth0", tuple(range(len(racks))), simulate_network(racks, **network_options))


def get_findings_by_code(measured_ring):
    return {finding.code: finding for finding in ring.diagnose_ring(measured_ring, NODE_NAMES)}


@pytest.mark.parametrize(("host_count", "rack_count"), [(4, 2), (8, 2), (8, 4), (16, 2), (16, 4)])
def test_the_search_finds_an_optimal_order_from_any_initial_order(host_count, rack_count):
    for seed in range(20):
        racks = interleave_racks(host_count, rack_count)
        if seed:
            random.Random(seed).shuffle(racks)
        measured_ring = run_search(racks, seed=seed)
        order = ring.find_better_order(measured_ring) or measured_ring.order
        assert (order[0], sorted(order)) == (0, list(range(host_count)))
        assert count_rack_crossings(racks, order) == rack_count
        assert len(measured_ring.rounds) <= 11


@pytest.mark.parametrize(("racks", "uplink_gbit"), [([0] * 8, 1), ([0] * 4 + [1] * 4, 1), (interleave_racks(8, 2), 8)])
def test_a_fast_order_takes_one_round_and_has_no_finding(racks, uplink_gbit):
    measured_ring = run_search(racks, uplink_gbit=uplink_gbit)
    assert (len(measured_ring.rounds), get_findings_by_code(measured_ring)) == (1, {})


@pytest.mark.parametrize("loaded_calls", [{0}, {0, 1}, {0, 2}])
def test_transient_load_causes_no_finding(loaded_calls):
    measure_idle_links = simulate_network([0] * 8)
    call_indices = itertools.count()

    def measure_links(links):
        first_gbit, *other_gbit = measure_idle_links(links)
        return (first_gbit / 3 if next(call_indices) in loaded_calls else first_gbit, *other_gbit)

    assert get_findings_by_code(ring.search_ring_order("eth0", tuple(range(8)), measure_links)) == {}


def test_two_interleaved_racks_are_listed_and_the_hosts_flag_uses_the_users_names():
    measured_ring = run_search(interleave_racks(8, 2))
    (finding,) = get_findings_by_code(measured_ring).values()
    assert finding.lines[2:4] == ("Group A: n0, n2, n4 and n6.", "Group B: n1, n3, n5 and n7.")
    assert (finding.network, finding.lines[-1]) == ("eth0", f"  --hosts {','.join(finding.nodes)}")

    (renamed,) = ring.apply_host_names([finding], measured_ring, [f"me@box{rank} port=22" for rank in range(8)])
    expected_hosts = ",".join(f"me@box{name[1:]} port=22" for name in finding.nodes)
    assert renamed.lines[-1] == f"  --hosts '{expected_hosts}'"
    assert [host.port for host in hostlist.parse_host_flags(shlex.split(renamed.lines[-1])[1:])] == [22] * 8


@pytest.mark.parametrize("racks", [[0, 0, 0, 1, 1, 1], interleave_racks(6, 2)])
def test_a_slow_uplink_is_reported_with_its_two_groups(racks):
    findings = get_findings_by_code(run_search(racks, uplink_gbit=0.4))
    groups = [[NODE_NAMES[host] for host in range(6) if racks[host] == rack] for rack in (0, 1)]
    assert findings.pop("network-slow-uplink").nodes == (*groups[0], *groups[1])
    assert list(findings) == (["ring-order"] if count_rack_crossings(racks, range(6)) > 2 else [])


@pytest.mark.parametrize("host_count", [3, 4, 8])
def test_a_slow_pair_is_reported_as_a_pair(host_count):
    measured_ring = run_search([0] * host_count, get_max_gbit=lambda src, dst: 0.3 if {src, dst} == {1, 2} else 1)
    findings = get_findings_by_code(measured_ring)
    assert findings.pop("network-slow-pair").nodes == ("n1", "n2")
    assert list(findings) == (["ring-order"] if host_count > 3 else [])
    assert ring.find_fast_nodes(measured_ring) == set(range(host_count))


@pytest.mark.parametrize("host_count", [3, 4, 8])
@pytest.mark.parametrize(
    "get_max_gbit",
    [lambda src, dst: 0.3 if 2 in (src, dst) else 1, lambda src, dst: 0.3 if dst == 2 else 1],
    ids=["both-directions", "receiving"],
)
def test_a_slow_node_is_reported_as_neither_a_pair_nor_a_group(host_count, get_max_gbit):
    measured_ring = run_search([0] * host_count, get_max_gbit=get_max_gbit)
    assert get_findings_by_code(measured_ring) == {}
    assert 2 not in ring.find_fast_nodes(measured_ring)


def make_flow_result(gbit, is_cpu_limited=False):
    return SimpleNamespace(receiver=SimpleNamespace(gbit=gbit), is_cpu_limited=is_cpu_limited)


def sample_with_cpu_limit(gbit):
    return make_flow_result(min(gbit, 0.8), is_cpu_limited=gbit > 0.8)


def sample_with_starvation(gbit):
    return make_flow_result(0 if gbit < 0.2 else gbit)


def measure_simulated_ring(racks, machine_count, take_sample):
    """Call `measure_ring` on a fake coordinator. `take_sample` converts a link's true Gbit/s into its flow result."""
    measure_links = simulate_network(racks)

    def run_flows(network_links, backend, params):
        return [take_sample(gbit) for gbit in measure_links([network_link.link for network_link in network_links])]

    nodes = [SimpleNamespace(rank=rank, machine_id=rank % machine_count) for rank in range(len(racks))]
    coordinator = SimpleNamespace(results=SimpleNamespace(nodes=nodes, backend="nccl"), run_flows=run_flows)
    return ring.measure_ring(coordinator, None, "eth0", tuple(range(len(racks))), rtt_s=0.0)


@pytest.mark.parametrize("take_sample", [sample_with_starvation, sample_with_cpu_limit])
def test_an_order_is_found_from_imperfect_samples(take_sample):
    racks = interleave_racks(8, 2)
    measured_ring = measure_simulated_ring(racks, 8, take_sample)
    assert count_rack_crossings(racks, ring.find_better_order(measured_ring)) == 2


@pytest.mark.parametrize(("racks", "machine_count"), [([0] * 8, 8), (interleave_racks(8, 2), 1)])
def test_a_cpu_limited_ring_gives_no_result(racks, machine_count):
    assert measure_simulated_ring(racks, machine_count, sample_with_cpu_limit) is None
