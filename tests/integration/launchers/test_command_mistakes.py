"""Commands that would hang or crash after netpick has selected a network. Each printed fix is applied too."""

import time

import pytest
import torch.distributed as dist

from tests.support import Cluster
from tests.support.commands import capture_exec, run_on_hosts, run_shell_on_hosts
from tests.support.helpers import TWO_HOST_CLUSTER, UNSHAPED_NETWORK, run_cli
from tests.support.timeouts import override_timeouts


def test_a_line_without_nnodes_whose_master_is_another_machine(run_cluster):
    def job(rank):
        line = ["--", "torchrun", "--master-addr=node0", "--master-port=3389"]
        stderr = capture_exec(*line, "t.py")[2]
        rank.barrier("warned")
        return stderr, capture_exec(*line, "--nnodes=2", f"--node-rank={rank.host}", "t.py")[1]

    (master_log, _), (worker_log, fixed_variables) = run_on_hosts(run_cluster, TWO_HOST_CLUSTER, job)
    assert "[launch-nnodes]" in worker_log and "[launch-nnodes]" not in master_log
    assert fixed_variables["GLOO_SOCKET_IFNAME"] == "eth1"


@pytest.mark.parametrize(("program", "is_warned"), [("python", True), ("torchrun", False)])
def test_a_world_size_that_no_launcher_will_reach(run_cluster, program, is_warned):
    environ = {"RANK": "{i}", "WORLD_SIZE": 4, "PET_NNODES": 2, "PET_NODE_RANK": "{i}", "PET_MASTER_ADDR": "node0"}
    logs = run_on_hosts(run_cluster, TWO_HOST_CLUSTER, lambda rank: capture_exec("--", program, "t.py")[2], env=environ)
    assert ["[launch-size-unmatched]" in log for log in logs] == [is_warned] * 2


@pytest.mark.parametrize("flags", [("--master-addr", ""), ("--rdzv-backend=c10d", "--rdzv-endpoint", ":29400")])
def test_an_empty_master_address_is_quoted(run_cluster, flags):
    words = ("run", "--", "torchrun", "--nnodes=2", "--node-rank=1", *flags, "t.py")
    (output,) = run_on_hosts(run_cluster, TWO_HOST_CLUSTER, lambda rank: run_cli(*words), absent_hosts=[0])
    assert output.code == 2 and f"is empty: torchrun was given {flags[-2]} {flags[-1]!r}" in output.err


def test_a_one_node_torchrun_runs_although_its_host_name_does_not_resolve(run_cluster):
    cluster = Cluster(1, [UNSHAPED_NETWORK], etc_hosts="127.0.0.1 localhost")
    (result,) = run_shell_on_hosts(run_cluster, cluster, "netpick run -- torchrun --no-python printenv MASTER_ADDR")
    assert (result.returncode, result.stdout) == (0, "127.0.0.1\n"), result.stderr


def test_a_worker_that_restarts_first_waits_for_the_new_head(run_cluster):
    def job(rank):
        override_timeouts(port_release_s=0.2)
        if rank.host == 0:
            old_store = dist.TCPStore("node0", 29500, None, True)
            for _ in range(2):  # the agents of the previous run
                dist.TCPStore("node0", 29500, 2)
        rank.barrier("previous run is up")
        if rank.host == 0:
            time.sleep(1.5)  # the previous head outlives the worker's timeout for a store that is in use
            del old_store
        return capture_exec("--", "torchrun", "--nnodes=2", f"--node-rank={rank.host}", "--master-addr=node0", "t.py")[
            1
        ]

    variables_by_host = run_on_hosts(run_cluster, TWO_HOST_CLUSTER, job)
    assert [variables["GLOO_SOCKET_IFNAME"] for variables in variables_by_host] == ["eth1"] * 2
