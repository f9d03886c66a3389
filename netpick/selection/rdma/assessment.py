"""Decides from probe results which transport carries NCCL's data, and which RDMA variables must change."""

from collections.abc import Sequence
from enum import Enum, auto

from msgspec import Struct

from netpick.model import Diagnosis, ProbeResults
from netpick.model.rdma import RdmaEndpoint
from netpick.selection.rdma import diagnoses, node_diagnoses, repairs, rules
from netpick.selection.rdma.topology import PortSelection, RdmaTopology

_SOCKET_VARIABLES = {rules.NET: "Socket", rules.PLUGIN: "none"}  # HPC-X's plugin ignores NCCL_IB_DISABLE


class FabricState(Enum):
    """What the probes show about the RDMA fabric."""

    PLUGIN = auto()  # a plugin's own hardware carries the data
    UNCHANGED = auto()  # NCCL keeps its ports: they work, or it is not certain that the job would fail
    REPAIRED = auto()  # NCCL would fail, and other ports or GIDs work
    SOCKET_FALLBACK = auto()  # no link works
    FALLBACK_FORBIDDEN = auto()  # no link works, and the user's NCCL_NET excludes sockets
    PARTIALLY_BROKEN = auto()  # RDMA works between some nodes, and no setting repairs the others

    @property
    def changes_links(self) -> bool:
        """Whether netpick moves the job to other links."""
        return self in (FabricState.REPAIRED, FabricState.SOCKET_FALLBACK)


class RdmaAssessment(Struct, frozen=True):
    """The state of the fabric and its repair, whichever backend the job uses."""

    state: FabricState
    warnings: tuple[Diagnosis, ...] = ()
    selection: PortSelection = {}  # what an NCCL job uses after the repair
    variables: dict[int, dict[str, str]] = {}  # the repair, by node index


class RdmaDecision(Struct, frozen=True):
    """The RDMA part of the decision for one job."""

    data_transport: str = ""  # "RDMA" or "a network plugin" if NCCL's data bypasses TCP
    variables: tuple[dict[str, str], ...] = ()  # for each node, or empty if nothing changes
    warnings: tuple[Diagnosis, ...] = ()
    fault: Diagnosis | None = None  # why the job must not start


def decide_rdma(results: ProbeResults) -> RdmaDecision:
    """Return the transport, variables and diagnoses for the job that `results` describes."""
    if results.backend != "nccl":
        return RdmaDecision()
    topology = RdmaTopology(results)
    assessment = assess_fabric(topology)
    transport = _get_data_transport(topology, assessment.state)
    if len(results.nodes) == 1:
        return RdmaDecision(transport)

    warnings = (*assessment.warnings, *node_diagnoses.diagnose_configuration(topology))
    # Unless the backend is explicit, the job may use Gloo and need no RDMA.
    if assessment.state is FabricState.FALLBACK_FORBIDDEN and results.backend_is_explicit:
        return RdmaDecision(transport, warnings=warnings[1:], fault=warnings[0])
    variables: tuple[dict[str, str], ...] = ()
    if any(assessment.variables.values()):
        variables = tuple(assessment.variables[index] for index in range(len(results.nodes)))
    if not transport or not results.min_gbit:
        return RdmaDecision(transport, variables, warnings)
    warnings = (*warnings, *diagnoses.diagnose_unmeasured_throughput(topology))
    return RdmaDecision(transport, variables, warnings, diagnoses.diagnose_slow_links(topology, assessment.selection))


def assess_fabric(topology: RdmaTopology) -> RdmaAssessment:
    """Return the state of the fabric. Links are changed only if the failures have outlasted NCCL's retries."""
    assessment = predict_assessment(topology)
    if assessment.state.changes_links and topology.list_retryable_links():
        warning = diagnoses.diagnose_uncertain_failure(topology, "NCCL may retry for longer than netpick did")
        return _stay_on_rdma(topology, FabricState.UNCHANGED, warning)
    if assessment.state is FabricState.SOCKET_FALLBACK and any(map(rules.forces_verbs, topology.nodes)):
        warning = diagnoses.diagnose_no_connectivity(topology, is_rdma_required=True)
        return RdmaAssessment(FabricState.FALLBACK_FORBIDDEN, (warning,))
    return assessment


def predict_assessment(topology: RdmaTopology) -> RdmaAssessment:
    """Return the assessment that results if no broken link recovers."""
    if all(map(rules.get_plugin_network, topology.nodes)):
        return RdmaAssessment(FabricState.PLUGIN)
    if not topology.ports:
        return RdmaAssessment(FabricState.UNCHANGED)
    if len(topology.ports) < len(topology.nodes):
        return _assess_mixed_nodes(topology)
    if not topology.results.rdma.started or len(topology.nodes) == 1:
        return RdmaAssessment(FabricState.UNCHANGED, selection=topology.baseline)
    if not topology.list_unpassed(topology.links):
        return _stay_on_rdma(topology, FabricState.UNCHANGED)
    if not topology.list_broken_links():
        return _stay_on_rdma(topology, FabricState.UNCHANGED, diagnoses.diagnose_probe_failure(topology))
    return _assess_broken_links(topology)


