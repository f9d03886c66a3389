"""Selects the stream count: the minimum that saturates the chosen networks.

A backend gets more than its default only if measurements show a gain. A "stream count" here is per connection of the
backend, and a "flow count" is the total of TCP connections on one link.
"""

import math
import statistics
from typing import NamedTuple

from msgspec import Struct

from netpick.backends import channels, nccl
from netpick.model import Network, ProbeResults
from netpick.model.probe_requests import Plan, ProbeSteps
from netpick.selection.degraded_paths import scan_paths
from netpick.selection.sampling import Sampler
from netpick.selection.stream_limits import floor_power_of_two
from netpick.selection.throughput import MIN_STREAM_GAIN, TIE_RATIO, LinkThroughput, Measurement, get_best_gbit

_SATURATION_RATIO = 0.95  # this share of the multi-stream throughput counts as saturating a link
_MAX_BOND_GAIN = 4.5  # a larger gain comes from a per-flow cap, and not from the members of a bond
_BOND_TEST_COUNT = 4  # a bond hashes flows to its members, so one good sample may be chance
_MIN_BOND_COLLISIONS = 2  # a single hash collision may be noise
_MIN_GAIN_OVER_DEFAULT = 1.15  # what extra threads must add to the throughput of NCCL's default connections


class StreamConfig(Struct, frozen=True):
    """The streams of one backend.

    Attributes:
        count: The streams for each connection that the backend makes.
        gain: The speedup over the backend's default, if it was measured.
        thread_count: NCCL's helper threads for each connection. They busy-wait, so one serves all streams unless a
            core limits the throughput.
        core_gbit: The throughput of one core, if it is the reason for exceeding a NIC vendor's default threads.
    """

    count: int = 1
    gain: float | None = None
    thread_count: int = 1
    core_gbit: float = 0.0


class _LinkCapacity(NamedTuple):
    """The sustained throughput of one link."""

    single_gbit: float  # with one flow
    saturated_gbit: float  # with several flows


def tune_streams(sampler: Sampler, networks: Plan, won_ranking: bool) -> ProbeSteps[StreamConfig]:
    """Return the streams for `networks`. Every rail gets the count of the rail that needs the most.

    `won_ranking` means that `networks` replace the baseline because they measured faster.
    """
    limits = sampler.limits
    if limits.fixed_count:
        max_threads = floor_power_of_two(limits.max_cpu_bound_streams / len(networks))
        config = StreamConfig(limits.fixed_count, thread_count=math.gcd(limits.fixed_count, max_threads))
        return _apply_preset_socket_count(sampler, config)
    configs = [StreamConfig()]
    if sampler.get_max_streams(networks) > limits.connection_count:
        # The ranking has already tested the other rails with several streams.
        gaining_rails = [rail for rail in networks[1:] if sampler.get_useful_streams((rail,)) > 1]
        for network in (networks[0], *gaining_rails):
            configs.append((yield from _tune_rail(sampler, network, networks, won_ranking)))
    return _apply_preset_socket_count(sampler, max(configs, key=lambda config: config.count))


