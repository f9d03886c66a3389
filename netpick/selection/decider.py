"""The entry point of selection: the next probe request, or the decision for the whole job."""

import functools

from msgspec import Struct
from msgspec.structs import replace

from netpick.backends import BACKEND_RULES
from netpick.diagnostics.codes import Code
from netpick.model import Backend, Diagnosis, Network, Node, NodeConfig, ProbeResults
from netpick.model.probe_requests import ProbeRequest, ProbeSteps, replay_steps
from netpick.selection import connectivity_errors, edits, slow_presets, summary, throughput_checks, warnings
from netpick.selection.backend_selector import BackendSelection, BackendSelections, BackendSelector
from netpick.selection.candidates import find_partial_networks
from netpick.selection.rdma.assessment import decide_rdma
from netpick.selection.sampling import Sampler
from netpick.selection.summary import NetworkRow
from netpick.selection.throughput import TIE_RATIO, ThroughputCache


class Decision(Struct, frozen=True):
    """The outcome of selection for the whole job.

    Attributes:
        node_configs: The configuration of each node, by node index. Empty if `fault` is set.
        rows: The status and throughput of each candidate network.
        summary: The one line that rank 0 logs.
        fault: The diagnosis that stops the job, if any.
        warnings: Diagnoses that are logged, and do not stop the job.
        notes: Diagnoses that do not affect this job. Only `doctor` shows them.
        backend: The job's backend, or Gloo if NCCL was only inferred and cannot run.
        control_only: Whether the data of `backend` bypasses TCP.
        slow_preset: The warning that a preset excludes a faster network. Set only by a full check.
        auto_streams_gain: The speedup that `streams="auto"` would give a Gloo job, by rails and by repeated
            interfaces together. Set only by a full check.
        missing_data_note: If the probe results are incomplete, a sentence that names the first missing data.
    """

    node_configs: tuple[NodeConfig, ...] = ()
    rows: tuple[NetworkRow, ...] = ()
    summary: str = ""
    fault: Diagnosis | None = None
    warnings: tuple[Diagnosis, ...] = ()
    notes: tuple[Diagnosis, ...] = ()
    backend: Backend = "gloo"
    control_only: bool = False
    slow_preset: Diagnosis | None = None
    auto_streams_gain: float | None = None
    missing_data_note: str = ""


