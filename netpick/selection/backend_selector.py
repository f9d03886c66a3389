"""Selects each backend's networks and streams. The job's backend goes first, and the other follows it if possible."""

import functools
import math
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from netpick.backends import BACKEND_RULES, gloo, nccl
from netpick.model import Backend, Network, ProbeResults, addresses
from netpick.model.probe_requests import ARP_RETRY_TIMEOUT_S, ConnectivityRequest, Plan, ProbeSteps, deduplicate_plan
from netpick.selection import baseline, degraded_paths, ranking
from netpick.selection.candidates import CandidateSet, build_scopes, matches_interfaces_option
from netpick.selection.sampling import Sampler
from netpick.selection.search import ConnectivityIndex, NetworkSearch, SearchResult, SearchSpace
from netpick.selection.stream_limits import StreamLimits, compute_stream_limits
from netpick.selection.streams import StreamConfig, tune_streams
from netpick.selection.throughput import PlanThroughput, ThroughputCache


class BackendSelection(Struct, frozen=True):
    """The networks and streams of one backend."""

    plan: Plan = ()  # empty if no network works
    reason: str = ""  # shown with the edits; empty if the job's own settings already give `plan`
    search_result: SearchResult = SearchResult()
    streams: StreamConfig = StreamConfig()

    @property
    def networks(self) -> Plan:
        """The distinct networks of `plan`."""
        return deduplicate_plan(self.plan)


BackendSelections = dict[Backend, BackendSelection]  # the job's backend comes first


