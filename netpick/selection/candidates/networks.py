"""Builds the candidate networks that have an endpoint on every node."""

from collections.abc import Iterable, Mapping, Sequence

from netpick.model import Endpoint, Network, Node, group_by
from netpick.model.addresses import count_common_prefix_bits, is_v6, needs_scope
from netpick.selection.candidates.scopes import Scope

_MAX_NETWORKS_PER_PATH = 2  # this many networks of one path are checked before the fallback networks
_MAX_ALTERNATIVE_ENDPOINTS = 3  # tried on a node that was unreachable
_MAX_FALLBACK_NETWORKS = 24


class CandidateSet:
    """The candidate networks in one scope.

    Each endpoint of node 0 is the anchor of one network. On every other node, that network has the interface that
    routes to the anchor.

    Attributes:
        networks: All candidates, most preferred first.
        paths: The candidates to check first, grouped by their egress interfaces. Networks in one group are equally
            fast, so only the first one that works is ranked.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        scope: Scope,
        extra_networks: Iterable[Network] = (),
        baseline_networks: Sequence[Network] = (),
    ) -> None:
        """Build the candidates in `scope`, and add `extra_networks` and `baseline_networks` even if outside it.

        `baseline_networks` come before the other networks on their paths.
        """
        self.nodes, self.scope = nodes, scope
        anchored = (self._build_from_anchor(anchor, {}) for anchor in scope.allowed_endpoints[0])
        by_key = {network.key: network for network in (*extra_networks, *anchored, *baseline_networks) if network}
        self.networks = sorted(
            by_key.values(), key=lambda network: (network not in baseline_networks, get_preference_key(network))
        )
        viable = (
            network
            for network in self.networks
            if all(network.egress_interfaces)
            and not network.duplicate_address_nodes
            and (network in baseline_networks or not network.is_link_local)
        )
        by_path = group_by(viable, lambda network: network.egress_interfaces)
        self.paths = [networks[:_MAX_NETWORKS_PER_PATH] for networks in by_path.values()]

    def list_fallback_networks(
        self, unreachable_nodes: Mapping[str, Iterable[int]], default_endpoints: Sequence[Sequence[Endpoint]]
    ) -> list[Network]:
        """Return the networks to check if nothing in `paths` works.

        These are the backend's default, variants that use another interface on the nodes that failed, and the
        candidates that `paths` leaves out.

        Args:
            unreachable_nodes: The indices of the nodes that could not be reached, by network key.
            default_endpoints: What the backend would use without netpick, by node index.
        """
        fallbacks: list[Network | None] = []
        defaults_and_allowed = zip(default_endpoints, self.scope.allowed_endpoints, strict=True)
        if all(defaults and defaults[0] in allowed for defaults, allowed in defaults_and_allowed):
            fallbacks.append(build_network(self.nodes, [defaults[0] for defaults in default_endpoints]))
        for skip_count in range(1, _MAX_ALTERNATIVE_ENDPOINTS + 1):
            for network in self.networks:
                if faulty_nodes := [*unreachable_nodes.get(network.key, ()), *network.duplicate_address_nodes]:
                    skip_counts = dict.fromkeys(faulty_nodes, skip_count)
                    fallbacks.append(self._build_from_anchor(network.endpoints[0], skip_counts))
            if skip_count == 1:
                fallbacks += self.networks
        checked_keys = {network.key for path in self.paths for network in path}
        by_key = {network.key: network for network in fallbacks if network and network.key not in checked_keys}
        return [network for network in by_key.values() if not network.duplicate_address_nodes][:_MAX_FALLBACK_NETWORKS]

    def _build_from_anchor(self, anchor: Endpoint, skip_counts: Mapping[int, int]) -> Network | None:
        """Return the network that has `anchor` on node 0, or None if some node has no address of that kind.

        `skip_counts` maps a node's index to how many of its best-matching endpoints to skip.
        """
        address_kind = (is_v6(anchor.address), needs_scope(anchor.address))
        endpoints = [anchor]
        for node_index in range(1, len(self.nodes)):
            egress_interface = self.nodes[node_index].routes.get(anchor.address)
            compatible = [
                endpoint
                for endpoint in self.scope.allowed_endpoints[node_index]
                if (is_v6(endpoint.address), needs_scope(endpoint.address)) == address_kind
            ]
            routed = [endpoint for endpoint in compatible if endpoint.name == egress_interface]
            if len(routed) == 1 and node_index not in skip_counts:
                endpoints += routed  # the common case; sorting is slow on thousands of nodes
                continue
            if not compatible:
                return None
            compatible.sort(
                key=lambda endpoint: (
                    endpoint.name != egress_interface,
                    -count_common_prefix_bits(endpoint.address, anchor.address),
                    endpoint.name != anchor.name,
                )
            )
            endpoints.append(compatible[min(skip_counts.get(node_index, 0), len(compatible) - 1)])
        return build_network(self.nodes, endpoints)


def build_network(nodes: Sequence[Node], endpoints: Sequence[Endpoint]) -> Network | None:
    """Return the network of `endpoints`, which has one for each of `nodes`, or None if they mix IPv4 and IPv6."""
    if len({is_v6(endpoint.address) for endpoint in endpoints}) > 1:
        return None
    if needs_scope(endpoints[0].address) and len({endpoint.interface.index for endpoint in endpoints}) == 1:
        # A connection to a link-local address leaves by the local interface that has the peer's interface index.
        return Network(tuple(endpoints), tuple(endpoint.name for endpoint in endpoints))
    # Node 0 has looked up its route to node 1, and every other node its route to node 0.
    destinations = [endpoints[1].address] + [endpoints[0].address] * (len(endpoints) - 1)
    egress_interfaces = tuple(node.routes.get(address, "") for node, address in zip(nodes, destinations, strict=True))
    return Network(tuple(endpoints), egress_interfaces)


def get_preference_key(network: Network) -> tuple[object, ...]:
    """Return the sort key that breaks ties between networks of equal throughput. The smallest key is preferred."""
    anchor = network.endpoints[0]
    return (
        -network.mbit,
        len(network.misrouted_nodes),
        not network.uses_primary_addresses,
        -network.mtu,  # an overlay has a smaller MTU than the network under it
        not network.is_single_subnet,
        anchor.interface.index,
        anchor.name,
    )
