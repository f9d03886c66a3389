"""Predicts how NCCL distributes its channels over interfaces (src/graph/search.cc).

NCCL uses each interface's nominal speed, never its measured throughput. It tries a list of per-channel bandwidths,
gives each interface as many channels as fit, and keeps the bandwidth with the highest total. All channels carry equal
shares of a message, so an interface that is too slow for one channel stays idle. So does one on another NUMA node than
the GPUs, unless no local interface is fast enough for the first bandwidth that NCCL tries.
"""

import functools
from collections.abc import Sequence

from netpick.model import Endpoint, Network, Node
from netpick.model.probe_requests import Plan, reduce_plan

MIN_CHANNELS_VARIABLES = ("NCCL_MIN_NCHANNELS", "NCCL_MIN_CTAS")
MAX_CHANNELS_VARIABLES = ("NCCL_MAX_NCHANNELS", "NCCL_MAX_CTAS")
DEFAULT_CHANNEL_COUNT = 2  # on a single interface
_DEFAULT_NOMINAL_MBIT = 10_000  # NCCL assumes this for an interface that reports no speed
# Per-channel bandwidths in GB/s: for Hopper and later GPUs, then for earlier ones. Only CUDA can tell which applies.
_BANDWIDTH_TABLES = (
    (48, 45, 42, 40, 30, 24, 22, 20, 17.5, 15, 12, 6, 3, 2.4, 1.2, 0.24, 0.12),
    (48, 30, 28, 24, 20, 18, 15, 12, 10, 9, 7, 6, 5, 4, 3, 2.4, 1.2, 0.24, 0.12),
)
_MBIT_PER_GBYTE = 8000
_MIN_BANDWIDTH_RATIO = 0.49  # NCCL tries a lower bandwidth only while it exceeds this fraction of the best so far
_MAX_SEARCHED_CHANNELS = 32  # NCCL's search stops here, with a result that depends on the search order
_PCI_SLOT_MBIT = 192_000  # above this total, the GPU's PCI slot may be the bottleneck
_CPU_LINK_MBIT = 48_000  # the lowest bandwidth that NCCL assumes between two CPUs

ChannelCounts = tuple[int, ...]  # one count for each interface


def get_nominal_mbit(endpoint: Endpoint) -> int:
    """Return the speed that NCCL assumes for `endpoint`."""
    return endpoint.interface.sysfs_mbit or endpoint.interface.mbit or _DEFAULT_NOMINAL_MBIT


@functools.lru_cache(256)
def predict_channel_counts(
    speeds_mbit: tuple[int, ...], remote_indices: tuple[int, ...] = ()
) -> tuple[ChannelCounts, ...]:
    """Return the possible channel counts for interfaces with the nominal `speeds_mbit`, newest GPUs first.

    `remote_indices` are the interfaces whose NUMA node has none of the job's GPUs. The result is empty if NCCL's choice
    cannot be predicted.
    """
    if 0 < len(remote_indices) < len(speeds_mbit):
        local_speeds = tuple(0 if index in remote_indices else mbit for index, mbit in enumerate(speeds_mbit))
        if max(local_speeds) == max(speeds_mbit):
            return predict_channel_counts(local_speeds)
        if max(local_speeds) > _MIN_BANDWIDTH_RATIO * max(speeds_mbit):
            return ()  # it depends on the search order
    if len(set(speeds_mbit)) > 1 and sum(speeds_mbit[index] for index in remote_indices) > _CPU_LINK_MBIT:
        return ()
    predictions = tuple(dict.fromkeys(_search_channel_counts(speeds_mbit, table) for table in _BANDWIDTH_TABLES))
    for counts in predictions:
        used_speeds = [mbit for mbit, count in zip(speeds_mbit, counts, strict=True) if count]
        may_saturate_slot = len(set(used_speeds)) > 1 and sum(used_speeds) > _PCI_SLOT_MBIT
        if sum(counts) > _MAX_SEARCHED_CHANNELS or may_saturate_slot:
            return ()
    return predictions


def list_remote_indices(node: Node, endpoints: Sequence[Endpoint]) -> tuple[int, ...]:
    """Return the indices of those `endpoints` whose NUMA node has no GPU of the ranks of `node`.

    Nearly all scripts use one GPU per rank, in the order in which the GPUs were assigned.
    """
    local_nodes = node.gpu_numa_nodes[: node.rank_count or None]
    if not local_nodes:
        return ()
    numa_nodes = (node.interface_numa_nodes.get(endpoint.name, local_nodes[0]) for endpoint in endpoints)
    return tuple(index for index, numa_node in enumerate(numa_nodes) if numa_node not in local_nodes)


