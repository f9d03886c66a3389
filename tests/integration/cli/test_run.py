"""`netpick run` without --hosts, on test clusters."""

import os
import re
import shlex
import signal
from pathlib import Path
from unittest import mock

import pytest

import netpick
from netpick.job import joining
from tests.support import Cluster, NetworkSpec
from tests.support.commands import capture_exec, run_on_hosts, run_shell_on_hosts
from tests.support.helpers import TRAINING_SCRIPT, TWO_HOST_CLUSTER, assert_trained_on, run_cli, run_training_command
from tests.support.launchers import NETPICK_RUN, SERVICE_ADDRESS_CLUSTER

PROJECT_ROOT = Path(__file__).parents[3]


def test_nodes_with_one_hostname_get_deterministic_ranks(run_cluster):
    network = NetworkSpec("eth0", ["10.0.0.20/24", "10.0.0.5/24", "10.0.0.3/24", "10.0.0.100/24"])
    echo_command = "echo {node_rank} {nnodes} {master_addr} {master_port} ${nnodes}{x}"
    script = f"netpick run --master 10.0.0.5:777 --nnodes 4 -- bash -c '{echo_command}'"
    results = run_shell_on_hosts(run_cluster, Cluster(4, [network], hostnames="ubuntu"), script)
    assert [result.stdout for result in results] == [f"{rank} 4 10.0.0.5 777 {{x}}\n" for rank in (2, 0, 1, 3)]


def test_command_replaces_netpick_with_default_signal_handling(run_cluster):
    script = f"exec {NETPICK_RUN} bash -c 'grep SigIgn /proc/self/status; [ $HOST = 0 ] && exit 7; kill -TERM $$'"
    results = run_shell_on_hosts(run_cluster, TWO_HOST_CLUSTER, script)
    assert [result.returncode for result in results] == [7, -signal.SIGTERM]
    ignored_signal_mask = int(results[0].stdout.split()[1], 16)
    assert not ignored_signal_mask & (1 << (signal.SIGPIPE - 1))


def test_missing_program_fails_before_the_rendezvous():
    result = run_cli("run", "--master", "127.0.0.1", "--nnodes", 2, "--", "no-such-program")
    assert result == (127, "", "netpick: no-such-program: not found, or not executable.\n")


def test_configure_under_run_needs_no_second_rendezvous(run_cluster):
    program = 'import netpick, os; os.environ["HOST"] == "1" and print(netpick.configure(timeout=1).nnodes)'
    results = run_shell_on_hosts(run_cluster, TWO_HOST_CLUSTER, f"{NETPICK_RUN} python -c '{program}'")
    assert [result.stdout for result in results] == ["", "2\n"]


def test_unmodified_script_trains_with_one_process_per_node(run_cluster):
    script = f"{NETPICK_RUN} env RANK={{node_rank}} WORLD_SIZE={{nnodes}} python {TRAINING_SCRIPT}"
    assert_trained_on(run_training_command(run_cluster, TWO_HOST_CLUSTER, script), 2)


def test_launcher_gets_ranks_and_endpoint_when_netpick_is_off(run_cluster):
    script = f"NETPICK=0 {NETPICK_RUN} torchrun {TRAINING_SCRIPT}"
    assert_trained_on(run_training_command(run_cluster, TWO_HOST_CLUSTER, script), 2, "eth0")


def test_kubeflow_job_trains_although_the_master_name_resolves_late(run_cluster):
    env = {
        "RANK": "{i}",
        "WORLD_SIZE": 4,
        "MASTER_ADDR": "job-master-0",
        "MASTER_PORT": 23456,
        "PET_NNODES": 2,
        "PET_NODE_RANK": "{i}",
        "PET_MASTER_ADDR": "job-master-0",
        "PET_MASTER_PORT": 23456,
        "PET_NPROC_PER_NODE": 2,
    }
    script = f"(sleep 2; echo 10.0.0.1 job-master-0 >>/etc/hosts) & netpick run -- torchrun {TRAINING_SCRIPT}"
    assert_trained_on(run_training_command(run_cluster, TWO_HOST_CLUSTER, script, env=env), 4)


def find_documented_run_arguments():
    """Return the arguments of each `netpick run` example in the docs that does not use --hosts or --hostfile."""
    pages = [PROJECT_ROOT / "README.md", *sorted(PROJECT_ROOT.glob("docs/*.md"))]
    text = "".join(page.read_text() for page in pages).replace("\\\n", "")
    examples = [shlex.split(line, comments=True) for line in re.findall(r"^netpick run (.*)", text, re.MULTILINE)]
    return [
        arguments
        for arguments in examples
        if not any(flag.startswith("--host") for flag in arguments[: arguments.index("--")])
    ]


