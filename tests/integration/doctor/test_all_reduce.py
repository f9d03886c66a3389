"""The real all-reduce that `doctor` runs in a worker process."""

import json
import os
import subprocess

import psutil
import torch.distributed as dist

from tests.support import Cluster
from tests.support.helpers import SLOW_NETWORK, UNSHAPED_NETWORK, run_cli
from tests.support.reports import run_doctor, run_on_each_host


def test_a_backend_failure_on_a_healthy_network_is_reported(run_cluster):
    env = {"GLOO_DEVICE_TRANSPORT": "NONSENSE"}
    output = run_doctor(run_cluster, Cluster(2, [SLOW_NETWORK]), env=env, with_all_reduce=True)[0]
    assert output.code == 1
    assert "a real Gloo all-reduce failed. [collective-failed]\n  node0 and node1: " in output.out
    assert "The probes passed, but a real Gloo all-reduce failed." in output.out


def test_the_all_reduce_does_not_write_to_the_store_of_a_running_job(run_cluster):
    def job(rank):
        store = dist.TCPStore("node0", 29500, is_master=True, wait_for_workers=False) if rank.host == 0 else None
        initial_key_count = store and store.num_keys()
        rank.barrier("store started")
        report = json.loads(rank.run_shell("netpick doctor --json --master node0 --nnodes 2").stdout)
        assert (store and store.num_keys()) == initial_key_count
        return report

    leader_report, participant_report = run_on_each_host(run_cluster, Cluster(2, [SLOW_NETWORK]), job)
    for report in (leader_report, participant_report):
        assert report["all_reduce"] == "passed"
        assert report["all_reduce_timing"]["with_netpick"] is None
        assert "a job is running" in report["all_reduce_timing"]["skip_reason"]


def test_the_worker_does_not_import_modules_from_the_working_directory(run_cluster, tmp_path):
    (tmp_path / "random.py").write_text("raise SystemExit('imported from the working directory')")

    def job(rank):
        os.chdir(tmp_path)
        return run_cli("doctor", "--json")

    (output,) = run_on_each_host(run_cluster, Cluster(1, [UNSHAPED_NETWORK]), job)
    assert json.loads(output.out)["all_reduce"] == "passed"


def test_the_worker_exits_when_doctor_is_killed(run_cluster, tmp_path):
    # The worker imports this stub in place of torch, signals that through the pipe, and then hangs.
    pipe_path = tmp_path / "importing"
    os.mkfifo(pipe_path)
    (tmp_path / "torch.py").write_text(f"import time; open({str(pipe_path)!r}, 'w').close(); time.sleep(600)")

    def job(rank):
        python_path = os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])
        doctor = subprocess.Popen(["netpick", "doctor"], env={**os.environ, "PYTHONPATH": python_path})
        pipe_path.read_bytes()
        (worker,) = psutil.Process(doctor.pid).children()
        doctor.kill()
        _, running_processes = psutil.wait_procs([worker], timeout=10)
        return len(running_processes)

    assert run_on_each_host(run_cluster, Cluster(1, [UNSHAPED_NETWORK]), job) == [0]
