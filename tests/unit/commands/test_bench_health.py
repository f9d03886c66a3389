"""Packet loss, degraded paths, links in use and device findings, on synthetic results."""

from dataclasses import replace

import pytest

from netpick.commands import device_findings
from netpick.commands.bench import findings, html_report, threshold
from netpick.host import counters, fabric
from netpick.model import Interface, Node, ProbeResults
from netpick.model.device_status import DeviceActivity, DeviceSnapshot, DeviceStatus, compute_activity
from netpick.model.reports import BenchResult, DegradedPath
from netpick.output import layout
from tests.support.reports import make_links, render_bench_report

SLOW_PATH = DegradedPath(source_port=40002, slow_ports=4, gbit_per_s=1.0, healthy_gbit_per_s=9.4)


def check_hosts(links, in_use=(), min_gbit=0.0):
    """Return the result for the nodes a to d with these links, with its findings and its threshold check."""
    diagnoses = findings.diagnose_network("abcd", "eth0", list(links), {}, in_use)
    result = BenchResult(tuple("abcd"), tuple(links), findings=tuple(diagnoses), in_use=in_use, min_gbit=min_gbit)
    return threshold.apply_host_names(threshold.apply_threshold_check(result, ()), "abcd")


@pytest.mark.parametrize(
    ("code", "fault"), [("packet-loss", {"loss": 0.02}), ("bench-degraded-path", {"degraded_path": SLOW_PATH})]
)
@pytest.mark.parametrize(
    ("is_faulty", "expected_nodes", "bad_hosts"),
    [
        (lambda src, dst: False, [], ""),
        (lambda src, dst: dst == 1, ["b"], "b"),
        (lambda src, dst: 1 in (src, dst), ["b"], "b"),
        (lambda src, dst: dst in (1, 2), ["b", "c"], "bc"),
        (lambda src, dst: (src, dst) == (0, 2), ["ac"], "c"),
        (lambda src, dst: True, ["abcd"], "abcd"),
    ],
)
def test_a_path_fault_is_attributed_and_fails_its_host(code, fault, is_faulty, expected_nodes, bad_hosts):
    links = [
        replace(link, gbit_per_s=6, **fault) if is_faulty(link.src, link.dst) else link
        for link in make_links(4, loss=0.0, source_ports=16)
    ]
    result = check_hosts(links, min_gbit=5)
    assert [(each.code, "".join(each.nodes)) for each in result.findings] == [(code, each) for each in expected_nodes]
    assert ("".join(result.bad_hosts), bool(result.gate)) == (bad_hosts, bool(bad_hosts))
    assert ("6.00!" in render_bench_report(result)) == bool(bad_hosts)


@pytest.mark.parametrize("min_gbit", [0, 5])
def test_links_in_use_fail_no_host_but_a_broken_node_beside_them_does(min_gbit):
    links = make_links(4, lambda src, dst: 0 if 3 in (src, dst) else 1)
    in_use = tuple(replace(link, gbit_per_s=0, other_gbit_per_s=8) for link in links if not link.broken)
    result = check_hosts((), in_use, min_gbit)
    assert (result.bad_hosts, [each.code for each in result.failures]) == ((), ["bench-in-use"] if min_gbit else [])
    assert "eth0 is in use, not measured." in render_bench_report(result)
    assert check_hosts([link for link in links if link.broken], in_use, min_gbit).bad_hosts == ("d",)


@pytest.mark.parametrize(
    ("speeds", "expected_nodes"),
    [([25000, 1000], ["b"]), ([25000, 25000, 100000], []), ([0, 25000, 25000], []), ([1000, 10000, 10000], ["a"])],
)
def test_a_link_speed_below_the_other_nodes_is_reported(speeds, expected_nodes):
    diagnoses = device_findings.diagnose_link_speeds("abc", "eth0", dict(enumerate(speeds)))
    assert [name for diagnosis in diagnoses for name in diagnosis.nodes] == expected_nodes


