"""Brings a job's processes together in a TCPStore, and lets one leader send requests to every node.

    state machines, without I/O    executors
    discovery_state                discovery, endpoint_scanner
    join_phase                     leader_lifecycle, leader_channel, leader
    participant_state              participant
    join_timer                     context

docs/rendezvous.md describes the protocol.
"""

import contextlib
import time
from collections.abc import Iterator

from netpick.output import log
from netpick.rendezvous.context import RendezvousContext, RequestHandlers
from netpick.rendezvous.discovery import StoreDiscovery
from netpick.rendezvous.endpoint_scanner import StoreConnection
from netpick.rendezvous.join_timer import JoinTimer
from netpick.rendezvous.leader import LeaderSession
from netpick.rendezvous.leader_channel import LeaderChannel
from netpick.rendezvous.leader_lifecycle import lead_rendezvous
from netpick.rendezvous.messages import RequestType
from netpick.rendezvous.participant import ParticipantSession
from netpick.rendezvous.timeouts import RendezvousTimeouts
from netpick.store.client import StoreLostError

__all__ = [
    "JoinTimer",
    "LeaderSession",
    "ParticipantSession",
    "RendezvousContext",
    "RendezvousTimeouts",
    "RequestHandlers",
    "RequestType",
    "StoreLostError",
    "join_rendezvous",
]

_REDISCOVERY_DELAY_S = 0.01


@contextlib.contextmanager
def join_rendezvous(context: RendezvousContext) -> Iterator[LeaderSession | ParticipantSession]:
    """Join the job's rendezvous, and yield this process's session. Every process of the job calls this.

    The leader enters the block once all ranks have joined, and must call `send_node_configs` in it. An exception in its
    block is raised on every rank. A participant serves the leader's requests first, and enters the block only once it
    has its `node_config`.
    """
    if context.launch.is_single_node:  # a single-node job needs no store
        yield LeaderSession(context, LeaderChannel(context, None))
        return
    discovery = StoreDiscovery(context)
    participant_session = ParticipantSession(context)
    while True:
        store = discovery.find_store()
        if discovery.state.is_leader:
            with lead_rendezvous(context, discovery, store) as leader_session:
                if leader_session is not None:
                    yield leader_session
                    return
            log.debug("leader: another leader is at the master address, so this process joins it")
            discovery.state.is_leader = False
        else:
            assert isinstance(store, StoreConnection)
            if participant_session.run_session(store):
                yield participant_session
                return
            context.loop.run_until(time.monotonic() + _REDISCOVERY_DELAY_S)
