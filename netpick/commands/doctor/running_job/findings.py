"""The diagnoses of a running job: a stalled link, a process that does not read, retransmits and a slow network."""

from collections.abc import Iterator, Mapping, Sequence

from netpick.commands.doctor.running_job import assessment
from netpick.commands.link_faults import truncate_lines
from netpick.diagnostics.codes import Code
from netpick.host.counters import get_link_mbit
from netpick.model import Diagnosis, Network, ProbeResults, group_by
from netpick.model.observation import Observation, PeerTraffic
from netpick.model.text import format_count, format_list, format_throughput
from netpick.selection.candidates import find_partial_networks

_MAX_LISTED_PROCESSES = 4
_MIN_RETRANSMIT_RATIO = 0.005
_MIN_RETRANSMITS = 20  # fewer may be one dropped burst
_FULL_SEGMENTS_PER_GBIT = 1e9 / 8 / 1448
_MIN_SPEEDUP = 1.5


def diagnose_stall(observation: Observation) -> Diagnosis | None:
    """Return `job-stalled-link` for all links on which the job's data is not acknowledged, if there are any."""
    stalled = [entry for entry in observation.traffic if entry.stalled_s]
    if not stalled:
        return None
    pairs = {frozenset((entry.node, entry.peer)) for entry in stalled}
    interfaces = format_list(entry.interface for entry in stalled)
    common_nodes = sorted(frozenset.intersection(*pairs))
    if len(pairs) == 1:
        location = f"between {format_list(common_nodes)}"
    elif common_nodes:
        location = f"between {common_nodes[0]} and {len(pairs)} other nodes"
    else:
        location = f"between {len(pairs)} pairs of nodes"
    duration_s = max(entry.stalled_s for entry in stalled)
    headline = f"the running job has been stalled for at least {duration_s:.0f} s on {interfaces}, {location}."
    observed = [
        f"{entry.node} ({entry.address}) -> {entry.peer} ({entry.peer_address}): no acknowledgement for "
        f"{entry.stalled_s:.0f} s, with {format_size(entry.unacked_bytes)} queued."
        for entry in stalled
    ]
    lines = (
        *truncate_lines(observed),
        "That path drops every packet in at least one direction, or its MTU-sized frames, or the peer is down.",
        "Check the cables, switch ports and firewall rules there. The job continues if the link returns in time.",
    )
    node_names = common_nodes or sorted(frozenset.union(*pairs))
    return Diagnosis(Code.JOB_STALLED_LINK, headline, lines, tuple(node_names), interfaces)


def diagnose_readers(observation: Observation) -> Iterator[Diagnosis]:
    """Yield `job-not-reading` for each process that holds up the job."""
    groups = group_by(assessment.list_blocking_readers(observation), lambda entry: (entry.node, entry.process))
    for (node_name, process), entries in list(groups.items())[:_MAX_LISTED_PROCESSES]:
        subject = f"{process.name} (pid {process.pid})" if process else "a process"
        lines = []
        if unread := [entry for entry in entries if entry.unread_bytes]:
            size = format_size(sum(entry.unread_bytes for entry in unread))
            senders = format_list(entry.peer for entry in unread)
            lines.append(f"It leaves {size} from {senders} in its receive queue, so the network delivered that data.")
        if process and process.is_stopped:
            headline = f"{subject} on {node_name} is stopped, and is not reading."
            lines += ["A signal or a debugger stopped it. To continue it:", f"  kill -CONT {process.pid}"]
        else:
            headline = f"{subject} on {node_name} is not reading."
            lines.append("It is busy or blocked elsewhere. If that lasts, look at its stack:")
            lines.append(f"  py-spy dump --pid {process.pid if process else 'PID'}")
        yield Diagnosis(Code.JOB_NOT_READING, headline, tuple(lines), (node_name,), entries[0].interface)


def diagnose_retransmits(observation: Observation) -> Iterator[Diagnosis]:
    """Yield `job-retransmits` if the job retransmits many segments on links that are not stalled."""
    lossy = sorted(filter(_is_lossy, observation.traffic), key=lambda entry: entry.retransmit_ratio, reverse=True)
    if not lossy:
        return
    interfaces = format_list(entry.interface for entry in lossy)
    observed = [
        f"{entry.node} -> {entry.peer}: {entry.retransmits} of {format_count(entry.sent_segments, 'segment')}."
        for entry in lossy
    ]
    headline = f"the running job retransmits up to {lossy[0].retransmit_ratio:.1%} of its segments on {interfaces}."
    lines = (
        *truncate_lines(observed),
        "The cause is packet loss or congestion. Run `netpick bench` after the job to tell which.",
    )
    pairs = [{entry.node, entry.peer} for entry in lossy]
    node_names = sorted(set.intersection(*pairs) or set.union(*pairs))
    yield Diagnosis(Code.JOB_RETRANSMITS, headline, lines, tuple(node_names), interfaces)


