"""Runs a function as the ranks of a job on an emulated cluster.

The ranks are forked, so torch is imported only once, and the function can be a closure.
"""

import ctypes
import functools
import gc
import logging
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

from tests.support.topology import STATE_DIRECTORY, build_cluster, resolve_for_host

TOOL_SEARCH_PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin:/sbin"

# From <sched.h>, <sys/mount.h> and <sys/prctl.h>.
_CLONE_NEWNS = 0x20000
_CLONE_NEWUTS = 0x4000000
_CLONE_NEWIPC = 0x8000000
_CLONE_NEWUSER = 0x10000000
_CLONE_NEWPID = 0x20000000
_CLONE_NEWNET = 0x40000000
_MS_BIND = 0x1000
_MS_REC = 0x4000
_MS_PRIVATE = 0x40000
_PR_SET_PDEATHSIG = 1

_PACKAGE_BY_PROGRAM = {
    "ip": "iproute2",
    "tc": "iproute2",
    "nft": "nftables",
    "ethtool": "ethtool",
    "nsenter": "util-linux",
}
# A rank does not inherit the variables that start with these prefixes.
_CLEARED_PREFIXES = ("NCCL_", "GLOO_", "TP_", "MASTER_", "NETPICK", "SLURM", "PET_", "RANK", "WORLD_SIZE", "LOCAL_")
_CLEARED_PREFIXES += ("KUBERNETES_", "LWS_", "VC_", "JOB_COMPLETION_", "FLUX_", "LSB_")
_libc = ctypes.CDLL(None, use_errno=True)


@dataclass
class RankContext:
    """The argument of a job function: the rank's identity, a shell on its host, and cluster-wide events."""

    host: int  # the host's index
    local_rank: int
    rank: int
    world_size: int

    def run_shell(self, command, **run_options):
        """Run `command`, a per-host setting, in bash, and return the CompletedProcess with its captured output."""
        command = resolve_for_host(command, self.host)
        return subprocess.run(["bash", "-c", command], text=True, capture_output=True, check=False, **run_options)

    def set_event(self, name):
        """Set the event `name`, which every rank of the cluster can see."""
        (STATE_DIRECTORY / name).touch()

    def wait_for_event(self, name):
        """Block until some rank has set the event `name`."""
        while not (STATE_DIRECTORY / name).exists():
            time.sleep(0.005)

    def barrier(self, name):
        """Block until all ranks have reached the barrier `name`. Each name can be used once."""
        self.set_event(f"{name}-{self.rank}")
        for rank in range(self.world_size):
            self.wait_for_event(f"{name}-{rank}")


@dataclass
class RankResult:
    """The outcome of the job function on one rank."""

    host: int
    value: object = None
    error: BaseException | None = None
    finished: bool = False  # False if the rank was killed or timed out
    log: str = ""  # stdout and stderr


@functools.cache
def get_skip_reason():
    """Return why this machine cannot build a cluster, or None if it can."""
    if sys.platform != "linux":
        return "network namespaces need Linux"
    missing_packages = {
        package for program, package in _PACKAGE_BY_PROGRAM.items() if not shutil.which(program, path=TOOL_SEARCH_PATH)
    }
    if missing_packages:
        return f"network tools are missing: sudo apt-get install {' '.join(sorted(missing_packages))}"
    if not _run_in_child(_unshare_namespaces, print_traceback=False):
        return "user namespaces are not allowed: run as root, or allow them with sysctl"
    return None


