"""Withdraws the throughput results of networks that carried other traffic, since the probes got only a share."""

from msgspec.structs import replace

from netpick.commands.doctor.running_job.assessment import get_device_gbit, get_network_traffic_gbit
from netpick.diagnostics.codes import Code
from netpick.model import Diagnosis, ProbeResults
from netpick.model.observation import Observation
from netpick.model.text import format_list, format_throughput
from netpick.selection.decider import Decision
from netpick.selection.summary import NetworkRow

STATUS = "in use, not measured"
_MIN_TRAFFIC_SHARE = 0.1  # less than this fraction of the measured throughput is within its noise


def find_networks_in_use(
    observation: Observation | None, results: ProbeResults, decision: Decision
) -> dict[str, float]:
    """Return the other traffic, in Gbit/s, of each measured network of `decision` that had much of it, by its key."""
    if observation is None:
        return {}
    return {
        row.network.key: traffic_gbit
        for row in decision.rows
        if row.gbit is not None
        and (traffic_gbit := get_network_traffic_gbit(observation, results, row.network))
        > _MIN_TRAFFIC_SHARE * row.gbit
    }


def withdraw_measurements(
    observation: Observation | None, results: ProbeResults, decision: Decision
) -> tuple[Decision, list[str]]:
    """Return `decision` without what it concluded from networks in use, and a note for each of those networks."""
    traffic_by_key = find_networks_in_use(observation, results, decision)
    rows_in_use = [row for row in decision.rows if row.network.key in traffic_by_key]
    notes = [
        f"The throughput and packet loss of {row.network.label}: it carries "
        f"{format_throughput(traffic_by_key[row.network.key])} of other traffic."
        for row in rows_in_use
    ]
    # One that was not selected matters only if it would have won without that traffic.
    selected_gbit = max((row.gbit or 0.0 for row in decision.rows if row.chosen), default=0.0)
    relevant_labels = [
        row.network.label
        for row in rows_in_use
        if row.chosen or (row.gbit or 0.0) + traffic_by_key[row.network.key] > selected_gbit
    ]
    if relevant_labels:
        decision = replace(decision, slow_preset=None, auto_streams_gain=None)
    if observation and results.backend == "nccl" and results.min_gbit and len(results.nodes) > 1:
        min_traffic_gbit = _MIN_TRAFFIC_SHARE * results.min_gbit
        relevant_labels += [
            port.status.name for port in observation.rdma_ports if get_device_gbit(port) > min_traffic_gbit
        ]
    if results.min_gbit and relevant_labels and (not decision.fault or decision.fault.code == Code.NETWORK_TOO_SLOW):
        decision = replace(decision, fault=_diagnose_unverified_threshold(format_list(relevant_labels), results))
    rows = tuple(_withdraw_row(row) if row.network.key in traffic_by_key else row for row in decision.rows)
    return replace(decision, rows=rows), notes


def _withdraw_row(row: NetworkRow) -> NetworkRow:
    return replace(row, gbit=None, slow_node="", others_gbit=None, reason=f"chosen; {STATUS}" if row.chosen else STATUS)


def _diagnose_unverified_threshold(label: str, results: ProbeResults) -> Diagnosis:
    headline = f"--min-gbit {results.min_gbit:g} was not checked, because {label} carries other traffic."
    lines = ("A test would get only a share of it. No node is known to be faulty.", "Run doctor again when it is idle.")
    return Diagnosis(Code.NETWORK_IN_USE, headline, lines, network=label)
