"""A link-local IPv6 address is usable only together with its zone."""

import socket

import pytest

from netpick.host import interfaces


@pytest.mark.parametrize("address", ["127.0.0.1", "fd00::1"])
def test_an_address_without_a_zone_is_unchanged(address):
    assert interfaces.resolve_hostname(address) == [address]
    assert interfaces.get_socket_address(address, 80) == (address, 80)


def test_a_zone_survives_resolution_and_becomes_the_scope_id():
    index, name = socket.if_nameindex()[0]
    (resolved,) = interfaces.resolve_hostname(f"fe80::1%{index}")
    assert resolved in (f"fe80::1%{name}", f"fe80::1%{index}")
    assert interfaces.get_socket_address(resolved, 80) == ("fe80::1", 80, 0, index)
