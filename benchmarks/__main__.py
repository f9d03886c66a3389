"""`make benchmarks`, or `python -m benchmarks [NAME ...]`. docs/performance.md describes each benchmark."""

import argparse
import compileall
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import torch  # noqa: F401  (imported before netpick, as in a training script)

from benchmarks import print_table
from tests import support

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
BENCHMARKS = {
    "nccl": "nccl:benchmark_nccl_ring",
    "threads": "threads:benchmark_socket_threads",
    "kernels": "kernels:benchmark_kernels",
    "streams": "streams:benchmark_all_reduce",
    "ddp": "streams:benchmark_ddp_step",
    "streams-cost": "streams:benchmark_startup_cost",
    "startup": "startup:benchmark_small_clusters",
    "run": "startup:benchmark_torchrun_overhead",
    "imports": "startup:benchmark_import",
    "commands": "startup:benchmark_commands",
    "scale": "startup:benchmark_large_clusters",
    "remote": "remote:benchmark_ssh_launch",
    "rendezvous": "rendezvous:benchmark_rendezvous",
    "leader": "leader:benchmark_leader",
    "choices": "choices:benchmark_selection_accuracy",
    "rules": "rules:benchmark_rule_ablation",
    "racks": "racks:benchmark_ring_order",
    "racks-flat": "racks:benchmark_false_positives",
    "accuracy": "links:benchmark_accuracy",
    "bench": "links:benchmark_speed",
    "passive": "passive:benchmark_duration",
    "passive-cost": "passive:benchmark_job_cost",
    "passive-size": "passive:benchmark_message_size",
    "false-alarms": "health:benchmark_false_alarms",
    "degraded-path": "health:benchmark_degraded_path",
}


def use_this_checkout():
    """Make child processes import netpick from this checkout, byte-compiled like an installed copy."""
    compileall.compile_dir(REPOSITORY_ROOT / "netpick", quiet=1)
    os.environ["PYTHONPATH"] = str(REPOSITORY_ROOT)


def run_benchmark(name):
    print(f"\n### {name}\n")
    print_table(pkgutil.resolve_name(f"benchmarks.{BENCHMARKS[name]}")())


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(BENCHMARKS)}; by default, all")
    args = parser.parse_args()
    if unknown_names := set(args.names) - set(BENCHMARKS):
        parser.error(f"unknown benchmark: {', '.join(unknown_names)}. Choose from: {', '.join(BENCHMARKS)}.")
    if skip_reason := support.get_skip_reason():
        sys.exit(f"This machine cannot build a cluster: {skip_reason}")
    use_this_checkout()

    names = args.names or list(BENCHMARKS)
    if len(names) == 1:
        run_benchmark(names[0])
        return
    # One interpreter each: a benchmark that times the import must not have imported netpick, and in a multiprocessing
    # worker configure() would first look for sibling workers.
    failed_names = [name for name in names if subprocess.call([sys.executable, "-m", "benchmarks", name])]
    if failed_names:
        sys.exit(f"Failed benchmarks: {', '.join(failed_names)}")


main()
