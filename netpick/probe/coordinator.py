"""The leader's side of probing: sends probe requests to the nodes, and merges their replies into `ProbeResults`.

A node's index is its position in `ProbeResults.nodes`. Index 0 is the leader's node.
"""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from netpick.backends import BACKEND_RULES
from netpick.host import routes
from netpick.launch import Launch
from netpick.model import (
    Backend,
    ConnectivityCheck,
    ConnectOutcome,
    Network,
    Node,
    ParticipantInfo,
    ProbeResults,
    ThroughputSample,
    ThroughputTest,
    addresses,
    schedule,
)
from netpick.model.node_parts import StoreConnection
from netpick.model.probe_requests import ARP_RETRY_TIMEOUT_S, ConnectivityRequest, PathScanRequest, ThroughputRequest
from netpick.model.probe_results import PathScan
from netpick.model.schedule import Link
from netpick.output import log
from netpick.probe import requests, throughput_test
from netpick.probe.connectivity_check import get_max_check_duration
from netpick.probe.requests import (
    ConnectivityParams,
    ConnectivityReport,
    DescribeParams,
    Flow,
    FlowStats,
    PathFlow,
    PathParams,
    PathStats,
    ProbeTarget,
    ProbeTargets,
    ThroughputParams,
)
from netpick.rendezvous import LeaderSession
from netpick.store.connections import get_client_addresses

_CPU_LIMITED_FRACTION = 0.8  # a thread that runs for more of the time than this is itself the bottleneck
_SCAN_PORT_COUNT = 16  # finds a path that takes an eighth of the ports in 88% of scans
_SCAN_BURST_S = 0.0015
_SCAN_SLOW_RATIO = 0.5
_CPU_STARVED_FRACTION = 0.15
_NETWORK_LIMITED_FRACTION = 0.85  # where the network is the bottleneck, a sender waits for it all of the time
_MIN_GBIT_FOR_CPU_CONTENTION = 2.0  # below this, waiting for a CPU is never the bottleneck, however busy the machine is
_MAX_ADDRESSES_PER_INTERFACE = 8
# Limits on `collect_failure_details`.
_MAX_FAILED_NETWORKS = 8
_MAX_MTU_BLACK_HOLES = 2  # each takes half a second to measure
_MAX_PATH_MTU_NODES = 16
_FAILURE_DETAILS_TIMEOUT_S = 10.0


class NetworkLink(NamedTuple):
    """One direction between two nodes, on one network."""

    network: Network
    link: Link


class FlowResult(NamedTuple):
    """The measurements at both ends of one flow."""

    sender: FlowStats
    receiver: FlowStats

    @property
    def is_cpu_limited(self) -> bool:
        """Whether either end's thread hardly slept, which it would have done if the network were the bottleneck."""
        counts_cpu_wait = self.receiver.gbit > _MIN_GBIT_FOR_CPU_CONTENTION
        return any(
            end.cpu_fraction + (end.cpu_wait_fraction if counts_cpu_wait else 0.0) > _CPU_LIMITED_FRACTION
            for end in self
        )

    @property
    def is_cpu_starved(self) -> bool:
        """Whether either end's thread often had to wait for a CPU."""
        return any(end.cpu_wait_fraction > _CPU_STARVED_FRACTION for end in self)

    @property
    def was_stalled_by_cpu(self) -> bool:
        """Whether the network was idle for part of the test, while a thread waited for a CPU."""
        limited_s = self.sender.network_limited_s
        return (
            self.is_cpu_starved
            and limited_s is not None
            and limited_s < _NETWORK_LIMITED_FRACTION * self.receiver.elapsed_s
        )


