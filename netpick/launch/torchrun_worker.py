"""Reads the variables of a torchrun worker, or of a launcher built on torchrun, and finds its agent's stores."""

import contextlib
import functools
from collections.abc import Mapping

from msgspec.structs import replace

from netpick.launch import env_method
from netpick.launch.spec import Launch, LauncherInfo
from netpick.model import addresses

TORCHRUN_WORKER = "torchrun"
_WORKER_VARIABLE = "TORCHELASTIC_RUN_ID"


def read_worker_info(environ: Mapping[str, str]) -> LauncherInfo | None:
    info = env_method.read_rank_variables(environ)
    if info is None or _WORKER_VARIABLE not in environ:
        return None
    return replace(
        info,
        launcher=TORCHRUN_WORKER,
        uses_agent_store=environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        is_single_node=info.local_size == info.size,
        nnodes=env_method.read_optional_number(environ, "GROUP_WORLD_SIZE"),
        node_rank=env_method.read_optional_number(environ, "GROUP_RANK"),
    )


def has_rank_ahead(launch: Launch, client_count_value: bytes | None) -> bool:
    """Return whether some ranks, but not all, have reached init_process_group.

    `client_count_value` is the counter that torch's clients increment in the agent's store. It keeps counting through
    restarts, and includes the agents of a static rendezvous.
    """
    client_count = int(client_count_value) if client_count_value and client_count_value.isdigit() else 0
    rank_info = launch.ranks.rank_info
    if client_count and rank_info and all(port == launch.endpoint.port for _, port in find_agent_stores()):
        client_count = max(0, client_count - rank_info.nnodes)
    return client_count % launch.ranks.size > 0


@functools.cache  # takes milliseconds, and a worker's agent never changes
def find_agent_stores() -> list[tuple[str, int]]:
    """Return the peers of the agent's outgoing TCP connections. No variable gives c10d's endpoint, but these do."""
    import psutil  # slow to import

    with contextlib.suppress(psutil.Error, OSError):
        # A shell may sit in between. The agent is the nearest ancestor that is not itself a worker.
        agent = next((each for each in psutil.Process().parents() if _WORKER_VARIABLE not in each.environ()), None)
        sockets = agent.net_connections("tcp") if agent else []
        listening_ports = {sock.laddr[1] for sock in sockets if sock.laddr and sock.status == psutil.CONN_LISTEN}
        peers = (sock.raddr for sock in sockets if sock.raddr and sock.laddr and sock.laddr[1] not in listening_ports)
        return sorted({(addresses.normalize_address(host), port) for host, port in peers})
    return []
