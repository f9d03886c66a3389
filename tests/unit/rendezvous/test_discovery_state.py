"""Endpoint statuses, retry delays and deadlines during store discovery, on a simulated clock."""

import errno
import ssl

import pytest

from netpick.model import Diagnosis, codec
from netpick.rendezvous.discovery_state import Backoff, DiscoveryState, StoreSnapshot
from netpick.rendezvous.endpoint_status import EndpointStatus
from netpick.rendezvous.messages import WaitStatus
from netpick.store.protocol import ProtocolError, TlsRequiredError
from tests.support.rendezvous_context import make_context, make_heartbeat

ENDPOINT = ("10.0.0.1", 29500)


def make_state(context=None, has_skipping_rank=False):
    return DiscoveryState(context or make_context(), lambda client_count: has_skipping_rank)


def make_snapshot(heartbeat=None, joined=None, torch_client_count=None):
    return StoreSnapshot(heartbeat and codec.encode(heartbeat), joined, torch_client_count)


def record_failed_attempt(state, error, is_accepted):
    state.record_connecting(ENDPOINT)
    if is_accepted:
        state.record_connected(ENDPOINT)
    state.record_error(ENDPOINT, error, 0)


def classify_snapshot(state, snapshot, now=0, endpoint=ENDPOINT, accept_leaderless=False):
    state.record_snapshot(endpoint, snapshot, accept_leaderless, now)
    return state.statuses[endpoint]


def get_wait_status(elapsed_s):
    return WaitStatus("rank 0", Diagnosis("meeting-dropped", f"no response in {elapsed_s:.0f} s."))


@pytest.mark.parametrize(
    ("error", "is_accepted", "expected"),
    [
        (ConnectionRefusedError(), False, EndpointStatus.REFUSED),
        (ConnectionResetError(), False, EndpointStatus.REFUSED),
        (TimeoutError(), False, EndpointStatus.DROPPED),
        (OSError(errno.ENETUNREACH, ""), False, EndpointStatus.NO_ROUTE),
        (OSError(errno.EAFNOSUPPORT, ""), False, EndpointStatus.NO_ROUTE),
        (OSError(errno.EHOSTUNREACH, ""), False, EndpointStatus.REJECTED),
        (TimeoutError(), True, EndpointStatus.NO_RESPONSE),
        (ConnectionResetError(), True, EndpointStatus.CLOSED),
        (ProtocolError(), True, EndpointStatus.PROTOCOL_MISMATCH),
    ],
)
def test_error_sets_the_endpoint_status(error, is_accepted, expected):
    state = make_state()
    record_failed_attempt(state, error, is_accepted)
    assert state.statuses == {ENDPOINT: expected} and not state.has_store(ENDPOINT)


@pytest.mark.parametrize("error", [ProtocolError(), ConnectionResetError()])
def test_retry_keeps_a_non_store_response_until_it_has_an_outcome(error):
    state = make_state()
    record_failed_attempt(state, error, is_accepted=True)
    previous_statuses = dict(state.statuses)
    state.record_connecting(ENDPOINT)
    state.record_connected(ENDPOINT)
    assert state.statuses == previous_statuses


@pytest.mark.parametrize(
    ("context_fields", "snapshot", "expected"),
    [
        ({}, make_snapshot(make_heartbeat()), EndpointStatus.LEADER_FOUND),
        ({}, make_snapshot(), EndpointStatus.NO_LEADER),
        ({}, make_snapshot(torch_client_count=b"1"), EndpointStatus.STORE_IN_USE),
        ({"is_diagnostic": True}, make_snapshot(make_heartbeat()), EndpointStatus.JOB_RENDEZVOUS),
        ({"is_diagnostic": True}, make_snapshot(make_heartbeat(is_diagnostic=True)), EndpointStatus.LEADER_FOUND),
        (
            {"is_diagnostic": True, "uses_agent_store": True},
            make_snapshot(make_heartbeat()),
            EndpointStatus.LEADER_FOUND,
        ),
        ({"uses_c10d": True}, make_snapshot(make_heartbeat(is_torchrun_worker=True)), EndpointStatus.STORE_IN_USE),
        ({"uses_c10d": True}, make_snapshot(), EndpointStatus.STORE_IN_USE),
        ({"uses_c10d": True}, StoreSnapshot(b"", None, None), EndpointStatus.NO_LEADER),
    ],
)
def test_store_keys_set_the_endpoint_status(context_fields, snapshot, expected):
    state = make_state(make_context(**context_fields))
    assert classify_snapshot(state, snapshot) is expected and state.has_store(ENDPOINT)


