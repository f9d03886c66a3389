"""Verifies and times a real all-reduce, in a child process, since a hung backend cannot be cancelled."""

import contextlib
import functools
import json
import os
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence

import msgspec
from msgspec import Struct

from netpick.backends import BACKEND_RULES
from netpick.commands.doctor import all_reduce_worker
from netpick.diagnostics.codes import Code
from netpick.model import Backend, Diagnosis, Node, NodeConfig, ProbeResults
from netpick.model.all_reduce import AllReduceRun, AllReduceTiming, compute_sample
from netpick.model.doctor_report import CheckResults
from netpick.model.text import format_list, format_value_groups
from netpick.net.event_loop import EventLoop
from netpick.rendezvous import LeaderSession, RequestHandlers, RequestType
from netpick.selection.decider import Decision

# For the import of torch, which can take half of it on a cold network disk, and again for each run.
_WORKER_TIMEOUT_S = 60.0
_PROCESS_GROUP_TIMEOUT_S = 20
_NVIDIA_SMI_TIMEOUT_S = 10.0
_MAX_ERROR_LENGTH = 300
# Started by path. With `-m`, a file such as random.py in the working directory would shadow the standard library.
_WORKER_SCRIPT = all_reduce_worker.__file__


class AllReduceRequest(Struct, frozen=True):
    """The parameters of one node's worker, which creates its process groups through the rendezvous store."""

    variables: dict[str, str]  # netpick's, which are added to the environment of the first run
    backend: Backend
    rank: int
    world_size: int
    store_host: str
    store_port: int
    key_prefix: str
    is_timed: bool
    is_compared: bool  # whether a second run follows, without `variables`


class WorkerResult(Struct, frozen=True):
    """One node's result of one run, or of the import of torch."""

    error: str = ""
    is_timeout: bool = False
    is_import_error: bool = False
    samples: tuple[tuple[int, float], ...] = ()  # (bytes, seconds per all-reduce), for the small and the large message


RUN_ALL_REDUCE = RequestType("timed-all-reduce", AllReduceRequest, list[WorkerResult])
CHECK_GPU_IN_USE = RequestType("gpu-in-use", str, bool)
START_WORKER = RequestType("start-worker", str, WorkerResult)
STOP_WORKER = RequestType("stop-worker", str, bool)


def check_all_reduce(
    session: LeaderSession,
    results: ProbeResults,
    decision: Decision,
    is_beside_job: bool = False,
    keys_in_use: Collection[str] = (),
) -> CheckResults:
    """Verify and time an all-reduce across all nodes with the variables of `decision`, and then without them.

    Args:
        is_beside_job: Whether a job seems to be running. Then nothing is timed, and no GPU is used.
        keys_in_use: The keys of the networks that carry other traffic, on which nothing is timed.
    """
    if reason := _get_skip_reason(session, results.nodes, decision.backend, is_beside_job):
        return _report_skip(decision, reason)
    replies = session.broadcast_request(START_WORKER, "", _WORKER_TIMEOUT_S)
    errors = _get_errors([(results.nodes[index].name, reply) for index, reply in replies.items()])
    if not errors:
        checks = _run_workers(session, results, decision, is_beside_job, keys_in_use)
    elif all(reply.is_import_error for reply in replies.values() if reply.error):
        checks = _report_skip(decision, f"torch cannot be imported on {format_list(errors)} ({min(errors.values())})")
    else:
        checks = _report_failure(decision, errors)
    session.broadcast_request(STOP_WORKER, "")
    return checks


def _report_skip(decision: Decision, reason: str) -> CheckResults:
    subject = "A real NCCL all-reduce" if decision.backend == "nccl" else "A real all-reduce"
    return CheckResults(not_checked=(f"{subject}: {reason}.",), all_reduce_timing=AllReduceTiming(skip_reason=reason))


def _report_failure(decision: Decision, errors: Mapping[str, str]) -> CheckResults:
    timing = AllReduceTiming(skip_reason="the all-reduce failed")
    return CheckResults((_diagnose_failure(decision, errors),), all_reduce="failed", all_reduce_timing=timing)