class Decider:
    """Drives the selection steps for one set of nodes. The package's docstring describes the step protocol.

    The leader calls `get_next_request` until it returns None, and then `make_decision`. Work that depends only on
    the nodes is cached, so every call must pass the constructor's `results`, or those with probes appended.

    With `full_check`, it also requests data that no choice depends on: the chosen network's throughput on every
    node, and the throughput that other options would give.
    """

    def __init__(self, results: ProbeResults, full_check: bool = False) -> None:
        self._full_check = full_check
        self._rdma = decide_rdma(results)
        throughput_cache = ThroughputCache()
        self._selector = BackendSelector(results, throughput_cache, control_only=bool(self._rdma.data_transport))
        # An error that no further probe can resolve.
        self._fatal_diagnosis = (
            warnings.find_fatal_diagnosis(results)
            or connectivity_errors.check_interfaces_option(results)
            or self._rdma.fault
        )
        self._get_partial_networks = functools.cache(lambda: find_partial_networks(results.nodes))
        # Selects as if there were no presets, to show what they cost.
        self._override_selector: BackendSelector | None = None
        if full_check and _has_presets(results) and not results.override and not self._rdma.data_transport:
            without_presets = replace(results, override=True)
            self._override_selector = BackendSelector(without_presets, throughput_cache, control_only=False)
        # Selects as if every node had `streams="auto"`, to show what that would gain.
        self._auto_streams_nodes = tuple(map(_enable_auto_streams, results.nodes)) if full_check else ()
        self._auto_streams_selector = BackendSelector(
            replace(results, nodes=self._auto_streams_nodes), throughput_cache, bool(self._rdma.data_transport)
        )

    def get_next_request(self, results: ProbeResults) -> ProbeRequest | None:
        """Return the first request for data that `results` lacks, or None if the decision needs nothing more.

        This is a live run: the steps start from the top, and are not resumed after the request.
        """
        if self._fatal_diagnosis:
            return None
        return next(self._generate_requests(results), None)

    def make_decision(self, results: ProbeResults) -> Decision:
        """Return the decision for `results`.

        This is a replay: the steps are resumed after each request, and continue with the data that there is.
        """
        if self._fatal_diagnosis:
            return Decision(fault=self._fatal_diagnosis)
        selections, unmet_request = replay_steps(self._selector.select_backends(results))
        decision, _ = replay_steps(self._check_selection(results, selections))
        note = f"This survey lacks {unmet_request}, so the choice is only a guess." if unmet_request else ""
        return replace(self._complete_decision(results, selections, decision), missing_data_note=note)

    def list_networks_to_diagnose(self, results: ProbeResults) -> list[Network]:
        """Return the networks whose failures a connectivity error, or the report of a full check, would describe."""
        if self._fatal_diagnosis or len(results.nodes) == 1:
            return []
        selections, _ = replay_steps(self._selector.select_backends(results))
        selection = selections[results.backend]
        if selection.plan and not self._full_check:
            return []
        return self._list_candidates(results.backend, selection)

    def _generate_requests(self, results: ProbeResults) -> ProbeSteps[None]:
        """Run the same two steps that `make_decision` replays."""
        selections = yield from self._selector.select_backends(results)
        yield from self._check_selection(results, selections)

    def _check_selection(self, results: ProbeResults, selections: BackendSelections) -> ProbeSteps[Decision]:
        """Return a `Decision` with only the fields that need probes beyond those for `selections`."""
        backend = next((backend for backend, selection in selections.items() if selection.plan), results.backend)
        selection = selections[backend]
        if backend == "nccl" and self._rdma.data_transport:
            return Decision(backend=backend, control_only=True)
        if not selection.plan or len(results.nodes) == 1:
            return Decision(backend=backend)

        sampler = self._selector.create_sampler(results, backend, selection.search_result)
        excluded = yield from throughput_checks.find_excluded_network(sampler, selection, self._get_partial_networks)
        fault = None
        if results.min_gbit:
            # The effect of a degraded path is only an estimate, which must not stop a job.
            measured = self._selector.create_sampler(
                replace(results, path_scans=None), backend, selection.search_result
            )
            fault = yield from throughput_checks.check_min_throughput(measured, selection, excluded)
        decision = Decision(backend=backend, fault=fault, warnings=(excluded,) if excluded else ())
        if not self._full_check:
            if not _has_presets(results) or results.override:
                return decision
            networks = self._selector.get_search_space(backend).widest.networks
            warning = yield from slow_presets.find_slow_preset(sampler, selection, networks)
            return replace(decision, warnings=(*decision.warnings, warning)) if warning else decision

        yield from _measure_selected_networks(sampler, selection)
        auto_streams_gain = yield from self._measure_auto_streams_gain(sampler, selection)
        slow_preset = yield from self._check_slow_preset(sampler, selection)
        return replace(decision, auto_streams_gain=auto_streams_gain, slow_preset=slow_preset)

    def _measure_auto_streams_gain(self, sampler: Sampler, selection: BackendSelection) -> ProbeSteps[float | None]:
        """Return the speedup that `streams="auto"` would give a single-stream Gloo job on `selection`, if any."""
        if sampler.backend != "gloo" or selection.streams.count != 1 or sampler.results.has_auto_streams:
            return None
        auto_results = replace(sampler.results, nodes=self._auto_streams_nodes, retry_timeout_s=0.0)
        auto_selections = yield from self._auto_streams_selector.select_backends(auto_results)
        auto_selection = auto_selections.get("gloo", BackendSelection())
        if {network.key for network in auto_selection.plan} == {network.key for network in selection.plan}:
            return auto_selection.streams.gain
        auto_sampler = self._auto_streams_selector.create_sampler(auto_results, "gloo", auto_selection.search_result)
        auto_gbit = auto_sampler.get_throughput(auto_selection.plan).gbit
        current_gbit = sampler.get_throughput(selection.plan).gbit
        return round(auto_gbit / current_gbit, 1) if 0 < current_gbit < TIE_RATIO * auto_gbit else None

    def _check_slow_preset(self, sampler: Sampler, selection: BackendSelection) -> ProbeSteps[Diagnosis | None]:
        """Return a warning if the plan that would be selected without presets is clearly faster than `selection`."""
        if self._override_selector is None:
            return None
        without_presets = replace(sampler.results, override=True, retry_timeout_s=0.0)
        override_selections = yield from self._override_selector.select_backends(without_presets)
        override_plan = override_selections.get(sampler.backend, BackendSelection()).plan
        with_preset = sampler.get_throughput(selection.plan)
        if not with_preset.gbit or with_preset.ties_with(TIE_RATIO * sampler.get_throughput(override_plan).gbit):
            return None
        return warnings.build_slow_preset_warning(sampler, selection.plan, override_plan)

    def _complete_decision(self, results: ProbeResults, selections: BackendSelections, decision: Decision) -> Decision:
        """Add to `decision` the fields that need no more probes: rows, diagnoses, summary and node configurations."""
        backend = decision.backend
        selection = selections[backend]
        sampler = self._selector.create_sampler(results, backend, selection.search_result)
        node_warnings = (*warnings.check_nodes(results), *self._rdma.warnings)
        rows: tuple[NetworkRow, ...] = ()
        backend_failures: list[Diagnosis] = []
        if len(results.nodes) > 1:
            candidates = self._selector.get_search_space(backend).widest.networks
            rows = summary.build_network_rows(sampler, selection, candidates, decision.control_only)
            backend_failures = self._diagnose_failed_backends(results, selections)
            if not selection.plan and not _can_recover_from_mtu_black_hole(results, rows):
                return replace(decision, rows=rows, fault=backend_failures[0], warnings=node_warnings)

        all_warnings = (
            *node_warnings,
            *warnings.check_replaced_presets(results, selections, rows),
            *warnings.check_selected_network(results, backend, selection.plan),
            *decision.warnings,
            *backend_failures,
        )
        data_transport = self._rdma.data_transport if decision.control_only else ""
        summary_line = summary.format_summary_line(sampler, rows, selections, data_transport)
        node_configs: tuple[NodeConfig, ...] = ()
        if not decision.fault:
            streams = selection.streams
            template = NodeConfig(
                streams=streams.count, stream_gain=streams.gain, summary=summary_line, warnings=all_warnings
            )
            node_configs = edits.build_node_configs(
                sampler,
                selections,
                rows,
                self._rdma.variables,
                template,
                nccl_uses_sockets=not self._rdma.data_transport,
            )
        return replace(
            decision,
            node_configs=node_configs,
            rows=rows,
            summary=summary_line,
            warnings=all_warnings,
            notes=warnings.check_mtu_mismatch(results, selection.networks),
        )

    def _diagnose_failed_backends(self, results: ProbeResults, selections: BackendSelections) -> list[Diagnosis]:
        """Return a diagnosis for each backend in `selections` that the job could use and that has no network."""
        may_use_nccl = results.backend == "nccl" or results.has_gpus
        return [
            connectivity_errors.diagnose_no_network(results, backend, self._list_candidates(backend, selection))
            for backend, selection in selections.items()
            if not selection.plan and (backend == "gloo" or may_use_nccl)
        ]

    def _list_candidates(self, backend: Backend, selection: BackendSelection) -> list[Network]:
        """Return the networks that the search tried, followed by all candidates of `backend`, with duplicates."""
        return [*selection.search_result.tried, *self._selector.get_search_space(backend).widest.networks]


def _enable_auto_streams(node: Node) -> Node:
    return replace(node, options=replace(node.options, streams=0, auto_streams=True))


def _has_presets(results: ProbeResults) -> bool:
    return any(
        rules.get_preset_endpoints(node) is not None for node in results.nodes for rules in BACKEND_RULES.values()
    )


def _measure_selected_networks(sampler: Sampler, selection: BackendSelection) -> ProbeSteps[None]:
    """Measure each network of `selection`, and its whole plan, on every node, and confirm the slow links."""
    single_network_plans = [(network,) for network in selection.networks]
    for plan in dict.fromkeys([*single_network_plans, selection.plan]):
        yield from sampler.sample_all_nodes(plan)
        yield from sampler.confirm_throughput(plan, sampler.get_throughput(plan).max_gbit)
        yield from sampler.confirm_slow_links(plan)


def _can_recover_from_mtu_black_hole(results: ProbeResults, rows: tuple[NetworkRow, ...]) -> bool:
    """Return whether some network fails by an MTU black hole, and every kernel would find a smaller segment size."""
    return all(node.tcp.probes_mtu for node in results.nodes) and any(row.cause == Code.NETWORK_MTU for row in rows)
