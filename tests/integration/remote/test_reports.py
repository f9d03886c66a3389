"""`doctor` and `bench` with --hosts, and the node names in reports."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support import Cluster, build_nft_command
from tests.support.helpers import UNSHAPED_NETWORK, run_cli
from tests.support.ssh import BOTH_HOSTS, TWO_NODES_AND_TERMINAL


def test_reports_are_printed_and_saved_once_at_the_terminal(run_on_terminal, tmp_path):
    def job(rank):
        rank.run_shell(f"mount -t tmpfs tmpfs {tmp_path}").check_returncode()  # not shared with the nodes
        (tmp_path / "home").mkdir()
        os.chdir(tmp_path / "home")
        os.environ["HOME"] = os.getcwd()
        Path("rack").write_bytes(b"\xef\xbb\xbf# the rack\r\nbox0 slots=8\r\n\r\nbox1 slots=8\r\n")
        os.environ["NETPICK_SAVE"] = "~/bench.json"
        bench = run_cli("bench", "--hostfile", "rack", "--json", "--html=~/rack.html", "--min-gbit", "5")
        assert Path("bench.json").read_text() == bench.out
        doctor = run_cli("doctor", *BOTH_HOSTS, "--save", "survey.json", "--interfaces", "eth1")
        return bench, Path("rack.html").read_text(), doctor, run_cli("explain", "survey.json")

    bench, html, doctor, explain = run_on_terminal(TWO_NODES_AND_TERMINAL, job)
    assert len(json.loads(bench.out)["links"]) == 4 and "box1" in html
    assert bench.code == 1 and bench.err.count("[bench-gate]") == 1
    assert doctor.code == 0, doctor.out + doctor.err
    assert "box0 and box1." in doctor.out and doctor.out == explain.out


@pytest.mark.parametrize("command_line", ["run {} -- true", "doctor {}", "bench {} --duration 0.1"])
def test_reports_use_the_names_from_hosts(run_on_terminal, command_line):
    """The hostnames are node0 and node1. A rate that no link reaches makes each command name the nodes."""
    arguments = command_line.format("--hosts root@box0,box1 --min-gbit 5").split()
    result = run_on_terminal(TWO_NODES_AND_TERMINAL, lambda rank: run_cli(*arguments))
    report = re.sub(r"^(root@box0|box1): ", "", result.out + result.err, flags=re.MULTILINE)
    assert "box0" in report and "box1" in report and not re.search(r"node\d", report), report
    assert "NETPICK_NODE_NAME" not in report


def test_bench_and_doctor_continue_without_unreachable_hosts(run_on_terminal, tmp_path):
    """box0 refuses the connection, box1 drops all packets, and only box2 and box3 are up."""
    flags = ("--ssh", "ssh -o ConnectTimeout=2", "--json")

    def job(rank):
        rank.run_shell(f"mount -t tmpfs tmpfs {tmp_path}").check_returncode()  # not shared with the nodes
        file_flags = ("--good-hosts", tmp_path / "good", "--save", tmp_path / "saved")
        bench = run_cli("bench", "--hosts", "box[0-2],root@box3", *flags, *file_flags, "--duration", "0.1")
        doctor = run_cli("doctor", "--hosts", "box0,box2,box3", *flags)
        aborted = [run_cli(*line.split(), *flags) for line in ("bench --hosts box0,box2", "doctor --hosts box0")]
        return bench, doctor, aborted, (tmp_path / "good").read_text(), run_cli("explain", tmp_path / "saved")

    cluster = Cluster(5, [UNSHAPED_NETWORK], {1: build_nft_command("drop")})
    bench, doctor, aborted, good_hosts, explain = run_on_terminal(cluster, job, no_sshd=[0, 4])
    assert [line for line in good_hosts.splitlines() if not line.startswith("#")] == ["box2", "root@box3"]
    assert len(json.loads(bench.out)["links"]) == 2 and "ssh could not log in to box0 and box1" in bench.out
    assert bench.err.count("hosts pass") == 1 and "2 of 4 hosts pass. Leave out box0 and box1." in bench.err
    assert "box3" in doctor.out and "box3" in explain.out
    for result in (bench, doctor, *aborted):
        assert result.code == 1 and '"nodes": ["box0"' in json.dumps(json.loads(result.out)), result


def test_usage_error_detected_on_the_nodes_exits_with_2(run_on_terminal, tmp_path):
    (tmp_path / "good").write_text("box0\n")
    arguments = ("bench", *BOTH_HOSTS, "--interfaces", "eht1", "--good-hosts", tmp_path / "good", "--json")
    result = run_on_terminal(TWO_NODES_AND_TERMINAL, lambda rank: run_cli(*arguments))
    assert (result.code, json.loads(result.out)["stopped"]["code"]) == (2, "usage-interfaces")
    assert (tmp_path / "good").read_text() == "box0\n"


@pytest.mark.parametrize("command_line", ["run {} -- echo ran", "doctor {}"])
def test_min_gbit_reaches_the_nodes(run_on_terminal, command_line):
    arguments = command_line.format("--hosts box0,box1 --min-gbit 5").split()
    result = run_on_terminal(TWO_NODES_AND_TERMINAL, lambda rank: run_cli(*arguments))
    assert result.code == 1 and "5 Gbit/s" in result.out + result.err and ": ran" not in result.out


def test_doctor_failure_is_printed_once_with_its_exit_code(run_on_terminal):
    firewall = build_nft_command("iifname lo accept", "ct state established accept", "tcp dport != { 22, 29500 } drop")
    cluster = Cluster(3, [UNSHAPED_NETWORK], {0: firewall, 1: firewall})
    result = run_on_terminal(cluster, lambda rank: run_cli("doctor", *BOTH_HOSTS))
    assert result.code == 1
    assert (result.out + result.err).count("[network-firewall]") == 1, result.out + result.err


def test_interrupted_bench_reports_partial_results(run_on_terminal):
    def job(rank):
        command = ["netpick", "bench", *BOTH_HOSTS, "--json", "--duration", "6"]
        process = subprocess.Popen(command, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        next(line for line in process.stderr if "measured 1 of" in line)
        process.send_signal(signal.SIGINT)
        return process.communicate()[0], process.returncode

    stdout, exit_code = run_on_terminal(TWO_NODES_AND_TERMINAL, job)
    assert exit_code == 130 and 1 <= len(json.loads(stdout)["links"]) < 4
