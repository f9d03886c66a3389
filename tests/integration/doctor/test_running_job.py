"""`doctor` beside a real job on Gloo, and on NCCL's real transport."""

import json
import os
import signal
import time

import pytest

from netpick.host.tcp_sockets import list_tcp_sockets
from tests.support import Cluster, NetworkSpec, build_nft_command
from tests.support.helpers import make_cli_job, run_cli
from tests.support.nccl import library
from tests.support.reports import run_on_each_host, skip_all_reduce, unwrap_text
from tests.support.running_job import GLOO, start_job
from tests.support.topology import STATE_DIRECTORY

CLUSTER = Cluster(
    3,
    [
        NetworkSpec("eth0", "10.0.0.{n}/24", 50, nominal_speed_mbit=1000),
        NetworkSpec("eth1", "10.1.0.{n}/24", 200, nominal_speed_mbit=25000),
    ],
    {"all": "ethtool -K eth0 tso off gso off >/dev/null"},  # so that a drop loses one segment
)


@pytest.fixture(params=[GLOO, library.RELEASES[0]], ids=["gloo", "nccl"])
def backend(request):
    if request.param != GLOO and (skip_reason := library.get_skip_reason([request.param])):
        pytest.skip(skip_reason)
    return request.param


def run_passive_doctor(rank, barrier_name, *arguments):
    """Return the exit code and the JSON report of `doctor --passive`, once all ranks have reached `barrier_name`."""
    rank.barrier(barrier_name)
    output = make_cli_job("doctor", "--passive", "--json", *arguments)(rank)
    rank.barrier(f"{barrier_name}-reported")
    return output.code, json.loads(output.out)


def cut_link(rank, receiver, sender_address):
    """Drop what host `receiver` gets from `sender_address`, and wait until some host's TCP has backed off."""
    if rank.host == receiver:
        rank.run_shell(build_nft_command(f"ip saddr {sender_address} drop")).check_returncode()
    while not (STATE_DIRECTORY / "stalled").exists():
        if any(sock.timeout_count >= 3 for sock in list_tcp_sockets()):
            rank.set_event("stalled")
        time.sleep(0.1)


def list_codes(report):
    return [finding["code"] for finding in report["findings"]]


def test_a_healthy_job_a_stopped_rank_and_a_cut_link_are_told_apart(run_cluster, backend, tmp_path):
    survey_path = tmp_path / "survey.json"

    def job(rank):
        with start_job(rank, backend, "eth1") as running_job:
            pid = running_job.process.pid
            healthy = run_passive_doctor(rank, "healthy")
            if rank.host == 0:  # so the job's store, on the master port, does not respond either
                os.kill(pid, signal.SIGSTOP)
            stopped = run_passive_doctor(rank, "stopped")
            os.kill(pid, signal.SIGCONT)
            running_job.wait_for_steps()
            rank.barrier("resumed")
            cut_link(rank, 2, "10.1.0.2")
            return pid, healthy, stopped, run_passive_doctor(rank, "cut", "--save", survey_path)

    stopped_pid, healthy, stopped, cut = run_on_each_host(run_cluster, CLUSTER, job)[0]

    exit_code, report = healthy
    assert (exit_code, report["job"]["state"], report["job"]["interfaces"]) == (0, "active", ["eth1"])
    assert set(list_codes(report)) <= {"job-retransmits"}  # the shapers drop what the job's own bursts overflow
    senders = {entry["node"] for entry in report["observation"]["traffic"] if entry["gbit_per_s"] > 0.001}
    assert senders == {"node0", "node1", "node2"}

    exit_code, report = stopped
    assert (exit_code, report["job"]["state"], report["fault"]) == (0, "blocked", None)
    finding = report["findings"][0]
    assert (finding["code"], finding["nodes"]) == ("job-not-reading", ["node0"])
    assert f"(pid {stopped_pid}) on node0 is stopped" in finding["headline"]

    exit_code, report = cut
    assert (exit_code, report["job"]["state"]) == (1, "stalled")
    assert "job-not-reading" not in list_codes(report)
    fault = report["fault"]
    assert (fault["code"], fault["nodes"], fault["network"]) == ("job-stalled-link", ["node1", "node2"], "eth1")
    assert json.loads(run_cli("explain", survey_path, "--json").out) == report
    text = run_cli("explain", survey_path).out
    assert max(map(len, text.splitlines())) <= 80 and "do not match" not in unwrap_text(text)


