"""Prints a bench result on the terminal."""

from rich.console import Console
from rich.text import Text

from netpick.commands.bench.heatmap import (
    HEALTHY_SHADE,
    NO_FINDINGS_MESSAGE,
    SHADES,
    Heatmap,
    Shade,
    build_heatmaps,
    format_headline,
    format_host_summary,
    format_notes,
    list_rare_shades,
)
from netpick.model.reports import BenchResult, LinkResult
from netpick.output import layout
from netpick.selection.rdma.report import build_link_table

_MAX_COLUMNS = 64  # with the row labels, that fills an 80-column terminal
_NUMERIC_CELL_WIDTH = 7
_MIN_LABEL_WIDTH = 6
_MAX_LABEL_WIDTH = 24
_MAX_TABLE_NAME_WIDTH = 16  # a row of the RDMA table has two
_COLUMNS_PER_TICK = 8  # in the header of a map whose cells are too narrow for numbers


def print_report(result: BenchResult, console: Console) -> None:
    """Print the heat maps, the RDMA links, the findings and the hosts that fail."""
    width = layout.get_report_width(console)
    blocks = [layout.render_paragraph(format_headline(result), width)] if result.nodes else []
    heatmaps = build_heatmaps(result, _MAX_COLUMNS)
    for heatmap in heatmaps:
        title = layout.render_paragraph(f"{heatmap.title}: {heatmap.summary}", width, hanging="  ")
        title.stylize("bold", 0, len(heatmap.title))
        blocks.append(Text("\n").join([title, *_render_matrix(heatmap, console.width)]))
    if heatmaps:
        blocks.append(_render_legend(list_rare_shades(heatmaps)))
    short_names = layout.shorten_names(result.nodes, _MAX_TABLE_NAME_WIDTH)
    blocks.append(layout.render_table(build_link_table(short_names, result.rdma), width))
    blocks.append(Text("\n").join(layout.render_paragraph(note, width) for note in format_notes(result)))
    blocks += [layout.render_diagnosis(finding, width) for finding in result.findings]
    if not result.findings and not result.failures:
        blocks.append(Text(NO_FINDINGS_MESSAGE, "green"))
    blocks.append(Text("\n").join(layout.render_line(line, width) for line in format_host_summary(result)))
    layout.print_blocks(console, blocks)


def _render_legend(rare_shades: list[Shade]) -> Text:
    lines = (
        Text("  ").join(Text.assemble((shade.glyph, shade.style), f" {shade.description}") for shade in shades)
        for shades in (SHADES, rare_shades)
        if shades
    )
    return Text("\n").join([Text("Rows send, and columns receive."), *lines])


def _render_matrix(heatmap: Heatmap, width: int) -> list[Text]:
    """Return the lines of `heatmap`. Cells hold numbers if those fit in `width`, and otherwise one or two glyphs.

    The row labels get the remaining width, so that long host names never displace the numbers.
    """
    column_count = len(heatmap.row_ranks)
    rank_width = len(str(max(heatmap.row_ranks)))
    shared_width = width - rank_width - 2  # for the labels and the cells
    cell_sizes = (_NUMERIC_CELL_WIDTH, 2)
    cell_width = next((size for size in cell_sizes if _MIN_LABEL_WIDTH + column_count * size <= shared_width), 1)
    max_label_width = max(_MIN_LABEL_WIDTH, min(_MAX_LABEL_WIDTH, shared_width - column_count * cell_width))
    labels = heatmap.format_row_labels(max_label_width)
    label_width = max(_MIN_LABEL_WIDTH, *map(len, labels))

    lines = [_render_column_header(heatmap, rank_width + label_width + 2, cell_width)]
    for row, (rank, label) in enumerate(zip(heatmap.row_ranks, labels, strict=True)):
        line = Text(f"{rank:>{rank_width}} {label:<{label_width}} ")
        for column in range(column_count):
            if link := heatmap.cells.get((row, column)):
                line.append(_format_cell(heatmap, link, cell_width), heatmap.get_shade(link).style)
            else:
                line.append(" " * cell_width)
        lines.append(line)
    return lines


def _render_column_header(heatmap: Heatmap, margin: int, cell_width: int) -> Text:
    if cell_width == _NUMERIC_CELL_WIDTH:
        corner = heatmap.unit
        ticks = (f"{rank:>{cell_width - 1}} " for rank in heatmap.row_ranks)
    else:
        corner = ""
        # A tick in the last two columns could extend past the end of the line.
        ticks = (f"{rank:<{_COLUMNS_PER_TICK * cell_width}}" for rank in heatmap.row_ranks[:-2:_COLUMNS_PER_TICK])
    return Text(corner.ljust(margin) + "".join(ticks).rstrip(), "dim")


def _format_cell(heatmap: Heatmap, link: LinkResult, cell_width: int) -> str:
    shade = heatmap.get_shade(link)
    if cell_width != _NUMERIC_CELL_WIDTH:
        return shade.glyph * cell_width
    suffix = " " if shade is HEALTHY_SHADE or link.broken or link.other_gbit_per_s else shade.glyph
    return f"{heatmap.format_value(link):>{cell_width - 1}}{suffix}"
