"""`netpick env` on test clusters."""

import json
import time

import pytest

from netpick.rendezvous.messages import PROTOCOL
from tests.support import Cluster, NetworkSpec
from tests.support.commands import run_on_hosts, run_shell_on_hosts
from tests.support.helpers import (
    FAST_NETWORK,
    SLOW_NETWORK,
    TRAINING_SCRIPT,
    TWO_HOST_CLUSTER,
    UNSHAPED_NETWORK,
    assert_trained_on,
    make_cli_job,
    run_cli,
    run_training_command,
)

NETPICK_ENV = "netpick env --master node0 --nnodes 2"


def test_failed_rendezvous_makes_eval_fail(run_cluster):
    script = f'eval "$({NETPICK_ENV} --timeout 0.3)" && echo started'
    (result,) = run_shell_on_hosts(run_cluster, TWO_HOST_CLUSTER, script, absent_hosts=[0])
    assert (result.returncode, result.stdout) == (1, "")
    assert "[meeting-refused]" in result.stderr


def test_torchrun_trains_on_an_interface_named_with_shell_metacharacters(run_cluster):
    cluster = Cluster(2, [SLOW_NETWORK, NetworkSpec("a;b$(c)", FAST_NETWORK.address, 1000)])
    script = f'eval "$({NETPICK_ENV})" && torchrun --nproc-per-node 2 {TRAINING_SCRIPT} --configure'
    assert_trained_on(run_training_command(run_cluster, cluster, script), 4, "a;b$(c)")


def test_network_and_launch_variables_are_printed(run_cluster):
    variables = json.loads(run_on_hosts(run_cluster, TWO_HOST_CLUSTER, make_cli_job("env", "--json"))[1].out)
    del variables["NETPICK_CHOICE"]
    launch_variables = {"MASTER_ADDR": "10.1.0.1", "MASTER_PORT": "29500", "NNODES": "2", "NODE_RANK": "1"}
    assert variables == {
        "NCCL_SOCKET_IFNAME": "eth1",
        **dict.fromkeys(["GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME"], "eth1"),
        **dict.fromkeys(["VLLM_HOST_IP", "SGLANG_HOST_IP"], "10.1.0.2"),
        **launch_variables,
        **{f"PET_{name}": value for name, value in launch_variables.items()},
    }


@pytest.mark.parametrize("flags", [(), ("-v",)], ids=["default", "verbose"])
def test_verbose_logs_debug_messages_only_to_stderr(run_cluster, flags):
    for result in run_on_hosts(run_cluster, TWO_HOST_CLUSTER, make_cli_job("env", "--json", *flags)):
        assert json.loads(result.out)["NNODES"] == "2"
        assert ("netpick: debug: " in result.err) == bool(flags)


def test_env_file_includes_unchanged_variables(run_cluster):
    env = {"GLOO_SOCKET_IFNAME": "eth1", "MASTER_PORT": 1234, "NODE_RANK": "{i}"}
    results = run_on_hosts(run_cluster, TWO_HOST_CLUSTER, make_cli_job("env", "--format", "docker"), env=env)
    expected = {"GLOO_SOCKET_IFNAME=eth1", "MASTER_PORT=1234", "NODE_RANK=1", "NNODES=2"}
    assert expected <= set(results[1].out.splitlines())


def test_second_eval_selects_again_and_unset_restores_the_environment(run_cluster):
    script = f"""set -e; before=$(env | sort)
        eval "$({NETPICK_ENV} --interfaces eth0)"; echo $GLOO_SOCKET_IFNAME
        eval "$(netpick env)"; echo $GLOO_SOCKET_IFNAME $NNODES
        eval "$(netpick env --unset)"; diff <(echo "$before") <(env | sort)"""
    results = run_shell_on_hosts(run_cluster, TWO_HOST_CLUSTER, script, env={"NCCL_SOCKET_IFNAME": "eth"})
    assert [(result.stdout, result.returncode) for result in results] == [("eth0\neth1 2\n", 0)] * 2


def test_stale_eval_on_one_node_does_not_skip_the_rendezvous(run_cluster):
    script = f"""[ $HOST = 0 ] || eval "$(netpick env --nnodes 1)"
        RANK=$HOST WORLD_SIZE=2 MASTER_ADDR=node0 MASTER_PORT=29500 python {TRAINING_SCRIPT} --configure"""
    assert_trained_on(run_training_command(run_cluster, TWO_HOST_CLUSTER, script), 2)


@pytest.mark.parametrize(
    ("arguments_by_host", "message"),
    [
        ([["env", "--nnodes", 2], ["env", "--nnodes", 3]], "node count 2: node0.\n  node count 3: node1."),
        (
            [["env", "--nnodes", 2]] * 3,
            "3 nodes joined a job of 2 nodes. [launch-too-many]\n  They are node0, node1 and node2.",
        ),
        (
            [["bench", "--nnodes", 2], ["doctor", "--nnodes", 2]],
            f"[launch-mixed]\n  node0: netpick bench (protocol {PROTOCOL}), once per node.",
        ),
    ],
)
@pytest.mark.alone
def test_inconsistent_nodes_all_fail(run_cluster, arguments_by_host, message):
    def job(rank):
        rank.barrier("ready")
        if rank.host == 0:
            time.sleep(2)  # the master is late, or a job of two could finish before the third node has started
        return run_cli(*arguments_by_host[rank.host], "--master", "node0")

    cluster = Cluster(len(arguments_by_host), [UNSHAPED_NETWORK, FAST_NETWORK])
    for result in run_on_hosts(run_cluster, cluster, job):
        assert result.code == 1
        assert message in result.err


def test_unknown_launch_sets_nothing(run_cluster):
    (result,) = run_on_hosts(run_cluster, TWO_HOST_CLUSTER, lambda rank: run_cli("env", "--json"), absent_hosts=[1])
    assert (result.code, json.loads(result.out)) == (0, {})
    assert "--master HOST and --nnodes N" in result.err


def test_unsupported_backend_gets_only_the_launch_variables(run_cluster):
    results = run_on_hosts(run_cluster, TWO_HOST_CLUSTER, make_cli_job("env", "--json", "--backend", "xccl"))
    assert [json.loads(result.out)["NODE_RANK"] for result in results] == ["0", "1"]
    assert not any("IFNAME" in result.out for result in results)
    assert "no rules for the xccl backend" in results[0].err


def test_host_ip_copied_from_another_node_is_replaced(run_cluster):
    env = {"VLLM_HOST_IP": "10.0.0.1"}
    results = run_on_hosts(run_cluster, TWO_HOST_CLUSTER, make_cli_job("env", "--json"), env=env)
    assert [json.loads(result.out).get("VLLM_HOST_IP") for result in results] == ["10.0.0.1", "10.1.0.2"]
    assert "VLLM_HOST_IP=10.0.0.1 is not an address of this node. [network-preset]" in results[1].err


def test_save_path_must_be_writable_only_on_node_0(run_cluster, tmp_path):
    survey_path, invalid_path = tmp_path / "survey.json", "/no/such/directory/x"

    def job(rank):
        return make_cli_job("env", "--save", survey_path if rank.host == 0 else invalid_path)(rank).code

    assert run_on_hosts(run_cluster, TWO_HOST_CLUSTER, job) == [0, 0]
    assert survey_path.exists()
    invalid_job = make_cli_job("env", "--save", invalid_path)
    (result,) = run_on_hosts(run_cluster, TWO_HOST_CLUSTER, invalid_job, absent_hosts=[1])
    assert result.code == 2 and "[usage-file]" in result.err
