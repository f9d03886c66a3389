"""The TCPStore wire format, without I/O.

The format is defined in torch's TCPStoreBackend.hpp. A request is a query type byte, followed by its arguments in
native byte order. Keys and values are prefixed with their size, and key lists with their length.
"""

import enum
import struct
import sys
from collections.abc import Sequence


class QueryType(enum.IntEnum):
    VALIDATE = 0
    SET = 1
    COMPARE_SET = 2
    GET = 3
    ADD = 4
    CHECK = 5
    WAIT = 6
    COUNT_KEYS = 7
    DELETE = 8
    APPEND = 9
    MULTI_GET = 10
    MULTI_SET = 11
    CANCEL_WAIT = 12
    PING = 13


STATUS_SIZE = 1  # of the response to CHECK, WAIT and CANCEL_WAIT
INTEGER_SIZE = 8  # of a value's size prefix, and of the response to ADD and DELETE
PING_NONCE_SIZE = 4
MAX_VALUE_SIZE = 8 << 20  # the server's own limit

_VALIDATION_MAGIC = 0x3C85F7CE
_STATUS_READY, _STATUS_NOT_READY = 0, 1
_MISSING_VALUE = b"\xff"

VALIDATE_REQUEST = struct.pack("=BI", QueryType.VALIDATE, _VALIDATION_MAGIC)  # must be first on every connection
CANCEL_WAIT_REQUEST = bytes([QueryType.CANCEL_WAIT])
TLS_REQUIRED_RESPONSE = b"RSL\x7f"  # what a server that uses TLS sends to a plaintext client


class ProtocolError(ValueError):
    """The peer's data is not valid in the TCPStore protocol, or exceeds a limit."""


class TlsRequiredError(ProtocolError):
    """The peer is a store that accepts only TLS connections."""


def encode_set(key: str, value: bytes) -> bytes:
    """Return a SET request. The server sends no response."""
    return _encode_key_request(QueryType.SET, key) + encode_bytes(value)


def encode_add(key: str, amount: int) -> bytes:
    """Return an ADD request. The response is the counter's new value."""
    return _encode_key_request(QueryType.ADD, key) + encode_integer(amount)


def encode_delete(key: str) -> bytes:
    """Return a DELETE request. The response is the number of keys deleted."""
    return _encode_key_request(QueryType.DELETE, key)


def encode_peek(key: str) -> bytes:
    """Return a request that reads `key` even if it is missing. See `decode_peeked_value` for the response.

    The server disconnects a client that GETs a missing key. This COMPARE_SET changes nothing, and echoes the expected
    value if the key is missing.
    """
    return _encode_key_request(QueryType.COMPARE_SET, key) + 2 * encode_bytes(_MISSING_VALUE)


def encode_multi_get(keys: Sequence[str]) -> bytes:
    """Return a MULTI_GET request. The response is one size-prefixed value for each of `keys`."""
    return _encode_key_list_request(QueryType.MULTI_GET, keys)


def encode_checks(keys: Sequence[str]) -> bytes:
    """Return one CHECK request for each of `keys`, so that the response has one status byte for each."""
    return b"".join(_encode_key_list_request(QueryType.CHECK, [key]) for key in keys)


def encode_wait(keys: Sequence[str]) -> bytes:
    """Return a WAIT request. The server sends one status byte once all of `keys` exist."""
    return _encode_key_list_request(QueryType.WAIT, keys)


def encode_status(keys_exist: bool) -> bytes:
    """Return the response to CHECK or WAIT. That to CANCEL_WAIT has `keys_exist` false."""
    return bytes([_STATUS_READY if keys_exist else _STATUS_NOT_READY])


def encode_integer(value: int) -> bytes:
    """Return `value` as a signed 64-bit integer. Raise OverflowError if it does not fit."""
    return value.to_bytes(INTEGER_SIZE, sys.byteorder, signed=True)


def is_ready(status: int) -> bool:
    """Return whether the response byte `status` means that the keys exist."""
    return status == _STATUS_READY


def validate_status(status: int) -> None:
    """Raise ProtocolError unless `status` is a possible response to CHECK."""
    if status not in (_STATUS_READY, _STATUS_NOT_READY):
        raise ProtocolError(f"not a TCPStore: the status byte is {status:#04x}")


def decode_integer(response: bytes) -> int:
    """Return the counter value in the `response` to ADD."""
    value: int = struct.unpack("=q", response)[0]
    return value


def decode_value_size(prefix: bytes) -> int:
    """Return the size in a value's `prefix`. Raise ProtocolError if it exceeds MAX_VALUE_SIZE."""
    size: int = struct.unpack("=Q", prefix)[0]
    if size > MAX_VALUE_SIZE:
        raise ProtocolError(f"not a TCPStore: the value size is {size} bytes")
    return size


def decode_peeked_value(value: bytes) -> bytes | None:
    """Return the `value` that `encode_peek` fetched, or None if the key is missing."""
    return None if value == _MISSING_VALUE else value


def encode_bytes(data: bytes) -> bytes:
    """Return `data` with its size prefix."""
    return struct.pack("=Q", len(data)) + data


def _encode_key_request(query_type: QueryType, key: str) -> bytes:
    return bytes([query_type]) + encode_bytes(key.encode())


def _encode_key_list_request(query_type: QueryType, keys: Sequence[str]) -> bytes:
    return struct.pack("=BQ", query_type, len(keys)) + b"".join(encode_bytes(key.encode()) for key in keys)
