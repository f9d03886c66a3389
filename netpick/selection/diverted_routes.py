"""Describes routes that send the traffic for a directly connected subnet through another interface, as a VPN's can."""

import shlex
from collections.abc import Collection, Sequence

from netpick.diagnostics.codes import Code
from netpick.model import Diagnosis, Node, addresses
from netpick.model.node_parts import DivertedRoute
from netpick.model.text import format_list

_MAIN_TABLE = 254  # RT_TABLE_MAIN


def check_routes(nodes: Sequence[Node], peers: Collection[str] | None = None) -> Diagnosis | None:
    """Return a diagnosis if one of `nodes` diverts a subnet that it shares with another node.

    With `peers`, only the routes to those addresses count.
    """
    # Only the routes to nodes 0 and 1 are looked up. If a peer's own subnet differs, the local one merely overlaps it.
    shared_subnets = {
        (address, addresses.format_subnet(address, interface.prefix))
        for node in nodes[:2]
        for interface in node.interfaces
        for address in interface.addresses[:1]
    }
    diversions = [
        (node.name, route)
        for node in nodes
        for route in node.diverted_routes
        if (route.peer, route.subnet) in shared_subnets and (peers is None or route.peer in peers)
    ]
    if not diversions:
        return None
    example_name, example = diversions[0]
    node_names = tuple(dict.fromkeys(name for name, route in diversions if route.subnet == example.subnet))
    headline = f"traffic for {example.subnet} is routed through {example.egress_device} on {format_list(node_names)}."
    lines = describe_diverted_route(example, example_name)
    if len(node_names) > 1:
        lines.append(f"Do the same on {format_list(node_names[1:])}.")
    return Diagnosis(Code.NETWORK_ROUTE, headline, tuple(lines), node_names, example.interface)


def describe_diverted_route(route: DivertedRoute, node_name: str) -> list[str]:
    """Return the lines that name `route` on `node_name`, and the command that restores the direct path."""
    table = "main" if route.table == _MAIN_TABLE else route.table
    return [
        f"{node_name} has {route.subnet} on {route.interface}, but that traffic leaves by {route.egress_device}, "
        f"because of the route `{route.destination} dev {route.egress_device} table {table}`.",
        f"To send it through {route.interface}, run on {node_name}:",
        f"  {_format_fix_command(route)}",
    ]


def _format_fix_command(route: DivertedRoute) -> str:
    program = "ip -6" if addresses.is_v6(route.peer) else "ip"
    subnet = shlex.quote(route.subnet)
    if route.table != _MAIN_TABLE:
        return f"{program} rule add to {subnet} lookup main"  # without a priority, it precedes all other added rules
    if _get_prefix(route.destination) < _get_prefix(route.subnet):  # the subnet's own route is missing
        return f"{program} route add {subnet} dev {shlex.quote(route.interface.partition(':')[0])}"
    return f"{program} route del {shlex.quote(route.destination)} dev {shlex.quote(route.egress_device)}"


def _get_prefix(subnet: str) -> int:
    return int(subnet.partition("/")[2])
