"""Jobs that can run although netpick's own rendezvous fails."""

import os
import time
from unittest import mock

import pytest
import torch.distributed as dist

import netpick
from netpick.job import joining
from tests.support import Cluster, build_nft_command, training
from tests.support.commands import capture_exec
from tests.support.helpers import (
    TWO_HOST_CLUSTER,
    UNSHAPED_NETWORK,
    assert_trained_on,
    configure_with_leak_check,
    get_return_values,
)
from tests.support.timeouts import override_timeouts

THREE_HOST_CLUSTER = Cluster(3, TWO_HOST_CLUSTER.networks)
C10D_WORDS = ["torchrun", "--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=node0"]
WORKER_ENVIRONMENT = {
    "TORCHELASTIC_RUN_ID": 1,
    "TORCHELASTIC_USE_AGENT_STORE": "True",
    "GROUP_WORLD_SIZE": 2,
    "GROUP_RANK": "{i}",
}
SLURM_STEP_ENVIRONMENT = {
    "SLURM_STEP_NUM_TASKS": 2,
    "SLURM_PROCID": "{i}",
    "SLURM_LOCALID": 0,
    "SLURM_STEP_NODELIST": "node[0-1]",
}
SLURM_STEP_ENVIRONMENT |= {"SLURMD_NODENAME": "node{i}"}


def shorten_port_timeout():
    override_timeouts(port_release_s=0.5)


def configure_and_train(rank):
    shorten_port_timeout()
    return "".join(netpick.configure().warnings), training.run_training()


@pytest.mark.parametrize("modes", [[0, 1, 1], [1, 0, 1], [1, "watch", 1]], ids=str)
def test_all_ranks_fall_back_if_one_node_has_netpick_off(run_cluster, modes):
    warnings, reports = zip(
        *get_return_values(run_cluster(THREE_HOST_CLUSTER, configure_and_train, env={"NETPICK": modes})), strict=True
    )
    assert_trained_on(reports, 3, "eth0")
    assert ["[launch-skipped]" in warning for warning in warnings] == [mode != 0 for mode in modes]


@pytest.mark.parametrize("modes", [[0, 1], [1, 0]], ids=str)
def test_all_ranks_fall_back_in_the_store_of_a_torchrun_that_has_restarted(run_cluster, modes):
    def job(rank):
        if rank.rank == 0:
            rank.store = dist.TCPStore("node0", 29500, None, True)
            for _ in range(2 + 4):  # the agents, and the first attempt's ranks
                dist.TCPStore("node0", 29500, 4)
        rank.barrier("started")
        outcome = configure_and_train(rank)
        rank.barrier("trained")
        return outcome

    warnings, reports = zip(
        *get_return_values(
            run_cluster(TWO_HOST_CLUSTER, job, ranks_per_host=2, env={**WORKER_ENVIRONMENT, "NETPICK": modes})
        ),
        strict=True,
    )
    assert_trained_on(reports, 4, "eth0")
    assert ["[launch-skipped]" in warning for warning in warnings[::2]] == list(map(bool, modes))


@pytest.mark.parametrize("endpoint_flags", ["--node-rank {i} --master-addr", "--rdzv-backend c10d --rdzv-endpoint"])
def test_a_torchrun_without_netpick_gets_from_the_store_of_run_to_the_jobs_own(run_cluster, endpoint_flags):
    line = f"netpick run -- torchrun --nnodes 2 {endpoint_flags} node0 --no-python printenv WORLD_SIZE"
    results = get_return_values(
        run_cluster(
            TWO_HOST_CLUSTER,
            lambda rank: rank.run_shell(line),
            set_rank_variables=False,
            env={"NETPICK": [1, 0]},
            timeout_s=90,
        )
    )
    assert [(result.returncode, result.stdout) for result in results] == [(0, "2\n")] * 2, results
    assert "[launch-skipped]" in results[0].stderr


def test_a_late_worker_is_not_taken_for_one_without_netpick(run_cluster):
    worker = (
        "--no-python sh -c '[ $RANK = 1 ] && sleep 4; python -c \"import netpick; print(netpick.configure().nnodes)\"'"
    )
    line = f"torchrun --nnodes 2 --node-rank {{i}} --master-addr node0 {worker}"
    assert [
        result.stdout
        for result in get_return_values(
            run_cluster(TWO_HOST_CLUSTER, lambda rank: rank.run_shell(line), set_rank_variables=False)
        )
    ] == ["2\n"] * 2