def _run_workers(
    session: LeaderSession, results: ProbeResults, decision: Decision, is_beside_job: bool, keys_in_use: Collection[str]
) -> CheckResults:
    """Run the all-reduces in the started workers. The parameters are those of `check_all_reduce`."""
    nodes, backend = results.nodes, decision.backend
    untimed_reason = _get_untimed_reason(len(nodes), decision, is_beside_job, keys_in_use)
    single_run_reason = untimed_reason or _get_single_run_reason(decision, keys_in_use)
    requests = {}
    for index, (node, node_config) in enumerate(zip(nodes, decision.node_configs, strict=True)):
        store_host, store_port = _get_store_address(results, node, node_config)
        requests[index] = AllReduceRequest(
            variables=node_config.new_values,
            backend=backend,
            rank=node.rank,
            world_size=len(nodes),
            store_host=store_host,
            store_port=store_port,
            key_prefix=session.probe_token[:8],
            is_timed=not untimed_reason,
            is_compared=not single_run_reason,
        )
    replies = session.send_requests(RUN_ALL_REDUCE, requests, 2 * _WORKER_TIMEOUT_S)
    if errors := _get_errors([(nodes[index].name, reply[0]) for index, reply in replies.items()]):
        return _report_failure(decision, errors)
    if untimed_reason:
        notes = (f"The all-reduce's bus bandwidth: {untimed_reason}.",) if len(nodes) > 1 else ()
        timing = AllReduceTiming(skip_reason=untimed_reason)
        return CheckResults(not_checked=notes, all_reduce="passed", all_reduce_timing=timing)
    with_netpick = summarize_run([(nodes[index].name, reply[0]) for index, reply in replies.items()])
    own_results = [(nodes[index].name, reply[-1]) for index, reply in replies.items()]
    timing = AllReduceTiming(with_netpick, None if single_run_reason else summarize_run(own_results), single_run_reason)
    return CheckResults(all_reduce="passed", all_reduce_timing=timing)


def _get_skip_reason(session: LeaderSession, nodes: Sequence[Node], backend: Backend, is_beside_job: bool) -> str:
    """Return why no all-reduce can be run, or ""."""
    if names := [node.name for node in nodes if "torch" not in node.versions]:
        return f"torch is not installed on {format_list(names)}"
    if backend != "nccl":
        return ""
    if names := [node.name for node in nodes if not node.has_gpu]:
        return f"no GPU on {format_list(names)}"
    if is_beside_job:
        return "it would take GPU memory from the running job"
    replies = session.broadcast_request(CHECK_GPU_IN_USE, "", _NVIDIA_SMI_TIMEOUT_S)
    if names := [nodes[index].name for index, is_in_use in replies.items() if is_in_use]:
        return f"it would take GPU memory from a process on {format_list(names)}"
    return ""


def _get_untimed_reason(node_count: int, decision: Decision, is_beside_job: bool, keys_in_use: Collection[str]) -> str:
    """Return why the all-reduce is only verified, or "" if it is also timed."""
    if node_count == 1:
        return "it needs a second node"
    if is_beside_job:
        return "a job is running, so a test would get only a share of the network"
    if labels := [row.network.label for row in decision.rows if row.chosen and row.network.key in keys_in_use]:
        return f"there is other traffic on {format_list(labels)}"
    return ""


def _get_single_run_reason(decision: Decision, keys_in_use: Collection[str]) -> str:
    """Return why there is no second run with the job's own variables, or ""."""
    names = {name for node_config in decision.node_configs for name in node_config.new_values}
    gloo_names = {name for name in names if name.startswith("GLOO_")}
    nccl_names = {name for name in names - gloo_names if not name.startswith("TP_")}
    if not (nccl_names if decision.backend == "nccl" else gloo_names):
        return "netpick changes none of this backend's variables"
    if labels := [row.network.label for row in decision.rows if row.network.key in keys_in_use]:
        return f"there is other traffic on {format_list(labels)}"
    return ""


def _get_errors(results: Sequence[tuple[str, WorkerResult]]) -> dict[str, str]:
    """Return the error messages among the (node name, result) pairs in `results`, by node name."""
    return {name: result.error[:_MAX_ERROR_LENGTH].rstrip(".") for name, result in results if result.error}


def summarize_run(results: Sequence[tuple[str, WorkerResult]]) -> AllReduceRun:
    """Combine the (node name, result) pairs of one run. The nodes have already agreed on their samples."""
    if errors := _get_errors(results):
        # The first node to time out closes its connections, which the others report as an error.
        is_timeout = any(result.is_timeout for _, result in results)
        return AllReduceRun("timed out" if is_timeout else "failed", errors=tuple(format_value_groups(errors.items())))
    _, result = results[0]
    small, large = (compute_sample(size_bytes, seconds, len(results)) for size_bytes, seconds in result.samples)
    return AllReduceRun("passed", small, large)


