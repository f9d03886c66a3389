"""Jobs that the real torchrun or mp.spawn starts complete an all-reduce over the fast network."""

import pytest

from tests.support import Cluster, get_return_values
from tests.support.helpers import TRAINING_SCRIPT, TWO_HOST_CLUSTER, assert_trained_on, run_cli, run_training_command
from tests.support.launchers import (
    LOOPBACK_HOSTNAME_CLUSTER,
    NETPICK_RUN,
    NETPICK_RUN_C10D,
    SERVICE_ADDRESS_CLUSTER,
    write_job_script,
)


@pytest.mark.parametrize(
    "command",
    [
        f"{NETPICK_RUN} torchrun --nproc-per-node 2 {TRAINING_SCRIPT}",
        f"{NETPICK_RUN} torchrun --nproc-per-node 2 --nnodes 2 --rdzv-backend c10d --rdzv-endpoint node0:29400 {TRAINING_SCRIPT}",
        f"netpick run -- A=1 B=2 C=3 nice torchrun --nproc-per 2 --nnode=2 --node_rank {{i}} --master-addr node0 {TRAINING_SCRIPT}",
        f"NODE_RANK={{i}} {NETPICK_RUN_C10D} --nproc-per-node 2 --rdzv-endpoint node1 {TRAINING_SCRIPT}",
        f"torchrun --nproc-per-node 2 --nnodes 2 --node-rank {{i}} --master-addr node0 {TRAINING_SCRIPT} --configure",
    ],
    ids=["netpick-flags", "c10d", "torchrun-static-flags", "torchrun-c10d-flags", "configure"],
)
def test_torchrun(run_cluster, command):
    assert_trained_on(run_training_command(run_cluster, TWO_HOST_CLUSTER, command), world_size=4)


def test_c10d_endpoint_that_torchrun_does_not_recognize_as_local(run_cluster):
    command = f"{NETPICK_RUN_C10D} --rdzv-endpoint 10.0.0.2 --rdzv-conf read_timeout=20 {TRAINING_SCRIPT}"
    assert_trained_on(run_training_command(run_cluster, LOOPBACK_HOSTNAME_CLUSTER, command), world_size=2)


def test_c10d_with_a_master_address_and_no_endpoint(run_cluster):
    command = f"{NETPICK_RUN_C10D} --master-addr 10.0.0.1 --master-port 29500 {TRAINING_SCRIPT}"
    assert_trained_on(run_training_command(run_cluster, LOOPBACK_HOSTNAME_CLUSTER, command), world_size=2)


def test_c10d_behind_a_service_address_with_only_pet_variables(run_cluster):
    env = {
        "PET_NNODES": "2:2",
        "PET_RDZV_BACKEND": "c10d",
        "PET_RDZV_ENDPOINT": "10.0.0.99:23456",
        "PET_NODE_RANK": "{i}",
    }
    command = f"netpick run -- torchrun {TRAINING_SCRIPT}"
    assert_trained_on(run_training_command(run_cluster, SERVICE_ADDRESS_CLUSTER, command, env=env), world_size=2)


def test_two_c10d_agents_on_one_host(run_cluster):
    command = f"{NETPICK_RUN_C10D} --rdzv-endpoint localhost {TRAINING_SCRIPT}"
    cluster = Cluster(1, TWO_HOST_CLUSTER.networks)
    reports = run_training_command(run_cluster, cluster, f"{command} & {command} && wait $!")
    assert [(report["rank"], report["size"]) for report in reports] == [(0, 2), (1, 2)]


def test_different_rendezvous_ids_are_an_error(run_cluster):
    def job(rank):
        command = f"{NETPICK_RUN_C10D} --rdzv-endpoint node0 --rdzv-id {1731 + rank.rank} train.py"
        return run_cli(*command.split()[1:])

    for output in get_return_values(run_cluster(TWO_HOST_CLUSTER, job, set_rank_variables=False)):
        assert output.code == 1
        assert "[launch-rdzv-id]\n  --rdzv-id 1731: node0.\n  --rdzv-id 1732: node1." in output.err


def test_configure_works_when_torchrun_is_inside_a_shell_script(run_cluster, tmp_path):
    (tmp_path / "job.sh").write_text(
        f"torchrun --nnodes 2 --node-rank $HOST --master-addr ${{MASTER_ADDR:-node0}} {TRAINING_SCRIPT} --configure"
    )
    command = f"netpick run -- bash {tmp_path}/job.sh"
    assert_trained_on(run_training_command(run_cluster, TWO_HOST_CLUSTER, command), world_size=2)


def test_standalone_torchrun_on_each_node_does_not_hang(run_cluster):
    command = f"{NETPICK_RUN} torchrun --standalone {TRAINING_SCRIPT}"
    reports = run_training_command(run_cluster, TWO_HOST_CLUSTER, command)
    assert [report["size"] for report in reports] == [1, 1]


def test_mp_spawn(run_cluster, tmp_path):
    source = """
def run_worker(local_rank, choice):
    assert "RANK" not in os.environ and netpick.configure() == choice
    os.environ.update(RANK=str(choice.node_rank * 2 + local_rank), WORLD_SIZE="4")
    training.print_report(training.run_training())

if __name__ == "__main__":
    torch.multiprocessing.spawn(run_worker, (netpick.configure(master="node0", nnodes=2),), nprocs=2)
"""
    command = f"python {write_job_script(tmp_path, source)}"
    assert_trained_on(run_training_command(run_cluster, TWO_HOST_CLUSTER, command), world_size=4)
