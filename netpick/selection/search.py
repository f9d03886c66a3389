"""Finds the networks that connect all nodes for one backend, and requests the connectivity checks that this needs."""

from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct

from netpick.backends import BACKEND_RULES
from netpick.model import Backend, ConnectivityCheck, Endpoint, Network, ProbeResults, RetryPolicy
from netpick.model.probe_requests import ARP_RETRY_TIMEOUT_S, ConnectivityRequest, Plan, ProbeSteps
from netpick.model.schedule import MAX_NODES_FOR_ALL_PAIRS
from netpick.selection.baseline import Baseline, predict_baseline
from netpick.selection.candidates import (
    CandidateSet,
    Scope,
    build_scopes,
    find_networks_named_by_shared_preset,
    get_preference_key,
)

ConnectivityStatus = Literal["unchecked", "pending", "works", "fails"]
Paths = Sequence[Sequence[Network]]  # networks grouped by egress interfaces, each group in order of preference

# Both are measured from the start of the first connectivity check.
_DIAGNOSIS_DEADLINE_S = 4.3  # spans the kernel's last ARP request, and leaves time to report the cause within 5 s
_BASELINE_GRACE_PERIOD_S = 5.0  # a link that is coming up, or a new pod's network policy, takes seconds
_RETRY_INTERVAL_S = 2.0

# An RTT that exceeds the baseline's by both this factor and this margin slows small collectives.
_HIGH_LATENCY_FACTOR = 2
_HIGH_LATENCY_MARGIN_S = 0.0005
_EXTRA_RTT_MEASUREMENTS = 2  # in addition to the first connectivity check


class ConnectivityIndex:
    """The latest connectivity check of each network that is valid for one backend."""

    def __init__(self, results: ProbeResults, backend: Backend) -> None:
        # NCCL connects in both directions, so a check that passed for NCCL is valid for Gloo too.
        self.checks = {
            check.network: check
            for check in results.connectivity_checks
            if check.backend == backend
            or (check.backend == "nccl" and not check.failed_count and not check.pending_count)
        }

    def get_check(self, network: Network) -> ConnectivityCheck | None:
        return self.checks.get(network.key)

    def get_status(self, network: Network) -> ConnectivityStatus:
        """Return the status of `network`. One with a duplicate address fails without a check."""
        check = self.get_check(network)
        if network.duplicate_address_nodes or (check and check.failed_count):
            return "fails"
        if check is None:
            return "unchecked"
        return "pending" if check.pending_count else "works"

    def filter_by_status(self, status: ConnectivityStatus, networks: Iterable[Network]) -> list[Network]:
        return [network for network in networks if self.get_status(network) == status]

    def get_preferred_networks(self, paths: Paths) -> list[Network]:
        """Return the first network that has not failed from each of `paths` that has one."""
        remaining = ([network for network in path if self.get_status(network) != "fails"] for path in paths)
        return [networks[0] for networks in remaining if networks]

    def filter_unresponsive(self, networks: Iterable[Network]) -> list[Network]:
        """Return those of `networks` that failed only by timeouts. Unlike a rejection, those may be transient."""
        return [
            network
            for network in networks
            if (check := self.get_check(network))
            and check.failed_count
            and all(failure.is_unanswered for failure in check.failures if failure.is_required)
        ]

    def is_checked_for_all_pairs(self, network: Network) -> bool:
        """Return whether the latest check of `network` covers all pairs of nodes, and not only ring neighbors."""
        check = self.get_check(network)
        return check is not None and check.all_pairs

    def blocks_local_ranks(self, network: Network) -> bool:
        """Return whether a node cannot connect to its own address on `network`, which several local ranks need."""
        check = self.get_check(network)
        return check is not None and any(failure.src == failure.dst for failure in check.failures)

    def filter_high_latency(self, networks: Iterable[Network], baseline_networks: Sequence[Network]) -> list[Network]:
        """Return those of `networks` whose RTT is clearly higher than that of all `baseline_networks`."""
        baseline_checks = filter(None, map(self.get_check, baseline_networks))
        baseline_rtt_s = max((check.median_rtt_s for check in baseline_checks), default=0.0)
        if not baseline_rtt_s:
            return []
        max_rtt_s = max(_HIGH_LATENCY_FACTOR * baseline_rtt_s, baseline_rtt_s + _HIGH_LATENCY_MARGIN_S)
        return [
            network for network in networks if (check := self.get_check(network)) and check.median_rtt_s > max_rtt_s
        ]