@pytest.mark.alone
def test_a_lossy_job_on_the_slow_network_is_reported_but_not_as_stalled(run_cluster, backend):
    def job(rank):
        with start_job(rank, backend, "eth0"):
            if rank.host == 1:  # doctor's rendezvous is not on an ephemeral port
                rule = "tcp sport >= 32768 tcp dport >= 32768 numgen inc mod 40 0 drop"
                rank.run_shell(build_nft_command(rule)).check_returncode()
            return run_passive_doctor(rank, "lossy")

    exit_code, report = run_on_each_host(run_cluster, CLUSTER, job)[0]
    assert (exit_code, report["job"]["state"], report["job"]["interfaces"]) == (0, "active", ["eth0"])
    assert list_codes(report) == ["job-retransmits", "job-slow-network"], json.dumps(report["observation"])
    retransmits, slow_network = report["findings"]
    assert "node1" in retransmits["nodes"]
    assert slow_network["headline"] == "the running job uses eth0, while the faster eth1 is idle."


def test_a_network_in_use_is_not_measured_and_a_cut_one_is_blamed_for_the_hang(run_cluster):
    def job(rank):
        with start_job(rank, GLOO, "eth1"), skip_all_reduce():
            busy = make_cli_job("doctor", "--interfaces", "eth1", "--min-gbit", "0.01")(rank)
            rank.barrier("measured")
            cut_link(rank, 2, "10.1.0.2")
            return busy, make_cli_job("doctor")(rank)

    busy, cut = run_on_each_host(run_cluster, CLUSTER, job)[0]
    text = unwrap_text(busy.out)
    assert busy.code == 1 and "[network-in-use]" in text and "in use, not measured" in text, text
    assert "is slow" not in text and "healthy" not in text
    text = unwrap_text(cut.out)
    assert cut.code == 1 and "on eth1, between node1 and node2. [job-stalled-link]" in text, text
    assert "the job runs on" not in text


def test_a_stall_is_reported_although_the_cut_link_breaks_the_rendezvous(run_cluster):
    def job(rank):
        with start_job(rank, GLOO, "eth0"):
            cut_link(rank, 1, "10.0.0.1")
            return run_passive_doctor(rank, "cut", "--timeout", "1")

    results = run_on_each_host(run_cluster, Cluster(2, CLUSTER.networks[:1]), job)
    assert [(exit_code, report["met"]) for exit_code, report in results] == [(1, False)] * 2
    stalls = [each for _, report in results for each in report["findings"] if each["code"] == "job-stalled-link"]
    assert stalls and all(stall["nodes"] in (["10.0.0.2", "node0"], ["10.0.0.1", "node1"]) for stall in stalls)


def test_passive_sends_nothing_on_the_other_networks_and_finds_no_job_in_its_own_connections(run_cluster):
    drop_tcp = build_nft_command("oifname eth1 meta l4proto tcp counter drop", hook="output")

    def job(rank):
        return run_passive_doctor(rank, "idle"), rank.run_shell("nft list ruleset").stdout

    for (exit_code, report), rules in run_on_each_host(
        run_cluster, Cluster(2, CLUSTER.networks, {"all": drop_tcp}), job
    ):
        assert (exit_code, report["job"]["state"], report["passive"]) == (0, "not found", True)
        assert "counter packets 0 " in rules


def test_a_job_whose_processes_are_hidden_is_found_and_the_missing_right_is_named(run_cluster):
    def job(rank):
        with start_job(rank, GLOO, "eth1"):
            # From a new PID namespace, as from another container of a pod, the job's processes are not visible.
            command = "netpick doctor --passive --master node0 --nnodes 2"
            return rank.run_shell(f"unshare --pid --fork --mount-proc {command}")

    process = run_on_each_host(run_cluster, Cluster(2, CLUSTER.networks), job)[0]
    text = unwrap_text(process.stdout)
    assert process.returncode == 0 and "Its TCP traffic uses eth1" in text, process
    assert "Run doctor as the job's user or as root, and in the job's PID namespace." in text
