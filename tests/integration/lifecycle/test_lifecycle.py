"""`configure()` over a job's lifecycle: called twice, restarted, beside other jobs, or with no peers."""

import logging
import os
import sys
import time

import pytest
import torch.distributed as dist

import netpick
from tests.support import Cluster, NetworkSpec, training
from tests.support.helpers import (
    TRAINING_SCRIPT,
    TWO_HOST_CLUSTER,
    UNSHAPED_NETWORK,
    assert_trained_on,
    configure_with_leak_check,
    get_return_values,
    make_configure_job,
    make_training_job,
    run_training_command,
)
from tests.support.timeouts import override_timeouts

OFFLINE_CLUSTER = Cluster(1, [NetworkSpec("wlan0", is_disconnected=True)], etc_hosts="127.0.0.1 localhost")


def test_a_second_call_reuses_the_choice_and_a_second_process_group_works(run_cluster):
    def job(rank):
        first_choice = configure_with_leak_check()
        training.run_training()
        if rank.rank == 0:  # no other rank calls it again, so this passes only without a rendezvous
            assert configure_with_leak_check() == first_choice
        child = rank.run_shell(f"{sys.executable} -c 'import netpick; print(netpick.configure(timeout=2).summary)'")
        assert child.stdout.strip() == first_choice.summary
        rank.barrier("first group destroyed")
        return training.run_training()

    assert_trained_on(get_return_values(run_cluster(TWO_HOST_CLUSTER, job)), 2)


def test_applied_state_copied_from_another_job_is_neither_reused_nor_a_preset(run_cluster):
    def earlier_job(rank):
        configure_with_leak_check(interfaces="eth0")
        return dict(os.environ)

    stale_environ, _ = get_return_values(run_cluster(TWO_HOST_CLUSTER, earlier_job))
    inherited = {name: value for name, value in stale_environ.items() if "IFNAME" in name or name == "NETPICK_CHOICE"}
    assert_trained_on(get_return_values(run_cluster(TWO_HOST_CLUSTER, make_training_job(), env=inherited)), 2)


def test_two_concurrent_jobs_can_share_hosts(run_cluster):
    def job(rank):
        configure_with_leak_check(master=f"node0:{29500 + rank.local_rank}", rank=rank.host, world_size=2)
        return training.run_training()

    reports = get_return_values(run_cluster(TWO_HOST_CLUSTER, job, ranks_per_host=2, set_rank_variables=False))
    assert_trained_on(reports[0::2], 2)
    assert_trained_on(reports[1::2], 2)


@pytest.mark.parametrize(
    "flags", ["--node-rank {i} --master-addr node0", "--rdzv-backend c10d --rdzv-endpoint node0 --rdzv-id 1"]
)
def test_a_torchrun_restart_runs_a_new_rendezvous(run_cluster, tmp_path, flags):
    (tmp_path / "job.py").write_text(f"""
import os, pathlib, sys, netpick, torch.distributed as dist
sys.path.insert(0, {os.path.dirname(TRAINING_SCRIPT)!r})
import training
netpick.configure()
attempt_file = pathlib.Path({str(tmp_path)!r}, os.environ["HOST"])
if not attempt_file.exists():
    attempt_file.touch()
    os._exit(1)
training.print_report(training.run_training())
""")
    command = f"torchrun --nnodes 2 --max-restarts 3 {flags} {tmp_path}/job.py"
    assert_trained_on(run_training_command(run_cluster, TWO_HOST_CLUSTER, command), 2)


@pytest.mark.parametrize("disable_store_sharing", ["0", "1"])
def test_c10d_works_when_the_first_nodes_name_is_unresolvable(run_cluster, disable_store_sharing):
    hosts_files = ["127.0.0.1 localhost alpha", "127.0.0.1 localhost\n10.0.0.2 zulu"]
    cluster = Cluster(2, TWO_HOST_CLUSTER.networks, hostnames=["alpha", "zulu"], etc_hosts=hosts_files)
    command = (
        f"TORCH_DISABLE_SHARE_RDZV_TCP_STORE={disable_store_sharing} torchrun --nnodes 2 --nproc-per-node 2 --rdzv-backend c10d "
        f"--rdzv-endpoint 10.0.0.2 --rdzv-id 1 --no-python bash -c 'python {TRAINING_SCRIPT} --configure; exit $?'"
    )
    assert_trained_on(run_training_command(run_cluster, cluster, command), 4)