@pytest.mark.parametrize("slow_rank", [0, 1])
def test_a_worker_of_an_earlier_attempt_is_not_taken_for_one_without_netpick(run_cluster, slow_rank):
    def job(rank):
        shorten_port_timeout()
        agent = dist.TCPStore("node0", 29500, 2, rank.rank == 0)
        if rank.rank:
            del agent  # a worker does not hold its agent's connection
        before = dict(os.environ)
        netpick.configure()
        if rank.rank == 0:
            agent.add("init/", 1)  # only this rank got as far as init_process_group
        rank.barrier("restarted")
        with mock.patch.dict(os.environ, before, clear=True):
            time.sleep(3.5 * (rank.rank == slow_rank))
            choice = netpick.configure(timeout=10)
        rank.barrier("done")
        return choice.warnings

    assert get_return_values(run_cluster(TWO_HOST_CLUSTER, job, env=WORKER_ENVIRONMENT)) == [(), ()]


def test_a_c10d_node_does_not_join_the_rendezvous_of_a_running_jobs_workers(run_cluster):
    def job(rank):
        if rank.host == 0:
            rank.store = dist.TCPStore("node0", 29400, None, True)
        rank.barrier("up")
        if rank.host == 2:
            shorten_port_timeout()
            started = capture_exec("--", *C10D_WORDS, "t.py")[0]
            rank.set_event("started")
            return started
        os.environ.update(RANK=str(rank.host), WORLD_SIZE="2", MASTER_ADDR="node0", MASTER_PORT="29400")
        os.environ.update(TORCHELASTIC_RUN_ID="1", TORCHELASTIC_USE_AGENT_STORE="True")
        if rank.host == 1:
            rank.wait_for_event("started")
        nodes = netpick.configure().nnodes
        rank.set_event(f"done{rank.host}")
        rank.wait_for_event("done1")
        return nodes

    assert get_return_values(run_cluster(THREE_HOST_CLUSTER, job, set_rank_variables=False)) == [
        2,
        2,
        [*C10D_WORDS, "t.py"],
    ]


@pytest.mark.parametrize("store_host", [0, 2], ids=["on-node-0", "on-another-host"])
def test_a_c10d_line_starts_as_typed_where_its_store_is_already_up(run_cluster, store_host):
    line = [*C10D_WORDS[:-1], f"--rdzv-endpoint=node{store_host}", "t.py"]

    def job(rank):
        shorten_port_timeout()
        if rank.host == store_host and rank.local_rank:
            rank.store = dist.TCPStore("127.0.0.1", 29400, None, True)
        rank.barrier("up")
        start = capture_exec("--", *line) if rank.host < 2 and not rank.local_rank else None
        rank.barrier("done")
        return start

    for words, added, stderr in get_return_values(
        run_cluster(THREE_HOST_CLUSTER, job, ranks_per_host=2, set_rank_variables=False)
    )[:4:2]:
        assert (words, added) == (line, {})
        assert "[launch-skipped]" in stderr


def test_a_spare_node_lets_every_c10d_line_start_as_typed(run_cluster):
    def job(rank):
        rank.barrier("ready")
        return capture_exec("--", *C10D_WORDS, "t.py")

    for words, added, stderr in get_return_values(run_cluster(THREE_HOST_CLUSTER, job, set_rank_variables=False)):
        assert (words, added) == ([*C10D_WORDS, "t.py"], {})
        assert "[launch-too-many]" in stderr


def test_a_blocked_derived_port_does_not_stop_a_script_with_its_own_url(run_cluster):
    def job(rank):
        (warning,) = configure_with_leak_check(timeout=2.5).warnings
        dist.init_process_group("gloo", "tcp://node0:29500", rank=rank.rank, world_size=2)
        return warning, training.measure_all_reduce()["size"]

    cluster = Cluster(2, [UNSHAPED_NETWORK], {"all": build_nft_command("iifname eth0 tcp dport 20000-28999 drop")})
    for warning, size in get_return_values(
        run_cluster(cluster, job, set_rank_variables=False, env=SLURM_STEP_ENVIRONMENT)
    ):
        assert "[meeting-own-port]" in warning and size == 2


@pytest.mark.parametrize("newer_rank", [0, 1])
def test_a_mix_of_releases_falls_back_on_every_node(run_cluster, newer_rank):
    def job(rank):
        if rank.rank == newer_rank:
            mock.patch.object(joining, "PROTOCOL", 99).start()
        return configure_and_train(rank)

    warnings, reports = zip(*get_return_values(run_cluster(TWO_HOST_CLUSTER, job)), strict=True)
    assert_trained_on(reports, 2, "eth0")
    assert all(f"node{newer_rank}: netpick choose (protocol 99)" in warning for warning in warnings)
