"""Classifies each failed connection on a network, from the connectivity check and the connections to the store.

A firewall is reported only if the two nodes are known to reach each other on that network. NAT is reported only if an
address translation was observed and there is no evidence of a direct path. Every other failure is "unreachable".

Nodes are identified by their index in `ProbeResults.nodes`. Node 0 hosts the store.
"""

from typing import Literal, get_args

from netpick.backends import BACKEND_RULES
from netpick.model import Backend, ConnectFailure, ConnectivityCheck, Network, Node, ProbeResults, addresses, schedule
from netpick.model.probe_results import MAX_FAILURES_PER_NODE

# Each value is the suffix of a "network-" diagnosis code. An earlier cause masks the later ones until it is fixed.
FailureCause = Literal["nat", "secondary-address", "firewall", "one-way", "mtu", "unreachable"]
CAUSES_BY_PRIORITY: tuple[FailureCause, ...] = get_args(FailureCause)
BLOCKED_OUTCOMES = ("dropped", "refused", "rejected")  # the outcomes that a firewall can cause


class StoreConnections:
    """The nodes' connections to the rendezvous store, which are the only connections known to have succeeded.

    Attributes:
        foreign_client_addresses: The source addresses of store connections that belong to no node, sorted.
    """

    def __init__(self, results: ProbeResults) -> None:
        self.nodes = results.nodes
        self._client_addresses = set(results.store_client_addresses)
        self._node_addresses = {
            address for node in self.nodes for interface in node.interfaces for address in interface.addresses
        }
        self._store_addresses = list(dict.fromkeys(node.store_connection.store_address for node in self.nodes[1:]))
        self.foreign_client_addresses = sorted(
            address for address in self._client_addresses - self._node_addresses if not addresses.is_loopback(address)
        )

    def was_forwarded(self, node_index: int) -> bool:
        """Return whether the node reached the store at an address that no node has, or through a loopback tunnel."""
        store_address = self.nodes[node_index].store_connection.store_address
        if node_index == 0 or not store_address:
            return False
        return addresses.is_loopback(store_address) or store_address not in self._node_addresses

    def was_masqueraded(self, node_index: int) -> bool:
        """Return whether the source address of the node's store connection was translated in transit."""
        source_address = self.nodes[node_index].store_connection.source_address
        if node_index == 0 or not source_address:
            return False
        return bool(self.foreign_client_addresses) and source_address not in self._client_addresses

    def get_local_address(self, node_index: int) -> str:
        """Return the node's own non-loopback address in the rendezvous, or "" if it is unknown."""
        node = self.nodes[node_index]
        used_addresses = self._store_addresses if node_index == 0 else [node.store_connection.source_address]
        for address in used_addresses:
            if address and not addresses.is_loopback(address) and node.find_interface(address):
                return address
        return ""

    def get_secondary_address(self, node_index: int, backend: Backend) -> str:
        """Return the node's rendezvous address if `backend` can listen neither on it nor in its subnet, else ""."""
        node = self.nodes[node_index]
        address = self.get_local_address(node_index)
        interface = node.find_interface(address)
        if interface is None or addresses.needs_scope(address):
            return ""
        if any(endpoint.address == address for endpoint in BACKEND_RULES[backend].list_endpoints(node)):
            return ""
        return "" if addresses.is_same_subnet(interface.addresses[0], address, interface.prefix) else address


