"""Builds the report of `doctor` and `explain` from probe results and check results. Does no I/O."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from netpick.backends import BACKEND_RULES, BackendRules, gloo, nccl
from netpick.commands import device_findings
from netpick.commands.doctor import bus_bandwidth, networks_in_use, ring
from netpick.commands.doctor.running_job import assessment
from netpick.commands.doctor.running_job import findings as job_findings
from netpick.diagnostics.codes import Code
from netpick.host.counters import get_link_mbit
from netpick.model import Diagnosis, NetworkInfo, Node, NodeConfig, ProbeResults, addresses, group_by
from netpick.model.doctor_report import CANNOT_RUN_CONCLUSION, CheckResults, DoctorReport
from netpick.model.observation import JobState, Observation
from netpick.model.reports import Ring
from netpick.model.text import format_list, format_throughput
from netpick.selection.candidates import list_usable_endpoints
from netpick.selection.decider import Decider, Decision
from netpick.selection.rdma import report as rdma_report

_MAX_LISTED_DEFAULTS = 4
_MAX_LISTED_INTERFACES = 6
_PASSIVE_NOTE = "Connectivity, throughput, DNS and a real all-reduce: --passive sends no test traffic."
_STALLED_CONCLUSION = "The running job hangs until that link is repaired."
_PASSIVE_CONCLUSIONS: dict[JobState, str] = {
    "unknown": "The connections could not be read, so nothing is known about a running job.",
    "not found": "No running job was found.",
    "stalled": _STALLED_CONCLUSION,
    "blocked": "A process holds up the running job. None of its TCP connections is stalled.",
    "active": "The running job is moving data, and none of its TCP connections is stalled.",
    "waiting": "The running job moved no data over TCP, and it is too early to call a link stalled.",
    "idle": "The running job's TCP connections are idle, and none is stalled.",
}
_NO_CHECKS = CheckResults(not_checked=("DNS, packets and a real all-reduce: only `netpick doctor` checks them.",))


def build_report(results: ProbeResults, checks: CheckResults | None) -> DoctorReport:
    """Return the report for `results`. `checks` is None for a survey that a job saved, as opposed to `doctor`."""
    if checks and checks.observation and checks.is_passive:
        return _build_passive_report(results, checks, checks.observation)
    decision = Decider(results, full_check=checks is not None).make_decision(results)
    report = _build_probe_report(results, checks or _NO_CHECKS, decision)
    if not checks or not checks.observation:
        return report
    measured_gbit = {row.network.key: row.gbit for row in decision.rows if row.gbit}
    report = _add_running_job(report, checks.observation, results, measured_gbit)
    return bus_bandwidth.apply_threshold(report, checks.min_busbw)


def build_local_report(
    node_name: str, launcher: str, error: Diagnosis, checks: CheckResults, observation: Observation
) -> DoctorReport:
    """Return the report of `node_name` after its rendezvous failed with `error`, which stays the report's `fault`."""
    stall = job_findings.diagnose_stall(observation)
    return DoctorReport(
        nodes=(node_name,),
        launcher=launcher,
        fault=error,
        findings=(*([stall] if stall else []), *job_findings.diagnose_readers(observation), *checks.findings),
        not_checked=(*checks.not_checked, "The networks, because the rendezvous did not complete."),
        job=assessment.summarize_job(observation),
        observation=observation,
    )


def _build_passive_report(results: ProbeResults, checks: CheckResults, observation: Observation) -> DoctorReport:
    """Return the report of --passive. It fails if a link is stalled, or if that could not be checked on every node."""
    conclusion = _PASSIVE_CONCLUSIONS[assessment.get_job_state(observation)]
    if observation.traffic and not observation.is_complete:
        conclusion += " That covers only the nodes whose connections could be read."
    report = DoctorReport(
        nodes=results.node_names,
        launcher=results.launcher,
        conclusion=conclusion,
        is_healthy=observation.is_complete,
        findings=checks.findings,
        not_checked=(*checks.not_checked, _PASSIVE_NOTE),
        rendezvous_completed=True,
        is_passive=True,
    )
    return _add_running_job(report, observation, results, measured_gbit={})


