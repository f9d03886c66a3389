"""Inputs for unit tests of the rendezvous' state machines."""

from msgspec.structs import replace

from netpick.launch.spec import Launch, PendingAgent, RankLayout, StoreEndpoint, StoreMode
from netpick.model import ParticipantInfo
from netpick.rendezvous import JoinTimer, RendezvousContext
from netpick.rendezvous.messages import JOIN_FORMAT, Heartbeat


def make_context(
    size=3,
    timeout_s=600,
    job_id="",
    uses_agent_store=False,
    uses_c10d=False,
    port_is_derived=False,
    claims_leadership=False,
    **context_fields,
):
    """Return the context of rank 1, whose master is node0:29500. It has no event loop, and its clock starts at 0."""
    launch = Launch(
        ranks=RankLayout(size=size, rank=1),
        endpoint=StoreEndpoint(hosts=("node0",), is_leader=claims_leadership, port_is_derived=port_is_derived),
        store_mode=StoreMode.AGENT if uses_agent_store else StoreMode.TEMPORARY,
        agent=PendingAgent(uses_c10d=uses_c10d),
        job_id=job_id,
    )
    info = ParticipantInfo("node1", "id1", size, 1)
    return RendezvousContext(None, launch, info, {}, JoinTimer(timeout_s, 0), **context_fields)


def make_heartbeat(**fields):
    """Return the first heartbeat of a join phase, with `fields` replaced."""
    return replace(
        Heartbeat("session", JOIN_FORMAT, "node0", "", 1, is_joining=True, falls_back_on_mismatch=True), **fields
    )
