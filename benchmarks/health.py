"""How often `netpick bench` blames a healthy cluster, how often it finds a degraded path, and how long it takes.

python -m benchmarks.health false-alarms [RUNS] | degraded-path [RUNS] | duration OTHER_CHECKOUT [RUNS]
"""

import contextlib
import itertools
import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from statistics import median

import torch  # noqa: F401  (imported once, before the ranks are forked)

import netpick
from benchmarks import build_congestion_control_script, print_table
from tests.support import Cluster, NetworkSpec, get_return_values, run_cluster
from tests.support.links import ADDRESS_TEMPLATE, make_single_network_cluster
from tests.support.paths import build_degraded_path_script

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
# Hosts, Mbit/s (None is unshaped) and congestion control. With cubic, a test overflows the shaper's queue.
HEALTHY_CLUSTERS = ((2, 1000, "bbr"), (3, 500, "cubic"), (4, 100, "cubic"), (4, None, "bbr"), (8, 300, "bbr"))
MIN_GBIT_FRACTION = 0.7  # of the shaped rate


@contextlib.contextmanager
def load_cpus():
    """Keep one busy process on each core until the block ends."""
    command = [sys.executable, "-c", "import time\nend = time.monotonic() + 300\nwhile time.monotonic() < end: pass"]
    processes = [subprocess.Popen(command) for _ in os.sched_getaffinity(0)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def run_bench(cluster, **options):
    """Return node 0's result of `netpick.bench(**options)` on `cluster`."""
    return get_return_values(run_cluster(cluster, lambda rank: netpick.bench(**options), timeout_s=200))[0]


def benchmark_false_alarms(run_count=100):
    """Half of the runs are under CPU load. Every other pass over the shaped clusters also sets `min_gbit`."""
    yield "hosts", "Mbit/s", "congestion control", "CPU load", "runs", "runs that failed a host", "findings"
    cases = list(itertools.product(HEALTHY_CLUSTERS, (False, True)))
    for case_index, ((host_count, rate_mbit, algorithm), is_loaded) in enumerate(cases):
        script = build_congestion_control_script(algorithm, network_count=1)
        cluster = Cluster(host_count, [NetworkSpec("eth0", ADDRESS_TEMPLATE, rate_mbit)], {"all": script})
        results = []
        for run_index in range(len(range(case_index, run_count, len(cases)))):
            min_gbit = MIN_GBIT_FRACTION * rate_mbit / 1000 if rate_mbit and run_index % 2 else None
            with load_cpus() if is_loaded else contextlib.nullcontext():
                results.append(run_bench(cluster, min_gbit=min_gbit))
        findings = [finding for result in results for finding in (*result.findings, *result.failures)]
        for finding in findings:
            print(finding.format_text(), file=sys.stderr)
        codes = dict(Counter(finding.code for finding in findings)) or "none"
        failed_count = sum(bool(result.bad_hosts) for result in results)
        yield (
            host_count,
            rate_mbit or "unshaped",
            algorithm,
            "yes" if is_loaded else "no",
            len(results),
            failed_count,
            codes,
        )


def benchmark_degraded_path(run_count=20):
    """One of node 1's four paths, chosen by a hash of the ports, is slower than the others' 500 Mbit/s."""
    yield "hosts", "degraded path, Mbit/s", "runs", "found", "other findings"
    for host_count, slow_mbit in ((2, 50), (4, 250), (8, 100)):
        script = build_degraded_path_script("eth0", slow_mbit, healthy_mbit=500)
        cluster = Cluster(host_count, [NetworkSpec("eth0", ADDRESS_TEMPLATE, 500)], {1: script})
        runs = [{finding.code for finding in run_bench(cluster).findings} for _ in range(run_count)]
        counts = Counter(code for codes in runs for code in codes)
        yield host_count, slow_mbit, run_count, counts.pop("bench-degraded-path", 0), dict(counts) or "none"


def benchmark_duration(other_checkout, run_count=5):
    """Compare the result's `seconds` on 8 healthy nodes with that of the netpick in `other_checkout`, alternately."""

    def measure_seconds(checkout, rate_mbit):
        command = f"cd {checkout} && PYTHONPATH=. {sys.executable} -m netpick bench --master node0 --nnodes 8 --json"
        cluster = make_single_network_cluster(8, rate_mbit)
        results = run_cluster(cluster, lambda rank: rank.run_shell(command).stdout, set_rank_variables=False)
        return json.loads(get_return_values(results)[0])["seconds"]

    yield "Mbit/s", "other checkout, s", "this checkout, s", "difference"
    for rate_mbit in (1000, 300):
        runs = [
            [measure_seconds(path, rate_mbit) for path in (other_checkout, REPOSITORY_ROOT)] for _ in range(run_count)
        ]
        other_s, own_s = map(median, zip(*runs, strict=True))
        yield rate_mbit, f"{other_s:.2f}", f"{own_s:.2f}", f"{own_s / other_s - 1:+.0%}"


if __name__ == "__main__":
    name, *arguments = sys.argv[1:] or sys.exit(__doc__)
    benchmark = globals().get(f"benchmark_{name.replace('-', '_')}") or sys.exit(__doc__)
    print_table(benchmark(*(int(argument) if argument.isdecimal() else argument for argument in arguments)))
