"""Checks the nodes, their settings and the selected network for problems.

A problem stops the job only if it is proven to be fatal. All others are warnings or notes.
"""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from netpick.backends import BACKEND_RULES, gloo, nccl
from netpick.diagnostics.codes import Code
from netpick.model import Backend, Diagnosis, Network, Node, ProbeResults
from netpick.model.probe_requests import Plan
from netpick.model.text import format_list, format_network_names, format_throughput, format_value_groups
from netpick.selection import diverted_routes, nccl_agreement
from netpick.selection.backend_selector import BackendSelections
from netpick.selection.candidates import list_usable_endpoints
from netpick.selection.sampling import Sampler
from netpick.selection.search import ConnectivityIndex
from netpick.selection.summary import NetworkRow

_FIX_SETTING_ADVICE = "Remove or correct the setting."
_FIX_NETWORK_ADVICE = "The setting can stay, once that network is repaired."


def find_fatal_diagnosis(results: ProbeResults) -> Diagnosis | None:
    """Return an error that no choice of network can fix, if there is one."""
    is_nccl_certain = results.backend == "nccl" and results.backend_is_explicit
    if is_nccl_certain and (error := nccl.check_comm_id(results.nodes) or nccl_agreement.check_host_ids(results.nodes)):
        return error
    return _check_gloo_transports(results)


def check_nodes(results: ProbeResults) -> Iterator[Diagnosis]:
    """Yield warnings about mixed operating systems or versions, misspelled variables and NCCL's settings."""
    nodes = results.nodes
    if len({node.system for node in nodes}) > 1:
        lines = format_value_groups((node.name, _get_system_name(node)) for node in nodes)
        advice = "Gloo between macOS and Windows is untested and probably fails. Run Linux on every node."
        yield Diagnosis(Code.NODES_SYSTEMS, "the nodes run different operating systems.", (*lines, advice))

    for package in ("torch", "NCCL") if results.backend == "nccl" else ("torch",):
        # A local version suffix such as +cu128 is ignored.
        lines = format_value_groups((node.name, node.versions.get(package, "").partition("+")[0]) for node in nodes)
        if len(lines) > 1:
            advice = "Mixed versions can hang or fail in the first collective. Install the same version on every node."
            yield Diagnosis(Code.NODES_VERSIONS, f"the nodes have different {package} versions.", (*lines, advice))

    suggestions = {variable: suggestion for node in nodes for variable, suggestion in node.typos.items()}
    for variable, suggestion in suggestions.items():
        node_names = tuple(node.name for node in nodes if variable in node.typos)
        headline = f"{variable} is set on {format_list(node_names)}, and nothing reads it."
        yield Diagnosis(Code.LAUNCH_TYPO, headline, (f"Did you mean {suggestion}?",), node_names)

    # With an inferred backend this is only a warning: the job may use Gloo, which ignores NCCL_COMM_ID.
    if results.backend == "nccl" and not results.backend_is_explicit and (warning := nccl.check_comm_id(nodes)):
        yield warning
    if not results.backend_is_explicit and (warning := nccl_agreement.check_host_ids(nodes)):
        yield warning
    if results.backend == "nccl":
        yield from nccl_agreement.check_shared_settings(nodes)


def check_replaced_presets(
    results: ProbeResults, selections: BackendSelections, rows: Sequence[NetworkRow]
) -> Iterator[Diagnosis]:
    """Yield a warning for each backend whose interface setting, which the user set, was replaced without `override`."""
    nodes = results.nodes
    for backend, selection in selections.items():
        rules = BACKEND_RULES[backend]
        if results.override or rules.IFNAME_VARIABLE in results.per_rank_settings or not selection.reason:
            continue
        # A preset covers both what the user intended and what the backend's literal parsing selects.
        presets = {
            index: [*endpoints, *rules.get_default_endpoints(node)]
            for index, node in enumerate(nodes)
            if (endpoints := rules.get_preset_endpoints(node)) is not None
        }
        replaced_indices = [
            index
            for index, endpoints in presets.items()
            if any(network.endpoints[index] not in endpoints for network in selection.networks)
        ]
        if not replaced_indices:
            continue
        example_index = replaced_indices[0]
        settings = nodes[example_index].settings
        variable = rules.IFNAME_VARIABLE if rules.IFNAME_VARIABLE in settings else nccl.FAMILY_VARIABLE
        node_names = tuple(nodes[index].name for index in replaced_indices)
        replacement = format_list(network.endpoints[example_index].name for network in selection.networks)
        explanation, advice = _explain_replaced_preset(
            nodes, example_index, backend, rows, is_kept_elsewhere=len(replaced_indices) < len(presets)
        )
        headline = f"{variable}={settings[variable]} was replaced on {format_list(node_names)}."
        lines = (explanation, f"Using {replacement} instead. {advice}")
        yield Diagnosis(Code.NETWORK_PRESET, headline, lines, node_names)