class SearchResult(Struct, frozen=True):
    """The outcome of the connectivity search for one backend.

    Attributes:
        working: One working network for each path, in tie-breaking order.
        baseline: The baseline if it works, and otherwise an empty one.
        high_latency: The working networks whose RTT is too high for them to replace the baseline.
        tried: All networks that the search considered.
        allowed_endpoints: The endpoints of the scope in which the search ended, by node index.
    """

    working: Plan = ()
    baseline: Baseline = Baseline()
    high_latency: Plan = ()
    tried: Plan = ()
    allowed_endpoints: tuple[Sequence[Endpoint], ...] = ()


class SearchSpace:
    """The baseline and all candidates of one backend. It is built once, since that is slow on thousands of nodes.

    Attributes:
        candidate_sets: The candidates of each scope, narrowest first.
        widest: The last of them, which no preset restricts.
    """

    def __init__(self, results: ProbeResults, backend: Backend, control_only: bool) -> None:
        self.backend = backend
        self.baseline = predict_baseline(results, backend, control_only)
        # The baseline's networks are candidates even if no rule would generate them.
        self._baseline_networks = [
            network for network in self.baseline.networks if self.baseline.required_networks or network.is_link_local
        ]
        *narrow_scopes, widest_scope = build_scopes(results, backend, control_only)
        self.widest = CandidateSet(results.nodes, widest_scope, baseline_networks=self._baseline_networks)
        self.candidate_sets = [*(self._build_candidates(results, scope) for scope in narrow_scopes), self.widest]

    def _build_candidates(self, results: ProbeResults, scope: Scope) -> CandidateSet:
        extra_networks: list[Network] = []
        if scope.preset_backend:
            extra_networks = find_networks_named_by_shared_preset(results, scope.preset_backend, self.widest.networks)
        return CandidateSet(results.nodes, scope, extra_networks, self._baseline_networks)


