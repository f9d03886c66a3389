"""Decides whether a failure of netpick's rendezvous or probes stops the job.

    failure      stated launch   inferred launch
    JOB          error           error
    CONFLICT     error           fall back
    MISSING      error           fall back
    NETPICK      fall back       fall back

A MISSING failure comes only after the join timeout, which is shorter for an inferred launch.
"""

import enum
from collections.abc import Mapping

from netpick.diagnostics.codes import Code
from netpick.launch.spec import Certainty, Launch
from netpick.options import Options

INFERRED_IDLE_TIMEOUT_S = 60.0


class FailureKind(enum.Enum):
    JOB = enum.auto()  # the job itself cannot run: no network connects it, a limit is too low, or min_gbit is missed
    CONFLICT = enum.auto()  # the ranks, sizes or port that the launch gives contradict each other
    MISSING = enum.auto()  # some ranks did not reach the leader
    NETPICK = enum.auto()  # netpick's own rendezvous failed, which says nothing about the job


_NETPICK_CODES = (
    Code.NETPICK_INTERNAL,
    Code.NETPICK_OPEN_FILES,
    Code.LAUNCH_SKIPPED,
    Code.LAUNCH_MIXED,
    Code.LAUNCH_SHARED_RANK,
    Code.RENDEZVOUS_RANK_LOST,
    Code.RENDEZVOUS_LEADER_LOST,
    Code.RENDEZVOUS_TLS,
)
_MISSING_CODES = (
    Code.LAUNCH_MISSING,
    Code.RENDEZVOUS_UNRESOLVED,
    Code.RENDEZVOUS_LOOPBACK,
    Code.RENDEZVOUS_REFUSED,
    Code.RENDEZVOUS_DROPPED,
    Code.RENDEZVOUS_REJECTED,
    Code.RENDEZVOUS_NO_ROUTE,
    Code.RENDEZVOUS_PROXY,
)
# c10d keeps surplus agents as spares and separates jobs by their id, so these limit only netpick's rendezvous there.
_SURPLUS_AGENT_CODES = (Code.LAUNCH_TOO_MANY, Code.RENDEZVOUS_OTHER_JOB)


def allows_fallback(code: str, launch: Launch, options: Options, environ: Mapping[str, str]) -> bool:
    """Return whether a job may start with its own network settings after a failure with the diagnosis `code`."""
    kind = classify_failure(code)
    if kind is FailureKind.JOB:
        return is_unreachable_pair(code) and _may_connect_lazily(options, environ)
    if kind is FailureKind.NETPICK or launch.certainty is not Certainty.STATED:
        return True
    return launch.agent.uses_c10d and code in _SURPLUS_AGENT_CODES


def classify_failure(code: str) -> FailureKind:
    if code in _NETPICK_CODES:
        return FailureKind.NETPICK
    if code in _MISSING_CODES:
        return FailureKind.MISSING
    if code.startswith(("launch-", "meeting-")) and code != Code.LAUNCH_OPEN_FILES:
        return FailureKind.CONFLICT
    return FailureKind.JOB


def is_unreachable_pair(code: str) -> bool:
    return code.startswith("network-") and code != Code.NETWORK_TOO_SLOW


def _may_connect_lazily(options: Options, environ: Mapping[str, str]) -> bool:
    """Return whether the backend may be Gloo with lazy connections, which connects only the pairs that communicate."""
    is_lazy = environ.get("TORCH_GLOO_LAZY_INIT", "").strip().lower() in ("1", "y", "yes", "t", "true")
    return is_lazy and options.backend != "nccl"
