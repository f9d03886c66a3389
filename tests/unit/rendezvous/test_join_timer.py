"""The join deadline, the progress notices and the derived timeouts, on a simulated clock."""

import pytest

from netpick import LaunchError
from netpick.model import Diagnosis
from netpick.rendezvous import JoinTimer, RendezvousTimeouts
from netpick.rendezvous.messages import WaitStatus
from tests.support.rendezvous_context import make_context


def collect_notices(caplog, has_evidence, code="launch-missing", log_progress=True, **context_fields):
    """Return the log line at each second of a 200 s wait that has one."""
    context, notices = make_context(timeout_s=1000, **context_fields), {}
    status = WaitStatus("rank 1", Diagnosis(code, "a firewall."), has_evidence)
    with caplog.at_level("INFO", "netpick"):
        for now in range(200):
            context.check_join_timeout(now, lambda elapsed_s: status, log_progress=log_progress)
            if caplog.messages:
                (notices[now],) = caplog.messages
            caplog.clear()
    return notices


def get_elapsed_status(elapsed_s):
    return WaitStatus("rank 1", Diagnosis("launch-missing", f"{elapsed_s:.0f} s"))


def test_notices_are_informational_without_evidence(caplog):
    assert collect_notices(caplog, has_evidence=False) == {
        now: f"netpick: still waiting for rank 1 ({now} s so far)." for now in (4, 10, 40, 160)
    }


def test_first_notice_is_informational_even_with_evidence(caplog):
    notices = collect_notices(caplog, has_evidence=True)
    assert notices[4] == "netpick: still waiting for rank 1 (4 s so far)."
    assert notices[10] == "netpick: still waiting: a firewall. [launch-missing]"


def test_loopback_master_is_a_warning_from_the_first_notice(caplog):
    notices = collect_notices(caplog, has_evidence=True, code="meeting-loopback")
    assert notices[4] == "netpick: still waiting: a firewall. [meeting-loopback]"


def test_notices_can_be_disabled(caplog):
    assert collect_notices(caplog, has_evidence=True, log_progress=False) == {}


def test_injected_timeouts_set_the_notice_schedule(caplog):
    timeouts = RendezvousTimeouts(first_notice_s=1, second_notice_s=20, max_notice_interval_s=70)
    assert list(collect_notices(caplog, has_evidence=False, timeouts=timeouts)) == [1, 20, 80, 150]


def test_no_notice_is_due_just_before_the_deadline():
    assert JoinTimer(4.4, 0).poll_notice(4, RendezvousTimeouts()) is None


def test_excluded_time_moves_the_deadline_and_is_not_reported():
    timer = JoinTimer(5, 0)
    timer.exclude_time(12)
    timer.check_deadline(16.9, get_elapsed_status)
    with pytest.raises(LaunchError, match="netpick: 5 s"):
        timer.check_deadline(17, get_elapsed_status)


def test_grace_period_delays_the_error_and_is_not_reported():
    timer = JoinTimer(5, 0)
    timer.check_deadline(6.9, get_elapsed_status, grace_s=2)
    with pytest.raises(LaunchError, match="netpick: 5 s"):
        timer.check_deadline(7, get_elapsed_status, grace_s=2)


@pytest.mark.parametrize(("timeout_s", "expected_s"), [(1, 5), (12, 12), (600, 30)])
def test_peer_timeout_is_the_clamped_join_timeout(timeout_s, expected_s):
    assert make_context(timeout_s=timeout_s).peer_timeout_s == expected_s


@pytest.mark.parametrize(("size", "expected_s"), [(2, 0.51), (200, 1.5), (100_000, 10)])
def test_liveness_interval_grows_with_the_job_up_to_a_third_of_the_peer_timeout(size, expected_s):
    assert make_context(size=size).liveness_interval_s == pytest.approx(expected_s)


def collect_changing_notices(caplog, get_status):
    """Return the log line at each second of a 200 s wait that has one. `get_status` takes the elapsed seconds."""
    context, notices = make_context(timeout_s=1000), {}
    with caplog.at_level("INFO", "netpick"):
        for now in range(200):
            context.check_join_timeout(now, get_status)
            notices.update(dict.fromkeys([now] * len(caplog.messages), "".join(caplog.messages)))
            caplog.clear()
    return notices


def test_a_diagnosis_is_logged_once_and_then_only_its_changed_lines(caplog):
    def get_status(elapsed_s):
        lines = (f"Present: {2 if elapsed_s < 100 else 3}.", "Check the logs.")
        return WaitStatus("rank 3", Diagnosis("launch-missing", "missing.", lines), has_evidence=elapsed_s >= 13)

    assert collect_changing_notices(caplog, get_status) == {
        4: "netpick: still waiting for rank 3 (4 s so far).",
        10: "netpick: still waiting for rank 3 (10 s so far).",
        13: "netpick: still waiting: missing. [launch-missing]\n  Present: 2.\n  Check the logs.",
        40: "netpick: still waiting for rank 3 (40 s so far).",
        160: "netpick: still waiting: missing. [launch-missing]\n  Present: 3.",
    }
