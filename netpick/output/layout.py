"""Text layout for the reports of `doctor`, `bench` and `explain`: word wrapping, and colour on a terminal."""

import itertools
import re
import sys
import textwrap
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.text import Text

from netpick.model import Diagnosis
from netpick.model.text import escape_control_characters

MAX_WIDTH = 80
_MIN_WIDTH = 20
_COLUMN_GAP = "  "
_ELLIPSIS = ".."
_SPACE_BEFORE_UNIT = re.compile(r" (?=[MG]bit/s|ms\b)")
_NON_BREAKING_SPACE = "\0"  # a placeholder, which cannot occur in text after escape_control_characters()


def create_console(stderr: bool = False) -> Console:
    """Return a console that prints text literally, without rich's markup, highlighting or emoji."""
    return Console(stderr=stderr, highlight=False, markup=False, emoji=False)


def get_report_width(console: Console) -> int:
    """Return the column at which to wrap. It is constant for a file or a pipe, so that reports can be compared."""
    return max(_MIN_WIDTH, min(MAX_WIDTH, console.width)) if console.is_terminal else MAX_WIDTH


def print_blocks(console: Console, blocks: Iterable[Text]) -> None:
    """Print the non-empty `blocks`, separated by blank lines."""
    if text := Text("\n\n").join(block for block in blocks if block):
        console.print(text, soft_wrap=True)


def print_error(diagnosis: Diagnosis) -> None:
    """Print `diagnosis` to stderr. It is wrapped only on a terminal, so that in a log it matches all other errors."""
    if sys.stderr.isatty():
        console = create_console(stderr=True)
        print_blocks(console, [render_diagnosis(diagnosis, get_report_width(console), "netpick: ", "red")])
    else:
        print(diagnosis.format_text(), file=sys.stderr)


def render_paragraph(text: str, width: int, indent: str = "", hanging: str = "", style: str = "") -> Text:
    """Wrap `text` at `width`. Every line starts with `indent`, and all but the first also with `hanging`."""
    return Text("\n".join(_wrap_text(text, width, indent, indent + hanging)), style)


def render_section(title: str, lines: Iterable[str], width: int, hanging: str = "  ") -> Text:
    """Return `title` above the indented `lines`, or empty text if there are no `lines`."""
    body = [render_paragraph(line, width, indent="  ", hanging=hanging) for line in lines]
    return Text("\n").join([Text(title, "bold"), *body]) if body else Text()


def render_line(line: str, width: int, indent: str = "") -> Text:
    """Wrap `line` unless it starts with a space. That marks a command, which must stay intact to be copied."""
    if line.startswith(" "):
        return Text(f"{indent}{escape_control_characters(line)}", "cyan")
    return render_paragraph(line, width, indent)


def render_diagnosis(diagnosis: Diagnosis, width: int, prefix: str = "", color: str = "yellow") -> Text:
    """Return `prefix`, the headline and the code of `diagnosis` in `color`, above its indented lines."""
    heading_text = f"{prefix}{diagnosis.headline} [{diagnosis.code}]"
    heading = render_paragraph(heading_text, width, hanging="  ", style=f"bold {color}")
    return Text("\n").join([heading, *(render_line(line, width, indent="  ") for line in diagnosis.lines)])


def render_table(rows: Sequence[Sequence[str]], width: int, row_styles: Sequence[str] = ()) -> Text:
    """Return `rows` in aligned columns, of which only the last one wraps.

    Args:
        rows: The header, followed by the data rows. Without any, the result is empty.
        width: The maximum line length. If it leaves too little for the last column, that goes below its row.
        row_styles: One style for each data row, or none at all.
    """
    if not rows:
        return Text()
    escaped_rows = [[escape_control_characters(cell) for cell in row] for row in rows]
    *leading_widths, last_width = (max(map(len, column)) for column in zip(*escaped_rows, strict=True))
    last_column_start = sum(leading_widths) + len(_COLUMN_GAP) * len(leading_widths)
    word_lengths = (len(word) for row in escaped_rows for word in row[-1].split())
    last_column_fits = last_column_start + max([min(last_width, _MIN_WIDTH), *word_lengths]) <= width
    styles = ["bold", *(row_styles or [""] * (len(rows) - 1))]

    rendered_rows = []
    for (*leading_cells, last_cell), style in zip(escaped_rows, styles, strict=True):
        prefix = "".join(
            cell.ljust(cell_width) + _COLUMN_GAP for cell, cell_width in zip(leading_cells, leading_widths, strict=True)
        )
        if last_column_fits:
            lines = _wrap_text(last_cell, width, prefix, " " * last_column_start) or [prefix.rstrip()]
        else:
            lines = [prefix.rstrip(), *_wrap_text(last_cell, width, 2 * _COLUMN_GAP, 2 * _COLUMN_GAP)]
        rendered_rows.append(Text("\n".join(lines), style))
    return Text("\n").join(rendered_rows)


def shorten_names(names: Sequence[str], max_length: int) -> list[str]:
    """Return `names` cut to `max_length`. They keep the part in which they differ, and ".." marks what is removed."""
    if max(map(len, names), default=0) <= max_length:
        return list(names)
    # Host names mostly differ at the end. Where they share a long suffix, they differ just before it.
    columns_from_end = zip(*(name[::-1] for name in names), strict=False)
    suffix_length = len(list(itertools.takewhile(lambda column: len(set(column)) == 1, columns_from_end)))
    if len(set(names)) > 1 and suffix_length > len(_ELLIPSIS) and not names[0][-suffix_length:].isdigit():
        names = [name[:-suffix_length] + _ELLIPSIS for name in names]
    kept_length = max(1, max_length - len(_ELLIPSIS))
    tails = [name if len(name) <= max_length else _ELLIPSIS + name[-kept_length:] for name in names]
    heads = [name if len(name) <= max_length else name[:kept_length] + _ELLIPSIS for name in names]
    return max(tails, heads, key=lambda shortened: len(set(shortened)))


def _wrap_text(text: str, width: int, initial_indent: str, subsequent_indent: str) -> list[str]:
    """Wrap `text` without splitting a name, an address or a code, or separating a number from its unit."""
    lines = textwrap.wrap(
        _SPACE_BEFORE_UNIT.sub(_NON_BREAKING_SPACE, escape_control_characters(text)),
        width,
        initial_indent=initial_indent,
        subsequent_indent=subsequent_indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [line.replace(_NON_BREAKING_SPACE, " ") for line in lines]