def build_slow_preset_warning(sampler: Sampler, preset_plan: Plan, best_plan: Plan, comparison: str = "") -> Diagnosis:
    """Return the warning that a user's setting restricts the job to `preset_plan`, although `best_plan` is faster.

    `comparison` is the line with the evidence. By default it compares the measured throughputs.
    """
    variables = (BACKEND_RULES[sampler.backend].IFNAME_VARIABLE, nccl.IFNAME_VARIABLE, nccl.FAMILY_VARIABLE)
    assignments = (
        f"{variable}={node.settings[variable]}"
        for variable in variables
        for node in sampler.results.nodes
        if variable in node.settings
    )
    preset_label = format_network_names(preset_plan)
    headline = f"{next(assignments, 'a setting')} restricts the job to {preset_label}."
    best_label = format_network_names(best_plan)
    if not comparison:
        best_gbit = sampler.get_throughput(best_plan).gbit
        speedup = best_gbit / sampler.get_throughput(preset_plan).gbit
        comparison = f"{best_label} carries {format_throughput(best_gbit)}, which is {speedup:.1f} times as much."
    lines = (comparison, f"To use {best_label}, remove the setting, or pass --override (override=True in Python).")
    return Diagnosis(Code.NETWORK_SLOW_PRESET, headline, lines, network=preset_label)


def check_selected_network(results: ProbeResults, backend: Backend, plan: Plan) -> Iterator[Diagnosis]:
    """Yield warnings about the nodes' routes, and the node-local connectivity of the first network in `plan`."""
    if not plan:
        return
    if warning := diverted_routes.check_routes(results.nodes) or _check_egress_interfaces(results, plan[0]):
        yield warning
    if warning := _check_local_connections(results, backend, plan[0]):
        yield warning


def check_mtu_mismatch(results: ProbeResults, plan: Plan) -> tuple[Diagnosis, ...]:
    """Return a note for each network in `plan` whose interfaces have different MTUs."""
    notes = []
    for network in plan:
        lines = format_value_groups(
            (results.nodes[index].name, f"MTU {endpoint.interface.mtu}")
            for index, endpoint in enumerate(network.endpoints)
        )
        if len(lines) > 1:
            headline = f"the MTUs on {network.label} differ."
            advice = "TCP negotiates the smaller size, but RoCE and UDP may fail. Set the same MTU on every node."
            notes.append(Diagnosis(Code.NETWORK_MTU_MISMATCH, headline, (*lines, advice), network=network.label))
    return tuple(notes)


def _get_system_name(node: Node) -> str:
    return "macOS" if node.system == "Darwin" else node.system


def _check_gloo_transports(results: ProbeResults) -> Diagnosis | None:
    """Return an error if the nodes' Gloo transports are incompatible and the job cannot use NCCL instead."""
    nodes = results.nodes
    if len({gloo.get_transport(node) == "uv" for node in nodes}) == 1:
        return None
    if results.backend == "nccl" and nccl.is_supported_on(nodes):
        return None
    lines = format_value_groups(
        (node.name, f"{_get_system_name(node)}, Gloo transport {gloo.get_transport(node)}") for node in nodes
    )
    advice = (
        "Gloo's tcp and uv transports are incompatible, and NCCL runs only on Linux.",
        "Run Linux on every node: WSL 2 with mirrored networking on Windows, or a bridged VM on macOS.",
    )
    return Diagnosis(Code.NODES_SYSTEMS, "these nodes' operating systems cannot share a job.", (*lines, *advice))


