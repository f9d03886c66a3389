"""The name by which this node appears in messages and reports."""

import os
import socket

from netpick.variables import NODE_NAME_VARIABLE


def get_node_name() -> str:
    """Return the name that the user gave this node in --hosts, or else its host name. It need not resolve."""
    return os.environ.get(NODE_NAME_VARIABLE) or socket.gethostname()
