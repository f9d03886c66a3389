"""Reads the variables of Open MPI's mpirun, and of MPICH's or Intel MPI's mpiexec."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from netpick import options
from netpick.launch.spec import LauncherInfo, derive_port
from netpick.model.addresses import is_numeric
from netpick.options import read_variable


class _VariableNames(NamedTuple):
    size: str
    rank: str
    local_size: str
    local_rank: str

    def are_set(self, environ: Mapping[str, str]) -> bool:
        # The PMI plugins of srun and Flux set PMI_SIZE and PMI_RANK too, but no local rank.
        is_scheduler_task = (
            "SLURM_STEP_ID" in environ or "FLUX_TASK_RANK" in environ
        ) and self.local_rank not in environ
        return self.size in environ and self.rank in environ and not is_scheduler_task


_OPEN_MPI = _VariableNames(*(f"OMPI_COMM_WORLD_{name}" for name in ("SIZE", "RANK", "LOCAL_SIZE", "LOCAL_RANK")))
_MPICH = _VariableNames("PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS", "MPI_LOCALRANKID")


def is_open_mpi_process(environ: Mapping[str, str]) -> bool:
    return _OPEN_MPI.are_set(environ)


def read_info(environ: Mapping[str, str]) -> LauncherInfo | None:
    is_open_mpi = is_open_mpi_process(environ)
    if not is_open_mpi and not _MPICH.are_set(environ):
        return None
    names, namespace = _OPEN_MPI if is_open_mpi else _MPICH, environ.get("PMIX_NAMESPACE", "")
    hosts = parse_mpirun_addresses(environ.get("OMPI_MCA_orte_hnp_uri", ""))
    return LauncherInfo(
        "mpirun" if is_open_mpi else "mpiexec",
        size=read_variable(environ, names.size, options.parse_world_size) or 0,
        rank=read_variable(environ, names.rank, options.parse_rank),
        local_rank=read_variable(environ, names.local_rank, options.parse_rank),
        local_size=read_variable(environ, names.local_size, options.parse_world_size),
        hosts=hosts,
        port=derive_port(namespace) if namespace else None,
        job_id=namespace and f"MPI job {namespace}",
        may_lack_exported_variables=is_open_mpi and bool(hosts),  # they reach other hosts only with -x
    )


def parse_mpirun_addresses(uri: str) -> tuple[str, ...]:
    """Return the addresses of mpirun's host in a `uri` like '77.0;tcp://10.0.0.1,10.1.0.1:4711;tcp6://[fd00::1]:4712'."""
    address_lists = re.findall(r"tcp6?://([^;]*):\d+", uri)
    hosts = [host.strip("[]") for address_list in address_lists for host in address_list.split(",")]
    return tuple(filter(is_numeric, hosts))
