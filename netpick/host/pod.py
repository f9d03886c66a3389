"""Reads what a Kubernetes pod can know about itself without the API server."""

import socket
from collections.abc import Mapping
from pathlib import Path

from netpick.host.files import read_text_or_empty
from netpick.model.node_parts import PodInfo

HOSTS_FILE = Path("/etc/hosts")
NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_HOST_NETWORK_HEADER = "# Kubernetes-managed hosts file (host network)"


def describe_pod(environ: Mapping[str, str]) -> PodInfo:
    """Return what a NetworkPolicy for this pod needs, or the defaults if none can apply to it."""
    return PodInfo(True, _read_namespace(), _infer_label(environ)) if has_pod_network(environ) else PodInfo()


def is_pod(environ: Mapping[str, str]) -> bool:
    """Return whether `environ` has the variable that the kubelet sets in every container."""
    return bool(environ.get("KUBERNETES_SERVICE_HOST"))


def has_pod_network(environ: Mapping[str, str]) -> bool:
    """Return whether `environ` is that of a pod without `hostNetwork`, to which a NetworkPolicy applies."""
    return is_pod(environ) and not read_text_or_empty(HOSTS_FILE).startswith(_HOST_NETWORK_HEADER)


def get_short_hostname() -> str:
    return socket.gethostname().partition(".")[0]


def read_domain() -> str:
    """Return "SUBDOMAIN.NAMESPACE.svc.CLUSTER_DOMAIN", or "" if the pod's spec has no `subdomain`.

    The kubelet writes the pod's fully qualified name to /etc/hosts, so no DNS query is needed.
    """
    prefix = f"{get_short_hostname()}."
    names = (name for line in read_text_or_empty(HOSTS_FILE).splitlines() for name in line.partition("#")[0].split())
    return next((name.removeprefix(prefix) for name in names if name.startswith(prefix)), "")


def _read_namespace() -> str:
    """Return the pod's namespace, or "" if it has neither a service account token nor a `subdomain`."""
    subdomain_and_namespace, separator, _ = read_domain().partition(".svc.")
    return read_text_or_empty(NAMESPACE_FILE) or (subdomain_and_namespace.partition(".")[2] if separator else "")


def get_indexed_job_name(environ: Mapping[str, str]) -> str:
    """Return the name of the pod's Indexed Job, whose host names are NAME-INDEX, or "" if `environ` shows none."""
    name, _, index = get_short_hostname().rpartition("-")
    return name if index == environ.get("JOB_COMPLETION_INDEX", "").strip() else ""


def _infer_label(environ: Mapping[str, str]) -> str:
    """Return KEY=VALUE of a label that the controller named by `environ` sets on this pod, or ""."""
    if job_name := get_indexed_job_name(environ):
        return f"batch.kubernetes.io/job-name={job_name}"
    if any(name.startswith("VC_") and name.endswith("_HOSTS") for name in environ) and (domain := read_domain()):
        return f"volcano.sh/job-name={domain.partition('.')[0]}"  # the svc plugin's subdomain is the job's name
    if "LWS_GROUP_SIZE" in environ:  # its pods belong to StatefulSets
        return f"statefulset.kubernetes.io/pod-name={get_short_hostname()}"
    return ""
