"""Interprets an `Observation`: the state of the running job, the interfaces that it uses, and which are in use."""

from collections import Counter

from netpick.model import Network, ProbeResults
from netpick.model.device_status import DeviceActivity
from netpick.model.observation import JobState, JobSummary, Observation, PeerTraffic
from netpick.model.text import format_count, format_list, format_throughput

_MIN_TRAFFIC_GBIT = 0.001  # logins, monitoring and doctor's own rendezvous stay below this
_MIN_DATA_SHARE = 0.05  # an interface with less of the job's bytes carries only its control connections


def get_device_gbit(device: DeviceActivity) -> float:
    """Return the traffic of `device` in its busier direction, or 0 if its counters are not readable."""
    return max(device.rx_gbit_per_s or 0.0, device.tx_gbit_per_s or 0.0)


def has_traffic(device: DeviceActivity) -> bool:
    return get_device_gbit(device) >= _MIN_TRAFFIC_GBIT


def get_network_traffic_gbit(observation: Observation, results: ProbeResults, network: Network) -> float:
    """Return the traffic of the busiest interface of `network` before any probe."""
    members = {(node.rank, device) for node, device in zip(results.nodes, network.devices, strict=True)}
    devices = (device for device in observation.devices if (device.rank, device.status.name) in members)
    return max(map(get_device_gbit, devices), default=0.0)


def get_job_state(observation: Observation) -> JobState:
    """Return the state of the job's TCP connections. A cause takes precedence over its effects."""
    traffic = observation.traffic
    if not traffic:
        return "not found" if observation.is_complete else "unknown"
    if any(entry.stalled_s for entry in traffic):
        return "stalled"
    if list_blocking_readers(observation):
        return "blocked"
    if any(entry.is_active for entry in traffic):
        return "active"
    return "waiting" if any(entry.unacked_bytes or entry.retransmits for entry in traffic) else "idle"


def list_blocking_readers(observation: Observation) -> list[PeerTraffic]:
    """Return the entries whose process holds up the job: it is stopped, or leaves data unread while nothing moves."""
    traffic = observation.traffic
    if stopped := [entry for entry in traffic if entry.has_stopped_process]:
        return stopped
    if any(entry.is_active or entry.stalled_s for entry in traffic) or has_rdma_traffic(observation):
        return []
    readers = [entry for entry in traffic if entry.unread_bytes]
    # A rank that cannot send stops receiving too. The cause is at the end of that chain, unless it is a cycle.
    waiting_senders = {entry.peer for entry in readers}
    return [entry for entry in readers if entry.node not in waiting_senders] or readers


def list_data_traffic(observation: Observation) -> list[PeerTraffic]:
    """Return the entries on the interfaces that carry the job's data, as opposed to its control connections."""
    # Interfaces have different names on different nodes, so each node's are compared with each other.
    bytes_by_node: Counter[str] = Counter()
    bytes_by_interface: Counter[tuple[str, str]] = Counter()
    for entry in observation.traffic:
        bytes_by_node[entry.node] += entry.total_bytes
        bytes_by_interface[entry.node, entry.interface] += entry.total_bytes
    return [
        entry
        for entry in observation.traffic
        if bytes_by_interface[entry.node, entry.interface] > _MIN_DATA_SHARE * bytes_by_node[entry.node]
    ]


def has_rdma_traffic(observation: Observation) -> bool:
    return any(map(has_traffic, observation.rdma_ports))


def summarize_job(observation: Observation) -> JobSummary:
    """Return the job's state and interfaces, with sentences that claim no more than `observation` shows."""
    state = get_job_state(observation)
    data_traffic = list_data_traffic(observation)
    interfaces = tuple(sorted({entry.interface for entry in data_traffic}))
    notes = []
    if state == "not found":
        notes.append("No job has TCP connections to another node, in the network namespace that doctor runs in.")
    elif state != "unknown":
        sockets = format_count(observation.connection_count, "socket")
        if interfaces:
            notes.append(f"Its TCP traffic uses {format_list(interfaces)} ({sockets}).")
        else:
            notes.append(f"It is connected only to its store ({sockets}), so it may still be starting.")
    if state == "waiting":
        notes.append("No data moved, and some is waiting to be acknowledged. Run doctor again in a few seconds.")
    if state == "idle" and data_traffic:
        notes.append(_describe_idle_job(observation, min(entry.idle_s for entry in data_traffic)))
    if observation.rdma_ports:
        notes.append(_describe_rdma_traffic(observation))
    return JobSummary(state, interfaces, tuple(notes))


def _describe_idle_job(observation: Observation, idle_s: float) -> str:
    """Describe connections that last carried data `idle_s` ago. They prove nothing about data that bypasses TCP."""
    text = f"All its connections are idle, with empty queues, and last carried data {idle_s:.0f} s ago."
    if observation.rdma_ports or not observation.is_complete:
        return text
    return (
        f"{text} So it is not waiting for TCP. It may be computing. "
        "If it hangs, look for ranks whose collectives, or sends and receives, do not match."
    )


def _describe_rdma_traffic(observation: Observation) -> str:
    ports = observation.rdma_ports
    if has_rdma_traffic(observation):
        max_throughput = format_throughput(max(map(get_device_gbit, ports)))
        return f"RDMA ports carry up to {max_throughput}. Their counters do not show which process or peer that is."
    if any(port.tx_gbit_per_s is None for port in ports):
        return "Some RDMA ports have no readable traffic counters."
    return "The RDMA ports carry no traffic. Their counters cannot tell an idle job from a stalled one."
