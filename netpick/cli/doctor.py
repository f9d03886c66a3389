"""The `netpick doctor` command."""

import argparse
import sys

from netpick import options
from netpick.cli import EXIT_FAILURE, EXIT_SUCCESS, arguments, hosts, report_commands
from netpick.commands.doctor import rendering, reporting, runner
from netpick.errors import NetpickError, create_usage_error
from netpick.model import codec
from netpick.model.doctor_report import DoctorReport
from netpick.output import layout, log


def main(args: argparse.Namespace) -> int:
    """Run the checks, print the report, save the survey if requested, and return the exit code."""
    try:
        if args.passive and (args.min_gbit or args.min_busbw):
            flag, fix = "--min-gbit" if args.min_gbit else "--min-busbw", "Leave out one of them."
            raise create_usage_error(f"{flag} needs a measurement, but --passive sends no test traffic.", fix)
        _parse_min_busbw(args)  # before any login
        report, survey_json = _run_over_ssh(args) if arguments.get_given_ssh_flags(args) else _run_on_this_node(args)
    except (NetpickError, KeyboardInterrupt) as error:
        if args.json:
            print_report(DoctorReport(fault=report_commands.get_failure_diagnosis(error)), as_json=True)
        raise
    if survey_json:
        report_commands.save_if_requested(args, survey_json)
    elif args.save and report.rendezvous_completed:
        log.info(f"{args.save} is written only on node 0, so pass --save there.")
    return EXIT_SUCCESS if report.is_healthy else EXIT_FAILURE


def _parse_min_busbw(args: argparse.Namespace) -> float:
    """Return the value of --min-busbw in GB/s, or 0 if it was not given."""
    if args.min_busbw is None:
        return 0.0
    return options.parse_named_value("--min-busbw", args.min_busbw, options.parse_positive_number)


def _run_on_this_node(args: argparse.Namespace) -> tuple[DoctorReport, bytes]:
    """Run as one of the job's processes and print the report. Return it, and on the leader the encoded survey."""
    job = report_commands.build_job(args)
    report, is_reporter, survey_json = runner.run_doctor(job, args.passive, _parse_min_busbw(args))
    # A scheduler merges the output of all tasks, but a user who starts the command on each node reads each terminal.
    if job.launch.ranks.per_node or is_reporter:
        print_report(report, args.json)
    elif report.fault:
        first_line = report.fault.format_text().partition("\n")[0]
        print(first_line, file=sys.stderr)
    if report.fault and not report.rendezvous_completed:
        layout.print_error(report.fault)
    return report, survey_json


def _run_over_ssh(args: argparse.Namespace) -> tuple[DoctorReport, bytes]:
    """Run on every node of `--hosts` and print node 0's report. Return it, and the encoded survey."""
    report, session = hosts.collect_report(args, DoctorReport, min_nodes=1)
    report = reporting.apply_host_names(report, [host.hostfile_line for host in session.nodes], session.host_failures)
    print_report(report, args.json)
    return report, bytes(session.survey)


def print_report(report: DoctorReport, as_json: bool) -> None:
    """Print `report` to stdout."""
    if as_json:
        print(codec.encode(report, indent=2).decode(), flush=True)
    else:
        console = layout.create_console()
        layout.print_blocks(console, rendering.render_report(report, layout.get_report_width(console)))
