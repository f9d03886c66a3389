"""The leader's join phase, as a state machine without I/O. Its inputs are the participants' records and the time.

A join record proves only that a rank was alive when it wrote it. The process may have died since, and be restarting
with the same rank. So before the leader relies on a stale record, it sends that participant a liveness challenge.

    state        condition                                            next state
    JOINING      all ranks have joined, and all records are fresh     COMPLETE
                 all ranks have joined, and some records are stale    CHALLENGING (the stale participants)
                 the records conflict                                 CHALLENGING (all participants)
    CHALLENGING  enough participants have responded to form the job   COMPLETE
                 those that responded conflict                        CONFLICT
                 a participant joins long after the challenge         JOINING
    CONFLICT     ranks that started together have had time to join    (raises the conflict)
                 the conflict is gone, because a participant left     JOINING
    COMPLETE     final; only records extra nodes that join later
"""

import enum

from netpick.diagnostics.codes import Code
from netpick.errors import create_error
from netpick.model import ParticipantInfo
from netpick.output import log
from netpick.rendezvous import membership
from netpick.rendezvous.timeouts import DEFAULT_TIMEOUTS, RendezvousTimeouts

# A conflict check reads every record, so the interval between checks grows with their number.
_CONFLICT_CHECK_INTERVAL_PER_RECORD_S = 0.001


class JoinState(enum.Enum):
    JOINING = enum.auto()
    CHALLENGING = enum.auto()
    CONFLICT = enum.auto()
    COMPLETE = enum.auto()


