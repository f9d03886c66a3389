"""NCCL's socket threads on an unshaped link, where a core is the limit: stock NCCL, netpick's choice and a sweep.

With a GPU it runs real kernels through torch, and one GPU acts as both hosts'. Without one it runs NCCL's real
transport on a stub GPU. `python -m benchmarks.threads --mode gloo` is a smoke test of the GPU mode on the CPU.
"""

import argparse
import contextlib
import functools
import os
import sys
import threading
import time
from statistics import median
from typing import NamedTuple

import torch
import torch.distributed as dist

import netpick
from benchmarks import print_table
from benchmarks.nccl import SPIN_SLEEP_US, Workload, measure_ring_mbit
from netpick.commands.doctor.all_reduce_worker import time_all_reduces
from tests.support import Cluster, NetworkSpec, links, run_cluster, training
from tests.support.nccl import communicator, library
from tests.support.nccl.job import Peers, fake_installed_release, list_thread_ids
from tests.support.nccl.ring import MAX_MESSAGE_BYTES, Ring

MODES = ("gpu", "transport", "gloo")
HOST_COUNT = 2
CLUSTER = Cluster(HOST_COUNT, [NetworkSpec("eth0", links.ADDRESS_TEMPLATE, nominal_speed_mbit=100_000)])
BASE_ENV = {"NCCL_IB_DISABLE": 1, "NCCL_NET_PLUGIN": "none"}
THREAD_VARIABLES = ("NCCL_SOCKET_NTHREADS", "NCCL_NSOCKS_PERTHREAD")
# Values of THREAD_VARIABLES. Those that NVIDIA suggests and netpick sets come first, in case the time runs out.
SWEEP = ((4, 4), (2, 1), (4, 1), (2, 4), (1, 1), (8, 1), (1, 4), (8, 2))
PLACEMENTS = ("unpinned", "shared core", "spare cores")
TIME_LIMIT_S = 225
JOB_TIMEOUT_S = 45
RELEASE = "newest"
SMALL_BYTES = 4096
MIN_CORES_TO_SPIN = 8  # with fewer, threads that busy-wait starve each other
DDP_LAYER_COUNT, DDP_WIDTH = 16, 1024  # 67 MB of gradients, in three of DDP's default buckets


class Measurement(NamedTuple):
    variables: str  # the values of THREAD_VARIABLES
    large_gbit: float  # the bus bandwidth
    small_us: dict[str, float]  # the time per 4 KiB message or all-reduce, by placement
    ddp_step_ms: float | None


class TransportWorkload:
    """Sends messages around a ring with NCCL's real transport. The main thread acts as NCCL's proxy."""

    def __init__(self, core_count):
        nccl = library.load_library(RELEASE)
        self._peers = Peers(JOB_TIMEOUT_S)
        self._ring = Ring(nccl, self._peers, communicator.get_channel_devices(nccl, self._peers), JOB_TIMEOUT_S)
        nccl.set_spin_sleep(0 if core_count >= MIN_CORES_TO_SPIN else SPIN_SLEEP_US)

    def measure_large_gbit(self):
        return measure_ring_mbit(self._peers, self._ring, Workload(MAX_MESSAGE_BYTES, 0.5, 2)) / 1000

    def measure_small_us(self):
        return SMALL_BYTES * 8 / measure_ring_mbit(self._peers, self._ring, Workload(SMALL_BYTES, 0.1, 3))

    def measure_ddp_step_ms(self):
        return None

    def close(self):
        self._peers.leave()


