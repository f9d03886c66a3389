"""A participant's I/O: join the session, serve the leader's requests, receive the result, and wait for the store's end.

`ParticipantState` holds the state and makes the decisions.
"""

import asyncio
import contextlib
import time
from typing import Literal

from msgspec.structs import replace

from netpick.diagnostics.codes import Code
from netpick.errors import NetpickError, create_error, diagnose_exception, format_exception
from netpick.model import Diagnosis, NodeConfig, addresses
from netpick.net.async_sockets import wait_readable
from netpick.net.sockets import enable_reset_on_close
from netpick.output import log
from netpick.rendezvous import join_diagnoses
from netpick.rendezvous.context import RendezvousContext
from netpick.rendezvous.endpoint_scanner import StoreConnection
from netpick.rendezvous.messages import (
    HEARTBEAT_KEY,
    Abort,
    Heartbeat,
    Message,
    MessageKind,
    SessionKeys,
    WaitStatus,
    decode_heartbeat,
    decode_payload,
    encode_payload,
    generate_id,
)
from netpick.rendezvous.participant_state import ParticipantState, validate_heartbeat
from netpick.store.client import StoreLostError, connect_to_store, peek_keys, start_tls

_CANCEL_WATCH_DELAY_S = 0.25  # most requests finish sooner, and so cost no extra wait on the inbox


class _RequestCancelledError(Exception):
    """The leader no longer needs the reply to the current request."""


