"""Gloo's interface selection rules."""

import pytest

from netpick.backends import gloo
from tests.support.multihomed_node import format_addresses, make_multihomed_node


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("", "10.9.0.1"),
        ("x", "10.9.0.1"),
        ("eth10,eth1", "10.10.0.1 10.1.0.1"),
        ("eth1:1", "10.8.0.1"),
        ("=eth1", ""),
    ],
)
def test_default_endpoints(value, expected):
    node = make_multihomed_node({gloo.IFNAME_VARIABLE: value}, hostname_address="10.9.0.1")
    assert format_addresses(gloo.get_default_endpoints(node)) == expected


def test_larger_address_initiates_the_connection():
    assert gloo.initiates_connection("10.0.0.10", "10.0.0.9") is True
    assert gloo.initiates_connection("10.0.0.9", "10.0.0.10") is False


def test_ifname_value_has_at_least_two_characters():
    assert gloo.format_ifname_value(["x"]) == "x,"
    assert gloo.format_ifname_value(["x", "y"]) == "x,y"
