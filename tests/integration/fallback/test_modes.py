"""NETPICK=watch and NETPICK=0, which select no network."""

import os

import pytest
import torch.distributed as dist

import netpick
from tests.support import Cluster, NetworkSpec
from tests.support.commands import capture_exec
from tests.support.helpers import (
    ALLOW_ONLY_MASTER_PORT,
    TWO_HOST_CLUSTER,
    UNSHAPED_NETWORK,
    configure_with_leak_check,
    get_return_values,
)
from tests.support.timeouts import override_timeouts


def list_netpick_lines(result):
    return [line for line in result.log.splitlines() if line.startswith("netpick")]


def make_watch_job(**options):
    def job(rank):
        before = dict(os.environ)
        choice = configure_with_leak_check(**options)
        assert dict(os.environ) == before
        assert not choice.variables.keys() - before.keys()
        return choice

    return job


def test_watch_mode_logs_what_it_would_change(run_cluster):
    results = run_cluster(TWO_HOST_CLUSTER, make_watch_job(), env={"NETPICK": " Watch\r"})
    assert all(choice.networks for choice in get_return_values(results))
    (line,), other_node_lines = (list_netpick_lines(result) for result in results)
    assert line.startswith("netpick: watch: 2 nodes on eth1") and "would set GLOO_SOCKET_IFNAME=eth1" in line
    assert other_node_lines == []


@pytest.mark.parametrize(
    ("cluster", "arguments", "code"),
    [
        (TWO_HOST_CLUSTER, {"absent_hosts": [1]}, "launch-missing"),
        (TWO_HOST_CLUSTER, {"env": {"NETPICK_STREAMS": "many"}}, "usage-input"),
        (Cluster(2, [UNSHAPED_NETWORK], {"all": ALLOW_ONLY_MASTER_PORT}), {}, "network-firewall"),
    ],
)
def test_watch_mode_logs_a_diagnosis_and_never_raises(run_cluster, cluster, arguments, code):
    results = run_cluster(
        cluster, make_watch_job(timeout=2), **{**arguments, "env": {"NETPICK": "watch", **arguments.get("env", {})}}
    )
    assert all(f"[{code}]" in choice.warnings[0] for choice in get_return_values(results))


def test_a_watched_run_starts_its_line_as_if_netpick_were_off(run_cluster):
    def job(rank):
        words = ["--master", "node0", "--nnodes", 2, "--", "torchrun", "t.py"]
        os.environ["NETPICK"] = "watch"
        watched_words, watched_variables, stderr = capture_exec(*words)
        rank.barrier("watched")
        os.environ["NETPICK"] = "0"
        off_words, off_variables, _ = capture_exec(*words)
        assert watched_words == off_words
        assert watched_variables | {"NETPICK_CHOICE": ""} == off_variables | {"NETPICK_CHOICE": ""}
        return stderr

    stderr, _ = get_return_values(run_cluster(TWO_HOST_CLUSTER, job, set_rank_variables=False))
    assert "would set GLOO_SOCKET_IFNAME=eth1" in stderr and "would add --nnodes=2" in stderr


@pytest.mark.parametrize("mode", ["0", "watch"])
@pytest.mark.parametrize("node_rank", ["{i}", None], ids=["NODE_RANK", "assigned"])
def test_a_call_for_each_node_gets_its_node_rank_in_every_mode(run_cluster, mode, node_rank):
    def job(rank):
        choice = configure_with_leak_check(master="node0", nnodes=2)
        dist.init_process_group("gloo", rank=choice.node_rank, world_size=choice.nnodes)
        dist.barrier()
        return choice.node_rank, os.environ.get("GLOO_SOCKET_IFNAME")

    results = run_cluster(
        TWO_HOST_CLUSTER, job, set_rank_variables=False, env={"NETPICK": mode, "NODE_RANK": node_rank}
    )
    assert get_return_values(results) == [(0, None), (1, None)]


def test_watch_mode_logs_a_node_whose_settings_differ(run_cluster):
    cluster = Cluster(3, [TWO_HOST_CLUSTER.networks[0], NetworkSpec(["eth1", "eth1", "ens1"], "10.1.0.{n}/24", 1000)])
    results = run_cluster(cluster, make_watch_job(), env={"NETPICK": "watch"})
    get_return_values(results)
    assert [len(list_netpick_lines(result)) for result in results] == [1, 0, 1]
    assert "would set GLOO_SOCKET_IFNAME=ens1" in results[2].log


def test_watch_mode_runs_once_for_a_process_and_its_children(run_cluster):
    def job(rank):
        summary = netpick.configure().summary
        assert netpick.configure().summary == summary
        child = rank.run_shell("python -c 'import netpick; print(netpick.configure().summary)'" if rank.rank else ":")
        return summary, child.stdout.strip(), child.stderr

    summary, child_summary, child_stderr = get_return_values(
        run_cluster(TWO_HOST_CLUSTER, job, env={"NETPICK": "watch"})
    )[1]
    assert (child_summary, child_stderr) == (summary, "")


def test_a_late_node_stops_watching_once_it_sees_the_jobs_store(run_cluster):
    def job(rank):
        override_timeouts(port_release_s=0.5)
        if rank.host == 0:
            rank.store = dist.TCPStore("node0", 29500, None, True)
            dist.TCPStore("node0", 29500, 2)  # node 0's agent
        rank.barrier("job started")
        line = "-- torchrun --nnodes 2 --node-rank 1 --master-addr node0 t.py"
        stderr = capture_exec(*line.split())[2] if rank.host else ""
        rank.barrier("done")
        return stderr

    results = run_cluster(TWO_HOST_CLUSTER, job, set_rank_variables=False, env={"NETPICK": "watch"}, timeout_s=25)
    assert "[launch-skipped]" in get_return_values(results)[1]
