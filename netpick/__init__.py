"""Measures a cluster's networks and puts a PyTorch job on the best one.

import netpick
netpick.configure()  # on every rank, before init_process_group
"""

from typing import TYPE_CHECKING

from netpick.api import configure
from netpick.errors import LaunchError, MeetingError, NetpickError, NetworkError, UsageError
from netpick.model import Choice, NetworkInfo

if TYPE_CHECKING:
    from netpick.commands.bench import BenchResult, LinkResult, bench

__version__ = "0.5.1"
__all__ = [
    "BenchResult",
    "Choice",
    "LaunchError",
    "LinkResult",
    "MeetingError",
    "NetpickError",
    "NetworkError",
    "NetworkInfo",
    "UsageError",
    "bench",
    "configure",
]


def __getattr__(name: str) -> object:
    """Loads `bench` on first use, since no training job needs it."""
    if name not in ("bench", "BenchResult", "LinkResult"):
        raise AttributeError(f"module 'netpick' has no attribute {name!r}")
    from netpick.commands import bench

    return getattr(bench, name)
