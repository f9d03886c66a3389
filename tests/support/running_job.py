"""A job without netpick that keeps sending in a child of each rank, for `doctor` to observe."""

import contextlib
import multiprocessing
import os
import time

import torch
import torch.distributed as dist

from tests.support.nccl import library
from tests.support.nccl.communicator import get_channel_devices
from tests.support.nccl.job import Peers
from tests.support.nccl.ring import MAX_MESSAGE_BYTES, Ring

GLOO = "gloo"
_MAX_DURATION_S = 300


class RunningJob:
    """One rank's process. It has started its first step once `wait_for_steps` returns."""

    def __init__(self, rank, backend, interface, step_bytes):
        context = multiprocessing.get_context("fork")
        self._step_count = context.RawValue("q", 0)
        self._is_paused = context.RawValue("b", False)
        self.process = context.Process(target=self._run_steps, args=(rank, backend, interface, step_bytes))

    @property
    def step_count(self):
        return self._step_count.value

    def set_paused(self, is_paused):
        """Make this rank stop calling collectives after its current one, or resume."""
        self._is_paused.value = is_paused

    def wait_for_steps(self, step_count=2):
        """Block until `step_count` more steps have completed."""
        expected_count = self.step_count + step_count
        while self.step_count < expected_count:
            assert self.process.is_alive()
            time.sleep(0.01)

    def _run_steps(self, rank, backend, interface, step_bytes):
        os.environ.update(
            RANK=str(rank.rank),
            WORLD_SIZE=str(rank.world_size),
            MASTER_ADDR="node0",
            MASTER_PORT="29500",
            GLOO_SOCKET_IFNAME=interface,
            NCCL_SOCKET_IFNAME=interface,
        )
        run_step = _prepare_gloo(step_bytes) if backend == GLOO else _prepare_nccl(backend, step_bytes)
        deadline = time.monotonic() + _MAX_DURATION_S
        while time.monotonic() < deadline:
            if self._is_paused.value:
                time.sleep(0.01)
                continue
            run_step()
            self._step_count.value += 1


def _prepare_gloo(step_bytes):
    dist.init_process_group("gloo")
    tensor = torch.empty(step_bytes, dtype=torch.uint8)
    return lambda: dist.all_reduce(tensor)


def _prepare_nccl(release, step_bytes):
    nccl, peers = library.load_library(release), Peers(_MAX_DURATION_S)
    ring = Ring(nccl, peers, get_channel_devices(nccl, peers), _MAX_DURATION_S)
    # The closure keeps `peers`, whose store holds the master port.
    return lambda: (peers, ring.transfer_bytes(step_bytes, MAX_MESSAGE_BYTES // 4))


@contextlib.contextmanager
def start_job(rank, backend, interface, step_bytes=1 << 20):
    """Yield the RunningJob of `rank` once all ranks send on `interface`. `backend` is GLOO or a release of NCCL."""
    job = RunningJob(rank, backend, interface, step_bytes)
    job.process.start()
    try:
        job.wait_for_steps()
        rank.barrier("job-started")
        yield job
        rank.barrier("job-observed")
    finally:
        job.process.kill()
        job.process.join()
