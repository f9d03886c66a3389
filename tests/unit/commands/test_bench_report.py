"""The findings and heat maps of bench, on synthetic results."""

import pytest

from netpick.commands.bench import findings, heatmap, html_report
from netpick.model import Diagnosis
from netpick.model.reports import BenchResult, LinkResult
from tests.support.reports import make_links, render_bench_report


@pytest.mark.parametrize(
    ("links", "nominal_mbit", "expected_headlines"),
    [
        (make_links(4), 10000, []),
        ([], 10000, []),
        (make_links(3, lambda src, dst: 1 if 2 in (src, dst) else 9.4), 0, ["c is slow on eth0."]),
        (make_links(4, lambda src, dst: 1 if dst == 2 else 9.4), 0, ["c is slow on eth0."]),
        (make_links(4, lambda src, dst: 1 if {src, dst} == {0, 1} else 9.4), 0, ["slow links on eth0."]),
        (make_links(2, lambda src, dst: 1 if src else 9.4), 0, ["links on eth0 are slow in one direction."]),
        (make_links(2, lambda src, dst: 10 if src else 30, cpu_limited=True), 100000, []),
    ],
)
def test_slow_links_are_attributed_to_a_node_a_pair_or_a_direction(links, nominal_mbit, expected_headlines):
    diagnoses = findings.diagnose_network("abcd", "eth0", links, dict.fromkeys(range(4), nominal_mbit))
    assert [diagnosis.headline for diagnosis in diagnoses] == expected_headlines


def test_an_interface_far_below_its_link_speed_is_reported_unless_its_peer_is_slower():
    (diagnosis,) = findings.diagnose_network("ab", "eth0", make_links(2), {0: 100000, 1: 100000})
    assert "[bench-below-nominal]\n  a: 9.4 Gbit/s, with a link speed of 100 Gbit/s." in diagnosis.format_text()
    assert findings.diagnose_network("ab", "eth0", make_links(2), {0: 100000, 1: 10000}) == []


@pytest.mark.parametrize(("node_count", "expected_row_count", "slow_label"), [(64, 64, "-041"), (200, 50, "-040+")])
def test_a_large_heatmap_fits_80_columns_and_is_readable_without_colour(node_count, expected_row_count, slow_label):
    node_names = tuple(f"gpu-node-{rank:03}.cluster.example" for rank in range(node_count))
    links = make_links(node_count, lambda src, dst: 1 if src == 41 else 9.4)
    text = render_bench_report(BenchResult(node_names, links))
    rows = [line for line in text.partition("Rows send")[0].splitlines() if "...." in line or "####" in line]
    assert max(map(len, text.splitlines())) <= 80
    assert len(rows) == expected_row_count
    (slow_row,) = [row for row in rows if "#" in row]
    assert slow_label in slow_row


def test_a_row_label_drops_the_domain_but_keeps_a_whole_ipv4_address():
    result = BenchResult(("box0.cluster.example", "10.0.0.2"), make_links(2))
    (network_map,) = heatmap.build_heatmaps(result, max_columns=64)
    assert network_map.format_row_labels(24) == ["box0", "10.0.0.2"]


def test_names_are_escaped_in_the_terminal_and_in_html():
    name = '<script>[red]\x1b[2J"'
    links = tuple(LinkResult(src, 1 - src, name, 0, name, broken=name) for src in (0, 1))
    result = BenchResult((name, "b"), links, findings=(Diagnosis(name, name, (name,)),), notes=(name,))
    text = render_bench_report(result)
    assert "\x1b" not in text and "<script>[red]\\x1b[2J" in text
    html = html_report.render_html(result)
    assert "<script" not in html and "&lt;script&gt;" in html and "\x1b" not in html
    assert "http" not in html.replace("http-equiv", "")


@pytest.mark.parametrize(("node_count", "rack_count"), [(6, 2), (16, 4)])
def test_a_slow_uplink_gives_groups_in_the_finding_and_blocks_in_the_heatmap(node_count, rack_count):
    links = make_links(node_count, lambda src, dst: 9.4 if src % rack_count == dst % rack_count else 2)
    node_names = tuple(f"n{rank}" for rank in range(node_count))
    rack_size = node_count // rack_count
    (diagnosis,) = findings.diagnose_network(node_names, "eth0", links, {})
    assert (diagnosis.code, diagnosis.nodes[:rack_size]) == ("network-slow-uplink", node_names[::rack_count])

    text = render_bench_report(BenchResult(node_names, links), width=200)
    rows = [line.split() for line in text.splitlines() if "#" in line][:node_count]
    expected_labels = [[name, "ABCD"[int(name[1:]) % rack_count]] for name in diagnosis.nodes]
    assert [row[1:3] for row in rows] == expected_labels
    assert rows[0][3:] == ["9.40"] * (rack_size - 1) + ["2.00#"] * (node_count - rack_size)
