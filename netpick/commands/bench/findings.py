"""The diagnoses that one network's link results support. `node_names` is always indexed by node rank."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from netpick.commands import link_faults, packet_loss
from netpick.commands.bench import link_analysis
from netpick.commands.doctor import ring
from netpick.commands.link_faults import truncate_lines
from netpick.diagnostics.codes import Code
from netpick.model import Diagnosis
from netpick.model.reports import LinkResult
from netpick.model.text import format_count, format_list, format_throughput

_BELOW_NOMINAL_RATIO = 0.5  # of an interface's link speed
_OVERSUBSCRIBED_RATIO = 0.7  # of a link's throughput in isolation
_MAX_SLOW_NODE_FINDINGS = 32


def diagnose_network(
    node_names: Sequence[str],
    network: str,
    links: list[LinkResult],
    nominal_mbit: Mapping[int, int],
    in_use_links: Sequence[LinkResult] = (),
) -> list[Diagnosis]:
    """Return the findings for the measured `links` of `network`, and for its `in_use_links`.

    `nominal_mbit` has the link speeds of physical interfaces by rank, 0 if unknown.
    """
    loss_by_pair = {(link.src, link.dst): link.loss for link in links if link.loss is not None}
    # Loss or a degraded path explains a low throughput, so such a link is not also reported as slow.
    lossy_ranks = set(link_faults.attribute_faults(list(filter(loss_by_pair.get, loss_by_pair)), loss_by_pair))
    faulty_pairs = {frozenset((link.src, link.dst)) for link in links if link_analysis.has_path_fault(link)}
    other_links = [
        link
        for link in links
        if frozenset((link.src, link.dst)) not in faulty_pairs and lossy_ranks.isdisjoint((link.src, link.dst))
    ]
    return [
        *_diagnose_connectivity(node_names, network, [*links, *in_use_links]),
        *packet_loss.diagnose_packet_loss(node_names, network, loss_by_pair),
        *_diagnose_degraded_paths(node_names, network, links),
        *_diagnose_throughput(node_names, network, other_links),
        *_diagnose_below_nominal(node_names, network, other_links, nominal_mbit),
        *_diagnose_in_use(node_names, network, in_use_links),
    ]


def diagnose_rdma_in_use(busy_ports: Sequence[tuple[str, str, float]]) -> Diagnosis:
    """Return `bench-in-use` for the RDMA fabric. `busy_ports` has each one's node name, port name and Gbit/s."""
    ports = format_list(f"{port} of {node}" for node, port, _ in busy_ports)
    return _create_in_use_finding("RDMA", max(gbit for _, _, gbit in busy_ports), ports)


def _diagnose_in_use(node_names: Sequence[str], network: str, links: Sequence[LinkResult]) -> Iterator[Diagnosis]:
    if links:
        location = f"{format_count(len(links), 'link')} between {format_list(_get_node_names(node_names, links))}"
        yield _create_in_use_finding(network, max(link.other_gbit_per_s for link in links), location)


def _create_in_use_finding(network: str, other_gbit: float, location: str) -> Diagnosis:
    """Return `bench-in-use`. Its `nodes` is empty, since automation drains the nodes of a finding."""
    lines = (
        f"There is up to {format_throughput(other_gbit)} of other traffic on {location}.",
        "A test would slow that traffic and show only a share of the link, so no host fails for this.",
        "Run again when the nodes are idle, or inspect a running job with `netpick doctor --passive`.",
    )
    return Diagnosis(Code.BENCH_IN_USE, f"{network} is in use, not measured.", lines, (), network)


def _diagnose_degraded_paths(node_names: Sequence[str], network: str, links: list[LinkResult]) -> Iterator[Diagnosis]:
    """Yield `bench-degraded-path` for each node that most such `links` share, and one for the remaining links."""
    details = {
        (link.src, link.dst): f"{node_names[link.src]} -> {node_names[link.dst]}: {path.slow_ports} of "
        f"{link.source_ports} source ports are slow. Port {path.source_port} reaches "
        f"{format_throughput(path.gbit_per_s)}, and the others {format_throughput(path.healthy_gbit_per_s)}."
        for link in links
        if (path := link.degraded_path) and not link.loss  # loss makes random bursts slow
    }
    scanned_pairs = [(link.src, link.dst) for link in links if link.source_ports]
    meaning = "The source port selects one of several paths, and NCCL runs at the speed of its slowest connection."
    for rank, pairs in link_faults.group_faults(details, scanned_pairs):
        if rank is None:
            headline, names = f"{network} has a degraded path.", link_faults.get_node_names(node_names, pairs)
            fix = "Check each member of the ECMP group or bond between these nodes."
        else:
            headline, names = f"{node_names[rank]} has a degraded path on {network}.", (node_names[rank],)
            fix = "Check each member of its bond, and its switch's uplinks."
        lines = (*truncate_lines(details[pair] for pair in pairs), meaning, fix)
        yield Diagnosis(Code.BENCH_DEGRADED_PATH, headline, lines, names, network)


