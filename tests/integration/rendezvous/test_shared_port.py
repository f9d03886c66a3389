"""Other users of the master port: the script's own store, a second leader, and a job beside `doctor` or `bench`."""

import os
import socket
import time

import pytest
import torch.distributed as dist

import netpick
from tests.support import Cluster, training
from tests.support.helpers import (
    ALLOW_ONLY_MASTER_PORT,
    TWO_HOST_CLUSTER,
    UNSHAPED_NETWORK,
    assert_trained_on,
    configure_with_leak_check,
    get_return_values,
    run_cli,
    run_training_command,
)
from tests.support.timeouts import override_timeouts

TWO_HOSTS = Cluster(2, [UNSHAPED_NETWORK])


def run_diagnostic_command(rank, command_name):
    return run_cli(command_name, "--master", "node0", "--nnodes", 2, "--node-rank", rank.host)


def wait_until_port_accepts(host, port, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            socket.create_connection((host, port), timeout_s).close()
            return
        except ConnectionRefusedError:
            assert time.monotonic() < deadline, f"nothing listens on {host}:{port} after {timeout_s} s"
            time.sleep(0.01)


def test_scripts_own_store_is_used_even_if_rank_0_is_late(run_cluster):
    def run_rank(rank):
        override_timeouts(port_release_s=0.2)
        script_store = dist.TCPStore("node0", 29500, 2, rank.rank == 0)
        time.sleep(1 if rank.rank == 0 else 0)
        configure_with_leak_check()
        dist.init_process_group("gloo", store=script_store, rank=rank.rank, world_size=2)
        return training.measure_all_reduce()

    assert_trained_on(get_return_values(run_cluster(TWO_HOST_CLUSTER, run_rank)), 2)


@pytest.mark.parametrize("use_libuv", ["1", "0"])
def test_master_port_can_be_bound_immediately_without_reuseaddr(run_cluster, use_libuv):
    def run_rank(rank):
        configure_with_leak_check()
        if rank.rank == 0:
            with socket.socket() as sock:
                sock.bind(("", 29500))

    cluster = Cluster(3, [UNSHAPED_NETWORK])
    get_return_values(run_cluster(cluster, run_rank, ranks_per_host=2, env={"USE_LIBUV": use_libuv}))


def test_two_nodes_on_one_machine_both_own_the_master_address(run_cluster):
    def run_rank(rank):
        return configure_with_leak_check(master="localhost", nnodes=2).node_rank

    results = run_cluster(Cluster(1, [UNSHAPED_NETWORK]), run_rank, ranks_per_host=2, set_rank_variables=False)
    assert sorted(get_return_values(results)) == [0, 1]


def test_doctor_and_bench_do_not_write_to_a_running_jobs_store(run_cluster):
    def run_rank(rank):
        if rank.rank == 1:
            job_store = dist.TCPStore("node0", 29500, 1, True)
            key_count = job_store.num_keys()
        rank.barrier("running")
        command_names = ("doctor", "bench") if rank.local_rank == 0 else ()
        exit_codes = [run_diagnostic_command(rank, name).code for name in command_names]
        rank.barrier("done")
        assert rank.rank != 1 or job_store.num_keys() == key_count
        return exit_codes

    results = run_cluster(TWO_HOSTS, run_rank, ranks_per_host=2, set_rank_variables=False, timeout_s=120)
    assert get_return_values(results) == [[0, 0], [], [0, 0], []]


def test_bench_does_not_join_a_jobs_rendezvous(run_cluster):
    def run_rank(rank):
        if rank.local_rank == 0:
            wait_until_port_accepts("node0", 29500)  # the job's leader holds the port
            exit_code = run_diagnostic_command(rank, "bench").code
            rank.set_event("measured")
            return exit_code
        if rank.host == 1:
            rank.wait_for_event("measured")
        return configure_with_leak_check(master="node0", rank=rank.host, world_size=2).nnodes

    results = run_cluster(TWO_HOSTS, run_rank, ranks_per_host=2, set_rank_variables=False)
    assert get_return_values(results) == [0, 2, 0, 2]


def test_doctor_completes_its_rendezvous_if_only_the_master_port_is_open(run_cluster):
    cluster = Cluster(2, [UNSHAPED_NETWORK], {"all": ALLOW_ONLY_MASTER_PORT})
    for output in get_return_values(run_cluster(cluster, lambda rank: run_diagnostic_command(rank, "doctor"))):
        assert "[network-firewall]" in output.out


def test_bench_after_init_process_group(run_cluster):
    def run_rank(rank):
        configure_with_leak_check()
        training.init_process_group()
        link_counts = [len(netpick.bench(duration=0.02).links) for _ in range(2)]
        return link_counts, training.measure_all_reduce()["size"]

    results = run_cluster(TWO_HOSTS, run_rank, ranks_per_host=2)
    assert get_return_values(results) == [([2, 2], 4), ([1, 1], 4), ([1, 1], 4), ([1, 1], 4)]


def test_bench_after_init_process_group_under_torchrun(run_cluster, tmp_path):
    (tmp_path / "job.py").write_text(f"""
import sys, netpick
sys.path.insert(0, {os.path.dirname(training.__file__)!r})
import training
netpick.configure()
training.init_process_group()
assert netpick.bench(duration=0.02).links
training.print_report(training.measure_all_reduce())
training.dist.destroy_process_group()
""")
    command = f"torchrun --nnodes 2 --node-rank {{i}} --master-addr node0 {tmp_path}/job.py"
    assert_trained_on(run_training_command(run_cluster, TWO_HOSTS, command), 2, "eth0")
