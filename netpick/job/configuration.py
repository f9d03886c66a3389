"""Computes a job's variables and flags for `configure()`, `run` and `env`: select a network, or fall back."""

import dataclasses
import functools
from collections.abc import Sequence

from msgspec.structs import replace

from netpick.diagnostics.codes import Code
from netpick.errors import NetpickError
from netpick.job import c10d, failure_policy
from netpick.job.applied_state import AppliedState
from netpick.job.joining import Job, Purpose, join_job
from netpick.job.launcher_edits import build_launcher_edits, may_run_independently
from netpick.job.rank_siblings import check_rank_is_unique
from netpick.job.single_node_torchrun import build_local_addr_edits
from netpick.job.validation import validate_node_config
from netpick.launch import get_scheduler_job_id
from netpick.launch.command import Command
from netpick.launch.spec import Certainty
from netpick.model import Diagnosis, NodeConfig, RankInfo
from netpick.options import read_mode
from netpick.output import log


def resolve_configuration(job: Job, command: Command | None = None) -> AppliedState:
    """Select `job`'s network, and return the variables and flags for this process.

    If selection is off, does not apply or falls back, they hold only the ranks and the endpoint that the launch lacks.

    Args:
        command: What `run` or `env` will start. `configure()` has none.

    Raises:
        NetpickError: The job cannot run.
    """
    if read_mode(job.environ) != "on" or job.launch.uncertainty or job.options.unsupported_backend:
        return _configure_without_selection(job, command)
    try:
        config = select_network(job, may_fall_back=_has_ranks_without_rendezvous(job, command))
    except NetpickError as error:
        if not _may_fall_back(job, command, error):
            raise
        return _fall_back(job, command, error.diagnosis)
    _log_node_config(config)
    if command and job.launch.is_single_node:
        config = replace(config, edits=(*config.edits, *build_local_addr_edits(command.torchrun)))
    return _build_state(job, command, config, is_reusable=not job.launch.is_single_node)


def select_network(job: Job, purpose: Purpose = "choose", may_fall_back: bool = False) -> NodeConfig:
    """Join `job`'s rendezvous, and return what the leader decides for this process.

    With `may_fall_back`, an inferred launch waits only a short time for its next rank, unless the user set a timeout.
    """
    is_inferred = job.launch.certainty is not Certainty.STATED
    has_short_timeout = may_fall_back and is_inferred and not job.options.has_timeout
    idle_timeout_s = failure_policy.INFERRED_IDLE_TIMEOUT_S if has_short_timeout else None
    create_handlers = functools.partial(c10d.create_handlers, job.launch)
    with check_rank_is_unique(job.launch), join_job(job, purpose, create_handlers, idle_timeout_s) as session:
        if session.is_leader:
            from netpick.job.probe_loop import probe_and_decide  # imports most of netpick, which no participant needs

            configs = probe_and_decide(session, job)
            if job.launch.agent.uses_c10d:
                configs = c10d.ensure_reachable_master(session, configs)
            session.send_node_configs(_mark_differences(configs, session.node_ranks))
        config = session.node_config
    validate_node_config(config)
    return config


def create_reusable_state(job: Job, command: Command | None, config: NodeConfig) -> AppliedState:
    """Return a state without variables, which later calls for this node and job reuse in place of a rendezvous."""
    return AppliedState(
        node_id=job.node_id,
        job_id=get_scheduler_job_id(job.environ),
        world_size=0 if command or job.launch.ranks.per_node else job.launch.ranks.size,
        starts_workers_once=bool(command and command.torchrun.starts_workers_once),
        node_config=config,
        rank_info=config.rank_info,
    )


def _mark_differences(configs: Sequence[NodeConfig], node_ranks: Sequence[int]) -> list[NodeConfig]:
    reference = configs[node_ranks.index(min(node_ranks))].new_values
    return [replace(config, differs_from_rank_zero=config.new_values != reference) for config in configs]


def _log_node_config(config: NodeConfig) -> None:
    """Log `config`'s warnings and summary, on global rank 0 only."""
    if config.rank_info.is_global_rank_zero:
        for warning in config.warnings:
            log.warn(warning)
        if config.summary:
            log.info(config.summary)


def _configure_without_selection(job: Job, command: Command | None) -> AppliedState:
    """Give the launcher only the job's size and ranks, without which each node would train alone."""
    summary = ""
    if job.options.unsupported_backend:
        summary = f"no rules for the {job.options.unsupported_backend} backend, so no network was chosen"
    if _has_ranks_without_rendezvous(job, command):
        config = NodeConfig(summary=summary, rank_info=job.launch.ranks.rank_info or RankInfo())
        _log_node_config(config)
        return _build_state(job, command, config, runs_unchanged=_runs_unchanged_without_selection(job, command))
    with join_job(job, "number") as session:
        if session.is_leader:
            session.send_node_configs([NodeConfig(summary=summary)])
        config = NodeConfig(summary=summary, rank_info=session.node_config.rank_info)
    _log_node_config(config)
    return _build_state(job, command, config)


