"""NETPICK=watch: selects the network as usual, and logs the edits without applying them."""

import shlex
from collections.abc import Sequence

from msgspec.structs import replace

from netpick.errors import NetpickError
from netpick.job import configuration
from netpick.job.applied_state import AppliedState
from netpick.job.joining import Job
from netpick.job.launcher_edits import build_launcher_edits
from netpick.launch.command import Command
from netpick.launch.spec import derive_side_port
from netpick.model import Edit, NodeConfig, RankInfo
from netpick.output import log

_MAX_TIMEOUT_S = 30.0


def report_configuration(job: Job, command: Command | None = None) -> AppliedState:
    """Log what `resolve_configuration` would change, or why it would fail.

    The returned state sets no variable. It keeps this process's children from repeating the rendezvous.
    """
    rank_info = job.launch.ranks.rank_info or RankInfo()
    if job.launch.uncertainty or job.options.unsupported_backend:
        return AppliedState(rank_info=rank_info)
    try:
        config = configuration.select_network(_adapt_job(job, command), "watch")
    except NetpickError as error:
        if not error.is_from_leader and not job.launch.ranks.local_rank:
            log.warn(error.diagnosis, "watch: ")
        config = NodeConfig(warnings=(error.diagnosis,), rank_info=rank_info)
    else:
        _log_edits(config, build_launcher_edits(job, command, config))
    state = configuration.create_reusable_state(job, command, replace(config, edits=()))
    return replace(state, is_watch=True)


def _adapt_job(job: Job, command: Command | None) -> Job:
    """Return `job` with a short timeout, and with a port on which the rendezvous cannot disturb it."""
    launch = job.launch
    if (command or not launch.keeps_store_open) and not launch.uses_agent_store:
        # The launcher of a node that timed out would take a late leader's store on the master port for the job's.
        launch = replace(launch, endpoint=replace(launch.endpoint, port=derive_side_port(launch.endpoint.port)))
    options = replace(job.options, timeout=min(job.options.timeout, _MAX_TIMEOUT_S), has_timeout=True)
    return replace(job, launch=launch, options=options)


def _log_edits(config: NodeConfig, edits: Sequence[Edit]) -> None:
    """Log one line for the job on rank 0, and one on each node whose network settings would differ from rank 0's."""
    rank_info = config.rank_info
    if rank_info.is_global_rank_zero:
        for warning in config.warnings:
            log.warn(warning)
        log.info(f"watch: {'; '.join(filter(None, [config.summary, _describe_edits(edits)]))}.")
    elif rank_info.local_rank == 0 and config.differs_from_rank_zero:
        log.info(f"watch: node {rank_info.node_rank} differs from node 0: {_describe_edits(edits)}.")


def _describe_edits(edits: Sequence[Edit]) -> str:
    descriptions = []
    for edit in edits:
        old_value = "" if edit.old is None else f" in place of {shlex.quote(edit.old)}"
        descriptions.append(f"would {'add' if edit.is_flag else 'set'} {edit.name}={edit.new}{old_value}")
    return ", ".join(descriptions) or "would change nothing"
