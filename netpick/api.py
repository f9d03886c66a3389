"""`configure()`: select the job's network, and then update this process's environment."""

import os
import sys
from collections.abc import Iterable, Mapping
from datetime import timedelta

from netpick.diagnostics.codes import Code
from netpick.errors import NetpickError, convert_internal_errors
from netpick.job import applied_state, process_lock
from netpick.job.applied_state import AppliedState
from netpick.job.garbage_collection import suspend_full_collections
from netpick.launch import UnknownLaunch, detect_launch
from netpick.model import Choice, Diagnosis, codec
from netpick.net.worker import run_in_worker_thread
from netpick.options import parse_options, read_mode
from netpick.output import log
from netpick.variables import APPLIED_STATE_VARIABLE

_PROCESS_GROUP_EXISTS = Diagnosis(
    Code.USAGE_TOO_LATE,
    "nothing was chosen: the process group already exists.",
    ("Its backend has already picked a network.", "Call netpick.configure() before init_process_group."),
)
_watch_variables: dict[str, str] = {}


def configure(
    *,
    backend: str | None = None,
    master: str | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    nnodes: int | None = None,
    node_rank: int | None = None,
    interfaces: str | Iterable[str] | None = None,
    timeout: float | timedelta | None = None,
    override: bool | None = None,
    streams: int | str | None = None,
    min_gbit: float | None = None,
) -> Choice:
    """Select the job's network and set the variables for it. Call it on every rank, before `init_process_group`.

    Args:
        backend: "nccl" or "gloo". By default it is inferred without initializing CUDA. Any other selects no network.
        master: HOST or HOST:PORT of rank 0, if the launcher does not give it.
        rank, world_size: This process's rank and the number of ranks, if the launcher does not give them.
        nnodes, node_rank: For one call on each node, before the ranks are spawned.
        interfaces: Globs and subnets to select from. A leading `!` excludes.
        timeout: Seconds to wait for the other ranks. The default is torch's, 30 minutes.
        override: Ignore presets such as NCCL_SOCKET_IFNAME.
        streams: TCP streams for each connection: 1 to 16, or "auto". The default is measured for NCCL, and 1 for Gloo.
        min_gbit: Raise if the job's network is slower than this many Gbit/s.

    Raises:
        NetpickError: The job cannot run. The environment is unchanged. Never raised with NETPICK=watch.
    """
    keywords = {
        "backend": backend,
        "master": master,
        "rank": rank,
        "world_size": world_size,
        "nnodes": nnodes,
        "node_rank": node_rank,
        "interfaces": interfaces,
        "timeout": timeout,
        "override": override,
        "streams": streams,
        "min_gbit": min_gbit,
    }
    mode = read_mode(os.environ)
    # A caller that spawns its own ranks depends on Choice.node_rank and on the master's variables, in every mode.
    spawns_ranks = nnodes is not None or node_rank is not None
    if mode == "off" and not spawns_ranks:
        return Choice({})
    if mode != "watch":
        return _configure_process(keywords, only_watch=False)
    choice = _configure_or_warn(keywords, only_watch=True)
    return _configure_or_warn(keywords, only_watch=False) if spawns_ranks else choice


def _configure_or_warn(keywords: Mapping[str, object], only_watch: bool) -> Choice:
    try:
        return _configure_process(keywords, only_watch)
    except NetpickError as error:
        return _warn(error.diagnosis, "watch: ")


def _configure_process(keywords: Mapping[str, object], only_watch: bool) -> Choice:
    """Compute the Choice for `configure()`'s `keywords`, and write its variables to `os.environ`."""
    with process_lock.hold_lock(), suspend_full_collections():  # a second thread waits, and then reuses the state
        environ = {**os.environ, **(_watch_variables if only_watch else {})}
        # Signal handlers run in this thread, so whatever they raise bypasses the `except` clauses in the worker.
        choice, state = run_in_worker_thread(lambda: _compute_choice(environ, keywords, only_watch))
        if state and state.is_watch:
            _record_watch(state)
        elif state and not state.is_empty:
            applied_state.apply_state(state, os.environ, network_only=True)
    return choice


def _record_watch(state: AppliedState) -> None:
    """Make `state` visible to later calls and to child processes. `os.environ` must not change in watch mode."""
    _watch_variables[APPLIED_STATE_VARIABLE] = codec.encode(state).decode()
    os.putenv(APPLIED_STATE_VARIABLE, _watch_variables[APPLIED_STATE_VARIABLE])


@convert_internal_errors()
def _compute_choice(
    environ: Mapping[str, str], keywords: Mapping[str, object], only_watch: bool
) -> tuple[Choice, AppliedState | None]:
    """Return the result of `configure()`, and the state to write to the environment, if there is a new one."""
    earlier_state = applied_state.read_applied_state(environ)
    options = parse_options({**environ, **earlier_state.flags}, **keywords)
    user_environ = applied_state.get_user_environment(environ, network_only=True)
    is_same_mode = only_watch or not earlier_state.is_watch
    if is_same_mode and earlier_state.is_valid_for(user_environ, options):
        return earlier_state.to_choice(), None
    if _is_process_group_initialized():
        return _warn(_PROCESS_GROUP_EXISTS), None
    launch = detect_launch(user_environ, options)
    if isinstance(launch, UnknownLaunch):
        single_process = Choice({}, summary="one process, so nothing to choose")
        return _warn(launch.to_warning()) if launch.reason else single_process, None

    from netpick.job import configuration, joining, watching  # import the network code, which a single process skips

    job = joining.Job(user_environ, options, launch)
    state = watching.report_configuration(job) if only_watch else configuration.resolve_configuration(job)
    return state.to_choice(), state


def _is_process_group_initialized() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_available() and distributed.is_initialized())


def _warn(diagnosis: Diagnosis, prefix: str = "warning: ") -> Choice:
    """Log `diagnosis`, and return a Choice that holds only that warning."""
    log.warn(diagnosis, prefix)
    return Choice({}, warnings=(diagnosis.format_text(prefix),))
