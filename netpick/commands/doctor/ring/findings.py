"""The diagnoses that a measured ring supports. `node_names` is always indexed by node rank."""

import shlex
import string
from collections.abc import Iterator, Sequence
from dataclasses import replace

from netpick.commands.doctor.ring.analysis import (
    Order,
    estimate_ring_gbit,
    find_better_order,
    find_node_groups,
    find_slow_pairs,
    is_slow_in_isolation,
)
from netpick.diagnostics.codes import Code
from netpick.model import Diagnosis
from netpick.model.reports import Ring
from netpick.model.text import format_list, format_throughput

_MAX_LISTED_ITEMS = 8  # pairs, groups, or nodes of one group


def diagnose_ring(ring: Ring | None, node_names: Sequence[str]) -> Iterator[Diagnosis]:
    """Yield the slow pairs, the slow uplink and the faster order that `ring` shows, if any."""
    if ring is None:
        return
    ring_throughput = format_throughput(estimate_ring_gbit(ring, ring.order))
    peak_throughput = format_throughput(ring.peak_gbit)
    for src, dst in find_slow_pairs(ring)[:_MAX_LISTED_ITEMS]:
        headline = f"the link between {node_names[src]} and {node_names[dst]} is slow on {ring.network}."
        lines = (
            f"They are neighbours in the job's ring and limit it to {ring_throughput}. "
            f"Other links reach {peak_throughput}.",
            "Both are faster with other nodes, so check the switches between them.",
        )
        yield Diagnosis(Code.NETWORK_SLOW_PAIR, headline, lines, (node_names[src], node_names[dst]), ring.network)
    if is_slow_in_isolation(ring) and (groups := find_node_groups(ring)):
        yield diagnose_slow_uplink(node_names, ring.network, groups, ring.alone_gbit, ring.peak_gbit)
    yield from diagnose_ring_order(ring, node_names)


def diagnose_ring_order(ring: Ring | None, node_names: Sequence[str]) -> Iterator[Diagnosis]:
    """Yield `ring-order` if `ring` has a better order than the job's. Its last line is the `--hosts` flag."""
    if ring is None or not (order := find_better_order(ring)):
        return
    current_gbit, better_gbit = estimate_ring_gbit(ring, ring.order), estimate_ring_gbit(ring, order)
    headline = f"another node order is {better_gbit / current_gbit:.1f} times as fast on {ring.network}."
    lines = [
        f"With all links active, the ring reaches {format_throughput(current_gbit)} in the job's order, "
        f"and {format_throughput(better_gbit)} in the order below."
    ]
    # If the uplink itself is slow, `network-slow-uplink` lists the groups.
    if not is_slow_in_isolation(ring) and (groups := find_node_groups(ring)):
        lines.append("The slow links run between these groups, so they share an uplink.")
        lines += _format_groups(node_names, groups)
    if excluded_names := [name for rank, name in enumerate(node_names) if rank not in order]:
        lines.append(f"The ring was measured without {format_list(excluded_names)}.")
    lines.append("netpick never reorders a job, because checkpoints and seeds depend on the ranks. Start it with:")
    lines.append(_format_hosts_flag(order, node_names))
    yield Diagnosis(Code.RING_ORDER, headline, tuple(lines), tuple(node_names[rank] for rank in order), ring.network)


def diagnose_slow_uplink(
    node_names: Sequence[str], network: str, groups: Sequence[Order], inter_group_gbit: float, intra_group_gbit: float
) -> Diagnosis:
    """Return `network-slow-uplink` for `groups` of node ranks, with a link's throughput between and within them."""
    headline = f"the uplink between {len(groups)} groups of nodes is slow on {network}."
    lines = (
        *_format_groups(node_names, groups),
        f"A link reaches {format_throughput(inter_group_gbit)} between groups, "
        f"and {format_throughput(intra_group_gbit)} within a group.",
        "Check the uplinks between their switches, or schedule the job within one group.",
    )
    affected_names = tuple(node_names[rank] for group in groups for rank in group)
    return Diagnosis(Code.NETWORK_SLOW_UPLINK, headline, lines, affected_names, network)


def apply_host_names(findings: Sequence[Diagnosis], ring: Ring | None, hosts: Sequence[str]) -> tuple[Diagnosis, ...]:
    """Return `findings` with the `--hosts` flag of `ring-order` rebuilt from `hosts`, the user's entries by rank."""
    hosts_flag = _format_hosts_flag(find_better_order(ring), hosts)
    return tuple(
        replace(finding, lines=(*finding.lines[:-1], hosts_flag)) if finding.code == Code.RING_ORDER else finding
        for finding in findings
    )


def format_group_name(index: int) -> str:
    """Return "A" to "Z" for the first 26 groups, and the group's number after that."""
    return string.ascii_uppercase[index] if index < len(string.ascii_uppercase) else str(index + 1)


def _format_groups(node_names: Sequence[str], groups: Sequence[Order]) -> list[str]:
    return [
        f"Group {format_group_name(index)}: {format_list((node_names[rank] for rank in group), _MAX_LISTED_ITEMS)}."
        for index, group in enumerate(groups[:_MAX_LISTED_ITEMS])
    ]


def _format_hosts_flag(order: Order, hosts: Sequence[str]) -> str:
    return f"  --hosts {shlex.quote(','.join(hosts[rank] for rank in order))}"
