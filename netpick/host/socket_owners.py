"""Finds the processes that own sockets, from /proc. It attaches to none of them."""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import psutil

from netpick.host.files import read_text_or_empty

_COLLECTIVE_LIBRARY = re.compile(r"/lib(torch|nccl|rccl|gloo)[^/\n]*\.so")


class SocketOwner(NamedTuple):
    """A process that has a descriptor for a socket.

    Attributes:
        is_stopped: Whether a signal or a debugger has stopped it.
        has_collective_library: Whether it has loaded torch, NCCL, RCCL or Gloo.
    """

    pid: int
    name: str
    is_stopped: bool = False
    has_collective_library: bool = True


def find_socket_owners(inodes: Iterable[int]) -> dict[int, SocketOwner]:
    """Return the owner of each of `inodes`, except those of another user's or another PID namespace's processes.

    A forked child, such as a data loader's worker, inherits its parent's sockets. So the oldest process is the owner.
    """
    remaining = {f"socket:[{inode}]": inode for inode in inodes}
    if not remaining:
        return {}
    owners: dict[int, SocketOwner] = {}
    for process in _list_processes_by_age():
        with contextlib.suppress(psutil.Error, OSError):
            if targets := remaining.keys() & _read_descriptor_targets(process.pid):
                owner = _describe_process(process)
                owners |= {remaining.pop(target): owner for target in targets}
        if not remaining:
            break
    return owners


def _list_processes_by_age() -> list[psutil.Process]:
    processes = []
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            processes.append((process.create_time(), pid, process))
    return [process for *_, process in sorted(processes)]


def _read_descriptor_targets(pid: int) -> set[str]:
    targets = set()
    for descriptor in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):  # closed since the directory was listed
            targets.add(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
    return targets


def _describe_process(process: psutil.Process) -> SocketOwner:
    return SocketOwner(
        process.pid,
        process.name(),
        is_stopped=process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP),
        has_collective_library=bool(_COLLECTIVE_LIBRARY.search(read_text_or_empty(Path(f"/proc/{process.pid}/maps")))),
    )
