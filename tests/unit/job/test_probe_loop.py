"""The deadline of the leader's probe loop."""

import itertools
from types import SimpleNamespace

import pytest

from netpick import NetpickError
from netpick.errors import convert_internal_errors
from netpick.job import probe_loop
from netpick.model import ProbeResults
from netpick.model.probe_requests import ThroughputRequest
from tests.support.nodes import make_node


def test_a_decider_that_never_finishes_is_an_internal_error(monkeypatch):
    clock = itertools.count(step=10)
    monkeypatch.setattr(probe_loop, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    executed_requests = []
    coordinator = SimpleNamespace(
        results=ProbeResults((make_node("node0"),)), measure_throughput=executed_requests.append
    )
    decider = SimpleNamespace(get_next_request=lambda results: ThroughputRequest((), "gloo", (), 0.1))
    with (
        pytest.raises(NetpickError, match="the probe loop did not finish in 120 s") as caught,
        convert_internal_errors(),
    ):
        probe_loop.run_probe_loop(coordinator, decider)
    assert (caught.value.code, len(executed_requests)) == ("netpick-internal", 12)