def run_cluster(
    cluster,
    job,
    *,
    ranks_per_host=1,
    env=None,
    set_rank_variables=True,
    absent_hosts=(),
    unawaited_ranks=(),
    timeout_s=60,
):
    """Build `cluster`, call `job(RankContext)` in one process for each rank, and return their RankResults.

    Args:
        ranks_per_host: The number of processes on each host.
        env: Environment variables, as per-host settings (see `resolve_for_host`). None omits a default variable.
        set_rank_variables: Whether to set RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT.
        absent_hosts: The indices of hosts that exist and count towards the world size, but start no rank.
        unawaited_ranks: Ranks that are not expected to exit. They are killed when all others have exited.
        timeout_s: The time after which all remaining ranks are killed.
    """
    world_size = cluster.host_count * ranks_per_host
    contexts = [
        RankContext(rank // ranks_per_host, rank % ranks_per_host, rank, world_size)
        for rank in range(world_size)
        if rank // ranks_per_host not in absent_hosts
    ]
    with tempfile.TemporaryDirectory() as directory_name:
        output_directory = Path(directory_name)

        def run_rank(context):
            _redirect_output(output_directory / f"{context.rank}.log")
            signal.signal(signal.SIGINT, signal.default_int_handler)
            enter_host(cluster, context.host)
            _set_rank_environment(cluster, context, env or {}, set_rank_variables)
            result = _call_job(job, context)
            (output_directory / f"{context.rank}.result").write_bytes(pickle.dumps(result))

        def run_init_process():
            """Run as PID 1 of the new PID namespace. Its exit kills every process of the cluster."""
            _call_libc("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL)
            _call_libc("mount", b"proc", b"/proc", b"proc", 0, None)
            gc.freeze()  # a full collection would copy every page of the forked ranks
            build_cluster(cluster)
            _create_private_temporary_directories()
            rank_by_pid = {_fork(functools.partial(run_rank, context)): context.rank for context in contexts}
            _wait_for_ranks(rank_by_pid, unawaited_ranks, timeout_s)

        def run_namespace_parent():
            """Create the namespaces. Only the children of this process are in the new PID namespace."""
            _call_libc("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL)
            _unshare_namespaces()
            os._exit(0 if _run_in_child(run_init_process) else 1)

        if not _run_in_child(run_namespace_parent):
            raise RuntimeError("the cluster could not be built")
        return [_load_result(output_directory, context) for context in contexts]


def get_return_values(results):
    """Return each rank's return value. If any rank raised or timed out, fail with the logs of those ranks."""
    failures = [result for result in results if not result.finished or result.error is not None]
    assert not failures, "\n".join(f"host {result.host}:\n{result.log}" for result in failures)
    return [result.value for result in results]


def enter_host(cluster, host):
    """Move this process to `host` of `cluster`: its interfaces, hostname, sysfs, /etc/hosts and resolv.conf."""
    with open(f"/run/netns/h{host}") as namespace_file:
        _call_libc("setns", namespace_file.fileno(), _CLONE_NEWNET)
    _call_libc("unshare", _CLONE_NEWNS | _CLONE_NEWUTS)
    socket.sethostname(resolve_for_host(cluster.hostnames, host))
    _call_libc("mount", b"sysfs", b"/sys", b"sysfs", 0, None)
    for interface in cluster.get_nominal_speeds(host):
        _bind_mount(STATE_DIRECTORY / f"speed{host}-{interface}", Path("/sys/class/net", interface, "speed"))
    for file_name in ("hosts", "resolv.conf"):
        target = Path("/etc", file_name).resolve()
        if not target.exists():  # a symlink into /run, which is now an empty tmpfs
            target.parent.mkdir(parents=True, exist_ok=True)
            target.touch()
        _bind_mount(STATE_DIRECTORY / f"{file_name}{host}", target)


def _call_libc(function_name, *args):
    """Call a libc function, and raise OSError if it returns a non-zero value."""
    if getattr(_libc, function_name)(*args) != 0:
        error_number = ctypes.get_errno()
        raise OSError(error_number, f"{function_name}: {os.strerror(error_number)}")


def _bind_mount(source, target):
    _call_libc("mount", bytes(source), bytes(target), None, _MS_BIND, None)


def _fork(target, print_traceback=True):
    """Call `target` in a child process, and return the child's PID. The child exits with 1 if `target` raises."""
    sys.stdout.flush()
    sys.stderr.flush()
    if pid := os.fork():
        return pid
    try:
        target()
        os._exit(0)
    except BaseException:
        if print_traceback:
            traceback.print_exc()
            sys.stderr.flush()
    finally:
        os._exit(1)


def _run_in_child(target, print_traceback=True):
    """Call `target` in a child process, wait for it, and return whether it exited with 0."""
    _, wait_status = os.waitpid(_fork(target, print_traceback), 0)
    return wait_status == 0


def _wait_for_ranks(rank_by_pid, unawaited_ranks, timeout_s):
    """Reap children until only `unawaited_ranks` remain in `rank_by_pid`, or until `timeout_s` has passed."""
    deadline = time.monotonic() + timeout_s
    while any(rank not in unawaited_ranks for rank in rank_by_pid.values()) and time.monotonic() < deadline:
        pid, _ = os.waitpid(-1, os.WNOHANG)
        if rank_by_pid.pop(pid, None) is None:
            time.sleep(0.02)


def _unshare_namespaces():
    """Create network, mount, PID and IPC namespaces. An unprivileged user becomes root of a new user namespace."""
    uid, gid = os.geteuid(), os.getegid()
    flags = _CLONE_NEWNET | _CLONE_NEWNS | _CLONE_NEWPID | _CLONE_NEWIPC
    if uid == 0:
        _call_libc("unshare", flags)
    else:
        _call_libc("unshare", flags | _CLONE_NEWUSER)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"0 {uid} 1")
        Path("/proc/self/gid_map").write_text(f"0 {gid} 1")
    _call_libc("mount", None, b"/", None, _MS_REC | _MS_PRIVATE, None)  # no mount propagates to the machine
    os.environ["PATH"] = TOOL_SEARCH_PATH


def _create_private_temporary_directories():
    """Give the cluster its own /dev/shm and TMPDIR.

    Launchers name their files by hostname, port and PID, all of which repeat between concurrent clusters.
    """
    _call_libc("mount", b"tmpfs", b"/dev/shm", b"tmpfs", 0, None)
    os.environ["TMPDIR"] = tempfile.mkdtemp(dir=STATE_DIRECTORY)


def _redirect_output(log_path):
    """Send stdout and stderr to `log_path`, and remove pytest's log handlers."""
    log_descriptor = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(log_descriptor, descriptor)
    sys.stdout = sys.stderr = os.fdopen(log_descriptor, "w", buffering=1)
    logging.root.handlers.clear()


def _set_rank_environment(cluster, context, env, set_rank_variables):
    """Replace the inherited distributed settings with the defaults for `context`, overridden by `env`."""
    for name in list(os.environ):
        if name.startswith(_CLEARED_PREFIXES):
            del os.environ[name]
    defaults = {"OMP_NUM_THREADS": 1, "NCCL_HOSTID": "host{i}", "HOST": "{i}"}
    if set_rank_variables:
        defaults |= {
            "RANK": context.rank,
            "WORLD_SIZE": context.world_size,
            "LOCAL_RANK": context.local_rank,
            "MASTER_ADDR": resolve_for_host(cluster.hostnames, 0),
            "MASTER_PORT": 29500,
        }
    for name, setting in (defaults | env).items():
        value = resolve_for_host(setting, context.host)
        if value is not None:
            os.environ[name] = str(value)


def _call_job(job, context):
    """Return a RankResult with the return value or the exception of `job(context)`."""
    result = RankResult(context.host, finished=True)
    try:
        result.value = job(context)
    except BaseException as error:
        traceback.print_exc()
        result.error = error
    return result


def _load_result(output_directory, context):
    """Read the result and the log that the rank `context` wrote to `output_directory`."""
    result_path = output_directory / f"{context.rank}.result"
    result = pickle.loads(result_path.read_bytes()) if result_path.exists() else RankResult(context.host)
    result.log = (output_directory / f"{context.rank}.log").read_text(errors="replace")
    return result
