"""Renders a bench result as one self-contained web page, without scripts."""

import bisect
import statistics
from collections.abc import Callable, Iterable, Sequence
from html import escape
from typing import NamedTuple

from netpick.commands.bench.heatmap import (
    NO_FINDINGS_MESSAGE,
    RARE_SHADES,
    SHADES,
    Heatmap,
    Shade,
    build_heatmaps,
    format_headline,
    format_host_summary,
    format_notes,
    list_rare_shades,
)
from netpick.commands.packet_loss import format_loss
from netpick.model import Diagnosis
from netpick.model.device_status import DeviceActivity
from netpick.model.reports import BenchResult, LinkResult
from netpick.model.text import escape_control_characters, format_throughput
from netpick.selection.rdma.report import build_link_table

_MAX_COLUMNS = 128
_MAX_LABEL_LENGTH = 32
_MAX_NUMERIC_COLUMNS = 16  # a larger map is dense: its cells hold glyphs in place of numbers
_COLUMNS_PER_TICK = 8  # in the header of a dense map
_BASE_CSS = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff }
body { max-width: 72em; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.5em; margin: 0 } h2 { font-size: 1.15em; margin: 1.6em 0 0 } p { margin: .3em 0 }
.finding { border-left: 4px solid #c8372d; background: #faf3f1; padding: .4em .9em; margin: .8em 0 }
.finding code, .quiet { color: #5a6572 }
kbd { overflow-wrap: anywhere; user-select: all }
.map { overflow-x: auto; margin-top: .6em }
table { border-spacing: 1px; font-variant-numeric: tabular-nums }
th { font-weight: 400; color: #5a6572; white-space: nowrap } th[scope=row] { text-align: right; padding-right: .6em }
td { min-width: 3.2em; padding: .45em .3em; text-align: center; background: #f6f7f8 }
.dense { font-size: 10px; line-height: 12px } .dense td { min-width: 12px; padding: 0 }
.dense th[colspan] { text-align: left }
.key { display: inline-block; width: 1.4em; text-align: center; margin-left: .9em } .key:first-child { margin: 0 }
input { margin: 1.6em .3em 0 1em }
.details th, .details td { text-align: left; padding: .3em .7em; font-size: 13px; white-space: nowrap }
.details .rising { color: #c8372d; font-weight: 600 }
"""
_ALL_SHADES = (*SHADES, *RARE_SHADES)
_SHADE_CSS = "".join(
    f"body .s{index} {{ background: {shade.background}; color: {shade.foreground} }}\n"
    for index, shade in enumerate(_ALL_SHADES)
)


class _Metric(NamedTuple):
    """A figure by which the cells can be coloured instead of by throughput. A higher one is worse.

    Attributes:
        name: The label of its radio button, and its id.
        unit: The text in the table's corner.
        get_value: Returns a link's figure, or None if it was not measured.
        limits: The highest value of each of the first three shades.
        is_relative: Whether `limits` are multiples of the network's median.
        legend: The description of each of the four shades.
    """

    name: str
    unit: str
    get_value: Callable[[LinkResult], float | None]
    limits: tuple[float, float, float]
    is_relative: bool
    legend: tuple[str, str, str, str]


_METRICS = (
    _Metric(
        "latency",
        "RTT, ms",
        lambda link: link.rtt_median_ms,
        (2, 4, 10),
        True,
        ("up to 2 times the median", "up to 4 times", "up to 10 times", "more"),
    ),
    _Metric(
        "retransmits",
        "segments",
        lambda link: link.retransmits,
        (0, 100, 1000),
        False,
        ("none", "up to 100", "up to 1000", "more. They include those due to the test's own congestion."),
    ),
)
_MODE_NAMES = ("throughput", *(metric.name for metric in _METRICS))
_MODE_CSS = "".join(f"#{name}:not(:checked) ~ .{name} {{ display: none }}\n" for name in _MODE_NAMES)

type _CellFormatter = Callable[[LinkResult], tuple[Shade | None, str]]  # returns a cell's shade and text


def render_html(result: BenchResult) -> str:
    """Return the page for `result`. All text from `result` is escaped, since it may come from a peer or a file."""
    findings = [*result.failures, *result.findings]
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">",
        f"<title>netpick bench</title><style>{_BASE_CSS}{_SHADE_CSS}{_MODE_CSS}</style><h1>netpick bench</h1>",
        _render_line(format_headline(result)),
        _render_note(f"{result.time}, netpick {result.release}") if result.time else "",
        *map(_render_line, format_host_summary(result)),
        *map(_render_note, format_notes(result)),
        *(map(_render_finding, findings) if findings else [_render_line(NO_FINDINGS_MESSAGE)]),
        _render_modes(result),
        _render_rdma_table(result),
        _render_device_table(result),
        "</html>\n",
    ]
    return "\n".join(parts)


def _escape_text(text: str) -> str:
    return escape(escape_control_characters(text))


def _render_line(line: str) -> str:
    """Return `line` as a paragraph. An indented line is a command."""
    if line.startswith(" "):
        return f"<p><kbd>{_escape_text(line.strip())}</kbd></p>"
    return f"<p>{_escape_text(line)}</p>"


def _render_note(note: str) -> str:
    return f'<p class="quiet">{_escape_text(note)}</p>'


def _render_finding(finding: Diagnosis) -> str:
    heading = f"<p><b>{_escape_text(finding.headline)}</b> <code>{_escape_text(finding.code)}</code></p>"
    body = "".join(map(_render_line, finding.lines))
    return f'<div class="finding">{heading}{body}</div>'


def _render_modes(result: BenchResult) -> str:
    """Return the heat maps in each colour mode, behind the radio buttons that show one mode through CSS alone."""
    heatmaps = build_heatmaps(result, _MAX_COLUMNS)
    if not heatmaps:
        return ""
    buttons = (
        f'<input type="radio" name="mode" id="{name}"{"" if index else " checked"}><label for="{name}">{name}</label>'
        for index, name in enumerate(_MODE_NAMES)
    )
    tables = (_render_heatmap(result, each, each.unit, _create_throughput_formatter(each)) for each in heatmaps)
    legend = [(shade, shade.description) for shade in (*SHADES, *list_rare_shades(heatmaps))]
    sections = [_render_mode("throughput", tables, legend), *(_render_metric(result, metric) for metric in _METRICS)]
    return "\n".join(["Colour by", *buttons, *sections])


def _render_metric(result: BenchResult, metric: _Metric) -> str:
    heatmaps = build_heatmaps(result, _MAX_COLUMNS, lambda link: metric.get_value(link) or 0)
    tables = (_render_heatmap(result, each, metric.unit, _create_metric_formatter(each, metric)) for each in heatmaps)
    return _render_mode(metric.name, tables, zip(SHADES, metric.legend, strict=False))


def _render_mode(name: str, tables: Iterable[str], legend: Iterable[tuple[Shade, str]]) -> str:
    keys = (f'<span class="key s{_ALL_SHADES.index(shade)}">{shade.glyph}</span> {text} ' for shade, text in legend)
    note = _render_note("Rows send, and columns receive. Hover over a cell for its measurements.")
    return f'<div class="{name}">{"".join(tables)}{note}<p>{"".join(keys)}</p></div>'


def _create_throughput_formatter(heatmap: Heatmap) -> _CellFormatter:
    return lambda link: (heatmap.get_shade(link), heatmap.format_value(link))


def _create_metric_formatter(heatmap: Heatmap, metric: _Metric) -> _CellFormatter:
    values = [value for link in heatmap.cells.values() if (value := metric.get_value(link)) is not None]
    scale = statistics.median(values) if metric.is_relative and values else 1.0
    limits = [limit * scale for limit in metric.limits]

    def format_cell(link: LinkResult) -> tuple[Shade | None, str]:
        value = metric.get_value(link)
        if link.broken or link.other_gbit_per_s:
            return heatmap.get_shade(link), heatmap.format_value(link)
        return (None, "") if value is None else (SHADES[bisect.bisect_left(limits, value)], f"{value:g}")

    return format_cell


def _render_heatmap(result: BenchResult, heatmap: Heatmap, unit: str, format_cell: _CellFormatter) -> str:
    column_count = len(heatmap.row_ranks)
    is_dense = column_count > _MAX_NUMERIC_COLUMNS
    if is_dense:
        ticks = (f'<th colspan="{_COLUMNS_PER_TICK}">{rank}' for rank in heatmap.row_ranks[::_COLUMNS_PER_TICK])
        rows = ["<tr><th>" + "".join(ticks)]
    else:
        rows = [f"<tr><th>{unit}" + "".join(f"<th>{rank}" for rank in heatmap.row_ranks)]

    def render_cell(link: LinkResult | None) -> str:
        shade, text = format_cell(link) if link else (None, "")
        if not link or not shade:
            return "<td>"
        tooltip = _escape_text(_describe_link(result, link))
        return (
            f'<td class="s{_ALL_SHADES.index(shade)}" title="{tooltip}">{shade.glyph.strip(".") if is_dense else text}'
        )

    labels = heatmap.format_row_labels(_MAX_LABEL_LENGTH)
    for row, (rank, label) in enumerate(zip(heatmap.row_ranks, labels, strict=True)):
        cells = "".join(render_cell(heatmap.cells.get((row, column))) for column in range(column_count))
        rows.append(f'<tr><th scope="row">{escape(label)} &middot; {rank}{cells}')
    table = f'<table class="{"dense" if is_dense else ""}">' + "\n".join(rows) + "</table>"
    return f'<h2>{escape(heatmap.title)}</h2>{_render_note(heatmap.summary)}<div class="map">{table}</div>'


def _describe_link(result: BenchResult, link: LinkResult) -> str:
    """Return all measurements of `link`, for its tooltip."""
    details = [link.broken or format_throughput(link.gbit_per_s)]
    if link.other_gbit_per_s:
        details = [f"not measured, {format_throughput(link.other_gbit_per_s)} of other traffic"]
    if link.baseline_gbit_per_s is not None:
        details.append(f"baseline {format_throughput(link.baseline_gbit_per_s)}")
    if link.rtt_median_ms is not None:
        details.append(f"round trip {link.rtt_median_ms} ms, p99 {link.rtt_p99_ms} ms")
    if link.retransmits is not None:
        details.append(f"{link.retransmits} retransmits")
    if link.loss is not None:
        details.append(f"{format_loss(link.loss)} packet loss")
    if path := link.degraded_path:
        details.append(f"{format_throughput(path.gbit_per_s)} from source port {path.source_port}")
    return f"{result.nodes[link.src]} -> {result.nodes[link.dst]}: {', '.join(details)}"


def _render_device_table(result: BenchResult) -> str:
    """Return the addresses, settings and counters of each device, which a network ticket needs."""
    if not result.devices:
        return ""
    header = ("host", "device", "addresses", "MAC", "MTU", "link speed", "driver", "errors", "drops")
    rows = ["".join(f"<th>{title}" for title in header)]
    rows += [_render_device_row(result.nodes, activity) for activity in result.devices]
    table = '<table class="details">' + "\n".join(f"<tr>{row}" for row in rows) + "</table>"
    note = _render_note("Counters are totals since they were reset, with their increase during this run.")
    return f'<h2>Interfaces</h2>{note}<div class="map">{table}</div>'


def _render_device_row(node_names: Sequence[str], activity: DeviceActivity) -> str:
    status = activity.status
    speed = format_throughput(status.mbit / 1000) if status.mbit else "unknown"
    columns = (
        [node_names[activity.rank]],
        [status.name],
        status.addresses,
        [status.mac],
        [str(status.mtu or "")],
        [speed if status.is_up else "down"],
        [status.driver],
        _format_counters(status.errors, activity.new_errors),
        _format_counters(status.drops, activity.new_drops),
    )
    cells = ["<br>".join(map(_escape_text, lines)) for lines in columns]
    if activity.new_errors:
        cells[-2] = f'<span class="rising">{cells[-2]}</span>'
    return "".join(f"<td>{cell}" for cell in cells)


def _format_counters(totals: dict[str, int], increases: dict[str, int]) -> list[str]:
    lines = [f"{name} {count} (+{increases.get(name, 0)})" for name, count in totals.items() if count]
    return lines or ["0" if totals else "not readable"]


def _render_rdma_table(result: BenchResult) -> str:
    if not result.rdma:
        return ""
    header, *link_rows = build_link_table(result.nodes, result.rdma)
    rows = ["".join(f"<th>{_escape_text(cell)}" for cell in header)]
    rows += ["".join(f"<td>{_escape_text(cell)}" for cell in row) for row in link_rows]
    return "<h2>RDMA</h2><table>" + "\n".join(f"<tr>{row}" for row in rows) + "</table>"
