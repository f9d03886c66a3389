"""The server's side of the TCPStore wire format, without I/O: decodes a client's byte stream into requests."""

import struct
from collections.abc import Generator
from typing import NamedTuple

from netpick.store import protocol
from netpick.store.protocol import ProtocolError, QueryType

_MAX_KEY_SIZE = 8 << 10
_MAX_REQUEST_SIZE = 3 * protocol.MAX_VALUE_SIZE
_FIELD_OVERHEAD_SIZE = 128  # Python's memory for one decoded field, so that a list of empty keys is bounded too

type _Parser[Result] = Generator[int, bytes, Result]  # yields the size of the next field, and receives that field


class Request(NamedTuple):
    query_type: QueryType
    keys: tuple[bytes, ...] = ()
    values: tuple[bytes, ...] = ()
    amount: int = 0  # of ADD
    memory_size: int = 0  # in bytes, approximately


class RequestDecoder:
    """Decodes one connection's requests incrementally. It examines each byte once, however the stream is split."""

    def __init__(self) -> None:
        self.is_validated = False  # the client has sent VALIDATE_REQUEST, which must be first
        self._buffer = bytearray()
        self._field_size = self._decoded_size = 0
        self._start_request()

    @property
    def memory_size(self) -> int:
        """The approximate memory of the requests that have not been returned yet, in bytes."""
        return len(self._buffer) + self._decoded_size

    def feed_data(self, data: bytes) -> None:
        self._buffer += data

    def decode_request(self) -> Request | None:
        """Return the next request, or None if it is incomplete. Raise ProtocolError if it is invalid or too large."""
        while len(self._buffer) >= self._field_size:
            field = bytes(self._buffer[: self._field_size])
            del self._buffer[: self._field_size]
            self._decoded_size += len(field) + _FIELD_OVERHEAD_SIZE
            if self._decoded_size > _MAX_REQUEST_SIZE:
                raise ProtocolError(f"the request exceeds {_MAX_REQUEST_SIZE} bytes")
            try:
                self._field_size = self._parser.send(field)
            except StopIteration as stop:
                request: Request = stop.value._replace(memory_size=self._decoded_size)
                self._start_request()
                return request
        return None

    def _start_request(self) -> None:
        self._parser = self._parse_request()
        self._field_size = next(self._parser)
        self._decoded_size = 0

    def _parse_request(self) -> _Parser[Request]:
        type_byte = yield 1
        if type_byte[0] == QueryType.VALIDATE:
            self.is_validated = type_byte + (yield len(protocol.VALIDATE_REQUEST) - 1) == protocol.VALIDATE_REQUEST
        if not self.is_validated:
            raise ProtocolError("the first request is not VALIDATE")
        if type_byte[0] not in QueryType:
            raise ProtocolError(f"query type {type_byte[0]} is not supported")
        query_type = QueryType(type_byte[0])
        match query_type:
            case QueryType.GET | QueryType.DELETE:
                return Request(query_type, ((yield from _parse_bytes(_MAX_KEY_SIZE)),))
            case QueryType.SET | QueryType.APPEND | QueryType.COMPARE_SET:
                key = yield from _parse_bytes(_MAX_KEY_SIZE)
                values = [(yield from _parse_bytes(protocol.MAX_VALUE_SIZE))]
                if query_type is QueryType.COMPARE_SET:
                    values.append((yield from _parse_bytes(protocol.MAX_VALUE_SIZE)))
                return Request(query_type, (key,), tuple(values))
            case QueryType.ADD:
                key = yield from _parse_bytes(_MAX_KEY_SIZE)
                return Request(query_type, (key,), amount=protocol.decode_integer((yield protocol.INTEGER_SIZE)))
            case QueryType.CHECK | QueryType.WAIT | QueryType.MULTI_GET | QueryType.MULTI_SET:
                keys, values = [], []
                for _ in range((yield from _parse_size(_MAX_REQUEST_SIZE))):
                    keys.append((yield from _parse_bytes(_MAX_KEY_SIZE)))
                    if query_type is QueryType.MULTI_SET:
                        values.append((yield from _parse_bytes(protocol.MAX_VALUE_SIZE)))
                return Request(query_type, tuple(keys), tuple(values))
            case QueryType.PING:
                return Request(query_type, values=((yield protocol.PING_NONCE_SIZE),))
            case QueryType.VALIDATE | QueryType.CANCEL_WAIT | QueryType.COUNT_KEYS:
                return Request(query_type)


def _parse_size(max_size: int) -> _Parser[int]:
    size: int = struct.unpack("=Q", (yield protocol.INTEGER_SIZE))[0]
    if size > max_size:
        raise ProtocolError(f"a size of {size} exceeds the limit of {max_size}")
    return size


def _parse_bytes(max_size: int) -> _Parser[bytes]:
    return (yield (yield from _parse_size(max_size)))
