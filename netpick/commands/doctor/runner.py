"""Runs `doctor`: a rendezvous, the observation of a running job, a job's probes, and each additional check."""

import functools
from typing import NamedTuple

from netpick import host, rdma
from netpick.commands import device_findings, packet_loss
from netpick.commands.doctor import (
    bus_bandwidth,
    collective,
    name_resolution,
    networks_in_use,
    node_checks,
    packet_capture,
    packet_checks,
    reporting,
    ring,
)
from netpick.commands.doctor.packet_checks import MasterPortMonitor
from netpick.commands.doctor.running_job import assessment, observer
from netpick.diagnostics.codes import Code
from netpick.errors import LaunchError, MeetingError, NetpickError
from netpick.host import counters
from netpick.job.joining import Job, join_job
from netpick.job.probe_loop import run_probe_loop
from netpick.model import NodeConfig, codec
from netpick.model.doctor_report import CheckResults, DoctorReport
from netpick.model.observation import Observation
from netpick.net.event_loop import EventLoop
from netpick.node_name import get_node_name
from netpick.output import saving
from netpick.probe.coordinator import ProbeCoordinator, start_probing
from netpick.rendezvous import RequestHandlers
from netpick.selection.decider import Decider, Decision


class DoctorOutcome(NamedTuple):
    """The result of `doctor` in one process.

    Attributes:
        report: The leader's report, or this node's own if the rendezvous failed.
        is_reporter: Whether this process reports for the job: global rank 0, or any process if the rendezvous failed.
        survey_json: The file for `netpick explain`. It is empty except on the leader.
    """

    report: DoctorReport
    is_reporter: bool
    survey_json: bytes = b""


def run_doctor(job: Job, is_passive: bool = False, min_busbw: float = 0.0) -> DoctorOutcome:
    """Join the other processes of `job` and run all checks, or with `is_passive` only those that send no test traffic.

    A failed rendezvous is returned as the report's `fault`. So is a bus bandwidth below `min_busbw` GB/s.
    """
    monitor = MasterPortMonitor(job.launch)
    survey_json = b""
    observation = None
    try:
        with join_job(job, "doctor", functools.partial(_create_handlers, job, monitor)) as session:
            monitor.stop()
            if session.is_leader:
                coordinator = start_probing(session, job.launch)  # it sends only through the store
                observation = observer.observe_cluster(session, coordinator.results.nodes, job.launch.endpoint.port)
                checks = _run_checks(job, coordinator, observation, is_passive) + CheckResults(min_busbw=min_busbw)
                survey_json = saving.encode_survey(coordinator.results, checks)
                report_json = codec.encode(reporting.build_report(coordinator.results, checks)).decode()
                session.send_node_configs([NodeConfig(report_json=report_json)])
            node_config = session.node_config
    except (LaunchError, MeetingError) as error:
        return DoctorOutcome(_build_local_report(job, error, monitor, observation), is_reporter=True)
    # The leader has applied only its own threshold.
    report = bus_bandwidth.apply_threshold(codec.decode(DoctorReport, node_config.report_json), min_busbw)
    return DoctorOutcome(report, node_config.rank_info.is_global_rank_zero, survey_json)


def _run_checks(job: Job, coordinator: ProbeCoordinator, observation: Observation, is_passive: bool) -> CheckResults:
    """On the leader, run the checks that follow `observation`. The probes' results stay in `coordinator`."""
    session, nodes = coordinator.session, coordinator.results.nodes
    uses_other_port = session.store_port != job.launch.endpoint.port
    checks = CheckResults(
        master_port_in_use=uses_other_port and not job.launch.is_single_node,
        observation=observation,
        is_passive=is_passive,
    )
    if is_passive:
        devices = list(observation.devices)
    else:
        checks += _run_active_checks(coordinator, observation, checks.master_port_in_use)
        devices = observer.list_new_errors(session, nodes)  # a damaged link may have errors only under load
    return checks + CheckResults(tuple(device_findings.diagnose_error_counters(observation.nodes, devices)))


