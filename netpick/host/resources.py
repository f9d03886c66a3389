"""Reads the limits that bound this process's stream count: CPU cores, open files and threads."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

from netpick.backends.nccl import LAYOUT_BY_PCI_VENDOR
from netpick.host.files import read_text_or_empty

_UNLIMITED = 1 << 20  # replaces RLIM_INFINITY and any larger limit


def count_usable_cores() -> float:
    """Return the number of cores in this process's CPU affinity, capped by its cgroup's CPU quota."""
    core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    quota, _, period = read_text_or_empty(Path("/sys/fs/cgroup/cpu.max")).partition(" ")
    if quota.isdecimal() and period.isdecimal():
        return min(core_count, int(quota) / int(period))
    return core_count


def get_open_file_limits() -> tuple[int, int]:
    """Return the soft and hard limits on open files."""
    return _get_rlimit("RLIMIT_NOFILE")


def count_available_tasks() -> int:
    """Return how many more threads this process may start, and at least 1.

    Threads count against RLIMIT_NPROC, and against pids.max of this process's cgroup and all its ancestors.
    """
    available_count, _ = _get_rlimit("RLIMIT_NPROC")
    for line in read_text_or_empty(Path("/proc/self/cgroup")).splitlines():
        _, controllers, cgroup_path = line.split(":", 2)
        if controllers not in ("", "pids"):  # cgroup v2, or v1's pids controller
            continue
        for cgroup in (Path(cgroup_path), *Path(cgroup_path).parents):
            directory = Path(f"/sys/fs/cgroup/{controllers}{cgroup}")
            max_tasks = read_text_or_empty(directory / "pids.max")
            current_tasks = read_text_or_empty(directory / "pids.current")
            if max_tasks.isdecimal() and current_tasks.isdecimal():
                available_count = min(available_count, int(max_tasks) - int(current_tasks))
    return max(available_count, 1)


def read_cloud_vendors(interface_names: Iterable[str]) -> dict[str, str]:
    """Return the PCI vendor id of each of `interface_names` on which NCCL opens several streams by default."""
    vendors = {name: read_text_or_empty(Path(f"/sys/class/net/{name}/device/vendor")) for name in interface_names}
    return {name: vendor for name, vendor in vendors.items() if vendor in LAYOUT_BY_PCI_VENDOR}


def _get_rlimit(resource_name: str) -> tuple[int, int]:
    """Return the soft and hard values of the limit that `resource_name` names, each at most `_UNLIMITED`."""
    if sys.platform == "win32":
        return _UNLIMITED, _UNLIMITED
    import resource

    limits = resource.getrlimit(getattr(resource, resource_name))
    soft_limit, hard_limit = (limit if 0 <= limit < _UNLIMITED else _UNLIMITED for limit in limits)
    return soft_limit, hard_limit
