"""Decides which nodes of a bench result pass, with or without `min_gbit`. Does no I/O."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

from netpick.commands import packet_loss
from netpick.commands.bench import link_analysis
from netpick.commands.doctor import ring
from netpick.diagnostics.codes import Code
from netpick.model import Diagnosis
from netpick.model.reports import BenchResult, LinkResult, get_typical_gbit
from netpick.model.text import format_list, format_throughput
from netpick.model.vertex_cover import exclude_nodes, find_minimum_vertex_cover

_MAX_LISTED_NODES = 8


def apply_threshold_check(result: BenchResult, interface_patterns: Sequence[str]) -> BenchResult:
    """Return `result` with `good_ranks` and `gate` set. `interface_patterns` is the `interfaces` option."""
    if result.stopped:  # a partial result passes no node, and fails none
        return replace(result, gate=None, good_ranks=())
    failing_links = find_failing_links(result)
    faulty_ranks = find_faulty_nodes(result, failing_links)
    order = ring.find_better_order(result.ring) or range(len(result.nodes))
    failure = None
    if failing_links and result.min_gbit:
        failure = _diagnose_threshold_failure(result, failing_links, faulty_ranks, interface_patterns)
    elif result.min_gbit:
        failure = _diagnose_unchecked_networks(result)
    return replace(result, gate=failure, good_ranks=tuple(rank for rank in order if rank not in faulty_ranks))


def apply_host_names(result: BenchResult, hosts: Sequence[str], host_failures: Sequence[Diagnosis] = ()) -> BenchResult:
    """Return `result` with `good_hosts` and `bad_hosts` set.

    Args:
        result: A result of `apply_threshold_check`.
        hosts: The user's names for the nodes, by node rank.
        host_failures: The diagnoses of the hosts on which netpick could not be started.
    """
    good_ranks = set(result.good_ranks)
    faulty_hosts = [] if result.stopped else [host for rank, host in enumerate(hosts) if rank not in good_ranks]
    return replace(
        result,
        findings=(*host_failures, *ring.apply_host_names(result.findings, result.ring, hosts)),
        good_hosts=tuple(hosts[rank] for rank in result.good_ranks),
        bad_hosts=(*faulty_hosts, *(host for failure in host_failures for host in failure.nodes)),
    )


def find_failing_links(result: BenchResult) -> list[LinkResult]:
    """Return the links that are broken or below `result.min_gbit`. Without that, those that are broken or slow.

    A link that loses packets always fails, and one with a degraded path is as slow as that path.
    """
    if result.min_gbit:
        links = [*result.links, *result.all_at_once]
        tcp_links = [link for link in links if link.loss or link_analysis.get_worst_gbit(link) < result.min_gbit]
    else:
        tcp_links = []
        for links in result.group_links_by_network().values():
            healthy_gbit = link_analysis.estimate_healthy_gbit(links)
            tcp_links += [
                link
                for link in links
                if link.broken or link_analysis.has_path_fault(link) or link_analysis.is_slow(link, healthy_gbit)
            ]
    return [*tcp_links, *_find_broken_rdma_links(result)]


def find_faulty_nodes(result: BenchResult, failing_links: Sequence[LinkResult]) -> set[int]:
    """Return a minimum set of ranks whose removal leaves none of `failing_links`.

    It always includes the nodes without any passing link on a TCP network on which they have a failing one.
    """
    failing_set = set(failing_links)
    passing_ends = {
        (link.network, rank)
        for link in (*result.links, *result.in_use)
        if link not in failing_set
        for rank in (link.src, link.dst)
    }
    tcp_networks = result.group_links_by_network()
    faulty_ranks = {
        rank
        for link in failing_links
        for rank in (link.src, link.dst)
        if link.network in tcp_networks and (link.network, rank) not in passing_ends
    }
    failing_pairs = {frozenset((link.src, link.dst)) for link in failing_links}
    return faulty_ranks | find_minimum_vertex_cover(exclude_nodes(failing_pairs, faulty_ranks))


def _find_broken_rdma_links(result: BenchResult) -> Iterator[LinkResult]:
    """Yield the failed RDMA links, except those of an adapter that works on no node and so is not in the fabric."""
    working_adapters = {link.adapter for link in result.rdma if link.outcome == "passed"}
    for link in result.rdma:
        if link.adapter in working_adapters and link.outcome not in ("passed", "not-checked"):
            yield LinkResult(link.src, link.dst, link.adapter, 0.0, network=link.adapter, broken=link.outcome)


def _diagnose_threshold_failure(
    result: BenchResult, failing_links: Sequence[LinkResult], faulty_ranks: set[int], interface_patterns: Sequence[str]
) -> Diagnosis:
    """Return `bench-gate` for the worst of `failing_links`, preferring one that is broken or was retested."""
    link = min(failing_links, key=lambda link: (not (link.broken or link.retested), link_analysis.get_worst_gbit(link)))
    status = "is broken" if link.broken else f"reaches {format_throughput(link_analysis.get_worst_gbit(link))}"
    if link.degraded_path:
        status += " on one path"
    if link in result.all_at_once:
        status += " while all nodes send"
    link_name = f"{result.nodes[link.src]} -> {result.nodes[link.dst]} on {link.network}"
    headline = f"{link_name} {status}, below --min-gbit {result.min_gbit:g}."
    if link.loss:
        headline = f"{link_name} loses {packet_loss.format_loss(link.loss)} of its packets, which fails --min-gbit."

    faulty_names = tuple(result.nodes[rank] for rank in sorted(faulty_ranks))
    if len(faulty_names) == len(result.nodes):
        lines = ["No node passes."]
    else:
        subject = "measured link" if result.in_use else "link"
        lines = [
            f"Without {format_list(faulty_names, _MAX_LISTED_NODES)}, every {subject} passes. "
            "--good-hosts FILE writes the remaining nodes."
        ]
    if link.cpu_limited:
        lines.append("That measurement was CPU-limited. Try --streams 2.")
    if _can_exclude_network(result, link.network, interface_patterns):
        flag_value = shlex.quote(",".join((*interface_patterns, f"!{link.interface}")))
        lines.append(f"--min-gbit applies to every network. If no job uses this one, pass --interfaces {flag_value}.")
    return Diagnosis(Code.BENCH_THRESHOLD, headline, tuple(lines), faulty_names, link.network)


def _diagnose_unchecked_networks(result: BenchResult) -> Diagnosis | None:
    """Return why `min_gbit` could not be checked on some network, or None if it was on all. It fails no node."""
    causes = [finding for finding in result.findings if finding.code in (Code.BENCH_IN_USE, Code.NETWORK_DUPLICATE)]
    if not causes:
        return None
    cause = causes[0]
    reason = "it carries other traffic" if cause.code == Code.BENCH_IN_USE else "it has a duplicate address"
    headline = f"--min-gbit {result.min_gbit:g} could not be checked on {cause.network}: {reason}."
    return Diagnosis(cause.code, headline, ("No host fails for this.", cause.lines[-1]), (), cause.network)


def _can_exclude_network(result: BenchResult, network: str, interface_patterns: Sequence[str]) -> bool:
    """Return whether `network` is typically below `min_gbit` while another is not, and the user requested neither."""
    if any(not pattern.startswith("!") for pattern in interface_patterns):
        return False
    typical_gbit = {label: get_typical_gbit(links) for label, links in result.group_links_by_network().items()}
    return network in typical_gbit and typical_gbit[network] < result.min_gbit <= max(typical_gbit.values())
