"""`netpick run --network-only`, which a site can put in front of every torchrun."""

import pytest

from tests.support import Cluster
from tests.support.commands import capture_exec
from tests.support.helpers import ALLOW_ONLY_MASTER_PORT, TWO_HOST_CLUSTER, UNSHAPED_NETWORK, get_return_values, run_cli

COMPLETE_LINE = "torchrun --nnodes 2 --node-rank {} --master-addr node0 t.py"


def run_line(run_cluster, cluster, line, **environ):
    """Return the variables and the log on each host, after checking that `line` starts unchanged."""

    def job(rank):
        words = line.format(rank.host).split()
        started_words, variables, stderr = capture_exec("--network-only", "--", *words)
        assert started_words == words
        return variables, stderr

    return get_return_values(run_cluster(cluster, job, set_rank_variables=False, env=environ))


def test_a_complete_line_gets_only_the_backends_variables(run_cluster):
    for variables, _ in run_line(run_cluster, TWO_HOST_CLUSTER, COMPLETE_LINE, NETPICK_NNODES=3):
        assert variables["GLOO_SOCKET_IFNAME"] == "eth1"
        assert all(name.endswith("_IFNAME") or name == "NETPICK_CHOICE" for name in variables)


@pytest.mark.parametrize("mode", ["1", "0", "watch"])
def test_independent_runs_stay_independent(run_cluster, mode):
    environ = {"NETPICK": mode, "NNODES": 2, "NODE_RANK": "{i}", "MASTER_ADDR": "node0"}
    assert [variables for variables, _ in run_line(run_cluster, TWO_HOST_CLUSTER, "torchrun t.py", **environ)] == [
        {}
    ] * 2


@pytest.mark.parametrize(
    ("environ", "code"), [({"NETPICK_TIMEOUT": 3}, "network-firewall"), ({"NETPICK_STREAMS": "many"}, "usage-input")]
)
def test_an_error_becomes_a_warning(run_cluster, environ, code):
    cluster = Cluster(2, [UNSHAPED_NETWORK], {"all": ALLOW_ONLY_MASTER_PORT})
    for variables, stderr in run_line(run_cluster, cluster, COMPLETE_LINE, **environ):
        assert variables == {} and "warning: " in stderr and f"[{code}]" in stderr


def test_a_missed_min_gbit_is_still_an_error(run_cluster):
    def job(rank):
        return run_cli("run", "--network-only", "--min-gbit", 50, "--", *COMPLETE_LINE.format(rank.host).split())

    for output in get_return_values(run_cluster(TWO_HOST_CLUSTER, job, set_rank_variables=False)):
        assert output.code == 1 and "[network-too-slow]" in output.err
