"""The rounds in which links are measured."""

import itertools
from collections import Counter

import pytest

from netpick.model import schedule


def assert_one_link_per_node(rounds):
    for links in rounds:
        node_indices = [node_index for link in links for node_index in link]
        assert len(set(node_indices)) == len(node_indices)


@pytest.mark.parametrize("node_count", range(2, 20))
def test_in_a_ring_every_node_sends_once_and_receives_once(node_count):
    rounds = schedule.build_ring_rounds(node_count)
    assert_one_link_per_node(rounds)
    assert len(rounds) == 2 + node_count % 2
    senders, receivers = zip(*itertools.chain(*rounds), strict=True)
    assert sorted(senders) == sorted(receivers) == list(range(node_count))


@pytest.mark.parametrize("node_count", range(2, 20))
def test_a_round_robin_has_every_ordered_pair_once(node_count):
    rounds = schedule.build_round_robin_rounds(node_count)
    assert_one_link_per_node(rounds)
    assert len(rounds) == 2 * (node_count - 1 + node_count % 2)
    assert sorted(itertools.chain(*rounds)) == list(itertools.permutations(range(node_count), 2))


@pytest.mark.parametrize("node_count", [17, 64, 4096])
def test_a_partial_round_robin_gives_each_node_peer_count_peers(node_count):
    rounds = schedule.build_round_robin_rounds(node_count, peer_count=4)
    assert_one_link_per_node(rounds)
    link_count_by_sender = Counter(link.src for link in set(itertools.chain(*rounds)))
    assert (len(rounds), len(link_count_by_sender)) == (8, node_count)
    assert set(link_count_by_sender.values()) <= {4, 4 - node_count % 2}  # with an odd count, a node may sit out
