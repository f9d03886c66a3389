"""The RDMA links that NCCL would create between the nodes, and the probe result of each."""

from collections.abc import Iterable, Sequence

from netpick.model import ProbeResults, addresses
from netpick.model.rdma import Gid, RdmaEndpoint, RdmaPort, RdmaProbe
from netpick.selection.rdma import gid_rules, port_usage, rules

type EndpointPair = tuple[RdmaEndpoint, RdmaEndpoint]  # a link; the smaller endpoint comes first
# By node index, in rank order: the endpoints that the node uses, in NCCL's order. Nodes without RDMA are absent.
type PortSelection = dict[int, list[RdmaEndpoint]]

_MAX_DISCONNECTED_PAIRS = 64  # probing all port pairs is quadratic, and more node pairs add no information
_PERMANENT_OUTCOMES = ("no-gid", "mismatch")  # no retry changes these
_DEFAULT_IPV4_PREFIX_LENGTH = 24
_IPV6_PREFIX_LENGTH = 64


def make_pair(a: RdmaEndpoint, b: RdmaEndpoint) -> EndpointPair:
    return (a, b) if a <= b else (b, a)


def pair_by_index(local: Sequence[RdmaEndpoint], remote: Sequence[RdmaEndpoint]) -> list[EndpointPair]:
    """Pair `local[i]` with `remote[i]`. The shorter sequence wraps around."""
    link_count = max(len(local), len(remote))
    return [make_pair(local[index % len(local)], remote[index % len(remote)]) for index in range(link_count)]


