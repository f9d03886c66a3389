"""The data that the other packages exchange, and its JSON form. No I/O."""

from netpick.model.groups import group_by
from netpick.model.node_parts import CommId
from netpick.model.nodes import Backend, Endpoint, Interface, Network, Node, ParticipantInfo
from netpick.model.outputs import Choice, Diagnosis, Edit, NetworkInfo, NodeConfig, RankInfo
from netpick.model.probe_results import (
    ConnectFailure,
    ConnectivityCheck,
    ConnectOutcome,
    ProbeResults,
    RetryPolicy,
    ThroughputSample,
    ThroughputTest,
)

__all__ = [
    "Backend",
    "Choice",
    "CommId",
    "ConnectFailure",
    "ConnectOutcome",
    "ConnectivityCheck",
    "Diagnosis",
    "Edit",
    "Endpoint",
    "Interface",
    "Network",
    "NetworkInfo",
    "Node",
    "NodeConfig",
    "ParticipantInfo",
    "ProbeResults",
    "RankInfo",
    "RetryPolicy",
    "ThroughputSample",
    "ThroughputTest",
    "group_by",
]
