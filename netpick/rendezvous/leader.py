"""The leader's interface to the job after the join phase: send requests to nodes, and then each process's result."""

import asyncio
import contextlib
import time
from collections.abc import Mapping, Sequence
from typing import Literal, cast

from msgspec.structs import replace

from netpick.errors import InternalError, create_error
from netpick.model import Diagnosis, NodeConfig, ParticipantInfo, RankInfo
from netpick.output import log
from netpick.rendezvous import membership
from netpick.rendezvous.context import RendezvousContext
from netpick.rendezvous.leader_channel import LeaderChannel, Participant
from netpick.rendezvous.messages import (
    Message,
    MessageKind,
    RequestType,
    decode_payload,
    encode_payload,
    generate_id,
)
from netpick.store.client import StoreLostError


class LeaderSession:
    """The nodes that have joined. Node index 0 is the leader's. The first process of each node handles its requests."""

    is_leader: Literal[True] = True
    node_config: NodeConfig  # the leader's own; set by `send_node_configs`

    def __init__(self, context: RendezvousContext, channel: LeaderChannel) -> None:
        self.peer_timeout_s = context.peer_timeout_s  # added to each request's own `work_timeout_s`
        self.probe_token = generate_id() + generate_id()  # authenticates probe connections; never log it
        self.store_port = channel.port
        self._context = context
        self._channel = channel
        # Process index 0 is the leader, and process index i is self._participants[i - 1].
        self._participants = channel.get_live_participants()
        infos = channel.join_phase.get_live_infos()
        self._rank_infos, self._process_indices_by_node = membership.assign_ranks(infos)
        self.participants_by_node: list[list[ParticipantInfo]] = [
            [infos[index] for index in process_indices] for process_indices in self._process_indices_by_node
        ]
        self.node_ranks = [self._rank_infos[indices[0]].node_rank for indices in self._process_indices_by_node]
        if context.launch.is_single_node:  # each local process leads a session of its own
            info = context.participant_info
            local_rank = 0 if info.per_node else info.rank or 0
            self._rank_infos = [RankInfo(0, 1, local_rank, info.size)]

    def __len__(self) -> int:
        """Return the number of nodes."""
        return len(self._process_indices_by_node)

    @property
    def remaining_timeout_s(self) -> float:
        """The time until the user's `timeout` expires."""
        return max(0.0, self._context.join_timer.deadline - time.monotonic())

    def send_requests[Body, Reply](
        self, request_type: RequestType[Body, Reply], bodies: Mapping[int, Body], work_timeout_s: float = 0.0
    ) -> dict[int, Reply]:
        """Run `request_type` on several nodes concurrently. `bodies` and the returned replies are keyed by node index.

        `work_timeout_s` is the longest that the handler itself may take. Raises MeetingError if a participant is lost,
        and InternalError if a remote handler fails.
        """
        started_at = time.monotonic()
        timeout_s = work_timeout_s + self.peer_timeout_s
        log.debug("leader: request %r to %d nodes, timeout %.1f s", request_type.name, len(bodies), timeout_s)
        recipients = {node_index: self._get_node_representative(node_index) for node_index in bodies if node_index != 0}
        self._post_requests(request_type.name, recipients, bodies)
        replies: dict[int, Reply] = {}
        if 0 in bodies:
            with self._context.loop.run_in_background(self._monitor_participants()):
                replies[0] = cast(Reply, self._context.handlers[request_type](bodies[0]))
        self._wait_for_all_replies(list(recipients.values()), started_at + timeout_s, timeout_s)
        messages = self._channel.read_replies(list(recipients.values()))
        for node_index, participant in recipients.items():
            message = messages[participant]
            if message.kind is MessageKind.INTERNAL_ERROR:
                raise InternalError(message.error_text)
            replies[node_index] = decode_payload(request_type.reply_type, message.payload)
        log.debug("leader: request %r completed in %.3f s", request_type.name, time.monotonic() - started_at)
        return {node_index: replies[node_index] for node_index in bodies}

    def broadcast_request[Body, Reply](
        self, request_type: RequestType[Body, Reply], body: Body, work_timeout_s: float = 0.0
    ) -> dict[int, Reply]:
        """Like `send_requests`, with the same `body` for every node."""
        return self.send_requests(request_type, dict.fromkeys(range(len(self)), body), work_timeout_s)

    def broadcast_warning(self, diagnosis: Diagnosis, prefix: str = "still trying: ") -> None:
        """Log `diagnosis` on every rank, after `prefix`. The session continues."""
        message = Message(MessageKind.WARNING, prefix, encode_payload(diagnosis))
        self._channel.send_messages((participant, message) for participant in self._participants)
        log.warn(diagnosis, prefix)

    def send_node_configs(self, node_configs: Sequence[NodeConfig]) -> None:
        """Send each process its node's config with its own `rank_info`, and wait for the acknowledgements.

        `node_configs` has one entry for each node, or a single entry for all nodes.
        """
        self._channel.poll_records()
        if not self._context.is_diagnostic:  # `bench` reports what it has measured, even after a loss
            self._raise_if_any_lost()
        self._channel.join_phase.check_extra_nodes()
        process_configs = self._build_process_configs(node_configs)
        log.debug("leader: sending the node config to %d participants", len(self._participants))
        self._channel.send_messages(
            (participant, Message(MessageKind.NODE_CONFIG, payload=encode_payload(process_configs[process_index])))
            for process_index, participant in enumerate(self._participants, start=1)
        )
        self.node_config = process_configs[0]
        # A failure is not fatal any more, because participants that have their config continue with it.
        with contextlib.suppress(StoreLostError, InternalError):
            self._wait_for_acknowledgements()

    def _get_node_representative(self, node_index: int) -> Participant:
        """Return the participant that handles the requests of `node_index`, which must not be 0."""
        return self._participants[self._process_indices_by_node[node_index][0] - 1]

    def _post_requests(self, name: str, recipients: Mapping[int, Participant], bodies: Mapping[int, object]) -> None:
        """Write request `name` to the inboxes of `recipients`. A body that many nodes share is encoded only once."""
        distinct_bodies = {id(bodies[node_index]): bodies[node_index] for node_index in recipients}
        payloads = {body_id: encode_payload(body) for body_id, body in distinct_bodies.items()}
        self._channel.send_messages(
            (participant, Message(MessageKind.REQUEST, name, payloads[id(bodies[node_index])]))
            for node_index, participant in recipients.items()
        )

    def _build_process_configs(self, node_configs: Sequence[NodeConfig]) -> dict[int, NodeConfig]:
        """Return the config of each process index."""
        launch = self._context.launch
        if len(node_configs) != len(self):
            node_configs = list(node_configs) * len(self)
        if launch.endpoint.leader_shares_port:
            node_configs = [replace(node_config, master_port=launch.endpoint.job_port) for node_config in node_configs]
        return {
            process_index: replace(node_config, rank_info=self._rank_infos[process_index])
            for node_config, process_indices in zip(node_configs, self._process_indices_by_node, strict=True)
            for process_index in process_indices
        }

    def _wait_for_all_replies(self, pending: list[Participant], deadline: float, timeout_s: float) -> None:
        """Raise if any participant is lost meanwhile, or if one of `pending` has not replied by `deadline`."""
        while pending := self._poll_replies(pending, deadline):
            self._check_participants()
            if time.monotonic() >= deadline:
                for participant in pending:
                    participant.is_lost = True
                infos = [participant.info for participant in pending]
                raise create_error(membership.diagnose_lost_participants(infos, timeout_s))

    def _wait_for_acknowledgements(self) -> None:
        """Wait up to the peer timeout until every participant has replied to its last message, or is lost."""
        pending = self._participants
        deadline = time.monotonic() + self.peer_timeout_s
        while pending and time.monotonic() < deadline:
            pending = self._poll_replies([participant for participant in pending if not participant.is_lost], deadline)
            if pending:
                self._channel.detect_lost_participants()

    def _poll_replies(self, participants: list[Participant], deadline: float) -> list[Participant]:
        """Wait for at most one liveness interval, and return those of `participants` that have not replied."""
        poll_deadline = min(deadline, time.monotonic() + self._context.liveness_interval_s)
        return self._channel.wait_for_replies(participants, poll_deadline)

    async def _monitor_participants(self) -> None:
        """Interrupt the leader's own request handler if a participant is lost."""
        while True:
            await asyncio.sleep(self._context.liveness_interval_s)
            self._check_participants()

    def _check_participants(self) -> None:
        self._channel.detect_lost_participants()
        self._raise_if_any_lost()

    def _raise_if_any_lost(self) -> None:
        if lost_infos := [participant.info for participant in self._participants if participant.is_lost]:
            raise create_error(membership.diagnose_lost_participants(lost_infos, None))