def test_leader_accepts_a_store_without_a_heartbeat():
    snapshot = make_snapshot(torch_client_count=b"2")
    assert classify_snapshot(make_state(), snapshot, accept_leaderless=True) is EndpointStatus.LEADER_FOUND


def test_only_the_master_port_can_be_in_use():
    snapshot = make_snapshot(torch_client_count=b"2")
    assert classify_snapshot(make_state(), snapshot, endpoint=("10.0.0.1", 29400)) is EndpointStatus.NO_LEADER


@pytest.mark.parametrize(
    ("has_skipping_rank", "joined", "now", "expected"),
    [
        (True, None, 1.1, EndpointStatus.STORE_IN_USE),
        (True, None, 0.9, EndpointStatus.NO_LEADER),
        (True, b"", 1.1, EndpointStatus.NO_LEADER),
        (False, None, 1.1, EndpointStatus.NO_LEADER),
    ],
)
def test_agent_store_is_in_use_only_with_a_skipping_rank_and_no_earlier_join(has_skipping_rank, joined, now, expected):
    state = make_state(make_context(uses_agent_store=True), has_skipping_rank)
    assert classify_snapshot(state, make_snapshot(joined=joined, torch_client_count=b"3"), now) is expected


@pytest.mark.parametrize(("timeout_s", "release_s"), [(600, 3), (2, 1)])
def test_store_in_use_gets_time_to_be_released(timeout_s, release_s):
    state = make_state(make_context(timeout_s=timeout_s))
    assert not state.has_store_stayed_in_use(0.5)
    classify_snapshot(state, make_snapshot(torch_client_count=b"1"), 0.5)
    assert not state.has_store_stayed_in_use(0.4 + release_s)
    assert state.has_store_stayed_in_use(0.6 + release_s)


@pytest.mark.parametrize(
    ("now", "is_resolved", "expected_deadline"),
    [(0.4, False, 1), (0.9, False, 2.9), (59, False, 61), (60, False, 1), (0.9, True, 1)],
)
def test_pending_lookup_extends_the_deadline_for_up_to_a_minute(now, is_resolved, expected_deadline):
    context = make_context(timeout_s=1)
    state = make_state(context)
    state.is_scanning = True
    if is_resolved:
        state.record_lookup("node0", [])
    state.update_timer(now)
    assert context.join_timer.deadline == pytest.approx(expected_deadline)


def test_failed_lookup_keeps_the_previous_addresses():
    state = make_state()
    state.record_lookup("node0", ["10.0.0.1"])
    state.record_lookup("node0", [])
    assert state.resolved_addresses == ["10.0.0.1"]


def test_refused_endpoint_is_retried_with_exponential_backoff():
    backoff = Backoff(job_size=8)
    delays_s = [backoff.get_reconnect_delay_s(EndpointStatus.REFUSED) for _ in range(20)]
    assert delays_s == sorted(delays_s) and (delays_s[0], delays_s[-1]) == pytest.approx((0.0039, 0.024))


def test_other_programs_and_busy_stores_are_polled_slowly():
    assert Backoff(job_size=8).get_reconnect_delay_s(EndpointStatus.PROTOCOL_MISMATCH) == 0.25
    assert Backoff(job_size=8).get_poll_delay_s(EndpointStatus.STORE_IN_USE) == 0.1
    assert Backoff(job_size=8).get_poll_delay_s(EndpointStatus.NO_LEADER) < 0.01


@pytest.mark.parametrize(
    ("errors", "is_lasting"),
    [
        ([TlsRequiredError()], True),
        ([ssl.SSLCertVerificationError(), ConnectionResetError()], True),
        ([TlsRequiredError(), ConnectionRefusedError()], False),  # the earlier job has exited
        ([ssl.SSLError(), ssl.SSLEOFError()], False),  # the peer does not speak TLS
    ],
)
def test_tls_mismatch_counts_once_it_outlasts_an_exiting_job(errors, is_lasting):
    state = make_state()
    for error in errors:
        state.record_connecting(ENDPOINT)
        state.record_error(ENDPOINT, error, 1)
    assert state.find_lasting_tls_mismatch(3.9) is None
    assert state.find_lasting_tls_mismatch(4.1) == (ENDPOINT if is_lasting else None)
