"""A WORLD_SIZE that counts processes which never start."""

import re

from netpick.rendezvous import job_size
from tests.support import Cluster, get_return_values
from tests.support.commands import run_shell_on_hosts
from tests.support.helpers import (
    TRAINING_SCRIPT,
    UNSHAPED_NETWORK,
    get_error_messages,
    make_configure_job,
    make_training_job,
)
from tests.support.training import parse_reports


def test_every_rank_questions_the_world_size_and_the_printed_size_runs(run_cluster, monkeypatch):
    monkeypatch.setattr(job_size, "_MIN_IDLE_S", 0.0)
    cluster = Cluster(2, [UNSHAPED_NETWORK])
    results = run_cluster(cluster, make_configure_job(timeout=3), env={"WORLD_SIZE": 4})
    messages = get_error_messages(results, "launch-missing")
    assert ["WORLD_SIZE may be too large. Its value, 4, is from the environment." in m for m in messages] == [True] * 2

    world_size = re.search(r"set WORLD_SIZE to (\d+)", messages[0])[1]
    reports = get_return_values(run_cluster(cluster, make_training_job(), env={"WORLD_SIZE": world_size}))
    assert [report["size"] for report in reports] == [2, 2]


def test_the_advised_torchrun_starts_the_ranks_that_pet_nnodes_lacks(run_cluster, monkeypatch):
    monkeypatch.setattr(job_size, "_MIN_IDLE_S", 0.0)
    cluster = Cluster(2, [UNSHAPED_NETWORK])
    operator_env = {"WORLD_SIZE": 4, "PET_NNODES": 2, "PET_NPROC_PER_NODE": 2, "PET_NODE_RANK": "{i}"}
    operator_env |= {"RANK": "{i}", "PET_MASTER_ADDR": "node0", "PET_MASTER_PORT": 29500}
    messages = get_error_messages(
        run_cluster(cluster, make_configure_job(timeout=3), env=operator_env), "launch-missing"
    )
    assert ["Start the script with torchrun" in message for message in messages] == [True] * 2

    command = f"torchrun {TRAINING_SCRIPT} --configure"
    for result in run_shell_on_hosts(run_cluster, cluster, command, env=operator_env):
        assert result.returncode == 0, result.stderr
        assert [report["size"] for report in parse_reports(result.stdout)] == [4, 4]
