"""A bench result as heat maps and summary lines, which `terminal_report` and `html_report` both draw."""

import math
import shlex
import statistics
from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct

from netpick.commands.bench import link_analysis
from netpick.commands.doctor import ring
from netpick.model.reports import SLOW_LINK_RATIO, BaselineComparison, BenchResult, LinkResult
from netpick.model.text import escape_control_characters, format_count, format_list, format_throughput
from netpick.output import layout


class Shade(NamedTuple):
    """The appearance of the cells in one range of throughput."""

    min_ratio: float  # of a healthy link's throughput
    glyph: str  # heavier for slower links, so that the map is readable without colour
    background: str
    foreground: str
    description: str

    @property
    def style(self) -> str:
        return f"{self.foreground} on {self.background}"


HEALTHY_SHADE = Shade(0.9, ".", "#d4e6f4", "#16324a", "90% or more of typical")
# From light to dark as well as from blue to red, for readers who cannot distinguish the hues.
_THROUGHPUT_SHADES = (
    HEALTHY_SHADE,
    Shade(SLOW_LINK_RATIO, "-", "#fde9a9", "#4a3b00", f"{SLOW_LINK_RATIO:.0%} or more"),
    Shade(0.5, "+", "#f7a95c", "#3d1f00", "50% or more"),
    Shade(0.0, "#", "#c8372d", "#ffffff", "below 50%"),
)
_BROKEN_SHADE = Shade(0.0, "X", "#2b1020", "#ffffff", "broken")
SHADES = (*_THROUGHPUT_SHADES, _BROKEN_SHADE)
_PATH_FAULT_SHADE = Shade(0.0, "!", "#7b3294", "#ffffff", "packet loss or a degraded path")
_IN_USE_SHADE = Shade(0.0, "~", "#dcdfe3", "#3a424d", "in use, not measured")
RARE_SHADES = (_PATH_FAULT_SHADE, _IN_USE_SHADE)  # a legend lists these only where they occur
NO_FINDINGS_MESSAGE = "No slow or broken links."

_CPU_LIMITED_MARK = "*"
_MAX_LISTED_HOSTS = 8


class Heatmap(Struct, frozen=True):
    """One network's links. Rows are senders and columns are receivers, in the same order.

    Attributes:
        title: The network's name.
        summary: Its statistics, as one line.
        row_names: The name of each row's first node. In a large cluster, several nodes share a row.
        row_suffixes: For each row, "+" if it is shared, and the letter of its group, if any.
        row_ranks: The rank of each row's first node.
        cells: The worst link for each (row, column) that was measured.
        healthy_gbit: The throughput to which the shades are relative.
    """

    title: str
    summary: str
    row_names: list[str]
    row_suffixes: list[str]
    row_ranks: list[int]
    cells: dict[tuple[int, int], LinkResult]
    healthy_gbit: float

    @property
    def unit(self) -> str:
        return "Gbit/s" if self.healthy_gbit >= 1 else "Mbit/s"

    def format_row_labels(self, max_length: int) -> list[str]:
        """Return each row's name and suffix, shortened to `max_length`."""
        names = layout.shorten_names(self.row_names, max_length - max(map(len, self.row_suffixes)))
        return [name + suffix for name, suffix in zip(names, self.row_suffixes, strict=True)]

    def get_shade(self, link: LinkResult) -> Shade:
        if link.broken:
            return _BROKEN_SHADE
        if link.other_gbit_per_s:
            return _IN_USE_SHADE
        if link_analysis.has_path_fault(link):
            return _PATH_FAULT_SHADE
        if link.cpu_limited:
            return HEALTHY_SHADE
        return next(shade for shade in _THROUGHPUT_SHADES if link.gbit_per_s >= shade.min_ratio * self.healthy_gbit)

    def format_value(self, link: LinkResult) -> str:
        """Return the throughput of `link` in `self.unit`, as the text of its cell."""
        if link.broken:
            return _BROKEN_SHADE.glyph
        if link.other_gbit_per_s:
            return "in use"
        value = link.gbit_per_s if self.unit == "Gbit/s" else link.gbit_per_s * 1000
        return _format_three_digits(value) + (_CPU_LIMITED_MARK if link.cpu_limited else "")


def build_heatmaps(
    result: BenchResult, max_columns: int, get_severity: Callable[[LinkResult], float] | None = None
) -> list[Heatmap]:
    """Return a heat map of at most `max_columns` columns for each network of `result`, fastest first.

    Where nodes share a row, a cell has the link with the highest `get_severity`, by default the slowest.
    """
    links_by_network = result.group_links_by_network()
    for link in result.in_use:
        links_by_network.setdefault(link.network, [])
    heatmaps = [
        _build_heatmap(result, network, links, max_columns, get_severity or _get_throughput_severity)
        for network, links in links_by_network.items()
    ]
    return sorted(heatmaps, key=lambda heatmap: -heatmap.healthy_gbit)


def list_rare_shades(heatmaps: list[Heatmap]) -> list[Shade]:
    """Return those of RARE_SHADES that some cell of `heatmaps` has."""
    shades = {heatmap.get_shade(link) for heatmap in heatmaps for link in heatmap.cells.values()}
    return [shade for shade in RARE_SHADES if shade in shades]


def _get_throughput_severity(link: LinkResult) -> float:
    return 0.0 if link_analysis.has_path_fault(link) else -link.gbit_per_s


