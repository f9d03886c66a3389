"""Runs a random job (see random_jobs.py) once on its cluster, with or without netpick."""

import json
import os
import pickle
import re
import subprocess
import sys
import time
from typing import NamedTuple

import netpick
from tests.support import random_training, run_cluster
from tests.support.cpu_sockets import build_topology_xml
from tests.support.helpers import run_cli
from tests.support.nccl.job import fake_installed_release
from tests.support.quick_torchrun import QuickTorchrun, start_process
from tests.support.random_jobs import MASTER_PORT
from tests.support.topology import STATE_DIRECTORY, resolve_for_host

_RUN_TIMEOUT_S = 240
_MAX_LOG_CHARACTERS = 2500  # for each host
_FAILURE_MARKER = STATE_DIRECTORY / "failed"


class ReportedThroughput(NamedTuple):
    qualifier: str  # "", "at least" or "about"
    mbit: float


class JobResult(NamedTuple):
    """The outcome of one run of a random job."""

    reports_by_host: list  # the reports of each host's ranks; empty if the job failed
    log: str
    reported: ReportedThroughput | None = None  # netpick's last one

    @property
    def identities(self):
        """Each rank's view of its own role, grouped by host."""
        return [[report["identity"] for report in reports] for reports in self.reports_by_host]


def run_job(job, with_netpick, stall_timeout_s, round_s):
    """Run `job` with timed rounds of `round_s`. It fails if it makes no progress for `stall_timeout_s`."""

    def run_host(context):
        home_directory = STATE_DIRECTORY / f"home{context.host}"
        home_directory.mkdir()
        (home_directory / ".nccl.conf").write_text(resolve_for_host(job.nccl_conf, context.host))
        os.environ["HOME"] = str(home_directory)
        if job.remote_interfaces:
            names = [network.interface for network in job.cluster.networks]
            topology_path = home_directory / "topology.xml"
            topology_path.write_text(resolve_for_host(build_topology_xml(names, job.remote_interfaces), context.host))
            os.environ["NCCL_TOPO_FILE"] = str(topology_path)
        fake_installed_release(job.nccl_release)
        if context.host == 0:
            random_training.PARAMETERS_PATH.write_bytes(pickle.dumps((job, round_s)))
            random_training.HEARTBEAT_PATH.touch()
        context.barrier("ready")
        if not _supervise_launcher(job, context, with_netpick, stall_timeout_s):
            return []
        return [json.loads(path.read_text()) for path in sorted(STATE_DIRECTORY.glob(f"{context.host}-*.report"))]

    results = run_cluster(job.cluster, run_host, env=job.env, set_rank_variables=False, timeout_s=_RUN_TIMEOUT_S)
    reports_by_host = [result.value or [] for result in results]
    world_sizes = [report["identity"]["size"] for reports in reports_by_host for report in reports]
    is_complete = world_sizes == [job.world_size] * job.world_size
    log = "\n".join(f"--- host {result.host}\n{result.log[-_MAX_LOG_CHARACTERS:]}" for result in results if result.log)
    return JobResult(reports_by_host if is_complete else [], log, _parse_reported_throughput(job, results))


def _parse_reported_throughput(job, results):
    """Return the ReportedThroughput in the last summary line for all hosts of `job` in `results`, or None."""
    full_log = "\n".join(result.log for result in results)
    details = re.findall(rf"\b{job.cluster.host_count} nodes on [^(\n]+\(([^)]*)", full_log)
    match = re.match(r"(|at least|about) ?([\d.]+) ([GM])bit/s", details[-1]) if details else None
    return match and ReportedThroughput(match[1], float(match[2]) * (1000 if match[3] == "G" else 1))


def _supervise_launcher(job, context, with_netpick, stall_timeout_s):
    """Run this host's launcher until it exits, the job stalls or another host fails. Return whether it succeeded."""
    torchrun_server = QuickTorchrun()
    launch = _launch_with_torchrun if job.torchrun_command else _launch_with_fork
    launcher = start_process(launch, job, context, with_netpick)
    while launcher.is_alive() and not _FAILURE_MARKER.exists():
        if time.time() - random_training.HEARTBEAT_PATH.stat().st_mtime > stall_timeout_s:
            print(f"The job made no progress for {stall_timeout_s} s.")
            break
        torchrun_server.poll()
        launcher.join(0.05)
    if launcher.exitcode != 0 and not _FAILURE_MARKER.exists():
        time.sleep(0.2)  # lets the other hosts log their errors, if they have any
        _FAILURE_MARKER.touch()
    return launcher.exitcode == 0


def _launch_with_fork(job, context, with_netpick):
    """Start this host's ranks as a custom launcher would. They are forked, so they need not import torch."""
    method = job.launch_method if with_netpick else None
    # With a late joiner, netpick sees each node as a single-node job, and the script then joins them into one group.
    is_single_node = job.behavior == "late joiner"
    if is_single_node:
        master, nnodes, node_rank = "localhost", 1, 0
    else:
        master, nnodes, node_rank = job.master, job.cluster.host_count, context.host
    os.environ.update(MASTER_ADDR=master, MASTER_PORT=str(MASTER_PORT))
    if method == "once per node":
        netpick.configure(master=master, nnodes=nnodes, node_rank=node_rank)
    if method == "env":
        _apply_env_output(run_cli("env", "--json", "--master", master, "--nnodes", nnodes, "--node-rank", node_rank))

    def run_rank(local_rank):
        rank = node_rank * job.ranks_per_host + local_rank
        world_size = nnodes * job.ranks_per_host
        if method == "keywords":
            if job.behavior != "compares MASTER_ADDR":  # that script needs the variable, with or without netpick
                del os.environ["MASTER_ADDR"]
            netpick.configure(master=master, rank=rank, world_size=world_size)
        else:
            os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size))
        os.environ["LOCAL_RANK"] = str(local_rank)
        if method == "configure":
            netpick.configure()
        if is_single_node:
            os.environ.update(RANK=str(context.host * job.ranks_per_host + local_rank), WORLD_SIZE=str(job.world_size))
            os.environ.update(MASTER_ADDR=job.master, MASTER_PORT=str(MASTER_PORT + 100))
        random_training.run_training()

    def start_ranks():
        return [start_process(run_rank, local_rank) for local_rank in range(job.ranks_per_host)]

    if job.behavior == "restarts":
        for process in start_ranks():
            process.join()
        context.barrier("restart")
    for process in start_ranks():
        process.join()
        if process.exitcode:
            sys.exit(f"A rank exited with code {process.exitcode}.")


def _apply_env_output(output):
    """Apply the `output` of `netpick env --json` to this process's environment."""
    print(output.err)
    assert output.code == 0
    for name, value in json.loads(output.out).items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _launch_with_torchrun(job, context, with_netpick):
    """Run `job.torchrun_command` on this host, and exit with its exit code."""
    script = random_training.__file__
    host_count = job.cluster.host_count
    os.environ.update(JOB=script, PREPARE=f"{script} --prepare", RUN="", ENV="", CONFIGURE="")
    if with_netpick:
        env_command = f"netpick env --master {job.master} --nnodes {host_count} --node-rank {context.host}"
        os.environ.update(RUN="netpick run --", ENV=env_command, CONFIGURE="--configure")
    if job.behavior == "late joiner" and context.host == host_count - 1:
        context.wait_for_event(random_training.INITIAL_GROUP_EVENT)
    command = resolve_for_host(job.torchrun_command, context.host)
    sys.exit(subprocess.run(["bash", "-c", command], check=False).returncode)
