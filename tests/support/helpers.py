"""Clusters, job functions and assertions that many integration tests share."""

import contextlib
import io
import os
import threading
from pathlib import Path
from typing import NamedTuple

import netpick
from netpick import cli
from tests.support import Cluster, NetworkSpec, build_nft_command, get_return_values, training

TRAINING_SCRIPT = training.__file__
UNSHAPED_NETWORK = NetworkSpec("eth0", "10.0.0.{n}/24")
SLOW_NETWORK = NetworkSpec("eth0", "10.0.0.{n}/24", rate_mbit=100)
FAST_NETWORK = NetworkSpec("eth1", "10.1.0.{n}/24", rate_mbit=1000)
# The hostnames resolve to the slow network, so netpick should move a job to eth1.
TWO_HOST_CLUSTER = Cluster(2, [SLOW_NETWORK, FAST_NETWORK])
ALLOW_ONLY_MASTER_PORT = build_nft_command(
    "iifname lo accept", "ct state established accept", "tcp dport != 29500 drop"
)


def make_nat_cluster(private_prefix="172.17.0"):
    """Return two hosts, with host 1 behind NAT in the subnet `private_prefix`.0/24, like a container on a bridge.

    Host 1 can open connections, but cannot accept any.
    """
    switch_script = f"""echo 1 >/proc/sys/net/ipv4/ip_forward
        ip addr add 10.0.0.2/24 dev net0; ip addr add {private_prefix}.1/24 dev net1
        {build_nft_command("oifname net0 masquerade", hook="postrouting", family="ip")}"""
    networks = [
        NetworkSpec("eth0", "10.0.0.1/24", host_indices=[0]),
        NetworkSpec("eth0", f"{private_prefix}.2/24", host_indices=[1]),
    ]
    return Cluster(2, networks, {"switch": switch_script, 1: f"ip route add default via {private_prefix}.1"})


def make_mtu_black_hole(mtu=9000, switch_mtu=1500):
    """Return a network whose hosts use `mtu`, and whose switch silently drops frames larger than `switch_mtu`."""
    return NetworkSpec("ens1", "10.1.0.{n}/24", rate_mbit=1000, mtu=mtu, switch_mtu=switch_mtu)


def _list_open_resources():
    """Return the set of this process's sockets, epoll instances and threads."""
    resources = set(threading.enumerate())
    for descriptor_path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # closed since the directory was listed
            target = os.readlink(descriptor_path)
            if "socket:" in target or "eventpoll" in target:
                resources.add(target)
    return resources


def configure_with_leak_check(**options):
    """Call `netpick.configure(**options)`. Assert that it leaks no socket or thread, and sets nothing if it raises."""
    resources_before = _list_open_resources()
    environ_before = dict(os.environ)
    try:
        return netpick.configure(**options)
    except BaseException:
        assert dict(os.environ) == environ_before
        raise
    finally:
        assert _list_open_resources() <= resources_before


def make_configure_job(**options):
    """Return a job function that returns the Choice of `configure(**options)`."""
    return lambda rank: configure_with_leak_check(**options)


def make_training_job(**options):
    """Return a job function that calls `configure(**options)`, trains, and returns the report with its "choice"."""
    return lambda rank: {"choice": configure_with_leak_check(**options), **training.run_training()}


def get_error_messages(results, code):
    """Assert that every rank in `results` raised a NetpickError with the diagnosis `code`. Return the messages."""
    for result in results:
        assert isinstance(result.error, netpick.NetpickError), f"host {result.host}:\n{result.log}"
        assert result.error.code == code, str(result.error)
    return [str(result.error) for result in results]


class CommandOutput(NamedTuple):
    """A command's exit code, stdout and stderr. `out` and `err` are named as in pytest's capsys."""

    code: int
    out: str
    err: str


def run_cli(*arguments):
    """Run `netpick ARGUMENTS` in this process, which saves the second that a new one needs to import torch."""
    stdout, stderr = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        exit_code = cli.main([str(argument) for argument in arguments])
    return CommandOutput(exit_code, stdout.buffer.getvalue().decode(), stderr.buffer.getvalue().decode())


def make_cli_job(*arguments):
    """Return a job function that runs `netpick ARGUMENTS` with node0 as the master, and one node for each rank."""
    return lambda rank: run_cli(*arguments, "--master", "node0", "--nnodes", rank.world_size)


def run_training_command(run_cluster, cluster, command, **run_options):
    """Run the shell `command` on each host of `cluster`, and return its training scripts' reports, sorted by rank.

    `run_options` are passed to `run_cluster`. The command must exit with 0 on every host.
    """
    results = run_cluster(
        cluster, lambda rank: rank.run_shell(command), set_rank_variables=False, timeout_s=90, **run_options
    )
    processes = get_return_values(results)
    output = "\n".join(process.stdout + process.stderr for process in processes)
    assert all(process.returncode == 0 for process in processes), output
    reports = [report for process in processes for report in training.parse_reports(process.stdout)]
    return sorted(reports, key=lambda report: report["rank"])


def assert_trained_on(reports, world_size, interface="eth1"):
    """Assert that `reports` come from ranks 0 to `world_size - 1`, and that only `interface` carried their data."""
    actual = [(report["rank"], report["size"], report["carried"]) for report in reports]
    assert actual == [(rank, world_size, [interface]) for rank in range(world_size)]
