"""Finds out whether the workers that one process has spawned all inherited its RANK, or its rank under a scheduler.

Such workers compute their real ranks themselves, so the inherited ones count their parents. They must stay out of
the rendezvous: the quickest on each node would complete it, and a later one would take the master port from the job.

Each worker announces its RANK by binding an abstract Unix socket, whose name its siblings read in /proc/net/unix.
"""

import contextlib
import os
import re
import socket
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from netpick.diagnostics.codes import Code
from netpick.errors import create_error
from netpick.host.files import read_text_or_empty
from netpick.launch import Launch
from netpick.launch.rank_resolution import EXPLICIT_OPTIONS
from netpick.launch.torchrun_worker import TORCHRUN_WORKER
from netpick.model import Diagnosis
from netpick.net.worker import raise_if_cancelled

_SIBLING_TIMEOUT_S = 3.0  # workers start together, but each imports torch first
_POLL_INTERVAL_S = 0.01
_HELPER_PROCESS = re.compile(r"multiprocessing\.(resource_tracker|forkserver)")
_retained_sockets: list[socket.socket] = []  # announcements of a shared RANK, for siblings that have yet to start


@contextlib.contextmanager
def check_rank_is_unique(launch: Launch) -> Iterator[None]:
    """Raise `launch-shared-rank` if a sibling has this process's RANK. Siblings see this one during the block."""
    multiprocessing = sys.modules.get("multiprocessing")
    is_spawned_worker = multiprocessing is not None and multiprocessing.parent_process() is not None
    may_inherit_rank = launch.launcher not in (EXPLICIT_OPTIONS, TORCHRUN_WORKER) and not launch.ranks.per_node
    if sys.platform != "linux" or not is_spawned_worker or not may_inherit_rank:
        yield
        return
    prefix = f"netpick/{os.getppid()}/{launch.endpoint.port}/{launch.ranks.size}/"
    with socket.socket(socket.AF_UNIX) as announcement:
        announcement.bind(f"\0{prefix}{launch.ranks.rank}/{os.getpid()}")
        if launch.ranks.rank in _wait_for_sibling_ranks(prefix):
            _retained_sockets.append(announcement.dup())
            headline = f"several workers of process {os.getppid()} have inherited rank {launch.ranks.rank}."
            fix = "Call netpick.configure() once before they are spawned, or give each worker its own RANK."
            raise create_error(Diagnosis(Code.LAUNCH_SHARED_RANK, headline, (fix,)))
        yield


def _wait_for_sibling_ranks(prefix: str) -> set[int]:
    """Return the ranks that siblings announce under `prefix`. Waits for the first, if this process may have one."""
    deadline = time.monotonic() + _SIBLING_TIMEOUT_S
    pattern = re.compile(rf"@{prefix}(\d+)/(\d+)")
    while True:
        announcements = pattern.findall(read_text_or_empty(Path("/proc/net/unix")))
        ranks = {int(rank) for rank, pid in announcements if int(pid) != os.getpid()}
        if ranks or time.monotonic() >= deadline or not _may_have_sibling():
            return ranks
        raise_if_cancelled()
        time.sleep(_POLL_INTERVAL_S)


def _may_have_sibling() -> bool:
    """Return whether the parent has another child that runs this process's program, or may be about to fork one."""
    with contextlib.suppress(psutil.Error):
        own_process, parent = psutil.Process(), psutil.Process(os.getppid())
        if parent.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP):  # it sleeps once all have started
            return True
        is_forkserver_child = _is_helper(own_process)
        for child in parent.children():
            with contextlib.suppress(psutil.Error):
                is_same_kind = child.exe() == own_process.exe() and _is_helper(child) == is_forkserver_child
                if child != own_process and is_same_kind:
                    return True
    return False


def _is_helper(process: psutil.Process) -> bool:
    return bool(_HELPER_PROCESS.search(" ".join(process.cmdline())))
