"""Exceptions inside netpick itself, as from a bug or a sandbox. The job falls back to its own settings."""

import errno
import socket
import threading
from unittest import mock

import psutil
import pytest
from torch.distributed import TCPStore

import netpick
from netpick.host import interfaces
from netpick.probe import connectivity_check
from netpick.rendezvous import leader, membership, participant
from netpick.selection.decider import Decider
from netpick.store import server
from tests.support import Cluster, training
from tests.support.helpers import (
    TWO_HOST_CLUSTER,
    assert_trained_on,
    get_return_values,
    make_cli_job,
    make_training_job,
)

THREE_HOST_CLUSTER = Cluster(3, TWO_HOST_CLUSTER.networks)
INTERNAL_ERROR = "internal error. [netpick-internal]"


def raise_permission_error(*args, **kwargs):
    raise PermissionError(errno.EPERM, "Operation not permitted")


def deny_calls(owner, attribute):
    """Make `owner.attribute` raise PermissionError for the rest of this forked rank's life."""
    mock.patch.object(owner, attribute, raise_permission_error).start()


@pytest.mark.parametrize(
    ("failing_rank", "owner", "attribute"),
    [
        (2, interfaces, "list_interfaces"),
        (0, interfaces, "list_interfaces"),
        (2, connectivity_check.ConnectivityChecker, "check_connectivity"),
        (0, Decider, "make_decision"),
        (0, membership, "find_conflict"),
        (0, membership, "assign_ranks"),
        (0, leader.LeaderSession, "send_node_configs"),
        (2, participant, "encode_payload"),
        (2, participant.SessionKeys, "get_reply_key"),
    ],
)
def test_an_error_on_one_rank_during_the_rendezvous_makes_all_fall_back(run_cluster, failing_rank, owner, attribute):
    def job(rank):
        if rank.rank == failing_rank:
            deny_calls(owner, attribute)
        return make_training_job()(rank)

    reports = get_return_values(run_cluster(THREE_HOST_CLUSTER, job))
    assert_trained_on(reports, 3, "eth0")
    for report in reports:
        warning = report["choice"].warnings[0]
        assert f"goes on with its own settings: {INTERNAL_ERROR}" in warning
        assert "Operation not permitted" in warning


@pytest.mark.parametrize(
    ("failing_rank", "owner", "attribute"),
    [(0, socket, "socketpair"), (2, threading.Thread, "start"), (0, server, "enable_reset_on_close")],
)
def test_a_rank_that_fails_before_joining_falls_back_and_the_others_follow(run_cluster, failing_rank, owner, attribute):
    def job(rank):
        if rank.rank == failing_rank:
            deny_calls(owner, attribute)
        return netpick.configure().warnings[0], training.run_training()

    warnings, reports = zip(*get_return_values(run_cluster(THREE_HOST_CLUSTER, job)), strict=True)
    assert_trained_on(reports, 3, "eth0")
    assert [rank for rank, warning in enumerate(warnings) if "[netpick-internal]" in warning] == [failing_rank]


@pytest.mark.parametrize("failing_rank", [0, 1])
def test_a_rank_that_fails_before_joining_an_agent_store_falls_back(run_cluster, failing_rank):
    def job(rank):
        if rank.rank == 0:
            rank.agent_store = TCPStore("node0", 29500, 3, True)
        else:
            TCPStore("node0", 29500, 3)  # each torchrun agent adds itself to the store's client count
        if rank.rank == failing_rank:
            deny_calls(socket, "socketpair")
        netpick.configure()
        report = training.run_training()
        rank.barrier("trained")
        return report

    env = {"TORCHELASTIC_RUN_ID": 1, "TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": 0}
    assert_trained_on(get_return_values(run_cluster(THREE_HOST_CLUSTER, job, env=env)), 3, "eth0")


@pytest.mark.parametrize(
    ("command", "failing_rank", "owner", "attribute"),
    [("doctor", 1, interfaces, "list_interfaces"), ("bench", 0, membership, "assign_ranks")],
)
def test_doctor_and_bench_report_an_internal_error_on_every_node(run_cluster, command, failing_rank, owner, attribute):
    def job(rank):
        if rank.rank == failing_rank:
            deny_calls(owner, attribute)
        return make_cli_job(command)(rank)

    for output in get_return_values(run_cluster(THREE_HOST_CLUSTER, job, set_rank_variables=False)):
        assert output.code == 1 and INTERNAL_ERROR in output.err


def test_an_error_before_the_rendezvous_still_exports_slurms_ranks(run_cluster):
    def job(rank):
        deny_calls(socket, "socketpair")
        return make_training_job()(rank)

    env = {
        "SLURM_STEP_NUM_TASKS": 2,
        "SLURM_PROCID": "{i}",
        "SLURM_LOCALID": 0,
        "SLURM_STEP_NODELIST": "node[0-1]",
        "SLURMD_NODENAME": "node{i}",
    }
    results = run_cluster(TWO_HOST_CLUSTER, job, set_rank_variables=False, env=env)
    assert_trained_on(get_return_values(results), 2, "eth0")


def test_a_sandbox_that_hides_sysfs_and_denies_calls_still_gets_the_fastest_network(run_cluster):
    def job(rank):
        assert rank.run_shell("mount -t tmpfs none /sys && mount -t tmpfs none /proc/sys").returncode == 0
        deny_calls(psutil, "net_if_stats")
        deny_calls(psutil, "net_if_addrs")
        deny_calls(psutil.Process, "net_connections")
        deny_calls(socket, "if_nameindex")
        return make_training_job()(rank)

    assert_trained_on(get_return_values(run_cluster(TWO_HOST_CLUSTER, job)), 2)