def _build_heatmap(
    result: BenchResult,
    network: str,
    links: list[LinkResult],
    max_columns: int,
    get_severity: Callable[[LinkResult], float],
) -> Heatmap:
    """Return the map of `links`. A group's nodes are adjacent and carry its letter, so a slow uplink forms blocks."""
    groups = link_analysis.find_node_groups(links)
    if not groups and result.ring and result.ring.network == network:
        groups = ring.find_node_groups(result.ring)
    group_suffixes = {rank: f" {ring.format_group_name(index)}" for index, ranks in enumerate(groups) for rank in ranks}
    order = [*group_suffixes, *(rank for rank in range(len(result.nodes)) if rank not in group_suffixes)]

    nodes_per_row = math.ceil(len(order) / max_columns)
    row_ranks = order[::nodes_per_row]
    shared_row_suffix = "+" if nodes_per_row > 1 else ""
    row_names = [escape_control_characters(link_analysis.remove_domain(result.nodes[rank])) for rank in row_ranks]
    row_suffixes = [shared_row_suffix + group_suffixes.get(rank, "") for rank in row_ranks]
    row_by_rank = {rank: index // nodes_per_row for index, rank in enumerate(order)}
    in_use_links = [link for link in result.in_use if link.network == network]
    worst_last = [*in_use_links, *sorted(links, key=get_severity)]  # a cell keeps its last link
    healthy_gbit = link_analysis.estimate_healthy_gbit(links)
    return Heatmap(
        title=escape_control_characters(network),
        summary=_format_network_summary(result, network, links, healthy_gbit),
        row_names=row_names,
        row_suffixes=row_suffixes,
        row_ranks=row_ranks,
        cells={(row_by_rank[link.src], row_by_rank[link.dst]): link for link in worst_last},
        healthy_gbit=healthy_gbit,
    )


def format_headline(result: BenchResult) -> str:
    streams = format_count(result.streams, "TCP stream")
    links = format_count(len(result.links), "link") + (f" and {len(result.in_use)} in use" if result.in_use else "")
    headline = f"{len(result.nodes)} nodes, {links}, {streams} per link, {result.seconds:.1f} s."
    return f"{headline} Stopped early, so these results are partial." if result.stopped else headline


def format_notes(result: BenchResult) -> list[str]:
    notes = [escape_control_characters(note) for note in result.notes]
    if any(link.cpu_limited for link in result.links):
        notes.append(f"{_CPU_LIMITED_MARK} marks a CPU-limited measurement: the link may be faster. Try --streams 2.")
    if result.baseline:
        notes.append(escape_control_characters(_format_comparison(result.baseline)))
    return notes


def _format_comparison(comparison: BaselineComparison) -> str:
    text = f"Compared {format_count(comparison.link_count, 'link')} with the baseline"
    text += f" of {comparison.time}" if comparison.time else ""
    if comparison.median_ratio is not None:
        text += f": {comparison.regression_count or 'none'} regressed, "
        text += f"and the median has {comparison.median_ratio:.0%} of its earlier throughput"
    text += "."
    if comparison.new_hosts:
        text += f" Not in the baseline: {format_list(comparison.new_hosts)}."
    if comparison.missing_hosts:
        text += f" Only in the baseline: {format_list(comparison.missing_hosts)}."
    return text


def format_host_summary(result: BenchResult) -> list[str]:
    """Return the lines that name the hosts that fail, if any, and under Slurm the flag that excludes them."""
    if not result.bad_hosts or result.stopped:
        return []
    bad_hosts = [hostfile_line.partition(" ")[0] for hostfile_line in result.bad_hosts]
    good_count = len(result.good_hosts)
    host_list = format_list(bad_hosts, _MAX_LISTED_HOSTS)
    lines = [f"{good_count} of {good_count + len(bad_hosts)} hosts pass. Leave out {host_list}."]
    if result.slurm:
        hostnames = (host.rpartition("@")[2] for host in bad_hosts)
        lines.append(f"  --exclude={shlex.quote(','.join(hostnames))}")
    return lines


def _format_three_digits(value: float) -> str:
    if value >= 99.95:
        return f"{value:.0f}"
    return f"{value:.1f}" if value >= 9.995 else f"{value:.2f}"


def _format_network_summary(result: BenchResult, network: str, links: list[LinkResult], healthy_gbit: float) -> str:
    """Return the throughput, latency and retransmit statistics of the `links` of `network`."""
    working_links = [link for link in links if not link.broken]
    if not working_links:
        if any(link.network == network for link in result.in_use):
            return _IN_USE_SHADE.description
        return "all links are broken"
    is_mostly_cpu_limited = 2 * sum(link.cpu_limited for link in working_links) > len(working_links)
    parts = [
        f"typical {format_throughput(healthy_gbit)}{_CPU_LIMITED_MARK if is_mostly_cpu_limited else ''}",
        f"slowest {format_throughput(min(link.gbit_per_s for link in working_links))}",
    ]
    if result.ring and result.ring.network == network:
        parts.append(f"ring {format_throughput(ring.estimate_ring_gbit(result.ring, result.ring.order))}")
    if concurrent_gbit := [link.gbit_per_s for link in result.all_at_once if link.network == network]:
        parts.append(f"all at once {format_throughput(statistics.median(concurrent_gbit))}")
    if median_rtts := [link.rtt_median_ms for link in working_links if link.rtt_median_ms is not None]:
        max_p99_ms = max(link.rtt_p99_ms or 0 for link in working_links)
        parts.append(f"round trip {statistics.median(median_rtts):.3g} ms (worst p99 {max_p99_ms:.3g} ms)")
    if retransmit_counts := [link.retransmits for link in working_links if link.retransmits is not None]:
        parts.append(f"{sum(retransmit_counts)} retransmits")
    if scanned_count := sum(bool(link.source_ports) for link in links):
        parts.append(f"source ports compared on {format_count(scanned_count, 'link')}")
    return ", ".join(parts)
