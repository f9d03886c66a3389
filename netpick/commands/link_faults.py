"""Attributes a fault that some links show to nodes, for `doctor` and `bench`. Does no I/O."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

Pair = tuple[int, int]  # the sender and the receiver
_MAX_DETAIL_LINES = 6


def attribute_faults(faulty_pairs: Collection[Pair], tested_pairs: Iterable[Pair]) -> dict[int, list[Pair]]:
    """Return the nodes that explain some of `faulty_pairs`, each with its pairs.

    A node does if at least two, and more than half, of its `tested_pairs` in one direction are faulty. If that holds
    for most senders and most receivers, the fault is in the network.
    """
    tested_counts = Counter(role for pair in tested_pairs for role in enumerate(pair))
    node_count = len({node for _, node in tested_counts})
    remaining_pairs = sorted(faulty_pairs)
    pairs_by_node: dict[int, list[Pair]] = {}
    while remaining_pairs:
        counts = Counter(role for pair in remaining_pairs for role in enumerate(pair))
        candidates = [
            (count / tested_counts[end, node], count, node, end)
            for (end, node), count in counts.items()
            if count > 1 and 2 * count > tested_counts[end, node]
        ]
        end_counts = Counter(end for *_, end in candidates)
        if not candidates or 2 * min(end_counts[0], end_counts[1]) > node_count:
            break
        *_, node, end = max(candidates)
        explained_pairs = {pair for pair in remaining_pairs if pair[end] == node}
        pairs_by_node.setdefault(node, []).extend(sorted(explained_pairs))
        remaining_pairs = [pair for pair in remaining_pairs if pair not in explained_pairs]
    return pairs_by_node


def truncate_lines(details: Iterable[str]) -> list[str]:
    """Return the first few of `details`, and a line that counts the rest."""
    lines = list(details)
    if len(lines) <= _MAX_DETAIL_LINES:
        return lines
    return [*lines[:_MAX_DETAIL_LINES], f"And {len(lines) - _MAX_DETAIL_LINES} more."]


def group_faults(faulty_pairs: Collection[Pair], tested_pairs: Iterable[Pair]) -> list[tuple[int | None, list[Pair]]]:
    """Return each node of `attribute_faults` with its pairs, and then None with the other `faulty_pairs`, if any."""
    pairs_by_node = attribute_faults(faulty_pairs, tested_pairs)
    other_pairs = [pair for pair in sorted(faulty_pairs) if pairs_by_node.keys().isdisjoint(pair)]
    return [*sorted(pairs_by_node.items()), *([(None, other_pairs)] if other_pairs else [])]


def get_node_names(node_names: Sequence[str], pairs: Iterable[Pair]) -> tuple[str, ...]:
    """Return the names of both ends of all `pairs`, in rank order."""
    return tuple(node_names[rank] for rank in sorted({rank for pair in pairs for rank in pair}))
