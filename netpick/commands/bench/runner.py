"""Runs `bench` in one process: joins the job, and on the leader measures the links and distributes the result."""

import time
from dataclasses import replace

import netpick
from netpick.commands.bench import device_monitor, threshold
from netpick.commands.bench.baseline import Baseline, BaselineSource, apply_baseline, load_result
from netpick.commands.bench.measurement import LinkBenchmark, ProgressCallback
from netpick.commands.bench.workload import Workload
from netpick.diagnostics.codes import Code
from netpick.errors import MeetingError, create_error, create_usage_error
from netpick.job.joining import Job, join_job
from netpick.launch import master_lookup
from netpick.model import Diagnosis, NodeConfig, ProbeResults, codec
from netpick.model.reports import BenchResult
from netpick.output import saving
from netpick.probe.coordinator import ProbeCoordinator, start_probing
from netpick.rendezvous import LeaderSession, RequestHandlers, RequestType
from netpick.selection import connectivity_errors

_PEER_TIMEOUT_S = 5.0  # short, because a user is waiting and a partial result stops no job
_GET_SLURM_NAME = RequestType("slurm-name", bool, str)  # Slurm's node name, which may differ from the host name


def run_bench(
    job: Job, workload: Workload, progress: ProgressCallback, baseline_source: BaselineSource | None = None
) -> tuple[BenchResult, bool]:
    """Join the other processes of `job`, and run `workload`.

    Only the leader reads `baseline_source`, the earlier result to compare with.

    Returns:
        The result, and whether this process was the leader. Only the leader's result has every link.
    """
    handlers: RequestHandlers = {_GET_SLURM_NAME: lambda _: job.environ.get("SLURMD_NODENAME", "")}
    if baseline_source is not None and master_lookup.is_leader_node(job.launch):
        baseline_source = load_result(baseline_source)  # an unreadable file fails before the other nodes are awaited
    with join_job(job, "bench", lambda loop: {**handlers, **device_monitor.create_handlers(loop)}) as session:
        if not session.is_leader:
            return codec.decode(BenchResult, session.node_config.report_json), False
        coordinator = start_probing(session, job.launch)
        probe_results = coordinator.results
        slurm_names = _request_slurm_names(session, probe_results)

        earlier = None if baseline_source is None else load_result(baseline_source)
        is_comparable = earlier and earlier.streams == workload.streams
        baseline = Baseline(earlier, probe_results.node_names) if earlier and is_comparable else None
        result = _measure_links(session, coordinator, workload, progress, baseline)
        result = apply_baseline(result, earlier) if earlier else result
        result = add_metadata(replace(result, slurm=bool(slurm_names)))
        result = threshold.apply_threshold_check(result, probe_results.nodes[0].options.interface_patterns)
        result = threshold.apply_host_names(result, slurm_names or probe_results.node_names)

        node_reports = (codec.encode(_extract_node_result(result, node.rank)) for node in probe_results.nodes)
        session.send_node_configs([NodeConfig(report_json=report.decode()) for report in node_reports])
    return result, True


def add_metadata(result: BenchResult) -> BenchResult:
    """Return `result` with the current time and netpick's version."""
    return replace(result, time=saving.format_current_time(), release=netpick.__version__)


def _request_slurm_names(session: LeaderSession, probe_results: ProbeResults) -> list[str]:
    """Return the Slurm node names by node rank, or [] unless every node has its own."""
    replies = session.broadcast_request(_GET_SLURM_NAME, True, _PEER_TIMEOUT_S)
    names_by_rank = {probe_results.nodes[index].rank: name for index, name in replies.items()}
    distinct_names = set(names_by_rank.values()) - {""}
    if len(distinct_names) != len(probe_results.nodes):  # mpirun copies one node's SLURMD_NODENAME to all nodes
        return []
    return [names_by_rank[rank] for rank in sorted(names_by_rank)]


def _measure_links(
    session: LeaderSession,
    coordinator: ProbeCoordinator,
    workload: Workload,
    progress: ProgressCallback,
    baseline: Baseline | None,
) -> BenchResult:
    """Run `workload` on the leader. A lost node or a KeyboardInterrupt gives a partial result, with `stopped` set."""
    nodes = coordinator.results.nodes
    if len(nodes) < 2:
        raise create_usage_error(
            "bench needs at least two nodes.", "Pass --hosts, or --master and --nnodes on each node, or use srun."
        )
    session.peer_timeout_s = _PEER_TIMEOUT_S
    benchmark = LinkBenchmark(coordinator, workload, progress, baseline)
    stop_reason, is_interrupted = None, False
    start_time = time.monotonic()
    try:
        benchmark.run()
    except MeetingError as error:
        stop_reason = error.diagnosis
    except KeyboardInterrupt:
        leader_name = nodes[0].name
        stop_reason = Diagnosis(Code.RENDEZVOUS_RANK_LOST, f"{leader_name} was interrupted.", nodes=(leader_name,))
        is_interrupted = True

    result = benchmark.build_result()
    if not stop_reason and not result.in_use and all(link.broken for link in result.links):
        lines = (*result.notes, "Run `netpick doctor` with the same flags to find the cause.")
        unreachable = Diagnosis(Code.NETWORK_UNREACHABLE, "no two nodes reach each other.", lines, result.nodes)
        cause = next((finding for finding in result.findings if finding.code == Code.NETWORK_DUPLICATE), unreachable)
        raise create_error(connectivity_errors.check_interfaces_option(coordinator.results) or cause)
    elapsed_s = round(time.monotonic() - start_time, 3)
    return replace(result, seconds=elapsed_s, stopped=stop_reason, interrupted=is_interrupted)


def _extract_node_result(result: BenchResult, rank: int) -> BenchResult:
    """Return the part of `result` that node `rank` receives: all findings, its devices and its outgoing links."""
    tcp_links = tuple(link for link in result.links if link.src == rank)
    rdma_links = tuple(link for link in result.rdma if link.src == rank)
    in_use_links = tuple(link for link in result.in_use if link.src == rank)
    devices = tuple(device for device in result.devices if device.rank == rank)
    result = replace(result, links=tcp_links, rdma=rdma_links, in_use=in_use_links, devices=devices)
    return replace(result, all_at_once=(), ring=None, interrupted=False)
