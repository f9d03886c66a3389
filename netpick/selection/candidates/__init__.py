"""Which interfaces form a network. This is inferred from routes, and only a probe can confirm it.

- `scopes`: the endpoints that the `interfaces` option and the presets allow on each node.
- `networks`: the networks that include every node. Only these can be selected.
- `partial_networks`: networks that may lack some nodes, for `bench` and the search for an excluded network.
"""

from netpick.selection.candidates.networks import CandidateSet, build_network, get_preference_key
from netpick.selection.candidates.partial_networks import PartialNetwork, find_partial_networks, list_expected_members
from netpick.selection.candidates.scopes import (
    Scope,
    build_scopes,
    find_networks_named_by_shared_preset,
    list_usable_endpoints,
    matches_interfaces_option,
)

__all__ = [
    "CandidateSet",
    "PartialNetwork",
    "Scope",
    "build_network",
    "build_scopes",
    "find_networks_named_by_shared_preset",
    "find_partial_networks",
    "get_preference_key",
    "list_expected_members",
    "list_usable_endpoints",
    "matches_interfaces_option",
]