class BackendSelector:
    """Makes the selections for one set of nodes, from probe results that grow between calls.

    `control_only` means that NCCL's data bypasses TCP.
    """

    def __init__(self, results: ProbeResults, throughput_cache: ThroughputCache, control_only: bool) -> None:
        self._throughput_cache = throughput_cache
        self._control_only = control_only

        # Both are slow to compute on thousands of nodes, so that is done once, and only for a backend that needs it.
        @functools.cache
        def get_search_space(backend: Backend) -> SearchSpace:
            return SearchSpace(results, backend, control_only and backend == "nccl")

        @functools.cache
        def get_stream_limits(backend: Backend) -> StreamLimits:
            return StreamLimits() if control_only and backend == "nccl" else compute_stream_limits(results, backend)

        self.get_search_space = get_search_space
        self._get_stream_limits = get_stream_limits

    def select_backends(self, results: ProbeResults) -> ProbeSteps[BackendSelections]:
        """Return the selection for the job's backend, and for the other backend if the job could use that too."""
        job_backend = results.backend
        other_backends = _list_other_backends(results)
        selections: BackendSelections = {}
        if len(results.nodes) == 1:
            for backend in (job_backend, *other_backends):
                selections[backend] = yield from _select_for_single_node(results, backend)
            return selections

        primary = yield from self._select_independently(results, job_backend)
        selections[job_backend] = primary
        if primary.plan:
            for backend in other_backends:
                inherited = self._inherit_selection(results, backend, primary)
                selections[backend] = inherited or (yield from self._select_independently(results, backend))
            return selections

        search = NetworkSearch(results, self.get_search_space(job_backend))
        yield from search.retry_failed_networks(primary.search_result.tried)
        if job_backend == "nccl" and not results.backend_is_explicit:
            # NCCL was only inferred. The job may use Gloo, which needs to connect in only one direction.
            selections["gloo"] = yield from self._select_independently(results, "gloo")
        if not any(selection.plan for selection in selections.values()):
            yield from search.retry_until_timeout(primary.search_result.tried)
        return selections

    def create_sampler(self, results: ProbeResults, backend: Backend, search_result: SearchResult) -> Sampler:
        """Return a sampler for `backend`. For Gloo, it ignores tests that used more streams than the limits allow."""
        limits = self._get_stream_limits(backend)
        max_streams = limits.get_flows_per_network(1, cpu_limited=False) if backend == "gloo" else None

        def get_throughput(plan: Plan) -> PlanThroughput:
            counts_background_traffic = baseline.should_count_background_traffic(search_result.baseline, plan)
            throughput = self._throughput_cache.get_throughput(results, plan, counts_background_traffic, max_streams)
            if backend != "nccl" or not results.path_scans:
                return throughput
            limit_gbit = degraded_paths.predict_path_limit_gbit(results, limits, plan)
            return replace(throughput, path_limit_gbit=limit_gbit) if limit_gbit < math.inf else throughput

        return Sampler(results, backend, limits, get_throughput)

    def _select_independently(self, results: ProbeResults, backend: Backend) -> ProbeSteps[BackendSelection]:
        """Find the working networks of `backend`, rank them, verify the winner and tune its streams."""
        search = NetworkSearch(results, self.get_search_space(backend))
        may_be_used = backend in ("gloo", results.backend) or results.has_gpus
        search_result = yield from search.find_working_networks(may_be_used)
        if not search_result.working:
            return BackendSelection(search_result=search_result)
        yield from search.complete_all_pairs_check()

        sampler = self.create_sampler(results, backend, search_result)
        current = search_result.baseline
        replacement, won_ranking = yield from self._find_replacement_plan(sampler, search_result)
        plan = replacement or max(current.possible_plans, key=len, default=current.networks)
        networks = deduplicate_plan(plan)
        required_networks = () if replacement else current.required_networks
        yield from search.verify_plan(networks, required_networks)

        streams = StreamConfig()
        # Gloo gets more streams by repeating an interface name, so it needs a name for each network.
        if backend == "nccl" or all(network.is_selectable_by_name for network in plan):
            streams = yield from tune_streams(sampler, networks, won_ranking)
        yield from sampler.rule_out_burst(plan)

        if required_networks and all(
            search.connectivity.get_status(network) == "works" for network in required_networks
        ):
            reason = ""
        elif replacement and current.networks:
            reason = "it measured faster than what the job would have used"
        else:
            reason = "it is the best network that is verified to connect all nodes"
        return BackendSelection(plan, reason, search_result, streams)

    def _find_replacement_plan(self, sampler: Sampler, search_result: SearchResult) -> ProbeSteps[tuple[Plan, bool]]:
        """Return the plan that replaces the baseline, or an empty one to keep it, and whether it won by throughput."""
        backend, current = sampler.backend, search_result.baseline
        not_candidates = (*current.networks, *search_result.high_latency)
        candidates = [network for network in search_result.working if network not in not_candidates]
        carries_data = not (self._control_only and backend == "nccl")
        if not carries_data or len(current.networks) + len(candidates) <= 1:
            return (() if current.networks else tuple(candidates[:1])), False

        # Next to RDMA, Gloo carries too little data to be worth a connection on every rail.
        allow_rails = not self._control_only and (
            backend == "nccl" or ranking.allows_gloo_rails(sampler.results, search_result.working)
        )
        plan = yield from baseline.find_faster_plan(sampler, current, candidates, allow_rails)
        replaces_nccl_baseline = backend == "nccl" and current.networks and plan
        if replaces_nccl_baseline and not nccl.keeps_gloo_compatible_value(sampler.results.nodes, plan):
            return (), False  # a faster NCCL is not worth a Gloo that cannot start
        if replaces_nccl_baseline and not nccl.keeps_oob_device(sampler.results.nodes, plan):
            return (), False
        return plan, bool(plan)

    def _inherit_selection(
        self, results: ProbeResults, backend: Backend, primary: BackendSelection
    ) -> BackendSelection | None:
        """Return a selection that puts `backend` on the networks of `primary`, or None if it needs its own search."""
        networks = primary.networks
        if not _are_in_scope(networks, self.get_search_space(backend).candidate_sets[0]):
            return None
        reason = f"it is the network that was chosen for {BACKEND_RULES[results.backend].DISPLAY_NAME}"

        if backend == "nccl":
            # NCCL connects in both directions, so Gloo's checks are sufficient only if NCCL cannot run anyway.
            if results.has_gpus:
                return None
            are_first_addresses = all(each.selector == "first" for network in networks for each in network.endpoints)
            can_inherit = are_first_addresses and nccl.keeps_gloo_compatible_value(results.nodes, networks)
            can_inherit = can_inherit and nccl.keeps_oob_device(results.nodes, networks)
            return BackendSelection(networks if can_inherit else (), reason)

        if self._control_only or not all(network.uses_primary_addresses for network in networks):
            return None
        if not results.override and any(map(gloo.get_preset_endpoints, results.nodes)):
            return None
        sampler = self.create_sampler(results, "gloo", SearchResult())
        if ranking.allows_gloo_rails(results, networks):
            plan = ranking.filter_rails_for_gloo(sampler, networks)
        else:
            gloo_default = self.get_search_space("gloo").baseline
            default_first = sorted(networks, key=gloo_default.uses_path_of, reverse=True)
            plan = (ranking.select_fastest_rail(sampler, default_first),)
        return None if self._gloo_default_may_match(sampler, plan) else BackendSelection(plan, reason)

    def _gloo_default_may_match(self, sampler: Sampler, plan: Sequence[Network]) -> bool:
        """Return whether Gloo's default network may be as good as the slowest network of `plan`."""
        results, space = sampler.results, self.get_search_space("gloo")
        if not all(map(gloo.is_default_known, results.nodes)):
            return True
        default_network = next(filter(space.baseline.uses_path_of, space.widest.networks), None)
        if default_network is None or any(map(space.baseline.uses_path_of, plan)):
            return False
        connectivity = ConnectivityIndex(results, "gloo")
        default_throughput = sampler.get_throughput((default_network,))
        is_comparable = default_throughput.links and connectivity.get_status(default_network) == "works"
        if not is_comparable or connectivity.filter_high_latency(plan, [default_network]):
            return True
        return default_throughput.ties_with(min(sampler.get_throughput((network,)).gbit for network in plan))


