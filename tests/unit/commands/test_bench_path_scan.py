"""Which networks `bench` scans concurrently, and when it repeats a scan alone."""

from typing import NamedTuple

import pytest

from netpick.commands.bench import path_scan
from netpick.model.reports import LinkResult
from netpick.model.schedule import Link
from netpick.probe.requests import PathStats

LINK = Link(0, 1)


class RecordingCoordinator(NamedTuple):
    """Records the networks of each scan. With `has_shared_uplink`, concurrent flows divide the throughput."""

    scanned_networks: list
    has_shared_uplink: bool

    def run_path_tests(self, flows, params):
        self.scanned_networks.append("".join(sorted(network for network, _ in flows)))
        share = 1 / len(flows) if self.has_shared_uplink else 1
        return {link: PathStats(params.port_count, fast_gbit=share * flow.gbit) for link, flow in flows.items()}


@pytest.mark.parametrize(
    ("gbits", "is_cpu_limited", "has_shared_uplink", "expected"),
    [
        ((0.1, 0.3, 1), False, False, ["abc"]),
        ((1, 10, 10), False, False, ["ac", "b"]),
        ((1, 25), True, False, ["b", "a"]),
        ((0.1,) * 5, False, False, ["abce", "d"]),
        ((1, 1), False, True, ["ab", "b", "a"]),
    ],
    ids=["slow", "fast", "cpu-limited", "many", "shared-uplink"],
)
def test_only_networks_that_do_not_disturb_each_other_share_a_scan(gbits, is_cpu_limited, has_shared_uplink, expected):
    coordinator = RecordingCoordinator([], has_shared_uplink)
    results = [LinkResult(0, 1, "eth0", gbit, cpu_limited=is_cpu_limited and gbit > 10) for gbit in gbits]
    scans = [
        path_scan.NetworkScan(coordinator, network, [[LINK]], {LINK: result}, scan_all=False)
        for network, result in zip("abcde", results, strict=False)
    ]
    path_scan.run_scans(coordinator, scans)
    assert coordinator.scanned_networks == expected
    assert [scan.results[LINK].source_ports for scan in scans] == [24] * len(gbits)
