"""Which nodes pass bench's threshold check, on synthetic results."""

import itertools
import random
from dataclasses import replace

import pytest

from netpick.commands.bench import heatmap, threshold
from netpick.model import Diagnosis
from netpick.model.rdma import RdmaLinkResult
from netpick.model.reports import BenchResult, LinkResult
from tests.support.reports import make_links

HOST_FAILURE = Diagnosis("ssh-unreachable", "box9 is down.", nodes=("box9",))


def check_links(links, min_gbit=5.0, interface_patterns=(), **fields):
    """Return the BenchResult of `links` and `fields` after the threshold check."""
    node_names = tuple(f"node{rank}" for rank in range(1 + max(link.src for link in links)))
    result = BenchResult(node_names, links, min_gbit=min_gbit, **fields)
    return threshold.apply_threshold_check(result, interface_patterns)


@pytest.mark.parametrize(
    ("get_gbit", "min_gbit", "expected_ranks"),
    [
        pytest.param(lambda src, dst: 9, 5, [0, 1, 2, 3, 4], id="healthy"),
        pytest.param(lambda src, dst: 1 if 0 in (src, dst) else 9, 5, [1, 2, 3, 4], id="slow-node-0"),
        pytest.param(lambda src, dst: 0 if dst == 2 else 9, 5, [0, 1, 3, 4], id="cannot-receive"),
        pytest.param(lambda src, dst: 1 if {src, dst} == {0, 3} else 9, 5, [0, 1, 2, 4], id="slow-pair"),
        pytest.param(lambda src, dst: 1 if (src < 2) != (dst < 2) else 9, 5, [2, 3, 4], id="slow-uplink"),
        pytest.param(lambda src, dst: 1, 5, [], id="all-slow"),
        pytest.param(lambda src, dst: 6 if 2 in (src, dst) else 9, 5, [0, 1, 2, 3, 4], id="slow-above-threshold"),
        pytest.param(lambda src, dst: 6 if 2 in (src, dst) else 9, 0, [0, 1, 3, 4], id="slow-without-threshold"),
    ],
)
def test_good_ranks_exclude_the_faulty_nodes(get_gbit, min_gbit, expected_ranks):
    result = check_links(make_links(5, get_gbit), min_gbit)
    assert list(result.good_ranks) == expected_ranks
    faulty_names = tuple(f"node{rank}" for rank in range(5) if rank not in expected_ranks)
    if faulty_names and min_gbit:
        assert (result.gate.nodes, result.gate.network) == (faulty_names, "eth0")
    else:
        assert result.gate is None


def test_the_set_of_faulty_nodes_is_minimal():
    all_pairs = list(itertools.combinations(range(8), 2))
    for seed in range(60):
        slow_pairs = set(random.Random(seed).sample(all_pairs, 1 + seed % 12))
        links = make_links(8, lambda src, dst, slow_pairs=slow_pairs: 1 if (src, dst) in slow_pairs else 9)
        good_ranks = check_links(links).good_ranks
        subsets = (ranks for size in range(8, 0, -1) for ranks in itertools.combinations(range(8), size))
        largest_subset = next(ranks for ranks in subsets if slow_pairs.isdisjoint(itertools.combinations(ranks, 2)))
        assert slow_pairs.isdisjoint(itertools.combinations(good_ranks, 2))
        assert len(good_ranks) == len(largest_subset)


def test_the_threshold_applies_to_all_at_once_samples():
    result = check_links(make_links(4), all_at_once=(LinkResult(1, 3, "eth0", 2, "eth0"),))
    assert "node1 -> node3 on eth0 reaches 2 Gbit/s while all nodes send" in result.gate.headline


def test_a_broken_adapter_fails_its_node_unless_it_works_on_no_node():
    rdma_links = [
        RdmaLinkResult(src, dst, "ib0", "ib0", "silent" if 2 in (src, dst) else "passed")
        for src, dst in ((0, 1), (0, 2), (1, 2))
    ]
    unused_adapter_link = RdmaLinkResult(0, 1, "ib9", "ib9", "silent")
    assert check_links(make_links(3), rdma=(*rdma_links, unused_adapter_link)).good_ranks == (0, 1)


@pytest.mark.parametrize(
    ("eth0_gbit", "eth1_gbit", "interface_patterns", "expected_advice"),
    [
        (1, 9, (), "--interfaces '!eth0'."),
        (1, 9, ("!docker*",), "--interfaces '!docker*,!eth0'."),
        (1, 9, ("eth*",), None),
        (1, 2, (), None),
    ],
)
def test_exclusion_is_advised_only_for_a_slower_network_that_was_not_requested(
    eth0_gbit, eth1_gbit, interface_patterns, expected_advice
):
    links = make_links(3, lambda src, dst: eth0_gbit, "eth0") + make_links(3, lambda src, dst: eth1_gbit, "eth1")
    message = check_links(links, interface_patterns=interface_patterns).gate.format_text()
    if expected_advice:
        assert message.endswith(expected_advice)
    else:
        assert "--interfaces" not in message


def test_a_partial_result_passes_no_node():
    assert check_links(make_links(3), stopped=HOST_FAILURE).good_ranks == ()


def test_the_host_lists_use_the_names_from_the_hosts_flag():
    result = check_links(make_links(3, lambda src, dst: 1 if 1 in (src, dst) else 9))
    hosts = ["box0 port=2222", "me@box1", "box2"]
    result = threshold.apply_host_names(replace(result, slurm=True), hosts, [HOST_FAILURE])
    assert (result.good_hosts, result.findings) == (("box0 port=2222", "box2"), (HOST_FAILURE,))
    assert heatmap.format_host_summary(result)[-1] == "  --exclude=box1,box9"
