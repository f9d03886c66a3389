"""`bench()` and `netpick bench`: the throughput and latency of every link in a cluster.

It uses the same rendezvous and probes as `configure()`. `runner` joins the job, `measurement` runs the tests,
`link_analysis`, `findings`, `threshold` and `baseline` interpret them, `terminal_report` and `html_report` draw the
`heatmap`, and `prometheus` exports the figures.
"""

import os
from collections.abc import Callable, Iterable
from datetime import timedelta

from netpick import options
from netpick.commands.bench.runner import run_bench
from netpick.commands.bench.workload import parse_workload
from netpick.job.joining import create_diagnostic_job
from netpick.model.reports import BenchResult, LinkResult
from netpick.net.worker import run_in_worker_thread

__all__ = ["BenchResult", "LinkResult", "bench"]


def bench(
    *,
    master: str | None = None,
    nnodes: int | None = None,
    node_rank: int | None = None,
    interfaces: str | Iterable[str] | None = None,
    timeout: float | timedelta | None = None,
    duration: float | None = None,
    streams: int | None = None,
    peers: int | None = None,
    all_pairs: bool = False,
    all_at_once: bool = False,
    min_gbit: float | None = None,
    baseline: BenchResult | str | os.PathLike[str] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> BenchResult:
    """Measure the links between the nodes. Call it once on each node, or on every rank.

    Args:
        master, nnodes, node_rank, interfaces, timeout: As for `configure()`.
        duration: The seconds for each sample. By default a sample ends once its throughput is stable.
        streams: The number of parallel TCP streams on each link.
        peers: The number of peers to measure each node against. The default is all up to 16 nodes, and 4 above that.
        all_pairs: Measure every pair of nodes, however large the cluster is.
        all_at_once: Also send from all nodes concurrently, which reveals an oversubscribed switch.
        min_gbit: A node passes only if its links reach this many Gbit/s. The result's `gate` says why one fails.
        baseline: An earlier result from node 0, or its saved file. The result's `regression` says what is worse now.
        progress: Called on node 0, from a worker thread, with the completed and the total number of rounds.

    Returns:
        On node 0 a result with every link, and elsewhere one with the node's own. If a node is lost or the run is
        interrupted, it holds the links that were measured until then, and `stopped` says why.
    """

    def run() -> BenchResult:
        job_options = options.parse_options(
            os.environ, master=master, nnodes=nnodes, node_rank=node_rank, interfaces=interfaces, timeout=timeout
        )
        workload = parse_workload(duration, streams, peers, all_pairs, all_at_once, min_gbit)
        job = create_diagnostic_job(os.environ, job_options)
        result, _ = run_bench(job, workload, progress or (lambda completed, total: None), baseline)
        return result

    # Signal handlers run in the caller's thread, so their exceptions are never mistaken for netpick's own errors.
    return run_in_worker_thread(run, return_on_interrupt=True)
