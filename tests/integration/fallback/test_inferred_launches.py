"""Jobs whose real size, ranks or port differ from what netpick infers. Each runs without netpick, and must with it."""

import multiprocessing
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import netpick
from netpick.job import failure_policy
from netpick.launch.spec import derive_port
from tests.support import Cluster, build_nft_command, training
from tests.support.commands import capture_exec
from tests.support.helpers import TWO_HOST_CLUSTER, UNSHAPED_NETWORK, get_return_values
from tests.support.timeouts import override_timeouts


def make_step_environment(task_count):
    return {
        "SLURM_JOB_ID": 7,
        "SLURM_STEP_NUM_TASKS": task_count,
        "SLURM_PROCID": "{i}",
        "SLURM_LOCALID": 0,
        "SLURM_STEP_NODELIST": f"node[0-{task_count - 1}]",
        "SLURMD_NODENAME": "node{i}",
    }


def shorten_timeouts():
    mock.patch.object(failure_policy, "INFERRED_IDLE_TIMEOUT_S", 2.0).start()
    override_timeouts(port_release_s=0.5)


def count_ranks(rank, world_size, init_method=None):
    """Start a process group with the script's own `rank` and `world_size`, and return the sum of an all-reduce."""
    dist.init_process_group("gloo", init_method, rank=rank, world_size=world_size)
    dist.all_reduce(total := torch.ones(1))
    dist.barrier()
    return int(total)


def test_a_task_that_never_joins(run_cluster):
    def job(rank):
        shorten_timeouts()
        rank.barrier("ready")
        return rank.host < 2 and (netpick.configure().warnings, count_ranks(rank.host, 2))

    results = run_cluster(Cluster(3, [UNSHAPED_NETWORK]), job, set_rank_variables=False, env=make_step_environment(3))
    for (warning,), rank_count in get_return_values(results)[:2]:
        assert "rank 2" in warning and "[launch-missing]" in warning and rank_count == 2


@pytest.mark.parametrize("late_rank", [0, 1])
def test_a_rank_that_arrives_after_the_fallback_falls_back_too(run_cluster, late_rank):
    def job(rank):
        shorten_timeouts()
        if rank.rank == late_rank:
            rank.wait_for_event("fell back")
        choice = netpick.configure()
        rank.set_event("fell back")
        return len(choice.warnings), training.run_training()["carried"]

    results = run_cluster(TWO_HOST_CLUSTER, job, set_rank_variables=False, env=make_step_environment(2))
    assert get_return_values(results) == [(1, ["eth0"])] * 2


def test_a_stale_rank_under_srun_changes_no_variable(run_cluster):
    def job(rank):
        rank.barrier("ready")
        choice = netpick.configure()
        return choice.variables, "[launch-two-masters]" in choice.warnings[0], count_ranks(rank.host, 2)

    results = run_cluster(TWO_HOST_CLUSTER, job, env={**make_step_environment(2), "RANK": 0})
    assert get_return_values(results) == [({}, True, 2)] * 2


def test_a_service_on_the_derived_port(run_cluster):
    def job(rank):
        shorten_timeouts()
        with socket.create_server(("", derive_port("7"))):
            rank.barrier("listening")
            return len(netpick.configure().warnings), count_ranks(rank.host, 2, "tcp://node0:23001")

    results = run_cluster(TWO_HOST_CLUSTER, job, set_rank_variables=False, env=make_step_environment(2))
    assert get_return_values(results) == [(1, 2)] * 2


@pytest.mark.parametrize("sets_own_rank", [False, True])
def test_spawned_workers_select_a_network_only_with_their_own_ranks(run_cluster, sets_own_rank):
    def run_worker(rank, results):
        if sets_own_rank:
            os.environ.update(RANK=str(rank), WORLD_SIZE="4")
        choice = netpick.configure()
        is_shared = "[launch-shared-rank]" in "".join(choice.warnings)
        results.put((is_shared, choice.variables.get("GLOO_SOCKET_IFNAME"), count_ranks(rank, 4)))

    def job(rank):
        context = multiprocessing.get_context("fork")
        results = context.SimpleQueue()
        workers = [context.Process(target=run_worker, args=(2 * rank.host + index, results)) for index in range(2)]
        for worker in workers:
            worker.start()
        return [results.get() for _ in workers]

    expected = (False, "eth1", 4) if sets_own_rank else (True, None, 4)
    assert get_return_values(run_cluster(TWO_HOST_CLUSTER, job)) == [[expected] * 2] * 2


def test_a_world_size_that_counts_ranks_around_a_complete_torchrun_line(run_cluster, tmp_path):
    script = tmp_path / "job.sh"
    script.write_text("torchrun --nnodes ${NNODES:-2} --node-rank $RANK --master-addr $MASTER_ADDR train.py")

    def job(rank):
        shorten_timeouts()
        rank.barrier("ready")
        return capture_exec("--", "bash", script)

    for words, variables, stderr in get_return_values(run_cluster(TWO_HOST_CLUSTER, job, env={"WORLD_SIZE": 16})):
        assert (words, variables) == (["bash", str(script)], {})
        assert "[launch-missing]" in stderr


def test_lazy_gloo_runs_without_a_full_mesh(run_cluster):
    def job(rank):
        warnings = netpick.configure(timeout=4).warnings
        dist.init_process_group("gloo")
        if rank.rank:
            dist.send(torch.ones(1), 0)
        else:
            for source in (1, 2):
                dist.recv(torch.zeros(1), source)
        rank.barrier("sent")
        return "[network-" in warnings[0]

    cluster = Cluster(3, [UNSHAPED_NETWORK], {2: build_nft_command("ip saddr 10.0.0.2 drop")})
    assert get_return_values(run_cluster(cluster, job, env={"TORCH_GLOO_LAZY_INIT": 1})) == [True] * 3


def test_two_threads_get_one_result(run_cluster):
    def job(rank):
        with ThreadPoolExecutor(2) as pool:
            first, second = pool.map(lambda _: netpick.configure(), range(2))
        return first == second, training.run_training()["carried"]

    assert get_return_values(run_cluster(TWO_HOST_CLUSTER, job)) == [(True, ["eth1"])] * 2