def _assess_broken_links(topology: RdmaTopology) -> RdmaAssessment:
    """Assess a cluster in which every node has RDMA and a baseline link is broken."""
    if topology.unpredictable_reason or not repairs.is_failure_certain(topology):
        reason = topology.unpredictable_reason or "NCCL may not use these links"
        return _stay_on_rdma(topology, FabricState.UNCHANGED, diagnoses.diagnose_uncertain_failure(topology, reason))
    if repair := repairs.find_best_repair(topology):
        return _stay_on_rdma(topology, FabricState.REPAIRED, repair=repair)
    if _has_working_link(topology):
        return _stay_on_rdma(topology, FabricState.PARTIALLY_BROKEN, diagnoses.diagnose_faulty_nodes(topology))
    return _fall_back_to_sockets(topology)


def _assess_mixed_nodes(topology: RdmaTopology) -> RdmaAssessment:
    """Assess a cluster in which only some nodes have usable RDMA ports."""
    # HPC-X's plugin opens the ports in spite of NCCL_IB_DISABLE.
    plugin_may_use_ports = any(
        node.rdma.plugin and rules.list_active_ports(node) and not rules.is_verbs_enabled(node)
        for node in diagnoses.list_nodes_without_rdma(topology)
    )
    if not topology.results.rdma.started or topology.unpredictable_reason or plugin_may_use_ports:
        return RdmaAssessment(FabricState.UNCHANGED, (diagnoses.diagnose_mixed_nodes(topology),))
    if len(topology.ports) == 1 or (repairs.is_failure_certain(topology) and not _has_working_link(topology)):
        return _fall_back_to_sockets(topology)
    return RdmaAssessment(FabricState.PARTIALLY_BROKEN, (diagnoses.diagnose_mixed_nodes(topology),))


def _has_working_link(topology: RdmaTopology) -> bool:
    """Return whether any port that NCCL may use reaches another node."""
    return any(any(map(topology.reaches_peer, topology.list_possible_endpoints(index))) for index in topology.ports)


def _fall_back_to_sockets(topology: RdmaTopology) -> RdmaAssessment:
    variables = {
        index: {name: value for name, value in _SOCKET_VARIABLES.items() if node.settings.get(name) != value}
        for index, node in enumerate(topology.nodes)
    }
    warning = diagnoses.diagnose_no_connectivity(topology, is_rdma_required=False)
    return RdmaAssessment(FabricState.SOCKET_FALLBACK, (warning,), variables=variables)


def _stay_on_rdma(
    topology: RdmaTopology, state: FabricState, *warnings: Diagnosis, repair: PortSelection | None = None
) -> RdmaAssessment:
    """Return an assessment in which the job uses `repair`, or else the baseline.

    The baseline differs from NCCL's default only in replacing empty GIDs, which needs no probe.
    """
    selection = repair or topology.baseline
    excludes_ports = any(len(endpoints) < len(topology.baseline[index]) for index, endpoints in selection.items())
    variables = {
        index: _build_node_variables(topology, endpoints, excludes_ports) for index, endpoints in selection.items()
    }
    change_warnings = diagnoses.describe_changes(topology, selection, variables)
    return RdmaAssessment(state, (*change_warnings, *warnings), selection, variables)


def _build_node_variables(
    topology: RdmaTopology, endpoints: Sequence[RdmaEndpoint], excludes_ports: bool
) -> dict[str, str]:
    """Return the variables that make one node use `endpoints`.

    With `excludes_ports`, NCCL_IB_HCA lists the remaining ports. It omits the auxiliary ports too, or NCCL would use
    those in place of the excluded ones.
    """
    node_index = endpoints[0].node
    variables = {}
    if excludes_ports and len(endpoints) < len(topology.ports[node_index]):
        variables[rules.HCA] = rules.format_hca(topology.nodes[node_index], list(map(topology.get_port, endpoints)))
    if gid_setting := topology.get_gid_setting(endpoints):
        variables[rules.GID_INDEX] = gid_setting
    return variables


def _get_data_transport(topology: RdmaTopology, state: FabricState) -> str:
    """Return `RdmaDecision.data_transport` for a fabric in `state`."""
    if state is FabricState.PLUGIN:
        return "a network plugin"
    if state is FabricState.SOCKET_FALLBACK:
        return ""
    uses_verbs = (
        len(topology.ports) == len(topology.nodes)
        or state is FabricState.PARTIALLY_BROKEN
        or all(map(rules.forces_verbs, topology.nodes))
    )
    return "RDMA" if uses_verbs else ""