class ParticipantSession:
    """The session of a process that does not lead. It can span several connections to the store."""

    is_leader: Literal[False] = False
    node_config: NodeConfig  # set once `run_session` has returned True

    def __init__(self, context: RendezvousContext) -> None:
        self._context = context
        self._request_types = {request_type.name: request_type for request_type in context.handlers}
        self._current_state: ParticipantState | None = None
        self._has_outage_timeout = False

    def run_session(self, connection: StoreConnection) -> bool:
        """Serve the leader over `connection` until its last message, and then close `connection`.

        Returns True once `node_config` is set, or False if the caller should find the store again and repeat the call.
        Raises the leader's diagnosis if it aborts.
        """
        assert connection.heartbeat
        self._client = connection.client
        self._is_direct = connection.is_direct
        with contextlib.closing(connection):
            self._attach_to_session(connection.heartbeat)
            try:
                self._write_join_record()
                self.node_config = self._serve_messages()
                return True
            except StoreLostError as error:
                log.debug("participant %s: the store %s", self._state.participant_id, error)
                if not self._state.should_reconnect(error.is_timeout):
                    raise create_error(
                        join_diagnoses.diagnose_store_lost(self._state.leader_label, str(error))
                    ) from None
                self._check_join_timeout()
                return False
            except BaseException as error:
                self._report_failure(error)
                raise

    @property
    def _state(self) -> ParticipantState:
        assert self._current_state
        return self._current_state

    def _attach_to_session(self, heartbeat: Heartbeat) -> None:
        """Resume the session of `heartbeat`, or take a new participant id if it is not the current session."""
        context, client, now = self._context, self._client, time.monotonic()
        store_address = addresses.format_host_port(client.host, client.port)
        validate_heartbeat(context, heartbeat, store_address)
        if self._current_state and self._current_state.is_same_session(heartbeat):
            self._current_state.record_connection(heartbeat, store_address, now)
        else:
            self._current_state = ParticipantState(context, generate_id(), heartbeat, store_address, now)
        log.debug(
            "participant %s: %s, with leader %s at %s",
            self._state.participant_id,
            self._state.phase.name,
            heartbeat.leader_name,
            store_address,
        )
        client.should_keep_waiting = self._check_join_timeout
        self._has_outage_timeout = True
        client.set_outage_timeout(context.timeouts.outage_s)

    def _update_outage_timeout(self) -> None:
        """Disable the outage timeout once ACTIVE, when only the peer timeout applies and there is no reconnect."""
        if self._has_outage_timeout and self._state.is_active:
            self._has_outage_timeout = False
            self._client.set_outage_timeout(None)

    def _write_join_record(self) -> None:
        source_address, source_port = self._client.local_address
        info = replace(
            self._context.participant_info,
            store_address=addresses.normalize_address(self._client.host),
            store_port=self._client.port,
            joined_at_master=self._is_direct,
            source_address=source_address,
            source_port=source_port,
        )
        self._append_record(MessageKind.JOIN, encode_payload(info))

    def _append_record(self, kind: MessageKind, payload: bytes = b"") -> None:
        """Reserve the next number in the join log. The record itself is sent with the next request to the store."""
        keys = self._state.session_keys
        record_number = self._client.increment_counter(keys.record_count_key, 1)
        record = Message(kind, self._state.participant_id, payload).encode()
        self._client.set_values([(keys.get_record_key(record_number), record), (keys.notify_key, b"")], flush=False)

    def _send_reply(self, reply: Message) -> None:
        """Buffer the `reply` to the latest inbox message. It is sent with the next request to the store."""
        reply_key = SessionKeys.get_reply_key(self._state.participant_id, self._state.received_count)
        self._client.set_values([(reply_key, reply.encode())], flush=False)

    def _serve_messages(self) -> NodeConfig:
        """Handle inbox messages up to the last one. Return its NodeConfig, or raise the diagnosis of an abort."""
        while True:
            message = self._receive_message()
            match message.kind:
                case MessageKind.CHALLENGE:
                    self._append_record(MessageKind.CHALLENGE_RESPONSE, message.payload)
                case MessageKind.REQUEST:
                    with contextlib.suppress(_RequestCancelledError):
                        self._send_reply(self._handle_request(message))
                case MessageKind.WARNING:
                    log.warn(decode_payload(Diagnosis, message.payload), message.label)
                case MessageKind.NODE_CONFIG:
                    node_config = decode_payload(NodeConfig, message.payload)
                    self._leave_after_success()
                    return node_config
                case MessageKind.ABORT:
                    abort = decode_payload(Abort, message.payload)
                    self._leave_after_abort(abort.diagnosis)
                    error = create_error(abort.diagnosis)
                    error.is_from_leader, error.has_inferred_rank = True, abort.has_inferred_rank
                    raise error

    def _receive_message(self) -> Message:
        """Wait for the next inbox message, while checking the heartbeat and the deadlines."""
        self._state.restart_leader_timeout(time.monotonic())
        while not self._client.wait_for_keys(
            self._context.loop, [self._state.next_inbox_key], self._state.get_next_poll_time(time.monotonic())
        ):
            self._poll_heartbeat()
            self._check_join_timeout()
            if self._state.has_leader_timed_out(time.monotonic()):
                raise StoreLostError(is_timeout=True)
        (data,) = self._client.get_values([self._state.next_inbox_key])
        message = Message.decode(data)
        # Never log a payload: a request can contain the probe token.
        log.debug("participant %s: received %s %r", self._state.participant_id, message.kind.name, message.label)
        self._state.record_message(message.kind)
        self._update_outage_timeout()
        return message

    def _poll_heartbeat(self) -> None:
        heartbeat = decode_heartbeat(self._client.peek_value(HEARTBEAT_KEY))
        if heartbeat is None:
            return
        if self._state.is_same_session(heartbeat):
            self._state.record_heartbeat(heartbeat, time.monotonic())
            self._update_outage_timeout()
        else:  # the leader was restarted
            self._attach_to_session(heartbeat)
            self._write_join_record()

    def _check_join_timeout(self) -> bool:
        """Raise at the join deadline. Return whether that deadline applies, and not the peer timeout."""
        if self._state.is_active:
            return False
        grace_s = self._context.timeouts.leader_grace_s
        self._context.check_join_timeout(
            time.monotonic(), self._get_wait_status, grace_s, log_progress=self._state.is_small_job
        )
        return True

    def _get_wait_status(self, elapsed_s: float) -> WaitStatus:
        return self._state.get_wait_status(time.monotonic(), elapsed_s)

    def _handle_request(self, request: Message) -> Message:
        """Run the handler of `request` and return the reply. Its failure is a reply too: the leader decides for all."""
        try:
            request_type = self._request_types[request.label]
            handler = self._context.handlers[request_type]
            with self._context.loop.run_in_background(self._watch_for_cancellation()):
                result = handler(decode_payload(request_type.body_type, request.payload))
                return Message(MessageKind.REPLY, payload=encode_payload(result))
        except (_RequestCancelledError, StoreLostError):
            raise
        except Exception as error:
            log.debug("participant %s: request %r failed", self._state.participant_id, request.label, exc_info=error)
            return Message(MessageKind.INTERNAL_ERROR, payload=format_exception(error).encode(errors="replace"))

    async def _watch_for_cancellation(self) -> None:
        """Raise _RequestCancelledError if another message arrives, or the store closes, before the reply is sent."""
        await asyncio.sleep(_CANCEL_WATCH_DELAY_S)
        self._client.start_wait([self._state.next_inbox_key])
        await wait_readable(self._client.sock)
        raise _RequestCancelledError

    def _leave_after_success(self) -> None:
        """Acknowledge the NodeConfig, and return once the job can use the master port."""
        self._send_reply(Message(MessageKind.REPLY))
        store_stays_open = self._wait_for_session_end()
        if not store_stays_open or self._client.port != self._context.launch.endpoint.port:
            self._wait_for_job_store()

    def _leave_after_abort(self, diagnosis: Diagnosis) -> None:
        """Acknowledge the abort with `diagnosis`, and wait for the end of the session."""
        self._send_reply(Message(MessageKind.REPLY))
        if diagnosis.code == Code.LAUNCH_OPEN_FILES:  # the leader needs this file descriptor to accept another rank
            self._client.flush()
        else:
            self._wait_for_session_end()

    def _report_failure(self, error: BaseException) -> None:
        """Tell the leader that `error` ends this participant's session.

        After an internal error the job falls back to its own settings, so this waits until the store has closed.
        """
        self._client.io_timeout_s = self._context.timeouts.leave_s
        self._client.should_keep_waiting = None
        with contextlib.suppress(StoreLostError):
            if isinstance(error, NetpickError) or not diagnose_exception(error):
                self._append_record(MessageKind.LEAVE)
                self._client.flush()
            else:
                self._append_record(MessageKind.INTERNAL_ERROR, format_exception(error).encode(errors="replace"))
                self._wait_for_session_end()

    def _wait_for_session_end(self) -> bool:
        """Wait until the leader closes the store or sets the end key, and return whether the store stays open.

        A rank that continued at once would connect to the closing store, and mistake it for the job's.
        """
        context, end_key = self._context, self._state.session_keys.end_key
        deadline = time.monotonic() + 2 * context.peer_timeout_s
        try:
            while time.monotonic() < deadline:
                # The store sends its TCP reset only once. If that is lost, cancelling each wait triggers another.
                if self._client.wait_for_keys(context.loop, [end_key], time.monotonic() + context.liveness_interval_s):
                    return True
        except StoreLostError:
            with contextlib.suppress(OSError):  # if the server closed normally, this keeps its port out of TIME_WAIT
                enable_reset_on_close(self._client.sock)
        return False

    def _wait_for_job_store(self) -> None:
        """Wait briefly for the job's own store, because torch's client backs off for 0.5 s if it finds no server."""
        context, launch = self._context, self._context.launch
        if (
            launch.uses_agent_store
            or launch.ranks.per_node
            or context.is_diagnostic
            or launch.endpoint.port != launch.endpoint.job_port
        ):
            return
        deadline = time.monotonic() + context.timeouts.job_store_s + min(launch.ranks.size / 500, 0.4)
        context.loop.run_task(self._poll_job_store(deadline), deadline)

    async def _poll_job_store(self, deadline: float) -> None:
        """Return once a TCPStore responds on the master port. The caller cancels this at `deadline`."""
        launch, host = self._context.launch, self._client.host
        poll_interval_s = 0.002 + launch.ranks.size / 4000
        while True:
            await asyncio.sleep(poll_interval_s)
            with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as cleanup:
                sock = cleanup.enter_context(await connect_to_store(host, launch.endpoint.port, deadline))
                sock = cleanup.enter_context(await start_tls(sock, self._context.tls, deadline))
                await peek_keys(sock, [HEARTBEAT_KEY], deadline, is_first_request=True)
                return
