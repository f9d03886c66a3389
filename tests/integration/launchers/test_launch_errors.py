"""A launch that cannot work is diagnosed within seconds, and the printed fix makes it work."""

import re
import resource

import pytest

import netpick
from tests.support import Cluster, get_return_values, training
from tests.support.commands import capture_exec
from tests.support.helpers import TWO_HOST_CLUSTER, UNSHAPED_NETWORK, get_error_messages, run_cli
from tests.support.launchers import SLURM_STEP_ENV
from tests.support.timeouts import override_timeouts

TWO_NODE_STEP_ENV = {**SLURM_STEP_ENV, "SLURM_STEP_NUM_NODES": 2, "SLURM_NODEID": "{i}"}
# Each host resolves its own name to a loopback address, and its peer's name correctly.
UBUNTU_HOSTS_CLUSTER = Cluster(
    2, [UNSHAPED_NETWORK], etc_hosts=["127.0.1.1 node0\n10.0.0.2 node1", "127.0.1.1 node1\n10.0.0.1 node0"]
)


def build_c10d_command(endpoint):
    return ["torchrun", "--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}", "train.py"]


@pytest.mark.parametrize(
    ("cluster", "endpoint", "expected_cause"),
    [
        (UBUNTU_HOSTS_CLUSTER, "127.0.1.1", "127.0.1.1 is a loopback address"),
        (TWO_HOST_CLUSTER, "node{}", "The endpoint, node1, is this node itself."),
        (Cluster(3, [UNSHAPED_NETWORK]), "node2", "The master must be one of the job's own nodes."),
    ],
    ids=["loopback", "own-hostname", "login-node"],
)
def test_progress_notice_diagnoses_a_wrong_endpoint_and_suggests_the_first_slurm_node(
    run_cluster, cluster, endpoint, expected_cause
):
    def run_with_wrong_endpoint(rank):
        override_timeouts(first_notice_s=0.2, second_notice_s=0.4)
        return run_cli("run", "--timeout", 1.5, "--", *build_c10d_command(endpoint.format(rank.host))).err

    run_options = {"set_rank_variables": False, "env": TWO_NODE_STEP_ENV, "absent_hosts": [2]}
    _, node1_stderr = get_return_values(run_cluster(cluster, run_with_wrong_endpoint, **run_options))
    notice = node1_stderr.partition("still waiting: ")[2]
    assert expected_cause in notice

    fixed_command = build_c10d_command(re.search(r"Slurm's first node is (\w+)", notice)[1])
    results = run_cluster(cluster, lambda rank: capture_exec("--", *fixed_command), **run_options)
    for _, added_variables, _ in get_return_values(results):
        assert added_variables["GLOO_SOCKET_IFNAME"] == ("eth1" if cluster is TWO_HOST_CLUSTER else "eth0")


def test_low_open_file_limit_fails_on_every_rank_and_the_printed_limit_suffices(run_cluster):
    def run_with_file_limit(limit):
        def job(rank):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
            netpick.configure(backend="gloo")
            return training.run_training()

        return run_cluster(Cluster(3, [UNSHAPED_NETWORK]), job, ranks_per_host=8)

    (message,) = set(get_error_messages(run_with_file_limit(60), "launch-open-files"))
    suggested_limit = int(re.search(r"ulimit -n (\d+)", message)[1])
    assert {report["size"] for report in get_return_values(run_with_file_limit(suggested_limit))} == {24}
