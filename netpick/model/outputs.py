"""netpick's outputs: diagnoses, each node's configuration, and the Choice that users get."""

from collections.abc import Mapping
from dataclasses import dataclass

from msgspec import Struct, field

from netpick.model.text import escape_control_characters


@dataclass(frozen=True)
class Diagnosis:
    """What was observed, what that means and how to fix it."""

    code: str
    headline: str
    lines: tuple[str, ...] = ()
    nodes: tuple[str, ...] = ()  # the names of the affected nodes
    network: str = ""  # the label of the affected network

    def __post_init__(self) -> None:
        object.__setattr__(self, "code", str(self.code))  # users get a plain str, also for a member of `Code`

    def format_text(self, prefix: str = "") -> str:
        head = f"netpick: {prefix}{self.headline} [{self.code}]"
        return "\n  ".join(escape_control_characters(line) for line in (head, *self.lines))


@dataclass(frozen=True)
class NetworkInfo:
    """One network, as this node sees it."""

    interface: str
    address: str
    chosen: bool
    gbit_per_s: float | None  # of the slowest node; None where it was not measured
    reason: str


class Edit(Struct, frozen=True):
    """One change to the job, with its reason."""

    name: str  # of a variable, or of a torchrun flag
    old: str | None
    new: str
    reason: str = field(name="proof")

    @property
    def is_flag(self) -> bool:
        return self.name.startswith("--")


class RankInfo(Struct, frozen=True):
    """One process's position in the job."""

    node_rank: int = 0
    nnodes: int = 1
    local_rank: int = 0
    local_size: int = 1  # 0 where it is not known

    @property
    def is_global_rank_zero(self) -> bool:
        """Whether this is the process that logs for the whole job."""
        return self.node_rank == self.local_rank == 0


class NodeConfig(Struct, frozen=True):
    """The leader's decision for one process.

    Attributes:
        kept_variables: The user's own values that remain in effect.
        streams: TCP streams for each connection of the job's backend.
        master_addr: The master address for a launcher that lacks one. If empty, the launch's own applies.
        address: This node's address on the selected network.
        failed_addresses: This node's addresses on the networks that failed their connectivity check.
        report_json: The result of `doctor` or `bench`.
        differs_from_rank_zero: Whether `edits` assign other values than on the node of rank 0.
    """

    edits: tuple[Edit, ...] = ()
    kept_variables: dict[str, str] = field(default={}, name="kept")
    streams: int = 1
    stream_gain: float | None = None
    master_addr: str = field(default="", name="master")
    master_port: int = 0
    address: str = ""
    failed_addresses: tuple[str, ...] = ()
    networks: tuple[NetworkInfo, ...] = ()
    summary: str = ""
    warnings: tuple[Diagnosis, ...] = ()
    report_json: str = field(default="", name="report")
    rank_info: RankInfo = RankInfo()
    differs_from_rank_zero: bool = False

    @property
    def new_values(self) -> dict[str, str]:
        return {edit.name: edit.new for edit in self.edits}


@dataclass(frozen=True)
class Choice:
    """What `configure()` did on this node."""

    variables: Mapping[str, str]
    networks: tuple[NetworkInfo, ...] = ()
    summary: str = ""
    warnings: tuple[str, ...] = ()
    node_rank: int = 0
    nnodes: int = 1
    streams: int = 1  # TCP streams for each connection that the backend makes
    stream_gain: float | None = None  # over the backend's default throughput; None if there is none, or unmeasured
