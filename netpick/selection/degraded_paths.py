"""Finds networks on which some source ports take a slow path, as under ECMP, and predicts NCCL's throughput there.

NCCL splits each message evenly over its sockets, so it runs at the slowest socket times their number. The sum of the
streams in a throughput test hides that.
"""

import math
from collections import Counter
from collections.abc import Iterator

from netpick.backends import nccl
from netpick.model import Network, ProbeResults
from netpick.model.probe_requests import PathScanRequest, Plan, ProbeSteps
from netpick.model.probe_results import PathScan
from netpick.model.schedule import split_into_rounds
from netpick.selection.sampling import Sampler
from netpick.selection.stream_limits import StreamLimits
from netpick.selection.throughput import LinkThroughput

_UNEVEN_STREAM_RATIO = 0.35  # a stream below this fraction of the mean justifies a scan
_MAX_SCANNED_LINKS = 4
_MAX_SCAN_ROUNDS = 2
_MAX_SCAN_RTT_S = 0.002  # with a longer one, a scan's short bursts measure only TCP slow start
# The ring runs at the pace of its worst link, where a slow path gets about this multiple of its mean share of sockets.
_HASH_IMBALANCE_FACTOR = 2


def scan_paths(sampler: Sampler, network: Network, only_if_uneven: bool = False) -> ProbeSteps[None]:
    """Compare source ports on a few measured links of `network`, those with the least even streams first.

    With `only_if_uneven`, nothing is scanned unless a throughput test had a stream far below the others.
    """
    results, throughput = sampler.results, sampler.get_throughput((network,))
    if sampler.backend != "nccl" or results.path_scans is None or not throughput.links or throughput.is_lossy:
        return
    rtts_s = [check.median_rtt_s for check in results.connectivity_checks if check.network == network.key]
    links = sorted(throughput.links.values(), key=_get_min_stream_ratio)[:_MAX_SCANNED_LINKS]
    is_even = _get_min_stream_ratio(links[0]) >= _UNEVEN_STREAM_RATIO
    if min(rtts_s, default=0.0) > _MAX_SCAN_RTT_S or (only_if_uneven and is_even) or throughput.has_degraded_path:
        return
    scanned_links = {(scan.src, scan.dst) for scan in results.path_scans if scan.network == network.key}
    if len(scanned_links) >= _MAX_SCANNED_LINKS:
        return
    single_gbit = max((m.gbit for link in links for m in link.measurements if m.test.streams == 1), default=0.0)
    for concurrent_links in split_into_rounds([link.link for link in links])[:_MAX_SCAN_ROUNDS]:
        if missing := tuple(link for link in concurrent_links if link not in scanned_links):
            yield PathScanRequest(network, missing, single_gbit or throughput.gbit)


def predict_path_limit_gbit(results: ProbeResults, limits: StreamLimits, plan: Plan) -> float:
    """Return the throughput to which degraded paths limit NCCL on `plan`, or infinity if the scans found none."""
    limit_gbit = math.inf
    for network, scan, share in _list_degraded_scans(results, plan):
        default_layout = nccl.get_default_layout(results.nodes[0], [network.endpoints[0].name])
        socket_count = limits.connection_count * max(limits.fixed_count, default_layout.stream_count)
        # The sockets on the slow path share its throughput, and there is at least one.
        slow_fraction = min(1.0, _HASH_IMBALANCE_FACTOR * scan.slow_port_count / max(scan.port_count, 1))
        limit_gbit = min(limit_gbit, scan.slow_gbit * min(socket_count, 1 / slow_fraction) / share)
    return limit_gbit


def compute_worst_case_gbit(results: ProbeResults, plan: Plan) -> float:
    """Return NCCL's throughput on `plan` if all sockets of a link take a degraded path, or infinity without one."""
    return min((scan.slow_gbit / share for _, scan, share in _list_degraded_scans(results, plan)), default=math.inf)


def _list_degraded_scans(results: ProbeResults, plan: Plan) -> Iterator[tuple[Network, PathScan, float]]:
    """Yield each scan that found a slow path in `plan`, with its network and that network's share of the traffic."""
    for network, share_count in Counter(plan).items():
        for scan in results.path_scans or ():
            if scan.network == network.key and scan.slow_port_count and scan.slow_gbit:
                yield network, scan, share_count / len(plan)


def _get_min_stream_ratio(link: LinkThroughput) -> float:
    return min(measurement.sample.min_stream_ratio for measurement in link.measurements)
