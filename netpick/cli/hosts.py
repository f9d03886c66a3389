"""The terminal's side of `run`, `doctor` and `bench` with --hosts or --hostfile."""

import argparse
import contextlib
import signal
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

from netpick import options
from netpick.cli import EXIT_SUCCESS, arguments, ssh_options
from netpick.cli.job_options import get_timeout_flag, read_options
from netpick.diagnostics.codes import Code
from netpick.errors import create_error, create_usage_error
from netpick.launch.command import Command
from netpick.model import Diagnosis, codec
from netpick.model.text import format_list
from netpick.output import log
from netpick.remote.diagnoses import merge_login_failures
from netpick.remote.session import RemoteSession, build_master_flag

_TERMINAL_ONLY_FLAGS = (
    *arguments.SSH_FLAGS,
    "html",
    "good_hosts",
    "prometheus",
    "baseline",
    "baseline_json",
    "save",
    "environ",
)


def main(args: argparse.Namespace) -> int:
    """Run `netpick run` on all hosts. Return 0, or the exit code of the node whose failure ended the job."""
    if args.network_only:
        raise create_usage_error("--network-only does not go with --hosts, which must give each node its rank.")
    hosts = ssh_options.read_hosts(args)
    ssh_options.check_job_command(args)
    login = ssh_options.build_login_config(args)
    command = ssh_options.parse_remote_command(args, login.variables)
    min_nodes = _get_min_nodes(command, len(hosts))
    session = RemoteSession(login, hosts, ssh_options.create_log_directory(args))
    with _open_session(args, session, min_nodes):
        for diagnosis in session.host_failures:
            log.warn(diagnosis, "warning: the job is elastic, and starts although ")
        if sys.platform != "win32":
            signal.signal(signal.SIGUSR1, session.queue_signal)
            signal.signal(signal.SIGUSR2, session.queue_signal)
        node_flags = _build_node_flags(args, session)
        if _needs_c10d_sort_keys(command):
            for node_rank in range(1, len(node_flags)):
                node_flags[node_rank]["c10d_sort_key"] = f"~node-rank-{node_rank:04}"
        max_failures = max(0, len(session.nodes) - min_nodes)
        session.run_command(node_flags, max_failures, survey_path=read_options(args).save)

    if session.failure is None:
        return EXIT_SUCCESS
    if isinstance(session.failure, Diagnosis):
        raise create_error(session.failure)
    message = f"{session.failure.host} exited with code {session.failure.exit_code}"
    if session.stopped_hosts:
        message += f", so netpick stopped {format_list(map(str, session.stopped_hosts))}"
    log.info(f"{message}.")
    return session.failure.exit_code


def collect_report[T](args: argparse.Namespace, report_type: type[T], min_nodes: int) -> tuple[T, RemoteSession]:
    """Run doctor or bench on the hosts, if at least `min_nodes` are up. Return node 0's report and the closed session.

    The report arrives as JSON and is rendered by the caller, since only the terminal knows its width and colors.
    """
    hosts = ssh_options.read_hosts(args)
    session = RemoteSession(ssh_options.build_login_config(args), hosts)
    with _open_session(args, session, min_nodes):
        try:
            session.run_command(_build_node_flags(args, session))
        except KeyboardInterrupt:
            if args.subcommand != "bench" or not session.report:  # an interrupted bench reports its partial results
                raise
    lost_connection = session.failure if isinstance(session.failure, Diagnosis) else None
    if lost_connection:
        session.host_failures.append(lost_connection)
    try:
        return codec.decode(report_type, bytes(session.report)), session
    except codec.DecodeError:
        no_report = Diagnosis(Code.RENDEZVOUS_RANK_LOST, f"node 0 ({next(iter(session.nodes))}) sent no report.")
        raise create_error(lost_connection or no_report) from None


@contextlib.contextmanager
def _open_session(args: argparse.Namespace, session: RemoteSession, min_nodes: int) -> Iterator[None]:
    """Log in to the hosts of `session`, and close it on exit. Raises if failures leave fewer than `min_nodes`."""

    def handle_sigterm(signal_number: int, _frame: object) -> NoReturn:
        # timeout(1) sends SIGTERM twice, and the second must not cut off the job's remaining output.
        signal.signal(signal_number, lambda *_: None)
        args.stop_signal = signal_number
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, handle_sigterm)
    with contextlib.closing(session):
        session.log_in(read_options(args).timeout if args.timeout else None)
        if session.host_failures and len(session.nodes) < min_nodes:
            raise create_error(merge_login_failures(session.host_failures))
        yield


def _get_min_nodes(command: Command, host_count: int) -> int:
    """Return the MIN of an elastic job's --nnodes=MIN:MAX, or `host_count` for any other job."""
    min_nodes, colon, _ = command.get_torchrun_setting("nnodes").partition(":")
    return options.parse_named_value("--nnodes", min_nodes, options.parse_nnodes) if colon else host_count


def _needs_c10d_sort_keys(command: Command) -> bool:
    """Return whether `command` is a fixed-size c10d job, whose ranks must be made to follow the order of the hosts.

    c10d ranks nodes by sorting their --local-addr, and connects only to the first one. Node 0 keeps its real name, and
    the others get keys that sort after every host name. In an elastic job any node may become the first, so none does.
    """
    min_nodes, _, max_nodes = command.get_torchrun_setting("nnodes").partition(":")
    return (
        command.get_torchrun_setting("rdzv_backend") == "c10d"
        and max_nodes in ("", min_nodes)
        and min_nodes != "1"
        and not command.get_torchrun_setting("standalone")
        and not command.get_torchrun_setting("local_addr")
    )


def _build_node_flags(args: argparse.Namespace, session: RemoteSession) -> list[dict[str, Any]]:
    """Return the parsed flags for each node in rank order, as if the user had typed the command there."""
    common_flags = {name: None if name in _TERMINAL_ONLY_FLAGS else value for name, value in vars(args).items()}
    common_flags["master"] = args.master or build_master_flag(list(session.nodes.values()))
    common_flags["nnodes"] = str(len(session.nodes))
    if args.subcommand != "run":
        # The nodes have no tty, so they would not use the interactive timeout by themselves.
        common_flags |= {"json": True, "relayed": True, "timeout": get_timeout_flag(args, is_interactive=True)}
    node_flags = [common_flags | {"node_rank": str(node_rank)} for node_rank in range(len(session.nodes))]
    if args.subcommand == "bench":
        node_flags[0]["baseline_json"] = getattr(args, "baseline_json", None)  # the file is at the terminal
    else:
        node_flags[0]["save"] = read_options(args).save  # the supervisor substitutes a temporary file
    return node_flags
