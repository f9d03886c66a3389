"""Schedules throughput tests: which links are measured in the same round."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from netpick.model.nodes import Node

# Up to this size, all pairs are checked in one round, and are measured before a job changes its network.
MAX_NODES_FOR_ALL_PAIRS = 8


class Link(NamedTuple):
    src: int
    dst: int


@functools.lru_cache(4)
def build_ring_rounds(node_count: int) -> list[list[Link]]:
    """Split a ring of `node_count` nodes into two or three rounds, in which no node both sends and receives.

    Acknowledgements would queue behind a transfer in the other direction, and a short sample would then show a third
    of the throughput.
    """
    links = [Link(src, (src + 1) % node_count) for src in range(node_count)]
    even_count = node_count - node_count % 2
    return [part for part in (links[0:even_count:2], links[1:even_count:2], links[even_count:]) if part]


def list_ring_neighbors(node: int, node_count: int) -> list[int]:
    """Return `node` and the nodes before and after it."""
    return sorted({(node - 1) % node_count, node, (node + 1) % node_count})


def build_round_robin_rounds(node_count: int, peer_count: int | None = None) -> list[list[Link]]:
    """Return rounds of disjoint pairs, one direction after the other, that pair each node with `peer_count` others.

    This is the circle method: the last node is fixed and the others rotate. With an odd `node_count` the last node does
    not exist, and its partner is idle. By default all pairs are covered.
    """
    rotating_count = node_count - 1 + node_count % 2
    pairing_count = rotating_count if peer_count is None else min(peer_count, rotating_count)
    rounds = []
    for pairing in range(pairing_count):
        pivot = pairing * rotating_count // pairing_count
        pairs = [(pivot, rotating_count)]
        for offset in range(1, rotating_count // 2 + 1):
            pairs.append(((pivot + offset) % rotating_count, (pivot - offset) % rotating_count))
        links = [Link(src, dst) for src, dst in pairs if dst < node_count]
        rounds += [links, [Link(dst, src) for src, dst in links]]
    return [links for links in rounds if links]


def split_into_rounds[Ends: Iterable[Any]](
    links: Iterable[Ends], get_owner: Callable[[Any], Hashable] = lambda end: end, max_links_per_owner: int = 1
) -> list[list[Ends]]:
    """Split `links` into rounds, so that no owner of an end, such as a node, has over `max_links_per_owner` in one."""
    rounds: dict[int, list[Ends]] = {}
    link_counts: Counter[tuple[int, Hashable]] = Counter()
    for link in dict.fromkeys(links):
        owners = [get_owner(end) for end in link]
        index = next(i for i in itertools.count() if all(link_counts[i, each] < max_links_per_owner for each in owners))
        link_counts.update((index, owner) for owner in owners)
        rounds.setdefault(index, []).append(link)
    return list(rounds.values())


def split_by_cpu_capacity(links: Iterable[Link], nodes: Sequence[Node]) -> list[list[Link]]:
    """Split one round of `links` into several, if so many senders share a machine that its CPUs would be the limit."""
    rounds: dict[int, list[Link]] = {}
    sender_counts: Counter[str] = Counter()
    for link in links:
        node = nodes[link.src]
        rounds.setdefault(sender_counts[node.machine_id] // node.limits.max_concurrent_senders, []).append(link)
        sender_counts[node.machine_id] += 1
    return list(rounds.values())
