"""What `run --hosts` gives each node: its rank, master address, arguments and environment."""

import json
import os
import re
import socket
import sys
from pathlib import Path

import pytest

from tests.support import Cluster, NetworkSpec, build_nft_command, ssh, training
from tests.support.helpers import SLOW_NETWORK, TRAINING_SCRIPT, UNSHAPED_NETWORK, assert_trained_on, run_cli
from tests.support.ssh import BOTH_HOSTS, FABRIC_NETWORK, NETPICK_OFF, TWO_NODES_AND_TERMINAL, get_host_lines


def test_job_trains_on_nodes_that_cannot_use_the_ssh_addresses(run_on_terminal, tmp_path):
    docker_network = NetworkSpec("docker0", "172.17.0.1/16", is_disconnected=True)
    allow_only_terminal = build_nft_command("iifname eth0 ip saddr != 10.0.0.3 drop")
    networks = [SLOW_NETWORK, docker_network, FABRIC_NETWORK]
    cluster = Cluster(3, networks, {0: allow_only_terminal, 1: allow_only_terminal}, etc_hosts="127.0.0.1 localhost")
    survey_path = tmp_path / "terminal/survey.json"
    survey_path.parent.mkdir()

    def job(rank):
        rank.run_shell(f"mount -t tmpfs tmpfs {survey_path.parent}").check_returncode()  # not shared with the nodes
        sys.modules["torch"] = sys.modules["torch.distributed"] = None  # the terminal does not need torch
        result = run_cli("run", "--hosts", "box1,root@box0", "--save", survey_path, "--", "torchrun", TRAINING_SCRIPT)
        assert result.code == 0, result.err
        return result, json.loads(survey_path.read_text())

    result, saved = run_on_terminal(cluster, job)
    reports = [training.parse_reports("\n".join(get_host_lines(host, result.out)))[0] for host in ("box1", "root@box0")]
    assert_trained_on(reports, 2)
    assert [node["name"] for node in saved["survey"]["nodes"]] == ["box1", "box0"]
    assert not survey_path.exists()


def test_arguments_variables_and_working_directory_arrive_unchanged(run_on_terminal, tmp_path):
    directory = tmp_path / "it's a $directory"
    directory.mkdir()
    (directory / "random.py").write_text("raise SystemExit('imported from the working directory')")
    arguments = ["", "two words", "it's", '"$HOME"', "`id`;*", "back\\slash", "new\nline", "ünï", "\udcff"]
    arguments += ["--hosts", "~"]
    program = "import json, os, sys; print(json.dumps([sys.argv[1:], os.getcwd(), sys.executable, dict(os.environ)]))"
    env = {"TOKEN": "secret'\n$x", "UNNAMED": "1", "NCCL_DEBUG": "WARN", "NCCL_SOCKET_IFNAME": "wlan0", **NETPICK_OFF}

    def job(rank):
        os.chdir(directory)
        ssh.write_login_script(0, "echo Welcome; printf 'no newline'; echo noise >&2")
        flags = (*BOTH_HOSTS, "--env", "TOKEN", "--env", "A=b c")
        return run_cli("run", *flags, "--", "python", "-c", program, *arguments), os.getenv("PATH")

    result, path = run_on_terminal(TWO_NODES_AND_TERMINAL, job, env=env)
    assert result.code == 0, result.err
    assert "NCCL_SOCKET_IFNAME: an interface" in result.err and "Welcome" not in result.out
    expected = {"TOKEN": env["TOKEN"], "A": "b c", "NCCL_DEBUG": "WARN", "PATH": path, "MASTER_ADDR": "10.0.0.1"}
    for host in (0, 1):
        argv, cwd, python, environ = json.loads(*get_host_lines(f"box{host}", result.out))
        assert (argv, cwd, Path(python).parent) == (arguments, str(directory), Path(sys.executable).parent)
        assert environ.items() >= {**expected, "NODE_RANK": str(host), "NNODES": "2", "HOST": str(host)}.items()
        assert not {"UNNAMED", "NCCL_SOCKET_IFNAME", "NETPICK_NODE_NAME"} & environ.keys()


