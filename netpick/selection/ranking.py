"""Finds the fastest plan among working networks: one network, or several rails that are faster together."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from netpick.backends import channels, gloo
from netpick.backends.nccl import MAX_INTERFACES
from netpick.model import Network, ProbeResults
from netpick.model.probe_requests import Plan, ProbeSteps, deduplicate_plan
from netpick.selection.sampling import Sampler
from netpick.selection.throughput import TIE_RATIO

# The minimum throughput of a Gloo rail, relative to the fastest. NCCL splits each message over the rails, but Gloo
# sends a whole collective over one. With one collective at a time, a slower rail therefore only slows Gloo down.
_MIN_GLOO_RAIL_RATIO = 0.8
# A rail that adds less than this fraction of its predicted share has a bottleneck in common with another rail.
_MIN_RAIL_EFFICIENCY = 0.45
_DECISIVE_LEAD_FACTOR = 2  # a network that is this much faster than the second needs no confirmation


def find_fastest_plan(sampler: Sampler, networks: Sequence[Network], allow_rails: bool) -> ProbeSteps[Plan]:
    """Return the fastest plan made of `networks`, which are at least two and in tie-breaking order.

    The plan has several networks only if `allow_rails` is true and they clearly beat the fastest single network.
    """
    winner = yield from _find_fastest_network(sampler, networks)
    single_plan = (winner,)
    predicted_plan = _predict_best_rails(sampler, winner, networks) if allow_rails else ()
    if not predicted_plan:
        return single_plan
    single = sampler.get_throughput(single_plan)
    yield from sampler.confirm_throughput(single_plan, single.max_gbit)
    rail_plan = yield from _verify_rails(sampler, predicted_plan)
    return rail_plan if TIE_RATIO * sampler.get_throughput(rail_plan).gbit > single.gbit else single_plan


def allows_gloo_rails(results: ProbeResults, networks: Sequence[Network]) -> bool:
    """Return whether the user lets Gloo combine `networks`: by `streams="auto"`, or by a preset that lists them all.

    Otherwise Gloo gets one interface. Each further one costs files and threads in every process group, may be reserved
    for storage, and hangs a group that includes a rank with a different interface count.
    """
    if results.has_auto_streams:
        return True
    return not results.override and all(
        {network.endpoints[node_index] for network in networks} <= set(gloo.get_preset_endpoints(node) or ())
        for node_index, node in enumerate(results.nodes)
    )


def select_fastest_rail(sampler: Sampler, rails: Sequence[Network]) -> Network:
    """Return the first of `rails` that ties with the fastest, by the samples that `sampler` already has."""
    best_gbit = max(sampler.get_throughput((rail,)).gbit for rail in rails)
    return next(rail for rail in rails if sampler.get_throughput((rail,)).ties_with(best_gbit))


def filter_rails_for_gloo(sampler: Sampler, rails: Plan) -> Plan:
    """Return those of `rails` that are close enough to the fastest one to help Gloo."""
    rail_gbit = {rail: sampler.get_throughput((rail,)).gbit for rail in rails}
    return tuple(rail for rail in rails if rail_gbit[rail] >= _MIN_GLOO_RAIL_RATIO * max(rail_gbit.values()))


def predict_throughput(plan: Plan, get_gbit: Callable[[Network], float]) -> float:
    """Return the throughput of `plan`, given each network's own by `get_gbit`. Every share waits for the slowest."""
    return len(plan) * min(get_gbit(network) / share_count for network, share_count in Counter(plan).items())


def _find_fastest_network(sampler: Sampler, networks: Sequence[Network]) -> ProbeSteps[Network]:
    """Return the first of `networks` that ties with the fastest, once the others are confirmed to be no faster."""
    for network in networks:
        yield from sampler.sample_subset((network,))
    throughputs = {network: sampler.get_throughput((network,)) for network in networks}

    # A low sample on the likely winner is checked first. That is cheap, and may save tests of the other networks.
    first, second, *_ = sorted(networks, key=lambda network: -throughputs[network].typical_gbit)
    decisive_gbit = min(throughputs[first].typical_gbit, _DECISIVE_LEAD_FACTOR * throughputs[second].typical_gbit)
    if not throughputs[first].ties_with(decisive_gbit):
        yield from sampler.confirm_throughput((first,), decisive_gbit)

    best_gbit = max(throughput.gbit for throughput in throughputs.values())
    winner = select_fastest_rail(sampler, networks)
    for network in networks:
        if network is winner:
            continue
        plan, throughput = (network,), throughputs[network]
        could_tie_with_more_streams = throughput.max_gbit * sampler.get_max_streams(plan) >= TIE_RATIO * best_gbit
        if could_tie_with_more_streams:
            yield from sampler.sample_multi_stream(plan)
        yield from sampler.confirm_throughput(plan, max(best_gbit, throughputs[winner].typical_gbit))
        if throughput.slow_links and TIE_RATIO * throughput.typical_gbit > best_gbit:
            yield from sampler.sample_all_nodes(plan)  # it lost only by its slow links, so identify the slow node
    yield from sampler.sample_all_nodes((winner,))
    yield from sampler.sample_multi_stream((winner,))
    return winner


