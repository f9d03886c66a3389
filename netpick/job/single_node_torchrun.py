"""Keeps a one-node torchrun from hanging on its own host name, which c10d gives the workers as MASTER_ADDR."""

import contextlib
import socket

from netpick.host import interfaces
from netpick.job.c10d import LOCAL_ADDR_FLAG
from netpick.launch.spec import LOOPBACK
from netpick.launch.torchrun_settings import TorchrunSettings
from netpick.model import Edit
from netpick.net.event_loop import EventLoop

_LOOKUP_TIMEOUT_S = 1.5  # a slower resolver may still answer, which is no reason to change the job


def build_local_addr_edits(torchrun: TorchrunSettings) -> list[Edit]:
    """Return --local-addr for a one-node `torchrun` that uses c10d, if this host's name does not resolve."""
    # With neither an endpoint nor a port, a one-node torchrun switches to c10d by itself.
    has_no_endpoint = not torchrun.get("rdzv_endpoint") and not torchrun.get("master_port")
    uses_c10d = torchrun.backend == "c10d" or (torchrun.backend == "static" and has_no_endpoint)
    if not torchrun.is_on_command_line or not uses_c10d or torchrun.get("local_addr"):
        return []
    with contextlib.closing(EventLoop()) as loop:
        addresses = loop.call_in_thread(lambda: interfaces.resolve_hostname(socket.getfqdn()), _LOOKUP_TIMEOUT_S)
    if addresses != []:
        return []
    return [Edit(LOCAL_ADDR_FLAG, None, LOOPBACK, f"the host name {socket.gethostname()} does not resolve")]
