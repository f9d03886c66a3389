"""Interprets a ring's measured rounds: its slow links, its fastest order, and groups of nodes. Does no I/O."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from netpick.model import group_by
from netpick.model.reports import SLOW_LINK_RATIO, Ring

Order = tuple[int, ...]  # node ranks
Pair = tuple[int, int]
# A symmetric table over nodes or segment ids: positive if the links between two were mostly fast, negative if slow.
Affinities = dict[int, dict[int, float]]

_MIN_SPEEDUP = 1.3  # equally good orders differ by less than this from run to run
_MIN_CONSISTENT_FRACTION = 0.93  # of the samples; noise accounts for the rest


class Segment(NamedTuple):
    """Nodes that were fast with each other, and that the search therefore keeps adjacent."""

    id: int  # the rank of one of its nodes
    ranks: Order


def list_ring_links(order: Order) -> list[Pair]:
    """Return the link from each rank in `order` to the next, and from the last to the first."""
    return list(itertools.pairwise((*order, order[0])))


def _get_link_throughputs(ring: Ring, order: Order) -> dict[Pair, float]:
    """Return the highest Gbit/s of each link over the rounds that used `order`, since noise only lowers a sample."""
    samples = zip(*(ring_round.gbit for ring_round in ring.rounds if ring_round.order == order), strict=True)
    return dict(zip(list_ring_links(order), map(max, samples), strict=True))


def find_slow_links(ring: Ring, order: Order) -> list[Pair]:
    """Return the links of `order` that stayed below SLOW_LINK_RATIO of the peak throughput in every round."""
    threshold_gbit = SLOW_LINK_RATIO * ring.peak_gbit
    return [link for link, gbit in _get_link_throughputs(ring, order).items() if gbit < threshold_gbit]


def find_slowest_link(ring: Ring) -> Pair:
    """Return the slowest link of the job's own order."""
    throughputs = _get_link_throughputs(ring, ring.order)
    return min(throughputs, key=throughputs.__getitem__)


def is_slow_in_isolation(ring: Ring) -> bool:
    """Return whether the job's slowest link is slow even when no other link is active."""
    return bool(find_slow_links(ring, ring.order)) and ring.alone_gbit < SLOW_LINK_RATIO * ring.peak_gbit