def diagnose_oversubscription(
    node_names: Sequence[str], network: str, concurrent: LinkResult, isolated: LinkResult
) -> list[Diagnosis]:
    """Return `bench-oversubscribed` if one link's `concurrent` sample is far below its `isolated` sample."""
    if concurrent.cpu_limited or concurrent.gbit_per_s >= _OVERSUBSCRIBED_RATIO * isolated.gbit_per_s:
        return []
    lines = (
        f"A link reaches {format_throughput(isolated.gbit_per_s)} in isolation, "
        f"but {format_throughput(concurrent.gbit_per_s)} while all nodes send.",
        "The nodes share an uplink or a physical host. Schedule the job under one switch, or add uplinks.",
    )
    affected_names = _get_node_names(node_names, [concurrent])
    return [Diagnosis(Code.BENCH_OVERSUBSCRIBED, f"{network} is oversubscribed.", lines, affected_names, network)]


def _diagnose_connectivity(node_names: Sequence[str], network: str, links: list[LinkResult]) -> Iterator[Diagnosis]:
    """Yield `bench-broken-node` for the nodes that fail with every peer, and `bench-broken-link` for other links."""
    broken_nodes = link_analysis.find_failing_nodes(links, lambda link: bool(link.broken))
    if broken_nodes:
        names = tuple(node_names[rank] for rank in broken_nodes)
        headline = f"{format_list(names)} {'is' if len(names) == 1 else 'are'} unreachable on {network}."
        details = (f"{node_names[rank]}: {node_links[0].broken}." for rank, node_links in broken_nodes.items())
        lines = (*truncate_lines(details), "Check the interface, cable, switch port and firewall there.")
        yield Diagnosis(Code.BENCH_BROKEN_NODE, headline, lines, names, network)

    if broken_links := [link for link in link_analysis.find_unattributed_links(links, broken_nodes) if link.broken]:
        details = (f"{node_names[link.src]} -> {node_names[link.dst]}: {link.broken}." for link in broken_links)
        if len(node_names) > 2:
            fix = "Both ends reach other nodes, so check their firewall rules and routes."
        else:
            fix = "Run `netpick doctor` to find the cause."
        lines = (*truncate_lines(details), fix)
        names = _get_node_names(node_names, broken_links)
        yield Diagnosis(Code.BENCH_BROKEN_LINK, f"broken links on {network}.", lines, names, network)


def _diagnose_throughput(node_names: Sequence[str], network: str, links: list[LinkResult]) -> Iterator[Diagnosis]:
    """Yield the slow nodes, a slow uplink, and then the slow links that neither explains."""
    healthy_gbit = link_analysis.estimate_healthy_gbit(links)
    slow_nodes = link_analysis.find_slow_nodes(links)
    for rank, node_links in list(slow_nodes.items())[:_MAX_SLOW_NODE_FINDINGS]:
        yield _diagnose_slow_node(node_names, network, rank, node_links, healthy_gbit)

    groups = link_analysis.find_node_groups(links)
    inter_group_links = set(link_analysis.find_inter_group_links(groups, links))
    if inter_group_links:
        uplink_gbit = max(link.gbit_per_s for link in inter_group_links)  # that link did not share the uplink
        yield ring.diagnose_slow_uplink(node_names, network, groups, uplink_gbit, healthy_gbit)

    slow_links = [
        link
        for link in link_analysis.find_unattributed_links(links, slow_nodes)
        if link not in inter_group_links and link_analysis.is_slow(link, healthy_gbit)
    ]
    yield from _diagnose_slow_links(node_names, network, links, slow_links, healthy_gbit)


