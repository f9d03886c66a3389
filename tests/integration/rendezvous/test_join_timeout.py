"""What can happen during the join phase: stalls, outages, a slow resolver and signals."""

import os
import signal
import subprocess
import time

import pytest

import netpick
from netpick.host import interfaces
from tests.support import Cluster, build_nft_command
from tests.support.helpers import (
    UNSHAPED_NETWORK,
    assert_trained_on,
    configure_with_leak_check,
    get_return_values,
    make_training_job,
)
from tests.support.timeouts import override_timeouts

TWO_HOSTS = Cluster(2, [UNSHAPED_NETWORK])
THREE_HOSTS = Cluster(3, [UNSHAPED_NETWORK])


@pytest.mark.parametrize(("failing_rank", "failure"), [(0, "outage"), (1, "outage"), (0, "stall")])
def test_job_survives_a_stall_or_outage_that_is_shorter_than_its_timeout(run_cluster, failing_rank, failure):
    def run_rank(rank):
        override_timeouts(min_peer_s=2.0, max_peer_s=2.0, outage_s=1)  # so that a 4 s failure exceeds all of these
        if rank.rank == failing_rank:
            pid = os.getpid()
            start_command, end_command = {
                "outage": (build_nft_command("iifname eth0 drop"), "nft flush ruleset"),
                "stall": (f"kill -STOP {pid}", f"kill -CONT {pid}"),
            }[failure]
            script = f"sleep 1; {start_command}; sleep 3; touch /run/cluster/late; sleep 1; {end_command}"
            subprocess.Popen(["bash", "-c", script])
        if rank.rank == 2:
            rank.wait_for_event("late")  # so it joins during the failure
        return make_training_job()(rank)

    assert_trained_on(get_return_values(run_cluster(THREE_HOSTS, run_rank)), 3, "eth0")


def test_suspended_leader_is_reported_at_the_timeout(run_cluster):
    def run_rank(rank):
        if rank.rank == 0:
            subprocess.Popen(["bash", "-c", f"sleep 1; kill -STOP {os.getpid()}"])
        return configure_with_leak_check(timeout=3).warnings

    results = run_cluster(THREE_HOSTS, run_rank, absent_hosts=[2], unawaited_ranks=[0])
    ((warning,),) = get_return_values(results[1:])
    assert "the leader at 10.0.0.1:29500 stopped answering" in warning and "[meeting-leader-lost]" in warning


def test_pending_name_lookup_extends_the_timeout(run_cluster):
    def run_rank(rank):
        resolve_hostname = interfaces.resolve_hostname
        interfaces.resolve_hostname = lambda name: time.sleep(1.5) or resolve_hostname(name)
        return netpick.configure(timeout=1).nnodes

    assert get_return_values(run_cluster(TWO_HOSTS, run_rank)) == [2, 2]


@pytest.mark.parametrize("signalled_rank", [0, 1])
def test_exception_from_the_users_signal_handler_propagates(run_cluster, signalled_rank):
    def raise_timeout(signal_number, frame):
        raise TimeoutError("from the user's handler")

    def run_rank(rank):
        if rank.rank == signalled_rank:
            signal.signal(signal.SIGALRM, raise_timeout)
            signal.alarm(1)
        configure_with_leak_check(timeout=2)

    results = run_cluster(THREE_HOSTS, run_rank, absent_hosts=[2])
    assert repr(results[signalled_rank].error) == repr(TimeoutError("from the user's handler"))
    if signalled_rank == 0:  # a lost leader is a failure of netpick, so the other rank falls back
        assert results[1].error is None and "[meeting-rank-lost]" in results[1].log
    else:
        assert isinstance(results[0].error, netpick.NetpickError)
