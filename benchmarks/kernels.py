"""NCCL's socket threads with real kernels, on one GPU and without its time slices.

Two processes on one GPU take turns of about 2 ms, which hides both the latency and the throughput of the transport.
Here both ranks are threads of one process, so their kernels run concurrently. Each thread is in its own host's network
namespace and has its own copy of the NCCL library, because a library reads NCCL_HOSTID only once.
"""

import concurrent.futures
import ctypes
import functools
import os
import shutil
import sys
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks import threads
from tests.support import run_cluster
from tests.support.topology import STATE_DIRECTORY

SWEEP = ((1, 1), (2, 1), (4, 1), (1, 4), (2, 4), (4, 4))
LARGE_BYTES = 128 << 20
SHARED_CORE_COUNT = 2
# A lazy connection allocates memory, which synchronizes the device and would wait for the other rank's kernel.
ENV = {**threads.BASE_ENV, "NCCL_RUNTIME_CONNECT": 0, "NCCL_RAS_ENABLE": 0}
_NCCL_FLOAT32, _NCCL_SUM = 7, 0
_CUDA_STREAM_NON_BLOCKING = 1


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


class Measurement(NamedTuple):
    variables: str  # the values of THREAD_VARIABLES
    large_gbit: float
    small_us: float
    small_on_shared_cores_us: float


def find_loaded_library(name):
    """Return the path of the shared library `name`, which torch has loaded."""
    paths = (line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines())
    return next(path for path in paths if Path(path).name.startswith(f"{name}.so"))


def call_checked(function, *args):
    if status := function(*args):
        raise RuntimeError(f"{function.__name__} returned {status}")


class Rank:
    """One rank's NCCL library, buffer and stream. Call its methods through `executor`, whose thread is on `host`."""

    def __init__(self, host):
        self.executor = concurrent.futures.ThreadPoolExecutor(1)
        self._host = host
        self._communicator, self._buffer, self._stream = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
        self._cuda = ctypes.CDLL(find_loaded_library("libcudart"))
        library_copy = shutil.copy(find_loaded_library("libnccl"), STATE_DIRECTORY / f"libnccl-{host}.so")
        self._nccl = ctypes.CDLL(library_copy, os.RTLD_DEEPBIND)
        self.executor.submit(self._initialize).result()

    def _initialize(self):
        with open(f"/run/netns/h{self._host}") as namespace_file:
            os.setns(namespace_file, os.CLONE_NEWNET)
        os.environ["NCCL_HOSTID"] = f"host{self._host}"
        call_checked(self._cuda.cudaMalloc, ctypes.byref(self._buffer), ctypes.c_size_t(LARGE_BYTES))
        call_checked(self._cuda.cudaStreamCreateWithFlags, ctypes.byref(self._stream), _CUDA_STREAM_NON_BLOCKING)
        # A communicator of one rank makes the library read NCCL_HOSTID and load its kernels.
        call_checked(self._nccl.ncclCommInitRank, ctypes.byref(self._communicator), 1, self.create_unique_id(), 0)
        call_checked(self._nccl.ncclCommDestroy, self._communicator)

    def create_unique_id(self):
        unique_id = UniqueId()
        call_checked(self._nccl.ncclGetUniqueId, ctypes.byref(unique_id))
        return unique_id

    def join_communicator(self, unique_id):
        communicator = ctypes.byref(self._communicator)
        call_checked(self._nccl.ncclCommInitRank, communicator, threads.HOST_COUNT, unique_id, self._host)

    def time_all_reduces(self, size_bytes, count):
        """Return the mean seconds of `count` all-reduces, which the stream runs one after another."""
        arguments = (self._buffer, self._buffer, ctypes.c_size_t(size_bytes // 4), _NCCL_FLOAT32, _NCCL_SUM)
        start_time = time.perf_counter()
        for _ in range(count):
            call_checked(self._nccl.ncclAllReduce, *arguments, self._communicator, self._stream)
        call_checked(self._cuda.cudaStreamSynchronize, self._stream)
        return (time.perf_counter() - start_time) / count


def call_on_all_ranks(ranks, method, *args):
    futures = [rank.executor.submit(method, rank, *args) for rank in ranks]
    return [future.result() for future in futures]


def time_all_reduce(ranks, size_bytes, pass_s):
    """Return the seconds per all-reduce of `size_bytes`, as the median of three passes of about `pass_s`."""

    def time_pass(count):
        return max(call_on_all_ranks(ranks, Rank.time_all_reduces, size_bytes, count))

    time_pass(1)
    count = max(1, int(pass_s / time_pass(4)))
    return median(time_pass(count) for _ in range(3))


def measure_setting(setting, context):
    """Return the Measurement for `setting` on host 0, which runs both ranks. Host 1 only joins netpick's probes."""
    threads.apply_setting(setting, "nccl")
    if context.host:
        return None
    ranks = [Rank(host) for host in range(threads.HOST_COUNT)]
    call_on_all_ranks(ranks, Rank.join_communicator, ranks[0].executor.submit(ranks[0].create_unique_id).result())
    large_gbit = LARGE_BYTES * 8 / time_all_reduce(ranks, LARGE_BYTES, 0.4) / 1e9
    small_us = time_all_reduce(ranks, threads.SMALL_BYTES, 0.15) * 1e6
    shared_cores = sorted(os.sched_getaffinity(0))[:SHARED_CORE_COUNT]
    threads.pin_threads(shared_cores, shared_cores)
    shared_us = time_all_reduce(ranks, threads.SMALL_BYTES, 0.15) * 1e6
    return Measurement(threads.format_thread_variables(), large_gbit, small_us, shared_us)


def benchmark_kernels(run_count=3):
    """Yield medians for each setting. In parentheses is the speedup over stock NCCL in the same column."""
    if not os.path.exists("/dev/nvidiactl"):
        print("This benchmark needs a GPU.")
        return
    runs_by_setting = {setting: [] for setting in ("stock", "netpick", *SWEEP)}
    for setting in [*runs_by_setting] * run_count:
        job = functools.partial(measure_setting, setting)
        results = run_cluster(threads.CLUSTER, job, env=ENV, timeout_s=threads.JOB_TIMEOUT_S)
        if results[0].value is None:
            sys.exit(f"The job for {setting} failed: {results}")
        runs_by_setting[setting].append(results[0].value)

    core_count = len(os.sched_getaffinity(0))
    small_titles = (f"4 KiB, {count} cores, us" for count in (core_count, SHARED_CORE_COUNT))
    yield "setting", "threads x sockets", "128 MiB, Gbit/s", *small_titles
    stock = None
    for setting, runs in runs_by_setting.items():
        variables, *columns = zip(*runs, strict=True)
        row = Measurement(" or ".join(sorted(set(variables))), *map(median, columns))
        stock = stock or row
        yield (
            "sweep" if setting in SWEEP else setting,
            row.variables,
            f"{row.large_gbit:.1f} ({row.large_gbit / stock.large_gbit:.2f})",
            f"{row.small_us:.0f} ({stock.small_us / row.small_us:.2f})",
            f"{row.small_on_shared_cores_us:.0f} ({stock.small_on_shared_cores_us / row.small_on_shared_cores_us:.2f})",
        )