def compare_idle_networks(
    observation: Observation, results: ProbeResults, measured_gbit: Mapping[str, float]
) -> tuple[list[Diagnosis], list[str]]:
    """Compare the job's network with the idle ones, by `measured_gbit` if it has both keys, or else by link speed.

    Returns:
        `job-slow-network` if an idle network is much faster, and a note on those that could not be compared.
    """
    data_traffic = assessment.list_data_traffic(observation)
    is_active = any(entry.is_active for entry in data_traffic)
    may_use_rdma = observation.rdma_ports and not is_active
    if not data_traffic or len(results.nodes) == 1 or may_use_rdma or assessment.has_rdma_traffic(observation):
        return [], []
    job_interfaces = {(entry.node, entry.interface) for entry in data_traffic}
    used, idle = list[Network](), list[Network]()
    for partial_network in find_partial_networks(results.nodes):
        network = partial_network.network
        if len(partial_network.member_indices) < len(results.nodes) or network.is_link_local:
            continue
        if any(
            (node.name, each.name) in job_interfaces
            for node, each in zip(results.nodes, network.endpoints, strict=True)
        ):
            used.append(network)
        elif not assessment.get_network_traffic_gbit(observation, results, network):
            idle.append(network)
    if not used:
        return [], []

    def get_measured_gbit(network: Network) -> float:
        gbit = measured_gbit.get(network.key, 0.0)  # the probes shared the network with the job
        return gbit and gbit + assessment.get_network_traffic_gbit(observation, results, network)

    faster, not_compared = [], []
    for network in idle:
        for verb, get_gbit in (("carries", get_measured_gbit), ("has a link speed of", _get_nominal_gbit)):
            if (idle_gbit := get_gbit(network)) and all(used_gbits := [get_gbit(each) for each in used]):
                if idle_gbit >= _MIN_SPEEDUP * sum(used_gbits):
                    faster.append((idle_gbit, _diagnose_slow_network(used, network, verb, sum(used_gbits), idle_gbit)))
                break
        else:
            not_compared.append(network.label)
    if faster:
        return [max(faster, key=lambda entry: entry[0])[1]], []
    note = f"Whether the idle {format_list(not_compared)} would be faster for the job: a link speed is unknown."
    return [], [note] if not_compared and is_active else []


def format_size(byte_count: int) -> str:
    """Format `byte_count` in the largest binary unit of which it is at least one."""
    for unit, unit_bytes in (("MiB", 1 << 20), ("KiB", 1 << 10)):
        if byte_count >= unit_bytes:
            return f"{round(byte_count / unit_bytes, 1):g} {unit}"
    return format_count(byte_count, "byte")


def _diagnose_slow_network(
    used: Sequence[Network], idle: Network, verb: str, used_gbit: float, idle_gbit: float
) -> Diagnosis:
    used_label = format_list(network.label for network in used)
    headline = f"the running job uses {used_label}, while the faster {idle.label} is idle."
    lines = (
        f"{idle.label} {verb} {format_throughput(idle_gbit)}, and {used_label} {format_throughput(used_gbit)}.",
        f"Start the job with `netpick run`, and remove any setting that names {used_label}.",
    )
    return Diagnosis(Code.JOB_SLOW_NETWORK, headline, lines, network=used_label)


def _get_nominal_gbit(network: Network) -> float:
    return min(get_link_mbit(endpoint.interface) for endpoint in network.endpoints) / 1000


def _is_lossy(entry: PeerTraffic) -> bool:
    # Many tiny segments would hide the loss, so count at most the full segments that a second's bytes would fill.
    segment_count = min(entry.sent_segments, entry.gbit_per_s * _FULL_SEGMENTS_PER_GBIT)
    has_many = entry.retransmits >= max(_MIN_RETRANSMITS, _MIN_RETRANSMIT_RATIO * segment_count)
    return has_many and not entry.stalled_s
