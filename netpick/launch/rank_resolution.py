"""The precedence among the options and the launchers that give a job's size and this process's rank."""

from netpick.errors import create_usage_error
from netpick.launch import env_method, registry, torchrun_worker
from netpick.launch.registry import LaunchSources
from netpick.launch.spec import (
    SPECIFY_NODES_ADVICE,
    SPECIFY_RANKS_ADVICE,
    LauncherInfo,
    UnknownLaunch,
    get_first_not_none,
)
from netpick.launch.torchrun_launch import read_torchrun_info
from netpick.model import RankInfo

# These two are values of `launcher` in saved surveys and in doctor's JSON.
EXPLICIT_OPTIONS = "explicit options"
NO_LAUNCHER = "nothing"


def resolve_ranks(sources: LaunchSources) -> LauncherInfo | UnknownLaunch:
    """Return the first source that gives the job's size.

    The order is: a pending torchrun's settings, netpick's options, the innermost launcher, Lightning's variables.
    """
    return (
        read_torchrun_info(sources)
        or _read_options_or_innermost_launcher(sources)
        or (None if sources.torchrun else env_method.read_lightning_variables(sources.environ))
        or _handle_missing_size(sources)
    )


def estimate_rank_info(info: LauncherInfo) -> RankInfo | None:
    """Return this process's node rank and local rank from `info` alone, or None if it has no rank."""
    if info.rank is None:
        return None
    if info.per_node:
        return RankInfo(info.rank, info.size)
    if info.nnodes and info.node_rank is not None:
        return RankInfo(info.node_rank, info.nnodes, info.local_rank or 0, info.local_size or 0)
    ranks_per_node = info.local_size or 1  # by default, launchers fill one node after another
    node_rank, local_rank = divmod(info.rank, ranks_per_node)
    return RankInfo(node_rank, max(1, info.size // ranks_per_node), local_rank, info.local_size or 0)


def _read_options_or_innermost_launcher(sources: LaunchSources) -> LauncherInfo | None:
    options = sources.options
    innermost = next((info for info in sources.launchers if info.size), None)
    if innermost is sources.env_nodes and _counts_ranks_on_each_node(sources):
        innermost = next(info for info in sources.launchers[1:] if info.size)
    if innermost and options.nnodes and _starts_each_rank(innermost, options.nnodes):
        return innermost
    if options.nnodes or options.node_rank is not None:
        return _complete_node_options(sources)
    if options.world_size or options.rank is not None:
        return _complete_rank_options(sources)
    return innermost


def _counts_ranks_on_each_node(sources: LaunchSources) -> bool:
    """Return whether a scheduler started more tasks than NNODES, and they are ranks rather than launchers."""
    scheduler, env_nodes, torchrun = sources.innermost_scheduler, sources.env_nodes, sources.torchrun
    if not scheduler or not env_nodes or (torchrun and (torchrun.is_on_command_line or torchrun.is_in_script)):
        return False
    return scheduler.size > env_nodes.size


def _starts_each_rank(info: LauncherInfo, nnodes: int) -> bool:
    """Return whether `info`'s launcher starts one process for each rank, which overrides the `nnodes` option.

    A script may pass `nnodes` for the case that it spawns its own ranks, and still be run under such a launcher.
    """
    if info.per_node or info.launcher == env_method.RANK_VARIABLES:
        return False
    return info.launcher == torchrun_worker.TORCHRUN_WORKER or info.size > nnodes


def _complete_node_options(sources: LaunchSources) -> LauncherInfo:
    """Take whichever of `nnodes` and `node_rank` the options lack from the launchers."""
    options = sources.options
    nnodes = get_first_not_none(options.nnodes, *(info.nnodes for info in sources.launchers))
    if not nnodes:
        raise create_usage_error(f"node_rank={options.node_rank} needs nnodes, the number of nodes in the job.")
    if nnodes == 1:
        return LauncherInfo(EXPLICIT_OPTIONS, 1, options.node_rank or 0, per_node=True)
    node_rank = get_first_not_none(
        options.node_rank,
        env_method.read_number(sources.environ, "NODE_RANK"),
        *(info.node_rank for info in sources.launchers if info.nnodes == nnodes),
    )
    return LauncherInfo(EXPLICIT_OPTIONS, nnodes, node_rank, per_node=True)


def _complete_rank_options(sources: LaunchSources) -> LauncherInfo:
    """Take whichever of `rank` and `world_size` the options lack from the variables or the launchers."""
    size = sources.options.world_size or env_method.read_number(sources.environ, "WORLD_SIZE")
    rank = get_first_not_none(
        sources.options.rank,
        env_method.read_number(sources.environ, "RANK"),
        *(info.rank for info in sources.launchers),
        0 if size == 1 else None,
    )
    size = size or next((info.size for info in sources.launchers if info.size), 0)
    if rank is None or not size:
        raise create_usage_error("rank and world_size go together, and no launcher gave the other.")
    return LauncherInfo(EXPLICIT_OPTIONS, size, rank)


def _handle_missing_size(sources: LaunchSources) -> LauncherInfo | UnknownLaunch:
    """Return what can be said when no source gives the job's size. A command then assumes a single node."""
    environ, may_start_launcher = sources.environ, sources.torchrun is not None
    if sources.options.master:
        missing = "--nnodes" if may_start_launcher else "rank and world_size, or nnodes,"
        raise create_usage_error(f"a master was given, so give {missing} too: no launcher gives the job's size.")
    advice = SPECIFY_NODES_ADVICE if may_start_launcher else SPECIFY_RANKS_ADVICE
    if (env_method.read_number(environ, "WORLD_SIZE") or 1) > 1:
        return UnknownLaunch("WORLD_SIZE is set but RANK is not", advice)
    if env_method.read_number(environ, "RANK") is not None:
        return UnknownLaunch("RANK is set but WORLD_SIZE is not", advice)
    if not may_start_launcher:
        return UnknownLaunch("")
    return registry.detect_batch_script(environ) or LauncherInfo(NO_LAUNCHER, 1, 0, per_node=True)
