"""Models how NCCL and Gloo select interfaces and open connections. Performs no I/O."""

from typing import Protocol

from netpick.backends import gloo, nccl
from netpick.model import Backend, Endpoint, Node


class BackendRules(Protocol):
    """The interface that the `nccl` and `gloo` modules both implement."""

    DISPLAY_NAME: str
    IFNAME_VARIABLE: str

    def list_endpoints(self, node: Node) -> list[Endpoint]:
        """Return every endpoint of `node` that some setting can make the backend listen on."""

    def get_preset_endpoints(self, node: Node) -> list[Endpoint] | None:
        """Return the endpoints that the user's setting is intended to select, or None if `node` has no setting."""

    def get_default_endpoints(self, node: Node) -> list[Endpoint]:
        """Return the endpoints that the backend uses without netpick. It parses the user's setting literally."""

    def initiates_connection(self, src: str, dst: str) -> bool:
        """Return whether the rank at address `src` connects to the rank at address `dst`."""


BACKEND_RULES: dict[Backend, BackendRules] = {"nccl": nccl, "gloo": gloo}
# The variables that selecting a TCP network may set.
TCP_VARIABLES = (
    nccl.IFNAME_VARIABLE,
    nccl.FAMILY_VARIABLE,
    nccl.THREADS_VARIABLE,
    nccl.SOCKETS_VARIABLE,
    gloo.IFNAME_VARIABLE,
    gloo.RPC_IFNAME_VARIABLE,
    gloo.TORCHCOMMS_IFNAME_VARIABLE,
)
