"""Finds, signals and terminates the descendants of a node's supervisor. POSIX only."""

import contextlib
import ctypes
import os
import re
import signal
import sys
import time
from pathlib import Path

import psutil

_POLL_INTERVAL_S = 0.05
_MAX_KILL_ROUNDS = 20  # a process may fork just before it is killed
_PR_SET_CHILD_SUBREAPER = 36  # from linux/prctl.h
_WATCHDOG_SCRIPT = 'read -r released || exec "$WATCHDOG_PYTHON" -c "$WATCHDOG_PROGRAM"'
_WATCHDOG_PROGRAM = """\
import sys
sys.path = {path!r}
from netpick.remote import process_tree
process_tree.terminate_descendants({shutdown_timeout_s})
sys.exit("netpick's supervisor was killed on this node.")
"""


def fork_watchdog(shutdown_timeout_s: float) -> int:
    """Fork, turn the parent into a watchdog that terminates the job if the child is killed, and return in the child.

    The watchdog waits as a plain shell, so that it survives a `pkill python` or `pkill netpick`. Returns the write end
    of a pipe to it. A line on that pipe makes it exit without terminating anything.
    """
    read_fd, write_fd = os.pipe()
    _become_subreaper()
    if os.fork():
        os.dup2(read_fd, 0)
        program = _WATCHDOG_PROGRAM.format(path=sys.path, shutdown_timeout_s=shutdown_timeout_s)
        environ = os.environ | {"WATCHDOG_PYTHON": sys.executable, "WATCHDOG_PROGRAM": program}
        os.execve("/bin/sh", ["sh", "-c", _WATCHDOG_SCRIPT], environ)
    os.close(read_fd)
    _become_subreaper()
    return write_fd


def reap_children(command_pid: int) -> int | None:
    """Reap all exited children. If `command_pid` is one, return its exit code, or 128 + its signal as a shell does."""
    exit_code = None
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                break
            if pid == command_pid:
                exit_code = os.waitstatus_to_exitcode(status)
    return 128 - exit_code if exit_code and exit_code < 0 else exit_code


def forward_signal(signal_number: int, command: psutil.Process) -> None:
    """Send the signal to the topmost processes that handle it, or to `command` if none does.

    A wrapper such as sh or torchrun has no handler, and would be killed by the signal.
    """
    for process in _find_topmost_handlers(command, signal_number) or [command]:
        with contextlib.suppress(psutil.Error):
            process.send_signal(signal_number)


def terminate_descendants(shutdown_timeout_s: float) -> None:
    """Send one SIGTERM to each child's process group, and SIGKILL to all descendants left after `shutdown_timeout_s`.

    A launcher forwards SIGTERM to its workers, and a second one would interrupt their checkpoint. So workers get it
    from here only if their launcher exits first, which makes them children of this process.
    """
    deadline = time.monotonic() + shutdown_timeout_s
    skipped_groups = {os.getpgrp()}
    while list_descendants() and time.monotonic() < deadline:
        for child in psutil.Process().children():
            with contextlib.suppress(OSError):
                if (group := os.getpgid(child.pid)) not in skipped_groups:
                    skipped_groups.add(group)
                    os.killpg(group, signal.SIGTERM)
        time.sleep(_POLL_INTERVAL_S)
    for _ in range(_MAX_KILL_ROUNDS):
        if not (remaining := list_descendants()):
            return
        for process in remaining:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(_POLL_INTERVAL_S)


def list_descendants() -> dict[psutil.Process, str]:
    """Return this process's descendants, except zombies, with their names."""
    descendants = {}
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE:
                descendants[process] = process.name()
    return descendants


def _find_topmost_handlers(process: psutil.Process, signal_number: int) -> list[psutil.Process]:
    """Return `process` if it has a handler for the signal, and otherwise its nearest descendants that have one."""
    try:
        status = Path(f"/proc/{process.pid}/status").read_bytes()
        caught_mask = re.search(rb"^SigCgt:\s*(\w+)", status, re.MULTILINE)
        if caught_mask and int(caught_mask[1], 16) & (1 << (signal_number - 1)):
            return [process]
        return [handler for child in process.children() for handler in _find_topmost_handlers(child, signal_number)]
    except (OSError, psutil.Error):  # the process has exited, or this is not Linux
        return []


def _become_subreaper() -> None:
    """Adopt orphans, so that a daemonized process remains a descendant. This persists across exec, but not fork."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)
