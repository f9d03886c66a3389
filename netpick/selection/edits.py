"""Turns the selections into each node's edits. This is the only code through which a selection changes the job.

Each requested value is compared with the node's current one, and becomes an edit only if they differ.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from netpick.backends import TCP_VARIABLES, gloo, nccl
from netpick.model import Edit, NetworkInfo, Node, NodeConfig, ProbeResults, addresses
from netpick.model.text import format_throughput
from netpick.selection import master_address
from netpick.selection.backend_selector import BackendSelection, BackendSelections
from netpick.selection.sampling import Sampler
from netpick.selection.streams import compute_nccl_layout
from netpick.selection.summary import NetworkRow

_MASTER_VARIABLE = "MASTER_ADDR"
_UNSET_REASON = "it is unset, so the backend would choose an interface by its own rules"


class RequestedValue(NamedTuple):
    """The value that a variable should have, and the reason to show the user."""

    name: str
    value: str
    reason: str


def build_node_configs(
    sampler: Sampler,
    selections: BackendSelections,
    rows: Sequence[NetworkRow],
    rdma_variables: Sequence[Mapping[str, str]],
    template: NodeConfig,
    nccl_uses_sockets: bool,
) -> tuple[NodeConfig, ...]:
    """Return the configuration of each node, by node index.

    Args:
        sampler: The sampler of the backend that the job will run on.
        selections: The plan and streams of each backend.
        rows: The candidate networks, which each node reports to its caller.
        rdma_variables: The RDMA repairs by node index, or nothing if there are none.
        template: The fields that are equal on all nodes.
        nccl_uses_sockets: Whether TCP carries NCCL's data.
    """
    results = sampler.results
    nccl_selection = selections.get("nccl", BackendSelection())
    gloo_selection = selections.get("gloo", BackendSelection())
    host_plan = master_address.select_host_plan(sampler, selections)
    master_addrs = master_address.select_master_addresses(sampler, host_plan, rows)
    keeps_master_addr = master_address.are_current_values_correct(results, master_addrs)
    layout_values = list(_generate_nccl_layout_values(results, nccl_selection))
    # A value that differs between the ranks of a node was set deliberately, and one value per node would undo that.
    protected_variables = () if results.override else results.per_rank_settings
    any_node_has_nccl_preset = any(map(nccl.has_ifname_preset, results.nodes))

    moves_oob_device = (
        nccl_uses_sockets
        and nccl_selection.plan
        and nccl_selection.reason
        and nccl.IFNAME_VARIABLE not in protected_variables
        and not nccl.keeps_oob_device(results.nodes, nccl_selection.plan)
    )

    node_configs = []
    for node_index, (node, master_addr) in enumerate(zip(results.nodes, master_addrs, strict=True)):
        user_values = _get_user_values(results, node)
        requested = list(layout_values)
        if rdma_variables:
            repairs = rdma_variables[node_index].items()
            requested += [RequestedValue(name, value, "it repairs RDMA") for name, value in repairs]
        if nccl.IFNAME_VARIABLE not in protected_variables:
            requested += _generate_nccl_values(results, node_index, nccl_selection, any_node_has_nccl_preset)
        if moves_oob_device:
            value = "=" + nccl_selection.plan[0].endpoints[node_index].name
            requested.append(RequestedValue(nccl.OOB_IFNAME_VARIABLE, value, "it must name one of NCCL's interfaces"))
        if gloo.IFNAME_VARIABLE not in protected_variables:
            requested += _generate_gloo_values(results, node_index, gloo_selection)
        if node.lookups.master_addr and (keeps_master_addr or master_addr):
            user_values[_MASTER_VARIABLE] = node.lookups.master_addr
            if not keeps_master_addr:
                reason = "all nodes can connect to rank 0 at that address"
                requested.append(RequestedValue(_MASTER_VARIABLE, master_addr, reason))

        edits = _build_edits(results, requested, node.settings | user_values)
        node_configs.append(
            replace(
                template,
                edits=tuple(edits.values()),
                kept_variables={
                    name: value for name, value in user_values.items() if name not in edits and "\n" not in value
                },
                master_addr=master_addr,
                address=host_plan[0].endpoints[node_index].address if host_plan else "",
                failed_addresses=tuple(row.network.endpoints[node_index].address for row in rows if row.works is False),
                networks=tuple(_build_network_info(row, node_index) for row in rows),
            )
        )
    return tuple(node_configs)


def _get_user_values(results: ProbeResults, node: Node) -> dict[str, str]:
    """Return the TCP variables that the user has set on `node`, except those that differ between ranks."""
    return {
        name: node.settings[name]
        for name in TCP_VARIABLES
        if name in node.settings and name not in results.per_rank_settings
    }


def _build_edits(
    results: ProbeResults, requested: Sequence[RequestedValue], current_values: Mapping[str, str]
) -> dict[str, Edit]:
    """Return an edit, by variable name, for each value in `requested` that some rank of the node may not have yet."""
    return {
        name: Edit(name, current_values.get(name), value, reason)
        for name, value, reason in requested
        if value != current_values.get(name) or name in results.per_rank_settings
    }


def _generate_nccl_values(
    results: ProbeResults, node_index: int, selection: BackendSelection, any_node_has_preset: bool
) -> Iterator[RequestedValue]:
    """Yield NCCL_SOCKET_IFNAME and NCCL_SOCKET_FAMILY for the node at `node_index`, where `selection` needs them."""
    node = results.nodes[node_index]
    endpoints = [network.endpoints[node_index] for network in selection.networks]
    if not endpoints:
        return
    has_preset = nccl.has_ifname_preset(node)
    # If the job's settings already give the plan, the variable is set only where it is missing and others have it.
    if not selection.reason and (has_preset or not any_node_has_preset):
        return
    if not has_preset or set(nccl.get_default_endpoints(node)) != set(endpoints):
        value = nccl.format_ifname_value([endpoint.name for endpoint in endpoints], node)
        yield RequestedValue(nccl.IFNAME_VARIABLE, value, selection.reason or _UNSET_REASON)
    if endpoints[0].selector == "ipv6" or node.settings.get(nccl.FAMILY_VARIABLE) in nccl.ADDRESS_FAMILIES:
        family = "AF_INET6" if addresses.is_v6(endpoints[0].address) else "AF_INET"
        reason = "only that address family connects all nodes on the chosen network"
        yield RequestedValue(nccl.FAMILY_VARIABLE, family, reason)


def _generate_nccl_layout_values(results: ProbeResults, selection: BackendSelection) -> Iterator[RequestedValue]:
    """Yield NCCL_SOCKET_NTHREADS and NCCL_NSOCKS_PERTHREAD if `selection` has more streams than NCCL's default."""
    if layout := compute_nccl_layout(results, selection.networks, selection.streams):
        gain = selection.streams.gain
        reason = f"more streams gave {gain:g} times the throughput" if gain else "the streams option requests it"
        if selection.streams.core_gbit:
            reason = f"one core carries only {format_throughput(selection.streams.core_gbit)}"
        yield RequestedValue(nccl.THREADS_VARIABLE, str(layout.thread_count), reason)
        yield RequestedValue(nccl.SOCKETS_VARIABLE, str(layout.sockets_per_thread), reason)


