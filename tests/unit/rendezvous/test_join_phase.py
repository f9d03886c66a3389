"""Races in the leader's join phase, on a simulated clock."""

import random

import pytest
from msgspec.structs import replace

from netpick import LaunchError, NetpickError
from netpick.model import ParticipantInfo
from netpick.rendezvous import RendezvousTimeouts
from netpick.rendezvous.join_phase import JoinPhase, JoinState


def make_info(rank, size=3, **fields):
    return ParticipantInfo(f"node{rank}", f"id{rank}", size, rank, **fields)


def make_launcher_infos(*node_indices):
    """Return one launcher without a node rank on each of `node_indices`, keyed by participant id."""
    return {
        f"{node_index}.{index}": replace(make_info(node_index, 2, per_node=True), rank=None)
        for index, node_index in enumerate(node_indices)
    }


def make_join_phase(size=3, is_open_ended=False, task_count=0, **leader_fields):
    return JoinPhase(make_info(0, size, **leader_fields), 0.0, is_open_ended, task_count)


def join_participants(phase, now, **participants):
    """Record a join for each participant id, given its rank or its whole info. Return the ids that are challenged."""
    size = phase.get_live_infos()[0].size
    for participant_id, rank_or_info in participants.items():
        info = make_info(rank_or_info, size) if isinstance(rank_or_info, int) else rank_or_info
        phase.record_join(participant_id, info, now)
    return phase.advance_state(now)


def respond_to_challenge(phase, now, *participant_ids):
    """Record responses to the latest challenge. Return the ids that are challenged next."""
    for participant_id in participant_ids:
        phase.record_challenge_response(participant_id, phase.challenge_number, now)
    return phase.advance_state(now)


def get_final_ids(phase):
    """Return the participant ids if the join phase is complete, and None otherwise."""
    return phase.get_live_ids() if phase.state is JoinState.COMPLETE else None


def get_abort_diagnosis(phase, now):
    with pytest.raises(NetpickError) as caught:
        phase.advance_state(now)
    return caught.value.diagnosis


@pytest.fixture
def stale_phase():
    """Participant a joined 60 s before b, and has just been challenged."""
    phase = make_join_phase()
    assert (join_participants(phase, 0, a=1), join_participants(phase, 60, b=2)) == ([], ["a"])
    return phase


def test_ranks_that_start_together_need_no_challenge():
    phase = make_join_phase()
    assert join_participants(phase, 0.1, a=1) == join_participants(phase, 0.2, b=2) == []
    assert get_final_ids(phase) == ["a", "b"]


def test_rank_with_a_stale_record_must_respond_to_a_challenge(stale_phase):
    assert not stale_phase.is_waiting_for_ranks(60.5) and not get_final_ids(stale_phase)
    respond_to_challenge(stale_phase, 60.6, "a")
    assert get_final_ids(stale_phase) == ["b", "a"]


def test_injected_timeouts_decide_which_records_are_stale():
    phase = JoinPhase(make_info(0), 0.0, timeouts=RendezvousTimeouts(record_fresh_s=100))
    assert join_participants(phase, 0, a=1) == join_participants(phase, 60, b=2) == []
    assert get_final_ids(phase) == ["a", "b"]


def test_dead_rank_is_missing_until_it_restarts(stale_phase):
    assert stale_phase.advance_state(62) == [] and stale_phase.is_waiting_for_ranks(62)
    assert [info.rank for info in stale_phase.get_live_infos()] == [0, 2]
    join_participants(stale_phase, 90, restarted=1)
    respond_to_challenge(stale_phase, 90.6, *stale_phase.advance_state(90.5))
    stale_phase.advance_state(91)
    assert get_final_ids(stale_phase) == ["restarted", "b"]


def test_rank_that_restarts_immediately_is_not_a_duplicate():
    phase = make_join_phase()
    assert join_participants(phase, 0, dead=1, restarted=1, b=2) == ["dead", "restarted", "b"]
    respond_to_challenge(phase, 0.1, "restarted", "b")
    phase.advance_state(0.5)
    assert get_final_ids(phase) == ["restarted", "b"]


def test_rank_that_restarts_after_responding_is_not_a_duplicate():
    phase = make_join_phase()
    join_participants(phase, 0, first=1, second=1)
    respond_to_challenge(phase, 0.1, "second")
    assert join_participants(phase, 30, third=1, b=2) == ["second", "third", "b"]
    respond_to_challenge(phase, 30.1, "third", "b")
    phase.advance_state(30.5)
    assert get_final_ids(phase) == ["third", "b"]


def test_response_to_an_earlier_challenge_or_from_an_unknown_id_is_ignored(stale_phase):
    stale_phase.record_challenge_response("a", stale_phase.challenge_number - 1, 60.1)
    respond_to_challenge(stale_phase, 60.1, "unknown")
    assert not get_final_ids(stale_phase)


def test_rejoin_after_an_outage_keeps_the_id_and_counts_as_a_response(stale_phase):
    join_participants(stale_phase, 60.5, a=1)
    assert get_final_ids(stale_phase) == ["b", "a"]


def test_slow_challenge_rounds_are_repeated_a_bounded_number_of_times(stale_phase):
    challenged_ids, round_count = ["a"], 0
    while challenged_ids:  # every response takes 35 s
        round_count += 1
        challenged_ids = respond_to_challenge(stale_phase, 60 + 35 * round_count, *challenged_ids)
    assert get_final_ids(stale_phase) and round_count == 4


