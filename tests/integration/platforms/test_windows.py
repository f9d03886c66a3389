"""netpick on Windows Python, under Wine. docs/windows.md lists what Wine cannot verify."""

import json
import subprocess
import sys

import pytest

from tests.support import Cluster, get_return_values, windows
from tests.support.helpers import FAST_NETWORK, SLOW_NETWORK, TWO_HOST_CLUSTER, CommandOutput

TWO_WINDOWS_HOSTS = ("Windows", "Windows")
DISABLE_IPV6 = "for interface in eth0 eth1; do echo 1 >/proc/sys/net/ipv6/conf/$interface/disable_ipv6; done"
JOB_FLAGS = ("--master", "node0", "--nnodes", "2")
CONFIGURE_SOURCE = """
import json, os, netpick
try:
    choice = netpick.configure()
    print(json.dumps({name: os.environ[name] for name in choice.variables}))
except netpick.NetpickError as error:
    print(json.dumps(error.code))
"""
# Importing torch takes several seconds under Wine, so one process runs several commands.
COMMAND_BATCH_SOURCE = """
import contextlib, io, json, sys
from netpick import cli
for arguments in json.loads(sys.argv[1]):
    stdout, stderr = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        exit_code = cli.main(arguments)
    print(json.dumps([exit_code, stdout.buffer.getvalue().decode(), stderr.buffer.getvalue().decode()]))
"""
SHORT_ALL_REDUCE_TIMEOUT_SOURCE = """
from netpick import cli
from netpick.commands.doctor import collective
collective._WORKER_TIMEOUT_S = 15
exit(cli.main())
"""


@pytest.fixture
def run_on_systems(run_cluster, require_program):
    """A function that calls `job(run_python)` on each host of `cluster`, and returns the results.

    `run_python` runs Windows Python or this Python, according to the host's entry in `systems`.
    """
    require_program("wine", "wine")
    if not windows.is_installed():
        pytest.skip("run tests/support/get-windows.sh")
    windows.create_prefix_template()

    def run_job(cluster, systems, job, set_rank_variables=False):
        def run_host(rank):
            def run_python(*arguments):
                if systems[rank.host] == "Windows":
                    return windows.run_python(rank, *arguments)
                process = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)
                return CommandOutput(process.returncode, process.stdout, process.stderr)

            return job(run_python)

        return get_return_values(run_cluster(cluster, run_host, set_rank_variables=set_rank_variables, timeout_s=300))

    return run_job


def run_configure(run_python):
    """Return the variables that configure() set, or the code of the error that it raised."""
    output = run_python("-c", CONFIGURE_SOURCE)
    assert output.code == 0, output.err
    return json.loads(output.out)


def make_command_batch_job(*commands):
    """Return a job that runs the netpick `commands` in one process, and returns a CommandOutput for each."""

    def job(run_python):
        output = run_python("-c", COMMAND_BATCH_SOURCE, json.dumps(commands))
        assert output.code == 0, output.err
        return [CommandOutput(*json.loads(line)) for line in output.out.splitlines()]

    return job


def get_measured_networks(bench_output):
    """Return the network of each link in the output of `netpick bench --json`, sorted."""
    assert bench_output.code == 0, bench_output.err
    return sorted(link["network"] for link in json.loads(bench_output.out)["links"])


def test_configure_selects_the_fast_network_on_windows(run_on_systems):
    cluster = Cluster(2, [SLOW_NETWORK, FAST_NETWORK], {"all": DISABLE_IPV6})
    for variables in run_on_systems(cluster, TWO_WINDOWS_HOSTS, run_configure, set_rank_variables=True):
        assert set(variables["GLOO_SOCKET_IFNAME"].split(",")) == {"eth1"}
        assert variables["MASTER_ADDR"] == "10.1.0.1"
        assert not [name for name in variables if name.startswith("NCCL")]


def test_env_and_bench_between_windows_nodes(run_on_systems):
    """Given an adapter's name, Gloo would use its link-local address. So the job keeps the hostname's address."""
    job = make_command_batch_job(["env", *JOB_FLAGS, "--format", "powershell"], ["bench", *JOB_FLAGS, "--json"])
    env_outputs, bench_outputs = zip(*run_on_systems(TWO_HOST_CLUSTER, TWO_WINDOWS_HOSTS, job), strict=True)
    for node_rank, output in enumerate(env_outputs):
        assert output.code == 0, output.err
        assert f"$env:NODE_RANK = '{node_rank}';" in output.out
        assert "$env:MASTER_ADDR = '10.0.0.1';" in output.out
        assert "GLOO_SOCKET_IFNAME =" not in output.out
    assert get_measured_networks(bench_outputs[0]) == ["eth0", "eth0", "eth1", "eth1"]


def test_run_forwards_the_variables_and_the_exit_code(run_on_systems):
    source = "import os, sys; print(os.environ['NODE_RANK'], sys.argv[1:]); sys.exit(7)"
    arguments = ("-m", "netpick", "run", *JOB_FLAGS, "--", "python", "-c", source, "{nnodes}", "two words")
    outputs = run_on_systems(TWO_HOST_CLUSTER, TWO_WINDOWS_HOSTS, lambda run_python: run_python(*arguments))
    for node_rank, output in enumerate(outputs):
        assert (output.code, output.out.strip()) == (7, f"{node_rank} ['2', 'two words']"), output.err


def test_doctor_on_one_windows_node(run_on_systems):
    cluster = Cluster(1, [SLOW_NETWORK])
    (output,) = run_on_systems(cluster, ["Windows"], lambda run_python: run_python("-m", "netpick", "doctor"))
    assert output.code == 0, output.out + output.err
    assert "10.0.0.1" in output.out
    assert "NCCL" not in output.out


def test_doctor_between_windows_nodes(run_on_systems):
    """Under Wine, Gloo hangs between two hosts with or without netpick. Any other failure is netpick's."""
    arguments = ("-c", SHORT_ALL_REDUCE_TIMEOUT_SOURCE, "doctor", *JOB_FLAGS)
    for output in run_on_systems(TWO_HOST_CLUSTER, TWO_WINDOWS_HOSTS, lambda run_python: run_python(*arguments)):
        report = " ".join(output.out.split())
        assert "eth0 10.0.0.1" in report, output.err
        assert "Traceback" not in output.err, output.err
        assert output.code == 0 or "node0 and node1: the worker process timed out after 15 s" in report, report


@pytest.mark.parametrize("systems", [("Windows", "Linux"), ("Linux", "Windows")], ids="-".join)
def test_only_bench_accepts_mixed_operating_systems(run_on_systems, systems):
    job = make_command_batch_job(
        ["bench", *JOB_FLAGS, "--json"],
        ["env", *JOB_FLAGS],
        ["run", *JOB_FLAGS, "--", "python", "-V"],
        ["doctor", *JOB_FLAGS],
    )
    node0_outputs, node1_outputs = run_on_systems(TWO_HOST_CLUSTER, systems, job)
    assert get_measured_networks(node0_outputs[0]) == ["eth0", "eth0", "eth1", "eth1"]
    for output in (*node0_outputs[1:], *node1_outputs[1:]):
        assert output.code == 1, output.err
        assert "[nodes-systems]" in output.out + output.err, output.err


def test_configure_raises_on_both_nodes_with_mixed_operating_systems(run_on_systems):
    error_codes = run_on_systems(TWO_HOST_CLUSTER, ["Windows", "Linux"], run_configure, set_rank_variables=True)
    assert error_codes == ["nodes-systems"] * 2
