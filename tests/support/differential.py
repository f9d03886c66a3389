"""Runs random jobs without netpick and then with it, and reports each job that netpick broke or slowed down.

It also reports an NCCL job whose throughput differs from the one that netpick stated, or is below its bound.

Usage: python -m tests.support.differential 0-299 [--launch-shapes] [--workers 5] [--verbose]
"""

import argparse
import collections
import concurrent.futures
import multiprocessing
import sys
from typing import NamedTuple

from tests import support
from tests.support.launch_shape_jobs import run_shape
from tests.support.launch_shapes import generate_shape
from tests.support.nccl import library
from tests.support.random_jobs import generate_job
from tests.support.random_launch import run_job

_THROUGHPUT_TOLERANCE = 0.05
_PREDICTION_TOLERANCE = 0.15
_RETESTED_OUTCOMES = ("slower", "mispredicted")
_REGRESSION_OUTCOMES = ("broken", *_RETESTED_OUTCOMES)
# The duration of one timed round. A throughput is computed from several rounds.
_ROUND_S = 0.12
_RETEST_ROUND_S = 0.5
_RETEST_COUNT = 4
_MAX_RETEST_WORKERS = 2
# A failing job often hangs, so a run ends after this long without progress. Without netpick, a timeout that is too
# short only wastes a seed. With netpick, it must exceed netpick's own timeouts, such as 60 s for a missing rank.
_FORKED_STALL_TIMEOUT_S = 5
_TORCHRUN_STALL_TIMEOUT_S = 8
_LONG_STALL_TIMEOUT_S = 80
_SHAPE_TIMEOUT_S = 12


class Comparison(NamedTuple):
    """How a job ran with netpick, relative to its baseline run without it."""

    # "fails without netpick", "same", "faster", "slower", "mispredicted", "broken" or "ignores its stated launch"
    outcome: str
    details: str
    prediction: str = ""  # netpick's reported throughput relative to NCCL's, such as "at least 0.98"


def compare_job(seed, long_timeout=False, round_s=_ROUND_S):
    """Run the job for `seed` without and with netpick. `long_timeout` applies the long stall timeout to both runs."""
    job = generate_job(seed)
    library.load_library(job.nccl_release)
    if long_timeout:
        baseline_timeout_s = _LONG_STALL_TIMEOUT_S
    elif job.torchrun_command or job.behavior == "inner launcher":
        baseline_timeout_s = _TORCHRUN_STALL_TIMEOUT_S
    else:
        baseline_timeout_s = _FORKED_STALL_TIMEOUT_S

    baseline = run_job(job, with_netpick=False, stall_timeout_s=baseline_timeout_s, round_s=round_s)
    if not baseline.reports_by_host:
        return Comparison("fails without netpick", f"{job}\n{baseline.log}")
    configured = run_job(job, with_netpick=True, stall_timeout_s=_LONG_STALL_TIMEOUT_S, round_s=round_s)
    if not configured.reports_by_host:
        return Comparison("broken", f"{job}\n{configured.log}")
    if configured.identities != baseline.identities:
        return Comparison("broken", f"{job}\n{baseline.identities} became {configured.identities}\n{configured.log}")
    return _compare_throughput(job, baseline, configured)


def compare_launch_shape(seed, long_timeout=False):
    """Run the launch shape for `seed` without and with netpick. The same ranks must form the same process group."""
    shape = generate_shape(seed)
    if shape.ignores_stated_launch:
        return Comparison("ignores its stated launch", str(shape))
    baseline, log = run_shape(shape, False, _LONG_STALL_TIMEOUT_S if long_timeout else _SHAPE_TIMEOUT_S)
    if not baseline:
        return Comparison("fails without netpick", f"{shape}\n{log}")
    configured, log = run_shape(shape, True, _LONG_STALL_TIMEOUT_S)
    return Comparison("same" if configured == baseline else "broken", f"{shape}\n{log}")


