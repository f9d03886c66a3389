"""The registry of schedulers, and everything that the launchers say about one process.

To support another scheduler, write a module with a `read_info` function and add one record to `SCHEDULERS`.
A Kubernetes controller's `read_info` goes into `POD_CONTROLLERS`.
"""

from collections.abc import Callable, Mapping

from msgspec import Struct

from netpick.launch import (
    env_method,
    flux,
    indexed_job,
    leader_worker_set,
    lsf,
    mpi,
    pbs,
    slurm,
    torchrun_worker,
    volcano,
)
from netpick.launch.spec import LauncherInfo, UnknownLaunch
from netpick.launch.torchrun_settings import TorchrunSettings
from netpick.options import Options

type Environ = Mapping[str, str]


class Scheduler(Struct, frozen=True):
    """A launcher that starts processes on several nodes, and describes them in its own variables.

    Attributes:
        read_info: Returns what its variables say, or None if it did not start this process.
        job_id_variables: Variables whose values change whenever it starts a new set of processes.
        commands: Its programs that run their arguments on other nodes.
        read_multi_node_info: Replaces `read_info` where the job's nodes may each have been started separately.
        detect_batch_script: Returns an UnknownLaunch if this process runs once for a multi-node allocation.
    """

    read_info: Callable[[Environ], LauncherInfo | None]
    job_id_variables: tuple[str, ...] = ()
    commands: tuple[str, ...] = ()
    read_multi_node_info: Callable[[Environ], LauncherInfo | None] | None = None
    detect_batch_script: Callable[[Environ], UnknownLaunch | None] | None = None


# Innermost first: mpirun can run inside any job, and Flux inside a Slurm or LSF job.
SCHEDULERS = (
    Scheduler(mpi.read_info, ("PMIX_NAMESPACE",), ("mpirun", "mpiexec")),
    Scheduler(flux.read_info, ("FLUX_JOB_ID",), ("flux",)),
    Scheduler(
        slurm.read_info,
        ("SLURM_JOB_ID", "SLURM_STEP_ID"),
        ("srun", "sbatch", "salloc"),
        slurm.read_multi_node_info,
        slurm.detect_batch_script,
    ),
    Scheduler(pbs.read_info, commands=("qsub",)),
    Scheduler(lsf.read_info, commands=("bsub", "blaunch", "jsrun")),
)
# Each starts one pod for each node. `pod_resolution` decides whether that describes the job.
POD_CONTROLLERS = (leader_worker_set.read_info, volcano.read_info, indexed_job.read_info)
REMOTE_COMMANDS = frozenset({"ssh", "pdsh", "clush", "kubectl"}.union(*(each.commands for each in SCHEDULERS)))


class LaunchSources(Struct, frozen=True):
    """What the options and each launcher say, before any precedence is applied.

    Attributes:
        is_command: Whether the caller is a command of netpick, and not `configure()`.
        torchrun: The settings of a torchrun that may start after netpick.
        worker: Set if this process is a worker of torchrun.
        env_ranks: What RANK and WORLD_SIZE say, whoever set them.
        env_nodes: What NNODES and NODE_RANK say. Only commands read them.
        schedulers: Innermost first.
        pod: This pod's group, if no other source gives the ranks or contradicts it.
    """

    environ: Environ
    options: Options
    is_command: bool
    torchrun: TorchrunSettings | None
    worker: LauncherInfo | None
    env_ranks: LauncherInfo | None
    env_nodes: LauncherInfo | None
    schedulers: tuple[LauncherInfo, ...]
    pod: LauncherInfo | None = None

    @property
    def launchers(self) -> list[LauncherInfo]:
        """All that are present, in order of precedence."""
        return [info for info in (self.pod, self.env_nodes, self.env_ranks, *self.schedulers) if info]

    @property
    def innermost_scheduler(self) -> LauncherInfo | None:
        """The scheduler that started this process as one of its tasks, if any."""
        return next((info for info in self.schedulers if info.size), None)

    @property
    def has_agent_store(self) -> bool:
        return self.worker is not None and self.worker.uses_agent_store and not self.torchrun


def read_launch_sources(environ: Environ, options: Options, torchrun: TorchrunSettings | None) -> LaunchSources:
    schedulers = tuple(info for scheduler in SCHEDULERS if (info := scheduler.read_info(environ)))
    worker = torchrun_worker.read_worker_info(environ)
    # A worker's PET_* variables are those of its running agent, but it may start another torchrun.
    pending_torchrun = None if worker and not (torchrun and torchrun.is_on_command_line) else torchrun
    return LaunchSources(
        environ,
        options,
        is_command=torchrun is not None,
        torchrun=pending_torchrun,
        worker=worker,
        env_ranks=worker or env_method.read_rank_variables(environ),
        env_nodes=env_method.read_node_variables(environ) if pending_torchrun else None,
        schedulers=schedulers,
    )


def read_pod_info(environ: Environ) -> LauncherInfo | None:
    """Return what a Kubernetes controller's variables in `environ` say about this pod, if anything."""
    return next(filter(None, (read_info(environ) for read_info in POD_CONTROLLERS)), None)


def read_multi_node_schedulers(environ: Environ) -> tuple[LauncherInfo, ...]:
    """Return each scheduler's info for a job with one process on each of several nodes."""
    readers = (scheduler.read_multi_node_info or scheduler.read_info for scheduler in SCHEDULERS)
    return tuple(info for read_info in readers if (info := read_info(environ)))


def detect_batch_script(environ: Environ) -> UnknownLaunch | None:
    """Return an UnknownLaunch if this process runs once for a scheduler's multi-node allocation."""
    results = (scheduler.detect_batch_script(environ) for scheduler in SCHEDULERS if scheduler.detect_batch_script)
    return next(filter(None, results), None)


def get_scheduler_job_id(environ: Environ) -> str:
    """Return an id that changes whenever a scheduler starts new processes, which inherit the old environment."""
    names = (name for scheduler in reversed(SCHEDULERS) for name in scheduler.job_id_variables)
    return " ".join(environ.get(name, "") for name in names).strip()
