"""The built-in server's keys, values and pending waits, without I/O."""

from collections.abc import Mapping

from netpick.store import protocol
from netpick.store.protocol import ProtocolError, QueryType
from netpick.store.requests import Request

MAX_STORED_SIZE = 256 << 20
_MAX_RESPONSE_SIZE = 64 << 20
_ENTRY_OVERHEAD_SIZE = 160  # Python's memory for one key and its value, apart from their bytes


class ClientState:
    """One client's unsent responses and its pending WAIT."""

    def __init__(self) -> None:
        self.output = bytearray()
        self.awaited_keys: set[bytes] = set()
        self.wait_memory_size = 0  # in bytes


class Database[Client: ClientState]:
    """Executes requests as torch's server does, starting with `initial_values`."""

    def __init__(self, initial_values: Mapping[str, bytes]) -> None:
        self.woken_clients: set[Client] = set()  # whose WAIT has completed; the caller removes them
        self._values: dict[bytes, bytes] = {}
        self._stored_size = 0
        self._waiters: dict[bytes, set[Client]] = {}
        for key, value in initial_values.items():
            self._set_value(key.encode(), value)

    def execute_request(self, client: Client, request: Request) -> None:
        """Append the response to `request` to `client.output`. Raise ProtocolError if `client` must be disconnected."""
        keys = request.keys
        match request.query_type:
            case QueryType.SET | QueryType.MULTI_SET:
                for key, value in zip(keys, request.values, strict=True):
                    self._set_value(key, value)
            case QueryType.APPEND:
                self._set_value(keys[0], self._values.get(keys[0], b"") + request.values[0])
            case QueryType.COUNT_KEYS:
                client.output += protocol.encode_integer(len(self._values))
            case QueryType.COMPARE_SET:
                expected, desired = request.values
                if self._values.get(keys[0], b"") == expected:
                    self._set_value(keys[0], desired)
                client.output += protocol.encode_bytes(self._values.get(keys[0], expected))
            case QueryType.GET | QueryType.MULTI_GET:
                client.output += self._encode_values(keys)
            case QueryType.ADD:
                client.output += self._increment_counter(keys[0], request.amount)
            case QueryType.CHECK:
                client.output += protocol.encode_status(all(key in self._values for key in keys))
            case QueryType.WAIT:
                self._start_wait(client, request)
            case QueryType.CANCEL_WAIT:
                self.cancel_wait(client)
                client.output += protocol.encode_status(False)
            case QueryType.DELETE:
                client.output += protocol.encode_integer(keys[0] in self._values)
                self._stored_size -= _get_entry_size(keys[0], self._values.pop(keys[0], None))
            case QueryType.PING:
                client.output += request.values[0]

    def cancel_wait(self, client: Client) -> None:
        for key in client.awaited_keys:
            self._waiters[key].remove(client)
            if not self._waiters[key]:
                del self._waiters[key]
        client.awaited_keys, client.wait_memory_size = set(), 0

    def _start_wait(self, client: Client, request: Request) -> None:
        self.cancel_wait(client)
        client.awaited_keys = {key for key in request.keys if key not in self._values}
        if not client.awaited_keys:
            client.output += protocol.encode_status(True)
            return
        client.wait_memory_size = 2 * request.memory_size  # each key is also in `_waiters`
        for key in client.awaited_keys:
            self._waiters.setdefault(key, set()).add(client)

    def _set_value(self, key: bytes, value: bytes) -> None:
        stored_size = self._stored_size + _get_entry_size(key, value) - _get_entry_size(key, self._values.get(key))
        if len(value) > protocol.MAX_VALUE_SIZE:
            raise ProtocolError(f"the value would exceed {protocol.MAX_VALUE_SIZE} bytes")
        if stored_size > MAX_STORED_SIZE:
            raise ProtocolError(f"the stored values would exceed {MAX_STORED_SIZE} bytes")
        self._values[key], self._stored_size = value, stored_size
        for client in self._waiters.pop(key, ()):
            client.awaited_keys.remove(key)
            if not client.awaited_keys:
                self.cancel_wait(client)
                client.output += protocol.encode_status(True)
                self.woken_clients.add(client)

    def _encode_values(self, keys: tuple[bytes, ...]) -> bytes:
        if not all(key in self._values for key in keys):
            raise ProtocolError("a requested key is missing")
        values = [self._values[key] for key in keys]
        if sum(map(len, values)) > _MAX_RESPONSE_SIZE:
            raise ProtocolError(f"the response would exceed {_MAX_RESPONSE_SIZE} bytes")
        return b"".join(map(protocol.encode_bytes, values))

    def _increment_counter(self, key: bytes, amount: int) -> bytes:
        """Add `amount` to the decimal value of `key`, and return the encoded sum."""
        try:
            total = int(self._values.get(key, b"0")) + amount
            response = protocol.encode_integer(total)
        except (ValueError, OverflowError):
            raise ProtocolError("the counter is not a 64-bit integer") from None
        self._set_value(key, str(total).encode())
        return response


def _get_entry_size(key: bytes, value: bytes | None) -> int:
    return 0 if value is None else len(key) + len(value) + _ENTRY_OVERHEAD_SIZE
