"""Real jobs on links that one connection cannot saturate."""

import json

import pytest

from netpick.output import saving
from tests.support import Cluster, NetworkSpec, links
from tests.support.helpers import (
    FAST_NETWORK,
    UNSHAPED_NETWORK,
    assert_trained_on,
    get_return_values,
    make_cli_job,
    make_configure_job,
    make_training_job,
)

NCCL_THREADS_VARIABLE = "NCCL_SOCKET_NTHREADS"
FLOW_CAPPED_CLUSTER = links.make_flow_limited_cluster(2, flow_mbit=50, port_mbit=300)


@pytest.mark.alone
def test_auto_adds_streams_on_a_link_with_a_per_flow_cap(run_cluster, tmp_path):
    reports = get_return_values(
        run_cluster(
            FLOW_CAPPED_CLUSTER, make_training_job(streams="auto"), env={"NETPICK_SAVE": str(tmp_path / "survey")}
        )
    )
    assert_trained_on(reports, 2, "eth0")
    for report in reports:
        assert report["env"]["GLOO_SOCKET_IFNAME"] == ",".join(["eth0"] * 8)
        assert report["choice"].streams == 8 and NCCL_THREADS_VARIABLE not in report["env"]
        assert report["choice"].stream_gain > 3
    assert " with 8 streams, " in reports[0]["choice"].summary
    assert {1, 8} <= {test.streams for test in saving.load_file(tmp_path / "survey").results.throughput_tests}


@pytest.mark.alone
def test_all_ranks_of_a_host_get_the_same_stream_count(run_cluster):
    reports = get_return_values(
        run_cluster(FLOW_CAPPED_CLUSTER, make_training_job(), env={"NETPICK_STREAMS": " Auto"}, ranks_per_host=2)
    )
    assert_trained_on(reports, 4, "eth0")
    (value,) = {report["env"]["GLOO_SOCKET_IFNAME"] for report in reports}
    assert value.startswith("eth0,eth0")


@pytest.mark.parametrize("mbit", [100, 1000])
@pytest.mark.alone
def test_an_uncapped_link_gets_one_stream(run_cluster, mbit):
    for choice in get_return_values(
        run_cluster(links.make_single_network_cluster(2, mbit), make_configure_job(streams="auto"))
    ):
        assert (choice.variables["GLOO_SOCKET_IFNAME"], choice.streams, choice.stream_gain) == ("eth0", 1, None)
        assert NCCL_THREADS_VARIABLE not in choice.variables


@pytest.mark.alone
def test_a_capped_network_with_streams_beats_a_slower_uncapped_one(run_cluster):
    cluster = Cluster(
        2,
        [NetworkSpec("eth0", UNSHAPED_NETWORK.address, 350), NetworkSpec("eth1", FAST_NETWORK.address)],
        {"all": links.build_flow_limit_script("eth1")},
    )
    assert_trained_on(get_return_values(run_cluster(cluster, make_training_job(streams="auto"))), 2)


@pytest.mark.parametrize(("flags", "expected_count"), [([], 1), (["--streams", "auto"], 8), (["--streams", 3], 3)])
@pytest.mark.alone
def test_the_streams_flag_sets_the_stream_count(run_cluster, flags, expected_count):
    for output in get_return_values(
        run_cluster(FLOW_CAPPED_CLUSTER, make_cli_job("env", "--json", *flags), set_rank_variables=False)
    ):
        variables = json.loads(output.out)
        assert variables["GLOO_SOCKET_IFNAME"].split(",") == ["eth0"] * expected_count
