"""The built-in server's decoder and database, on valid, split and random input."""

import contextlib
import random
import struct

import pytest

from netpick.store import database, protocol
from netpick.store.database import ClientState, Database
from netpick.store.protocol import ProtocolError, QueryType
from netpick.store.requests import RequestDecoder

STREAM = b"".join(
    [
        protocol.VALIDATE_REQUEST,
        protocol.encode_set("a", b""),
        protocol.encode_add("n", -3),
        protocol.encode_peek("b"),
        protocol.encode_wait(["a", "b"]),
        protocol.CANCEL_WAIT_REQUEST,
        protocol.encode_multi_get(["a", "n"]),
        protocol.encode_delete("a"),
    ]
)


def decode_requests(*chunks):
    decoder, requests = RequestDecoder(), []
    for chunk in chunks:
        decoder.feed_data(chunk)
        requests += iter(decoder.decode_request, None)
    return requests


def execute_requests(store, client, data):
    for request in decode_requests(protocol.VALIDATE_REQUEST, data):
        store.execute_request(client, request)


def test_requests_do_not_depend_on_how_the_stream_is_split():
    expected = decode_requests(STREAM)
    assert [request.keys for request in expected] == [
        (),
        (b"a",),
        (b"n",),
        (b"b",),
        (b"a", b"b"),
        (),
        (b"a", b"n"),
        (b"a",),
    ]
    for index in range(len(STREAM)):
        assert decode_requests(STREAM[:index], STREAM[index:]) == expected


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"GET / HTTP/1.1", "not VALIDATE"),
        (b"\0\0\0\0\0", "not VALIDATE"),
        (protocol.VALIDATE_REQUEST + b"\x63", "not supported"),
        (protocol.VALIDATE_REQUEST + struct.pack("=BQ", QueryType.SET, 1 << 40), "exceeds the limit"),
        (protocol.VALIDATE_REQUEST + struct.pack("=BQ", QueryType.WAIT, 1 << 20) + bytes(1 << 20), "request exceeds"),
    ],
    ids=["http", "wrong magic", "unknown type", "large key", "many keys"],
)
def test_invalid_or_oversized_request_is_rejected(data, message):
    with pytest.raises(ProtocolError, match=message):
        decode_requests(data)


def test_corrupted_stream_raises_only_protocol_error():
    generator, completed_count = random.Random(1), 0
    for _ in range(2000):
        data = bytearray(STREAM)
        data[generator.randrange(len(data))] = generator.choice([generator.randrange(16), generator.randrange(256)])
        with contextlib.suppress(ProtocolError):
            execute_requests(Database({}), ClientState(), data)
            completed_count += 1
    assert 0 < completed_count < 2000


def test_stored_size_is_limited_and_deleting_frees_it(monkeypatch):
    monkeypatch.setattr(database, "MAX_STORED_SIZE", 1500)
    store, client = Database({}), ClientState()
    execute_requests(store, client, 3 * protocol.encode_set("a", bytes(1000)))
    with pytest.raises(ProtocolError, match="would exceed 1500 bytes"):
        execute_requests(store, client, protocol.encode_set("b", bytes(1000)))
    execute_requests(store, client, protocol.encode_delete("a") + protocol.encode_set("b", bytes(1000)))


@pytest.mark.parametrize("value", [b"text", str(2**63 - 1).encode()])
def test_add_rejects_a_value_that_is_no_counter(value):
    with pytest.raises(ProtocolError, match="64-bit"):
        execute_requests(Database({"a": value}), ClientState(), protocol.encode_add("a", 1))