def test_nodes_get_the_terminals_search_paths_and_keep_their_login_values(run_on_terminal, tmp_path):
    (tmp_path / "user_module.py").write_text("import json, os; print(json.dumps(dict(os.environ)))")
    forwarded = {"PYTHONPATH": str(tmp_path), "LD_LIBRARY_PATH": "/terminal", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    forwarded |= {"NCCL_IB_HCA": "mlx5_0", "NCCL_DEBUG": "INFO", "HF_HOME": "/hf"}

    def job(rank):
        ssh.write_login_script(1, "export NCCL_IB_HCA=mlx5_1 NCCL_DEBUG=WARN LD_LIBRARY_PATH=/login")
        return run_cli("run", *BOTH_HOSTS, "--env", "HF_*,NCCL_DEBUG", "--", "python", "-c", "import user_module")

    env = {**forwarded, "GLOO_SOCKET_IFNAME": "wlan0", **NETPICK_OFF}
    result = run_on_terminal(TWO_NODES_AND_TERMINAL, job, env=env)
    assert result.code == 0 and "not forwarding GLOO_SOCKET_IFNAME" in result.err, result.err
    box0_environ, box1_environ = (json.loads(*get_host_lines(host, result.out)) for host in ("box0", "box1"))
    box1_expected = forwarded | {"NCCL_IB_HCA": "mlx5_1", "LD_LIBRARY_PATH": "/terminal:/login"}
    assert box0_environ.items() >= forwarded.items()
    assert box1_environ.items() >= box1_expected.items()
    assert "box1: netpick: keeping NCCL_IB_HCA from this node's login environment." in result.err


@pytest.mark.parametrize("mode", ["0", "watch"])
def test_ranks_are_assigned_when_the_network_is_not_changed(run_on_terminal, tmp_path, mode):
    (tmp_path / "job.sh").write_text("echo $RANK of $WORLD_SIZE on ${GLOO_SOCKET_IFNAME:-its default}")
    arguments = ("run", "--hosts", "box1,box0", "--", "torchrun", "--no-python", "sh", tmp_path / "job.sh")
    result = run_on_terminal(TWO_NODES_AND_TERMINAL, lambda rank: run_cli(*arguments), env={"NETPICK": mode})
    expected = ["box0: 1 of 2 on its default", "box1: 0 of 2 on its default"]
    assert sorted(result.out.splitlines()) == expected, result.err


@pytest.mark.parametrize("mode", ["1", "0"])
def test_host_order_sets_the_ranks_under_c10d(run_on_terminal, mode):
    torchrun = ("torchrun", "--rdzv-backend", "c10d", "--no-python", "sh", "-c", "echo $RANK $MASTER_ADDR")
    arguments = ("run", "--hosts", "box1,box2,box0", "--", *torchrun)
    result = run_on_terminal(Cluster(4, [UNSHAPED_NETWORK]), lambda rank: run_cli(*arguments), env={"NETPICK": mode})
    assert result.code == 0, result.err
    assert sorted(result.out.splitlines()) == ["box0: 2 node1", "box1: 0 node1", "box2: 1 node1"]


def test_secret_appears_on_no_command_line(run_on_terminal):
    def job(rank):
        script = "echo got $TOKEN; cat /proc/*/cmdline; :"
        return run_cli("run", *BOTH_HOSTS, "--env", "TOKEN", "--", "sh", "-c", script)

    stdout = run_on_terminal(TWO_NODES_AND_TERMINAL, job, env={"TOKEN": "secret-token", **NETPICK_OFF}).out
    assert "-oBatchMode" in stdout and stdout.count("got secret-token") == stdout.count("secret-token") == 2


def test_store_tls_settings_are_forwarded_and_the_key_is_not_logged(run_on_terminal):
    key = "0123456789abcdef" * 2
    env = {"TORCH_TCPSTORE_TLS_PSK": key, "TORCH_TCPSTORE_TLS_REQUIRE": 1}
    script = 'echo "$TORCH_TCPSTORE_TLS_REQUIRE ${#TORCH_TCPSTORE_TLS_PSK}"'
    arguments = ("run", "-v", *BOTH_HOSTS, "--", "torchrun", "--no-python", "sh", "-c", script)
    result = run_on_terminal(TWO_NODES_AND_TERMINAL, lambda rank: run_cli(*arguments), env=env)
    assert (result.code, sorted(result.out.splitlines())) == (0, ["box0: 1 32", "box1: 1 32"]), result.err
    assert key not in result.err


def test_verbose_reaches_the_nodes_and_logs_no_forwarded_value(run_on_terminal):
    env = {"TOKEN": "secret-1", "NCCL_DEBUG_FILE": "/secret-2"}
    flags = ("-v", *BOTH_HOSTS, "--env", "TOKEN", "--env", "API_KEY=secret-3")
    arguments = ("run", *flags, "--", "sh", "-c", "echo ${NETPICK_NODE_NAME-unset} ${NETPICK_DEBUG-unset}")
    result = run_on_terminal(TWO_NODES_AND_TERMINAL, lambda rank: run_cli(*arguments), env=env)
    assert (result.code, sorted(result.out.splitlines())) == (0, ["box0: unset unset", "box1: unset unset"]), result.err
    for prefix in ("", "box0: ", "box1: "):
        assert re.search(f"^{prefix}netpick: debug: ", result.err, re.MULTILINE), result.err
    assert "API_KEY" in result.err and "secret-" not in result.err


def test_terminal_can_be_a_node_without_sshd(run_on_terminal):
    def job(rank):
        with socket.create_server(("", 29500)):  # another job holds the default port
            return run_cli("run", *BOTH_HOSTS, "--", "sh", "-c", "echo $(hostname) {node_rank} {master_port}")

    result = run_on_terminal(Cluster(2, [UNSHAPED_NETWORK]), job, terminal=0)
    assert result.code == 0, result.err
    port = result.out.split()[-1]
    assert port != "29500"
    assert sorted(result.out.splitlines()) == [f"box0: node0 0 {port}", f"box1: node1 1 {port}"]


def test_directory_of_another_python_is_prepended_to_path(run_on_terminal):
    home_directory = ssh.get_home_directory(0)

    def job(rank):
        (home_directory / "env").symlink_to(sys.prefix)
        flags = ("--python", "~/env/bin/python", "--workdir", "~")
        return run_cli("run", "--hosts", "box0", *flags, "--", "sh", "-c", "pwd; command -v torchrun")

    result = run_on_terminal(Cluster(2, [UNSHAPED_NETWORK]), job)
    expected = [str(home_directory), f"{home_directory}/env/bin/torchrun"]
    assert get_host_lines("box0", result.out) == expected, result.err
