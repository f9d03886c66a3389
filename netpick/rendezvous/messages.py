"""The messages that the leader and the participants exchange, and the store keys that hold them.

Different releases must recognise each other well enough to abort on every node. So these keep their bytes and JSON
keys in all releases: HEARTBEAT_KEY, `Heartbeat`, `SessionKeys`, the JOIN record, the liveness challenge and `Abort`.
"""

import enum
import os
import zlib
from typing import NamedTuple, Self

from msgspec import Struct, field

from netpick.model import Diagnosis, codec

# The version of the requests and of NodeConfig. It is part of each join record, so the leader can abort a job of mixed
# releases on all nodes.
PROTOCOL = 5
# The version of the heartbeat, the join records and the abort. A participant cannot join a leader with another one.
JOIN_FORMAT = 2

HEARTBEAT_KEY = "/netpick/pulse"
JOINED_KEY = "/netpick/met"  # exists once all ranks have joined in this store, which a launcher keeps across restarts
TORCH_CLIENT_COUNT_KEY = "init/"  # torch's own clients increment it when they connect

_MAX_PAYLOAD_SIZE = 8 << 20  # after decompression
_MAX_ERROR_TEXT_SIZE = 400


def encode_payload(value: object) -> bytes:
    """Return `value` as deflated JSON, because the rendezvous often runs over the slowest network."""
    compressor = zlib.compressobj(wbits=11, memLevel=4)  # a small window is fast to initialise
    return compressor.compress(codec.encode(value)) + compressor.flush()


def decode_payload[Value](value_type: type[Value], payload: bytes) -> Value:
    """Return the `value_type` in `payload`. Raise codec.DecodeError if it is malformed or too large."""
    try:
        return codec.decode(value_type, zlib.decompressobj(wbits=0).decompress(payload, _MAX_PAYLOAD_SIZE))
    except zlib.error as error:
        raise codec.DecodeError(str(error)) from None


def generate_id() -> str:
    """Return 64 random bits in hexadecimal."""
    return os.urandom(8).hex()


class SessionKeys:
    """The store keys of one session. A launcher's store outlives restarts, so no two sessions share a key."""

    def __init__(self, session_id: str) -> None:
        self._prefix = f"/netpick/{session_id}/"
        self.record_count_key = self._prefix + "entries"
        # Set after each record, because TCPStore can wait only for a key to exist, and not for a counter to change.
        self.notify_key = self._prefix + "bell"
        self.end_key = self._prefix + "end"  # marks the end of the session in a store that stays open

    def get_record_key(self, record_number: int) -> str:
        """Return the key of one record in the join log. Numbers start at 1."""
        return f"{self._prefix}{record_number}"

    @staticmethod
    def get_inbox_key(participant_id: str, sequence_number: int) -> str:
        """Return the key of one message from the leader to a participant. Numbers start at 1."""
        return f"/netpick/{participant_id}/{sequence_number}"

    @staticmethod
    def get_reply_key(participant_id: str, sequence_number: int) -> str:
        """Return the key of the participant's reply to the inbox message with `sequence_number`."""
        return f"/netpick/{participant_id}/{sequence_number}r"


class MessageKind(enum.Enum):
    """The first byte of a message."""

    # Records that participants append to the join log. The label is the participant's id.
    JOIN = b"S"  # the payload is a ParticipantInfo
    CHALLENGE_RESPONSE = b"A"  # the payload is that of the CHALLENGE
    LEAVE = b"L"

    # From the leader to one participant's inbox. NODE_CONFIG or ABORT is the last.
    CHALLENGE = b"C"  # the payload is the challenge number, in ASCII
    REQUEST = b"Q"  # the label is the name of a RequestType
    WARNING = b"N"  # the label is the log prefix, and the payload a Diagnosis
    NODE_CONFIG = b"D"  # the payload is a NodeConfig, with the recipient's `rank_info`
    ABORT = b"V"  # the payload is an Abort

    # A participant's reply to a request, or its acknowledgement of the last message.
    REPLY = b"R"
    # A record or a reply: netpick itself failed in the participant. The payload is plain text.
    INTERNAL_ERROR = b"F"


class Message(NamedTuple):
    """One store value: the kind byte, `label`, a newline and `payload`."""

    kind: MessageKind
    label: str = ""
    payload: bytes = b""

    def encode(self) -> bytes:
        return self.kind.value + self.label.encode() + b"\n" + self.payload

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Parse `data`. Raise ValueError if it is not a message."""
        label, _, payload = data[1:].partition(b"\n")
        return cls(MessageKind(data[:1]), label.decode(), payload)

    @property
    def error_text(self) -> str:
        """The truncated payload of an INTERNAL_ERROR message."""
        return self.payload[:_MAX_ERROR_TEXT_SIZE].decode(errors="replace")


class RequestType[Body, Reply]:
    """A remote procedure that the leader calls on nodes: its `name`, and the types of its argument and result."""

    def __init__(self, name: str, body_type: type[Body], reply_type: type[Reply]) -> None:
        self.name = name
        self.body_type = body_type
        self.reply_type = reply_type


class WaitStatus(Struct, frozen=True):
    """What a process is waiting for during the join phase."""

    waiting_for: str = field(name="awaited")  # a few words for a progress notice, such as "rank 2"
    diagnosis: Diagnosis  # raised at the deadline
    has_evidence: bool = field(default=False, name="evident")  # of a failure that a slow start would not explain


class Heartbeat(Struct, frozen=True):
    """The value of HEARTBEAT_KEY, which the leader rewrites periodically."""

    session_id: str = field(name="session")
    join_format: int = field(name="protocol")  # the leader's JOIN_FORMAT
    leader_name: str = field(name="name")
    job_id: str = field(name="job")
    sequence_number: int = field(name="beat")
    is_diagnostic: bool = field(default=False, name="beside_job")  # a rendezvous of `doctor` or `bench`
    # A rendezvous of torchrun workers, which shows that their job has already started.
    is_torchrun_worker: bool = field(default=False, name="of_workers")
    is_joining: bool = field(default=False, name="gathering")  # the join phase is still open
    wait_status: WaitStatus | None = field(default=None, name="absence")
    falls_back_on_mismatch: bool = False  # before 0.5.0, a leader stops the job if another release joins it


def decode_heartbeat(data: bytes | None) -> Heartbeat | None:
    """Return the heartbeat in `data`, or None if it is missing, empty or malformed."""
    try:
        return codec.decode(Heartbeat, data) if data else None
    except codec.DecodeError:
        return None


class Abort(Struct, frozen=True, omit_defaults=True):
    """The leader's last message if the rendezvous failed. The other JSON keys of earlier releases are ignored."""

    diagnosis: Diagnosis = field(name="fault")
    has_inferred_rank: bool = False
