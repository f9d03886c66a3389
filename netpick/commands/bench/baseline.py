"""Compares a bench result with an earlier one, by host name and interface."""

import os
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from netpick.commands.bench import link_analysis
from netpick.commands.bench.link_analysis import remove_domain
from netpick.commands.link_faults import get_node_names, group_faults, truncate_lines
from netpick.commands.packet_loss import format_loss
from netpick.diagnostics.codes import Code
from netpick.errors import create_usage_error
from netpick.model import Diagnosis, group_by
from netpick.model.reports import SLOW_LINK_RATIO, BaselineComparison, BenchResult, LinkResult
from netpick.model.text import format_count, format_list, format_throughput
from netpick.output import saving

BaselineSource = BenchResult | str | os.PathLike[str]
# For a throughput that a CPU limited, and for RDMA links, which are not retested. Both vary more between runs.
_NOISY_REGRESSION_RATIO = 0.6
_NEW_BASELINE_ADVICE = "Save a new baseline with --save FILE, on the same hosts and with the same flags."


def load_result(source: BaselineSource) -> BenchResult:
    """Return the bench result that `source` is, or is the path of. Raises UsageError for any other file."""
    if not isinstance(source, BenchResult | str | os.PathLike):
        raise create_usage_error(f"baseline={source!r} must be a path or a BenchResult.")
    result = source if isinstance(source, BenchResult) else saving.load_file(os.fspath(source))
    if not isinstance(result, BenchResult):
        raise create_usage_error(
            f"{source} is a survey, not a bench result.", "Create one with `netpick bench --save`."
        )
    return result


class Baseline:
    """The links of the `earlier` result, looked up by the ranks of a run whose nodes are `node_names`."""

    def __init__(self, earlier: BenchResult, node_names: Sequence[str]) -> None:
        self.earlier = earlier
        self.rank_map = _match_hosts(node_names, earlier.nodes)  # from a current rank to the earlier one
        links = [*earlier.links, *_convert_rdma_links(earlier)]
        self._links = {(link.src, link.dst, link.interface): link for link in links}
        self._links_by_network = group_by(links, lambda link: link.network)
        self._healthy_gbit = {
            network: link_analysis.estimate_healthy_gbit(links) for network, links in self._links_by_network.items()
        }
        working_links = [link for link in links if not link.broken]
        self._links_by_sender = group_by(working_links, lambda link: (link.src, link.interface))
        self._links_by_receiver = group_by(working_links, lambda link: (link.dst, link.network))

    def find_reference(self, link: LinkResult) -> LinkResult | None:
        """Return the earlier measurement that `link` is compared with, or None if there is none.

        A large cluster is sampled, so this pair may be new. The slowest earlier link of its two ends then stands in.
        """
        src, dst = self.rank_map.get(link.src, -1), self.rank_map.get(link.dst, -1)
        reference = self._links.get((src, dst, link.interface))
        if not reference and (outgoing := self._links_by_sender.get((src, link.interface))):
            incoming = self._links_by_receiver.get((dst, outgoing[0].network))
            reference = min(*outgoing, *incoming, key=lambda link: link.gbit_per_s) if incoming else None
        if not reference:
            return None
        # A sample that a shaper's burst inflated must not become the standard.
        return replace(reference, gbit_per_s=min(reference.gbit_per_s, self._healthy_gbit[reference.network]))

    def is_slower(self, link: LinkResult, ratio: float = SLOW_LINK_RATIO) -> bool:
        """Return whether `link` works, but below `ratio` of its earlier throughput. A CPU-limited one never is."""
        reference = self.find_reference(link)
        if not reference or link.broken or link.cpu_limited:
            return False
        return link.gbit_per_s < (_NOISY_REGRESSION_RATIO if reference.cpu_limited else ratio) * reference.gbit_per_s

    def describe_regression(self, link: LinkResult, ratio: float) -> str:
        """Return how `link` is worse than it was, or "" if it is not. `ratio` is as for `is_slower`."""
        reference = self.find_reference(link)
        if not reference or reference.broken:
            return ""
        earlier_throughput = format_throughput(reference.gbit_per_s)
        if link.broken:
            return f"broken, was {earlier_throughput}"
        if self.is_slower(link, ratio):
            change = link.gbit_per_s / reference.gbit_per_s - 1
            return f"{format_throughput(link.gbit_per_s)}, was {earlier_throughput} ({change:+.0%})"
        # Loss and paths are sampled, so only a network that had no such fault at all shows that one is new.
        earlier_links = self._links_by_network[reference.network]
        if link.loss and {each.loss for each in earlier_links} - {None} == {0}:
            return f"loses {format_loss(link.loss)} of its packets, and lost none"
        if link.degraded_path and reference.source_ports and not any(each.degraded_path for each in earlier_links):
            return f"{format_throughput(link.degraded_path.gbit_per_s)} on one path, was {earlier_throughput}"
        return ""

    def list_missing_networks(self, result: BenchResult) -> list[str]:
        """Return the networks that connected some of the hosts of `result` earlier, and of which it has no link."""
        if result.stopped or result.interfaces not in ((), self.earlier.interfaces):
            return []
        interfaces = {link.interface for link in (*result.links, *result.in_use)}
        interfaces |= {link.adapter for link in result.rdma}
        if any(finding.code == Code.BENCH_IN_USE for finding in result.findings):
            interfaces |= {device.status.name for device in result.devices if device.status.is_rdma}
        ranks = set(self.rank_map.values())
        missing_networks = []
        for network, links in self._links_by_network.items():
            earlier_interfaces = {link.interface for link in links if not link.broken and {link.src, link.dst} <= ranks}
            if earlier_interfaces and interfaces.isdisjoint(earlier_interfaces):
                missing_networks.append(network)
        return missing_networks