class NetworkSearch:
    """One pass of the connectivity search over fixed probe results.

    Its methods are steps, as the package's docstring describes. `complete_all_pairs_check` and `verify_plan` work on
    the paths that `find_working_networks` ended with, so they must follow it.
    """

    def __init__(self, results: ProbeResults, space: SearchSpace) -> None:
        self.connectivity = ConnectivityIndex(results, space.backend)
        self._results = results
        self._space = space
        self._elapsed_s = max((check.elapsed_s for check in results.connectivity_checks), default=0.0)
        self._paths: Paths = []

    def find_working_networks(self, backend_may_be_used: bool) -> ProbeSteps[SearchResult]:
        """Return the working networks of the narrowest scope that has any. Slow connection attempts stay pending.

        If `backend_may_be_used` is false, a failing baseline gets no grace period.
        """
        space = self._space
        tried: dict[str, Network] = {}
        failed_preset_networks: list[Network] = []
        for candidates in space.candidate_sets:
            working = yield from self._search_scope(candidates)
            tried |= {network.key: network for network in _flatten_paths(self._paths)}
            if working:
                break
            if candidates.scope.preset_backend == space.backend:
                failed_preset_networks += _flatten_paths(self._paths)
        working.sort(key=get_preference_key)

        baseline = space.baseline.restrict_to(working)
        if working and backend_may_be_used and not baseline.networks:
            yield from self._retry_baseline([*failed_preset_networks, *self._list_failed_baseline_networks(working)])
        eligible = self._filter_eligible(working, baseline)
        yield from self._remeasure_latency(eligible, baseline.networks)
        return SearchResult(
            working=tuple(eligible),
            baseline=baseline,
            high_latency=tuple(self.connectivity.filter_high_latency(eligible, baseline.networks)),
            tried=tuple(tried.values()),
            allowed_endpoints=candidates.scope.allowed_endpoints,
        )

    def complete_all_pairs_check(self) -> ProbeSteps[None]:
        """In a large job, finish an earlier winner's all-pairs check. If it passes, no other network is ranked."""
        if len(self._results.nodes) <= MAX_NODES_FOR_ALL_PAIRS:
            return
        connectivity = self.connectivity
        if any(map(connectivity.is_checked_for_all_pairs, self._list_preferred("pending"))):
            yield from self._wait_for_pending()
        # So many simultaneous connections can overload a node or a switch, so those that timed out are retried.
        unresponsive = connectivity.filter_unresponsive(_flatten_paths(self._paths))
        yield from self._retry_once(list(filter(connectivity.is_checked_for_all_pairs, unresponsive)))

    def verify_plan(self, plan: Plan, required_networks: Plan) -> ProbeSteps[None]:
        """Check all pairs of nodes on `plan`, and then wait for the pending candidates and `required_networks`."""
        if unverified := tuple(network for network in plan if not self.connectivity.is_checked_for_all_pairs(network)):
            yield ConnectivityRequest(unverified, self._space.backend, all_pairs=True, retry_policy="quick")
        yield from self._wait_for_pending()
        pending = self.connectivity.filter_by_status("pending", _deduplicate_by_key(required_networks))
        yield from self._request_recheck(pending, "settled", ARP_RETRY_TIMEOUT_S)

    def retry_failed_networks(self, tried: Sequence[Network]) -> ProbeSteps[None]:
        """Retry every failure on `tried` in both directions, before the backend is reported to have no network."""
        not_retried = [
            network
            for network in tried
            if (check := self.connectivity.get_check(network)) and check.retry_policy != "patient"
        ]
        timeout_s = max(ARP_RETRY_TIMEOUT_S, _DIAGNOSIS_DEADLINE_S - self._elapsed_s)
        yield from self._request_recheck(not_retried, "patient", timeout_s)

    def retry_until_timeout(self, tried: Sequence[Network]) -> ProbeSteps[None]:
        """Retry the unresponsive networks of `tried` until `retry_timeout_s` has passed, before the job is aborted."""
        remaining_s = self._results.retry_timeout_s - self._elapsed_s
        if remaining_s > 0:
            unresponsive = self.connectivity.filter_unresponsive(tried)
            timeout_s = min(_RETRY_INTERVAL_S, remaining_s)
            yield from self._request_recheck(unresponsive, "patient", timeout_s, is_final_attempt=True)

    def _search_scope(self, candidates: CandidateSet) -> ProbeSteps[list[Network]]:
        """Return the working networks of `candidates`, and leave the paths that were tried in `self._paths`."""
        space = self._space
        self._paths = candidates.paths
        working = yield from self._check_paths()
        if not working:
            self._paths = [*self._paths, *([network] for network in self._list_fallback_networks(candidates))]
            working = yield from self._check_paths()
        if working and candidates.scope.preset_backend not in (None, space.backend):
            # The other backend's preset must never exclude this backend's default.
            in_scope = {path[0].egress_interfaces for path in self._paths}
            baseline_paths = [path for path in space.widest.paths if space.baseline.uses_path_of(path[0])]
            missing_paths = [path for path in baseline_paths if path[0].egress_interfaces not in in_scope]
            self._paths = [*self._paths, *missing_paths]
            working = yield from self._check_paths()
        return working

    def _check_paths(self) -> ProbeSteps[list[Network]]:
        """Return the working network of each current path. Waits for pending checks only if none works yet."""
        yield from self._start_checks([*_flatten_paths(self._paths), *self._space.baseline.required_networks])
        working = self._list_preferred("works")
        if not working:
            # The wider scopes are checked at the same time, so that all dead networks share one timeout.
            yield from self._start_checks(_flatten_paths(self._space.widest.paths))
            yield from self._wait_for_pending()
        return working

    def _filter_eligible(self, working: list[Network], baseline: Baseline) -> list[Network]:
        """Return those of `working` that are in `baseline`, or that the job could be moved to."""
        if self._space.backend == "nccl":  # only Gloo has a value that restores its default
            working = [network for network in working if network in baseline.networks or network.is_selectable_by_name]
        # A network that blocks local ranks still passes its check if a node's rank count is not known yet. The job
        # may stay on it, but is moved to it only if there is no other.
        eligible = [
            network
            for network in working
            if network in baseline.networks or not self.connectivity.blocks_local_ranks(network)
        ]
        return eligible or working

    def _remeasure_latency(self, working: Sequence[Network], baseline_networks: Plan) -> ProbeSteps[None]:
        """Measure the RTT of all `working` networks again if a candidate's could count as high latency.

        A queue or a busy CPU can inflate one RTT, so the minimum of several is compared.
        """
        checks = (self.connectivity.checks[network.key] for network in working if network not in baseline_networks)
        if baseline_networks and any(check.median_rtt_s > _HIGH_LATENCY_MARGIN_S for check in checks):
            timed_keys = [check.network for check in self._results.connectivity_checks if check.retry_policy == "timed"]
            to_measure = [network for network in working if timed_keys.count(network.key) < _EXTRA_RTT_MEASUREMENTS]
            yield from self._request_recheck(to_measure, "timed", ARP_RETRY_TIMEOUT_S)

    def _list_failed_baseline_networks(self, working: Sequence[Network]) -> list[Network]:
        """Return the preferred network of each baseline path that is not in `working`.

        The result is empty if the baseline may never have been a real network, as with a local bridge or an unused
        interface on each node.
        """
        baseline = self._space.baseline
        if any(network.misrouted_nodes or network.is_link_local for network in baseline.networks):
            return []
        working_paths = {network.egress_interfaces for network in working}
        return [
            path[0]
            for path in self._paths
            if baseline.uses_path_of(path[0]) and path[0].egress_interfaces not in working_paths
        ]

    def _retry_baseline(self, networks: Sequence[Network]) -> ProbeSteps[None]:
        """Confirm the failures of the job's own `networks` before it is moved off them.

        A timeout must persist for the grace period, and a rejection must occur twice.
        """
        failed = self.connectivity.filter_by_status("fails", _deduplicate_by_key(networks))
        unresponsive = self.connectivity.filter_unresponsive(failed)
        remaining_s = min(_BASELINE_GRACE_PERIOD_S, self._results.retry_timeout_s) - self._elapsed_s
        if remaining_s > 0:
            yield from self._request_recheck(unresponsive, "patient", min(_RETRY_INTERVAL_S, remaining_s))
        rejected = [network for network in failed if network not in unresponsive and all(network.egress_interfaces)]
        yield from self._retry_once(rejected)

    def _retry_once(self, networks: Sequence[Network]) -> ProbeSteps[None]:
        """Retry the failures on those of `networks` that have had only their first check."""
        not_retried = [
            network
            for network in dict.fromkeys(networks)
            if (check := self.connectivity.get_check(network)) and check.retry_policy in ("quick", "settled")
        ]
        yield from self._request_recheck(not_retried, "repeated", ARP_RETRY_TIMEOUT_S)

    def _start_checks(self, networks: Sequence[Network]) -> ProbeSteps[None]:
        """Request a first check of those of `networks` that have none.

        A large job with several candidates checks only ring neighbors at first.
        """
        networks = _deduplicate_by_key(networks)
        if unchecked := self.connectivity.filter_by_status("unchecked", networks):
            all_pairs = len(self._results.nodes) <= MAX_NODES_FOR_ALL_PAIRS or len(networks) == 1
            yield ConnectivityRequest(tuple(unchecked), self._space.backend, all_pairs, retry_policy="quick")

    def _wait_for_pending(self) -> ProbeSteps[None]:
        """Let all pending checks on the current paths finish, if the preferred network of any path is pending."""
        if self._list_preferred("pending"):
            pending = self.connectivity.filter_by_status("pending", _flatten_paths(self._paths))
            yield from self._request_recheck(pending, "settled", ARP_RETRY_TIMEOUT_S)

    def _request_recheck(
        self, networks: Sequence[Network], retry_policy: RetryPolicy, timeout_s: float, is_final_attempt: bool = False
    ) -> ProbeSteps[None]:
        """Request that the checks of `networks`, if there are any, continue under `retry_policy`.

        Each check keeps its coverage: the all-pairs checks come first, and the ring checks in a later pass. Under the
        "patient" policy, all are put in one request, so that they share one timeout.
        """
        all_pairs_networks = tuple(filter(self.connectivity.is_checked_for_all_pairs, networks))
        if all_pairs_networks and retry_policy != "patient":
            networks = all_pairs_networks
        if networks:
            yield ConnectivityRequest(
                tuple(networks),
                self._space.backend,
                all_pairs=bool(all_pairs_networks),
                retry_policy=retry_policy,
                timeout_s=timeout_s,
                is_final_attempt=is_final_attempt,
            )

    def _list_preferred(self, status: ConnectivityStatus) -> list[Network]:
        """Return the preferred network of each current path, if it has `status`."""
        return self.connectivity.filter_by_status(status, self.connectivity.get_preferred_networks(self._paths))

    def _list_fallback_networks(self, candidates: CandidateSet) -> list[Network]:
        """Return the fallback networks of `candidates`, given the nodes that the checks so far could not reach."""
        backend = self._space.backend
        # In reverse order, the first failed check of each network wins, so the list is stable as checks are added.
        unreachable_nodes = {
            check.network: [failure.dst for failure in check.failures if failure.is_required]
            for check in reversed(self._results.connectivity_checks)
            if check.backend == backend and check.failed_count
        }
        default_endpoints = [BACKEND_RULES[backend].get_default_endpoints(node) for node in self._results.nodes]
        return candidates.list_fallback_networks(unreachable_nodes, default_endpoints)


def _flatten_paths(paths: Paths) -> list[Network]:
    return [network for path in paths for network in path]


def _deduplicate_by_key(networks: Iterable[Network]) -> list[Network]:
    """Return one of `networks` for each key. `Network` compares by identity, so a set would keep duplicates."""
    return list({network.key: network for network in networks}.values())
