"""Chooses the node orders to measure. Does no I/O."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace

from netpick.commands.doctor.ring.analysis import (
    Affinities,
    Order,
    Pair,
    Segment,
    build_segments,
    compute_node_affinities,
    find_fastest_order,
    find_slow_links,
    find_slowest_link,
    is_slow_in_isolation,
    list_ring_links,
)
from netpick.model.reports import Ring, RingRound

MeasureLinks = Callable[[Sequence[Pair]], tuple[float, ...]]

_MAX_SEARCH_ROUNDS = 8  # with the initial and the confirming rounds, that takes under 3 s
_CANDIDATES_PER_ROUND = 40
_LOOKAHEAD_SEGMENTS = 16  # keeps the work linear in a large cluster


def search_ring_order(network: str, order: Order, measure_links: MeasureLinks) -> Ring:
    """Measure the job's ring, and if it has slow links, measure other orders as well.

    Args:
        network: The network's name in the report.
        order: The job's own order.
        measure_links: Runs the given links concurrently, and returns the Gbit/s of each.
    """

    def measure_round(round_order: Order) -> RingRound:
        return RingRound(round_order, measure_links(list_ring_links(round_order)))

    def measure_slowest_link(ring: Ring) -> Ring:
        return replace(ring, alone_gbit=measure_links([find_slowest_link(ring)])[0])

    # If every link crosses the uplink, all are equally slow, and only a link measured in isolation shows the loss.
    ring = measure_slowest_link(Ring(network, (measure_round(order),)))
    if not find_slow_links(ring, order):
        return ring
    while len(ring.rounds) <= _MAX_SEARCH_ROUNDS and (next_order := _choose_next_order(ring)):
        ring = replace(ring, rounds=(*ring.rounds, measure_round(next_order)))
    # Nothing is reported from a single sample, which transient load may have lowered.
    for repeated_order in dict.fromkeys((order, find_fastest_order(ring))):
        ring = replace(ring, rounds=(*ring.rounds, measure_round(repeated_order)))
    return measure_slowest_link(ring)


def _choose_next_order(ring: Ring) -> Order:
    """Return the best of several random orders that `ring` has not measured yet.

    The result is empty once the last order has no slow link, or has only those that no order can avoid.
    """
    last_order = ring.rounds[-1].order
    slow_links = find_slow_links(ring, last_order)
    if not slow_links:
        return ()
    segments, affinities = build_segments(ring, last_order)
    all_segment_pairs_are_slow = all(len(others) == len(segments) - 1 for others in affinities.values())
    has_one_slow_link_per_segment = len(slow_links) == len(segments)
    if (
        all_segment_pairs_are_slow
        and has_one_slow_link_per_segment
        and is_slow_in_isolation(ring)
        and len(ring.rounds) > 2
    ):
        return ()

    rng = random.Random(len(ring.rounds))
    node_affinities = compute_node_affinities(ring)
    measured_orders = {ring_round.order for ring_round in ring.rounds}
    scores: dict[Order, tuple[float, float]] = {}
    for _ in range(_CANDIDATES_PER_ROUND):
        sequence = _shuffle_segments(segments, affinities, rng)
        order = _concatenate_segments(sequence, rng, first_rank=ring.order[0])
        if order not in measured_orders:
            segment_score = _sum_affinities(tuple(segment.id for segment in sequence), affinities)
            scores[order] = round(segment_score, 6), _sum_affinities(order, node_affinities)
    return max(scores, key=scores.__getitem__, default=())


def _sum_affinities(order: Order, affinities: Affinities) -> float:
    """Return the total affinity between neighbours in the ring `order`. A pair that was never measured counts as 0."""
    return sum(affinities[src].get(dst, 0) for src, dst in list_ring_links(order))


def _shuffle_segments(segments: Sequence[Segment], affinities: Affinities, rng: random.Random) -> list[Segment]:
    """Return `segments` in a random sequence that avoids neighbours with a negative affinity."""
    remaining = rng.sample(segments, len(segments))
    sequence = [remaining.pop()]
    while remaining:
        best = max(remaining[:_LOOKAHEAD_SEGMENTS], key=lambda segment: affinities[sequence[-1].id].get(segment.id, 0))
        remaining.remove(best)
        sequence.append(best)
    return sequence


def _concatenate_segments(segments: Sequence[Segment], rng: random.Random, first_rank: int) -> Order:
    """Return the ring of `segments`, starting at `first_rank`.

    Some segments are rotated or reversed, so that different nodes become adjacent at their boundaries.
    """
    ranks: list[int] = []
    for segment in segments:
        offset = rng.choice((0, rng.randrange(len(segment.ranks))))
        rotated = segment.ranks[offset:] + segment.ranks[:offset]
        ranks += rng.choice((rotated, rotated[::-1]))
    start = ranks.index(first_rank)
    return tuple(ranks[start:] + ranks[:start])