def _run_active_checks(
    coordinator: ProbeCoordinator, observation: Observation, master_port_in_use: bool
) -> CheckResults:
    """Probe every network, and run the checks that a job's own start does not."""
    session = coordinator.session
    coordinator.results = rdma.probe_fabric(session, coordinator.results, full_check=True)
    decider = Decider(coordinator.results, full_check=True)
    results = run_probe_loop(coordinator, decider)
    decision = decider.make_decision(results)

    checks = node_checks.check_shared_memory(session, results)
    if len(results.nodes) == 1:
        physical_names = [device.name for device in counters.read_snapshot().devices if device.driver]
        checks += node_checks.check_links(results.nodes[0], physical_names)
        checks += CheckResults(not_checked=("Throughput and packet loss: they need a second node.",))
    # Other traffic competes with the ring's, and its congestion drops the loss probe's packets too.
    keys_in_use = networks_in_use.find_networks_in_use(observation, results, decision)
    selected_networks = [row.network for row in decision.rows if row.chosen and len(results.nodes) > 1]
    if not any(network.key in keys_in_use for network in selected_networks):
        checks += _check_ring(coordinator, decision)
    for network in selected_networks:
        if network.key not in keys_in_use:
            checks += CheckResults(tuple(packet_loss.check_packet_loss(coordinator, network)))
    checks += name_resolution.check_cluster_dns(session, results)
    checks += packet_checks.check_failed_networks(coordinator, decision)
    if not decision.fault:
        is_beside_job = master_port_in_use or bool(observation.traffic) or assessment.has_rdma_traffic(observation)
        checks += collective.check_all_reduce(session, results, decision, is_beside_job, keys_in_use)
    return checks


def _check_ring(coordinator: ProbeCoordinator, decision: Decision) -> CheckResults:
    """Measure the ring on the first selected network. Rails carry equal shares, so one represents all of them."""
    results = coordinator.results
    network = next((row.network for row in decision.rows if row.chosen), None)
    if network is None or decision.control_only or len(results.nodes) < ring.MIN_RING_NODES:
        return CheckResults()
    rtt_s = min((check.max_rtt_s for check in results.connectivity_checks if check.network == network.key), default=0.0)
    measured_ring = ring.measure_ring(coordinator, network, network.label, tuple(range(len(results.nodes))), rtt_s)
    if measured_ring is None:
        return CheckResults(not_checked=("The ring order: its throughput was CPU-limited.",))
    return CheckResults(ring=measured_ring)


def _build_local_report(
    job: Job, error: NetpickError, monitor: MasterPortMonitor, observation: Observation | None
) -> DoctorReport:
    """Return what this node can check by itself after the rendezvous failed with `error`.

    The link that stalls a job may also break the rendezvous. So without an earlier `observation`, it takes its own.
    """
    if observation is None:
        observation = observer.observe_this_node(host.describe_node(job.environ, job.options), job.launch.endpoint.port)
    node_name, master_hosts = get_node_name(), job.launch.endpoint.hosts
    checks = CheckResults()
    if master_hosts:
        checks += CheckResults(name_resolution.check_local_dns(master_hosts[0]).findings)
    if error.code == Code.LAUNCH_MISSING:
        checks += monitor.get_results(node_name, has_other_node_joined=node_name not in error.diagnosis.nodes)
    return reporting.build_local_report(node_name, job.launch.launcher, error.diagnosis, checks, observation)


def _create_handlers(job: Job, monitor: MasterPortMonitor, loop: EventLoop) -> RequestHandlers:
    """Start `monitor`, and return the handlers for the leader's requests.

    The handlers block in threads, so that `loop` keeps responding to probes.
    """
    monitor.start(loop)  # join_job() exposes its loop only to this callback
    return {
        **observer.NodeObserver(loop).handlers,
        node_checks.READ_SHARED_MEMORY: lambda _: node_checks.read_shared_memory(job.environ),
        name_resolution.CHECK_DNS: lambda master: loop.call_in_thread(lambda: name_resolution.check_local_dns(master)),
        packet_capture.PREPARE_CAPTURE: lambda _: loop.call_in_thread(packet_capture.prepare_capture),
        packet_capture.RUN_CAPTURE: lambda request: loop.call_in_thread(
            lambda: packet_capture.handle_capture_request(request)
        ),
        **collective.NodeWorker(loop, job.environ).handlers,
    }
