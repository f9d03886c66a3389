"""Checks the name that c10d will give the workers as MASTER_ADDR, and replaces it if other nodes cannot reach it.

c10d sorts the nodes by --local-addr, which defaults to the fully qualified host name. The first becomes the master.
"""

import errno
import socket
from collections.abc import Sequence

from msgspec.structs import replace

from netpick.host import interfaces
from netpick.launch import Launch
from netpick.model import Edit, NodeConfig, addresses
from netpick.model.text import get_natural_sort_key
from netpick.net.event_loop import EventLoop
from netpick.rendezvous import LeaderSession, RequestHandlers, RequestType
from netpick.store.torch_version import get_torch_version

LOCAL_ADDR_FLAG = "--local-addr"
_GET_LOCAL_ADDR = RequestType("get local_addr", bool, str)
_CHECK_HOST = RequestType("check host", str, bool)
_LOOKUP_TIMEOUT_S = 1.5  # an unresponsive resolver must not delay the job


def create_handlers(launch: Launch, loop: EventLoop) -> RequestHandlers:
    def get_local_addr(_: bool) -> str:
        return launch.agent.local_addr or loop.call_in_thread(socket.getfqdn, _LOOKUP_TIMEOUT_S) or socket.gethostname()

    def check_host(host: str) -> bool:
        return bool(loop.call_in_thread(lambda: _is_reachable_peer(host, launch.endpoint.port), _LOOKUP_TIMEOUT_S))

    return {_GET_LOCAL_ADDR: get_local_addr, _CHECK_HOST: check_host}


def ensure_reachable_master(session: LeaderSession, configs: Sequence[NodeConfig]) -> Sequence[NodeConfig]:
    """Return `configs`, with --local-addr added if some node cannot reach c10d's master by its name."""
    have_addresses = all(config.address and not addresses.needs_scope(config.address) for config in configs)
    if len(session) == 1 or not have_addresses:
        return configs
    names = session.broadcast_request(_GET_LOCAL_ADDR, True, _LOOKUP_TIMEOUT_S)
    master, *others = sorted(names, key=lambda node: _get_sort_key(names[node]))
    if all(session.send_requests(_CHECK_HOST, dict.fromkeys(others, names[master]), _LOOKUP_TIMEOUT_S).values()):
        return configs

    # Digits sort before letters, so the master usually stays first under its address, and all nodes keep their ranks.
    stays_first = _get_sort_key(configs[master].address) < _get_sort_key(names[others[0]])
    reason = f"c10d's master, {names[master]}, cannot be reached by that name"
    updated = list(configs)
    for node in [master] if stays_first else names:
        edit = Edit(LOCAL_ADDR_FLAG, None, configs[node].address, reason)
        updated[node] = replace(configs[node], edits=(*configs[node].edits, edit))
    return updated


def _get_sort_key(name: str) -> tuple[list[tuple[int, str]], str]:
    """Return c10d's sort key. Before 2.16, torch compares names as plain text, which puts node10 before node9.

    If the job's torch is in another environment, such as a container, it is assumed to be a current release.
    """
    version = get_torch_version()
    return get_natural_sort_key(name) if version is None or version >= (2, 16) else [], name


def _is_reachable_peer(host: str, port: int) -> bool:
    """Return whether `host` resolves to another node that accepts or refuses a connection to `port`."""
    for address in interfaces.resolve_hostname(host):
        if not interfaces.is_local_address(address):
            with socket.socket(addresses.get_family(address)) as sock:
                sock.settimeout(_LOOKUP_TIMEOUT_S / 2)
                if sock.connect_ex(interfaces.get_socket_address(address, port)) in (0, errno.ECONNREFUSED):
                    return True
    return False