def _apply_preset_socket_count(sampler: Sampler, config: StreamConfig) -> StreamConfig:
    """Return `config` with threads that each have the user's NCCL_NSOCKS_PERTHREAD, if only that variable is set."""
    nodes = sampler.results.nodes
    socket_counts = nccl.list_preset_socket_counts(nodes)
    if sampler.backend != "nccl" or config.count == 1 or not socket_counts or any(map(nccl.has_layout_preset, nodes)):
        return config
    limits, socket_count = sampler.limits, socket_counts[0]
    needed_threads = max(config.thread_count, math.ceil(config.count / socket_count))
    thread_count = max(1, min(needed_threads, limits.max_cpu_bound_streams, limits.max_streams // socket_count))
    stream_count = thread_count * socket_count
    if stream_count < config.count:
        return StreamConfig()  # the measured gain needs more threads than there are cores for
    return StreamConfig(stream_count, config.gain, thread_count)


def compute_nccl_layout(results: ProbeResults, networks: Plan, streams: StreamConfig) -> nccl.SocketLayout | None:
    """Return the threads and sockets that give NCCL `streams` on `networks`. The layout is the same on all nodes.

    Returns None if the user has set a layout, or if NCCL's default already has that many streams and threads.
    """
    if streams.count == 1 or any(map(nccl.has_layout_preset, results.nodes)):
        return None
    default_layout = _get_largest_default_layout(results, networks)
    if streams.count <= default_layout.stream_count and not streams.core_gbit:
        return None
    thread_count = max(streams.thread_count, default_layout.thread_count)
    return nccl.SocketLayout(thread_count, math.ceil(streams.count / thread_count))


def _get_largest_default_layout(results: ProbeResults, networks: Plan) -> nccl.SocketLayout:
    """Return NCCL's default layout on `networks`, from the node on which it has the most streams."""
    layouts = (
        nccl.get_default_layout(node, [network.endpoints[node_index].name for network in networks])
        for node_index, node in enumerate(results.nodes)
    )
    return max(layouts, key=lambda layout: layout.stream_count)


def _tune_rail(sampler: Sampler, network: Network, networks: Plan, won_ranking: bool) -> ProbeSteps[StreamConfig]:
    """Return the streams that `network` needs as one rail of `networks`, or the default if more do not help."""
    connection_count = default_stream_count = 1
    if sampler.backend == "nccl":
        channel_counts = channels.count_network_channels(network, networks)
        # The channel count depends on the GPU. A plan that won because of its streams needs enough on any GPU.
        connection_count = min(channel_counts) if won_ranking else channel_counts[0]
        default_layout = _get_largest_default_layout(sampler.results, networks)
        default_stream_count = default_layout.stream_count
        if default_layout.sockets_per_thread > 1:
            return (yield from _tune_vendor_threads(sampler, network, len(networks), default_layout, connection_count))
    if default_stream_count >= sampler.limits.get_streams_per_connection(len(networks), cpu_limited=False):
        return StreamConfig()

    plan = (network,)
    if sampler.get_throughput(plan).has_degraded_path:
        return StreamConfig()  # more sockets only make it likelier that one takes the slow path
    link = yield from _find_link_with_gain(sampler, plan)
    if link is None:
        return StreamConfig()
    single_stream, multi_stream = link.get_single_stream(sustained=True), link.get_multi_stream(sustained=True)
    # With background traffic, more streams may only take a larger share. A plan that won by them must still get them.
    if not won_ranking and all(measurement.has_background_traffic for measurement in multi_stream):
        return StreamConfig()

    capacity = _LinkCapacity(get_best_gbit(single_stream), get_best_gbit(multi_stream))
    cpu_limited = any(measurement.sample.cpu_limited for measurement in single_stream)
    # By default one thread serves all connections, so if a core is the limit, they perform like one flow.
    default_flow_count = 1 if cpu_limited and default_stream_count == 1 else connection_count * default_stream_count
    flow_count = yield from _find_min_flow_count(sampler, plan, link, default_flow_count, capacity)
    max_stream_count = sampler.limits.get_streams_per_connection(len(networks), cpu_limited)
    stream_count = min(max(2, flow_count // connection_count), max_stream_count)

    throughput = sampler.get_throughput(plan)
    upper_bound_gbit = throughput.gbit if throughput.slow_node is not None else capacity.saturated_gbit
    tuned_gbit = min(upper_bound_gbit, stream_count * connection_count * capacity.single_gbit)
    gain = tuned_gbit / _estimate_default_gbit(link, default_flow_count, capacity) if capacity.single_gbit else 0.0
    if flow_count == default_flow_count or stream_count <= default_stream_count or gain < _MIN_GAIN_OVER_DEFAULT:
        return StreamConfig()
    yield from scan_paths(sampler, network)
    return StreamConfig(stream_count, round(gain, 1), thread_count=stream_count if cpu_limited else 1)


def _tune_vendor_threads(
    sampler: Sampler, network: Network, rail_count: int, default_layout: nccl.SocketLayout, connection_count: int
) -> ProbeSteps[StreamConfig]:
    """Return the sockets of `default_layout` on more threads, if its own threads cannot saturate `network`.

    A per-flow cap keeps a single stream from using a whole core, so a core's throughput is derived from CPU time.
    """
    thread_count = sampler.limits.get_streams_per_connection(rail_count, cpu_limited=True)
    if thread_count <= default_layout.thread_count:
        return StreamConfig()
    plan = (network,)
    yield from sampler.sample_all_nodes(plan)
    yield from sampler.sample_multi_stream(plan)
    throughput = sampler.get_throughput(plan)
    core_gbit = max((m.sample.core_gbit for link in throughput.links.values() for m in link.measurements), default=0.0)
    default_gbit = connection_count * default_layout.thread_count * core_gbit
    if not core_gbit or throughput.gbit < _MIN_GAIN_OVER_DEFAULT * default_gbit:
        return StreamConfig()
    return StreamConfig(default_layout.stream_count, thread_count=thread_count, core_gbit=core_gbit)


def _find_link_with_gain(sampler: Sampler, plan: Plan) -> ProbeSteps[LinkThroughput | None]:
    """Return the link of `plan` that is slowest with one stream, if several streams are confirmed to speed it up."""
    yield from sampler.sample_all_nodes(plan)  # a single node may cap what it sends
    yield from sampler.sample_multi_stream(plan)
    throughput = sampler.get_throughput(plan)
    compared = [
        link
        for link in throughput.links.values()
        if link.get_single_stream(sustained=False) and link.get_multi_stream(sustained=False)
    ]
    if not compared:
        return None
    slowest = min(compared, key=lambda link: get_best_gbit(link.get_single_stream(sustained=False)))
    has_gain = yield from _confirm_gain(sampler, plan, slowest, throughput.gbit)
    return slowest if has_gain else None


def _confirm_gain(sampler: Sampler, plan: Plan, link: LinkThroughput, plan_gbit: float) -> ProbeSteps[bool]:
    """Return whether `plan_gbit`, the throughput of `plan`, clearly exceeds that of a single stream on `link`.

    A gain in short samples may be only noise or TCP slow start, so sustained tests must confirm it.
    """
    short_single, short_multi = link.get_single_stream(sustained=False), link.get_multi_stream(sustained=False)
    if min(plan_gbit, get_best_gbit(short_multi)) < MIN_STREAM_GAIN * get_best_gbit(short_single):
        return False
    if len(short_single) < 2:
        yield sampler.build_request(plan, [link.link], 1, duration_factor=2)

    sustained_single, sustained_multi = link.get_single_stream(sustained=True), link.get_multi_stream(sustained=True)
    flow_count = max(measurement.test.streams for measurement in short_multi)
    if sustained_single and get_best_gbit(sustained_multi) >= TIE_RATIO * flow_count * get_best_gbit(sustained_single):
        flow_count = sampler.get_max_streams(plan)  # the throughput scaled linearly, so the link is not saturated
    with_enough_flows = [measurement for measurement in sustained_multi if measurement.test.streams >= flow_count]
    if _needs_sustained_test(with_enough_flows, short_multi):
        yield sampler.build_request(plan, [link.link], flow_count, sustained=True)
    if _needs_sustained_test(sustained_single, short_single):
        yield sampler.build_request(plan, [link.link], 1, sustained=True, expected_gbit=get_best_gbit(short_single))

    single_gbit = get_best_gbit([*short_single, *sustained_single])
    return single_gbit > 0 and plan_gbit >= MIN_STREAM_GAIN * single_gbit


def _needs_sustained_test(sustained: list[Measurement], short: list[Measurement]) -> bool:
    """Return whether `sustained` is empty, or has only one measurement, which is CPU-starved or lower than `short`."""
    if len(sustained) != 1:
        return not sustained
    median_gbit = statistics.median_low(measurement.gbit for measurement in short)
    return sustained[0].sample.cpu_starved or sustained[0].gbit < TIE_RATIO * median_gbit


def _find_min_flow_count(
    sampler: Sampler, plan: Plan, link: LinkThroughput, default_flow_count: int, capacity: _LinkCapacity
) -> ProbeSteps[int]:
    """Return `default_flow_count`, doubled until the flows saturate `link`.

    If that count suffers from hash collisions, the link is taken to be a bond, and gets the highest count tested.
    """
    max_tested_count = max(measurement.test.streams for measurement in link.measurements)
    target_gbit = _SATURATION_RATIO * capacity.saturated_gbit
    flow_count = default_flow_count
    while flow_count < max_tested_count and flow_count * capacity.single_gbit < target_gbit:
        flow_count *= 2
    if flow_count >= max_tested_count or capacity.saturated_gbit >= _MAX_BOND_GAIN * capacity.single_gbit:
        return flow_count

    collision_count = len(_list_hash_collisions(link, flow_count, capacity))
    if collision_count >= _MIN_BOND_COLLISIONS:
        return max_tested_count
    test_count = sum(measurement.test.streams == flow_count for measurement in link.get_multi_stream(sustained=False))
    if test_count < _BOND_TEST_COUNT * (1 + collision_count):  # a single collision only calls for more tests
        yield sampler.build_request(plan, [link.link], flow_count, duration_factor=2)
    return flow_count


def _estimate_default_gbit(link: LinkThroughput, default_flow_count: int, capacity: _LinkCapacity) -> float:
    """Return the throughput of `default_flow_count` flows on `link`, with the worst hash collision that was seen."""
    collision_gbit = [measurement.gbit for measurement in _list_hash_collisions(link, default_flow_count, capacity)]
    return max(capacity.single_gbit, min([default_flow_count * capacity.single_gbit, *collision_gbit]))


def _list_hash_collisions(link: LinkThroughput, flow_count: int, capacity: _LinkCapacity) -> list[Measurement]:
    """Return the short measurements of `link` with `flow_count` flows in which one member of a bond seems idle."""
    # Less than one member's throughput is noise. The interface's own counter is compared, since it includes the data
    # that was still queued from the previous test.
    min_gbit = TIE_RATIO * capacity.single_gbit
    max_gbit = capacity.saturated_gbit - capacity.single_gbit / 2
    return [
        measurement
        for measurement in link.get_multi_stream(sustained=False)
        if measurement.test.streams == flow_count
        and min_gbit <= measurement.interface_gbit < max_gbit
        and not measurement.sample.cpu_starved
    ]
