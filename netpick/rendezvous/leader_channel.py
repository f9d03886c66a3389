"""The leader's store I/O: it writes the heartbeat and the inboxes, and reads the join log and the replies.

There is usually one store. Under torchrun there can be two, if some ranks can reach only their agent's store.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from netpick.errors import InternalError
from netpick.launch import torchrun_worker
from netpick.model import ParticipantInfo, codec, group_by
from netpick.output import log
from netpick.rendezvous.context import RendezvousContext
from netpick.rendezvous.join_phase import JoinPhase
from netpick.rendezvous.messages import (
    HEARTBEAT_KEY,
    JOIN_FORMAT,
    JOINED_KEY,
    TORCH_CLIENT_COUNT_KEY,
    Heartbeat,
    Message,
    MessageKind,
    SessionKeys,
    decode_payload,
    generate_id,
)
from netpick.store.client import StoreClient, StoreLostError
from netpick.store.connections import get_client_addresses
from netpick.store.server import StoreServer
from netpick.store.torch_server import TorchStoreServer

_HEARTBEAT_INTERVAL_S = 0.25
_MULTI_STORE_POLL_INTERVAL_S = 0.005
_DISCONNECT_POLL_INTERVAL_S = 0.002


class Participant(Struct, eq=False):
    """The leader's record of one participant."""

    participant_id: str
    client: StoreClient  # the leader's connection to the store in which it joined
    info: ParticipantInfo
    sent_count: int = 0  # of inbox messages
    is_lost: bool = False  # it will read no more messages

    @property
    def reply_key(self) -> str:
        """The key of its reply to the latest inbox message."""
        return SessionKeys.get_reply_key(self.participant_id, self.sent_count)

    @property
    def source_endpoint(self) -> tuple[str, int]:
        """The local address and port of its connection to the store."""
        return self.info.source_address, self.info.source_port


class _LogCursor(Struct):
    """How far the join log in one store has been read."""

    record_count: int = 0
    pending_numbers: list[int] = []  # reserved by participants that are still writing the record, or died first


