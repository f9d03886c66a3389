"""Opens and closes the leader's session: runs the join phase, and aborts on every rank if anything fails."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Iterator

from netpick.diagnostics.codes import Code
from netpick.errors import InternalError, NetpickError, create_error, diagnose_exception
from netpick.host import interfaces, resources
from netpick.launch.spec import StoreMode
from netpick.model import Diagnosis
from netpick.output import log
from netpick.rendezvous import join_diagnoses, membership, tls_diagnoses
from netpick.rendezvous.context import RendezvousContext
from netpick.rendezvous.discovery import StoreDiscovery
from netpick.rendezvous.endpoint_scanner import StoreConnection
from netpick.rendezvous.leader import LeaderSession
from netpick.rendezvous.leader_channel import LeaderChannel, Participant
from netpick.rendezvous.messages import (
    HEARTBEAT_KEY,
    Abort,
    Message,
    MessageKind,
    WaitStatus,
    decode_heartbeat,
    encode_payload,
)
from netpick.store.client import StoreLostError
from netpick.store.server import StoreServer

_MIN_RANK_FILE_COUNT = 15  # for a rank's standard streams, its store and its backend
_JOIN_POLL_INTERVAL_S = 0.05
_SCAN_DELAY_S = 0.1  # most join phases end before the scan for a second rank 0 or a second store starts
_STATUS_INTERVAL_S = 0.25
_MAX_UNBATCHED_JOB_SIZE = 32
_ABORT_ACK_POLL_INTERVAL_S = 0.05
_ABORT_JOIN_POLL_INTERVAL_S = 0.01


@contextlib.contextmanager
def lead_rendezvous(
    context: RendezvousContext, discovery: StoreDiscovery, store: StoreServer | StoreConnection
) -> Iterator[LeaderSession | None]:
    """Run the join phase in `store`, yield the session, and close `store`.

    Yields None if another leader of this job is at the master address, which the caller should then join. An exception
    in the join phase or in the caller's block is sent to all participants as an abort.
    """
    server = store if isinstance(store, StoreServer) else None
    with contextlib.closing(store), contextlib.closing(LeaderChannel(context, server)) as channel:
        try:
            channel.add_store(store.client)
            _check_open_file_limit(context)
            try:
                is_complete = _JoinExecutor(context, discovery, channel).run_join_phase()
            finally:
                discovery.scanner.stop_scan()
            if context.is_doctor:  # its all-reduce creates a process group through this store
                channel.admit_torch_clients()
            yield LeaderSession(context, channel) if is_complete else None
        except StoreLostError as error:
            raise create_error(join_diagnoses.diagnose_store_lost("the launcher's store", str(error))) from None
        except BaseException as error:
            has_inferred_rank = any(info.is_inferred for info in channel.join_phase.get_live_infos())
            if isinstance(error, NetpickError):
                error.has_inferred_rank = has_inferred_rank
            with contextlib.suppress(StoreLostError):
                _broadcast_abort(context, channel, diagnose_exception(error), has_inferred_rank)
            raise


def _check_open_file_limit(context: RendezvousContext) -> None:
    """Raise if rank 0 cannot hold the job's own sockets: one for each rank in its store, and another with Gloo."""
    launch, info = context.launch, context.participant_info
    job_size = launch.ranks.size
    sockets_per_rank = 2 if info.backend == "gloo" else 1
    required_count = _MIN_RANK_FILE_COUNT + job_size * sockets_per_rank
    soft_limit = resources.get_open_file_limits()[0]
    if launch.keeps_store_open and soft_limit < required_count:
        headline = f"the limit on open files is {soft_limit} on {info.name}."
        suggested_limit = max(8 * required_count, 4096)
        lines = (
            f"Rank 0 needs at least {required_count} for {job_size} ranks, and more for each further process group.",
            f"Raise it on every node before the job starts, for example with `ulimit -n {suggested_limit}`.",
        )
        raise create_error(Diagnosis(Code.LAUNCH_OPEN_FILES, headline, lines, (info.name,)))


