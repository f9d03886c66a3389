"""Baselines and Prometheus's text format, on synthetic results."""

import os
import shutil
import subprocess
from dataclasses import replace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from netpick.commands.bench import baseline, prometheus, runner
from netpick.errors import UsageError
from netpick.model import codec
from netpick.model.reports import BenchResult, DegradedPath
from netpick.output import saving
from tests.support.helpers import run_cli
from tests.support.reports import SAVED_DIRECTORY, make_links

EARLIER = BenchResult(("a", "b", "c"), make_links(3, loss=0.0))


def make_result(get_gbit=lambda src, dst: 9.4, nodes=EARLIER.nodes, **fields):
    return BenchResult(nodes, make_links(len(nodes), get_gbit, **fields))


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (make_result(lambda src, dst: 8), None),
        (make_result(lambda src, dst: 20), None),
        (make_result(lambda src, dst: 4.7), ("bench-regression", "abc")),
        (make_result(lambda src, dst: 4.7, cpu_limited=True), None),
        (make_result(loss=0.02), ("bench-regression", "abc")),
        (make_result(lambda src, dst: 0 if dst == 1 else 9.4), ("bench-regression", "b")),
        (
            make_result(lambda src, dst: 4 if src == 0 else 9.4, ("me@C.example", "a", "b")),
            ("bench-regression", "me@C.example"),
        ),
        (make_result(lambda src, dst: 4 if 2 in (src, dst) else 9.4, ("a", "b", "new")), None),
        (make_result(network="eth1"), ("bench-regression", "")),
        (replace(make_result(network="eth1"), interfaces=("eth1",)), ("bench-baseline-mismatch", "")),
        (make_result(nodes=("x", "y")), ("bench-baseline-mismatch", "")),
        (replace(EARLIER, streams=4), ("bench-baseline-mismatch", "")),
    ],
)
def test_a_result_is_compared_by_host_name(result, expected):
    regression = baseline.apply_baseline(result, EARLIER).regression
    assert (regression and (regression.code, "".join(regression.nodes))) == expected


def test_a_pair_that_the_baseline_did_not_sample_is_compared_with_the_other_links_of_its_ends():
    earlier = replace(EARLIER, links=tuple(link for link in EARLIER.links if (link.src, link.dst) != (0, 1)))
    result = baseline.apply_baseline(make_result(lambda src, dst: 4.7 if (src, dst) == (0, 1) else 9.4), earlier)
    assert result.regression.lines[0] == "a -> b on eth0: 4.7 Gbit/s, was 9.4 Gbit/s (-50%)."


def test_explain_compares_two_files(tmp_path):
    old_path, new_path = tmp_path / "old.json", tmp_path / "new.json"
    old_path.write_bytes(codec.encode(EARLIER))
    new_path.write_bytes(codec.encode(make_result(lambda src, dst: 4.7)))
    code, _, err = run_cli("explain", old_path, new_path)
    assert code == 1 and "6 of 6 links regressed since the baseline." in err
    assert run_cli("explain", new_path, old_path).code == 0
    code, _, err = run_cli("explain", SAVED_DIRECTORY / "survey-1-sound.json", new_path)
    assert code == 2 and "is a survey, not a bench result" in err


@pytest.mark.parametrize("path", sorted(SAVED_DIRECTORY.glob("bench-*.json")), ids=lambda path: path.stem)
def test_a_released_file_is_a_valid_baseline_for_itself(path):
    assert run_cli("explain", path, path).code == 0


def test_metrics_are_in_base_units_and_replace_the_file_behind_a_symlink(tmp_path):
    target, symlink = tmp_path / "netpick.prom", tmp_path / "link"
    target.write_text("old")
    symlink.symlink_to(target)
    with target.open() as open_file:
        prometheus.write_metrics(str(symlink), make_result(lambda src, dst: 8, ('a"\\', "b"), rtt_median_ms=0.25))
        assert open_file.read() == "old"
    families = {family.name: family.samples for family in text_string_to_metric_families(target.read_text())}
    sample = families["netpick_link_throughput_bytes_per_second"][0]
    assert (sample.labels, sample.value) == ({"src": 'a"\\', "dst": "b", "network": "eth0"}, 1e9)
    assert families["netpick_link_rtt_median_seconds"][0].value == 0.00025
    assert sorted(os.listdir(tmp_path)) == ["link", "netpick.prom"]


def test_a_file_that_is_not_regular_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UsageError, match="cannot be replaced atomically"):
        prometheus.check_writable(str(tmp_path / "pipe"))


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is missing: sudo apt-get install prometheus")
@pytest.mark.parametrize(
    "result",
    [
        BenchResult(()),
        saving.load_file(str(SAVED_DIRECTORY / "bench-1-rdma.json")),
        make_result(
            nodes=('a"\n', "b\udcff"),
            loss=0.01,
            retransmits=3,
            rtt_p99_ms=1,
            baseline_gbit_per_s=9,
            degraded_path=DegradedPath(40000, 1, 1, 9),
        ),
    ],
    ids=["empty", "rdma", "faults"],
)
def test_promtool_accepts_the_metrics(tmp_path, result):
    path = tmp_path / "netpick.prom"
    prometheus.write_metrics(str(path), runner.add_metadata(result))
    check = subprocess.run(["promtool", "check", "metrics"], input=path.read_bytes(), capture_output=True, check=False)
    assert (check.returncode, check.stderr) == (0, b"")
