"""Formats a `DoctorReport` for the terminal."""

from rich.text import Text

from netpick.backends import nccl
from netpick.commands.doctor import bus_bandwidth
from netpick.commands.doctor.running_job import tables
from netpick.commands.doctor.running_job.assessment import has_rdma_traffic
from netpick.model import NetworkInfo
from netpick.model.doctor_report import DoctorReport
from netpick.model.text import format_count, format_list, format_throughput
from netpick.output import layout
from netpick.selection.rdma.report import build_adapter_table

# Values of `launcher`, in JSON and in saved surveys, that are not the name of a launcher.
_LAUNCHER_LABELS = {"nothing": "none", "explicit options": "none (explicit options)"}


def render_report(report: DoctorReport, width: int) -> list[Text]:
    """Return the blocks of `report`, wrapped at `width` columns. A block that does not apply is empty."""
    warnings = [layout.render_diagnosis(finding, width, "warning: ") for finding in report.findings]
    not_checked = layout.render_section("Not checked:", report.not_checked, width)
    if not report.rendezvous_completed:  # `report.fault` is then the command's error, and goes to stderr
        return [*_render_running_job(report, width), *warnings, not_checked]
    return [
        _render_header(report, width),
        *_render_running_job(report, width),
        _render_network_table(report, width),
        layout.render_table(build_adapter_table(report.adapters), width),
        layout.render_section("Without netpick:", report.backend_defaults, width),
        _render_edits(report, width),
        bus_bandwidth.render_timing(report.all_reduce_timing, width),
        *warnings,
        layout.render_diagnosis(report.fault, width, "error: ", "red") if report.fault else Text(),
        not_checked,
        layout.render_paragraph(report.conclusion, width, style=_get_conclusion_style(report)),
    ]


def _render_header(report: DoctorReport, width: int) -> Text:
    lines = [f"{format_count(len(report.nodes), 'node')}: {format_list(report.nodes)}."]
    if not report.is_passive:
        lines.append(f"Launcher: {_LAUNCHER_LABELS.get(report.launcher, report.launcher)}. Backend: {report.backend}.")
    return Text("\n").join(layout.render_paragraph(line, width) for line in lines)


def _render_running_job(report: DoctorReport, width: int) -> list[Text]:
    """Return the notes and tables on the running job. Without --passive they are left out if nothing was observed."""
    job, observation = report.job, report.observation
    if not job or not observation or not (report.is_passive or observation.traffic or has_rdma_traffic(observation)):
        return []
    title = f"{'The running job' if observation.traffic else 'Traffic'}, observed for {observation.interval_s:g} s:"
    blocks = [layout.render_section(title, job.notes, width, hanging="")]
    for rows, omitted_count in (tables.build_traffic_table(observation), tables.build_rdma_table(observation)):
        table = layout.render_table([("", *row) for row in rows], width)
        if omitted_count:
            table += Text("\n") + layout.render_paragraph(f"And {omitted_count} more: see --json.", width, indent="  ")
        blocks.append(table)
    return blocks


def _render_network_table(report: DoctorReport, width: int) -> Text:
    if not report.networks:
        return Text()
    header = ("", "network", "address", "throughput", "status")
    row_styles = ["green" if network.chosen else "" for network in report.networks]
    return layout.render_table([header, *map(_format_network_row, report.networks)], width, row_styles)


def _format_network_row(network: NetworkInfo) -> tuple[str, ...]:
    throughput = format_throughput(network.gbit_per_s) if network.gbit_per_s else "-"
    return "*" if network.chosen else "", network.interface, network.address, throughput, network.reason


def _render_edits(report: DoctorReport, width: int) -> Text:
    """Return node 0's edits, each with its old value and its reason, followed by the notes on them."""
    if report.fault or report.is_passive:
        return Text()
    lines = [Text("With netpick, on node 0:", "bold")]
    for edit in report.edits:
        old_value = "" if edit.old is None else f" (was {edit.old or 'empty'})"
        lines.append(layout.render_paragraph(f"{edit.name}={edit.new}{old_value}", width, indent="  ", hanging="    "))
        lines.append(layout.render_paragraph(edit.reason, width, indent="    ", style="dim"))
    lines += [layout.render_paragraph(note, width, indent="  ", hanging="  ") for note in _format_edit_notes(report)]
    return Text("\n").join(line for line in lines if line)


def _format_edit_notes(report: DoctorReport) -> list[str]:
    """Return the user's variables that stay unchanged, and notes on NCCL's syntax and the stream count."""
    edited_names = {edit.name for edit in report.edits}
    notes = [
        f"{name}={value} (your setting, unchanged)"
        for name, value in report.variables.items()
        if name not in edited_names
    ]
    if not edited_names:
        notes.append("Nothing would be changed.")
    if report.variables.get(nccl.IFNAME_VARIABLE, "").startswith("="):
        notes.append("(The == is intentional: a leading = makes NCCL match names exactly.)")
    if report.stream_gain:
        notes.append(f"That is {report.streams} streams, with {report.stream_gain:g} times the throughput of one.")
    elif report.streams > 1:
        notes.append(f"That is {report.streams} streams.")
    if gain := report.auto_streams_gain:
        notes.append(f'With streams="auto" (--streams auto), Gloo would be {gain:g} times as fast.')
    return notes


def _get_conclusion_style(report: DoctorReport) -> str:
    if not report.is_healthy:
        return "red"
    return "yellow" if report.findings else "green"
