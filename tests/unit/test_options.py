"""The parsing of keywords and NETPICK_* variables."""

from datetime import timedelta

import pytest

from netpick import UsageError, options
from netpick.options import MasterAddress


@pytest.mark.parametrize(
    ("name", "typed", "expected"),
    [
        ("backend", " NCCL\r", "nccl"),
        ("backend", "cpu:gloo,cuda:nccl", "nccl"),
        ("backend", "cpu:gloo,xpu:xccl", "gloo"),
        ("streams", " 4", 4),
        ("master", "a, 10.0.0.1:7 ,fd00::1,a", MasterAddress("a", 7, ("10.0.0.1", "fd00::1"))),
        ("master", "node0", MasterAddress("node0")),
        ("master", " 'node0:1234' ", MasterAddress("node0", 1234)),
        ("master", "TCP://10.0.0.1:29500/", MasterAddress("10.0.0.1", 29500)),
        ("master", "fd00::1", MasterAddress("fd00::1")),
        ("master", "[fd00::1]", MasterAddress("fd00::1")),
        ("master", "[fd00::1]:7", MasterAddress("fd00::1", 7)),
        ("nnodes", " 02\r\n", 2),
        ("timeout", "1.5", 1.5),
        ("override", "Yes", True),
        ("interfaces", "eth*, ! eth0,", ("eth*", "!eth0")),
        ("interfaces", "['eth0', 'eth1']", ("eth0", "eth1")),
        ("interfaces", "eth[01]", ("eth[01]",)),
        ("interfaces", "Ethernet 2,10.1.0.5/16", ("Ethernet 2", "10.1.0.5/16")),
    ],
)
def test_input_as_people_type_it(name, typed, expected):
    assert getattr(options.parse_options({}, **{name: typed}), name) == expected
    assert getattr(options.parse_options({f"NETPICK_{name.upper()}": typed}), name) == expected


@pytest.mark.parametrize("name", ["mpi", "xccl", "xpu:xccl", " UCC "])
def test_a_backend_without_rules_is_no_error(name):
    parsed = options.parse_options({}, backend=name)
    assert (parsed.backend, parsed.unsupported_backend) == (None, name.strip().lower().removeprefix("xpu:"))


def test_keywords_win_over_variables_and_empty_variables_are_unset():
    environ = {"NETPICK_TIMEOUT": "5", "NETPICK_BACKEND": " "}
    assert options.parse_options(environ, timeout=timedelta(minutes=1)) == options.Options(timeout=60, has_timeout=True)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"backend": "nccl gloo"}, "must name a backend of torch, such as nccl or gloo."),
        ({"streams": 17}, "from 1 to 16"),
        ({"master": "a:1,b:2"}, "must name only one port"),
        ({"master": "a," * 64 + "a"}, "at most 64 addresses"),
        ({"master": "a b"}, "must be HOST or HOST:PORT"),
        ({"master": "a;$(b)"}, "must be HOST or HOST:PORT"),
        ({"master": "a:70000"}, "must be HOST or HOST:PORT"),
        ({"master": 5}, "must be HOST or HOST:PORT"),
        ({"rank": -1}, "rank=-1 must be an integer from 0"),
        ({"rank": True}, "must be an integer"),
        ({"nnodes": 4097}, "from 1 to 4096"),
        ({"world_size": 65537}, "from 1 to 65536"),
        ({"rank": 2, "world_size": 2}, "rank=2 must be below world_size=2"),
        ({"rank": 0, "nnodes": 2}, "but not both kinds"),
        ({"timeout": "nan"}, "must be a number above 0"),
        ({"timeout": "5s"}, "without a unit"),
        ({"override": "maybe"}, "must be 1 or 0"),
        ({"interfaces": "10.0.0.0/40"}, "which is not a subnet"),
        ({"interfaces": "^docker"}, "! to exclude"),
        ({"interfaces": [1]}, "must be names, globs or subnets"),
    ],
)
def test_an_invalid_option_is_quoted_in_the_error(keywords, message):
    with pytest.raises(UsageError) as caught:
        options.parse_options({}, **keywords)
    assert message in str(caught.value)
    assert caught.value.code == "usage-input"
