"""Runs a launch shape (see launch_shapes.py) once, with or without netpick.

The starter and `netpick run` are real. Each task then only writes its environment to a file, and its script runs with
that environment in a fork of a process that has already imported torch.
"""

import multiprocessing
import os
import subprocess
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

import netpick
from tests.support import run_cluster
from tests.support.helpers import TWO_HOST_CLUSTER
from tests.support.launch_shapes import HOST_COUNT
from tests.support.launchers import START_SLURM
from tests.support.quick_torchrun import start_process
from tests.support.topology import STATE_DIRECTORY

_FAILURE_MARKER = STATE_DIRECTORY / "failed"
# A timeout that the user sets replaces the 60 s after which an inferred launch falls back.
_NETPICK_TIMEOUT_S = 6


def run_shape(shape, with_netpick, timeout_s):
    """Return each rank's (host, rank, sum of an all-reduce), or None if `shape`'s job fails, and the hosts' logs."""

    def run_host(context):
        starter = subprocess.Popen(["bash", "-c", _build_starter_script(shape, context.host, with_netpick)])
        tasks, deadline = {}, time.monotonic() + timeout_s
        while time.monotonic() < deadline and not _FAILURE_MARKER.exists():
            for path in STATE_DIRECTORY.glob(f"task-node{context.host}-*.environ"):
                if path not in tasks:
                    tasks[path] = start_process(_run_task, shape, path, context.host, with_netpick)
            exit_codes = [task.exitcode for task in tasks.values()]
            if any(exit_codes) or starter.poll():
                break
            if exit_codes == [0] * shape.tasks_per_host:
                context.set_event(f"finished-{context.host}")
                if len(list(STATE_DIRECTORY.glob("finished-*"))) == HOST_COUNT:
                    return sorted(path.read_text() for path in STATE_DIRECTORY.glob("*.result"))
            time.sleep(0.02)
        _FAILURE_MARKER.touch()
        return None

    environ = {**shape.exported, "NETPICK_TIMEOUT": _NETPICK_TIMEOUT_S}
    results = run_cluster(TWO_HOST_CLUSTER, run_host, env=environ, set_rank_variables=False, timeout_s=timeout_s + 10)
    log = "\n".join(f"--- host {result.host}\n{result.log[-2500:]}" for result in results)
    reports = results[0].value
    return reports if reports and len(reports) == shape.world_size else None, log


def _build_starter_script(shape, host, with_netpick):
    """Return the shell script that starts the tasks, as seen from `host`. Each task has its index in TASK_INDEX."""
    prefix = "netpick run --" if with_netpick and shape.entry_point == "run" else ""
    save_environment = f"f={STATE_DIRECTORY}/task-$(hostname)-$$; env -0 >$f && mv $f $f.environ"
    if shape.starter == "srun":
        distribution = "cyclic" if shape.is_cyclic else "block"
        srun = f"srun -N{HOST_COUNT} --ntasks-per-node={shape.tasks_per_host} --distribution={distribution}"
        return f"{START_SLURM} node0 node1; {srun} {prefix} sh -c 'export TASK_INDEX=$SLURM_PROCID; {save_environment}'"
    lines = []
    for local_index in range(shape.tasks_per_host):
        index = local_index * HOST_COUNT + host if shape.is_cyclic else host * shape.tasks_per_host + local_index
        variables = {"TASK_INDEX": index, **_get_starter_variables(shape, index, local_index)}
        assignments = " ".join(f"{name}='{value}'" for name, value in variables.items())
        lines.append(f"{{ {assignments} {prefix} sh -c '{save_environment}' || touch {_FAILURE_MARKER}; }} &")
    return "\n".join([*lines, "wait"])


def _get_starter_variables(shape, index, local_index):
    if shape.starter == "operator":  # what the user exports overrides the operator's values
        variables = {"RANK": index, "WORLD_SIZE": shape.task_count}
        return {name: value for name, value in variables.items() if name not in shape.exported}
    if shape.starter == "mpirun":
        numbers = {
            "RANK": index,
            "SIZE": shape.task_count,
            "LOCAL_RANK": local_index,
            "LOCAL_SIZE": shape.tasks_per_host,
        }
        variables = {f"OMPI_COMM_WORLD_{name}": number for name, number in numbers.items()}
        return variables | {"PMIX_NAMESPACE": shape.seed, "OMPI_MCA_orte_hnp_uri": "1.0;tcp://10.0.0.1:47"}
    return {}


def _run_task(shape, environ_path, host, with_netpick):
    """The user's script, for one task."""
    multiprocessing.process._parent_process = None  # a real task is not a child of `multiprocessing`
    os.environ.clear()
    os.environ.update(assignment.split("=", 1) for assignment in environ_path.read_text().split("\0")[:-1])
    task_index = int(os.environ["TASK_INDEX" if shape.rank_source == "arguments" else shape.rank_source])
    if shape.has_helper_task and task_index == shape.task_count - 1:
        return
    if with_netpick and shape.entry_point == "configure":
        netpick.configure()

    def run_rank(rank):
        if with_netpick and shape.entry_point == "configure in workers":
            netpick.configure()
        dist.init_process_group("gloo", shape.init_method, timedelta(seconds=60), shape.world_size, rank)
        dist.all_reduce(total := torch.ones(1))
        dist.barrier()
        (STATE_DIRECTORY / f"{rank}.result").write_text(f"host {host}, rank {rank}, sum {int(total)}")

    if not shape.workers_per_task:
        run_rank(task_index)
        return
    ranks = range(task_index * shape.workers_per_task, (task_index + 1) * shape.workers_per_task)
    workers = [start_process(run_rank, rank) for rank in ranks]
    while None in (exit_codes := [worker.exitcode for worker in workers]) and not any(exit_codes):
        time.sleep(0.02)
    sys.exit(any(exit_codes))
