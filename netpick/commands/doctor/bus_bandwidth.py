"""Formats the timing of `doctor`'s all-reduce, and compares it with --min-busbw. Does no I/O."""

from msgspec.structs import replace
from rich.text import Text

from netpick.diagnostics.codes import Code
from netpick.model import Diagnosis
from netpick.model.all_reduce import AllReduceSample, AllReduceTiming
from netpick.model.doctor_report import DoctorReport
from netpick.model.text import format_throughput
from netpick.output import layout

_NOISE_RATIO = 1.15  # two short runs on one network can differ by this factor


def apply_threshold(report: DoctorReport, min_busbw: float) -> DoctorReport:
    """Return `report`, failed unless the run with netpick's variables reached `min_busbw` GB/s. 0 is no threshold."""
    if min_busbw <= report.min_busbw:
        return report
    report = replace(report, min_busbw=min_busbw)
    timing = report.all_reduce_timing
    sample = timing.with_netpick.large if timing and timing.with_netpick else None
    if sample and sample.busbw_gb_per_s >= min_busbw:
        return report
    if sample:
        fault = _diagnose_low_bandwidth(sample, min_busbw)
        conclusion = f"A job can run, but its all-reduce is slower than --min-busbw {min_busbw:g}."
    else:
        reason = timing.skip_reason if timing else "an earlier check failed"
        headline = f"--min-busbw {min_busbw:g} was not checked: {reason}."
        lines = ("Without a timed all-reduce, the threshold fails.", "Remove that cause, and run doctor again.")
        fault = Diagnosis(Code.COLLECTIVE_NOT_MEASURED, headline, lines)
        conclusion = "The nodes reach each other, but their bus bandwidth is not verified."
    if not report.is_healthy:  # the earlier error stays the report's result
        return replace(report, findings=(*report.findings, fault))
    return replace(report, fault=fault, is_healthy=False, conclusion=conclusion)


def _diagnose_low_bandwidth(sample: AllReduceSample, min_busbw: float) -> Diagnosis:
    busbw = sample.busbw_gb_per_s
    headline = (
        f"the all-reduce reached a bus bandwidth of {_format_number(busbw)} GB/s, below --min-busbw {min_busbw:g}."
    )
    lines = (
        f"That is {format_throughput(8 * busbw)} per node, and the threshold is {format_throughput(8 * min_busbw)}. "
        "The slowest link or node limits the whole all-reduce.",
        "Run `netpick bench` on the same nodes to find it.",
    )
    return Diagnosis(Code.COLLECTIVE_TOO_SLOW, headline, lines)


def render_timing(timing: AllReduceTiming | None, width: int) -> Text:
    """Return the table of `timing` and the comparison of its runs, or empty text if nothing was timed."""
    if not timing or not timing.with_netpick:
        return Text()
    rows: list[tuple[str, ...]] = [("", "settings", "size", "latency", "algbw", "busbw")]
    for label, run in (("netpick's", timing.with_netpick), ("the job's own", timing.without_netpick)):
        if run:
            rows += [("", label, *_format_sample(sample)) for sample in (run.small, run.large) if sample]
    title = "All-reduce with one rank per node, in algorithm and bus bandwidth:"
    notes = [layout.render_paragraph(note, width, indent="  ") for note in _format_comparison(timing)]
    return Text("\n").join(
        [layout.render_paragraph(title, width, style="bold"), layout.render_table(rows, width), *notes]
    )


def _format_comparison(timing: AllReduceTiming) -> list[str]:
    """Return the sentences that compare the run with the job's own settings to the run with netpick's."""
    own_run, netpick_run = timing.without_netpick, timing.with_netpick
    if not own_run or not netpick_run:
        return [f"It ran only once, because {timing.skip_reason}."]
    if not own_run.large or not netpick_run.large:
        effect = "hang or fail" if own_run.status == "timed out" else "fail"
        return [
            f"With the job's own settings it {own_run.status}, so without netpick the job would {effect}.",
            *own_run.errors,
        ]
    gain = netpick_run.large.busbw_gb_per_s / own_run.large.busbw_gb_per_s
    if 1 / _NOISE_RATIO < gain < _NOISE_RATIO:
        return ["The bus bandwidth is about the same with and without netpick."]
    return [f"netpick's settings give {gain:.3g} times the bus bandwidth of the job's own."]


def _format_sample(sample: AllReduceSample) -> tuple[str, ...]:
    size_kib = sample.size_bytes / 1024
    return (
        f"{size_kib / 1024:.3g} MiB" if size_kib >= 1024 else f"{size_kib:.0f} KiB",
        f"{_format_number(sample.latency_us / 1000)} ms",
        f"{_format_number(sample.algbw_gb_per_s)} GB/s",
        f"{_format_number(sample.busbw_gb_per_s)} GB/s",
    )


def _format_number(value: float) -> str:
    """Format `value` with three significant digits, and without an exponent from 0.0001 to a million."""
    return f"{float(f'{value:.3g}'):g}"
