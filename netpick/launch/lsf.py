"""Reads an LSF job's variables. They give no ranks, but name the host of mpirun's or blaunch's first task."""

from collections.abc import Mapping

from netpick.launch.spec import LauncherInfo


def read_info(environ: Mapping[str, str]) -> LauncherInfo | None:
    """Return the job's first compute host. It gives no port, because a node started by ssh lacks LSF's variables."""
    hosts = environ.get("LSB_MCPU_HOSTS", "").split()[::2]  # "HOST SLOTS HOST SLOTS ..."
    if "JSM_NAMESPACE_RANK" in environ and len(hosts) > 1:  # under jsrun, the first is a launch node without tasks
        del hosts[0]
    return LauncherInfo("LSF", hosts=(hosts[0],)) if hosts else None
