"""Replaying saved RDMA results, including two surveys that were recorded on soft-RoCE."""

from pathlib import Path

import pytest

from netpick.model import ProbeResults, codec
from netpick.model.rdma import Gid
from netpick.output import saving
from netpick.selection.rdma import report
from netpick.selection.rdma.assessment import decide_rdma
from tests.support import simulated
from tests.support.fabrics import SOCKET_VARIABLES, FakeFabric, make_hca_variable
from tests.support.helpers import run_cli

SAVED_DIRECTORY = Path(__file__).parents[2] / "saved"


@pytest.mark.parametrize(
    ("name", "expected"), [("dead-adapter", make_hca_variable(0, 1)), ("small-switch", SOCKET_VARIABLES)]
)
def test_surveys_recorded_on_soft_roce_give_the_same_decision(name, expected):
    results = saving.load_file(SAVED_DIRECTORY / f"survey-1-soft-roce-{name}.json").results
    assert decide_rdma(results).variables == (expected, expected)


@pytest.mark.parametrize(
    ("name", "expected_text"),
    [
        ("survey-1-rdma-rails", "mlx5_1 RoCE v2 400 Gbit/s"),
        ("survey-1-rdma-unprobed", "mlx5_0 InfiniBand"),
        ("bench-1-rdma", "node0 mlx5_1 node2 mlx5_1 - writes are never acknowledged"),
    ],
)
def test_files_with_rdma_from_earlier_releases_are_explained(name, expected_text):
    _, out, err = run_cli("explain", SAVED_DIRECTORY / f"{name}.json")
    assert expected_text in " ".join(out.split()) and not err


def test_a_saved_survey_replays():
    results = FakeFabric(3, settings={"NCCL_IB_GID_INDEX": "7"}, cabling_faults={(0, "mlx5_0"): None}).run_probes()
    assert decide_rdma(codec.decode(ProbeResults, codec.encode(results))) == decide_rdma(results)
    with pytest.raises(ValueError, match="not an IP address"):
        Gid(0, "nonsense")


@pytest.mark.parametrize(
    ("first", "second", "expected_transport", "codes"),
    [
        ({"active_devices": ("mlx5_0",)}, {"active_devices": ("mlx5_0",)}, "RDMA", []),
        ({"plugin": "ofi"}, {"plugin": "ofi"}, "a network plugin", []),
        ({"active_devices": ("mlx5_0",)}, {}, "", ["nodes-rdma-mixed"]),
        ({}, {"active_devices": ("mlx5_0",), "missing_requirement": "libibverbs"}, "", ["nodes-rdma-library"]),
    ],
)
def test_surveys_without_rdma_probes_keep_their_decision(first, second, expected_transport, codes):
    results = ProbeResults(
        simulated.make_nodes(2, [simulated.NetworkSpec("eth0")], lambda i: [first, second][i]), backend="nccl"
    )
    decision = decide_rdma(results)
    assert (decision.data_transport, decision.variables, [warning.code for warning in decision.warnings]) == (
        expected_transport,
        (),
        codes,
    )
    assert not report.build_fabric_report(results).fault