def _compare_throughput(job, baseline, configured):
    """Compare each backend's throughput in the JobResults `baseline` and `configured`. One slower backend decides."""
    before = baseline.reports_by_host[0][0]["mbit"]
    after = configured.reports_by_host[0][0]["mbit"]
    lines = [str(job)]
    for backend in before:
        lines.append(f"{backend}: {before[backend]:.1f} Mbit/s without netpick, and {after[backend]:.1f} with it")
    for host, reports in enumerate(configured.reports_by_host):
        lines.append(f"with netpick, host {host} has {reports[0]['env']}")
    details = "\n".join([*lines, configured.log])

    min_ratio = 1 - _THROUGHPUT_TOLERANCE
    if any(after[backend] < before[backend] * min_ratio for backend in before):
        return Comparison("slower", details)
    outcome = "faster" if any(before[backend] < after[backend] * min_ratio for backend in before) else "same"
    if job.backends[0] != "nccl" or "nccl" not in after or not configured.reported:
        return Comparison(outcome, details)
    qualifier, ratio = configured.reported.qualifier, configured.reported.mbit / after["nccl"]
    is_too_low = not qualifier and ratio < 1 - _PREDICTION_TOLERANCE
    if is_too_low or ratio > 1 + _PREDICTION_TOLERANCE:
        outcome = "mispredicted"
    return Comparison(outcome, details, f"{qualifier} {ratio:.2f}".strip())


def _retest_job(seed):
    """Repeat the comparison for `seed` with longer rounds. It is a regression only if every repeat is one.

    A wrong setting costs the same in each run, whereas Gloo's throughput varies by 20% between identical runs.
    """
    for _ in range(_RETEST_COUNT):
        comparison = compare_job(seed, long_timeout=True, round_s=_RETEST_ROUND_S)
        if comparison.outcome not in _RETESTED_OUTCOMES:
            break
    return comparison


def compare_jobs(seeds, worker_count, long_timeout, compare=compare_job):
    """Yield (seed, final Comparison) for each of `seeds`, in order of completion, from `worker_count` processes.

    Jobs that were slower or mispredicted are retested at the end, with fewer workers for less noise.
    """
    fork_context = multiprocessing.get_context("fork")
    retest_seeds = []
    with concurrent.futures.ProcessPoolExecutor(worker_count, fork_context) as pool:
        seed_by_future = {pool.submit(compare, seed, long_timeout): seed for seed in seeds}
        for future in concurrent.futures.as_completed(seed_by_future):
            seed, comparison = seed_by_future[future], future.result()
            if comparison.outcome in _RETESTED_OUTCOMES:
                retest_seeds.append(seed)
            else:
                yield seed, comparison
    if retest_seeds:
        print(f"Retesting the seeds that were slower or mispredicted: {' '.join(map(str, retest_seeds))}", flush=True)
        with concurrent.futures.ProcessPoolExecutor(min(_MAX_RETEST_WORKERS, worker_count), fork_context) as pool:
            yield from zip(retest_seeds, pool.map(_retest_job, retest_seeds), strict=True)


def _parse_seed_range(text):
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def main():
    """Compare the jobs whose seeds are on the command line. Return 1 if any is a regression, otherwise 0."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("seeds", nargs="+", type=_parse_seed_range, help="numbers, or ranges such as 0-299")
    parser.add_argument(
        "--launch-shapes", action="store_true", help="vary the launch, under Slurm too, not the network"
    )
    parser.add_argument("--workers", type=int, default=5, help="the number of jobs that run in parallel")
    parser.add_argument("--verbose", action="store_true", help="print the details of every job, not only regressions")
    parser.add_argument(
        "--long-timeout", action="store_true", help="wait longer for the runs without netpick, on a loaded machine"
    )
    args = parser.parse_args()
    if skip_reason := support.get_skip_reason() or library.get_skip_reason():
        sys.exit(f"The jobs cannot run on this machine: {skip_reason}")

    seeds = [seed for seed_range in args.seeds for seed in seed_range]
    outcome_counts = collections.Counter()
    compare = compare_launch_shape if args.launch_shapes else compare_job
    for seed, comparison in compare_jobs(seeds, args.workers, args.long_timeout, compare):
        outcome_counts[comparison.outcome] += 1
        prediction = f", reported {comparison.prediction} of NCCL's throughput" if comparison.prediction else ""
        print(f"{seed}: {comparison.outcome}{prediction}", flush=True)
        if args.verbose or comparison.outcome in _REGRESSION_OUTCOMES:
            print(comparison.details, flush=True)
    print(", ".join(f"{outcome}: {count}" for outcome, count in outcome_counts.most_common()))
    return int(any(outcome_counts[outcome] for outcome in _REGRESSION_OUTCOMES))


if __name__ == "__main__":
    sys.exit(main())
