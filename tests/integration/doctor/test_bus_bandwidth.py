"""The timing of `doctor`'s all-reduce, with and without netpick's settings."""

import json
import os
import sys

import pytest

from netpick.commands.doctor import collective
from tests.support import Cluster, NetworkSpec
from tests.support.helpers import UNSHAPED_NETWORK, make_cli_job, run_cli
from tests.support.reports import run_doctor, run_on_each_host, run_single_node_doctor, unwrap_text

NETWORKS = [NetworkSpec("eth0", "10.0.0.{n}/24", 40), NetworkSpec("eth1", "10.1.0.{n}/24", 200)]


@pytest.mark.alone
def test_both_runs_match_their_links_and_the_survey_keeps_them(run_cluster, tmp_path):
    survey_path = str(tmp_path / "survey.json")
    arguments = ("--json", "--min-busbw", "0.05", "--save", survey_path)
    outputs = run_doctor(run_cluster, Cluster(2, NETWORKS), *arguments, with_all_reduce=True)
    assert [output.code for output in outputs] == [1, 1]
    report = json.loads(outputs[0].out)
    timing = report["all_reduce_timing"]
    assert timing["with_netpick"]["large"]["busbw_gb_per_s"] == pytest.approx(0.025, rel=0.4)
    assert timing["without_netpick"]["large"]["busbw_gb_per_s"] == pytest.approx(0.005, rel=0.4)
    assert (report["all_reduce"], report["fault"]["code"]) == ("passed", "collective-too-slow")
    text = unwrap_text(run_cli("explain", survey_path).out)
    assert "times the bus bandwidth of the job's own" in text
    assert "below --min-busbw 0.05." in text


def test_own_settings_that_hang_are_reported_and_do_not_fail_doctor(run_cluster):
    # The host names resolve to eth0, where only the master port is open.
    firewall = (
        "nft 'add table inet filter; add chain inet filter input { type filter hook input priority 0; }; "
        "add rule inet filter input iifname eth0 tcp flags == syn tcp dport != 29500 drop'"
    )
    cluster = Cluster(2, NETWORKS, {"all": firewall})
    output = run_on_each_host(run_cluster, cluster, make_cli_job("doctor", "--min-busbw", "0.001"), timeout_s=180)[0]
    assert output.code == 0
    assert "With the job's own settings it timed out, so without netpick the job would hang" in unwrap_text(output.out)


def test_the_threshold_fails_if_the_all_reduce_cannot_run(run_cluster):
    cluster = Cluster(1, [UNSHAPED_NETWORK])
    output = run_single_node_doctor(run_cluster, cluster, "--min-busbw", "1")
    assert output.code == 1
    assert "--min-busbw 1 was not checked: it needs a second node." in unwrap_text(output.out)


def test_a_node_that_cannot_import_torch_leaves_the_all_reduce_unchecked(run_cluster, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('no torch here')")

    def job(rank):
        if rank.host == 1:
            os.environ["PYTHONPATH"] = os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])
        return make_cli_job("doctor", "--json")(rank)

    output = run_on_each_host(run_cluster, Cluster(2, [UNSHAPED_NETWORK]), job)[0]
    report = json.loads(output.out)
    assert (output.code, report["all_reduce"]) == (0, "not run")
    assert "A real all-reduce: torch cannot be imported on node1 (ImportError: no torch here)." in report["not_checked"]


@pytest.mark.parametrize("arguments", [("0",), ("3GB/s",), ("",), ("1", "--passive")])
def test_an_invalid_threshold_is_a_usage_error(arguments):
    output = run_cli("doctor", "--min-busbw", *arguments)
    assert output.code == 2
    assert "--min-busbw" in output.err


@pytest.mark.skipif(sys.platform == "win32", reason="the stub is a shell script")
@pytest.mark.parametrize(
    ("visible_devices", "expected"), [("", False), ("1,0", True), ("0,1", False), ("2", False)], ids=repr
)
def test_only_a_process_on_the_workers_gpu_counts(tmp_path, visible_devices, expected):
    stub_path = tmp_path / "nvidia-smi"
    stub_path.write_text('#!/bin/sh\ncase "$1" in --id=1) echo 4242;; --id=2) echo No devices; exit 6;; esac\n')
    stub_path.chmod(0o755)
    assert collective.is_gpu_in_use({"PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": visible_devices}) is expected