def _diagnose_slow_node(
    node_names: Sequence[str], network: str, rank: int, slow_links: list[LinkResult], healthy_gbit: float
) -> Diagnosis:
    """Return `bench-slow-node` for node `rank`, with the best of its `slow_links` in each direction."""
    outgoing_links, incoming_links = link_analysis.split_by_direction(slow_links, rank)
    throughputs = format_list(
        f"{verb} at {format_throughput(max(link.gbit_per_s for link in links))}"
        for verb, links in (("sends", outgoing_links), ("receives", incoming_links))
        if links
    )
    observation = f"It {throughputs} at best. A typical link reaches {format_throughput(healthy_gbit)}."
    if retest_peers := [node_names[link_analysis.get_peer_rank(link, rank)] for link in slow_links if link.retested]:
        observation += f" Retested in isolation against {format_list(retest_peers)}."
    lines = (observation, "Check its negotiated link speed, its cable and its switch port.")
    name = node_names[rank]
    return Diagnosis(Code.BENCH_SLOW_NODE, f"{name} is slow on {network}.", lines, (name,), network)


def _diagnose_slow_links(
    node_names: Sequence[str], network: str, links: list[LinkResult], slow_links: list[LinkResult], healthy_gbit: float
) -> Iterator[Diagnosis]:
    """Yield `bench-asymmetric` for the `slow_links` whose reverse is fast, and `bench-slow-link` for the others."""
    links_by_pair = {(link.src, link.dst): link for link in links}
    symmetric_details: dict[LinkResult, str] = {}
    asymmetric_details: dict[LinkResult, str] = {}
    for link in slow_links:
        reverse = links_by_pair.get((link.dst, link.src))
        if reverse in symmetric_details:
            continue
        src, dst, throughput = node_names[link.src], node_names[link.dst], format_throughput(link.gbit_per_s)
        if reverse and not reverse.broken and not link_analysis.is_slow(reverse, healthy_gbit):
            reverse_throughput = format_throughput(reverse.gbit_per_s)
            asymmetric_details[link] = f"{src} -> {dst}: {throughput}, but {reverse_throughput} in reverse."
        else:
            symmetric_details[link] = f"{src} <-> {dst}: {throughput} (typical: {format_throughput(healthy_gbit)})."

    if symmetric_details:
        fix = "Both ends are faster with other nodes, so check the switches between them."
        lines = (*truncate_lines(symmetric_details.values()), fix)
        names = _get_node_names(node_names, symmetric_details)
        yield Diagnosis(Code.BENCH_SLOW_LINK, f"slow links on {network}.", lines, names, network)
    if asymmetric_details:
        fix = "Check for a rate limit, a damaged fibre or a different route in the slow direction."
        lines = (*truncate_lines(asymmetric_details.values()), fix)
        names = _get_node_names(node_names, asymmetric_details)
        yield Diagnosis(Code.BENCH_ASYMMETRIC, f"links on {network} are slow in one direction.", lines, names, network)


def _diagnose_below_nominal(
    node_names: Sequence[str], network: str, links: list[LinkResult], nominal_mbit: Mapping[int, int]
) -> Iterator[Diagnosis]:
    """Yield `bench-below-nominal` for the interfaces whose best link is far below their `nominal_mbit`."""
    max_gbit_by_rank: dict[int, float] = {}
    for link in links:
        if link.broken:
            continue
        gbit = math.inf if link.cpu_limited else link.gbit_per_s
        for rank, peer_rank in ((link.src, link.dst), (link.dst, link.src)):
            # A link is evidence only about the slower of its two interfaces.
            if nominal_mbit.get(rank) and nominal_mbit[rank] <= nominal_mbit.get(peer_rank, 0):
                max_gbit_by_rank[rank] = max(max_gbit_by_rank.get(rank, 0.0), gbit)
    slow_interfaces = {
        rank: gbit for rank, gbit in max_gbit_by_rank.items() if gbit < _BELOW_NOMINAL_RATIO * nominal_mbit[rank] / 1000
    }
    if not slow_interfaces:
        return
    headline = f"interfaces on {network} are far below their nominal speed."
    details = (
        f"{node_names[rank]}: {format_throughput(gbit)}, "
        f"with a link speed of {format_throughput(nominal_mbit[rank] / 1000)}."
        for rank, gbit in slow_interfaces.items()
    )
    fix = "Try --streams 4. If that is no faster, check for a rate limit, interface errors or a narrow PCIe slot."
    names = tuple(node_names[rank] for rank in slow_interfaces)
    yield Diagnosis(Code.BENCH_BELOW_NOMINAL, headline, (*truncate_lines(details), fix), names, network)


def _get_node_names(node_names: Sequence[str], links: Iterable[LinkResult]) -> tuple[str, ...]:
    return link_faults.get_node_names(node_names, ((link.src, link.dst) for link in links))
