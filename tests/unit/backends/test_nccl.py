"""NCCL's interface selection rules, and the check of NCCL_COMM_ID."""

import pytest

from netpick.backends import nccl
from netpick.model import CommId
from tests.support.multihomed_node import format_addresses, make_multihomed_node


def make_comm_id_node(name, root_address, local_address, **settings):
    settings[nccl.COMM_ID_VARIABLE] = f"{root_address}:2345"
    return make_multihomed_node(settings, name, comm_id=CommId(root_address, local_address))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "10.1.0.1 10.8.0.1 10.10.0.1 fd00::1"),
        ({nccl.IFNAME_VARIABLE: "e"}, "10.1.0.1 10.8.0.1 10.10.0.1 fd00::1"),
        ({nccl.IFNAME_VARIABLE: "eth1"}, "10.1.0.1 10.8.0.1 10.10.0.1"),
        ({nccl.IFNAME_VARIABLE: "=eth1"}, "10.1.0.1"),
        ({nccl.IFNAME_VARIABLE: "=eth1:1"}, "10.1.0.1"),
        ({nccl.IFNAME_VARIABLE: "=docker0,eth1"}, "10.1.0.1 172.17.0.1"),
        ({nccl.IFNAME_VARIABLE: "^=eth1,lo,v6"}, "10.8.0.1 10.10.0.1 172.17.0.1"),
        ({nccl.IFNAME_VARIABLE: "eth2"}, ""),
        ({nccl.IFNAME_VARIABLE: "eth", nccl.FAMILY_VARIABLE: "AF_INET6"}, "fd01::1"),
    ],
)
def test_default_endpoints(settings, expected):
    assert format_addresses(nccl.get_default_endpoints(make_multihomed_node(settings))) == expected


def test_nccl_before_2_28_selects_an_interface_that_is_down():
    node = make_multihomed_node({nccl.IFNAME_VARIABLE: "eth2"}, versions={"NCCL": "2.27.7"})
    assert format_addresses(nccl.get_default_endpoints(node)) == "10.2.0.1"


@pytest.mark.parametrize(
    ("value", "expected_default", "expected_preset"),
    [
        ("docker0, eth10", "172.17.0.1", "10.10.0.1 172.17.0.1"),
        (' "=eth10" # fast', "", "10.10.0.1"),
        ("eth10\r", "", "10.10.0.1"),
        ("^lo,eth, v6", "172.17.0.1 fd00::1", "172.17.0.1"),
    ],
)
def test_malformed_value_is_literal_in_the_default_and_normalized_in_the_preset(
    value, expected_default, expected_preset
):
    node = make_multihomed_node({nccl.IFNAME_VARIABLE: value})
    assert format_addresses(nccl.get_default_endpoints(node)) == expected_default
    assert format_addresses(nccl.get_preset_endpoints(node)) == expected_preset


def test_comm_id_selects_a_secondary_address_unless_ifname_is_set():
    node = make_comm_id_node("a", "10.9.0.7", "10.9.0.1")
    assert format_addresses(nccl.get_default_endpoints(node)) == "10.9.0.1"
    node_with_ifname = make_comm_id_node("a", "10.9.0.7", "10.9.0.1", NCCL_SOCKET_IFNAME="v6")
    assert format_addresses(nccl.get_default_endpoints(node_with_ifname)) == "fd00::1"


@pytest.mark.parametrize(
    ("first_comm_id", "second_comm_id", "expected_headline"),
    [
        (("10.1.0.1", "10.1.0.1"), ("10.1.0.1", "10.1.0.2"), None),
        (("10.1.0.1", "10.1.0.1"), None, None),
        (("10.1.0.1", "10.1.0.1"), ("10.1.0.1", ""), "NCCL_COMM_ID='10.1.0.1:2345' is outside every subnet on b."),
        (("10.1.0.1", "10.1.0.1"), ("", ""), "NCCL_COMM_ID=':2345' is not a valid address on b."),
        (("127.0.1.1", "127.0.0.1"), ("10.1.0.1", "10.1.0.2"), "NCCL_COMM_ID='127.0.1.1:2345' resolves to loopback on a."),
        (("10.1.0.7", "10.1.0.1"), ("10.1.0.7", "10.1.0.2"), "NCCL_COMM_ID='10.1.0.7:2345' is not a local address on a and b."),
    ],
)  # fmt: skip
def test_comm_id_is_an_error_only_if_nccl_must_fail(first_comm_id, second_comm_id, expected_headline):
    second_node = make_comm_id_node("b", *second_comm_id) if second_comm_id else make_multihomed_node()
    diagnosis = nccl.check_comm_id([make_comm_id_node("a", *first_comm_id), second_node])
    assert (diagnosis.headline if diagnosis else None) == expected_headline


def test_comm_id_may_be_loopback_on_a_single_node():
    assert nccl.check_comm_id([make_comm_id_node("a", "127.0.0.1", "127.0.0.1")]) is None