def _add_running_job(
    report: DoctorReport, observation: Observation, results: ProbeResults, measured_gbit: Mapping[str, float]
) -> DoctorReport:
    """Return `report` with what `observation` shows. `measured_gbit` has the probes' results, by network key."""
    slow_network, notes = job_findings.compare_idle_networks(observation, results, measured_gbit)
    findings = (
        *job_findings.diagnose_readers(observation),
        *job_findings.diagnose_retransmits(observation),
        *slow_network,
    )
    stall = job_findings.diagnose_stall(observation)
    if stall and len(results.nodes) == 1 and not report.is_passive:
        findings, stall = (stall, *findings), None  # a prolog must not fail this node because a job's peer is down
    job = assessment.summarize_job(observation)
    if findings and report.is_healthy and not report.is_passive:
        report = replace(report, conclusion="A new job can run, but see the warnings above.")
    report = replace(
        report,
        findings=(*findings, *report.findings),
        not_checked=(*observation.not_checked, *notes, *report.not_checked),
        job=job,
        observation=observation,
    )
    if stall:  # it takes precedence over the probes' error
        findings = (*report.findings, *([report.fault] if report.fault else []))
        return replace(report, fault=stall, findings=findings, is_healthy=False, conclusion=_STALLED_CONCLUSION)
    return report


def _build_probe_report(results: ProbeResults, checks: CheckResults, decision: Decision) -> DoctorReport:
    """Return the report on the networks, for a job that would start now."""
    decision, in_use_notes = networks_in_use.withdraw_measurements(checks.observation, results, decision)
    fabric = rdma_report.build_fabric_report(results)
    fault = decision.fault or checks.fault
    findings = (
        *map(_reword_for_new_job, decision.warnings),
        *(_diagnose_devices(results, decision) if checks.observation else ()),
        *_diagnose_slow_nodes(results, decision, checks.ring),
        *ring.diagnose_ring(checks.ring, results.node_names),
        *([decision.slow_preset] if decision.slow_preset else []),
        *decision.notes,
        *fabric.findings,
        *checks.findings,
        *_diagnose_offline_node(results),
    )
    backend = results.backend if decision.fault else decision.backend
    node_config = decision.node_configs[results.rank_zero_index] if decision.node_configs else NodeConfig()
    supported_backends: list[BackendRules] = [nccl, gloo] if nccl.is_supported_on(results.nodes) else [gloo]
    return DoctorReport(
        nodes=results.node_names,
        launcher=results.launcher,
        backend=f"{backend} ({'stated' if results.backend_is_explicit else 'guessed'})",
        networks=tuple(_describe_networks(results, decision)),
        backend_defaults=tuple(line for rules in supported_backends for line in _describe_defaults(results, rules)),
        summary=decision.summary,
        conclusion=_format_conclusion(results, decision, checks, fabric.fault, bool(findings), bool(in_use_notes)),
        is_healthy=not fault and not fabric.fault and checks.all_reduce != "failed",
        variables=node_config.kept_variables | node_config.new_values,
        edits=node_config.edits,
        fault=fault,
        findings=findings,
        not_checked=(*in_use_notes, *checks.not_checked, *fabric.not_checked),
        all_reduce=checks.all_reduce,
        all_reduce_timing=checks.all_reduce_timing,
        adapters=fabric.adapters,
        streams=node_config.streams,
        stream_gain=node_config.stream_gain,
        auto_streams_gain=decision.auto_streams_gain,
        ring=checks.ring,
        rendezvous_completed=True,
    )


