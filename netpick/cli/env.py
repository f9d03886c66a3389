"""`netpick env`: selects the network, and prints the environment changes for a shell or an env file."""

import argparse

from netpick.cli import EXIT_SUCCESS, job_options, shell_formats
from netpick.errors import create_usage_error
from netpick.job import applied_state
from netpick.job.applied_state import AppliedState
from netpick.variables import APPLIED_STATE_VARIABLE, LAUNCH_VARIABLES

_SELF_CONTAINED_FORMATS = ("docker", "json")  # their consumers do not inherit this process's environment


def main(args: argparse.Namespace) -> int:
    changes = _compute_undo_changes(args) if args.unset else _compute_job_changes(args)
    print(shell_formats.format_changes(args.format, changes))
    return EXIT_SUCCESS


def _compute_undo_changes(args: argparse.Namespace) -> dict[str, str | None]:
    """Return the changes that restore the environment from before an earlier `netpick env`."""
    if args.format == "docker":
        raise create_usage_error(
            "--unset cannot be used with --format docker: an env file cannot unset a variable.",
            "Start the container without the file instead.",
        )
    return {**applied_state.compute_changes(args.environ, AppliedState()), APPLIED_STATE_VARIABLE: None}


def _compute_job_changes(args: argparse.Namespace) -> dict[str, str | None]:
    """Join the rendezvous, and return the changes that configure this node for the job."""
    _, state = job_options.prepare_job(args, job_options.read_options(args))
    if not state:
        return {}
    changes: dict[str, str | None] = {}
    if args.format in _SELF_CONTAINED_FORMATS:  # include the variables that keep their values
        changes = {name: args.environ[name] for name in sorted(LAUNCH_VARIABLES & args.environ.keys())}
        changes |= state.node_config.kept_variables
    # A shell outlives its job, so the exported state must omit whatever would let a later job skip its rendezvous.
    exported_state = AppliedState(state.variables, state.replaced, job_id=state.job_id)
    return changes | applied_state.compute_changes(args.environ, exported_state)
