"""Jobs that a real Slurm starts complete an all-reduce over the fast network."""

from pathlib import Path

import pytest

from tests.support import Cluster
from tests.support.helpers import TRAINING_SCRIPT, TWO_HOST_CLUSTER, assert_trained_on, run_training_command
from tests.support.launchers import CONFIGURE_AND_TRAIN, NETPICK_RUN_C10D, START_SLURM

OPEN_MPI_5_MPIRUN = Path(__file__).parents[3] / ".cache/openmpi5/bin/mpirun"
# Slurm's node names, gpu007 and nid010, resolve here as well as the hostnames.
SLURM_CLUSTER = Cluster(
    2, TWO_HOST_CLUSTER.networks, etc_hosts="127.0.0.1 localhost\n10.0.0.1 node0 gpu007\n10.0.0.2 node1 nid010"
)


@pytest.fixture
def run_with_slurm(run_cluster, require_program):
    """A function that starts Slurm with `node_names`, runs `command` on host 0, and returns the training reports."""
    require_program("slurmctld", "slurm-wlm and munge", root=True)

    def run_command(command, cluster=SLURM_CLUSTER, node_names="gpu007 nid010"):
        return run_training_command(run_cluster, cluster, f"{START_SLURM} {node_names}; {command}")

    return run_command


@pytest.mark.parametrize(
    ("command", "world_size"),
    [
        (f"srun -N2 --ntasks-per-node 2 {CONFIGURE_AND_TRAIN}", 4),
        (f"srun -N2 -n3 --distribution cyclic {CONFIGURE_AND_TRAIN}", 3),
        (
            f"printf 'nid010\\ngpu007\\nnid010\\n' >/run/order; SLURM_HOSTFILE=/run/order srun -n3 -m arbitrary {CONFIGURE_AND_TRAIN}",
            3,
        ),
        (f"srun -N2 -n4 netpick run -- python {TRAINING_SCRIPT}", 4),
        (
            f"salloc -N2 -n4 bash -c 'python -c \"import netpick; assert not netpick.configure().variables\" && srun {CONFIGURE_AND_TRAIN}'",
            4,
        ),
    ],
    ids=["block", "cyclic-uneven", "rank-0-not-on-the-first-node", "run-for-each-task", "salloc"],
)
def test_srun(run_with_slurm, command, world_size):
    reports = run_with_slurm(command)
    assert_trained_on(reports, world_size)
    assert all(report["env"]["RANK"] == report["env"]["SLURM_PROCID"] for report in reports)
    node_count = sum(1 / int(report["env"]["LOCAL_WORLD_SIZE"]) for report in reports)
    assert node_count == 2


def test_torchrun_nnodes_overrides_the_node_count_of_the_step(run_with_slurm):
    reports = run_with_slurm(f"""srun -N2 netpick run -- torchrun --nnodes 1 {TRAINING_SCRIPT} || exit
        step="netpick run -- torchrun --nnodes 2 --master-addr node0"
        srun -N1 -w gpu007 $step {TRAINING_SCRIPT} & srun -N1 -w nid010 $step --node-rank 1 {TRAINING_SCRIPT} && wait $!""")
    assert [report["size"] for report in reports].count(1) == 2
    assert_trained_on([report for report in reports if report["size"] > 1], world_size=2)


def test_srun_recipes_start_with_netpick_disabled(run_with_slurm):
    reports = run_with_slurm(
        f"export NETPICK=0; srun -N2 netpick run -- torchrun {TRAINING_SCRIPT} && srun -N2 netpick run -- python {TRAINING_SCRIPT}"
    )
    assert_trained_on(reports[0::2], world_size=2, interface="eth0")
    assert_trained_on(reports[1::2], world_size=2, interface="eth0")


def test_open_mpi_5_inside_slurm(run_with_slurm, require_program):
    require_program(OPEN_MPI_5_MPIRUN, "Open MPI 5 with tests/support/get-openmpi5.sh")
    # If Slurm's node name is the hostname, mpirun omits its own node from the step that starts its daemons.
    command = (
        f"salloc -N2 -n2 {OPEN_MPI_5_MPIRUN} --allow-run-as-root --bind-to none --map-by node {CONFIGURE_AND_TRAIN}"
    )
    reports = run_with_slurm(command, TWO_HOST_CLUSTER, node_names="node0 node1")
    assert_trained_on(reports, world_size=2)
    assert [report["env"].get("SLURM_PROCID") for report in reports] == [None, "0"]


def test_sbatch_with_unresolvable_node_names(run_with_slurm, tmp_path):
    script_path, output_path = tmp_path / "job.sh", tmp_path / "output"
    script_path.write_text(f"""#!/bin/bash
eval "$(netpick env)" && exit 1
srun --ntasks-per-node=1 netpick run -- torchrun --nproc-per-node 2 {TRAINING_SCRIPT}
""")
    command = (
        f"sbatch -N2 -o {output_path} {script_path}; while squeue -h | grep -q .; do sleep 0.2; done; cat {output_path}"
    )
    assert_trained_on(run_with_slurm(command, TWO_HOST_CLUSTER), world_size=4)
    assert "this is a 2-node Slurm job, outside srun. [usage-batch-body]" in output_path.read_text()
    assert "srun --ntasks-per-node=1 netpick run -- torchrun" in output_path.read_text()


def test_command_in_an_srun_pty_shell_is_single_node_but_a_nested_step_is_not(run_with_slurm, tmp_path):
    (tmp_path / "interactive.sh").write_text(f"""[ $SLURM_PROCID = 0 ] || exit 0
python -c 'import netpick; assert not netpick.configure(timeout=3).variables' && srun --overlap -N2 -n2 {CONFIGURE_AND_TRAIN}
""")
    command = f"script -qec 'srun -N2 -n2 --pty bash --norc -m {tmp_path}/interactive.sh' /dev/null"
    assert_trained_on(run_with_slurm(command), world_size=2)


def test_printed_srun_flag_fixes_one_torchrun_per_task(run_with_slurm):
    task_command = f"{NETPICK_RUN_C10D} --rdzv-endpoint node0 {TRAINING_SCRIPT}"
    command = f"""output=$(srun -N2 --ntasks-per-node=2 {task_command} 2>&1) && exit 1
        [ $(grep -c launch-tasks-per-node <<<"$output") = 4 ] || {{ echo "$output"; exit 1; }}
        srun -N2 $(grep -o -m1 -e '--ntasks-per-node=[0-9]*' <<<"$output") {task_command}"""
    assert_trained_on(run_with_slurm(command, TWO_HOST_CLUSTER, node_names="node0 node1"), world_size=2)
