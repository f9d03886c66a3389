"""The RDMA sections of the `doctor` and `bench` reports: each adapter's status, findings, and table rows."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from netpick.model import Diagnosis, Node, ProbeResults
from netpick.model.rdma import AdapterRow, RdmaEndpoint, RdmaLinkResult, RdmaPort
from netpick.model.text import format_list, format_throughput, format_value_groups
from netpick.selection.rdma import diagnoses, node_diagnoses, rules
from netpick.selection.rdma.assessment import FabricState, RdmaAssessment, assess_fabric, decide_rdma
from netpick.selection.rdma.topology import RdmaTopology

_MAX_TABLE_ROWS = 32
_MAX_NODES_PER_CELL = 2

type _TableRow = tuple[str, ...]


class FabricReport(Struct, frozen=True):
    """What `doctor` reports about RDMA."""

    adapters: tuple[AdapterRow, ...] = ()
    findings: tuple[Diagnosis, ...] = ()  # those that the `RdmaDecision` does not already contain
    not_checked: tuple[str, ...] = ()
    fault: str = ""  # why an NCCL job would fail even with netpick


def build_fabric_report(results: ProbeResults) -> FabricReport:
    """Return the RDMA report for `results`, whichever backend they were collected for."""
    topology = RdmaTopology(results)
    assessment = assess_fabric(topology)
    decision = decide_rdma(results)
    findings = (*assessment.warnings, *node_diagnoses.diagnose_nodes(topology))
    is_gloo_job = results.backend == "gloo" and results.backend_is_explicit
    fault = ""
    if assessment.state in (FabricState.PARTIALLY_BROKEN, FabricState.FALLBACK_FORBIDDEN) and not is_gloo_job:
        fault = "RDMA does not connect all the nodes, so an NCCL job will probably fail until that is fixed."
    return FabricReport(
        adapters=tuple(_AdapterRowBuilder(topology, assessment).generate_rows()),
        findings=tuple(finding for finding in findings if finding not in (*decision.warnings, decision.fault)),
        not_checked=tuple(_describe_skipped_checks(topology, assessment)),
        fault=fault,
    )


def build_adapter_table(adapters: Sequence[AdapterRow]) -> list[_TableRow]:
    """Return a header and a row for each of `adapters`, or no rows if there are none.

    In a large cluster, equal adapters share a row, and the least common rows come first.
    """
    if len(adapters) <= _MAX_TABLE_ROWS:
        rows = [(adapter.node, *_format_adapter_cells(adapter)) for adapter in adapters]
    else:
        nodes_by_cells: dict[_TableRow, list[str]] = {}
        for adapter in adapters:
            nodes_by_cells.setdefault(_format_adapter_cells(adapter), []).append(adapter.node)
        groups = sorted(nodes_by_cells.items(), key=lambda group: len(group[1]))
        rows = [(format_list(node_names, _MAX_NODES_PER_CELL), *cells) for cells, node_names in groups]
    return _build_table(("node", "adapter", "link", "speed", "MTU", "GID", "in job", "status"), rows)


def build_link_table(node_names: Sequence[str], links: Sequence[RdmaLinkResult]) -> list[_TableRow]:
    """Return a header and a row for each of `links`: the failed ones first, and then by ascending throughput."""
    rows: list[_TableRow] = [
        (
            f"{node_names[link.src]} {link.adapter}",
            f"{node_names[link.dst]} {link.peer_adapter}",
            "-" if link.gbit_per_s is None else format_throughput(link.gbit_per_s),
            diagnoses.format_outcome(link.outcome, link.detail),
        )
        for link in sorted(links, key=lambda link: (link.outcome == "passed", link.gbit_per_s or 0))
    ]
    return _build_table(("RDMA from", "to", "throughput", "status"), rows)


def _describe_skipped_checks(topology: RdmaTopology, assessment: RdmaAssessment) -> Iterator[str]:
    if assessment.state is FabricState.PLUGIN:
        yield f"NCCL's data path: netpick cannot probe {rules.get_plugin_network(topology.nodes[0])}."
    elif len(topology.nodes) == 1:
        errors = format_value_groups((node.name, error) for node, error in diagnoses.list_probe_errors(topology))
        yield from (f"RDMA on {line}" for line in errors)
    if topology.results.backend != "nccl" and any(assessment.variables.values()):
        yield "RDMA settings change only in an NCCL job. Pass --backend nccl to see them."


class _AdapterRowBuilder:
    """Builds an `AdapterRow` for every RDMA port of every node."""

    def __init__(self, topology: RdmaTopology, assessment: RdmaAssessment) -> None:
        self._topology = topology
        self._assessment = assessment
        self._certainly_used = topology.select_certainly_used(assessment.selection)
        self._ports_on_broken_links = {
            (endpoint.node, endpoint.port) for link in filter(topology.is_broken, topology.probes) for endpoint in link
        }
        self._unreachable_peers = {a: b for link in topology.list_broken_links() for a, b in (link, link[::-1])}
        is_selection_known = assessment.selection or assessment.state is FabricState.SOCKET_FALLBACK
        self._unselected_carries_job = "no" if is_selection_known else ""

    def generate_rows(self) -> Iterator[AdapterRow]:
        """Yield the rows in rank order."""
        for index, node in sorted(enumerate(self._topology.nodes), key=lambda item: item[1].rank):
            for port in rules.list_all_ports(node):
                is_opened = port.name in self._topology.ports.get(index, ())
                yield self._build_opened_port_row(index, port) if is_opened else self._build_unused_port_row(node, port)

    def _build_unused_port_row(self, node: Node, port: RdmaPort) -> AdapterRow:
        return AdapterRow(
            node=node.name,
            adapter=port.name,
            link_layer=_format_link_layer(port),
            gbit_per_s=port.gbit,
            mtu=port.mtu,
            gid_index=None,
            address="",
            status=_explain_unused_port(node, port),
            carries_job=self._unselected_carries_job,
        )

    def _build_opened_port_row(self, node_index: int, port: RdmaPort) -> AdapterRow:
        (endpoint,) = self._topology.make_endpoints(node_index, [port])
        gid = self._topology.get_gid(endpoint)
        node_selection = self._assessment.selection.get(node_index, ())
        selected = next((candidate for candidate in node_selection if candidate.port == port.name), None)
        carries_job = self._unselected_carries_job
        if selected:
            carries_job = "yes" if selected in self._certainly_used.get(node_index, ()) else "likely"
        return AdapterRow(
            node=self._topology.nodes[node_index].name,
            adapter=port.name,
            link_layer=f"RoCE v{gid.roce_version}" if gid and port.is_roce else _format_link_layer(port),
            gbit_per_s=port.gbit,
            mtu=port.mtu,
            gid_index=endpoint.gid_index if port.mtu or port.gids else None,
            address=gid.address if gid else "",
            status=self._describe_status(endpoint, selected),
            carries_job=carries_job,
        )

    def _describe_status(self, endpoint: RdmaEndpoint, selected: RdmaEndpoint | None) -> str:
        """Describe a port, given its default `endpoint` and the `selected` one that the job uses, if any."""
        if not self._topology.reaches_peer(endpoint):
            if (endpoint.node, endpoint.port) in self._ports_on_broken_links:
                return "reaches no peer"
            return "passes a self-test" if self._topology.has_passed_any_probe(endpoint) else "not checked"
        peer = self._unreachable_peers.get(selected or endpoint)
        if peer and self._assessment.state is not FabricState.REPAIRED:
            return f"works, but not with {self._topology.nodes[peer.node].name} {peer.port}"
        return f"works with GID {selected.gid_index}" if selected and selected != endpoint else "works"


def _explain_unused_port(node: Node, port: RdmaPort) -> str:
    """Return why NCCL does not open `port`."""
    if port.state != "ACTIVE":
        return f"its state is {port.state}"
    if port.unusable_reason:
        return f"not used: {port.unusable_reason}"
    if network := rules.get_plugin_network(node):
        return f"not checked: {network} carries the data"
    if port not in rules.list_active_ports(node):
        return "not used: NCCL needs a plugin for it"
    if not rules.is_verbs_enabled(node):
        return f"not used: {rules.NET if rules.forces_sockets(node) else 'NCCL_IB_DISABLE'} disables RDMA"
    return f"outside {rules.HCA}"


def _format_link_layer(port: RdmaPort) -> str:
    if port.is_efa:
        return "EFA"
    return "RoCE" if port.is_roce else port.link_layer


def _format_adapter_cells(adapter: AdapterRow) -> _TableRow:
    """Return every cell of the row for `adapter`, except its node."""
    gid = "-"
    if adapter.gid_index is not None:
        gid = str(adapter.gid_index) if adapter.address else f"{adapter.gid_index} (empty)"
    speed = format_throughput(adapter.gbit_per_s) if adapter.gbit_per_s else "-"
    mtu = str(adapter.mtu or "-")
    return adapter.adapter, adapter.link_layer, speed, mtu, gid, adapter.carries_job or "-", adapter.status


def _build_table(header: _TableRow, rows: list[_TableRow]) -> list[_TableRow]:
    """Return `header` and the first `rows`, with a count of the omitted ones. Without `rows`, omit the header too."""
    if len(rows) > _MAX_TABLE_ROWS:
        empty_cells = [""] * (len(header) - 1)
        rows = [*rows[:_MAX_TABLE_ROWS], (f"and {len(rows) - _MAX_TABLE_ROWS} more rows", *empty_cells)]
    return [header, *rows] if rows else []
