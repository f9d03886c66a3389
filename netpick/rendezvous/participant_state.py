"""A participant's side of one session, as a state machine without I/O.

Its inputs are heartbeats, inbox messages and the time. `ParticipantSession` does the I/O.

    phase    condition                                                     next phase
    JOINING  the heartbeat shows that the join phase is over               ACTIVE
             any message but a challenge arrives                           ACTIVE
    LATE     any message but a challenge arrives                           ACTIVE
    ACTIVE   final

A heartbeat of another session means that the leader was restarted. The participant then starts with a new state.
"""

import enum

from netpick.diagnostics.codes import Code
from netpick.errors import create_error
from netpick.model import Diagnosis
from netpick.output import log
from netpick.rendezvous import join_diagnoses
from netpick.rendezvous.context import RendezvousContext
from netpick.rendezvous.messages import JOIN_FORMAT, Heartbeat, MessageKind, SessionKeys, WaitStatus

_MAX_SMALL_JOB_SIZE = 16  # in a larger job, only the leader logs progress notices
_LARGE_JOB_POLL_FACTOR = 4


class ParticipantPhase(enum.Enum):
    JOINING = enum.auto()  # ranks are missing; only the join deadline limits a wait
    LATE = enum.auto()  # the join phase was already over when this process joined; the same limit applies
    ACTIVE = enum.auto()  # all ranks have joined; the leader must respond within the peer timeout


def validate_heartbeat(context: RendezvousContext, heartbeat: Heartbeat, store_address: str) -> None:
    """Raise if `heartbeat`, read at `store_address`, belongs to another job or to an incompatible release."""
    launch = context.launch
    # A launcher's store is certainly this job's, although it may still hold the heartbeat of an earlier attempt.
    if not launch.uses_agent_store and heartbeat.job_id and launch.job_id not in ("", heartbeat.job_id):
        headline = f"the rendezvous at {store_address} belongs to another job."
        lines = (
            f"That is {heartbeat.job_id}, and this is {launch.job_id}.",
            "Give each job its own MASTER_PORT, or leave it unset.",
        )
        raise create_error(Diagnosis(Code.RENDEZVOUS_OTHER_JOB, headline, lines))
    if heartbeat.join_format != JOIN_FORMAT:
        headline = f"{heartbeat.leader_name} runs an incompatible release of netpick."
        lines = (
            f"The leader at {store_address} uses join format {heartbeat.join_format}; this node uses {JOIN_FORMAT}.",
            "Install the same netpick on every node.",
        )
        raise create_error(Diagnosis(Code.LAUNCH_MIXED, headline, lines))
    if not heartbeat.falls_back_on_mismatch:  # it does fall back for a rank that never joins
        headline = f"{heartbeat.leader_name} runs a release of netpick before 0.5.0."
        raise create_error(Diagnosis(Code.LAUNCH_MIXED, headline, ("Install the same netpick on every node.",)))


