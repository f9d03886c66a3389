"""What the built-in store server and torch's have in common."""

import abc
import socket

from netpick.net.sockets import create_listener, enable_reset_on_close
from netpick.store import fork_safety
from netpick.store.client import StoreClient
from netpick.store.tls import TlsContexts

LOOPBACK = "127.0.0.1"
LOCAL_TIMEOUT_S = 60  # for connections to a server from its own process, which a dead resolver stalls in torch


class StoreServer(abc.ABC):
    """A running server on `port`, and a `client` that is connected to it. Raises OSError if `port` is unavailable."""

    local_connection_count = 1  # of connections from this process
    defers_torch_clients = True  # only the built-in server can
    # A plain torch client has connected and has not been served, so it will connect again once this server closes.
    has_deferred_client = False
    rejected_tls_address = ""  # of the latest client that failed the TLS handshake, if the server can tell

    def __init__(self, port: int, tls: TlsContexts | None) -> None:
        with fork_safety.block_forks():
            listener = create_listener(port)
            self.port: int = listener.getsockname()[1]
            fork_safety.hosted_ports.add(self.port)
        try:
            with listener:
                # Accepted sockets inherit this. A normal close leaves the port in TIME_WAIT, where a plain bind fails.
                enable_reset_on_close(listener)
                self._start_serving(listener)
            self.client = StoreClient.connect(LOOPBACK, self.port, LOCAL_TIMEOUT_S, tls)
            self.client.check_keys([""])  # validates the connection, so that idle peers cannot displace it
        except BaseException:
            self._release_port()
            raise

    def close(self) -> None:
        """Reset all connections, and free the port."""
        self.client.close()
        self._release_port()

    @abc.abstractmethod
    def get_client_addresses(self) -> set[tuple[str, int]]:
        """Return the `(address, port)` of each connected client. The result is empty if they cannot be listed."""

    @abc.abstractmethod
    def _start_serving(self, listener: socket.socket) -> None:
        """Start the server. It must detach `listener` in order to keep it."""

    @abc.abstractmethod
    def _stop_serving(self) -> None:
        """Stop the server, if it is running."""

    def _release_port(self) -> None:
        self._stop_serving()
        fork_safety.hosted_ports.discard(self.port)
