"""Works out this process's rank, the job's size and the store's endpoint from the options and the launchers.

`detect_launch` returns a `Launch`, or an `UnknownLaunch` for which no network is selected. `registry` lists the
launchers, `rank_resolution` holds their precedence, and `endpoint_resolution` finds the master.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from netpick.errors import UsageError, create_usage_error
from netpick.launch import env_method, registry
from netpick.launch.certainty import determine_certainty
from netpick.launch.endpoint_resolution import resolve_endpoint
from netpick.launch.pod_resolution import resolve_pod
from netpick.launch.rank_resolution import EXPLICIT_OPTIONS, estimate_rank_info, resolve_ranks
from netpick.launch.registry import LaunchSources, get_scheduler_job_id
from netpick.launch.spec import (
    DEFAULT_PORT,
    SPECIFY_NODES_ADVICE,
    SPECIFY_RANKS_ADVICE,
    Certainty,
    Launch,
    LauncherInfo,
    PendingAgent,
    RankLayout,
    StoreEndpoint,
    StoreMode,
    UnknownLaunch,
)
from netpick.launch.torchrun_settings import TorchrunSettings
from netpick.options import Options

__all__ = ["DEFAULT_PORT", "Launch", "UnknownLaunch", "detect_launch", "get_scheduler_job_id"]


def detect_launch(
    environ: Mapping[str, str], options: Options, torchrun: TorchrunSettings | None = None
) -> Launch | UnknownLaunch:
    """Describe this process's job. The innermost launcher gives the ranks, and any launcher may give the endpoint.

    Args:
        torchrun: The settings of a torchrun that may start after netpick. The commands pass them, even if they are
            empty, and `configure()` passes None.
    """
    try:
        sources = registry.read_launch_sources(environ, options, torchrun)
        return _resolve_launch(replace(sources, pod=resolve_pod(sources)))
    except env_method.MalformedVariableError as error:
        if _depends_on_netpick(environ, options, torchrun):
            raise UsageError(error.diagnosis) from None
        # The script may never read the variable. Kubernetes sets MASTER_PORT to a URL if a Service is named master.
        return UnknownLaunch(error.diagnosis.headline.removesuffix("."), ("Correct that variable, or unset it.",))


def _depends_on_netpick(environ: Mapping[str, str], options: Options, torchrun: TorchrunSettings | None) -> bool:
    """Return whether each node would run a job of its own if netpick did not describe the launch to it."""
    if options.nnodes or options.world_size:
        return True
    lacks_nodes = bool(torchrun and torchrun.is_on_command_line and not torchrun.specifies_nodes_and_master())
    return lacks_nodes and bool(get_scheduler_job_id(environ) or environ.get("NNODES"))


def _resolve_launch(sources: LaunchSources) -> Launch | UnknownLaunch:
    info = resolve_ranks(sources)
    if isinstance(info, UnknownLaunch):
        return info

    endpoint = resolve_endpoint(sources, info)
    certainty = determine_certainty(sources, info, endpoint)
    store_mode = _select_store_mode(sources, info, endpoint, certainty)
    if not endpoint.hosts and store_mode is not StoreMode.NONE:
        return _reject_missing_master(sources, info)
    return Launch(
        launcher=info.launcher,
        ranks=_build_rank_layout(sources, info),
        endpoint=endpoint,
        store_mode=store_mode,
        agent=_describe_pending_agent(sources.torchrun, info.size),
        certainty=certainty,
        job_id=info.job_id,
        is_pod_group=info is sources.pod,
        uncertainty=_check_single_node(sources, info),
    )


def _reject_missing_master(sources: LaunchSources, info: LauncherInfo) -> UnknownLaunch:
    """Raise a usage error if the user gave the job's size, and otherwise return why the launch is unknown."""
    options = sources.options
    if options.world_size or options.nnodes:
        size = f"nnodes={options.nnodes}" if options.nnodes else f"world_size={options.world_size}"
        raise create_usage_error(
            f"no master address for {size}.", "Pass master=HOST or --master HOST, or set MASTER_ADDR."
        )
    reason = f"{info.launcher} started {info.size} processes, but MASTER_ADDR is not set"
    return UnknownLaunch(reason, SPECIFY_NODES_ADVICE if sources.torchrun else SPECIFY_RANKS_ADVICE)


