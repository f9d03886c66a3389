"""Measures the job's ring with all links active at once, and searches for a faster node order, for doctor and bench.

Links that share a saturated uplink are slow together, while links inside a rack stay fast. So each round keeps nodes
that were fast with each other adjacent, and connects those segments in an order that has not been measured yet.

Only `measurement` does I/O. `search` chooses the orders, `analysis` interprets the rounds, and `findings` words them.
"""

from netpick.commands.doctor.ring.analysis import (
    Order,
    Pair,
    estimate_ring_gbit,
    find_better_order,
    find_fast_nodes,
    find_node_groups,
)
from netpick.commands.doctor.ring.findings import (
    apply_host_names,
    diagnose_ring,
    diagnose_ring_order,
    diagnose_slow_uplink,
    format_group_name,
)
from netpick.commands.doctor.ring.measurement import MIN_RING_NODES, measure_ring
from netpick.commands.doctor.ring.search import search_ring_order

__all__ = [
    "MIN_RING_NODES",
    "Order",
    "Pair",
    "apply_host_names",
    "diagnose_ring",
    "diagnose_ring_order",
    "diagnose_slow_uplink",
    "estimate_ring_gbit",
    "find_better_order",
    "find_fast_nodes",
    "find_node_groups",
    "format_group_name",
    "measure_ring",
    "search_ring_order",
]
