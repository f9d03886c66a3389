"""Jobs that the real Open MPI or MPICH starts complete an all-reduce over the fast network."""

import pytest

from tests.support.helpers import TWO_HOST_CLUSTER, assert_trained_on, run_training_command
from tests.support.launchers import CONFIGURE_AND_TRAIN, build_head_node_script


@pytest.mark.parametrize(
    "assignments", ["", "MASTER_ADDR=node0 MASTER_PORT=12345"], ids=["no-master", "master-not-forwarded-with-x"]
)
def test_open_mpi(run_cluster, require_program, tmp_path, assignments):
    require_program("mpirun", "openmpi-bin")
    command = f"{assignments} mpirun --allow-run-as-root --bind-to none -H node0:2,node1:2 {CONFIGURE_AND_TRAIN}"
    reports = run_training_command(run_cluster, TWO_HOST_CLUSTER, build_head_node_script(tmp_path, command))
    assert_trained_on(reports, world_size=4)
    assert [report["env"]["LOCAL_RANK"] for report in reports] == ["0", "1", "0", "1"]


def test_mpich(run_cluster, require_program, tmp_path):
    require_program("mpiexec.mpich", "mpich")
    flags = f"-launcher-exec {tmp_path}/ssh -hosts node0,node1 -n 4 -ppn 2 -genv MASTER_ADDR node0"
    command = f"mpiexec.mpich {flags} {CONFIGURE_AND_TRAIN}"
    reports = run_training_command(run_cluster, TWO_HOST_CLUSTER, build_head_node_script(tmp_path, command))
    assert_trained_on(reports, world_size=4)
    assert [report["env"]["LOCAL_RANK"] for report in reports] == ["0", "1", "0", "1"]