def apply_host_names(report: DoctorReport, hosts: Sequence[str], host_failures: Sequence[Diagnosis]) -> DoctorReport:
    """Return `report` with what only the `--hosts` client knows.

    Args:
        report: Node 0's report.
        hosts: The user's `--hosts` entries, by node rank.
        host_failures: The diagnoses of the hosts on which netpick could not be started.
    """
    report = replace(report, findings=(*host_failures, *ring.apply_host_names(report.findings, report.ring, hosts)))
    if not host_failures or not report.rendezvous_completed:
        return report
    failed_hosts = format_list(host for failure in host_failures for host in failure.nodes)
    other_nodes_status = (
        "The other nodes can run a job." if report.is_healthy and not report.is_passive else report.conclusion
    )
    conclusion = f"A job on all the hosts cannot start without {failed_hosts}. {other_nodes_status}"
    return replace(report, is_healthy=False, conclusion=conclusion)


def _reword_for_new_job(warning: Diagnosis) -> Diagnosis:
    """Return `warning`, which is worded for a job that is starting, so that it is not read as about a running one."""
    return dataclasses.replace(warning, headline=warning.headline.replace("the job runs on", "a new job would run on"))


def _diagnose_devices(results: ProbeResults, decision: Decision) -> Iterator[Diagnosis]:
    """Yield the findings on link speeds below the other nodes', and on duplicate addresses on a faster network."""
    if len(results.nodes) == 1 or decision.fault:
        return
    for row in decision.rows:
        if row.works:
            endpoints = zip(results.nodes, row.network.endpoints, strict=True)
            mbit_by_rank = device_findings.get_comparable_speeds({node.rank: end.interface for node, end in endpoints})
            yield from device_findings.diagnose_link_speeds(results.node_names, row.network.label, mbit_by_rank)
    selected_endpoints = [endpoint for row in decision.rows if row.chosen for endpoint in row.network.endpoints]
    used_mbit = min((end.interface.mbit or end.interface.sysfs_mbit for end in selected_endpoints), default=0)
    yield from device_findings.diagnose_duplicate_addresses(results, used_mbit)


def _diagnose_slow_nodes(results: ProbeResults, decision: Decision, measured_ring: Ring | None) -> Iterator[Diagnosis]:
    """Yield `network-slow-node` for each network's slow node, unless it was fast with others in `measured_ring`."""
    fast_nodes = set()
    if measured_ring:
        fast_nodes = {(measured_ring.network, results.node_names[rank]) for rank in ring.find_fast_nodes(measured_ring)}
    for row in decision.rows:
        label = row.network.label
        if not (row.slow_node and row.gbit and row.others_gbit) or (label, row.slow_node) in fast_nodes:
            continue
        effect = "It limits the throughput of the whole job." if row.chosen else f"So {label} was not selected."
        lines = (
            f"It reaches {format_throughput(row.gbit)}, and the other nodes {format_throughput(row.others_gbit)}. "
            f"{effect}",
            "Check its negotiated link speed and its cable. `netpick bench` measures every link.",
        )
        yield Diagnosis(Code.NETWORK_SLOW_NODE, f"{row.slow_node} is slow on {label}.", lines, (row.slow_node,), label)


def _diagnose_offline_node(results: ProbeResults) -> Iterator[Diagnosis]:
    """Yield `network-unreachable` for a single node that has no usable address, or only link-local ones."""
    if len(results.nodes) != 1:
        return
    (node,) = results.nodes
    if all(addresses.needs_scope(endpoint.address) for endpoint in list_usable_endpoints(node, "gloo")):
        headline = f"{node.name} has no address that another node could reach."
        lines = ("A single-node job will run. For a multi-node job, bring an interface up with an address.",)
        yield Diagnosis(Code.NETWORK_UNREACHABLE, headline, lines, (node.name,))


