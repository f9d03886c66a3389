"""The messages that pass through one ssh connection.

The terminal first sends a shell script, which starts the supervisor. When all nodes are ready, it sends a StartRequest
as one line of JSON. Each later line is PING, DETACH or the name of a signal. EOF tells the supervisor to terminate the
job, so the job also ends if the terminal is killed. Neither side has an idle timeout, so a job survives any network
outage that ssh survives.

The node sends frames: a header line with the kind and the payload's length, followed by the payload.
"""

import enum
import json
import re
from collections.abc import Iterator
from typing import IO, Any, NamedTuple, Self

from msgspec import Struct

FRAME_PREFIX = "netpick-node:"  # distinguishes a frame header from a login script's output
PING = "ping"  # requests any frame, as a liveness check
DETACH = "detach"  # the job has succeeded, so its background processes may keep running
_MAX_LINE_BYTES = 1 << 16
_HEADER = re.compile(rf"{FRAME_PREFIX} ([a-z-]+) (\d+)\n".encode())


class FrameKind(enum.StrEnum):
    """What a frame reports, and what its payload holds."""

    READY = "ready"  # a NodeInfo
    STDOUT = "stdout"  # the command's output
    STDERR = "stderr"
    MESSAGE = "message"  # netpick's own stderr, or a login script's output
    SURVEY = "survey"  # a chunk of the file for --save
    NETPICK_DONE = "netpick-done"  # netpick has exited or exec'd the job's command, and the survey is complete
    EXIT = "exit"  # the command's exit code
    END = "end"  # the last frame. EOF is not enough, since a login's background process may keep the connection open

    # The bootstrap script sends one of these instead of READY.
    NO_DIRECTORY = "no-directory"
    NO_PYTHON = "no-python"
    NO_NETPICK = "no-netpick"
    VERSION_MISMATCH = "version-mismatch"  # the node's version

    # The terminal creates these itself. The payload is the reason.
    DISCONNECTED = "disconnected"  # ssh failed or exited
    TIMED_OUT = "timed-out"  # the login did not finish in time
    CRASHED = "crashed"  # the node's Python raised an exception before READY


class NodeInfo(Struct, frozen=True):
    """A node's candidates for the master address and port, which are used if it becomes node 0."""

    addresses: tuple[str, ...]  # in order of preference
    port: int = 0


class StartRequest(NamedTuple):
    """Tells a supervisor to start its netpick command.

    Attributes:
        node_name: The name by which the node appears in messages and reports.
        flags: The attributes of the command's argparse.Namespace.
        default_variables: Environment variables to set unless the login has set them.
        shutdown_timeout_s: The time between SIGTERM and SIGKILL.
    """

    node_name: str
    flags: dict[str, Any]
    default_variables: dict[str, str]
    shutdown_timeout_s: float

    def to_json(self) -> str:
        return json.dumps(self)  # unlike msgspec, json preserves the lone surrogates of non-UTF-8 arguments

    @classmethod
    def from_json(cls, line: bytes) -> Self:
        return cls(*json.loads(line))


class Frame(NamedTuple):
    """One message from a node. `kind` is a FrameKind value."""

    kind: str
    payload: bytes = b""

    @property
    def text(self) -> str:
        return self.payload.decode(errors="replace")

    def encode(self) -> bytes:
        return f"\n{FRAME_PREFIX} {self.kind} {len(self.payload)}\n".encode() + self.payload


def parse_frames(stream: IO[bytes]) -> Iterator[Frame]:
    """Yield the frames in `stream` until EOF. Other text becomes MESSAGE frames, and a truncated frame is dropped."""
    while line := stream.readline(_MAX_LINE_BYTES):
        if header := _HEADER.fullmatch(line):
            kind, length = header[1].decode(), int(header[2])
            payload = stream.read(length)
            if len(payload) == length:
                yield Frame(kind, payload)
        elif line.strip():
            yield Frame(FrameKind.MESSAGE, line)