@pytest.mark.parametrize(
    ("conflicting_info", "code"),
    [
        (replace(make_info(1), node_id="other"), "launch-duplicate-rank"),
        (replace(make_info(0), node_id="other"), "launch-two-masters"),
        (make_info(1), "launch-shared-rank"),
        (make_info(2, purpose="choose (protocol 4)"), "launch-skipped"),
        (make_info(3), "launch-rank-range"),
        (make_info(2, size=4), "launch-world-size"),
        (make_info(2, purpose="bench"), "launch-mixed"),
        (make_info(2, size=4, rdzv_id="1732"), "meeting-other-job"),
        (make_info(2, purpose="watch"), "launch-skipped"),
    ],
)
def test_conflict_between_live_participants_aborts(conflicting_info, code):
    phase = make_join_phase(rdzv_id="1731")
    respond_to_challenge(phase, 0.01, *join_participants(phase, 0, a=1, b=conflicting_info))
    assert get_abort_diagnosis(phase, 1).code == code


def test_conflict_names_ranks_that_join_during_the_last_call():
    phase = make_join_phase(size=4)
    respond_to_challenge(phase, 0.01, *join_participants(phase, 0, a=1, b=1))
    join_participants(phase, 0.3, c=1)
    assert get_abort_diagnosis(phase, 0.5).lines[0].startswith("rank 1: 3 processes")


def test_conflict_is_cleared_when_a_participant_leaves():
    phase = make_join_phase()
    respond_to_challenge(phase, 0.01, *join_participants(phase, 0, a=1, duplicate=1))
    phase.record_leave("duplicate")
    assert phase.advance_state(0.95) == [] and phase.state is JoinState.JOINING
    join_participants(phase, 1, b=2)
    assert get_final_ids(phase) == ["a", "b"]


def test_extra_node_is_detected_after_completion():
    phase = make_join_phase(size=2, per_node=True)
    info = replace(make_info(1, 2, per_node=True), rank=None)
    join_participants(phase, 0, a=info)
    for participant_id, late_info in {"a": info, "doctor": replace(info, purpose="doctor"), "left": info}.items():
        phase.record_join(participant_id, late_info, 0.1)
    phase.record_leave("left")
    phase.check_extra_nodes()
    phase.record_join("extra", replace(info, node_id="id2"), 0.2)
    with pytest.raises(LaunchError, match="launch-too-many"):
        phase.check_extra_nodes()


def test_first_responses_to_a_challenge_do_not_complete_the_job():
    phase = make_join_phase(size=2, per_node=True)
    first_id, second_id = join_participants(phase, 0, **make_launcher_infos(1, 2))
    respond_to_challenge(phase, 0.01, first_id)
    respond_to_challenge(phase, 0.02, second_id)
    assert get_abort_diagnosis(phase, 1).code == "launch-too-many"


def test_two_tasks_of_one_node_do_not_count_as_two_nodes():
    phase = make_join_phase(size=2, task_count=4, per_node=True)
    join_participants(phase, 0, **make_launcher_infos(0))
    respond_to_challenge(phase, 0.21, *join_participants(phase, 0.2, **make_launcher_infos(1, 1)))
    assert get_abort_diagnosis(phase, 1).code == "launch-tasks-per-node"


def test_tasks_without_a_launcher_delay_the_job_only_by_the_last_call():
    phase = make_join_phase(size=2, task_count=4, per_node=True)
    join_participants(phase, 0, **make_launcher_infos(1))
    assert phase.advance_state(0.5) == [] and get_final_ids(phase) == ["1.0"]


@pytest.mark.parametrize(("second_job_joins", "code"), [(False, "launch-rdzv-id"), (True, "meeting-other-job")])
def test_different_rdzv_ids_abort_only_after_waiting_for_a_second_job(second_job_joins, code):
    phase = make_join_phase(size=2, rdzv_id="a")
    respond_to_challenge(phase, 0.01, *join_participants(phase, 0, b1=make_info(1, 2, rdzv_id="b")))
    assert phase.advance_state(2) == []
    if second_job_joins:
        phase.record_join("b0", make_info(0, 2, rdzv_id="b"), 5)
    assert get_abort_diagnosis(phase, 5).code == code


@pytest.mark.parametrize(
    ("ranks", "is_complete"), [([1], True), ([1, 2, 3], True), ([], False), ([2], False), ([1, 2], False)]
)
def test_open_ended_join_completes_when_idle_and_the_node_count_divides_the_size(ranks, is_complete):
    phase = make_join_phase(size=8, is_open_ended=True)
    assert join_participants(phase, 0, **{str(rank): rank for rank in ranks}) == phase.advance_state(2.9) == []
    respond_to_challenge(phase, 3.2, *phase.advance_state(3.1))
    assert (phase.state is JoinState.COMPLETE) == is_complete


def test_randomly_restarting_ranks_never_abort_and_eventually_complete():
    size, failure_step_count = 5, 30
    for seed in range(100):
        rng = random.Random(seed)
        phase, now, live_id_by_rank = make_join_phase(size), 0.0, {}
        for step in range(2 * failure_step_count):
            can_fail = step < failure_step_count
            rank = rng.randrange(1, size) if can_fail else 1 + step % (size - 1)
            joining = {}
            if rank in live_id_by_rank and can_fail:
                del live_id_by_rank[rank]
                now += 1.5  # the time to restart a process
            elif rank not in live_id_by_rank:
                live_id_by_rank[rank] = f"{rank}.{step}"
                joining = {live_id_by_rank[rank]: rank}
            now += rng.choice([0.001, 0.1, 2, 40] if can_fail else [0.1])
            challenged_ids = join_participants(phase, now, **joining)
            while challenged_ids:
                responding_ids = [each for each in challenged_ids if each in live_id_by_rank.values()]
                challenged_ids = respond_to_challenge(phase, now, *responding_ids)
            if get_final_ids(phase):
                break
        assert sorted(participant_id[0] for participant_id in get_final_ids(phase)) == ["1", "2", "3", "4"], seed
