"""The rows of the tables that show an `Observation`. Names are in the last column, which alone may wrap."""

from netpick.commands.device_findings import format_counter_increases
from netpick.model.device_status import DeviceActivity
from netpick.model.observation import Observation, PeerTraffic
from netpick.model.text import format_throughput, get_natural_sort_key

_MAX_ROWS = 16
_MIN_THROUGHPUT_SHARE = 0.002  # below this share of the busiest direction, one carries only notifications

type _Row = tuple[str, ...]


def build_traffic_table(observation: Observation) -> tuple[list[_Row], int]:
    """Return a header and a row for each direction that has data, and the number of those that did not fit."""
    min_gbit = _MIN_THROUGHPUT_SHARE * max((entry.gbit_per_s for entry in observation.traffic), default=0.0)
    entries = [
        entry
        for entry in observation.traffic
        if entry.stalled_s or entry.unacked_bytes or (entry.is_active and entry.gbit_per_s > min_gbit)
    ]
    shown = sorted(entries[:_MAX_ROWS], key=lambda entry: get_natural_sort_key(f"{entry.node} {entry.peer}"))
    rows: list[_Row] = [("interface", "throughput", "retransmits", "state", "link"), *map(_format_traffic, shown)]
    return rows if shown else [], len(entries) - len(shown)


def build_rdma_table(observation: Observation) -> tuple[list[_Row], int]:
    """Return a header and a row for each RDMA port, and the number of those that did not fit."""
    ports = observation.rdma_ports
    shown = sorted(ports[:_MAX_ROWS], key=lambda port: (port.rank, get_natural_sort_key(port.status.name)))
    rows: list[_Row] = [("RDMA port", "sent", "received", "node: new errors and drops")]
    rows += [_format_port(port, observation.nodes[port.rank]) for port in shown]
    return rows if shown else [], len(ports) - len(shown)


def _format_traffic(entry: PeerTraffic) -> _Row:
    state = "stalled" if entry.stalled_s else "active" if entry.is_active else "waiting"
    retransmits = str(entry.retransmits)
    if entry.retransmits and entry.is_active:
        retransmits += f" ({entry.retransmit_ratio:.1%})"
    return entry.interface, _format_gbit(entry.gbit_per_s), retransmits, state, f"{entry.node} -> {entry.peer}"


def _format_port(port: DeviceActivity, node_name: str) -> _Row:
    increases = format_counter_increases(port.new_errors | port.new_drops)
    sent, received = _format_gbit(port.tx_gbit_per_s), _format_gbit(port.rx_gbit_per_s)
    return port.status.name, sent, received, f"{node_name}: {increases or 'none'}"


def _format_gbit(gbit: float | None) -> str:
    return "unknown" if gbit is None else format_throughput(gbit) if gbit else "0"
