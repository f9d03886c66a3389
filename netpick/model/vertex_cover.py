"""Finds the smallest set of nodes that explains a set of faulty links."""

from collections import Counter
from collections.abc import Collection

NodePair = frozenset[int]
_MAX_PAIRS_FOR_EXACT_SEARCH = 40  # beyond this the search is greedy, since the exact one is exponential


def find_minimum_vertex_cover(pairs: set[NodePair]) -> set[int]:
    """Return a smallest set of nodes with one end of each of `pairs`. A tie takes the higher rank, sparing node 0."""
    cover: set[int] = set()
    while pairs:
        degrees = Counter(node for pair in pairs for node in pair)
        max_degree_node = max(degrees, key=lambda node: (degrees[node], node))
        remaining_pairs = exclude_nodes(pairs, {max_degree_node})
        if len(pairs) <= _MAX_PAIRS_FOR_EXACT_SEARCH and degrees[max_degree_node] > 1:
            neighbors = {node for pair in pairs - remaining_pairs for node in pair} - {max_degree_node}
            cover_without_node = neighbors | find_minimum_vertex_cover(exclude_nodes(pairs, neighbors))
            return cover | min(
                {max_degree_node} | find_minimum_vertex_cover(remaining_pairs), cover_without_node, key=len
            )
        cover.add(max_degree_node)
        pairs = remaining_pairs
    return cover


def exclude_nodes(pairs: Collection[NodePair], nodes: set[int]) -> set[NodePair]:
    return {pair for pair in pairs if nodes.isdisjoint(pair)}
