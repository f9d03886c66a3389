"""Finds out whether a master address leads to this node, by name resolution or by connecting to it."""

import contextlib
import select
import socket
import time

from netpick.host import interfaces
from netpick.launch.spec import Launch, is_loopback_host
from netpick.net.sockets import create_listener

_SERVICE_TIMEOUT_S = 3.0  # a Kubernetes Service starts to forward shortly after its pod has started
_CONNECT_TIMEOUT_S = 0.5
_ACCEPT_TIMEOUT_S = 0.02  # for the handshake's last packet to be forwarded back
_RETRY_INTERVAL_S = 0.1


def is_local_host(host: str) -> bool:
    return any(map(interfaces.is_local_address, interfaces.resolve_hostname(host)))


def is_leader_node(launch: Launch) -> bool:
    endpoint = launch.endpoint
    return any(map(is_local_host, endpoint.hosts)) if endpoint.is_leader is None else endpoint.is_leader


def is_recognized_by_c10d(host: str) -> bool:
    """Return whether c10d takes `host` for this node. It knows only loopback, the host name and its addresses."""
    hostname = socket.gethostname()
    if is_loopback_host(host) or host == hostname:
        return True
    return not set(interfaces.resolve_hostname(host)).isdisjoint(interfaces.resolve_hostname(hostname))


def is_forwarded_here(host: str, port: int, wait_for_service: bool) -> bool | None:
    """Return whether a connection to `host` and `port` arrives at this node, or None if it fails.

    The agent that hosts torchrun's store connects to it in the same way, so a node for which this is False cannot be
    the host. With `wait_for_service`, a failed connection is retried for a few seconds.
    """
    deadline = time.monotonic() + _SERVICE_TIMEOUT_S
    with contextlib.suppress(OSError), create_listener(port) as listener:
        while True:
            with contextlib.suppress(OSError), socket.create_connection((host, port), _CONNECT_TIMEOUT_S):
                return bool(select.select([listener], [], [], _ACCEPT_TIMEOUT_S)[0])
            if not wait_for_service or time.monotonic() > deadline:
                break
            time.sleep(_RETRY_INTERVAL_S)
    return None
