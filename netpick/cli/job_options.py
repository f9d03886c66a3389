"""Converts the flags that the subcommands share into Options and the job's command."""

import argparse
from collections.abc import Sequence

from msgspec.structs import replace

from netpick import options
from netpick.commands import wrap
from netpick.errors import NetpickError, create_usage_error
from netpick.job.applied_state import AppliedState
from netpick.options import Options
from netpick.output import saving

_SELECTION_OPTIONS = ("interfaces", "timeout", "backend", "override", "streams", "min_gbit")
_ALL_OPTIONS = ("master", "nnodes", "node_rank", "save", *_SELECTION_OPTIONS)
_LAUNCH_OPTIONS = ("master", "nnodes", "node_rank", "rank", "world_size", "timeout")
# Long enough to type the command on the other nodes. A job's 30 minutes would look like a hang.
_INTERACTIVE_TIMEOUT_S = "120"


def read_options(args: argparse.Namespace, command: Sequence[str] = ()) -> Options:
    """Return the options from the flags and the NETPICK_* variables. `command` is the argv that `run` will start.

    With NETPICK=0 or NETPICK=watch, `run` and `env` read only the options that describe the launch, so that an invalid
    value of an unused option cannot stop the job.
    """
    if args.subcommand not in ("run", "env") or options.read_mode(args.environ) == "on":
        return _read_all_options(args, command)
    variable_names = {f"NETPICK_{name.upper()}" for name in _LAUNCH_OPTIONS}
    environ = {name: value for name, value in args.environ.items() if name in variable_names}
    flags = {name: getattr(args, name, None) for name in _LAUNCH_OPTIONS}
    return _apply_network_only(args, options.parse_options(environ, **flags))


def _apply_network_only(args: argparse.Namespace, job_options: Options) -> Options:
    """With --network-only the command alone describes the job, whatever site-wide NETPICK_* variables say."""
    if not getattr(args, "network_only", False):
        return job_options
    return replace(job_options, network_only=True, master=None, nnodes=None, node_rank=None, rank=None, world_size=None)


def _read_all_options(args: argparse.Namespace, command: Sequence[str]) -> Options:
    """Return all options, in any mode. On node 0, also check that the path of --save is writable."""
    flags = {name: getattr(args, name, None) for name in _ALL_OPTIONS}
    if args.subcommand == "bench":
        del flags["streams"]  # bench's --streams configures the measurement, and has its own limit
    job_options = _apply_network_only(args, options.parse_options(args.environ, **flags))
    if flags["save"] and job_options.save:
        try:
            saving.check_writable(job_options.save)
        except NetpickError:
            if wrap.is_leader_node(args.environ, job_options, command):
                raise
    return job_options


def get_job_command(args: argparse.Namespace) -> list[str]:
    """Return the argv that `run` must start, without the leading `--`. Raises UsageError if it is empty."""
    argv: list[str] = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not argv:
        raise create_usage_error(
            "run needs a command.", "For example: netpick run -- torchrun --nproc-per-node 8 train.py"
        )
    return argv


def get_timeout_flag(args: argparse.Namespace, is_interactive: bool) -> str | None:
    """Return the --timeout for doctor and bench: the user's value, or else a short default if `is_interactive`."""
    user_timeout: str | None = args.timeout or args.environ.get("NETPICK_TIMEOUT", "").strip()
    return user_timeout or (_INTERACTIVE_TIMEOUT_S if is_interactive else None)


def prepare_job(
    args: argparse.Namespace, job_options: Options, command: Sequence[str] = ()
) -> tuple[Sequence[str], AppliedState | None]:
    """Select the network for `run` or `env`. Return the final `command`, and the state to apply, if there is any."""
    flag_variables = {
        f"NETPICK_{name.upper()}": ",".join(value) if isinstance(value, list) else str(value)
        for name in _SELECTION_OPTIONS
        if (value := getattr(args, name, None))
    }
    return wrap.prepare_command(
        args.environ,
        job_options,
        command,
        flag_variables=flag_variables,
        read_watch_options=lambda: _read_all_options(args, command),
    )
