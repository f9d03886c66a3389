"""The gain and cost of `streams="auto"`, relative to the same Gloo job with only the interface set manually.

The bond is emulated: connections are hashed onto two shaped queues, as with the layer3+4 policy.
"""

import functools
import os
import time
from statistics import median
from typing import NamedTuple

import torch
import torch.distributed as dist

import netpick
from benchmarks import get_column_maxima, get_column_medians
from tests.support import get_return_values, links, run_cluster, training

RUN_COUNT = 3
STARTUP_RUN_COUNT = 5
TENSOR_COUNT = 8
MIB = 1 << 20
# Each link has a cluster, and a tensor size at which one connection needs about 0.5 s for all tensors.
LINKS = {
    "1000 Mbit/s, 200 per connection": (links.make_flow_limited_cluster(), 2 * MIB),
    "emulated bond of 2 x 500 Mbit/s": (links.make_bonded_cluster(), 4 * MIB),
    "300 Mbit/s, 20 ms, 128 KiB buffers": (links.make_high_latency_cluster(), MIB // 2),
    "unshaped": (links.make_single_network_cluster(), 32 * MIB),
    "plain 1000 Mbit/s": (links.make_single_network_cluster(rate_mbit=1000), 6 * MIB),
    "plain 100 Mbit/s": (links.make_single_network_cluster(rate_mbit=100), MIB // 2),
}
DDP_MODELS = ((24, 25), (6, 4), (6, 25))  # layers of one million parameters, and bucket_cap_mb
DEFAULT_BUCKET_MB = 25


class JobResult(NamedTuple):
    stream_count: int
    value: object


def run_gloo_job(cluster, measure, with_netpick, ranks_per_host=1):
    """Call `measure()` in a Gloo job on `cluster`, and return rank 0's JobResult."""

    def job(rank):
        if with_netpick:
            netpick.configure(streams="auto")
        else:
            os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
        training.init_process_group(timeout_s=120)
        value = measure()
        dist.barrier()
        return JobResult(os.environ["GLOO_SOCKET_IFNAME"].count("eth0"), value)

    return get_return_values(run_cluster(cluster, job, ranks_per_host=ranks_per_host, timeout_s=180))[0]


def time_on_all_ranks(function):
    """Return the seconds until all ranks have finished `function()`."""
    dist.barrier()
    start_time = time.monotonic()
    function()
    dist.barrier()
    return time.monotonic() - start_time


def measure_all_reduce_mbit(tensor_bytes):
    """Return the throughput of concurrent and of sequential all-reduces on tensors of `tensor_bytes`."""
    tensors = [torch.zeros(tensor_bytes // 4) for _ in range(TENSOR_COUNT)]

    def run_concurrently(size_divisor=1):
        for work in [dist.all_reduce(tensor[: len(tensor) // size_divisor], async_op=True) for tensor in tensors]:
            work.wait()

    def run_sequentially():
        for tensor in tensors:
            dist.all_reduce(tensor)

    for _ in range(2):  # takes each of up to 16 connections through TCP slow start
        run_concurrently(size_divisor=8)
    total_mbit = TENSOR_COUNT * tensor_bytes * 8 / 1e6
    return [total_mbit / time_on_all_ranks(function) for function in (run_concurrently, run_sequentially)]


def benchmark_all_reduce():
    yield "link", "ranks per host", "streams", "8 concurrent, Mbit/s: manual, netpick", "sequential: manual, netpick"
    for title, (cluster, tensor_bytes) in LINKS.items():
        for ranks_per_host in (1, 4):
            size_bytes = tensor_bytes if ranks_per_host == 1 else tensor_bytes // 2
            measure = functools.partial(measure_all_reduce_mbit, size_bytes)
            manual_runs, netpick_runs = [], []
            for _ in range(RUN_COUNT):  # interleaved, so that a drift in the machine's speed affects both
                manual_runs.append(run_gloo_job(cluster, measure, with_netpick=False, ranks_per_host=ranks_per_host))
                netpick_runs.append(run_gloo_job(cluster, measure, with_netpick=True, ranks_per_host=ranks_per_host))
            manual_medians = get_column_medians(run.value for run in manual_runs)
            netpick_medians = get_column_medians(run.value for run in netpick_runs)
            cells = [
                f"{manual_mbit:.0f}, {netpick_mbit:.0f} ({netpick_mbit / manual_mbit:.2f} times)"
                for manual_mbit, netpick_mbit in zip(manual_medians, netpick_medians, strict=True)
            ]
            stream_counts = sorted({run.stream_count for run in netpick_runs})
            yield title, ranks_per_host, " or ".join(map(str, stream_counts)), *cells


def time_ddp_step(layer_count, bucket_mb):
    """Return the seconds for one DDP training step, with `layer_count` linear layers and buckets of `bucket_mb`."""
    layers = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(layer_count)))
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=bucket_mb)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def run_step():
        optimizer.zero_grad()
        model(torch.randn(16, 1024)).square().mean().backward()
        optimizer.step()

    run_step()  # DDP rebuilds its buckets after the first step
    return time_on_all_ranks(run_step)


def benchmark_ddp_step():
    """Gloo sends each bucket on one stream, so a model's gain is limited by its number of buckets."""
    yield "DDP on the flow-limited link", "streams", "step, manual", "step, with netpick", "gain"
    cluster = links.make_flow_limited_cluster()
    for layer_count, bucket_mb in DDP_MODELS:
        measure = functools.partial(time_ddp_step, layer_count, bucket_mb)
        _, manual_s = run_gloo_job(cluster, measure, with_netpick=False)
        stream_count, netpick_s = run_gloo_job(cluster, measure, with_netpick=True)
        default_note = " (the default)" if bucket_mb == DEFAULT_BUCKET_MB else ""
        title = f"{layer_count} million parameters, buckets of {bucket_mb} MB{default_note}"
        yield title, stream_count, f"{manual_s:.2f} s", f"{netpick_s:.2f} s", f"{manual_s / netpick_s:.2f} times"


def time_configure(cluster, streams):
    """Return the seconds from the last rank's call of `configure(streams=streams)` to the last rank's return."""

    def job(rank):
        rank.barrier("started")
        start_time = time.monotonic()
        netpick.configure(streams=streams)
        return start_time, time.monotonic()

    start_time, end_time = get_column_maxima(get_return_values(run_cluster(cluster, job)))
    return end_time - start_time


def benchmark_startup_cost():
    yield "one plain network", "`configure()`", '`configure(streams="auto")`', "added"
    for host_count, rate_mbit in ((2, 100), (2, 1000), (2, None), (8, 1000)):
        cluster = links.make_single_network_cluster(host_count, rate_mbit)
        default_ms = median(time_configure(cluster, None) for _ in range(STARTUP_RUN_COUNT)) * 1000
        auto_ms = median(time_configure(cluster, "auto") for _ in range(STARTUP_RUN_COUNT)) * 1000
        title = f"{host_count} nodes, {f'{rate_mbit} Mbit/s' if rate_mbit else 'unshaped'}"
        yield title, f"{default_ms:.0f} ms", f"{auto_ms:.0f} ms", f"{auto_ms - default_ms:+.0f} ms"
