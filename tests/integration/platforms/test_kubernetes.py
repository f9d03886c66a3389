"""netpick in pods: the examples on a real API server and Job controller, and the advice that a pod gets."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.support import Cluster, kubernetes
from tests.support.commands import capture_exec, run_on_hosts
from tests.support.helpers import ALLOW_ONLY_MASTER_PORT, TWO_HOST_CLUSTER, UNSHAPED_NETWORK, run_cli
from tests.support.topology import STATE_DIRECTORY

EXAMPLES_DIRECTORY = Path(__file__).parents[3] / "examples/kubernetes"
POD_ADDRESSES = ("10.0.0.1", "10.0.0.2")
LEADER_WORKER_SET = {
    "KUBERNETES_SERVICE_HOST": "10.43.0.1",
    "LWS_LEADER_ADDRESS": "node0",
    "LWS_GROUP_SIZE": 2,
    "LWS_WORKER_INDEX": "{i}",
}
requires_kubernetes = pytest.mark.skipif(
    not (kubernetes.BIN_DIRECTORY / "kube-apiserver").exists(), reason="run tests/support/get-kubernetes.sh"
)


def create_example_pods(rank):
    """Apply the examples on host 0, and return the pods that each of their Services selects, by its name."""
    path = STATE_DIRECTORY / "pods.json"
    if rank.host == 0:
        kubernetes.start_control_plane(POD_ADDRESSES[0])
        kubernetes.apply_manifests(EXAMPLES_DIRECTORY)
        pods_by_service = {}
        for service in kubernetes.list_objects("services", "!component"):  # all but the API server's own
            name, spec = service["metadata"]["name"], service["spec"]
            selector = ",".join(f"{key}={value}" for key, value in spec["selector"].items())
            pods_by_service[name] = kubernetes.wait_for_pods(selector, pod_count=2)
            assert (spec["clusterIP"], spec["publishNotReadyAddresses"]) == ("None", True)
            assert {pod["spec"]["subdomain"] for pod in pods_by_service[name]} == {name}
        path.write_text(json.dumps(pods_by_service))
    rank.barrier("created")
    return json.loads(path.read_text())


def enter_pod(rank, pods):
    kubernetes.enter_pod(pods[rank.host], dict(zip(POD_ADDRESSES, pods, strict=True)))


def run_pod(rank, pods):
    """Run the command of this host's item of `pods`, and return the CompletedProcess."""
    enter_pod(rank, pods)
    return rank.run_shell(shlex.join(pods[rank.host]["spec"]["containers"][0]["command"]), cwd=EXAMPLES_DIRECTORY)


@requires_kubernetes
def test_example_jobs_run(run_cluster):
    def job(rank):
        pods_by_service = create_example_pods(rank)
        return [run_pod(rank, pods_by_service[name]) for name in ("preflight", "training")]

    results = run_on_hosts(run_cluster, Cluster(2, [UNSHAPED_NETWORK]), job, timeout_s=180)
    for host, (preflight, training) in enumerate(results):
        assert (preflight.returncode, training.returncode) == (0, 0), preflight.stderr + training.stderr
        assert f"rank {host}: all-reduce over 2 ranks" in training.stdout
    assert "preflight-1" in results[0][0].stdout
    assert "2 nodes on eth0" in results[0][1].stderr


@requires_kubernetes
def test_printed_network_policy_applies_and_selects_the_jobs_pods(run_cluster):
    def job(rank):
        enter_pod(rank, create_example_pods(rank)["training"])
        stderr = run_cli("env", "--nnodes", "2", "--timeout", "5").err
        if rank.host:
            return stderr, None
        command = re.search(r"echo '.*?kubectl apply -f -", stderr, re.DOTALL)
        assert command, stderr
        subprocess.run(command[0], shell=True, check=True)
        (policy,) = kubernetes.list_objects("networkpolicies")
        (expression,) = policy["spec"]["podSelector"]["matchExpressions"]
        pods = kubernetes.list_objects("pods", f"{expression['key']} in ({','.join(expression['values'])})")
        return stderr, (policy["spec"], [pod["spec"]["hostname"] for pod in pods])

    cluster = Cluster(2, [UNSHAPED_NETWORK], setup={"all": ALLOW_ONLY_MASTER_PORT})
    (_, (spec, hostnames)), (worker_stderr, _) = run_on_hosts(run_cluster, cluster, job, timeout_s=180)
    assert hostnames == ["training-0", "training-1"]
    ports = [{"protocol": "TCP", "port": 29500}, {"protocol": "TCP", "port": 32768, "endPort": 60999}]
    assert spec["ingress"] == [{"from": [{"podSelector": spec["podSelector"]}], "ports": ports}]
    assert spec["policyTypes"] == ["Ingress"]
    assert "kind: NetworkPolicy" in worker_stderr
    assert "ufw" not in worker_stderr


def test_leader_worker_set_adds_a_launch_only_to_torchrun(run_cluster):
    def job(rank):
        _, variables, _ = capture_exec("--", "python", "serve.py")
        rank.barrier("served")
        return variables, capture_exec("--", "torchrun", "train.py")[0]

    cluster = Cluster(2, [UNSHAPED_NETWORK])
    for host, (variables, argv) in enumerate(run_on_hosts(run_cluster, cluster, job, env=LEADER_WORKER_SET)):
        assert variables["GLOO_SOCKET_IFNAME"].startswith("eth0")
        assert not variables.keys() & {"MASTER_ADDR", "RANK", "NNODES", "PET_NNODES"}
        assert {"--nnodes=2", f"--node_rank={host}"} <= set(argv)


def test_command_that_may_need_no_peer_starts_behind_a_firewall(run_cluster):
    def job(rank):
        return capture_exec("--timeout", "3", "--", "python", "serve.py")

    cluster = Cluster(2, [UNSHAPED_NETWORK], setup={"all": ALLOW_ONLY_MASTER_PORT})
    for argv, variables, stderr in run_on_hosts(run_cluster, cluster, job, env=LEADER_WORKER_SET):
        assert (argv, variables.keys() - {"NETPICK_CHOICE"}) == (["python", "serve.py"], set())
        assert "[network-firewall]" in stderr


def test_unresolved_leader_name_gives_advice_and_the_command_starts(run_cluster):
    def job(rank):
        return capture_exec("--timeout", "2", "--", "python", "serve.py")[2], run_cli("doctor", "--timeout", "1").code

    env = LEADER_WORKER_SET | {"LWS_LEADER_ADDRESS": "node0.infer.team"}
    results = run_on_hosts(run_cluster, TWO_HOST_CLUSTER, job, env=env)
    for stderr, doctor_exit_code in results:
        assert "publishNotReadyAddresses: true" in stderr
        assert doctor_exit_code != 0
    assert re.search(r"This pod is the leader, and has .*10\.0\.0\.1", results[0][0])
