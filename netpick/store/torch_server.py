"""Hosts torch's own TCPStore server, which the job can take over."""

import errno
import os
import socket
import sys
import warnings
from datetime import timedelta
from typing import Any

from netpick.diagnostics.codes import Code
from netpick.errors import create_error
from netpick.model import Diagnosis
from netpick.store import connections, fork_safety
from netpick.store.server import LOCAL_TIMEOUT_S, LOOPBACK, StoreServer
from netpick.store.tls import TlsContexts

_MIN_TORCH_WITH_LISTEN_FD = (2, 8)  # in earlier releases, the libuv server cannot take over a listening socket
_MIN_TORCH_WITH_ONLY_LIBUV = (2, 16)  # from this release on, torch warns about use_libuv=False

_retained_stores: list[object] = []  # servers that the job has taken over, which must live as long as this process


class TorchStoreServer(StoreServer):
    """A TCPStore on `port`. `tls` applies to `client` only, because torch reads the TLS variables itself."""

    local_connection_count = 2  # TCPStore connects to itself too

    def __init__(self, port: int, tls: TlsContexts | None = None) -> None:
        self._torch = _import_torch()  # before the port is bound, so that no client waits for a response meanwhile
        super().__init__(port, tls)

    def get_client_addresses(self) -> set[tuple[str, int]]:
        return connections.get_client_addresses(self.port)

    def retain_for_job(self) -> None:
        """Keep the server running until the process exits. It is multi-tenant, so the job's TCPStore shares it."""
        _retained_stores.append(self._tcp_store)
        fork_safety.hosted_ports.discard(self.port)

    def _start_serving(self, listener: socket.socket) -> None:
        options = _get_backend_options(self._torch)
        if sys.platform != "win32" and self._torch.__version__ >= _MIN_TORCH_WITH_LISTEN_FD:
            options["master_listen_fd"] = listener.detach()
        listener.close()
        timeout = timedelta(seconds=LOCAL_TIMEOUT_S)
        try:
            self._tcp_store = self._torch.distributed.TCPStore(
                LOOPBACK, self.port, None, True, timeout, wait_for_workers=False, multi_tenant=True, **options
            )
        except RuntimeError as error:
            if "already in use" in str(error).lower():  # another process has bound it since the listener closed
                raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE)) from None
            raise

    def _stop_serving(self) -> None:
        self._tcp_store = None  # TCPStore has no close(): dropping the last reference stops it and frees the port


def _import_torch() -> Any:
    """Import torch.distributed and return the `torch` module. Raise UsageError if it is not installed."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about a missing NumPy, which the store does not need
            import torch.distributed
    except ImportError as error:
        headline = "configure() needs torch on node 0, to host the rendezvous store."
        lines = (
            f"`import torch.distributed` failed in {sys.executable}: {error}",
            "Install torch in the same environment as netpick on this node: pip install 'netpick[torch]'",
        )
        raise create_error(Diagnosis(Code.USAGE_NO_TORCH, headline, lines)) from None
    return torch


def _get_backend_options(torch: Any) -> dict[str, Any]:
    """Return the TCPStore keywords that select its server implementation.

    libuv is never requested explicitly: in torch 2.2, where it is not yet the default, it drops busy clients.
    """
    needs_legacy_server = sys.platform == "win32" or os.environ.get("USE_LIBUV") == "0"
    return {"use_libuv": False} if needs_legacy_server and torch.__version__ < _MIN_TORCH_WITH_ONLY_LIBUV else {}
