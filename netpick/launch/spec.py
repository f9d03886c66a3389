"""The records that describe a launch: what one launcher says, and what all of them add up to."""

import enum
import zlib

from msgspec import Struct

from netpick.diagnostics.codes import Code
from netpick.errors import NetpickError, create_error
from netpick.model import Diagnosis, RankInfo, addresses

DEFAULT_PORT = 29500
LOOPBACK = "127.0.0.1"
SPECIFY_NODES_ADVICE = (
    "For several nodes, give netpick --master HOST and --nnodes N, or call netpick.configure() in the script.",
    "For this node alone, give it --nnodes 1.",
)
SPECIFY_RANKS_ADVICE = ("Pass master, rank and world_size, or nnodes and node_rank, to netpick.configure().",)
# Below Kubernetes' node ports (30000) and the kernel's ephemeral ports (32768), and clear of 29400 and 29500.
_DERIVED_PORTS = range(20000, 29000)


class LauncherInfo(Struct, frozen=True):
    """What one launcher says about this process. Fields that `RankLayout` or `StoreEndpoint` has mean the same here.

    Attributes:
        size: 0 if the launcher gives only an endpoint.
        may_lack_exported_variables: Whether variables that the user exported may have reached only some ranks.
    """

    launcher: str
    size: int = 0
    rank: int | None = None
    per_node: bool = False
    size_is_upper_bound: bool = False
    local_rank: int | None = None
    local_size: int | None = None
    nnodes: int | None = None
    node_rank: int | None = None
    hosts: tuple[str, ...] = ()
    fallback_address: str = ""
    port: int | None = None
    is_leader: bool | None = None
    job_id: str = ""
    is_single_node: bool = False
    uses_agent_store: bool = False
    may_lack_exported_variables: bool = False


class UnknownLaunch(Struct, frozen=True):
    """Why the job's size or endpoint is unknown, so that no network is selected."""

    reason: str  # empty if nothing suggests that the process has peers
    advice: tuple[str, ...] = ()
    is_batch_script: bool = False  # an sbatch script or an salloc shell, which runs once for several nodes

    def to_warning(self) -> Diagnosis:
        return Diagnosis(Code.LAUNCH_UNKNOWN, f"nothing was chosen: {self.reason}.", self.advice)

    def to_error(self) -> NetpickError | None:
        """Return the error for `env`, `doctor` or `bench` in a batch script. `run` starts its command even there."""
        if not self.is_batch_script:
            return None
        return create_error(Diagnosis(Code.USAGE_BATCH_BODY, f"{self.reason}.", self.advice))


class RankLayout(Struct, frozen=True):
    """How many processes join the rendezvous, and which of them this one is.

    Attributes:
        size: The number of processes.
        rank: This process's index, or None if the rendezvous must assign it.
        per_node: Whether one process stands for each node, so that `size` and `rank` count nodes.
        size_is_upper_bound: Whether the node count is unknown, and `size` is only a multiple of it.
        task_count: The tasks that a scheduler started on the job's nodes, each of which may run a launcher.
        rank_info: This process's position according to the launcher, for use without a rendezvous.
        needs_export: Whether netpick must set RANK and WORLD_SIZE, as under srun or mpirun.
    """

    size: int = 1
    rank: int | None = None
    per_node: bool = False
    size_is_upper_bound: bool = False
    task_count: int = 0
    local_rank: int | None = None
    rank_info: RankInfo | None = None
    needs_export: bool = False


class StoreEndpoint(Struct, frozen=True):
    """Where the rendezvous store listens.

    Attributes:
        hosts: Names or addresses that all belong to one host.
        port: The port of netpick's rendezvous.
        job_port: The job's MASTER_PORT, which may differ from `port`.
        is_leader: Whether this process leads. If None, the process whose node owns an address in `hosts` does.
        port_is_derived: Whether netpick chose `port`, so that the job may not use it and a firewall may block it.
        leader_shares_port: Whether only the leader may know MASTER_PORT, and so sends it to the others.
        fallback_address: The host's likely address, for when its name does not resolve.
        first_scheduled_host: The first node of a multi-node scheduler job, for diagnoses.
    """

    hosts: tuple[str, ...] = ()
    port: int = DEFAULT_PORT
    job_port: int = DEFAULT_PORT
    is_leader: bool | None = None
    port_is_derived: bool = False
    leader_shares_port: bool = False
    fallback_address: str = ""
    first_scheduled_host: str = ""


