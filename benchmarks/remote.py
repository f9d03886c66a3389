"""`netpick run --hosts` compared with pdsh, which starts the per-node command through the same sshd."""

import shutil
import time

from benchmarks import get_column_medians
from tests.support import Cluster, ssh
from tests.support.helpers import FAST_NETWORK, SLOW_NETWORK

RUN_COUNT = 5
NODE_COUNTS = (2, 16)


def time_command(rank, command, node_count):
    """Return the duration of `command` in seconds. It must print "ran" once for each of `node_count` nodes."""
    start_time = time.monotonic()
    process = rank.run_shell(command)
    assert process.returncode == 0 and process.stdout.count("ran") == node_count, process.stdout + process.stderr
    return time.monotonic() - start_time


def time_both_launchers(rank):
    """Return the median durations with --hosts and with pdsh. Runs alternate, so that machine load affects both."""
    node_count = rank.world_size - 1  # one host is the terminal
    hosts = f"'box[0-{node_count - 1}]'"
    per_node_command = (
        f"{shutil.which('netpick')} run --master 10.0.0.1 --nnodes {node_count} --node-rank %n -- echo ran"
    )
    commands = (f"netpick run --hosts {hosts} -- echo ran", f"pdsh -S -R ssh -w {hosts} {per_node_command}")
    return get_column_medians(
        [time_command(rank, command, node_count) for command in commands] for _ in range(RUN_COUNT)
    )


def benchmark_ssh_launch():
    yield "hosts", "netpick run --hosts", "pdsh with the per-node command", "ratio"
    for node_count in NODE_COUNTS:
        cluster = Cluster(node_count + 1, [SLOW_NETWORK, FAST_NETWORK])
        netpick_s, pdsh_s = ssh.run_on_terminal_host(cluster, time_both_launchers, timeout_s=600)
        yield node_count, f"{netpick_s:.2f} s", f"{pdsh_s:.2f} s", f"{netpick_s / pdsh_s:.2f}"