def _list_other_backends(results: ProbeResults) -> list[Backend]:
    """Return the backends that the job could use in addition to its own. NCCL jobs create Gloo groups too."""
    if results.backend == "nccl":
        return ["gloo"]
    return ["nccl"] if nccl.is_supported_on(results.nodes) else []


def _are_in_scope(networks: Plan, candidates: CandidateSet) -> bool:
    """Return whether each of `networks` is one of `candidates`, or has only endpoints that their scope allows."""
    candidate_keys = {network.key for network in candidates.networks}
    for network in networks:
        pairs = zip(network.endpoints, candidates.scope.allowed_endpoints, strict=True)
        if network.key not in candidate_keys and not all(endpoint in allowed for endpoint, allowed in pairs):
            return False
    return True


def _select_for_single_node(results: ProbeResults, backend: Backend) -> ProbeSteps[BackendSelection]:
    """Return the selection of `backend` for a job on one node.

    The job may join other nodes later, so its settings are changed only if its ranks could not connect to each other.
    """
    (node,) = results.nodes
    rules = BACKEND_RULES[backend]
    has_preset = rules.get_preset_endpoints(node) is not None
    default_endpoint = None if has_preset and results.override else next(iter(rules.get_default_endpoints(node)), None)
    if default_endpoint is not None and matches_interfaces_option(node, default_endpoint):
        network = Network((default_endpoint,), (default_endpoint.name,))
        connectivity = ConnectivityIndex(results, backend)
        needs_check = node.rank_count != 1 and not addresses.is_loopback(default_endpoint.address)
        if needs_check and connectivity.get_check(network) is None:
            yield ConnectivityRequest(
                (network,), backend, all_pairs=False, retry_policy="settled", timeout_s=ARP_RETRY_TIMEOUT_S
            )
        if not connectivity.blocks_local_ranks(network):
            return BackendSelection((network,))
        scope = build_scopes(results, backend, control_only=False)[-1]  # the default fails, so presets do not apply
    elif has_preset or node.options.interface_patterns:
        scope = build_scopes(results, backend, control_only=False)[0]
    else:
        return BackendSelection()

    # Loopback is preferred, since it does not depend on a cable or on firewall rules.
    (allowed_endpoints,) = scope.allowed_endpoints
    by_preference = sorted(
        allowed_endpoints,
        key=lambda endpoint: (not addresses.is_loopback(endpoint.address), addresses.needs_scope(endpoint.address)),
    )
    plan = tuple(Network((endpoint,), (endpoint.name,)) for endpoint in by_preference[:1])
    return BackendSelection(plan, "the node's ranks can connect to each other on that interface")
