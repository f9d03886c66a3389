"""The endpoints that a backend may use on each node.

The `interfaces` option is a hard constraint. A preset, which is the user's own NCCL_SOCKET_IFNAME or
GLOO_SOCKET_IFNAME, is a soft one: it defines a scope, and the search widens that only if no network in it works.
"""

import fnmatch
import functools
import ipaddress
import itertools
from collections.abc import Sequence

from msgspec import Struct

from netpick.backends import BACKEND_RULES, gloo, nccl
from netpick.model import Backend, Endpoint, Network, Node, ProbeResults
from netpick.model.addresses import is_loopback


class Scope(Struct, frozen=True):
    """The endpoints from which candidate networks are built."""

    allowed_endpoints: tuple[Sequence[Endpoint], ...]  # by node index
    preset_backend: Backend | None = None  # the backend whose preset restricts this scope


def build_scopes(results: ProbeResults, backend: Backend, control_only: bool) -> list[Scope]:
    """Return the distinct scopes of `backend`, narrowest first. `control_only` means that its data bypasses TCP."""
    nodes = results.nodes
    widest = Scope(tuple(list_usable_endpoints(node, backend, is_multi_node=len(nodes) > 1) for node in nodes))
    scopes = [widest]
    if not results.override:
        # A site that keeps NCCL off a network intends the same for Gloo. That is safe to apply only if Gloo's default
        # is known.
        if backend == "gloo" and (len(nodes) == 1 or all(map(gloo.is_default_known, nodes))):
            scopes.insert(0, _restrict_to_preset(widest, nodes, "nccl", fallback=widest))
        scopes.insert(0, _restrict_to_preset(widest, nodes, backend, fallback=scopes[0]))
    if control_only:
        scopes.insert(0, _restrict_to_control_interface(scopes[0], nodes))
    narrower = [
        scope for scope, wider in itertools.pairwise(scopes) if scope.allowed_endpoints != wider.allowed_endpoints
    ]
    return [*narrower, widest]


def find_networks_named_by_shared_preset(
    results: ProbeResults, backend: Backend, networks: Sequence[Network]
) -> list[Network]:
    """Return those of `networks` that a preset with the same value on all nodes selects on at least one node.

    A value that was copied to all nodes may match a network's interface name on only some of them. The user still
    intended that network.
    """
    rules, nodes = BACKEND_RULES[backend], results.nodes
    if len({node.settings.get(rules.IFNAME_VARIABLE) for node in nodes}) > 1:
        return []
    preset_endpoints = [rules.get_preset_endpoints(node) or () for node in nodes]
    return [
        network
        for network in networks
        if not network.misrouted_nodes
        and any(endpoint in selected for endpoint, selected in zip(network.endpoints, preset_endpoints, strict=True))
    ]


def list_usable_endpoints(node: Node, backend: Backend, is_multi_node: bool = True) -> list[Endpoint]:
    """Return the endpoints of `node` that `backend` can use and the `interfaces` option allows.

    Loopback is left out if `is_multi_node` is true.
    """
    return [
        endpoint
        for endpoint in BACKEND_RULES[backend].list_endpoints(node)
        if matches_interfaces_option(node, endpoint) and not (is_multi_node and is_loopback(endpoint.address))
    ]


def matches_interfaces_option(node: Node, endpoint: Endpoint) -> bool:
    """Return whether `endpoint` matches one of the node's include patterns, if it has any, and no `!` pattern."""
    patterns = node.options.interface_patterns
    if not patterns:
        return True
    includes = [pattern for pattern in patterns if not pattern.startswith("!")]
    excludes = [pattern[1:] for pattern in patterns if pattern.startswith("!")]
    is_included = not includes or any(_matches_pattern(pattern, endpoint) for pattern in includes)
    return is_included and not any(_matches_pattern(pattern, endpoint) for pattern in excludes)


def _matches_pattern(pattern: str, endpoint: Endpoint) -> bool:
    """Return whether `endpoint` matches `pattern`: a subnet, or a case-insensitive interface name or glob."""
    if subnet := _parse_subnet(pattern):
        return ipaddress.ip_address(endpoint.address) in subnet
    name, pattern = endpoint.name.lower(), pattern.lower()
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


@functools.lru_cache(256)
def _parse_subnet(pattern: str) -> ipaddress.IPv4Network | ipaddress.IPv6Network | None:
    try:
        return ipaddress.ip_network(pattern, strict=False)
    except ValueError:
        return None


def _restrict_to_preset(scope: Scope, nodes: Sequence[Node], preset_backend: Backend, fallback: Scope) -> Scope:
    """Return the part of `scope` that the preset of `preset_backend` selects.

    A preset that selects no usable endpoint on a node is stale there, so that node gets its endpoints in `fallback`.
    """
    allowed_endpoints = []
    for node, endpoints, fallback_endpoints in zip(
        nodes, scope.allowed_endpoints, fallback.allowed_endpoints, strict=True
    ):
        selected = BACKEND_RULES[preset_backend].get_preset_endpoints(node) or ()
        allowed_endpoints.append([endpoint for endpoint in endpoints if endpoint in selected] or fallback_endpoints)
    return Scope(tuple(allowed_endpoints), preset_backend)


def _restrict_to_control_interface(scope: Scope, nodes: Sequence[Node]) -> Scope:
    """Return `scope` with only the first interface that NCCL finds, which is all it uses if TCP carries no data."""
    allowed_endpoints = []
    for node, endpoints in zip(nodes, scope.allowed_endpoints, strict=True):
        defaults = [endpoint for endpoint in nccl.get_default_endpoints(node) if endpoint in endpoints]
        allowed_endpoints.append(defaults[:1] or endpoints)
    return Scope(tuple(allowed_endpoints), scope.preset_backend)
