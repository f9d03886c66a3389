"""Explains missing ranks by a job size that is too large, and says where that size came from."""

from collections.abc import Mapping, Sequence

from netpick.launch import env_method
from netpick.launch.rank_resolution import EXPLICIT_OPTIONS
from netpick.launch.spec import Launch
from netpick.launch.torchrun_settings import TORCHRUN_SETTINGS

# The ranks of a job that is starting arrive at shorter intervals, and every rank still reports within 14 s.
_MIN_IDLE_S = 9.0


def explain_excess_size(
    launch: Launch, environ: Mapping[str, str], present_count: int, missing_ranks: Sequence[int], idle_s: float
) -> list[str]:
    """Return the lines that question the job's size, or [] if the evidence does not fit that cause.

    Args:
        launch: The leader's launch.
        environ: The leader's environment.
        present_count: The number of processes that have joined.
        missing_ranks: The ranks that have not joined. Empty if the rendezvous assigns the ranks.
        idle_s: The time since a process last joined.
    """
    has_gap = any(rank < present_count for rank in missing_ranks)  # a higher rank exists, so the missing one should too
    if idle_s < _MIN_IDLE_S or has_gap or launch.uses_agent_store or present_count >= launch.ranks.size:
        return []
    setting, source = _find_size_source(launch, environ)
    origin = f"Its value, {launch.ranks.size}, is from {source}."
    if present_count == 1:  # the others may as well be unable to connect
        return [f"If no others are meant to start, {setting} is too large. {origin}"]
    observation = f"No more are joining, so {setting} may be too large. {origin}"
    pet_nnodes = environ.get("PET_NNODES", "").strip()
    if launch.launcher == env_method.RANK_VARIABLES and pet_nnodes == str(present_count):
        return [
            observation,
            f"PET_NNODES={pet_nnodes} matches the processes that have joined, but torchrun did not start them.",
            "Start the script with torchrun, which reads the PET_* variables and starts the other ranks.",
        ]
    return [observation, f"Unless the rest are still starting, set {setting} to {present_count} on every node."]


def _find_size_source(launch: Launch, environ: Mapping[str, str]) -> tuple[str, str]:
    """Return the name of the setting that gave the size of `launch`, and a phrase for where it was read."""
    per_node = launch.ranks.per_node
    if launch.launcher == EXPLICIT_OPTIONS:
        variable = "NETPICK_NNODES" if per_node else "NETPICK_WORLD_SIZE"
        argument = ("nnodes" if per_node else "world_size", "netpick's arguments")
    elif launch.launcher == TORCHRUN_SETTINGS:
        variable, argument = "PET_NNODES", ("--nnodes", "the command line")
    elif launch.launcher.endswith(("WORLD_SIZE", "NNODES")):  # such a launcher is named after its variables
        return launch.launcher.split()[-1], "the environment"
    else:
        return f"the {'node' if per_node else 'process'} count", launch.launcher
    return (variable, "the environment") if environ.get(variable, "").strip() == str(launch.ranks.size) else argument