def estimate_ring_gbit(ring: Ring, order: Order) -> float:
    """Return the Gbit/s that an all-reduce would reach in `order`.

    An all-reduce runs at the throughput of its slowest link. But it shares an uplink evenly, which competing test
    flows do not, so this takes the lower quartile of the slow links in place of their minimum.
    """
    throughputs = sorted(_get_link_throughputs(ring, order).values())
    return throughputs[len(find_slow_links(ring, order)) // 4]


def find_fastest_order(ring: Ring) -> Order:
    """Return the measured order with the highest estimated throughput."""
    return max((ring_round.order for ring_round in ring.rounds), key=lambda order: estimate_ring_gbit(ring, order))


def find_better_order(ring: Ring | None) -> Order:
    """Return the fastest order if each of its rounds beat the job's own order by _MIN_SPEEDUP, and otherwise ()."""
    if ring is None:
        return ()
    fastest_order = find_fastest_order(ring)
    min_gbit = min(min(ring_round.gbit) for ring_round in ring.rounds if ring_round.order == fastest_order)
    return fastest_order if min_gbit >= _MIN_SPEEDUP * estimate_ring_gbit(ring, ring.order) else ()


def find_fast_nodes(ring: Ring) -> set[int]:
    """Return the ranks that have both sent and received at full throughput, in any order."""
    fast_links: set[Pair] = set()
    for order in {ring_round.order for ring_round in ring.rounds}:
        fast_links |= set(list_ring_links(order)) - set(find_slow_links(ring, order))
    return {src for src, _ in fast_links} & {dst for _, dst in fast_links}


def find_slow_pairs(ring: Ring) -> list[Pair]:
    """Return the job's slow links if an order that avoids them has none, which rules out a slow node or uplink."""
    if not is_slow_in_isolation(ring):
        return []
    slow_links = find_slow_links(ring, ring.order)
    if len(ring.order) == 3:
        # Every order has the same pairs, but a slow node would slow a second pair as well.
        pairs = {frozenset(link) for ring_round in ring.rounds for link in find_slow_links(ring, ring_round.order)}
        return slow_links if len(pairs) == 1 else []
    return [] if find_slow_links(ring, find_fastest_order(ring)) else slow_links


def find_node_groups(ring: Ring) -> list[Order]:
    """Return the smallest partition of the fastest order into contiguous groups without an internal slow link.

    Such groups are typically racks. The result is empty unless exactly one such partition fits the samples.
    """
    if find_slow_pairs(ring) or not (find_better_order(ring) or is_slow_in_isolation(ring)):
        return []
    segments, affinities = build_segments(ring, find_fastest_order(ring))
    rotations = (segments[start:] + segments[:start] for start in range(len(segments)))
    partitions = {frozenset(_merge_adjacent_segments(rotation, affinities)) for rotation in rotations}
    groups, *other_partitions = sorted(partitions, key=len)
    is_ambiguous = any(len(partition) == len(groups) for partition in other_partitions)
    if len(groups) < 2 or min(map(len, groups)) < 2 or is_ambiguous:
        return []
    # A link through a shared uplink is only sometimes slow, so the search may have too few samples to be certain.
    is_certain = is_slow_in_isolation(ring) or (len(groups) == 2 and _explains_slow_links(ring, set(min(groups))))
    return sorted(groups) if is_certain else []


def _explains_slow_links(ring: Ring, group: set[int]) -> bool:
    """Return whether the slow links were those that enter or leave `group`, in the rounds that had any."""
    threshold_gbit = SLOW_LINK_RATIO * ring.peak_gbit
    matches = []
    for ring_round in ring.rounds:
        if min(ring_round.gbit) < threshold_gbit:
            for (src, dst), gbit in zip(list_ring_links(ring_round.order), ring_round.gbit, strict=True):
                crosses_boundary = (src in group) != (dst in group)
                matches.append(crosses_boundary == (gbit < threshold_gbit))
    return sum(matches) >= _MIN_CONSISTENT_FRACTION * len(matches)


def compute_node_affinities(ring: Ring) -> Affinities:
    """Return the affinity of each pair of nodes that were neighbours in a round with slow links.

    A fast link may have crossed an idle uplink, so it is weighted by the fraction of its round's links that were slow.
    """
    affinities: Affinities = {rank: defaultdict(float) for rank in ring.order}
    peak_gbit = ring.peak_gbit
    for ring_round in ring.rounds:
        margins = [gbit / peak_gbit - SLOW_LINK_RATIO for gbit in ring_round.gbit]
        if slow_fraction := sum(margin < 0 for margin in margins) / len(margins):
            for (src, dst), margin in zip(list_ring_links(ring_round.order), margins, strict=True):
                _add_affinity(affinities, src, dst, margin if margin < 0 else margin * slow_fraction)
    return affinities


def _add_affinity(affinities: Affinities, first: int, second: int, amount: float) -> None:
    affinities[first][second] = affinities[second][first] = affinities[first][second] + amount


def build_segments(ring: Ring, order: Order) -> tuple[list[Segment], Affinities]:
    """Cluster the nodes into segments, merging the pairs with the highest affinity first.

    Returns:
        The segments and their ranks in the sequence of `order`, and the affinities between the segments.
    """
    affinities = compute_node_affinities(ring)
    segment_ids = {rank: rank for rank in order}
    node_pairs = [
        (affinity, first, second)
        for first in affinities
        for second, affinity in affinities[first].items()
        if first < second
    ]
    for _, first, second in sorted(node_pairs, reverse=True):
        kept_id, merged_id = segment_ids[first], segment_ids[second]
        if affinities[kept_id].get(merged_id, 0) > 0:
            segment_ids.update({rank: kept_id for rank in order if segment_ids[rank] == merged_id})
            _merge_affinities(affinities, kept_id, merged_id)

    # Start at a segment boundary, so that a segment that wraps around the end of `order` keeps its sequence.
    boundaries = (index for index, rank in enumerate(order) if segment_ids[rank] != segment_ids[order[index - 1]])
    start = next(boundaries, 0)
    ranks_by_id = group_by(order[start:] + order[:start], segment_ids.__getitem__)
    return [Segment(segment_id, tuple(ranks)) for segment_id, ranks in ranks_by_id.items()], affinities


def _merge_affinities(affinities: Affinities, kept_id: int, merged_id: int) -> None:
    """Remove `merged_id` from `affinities`, and add its values to those of `kept_id`."""
    for other_id, affinity in affinities.pop(merged_id).items():
        del affinities[other_id][merged_id]
        if other_id != kept_id:
            _add_affinity(affinities, kept_id, other_id, affinity)


def _merge_adjacent_segments(segments: Sequence[Segment], affinities: Affinities) -> Iterator[Order]:
    """Yield the sorted ranks of each maximal run of `segments` with no slow link between any two of its members."""
    ranks_by_id: dict[int, Order] = {}
    for segment in segments:
        if not ranks_by_id.keys().isdisjoint(affinities[segment.id]):
            yield tuple(sorted(itertools.chain(*ranks_by_id.values())))
            ranks_by_id = {}
        ranks_by_id[segment.id] = segment.ranks
    yield tuple(sorted(itertools.chain(*ranks_by_id.values())))
