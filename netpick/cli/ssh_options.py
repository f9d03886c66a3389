"""Validates the flags of --hosts at the terminal, so that a mistake is reported once and before any login."""

import argparse
import contextlib
import os
import shlex
import shutil
import sys

from netpick import options
from netpick.cli import arguments
from netpick.cli.job_options import get_job_command, read_options
from netpick.diagnostics.codes import Code
from netpick.errors import create_error, create_usage_error
from netpick.job import applied_state
from netpick.launch.command import Command, parse_command
from netpick.model import Diagnosis
from netpick.model.text import format_list
from netpick.output import saving
from netpick.remote import forwarding, hostlist
from netpick.remote.forwarding import ForwardedVariables
from netpick.remote.hostlist import SshHost
from netpick.remote.login import LoginConfig
from netpick.variables import Forwarding, find_variable

_JOB_SHUTDOWN_TIMEOUT_S = 30  # torchrun's default for its workers
_REPORT_SHUTDOWN_TIMEOUT_S = 5  # doctor and bench have no checkpoint to save
_MAX_SHUTDOWN_TIMEOUT_S = 86400


def read_hosts(args: argparse.Namespace) -> list[SshHost]:
    """Return the hosts from --hosts or --hostfile, and check that the other flags agree with them.

    Also removes from `args.environ` the variables that an earlier `netpick env` set, or that --hosts sets per node.
    """
    if args.hosts and args.hostfile:
        raise create_usage_error("pass --hosts or --hostfile, but not both.")
    if not args.hosts and not args.hostfile:
        given_flags = format_list(arguments.get_given_ssh_flags(args))
        raise create_usage_error(f"{given_flags} can only be used with --hosts or --hostfile.")
    hosts = hostlist.parse_host_flags(args.hosts) if args.hosts else hostlist.read_hostfiles(args.hostfile)
    if args.save:
        saving.check_writable(args.save)

    user_environ = applied_state.get_user_environment(args.environ, network_only=False)
    args.environ = {
        name: value
        for name, value in user_environ.items()
        # NETPICK_SAVE is not forwarded either, but the terminal itself writes that file.
        if name == "NETPICK_SAVE" or find_variable(name).forwarding is not Forwarding.REPLACED
    }
    job_options = read_options(args)
    if job_options.node_rank is not None:
        raise create_usage_error("--node-rank cannot be used with --hosts: the order of the hosts sets the node ranks.")
    if job_options.nnodes not in (None, len(hosts)):
        raise create_usage_error(
            f"--nnodes is {job_options.nnodes}, but {len(hosts)} hosts are listed.", "Omit --nnodes."
        )
    return hosts


def check_job_command(args: argparse.Namespace) -> None:
    """Raise UsageError if `run` has no command, or if it starts with a stray argument, as in `--hosts a b -- CMD`."""
    get_job_command(args)
    first_argument = args.command[0]
    if first_argument == "--" or "--" not in args.command:
        return
    if not (shutil.which(first_argument) or "/" in first_argument or "=" in first_argument):
        raise create_usage_error(
            f"{first_argument!r:.60} comes before the --, where only flags are allowed.", arguments.LIST_SYNTAX_HINT
        )


def parse_remote_command(args: argparse.Namespace, forwarded: ForwardedVariables) -> Command:
    """Parse the job's command as the nodes will see it, with the PET_* variables in `forwarded`."""
    return parse_command(get_job_command(args), forwarded.defaults | forwarded.overrides)


def create_log_directory(args: argparse.Namespace) -> str | None:
    """Create the directory of --log-dir, and return its path. Returns None without that flag."""
    if not args.log_dir:
        return None
    directory: str = os.path.expanduser(args.log_dir)
    with contextlib.suppress(OSError):  # the check below reports it
        os.makedirs(directory, exist_ok=True)
    if not (os.path.isdir(directory) and os.access(directory, os.W_OK)):
        raise create_error(Diagnosis(Code.USAGE_FILE, f"--log-dir {directory} is not a writable directory."))
    return directory


def build_login_config(args: argparse.Namespace) -> LoginConfig:
    """Return the login settings from --ssh, --python, --workdir, --env and --shutdown-timeout."""
    python = args.python or sys.executable
    same_python = os.path.dirname(python) == os.path.dirname(sys.executable)  # python3 and python are one interpreter
    forwarded = forwarding.select_forwarded_variables(args.environ, args.env or [], same_python)
    shutdown_timeout_s = _get_shutdown_timeout_s(args, forwarded)
    forwarded.overrides.setdefault("PYTHONUNBUFFERED", "1")  # Python would buffer its output to a pipe
    if shutdown_timeout_s > _JOB_SHUTDOWN_TIMEOUT_S:  # otherwise torchrun would kill its workers sooner
        forwarded.overrides.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(shutdown_timeout_s))
    return LoginConfig(
        ssh_command=_parse_ssh_command(args.ssh or "ssh"),
        subcommand=args.subcommand,
        python=python,
        working_directory=args.workdir or _get_working_directory(args),
        requires_working_directory=args.subcommand == "run" or bool(args.workdir),
        variables=forwarded,
        shutdown_timeout_s=shutdown_timeout_s,
    )


def _get_shutdown_timeout_s(args: argparse.Namespace, forwarded: ForwardedVariables) -> int:
    """Return netpick's --shutdown-timeout, or else torchrun's, or else the default."""
    if args.subcommand != "run":
        return _REPORT_SHUTDOWN_TIMEOUT_S
    value = (
        args.shutdown_timeout
        or parse_remote_command(args, forwarded).get_torchrun_setting("shutdown_timeout")
        or _JOB_SHUTDOWN_TIMEOUT_S
    )
    parse_seconds = options.make_integer_parser(0, _MAX_SHUTDOWN_TIMEOUT_S)
    return options.parse_named_value("--shutdown-timeout", value, parse_seconds)


def _parse_ssh_command(text: str) -> tuple[str, ...]:
    """Split the value of --ssh into an argv, and check that its program exists."""
    try:
        argv = shlex.split(text.replace("\\", "/") if sys.platform == "win32" else text)
    except ValueError as error:
        raise create_usage_error(f"--ssh {text!r:.80} is not a valid command: {str(error).lower()}.") from None
    program = os.path.expanduser(argv[0]) if argv else ""
    if not shutil.which(program):
        raise create_usage_error(
            f"{program!r:.80} was not found, but --hosts needs it to log in.",
            "Install the OpenSSH client, or pass another program with --ssh.",
        )
    return (program, *argv[1:])


def _get_working_directory(args: argparse.Namespace) -> str:
    """Return the working directory, preferring $PWD: a symlink such as /home may resolve differently on each node."""
    try:
        logical_path: str = args.environ.get("PWD", "")
        if os.path.isabs(logical_path) and os.path.exists(logical_path) and os.path.samefile(logical_path, "."):
            return logical_path
        return os.getcwd()
    except OSError as error:
        raise create_usage_error(
            f"the working directory cannot be read: {error.strerror}.", "Pass --workdir DIR."
        ) from None
