"""Which failures stop a job."""

import pytest

from netpick.job.failure_policy import allows_fallback
from netpick.launch.spec import Certainty, Launch, PendingAgent
from netpick.options import Options

ERROR, FALLBACK = False, True


@pytest.mark.parametrize(
    ("codes", "if_stated", "if_inferred"),
    [
        ("network-firewall network-unreachable network-too-slow launch-open-files rdma-demanded usage-interfaces", ERROR, ERROR),
        ("launch-duplicate-rank launch-two-masters launch-local-rank launch-rank-range launch-world-size", ERROR, FALLBACK),
        ("launch-too-many launch-tasks-per-node launch-rdzv-id meeting-port-held meeting-other-job meeting-stranger", ERROR, FALLBACK),
        ("launch-missing meeting-refused meeting-dropped meeting-unresolved meeting-loopback meeting-proxy", ERROR, FALLBACK),
        ("meeting-rank-lost meeting-leader-lost launch-mixed launch-skipped launch-shared-rank", FALLBACK, FALLBACK),
        ("netpick-internal netpick-open-files", FALLBACK, FALLBACK),
    ],
)  # fmt: skip
def test_each_failure_for_each_certainty(codes, if_stated, if_inferred):
    for code in codes.split():
        outcomes = [allows_fallback(code, Launch(certainty=certainty), Options(), {}) for certainty in Certainty]
        assert outcomes == [if_stated, if_inferred, if_inferred], code


@pytest.mark.parametrize(
    ("code", "expected"), [("launch-too-many", FALLBACK), ("meeting-other-job", FALLBACK), ("launch-rdzv-id", ERROR)]
)
def test_c10d_tolerates_surplus_agents(code, expected):
    assert allows_fallback(code, Launch(agent=PendingAgent(uses_c10d=True)), Options(), {}) == expected


@pytest.mark.parametrize(
    ("code", "backend", "expected"),
    [
        ("network-unreachable", None, FALLBACK),
        ("network-firewall", "gloo", FALLBACK),
        ("network-unreachable", "nccl", ERROR),
        ("network-too-slow", "gloo", ERROR),
    ],
)
def test_lazy_gloo_needs_no_full_mesh(code, backend, expected):
    assert allows_fallback(code, Launch(), Options(backend=backend), {"TORCH_GLOO_LAZY_INIT": "1"}) == expected
