"""What `doctor` and `bench` share: building their job, and reporting and saving its outcome."""

import argparse
import sys

from netpick.cli.job_options import get_timeout_flag, read_options
from netpick.diagnostics.codes import Code
from netpick.errors import diagnose_exception
from netpick.job.joining import Job, create_diagnostic_job
from netpick.model import Diagnosis
from netpick.output import saving


def build_job(args: argparse.Namespace) -> Job:
    """Return the job that `args` describes. Also sets `args.timeout` to its default for an interactive terminal."""
    args.timeout = get_timeout_flag(args, is_interactive=sys.stderr.isatty())
    return create_diagnostic_job(args.environ, read_options(args))


def get_failure_diagnosis(error: BaseException) -> Diagnosis:
    """Return the diagnosis for the report of a command that ended with `error`, which may be an interrupt."""
    return diagnose_exception(error) or Diagnosis(Code.RENDEZVOUS_RANK_LOST, "the command was interrupted.")


def save_if_requested(args: argparse.Namespace, data: bytes) -> None:
    """Write `data` to the path of --save, or else of NETPICK_SAVE. For the variable, a failure is only a warning."""
    if args.save:
        saving.write_file(args.save, data)
    elif path := read_options(args).save:
        saving.write_file_or_warn(path, data)
