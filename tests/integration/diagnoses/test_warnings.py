"""A diagnosis that does not stop the job is in every rank's Choice, and is logged only by rank 0."""

import pytest

from tests.support import Cluster, NetworkSpec, get_return_values
from tests.support.helpers import SLOW_NETWORK, UNSHAPED_NETWORK, make_training_job


@pytest.mark.parametrize(
    ("networks", "env", "expected_warning"),
    [
        (
            [UNSHAPED_NETWORK],
            {"NCCL_SOCKET_IFNAM": [None, "eth0"]},
            "NCCL_SOCKET_IFNAM is set on node1, and nothing reads it. [launch-typo]\n  Did you mean NCCL_SOCKET_IFNAME?",
        ),
        (
            [UNSHAPED_NETWORK],
            {"GLOO_SOCKET_IFNAME": "ens5"},
            "GLOO_SOCKET_IFNAME=ens5 was replaced on node0 and node1. [network-preset]",
        ),
        (
            [SLOW_NETWORK, NetworkSpec("eth1", "10.0.0.1{n}/24", switch_index=0)],
            {"GLOO_SOCKET_IFNAME": "eth1"},
            "traffic for eth1 leaves by eth0 on node0 and node1. [network-other-port]",
        ),
    ],
    ids=["misspelled-variable", "unknown-interface", "two-interfaces-on-one-subnet"],
)
def test_non_fatal_diagnosis_is_a_warning(run_cluster, networks, env, expected_warning):
    results = run_cluster(Cluster(2, networks), make_training_job(), env=env)
    for report in get_return_values(results):
        assert expected_warning in report["choice"].warnings[0]
    assert [f"netpick: warning: {expected_warning}" in result.log for result in results] == [True, False]
