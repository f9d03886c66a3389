"""Responses that show that a peer is not a TCPStore. The integration tests check the requests against torch."""

import struct

import pytest

from netpick.store import protocol


@pytest.mark.parametrize("response", [b"HTTP/1.1", b"SSH-2.0-", protocol.TLS_REQUIRED_RESPONSE])
def test_first_byte_of_another_protocol_is_not_a_status(response):
    with pytest.raises(protocol.ProtocolError):
        protocol.validate_status(response[0])


def test_value_size_is_limited():
    assert protocol.decode_value_size(struct.pack("=Q", protocol.MAX_VALUE_SIZE)) == protocol.MAX_VALUE_SIZE
    with pytest.raises(protocol.ProtocolError):
        protocol.decode_value_size(struct.pack("=Q", protocol.MAX_VALUE_SIZE + 1))


def test_empty_value_differs_from_a_missing_key():
    assert (protocol.decode_peeked_value(b""), protocol.decode_peeked_value(b"\xff")) == (b"", None)
