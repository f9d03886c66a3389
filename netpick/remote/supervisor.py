"""The node's side of --hosts: runs one netpick command, relays its output, and terminates it when ssh disconnects.

The command runs in a fork of the supervisor, so that Python starts only once on each node.
"""

import contextlib
import os
import select
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from typing import IO, Any, NoReturn

import psutil

from netpick.host import interfaces
from netpick.launch import DEFAULT_PORT
from netpick.model import addresses, codec
from netpick.model.text import escape_control_characters, format_list
from netpick.net.sockets import create_listener
from netpick.output import log
from netpick.remote import process_tree
from netpick.remote.protocol import DETACH, PING, Frame, FrameKind, NodeInfo, StartRequest
from netpick.variables import NODE_NAME_VARIABLE

_READ_SIZE = 1 << 16
# With its header, a frame is then one atomic write, which a login script's output cannot split.
_MAX_PAYLOAD_BYTES = select.PIPE_BUF - 64
_POLL_INTERVAL_S = 0.05
_OUTPUT_DRAIN_TIMEOUT_S = 1.0  # for a process such as `tee` to write its last lines after the command has exited
_STDOUT_FD = 1


def run_supervisor() -> dict[str, Any]:
    """Report READY, wait for the StartRequest, fork, and supervise the child until the job ends.

    Returns only in the child, with the flags of the netpick command that it must run.
    """
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as port_lock:
        node_info = NodeInfo(_list_master_addresses(), _reserve_master_port(port_lock))
        _write_all(_STDOUT_FD, Frame(FrameKind.READY, codec.encode(node_info)).encode())
        line = sys.stdin.buffer.readline()
        if not line.endswith(b"\n"):  # the terminal has aborted, for example because another node is unreachable
            sys.exit()
        request = StartRequest.from_json(line)
        if request.flags["node_rank"] != "0":
            port_lock.close()
        survey_file = tempfile.TemporaryFile() if request.flags["save"] else None  # noqa: SIM115
        supervisor = _Supervisor(request.shutdown_timeout_s, survey_file)
        if supervisor.fork_command():
            supervisor.supervise_command()
            port_lock.close()
            supervisor.detach_and_exit()

    os.environ[NODE_NAME_VARIABLE] = request.node_name
    _apply_default_variables(request.default_variables)
    if survey_file:  # the descriptor is duplicated, because `survey_file` is closed when this function returns
        return request.flags | {"save": f"/dev/fd/{os.dup(survey_file.fileno())}"}
    return request.flags