@pytest.mark.parametrize(
    ("errors", "drops", "expected_lines"),
    [(9, 5, ["a: rx_crc_errors +4 in 2.0 s."]), (5, 900, []), (0, 0, [])],
    ids=["rising", "only-drops", "reset"],
)
def test_only_rising_error_counters_are_reported(errors, drops, expected_lines):
    def take_snapshot(time_s, error_count, drop_count):
        device = DeviceStatus("eth0", errors={"rx_crc_errors": error_count}, drops={"rx_dropped": drop_count})
        return DeviceSnapshot(time_s, (device,))

    activities = compute_activity(0, take_snapshot(1, 5, 5), take_snapshot(3, errors, drops))
    assert [each.lines[0] for each in device_findings.diagnose_error_counters("a", activities)] == expected_lines


def test_rdma_counters_are_read_from_sysfs(tmp_path, monkeypatch):
    directory = tmp_path / "sys/class/infiniband/mlx5_0/ports/1"
    (directory / "counters").mkdir(parents=True)
    for name, text in {"state": "4: ACTIVE", "counters/port_rcv_data": "25", "counters/symbol_error": "3"}.items():
        (directory / name).write_text(f"{text}\n")
    monkeypatch.setattr(fabric, "ROOT", tmp_path)
    (port,) = [device for device in counters.read_snapshot().devices if device.is_rdma]
    assert (port.is_up, port.rx_bytes, port.tx_bytes, port.errors) == (True, 100, None, {"symbol_error": 3})


@pytest.mark.parametrize(
    ("name", "addresses", "mbit", "expected_nodes"),
    [
        ("net1", ["10.1.0.1", "10.1.0.2", "10.1.0.2"], 25000, ["b", "c"]),
        ("net1", ["10.1.0.1", "10.1.0.1"], 0, ["a", "b"]),
        ("net1", ["10.1.0.1", "10.1.0.1"], 100, []),
        ("docker0", ["172.20.0.1", "172.20.0.1"], 0, []),
        ("eth0", ["172.17.0.2", "172.17.0.2"], 0, []),
    ],
)
def test_a_duplicate_address_is_reported_unless_it_is_normal_or_on_a_slower_network(
    name, addresses, mbit, expected_nodes
):
    nodes = tuple(
        Node("abc"[rank], (Interface(name, (address,), 24, mbit=mbit),), rank) for rank, address in enumerate(addresses)
    )
    diagnoses = device_findings.diagnose_duplicate_addresses(ProbeResults(nodes), used_mbit=1000)
    assert [node for diagnosis in diagnoses for node in diagnosis.nodes] == expected_nodes


@pytest.mark.parametrize(
    "template", ["gpu-cluster-production-eu-west-1a-worker-{}", "n{}-production-gpu-cluster-eu-west"]
)
@pytest.mark.parametrize("node_count", [8, 10])
def test_long_host_names_leave_room_for_the_figures_and_stay_distinct(template, node_count):
    text = render_bench_report(BenchResult(tuple(map(template.format, range(node_count))), make_links(node_count)))
    rows = [line.split() for line in text.splitlines() if line.count("9.40") == node_count - 1]
    assert max(map(len, text.splitlines())) <= 80
    assert len({row[1] for row in rows}) == node_count
    assert layout.shorten_names(["node0", "node1"], 5) == ["node0", "node1"]


def test_the_page_has_each_colour_mode_and_the_escaped_device_details():
    status = DeviceStatus("eth0", mbit=25000, addresses=("10.0.0.1",), mac="02:00:00:00:00:01", mtu=9000, driver="<b>")
    device = DeviceActivity(0, replace(status, errors={"rx_crc_errors": 7}), new_errors={"rx_crc_errors": 2})
    links = make_links(2, rtt_median_ms=0.125, retransmits=321)
    html = html_report.render_html(BenchResult(("a", "b"), links, devices=(device,)))
    for mode, figure in (("throughput", ">9.40"), ("latency", ">0.125"), ("retransmits", ">321")):
        assert f'id="{mode}"' in html
        assert figure in html.partition(f'<div class="{mode}">')[2].partition("</table>")[0]
    for text in ("10.0.0.1", "02:00:00:00:00:01", "9000", "25 Gbit/s", "&lt;b&gt;", "rx_crc_errors 7 (+2)"):
        assert text in html
