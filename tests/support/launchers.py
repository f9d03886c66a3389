"""Clusters, commands and scripts for the tests that use real launchers."""

import os
from pathlib import Path

from tests.support import Cluster
from tests.support.helpers import TRAINING_SCRIPT, TWO_HOST_CLUSTER
from tests.support.runner import TOOL_SEARCH_PATH

NETPICK_RUN = "netpick run --master node0 --nnodes 2 --"
NETPICK_RUN_C10D = "netpick run -- torchrun --nnodes 2 --rdzv-backend c10d"
CONFIGURE_AND_TRAIN = f"python {TRAINING_SCRIPT} --configure"
START_SLURM = f". {Path(__file__).with_name('slurm-up.sh')}"  # takes Slurm's names for the two nodes

# The environment of a Slurm step with one task on each of two nodes.
SLURM_STEP_ENV = {
    "SLURM_STEP_NUM_TASKS": 2,
    "SLURM_PROCID": "{i}",
    "SLURM_LOCALID": 0,
    "SLURM_STEP_NODELIST": "node[0-1]",
    "SLURMD_NODENAME": "node{i}",
}

# As on Ubuntu, each host resolves its own name to a loopback address, and no other host's name.
LOOPBACK_HOSTNAME_CLUSTER = Cluster(2, TWO_HOST_CLUSTER.networks, etc_hosts="127.0.0.1 localhost\n127.0.1.1 node{i}")
# As with a Kubernetes Service, 10.0.0.99 is on no interface, and DNAT forwards it to host 0.
_DNAT_COMMAND = (
    "nft 'table ip n { chain o { type nat hook output priority -100; ip daddr 10.0.0.99 dnat to 10.0.0.1; }; }'"
)
SERVICE_ADDRESS_CLUSTER = Cluster(2, TWO_HOST_CLUSTER.networks, {"all": _DNAT_COMMAND})


def write_job_script(directory, body):
    """Write `directory`/job.py, which imports os, sys, netpick, torch and training, and runs `body`. Return its path."""
    header = (
        f"import os, sys\nsys.path.insert(0, {os.path.dirname(TRAINING_SCRIPT)!r})\nimport netpick, torch, training\n"
    )
    script_path = directory / "job.py"
    script_path.write_text(header + body)
    return script_path


def build_head_node_script(directory, command):
    """Return a script for both hosts that runs `command` on host 0 only, while host 1 waits for it to exit.

    `command` finds a fake `ssh` in `directory`, which enters the namespaces of the destination host.
    """
    ssh_path = directory / "ssh"
    ssh_path.write_text(f"""#!/bin/bash
until [[ $1 = node? || $1 = 10.0.0.? ]]; do shift; done
case $1 in node0 | 10.0.0.1) pid=$(cat /run/pid0) ;; *) pid=$(cat /run/pid1) ;; esac
shift
exec env -i PATH="{TOOL_SEARCH_PATH}" HOME=/run TMPDIR="$TMPDIR" nsenter -t $pid -n -u -m bash -c "$*"
""")
    ssh_path.chmod(0o755)
    return f"""echo $$ >/run/pid$HOST; if [ $HOST = 1 ]; then until [ -e /run/done ]; do sleep 0.1; done; exit; fi
        until [ -s /run/pid1 ]; do sleep 0.05; done; trap 'touch /run/done' EXIT; export PATH={directory}:$PATH
        {command}"""
