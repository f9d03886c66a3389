"""Lookups in the table of environment variables."""

import pytest

from netpick.variables import Forwarding, find_variable


@pytest.mark.parametrize(
    ("name", "forwarding", "is_user_setting"),
    [
        ("NCCL_SOCKET_IFNAME", Forwarding.ONLY_LITERAL, True),
        ("NCCL_FASTRAK_IFNAME", Forwarding.ONLY_LITERAL, True),
        ("NCCL_IB_TIMEOUT", Forwarding.AS_DEFAULT, True),
        ("NCCL_DEBUG", Forwarding.AS_DEFAULT, False),
        ("NCCL_COMM_ID", Forwarding.NODE_LOCAL, True),
        ("TORCH_TCPSTORE_TLS_PSK", Forwarding.AS_DEFAULT, False),
        ("NETPICK_NNODES", Forwarding.REPLACED, False),
        ("HF_TOKEN", Forwarding.ON_REQUEST, False),
    ],
)
def test_the_first_matching_row_applies(name, forwarding, is_user_setting):
    variable = find_variable(name)
    assert (variable.forwarding, variable.is_user_setting) == (forwarding, is_user_setting)


@pytest.mark.parametrize(
    ("name", "value", "is_valid"),
    [
        ("MASTER_ADDR", "10.0.0.1", True),
        ("MASTER_ADDR", "$(id)", False),
        ("NCCL_SOCKET_NTHREADS", "16", True),
        ("NCCL_SOCKET_NTHREADS", "17", False),
        ("NCCL_IB_HCA", "=mlx5_0,mlx5_1:2", True),
        ("NCCL_NET_PLUGIN", "/tmp/plugin.so", False),
        ("LD_PRELOAD", "x", False),
    ],
)
def test_the_values_that_the_leader_may_assign(name, value, is_valid):
    validator = find_variable(name).validator
    assert bool(validator and validator(value)) == is_valid