def _may_fall_back(job: Job, command: Command | None, error: NetpickError) -> bool:
    if command and may_run_independently(job, command) and failure_policy.is_unreachable_pair(error.code):
        return True  # nothing shows that these pods must connect
    # A stale RANK matches the scheduler's on one rank, which must not decide differently from the others.
    launch = replace(job.launch, certainty=Certainty.INFERRED) if error.has_inferred_rank else job.launch
    is_allowed = failure_policy.allows_fallback(error.code, launch, job.options, job.environ)
    return is_allowed and (_has_ranks_without_rendezvous(job, command) or _may_have_own_ranks(job, command))


def _may_have_own_ranks(job: Job, command: Command | None) -> bool:
    """Return whether only NNODES suggests that `command` needs a node rank from the rendezvous.

    It may still need one, so this does not shorten the wait for the other nodes.
    """
    if command is None or job.launch.certainty is Certainty.STATED or job.launch.ranks.rank_info:
        return False
    return not command.reads_launch and not any("NODE_RANK" in script for script in command.read_scripts())


def _fall_back(job: Job, command: Command | None, diagnosis: Diagnosis) -> AppliedState:
    """Log `diagnosis` as a warning, and return a state that leaves the job's network settings as they are."""
    ranks = job.launch.ranks
    warning = _describe_fallback(job, diagnosis)
    if not ranks.local_rank:
        log.warn(warning)
    config = NodeConfig(warnings=(warning,), rank_info=ranks.rank_info or RankInfo())
    runs_unchanged = (
        diagnosis.code == Code.LAUNCH_SHARED_RANK
        or _may_have_own_ranks(job, command)
        or _runs_unchanged_without_selection(job, command)
    )
    # A command's script may know its launch better, and gets its own attempt if it calls configure().
    return _build_state(job, command, config, is_reusable=not command, runs_unchanged=runs_unchanged)


def _describe_fallback(job: Job, diagnosis: Diagnosis) -> Diagnosis:
    launch = job.launch
    code, lines = diagnosis.code, list(diagnosis.lines)
    is_missing = failure_policy.classify_failure(code) is failure_policy.FailureKind.MISSING
    reached_no_other_node = is_missing and bool(diagnosis.nodes)
    if reached_no_other_node and launch.endpoint.port_is_derived:
        code = Code.RENDEZVOUS_DERIVED_PORT
        lines.append(f"netpick derived port {launch.endpoint.port}. If it is blocked, set MASTER_PORT to an open one.")
    if launch.ranks.size_is_upper_bound:
        lines.append("Pass nnodes to netpick.configure().")
    headline = f"nothing was chosen, and the job goes on with its own settings: {diagnosis.headline}"
    return dataclasses.replace(diagnosis, code=code, headline=headline, lines=tuple(lines))


def _build_state(
    job: Job, command: Command | None, config: NodeConfig, *, is_reusable: bool = False, runs_unchanged: bool = False
) -> AppliedState:
    """Add the launcher's edits to `config`'s, or with `runs_unchanged` make none at all."""
    edits = [] if runs_unchanged else build_launcher_edits(job, command, config)
    for edit in edits:
        log.debug("edit: %s=%s: %s", edit.name, edit.new, edit.reason)
    variables = {edit.name: edit.new for edit in edits if not edit.is_flag}
    # Ranks that this process spawns must not take its variables for a launch of their own.
    is_reusable |= bool(variables and not command and not job.launch.uncertainty)
    flags = tuple(edit for edit in edits if edit.is_flag)
    return replace(
        create_reusable_state(job, command, replace(config, edits=flags)),
        variables=variables,
        replaced={name: job.environ[name] for name in variables if name in job.environ},
        node_id=job.node_id if is_reusable else "",
    )


def _has_ranks_without_rendezvous(job: Job, command: Command | None) -> bool:
    return job.launch.ranks.rank_info is not None or _runs_unchanged_without_selection(job, command)


def _runs_unchanged_without_selection(job: Job, command: Command | None) -> bool:
    """Return whether netpick adds nothing to the launch, unless a rendezvous has confirmed its size and ranks."""
    launch = job.launch
    if job.options.network_only:
        return True
    if command and command.has_placeholders:
        return False
    if launch.certainty is Certainty.CONTRADICTED:
        return True
    if not command or (launch.ranks.rank_info and not launch.agent.uses_c10d):
        return False
    # A static torchrun without --node-rank would be node 0 on every node.
    if command.is_self_contained:
        return not (command.torchrun.lacks_node_rank() and job.options.nnodes)
    return command.has_complete_torchrun_in_script