def _spawns_own_ranks(sources: LaunchSources, info: LauncherInfo) -> bool:
    """Return whether WORLD_SIZE differs from the scheduler's task count, so that each task starts further ranks."""
    if info not in sources.schedulers:
        return False
    return env_method.read_number(sources.environ, "WORLD_SIZE") not in (None, info.size)


def _select_store_mode(
    sources: LaunchSources, info: LauncherInfo, endpoint: StoreEndpoint, certainty: Certainty
) -> StoreMode:
    if info.size == 1 or info.is_single_node:
        return StoreMode.NONE
    if sources.has_agent_store and endpoint.port == endpoint.job_port:
        return StoreMode.AGENT
    if sources.is_command:
        return StoreMode.BUILTIN
    if not (info.per_node or _spawns_own_ranks(sources, info)):
        return StoreMode.RETAINABLE
    # In an inferred launch, ranks that have already fallen back may be retrying the master port.
    return StoreMode.TEMPORARY if certainty is Certainty.STATED else StoreMode.BUILTIN


def _build_rank_layout(sources: LaunchSources, info: LauncherInfo) -> RankLayout:
    # A user who exports RANK by hand manages LOCAL_RANK too, unless RANK was copied from a scheduler's variable.
    is_set_by_hand = info is sources.env_ranks and not sources.schedulers
    scheduler = sources.innermost_scheduler
    if (
        info.launcher == env_method.RANK_VARIABLES
        and scheduler
        and (scheduler.size, scheduler.rank) == (info.size, info.rank)
    ):
        info = scheduler  # it knows the local rank too
    rank_info = estimate_rank_info(info)
    if rank_info is None and info is sources.env_nodes and scheduler and scheduler.size == info.size:
        rank_info = estimate_rank_info(replace(info, rank=scheduler.rank))  # it started one task for each node
    task_counts = (each.size for each in sources.schedulers if info.per_node and each.nnodes == info.size)
    return RankLayout(
        size=info.size,
        rank=info.rank,
        per_node=info.per_node,
        size_is_upper_bound=info.size_is_upper_bound,
        task_count=next(task_counts, 0),
        local_rank=info.local_rank,
        rank_info=rank_info,
        needs_export=not (info.per_node or sources.worker or is_set_by_hand or _spawns_own_ranks(sources, info)),
    )


def _describe_pending_agent(torchrun: TorchrunSettings | None, nnodes: int) -> PendingAgent:
    if torchrun is None:
        return PendingAgent()
    return PendingAgent(
        uses_c10d=torchrun.backend == "c10d" and torchrun.may_span(nnodes),
        starts_workers_once=torchrun.starts_workers_once,
        local_addr=torchrun.get("local_addr"),
        rdzv_id=torchrun.get_shared_rdzv_id(nnodes),
        nproc_per_node=torchrun.get_nproc_per_node(),
    )


def _check_single_node(sources: LaunchSources, info: LauncherInfo) -> UnknownLaunch | None:
    """Return why a launch of size 1 may still have other nodes, or None if it cannot.

    Only the user or the last launcher can say that a job has one node. A process that an outer launcher starts once
    may go on to join others, as with one srun step for each node.
    """
    if info.size != 1 or info.launcher == EXPLICIT_OPTIONS:
        return None
    if sources.torchrun is None:
        is_single_task = not sources.worker and any(scheduler.size == 1 for scheduler in sources.schedulers)
        return UnknownLaunch("") if is_single_task else None
    if sources.torchrun.states_one_node():
        return None
    return UnknownLaunch("no option or launcher gives the number of nodes", SPECIFY_NODES_ADVICE)
