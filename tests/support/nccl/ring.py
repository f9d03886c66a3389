"""Sends verified data around a ring of ranks, replacing NCCL's GPU kernel and its proxy thread."""

import ctypes
import math
import random
import time
from collections import deque

from tests.support.nccl.library import NcclError, libc
from tests.support.nccl.transport import SocketTransport

MAX_MESSAGE_BYTES = 1 << 20  # NCCL splits a large all-reduce into slices of a quarter of its 4 MiB buffer
_SLOT_COUNT = 4  # the slices in that buffer, which limit the outstanding requests
_MAX_SEND_LEAD = 2  # a kernel forwards what it has received, so it leads by at most one chunk of two slices
# Each message starts at a different offset in its sender's random payload, so a stale or misdirected one is detected.
_OFFSET_COUNT = 4093


class Ring:
    """One rank's channels. Each has a connection to the next rank, and one from the previous rank.

    `devices` has the device index of each channel. An operation fails after `timeout_s` without progress.
    """

    def __init__(self, library, peers, devices, timeout_s):
        self._library = library
        self._timeout_s = timeout_s
        transport = SocketTransport(library)
        send_payload = _make_payload(peers.rank)
        expected_payload = _make_payload((peers.rank - 1) % peers.size)
        self._channels = [
            _Channel(transport, index, device, send_payload, expected_payload) for index, device in enumerate(devices)
        ]
        handles = peers.gather([channel.handle for channel in self._channels])[(peers.rank + 1) % peers.size]
        self._run_tasks([channel.connect(handle) for channel, handle in zip(self._channels, handles, strict=True)])

    def transfer_bytes(self, total_bytes, message_bytes):
        """Send at least `total_bytes`, in whole messages divided evenly among the channels. Return the bytes sent."""
        message_count = math.ceil(total_bytes / message_bytes / len(self._channels))
        self._run_tasks([channel.transfer_messages(message_count, message_bytes) for channel in self._channels])
        return message_count * message_bytes * len(self._channels)

    def _run_tasks(self, tasks):
        """Step the generators in `tasks` round-robin, as NCCL's proxy does. Each yields whether it made progress."""
        last_progress_time = time.monotonic()
        while tasks:
            progress_by_task = {task: next(task, None) for task in tasks}
            tasks = [task for task, progress in progress_by_task.items() if progress is not None]
            if any(progress_by_task.values()):
                last_progress_time = time.monotonic()
            elif time.monotonic() - last_progress_time > self._timeout_s:
                raise NcclError(f"the ring made no progress for {self._timeout_s} s")
            else:
                self._library.gpu_stub.sleeping_sched_yield()


class _Channel:
    """One channel's two connections. `handle` is what the previous rank needs to connect to it."""

    def __init__(self, transport, channel_index, device, send_payload, expected_payload):
        self._transport = transport
        self._channel_index = channel_index
        self._device = device
        self._send_payload = send_payload
        self._expected_payload = expected_payload
        self._receive_buffer = ctypes.create_string_buffer(_SLOT_COUNT * MAX_MESSAGE_BYTES)
        self._listener, self.handle = transport.listen(device)
        self._send_connection = self._receive_connection = None
        self._sent_count = self._received_count = 0

    def connect(self, next_handle):
        """Yield until this channel has connected to `next_handle` and accepted the previous rank's connection."""
        handle_buffer = ctypes.create_string_buffer(next_handle)
        while not (self._send_connection and self._receive_connection):
            self._send_connection = self._send_connection or self._transport.connect(self._device, handle_buffer)
            self._receive_connection = self._receive_connection or self._transport.accept(self._listener)
            yield False

    def transfer_messages(self, message_count, message_bytes):
        """Send and receive `message_count` messages, yielding after each step whether a request completed."""
        transport, pending_sends, pending_receives = self._transport, deque(), deque()
        end_index = self._sent_count + message_count
        while min(self._sent_count, self._received_count) < end_index:
            completed_before = self._sent_count + self._received_count
            receive_index = self._received_count + len(pending_receives)
            if receive_index < min(end_index, self._received_count + _SLOT_COUNT):
                address = self._get_slot_address(receive_index)
                pending_receives.append(transport.receive(self._receive_connection, address, message_bytes))
            send_index = self._sent_count + len(pending_sends)
            if send_index < min(end_index, self._received_count + _MAX_SEND_LEAD) and len(pending_sends) < _SLOT_COUNT:
                address = self._get_message_address(self._send_payload, send_index)
                pending_sends.append(transport.send(self._send_connection, address, message_bytes))
            if pending_sends and transport.is_done(pending_sends[0]):
                pending_sends.popleft()
                self._sent_count += 1
            if pending_receives and transport.is_done(pending_receives[0]):
                pending_receives.popleft()
                self._verify_message(self._received_count, message_bytes)
                self._received_count += 1
            yield self._sent_count + self._received_count > completed_before

    def _verify_message(self, message_index, message_bytes):
        actual = ctypes.c_void_p(self._get_slot_address(message_index))
        expected = ctypes.c_void_p(self._get_message_address(self._expected_payload, message_index))
        if libc.memcmp(actual, expected, ctypes.c_size_t(message_bytes)):
            raise NcclError(f"message {message_index} on channel {self._channel_index} is corrupt")

    def _get_slot_address(self, message_index):
        return ctypes.addressof(self._receive_buffer) + message_index % _SLOT_COUNT * MAX_MESSAGE_BYTES

    def _get_message_address(self, payload, message_index):
        return ctypes.addressof(payload) + (self._channel_index * 100 + message_index) % _OFFSET_COUNT


def _make_payload(rank):
    """Return the random bytes that `rank` sends. They are seeded, so the receiver can generate them too."""
    return ctypes.create_string_buffer(random.Random(rank).randbytes(MAX_MESSAGE_BYTES + _OFFSET_COUNT))
