"""Emulated clusters of network namespaces, shared by the tests, the demo and the benchmarks.

Each run gets new namespaces with no external route, and no process that it starts outlives it.
"""

from tests.support.runner import RankContext, RankResult, get_return_values, get_skip_reason, run_cluster
from tests.support.topology import Cluster, NetworkSpec, build_nft_command

__all__ = [
    "Cluster",
    "NetworkSpec",
    "RankContext",
    "RankResult",
    "build_nft_command",
    "get_return_values",
    "get_skip_reason",
    "run_cluster",
]