class _Supervisor:
    """Forks the command, sends its output as frames, and handles the terminal's control messages.

    Args:
        shutdown_timeout_s: The time between SIGTERM and SIGKILL.
        survey_file: The temporary file that the command writes for --save.
    """

    def __init__(self, shutdown_timeout_s: float, survey_file: IO[bytes] | None) -> None:
        self._shutdown_timeout_s = shutdown_timeout_s
        self._survey_file = survey_file
        self._watchdog_fd = process_tree.fork_watchdog(shutdown_timeout_s)
        self._pipe_kinds: dict[int, FrameKind] = {}  # the command's output pipes that are still open
        self._termination_lock = threading.Lock()
        self._job_ended = threading.Event()  # set once all descendants are terminated, or on DETACH

    def fork_command(self) -> bool:
        """Fork with the child's output redirected to pipes. Return True in the supervisor, and False in the child."""
        # The message pipe backs only Python's sys.stderr, so it closes when netpick exits or execs the job's command.
        message_read, message_write = os.pipe()
        stdout_read, stdout_write = os.pipe()
        stderr_read, stderr_write = os.pipe()
        if child_pid := os.fork():
            self._command = psutil.Process(child_pid)
            self._pipe_kinds = {
                message_read: FrameKind.MESSAGE,
                stdout_read: FrameKind.STDOUT,
                stderr_read: FrameKind.STDERR,
            }
            for fd in (message_write, stdout_write, stderr_write):
                os.close(fd)
            return True

        os.setsid()
        null_fd = os.open(os.devnull, os.O_RDONLY)
        for standard_fd, source_fd in enumerate((null_fd, stdout_write, stderr_write)):
            os.dup2(source_fd, standard_fd)
        for fd in (null_fd, stdout_read, stdout_write, stderr_read, stderr_write, message_read, self._watchdog_fd):
            os.close(fd)
        sys.stderr = os.fdopen(message_write, "w", buffering=1, errors="backslashreplace")
        return False

    def supervise_command(self) -> None:
        """Relay output until the whole job has ended, since another node may fail after this one has succeeded."""
        for signal_number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, lambda *_: self._start_termination())
        threading.Thread(target=self._handle_control_messages, daemon=True).start()
        while (exit_code := process_tree.reap_children(self._command.pid)) is None:
            self._relay_output(_POLL_INTERVAL_S)
        drain_deadline = time.monotonic() + _OUTPUT_DRAIN_TIMEOUT_S
        while self._pipe_kinds and time.monotonic() < drain_deadline:
            self._relay_output(_POLL_INTERVAL_S)
        _send_frames(FrameKind.EXIT, str(exit_code).encode())
        if exit_code:
            self._start_termination()
        while self._pipe_kinds and not self._job_ended.is_set():
            self._relay_output(_POLL_INTERVAL_S)
        self._job_ended.wait()
        self._relay_output(0)

    def detach_and_exit(self) -> NoReturn:
        """Release the ssh connection, then discard the output of background processes, so that none gets SIGPIPE."""
        if remaining := [f"{name} ({process.pid})" for process, name in process_tree.list_descendants().items()]:
            names = escape_control_characters(format_list(remaining))
            _send_frames(FrameKind.MESSAGE, f"netpick: still running in the background: {names}\n".encode())
        _send_frames(FrameKind.END)
        for standard_fd in range(3):
            os.dup2(os.open(os.devnull, os.O_RDWR), standard_fd)
        _write_all(self._watchdog_fd, b"\n")
        while self._pipe_kinds:
            self._relay_output(None)
        os._exit(0)

    def _relay_output(self, timeout_s: float | None) -> None:
        """Wait up to `timeout_s` for output on the command's pipes, and send it to the terminal."""
        readable_fds, _, _ = select.select(self._pipe_kinds, [], [], timeout_s)
        for fd in readable_fds:
            if data := os.read(fd, _READ_SIZE):
                _send_frames(self._pipe_kinds[fd], data)
            elif self._pipe_kinds.pop(fd) == FrameKind.MESSAGE:
                if self._survey_file:
                    self._survey_file.seek(0)
                    _send_frames(FrameKind.SURVEY, self._survey_file.read())
                _send_frames(FrameKind.NETPICK_DONE)

    def _handle_control_messages(self) -> None:
        """Handle the lines on stdin until DETACH. At EOF, terminate the job."""
        with contextlib.suppress(OSError):
            for line in sys.stdin.buffer:
                message = line.decode().strip()
                if message == DETACH:
                    self._job_ended.set()
                    return
                if message == PING:
                    _send_frames(FrameKind.MESSAGE)
                else:
                    process_tree.forward_signal(signal.Signals[message], self._command)
        self._terminate_job()

    def _start_termination(self) -> None:
        """Terminate the job from a new thread, so that the main thread can relay output while the job checkpoints."""
        threading.Thread(target=self._terminate_job).start()

    def _terminate_job(self) -> None:
        with self._termination_lock:
            if self._job_ended.is_set():
                return
            process_tree.terminate_descendants(self._shutdown_timeout_s)
            if sys.platform != "linux":  # orphans cannot be adopted there, but most stay in the command's process group
                with contextlib.suppress(OSError):
                    os.killpg(self._command.pid, signal.SIGTERM)
            self._job_ended.set()


def _apply_default_variables(defaults: Mapping[str, str]) -> None:
    """Set the variables in `defaults` that the login has not set, and log the names of those whose values differ."""
    conflicts = [name for name, value in defaults.items() if os.environ.setdefault(name, value) != value]
    if conflicts:
        log.info(
            f"keeping {format_list(conflicts)} from this node's login environment. "
            f"To override it, pass --env {conflicts[0]}"
        )


def _list_master_addresses() -> tuple[str, ...]:
    """Return this node's addresses. The one that ssh connected to is first, since with NETPICK=0 no other is tried."""
    local_addresses = dict.fromkeys(entry.address for entry in interfaces.list_local_addresses())
    # SSH_CONNECTION is "CLIENT_ADDRESS CLIENT_PORT SERVER_ADDRESS SERVER_PORT".
    ssh_addresses = os.environ.get("SSH_CONNECTION", "").split()[2:3]
    return tuple(sorted(local_addresses, key=lambda address: (address not in ssh_addresses, addresses.is_v6(address))))


def _reserve_master_port(port_lock: socket.socket) -> int:
    """Return the default master port if it is free, since a firewall most likely allows it, or else an ephemeral port.

    The job needs the ephemeral range anyway. It starts listening only seconds later. Until then `port_lock` binds the
    UDP port of the same number, which prevents another job's supervisor from selecting the default port too.
    """
    with contextlib.suppress(OSError), create_listener(DEFAULT_PORT):
        port_lock.bind(("127.0.0.1", DEFAULT_PORT))
        return DEFAULT_PORT
    with create_listener(0) as listener:
        return int(listener.getsockname()[1])


def _send_frames(kind: FrameKind, data: bytes = b"") -> None:
    """Send `data` to the terminal in as many frames as it needs, and at least one."""
    for offset in range(0, len(data) or 1, _MAX_PAYLOAD_BYTES):
        _write_all(_STDOUT_FD, Frame(kind, data[offset : offset + _MAX_PAYLOAD_BYTES]).encode())


def _write_all(fd: int, data: bytes) -> None:
    with contextlib.suppress(OSError):  # the reader has exited, which EOF on stdin also reports
        while data:
            data = data[os.write(fd, data) :]