class FailureClassifier:
    """Interprets `check`, the latest connectivity check of `network`."""

    def __init__(self, results: ProbeResults, network: Network, check: ConnectivityCheck) -> None:
        self.results = results
        self.network = network
        self.check = check
        self.store_connections = StoreConnections(results)
        self._master_port_clients = set(check.master_port_clients)
        self._misrouted_nodes = set(network.misrouted_nodes)
        self._failed_destinations: dict[int, set[int]] = {}
        for failure in check.failures:
            self._failed_destinations.setdefault(failure.src, set()).add(failure.dst)

    def get_node(self, node_index: int) -> Node:
        return self.results.nodes[node_index]

    def get_address(self, node_index: int) -> str:
        """Return the node's address on this network."""
        return self.network.endpoints[node_index].address

    def classify_failure(self, failure: ConnectFailure) -> FailureCause:
        """Return the cause of `failure` that the evidence proves, or "unreachable" if it proves none."""
        src, dst = failure.src, failure.dst
        if failure.outcome == "big-frames":
            return "mtu"
        if src == dst:
            return "unreachable"
        is_blocked = failure.outcome in BLOCKED_OUTCOMES
        if is_blocked and dst == 0 and self.reaches_master_port(src):
            return "firewall"
        if self.get_translated_addresses(dst):
            return "nat"
        if self._needs_secondary_address(dst):
            return "secondary-address"
        if self._needs_secondary_address(src) and not self.reaches_master_port(src):
            return "secondary-address"
        reverse_connected = self.has_connected(dst, src)
        reverse_path_works = reverse_connected or (src == 0 and self.reaches_master_port(dst))
        if is_blocked and reverse_path_works and self._is_endpoint_routable(dst):
            return "one-way"
        if not reverse_connected and self._has_forwarded_only_node(failure):
            return "nat"
        return "unreachable"

    def has_connected(self, src: int, dst: int) -> bool:
        """Return whether a connection from `src` to `dst` is known to have succeeded.

        It is not known if the check did not attempt it, or if the check's list of failures may be truncated.
        """
        check = self.check
        rules = BACKEND_RULES[check.backend]
        covers_both_directions = check.retry_policy == "patient"
        if not (covers_both_directions or rules.initiates_connection(self.get_address(src), self.get_address(dst))):
            return False
        if not (check.all_pairs or dst in schedule.list_ring_neighbors(src, len(self.results.nodes))):
            return False
        failed_destinations = self._failed_destinations.get(src, set())
        may_be_truncated = len(failed_destinations) >= MAX_FAILURES_PER_NODE
        return not check.pending_count and dst not in failed_destinations and not may_be_truncated

    def reaches_master_port(self, node_index: int) -> bool:
        """Return whether the node can connect to the master port at node 0's address on this network."""
        return (
            node_index == 0
            or self.check.master_port_open
            or node_index in self._master_port_clients
            or self._joined_on_this_network(node_index)
        )

    def get_translated_addresses(self, node_index: int) -> list[str]:
        """Return the addresses that the node may have after NAT, or [] if no translation was observed."""
        if observed_address := self.check.nat_addresses.get(str(node_index)):
            return [] if self.get_node(node_index).find_interface(observed_address) else [observed_address]
        if self._joined_on_this_network(node_index) and self.store_connections.was_masqueraded(node_index):
            return self.store_connections.foreign_client_addresses
        return []

    def get_source_addresses(self, node_index: int) -> list[str]:
        """Return the source addresses that a peer's firewall sees for the node's connections.

        The routing table selects the source address, so it may differ from the address that the backend listens on.
        """
        node = self.get_node(node_index)
        if translated_addresses := self.get_translated_addresses(node_index):
            return translated_addresses
        if self._joined_on_this_network(node_index) and node.store_connection.source_address:
            return [node.store_connection.source_address]
        if node_index in self._misrouted_nodes:
            egress_name = self.network.egress_interfaces[node_index]
            egress_addresses = [
                address
                for interface in node.interfaces
                if interface.name == egress_name
                for address in interface.addresses
                if addresses.is_v6(address) == self.network.is_ipv6
            ]
            return egress_addresses[:1]
        return [self.get_address(node_index)]

    def _joined_on_this_network(self, node_index: int) -> bool:
        """Return whether the node connected to the store at node 0's address on this network."""
        return node_index != 0 and self.get_node(node_index).store_connection.store_address == self.get_address(0)

    def _is_endpoint_routable(self, node_index: int) -> bool:
        """Return whether peers should be able to route to the node's endpoint.

        A fallback candidate such as docker0 receives no inbound connections either, without any firewall.
        """
        return node_index not in self._misrouted_nodes or self.network.is_single_subnet

    def _needs_secondary_address(self, node_index: int) -> bool:
        """Return whether the node's rendezvous address is secondary on this network's interface or on loopback."""
        address = self.store_connections.get_secondary_address(node_index, self.check.backend)
        interface = self.get_node(node_index).find_interface(address)
        if interface is None:
            return False
        is_network_interface = interface.name == self.network.endpoints[node_index].name
        return is_network_interface or addresses.is_loopback(interface.addresses[0])

    def _has_forwarded_only_node(self, failure: ConnectFailure) -> bool:
        """Return whether either node of `failure` reaches the master port only through NAT."""
        if self.network.is_single_subnet and failure.outcome == "dropped":
            return False  # a restrictive security group within one subnet gives the same evidence
        return any(
            joined_through_nat(self.store_connections, self.network, node_index)
            and not self.reaches_master_port(node_index)
            for node_index in (failure.src, failure.dst)
        )


def joined_through_nat(connections: StoreConnections, network: Network, node_index: int) -> bool:
    """Return whether the node's store connection left through its interface on `network` and was then forwarded."""
    source_address = connections.get_local_address(node_index)
    uses_interface = not source_address or source_address in network.endpoints[node_index].interface.addresses
    return connections.was_forwarded(node_index) and uses_interface
