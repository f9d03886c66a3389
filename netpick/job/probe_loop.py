"""The leader's probe loop: run the probes that the decider requests until it can decide."""

import time
from collections.abc import Sequence

from netpick import rdma
from netpick.errors import create_error
from netpick.job.joining import Job
from netpick.model import NodeConfig, ProbeResults
from netpick.model.probe_requests import PathScanRequest, ThroughputRequest
from netpick.output import log
from netpick.probe.coordinator import ProbeCoordinator, start_probing
from netpick.rendezvous import LeaderSession
from netpick.selection.decider import Decider

_RETRY_TIMEOUT_S = 30.0  # a firewall rule or a link that is still being set up works by then
_DIAGNOSIS_TIME_S = 0.5  # collecting the details of a failure must still fit into the job's timeout
# Only a bug reaches this limit. The longest correct run is the retry timeout plus some seconds of probes.
_LOOP_TIMEOUT_S, _LOOP_TIMEOUT_PER_NODE_S = 120.0, 0.25


def probe_and_decide(session: LeaderSession, job: Job) -> Sequence[NodeConfig]:
    """Probe the nodes of `session`, and return one NodeConfig for each. Raises NetpickError if `job` cannot run."""
    retry_timeout_s = min(_RETRY_TIMEOUT_S, session.remaining_timeout_s - _DIAGNOSIS_TIME_S)
    coordinator = start_probing(session, job.launch, retry_timeout_s=retry_timeout_s)
    coordinator.results = rdma.probe_fabric(session, coordinator.results)
    decider = Decider(coordinator.results)
    results = run_probe_loop(coordinator, decider)
    if job.options.save:
        from netpick.output import saving

        saving.write_file_or_warn(job.options.save, saving.encode_survey(results, None))
    decision = decider.make_decision(results)
    if decision.fault:
        log.debug("decision: the job cannot run: %s", decision.fault.code)
        raise create_error(decision.fault)
    for row in decision.rows:
        log.debug("decision: %s: %s", row.network.label, row.reason)
    return decision.node_configs


def run_probe_loop(coordinator: ProbeCoordinator, decider: Decider, timeout_s: float | None = None) -> ProbeResults:
    """Run each request of `decider` on `coordinator`, and return the complete results.

    Raises:
        TimeoutError: `decider` still has requests after `timeout_s`, which by default grows with the node count.
    """
    if timeout_s is None:
        timeout_s = _LOOP_TIMEOUT_S + _LOOP_TIMEOUT_PER_NODE_S * len(coordinator.results.nodes)
    deadline = time.monotonic() + timeout_s
    has_warned = False
    while request := decider.get_next_request(coordinator.results):
        if time.monotonic() >= deadline:
            raise TimeoutError(f"the probe loop did not finish in {timeout_s:.0f} s, and still requests {request}")
        if isinstance(request, ThroughputRequest):
            coordinator.measure_throughput(request)
            continue
        if isinstance(request, PathScanRequest):
            coordinator.scan_paths(request)
            continue
        if request.is_final_attempt and not has_warned:
            has_warned = True
            _broadcast_likely_error(coordinator, decider)
        coordinator.check_connectivity(request)
    _collect_failure_details(coordinator, decider)
    return coordinator.results


def _broadcast_likely_error(coordinator: ProbeCoordinator, decider: Decider) -> None:
    """Show every rank the error that the job will get unless the final retries succeed."""
    _collect_failure_details(coordinator, decider)
    if diagnosis := decider.make_decision(coordinator.results).fault:
        coordinator.session.broadcast_warning(diagnosis)


def _collect_failure_details(coordinator: ProbeCoordinator, decider: Decider) -> None:
    results = coordinator.results
    has_failures = any(check.failed_count for check in results.connectivity_checks)
    if has_failures and (networks := decider.list_networks_to_diagnose(results)):
        coordinator.collect_failure_details(networks)