def _predict_best_rails(sampler: Sampler, winner: Network, networks: Sequence[Network]) -> Plan:
    """Return the multi-rail plan with the highest predicted throughput, or an empty plan if none beats `winner`.

    The prediction uses the throughput that each of `networks` had on its own.
    """
    winner_gbit = sampler.get_throughput((winner,)).gbit

    def get_relative_speed(network: Network) -> float:
        """Return the throughput of `network` as a fraction of the winner's, and at most 1."""
        throughput = sampler.get_throughput((network,))
        if throughput.is_cpu_limited and throughput.ties_with(winner_gbit):
            # The CPU limited the test, so only the nominal speeds can tell the two apart.
            return min(1.0, network.mbit / winner.mbit) if winner.mbit else 1.0
        return min(1.0, throughput.gbit / winner_gbit) if winner_gbit else 0.0

    rails = [winner]
    min_relative_speed = _MIN_GLOO_RAIL_RATIO if sampler.backend == "gloo" else 0.0
    # Ties keep their order, so that noise cannot decide between two networks on one device.
    for network in sorted(networks, key=lambda network: -min(get_relative_speed(network), TIE_RATIO)):
        if sampler.get_throughput((network,)).is_lossy:
            continue  # its retransmission timeouts would stall the other rails
        if get_relative_speed(network) >= min_relative_speed and all(_can_combine(network, rail) for rail in rails):
            rails.append(network)

    plans = _generate_rail_plans(sampler, rails)
    best_plan = max(plans, key=lambda plan: predict_throughput(plan, get_relative_speed), default=(winner,))
    if TIE_RATIO * predict_throughput(best_plan, get_relative_speed) <= 1:
        return ()
    return tuple(sorted(best_plan, key=[winner, *networks].index))


def _generate_rail_plans(sampler: Sampler, rails: Sequence[Network]) -> Iterator[Plan]:
    """Yield the plan for each prefix of `rails` that has two or more, if its traffic shares are predictable.

    An interface with a high nominal speed takes NCCL's channels from the others. For NCCL, this is therefore repeated
    without the rails above each nominal speed.
    """
    nominal_mbit = {rail: channels.get_nominal_mbit(rail.endpoints[0]) for rail in rails}
    speeds = sorted(set(nominal_mbit.values()), reverse=True)
    for max_mbit in speeds if sampler.backend == "nccl" else speeds[:1]:
        eligible = [rail for rail in rails if nominal_mbit[rail] <= max_mbit][:MAX_INTERFACES]
        for rail_count in range(2, len(eligible) + 1):
            if plan := _predict_shares(sampler, eligible[:rail_count]):
                yield plan


def _verify_rails(sampler: Sampler, predicted_plan: Plan) -> ProbeSteps[Plan]:
    """Return the part of `predicted_plan` whose rails add throughput when they are measured together.

    Usually all of them do. Otherwise they are added one at a time.
    """
    if (yield from _reaches_prediction(sampler, predicted_plan)):
        return predicted_plan
    plan = predicted_plan[:1]
    for network in deduplicate_plan(predicted_plan)[1:]:
        extended_plan = _predict_shares(sampler, [*deduplicate_plan(plan), network])
        if set(extended_plan) > set(plan) and (yield from _reaches_prediction(sampler, extended_plan)):
            plan = extended_plan
    return plan


def _reaches_prediction(sampler: Sampler, plan: Plan) -> ProbeSteps[bool]:
    """Return whether `plan` measures so close to its prediction that even its smallest rail must be contributing."""
    predicted_gbit = predict_throughput(plan, lambda network: sampler.get_throughput((network,)).gbit)
    smallest_share = min(Counter(plan).values()) / len(plan)
    threshold_gbit = predicted_gbit * (1 - (1 - _MIN_RAIL_EFFICIENCY) * smallest_share)
    yield from sampler.sample_subset(plan)
    if sampler.get_throughput(plan).gbit < threshold_gbit:
        yield from sampler.confirm_throughput(plan, threshold_gbit)
        return False
    yield from sampler.sample_all_nodes(plan)
    return True


def _predict_shares(sampler: Sampler, networks: Sequence[Network]) -> Plan:
    """Return the plan by which the backend would divide its traffic among `networks`. Empty if that is uncertain."""
    if sampler.backend == "gloo":
        return tuple(networks)
    possible_plans = channels.predict_plans(sampler.results.nodes, networks)
    return possible_plans[0] if len(possible_plans) == 1 else ()


def _can_combine(first: Network, second: Network) -> bool:
    """Return whether `first` and `second` can be rails of one plan.

    The backends never bind the connecting socket, so each rail needs its own route and device on every node.
    """
    if first.is_ipv6 != second.is_ipv6:
        return False
    if any(network.misrouted_nodes or not network.uses_primary_addresses for network in (first, second)):
        return False
    return all(device != other_device for device, other_device in zip(first.devices, second.devices, strict=True))
