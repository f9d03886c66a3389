"""The `netpick bench` command."""

import argparse
import time
from collections.abc import Sequence
from dataclasses import replace

from netpick.cli import EXIT_FAILURE, EXIT_SUCCESS, arguments, hosts, report_commands
from netpick.commands.bench import baseline, heatmap, html_report, runner, terminal_report, threshold
from netpick.commands.bench.measurement import ProgressCallback
from netpick.commands.bench.workload import parse_workload
from netpick.errors import NetpickError, UsageError
from netpick.job.joining import Job
from netpick.launch import master_lookup
from netpick.model import Diagnosis, codec
from netpick.model.reports import BenchResult
from netpick.output import layout, log, saving

_PROGRESS_INTERVAL_S = 5.0
_SIGNAL_EXIT_BASE = 128  # a shell's exit code for a signal is this plus the signal's number


def main(args: argparse.Namespace) -> int:
    """Measure the links, print the result, write the requested files, and return the exit code."""
    job: Job | None = None  # stays None with --hosts, where this process is not one of the nodes
    is_reporter = True  # whether this process prints the result and writes the files
    host_failures: Sequence[Diagnosis] = ()
    try:
        workload = parse_workload(
            args.duration, args.streams, args.peers, args.all_pairs, args.all_at_once, args.min_gbit
        )
        if not arguments.get_given_ssh_flags(args):
            job = report_commands.build_job(args)
            is_reporter = master_lookup.is_leader_node(job.launch)
        if is_reporter:
            for path in filter(None, (args.good_hosts, args.save, args.html)):
                saving.check_writable(path)
            if args.prometheus:
                from netpick.commands.bench import prometheus  # its library takes 50 ms to import

                prometheus.check_writable(args.prometheus)
        if job:
            relayed_baseline = getattr(args, "baseline_json", None)
            baseline_source = codec.decode(BenchResult, relayed_baseline) if relayed_baseline else args.baseline
            result, is_reporter = runner.run_bench(job, workload, _create_progress_logger(), baseline_source)
        else:
            result, host_failures = _run_over_ssh(args)
    except (NetpickError, KeyboardInterrupt) as error:
        _report_failed_run(args, error, job, is_reporter)
        raise

    if getattr(args, "relayed", False):  # the --hosts client reports, since only it knows which hosts are down
        print(_encode_result(result).decode())
    elif is_reporter:
        print_result(result, args.json)
        _write_output_files(result, args)
    else:
        _print_failures(result)
    if result.interrupted:
        return _SIGNAL_EXIT_BASE + int(args.stop_signal)
    return EXIT_FAILURE if result.failures or host_failures else EXIT_SUCCESS


def _run_over_ssh(args: argparse.Namespace) -> tuple[BenchResult, Sequence[Diagnosis]]:
    """Run on every node of `--hosts`. Return node 0's result, and the diagnoses of the hosts that are down."""
    if args.baseline is not None:  # node 0 needs it, to retest a link before it reports a regression
        args.baseline_json = codec.encode(replace(baseline.load_result(args.baseline), devices=())).decode()
    result, session = hosts.collect_report(args, BenchResult, min_nodes=2)
    if result.stopped and result.stopped.code.startswith("usage-"):
        raise UsageError(result.stopped)
    result = replace(result, slurm="SLURM_JOB_ID" in args.environ)
    hostfile_lines = [host.hostfile_line for host in session.nodes]
    return threshold.apply_host_names(result, hostfile_lines, session.host_failures), session.host_failures


def _report_failed_run(args: argparse.Namespace, error: BaseException, job: Job | None, is_reporter: bool) -> None:
    """Print and write an empty result for a run that ended with `error`, so that scripts still get their output."""
    diagnosis = report_commands.get_failure_diagnosis(error)
    result = runner.add_metadata(BenchResult((), stopped=diagnosis, bad_hosts=() if job else diagnosis.nodes))
    if args.json and (is_reporter or (job and job.launch.ranks.per_node)):
        print(_encode_result(result).decode(), end="")
    if is_reporter and not isinstance(error, UsageError):  # so that no host list from an earlier run remains
        _write_output_files(result, args)


def print_result(result: BenchResult, as_json: bool) -> None:
    """Print `result` to stdout, and the reason for its failure, if any, to stderr."""
    if as_json:
        print(_encode_result(result).decode(), end="", flush=True)
        for line in heatmap.format_host_summary(result):
            log.info(line.strip())
    else:
        terminal_report.print_report(result, layout.create_console())
    _print_failures(result)


def _print_failures(result: BenchResult) -> None:
    for failure in result.failures:
        layout.print_error(failure)


def _write_output_files(result: BenchResult, args: argparse.Namespace) -> None:
    """Write the files of --good-hosts, --html, --prometheus and --save."""
    if args.good_hosts:
        saving.write_file(args.good_hosts, "".join(f"{host}\n" for host in result.good_hosts).encode(errors="replace"))
    if args.html:
        saving.write_file(args.html, html_report.render_html(result).encode(errors="replace"))
    if args.prometheus:
        from netpick.commands.bench import prometheus

        prometheus.write_metrics(args.prometheus, result)
    report_commands.save_if_requested(args, _encode_result(result))


def _encode_result(result: BenchResult) -> bytes:
    return codec.encode(result, indent=1) + b"\n"


def _create_progress_logger() -> ProgressCallback:
    """Return a callback that logs a line every _PROGRESS_INTERVAL_S, and after the last round.

    Unlike a progress bar, lines look the same on a terminal, through --hosts and in a scheduler's log.
    """
    next_log_time = 0.0

    def log_progress(completed_rounds: int, total_rounds: int) -> None:
        nonlocal next_log_time
        if time.monotonic() >= next_log_time or completed_rounds == total_rounds:
            next_log_time = time.monotonic() + _PROGRESS_INTERVAL_S
            log.info(f"measured {completed_rounds} of {total_rounds} rounds")

    return log_progress
