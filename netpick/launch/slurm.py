"""Reads Slurm's variables. Only a task of srun has peers, although a batch script has task counts too."""

import contextlib
import os
import re
import sys
from collections.abc import Mapping

from msgspec.structs import replace

from netpick import options
from netpick.launch import mpi
from netpick.launch.spec import LauncherInfo, UnknownLaunch, derive_port
from netpick.options import read_variable

_HOST_PATTERN = r"(?:[\w.-]|\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\])+"


def read_info(environ: Mapping[str, str]) -> LauncherInfo | None:
    """Return this process's step, or else its allocation, or None outside Slurm."""
    # Open MPI starts its daemons in a step of their own, which leaves out mpirun's node.
    if _is_step_task(environ) and not mpi.is_open_mpi_process(environ):
        return _read_step(environ)
    return _read_allocation(environ)


def read_multi_node_info(environ: Mapping[str, str]) -> LauncherInfo | None:
    """As `read_info`, but with one endpoint for nodes that are each a step or a Slurm job of their own."""
    info = read_info(environ)
    if info is None or info.size > 1:
        return info
    allocation = _read_allocation(environ) or info
    return allocation if _count_allocated_nodes(environ) > 1 else replace(allocation, port=None)


def detect_batch_script(environ: Mapping[str, str]) -> UnknownLaunch | None:
    """For a process outside a step: return an UnknownLaunch if its allocation has several nodes."""
    node_count = _count_allocated_nodes(environ)
    if node_count == 1:
        return None
    advice = (
        "Only this node is running netpick, and srun would copy its values to all the others.",
        "Let srun start it on every node instead:",
        "  srun --ntasks-per-node=1 netpick run -- torchrun --nproc-per-node 8 train.py",
        "For a job on this node alone, add --nnodes 1.",
    )
    return UnknownLaunch(f"this is a {node_count}-node Slurm job, outside srun", advice, is_batch_script=True)


def parse_first_host(nodelist: str) -> str:
    """Return 'nid007' for 'nid[007-009,012],gpu3'. scontrol could do that, but containers lack it."""
    match = re.match(rf"({_HOST_PATTERN})(,|$)", "".join(nodelist.split()), re.ASCII)
    if not match:
        raise ValueError("is not a Slurm node list such as node[01-04]")
    return re.sub(r"\[(\d+)[^]]*\]", r"\1", match[1])


def _read_step(environ: Mapping[str, str]) -> LauncherInfo:
    job_id = environ.get("SLURM_JOB_ID", "").strip()
    step_id = read_variable(environ, "SLURM_STEP_ID", options.make_integer_parser(0, 2**32)) or 0
    first_host = read_variable(environ, "SLURM_STEP_NODELIST", parse_first_host)
    local_rank = read_variable(environ, "SLURM_LOCALID", options.parse_rank)
    node_rank = read_variable(environ, "SLURM_NODEID", options.parse_node_rank)
    is_on_first_host = environ["SLURMD_NODENAME"] == first_host if "SLURMD_NODENAME" in environ else node_rank == 0
    return LauncherInfo(
        "srun",
        size=read_variable(environ, "SLURM_STEP_NUM_TASKS", options.parse_world_size) or 0,
        rank=read_variable(environ, "SLURM_PROCID", options.parse_rank),
        local_rank=local_rank,
        local_size=_count_tasks_on_node(node_rank or 0, environ.get("SLURM_STEP_TASKS_PER_NODE", "")),
        nnodes=read_variable(environ, "SLURM_STEP_NUM_NODES", options.parse_nnodes),
        node_rank=node_rank,
        hosts=(first_host,) if first_host else (),
        fallback_address=environ.get("SLURM_LAUNCH_NODE_IPADDR", ""),  # a batch script runs on the first node
        port=derive_port(job_id, step_id),
        job_id=f"Slurm step {job_id}.{step_id}",
        is_leader=None if local_rank is None else is_on_first_host and local_rank == 0,
    )


def _read_allocation(environ: Mapping[str, str]) -> LauncherInfo | None:
    """Return the allocation's first host and port, for a launcher that runs inside it. It gives no ranks."""
    first_host = read_variable(environ, "SLURM_JOB_NODELIST", parse_first_host)
    if not first_host:
        return None
    return LauncherInfo(
        "Slurm",
        hosts=(first_host,),
        fallback_address=environ.get("SLURM_LAUNCH_NODE_IPADDR", ""),
        port=derive_port(environ.get("SLURM_JOB_ID", "").strip()),
    )


def _count_allocated_nodes(environ: Mapping[str, str]) -> int:
    return read_variable(environ, "SLURM_JOB_NUM_NODES", options.make_integer_parser(1, 2**32)) or 1


def _count_tasks_on_node(node_rank: int, tasks_per_node: str) -> int | None:
    """Look `node_rank` up in `tasks_per_node`. '8(x2),4' means 8 tasks on each of two nodes, and 4 on the third."""
    nodes_seen = 0
    for task_count, repeat_count in re.findall(r"(\d{1,9})(?:\(x(\d{1,9})\))?", tasks_per_node):
        nodes_seen += int(repeat_count or 1)
        if node_rank < nodes_seen:
            return int(task_count)
    return None


def _is_step_task(environ: Mapping[str, str]) -> bool:
    if not {"SLURM_STEP_NUM_TASKS", "SLURM_PROCID"} <= environ.keys():
        return False
    return "SLURM_PTY_PORT" not in environ or _was_started_by_srun()


def _was_started_by_srun() -> bool:
    """Tell a task from a command typed at an `srun --pty` shell, whose steps inherit SLURM_PTY_PORT too."""
    if sys.platform == "win32":
        return False
    import psutil  # slow to import

    with contextlib.suppress(psutil.Error, OSError):
        process = psutil.Process()
        was_typed = process.terminal() and os.getpgrp() != os.getsid(0)  # a shell gives each command its own group
        return not was_typed and any(parent.name().startswith("slurmstepd") for parent in process.parents())
    return False