class TorchWorkload:
    """Runs all-reduces and DDP steps through torch, with `backend` on `device`."""

    def __init__(self, backend, device):
        self._device = device
        training.init_process_group(backend, JOB_TIMEOUT_S)

    def _time_all_reduce(self, size_bytes, pass_s):
        """Return the seconds per all-reduce of `size_bytes`, in the faster of two passes of about `pass_s`."""
        time_pass = functools.partial(time_all_reduces, self._device, size_bytes, is_async=False)
        time_pass(1)
        count = max(1, int(2 * pass_s / time_pass(2)))
        return min(time_pass(count) for _ in range(2)) / count

    def measure_large_gbit(self):
        size_bytes = 128 << 20  # with two ranks, the bus bandwidth equals the algorithm bandwidth
        return size_bytes * 8 / self._time_all_reduce(size_bytes, 0.5) / 1e9

    def measure_small_us(self):
        return self._time_all_reduce(SMALL_BYTES, 0.1) * 1e6

    def measure_ddp_step_ms(self):
        layers = [torch.nn.Linear(DDP_WIDTH, DDP_WIDTH) for _ in range(DDP_LAYER_COUNT)]
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).to(self._device))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        batch = torch.randn(16, DDP_WIDTH, device=self._device)

        def time_step():
            start_time = time.perf_counter()
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            layers[0].bias[0].item()  # waits for the GPU
            return time.perf_counter() - start_time

        durations_s = [time_step() for _ in range(7)]
        return median(durations_s[2:]) * 1000  # the first loads kernels, and the second rebuilds the buckets

    def close(self):
        dist.barrier()


def get_core_sets(placement, cores, rank):
    """Return the subsets of `cores` for the main thread of `rank`, and for its other threads, under `placement`."""
    if placement == "unpinned":
        return cores, cores
    share = len(cores) // HOST_COUNT
    own_cores = cores[rank * share : (rank + 1) * share] or cores
    if placement == "shared core":
        return own_cores[:1], own_cores[:1]
    if share > 1:
        return own_cores[:1], own_cores[1:]
    return cores[:1], cores[-1:]  # the only way to leave a core spare is to put both main threads on one


def pin_threads(main_cores, other_cores):
    for thread_id in map(int, list_thread_ids()):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread_id, main_cores if thread_id == threading.get_native_id() else other_cores)


def apply_setting(setting, backend):
    """Set this rank's variables for `setting`, which is "stock", "netpick" or the values of THREAD_VARIABLES."""
    if setting == "netpick":
        netpick.configure(backend=backend)
    else:
        os.environ.update(NCCL_SOCKET_IFNAME="=eth0", GLOO_SOCKET_IFNAME="eth0")
    if isinstance(setting, tuple):
        os.environ.update(zip(THREAD_VARIABLES, map(str, setting), strict=True))


def format_thread_variables():
    return " x ".join(os.environ.get(name, "unset") for name in THREAD_VARIABLES)


def measure_rank(mode, setting, rank):
    """Return the Measurement of `rank` for `setting`."""
    cores = sorted(os.sched_getaffinity(0))
    backend = "gloo" if mode == "gloo" else "nccl"
    if mode == "transport":
        fake_installed_release(RELEASE)
    apply_setting(setting, backend)

    if mode == "transport":
        workload = TransportWorkload(len(cores))
    else:
        workload = TorchWorkload(backend, "cuda" if mode == "gpu" else "cpu")
    large_gbit, ddp_step_ms = workload.measure_large_gbit(), workload.measure_ddp_step_ms()
    small_us = {}
    for placement in PLACEMENTS:  # all helper threads exist by now
        pin_threads(*get_core_sets(placement, cores, rank.rank))
        small_us[placement] = workload.measure_small_us()
    workload.close()
    return Measurement(format_thread_variables(), large_gbit, small_us, ddp_step_ms)


def measure_settings(mode, settings, run_count):
    """Return rank 0's Measurements by setting, from up to `run_count` interleaved runs that end within TIME_LIMIT_S."""
    deadline = time.monotonic() + TIME_LIMIT_S
    runs_by_setting = {setting: [] for setting in settings}
    for setting in settings * run_count:
        if time.monotonic() + JOB_TIMEOUT_S > deadline:
            break
        job = functools.partial(measure_rank, mode, setting)
        results = run_cluster(CLUSTER, job, env=BASE_ENV, timeout_s=JOB_TIMEOUT_S)
        if isinstance(results[0].value, Measurement):
            runs_by_setting[setting].append(results[0].value)
        else:
            print(f"The job for {setting} failed: {results}", file=sys.stderr)
    return runs_by_setting