def test_a_rank_that_dies_while_waiting_can_rejoin(run_cluster):
    def job(rank):
        if rank.rank == 1:
            rank.run_shell(f"timeout -s KILL 1 {sys.executable} -c 'import netpick; netpick.configure()'")
            rank.set_event("first attempt killed")
        elif rank.rank == 2:
            rank.wait_for_event("first attempt killed")
            time.sleep(1)  # a late rank, which keeps the join phase open while rank 1 rejoins
        return make_training_job()(rank)

    assert_trained_on(get_return_values(run_cluster(Cluster(3, TWO_HOST_CLUSTER.networks), job)), 3)


def test_a_late_rank_is_named_while_the_others_wait(run_cluster):
    def job(rank):
        override_timeouts(first_notice_s=0.8)
        time.sleep([0, 0, 2][rank.rank])
        return configure_with_leak_check().nnodes

    results = run_cluster(Cluster(3, [UNSHAPED_NETWORK]), job)
    assert get_return_values(results) == [3, 3, 3]
    for result in results[:2]:
        assert "netpick: still waiting for rank 2 (" in result.log


def test_a_master_whose_name_resolves_late_is_found(run_cluster):
    def job(rank):
        if rank.rank == 0:
            time.sleep(1)
            rank.run_shell("echo 10.0.0.1 master-0 | tee -a /run/cluster/hosts[01]")
        return make_training_job()(rank)

    assert_trained_on(get_return_values(run_cluster(TWO_HOST_CLUSTER, job, env={"MASTER_ADDR": "master-0"})), 2)


def test_one_machine_needs_no_network(run_cluster):
    reports = get_return_values(
        run_cluster(
            OFFLINE_CLUSTER,
            make_training_job(),
            ranks_per_host=3,
            env={"MASTER_ADDR": "localhost", "GLOO_SOCKET_IFNAME": "eth9"},
        )
    )
    assert {(report["env"]["GLOO_SOCKET_IFNAME"], report["size"]) for report in reports} == {("lo", 3)}


def test_a_single_rank_needs_no_rendezvous(run_cluster):
    (report,) = get_return_values(run_cluster(OFFLINE_CLUSTER, make_training_job(), env={"MASTER_ADDR": "unknown"}))
    assert report["choice"].summary.startswith("one machine, so nothing to measure")


@pytest.mark.parametrize(
    ("env", "expected_warning"),
    [
        ({}, None),
        ({"NETPICK": "0", "RANK": 1, "WORLD_SIZE": 2}, None),
        ({"WORLD_SIZE": 2}, "[launch-unplaced]"),
    ],
)
def test_nothing_changes_without_a_launcher_or_with_netpick_disabled(run_cluster, env, expected_warning):
    def job(rank):
        initial_environ = dict(os.environ)
        return dict(configure_with_leak_check().variables), dict(os.environ) == initial_environ

    results = run_cluster(OFFLINE_CLUSTER, job, set_rank_variables=False, env=env)
    assert get_return_values(results) == [({}, True)]
    if expected_warning:
        assert expected_warning in results[0].log
    else:
        assert not results[0].log


def test_a_call_after_init_process_group_only_warns(run_cluster):
    def job(rank):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        return netpick.configure()

    (choice,) = get_return_values(run_cluster(OFFLINE_CLUSTER, job))
    assert not choice.variables and "Call netpick.configure() before init_process_group." in choice.warnings[0]


def test_the_summary_goes_to_the_programs_logging_handlers(run_cluster):
    def job(rank):
        logging.basicConfig(level=logging.INFO, format="%(name)s|%(levelname)s|%(message)s")
        configure_with_leak_check()
        return logging.getLogger("netpick").handlers

    results = run_cluster(TWO_HOST_CLUSTER, job)
    assert get_return_values(results) == [[], []]
    assert "netpick|INFO|netpick: 2 nodes on eth1" in results[0].log


def test_ranks_in_one_network_namespace_are_one_node_whatever_their_hostnames(run_cluster):
    def job(rank):
        rank.run_shell(f"hostname container{rank.rank}")
        return make_configure_job()(rank).nnodes

    results = run_cluster(TWO_HOST_CLUSTER, job, ranks_per_host=2, env={"MASTER_ADDR": "10.0.0.1"})
    assert get_return_values(results) == [2] * 4
