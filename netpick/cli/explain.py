"""`netpick explain`: prints the report from a saved file, or the catalog entry of a diagnosis code."""

import argparse
import difflib
import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from netpick.cli import EXIT_FAILURE, EXIT_SUCCESS, bench, doctor
from netpick.commands.bench import baseline, html_report
from netpick.commands.doctor import reporting
from netpick.errors import create_usage_error
from netpick.model.reports import BenchResult
from netpick.output import layout, saving

_CODE_SYNTAX = re.compile(r"[a-z]+(-[a-z]+)+")
_CATALOG_ROW = re.compile(r"^\| `([a-z-]+)` \| (.+) \| (.+) \| (.+) \|$", re.MULTILINE)


class CatalogEntry(NamedTuple):
    """One row of the table in diagnoses.md."""

    name: str
    kind: str
    cause: str
    fix: str


def load_catalog() -> dict[str, CatalogEntry]:
    """Return the entries of the documentation page diagnoses.md, by code."""
    page = Path(__file__).parents[1].joinpath("output", "diagnoses.md").read_text(encoding="utf-8")
    return {name: CatalogEntry(name, *columns) for name, *columns in _CATALOG_ROW.findall(page)}


def main(args: argparse.Namespace) -> int:
    """Explain `args.file`. Return EXIT_FAILURE if it holds the probe results of an unhealthy cluster.

    With `args.new_file`, compare that bench result with `args.file`, and return EXIT_FAILURE on a regression.
    """
    entry = None if args.new_file else _find_catalog_entry(args.file)
    subject: CatalogEntry | saving.SurveyFile | BenchResult
    if args.new_file:
        earlier = baseline.load_result(args.file)
        subject = baseline.apply_baseline(baseline.load_result(args.new_file), earlier)
    else:
        subject = entry or saving.load_file(args.file)
    if isinstance(subject, BenchResult):
        bench.print_result(subject, args.json)
        if args.html:
            saving.write_file(args.html, html_report.render_html(subject).encode(errors="replace"))
        return EXIT_FAILURE if args.new_file and (subject.regression or subject.stopped) else EXIT_SUCCESS
    if args.html:
        actual_kind = "diagnosis code" if entry else "survey"
        raise create_usage_error(f"--html requires a bench result, but {args.file} is a {actual_kind}.")
    if isinstance(subject, CatalogEntry):
        _print_catalog_entry(subject, args.json)
        return EXIT_SUCCESS
    report = reporting.build_report(subject.results, subject.checks)
    doctor.print_report(report, args.json)
    return EXIT_SUCCESS if report.is_healthy else EXIT_FAILURE


def _find_catalog_entry(argument: str) -> CatalogEntry | None:
    """Return the entry for the code in `argument`, or None if it is a path. The printed form, [code], is accepted."""
    if os.path.isfile(argument):
        return None
    name = argument.strip().strip("[]`").strip().lower().replace("_", "-")
    catalog = load_catalog()
    if name in catalog:
        return catalog[name]
    if _CODE_SYNTAX.fullmatch(name) and not os.path.exists(argument):
        suggestions = [f"Did you mean {match}?" for match in difflib.get_close_matches(name, catalog, n=1)]
        raise create_usage_error(f"{argument} is neither a diagnosis code nor a file.", *suggestions)
    return None


def _print_catalog_entry(entry: CatalogEntry, as_json: bool) -> None:
    if as_json:
        print(json.dumps({"code": entry.name, "kind": entry.kind, "cause": entry.cause, "cure": entry.fix}, indent=2))
        return
    console = layout.create_console()
    width = layout.get_report_width(console)
    blocks = [
        layout.render_section(f"{entry.name} (a {entry.kind})", [entry.cause], width, hanging=""),
        layout.render_section("What to do", [entry.fix], width, hanging=""),
    ]
    layout.print_blocks(console, blocks)
