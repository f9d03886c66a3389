"""Searches for ports and GIDs that work where NCCL's default ones fail."""

from collections.abc import Iterator

from netpick.selection.rdma import port_usage
from netpick.selection.rdma.topology import PortSelection, RdmaTopology, make_pair


def is_failure_certain(topology: RdmaTopology) -> bool:
    """Return whether a link that NCCL is certain to use is broken, or every possible link between two neighbors."""
    certain_links = topology.list_ring_links(topology.select_certainly_used(topology.baseline))
    if any(map(topology.is_broken, certain_links)):
        return True
    return any(all(map(topology.is_broken, links)) for links in topology.list_alternative_links())


def generate_repair_candidates(topology: RdmaTopology) -> Iterator[PortSelection]:
    """Yield selections that may work. Some may be empty.

    Ports are excluded only if `topology.layout` is known, since that determines how NCCL pairs the remaining ones.
    """
    for selection in (topology.baseline, topology.automatic_gid_selection):
        if all(topology.get_gid_setting(endpoints) is not None for endpoints in selection.values()):
            yield _keep_common_rails(topology, selection) if topology.layout else selection
    if topology.layout:
        yield from _generate_single_port_selections(topology)


def find_best_repair(topology: RdmaTopology) -> PortSelection:
    """Return the largest part of a candidate whose ring links have all passed, or an empty selection."""
    repairs: list[PortSelection] = []
    for candidate in filter(None, generate_repair_candidates(topology)):
        if topology.layout:
            repairs.append(_keep_working_rails(topology, candidate))
        elif not topology.list_unpassed(topology.list_ring_links(candidate)):
            repairs.append(candidate)
    return max(repairs, key=lambda selection: sum(map(len, selection.values())), default={})


def _keep_common_rails(topology: RdmaTopology, selection: PortSelection) -> PortSelection:
    """Return `selection` without the rails that some node lacks. It is empty unless equally many remain on all."""
    rail_ids = {index: port_usage.get_rail_ids(topology.nodes[index]) for index in selection}
    selected_ids = (
        {rail_ids[index][endpoint.port] for endpoint in endpoints} for index, endpoints in selection.items()
    )
    common_ids = set.intersection(*selected_ids)
    remaining = {
        index: [endpoint for endpoint in endpoints if rail_ids[index][endpoint.port] in common_ids]
        for index, endpoints in selection.items()
    }
    return remaining if common_ids and len(set(map(len, remaining.values()))) == 1 else {}


def _keep_working_rails(topology: RdmaTopology, selection: PortSelection) -> PortSelection:
    """Return the rails of `selection` that have passed between all neighbors, or an empty selection."""
    rails = [dict(zip(selection, endpoints, strict=True)) for endpoints in zip(*selection.values(), strict=True)]
    working_rails = [
        rail for rail in rails if all(topology.has_passed(make_pair(rail[a], rail[b])) for a, b in topology.neighbors)
    ]
    return {index: [rail[index] for rail in working_rails] for index in selection} if working_rails else {}


def _generate_single_port_selections(topology: RdmaTopology) -> Iterator[PortSelection]:
    """Yield selections of one port per node, for nodes that are cabled on different ports.

    Each starts at a port of the first node and follows passed links along the ring.
    """
    first_node_endpoints, *other_nodes_endpoints = topology.baseline.values()
    for start in first_node_endpoints:
        chain = [start]
        for endpoints in other_nodes_endpoints:
            reachable = [endpoint for endpoint in endpoints if topology.has_passed(make_pair(chain[-1], endpoint))]
            chain += reachable[:1]
        if len(chain) == len(topology.baseline):
            yield {endpoint.node: [endpoint] for endpoint in chain}
