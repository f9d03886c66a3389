"""A participant's phases and deadlines, on a simulated clock."""

import pytest

from netpick import NetpickError
from netpick.model import Diagnosis
from netpick.rendezvous.messages import MessageKind, WaitStatus
from netpick.rendezvous.participant_state import ParticipantPhase, ParticipantState, validate_heartbeat
from tests.support.rendezvous_context import make_context, make_heartbeat

STORE_ADDRESS = "10.0.0.1:29500"


def make_state(is_joining=True, **context_fields):
    return ParticipantState(
        make_context(**context_fields), "p", make_heartbeat(is_joining=is_joining), STORE_ADDRESS, 0
    )


def make_active_state():
    state = make_state()
    state.record_message(MessageKind.REQUEST)
    return state


def test_heartbeat_that_ends_the_join_phase_activates_the_participant():
    state = make_state()
    state.record_heartbeat(make_heartbeat(sequence_number=2), 1)
    assert state.phase is ParticipantPhase.JOINING
    state.record_heartbeat(make_heartbeat(sequence_number=3, is_joining=False), 2)
    assert state.phase is ParticipantPhase.ACTIVE


def test_heartbeats_do_not_activate_a_late_participant():
    state = make_state(is_joining=False)
    state.record_heartbeat(make_heartbeat(sequence_number=2, is_joining=False), 1)
    assert state.phase is ParticipantPhase.LATE


@pytest.mark.parametrize("is_joining", [True, False])
@pytest.mark.parametrize("kind", [MessageKind.REQUEST, MessageKind.WARNING, MessageKind.NODE_CONFIG, MessageKind.ABORT])
def test_any_message_but_a_challenge_activates_the_participant(kind, is_joining):
    state = make_state(is_joining)
    state.record_message(MessageKind.CHALLENGE)
    assert not state.is_active
    state.record_message(kind)
    assert state.is_active


def test_reconnect_keeps_the_inbox_position_and_updates_the_address():
    state = make_state()
    state.record_message(MessageKind.CHALLENGE)
    state.record_connection(make_heartbeat(sequence_number=50), "10.1.0.1:29500", 20)
    assert (state.next_inbox_key, state.leader_label) == ("/netpick/p/2", "the leader at 10.1.0.1:29500")


def test_restarted_leader_has_another_session():
    state = make_state()
    assert state.is_same_session(make_heartbeat(sequence_number=9))
    assert not state.is_same_session(make_heartbeat(session_id="restarted"))


def test_peer_timeout_does_not_apply_during_the_join_phase():
    assert not make_state().has_leader_timed_out(500)


def test_only_a_changed_heartbeat_restarts_the_peer_timeout():
    state, heartbeat = make_active_state(), make_heartbeat(sequence_number=2)
    state.record_heartbeat(heartbeat, 10)
    state.record_heartbeat(heartbeat, 35)
    assert (state.has_leader_timed_out(40), state.has_leader_timed_out(40.1)) == (False, True)


def test_time_in_a_request_handler_does_not_count_towards_the_peer_timeout():
    state = make_active_state()
    state.restart_leader_timeout(100)
    assert not state.has_leader_timed_out(129)


@pytest.mark.parametrize(
    ("phase", "after_timeout", "after_close"),
    [
        (ParticipantPhase.JOINING, True, False),
        (ParticipantPhase.LATE, True, True),
        (ParticipantPhase.ACTIVE, False, False),
    ],
)
def test_phase_decides_whether_to_reconnect(phase, after_timeout, after_close):
    state = make_state()
    state.phase = phase
    assert (state.should_reconnect(is_timeout=True), state.should_reconnect(is_timeout=False)) == (
        after_timeout,
        after_close,
    )


def test_second_claimant_of_rank_zero_reconnects_when_its_local_leader_closes():
    assert make_state(claims_leadership=True).should_reconnect(is_timeout=False)


@pytest.mark.parametrize(
    ("size", "uses_agent_store", "expected_s"), [(16, False, 0.58), (100, False, 4.0), (100, True, 1.0)]
)
def test_large_job_polls_the_leaders_own_store_less_often(size, uses_agent_store, expected_s):
    assert make_state(size=size, uses_agent_store=uses_agent_store).get_next_poll_time(0) == pytest.approx(expected_s)


def test_join_deadline_limits_the_poll_time_only_until_active():
    state = make_state(timeout_s=10)
    assert state.get_next_poll_time(10.5) == pytest.approx(10.7)
    state.record_message(MessageKind.REQUEST)
    assert state.get_next_poll_time(10.5) == pytest.approx(11.015)


def test_wait_status_is_the_leaders_while_its_heartbeat_is_fresh():
    state, leader_status = make_state(), WaitStatus("rank 2", Diagnosis("launch-missing", "rank 2 is missing."))
    assert state.get_wait_status(1, 1).waiting_for == f"rank 0 at {STORE_ADDRESS}"
    state.record_heartbeat(make_heartbeat(sequence_number=2, wait_status=leader_status), 5)
    assert state.get_wait_status(6.5, 6.5) == leader_status
    stale_status = state.get_wait_status(6.6, 6.6)
    assert (stale_status.diagnosis.code, stale_status.has_evidence) == ("meeting-leader-lost", True)


@pytest.mark.parametrize(
    ("heartbeat", "code"),
    [(make_heartbeat(job_id="job 2"), "meeting-other-job"), (make_heartbeat(join_format=1), "launch-mixed")],
)
def test_heartbeat_of_another_job_or_format_is_an_error(heartbeat, code):
    with pytest.raises(NetpickError) as caught:
        validate_heartbeat(make_context(job_id="job 1"), heartbeat, STORE_ADDRESS)
    assert caught.value.code == code


@pytest.mark.parametrize(
    ("own_job_id", "leader_job_id", "uses_agent_store"),
    [("job 1", "job 1", False), ("", "job 2", False), ("job 1", "", False), ("job 1", "job 2", True)],
)
def test_job_ids_must_match_only_if_both_are_known_outside_an_agent_store(own_job_id, leader_job_id, uses_agent_store):
    context = make_context(job_id=own_job_id, uses_agent_store=uses_agent_store)
    validate_heartbeat(context, make_heartbeat(job_id=leader_job_id), STORE_ADDRESS)
