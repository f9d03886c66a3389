"""Socket helpers that need no event loop."""

import socket
import struct
import sys

_LINGER_FORMAT = "HH" if sys.platform == "win32" else "ii"  # struct linger: l_onoff, l_linger


def create_listener(port: int, backlog: int = 4096) -> socket.socket:
    """Return a TCP socket that listens on `port` at every IPv4 and IPv6 address, as TCPStore does."""
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, backlog=backlog, dualstack_ipv6=True)
    return socket.create_server(("", port), backlog=backlog)


def enable_reset_on_close(sock: socket.socket) -> None:
    """Make closing `sock` send a RST, which discards unsent data and leaves neither end in TIME_WAIT."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack(_LINGER_FORMAT, 1, 0))
