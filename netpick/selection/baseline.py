"""The baseline is what a backend would use without netpick. It is replaced only if measurements justify that.

| baseline                                | outcome                                                                  |
|-----------------------------------------|--------------------------------------------------------------------------|
| fails, or does not respond for too long | The fastest working plan replaces it.                                    |
| works, and a candidate samples faster   | The candidate needs a similar latency, and must win a sustained test too. |
| works, and ties with the best candidate | It is kept.                                                              |
"""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from netpick.backends import BACKEND_RULES, channels, nccl
from netpick.model import Backend, Endpoint, Network, Node, ProbeResults, addresses, schedule
from netpick.model.probe_requests import Plan, ProbeSteps, deduplicate_plan, reduce_plan
from netpick.selection import degraded_paths, ranking
from netpick.selection.candidates import CandidateSet, Scope, build_network, matches_interfaces_option
from netpick.selection.sampling import Sampler
from netpick.selection.throughput import TIE_RATIO

# Some of NCCL's rails are removed if all of them together reach less than this share of the others' throughput alone.
_MIN_RATIO_TO_KEEP_RAILS = 0.97


class Baseline(Struct, frozen=True):
    """The networks that a backend would use without netpick.

    Attributes:
        networks: Those that may carry data. Empty if they are unknown, or cannot work.
        possible_plans: The ways in which they may share the traffic. Empty if that cannot be predicted.
        required_networks: All that must work for the backend's variable to be left unchanged. Empty if netpick sets
            the variable in any case.
    """

    networks: Plan = ()
    possible_plans: tuple[Plan, ...] = ()
    required_networks: Plan = ()

    def restrict_to(self, working: Sequence[Network]) -> "Baseline":
        """Return this baseline with each network replaced by the one in `working` that has the same path.

        The result is empty if any of its paths has no working network.
        """
        by_path = {network.egress_interfaces: network for network in working}
        if not all(network.egress_interfaces in by_path for network in self.networks):
            return Baseline()
        plans = (reduce_plan([by_path[network.egress_interfaces] for network in plan]) for plan in self.possible_plans)
        networks = tuple(network for network in working if self.uses_path_of(network))
        return replace(self, networks=networks, possible_plans=tuple(dict.fromkeys(plans)))

    def uses_path_of(self, network: Network) -> bool:
        """Return whether one of the baseline's networks has the same egress interfaces as `network`."""
        return any(member.egress_interfaces == network.egress_interfaces for member in self.networks)


def predict_baseline(results: ProbeResults, backend: Backend, control_only: bool) -> Baseline:
    """Return the baseline of `backend`, from the nodes' settings. `control_only` means that its data bypasses TCP."""
    rules, nodes = BACKEND_RULES[backend], results.nodes
    if results.override and any(rules.get_preset_endpoints(node) is not None for node in nodes):
        return Baseline()
    default_endpoints = [rules.get_default_endpoints(node)[: 1 if control_only else None] for node in nodes]
    if not all(default_endpoints):
        return Baseline()

    # NCCL's bootstrap uses the first endpoint, even if that gets no channel.
    first_endpoints = [endpoints[0] for endpoints in default_endpoints]
    data_endpoints = default_endpoints
    if backend == "nccl":
        with_channels = [channels.get_endpoints_with_channels(endpoints) for endpoints in default_endpoints]
        if _have_equal_lengths(with_channels):
            data_endpoints = with_channels
    for node, first_endpoint, endpoints in zip(nodes, first_endpoints, data_endpoints, strict=True):
        if not all(_is_usable(node, endpoint) for endpoint in (first_endpoint, *endpoints)):
            return Baseline()

    entries = _match_by_route(nodes, data_endpoints) if backend == "nccl" else ()
    entries = entries or _match_by_position(nodes, data_endpoints)
    bootstrap_network = build_network(nodes, first_endpoints)
    if not entries or bootstrap_network is None or any(network.duplicate_address_nodes for network in entries):
        return Baseline()

    networks = deduplicate_plan(entries)
    possible_plans = channels.predict_plans(nodes, networks) if backend == "nccl" else [entries]
    if possible_plans:  # an interface on another CPU socket than the GPUs may get no channel
        networks = tuple(network for network in networks if any(network in plan for plan in possible_plans))
    has_preset = any(rules.IFNAME_VARIABLE in node.settings for node in nodes)
    # Gloo's one connection is as fast on any network of the same path. NCCL would lose channels, or its bootstrap.
    keeps_variable = has_preset or (
        backend == "nccl" and not all(network.is_selectable_by_name for network in networks)
    )
    if backend == "nccl" and not control_only and not nccl.keeps_oob_device(nodes, networks):
        keeps_variable = True  # NCCL_OOB_NET_IFNAME names an interface that gets no channel
    return Baseline(networks, tuple(possible_plans), (*networks, bootstrap_network) if keeps_variable else ())


def _is_usable(node: Node, endpoint: Endpoint) -> bool:
    """Return whether `endpoint` is up, is allowed by the `interfaces` option, and is not loopback."""
    is_up = endpoint.interface.is_up or endpoint.selector == "unnamed"
    return is_up and matches_interfaces_option(node, endpoint) and not addresses.is_loopback(endpoint.address)


def _have_equal_lengths(node_endpoints: Sequence[Sequence[Endpoint]]) -> bool:
    return len(set(map(len, node_endpoints))) == 1


