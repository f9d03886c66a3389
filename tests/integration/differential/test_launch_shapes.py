"""A small sample of the launch shapes. For more, run: python -m tests.support.differential --launch-shapes 0-299"""

import pytest

from tests.support import differential

# Each succeeds without netpick: a stale RANK, a helper task, NNODES under srun, workers that inherit their rank, NNODES
# with two tasks on each node, and NNODES with a stale master, under mpirun and without a launcher.
SEEDS = (3, 11, 26, 28, 1161, 1291, 2193)


@pytest.mark.usefixtures("run_cluster")
@pytest.mark.parametrize("seed", SEEDS)
def test_netpick_breaks_no_working_launch(require_program, seed):
    require_program("slurmctld", "slurm-wlm and munge", root=True)
    comparison = differential.compare_launch_shape(seed, long_timeout=True)
    assert comparison.outcome == "same", comparison.details
