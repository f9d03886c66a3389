"""Runs each recipe of docs/rollout.md as written, on a smaller and slower cluster."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.support import Cluster, NetworkSpec, ssh, training
from tests.support.commands import run_shell_on_hosts
from tests.support.helpers import (
    FAST_NETWORK,
    SLOW_NETWORK,
    TRAINING_SCRIPT,
    TWO_HOST_CLUSTER,
    assert_trained_on,
    run_cli,
    run_training_command,
)
from tests.support.launchers import START_SLURM
from tests.support.runner import TOOL_SEARCH_PATH

ROLLOUT_PAGE = (Path(__file__).parents[3] / "docs/rollout.md").read_text()
# Slurm's node names differ from the hostnames.
SLURM_ETC_HOSTS = "127.0.0.1 localhost\n10.0.0.1 node0 gpu007\n10.0.0.2 node1 nid010"
TEST_CLUSTER_SUBSTITUTIONS = {
    "--nproc-per-node 8": "",
    "train.py": TRAINING_SCRIPT,
    "--min-gbit 20": "--min-gbit 0.2",
    "GBIT=20": "GBIT=0.2",
}
WATCH_RECIPE, DEFAULTS_RECIPE, WRAPPER_RECIPE, SLURM_CHECK_RECIPE, SSH_CHECK_RECIPE = (
    re.sub("|".join(TEST_CLUSTER_SUBSTITUTIONS), lambda match: TEST_CLUSTER_SUBSTITUTIONS[match[0]], code_block)
    for code_block in re.findall(r"```sh\n(.*?)```", ROLLOUT_PAGE, re.DOTALL)
)


@pytest.fixture
def run_batch_job(run_cluster, require_program, tmp_path):
    """Return a function that runs `recipe` in a two-node Slurm allocation, and returns host 0's CompletedProcess."""
    require_program("slurmctld", "slurm-wlm and munge", root=True)

    def run_recipe(recipe, setup=None):
        (tmp_path / "job.sh").write_text(recipe)
        cluster = Cluster(2, TWO_HOST_CLUSTER.networks, setup or {}, etc_hosts=SLURM_ETC_HOSTS)
        script = f"{START_SLURM} gpu007 nid010; salloc -N2 --ntasks-per-node 1 bash {tmp_path}/job.sh"
        return run_shell_on_hosts(run_cluster, cluster, script, timeout_s=90)[0]

    return run_recipe


def get_training_reports(result):
    """Assert that the process `result` succeeded, and return its training reports in rank order."""
    assert result.returncode == 0, result.stdout + result.stderr
    return sorted(training.parse_reports(result.stdout), key=lambda report: report["rank"])


def test_watch_mode_keeps_the_default_network(run_batch_job):
    result = run_batch_job(WATCH_RECIPE)
    assert_trained_on(get_training_reports(result), 2, "eth0")
    assert re.search("would.*eth1", result.stderr, re.DOTALL), result.stderr


def test_site_defaults_save_each_job_and_reject_a_slow_network(run_cluster, tmp_path):
    defaults = DEFAULTS_RECIPE.replace("/var/log/netpick", str(tmp_path))
    script = f"{defaults}netpick run --master node0 --nnodes 2 -- true"
    for job_id, cluster, exit_code in ((41, TWO_HOST_CLUSTER, 0), (42, Cluster(2, [SLOW_NETWORK]), 1)):
        results = run_shell_on_hosts(run_cluster, cluster, script, env={"SLURM_JOB_ID": job_id})
        assert [result.returncode for result in results] == [exit_code] * 2, results[0].stderr
    assert "2 nodes on eth1" in json.loads(run_cli("explain", tmp_path / "41.json", "--json").out)["summary"]
    report = json.loads(run_cli("explain", tmp_path / "42.json", "--json").out)
    assert report["fault"]["code"] == "network-too-slow"
    assert report["conclusion"].startswith("The nodes reach each other, but a job that asks for 200 Mbit/s")


def test_torchrun_wrapper_on_path_configures_an_unmodified_launch_script(run_cluster, tmp_path):
    wrapper_path = tmp_path / "torchrun"
    torchrun_path = shutil.which("torchrun", path=TOOL_SEARCH_PATH)
    wrapper_path.write_text(WRAPPER_RECIPE.replace("/opt/venv/bin/torchrun", torchrun_path))
    wrapper_path.chmod(0o755)
    torchrun = f"torchrun --nnodes 2 --node-rank {{i}} --master-addr node0 {TRAINING_SCRIPT}"
    script = f"export PATH={tmp_path}:$PATH; {torchrun}"
    assert_trained_on(run_training_command(run_cluster, TWO_HOST_CLUSTER, script), 2)


def test_slurm_job_runs_after_passing_the_threshold_check(run_batch_job):
    assert_trained_on(get_training_reports(run_batch_job(SLURM_CHECK_RECIPE)), 2)


def test_failed_threshold_check_lists_slurm_node_names(run_batch_job):
    slow_sender = {1: "tc qdisc replace dev eth1 root tbf rate 50mbit burst 70kb latency 20ms"}
    result = run_batch_job(SLURM_CHECK_RECIPE, setup=slow_sender)
    assert (result.returncode, training.parse_reports(result.stdout)) == (1, [])
    assert result.stdout.endswith("\n  --exclude=nid010\n"), result.stdout + result.stderr


def test_ssh_job_runs_on_the_hosts_that_pass_the_threshold_check(run_cluster, require_program, tmp_path):
    require_program("sshd", "openssh-server", root=True)
    (tmp_path / "hosts").write_text("box0\nbox1\nbox2\nbox3\n")
    fast_network = NetworkSpec("eth1", FAST_NETWORK.address, [600, 50, 600, 600, 600], host_indices=range(4))
    cluster = Cluster(5, [SLOW_NETWORK, fast_network])
    result = ssh.run_on_terminal_host(
        cluster, lambda rank: rank.run_shell(SSH_CHECK_RECIPE, cwd=tmp_path), no_sshd=[2, 4]
    )
    assert (tmp_path / "good").read_text() == "box0\nbox3\n", result.stdout + result.stderr
    assert_trained_on(get_training_reports(result), 2)