def _generate_gloo_values(
    results: ProbeResults, node_index: int, selection: BackendSelection
) -> Iterator[RequestedValue]:
    """Yield GLOO_SOCKET_IFNAME, and the variables that follow it, for the node at `node_index`."""
    node = results.nodes[node_index]
    endpoints = [network.endpoints[node_index] for network in selection.plan]
    if not endpoints or (not selection.reason and len(results.nodes) == 1):
        return
    has_preset = gloo.get_preset_endpoints(node) is not None
    if endpoints[0].selector == "unnamed":
        if has_preset:  # with an empty value, Gloo uses the address of the host name
            yield RequestedValue(gloo.IFNAME_VARIABLE, "", selection.reason)
        return

    entries = endpoints * selection.streams.count
    preset_is_equivalent = has_preset and (
        gloo.get_default_endpoints(node) == entries
        or (not selection.reason and gloo.count_preset_repeats(node) == selection.streams.count)
    )
    if not preset_is_equivalent:
        reason = selection.reason or ("the streams option requests more streams" if has_preset else _UNSET_REASON)
        yield RequestedValue(gloo.IFNAME_VARIABLE, gloo.format_ifname_value([entry.name for entry in entries]), reason)

    for name in _list_single_interface_variables(node):
        current_value = node.settings.get(name)
        is_valid = any(interface.is_up and interface.name == current_value for interface in node.interfaces)
        if results.override or not is_valid:
            yield RequestedValue(name, endpoints[0].name, "it follows Gloo's network")


def _list_single_interface_variables(node: Node) -> tuple[str, ...]:
    """Return the variables of torch RPC and torchcomms. Each takes one interface, and defaults to the host name."""
    if node.has_torchcomms and gloo.TORCHCOMMS_HOSTNAME_VARIABLE not in node.settings:
        return (gloo.RPC_IFNAME_VARIABLE, gloo.TORCHCOMMS_IFNAME_VARIABLE)
    return (gloo.RPC_IFNAME_VARIABLE,)


def _build_network_info(row: NetworkRow, node_index: int) -> NetworkInfo:
    endpoint = row.network.endpoints[node_index]
    return NetworkInfo(endpoint.name, endpoint.address, row.chosen, row.gbit, row.reason)
