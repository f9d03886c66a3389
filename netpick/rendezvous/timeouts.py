"""The timeouts of the rendezvous, other than the user's own `timeout`, which `JoinTimer` tracks."""

from msgspec import Struct


class RendezvousTimeouts(Struct, frozen=True, kw_only=True):
    """Every timeout and grace period of the rendezvous, in seconds. `RendezvousContext` carries one instance."""

    # Discovery of the store.
    connect_s: float = 1.5  # for one connect; spans the kernel's first retransmission of a SYN or an ARP request
    first_response_s: float = 30.0  # for a store's response; a dead resolver stalls TCPStore for up to 20 s
    port_release_s: float = 3.0  # for an earlier job that is exiting to release the port
    local_leader_s: float = 0.5  # for another local process, which bound the port first, to write its heartbeat
    slow_lookup_s: float = 0.5  # a name lookup that is pending after this long extends the join deadline,
    max_lookup_s: float = 60.0  # until this long has elapsed,
    after_lookup_s: float = 2.0  # so that this much time remains to connect to the resolved address

    # The join phase.
    record_fresh_s: float = 1.0  # a participant that was heard from this recently needs no liveness challenge
    challenge_round_s: float = 5.0  # after a stall or an outage this long, even responses to a challenge are stale
    last_call_s: float = 0.45  # for ranks that started together to join, so that one diagnosis can name them all
    second_job_s: float = 4.0  # for the other nodes of a possible second job to join, when --rdzv-id values differ
    open_ended_idle_s: float = 3.0  # if the node count is unknown, this long without a join completes the phase
    skipped_rank_check_s: float = 1.0  # before looking for ranks that skip netpick; most rendezvous end sooner
    outage_s: int = 10  # a participant reconnects after this long without packets (TCP_USER_TIMEOUT)
    stale_heartbeat_s: float = 1.0  # four missed heartbeats, after which diagnoses report the leader as lost
    leader_grace_s: float = 0.7  # participants time out this much later, so that the leader's diagnosis is first

    # Progress notices during the join phase.
    first_notice_s: float = 4.0
    second_notice_s: float = 10.0
    max_notice_interval_s: float = 300.0

    # After the join phase, the peer timeout is the user's `timeout`, clamped to this range.
    min_peer_s: float = 5.0
    max_peer_s: float = 30.0  # a dead resolver stalls TCPStore for up to 20 s

    # Shutdown.
    late_rank_s: float = 1.7  # ranks that join this much later still receive an abort, or are named in it
    abort_ack_s: float = 1.0  # for acknowledgements of an abort, when no late ranks are expected
    leave_s: float = 0.5  # for a failing participant to write its last record
    close_s: float = 1.0  # for each step of closing a store that outlives the rendezvous
    job_store_s: float = 0.05  # for rank 0 to start the job's own store, which it does unless it has other work first


DEFAULT_TIMEOUTS = RendezvousTimeouts()
