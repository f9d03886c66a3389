"""Closes the rendezvous store's sockets in a child that another thread forks during the rendezvous.

A child that kept the listener would stop the job's own store from binding the port. One that kept a connection would
hide its close from the peer.
"""

import contextlib
import os
import socket
import threading
import weakref
from collections.abc import Iterator

from netpick.store.connections import list_server_descriptors

hosted_ports: set[int] = set()  # of the running servers. torch's has sockets that Python has no objects for.
_client_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
_lock = threading.RLock()  # reentrant, since a signal handler may fork


@contextlib.contextmanager
def block_forks() -> Iterator[None]:
    """Delay forks by other threads, so that the block can create a socket and register it atomically."""
    with _lock:
        yield


def register_socket[Socket: socket.socket](sock: Socket) -> Socket:
    """Close `sock` in every forked child. Call this within `block_forks`."""
    _client_sockets.add(sock)
    return sock


def create_client_socket(family: int) -> socket.socket:
    """Return a TCP socket of the address `family` that forked children do not keep."""
    with block_forks():
        return register_socket(socket.socket(family))


def _close_sockets_in_child() -> None:
    try:
        descriptors = {sock.fileno() for sock in _client_sockets} | list_server_descriptors(hosted_ports)
        for descriptor in descriptors - {-1}:
            # The number stays allocated, because its owner, in Python or in torch, may still close it.
            with open(os.devnull, "rb") as null_file:
                os.dup2(null_file.fileno(), descriptor, inheritable=False)
    finally:
        _client_sockets.clear()
        hosted_ports.clear()
        _lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_close_sockets_in_child)
