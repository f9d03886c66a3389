"""Checks the NCCL variables whose values on different nodes depend on each other."""

from collections.abc import Iterator, Sequence

from netpick.diagnostics.codes import Code
from netpick.model import Diagnosis, Node, group_by
from netpick.model.text import format_list, format_value_groups

_HOST_ID_VARIABLE = "NCCL_HOSTID"
_UNSET = -2  # NCCL's own marker for an integer variable without a default
# Each rank derives its message sizes, channels or algorithm from its own value, and NCCL does not compare them.
_INTEGER_DEFAULTS = {
    "NCCL_SOCKET_MIN_TASKSIZE": 64 << 10,
    "NCCL_SOCKET_INLINE": 128,
    "NCCL_BUFFSIZE": 4 << 20,
    "NCCL_MIN_NCHANNELS": _UNSET,
    "NCCL_MAX_NCHANNELS": _UNSET,
}
_LIST_VARIABLES = ("NCCL_ALGO", "NCCL_PROTO")


def check_host_ids(nodes: Sequence[Node]) -> Diagnosis | None:
    """Return a diagnosis if `nodes` on different machines have the same NCCL_HOSTID."""
    nodes_with_id = (node for node in nodes if _HOST_ID_VARIABLE in node.settings and node.machine_id)
    for host_id, group in group_by(nodes_with_id, lambda node: node.settings[_HOST_ID_VARIABLE]).items():
        if len({node.machine_id for node in group}) > 1:
            node_names = tuple(node.name for node in group)
            headline = f"{_HOST_ID_VARIABLE}={host_id!r:.80} is set on different machines: {format_list(node_names)}."
            lines = (
                "NCCL treats them as one host, and fails with a duplicate GPU or on their shared memory.",
                f"Unset {_HOST_ID_VARIABLE} on every node, and remove it from nccl.conf.",
            )
            return Diagnosis(Code.NODES_HOST_ID, headline, lines, node_names)
    return None


def check_shared_settings(nodes: Sequence[Node]) -> Iterator[Diagnosis]:
    """Yield a warning for each variable that must be equal on all `nodes`, and is not."""
    for variable in (*_INTEGER_DEFAULTS, *_LIST_VARIABLES):
        if len({_parse_setting(node, variable) for node in nodes}) > 1:
            lines = format_value_groups((node.name, node.settings.get(variable, "unset")) for node in nodes)
            advice = (
                "Both ends of a connection must agree on it, or a collective can hang or fail.",
                f"Set the same {variable} on every node, or unset it on all.",
            )
            yield Diagnosis(Code.NODES_SETTINGS, f"{variable} differs between the nodes.", (*lines, *advice))


def _parse_setting(node: Node, variable: str) -> int | frozenset[str]:
    """Return the value of `variable` on `node`, in a form that is equal for equivalent spellings."""
    if variable in _INTEGER_DEFAULTS:
        return node.get_integer_setting(variable, _INTEGER_DEFAULTS[variable])
    return frozenset(node.settings.get(variable, "").lower().replace(" ", "").split(","))