def get_medians(runs):
    """Return one Measurement with the medians of `runs`."""
    return Measurement(
        " or ".join(sorted({run.variables for run in runs})),
        median(run.large_gbit for run in runs),
        {placement: median(run.small_us[placement] for run in runs) for placement in PLACEMENTS},
        runs[0].ddp_step_ms and median(run.ddp_step_ms for run in runs),
    )


def list_limitations(mode, core_count):
    """Yield what a run in `mode` on `core_count` cores cannot show."""
    if mode == "gloo":
        yield "This is a smoke test. Gloo ignores NCCL's variables, so the rows differ only by noise."
    if mode == "gpu":
        yield "Both ranks take turns on one GPU, whose time slices limit every figure. See the kernels benchmark."
    if mode == "transport":
        yield "No GPU kernel or DDP step ran, and Python drives the transport, which adds to each message's time."
    if mode == "transport" and core_count < MIN_CORES_TO_SPIN:
        yield f"NCCL's busy-waiting is replaced with sleeps of {SPIN_SLEEP_US} us, because its threads share cores."
    if core_count < 2 * HOST_COUNT:
        yield (
            f"{core_count} cores cannot show a gain from threads. Under 'spare cores', both main threads share one "
            "core and all other threads the second, so that column does not predict a node with idle cores."
        )


def benchmark_socket_threads(mode=None, run_count=3):
    """Yield medians for each setting. In parentheses is the speedup over stock NCCL in the same column."""
    mode = mode or ("gpu" if os.path.exists("/dev/nvidiactl") and dist.is_nccl_available() else "transport")
    if mode == "transport" and (skip_reason := library.get_skip_reason([RELEASE])):
        sys.exit(f"NCCL cannot run on this machine: {skip_reason}")
    core_count = len(os.sched_getaffinity(0))
    runs_by_setting = measure_settings(mode, ("stock", "netpick", *SWEEP[: 1 if mode == "gloo" else None]), run_count)
    medians = {setting: get_medians(runs) for setting, runs in runs_by_setting.items() if runs}
    if not (stock := medians.get("stock")):
        sys.exit("The job with stock settings failed, so there is no baseline.")

    small_titles = (f"4 KiB, {placement}, us" for placement in PLACEMENTS)
    yield f"{mode}, {core_count} cores", "threads x sockets", "runs", "large, Gbit/s", "DDP step, ms", *small_titles
    for setting, row in medians.items():
        yield (
            "sweep" if setting in SWEEP else setting,
            row.variables,
            len(runs_by_setting[setting]),
            f"{row.large_gbit:.1f} ({row.large_gbit / stock.large_gbit:.2f})",
            f"{row.ddp_step_ms:.0f} ({stock.ddp_step_ms / row.ddp_step_ms:.2f})" if row.ddp_step_ms else "",
            *(f"{time_us:.0f} ({stock.small_us[name] / time_us:.2f})" for name, time_us in row.small_us.items()),
        )
    print()
    if chosen := medians.get("netpick"):
        best = max((row for setting, row in medians.items() if setting != "netpick"), key=lambda row: row.large_gbit)
        print(
            f"netpick reaches {chosen.large_gbit / stock.large_gbit:.2f} times stock NCCL, and "
            f"{chosen.large_gbit / best.large_gbit:.2f} times the best other row ({best.variables})."
        )
    print(*list_limitations(mode, core_count), sep="\n", flush=True)
    if missing_settings := [str(setting) for setting in runs_by_setting if setting not in medians]:
        sys.exit(f"Not measured, because the job failed or the time ran out: {', '.join(missing_settings)}")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.threads", description=__doc__.splitlines()[0])
    parser.add_argument("--mode", choices=MODES, help="by default gpu if there is one, and otherwise transport")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    print_table(benchmark_socket_threads(args.mode, args.runs))


if __name__ == "__main__":
    main()