class JoinPhase:
    """Decides when the participants form a complete job, or when the rendezvous must be aborted.

    A participant is *live* if it has joined and has no pending challenge. `is_open_ended` means that `leader_info.size`
    is only a multiple of the node count. `task_count` is the number of tasks that a scheduler has started, each of
    which may run a launcher.
    """

    def __init__(
        self,
        leader_info: ParticipantInfo,
        now: float,
        is_open_ended: bool = False,
        task_count: int = 0,
        timeouts: RendezvousTimeouts = DEFAULT_TIMEOUTS,
    ) -> None:
        self.state = JoinState.JOINING
        self.challenge_number = 0  # of the latest challenge
        self._leader_info = leader_info
        self._is_open_ended = is_open_ended
        self._task_count = task_count
        self._timeouts = timeouts
        # These four are keyed by participant id.
        self._infos: dict[str, ParticipantInfo] = {}
        self._last_heard_at: dict[str, float] = {}  # live participants only
        self._pending_challenges: dict[str, int] = {}  # the challenge number that each of the others must return
        self._extra_nodes: dict[str, ParticipantInfo] = {}  # joined after COMPLETE
        self._state_entered_at = now
        self._last_join_at = now
        self._next_conflict_check_at = now
        self._challenge_round_s = timeouts.challenge_round_s

    @property
    def is_complete(self) -> bool:
        return self.state is JoinState.COMPLETE

    def get_live_ids(self) -> list[str]:
        """Return the ids of the live participants, without the leader."""
        return list(self._last_heard_at)

    def get_live_infos(self) -> list[ParticipantInfo]:
        """Return the leader's info, followed by that of each participant in `get_live_ids()`."""
        return [self._leader_info, *(self._infos[participant_id] for participant_id in self._last_heard_at)]

    def get_idle_s(self, now: float) -> float:
        """Return the time from the latest join, or else from the leader's own start, until `now`."""
        return now - self._last_join_at

    def is_waiting_for_ranks(self, now: float) -> bool:
        """Return whether ranks may be reported as missing, which would be wrong mid-challenge or before an abort."""
        if self.state is JoinState.CHALLENGING:
            return now - self._state_entered_at > self._timeouts.record_fresh_s
        return self.state is JoinState.JOINING

    def record_join(self, participant_id: str, info: ParticipantInfo, now: float) -> None:
        """Apply a JOIN record. A repeated one, after a reconnect, also counts as the response to a challenge."""
        if self.is_complete:
            is_new = participant_id not in self._last_heard_at
            if is_new and info.per_node and info.purpose == self._leader_info.purpose:
                self._extra_nodes[participant_id] = info
            return
        self._infos[participant_id] = info
        self._last_heard_at[participant_id] = self._last_join_at = now
        self._pending_challenges.pop(participant_id, None)
        if self.state is JoinState.CHALLENGING and now - self._state_entered_at > self._timeouts.record_fresh_s:
            self._enter_state(JoinState.JOINING, now)

    def record_challenge_response(self, participant_id: str, challenge_number: int, now: float) -> None:
        """Apply a CHALLENGE_RESPONSE record. A response to any challenge but the pending one is ignored."""
        if not self.is_complete and self._pending_challenges.get(participant_id) == challenge_number:
            del self._pending_challenges[participant_id]
            self._last_heard_at[participant_id] = now

    def record_leave(self, participant_id: str) -> None:
        """Remove a participant that has left or failed."""
        for table in (self._infos, self._last_heard_at, self._pending_challenges, self._extra_nodes):
            table.pop(participant_id, None)

    def check_extra_nodes(self) -> None:
        """Raise if nodes that joined after COMPLETE conflict with the job, since torchrun would miscount the ranks."""
        if not self._extra_nodes:
            return
        if conflict := membership.find_conflict([*self.get_live_infos(), *self._extra_nodes.values()]):
            raise create_error(conflict)

    def advance_state(self, now: float) -> list[str]:
        """Make the transition that is due at `now`, if any, and return the ids to send `challenge_number` to.

        Raises the NetpickError of a confirmed conflict.
        """
        has_all_ranks = self._has_all_ranks(now)
        if self.state is JoinState.CONFLICT:
            self._recheck_conflict(has_all_ranks, now)
            return []
        if has_all_ranks or now >= self._next_conflict_check_at:
            self._next_conflict_check_at = now + len(self._infos) * _CONFLICT_CHECK_INTERVAL_PER_RECORD_S
            if membership.find_conflict(self.get_live_infos()):
                if self.state is JoinState.JOINING:
                    return self._start_challenge(self.get_live_ids(), now)
                self._enter_state(JoinState.CONFLICT, now)
                return []
        return self._complete_or_challenge(now) if has_all_ranks else []

    def _has_all_ranks(self, now: float) -> bool:
        """Return whether enough participants are live to form the job, and no more are expected."""
        live_count = 1 + len(self._last_heard_at)
        if live_count >= self._leader_info.size:
            # The fastest participants must not be taken for the whole job while others are about to join or respond.
            expects_more = self._pending_challenges or live_count < self._task_count
            idle_s = now - max(self._last_join_at, self._state_entered_at)
            return not expects_more or idle_s > self._timeouts.last_call_s
        if not self._is_open_ended or self._pending_challenges:
            return False
        if now - self._last_join_at < self._timeouts.open_ended_idle_s:
            return False
        ranks = {info.rank for info in self.get_live_infos()}
        return live_count > 1 and self._leader_info.size % live_count == 0 and ranks == set(range(live_count))

    def _recheck_conflict(self, has_all_ranks: bool, now: float) -> None:
        """After the last call, which is twice as long if ranks are missing, raise the conflict or resume JOINING."""
        elapsed_s = now - self._state_entered_at
        if elapsed_s <= self._timeouts.last_call_s * (1 if has_all_ranks else 2):
            return
        conflict = membership.find_conflict(self.get_live_infos())
        if not conflict:
            self._enter_state(JoinState.JOINING, now)
        elif conflict.code != Code.LAUNCH_RDZV_ID or elapsed_s >= self._timeouts.second_job_s:
            raise create_error(conflict)

    def _complete_or_challenge(self, now: float) -> list[str]:
        """Enter COMPLETE if all participants were heard from recently. Otherwise challenge the stale ones."""
        max_age_s = self._timeouts.record_fresh_s if self.state is JoinState.JOINING else self._challenge_round_s
        stale_ids = [
            participant_id for participant_id, heard_at in self._last_heard_at.items() if heard_at < now - max_age_s
        ]
        if not stale_ids:
            self._enter_state(JoinState.COMPLETE, now)
            return []
        if self.state is JoinState.CHALLENGING:
            self._challenge_round_s *= 2  # so that a job in which every round is slow still completes
        return self._start_challenge(stale_ids, now)

    def _start_challenge(self, participant_ids: list[str], now: float) -> list[str]:
        self.challenge_number += 1
        for participant_id in participant_ids:
            del self._last_heard_at[participant_id]
            self._pending_challenges[participant_id] = self.challenge_number
        self._enter_state(JoinState.CHALLENGING, now)
        return participant_ids

    def _enter_state(self, state: JoinState, now: float) -> None:
        log.debug(
            "join phase: %s -> %s (%d of %d live, %d challenged)",
            self.state.name,
            state.name,
            1 + len(self._last_heard_at),
            self._leader_info.size,
            len(self._pending_challenges),
        )
        self.state = state
        self._state_entered_at = now