def test_every_documented_command_starts_when_netpick_is_off(run_cluster):
    examples = find_documented_run_arguments()
    assert len(examples) > 5

    def job(rank):
        return [capture_exec(*arguments) for arguments in examples]

    for node_rank, exec_calls in enumerate(run_on_hosts(run_cluster, TWO_HOST_CLUSTER, job, env={"NETPICK": 0})):
        for arguments, (argv, added_variables, _) in zip(examples, exec_calls, strict=True):
            assert not any("IFNAME" in name for name in added_variables), arguments
            assert not re.search(r"\{\w+\}", " ".join(argv)), arguments
            assert added_variables.get("NODE_RANK") == (str(node_rank) if arguments[0] != "--" else None), arguments


@pytest.mark.parametrize(
    ("command", "env", "advice"),
    [
        ("bash job.sh", {}, "give netpick --master HOST and --nnodes N"),
        ("accelerate launch --config_file two.yaml t.py", {}, "give netpick --master HOST and --nnodes N"),
        ("bash job.sh", {"SLURM_JOB_NUM_NODES": 2}, "srun --ntasks-per-node=1 netpick run"),
        ("srun torchrun --nnodes 2 --master-addr node0 t.py", {}, "Put `netpick run` after srun"),
        ("mpiexec.hydra python t.py", {"NNODES": 2, "MASTER_ADDR": "node0"}, "Put `netpick run` after mpiexec"),
        ("torchrun t.py", {"PET_NNODES": "1:4"}, "Call netpick.configure() in the script"),
    ],
)
def test_unknown_launch_sets_nothing_and_explains_how_to_specify_the_nodes(run_cluster, command, env, advice):
    def job(rank):
        return capture_exec("--", *command.split())

    ((argv, added_variables, stderr),) = run_on_hosts(run_cluster, TWO_HOST_CLUSTER, job, env=env, absent_hosts=[1])
    assert (list(argv), added_variables) == (command.split(), {})
    assert "[launch-unplaced]" in stderr and advice in stderr


def test_node_0_may_omit_its_static_rank_behind_a_forwarded_address(run_cluster):
    def job(rank):
        rank_flags = [] if rank.host == 0 else ["--node-rank=1"]
        torchrun = ["torchrun", "--nnodes=2", "--master-addr=10.0.0.99", *rank_flags, "t.py"]
        argv, _, _ = capture_exec("--timeout", 20, "--", *torchrun)
        return argv[-2]

    assert run_on_hosts(run_cluster, SERVICE_ADDRESS_CLUSTER, job) == ["--node_rank=0", "--node-rank=1"]


def test_script_without_a_shebang_starts_with_stdout_closed(run_cluster, tmp_path):
    job_path = tmp_path / "job"
    job_path.write_text('[ ! -e /dev/fd/1 ] && [ "$1" = "a b" ] && exit 7')
    job_path.chmod(0o755)
    script = f"netpick run --nnodes 1 -- {job_path} 'a b' >&- 2>/dev/full"
    (result,) = run_shell_on_hosts(run_cluster, TWO_HOST_CLUSTER, script, absent_hosts=[1])
    assert result.returncode == 7


@pytest.mark.parametrize(
    ("flags", "added_flags"),
    [("--master node0 --nnodes 2 --node-rank 1", ["--node_rank=1"]), ("", [])],
    ids=["rank-known", "launcher-needs-nothing"],
)
def test_internal_error_does_not_stop_the_command(run_cluster, flags, added_flags):
    def job(rank):
        with mock.patch.object(joining, "join_rendezvous", side_effect=ZeroDivisionError):
            return capture_exec(*flags.split(), "--", "torchrun", "--nnodes=2", "--master-addr=node0", "t.py")

    ((argv, _, _),) = run_on_hosts(run_cluster, TWO_HOST_CLUSTER, job, absent_hosts=[0])
    assert argv[3:] == [*added_flags, "t.py"]


def test_lightning_variables_do_not_block_on_nodes_that_may_not_exist(run_cluster):
    def job(rank):
        environ_before = dict(os.environ)
        warnings = netpick.configure(timeout=0.5).warnings
        del os.environ["NETPICK_CHOICE"]  # records the fallback, so that this process's children do not wait again
        return warnings, dict(os.environ) == environ_before

    env = {"MASTER_ADDR": "node0", "MASTER_PORT": 29500, "NODE_RANK": 0, "WORLD_SIZE": 8}
    (((warning,), is_unchanged),) = run_on_hosts(run_cluster, TWO_HOST_CLUSTER, job, env=env, absent_hosts=[1])
    assert is_unchanged and "Pass nnodes to netpick.configure()." in warning