def _explain_replaced_preset(
    nodes: Sequence[Node], node_index: int, backend: Backend, rows: Sequence[NetworkRow], is_kept_elsewhere: bool
) -> tuple[str, str]:
    """Return why the preset of the node at `node_index` was replaced, and the advice.

    If the value is correct on every node and only the network failed, the advice is to keep it. `is_kept_elsewhere`
    means that other nodes kept their presets.
    """
    rules = BACKEND_RULES[backend]
    unmatched_nodes = [node for node in nodes if rules.get_preset_endpoints(node) == []]
    if down_names := [node.name for node in unmatched_nodes if rules.get_preset_endpoints(_mark_interfaces_up(node))]:
        advice = _FIX_NETWORK_ADVICE if len(down_names) == len(unmatched_nodes) else _FIX_SETTING_ADVICE
        return f"The interface that it names is down on {format_list(down_names)}.", advice

    node = nodes[node_index]
    preset_endpoints = rules.get_preset_endpoints(node)
    if not preset_endpoints:
        return "It matches no interface that is up and has an address.", _FIX_SETTING_ADVICE
    preset_names = format_list(endpoint.name for endpoint in preset_endpoints)
    patterns = node.options.interface_patterns
    if patterns and set(preset_endpoints).isdisjoint(list_usable_endpoints(node, backend)):
        return f"It selects {preset_names}, which interfaces={','.join(patterns)} excludes.", _FIX_SETTING_ADVICE
    if is_kept_elsewhere:
        explanation = f"On {node.name} it selects {preset_names}, but on other nodes it selects a different network."
        return explanation, _FIX_SETTING_ADVICE
    for row in rows:
        network = row.network
        if row.works is False and network.endpoints[node_index] in preset_endpoints and network.is_single_subnet:
            advice = _FIX_SETTING_ADVICE if network.duplicate_address_nodes else _FIX_NETWORK_ADVICE
            return f"It selects {preset_names}, which fails: {row.reason}.", advice
    return f"It selects {preset_names}, which does not connect all nodes.", _FIX_SETTING_ADVICE


def _mark_interfaces_up(node: Node) -> Node:
    """Return a copy of `node` in which every interface is up."""
    return replace(node, interfaces=tuple(replace(interface, is_up=True) for interface in node.interfaces))


def _check_egress_interfaces(results: ProbeResults, network: Network) -> Diagnosis | None:
    """Return a warning if a node routes the traffic of `network` through another interface than the selected one."""
    # An alias such as eth0:1 always sends through its device, and "?" is a device that the node did not report.
    node_indices = [
        index
        for index in network.misrouted_nodes
        if network.egress_interfaces[index] not in ("", "?") and ":" not in network.endpoints[index].name
    ]
    if not node_indices:
        return None
    selected_name = network.endpoints[node_indices[0]].name
    egress_name = network.egress_interfaces[node_indices[0]]
    node_names = tuple(results.nodes[index].name for index in node_indices)
    headline = f"traffic for {selected_name} leaves by {egress_name} on {format_list(node_names)}."
    lines = (
        "NCCL and Gloo bind only their listening sockets, so the routing table selects the outgoing interface.",
        f"To send through {selected_name}, give it its own subnet or route.",
    )
    return Diagnosis(Code.NETWORK_OTHER_INTERFACE, headline, lines, node_names, network.label)


def _check_local_connections(results: ProbeResults, backend: Backend, network: Network) -> Diagnosis | None:
    """Return a warning if a node cannot connect to its own address on `network`."""
    check = ConnectivityIndex(results, backend).get_check(network)
    node_indices = [failure.src for failure in (check.failures if check else ()) if failure.src == failure.dst]
    if not node_indices:
        return None
    node_names = tuple(results.nodes[index].name for index in node_indices)
    address = network.endpoints[node_indices[0]].address
    headline = f"{format_list(node_names)} cannot reach itself on {network.label}."
    lines = (
        f"One rank per node works, but ranks on the same node connect to each other at its address, {address}.",
        "Allow all inbound traffic on the loopback interface in that node's firewall.",
    )
    return Diagnosis(Code.NETWORK_OWN_ADDRESS, headline, lines, node_names, network.label)
