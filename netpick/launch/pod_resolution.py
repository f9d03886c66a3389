"""Decides whether a pod's variables describe the job. They only fill gaps, and never override another source."""

from msgspec.structs import replace

from netpick.launch import env_method, registry
from netpick.launch.registry import LaunchSources
from netpick.launch.spec import LauncherInfo, is_loopback_host


def resolve_pod(sources: LaunchSources) -> LauncherInfo | None:
    """Return this pod's group, or None if `sources` give the ranks, give the size and the master, or contradict it."""
    options, torchrun = sources.options, sources.torchrun
    if sources.env_ranks or sources.schedulers or options.world_size or options.rank is not None:
        return None
    if not sources.is_command and not options.nnodes:  # a script that calls configure() may have no peers
        return None
    pod = registry.read_pod_info(sources.environ)
    if pod is None or pod.rank is None:
        return None
    try:
        nnodes = (
            options.nnodes or (torchrun and torchrun.get_nnodes()) or (sources.env_nodes and sources.env_nodes.size)
        )
        master = options.master or (torchrun and torchrun.get_master())
        torchrun_node_rank = torchrun.get_node_rank() if torchrun else None
    except ValueError:  # an elastic or malformed torchrun
        return None
    master = master or env_method.read_master(sources.environ, prefer_pet_variables=True)
    if master and (nnodes or is_loopback_host(master.host)):
        return None

    size = nnodes or pod.size
    node_ranks = {options.node_rank, torchrun_node_rank, env_method.read_number(sources.environ, "NODE_RANK")}
    if size < 2 or pod.size not in (0, size) or pod.rank >= size or node_ranks - {None, pod.rank}:
        return None
    return replace(pod, size=size, nnodes=size)
