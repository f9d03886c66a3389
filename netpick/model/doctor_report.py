"""The results of `doctor`. Their JSON is a released format: add fields with defaults, and remove none."""

from typing import Literal

from msgspec import Struct, field

from netpick.model.all_reduce import AllReduceTiming
from netpick.model.observation import JobSummary, Observation
from netpick.model.outputs import Diagnosis, Edit, NetworkInfo
from netpick.model.rdma import AdapterRow
from netpick.model.reports import Ring

CANNOT_RUN_CONCLUSION = "A job cannot run on these nodes until that error is fixed."


class CheckResults(Struct, frozen=True):
    """The results of the checks that only `doctor` runs. Each check returns one, and `+` merges them."""

    findings: tuple[Diagnosis, ...] = ()
    not_checked: tuple[str, ...] = ()  # each skipped check, with the reason
    all_reduce: Literal["passed", "failed", "not run"] = "not run"
    ring: Ring | None = None
    master_port_in_use: bool = field(default=False, name="beside_job")  # presumably by a running job
    observation: Observation | None = None
    is_passive: bool = False  # no test traffic was sent, so the survey has no probe results
    fault: Diagnosis | None = None  # why a single node fails its threshold
    is_threshold_unchecked: bool = False  # a single node's link speed is unknown
    all_reduce_timing: AllReduceTiming | None = None
    min_busbw: float = 0.0  # in GB/s, or 0 for no threshold

    def __add__(self, other: "CheckResults") -> "CheckResults":
        return CheckResults(
            findings=self.findings + other.findings,
            not_checked=self.not_checked + other.not_checked,
            all_reduce=self.all_reduce if other.all_reduce == "not run" else other.all_reduce,
            all_reduce_timing=self.all_reduce_timing or other.all_reduce_timing,
            min_busbw=self.min_busbw or other.min_busbw,
            ring=self.ring or other.ring,
            master_port_in_use=self.master_port_in_use or other.master_port_in_use,
            observation=self.observation or other.observation,
            is_passive=self.is_passive or other.is_passive,
            fault=self.fault or other.fault,
            is_threshold_unchecked=self.is_threshold_unchecked or other.is_threshold_unchecked,
        )


class DoctorReport(Struct, frozen=True):
    """The report of `doctor`, which `--json` prints unchanged. The defaults describe a failed rendezvous.

    Attributes:
        nodes: The node names, by node rank.
        launcher: What started the processes.
        backend: The backend's name, and whether the user stated it.
        networks: Every network, with node 0's address on it.
        backend_defaults: Sentences on the interfaces that each backend would use without netpick.
        summary: The line that `configure()` would log.
        conclusion: The report's last paragraph.
        is_healthy: Whether a job can run, which gives the exit code. There may still be `findings`.
        variables: The values that would be in effect on node 0.
        edits: The edits that node 0 would get.
        fault: The error that would stop a job.
        findings: The warnings.
        not_checked: Each skipped check, with the reason.
        all_reduce: "passed", "failed" or "not run".
        all_reduce_timing: Its latency and bandwidth, with and without netpick. None if it was not attempted.
        min_busbw: The threshold of --min-busbw in GB/s, or 0.
        adapters: The RDMA adapters.
        streams: The number of TCP streams that a job would use.
        stream_gain: Their throughput relative to one stream, or None if it was not measured.
        auto_streams_gain: The speedup that streams="auto" would give Gloo.
        ring: The search for a faster node order, if it ran.
        rendezvous_completed: Whether all nodes joined. Otherwise the report covers only this node.
        is_passive: Whether it is the report of --passive, which has no networks, edits or adapters.
        job: What `observation` shows about a running job.
        observation: The connections and counters, as read before any test traffic. None in older surveys.
    """

    nodes: tuple[str, ...] = ()
    launcher: str = ""
    backend: str = ""
    networks: tuple[NetworkInfo, ...] = ()
    backend_defaults: tuple[str, ...] = field(default=(), name="unaided")
    summary: str = ""
    conclusion: str = CANNOT_RUN_CONCLUSION
    is_healthy: bool = field(default=False, name="sound")
    variables: dict[str, str] = {}
    edits: tuple[Edit, ...] = ()
    fault: Diagnosis | None = None
    findings: tuple[Diagnosis, ...] = ()
    not_checked: tuple[str, ...] = ()
    all_reduce: str = "not run"
    all_reduce_timing: AllReduceTiming | None = None
    min_busbw: float = 0.0
    adapters: tuple[AdapterRow, ...] = ()
    streams: int = 1
    stream_gain: float | None = None
    auto_streams_gain: float | None = None
    ring: Ring | None = None
    rendezvous_completed: bool = field(default=False, name="met")
    is_passive: bool = field(default=False, name="passive")
    job: JobSummary | None = None
    observation: Observation | None = None
