"""Reads a PBS job's variables. PBS starts no ranks itself, but its node file names the host of mpiexec's first rank."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from netpick.launch.spec import LauncherInfo, derive_port


def read_info(environ: Mapping[str, str]) -> LauncherInfo | None:
    if "PBS_JOBID" not in environ:
        return None
    hosts = []
    with contextlib.suppress(OSError):
        hosts = Path(environ.get("PBS_NODEFILE", "")).read_text(errors="replace").split()
    return LauncherInfo("PBS", hosts=tuple(hosts[:1]), port=derive_port(environ["PBS_JOBID"]))
