"""Reads the variables of a task of `flux run` or `flux submit`. None of them names a host, so Flux is asked for it."""

import contextlib
import functools
from collections.abc import Mapping

from netpick.launch.env_method import read_optional_number
from netpick.launch.spec import LauncherInfo, derive_port

_HOSTLIST_TIMEOUT_S = 20.0


def read_info(environ: Mapping[str, str]) -> LauncherInfo | None:
    job_id = environ.get("FLUX_JOB_ID", "").strip()
    size, rank = read_optional_number(environ, "FLUX_JOB_SIZE"), read_optional_number(environ, "FLUX_TASK_RANK")
    if not job_id or not size or rank is None:
        return None
    needs_master = size > 1 and not environ.get("MASTER_ADDR", "").strip()
    return LauncherInfo(
        "Flux",
        size,
        rank,
        local_rank=read_optional_number(environ, "FLUX_TASK_LOCAL_ID"),
        nnodes=read_optional_number(environ, "FLUX_JOB_NNODES"),
        hosts=_query_first_host(job_id) if needs_master else (),
        port=derive_port(job_id) if needs_master else None,
    )


@functools.cache
def _query_first_host(job_id: str) -> tuple[str, ...]:
    """Return the first host of `job_id`, or nothing if `flux` is missing or fails."""
    import subprocess  # slow to import

    with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
        output = subprocess.check_output(
            ["flux", "hostlist", "--nth=0", job_id],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            text=True,
            timeout=_HOSTLIST_TIMEOUT_S,
        )
        return tuple(output.split()[:1])
    return ()
