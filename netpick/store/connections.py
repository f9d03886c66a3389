"""Queries the operating system's TCP socket table for who holds a store's port, and who is connected to it."""

import contextlib
import os
from collections.abc import Collection
from typing import Any

import psutil

from netpick.model import addresses


def get_client_addresses(port: int, include_closing: bool = False, all_processes: bool = False) -> set[tuple[str, int]]:
    """Return the `(address, port)` of each client of the local `port`. TCPStore itself has no such query.

    The result is empty if the system hides its socket table. `include_closing` adds connections that are no longer
    established, and `all_processes` adds those that other processes have accepted.
    """
    return {
        (addresses.normalize_address(connection.raddr.ip), connection.raddr.port)
        for connection in _list_tcp_connections(None if all_processes else os.getpid())
        if connection.raddr
        and connection.laddr.port == port
        and (include_closing or connection.status == psutil.CONN_ESTABLISHED)
    }


def list_server_descriptors(ports: Collection[int]) -> set[int]:
    """Return the file descriptors of this process's servers on `ports`, and of its own connections to them."""
    return {
        connection.fd
        for connection in (_list_tcp_connections(os.getpid()) if ports else ())
        if connection.laddr.port in ports
        or (connection.raddr and connection.raddr.port in ports and connection.raddr.ip == connection.laddr.ip)
    }


def is_process_listening(port: int, include_parents: bool) -> bool:
    """Return whether this process listens on `port`.

    `include_parents` also checks its ancestors, because a script that spawns its ranks may host their store.
    """
    pids = [os.getpid()]
    if include_parents:
        with contextlib.suppress(psutil.Error):
            pids += [parent.pid for parent in psutil.Process().parents()]
    return any(_is_listening(connection, port) for pid in pids for connection in _list_tcp_connections(pid))


def is_process_connected(port: int) -> bool:
    """Return whether this process has an established connection to the remote `port`, on any host."""
    return any(
        connection.status == psutil.CONN_ESTABLISHED and connection.raddr.port == port
        for connection in _list_tcp_connections(os.getpid())
    )


def describe_port_owner(port: int) -> str:
    """Return the name and pid of the process that listens on the local `port`, if the system shows them."""
    for connection in _list_tcp_connections(None):
        if _is_listening(connection, port) and connection.pid:
            with contextlib.suppress(psutil.Error):
                return f"{psutil.Process(connection.pid).name()} (pid {connection.pid})"
    return "another program"


def _is_listening(connection: Any, port: int) -> bool:
    return bool(connection.status == psutil.CONN_LISTEN and connection.laddr.port == port)


def _list_tcp_connections(pid: int | None) -> list[Any]:
    """Return the TCP sockets of process `pid`, or of all processes if `pid` is None."""
    with contextlib.suppress(psutil.Error, OSError):
        return list(psutil.Process(pid).net_connections("tcp") if pid else psutil.net_connections("tcp"))
    return []