def get_endpoints_with_channels(endpoints: Sequence[Endpoint]) -> list[Endpoint]:
    """Return those of one node's `endpoints` that may be assigned a channel."""
    predictions = predict_channel_counts(tuple(map(get_nominal_mbit, endpoints)))
    if not predictions:
        return list(endpoints)
    return [endpoint for index, endpoint in enumerate(endpoints) if any(counts[index] for counts in predictions)]


def predict_plans(nodes: Sequence[Node], networks: Sequence[Network]) -> list[Plan]:
    """Return the ways in which NCCL may divide traffic among `networks`, or [] if that cannot be predicted.

    A prediction requires that all `nodes` arrive at the same shares and the same number of channels.
    """
    if len(networks) == 1:
        return [tuple(networks)]
    endpoints_by_node = zip(*(network.endpoints for network in networks), strict=True)
    node_predictions = {
        predict_channel_counts(tuple(map(get_nominal_mbit, endpoints)), list_remote_indices(node, endpoints))
        for node, endpoints in zip(nodes, endpoints_by_node, strict=True)
    }
    distinct_plans = {
        tuple(_build_plan(networks, counts) for counts in predictions) for predictions in node_predictions
    }
    channel_totals = {sum(predictions[0]) for predictions in node_predictions if predictions}
    if len(distinct_plans) > 1 or len(channel_totals) != 1 or _has_uneven_channel_limit(nodes, channel_totals.pop()):
        return []
    return list(dict.fromkeys(distinct_plans.pop()))


def count_network_channels(network: Network, networks: Sequence[Network]) -> list[int]:
    """Return the possible channel counts of `network`, one of the job's `networks`, newest GPUs first."""
    predictions = predict_channel_counts(tuple(get_nominal_mbit(other.endpoints[0]) for other in networks))
    return [max(counts[networks.index(network)], 1) for counts in predictions] or [DEFAULT_CHANNEL_COUNT]


def _search_channel_counts(speeds_mbit: tuple[int, ...], bandwidth_table: Sequence[float]) -> ChannelCounts:
    """Repeat NCCL's search over `bandwidth_table` for interfaces with the nominal `speeds_mbit`."""
    max_speed = max(speeds_mbit)
    table_mbit = (round(gbytes * _MBIT_PER_GBYTE) for gbytes in bandwidth_table)
    candidates_mbit = [channel_mbit for channel_mbit in table_mbit if channel_mbit <= max_speed]
    if not candidates_mbit:  # no channel fits on any interface, so NCCL falls back to the fastest
        fastest_index = speeds_mbit.index(max_speed)
        return tuple(DEFAULT_CHANNEL_COUNT if index == fastest_index else 0 for index in range(len(speeds_mbit)))

    def get_total_mbit(channel_mbit: int) -> int:
        return channel_mbit * sum(speed // channel_mbit for speed in speeds_mbit)

    best_mbit = candidates_mbit[0]
    for channel_mbit in candidates_mbit[1:]:
        if channel_mbit / best_mbit <= _MIN_BANDWIDTH_RATIO:
            break
        if get_total_mbit(channel_mbit) > get_total_mbit(best_mbit):
            best_mbit = channel_mbit
    return tuple(DEFAULT_CHANNEL_COUNT * (speed // best_mbit) for speed in speeds_mbit)


def _build_plan(networks: Sequence[Network], counts: ChannelCounts) -> Plan:
    """Return the shortest plan that lists `networks` in proportion to `counts`."""
    return reduce_plan([network for network, count in zip(networks, counts, strict=True) for _ in range(count)])


def _has_uneven_channel_limit(nodes: Sequence[Node], channel_total: int) -> bool:
    """Return whether a user's limit on the channel count changes the interfaces' shares of `channel_total` channels.

    NCCL satisfies a limit by repeating or truncating its list of channels, which favours the first interfaces.
    """
    minimums = {node.get_integer_setting(name, 0) for node in nodes for name in MIN_CHANNELS_VARIABLES}
    maximums = {node.get_integer_setting(name, 0) for node in nodes for name in MAX_CHANNELS_VARIABLES}
    effective_limits = [limit for limit in minimums if limit > channel_total]
    effective_limits += [limit for limit in maximums if 0 < limit < channel_total]
    return any(limit % (channel_total // DEFAULT_CHANNEL_COUNT) for limit in effective_limits)