class RdmaTopology:
    """The nodes' RDMA ports, the links that a job would use, and the probes recorded so far.

    Attributes:
        ports: By node index, in rank order, the ports that NCCL opens, by name. Nodes without any are absent.
        usage: For each of those nodes, which ports carry data.
        layout: The `PortUsage.layout` that all those nodes share, or "".
        neighbors: The pairs of consecutive node indexes in the ring of those nodes.
        probes: The result of each link that was probed.
        unpredictable_reason: Why netpick cannot predict NCCL's behaviour and so changes nothing, or "".
        default_selection: The likely ports, with the GIDs that NCCL would use without netpick.
        automatic_gid_selection: The same ports, with the GIDs that NCCL selects automatically.
        baseline: The selection that is probed first: `default_selection`, with empty GIDs replaced.
        links: The ring of links over `baseline`.
    """

    def __init__(self, results: ProbeResults) -> None:
        self.results = results
        self.nodes = results.nodes
        self.ports: dict[int, dict[str, RdmaPort]] = {}
        for index, node in sorted(enumerate(self.nodes), key=lambda item: item[1].rank):
            if usable_ports := rules.list_usable_ports(node):
                self.ports[index] = {port.name: port for port in usable_ports}
        self.usage = {
            index: port_usage.classify_port_usage(self.nodes[index], results.rdma.full_check) for index in self.ports
        }
        layouts = {usage.layout for usage in self.usage.values()}
        self.layout = layouts.pop() if len(layouts) == 1 else ""
        ring = list(self.ports)
        self.neighbors = [(a, b) for a, b in zip(ring, ring[1:] + ring[:1], strict=True) if a != b]

        self.probes: dict[EndpointPair, RdmaProbe] = {}
        # Both hold (node index, port name).
        self._passed_ports: set[tuple[int, str]] = set()
        self._connected_ports: set[tuple[int, str]] = set()
        # Only an edited survey has a probe on a port that is not usable.
        self.record_probes(
            probe
            for probe in results.rdma.probes
            if all(endpoint.port in self.ports.get(endpoint.node, ()) for endpoint in (probe.a, probe.b))
        )

        self.unpredictable_reason = _get_unpredictable_reason(results)
        self.default_selection = {
            index: self.make_endpoints(index, usage.likely) for index, usage in self.usage.items()
        }
        self.automatic_gid_selection = {
            index: list(map(self.use_automatic_gid, endpoints)) for index, endpoints in self.default_selection.items()
        }
        self.baseline = self.default_selection if self.unpredictable_reason else self._replace_empty_gids()
        self.links = self.list_ring_links(self.baseline)

    # Endpoints and GIDs

    def get_port(self, endpoint: RdmaEndpoint) -> RdmaPort:
        return self.ports[endpoint.node][endpoint.port]

    def get_gid(self, endpoint: RdmaEndpoint) -> Gid | None:
        return self.get_port(endpoint).get_gid(endpoint.gid_index)

    def has_empty_gid(self, endpoint: RdmaEndpoint) -> bool:
        return self.get_port(endpoint).is_roce and not self.get_gid(endpoint)

    def make_endpoints(self, node_index: int, ports: Iterable[RdmaPort]) -> list[RdmaEndpoint]:
        """Return an endpoint for each of `ports`, with the GID that NCCL would use without netpick."""
        node = self.nodes[node_index]
        return [RdmaEndpoint(node_index, port.name, gid_rules.get_effective_gid_index(node, port)) for port in ports]

    def use_automatic_gid(self, endpoint: RdmaEndpoint) -> RdmaEndpoint:
        """Return `endpoint` with the GID that NCCL selects when NCCL_IB_GID_INDEX is unset."""
        gid_index = gid_rules.get_automatic_gid_index(self.nodes[endpoint.node], self.get_port(endpoint))
        return RdmaEndpoint(endpoint.node, endpoint.port, gid_index)

    def get_gid_setting(self, endpoints: Sequence[RdmaEndpoint]) -> str | None:
        """Return the value of NCCL_IB_GID_INDEX that gives one node's `endpoints` their GIDs.

        The result is "" if the node's current setting already does, and None if no value does.
        """
        node_index = endpoints[0].node
        if list(endpoints) == self.make_endpoints(node_index, map(self.get_port, endpoints)):
            return ""
        if gid_rules.selects_gid_automatically(self.nodes[node_index]):
            return "-1"  # unsetting the variable would not override a value in nccl.conf
        gid_indexes = {endpoint.gid_index for endpoint in endpoints if self.get_port(endpoint).is_roce}
        return str(gid_indexes.pop()) if len(gid_indexes) == 1 else None

    def list_possible_endpoints(self, node_index: int) -> list[RdmaEndpoint]:
        """Return the endpoints of all ports that NCCL may use on a node, with GIDs chosen as in `baseline`."""
        endpoints = self.make_endpoints(node_index, self.usage[node_index].possible)
        if self.baseline[node_index] == self.default_selection[node_index]:
            return endpoints
        return list(map(self.use_automatic_gid, endpoints))

    def select_certainly_used(self, selection: PortSelection) -> PortSelection:
        """Return the part of `selection` that NCCL is certain to use.

        Each node uses only as many ports as the node with the fewest, except that NCCL 2.28 and later stripe over
        all ports of a single card.
        """
        if not self.layout or self.unpredictable_reason or not selection:
            return {}
        stripes_over_card = self.layout == port_usage.SINGLE_CARD_LAYOUT and all(
            rules.is_nccl_at_least(node, 2, 28) for node in self.nodes
        )
        port_count = None if stripes_over_card else min(map(len, selection.values()))
        return {index: endpoints[:port_count] for index, endpoints in selection.items()}

    def _replace_empty_gids(self) -> PortSelection:
        """Return `default_selection`, with automatic GIDs on each node where an empty GID would make NCCL fail."""
        selection = dict(self.default_selection)
        certainly_used = self.select_certainly_used(self.default_selection)
        for index, automatic_endpoints in self.automatic_gid_selection.items():
            # An empty GID is fatal on a port that is certainly used, or if every possible port has one.
            fatal_endpoints = self.make_endpoints(index, self.usage[index].possible)
            if not all(map(self.has_empty_gid, fatal_endpoints)):
                fatal_endpoints = list(filter(self.has_empty_gid, certainly_used.get(index, ())))
            has_replacement = any(self.get_gid(self.use_automatic_gid(endpoint)) for endpoint in fatal_endpoints)
            if has_replacement and self.get_gid_setting(automatic_endpoints):
                selection[index] = automatic_endpoints
        return selection

    # Links

    def list_ring_links(self, selection: PortSelection) -> list[EndpointPair]:
        """Return the links from each node in `selection` to the next, without duplicates."""
        if not selection:
            return []
        links = (link for a, b in self.neighbors for link in self.pair_endpoints(selection[a], selection[b]))
        return list(dict.fromkeys(links))

    def pair_endpoints(self, local: Sequence[RdmaEndpoint], remote: Sequence[RdmaEndpoint]) -> list[EndpointPair]:
        """Return the links that NCCL creates between one node's `local` endpoints and another's `remote` ones."""
        if rules.uses_subnet_routing(self.nodes[local[0].node]) and (links := self.pair_by_subnet(local, remote)):
            return links
        return pair_by_index(local, remote)

    def pair_by_subnet(self, local: Sequence[RdmaEndpoint], remote: Sequence[RdmaEndpoint]) -> list[EndpointPair]:
        """Return the links that subnet-aware routing creates between `local` and `remote`.

        It keeps the pairing by index if every such link is within a subnet, and otherwise uses all pairs that are.
        """
        node = self.nodes[local[0].node]
        ipv4_prefix_length = node.get_integer_setting("NCCL_IB_SUBNET_PREFIX_LEN", _DEFAULT_IPV4_PREFIX_LENGTH)

        def is_within_subnet(link: EndpointPair) -> bool:
            a, b = map(self.get_gid, link)
            if not (a and b and a.roce_version and b.roce_version):
                return False
            prefix_length = _IPV6_PREFIX_LENGTH if addresses.is_v6(a.address) else ipv4_prefix_length
            return addresses.count_common_prefix_bits(a.address, b.address) >= prefix_length

        links_by_index = pair_by_index(local, remote)
        if all(map(is_within_subnet, links_by_index)):
            return links_by_index
        return list(filter(is_within_subnet, (make_pair(a, b) for a in local for b in remote)))

    def list_alternative_links(self) -> list[list[EndpointPair]]:
        """For each pair of neighbors with no passed baseline link, return every link that NCCL might use instead."""
        disconnected_pairs = [
            (a, b)
            for a, b in self.neighbors
            if not any(map(self.has_passed, self.pair_endpoints(self.baseline[a], self.baseline[b])))
        ]
        return [
            [
                make_pair(local, remote)
                for local in self.list_possible_endpoints(a)
                for remote in self.list_possible_endpoints(b)
            ]
            for a, b in disconnected_pairs[:_MAX_DISCONNECTED_PAIRS]
        ]

    def make_self_tests(self, endpoints: Iterable[RdmaEndpoint]) -> list[EndpointPair]:
        """Return a link from each of `endpoints` to itself, with the automatic GID in place of an empty one."""
        testable = (self.use_automatic_gid(one) if self.has_empty_gid(one) else one for one in endpoints)
        return [(endpoint, endpoint) for endpoint in testable]

    # Probe results

    def record_probes(self, probes: Iterable[RdmaProbe]) -> None:
        """Store `probes`. Once a link has passed, a later failure does not replace that result."""
        for probe in probes:
            if not self.has_passed((probe.a, probe.b)):
                self.probes[probe.a, probe.b] = probe
            if probe.outcome == "passed":
                ports = ((probe.a.node, probe.a.port), (probe.b.node, probe.b.port))
                self._passed_ports.update(ports)
                if probe.a.node != probe.b.node:
                    self._connected_ports.update(ports)

    def has_passed(self, link: EndpointPair) -> bool:
        return link in self.probes and self.probes[link].outcome == "passed"

    def list_unpassed(self, links: Iterable[EndpointPair]) -> list[EndpointPair]:
        """Return the `links` that have failed or have not been probed."""
        return [link for link in links if not self.has_passed(link)]

    def has_passed_any_probe(self, endpoint: RdmaEndpoint) -> bool:
        """Return whether the port of `endpoint` has passed a probe, which may be a self-test."""
        return (endpoint.node, endpoint.port) in self._passed_ports

    def reaches_peer(self, endpoint: RdmaEndpoint) -> bool:
        """Return whether the port of `endpoint` has passed a probe to another node."""
        return (endpoint.node, endpoint.port) in self._connected_ports

    def is_probe_reliable(self, endpoint: RdmaEndpoint) -> bool:
        """Return whether a failure at `endpoint` is a fault of the network, and not of the probe."""
        port = self.get_port(endpoint)
        return self.has_passed_any_probe(endpoint) or (port.is_roce and not port.gids)

    def is_broken(self, link: EndpointPair) -> bool:
        """Return whether `link` has failed a probe that is reliable at both endpoints."""
        has_failed = link in self.probes and self.probes[link].outcome not in ("passed", "not-checked")
        return has_failed and all(map(self.is_probe_reliable, link))

    def list_broken_links(self) -> list[EndpointPair]:
        """Return the broken links of the baseline ring."""
        return list(filter(self.is_broken, self.links))

    def list_retryable_links(self) -> list[EndpointPair]:
        """Return the broken links of the baseline ring that may still recover before NCCL's retries end."""
        probes = (self.probes[link] for link in self.list_broken_links())
        return [
            (probe.a, probe.b)
            for probe in probes
            if not probe.outlasted_nccl_timeout and probe.outcome not in _PERMANENT_OUTCOMES
        ]

    def list_isolated_nodes(self) -> list[int]:
        """Return the indexes of the nodes on which no baseline port reaches a peer."""
        return [index for index, endpoints in self.baseline.items() if not any(map(self.reaches_peer, endpoints))]


def _get_unpredictable_reason(results: ProbeResults) -> str:
    """Return why netpick cannot predict which links NCCL would use, or "" if it can."""
    for name in (rules.HCA, rules.GID_INDEX):
        if name in results.per_rank_settings:
            return f"{name} differs between the ranks of a node"
    if any(map(rules.has_unknown_plugin, results.nodes)):
        return "a network plugin may use other adapters"
    if any(node.rdma.inventory.multi_node_nvlink for node in results.nodes):
        return "NVLink may connect these nodes"
    return ""
