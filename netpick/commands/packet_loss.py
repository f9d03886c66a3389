"""Measures packet loss for `doctor` and `bench`, and names the node or the links that have it.

The retransmits of a throughput test are no evidence, since TCP fills a queue until it overflows. These tests load a
link by 5%. Other traffic can still cause congestion, so callers leave out the links that are in use.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from netpick.commands import link_faults
from netpick.commands.link_faults import Pair
from netpick.diagnostics.codes import Code
from netpick.model import Diagnosis, Network, schedule
from netpick.model.schedule import Link
from netpick.model.text import format_list
from netpick.probe.coordinator import NetworkLink, ProbeCoordinator
from netpick.probe.requests import MAX_NETWORKS_PER_PATH_TEST, PathFlow, PathParams, PathStats

MIN_LOSS = 0.001  # a smaller fraction is not distinguishable from a single event in a test of this length
_SCREENING_TEST = PathParams((), port_count=8, segment_count=800)
_CONFIRMING_TEST = PathParams((), port_count=8, segment_count=3200)
_MAX_TESTS_PER_NODE = 4  # at one time, so that together they load its link by at most 20%
_MAX_RELATED_LINKS = 8  # tested at each end of a lossy link
_ASSUMED_GBIT = 0.1  # for a link whose throughput was not measured

type _GbitByNetwork = Mapping[Network, Mapping[Link, float]]


def check_packet_loss(coordinator: ProbeCoordinator, network: Network) -> list[Diagnosis]:
    """Test each node's links to its nearest neighbors in a ring on `network`, and return the findings."""
    nodes = coordinator.results.nodes
    links = (Link(src, (src + offset) % len(nodes)) for offset in (1, -1, 2, -2) for src in range(len(nodes)))
    gbit_by_link = {link: _ASSUMED_GBIT for link in links if link.src != link.dst}
    losses = measure_loss(coordinator, {network: gbit_by_link})[network]
    loss_by_pair = {(nodes[link.src].rank, nodes[link.dst].rank): loss for link, loss in losses.items()}
    return diagnose_packet_loss(coordinator.results.node_names, network.label, loss_by_pair)


def measure_loss(coordinator: ProbeCoordinator, gbits: _GbitByNetwork) -> dict[Network, dict[Link, float]]:
    """Return the fraction of lost packets for each link that was tested. It is 0 unless two tests showed loss.

    `gbits` has the throughput of each network's candidate links, the most suspect first. The first link out of and into
    each node is screened, on several networks at once. Loss is then confirmed on one network at a time.
    """
    screened: dict[NetworkLink, PathStats] = {}
    for networks in itertools.batched(gbits, MAX_NETWORKS_PER_PATH_TEST):
        links = {network: _select_links(gbits[network], max_links_per_end=1) for network in networks}
        screened |= _run_tests(coordinator, gbits, links, _SCREENING_TEST)
    return {network: _confirm_loss(coordinator, gbits, network, screened) for network in gbits}


def _confirm_loss(
    coordinator: ProbeCoordinator, gbits: _GbitByNetwork, network: Network, screened: Mapping[NetworkLink, PathStats]
) -> dict[Link, float]:
    """Return the loss on the `screened` links of `network`, and on the others at the ends of a lossy one.

    Those show whether a node is the cause.
    """
    losses = {each.link: 0.0 for each in screened if each.network is network}

    def test_links(links: list[Link]) -> None:
        for (_, link), stats in _run_tests(coordinator, gbits, {network: links}, _CONFIRMING_TEST).items():
            loss = stats.lost_segments / stats.sent_segments
            losses[link] = round(loss, 5) if loss >= MIN_LOSS and stats.lost_segments > 2 else 0.0

    test_links([link for link in losses if screened[NetworkLink(network, link)].lost_segments])
    lossy_ends = {end for link, loss in losses.items() if loss for end in enumerate(link)}
    related_links = [link for link in gbits[network] if not losses.get(link) and lossy_ends & {*enumerate(link)}]
    test_links(_select_links(related_links, _MAX_RELATED_LINKS, lossy_ends))
    return losses


def _run_tests(
    coordinator: ProbeCoordinator, gbits: _GbitByNetwork, links: Mapping[Network, list[Link]], params: PathParams
) -> dict[NetworkLink, PathStats]:
    """Test `links`, the networks concurrently. Return the statistics of those whose segments the kernel counted."""
    flows_by_round: defaultdict[int, dict[NetworkLink, PathFlow]] = defaultdict(dict)
    for network in links:
        rounds = schedule.split_into_rounds(links[network], max_links_per_owner=_MAX_TESTS_PER_NODE)
        for index, round_links in enumerate(rounds):
            for link in round_links:
                flows_by_round[index][NetworkLink(network, link)] = PathFlow(0, gbit=gbits[network][link])
    stats: dict[NetworkLink, PathStats] = {}
    for flows in flows_by_round.values():
        stats |= coordinator.run_path_tests(flows, params)
    return {link: link_stats for link, link_stats in stats.items() if link_stats.sent_segments}


def _select_links(links: Iterable[Link], max_links_per_end: int, ends: set[Pair] | None = None) -> list[Link]:
    """Return the first `max_links_per_end` of `links` at each end, or at each of `ends`, which are (0 or 1, node)."""
    counts: Counter[Pair] = Counter()
    selected_links = []
    for link in links:
        if any(counts[end] < max_links_per_end for end in enumerate(link) if ends is None or end in ends):
            counts.update(enumerate(link))
            selected_links.append(link)
    return selected_links


def diagnose_packet_loss(
    node_names: Sequence[str], network: str, loss_by_pair: Mapping[Pair, float]
) -> list[Diagnosis]:
    """Return `packet-loss` for each node that explains the loss in `loss_by_pair`, and one for the remaining links.

    `loss_by_pair` has the tested links by node rank, with 0 for those without loss.
    """
    findings = []
    for rank, pairs in link_faults.group_faults([pair for pair, loss in loss_by_pair.items() if loss], loss_by_pair):
        details = link_faults.truncate_lines(
            f"{node_names[src]} -> {node_names[dst]}: {format_loss(loss_by_pair[src, dst])} lost." for src, dst in pairs
        )
        meaning = "At the test's 5% load, that is not congestion. Each loss delays all ranks."
        if rank is None:
            headline, names = f"links on {network} lose packets.", link_faults.get_node_names(node_names, pairs)
            fix = "Check the error counters of the switch ports between these nodes."
        else:
            headline, names = f"{node_names[rank]} loses packets on {network}.", (node_names[rank],)
            details = list(_summarize_node_loss(node_names, rank, {pair: loss_by_pair[pair] for pair in pairs}))
            fix = "Check its cable, its transceiver and the error counters of its switch port."
        findings.append(Diagnosis(Code.PACKET_LOSS, headline, (*details, meaning, fix), names, network))
    return findings


def _summarize_node_loss(node_names: Sequence[str], rank: int, loss_by_pair: Mapping[Pair, float]) -> Iterator[str]:
    """Yield a line for each direction in which node `rank` has some of the links of `loss_by_pair`."""
    for own_end, direction in enumerate(("it sends to", "it should receive from")):
        if losses := {pair[1 - own_end]: loss for pair, loss in loss_by_pair.items() if pair[own_end] == rank}:
            loss_range = " to ".join(dict.fromkeys(format_loss(select(losses.values())) for select in (min, max)))
            yield f"{loss_range} of what {direction} {format_list(node_names[peer] for peer in losses)} is lost."


def format_loss(loss: float) -> str:
    return f"{loss * 100:.2g}%"
