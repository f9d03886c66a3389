"""Selects the address at which each node connects to rank 0's store, and checks whether MASTER_ADDR must change."""

from collections.abc import Sequence

from netpick.diagnostics.codes import Code
from netpick.model import Network, Node, ProbeResults, addresses
from netpick.model.probe_requests import Plan
from netpick.selection.backend_selector import BackendSelection, BackendSelections
from netpick.selection.sampling import Sampler
from netpick.selection.search import ConnectivityIndex
from netpick.selection.summary import NetworkRow
from netpick.selection.throughput import TIE_RATIO


def select_host_plan(sampler: Sampler, selections: BackendSelections) -> Plan:
    """Return the plan from which MASTER_ADDR and each node's own address are taken.

    This is the plan of the job's backend, unless Gloo's is faster: NCCL's may be only a slow control network.
    """
    job_plan = selections[sampler.backend].plan
    gloo_plan = selections.get("gloo", BackendSelection()).plan
    if not gloo_plan or ConnectivityIndex(sampler.results, "nccl").get_status(gloo_plan[0]) == "fails":
        return job_plan
    gloo_is_faster = sampler.get_throughput(job_plan[:1]).gbit < TIE_RATIO * sampler.get_throughput(gloo_plan[:1]).gbit
    return gloo_plan if gloo_is_faster else job_plan


def select_master_addresses(sampler: Sampler, plan: Plan, rows: Sequence[NetworkRow]) -> list[str]:
    """Return the master address of each node, by node index. An empty string keeps the node's current one.

    It is node 0's address on `plan` if all nodes reached the master port there, and that network is faster than the
    current one or is the same. Otherwise it is the address that the rendezvous used.
    """
    results = sampler.results
    nodes = results.nodes
    # Scripts write f"tcp://{addr}:{port}", which fails for an IPv6 address unless they already expect one.
    allows_ipv6 = addresses.is_v6(results.master)
    if len(nodes) == 1:
        return ["" if allows_ipv6 else "127.0.0.1"]

    working = [*plan, *(row.network for row in rows if row.works)]
    url_safe = [network for network in working if (allows_ipv6 or not network.is_ipv6) and not network.is_link_local]
    open_port_keys = {
        check.network for check in results.connectivity_checks if check.all_pairs and check.master_port_open
    }
    verified = [network for network in url_safe if network.key in open_port_keys]
    if not results.joined_at_master and working:
        # The rendezvous was not at rank 0's master address, so there is no known-good address to fall back on.
        network = [*verified, *url_safe, *working][0]
        current = next((each for each in url_safe if _is_master_resolved_to(results, each)), None)
        if current and not _is_faster(sampler, network, current):
            network = current
        return [network.endpoints[results.rank_zero_index].address] * len(nodes)

    store_addresses = {node.store_connection.store_address for node in nodes[1:]}
    # The store's own traffic hangs on a network that drops large frames.
    store_has_mtu_black_hole = any(
        row.network.endpoints[0].address in store_addresses and row.cause == Code.NETWORK_MTU for row in rows
    )
    preferred = [
        network
        for network in verified
        if store_has_mtu_black_hole or (network in plan and _can_move_store_traffic(sampler, network, rows))
    ]
    leader_address = next((address for address in sorted(store_addresses) if nodes[0].find_interface(address)), "")
    master_addrs = []
    for node_index, node in enumerate(nodes):
        store_address = node.store_connection.store_address if node_index else leader_address
        if preferred and not _is_port_mapped(results, node_index):
            master_addrs.append(preferred[0].endpoints[0].address)
        elif addresses.is_numeric(store_address) and not addresses.is_v6(store_address):
            master_addrs.append(store_address)
        else:
            master_addrs.append("")
    return master_addrs


def are_current_values_correct(results: ProbeResults, master_addrs: Sequence[str]) -> bool:
    """Return whether, on every node that has MASTER_ADDR, it already resolves to that node's item of `master_addrs`."""
    return all(
        _is_current_value_correct(results, node, master_addr)
        for node, master_addr in zip(results.nodes, master_addrs, strict=True)
    )


def _is_port_mapped(results: ProbeResults, node_index: int) -> bool:
    """Return whether NAT maps the master port for the node at `node_index`, so that only its current address works."""
    return node_index > 0 and results.nodes[node_index].store_connection.store_port not in (0, results.master_port)


def _is_master_resolved_to(results: ProbeResults, network: Network) -> bool:
    """Return whether MASTER_ADDR resolves to rank 0's address on `network` on all other nodes."""
    address = network.endpoints[results.rank_zero_index].address
    return all(address in (node.lookups.master_addresses or ())[:1] for node in results.nodes if node.rank != 0)


def _can_move_store_traffic(sampler: Sampler, target: Network, rows: Sequence[NetworkRow]) -> bool:
    """Return whether every node's store connection is on `target` already, or on a network known to be slower."""
    results = sampler.results
    networks = [target, *(row.network for row in rows if _is_faster(sampler, target, row.network))]
    return all(
        any(_carries_store_connection(results, node_index, network) for network in networks)
        for node_index in range(1, len(results.nodes))
        if not _is_port_mapped(results, node_index)
    )


def _carries_store_connection(results: ProbeResults, node_index: int, network: Network) -> bool:
    """Return whether the node at `node_index` reached the store through `network`.

    If the store's address is translated, as that of a Kubernetes Service is, the node's source address decides.
    """
    connection = results.nodes[node_index].store_connection
    if store_interface := results.nodes[0].find_interface(connection.store_address):
        return store_interface.name == network.endpoints[0].name
    return connection.source_address in network.endpoints[node_index].interface.addresses


def _is_faster(sampler: Sampler, target: Network, current: Network) -> bool:
    """Return whether `target` is clearly faster than `current`: by measurement, or else by nominal link speed."""
    target_throughput, current_throughput = sampler.get_throughput((target,)), sampler.get_throughput((current,))
    if target_throughput.links and current_throughput.links:
        return not current_throughput.ties_with(target_throughput.gbit)
    target_mbit = 1000 * target_throughput.gbit if target_throughput.links else target.mbit
    return 0 < current.mbit < target_mbit


def _is_current_value_correct(results: ProbeResults, node: Node, master_addr: str) -> bool:
    """Return whether the MASTER_ADDR of `node` is unset, or resolves to `master_addr`.

    A job's script may compare that name with its host name, so it is worth keeping. On node rank 0 of a per-node
    command or of a single-node job, it may therefore resolve to any local address.
    """
    is_single_node = len(results.nodes) == 1
    if not node.lookups.master_addr:
        return True
    if node.lookups.master_addresses is None:  # the lookup did not finish
        return is_single_node
    resolved_address = addresses.normalize_address(next(iter(node.lookups.master_addresses), ""))
    if resolved_address == (master_addr or node.store_connection.store_address):
        return True
    return node.rank == 0 and (is_single_node or results.per_node) and _is_local_address(node, resolved_address)


def _is_local_address(node: Node, address: str) -> bool:
    return addresses.is_loopback(address) or node.find_interface(address) is not None
