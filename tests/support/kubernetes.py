"""A real Kubernetes API server and Job controller on one host of an emulated cluster. No kubelet runs."""

import json
import os
import socket
import subprocess
import time
from pathlib import Path

from tests.support.topology import STATE_DIRECTORY

BIN_DIRECTORY = Path(__file__).parents[2] / ".cache/kubernetes/bin"
_DIRECTORY = STATE_DIRECTORY / "kubernetes"
_KUBECONFIG = {
    "apiVersion": "v1",
    "kind": "Config",
    "clusters": [{"name": "test", "cluster": {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": True}}],
    "users": [{"name": "test", "user": {"token": "test"}}],
    "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    "current-context": "test",
}


def start_control_plane(address):
    """Start the servers on this host, which has `address`, and put `kubectl` on PATH. They end with the cluster."""
    _DIRECTORY.mkdir()
    (_DIRECTORY / "config").write_text(json.dumps(_KUBECONFIG))
    (_DIRECTORY / "tokens").write_text("test,admin,1,system:masters\n")
    os.environ.update(KUBECONFIG=str(_DIRECTORY / "config"), KUBECACHEDIR=str(_DIRECTORY / "cache"))
    os.environ["PATH"] += f":{BIN_DIRECTORY}"
    _start_program("openssl genrsa -out key 2048").wait()
    _start_program("etcd --log-level error")
    _start_program(
        f"kube-apiserver --etcd-servers http://127.0.0.1:2379 --bind-address 127.0.0.1 --advertise-address {address} "
        "--cert-dir . --token-auth-file tokens --service-cluster-ip-range 10.43.0.0/24 "
        "--service-account-issuer test --service-account-key-file key --service-account-signing-key-file key"
    )
    _wait_until(lambda: _run_kubectl("get", "namespace", "default").returncode == 0)
    _start_program(
        "kube-controller-manager --kubeconfig config --controllers job,serviceaccount --leader-elect=false "
        "--secure-port 0"
    )
    _wait_until(lambda: _run_kubectl("get", "serviceaccount", "default").returncode == 0)


def apply_manifests(path):
    process = _run_kubectl("apply", "--validate=strict", "-f", path)
    assert process.returncode == 0, process.stderr


def list_objects(kind, selector=""):
    """Return the objects of `kind` that match the label `selector`, sorted by name."""
    return json.loads(_run_kubectl("get", kind, "--selector", selector, "-o", "json").stdout)["items"]


def wait_for_pods(selector, pod_count):
    """Return the `pod_count` pods that match the label `selector`, once they all exist."""
    _wait_until(lambda: len(list_objects("pods", selector)) == pod_count)
    return list_objects("pods", selector)


def enter_pod(pod, pods_by_address):
    """Give this host `pod`'s host name and environment, and resolve the names in `pods_by_address`, as a kubelet would."""
    socket.sethostname(pod["spec"]["hostname"])
    lines = ["127.0.0.1 localhost"]
    for address, peer in pods_by_address.items():
        hostname, subdomain = peer["spec"]["hostname"], peer["spec"]["subdomain"]
        lines.append(f"{address} {hostname}.{subdomain}.{peer['metadata']['namespace']}.svc.cluster.local {hostname}")
    Path("/etc/hosts").write_text("\n".join(lines) + "\n")  # `enter_host` has mounted this host's own file there

    os.environ["KUBERNETES_SERVICE_HOST"] = "10.43.0.1"
    for variable in pod["spec"]["containers"][0]["env"]:
        if "value" in variable:
            os.environ[variable["name"]] = variable["value"]
        else:  # a path such as metadata.labels['KEY']
            section, key, _ = variable["valueFrom"]["fieldRef"]["fieldPath"].removeprefix("metadata.").split("'")
            os.environ[variable["name"]] = pod["metadata"][section.removesuffix("[")][key]


def _start_program(command):
    program, *arguments = command.split()
    return subprocess.Popen([BIN_DIRECTORY / program, *arguments], cwd=_DIRECTORY)


def _run_kubectl(*arguments):
    return subprocess.run([BIN_DIRECTORY / "kubectl", *arguments], capture_output=True, text=True, check=False)


def _wait_until(predicate):
    """Poll `predicate`. The cluster's timeout bounds the wait."""
    while not predicate():
        time.sleep(0.3)