class ParticipantState:
    """The state of `participant_id` in the session of `heartbeat`, which was read at `store_address`.

    It outlives a connection, so that the participant keeps its id and its inbox position across an outage.
    """

    def __init__(
        self, context: RendezvousContext, participant_id: str, heartbeat: Heartbeat, store_address: str, now: float
    ) -> None:
        self.participant_id = participant_id
        self.session_keys = SessionKeys(heartbeat.session_id)
        self.phase = ParticipantPhase.JOINING if heartbeat.is_joining else ParticipantPhase.LATE
        self.received_count = 0  # of inbox messages
        self._context = context
        self.record_connection(heartbeat, store_address, now)

    @property
    def is_active(self) -> bool:
        return self.phase is ParticipantPhase.ACTIVE

    @property
    def is_small_job(self) -> bool:
        return self._context.launch.ranks.size <= _MAX_SMALL_JOB_SIZE

    @property
    def next_inbox_key(self) -> str:
        return SessionKeys.get_inbox_key(self.participant_id, self.received_count + 1)

    @property
    def leader_label(self) -> str:
        """The leader's name in diagnoses."""
        return f"the leader at {self._store_address}"

    def is_same_session(self, heartbeat: Heartbeat) -> bool:
        return heartbeat.session_id == self._heartbeat.session_id

    def record_connection(self, heartbeat: Heartbeat, store_address: str, now: float) -> None:
        """Apply a new connection to `store_address`, over which this session's `heartbeat` was read."""
        self._heartbeat = heartbeat
        self._store_address = store_address
        self._leader_heard_at = now

    def record_heartbeat(self, heartbeat: Heartbeat, now: float) -> None:
        """Apply a `heartbeat` of this session. An unchanged one does not show that the leader is alive."""
        if heartbeat == self._heartbeat:
            return
        self._heartbeat = heartbeat
        self._leader_heard_at = now
        self._context.join_timer.record_progress(now)  # a live leader ends the wait for all ranks at once
        if self.phase is ParticipantPhase.JOINING and not heartbeat.is_joining:
            self._enter_active_phase()

    def record_message(self, kind: MessageKind) -> None:
        """Apply the inbox message at `next_inbox_key`."""
        self.received_count += 1
        if kind is not MessageKind.CHALLENGE and not self.is_active:
            self._enter_active_phase()

    def restart_leader_timeout(self, now: float) -> None:
        """Measure the leader's silence from `now`, so that time spent in a request handler does not count."""
        self._leader_heard_at = now

    def has_leader_timed_out(self, now: float) -> bool:
        return self.is_active and now - self._leader_heard_at > self._context.peer_timeout_s

    def should_reconnect(self, is_timeout: bool) -> bool:
        """Return whether to look for the store again after losing it, by timeout or else by a closed connection.

        During the join phase, a timeout may be a network outage, but a close means that the leader has exited. A late
        participant expects the close of a session that it was never part of. One that claims rank 0 too may have joined
        a local leader, which closes its store when it finds another at the master address.
        """
        if self.phase is ParticipantPhase.JOINING:
            return is_timeout or bool(self._context.launch.endpoint.is_leader)
        return self.phase is ParticipantPhase.LATE

    def get_next_poll_time(self, now: float) -> float:
        """Return when to stop waiting on the inbox, in order to read the heartbeat and check the deadlines."""
        context = self._context
        interval_s = context.liveness_interval_s
        if self.is_active:
            return now + interval_s
        if not context.launch.uses_agent_store and not self.is_small_job:
            # There is no notice to log, and the leader's own store closes if it dies, so polling reveals little.
            interval_s *= _LARGE_JOB_POLL_FACTOR
        return min(now + interval_s, context.join_timer.deadline + context.timeouts.leader_grace_s)

    def get_wait_status(self, now: float, elapsed_s: float) -> WaitStatus:
        """Return what this participant has been waiting for: the leader's own status, unless its heartbeat is stale."""
        context = self._context
        if now - self._leader_heard_at > context.liveness_interval_s + context.timeouts.stale_heartbeat_s:
            diagnosis = join_diagnoses.diagnose_store_lost(self.leader_label, "stopped answering")
            return WaitStatus(self.leader_label, diagnosis, has_evidence=True)
        if self._heartbeat.wait_status:
            return self._heartbeat.wait_status
        headline = f"rank 0 has not joined the rendezvous at {self._store_address} in {elapsed_s:.0f} s."
        diagnosis = Diagnosis(
            Code.LAUNCH_MISSING, headline, (join_diagnoses.RANK_ZERO_NOT_JOINED, "Check rank 0's log.")
        )
        return WaitStatus(f"rank 0 at {self._store_address}", diagnosis)

    def _enter_active_phase(self) -> None:
        log.debug("participant %s: %s -> ACTIVE", self.participant_id, self.phase.name)
        self.phase = ParticipantPhase.ACTIVE
