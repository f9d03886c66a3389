"""The training script of a random job. It performs the job's behavior, and measures each real backend's throughput.

torchrun runs it as a script. With --configure it calls netpick first, and with --prepare it exits without training.
"""

import contextlib
import json
import os
import pickle
import resource
import socket
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import netpick
from tests.support.nccl import communicator, library
from tests.support.nccl.job import Peers
from tests.support.nccl.ring import MAX_MESSAGE_BYTES, Ring
from tests.support.topology import STATE_DIRECTORY

PARAMETERS_PATH = STATE_DIRECTORY / "parameters"  # the pickled RandomJob, and the target duration of a timed round
HEARTBEAT_PATH = STATE_DIRECTORY / "heartbeat"  # touched at every step, so that a hang is detected early
INITIAL_GROUP_EVENT = "initial-group-formed"  # set when the job runs without its late joiner

_TIMEOUT_S = 100  # longer than the stall timeouts in differential.py
_TENSOR_COUNT = 12  # all-reduced concurrently; divides evenly among up to four rails
_TIMED_ROUND_COUNT = 5
_INITIAL_ROUND_BYTES = 256 << 10
_MIN_ROUND_BYTES = 64 << 10
_MANY_GROUPS_COUNT = {"gloo": 24, "nccl": 6}
_DEFAULT_OPEN_FILE_LIMIT = 1024


def run_training():
    """Run one rank of the job in PARAMETERS_PATH, and write its report to STATE_DIRECTORY/HOST-RANK.report."""
    job, round_s = pickle.loads(PARAMETERS_PATH.read_bytes())
    host = int(os.environ["HOST"])
    HEARTBEAT_PATH.touch()
    if job.behavior == "copies NCCL_SOCKET_IFNAME":
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"]
    if job.behavior == "inner launcher" and os.environ.get("LOCAL_RANK", "0") == "0":
        subprocess.run(["torchrun", "--standalone", __file__, "--prepare"], check=True)
    report = {"env": {name: value for name, value in os.environ.items() if "SOCK" in name or "MASTER" in name}}

    Path("/proc/sys/net/ipv4/tcp_congestion_control").write_text("reno")  # BBR varies too much in short rounds
    peers = Peers(_TIMEOUT_S)
    # The script's view of its own role, which netpick must not change.
    report["identity"] = {"rank": peers.rank, "size": peers.size}
    if job.behavior == "compares MASTER_ADDR":
        report["identity"]["is_master"] = socket.gethostname() == os.environ["MASTER_ADDR"]
    connect_functions = {"gloo": _connect_gloo, "nccl": _connect_nccl}
    transfer_functions = {backend: connect_functions[backend](job, peers) for backend in job.backends}
    _broadcast(peers)
    _interrupt_first_attempt(job, peers)

    report["mbit"] = {}
    if job.cluster.host_count > 1:  # on one host the CPU is the only limit, and netpick has no effect on it
        for backend, transfer in transfer_functions.items():
            report["mbit"][backend] = _measure_throughput(peers, transfer, round_s)
    (STATE_DIRECTORY / f"{host}-{peers.rank}.report").write_text(json.dumps(report))
    _disconnect(peers)


def _interrupt_first_attempt(job, peers):
    """On the first attempt of a job that restarts its workers, wait to be killed or exit with an error."""
    if job.behavior == "late joiner" and peers.size < job.world_size:
        (STATE_DIRECTORY / INITIAL_GROUP_EVENT).touch()
        time.sleep(_TIMEOUT_S)  # torchrun kills this process when the last node joins
    failure_marker = STATE_DIRECTORY / f"failed-once-{peers.rank}"
    if job.behavior == "restarts" and not failure_marker.exists():
        failure_marker.touch()
        _disconnect(peers)
        sys.exit("intentional failure on the first attempt")


def _broadcast(peers, value=None):
    """Wait for all ranks, and return rank 0's `value`."""
    HEARTBEAT_PATH.touch()
    return peers.gather(value)[0]


def _disconnect(peers):
    with contextlib.suppress(RuntimeError):  # the launcher that hosts the store may have exited already
        peers.leave()


def _create_extra_groups(job, backend, create_group):
    """For the behavior "many groups", call `create_group` repeatedly under the default limit on open files."""
    if job.behavior != "many groups":
        return
    resource.setrlimit(resource.RLIMIT_NOFILE, (_DEFAULT_OPEN_FILE_LIMIT, _DEFAULT_OPEN_FILE_LIMIT))
    for _ in range(_MANY_GROUPS_COUNT[backend] - 1):
        create_group()
        HEARTBEAT_PATH.touch()


def _connect_gloo(job, peers):
    """Create the Gloo groups. Return a function that transfers about `total_bytes`, and returns the exact count."""
    timeout = timedelta(seconds=_TIMEOUT_S)
    dist.init_process_group("gloo", store=peers.store, rank=peers.rank, world_size=peers.size, timeout=timeout)
    _create_extra_groups(job, "gloo", lambda: dist.barrier(dist.new_group()))

    def run_all_reduce(total_bytes):
        tensors = [torch.ones(total_bytes // _TENSOR_COUNT // 4) for _ in range(_TENSOR_COUNT)]
        for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
            work.wait()
        assert all(tensor.min() == tensor.max() == peers.size for tensor in tensors)
        return sum(tensor.nbytes for tensor in tensors)

    return run_all_reduce


def _connect_nccl(job, peers):
    """Create the NCCL communicators. Return a function like that of `_connect_gloo`, or None for a single rank."""
    nccl = library.load_library(job.nccl_release)
    devices = communicator.get_channel_devices(nccl, peers)
    _create_extra_groups(job, "nccl", lambda: communicator.create_communicator(nccl, peers))
    if peers.size == 1:
        return None
    ring = Ring(nccl, peers, devices, _TIMEOUT_S)

    def run_ring_transfer(total_bytes):
        message_bytes = min(MAX_MESSAGE_BYTES, total_bytes // len(devices) // 2)
        return ring.transfer_bytes(total_bytes, message_bytes)

    return run_ring_transfer


def _measure_throughput(peers, transfer, round_s):
    """Call `transfer` in rounds of about `round_s`, and return the Mbit/s of the second-fastest round.

    Machine load slows some rounds, and the shaper's burst then inflates the next one. Warm-up rounds are discarded:
    they calibrate the size of a round, and drain any token bucket.
    """
    round_bytes = _INITIAL_ROUND_BYTES
    throughputs_mbit = []
    start_time = _broadcast(peers, time.monotonic())
    while len(throughputs_mbit) <= _TIMED_ROUND_COUNT:
        transferred_bytes = transfer(round_bytes)
        end_time = max(peers.gather(time.monotonic()))  # all hosts share one clock
        HEARTBEAT_PATH.touch()
        elapsed_s = end_time - start_time
        start_time = end_time
        if throughputs_mbit or elapsed_s > round_s * 0.6:
            throughputs_mbit.append(transferred_bytes * 8 / elapsed_s / 1e6)
        round_bytes = max(_MIN_ROUND_BYTES, int(round_bytes * min(2, round_s / elapsed_s)))
    return sorted(throughputs_mbit[1:])[-2]


if __name__ == "__main__" and "--prepare" not in sys.argv:
    if "--configure" in sys.argv:
        netpick.configure()
    run_training()
