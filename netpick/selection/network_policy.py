"""Formats the NetworkPolicy that lets a job's pods connect to each other, as lines of a diagnosis."""

import re
import zlib
from collections.abc import Sequence

from netpick.model import Node

# The values come from peers and are printed inside a shell command, so only Kubernetes' own characters may pass.
_LABEL = re.compile(r"([a-z0-9./-]+)=([A-Za-z0-9._-]{1,63})")
_NAMESPACE = re.compile(r"[a-z0-9-]{1,63}")


def format_network_policy_fix(nodes: Sequence[Node], master_port: int) -> list[str]:
    """Return the command that opens `master_port` and the ephemeral ports of the pods `nodes` to each other.

    The policy has no egress rule: on pods without an egress policy, one would block all else, including DNS.
    """
    ports = [port for node in nodes for port in node.tcp.ephemeral_ports]
    selector = _format_pod_selector(nodes)
    namespaces = {node.pod.pod_namespace for node in nodes}
    namespace = namespaces.pop() if len(namespaces) == 1 else ""
    metadata = f"name: netpick-{zlib.crc32(selector.encode()):08x}"  # another job's policy must not replace it
    if _NAMESPACE.fullmatch(namespace):
        metadata += f', namespace: "{namespace}"'
    command = [
        "echo '",
        "apiVersion: networking.k8s.io/v1",
        "kind: NetworkPolicy",
        f"metadata: {{{metadata}}}",
        "spec:",
        f"  podSelector: {selector}",
        "  ingress:",
        f"  - from: [podSelector: {selector}]",
        f"    ports: [{{port: {master_port}}}, {{port: {min(ports)}, endPort: {max(ports)}}}]",
        "' | kubectl apply -f -",
    ]
    scope = "these pods" if selector != "{}" else "every pod in the namespace, unless you narrow both podSelectors"
    return [
        f"Allow TCP {min(ports)}-{max(ports)} between the pods. If a NetworkPolicy restricts them, add this one:",
        *(f"  {line}" for line in command),
        f"It selects {scope}. A selected pod accepts only what some policy allows.",
        "An egress policy, or a security group between the pods' hosts, must allow the same ports.",
    ]


def _format_pod_selector(nodes: Sequence[Node]) -> str:
    """Return a YAML label selector for all `nodes`. It is empty unless they all report a value of one label."""
    labels = [match for node in nodes if (match := _LABEL.fullmatch(node.pod.pod_label))]
    if len(labels) < len(nodes) or len({label[1] for label in labels}) > 1:
        return "{}"
    values = ", ".join(f'"{value}"' for value in sorted({label[2] for label in labels}))
    return f'{{matchExpressions: [{{key: "{labels[0][1]}", operator: In, values: [{values}]}}]}}'
