"""A small sample of the random jobs. For more, run: python -m tests.support.differential 0-299"""

import pytest

from tests.support import differential, random_jobs
from tests.support.nccl import library

# Each of these jobs succeeds without netpick.
SEEDS = (29, 30, 33, 36, 39, 40, 42, 52, 92)


def test_seeds_cover_every_behavior_launch_method_and_nccl_release():
    jobs = [random_jobs.generate_job(seed) for seed in SEEDS]
    assert {job.behavior for job in jobs} == set(random_jobs.BEHAVIORS)
    assert {job.launch_method for job in jobs} == {"torchrun", *random_jobs.FORKED_LAUNCH_METHODS}
    assert {job.nccl_release for job in jobs if "nccl" in job.backends} == set(library.RELEASES)


@pytest.mark.alone
@pytest.mark.usefixtures("run_cluster")
def test_netpick_neither_breaks_nor_slows_a_working_job():
    if skip_reason := library.get_skip_reason():
        pytest.skip(skip_reason)
    failures = [
        f"{comparison.outcome}: {comparison.details}"
        for _, comparison in differential.compare_jobs(SEEDS, worker_count=4, long_timeout=True)
        if comparison.outcome not in ("same", "faster")
    ]
    assert not failures, "\n\n".join(failures)