class ProbeCoordinator:
    """Runs probes on the nodes of `session`, and accumulates `results`. Simulations pass their own `clock`."""

    def __init__(
        self, session: LeaderSession, results: ProbeResults, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.session = session
        self.results = replace(results, path_scans=results.path_scans or ())
        self._clock = clock
        self._first_check_at = 0.0
        self._next_stream_id = 0

    def check_connectivity(self, request: ConnectivityRequest) -> None:
        """Run `request`, and add one `ConnectivityCheck` for each of its networks to `results`."""
        log.debug(
            "connectivity check of %s: backend=%s all_pairs=%s retry_policy=%s timeout_s=%g",
            [network.label for network in request.networks],
            request.backend,
            request.all_pairs,
            request.retry_policy,
            request.timeout_s,
        )
        self._first_check_at = self._first_check_at or self._clock()
        replies = self.session.send_requests(
            requests.CHECK_CONNECTIVITY,
            self._build_connectivity_params(request),
            get_max_check_duration(request.timeout_s, len(self.session)),
        )
        checks = []
        for network, reports in zip(request.networks, zip(*replies.values(), strict=True), strict=True):
            check = self._merge_reports(request, network, dict(zip(replies, reports, strict=True)))
            log.debug(
                "connectivity of %s: %d failed, %d pending, max RTT %.6f s, outcomes %s",
                network.label,
                check.failed_count,
                check.pending_count,
                check.max_rtt_s,
                sorted({failure.outcome for failure in check.failures}),
            )
            checks.append(check)
        self.results = replace(self.results, connectivity_checks=(*self.results.connectivity_checks, *checks))

    def measure_throughput(self, request: ThroughputRequest) -> None:
        """Run `request`, and add its `ThroughputTest`, with one sample for each link, to `results`."""
        network_links = [NetworkLink(network, link) for link in request.links for network in request.networks]
        params = ThroughputParams(
            (), request.duration_s, stream_count=request.streams, warmup_fraction=request.warmup_fraction
        )
        flow_results = self.run_flows(network_links, request.backend, params)
        rail_count = len(request.networks)
        samples = tuple(
            _build_sample(request, link, flow_results[index * rail_count : (index + 1) * rail_count])
            for index, link in enumerate(request.links)
        )
        senders = {link.src for link in request.links}
        is_duplex = any(link.dst in senders for link in request.links)
        network_keys = tuple(network.key for network in request.networks)
        test = ThroughputTest(
            network_keys, request.duration_s, samples, request.streams, request.is_sustained, is_duplex
        )
        self.results = replace(self.results, throughput_tests=(*self.results.throughput_tests, test))

    def find_failed_links(self, network: Network, links: Iterable[Link]) -> dict[Link, ConnectOutcome]:
        """Connect in both directions of each of `links` on `network`, and return the outcome of those that fail."""
        peers_by_node: defaultdict[int, set[int]] = defaultdict(set)
        for link in links:
            for node_index in link:
                peers_by_node[node_index].update(link)
        max_peer_count = max(map(len, peers_by_node.values()), default=0)
        log.debug("link check of %s on %d nodes", network.label, len(peers_by_node))
        params_by_node = {
            node_index: ConnectivityParams(
                networks=(self._build_targets(network, sorted(peers)),),
                backend="nccl",  # it connects in both directions
                retry_policy="settled",
                node_count=max_peer_count,
                timeout_s=ARP_RETRY_TIMEOUT_S,
                report_all_failures=True,
            )
            for node_index, peers in peers_by_node.items()
        }
        timeout_s = get_max_check_duration(ARP_RETRY_TIMEOUT_S, max_peer_count)
        replies = self.session.send_requests(requests.CHECK_CONNECTIVITY, params_by_node, timeout_s)
        failures = [failure for (report,) in replies.values() for failure in report.failures]
        log.debug("link check of %s: %d failed", network.label, len(failures))
        return {Link(failure.src, failure.dst): failure.outcome for failure in failures}

    def run_flows(
        self, network_links: Sequence[NetworkLink], backend: Backend, params: ThroughputParams
    ) -> list[FlowResult]:
        """Run one flow on each of `network_links` at once, and return their results in the same order.

        `params` has the settings of the test; its `flows` are replaced. Each connection is initiated from the end
        from which `backend` would initiate it.
        """
        log.debug(
            "throughput test of %s: flows=%d duration_s=%g stream_count=%d ping_count=%d",
            sorted({network.label for network, _ in network_links}),
            len(network_links),
            params.duration_s,
            params.stream_count,
            params.ping_count,
        )
        end_stream_id = self._next_stream_id + len(network_links) * params.stream_count
        first_stream_ids = range(self._next_stream_id, end_stream_id, params.stream_count)
        self._next_stream_id = end_stream_id
        flows_by_node: defaultdict[int, list[Flow]] = defaultdict(list)
        for stream_id, (network, link) in zip(first_stream_ids, network_links, strict=True):
            sender_flow, receiver_flow = self._build_flow_ends(network, link, backend, stream_id)
            flows_by_node[link.src].append(sender_flow)
            flows_by_node[link.dst].append(receiver_flow)

        params_by_node = {index: replace(params, flows=tuple(flows)) for index, flows in flows_by_node.items()}
        timeout_s = throughput_test.SETUP_TIMEOUT_S + throughput_test.get_max_test_duration(params.duration_s)
        replies = self.session.send_requests(requests.MEASURE_THROUGHPUT, params_by_node, timeout_s)

        sender_stats, receiver_stats = dict[int, FlowStats](), dict[int, FlowStats]()
        for node_index, reply in replies.items():
            for flow, stats in zip(flows_by_node[node_index], reply, strict=True):
                (sender_stats if flow.is_sender else receiver_stats)[flow.first_stream_id] = stats
        gbits = [stats.gbit for stats in receiver_stats.values()]
        log.debug("throughput per flow: min %.3f, max %.3f Gbit/s", min(gbits, default=0), max(gbits, default=0))
        return [FlowResult(sender_stats[stream_id], receiver_stats[stream_id]) for stream_id in first_stream_ids]

    def scan_paths(self, request: PathScanRequest) -> None:
        """Run `request`, and add one `PathScan` for each of its links to `results`."""
        flow = PathFlow(0, gbit=request.expected_gbit, slow_ratio=_SCAN_SLOW_RATIO)
        flows = {NetworkLink(request.network, link): flow for link in request.links}
        stats_by_link = self.run_path_tests(flows, PathParams((), _SCAN_PORT_COUNT, _SCAN_BURST_S))
        scans = [
            PathScan(request.network.key, *link, stats.port_count, stats.slow_port_count, stats.slow_gbit)
            for (_, link), stats in stats_by_link.items()
        ]
        log.debug("path scan of %s: %s", request.network.label, scans)
        self.results = replace(self.results, path_scans=(*(self.results.path_scans or ()), *scans))

    def run_path_tests(self, flows: Mapping[NetworkLink, PathFlow], params: PathParams) -> dict[NetworkLink, PathStats]:
        """Run a path test on each link of `flows` at once, and return the senders' statistics.

        The stream ids and peers of `flows`, and the `flows` of `params`, are replaced.
        """
        log.debug(
            "path test of %s: flows=%d port_count=%d segment_count=%d",
            sorted({network.label for network, _ in flows}),
            len(flows),
            params.port_count,
            params.segment_count,
        )
        flows_by_node: defaultdict[int, list[PathFlow]] = defaultdict(list)
        for (network, link), flow in flows.items():
            peer = self.get_target(network, link.dst)
            flows_by_node[link.src].append(replace(flow, first_stream_id=self._next_stream_id, peer=peer))
            flows_by_node[link.dst].append(PathFlow(self._next_stream_id))
            self._next_stream_id += params.port_count
        params_by_node = {index: replace(params, flows=tuple(ends)) for index, ends in flows_by_node.items()}
        replies = self.session.send_requests(requests.TEST_PATHS, params_by_node, requests.MAX_PATH_TEST_S)
        stats_by_sender = {index: iter(reply) for index, reply in replies.items()}
        return {each: next(stats_by_sender[each.link.src], PathStats()) for each in flows}

    def get_target(self, network: Network, node_index: int) -> ProbeTarget:
        """Return the address of the probe listener of `node_index` on `network`."""
        interface, address, _ = network.endpoints[node_index]
        node = self.results.nodes[node_index]
        scope_id = interface.index if addresses.needs_scope(address) else 0
        return ProbeTarget(node_index, address, node.tcp.probe_port, interface.mtu, node.rank_count, scope_id)

    def collect_failure_details(self, networks: Sequence[Network]) -> None:
        """Add the master port's reachability and the path MTU to the latest check of each of `networks` that failed.

        No selection needs them, but an accurate diagnosis does.
        """
        checks = list(self.results.connectivity_checks)
        networks_by_key = {network.key: network for network in networks if not network.is_link_local}
        latest_indices = {(check.network, check.backend): index for index, check in enumerate(checks)}
        failed_indices = [
            index for (key, _), index in latest_indices.items() if key in networks_by_key and checks[index].failed_count
        ]
        failed_indices.sort(key=lambda index: len(networks_by_key[checks[index].network].misrouted_nodes))

        black_hole_count = 0
        for index in failed_indices[:_MAX_FAILED_NETWORKS]:
            check = checks[index]
            network = networks_by_key[check.network]
            check = replace(check, master_port_clients=self._find_master_port_clients(network, check))
            is_black_hole = any(failure.outcome == "big-frames" for failure in check.failures)
            if is_black_hole and black_hole_count < _MAX_MTU_BLACK_HOLES:
                black_hole_count += 1
                check = replace(check, path_mtu=check.path_mtu or self._measure_path_mtu(network, check))
            checks[index] = check

        client_addresses = set()
        if failed_indices:
            clients = get_client_addresses(self.results.master_port, all_processes=True)
            client_addresses = {address for address, _ in clients}
        self.results = replace(
            self.results, connectivity_checks=tuple(checks), store_client_addresses=tuple(sorted(client_addresses))
        )

    def _build_connectivity_params(self, request: ConnectivityRequest) -> dict[int, ConnectivityParams]:
        """Return each node's part of `request`: either all peers and the master port, or its two ring neighbors."""
        node_count = len(self.session)

        def build_params(node_indices: Sequence[int]) -> ConnectivityParams:
            networks = tuple(
                self._build_targets(network, node_indices, check_master_port=request.all_pairs)
                for network in request.networks
            )
            return ConnectivityParams(networks, request.backend, request.retry_policy, node_count, request.timeout_s)

        if request.all_pairs:  # one shared object, which the session encodes only once
            return dict.fromkeys(range(node_count), build_params(range(node_count)))
        ring = request.node_indices or range(node_count)
        return {
            node_index: build_params([ring[neighbor] for neighbor in schedule.list_ring_neighbors(position, len(ring))])
            for position, node_index in enumerate(ring)
        }

    def _build_targets(
        self, network: Network, node_indices: Sequence[int], check_master_port: bool = False
    ) -> ProbeTargets:
        targets = tuple(self.get_target(network, node_index) for node_index in node_indices)
        if check_master_port and self.results.nodes[0].rank == 0 and not network.is_link_local:
            return ProbeTargets(targets, network.endpoints[0].address, self.results.master_port)
        return ProbeTargets(targets)

    def _merge_reports(
        self, request: ConnectivityRequest, network: Network, reports_by_node: dict[int, ConnectivityReport]
    ) -> ConnectivityCheck:
        """Combine the nodes' reports on `network`."""
        reports = reports_by_node.values()
        return ConnectivityCheck(
            network.key,
            request.backend,
            request.all_pairs,
            request.retry_policy,
            failed_count=sum(report.failed_count for report in reports),
            pending_count=sum(report.pending_count for report in reports),
            failures=tuple(failure for report in reports for failure in report.failures),
            max_rtt_s=max(report.rtt for report in reports),
            median_rtt_s=statistics.median_low([report.rtt for report in reports if report.rtt] or [0.0]),
            elapsed_s=round(self._clock() - self._first_check_at, 3),
            master_port_open=all(report.master_port_open for report in reports),
            nat_addresses={
                str(index): report.nat_address for index, report in reports_by_node.items() if report.nat_address
            },
        )

    def _build_flow_ends(self, network: Network, link: Link, backend: Backend, stream_id: int) -> tuple[Flow, Flow]:
        """Return the sender's and the receiver's end of a flow on `link`. Only the initiating end has a `peer`."""
        src, dst = link
        src_address, dst_address = network.endpoints[src].address, network.endpoints[dst].address
        if BACKEND_RULES[backend].initiates_connection(src_address, dst_address):
            sender_peer, receiver_peer = self.get_target(network, dst), None
        else:
            sender_peer, receiver_peer = None, self.get_target(network, src)
        return (
            Flow(stream_id, is_sender=True, interface=network.devices[src], peer=sender_peer),
            Flow(stream_id, is_sender=False, interface=network.devices[dst], peer=receiver_peer),
        )

    def _find_master_port_clients(self, network: Network, check: ConnectivityCheck) -> tuple[int, ...]:
        """Return the indices of the nodes that reach the master port on `network`. It is empty if all are known to.

        Such a node shares the network with the leader, whatever a firewall does to other ports.
        """
        nodes, leader_address = self.results.nodes, network.endpoints[0].address
        if check.master_port_open or all(node.store_connection.store_address == leader_address for node in nodes[1:]):
            return ()
        log.debug("master port check of %s: %s, port %d", network.label, leader_address, self.results.master_port)
        params_by_node = {}
        for node_index in range(1, len(nodes)):
            targets = ProbeTargets((self.get_target(network, node_index),), leader_address, self.results.master_port)
            params_by_node[node_index] = ConnectivityParams((targets,), "nccl", "quick", len(nodes))
        replies = self.session.send_requests(requests.CHECK_CONNECTIVITY, params_by_node, _FAILURE_DETAILS_TIMEOUT_S)
        client_indices = tuple(node_index for node_index, (report,) in replies.items() if report.master_port_open)
        log.debug("master port check of %s: %d of %d nodes connected", network.label, len(client_indices), len(replies))
        return client_indices

    def _measure_path_mtu(self, network: Network, check: ConnectivityCheck) -> int:
        """Measure from each node that lost full frames in `check` to one peer. Paths differ, so return the minimum."""
        peers = {failure.src: failure.dst for failure in check.failures if failure.outcome == "big-frames"}
        targets = {
            src: replace(self.get_target(network, dst), mtu=network.mtu)
            for src, dst in list(peers.items())[:_MAX_PATH_MTU_NODES]
        }
        log.debug("path MTU search on %s from %d nodes", network.label, len(targets))
        replies = self.session.send_requests(requests.MEASURE_PATH_MTU, targets, _FAILURE_DETAILS_TIMEOUT_S)
        log.debug("path MTU on %s by node index: %s", network.label, replies)
        return min(replies.values())


def start_probing(session: LeaderSession, launch: Launch, retry_timeout_s: float = 0.0) -> ProbeCoordinator:
    """Have every node of `session` describe itself and open its listener, and return a coordinator for them.

    `retry_timeout_s` becomes `ProbeResults.retry_timeout_s`.
    """
    nodes = _describe_nodes(session, launch)
    participants = [participant for on_node in session.participants_by_node for participant in on_node]
    explicit_backends = {participant.backend for participant in participants if participant.backend}
    uses_nccl = "nccl" in explicit_backends if explicit_backends else all(node.has_gpu for node in nodes)
    results = ProbeResults(
        tuple(nodes),
        backend="nccl" if uses_nccl else "gloo",
        backend_is_explicit=bool(explicit_backends),
        override=any(participant.override for participant in participants),
        launcher=launch.launcher,
        master=launch.endpoint.hosts[0] if launch.endpoint.hosts else "",
        master_port=session.store_port,
        joined_at_master=nodes[0].rank == 0 and all(participant.joined_at_master for participant in participants),
        per_node=all(participant.per_node for participant in participants),
        per_rank_settings=_find_per_rank_presets(session.participants_by_node),
        retry_timeout_s=retry_timeout_s,
    )
    return ProbeCoordinator(session, results)


def _describe_nodes(session: LeaderSession, launch: Launch) -> list[Node]:
    """Return each node's own description, completed with its node rank, rank count and store connection.

    The other nodes look up their routes to the leader's addresses, and the leader its routes to those of node index 1.
    """
    leader_addresses = _list_probe_addresses(session.send_requests(requests.GET_NODE_INFO, {0: True})[0])
    log.debug("requesting descriptions of %d nodes, with routes to %s", len(session), leader_addresses)
    params_by_node = {
        index: DescribeParams(session.probe_token, index, leader_addresses if index else ())
        for index in range(len(session))
    }
    nodes = list(session.send_requests(requests.DESCRIBE_NODE, params_by_node, requests.SLOW_LOOKUP_TIMEOUT_S).values())
    if len(nodes) > 1:
        nodes[0] = routes.add_routes(nodes[0], _list_probe_addresses(nodes[1]))

    dense_ranks = {node_rank: dense_rank for dense_rank, node_rank in enumerate(sorted(session.node_ranks))}
    for index, participants in enumerate(session.participants_by_node):
        first = participants[0]
        nodes[index] = node = replace(
            nodes[index],
            rank=dense_ranks[session.node_ranks[index]],
            rank_count=len(participants) * (launch.agent.nproc_per_node if first.per_node else 1),
            store_connection=StoreConnection(first.store_address, first.store_port, first.source_address),
        )
        log.debug("node index %d is %s: node rank %d, routes %s", index, node.name, node.rank, node.routes)
    return nodes


def _list_probe_addresses(node: Node) -> tuple[str, ...]:
    """Return the addresses that a backend could listen on at `node`, sorted and without loopback."""
    candidates = {endpoint.address for rules in BACKEND_RULES.values() for endpoint in rules.list_endpoints(node)}
    for interface in node.interfaces:
        candidates.update(interface.addresses[:_MAX_ADDRESSES_PER_INTERFACE])  # the hostname may resolve to any of them
    return tuple(sorted(address for address in candidates if not addresses.is_loopback(address)))


def _find_per_rank_presets(participants_by_node: Sequence[Sequence[ParticipantInfo]]) -> tuple[str, ...]:
    """Return the names of the preset variables whose values differ between the ranks of one node."""
    names: set[str] = set()
    for first, *others in participants_by_node:
        for other in others:
            names.update(name for name, _ in first.presets.items() ^ other.presets.items())
    return tuple(sorted(names))


def _compute_mean_gbit(flows: Sequence[FlowResult]) -> float:
    return sum(flow.receiver.gbit for flow in flows) / len(flows)


def _build_sample(request: ThroughputRequest, link: Link, flows: Sequence[FlowResult]) -> ThroughputSample:
    """Combine `flows`, one for each of `request.networks`, into the throughput that a backend would get on `link`.

    The backends send the same number of bytes on each listed network, so all run at the pace of the slowest device.
    """
    flows_by_device: defaultdict[str, list[FlowResult]] = defaultdict(list)
    for network, flow in zip(request.networks, flows, strict=True):
        flows_by_device[network.devices[link.src]].append(flow)
    bottleneck_flows = min(flows_by_device.values(), key=_compute_mean_gbit)
    bottleneck = bottleneck_flows[0]
    total_bytes = sum(flow.receiver.gbit for flow in flows) * 1e9 / 8 * request.duration_s
    segment_count = total_bytes / request.networks[0].mtu
    retransmit_count = sum(flow.sender.retransmits or 0 for flow in flows)
    busy_cores = request.streams * max(end.cpu_fraction for end in bottleneck)
    return ThroughputSample(
        *link,
        gbit=round(len(flows) * _compute_mean_gbit(bottleneck_flows), 6),
        cpu_limited=bottleneck.is_cpu_limited,
        loss=round(min(1.0, retransmit_count / max(segment_count, 1)), 6),
        cpu_starved=any(flow.is_cpu_starved for flow in flows),
        background_gbit=len(flows) * max(end.background_gbit for end in bottleneck) / len(bottleneck_flows),
        core_gbit=round(bottleneck.receiver.gbit / busy_cores, 3) if busy_cores else 0.0,
        min_stream_ratio=bottleneck.receiver.min_stream_ratio,
    )