def _match_by_route(nodes: Sequence[Node], node_endpoints: Sequence[Sequence[Endpoint]]) -> Plan:
    """Group `node_endpoints` into networks by their routes, since NCCL's lists need not have the same order.

    The result is empty unless each endpoint belongs to exactly one network.
    """
    networks = CandidateSet(nodes, Scope(tuple(node_endpoints))).networks
    for node_index, endpoints in enumerate(node_endpoints):
        matched_addresses = {network.endpoints[node_index].address for network in networks}
        if not len(endpoints) == len(matched_addresses) == len(networks):
            return ()
    return tuple(networks)


def _match_by_position(nodes: Sequence[Node], node_endpoints: Sequence[Sequence[Endpoint]]) -> Plan:
    """Make one network of entry i of every list in `node_endpoints`. Empty unless the lists are equally long."""
    if not _have_equal_lengths(node_endpoints):
        return ()
    entries = list(zip(*node_endpoints, strict=True))
    networks = {entry: network for entry in set(entries) if (network := build_network(nodes, entry))}
    return tuple(networks[entry] for entry in entries) if len(networks) == len(set(entries)) else ()


def should_count_background_traffic(baseline: Baseline, plan: Plan) -> bool:
    """Return whether the background traffic on `plan` counts as throughput that the job could have.

    An interface that is busy now may be idle during training. That is a reason to keep `baseline`, but not to
    replace it, so other plans get this credit only if there is no baseline.
    """
    if not baseline.networks:
        return True
    return plan in baseline.possible_plans or (len(plan) == 1 and plan[0] in baseline.networks)


def find_faster_plan(
    sampler: Sampler, baseline: Baseline, candidates: Sequence[Network], allow_rails: bool
) -> ProbeSteps[Plan]:
    """Return the plan that should replace `baseline`, or an empty plan to keep it.

    `candidates` are the other working networks, in tie-breaking order. The plan has several networks only if
    `allow_rails` is true.
    """
    networks = [*baseline.networks, *candidates]
    best_plan = yield from ranking.find_fastest_plan(sampler, networks, allow_rails)
    beaten_plans = [plan for plan in baseline.possible_plans if Counter(plan) != Counter(best_plan)]
    baseline_is_best = bool(baseline.possible_plans) and not beaten_plans
    for network in deduplicate_plan(best_plan):
        # A job that stays on its baseline pays for a scan only if there is evidence of a slow path.
        yield from degraded_paths.scan_paths(sampler, network, only_if_uneven=baseline_is_best)
    if not baseline_is_best:
        for network in baseline.networks:  # NCCL opens several connections by default, so one stream understates it
            yield from sampler.sample_multi_stream((network,), retry_without_gain=True)
    for plan in beaten_plans:
        if len(plan) > 1 and (yield from _baseline_matches_candidate(sampler, plan, best_plan)):
            return ()

    best_gbit = sampler.get_throughput(best_plan).gbit
    network_gbit = {network: sampler.get_throughput((network,)).gbit for network in networks}
    competing_gbit = [gbit for network, gbit in network_gbit.items() if (network,) != best_plan]
    competing_gbit += [
        sampler.get_throughput(plan).gbit or ranking.predict_throughput(plan, network_gbit.__getitem__)
        for plan in beaten_plans
    ]
    if baseline.networks and not baseline.possible_plans:
        # The baseline's traffic shares are unknown, but it cannot exceed the sum of its networks.
        upper_bound_gbit = sum(network_gbit[network] for network in baseline.networks)
        is_cpu_limited = any(sampler.get_throughput((network,)).is_cpu_limited for network in baseline.networks)
        if upper_bound_gbit >= TIE_RATIO * best_gbit or is_cpu_limited:
            return ()
        competing_gbit.append(upper_bound_gbit)

    adds_network = bool(baseline.networks) and not set(best_plan) <= set(baseline.networks)
    if adds_network and len(sampler.results.nodes) <= schedule.MAX_NODES_FOR_ALL_PAIRS:
        yield from sampler.sample_all_pairs(best_plan)  # a job's process groups may pair any two nodes
    if baseline_is_best:
        return ()
    yield from sampler.sample_sustained(best_plan, min(max(competing_gbit) / TIE_RATIO, TIE_RATIO * best_gbit))
    return best_plan


def _baseline_matches_candidate(sampler: Sampler, baseline_plan: Plan, candidate_plan: Plan) -> ProbeSteps[bool]:
    """Return whether `baseline_plan`, with all rails measured together, ties with `candidate_plan`.

    The ranking has measured the baseline's rails only one at a time.
    """
    candidate = sampler.get_throughput(candidate_plan)
    for network, share_count in Counter(baseline_plan).items():
        required_gbit = candidate.gbit * share_count / len(baseline_plan)
        if not sampler.get_throughput((network,)).ties_with(required_gbit):
            return False

    yield from sampler.confirm_throughput(candidate_plan, candidate.max_gbit)
    yield from sampler.sample_all_nodes(baseline_plan)
    combined = sampler.get_throughput(baseline_plan)
    if not combined.ties_with(candidate.gbit):
        yield from sampler.confirm_throughput(baseline_plan, candidate.gbit)
        return False

    # A tie can hide a small loss from a slow NCCL rail. Only sustained tests are precise enough to show that.
    may_have_slow_rail = (
        sampler.backend == "nccl"
        and not combined.is_cpu_limited
        and combined.gbit < _MIN_RATIO_TO_KEEP_RAILS * candidate.gbit
        and set(candidate_plan) < set(baseline_plan)
    )
    if not may_have_slow_rail:
        return True
    baseline_gbit = yield from sampler.measure_sustained_gbit(baseline_plan)
    candidate_gbit = yield from sampler.measure_sustained_gbit(candidate_plan)
    return baseline_gbit >= _MIN_RATIO_TO_KEEP_RAILS * candidate_gbit
