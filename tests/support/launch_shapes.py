"""Generates a launch shape from a seed: what starts the job, and, independently, how its script finds its ranks.

The network is always the same. What varies is whether the environment that netpick reads describes the real job.
"""

import random
from dataclasses import dataclass

from tests.support.random_networks import choose_weighted

HOST_COUNT = 2
OWN_URL = "tcp://node0:23001"


@dataclass(frozen=True)
class LaunchShape:
    """One generated job.

    Attributes:
        starter: What starts the tasks: a real "srun", the variables of "mpirun", an "operator" that exports each task's
            RANK and WORLD_SIZE, or a "shell" that exports neither.
        exported: Further variables that every task inherits, whether or not they are right.
        rank_source: Where the script reads its task's index: "RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK" or its own
            "arguments".
        workers_per_task: How many ranks each task forks. With 0, the task itself is a rank.
        has_helper_task: Whether the last task never joins the process group.
        init_method: "env://", or the script's own URL.
        entry_point: "run", "configure", or "configure in workers".
    """

    seed: int
    starter: str
    tasks_per_host: int
    is_cyclic: bool
    exported: dict
    rank_source: str
    workers_per_task: int
    has_helper_task: bool
    init_method: str
    entry_point: str

    @property
    def task_count(self):
        return HOST_COUNT * self.tasks_per_host

    @property
    def world_size(self):
        return (self.task_count - self.has_helper_task) * max(self.workers_per_task, 1)

    @property
    def ignores_stated_launch(self):
        """Whether the four env:// variables are well formed and uncontradicted, and yet do not describe the job.

        netpick takes such variables as the user's statement, so it is documented to stop these jobs.
        """
        variables = {"RANK": "own", "WORLD_SIZE": self.task_count} if self.starter == "operator" else {}
        variables |= self.exported
        is_stated = {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= variables.keys() and variables.get("MASTER_PORT") == 29500
        if not is_stated or self.starter in ("srun", "mpirun"):
            return False
        has_other_values = (variables["RANK"], variables["WORLD_SIZE"]) != ("own", self.task_count)
        return has_other_values or self.has_helper_task or variables["MASTER_ADDR"] != "node0"


def generate_shape(seed):
    """Return the LaunchShape for `seed`."""
    rng = random.Random(seed)
    starter = choose_weighted(rng, {"srun": 5, "mpirun": 1, "operator": 3, "shell": 1})
    tasks_per_host, workers_per_task = rng.choice([1, 1, 2]), rng.choice([0, 0, 2])
    task_count = HOST_COUNT * tasks_per_host
    candidates = {
        "MASTER_ADDR": choose_weighted(rng, {"node0": 8, "localhost": 1, "old-head": 1, None: 2}),
        "MASTER_PORT": choose_weighted(rng, {29500: 7, "tcp://10.0.0.1:23001": 1, None: 3}),
        "NNODES": choose_weighted(rng, {HOST_COUNT: 2, 4: 1, None: 7}),
        "RANK": choose_weighted(rng, {0: 1, None: 7}),
        "WORLD_SIZE": choose_weighted(rng, {HOST_COUNT: 1, task_count: 2, 2 * task_count: 1, None: 6}),
    }
    exported = {name: value for name, value in candidates.items() if value is not None}
    native_source = {"srun": "SLURM_PROCID", "mpirun": "OMPI_COMM_WORLD_RANK", "operator": "RANK", "shell": "arguments"}
    entry_points = ["run", "configure", *["configure in workers"] * bool(workers_per_task)]
    return LaunchShape(
        seed,
        starter,
        tasks_per_host,
        is_cyclic=rng.random() < 0.2,
        exported=exported,
        rank_source=rng.choice([native_source[starter], native_source[starter], "arguments"]),
        workers_per_task=workers_per_task,
        has_helper_task=rng.random() < 0.15,
        init_method=rng.choice(["env://", OWN_URL]),
        entry_point=rng.choice(entry_points),
    )