class LeaderChannel:
    """Connects `join_phase` and the participants to the stores. `server` is the store that the leader hosts, if any."""

    def __init__(self, context: RendezvousContext, server: StoreServer | None) -> None:
        launch, now = context.launch, time.monotonic()
        self.port = server.port if server else launch.endpoint.port
        self.hosted_client = server.client if server else None
        self.participants: dict[str, Participant] = {}  # all that have ever joined, by id
        leader_info = replace(context.participant_info, rank=context.participant_info.rank or 0, store_port=self.port)
        self.join_phase = JoinPhase(
            leader_info, now, launch.ranks.size_is_upper_bound, launch.ranks.task_count, context.timeouts
        )
        self.heartbeat = Heartbeat(
            session_id=generate_id(),
            join_format=JOIN_FORMAT,
            leader_name=leader_info.name,
            job_id=launch.job_id,
            sequence_number=0,
            is_diagnostic=context.is_diagnostic,
            is_torchrun_worker=launch.launcher == torchrun_worker.TORCHRUN_WORKER,
            is_joining=True,
            falls_back_on_mismatch=True,
        )
        self._context = context
        self._server = server
        self._keys = SessionKeys(self.heartbeat.session_id)
        self._cursors: dict[StoreClient, _LogCursor] = {}  # one for each store
        self._heartbeat_task = context.loop.spawn(self._send_heartbeats())

    @property
    def rejected_tls_address(self) -> str:
        """The address of the latest client that failed the hosted store's TLS handshake, or "" if none is known."""
        return self._server.rejected_tls_address if self._server else ""

    def add_store(self, client: StoreClient) -> None:
        """Start leading in the store behind `client`, which this channel then owns."""
        log.debug("leader: leading in the store at %s port %d", client.host, client.port)
        self._cursors[client] = _LogCursor()
        client.should_keep_waiting = self._is_before_join_deadline
        self.send_heartbeat()
        client.check_keys([HEARTBEAT_KEY])  # a round trip, so that other connections to this store see the heartbeat

    def send_heartbeat(self, **changed_fields: Any) -> None:
        """Write the next heartbeat to every store. `changed_fields` also apply to all later heartbeats."""
        self.heartbeat = replace(self.heartbeat, sequence_number=self.heartbeat.sequence_number + 1, **changed_fields)
        for client in self._cursors:
            client.set_values([(HEARTBEAT_KEY, codec.encode(self.heartbeat))])

    def get_live_participants(self) -> list[Participant]:
        return [self.participants[participant_id] for participant_id in self.join_phase.get_live_ids()]

    def wait_for_records(self, deadline: float) -> bool:
        """Wait until a join log has new records or until `deadline`. Apply them, and return whether there were any."""
        if len(self._cursors) > 1:  # one WAIT cannot span several stores
            deadline = min(deadline, time.monotonic() + _MULTI_STORE_POLL_INTERVAL_S)
        loop, notify_keys = self._context.loop, [self._keys.notify_key]
        notified_clients = [client for client in self._cursors if client.wait_for_keys(loop, notify_keys, deadline)]
        self._apply_new_records(notified_clients)
        return bool(notified_clients)

    def poll_records(self) -> None:
        """Apply any new records, without waiting."""
        self._apply_new_records([client for client in self._cursors if client.check_keys([self._keys.notify_key])[0]])

    def detect_lost_participants(self) -> None:
        """Set `is_lost` on participants that have left, or whose connection to the hosted store has closed."""
        self.poll_records()
        hosted = [
            participant for participant in self.get_live_participants() if participant.client is self.hosted_client
        ]
        if not (self._server and hosted):
            return
        connected_addresses = self._server.get_client_addresses()
        # Behind NAT, a live participant has another source address here, so a connection must be missing as well.
        if 0 < len(connected_addresses) < len(hosted) + self._server.local_connection_count:
            for participant in hosted:
                participant.is_lost |= participant.source_endpoint not in connected_addresses

    def has_skipping_rank(self) -> bool:
        """Return whether a rank or a launcher uses the store without netpick. In the script's store, it cannot tell."""
        launch = self._context.launch
        if self._server:
            return self._server.has_deferred_client or self._has_served_torch_client()
        # After a complete join, the client count is stale: it survives torchrun's restarts.
        clients = [
            client for client in self._cursors if client.port == self.port and not client.check_keys([JOINED_KEY])[0]
        ]
        if not launch.uses_agent_store or self._context.is_diagnostic:
            return False
        return any(
            torchrun_worker.has_rank_ahead(launch, client.peek_value(TORCH_CLIENT_COUNT_KEY)) for client in clients
        )

    def admit_torch_clients(self) -> None:
        """Make the hosted store serve plain torch clients from now on."""
        if self._server:
            self._server.defers_torch_clients = False

    def has_stranded_rank(self) -> bool:
        """Return whether a plain torch client depends on a hosted store that must close. It will not reconnect."""
        return not self._context.launch.keeps_store_open and self._has_served_torch_client()

    def _has_served_torch_client(self) -> bool:
        """Return whether the hosted store has a key that torch's own clients write."""
        keys = [TORCH_CLIENT_COUNT_KEY, f"/torch.rendezvous.{self._context.launch.agent.rdzv_id}"]
        return bool(self.hosted_client and any(self.hosted_client.check_keys(keys)))

    def send_messages(self, deliveries: Iterable[tuple[Participant, Message]]) -> None:
        """Append each message in `deliveries` to its participant's inbox, with one write for each store."""
        items_by_client: dict[StoreClient, list[tuple[str, bytes]]] = {}
        for participant, message in deliveries:
            participant.sent_count += 1
            inbox_key = SessionKeys.get_inbox_key(participant.participant_id, participant.sent_count)
            items_by_client.setdefault(participant.client, []).append((inbox_key, message.encode()))
        for client, items in items_by_client.items():
            client.set_values(items)

    def wait_for_replies(self, participants: list[Participant], deadline: float) -> list[Participant]:
        """Wait until all `participants` have replied or until `deadline`, and return those that have not."""
        pending = []
        for client, group in group_by(participants, lambda participant: participant.client).items():
            reply_keys = [participant.reply_key for participant in group]
            if not client.wait_for_keys(self._context.loop, reply_keys, deadline):
                outcomes = zip(group, client.check_keys(reply_keys), strict=True)
                pending += [participant for participant, has_replied in outcomes if not has_replied]
        return pending

    def read_replies(self, participants: list[Participant]) -> dict[Participant, Message]:
        """Return the latest reply of each of `participants`, which must all have replied."""
        replies = {}
        for client, group in group_by(participants, lambda participant: participant.client).items():
            values = client.get_values([participant.reply_key for participant in group])
            for participant, data in zip(group, values, strict=True):
                replies[participant] = Message.decode(data)
        return replies

    def close(self) -> None:
        """End the session in every store.

        The hosted server stops first, because participants in a store that stays open continue as soon as they see the
        end key, and the job then needs the port.
        """
        self._context.loop.cancel(self._heartbeat_task)
        open_clients = [client for client in self._cursors if client is not self.hosted_client]
        if isinstance(self._server, TorchStoreServer) and self._must_retain_server():
            log.debug("leader: a rank without netpick uses the store on port %d, so it stays open", self.port)
            self._server.retain_for_job()
            open_clients.append(self._server.client)
        elif self._server:
            log.debug("leader: closing the store on port %d", self.port)
            self._server.close()
        for client in open_clients:
            with contextlib.closing(client), contextlib.suppress(StoreLostError):
                self._write_session_end(client)
        if open_clients and not self._server and not self._context.launch.uses_agent_store:
            client_addresses = {participant.source_endpoint for participant in self.participants.values()}
            self._wait_for_disconnect(client_addresses | {client.local_address for client in open_clients})

    def _must_retain_server(self) -> bool:
        """Return whether the job must take over the hosted store, because a connected torch client never reconnects."""
        with contextlib.suppress(StoreLostError):
            return self._context.launch.keeps_store_open and self.has_skipping_rank()
        return False

    def _write_session_end(self, client: StoreClient) -> None:
        client.io_timeout_s = self._context.timeouts.close_s
        client.should_keep_waiting = None
        client.delete_key(HEARTBEAT_KEY)
        if self.join_phase.is_complete and not self._context.is_diagnostic:
            client.set_values([(JOINED_KEY, b"")])
        client.set_values([(self._keys.end_key, b"")])
        client.check_keys([HEARTBEAT_KEY])  # the response shows that the writes have arrived

    def _wait_for_disconnect(self, client_addresses: set[tuple[str, int]]) -> None:
        """Wait up to `close_s` until the script's TCPStore has closed its sockets to `client_addresses`.

        Those sockets belong to this process, in which netpick must leave none behind.
        """
        deadline = time.monotonic() + self._context.timeouts.close_s
        while client_addresses & get_client_addresses(self.port, include_closing=True) and time.monotonic() < deadline:
            time.sleep(_DISCONNECT_POLL_INTERVAL_S)

    def _is_before_join_deadline(self) -> bool:
        return self.heartbeat.is_joining and time.monotonic() < self._context.join_timer.deadline

    async def _send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(_HEARTBEAT_INTERVAL_S)
            self.send_heartbeat()

    def _apply_new_records(self, clients: list[StoreClient]) -> None:
        """Apply the unread records in the stores of `clients`.

        Raises InternalError if a participant reports one. All other records are applied first, so that every
        participant that has joined receives the abort.
        """
        error_texts = []
        for client in clients:
            for data in self._read_new_records(client):
                with contextlib.suppress(ValueError):  # a malformed record from an unexpected peer is ignored
                    record = Message.decode(data)
                    if record.kind is MessageKind.INTERNAL_ERROR and not self._is_outside_job(record.label):
                        error_texts.append(record.error_text)
                    self._apply_record(client, record)
        if error_texts:
            raise InternalError(error_texts[0])

    def _is_outside_job(self, participant_id: str) -> bool:
        """Return whether the join phase has completed without `participant_id`."""
        return self.join_phase.is_complete and participant_id not in self.join_phase.get_live_ids()

    def _read_new_records(self, client: StoreClient) -> list[bytes]:
        """Return the records that have been written to the store of `client` since the last call."""
        keys, cursor = self._keys, self._cursors[client]
        client.delete_key(keys.notify_key)
        # The batch is bounded, because an unexpected peer may have added any amount to the counter.
        max_record_count = cursor.record_count + 4 * self._context.launch.ranks.size + 1000
        record_count = min(client.increment_counter(keys.record_count_key, 0), max_record_count)
        numbers = [*cursor.pending_numbers, *range(cursor.record_count + 1, record_count + 1)]
        exists = client.check_keys([keys.get_record_key(number) for number in numbers])
        is_written = dict(zip(numbers, exists, strict=True))
        cursor.record_count = max(cursor.record_count, record_count)
        cursor.pending_numbers = [number for number in numbers if not is_written[number]]
        return client.get_values([keys.get_record_key(number) for number in numbers if is_written[number]])

    def _apply_record(self, client: StoreClient, record: Message) -> None:
        participant_id = record.label
        match record.kind:
            case MessageKind.JOIN:
                info = decode_payload(ParticipantInfo, record.payload)
                log.debug("leader: participant %.40r joined: node %.80r, rank %s", participant_id, info.name, info.rank)
                participant = self.participants.setdefault(participant_id, Participant(participant_id, client, info))
                participant.info = info  # after an outage, a participant joins again from a new source port
                self.join_phase.record_join(participant_id, info, time.monotonic())
                self._context.join_timer.record_progress(time.monotonic())
            case MessageKind.CHALLENGE_RESPONSE:
                self.join_phase.record_challenge_response(participant_id, int(record.payload), time.monotonic())
            case MessageKind.LEAVE | MessageKind.INTERNAL_ERROR if participant_id in self.participants:
                log.debug("leader: participant %.40r left with %s", participant_id, record.kind.name)
                self.participants[participant_id].is_lost = True
                self.join_phase.record_leave(participant_id)
