"""Classifies a launch as stated, inferred or contradicted."""

from netpick.launch import env_method
from netpick.launch.rank_resolution import EXPLICIT_OPTIONS
from netpick.launch.registry import LaunchSources
from netpick.launch.spec import Certainty, LauncherInfo, StoreEndpoint
from netpick.launch.torchrun_settings import TORCHRUN_SETTINGS
from netpick.launch.torchrun_worker import TORCHRUN_WORKER


def determine_certainty(sources: LaunchSources, info: LauncherInfo, endpoint: StoreEndpoint) -> Certainty:
    """Return how certain the size and rank in `info`, and `endpoint`, are."""
    if _is_contradicted(sources, info):
        return Certainty.CONTRADICTED
    if endpoint.port_is_derived or sources.pod:
        return Certainty.INFERRED
    if info.launcher in (EXPLICIT_OPTIONS, TORCHRUN_SETTINGS, TORCHRUN_WORKER):
        return Certainty.STATED
    has_master = sources.options.master or env_method.read_master(sources.environ, prefer_pet_variables=False)
    return Certainty.STATED if info.launcher == env_method.RANK_VARIABLES and has_master else Certainty.INFERRED


def _is_contradicted(sources: LaunchSources, info: LauncherInfo) -> bool:
    """Return whether `info` comes from plain variables, which may be stale or mean something else to the script."""
    scheduler = sources.innermost_scheduler
    if info is sources.env_nodes:
        uses_nnodes = info.rank is not None or (sources.torchrun and sources.torchrun.is_on_command_line)
        return not uses_nnodes and any(other.size not in (0, 1, info.size) for other in sources.launchers)
    if info.launcher != env_method.RANK_VARIABLES:
        return False
    if sources.torchrun and sources.torchrun.is_in_script:  # torchrun computes its workers' RANK and WORLD_SIZE itself
        return True
    return scheduler is not None and (scheduler.size, scheduler.rank) != (info.size, info.rank)