class StoreMode(enum.Enum):
    """Who runs the rendezvous store."""

    NONE = enum.auto()  # all ranks are on this node, so there is no store
    AGENT = enum.auto()  # torchrun's agent already runs the job's store at the endpoint
    # The leader hosts netpick's own server, which makes plain torch clients wait, and closes it before the job starts.
    BUILTIN = enum.auto()
    TEMPORARY = enum.auto()  # the leader hosts torch's server, and closes it before another process starts the job's
    # The leader hosts torch's server, and can leave it open for a rank without netpick, because this same process goes
    # on to init_process_group.
    RETAINABLE = enum.auto()


class Certainty(enum.Enum):
    """How netpick knows a launch's size, ranks and endpoint. Only a stated launch is stopped for contradicting them."""

    STATED = enum.auto()  # by netpick's options, torchrun's settings or worker, or all four env:// variables
    INFERRED = enum.auto()  # from a scheduler, a pod, NNODES or a derived port, which the script need not use
    CONTRADICTED = enum.auto()  # from variables that a scheduler or the script's own torchrun line disagrees with


class PendingAgent(Struct, frozen=True):
    """The settings of the torchrun agent that starts after netpick. The defaults stand for no such agent."""

    uses_c10d: bool = False
    starts_workers_once: bool = False  # static, and without restarts
    local_addr: str = ""
    rdzv_id: str = ""  # set only if all nodes must have the same one
    nproc_per_node: int = 0  # 0 if unknown


class Launch(Struct, frozen=True):
    """What the launchers and options together say about this process's job.

    Attributes:
        launcher: The name of the launcher that gave the ranks.
        job_id: The scheduler's name for the job, which tells two jobs at one endpoint apart.
        is_pod_group: Whether a pod's variables gave the ranks.
        uncertainty: Set if the launch looks like a single node only because no other node is named.
    """

    launcher: str = ""
    ranks: RankLayout = RankLayout()
    endpoint: StoreEndpoint = StoreEndpoint()
    store_mode: StoreMode = StoreMode.TEMPORARY
    agent: PendingAgent = PendingAgent()
    certainty: Certainty = Certainty.STATED
    job_id: str = ""
    is_pod_group: bool = False
    uncertainty: UnknownLaunch | None = None

    @property
    def is_single_node(self) -> bool:
        return self.store_mode is StoreMode.NONE

    @property
    def uses_agent_store(self) -> bool:
        return self.store_mode is StoreMode.AGENT

    @property
    def keeps_store_open(self) -> bool:
        return self.store_mode is StoreMode.RETAINABLE


def build_pod_info(launcher: str, size: int, index: int, leader_host: str) -> LauncherInfo:
    """Return the info of pod `index` in a group of `size` pods, or of unknown size if that is 0."""
    return LauncherInfo(launcher, size, index, per_node=True, node_rank=index, hosts=(leader_host,))


def derive_side_port(master_port: int) -> int:
    """Return the port for a rendezvous that must leave `master_port` free."""
    return derive_port(f"beside {master_port}")


def derive_port(job_id: str, step_id: int = 0) -> int:
    """Return a port that is the same on every node of `job_id`, and differs between its steps."""
    return _DERIVED_PORTS[(zlib.crc32(job_id.encode(errors="replace")) + step_id) % len(_DERIVED_PORTS)]


def is_loopback_host(host: str) -> bool:
    return host.lower() == "localhost" or addresses.is_loopback(host)


def get_first_not_none(*values: int | None) -> int | None:
    return next((value for value in values if value is not None), None)