def _diagnose_failure(decision: Decision, errors: Mapping[str, str]) -> Diagnosis:
    """Return `collective-failed` for `errors`, the workers' messages by node name."""
    headline = f"a real {BACKEND_RULES[decision.backend].DISPLAY_NAME} all-reduce failed."
    lines = (
        *format_value_groups(errors.items()),
        "TCP between the nodes works, so check the backend: its versions, drivers and other environment variables.",
    )
    network = next((row.network.label for row in decision.rows if row.chosen), "")
    return Diagnosis(Code.COLLECTIVE_FAILED, headline, lines, tuple(errors), network)


def _get_store_address(results: ProbeResults, node: Node, node_config: NodeConfig) -> tuple[str, int]:
    """Return the host and port at which the worker on `node` connects to the store.

    That is the address at which `node` joined the rendezvous, unless `node_config` gives the job another master
    address, for example to avoid a network that drops large frames.
    """
    connection = node.store_connection
    if results.joined_at_master and node_config.master_addr not in ("", connection.store_address):
        return node_config.master_addr, results.master_port
    return connection.store_address or "127.0.0.1", connection.store_port or results.master_port


def is_gpu_in_use(environ: Mapping[str, str]) -> bool:
    """Return whether nvidia-smi lists a process on the first GPU that is visible in `environ`."""
    gpu_id = environ.get("CUDA_VISIBLE_DEVICES", "").partition(",")[0].strip() or "0"
    command = ["nvidia-smi", f"--id={gpu_id}", "--query-compute-apps=pid", "--format=csv,noheader"]
    try:
        output = subprocess.run(command, env=environ, capture_output=True, timeout=_NVIDIA_SMI_TIMEOUT_S, check=True)
    except (OSError, subprocess.SubprocessError):
        return False
    return any(line.strip().isdigit() for line in output.stdout.splitlines())


class NodeWorker:
    """One node's worker process. It starts on one request and runs on the next, so a skip makes no node wait.

    Args:
        loop: Keeps serving while the handlers block.
        environ: The job's own environment.
    """

    def __init__(self, loop: EventLoop, environ: Mapping[str, str]) -> None:
        self._loop = loop
        self._environ = environ
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def handlers(self) -> RequestHandlers:
        return {
            CHECK_GPU_IN_USE: lambda _: self._loop.call_in_thread(lambda: is_gpu_in_use(self._environ)),
            START_WORKER: self._start_process,
            RUN_ALL_REDUCE: self._run_all_reduce,
            STOP_WORKER: self._stop_process,
        }

    def _start_process(self, _: str) -> WorkerResult:
        """Start the worker, and return the result of its import of torch."""
        self._process = subprocess.Popen(
            [sys.executable, _WORKER_SCRIPT, str(os.getpid())],
            env=self._environ,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
        )
        return self._wait_for_result()

    def _run_all_reduce(self, request: AllReduceRequest) -> list[WorkerResult]:
        """Return one result for each run of `request`, up to the first error."""
        assert self._process and self._process.stdin
        config = msgspec.structs.asdict(request) | {"timeout_s": _PROCESS_GROUP_TIMEOUT_S}
        with contextlib.suppress(OSError):  # the result then says that the worker has exited
            self._process.stdin.write(f"{json.dumps(config)}\n".encode())
        results = [self._wait_for_result()]
        if request.is_compared and not results[0].error:
            results.append(self._wait_for_result())
        return results

    def _stop_process(self, _: str = "") -> bool:
        """Kill the worker, and return whether there was one."""
        process, self._process = self._process, None
        if process:
            with process:
                process.kill()
        return process is not None

    def _wait_for_result(self) -> WorkerResult:
        assert self._process
        try:
            result = self._loop.call_in_thread(functools.partial(_read_result, self._process), _WORKER_TIMEOUT_S)
        except BaseException:
            self._stop_process()
            raise
        return result or WorkerResult(f"the worker process timed out after {_WORKER_TIMEOUT_S:.0f} s", is_timeout=True)


def _read_result(process: subprocess.Popen[bytes]) -> WorkerResult:
    """Block until the worker `process` prints a result, or exits."""
    prefix = all_reduce_worker.RESULT_PREFIX.encode()
    for line in process.stdout or ():
        if line.startswith(prefix):
            return msgspec.json.decode(line.removeprefix(prefix), type=WorkerResult)
    return WorkerResult(f"the worker process exited with code {process.wait()}")
