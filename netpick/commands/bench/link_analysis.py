"""Attributes the slow and broken links of one network to nodes and to groups of nodes. Does no I/O."""

import statistics
from collections.abc import Callable, Mapping, Sequence

from netpick.commands.doctor.ring import Order, Pair
from netpick.model.reports import SLOW_LINK_RATIO, LinkResult, get_typical_gbit

LinkPredicate = Callable[[LinkResult], bool]
LinksByRank = Mapping[int, list[LinkResult]]


def is_slow(link: LinkResult, healthy_gbit: float) -> bool:
    """Return whether `link` works, but well below `healthy_gbit`. A CPU-limited sample is no evidence of that."""
    return not link.broken and not link.cpu_limited and link.gbit_per_s < SLOW_LINK_RATIO * healthy_gbit


def has_path_fault(link: LinkResult) -> bool:
    """Return whether `link` loses packets or has a degraded path, which its throughput need not show."""
    return bool(link.loss or link.degraded_path)


def get_worst_gbit(link: LinkResult) -> float:
    """Return the throughput of the slowest path of `link`."""
    return min(link.gbit_per_s, link.degraded_path.gbit_per_s) if link.degraded_path else link.gbit_per_s


def remove_domain(host: str) -> str:
    """Return `host` without its domain. An IPv4 address from `--hosts` has none."""
    return host if host.replace(".", "").isdigit() else host.partition(".")[0]


def get_peer_rank(link: LinkResult, rank: int) -> int:
    """Return the end of `link` that is not `rank`."""
    return link.dst if link.src == rank else link.src


def split_by_direction(links: list[LinkResult], rank: int) -> tuple[list[LinkResult], list[LinkResult]]:
    """Return those of `links` on which `rank` sends, and the others."""
    return [link for link in links if link.src == rank], [link for link in links if link.src != rank]


def find_node_groups(links: list[LinkResult]) -> list[Order]:
    """Return the sets of nodes that are fast only among themselves, if there are several. A slow node is in none."""
    max_gbit_by_sender: dict[int, float] = {}
    for link in links:
        max_gbit_by_sender[link.src] = max(max_gbit_by_sender.get(link.src, 0.0), link.gbit_per_s)
    healthy_gbit = statistics.median(max_gbit_by_sender.values()) if links else 0.0
    slow_pairs = {frozenset((link.src, link.dst)) for link in links if is_slow(link, healthy_gbit)}

    # The groups are the connected components over the pairs that are slow in neither direction.
    components = {rank: {rank} for link in links for rank in (link.src, link.dst)}
    for link in links:
        is_fast = not link.broken and frozenset((link.src, link.dst)) not in slow_pairs
        if is_fast and link.dst not in components[link.src]:
            components[link.src] |= components[link.dst]
            components.update(dict.fromkeys(components[link.dst], components[link.src]))
    groups = sorted(tuple(sorted(ranks)) for rank, ranks in components.items() if rank == min(ranks) and len(ranks) > 1)
    if len(groups) > 1 and any(not link.broken for link in find_inter_group_links(groups, links)):
        return groups
    return []


def find_inter_group_links(groups: Sequence[Order], links: list[LinkResult]) -> list[LinkResult]:
    """Return the `links` whose ends are in two different `groups`."""
    group_indices = {rank: index for index, ranks in enumerate(groups) for rank in ranks}
    return [
        link
        for link in links
        if link.src in group_indices
        and link.dst in group_indices
        and group_indices[link.src] != group_indices[link.dst]
    ]


def estimate_healthy_gbit(links: list[LinkResult]) -> float:
    """Return the throughput of a healthy link. Links between groups are ignored, since they can be the majority."""
    inter_group_links = set(find_inter_group_links(find_node_groups(links), links))
    return get_typical_gbit([link for link in links if link not in inter_group_links])


def find_failing_nodes(links: list[LinkResult], is_failing: LinkPredicate) -> LinksByRank:
    """Return the nodes that fail with every peer, as sender or as receiver, each with the links that show it.

    That takes at least two links in one direction. A broken link is ignored unless `is_failing` holds for it.
    """
    links_by_role: dict[tuple[int, str], list[LinkResult]] = {}
    for link in links:
        links_by_role.setdefault((link.src, "sender"), []).append(link)
        links_by_role.setdefault((link.dst, "receiver"), []).append(link)
    failing_nodes: dict[int, list[LinkResult]] = {}
    for (rank, _), node_links in links_by_role.items():
        relevant_links = [link for link in node_links if is_failing(link) or not link.broken]
        if len(relevant_links) > 1 and all(map(is_failing, relevant_links)):
            failing_nodes.setdefault(rank, []).extend(relevant_links)
    return failing_nodes


def find_slow_nodes(links: list[LinkResult]) -> LinksByRank:
    """Return the nodes that are slow with every peer, each with the links that show it."""
    healthy_gbit = estimate_healthy_gbit(links)
    return find_failing_nodes(links, lambda link: is_slow(link, healthy_gbit))


def find_unattributed_links(links: list[LinkResult], failing_nodes: LinksByRank) -> list[LinkResult]:
    """Return the `links` that are not attributed to any of `failing_nodes`."""
    attributed_ids = {id(link) for node_links in failing_nodes.values() for link in node_links}
    return [link for link in links if id(link) not in attributed_ids]


def select_retest_pairs(links: list[LinkResult], is_failing: LinkPredicate) -> list[Pair]:
    """Return the pairs to retest: each failing node's best link in each direction, then every other failing link."""
    failing_nodes = find_failing_nodes(links, is_failing)
    selected_links = []
    for rank, node_links in failing_nodes.items():
        healthy_peer_links = [link for link in node_links if get_peer_rank(link, rank) not in failing_nodes]
        for candidates in split_by_direction(healthy_peer_links or node_links, rank):
            if candidates:
                selected_links.append(max(candidates, key=lambda link: (link.retested, link.gbit_per_s)))
    selected_links += filter(is_failing, find_unattributed_links(links, failing_nodes))
    return [(link.src, link.dst) for link in selected_links]
