"""The join deadline of an inferred launch, which counts from the last arrival."""

import pytest

from netpick.rendezvous import JoinTimer


@pytest.mark.parametrize(
    ("idle_timeout_s", "arrival_times", "expected_deadline"),
    [(60, [], 60), (60, [50, 100], 160), (60, [1790], 1800), (None, [50], 1800)],
)
def test_each_arrival_restarts_the_idle_timeout(idle_timeout_s, arrival_times, expected_deadline):
    timer = JoinTimer(1800, 0, idle_timeout_s)
    for now in arrival_times:
        timer.record_progress(now)
    assert timer.deadline == expected_deadline