def apply_baseline(result: BenchResult, earlier: BenchResult) -> BenchResult:
    """Return `result` with `baseline`, `regression` and each link's `baseline_gbit_per_s` set from `earlier`."""
    baseline = Baseline(earlier, result.nodes)
    rdma_links = list(_convert_rdma_links(result))
    references = {link: found for link in (*result.links, *rdma_links) if (found := baseline.find_reference(link))}
    missing_networks = baseline.list_missing_networks(result)
    if mismatch := _diagnose_mismatch(result, earlier, bool(references or missing_networks or result.in_use)):
        links = tuple(replace(link, baseline_gbit_per_s=None) for link in result.links)
        return replace(result, links=links, baseline=None, regression=None if result.stopped else mismatch)

    changes = {link: baseline.describe_regression(link, SLOW_LINK_RATIO) for link in result.links}
    changes |= {link: baseline.describe_regression(link, _NOISY_REGRESSION_RATIO) for link in rdma_links}
    ratios = [link.gbit_per_s / old.gbit_per_s for link, old in references.items() if old.gbit_per_s]
    matched_earlier_ranks = set(baseline.rank_map.values())
    comparison = BaselineComparison(
        time=earlier.time,
        link_count=len(references),
        regression_count=sum(map(bool, changes.values())),
        median_ratio=round(statistics.median(ratios), 3) if ratios else None,
        new_hosts=tuple(name for rank, name in enumerate(result.nodes) if rank not in baseline.rank_map),
        missing_hosts=tuple(name for rank, name in enumerate(earlier.nodes) if rank not in matched_earlier_ranks),
    )
    links = tuple(
        replace(link, baseline_gbit_per_s=references[link].gbit_per_s if link in references else None)
        for link in result.links
    )
    changes = {link: change for link, change in changes.items() if link in references}
    regression = _diagnose_regression(result.nodes, changes, missing_networks)
    return replace(result, links=links, baseline=comparison, regression=regression)


def _diagnose_mismatch(result: BenchResult, earlier: BenchResult, has_common_links: bool) -> Diagnosis | None:
    if earlier.streams != result.streams:
        observation = f"It was measured with --streams {earlier.streams}, and this result with {result.streams}."
    elif not has_common_links:
        interfaces = format_list(link.interface for link in earlier.links)
        observation = "It has no measured links."
        if interfaces:
            observation = f"None of its links, between {format_list(earlier.nodes)} on {interfaces}, is in this result."
    else:
        return None
    return Diagnosis(
        Code.BENCH_BASELINE_MISMATCH, "the baseline is not comparable.", (observation, _NEW_BASELINE_ADVICE)
    )


def _diagnose_regression(
    node_names: Sequence[str], changes: dict[LinkResult, str], missing_networks: list[str]
) -> Diagnosis | None:
    """Return `bench-regression` for the links whose entry in `changes` is not empty, and for `missing_networks`."""
    links = sorted(filter(changes.get, changes), key=lambda link: link.gbit_per_s)
    if not links and not missing_networks:
        return None
    headline = f"{len(links)} of {format_count(len(changes), 'link')} regressed since the baseline."
    lines = [f"{network} was in the baseline, and now connects no two nodes." for network in missing_networks]
    lines += truncate_lines(
        f"{node_names[link.src]} -> {node_names[link.dst]} on {link.network}: {changes[link]}." for link in links
    )
    pairs = {(link.src, link.dst) for link in links}
    networks = {link.network for link in links}
    groups = group_faults(pairs, {(link.src, link.dst) for link in changes if link.network in networks})
    names = tuple(node_names[rank] for rank, _ in groups if rank is not None)
    if names and len(names) == len(groups):
        lines.append(f"Every one involves {format_list(names)}, so check the cable and the switch port there.")
    else:
        names = get_node_names(node_names, pairs)
        lines.append("Check what changed in the switches, the drivers or the rate limits since then.")
    network = format_list(sorted({*networks, *missing_networks}))
    return Diagnosis(
        Code.BENCH_REGRESSION, headline if links else f"{network} is missing.", tuple(lines), names, network
    )


def _convert_rdma_links(result: BenchResult) -> Iterator[LinkResult]:
    """Yield the RDMA links of `result` that have a throughput or failed."""
    for link in result.rdma:
        error = "" if link.outcome == "passed" else link.outcome
        if link.outcome != "not-checked" and (error or link.gbit_per_s):
            yield LinkResult(link.src, link.dst, link.adapter, link.gbit_per_s or 0.0, link.adapter, broken=error)


def _match_hosts(node_names: Sequence[str], earlier_names: Sequence[str]) -> dict[int, int]:
    """Map the ranks of `node_names` to those of `earlier_names`.

    --hosts and Slurm may spell one host differently, so a name also matches without its user, domain and case, if that
    is unambiguous.
    """
    rank_map: dict[int, int] = {}
    for normalize in (_normalize_host_name, str):  # exact matches come last, and so take precedence
        keys, earlier_keys = list(map(normalize, node_names)), list(map(normalize, earlier_names))
        counts = Counter([*keys, *earlier_keys])
        earlier_ranks = {key: rank for rank, key in enumerate(earlier_keys) if counts[key] == 2}
        rank_map |= {rank: earlier_ranks[key] for rank, key in enumerate(keys) if key in earlier_ranks}
    return rank_map


def _normalize_host_name(name: str) -> str:
    return remove_domain(name.rpartition("@")[2]).casefold()
