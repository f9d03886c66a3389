"""Reports why each network was selected or rejected, as table rows and as a one-line summary."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from netpick.backends import BACKEND_RULES, nccl
from netpick.model import Network, ProbeResults
from netpick.model.text import format_list, format_network_names, format_throughput
from netpick.selection.backend_selector import BackendSelection, BackendSelections
from netpick.selection.degraded_paths import compute_worst_case_gbit
from netpick.selection.failure_messages import describe_network_failure
from netpick.selection.ranking import allows_gloo_rails
from netpick.selection.sampling import Sampler
from netpick.selection.search import ConnectivityIndex
from netpick.selection.throughput import PlanThroughput

_MAX_ROWS = 32
_SLOWER_REASON = "slower"


class NetworkRow(Struct, frozen=True):
    """The outcome for one network.

    Attributes:
        works: Whether it connects all nodes. None if it was not checked.
        gbit: The throughput of its slowest link. None if it was not measured.
        reason: Why it was selected or rejected, in a few words.
        cause: The diagnosis code, if it failed.
        slow_node: The name of the single node that limits it to `gbit`, if there is one.
        others_gbit: The throughput between the other nodes, if there is a `slow_node`.
    """

    network: Network
    chosen: bool
    works: bool | None
    gbit: float | None
    reason: str
    cause: str = ""
    slow_node: str = ""
    others_gbit: float | None = None


def build_network_rows(
    sampler: Sampler, selection: BackendSelection, candidates: Sequence[Network], control_only: bool
) -> tuple[NetworkRow, ...]:
    """Return one row for each of node 0's interfaces: the selected networks, the probed ones, then other `candidates`.

    `control_only` means that TCP carries only control traffic, so the networks were not ranked.
    """
    builder = _RowBuilder(sampler, selection, control_only)
    rows: dict[str, NetworkRow] = {}
    for network in (*selection.plan, *selection.search_result.tried, *candidates):
        interface_name = network.endpoints[0].name
        if interface_name not in rows and (not network.is_link_local or builder.was_tried(network)):
            rows[interface_name] = builder.build_row(network)
    return tuple(rows.values())[:_MAX_ROWS]


def format_summary_line(
    sampler: Sampler, rows: Sequence[NetworkRow], selections: BackendSelections, data_transport: str
) -> str:
    """Return a line such as "2 nodes on eth1 (9.4 Gbit/s); passed over eth0 (940 Mbit/s)".

    `data_transport` names the RDMA transport or plugin that carries the data, or is "" if TCP does.
    """
    node_count = len(sampler.results.nodes)
    if node_count == 1:
        changed = format_list(format_network_names(each.plan) for each in selections.values() if each.reason)
        return f"one machine, so nothing to measure; using {changed or 'the existing settings'}"
    selection = selections[sampler.backend]
    if not selection.plan:
        return "no network passed the connectivity check, so the job keeps its own settings"

    if data_transport:
        details = f"for control traffic, as {data_transport} carries the data"
    else:
        details = _format_plan_throughput(sampler, selection) + _format_stream_suffix(sampler, selection)
    line = f"{node_count} nodes on {format_network_names(selection.plan)} ({details})"
    rejected = [_format_rejected_row(row) for row in rows if not row.chosen]
    return f"{line}; passed over {format_list(rejected)}" if rejected else line


class _RowBuilder:
    """Compares networks with `selection`, and builds the row for each."""

    def __init__(self, sampler: Sampler, selection: BackendSelection, control_only: bool) -> None:
        self._sampler = sampler
        self._results = sampler.results
        self._selection = selection
        self._control_only = control_only
        self._connectivity = ConnectivityIndex(sampler.results, sampler.backend)
        self._tried_keys = {network.key for network in selection.search_result.tried}
        self._selected_throughput = sampler.get_throughput(selection.plan[:1])

    def was_tried(self, network: Network) -> bool:
        return network.key in self._tried_keys

    def build_row(self, network: Network) -> NetworkRow:
        is_chosen = network in self._selection.plan
        throughput = self._sampler.get_throughput((network,))
        if not is_chosen:
            throughput = replace(throughput, counts_background_traffic=False)
        works = {"works": True, "fails": False}.get(self._connectivity.get_status(network))
        failure_code = ""
        if is_chosen:
            reason = "chosen"
        elif works is False:
            failure = describe_network_failure(self._results, network, self._connectivity.get_check(network))
            reason, failure_code = failure.summary, failure.code.value
        else:
            reason = self._explain_rejection(network, throughput) or self._explain_not_compared(network, works)
        slow_node = "" if throughput.slow_node is None else self._results.nodes[throughput.slow_node].name
        return NetworkRow(
            network=network,
            chosen=is_chosen,
            works=works,
            gbit=throughput.gbit if throughput.links else None,
            reason=reason,
            cause=failure_code,
            slow_node=slow_node,
            others_gbit=throughput.typical_gbit if slow_node else None,
        )

    def _explain_rejection(self, network: Network, throughput: PlanThroughput) -> str:
        """Return the measurement that ruled out `network`, which did not fail, or "" if there is none."""
        if network in self._selection.search_result.high_latency and (check := self._connectivity.get_check(network)):
            return f"higher latency, {check.median_rtt_s * 1000:.1f} ms round trip"
        if not self.was_tried(network):
            return ""
        if self._connectivity.blocks_local_ranks(network):
            return "a node cannot reach its own address"
        if not throughput.links or not self._selected_throughput.links:
            return ""
        if not throughput.ties_with(self._selected_throughput.gbit):
            return _explain_lower_throughput(self._results, throughput, self._selected_throughput.gbit)
        if self._sampler.backend == "nccl" or allows_gloo_rails(self._results, self._selection.search_result.working):
            return "no gain as a second rail"
        return "no faster"

    def _explain_not_compared(self, network: Network, works: bool | None) -> str:
        """Return why `network` was never compared with the selected one."""
        nodes = self._results.nodes
        if unrouted_names := [nodes[index].name for index, name in enumerate(network.egress_interfaces) if not name]:
            return f"no route on {format_list(unrouted_names)}"
        for other in self._selection.search_result.tried:
            if other.egress_interfaces == network.egress_interfaces and other.key != network.key:
                return f"the same path as {other.label}"
        if self._control_only:
            return "not needed"
        if self.was_tried(network):
            return "not measured" if works else "not checked"
        ifname_variable = BACKEND_RULES[self._sampler.backend].IFNAME_VARIABLE
        for variable in (ifname_variable, nccl.IFNAME_VARIABLE, nccl.FAMILY_VARIABLE):
            if any(variable in node.settings for node in nodes):
                return f"outside {variable}"
        return "outside the settings"


def _explain_lower_throughput(results: ProbeResults, throughput: PlanThroughput, selected_gbit: float) -> str:
    """Return why a network with `throughput` ranked below the selected one, which carries `selected_gbit`."""
    if throughput.has_degraded_path:
        return f"a degraded path limits NCCL to about {format_throughput(throughput.gbit)}"
    if throughput.slowest_link.idle_gbit > selected_gbit:
        return "busy with other traffic"
    formatted = format_throughput(throughput.gbit)
    if throughput.slow_node is not None:
        return f"{results.nodes[throughput.slow_node].name} is slow there, at {formatted}"
    measurement = throughput.slowest_link.best
    if throughput.slow_links and throughput.typical_gbit > selected_gbit and not measurement.test.is_sustained:
        src, dst = results.nodes[measurement.sample.src], results.nodes[measurement.sample.dst]
        return f"only {formatted} from {src.name} to {dst.name}"
    return _SLOWER_REASON


def _format_rejected_row(row: NetworkRow) -> str:
    details = format_throughput(row.gbit) if row.gbit and row.reason == _SLOWER_REASON else row.reason
    return f"{row.network.label} ({details})"


def _format_plan_throughput(sampler: Sampler, selection: BackendSelection) -> str:
    """Format the throughput of `selection.plan`, qualified if the measurement is an estimate or a lower bound."""
    throughput = replace(sampler.get_throughput(selection.plan), counts_background_traffic=True)
    if not throughput.links:
        return "not measured" if len(selection.search_result.working) > 1 else "the only candidate, so not measured"
    formatted = format_throughput(throughput.gbit)
    slowest_link = throughput.slowest_link
    if throughput.has_degraded_path:
        worst_case_gbit = min(throughput.gbit, compute_worst_case_gbit(sampler.results, selection.plan))
        return f"at least {format_throughput(worst_case_gbit)}, because some source ports take a degraded path"
    if slowest_link.idle_gbit > slowest_link.best.gbit:
        return f"about {formatted}, shared with other traffic now"
    if throughput.is_cpu_limited or slowest_link.best.sample.cpu_starved:
        return f"at least {formatted}"
    return formatted


def _format_stream_suffix(sampler: Sampler, selection: BackendSelection) -> str:
    """Format the stream count and its measured speedup, or return "" for a single stream."""
    streams = selection.streams
    if streams.gain and sampler.backend == "nccl":
        return f" with {streams.count} streams per channel, {streams.gain:g} times NCCL's default throughput"
    if streams.gain:
        return f" with {streams.count} streams, {streams.gain:g} times as much as with one"
    return f", {streams.count} streams" if streams.count > 1 else ""
