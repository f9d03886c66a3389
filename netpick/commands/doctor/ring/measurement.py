"""Runs the ring search on the real network."""

from collections.abc import Sequence

from netpick.commands.doctor.ring.analysis import Order, Pair, list_ring_links
from netpick.commands.doctor.ring.search import search_ring_order
from netpick.model import Network
from netpick.model.reports import Ring
from netpick.model.schedule import Link
from netpick.probe.coordinator import NetworkLink, ProbeCoordinator
from netpick.probe.requests import ThroughputParams

MIN_RING_NODES = 3
# A shorter round ends before the links' shares of an uplink have converged.
_MIN_ROUND_S = 0.2
_MIN_ROUND_RTTS = 25
_STARVED_GBIT = 0.001  # recorded for a link that a saturated uplink blocked for the whole round


class _CpuLimitedError(Exception):
    """The nodes' CPUs limited the throughput, so the samples say nothing about the node order."""


def measure_ring(
    coordinator: ProbeCoordinator, network: Network, label: str, ranks: Order, rtt_s: float
) -> Ring | None:
    """Measure the ring on `network`, and search for a faster order if any of its links is slow.

    Args:
        coordinator: Runs the throughput tests.
        network: The network to measure.
        label: The network's name in the report.
        ranks: The node ranks, in the job's order.
        rtt_s: The network's round-trip time, which sets the duration of a round.

    Returns:
        The measured rounds, or None if there are too few `ranks` to reorder or the throughput was CPU-limited.
    """
    if len(ranks) < MIN_RING_NODES:
        return None
    nodes, backend = coordinator.results.nodes, coordinator.results.backend
    index_by_rank = {node.rank: index for index, node in enumerate(nodes)}
    nodes_share_cpus = len({node.machine_id for node in nodes}) < len(nodes)
    duration_s = max(_MIN_ROUND_S, _MIN_ROUND_RTTS * rtt_s)

    def measure_links(pairs: Sequence[Pair]) -> tuple[float, ...]:
        # NCCL's ring sends to the next rank, and Gloo's to the previous one.
        directed_pairs = pairs if backend == "nccl" else [(dst, src) for src, dst in pairs]
        links = [NetworkLink(network, Link(index_by_rank[src], index_by_rank[dst])) for src, dst in directed_pairs]
        params = ThroughputParams((), duration_s, min_duration_s=duration_s / 4 if len(links) == 1 else 0.0)
        flows = coordinator.run_flows(links, backend, params)

        # If each node has its own CPUs, a CPU-limited link is simply a fast one, unless the job's ring has no others.
        limited_fraction = sum(flow.is_cpu_limited for flow in flows) / len(flows)
        is_job_ring = pairs == list_ring_links(ranks)
        if (nodes_share_cpus and limited_fraction > 0.5) or (is_job_ring and limited_fraction == 1):
            raise _CpuLimitedError
        return tuple(max(flow.receiver.gbit, _STARVED_GBIT) for flow in flows)

    try:
        return search_ring_order(label, ranks, measure_links)
    except _CpuLimitedError:
        return None