class _JoinExecutor:
    """Does the I/O for `channel.join_phase`."""

    def __init__(self, context: RendezvousContext, discovery: StoreDiscovery, channel: LeaderChannel) -> None:
        self._context = context
        self._discovery = discovery
        self._channel = channel
        self._join_phase = channel.join_phase
        self._list_local_addresses = functools.cache(interfaces.list_local_addresses)
        self._started_at = time.monotonic()
        self._next_status_at = self._started_at + _STATUS_INTERVAL_S
        self._no_skipping_rank_at = self._started_at  # the last time at which no rank was seen to skip netpick

    def run_join_phase(self) -> bool:
        """Return True once all ranks have joined, or False if another leader takes precedence."""
        channel, job_size = self._channel, self._context.launch.ranks.size
        while True:
            has_new_records = channel.wait_for_records(time.monotonic() + _JOIN_POLL_INTERVAL_S)
            now = time.monotonic()
            challenged_ids = self._join_phase.advance_state(now)
            if self._join_phase.is_complete:
                channel.send_heartbeat(is_joining=False, wait_status=None)
                return True
            self._send_challenges(challenged_ids)
            if not self._scan_for_other_stores(now):
                return False
            if self._join_phase.is_waiting_for_ranks(now):
                self._report_missing_ranks(now)
            if has_new_records and job_size > _MAX_UNBATCHED_JOB_SIZE:
                # Let records accumulate, because each read of the join log costs several round trips.
                self._context.loop.run_until(now + min(job_size / 50_000, 0.1))

    def _send_challenges(self, participant_ids: list[str]) -> None:
        channel = self._channel
        challenge = Message(MessageKind.CHALLENGE, payload=str(self._join_phase.challenge_number).encode())
        channel.send_messages((channel.participants[participant_id], challenge) for participant_id in participant_ids)

    def _scan_for_other_stores(self, now: float) -> bool:
        """Handle the stores that the scanner has found. Return False if one has a leader that takes precedence."""
        scanner = self._discovery.scanner
        if now > self._started_at + _SCAN_DELAY_S:
            scanner.start_scan()
        while scanner.connections:
            if not self._handle_other_store(scanner.connections.pop(0)):
                return False
        return True

    def _handle_other_store(self, connection: StoreConnection) -> bool:
        """Lead in the store of `connection` too if it is a launcher's, and close `connection` otherwise.

        Returns False if the store is at the master address and has another leader of this job.
        """
        launch = self._context.launch
        has_other_leader = False
        with contextlib.suppress(StoreLostError):
            heartbeat = decode_heartbeat(connection.client.peek_value(HEARTBEAT_KEY))
            is_own_store = heartbeat is not None and heartbeat.session_id == self._channel.heartbeat.session_id
            if not is_own_store:
                if launch.uses_agent_store or not connection.is_direct:
                    self._channel.add_store(connection.client)
                    return True
                has_other_leader = heartbeat is not None and heartbeat.job_id == launch.job_id
        connection.close()
        return not has_other_leader

    def _report_missing_ranks(self, now: float) -> None:
        """Check the deadlines, and periodically publish the missing ranks in the heartbeat."""
        context = self._context
        self._discovery.check_timeouts(self._get_wait_status)
        if now < self._next_status_at:
            return
        # The status names every missing rank, so larger jobs compute it less often.
        self._next_status_at = now + _STATUS_INTERVAL_S + context.launch.ranks.size / 250
        self._channel.send_heartbeat(wait_status=self._get_wait_status(context.join_timer.get_elapsed_s(now)))
        self._check_skipping_ranks(now)

    def _check_skipping_ranks(self, now: float) -> None:
        """Raise once a rank has used the store without netpick for `late_rank_s`, in which others can still join."""
        timeouts, channel = self._context.timeouts, self._channel
        if now < self._started_at + timeouts.skipped_rank_check_s or not channel.has_skipping_rank():
            self._no_skipping_rank_at = now
        elif now > self._no_skipping_rank_at + timeouts.late_rank_s:
            infos = self._join_phase.get_live_infos()
            is_stranded = channel.has_stranded_rank()
            diagnosis = join_diagnoses.diagnose_rank_without_netpick(infos, is_stranded)
            if is_stranded:
                line = "That client loses its connection now, and must be restarted."
                if self._context.launch.store_mode is StoreMode.BUILTIN:
                    line += " From torch 2.5, it would connect again by itself."
                diagnosis = dataclasses.replace(diagnosis, lines=(*diagnosis.lines, line))
            raise create_error(diagnosis)

    def _get_wait_status(self, elapsed_s: float) -> WaitStatus:
        status = join_diagnoses.diagnose_missing_ranks(
            self._context.launch,
            self._join_phase.get_live_infos(),
            self._discovery.state.resolved_hosts,
            self._list_local_addresses(),
            elapsed_s,
            self._join_phase.get_idle_s(time.monotonic()),
        )
        rejected_address = self._channel.rejected_tls_address
        return tls_diagnoses.add_rejected_client_hint(status, rejected_address) if rejected_address else status


def _broadcast_abort(
    context: RendezvousContext, channel: LeaderChannel, diagnosis: Diagnosis | None, has_inferred_rank: bool
) -> None:
    """Send `diagnosis` to every participant, and wait briefly for the acknowledgements. None means an interrupt.

    During the join phase, ranks that join within `late_rank_s` receive it too.
    """
    now, timeouts, job_size = time.monotonic(), context.timeouts, context.launch.ranks.size
    expects_late_ranks = diagnosis is not None and channel.heartbeat.is_joining and now < context.join_timer.deadline
    deadline = now + (timeouts.late_rank_s if expects_late_ranks else timeouts.abort_ack_s) + job_size / 1000
    # This error is known before any rank has joined, so wait for all of them for as long as the job would have.
    expects_all_ranks = diagnosis is not None and diagnosis.code == Code.LAUNCH_OPEN_FILES
    if expects_all_ranks:
        deadline = max(deadline, context.join_timer.deadline)
    diagnosis = diagnosis or membership.diagnose_lost_participants([context.participant_info], None)
    log.debug("leader: aborting with %s", diagnosis.code)
    abort = Message(MessageKind.ABORT, payload=encode_payload(Abort(diagnosis, has_inferred_rank)))
    channel.send_heartbeat(is_joining=False)
    notified_count = 0
    pending: list[Participant] = []
    while True:
        new_participants = list(channel.participants.values())[notified_count:]
        notified_count += len(new_participants)
        channel.send_messages((participant, abort) for participant in new_participants)
        pending = [participant for participant in (*pending, *new_participants) if not participant.is_lost]
        pending = channel.wait_for_replies(pending, min(deadline, time.monotonic() + _ABORT_ACK_POLL_INTERVAL_S))
        if expects_all_ranks:
            expects_late_ranks = notified_count < job_size - 1
        if time.monotonic() >= deadline or not (pending or expects_late_ranks):
            return
        with contextlib.suppress(InternalError):  # the session already has a diagnosis
            channel.wait_for_records(time.monotonic() + _ABORT_JOIN_POLL_INTERVAL_S)
