"""Reads the variables of a Volcano Job's `svc` and `env` plugins. Its `pytorch` plugin sets RANK and WORLD_SIZE."""

import re
import socket
from collections.abc import Mapping

from netpick.launch.env_method import read_optional_number
from netpick.launch.spec import LauncherInfo, build_pod_info


def read_info(environ: Mapping[str, str]) -> LauncherInfo | None:
    """Return the pods of this pod's task. Tasks named `master` and `worker` count as one, with the master first."""
    hosts_by_task = {
        match[1]: value.replace(",", " ").split()
        for name, value in environ.items()
        if name.startswith("VC_") and (match := re.fullmatch(r"VC_(\w+)_HOSTS", name))
    }
    groups = list(hosts_by_task.values())
    if hosts_by_task.keys() == {"MASTER", "WORKER"}:
        groups = [hosts_by_task["MASTER"] + hosts_by_task["WORKER"]]
    for hosts in groups:
        short_names = [host.partition(".")[0] for host in hosts]
        if (hostname := socket.gethostname().partition(".")[0]) in short_names:
            return build_pod_info("Volcano", len(hosts), short_names.index(hostname), hosts[0])

    # A pod on its host's network has that host's name, and VC_TASK_INDEX is unique only within one task.
    index = read_optional_number(environ, "VC_TASK_INDEX")
    if len(hosts_by_task) == 1 and groups[0] and index is not None:
        return build_pod_info("Volcano", len(groups[0]), index, groups[0][0])
    return None