def _describe_networks(results: ProbeResults, decision: Decision) -> Iterator[NetworkInfo]:
    """Yield each network with node 0's address on it. A single node has no networks, so yield its interfaces."""
    if len(results.nodes) == 1:
        yield from _describe_interfaces(results.nodes[0])
        return
    for row in decision.rows:
        address = row.network.endpoints[results.rank_zero_index].address
        yield NetworkInfo(row.network.label, address, row.chosen, row.gbit, row.reason)


def _describe_interfaces(node: Node) -> Iterator[NetworkInfo]:
    for interface in node.interfaces:
        state = f"up, MTU {interface.mtu}" if interface.is_up else "down"
        if interface.is_up and (mbit := get_link_mbit(interface)):
            state += f", link speed {mbit} Mbit/s"
        address = min(interface.addresses, key=addresses.needs_scope)  # Windows lists the link-local address first
        yield NetworkInfo(interface.name, address, chosen=False, gbit_per_s=None, reason=state)


def _describe_defaults(results: ProbeResults, rules: BackendRules) -> Iterator[str]:
    """Yield one sentence for each distinct set of interfaces that the backend of `rules` uses without netpick."""
    nodes_by_default = group_by(results.nodes, lambda node: _format_default_interfaces(node, rules))
    is_uniform = len(nodes_by_default) == 1 and len(results.nodes) > 1
    for default, nodes in list(nodes_by_default.items())[:_MAX_LISTED_DEFAULTS]:
        node_list = "every node" if is_uniform else format_list(node.name for node in nodes)
        yield f"{rules.DISPLAY_NAME} would use {default} on {node_list}."


def _format_default_interfaces(node: Node, rules: BackendRules) -> str:
    """Return the object of "<backend> would use ... on <node>"."""
    endpoints = rules.get_default_endpoints(node)
    if not endpoints and rules.get_preset_endpoints(node) is None:
        return "an address that was not looked up"
    if not endpoints:
        return "no interface, and fail,"
    if addresses.is_loopback(endpoints[0].address):
        return f"{endpoints[0].address}, which no other node can reach,"
    return format_list((endpoint.name for endpoint in endpoints), _MAX_LISTED_INTERFACES)


def _format_conclusion(
    results: ProbeResults,
    decision: Decision,
    checks: CheckResults,
    rdma_fault: str,
    has_findings: bool,
    is_in_use: bool,
) -> str:
    """Return the report's last paragraph, which states the most severe result."""
    node_count, backend = len(results.nodes), BACKEND_RULES[decision.backend].DISPLAY_NAME
    if decision.fault and decision.fault.code == Code.NETWORK_TOO_SLOW:
        min_throughput = format_throughput(results.min_gbit)
        return f"The nodes reach each other, but a job that asks for {min_throughput} with min_gbit would not start."
    if decision.fault and decision.fault.code == Code.NETWORK_IN_USE:
        return "The nodes reach each other, but their throughput is not verified."
    if decision.fault:
        return CANNOT_RUN_CONCLUSION
    if checks.fault:
        return f"This node fails --min-gbit {results.min_gbit:g}."
    if rdma_fault:
        return rdma_fault
    if checks.all_reduce == "failed":
        return f"The probes passed, but a real {backend} all-reduce failed."
    if decision.missing_data_note:
        return f"{decision.missing_data_note} Run `netpick doctor` on the nodes to measure again."
    if node_count == 1:
        status = "Its link speed is not verified" if checks.is_threshold_unchecked else "This node is healthy"
        status = "See the warnings above" if has_findings else status
        return f"{status}. To check a job's network, run `netpick doctor --master HOST --nnodes N` on each node."
    if checks.all_reduce == "not run":
        return f"All {node_count} nodes reach each other. No all-reduce was run."
    status = "A job can run, but a network in use was not measured" if is_in_use else "The network is healthy"
    status = "A job can run, but see the warnings above" if has_findings else status
    return f"{status}: a real {backend} all-reduce across all {node_count} nodes returned the correct sum."
