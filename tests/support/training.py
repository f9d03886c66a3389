"""A real training job: it creates a process group, all-reduces, and reports which interfaces carried the data.

As a script it stands for a user's unmodified training script, and prints its report as one line of JSON. With
--configure, it calls `netpick.configure()` first.
"""

import json
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

_BUCKET_COUNT = 8
_DEFAULT_BUCKET_BYTES = 256 << 10
_FLOAT32_BYTES = 4
_TX_BYTES_COLUMN = 8  # in /proc/net/dev
_REPORTED_VARIABLE_PREFIXES = ("MASTER", "NCCL", "GLOO", "LOCAL", "NODE", "RANK", "SLURM_PROCID")


def read_transmitted_bytes():
    """Return {interface: bytes transmitted} for all interfaces except loopback."""
    bytes_by_interface = {}
    for line in Path("/proc/net/dev").read_text().splitlines()[2:]:
        interface, _, counters = line.strip().rpartition(":")
        if interface != "lo":
            bytes_by_interface[interface] = int(counters.split()[_TX_BYTES_COLUMN])
    return bytes_by_interface


def measure_all_reduce(bucket_bytes=_DEFAULT_BUCKET_BYTES, device="cpu"):
    """All-reduce eight tensors of `bucket_bytes` on `device` concurrently, as DDP does, and check the sums.

    Returns a report with the keys "carried" (the interfaces that transmitted the data), "mbit" (tensor throughput),
    "rank", "size" (the world size) and "env".
    """
    world_size = dist.get_world_size()
    element_count = bucket_bytes // _FLOAT32_BYTES
    tensors = [torch.full((element_count,), dist.get_rank() + 1.0, device=device) for _ in range(_BUCKET_COUNT)]
    dist.all_reduce(torch.zeros(element_count, device=device))  # warm-up
    dist.barrier()

    bytes_before = read_transmitted_bytes()
    start_time = time.monotonic()
    for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
        work.wait()
    tensors[-1][0].item()  # synchronizes with the GPU
    elapsed_s = time.monotonic() - start_time
    dist.barrier()
    bytes_sent = {interface: count - bytes_before[interface] for interface, count in read_transmitted_bytes().items()}
    time.sleep(0.05)  # torch 2.2 deadlocks if a group is destroyed while its threads still hold tensors

    expected_sum = world_size * (world_size + 1) / 2
    assert all(bool((tensor == expected_sum).all()) for tensor in tensors)
    control_traffic_limit = max(bucket_bytes, sum(bytes_sent.values()) / 10)
    return {
        "carried": sorted(interface for interface, count in bytes_sent.items() if count > control_traffic_limit),
        "mbit": _BUCKET_COUNT * bucket_bytes * 8 / elapsed_s / 1e6,
        "rank": dist.get_rank(),
        "size": world_size,
        "env": dict(os.environ),
    }


def init_process_group(backend="gloo", timeout_s=30):
    """Create the default process group, wait for all ranks, and return the monotonic time at which it was ready."""
    dist.init_process_group(backend, timeout=timedelta(seconds=timeout_s))
    ready_time = time.monotonic()
    dist.barrier()
    return ready_time


def run_training(bucket_bytes=_DEFAULT_BUCKET_BYTES, backend="gloo", timeout_s=30):
    """Create a process group, and return the report of `measure_all_reduce` with the group's "ready" time."""
    ready_time = init_process_group(backend, timeout_s)
    try:
        return {**measure_all_reduce(bucket_bytes, "cuda" if backend == "nccl" else "cpu"), "ready": ready_time}
    finally:
        dist.destroy_process_group()


def print_report(report):
    """Print `report` in a single write, so that the output of several ranks does not interleave."""
    report["env"] = {
        name: value for name, value in report["env"].items() if name.startswith(_REPORTED_VARIABLE_PREFIXES)
    }
    os.write(1, f"\nREPORT {json.dumps(report)}\n".encode())


def parse_reports(output):
    """Return the reports that `print_report` wrote to `output`."""
    return [json.loads(line.partition("REPORT ")[2]) for line in output.splitlines() if "REPORT {" in line]


if __name__ == "__main__":
    if "--configure" in sys.argv:
        import netpick

        netpick.configure()
    print_report(run_training())
