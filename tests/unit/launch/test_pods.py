"""`detect_launch` in Kubernetes pods, and under LSF and Flux."""

import socket

import pytest

from netpick import launch, options
from netpick.host import pod
from netpick.launch.command import parse_command
from netpick.launch.spec import Certainty
from netpick.model.node_parts import PodInfo

LEADER_WORKER_SET = {"LWS_LEADER_ADDRESS": "job.infer.team", "LWS_GROUP_SIZE": "2", "LWS_WORKER_INDEX": "1"}
VOLCANO = {"VC_WORKER_HOSTS": "job-0.job,job-1.job,job-2.job", "VC_WORKER_NUM": "3", "VC_TASK_INDEX": "1"}
INDEXED_JOB = {"JOB_COMPLETION_INDEX": "1"}
FIRST_POD = "job-0.pods.team.svc.cluster.local"
FLUX = {"FLUX_JOB_SIZE": "4", "FLUX_TASK_RANK": "3", "FLUX_TASK_LOCAL_ID": "1", "PMI_RANK": "3", "PMI_SIZE": "4"}


@pytest.fixture(autouse=True)
def hosts_file(monkeypatch, tmp_path):
    """Make this process pod job-1 of the subdomain `pods`, and return the path of its /etc/hosts."""
    path = tmp_path / "hosts"
    path.write_text("# Kubernetes-managed hosts file.\n10.0.0.2\tjob-1.pods.team.svc.cluster.local\tjob-1\n")
    monkeypatch.setattr(pod, "HOSTS_FILE", path)
    monkeypatch.setattr(pod, "NAMESPACE_FILE", tmp_path / "namespace")
    monkeypatch.setattr(socket, "gethostname", lambda: "job-1")
    return path


def detect_command_launch(environ, command="", **keywords):
    torchrun = parse_command(command.split(), environ).torchrun
    return launch.detect_launch(environ, options.parse_options(environ, **keywords), torchrun)


@pytest.mark.parametrize(
    ("environ", "command", "keywords", "expected"),
    [
        (LEADER_WORKER_SET, "", {}, (2, 1, "job.infer.team")),
        (LEADER_WORKER_SET, "torchrun train.py", {}, (2, 1, "job.infer.team")),
        (LEADER_WORKER_SET, "torchrun --nnodes 2 --node-rank 1 train.py", {}, (2, 1, "job.infer.team")),
        ({**LEADER_WORKER_SET, "LWS_WORKER_INDEX": ""}, "", {}, (2, 1, "job.infer.team")),
        ({**LEADER_WORKER_SET, "MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "1234"}, "", {}, (2, 1, "10.0.0.1")),
        (VOLCANO, "", {}, (3, 1, "job-0.job")),
        ({**VOLCANO, "VC_MASTER_HOSTS": "head.job"}, "", {}, (4, 2, "head.job")),
        ({**VOLCANO, "VC_PS_HOSTS": "ps.job"}, "", {}, (3, 1, "job-0.job")),
        ({"VC_WORKER_HOSTS": "a.job,b.job", "VC_TASK_INDEX": "1"}, "", {}, (2, 1, "a.job")),
        (INDEXED_JOB, "", {"nnodes": 4}, (4, 1, FIRST_POD)),
        (INDEXED_JOB, "torchrun --nnodes 4 train.py", {}, (4, 1, FIRST_POD)),
        ({**INDEXED_JOB, "NNODES": "4"}, "", {}, (4, 1, FIRST_POD)),
    ],
)
def test_pod_variables_give_an_inferred_launch(environ, command, keywords, expected):
    detected = detect_command_launch(environ, command, **keywords)
    assert (detected.ranks.size, detected.ranks.rank, *detected.endpoint.hosts) == expected
    assert detected.ranks.per_node
    assert detected.certainty is Certainty.INFERRED


@pytest.mark.parametrize(
    ("pod_environ", "environ", "command", "keywords"),
    [
        (INDEXED_JOB, {}, "torchrun train.py", {}),
        (INDEXED_JOB, {"MASTER_ADDR": "job-0.pods"}, "python train.py", {}),
        (INDEXED_JOB, {}, "torchrun --nnodes 2 --node-rank 0 train.py", {}),
        (INDEXED_JOB, {}, "torchrun --nnodes 2 --master-addr head --node-rank 1 train.py", {}),
        (LEADER_WORKER_SET, {}, "torchrun --standalone train.py", {}),
        (LEADER_WORKER_SET, {}, "torchrun --nnodes 1:2 train.py", {}),
        (LEADER_WORKER_SET, {}, "", {"nnodes": 1}),
        (LEADER_WORKER_SET, {}, "", {"nnodes": 4, "master": "head"}),
        (LEADER_WORKER_SET, {"MASTER_ADDR": "localhost"}, "", {}),
        (LEADER_WORKER_SET, {"RANK": "9", "WORLD_SIZE": "16", "MASTER_ADDR": "head", "MASTER_PORT": "1"}, "", {}),
        ({**LEADER_WORKER_SET, "LWS_GROUP_SIZE": "$(SIZE)"}, {}, "", {}),
        ({**LEADER_WORKER_SET, "LWS_WORKER_INDEX": "2"}, {}, "", {}),
        ({"VC_A_HOSTS": "a.job,b.job", "VC_B_HOSTS": "c.job", "VC_TASK_INDEX": "0"}, {}, "", {}),
        ({"VC_WORKER_HOSTS": "", "VC_TASK_INDEX": "0"}, {}, "", {}),
    ],
)
def test_pod_variables_change_nothing(pod_environ, environ, command, keywords):
    expected = detect_command_launch(environ, command, **keywords)
    assert detect_command_launch(pod_environ | environ, command, **keywords) == expected


def test_configure_does_not_take_a_size_from_the_pod():
    assert launch.detect_launch(LEADER_WORKER_SET, options.parse_options({})) == launch.UnknownLaunch("")


def test_pod_describes_itself(hosts_file):
    environ = {**INDEXED_JOB, "KUBERNETES_SERVICE_HOST": "10.43.0.1"}
    assert pod.describe_pod(environ) == PodInfo(True, "team", "batch.kubernetes.io/job-name=job")
    hosts_file.write_text("# Kubernetes-managed hosts file (host network).\n127.0.0.1 localhost\n")
    assert pod.describe_pod(environ) == PodInfo()


@pytest.mark.parametrize(("environ", "expected"), [({}, "first"), ({"JSM_NAMESPACE_RANK": "1"}, "second")])
def test_lsf_gives_the_master(environ, expected):
    environ = {**environ, "LSB_MCPU_HOSTS": "first 1 second 8 third 8 ", "PMI_RANK": "1", "PMI_SIZE": "2"}
    assert detect_command_launch(environ).endpoint.hosts == (expected,)


def test_flux_gives_the_ranks_and_is_asked_for_the_master(tmp_path, monkeypatch):
    mock_flux = tmp_path / "flux"
    mock_flux.write_text('#!/bin/sh\n[ "$*" = "hostlist --nth=0 fKnown" ] && echo node7\n')
    mock_flux.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    detected = detect_command_launch({**FLUX, "FLUX_JOB_ID": "fKnown"})
    assert (detected.ranks.size, detected.ranks.rank, detected.ranks.local_rank) == (4, 3, 1)
    assert detected.endpoint.hosts == ("node7",)
    unknown = detect_command_launch({**FLUX, "FLUX_JOB_ID": "fUnknown"})
    assert unknown.reason == "Flux started 4 processes, but MASTER_ADDR is not set"
