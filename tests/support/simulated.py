"""Runs the real probe coordinator and decider on a simulated cluster.

This covers what network namespaces cannot: thousands of nodes, and hardware such as bonds and token buckets.
"""

import ipaddress
import math
import random
import time
from collections import Counter

from msgspec import Struct

from netpick.backends import BACKEND_RULES
from netpick.job import probe_loop
from netpick.model import ConnectFailure, Interface, ProbeResults
from netpick.model.probe_results import MAX_FAILURES_PER_NODE
from netpick.probe import requests
from netpick.probe.coordinator import ProbeCoordinator
from netpick.rendezvous.messages import encode_payload
from netpick.selection.decider import Decider
from tests.support.nodes import make_node, update_node

_START_TIME_S = 1.0  # of the simulated clock
_OFFLOAD_BATCH_GBIT = 0.0005  # offloads deliver data 64 KiB at a time
_BURST_SPEED_GBIT = 40  # the throughput until a token bucket is empty
_LOSSY_RETRANSMITS_PER_GBIT = 2500  # 3% of the segments
_RETRANSMISSION_TIMEOUT_S = 0.2  # only a longer test shows the stalls of a lossy network
_NODE_DEFAULTS = {
    "hostname_address": "127.0.1.1",
    "cpu_count": 8,
    "usable_cores": 8,
    "open_files": 1024,
    "max_open_files": 1 << 19,
    "probe_port": 40000,
}


class NetworkSpec(Struct):
    """One simulated network, which has an interface called `name` on every node.

    Attributes:
        gbit: The throughput of each interface.
        slow_pair: Two node indices, and the throughput between those nodes.
        node_gbit: The throughput of the nodes that differ from `gbit`, by node index.
        syn_dropping_nodes: The nodes that accept no connection, but can connect to others.
        blackholed_nodes: The nodes whose interface passes no traffic in either direction.
        link_down_nodes: Like `blackholed_nodes`, but they report the interface as down.
        rtt: The round-trip time in seconds.
        first_rtt: The round-trip time of the first connection, if a queue inflates it.
        outcome: How a connection to one of the faulty nodes fails.
        nominal_mbit: The speed that the interfaces report.
        uplink: Networks with the same non-empty value share their throughput.
        cpu_limited: Whether samples report that a CPU core was the limit.
        core_gbit: If set, the throughput at which a stream's thread uses a whole core.
        slow_path_gbit: If set, the throughput of the path that a quarter of the source ports take.
        lossy_gbit: If set, the network loses packets, and this is its throughput in a long test.
        flow_cap_gbit: If set, the maximum throughput of one TCP connection.
        bond_member_count: The members of a bond, which hashes each connection to one of them.
        burst_gbit: The size of each sender's token bucket. That much data passes at 40 Gbit/s.
        background_share: The fraction of the throughput that background traffic takes.
        recovers_after_s: The time from which the faulty nodes accept connections.
        self_rejecting_nodes: The nodes that cannot connect to their own address.
    """

    name: str
    gbit: float = 1.0
    slow_pair: tuple = ()
    node_gbit: dict = {}
    syn_dropping_nodes: tuple = ()
    blackholed_nodes: tuple = ()
    link_down_nodes: tuple = ()
    rtt: float = 0.0
    first_rtt: float = 0.0
    outcome: str = "dropped"
    nominal_mbit: int = 0
    mtu: int = 1500
    uplink: str = ""
    cpu_limited: bool = False
    core_gbit: float = 0.0
    slow_path_gbit: float = 0.0
    lossy_gbit: float = 0.0
    flow_cap_gbit: float = 0.0
    bond_member_count: int = 1
    burst_gbit: float = 0.0
    background_share: float = 0.0
    recovers_after_s: float = math.inf
    self_rejecting_nodes: tuple = ()


def make_address(network_index, node_index):
    """Return a node's address in 10.`network_index`.0.0/16. Node 0 has the first host address."""
    return str(ipaddress.IPv4Address((10 << 24) + (network_index << 16) + node_index + 1))


def override_all_nodes(**fields):
    """Return a `node_overrides` function that gives every node the same `fields`."""
    return lambda node_index: fields


def override_settings(**variables):
    """Return a `node_overrides` function that sets the environment `variables` on every node."""
    return override_all_nodes(settings=variables)


def resolve_hostnames_to(network_index, **fields):
    """Return a `node_overrides` function that makes network `network_index` the default of Gloo, and sets `fields`."""
    return lambda node_index: {"hostname_address": make_address(network_index, node_index), **fields}


def make_nodes(node_count, specs, node_overrides=lambda node_index: {}):
    """Return `node_count` nodes that are on all networks of `specs`.

    `node_overrides` maps a node's index to the fields that differ from the defaults, as `update_node` takes them.
    """
    nodes = []
    for node_index in range(node_count):
        interfaces = [Interface("lo", ("127.0.0.1",), prefix=8, index=1)]
        interfaces += [_make_interface(spec, network_index, node_index) for network_index, spec in enumerate(specs)]
        peer_index = 1 if node_index == 0 else 0
        fields = {
            **_NODE_DEFAULTS,
            "rank": node_index,
            "machine_id": f"m{node_index}",
            "routes": {make_address(network_index, peer_index): spec.name for network_index, spec in enumerate(specs)},
            "store_address": make_address(0, 0) if node_index else "",
        }
        node = make_node(f"node{node_index}", tuple(interfaces))
        nodes.append(update_node(node, **fields | node_overrides(node_index)))
    return tuple(nodes)


def _make_interface(spec, network_index, node_index):
    return Interface(
        spec.name,
        (make_address(network_index, node_index),),
        prefix=16,
        index=network_index + 2,
        mtu=spec.mtu,
        mbit=spec.nominal_mbit,
        is_up=node_index not in spec.link_down_nodes,
        sysfs_mbit=spec.nominal_mbit,
    )


class SimulatedSession:
    """A `LeaderSession` that computes every node's reply from `specs`, and counts what a real store would carry.

    `noise` is the probability that a sample is a low outlier. Only half of the outliers are marked as CPU-starved.

    Attributes:
        now: The simulated clock, which failed connectivity checks and throughput tests advance.
        notices: The `elapsed_s` and the diagnosis of each broadcast warning.
        simulation_s: The real time spent on computing replies.
    """

    def __init__(self, node_count, specs, noise=0.0, seed=0):
        self.node_count = node_count
        self.specs = specs
        self.noise = noise
        self.random = random.Random(seed)
        self.request_count = 0
        self.throughput_test_count = 0
        self.path_scan_count = 0
        self.max_request_bytes = 0
        self.simulation_s = 0.0
        self.now = _START_TIME_S
        self.notices = []
        self._used_burst_gbit = Counter()  # by network name and sender

    def __len__(self):
        return self.node_count

    @property
    def elapsed_s(self):
        """The simulated time since the session was created."""
        return self.now - _START_TIME_S

    def broadcast_warning(self, diagnosis):
        self.notices.append((self.elapsed_s, diagnosis))

    def broadcast_request(self, request_type, body, work_timeout_s=0):
        return self.send_requests(request_type, dict.fromkeys(range(self.node_count), body))

    def send_requests(self, request_type, bodies, work_timeout_s=0):
        """Return the reply to each of `bodies`. Both are keyed by node index."""
        start_time = time.monotonic()
        first_body = next(iter(bodies.values()))
        self.request_count += 1
        self.max_request_bytes = max(self.max_request_bytes, len(encode_payload(first_body)))
        if request_type is requests.CHECK_CONNECTIVITY:
            replies = {
                node_index: tuple(self.check_network(node_index, body, network.targets) for network in body.networks)
                for node_index, body in bodies.items()
            }
            if any(report.failed_count for reply in replies.values() for report in reply):
                self.now += first_body.timeout_s
        elif request_type is requests.TEST_PATHS:
            self.path_scan_count += 1
            replies = {
                node_index: tuple(self._scan_paths(flow, body.port_count) for flow in body.flows if flow.peer)
                for node_index, body in bodies.items()
            }
        else:
            self.throughput_test_count += 1
            self.now += first_body.duration_s
            replies = self._run_throughput_test(bodies)
        self.simulation_s += time.monotonic() - start_time
        return replies

    def check_network(self, node_index, request, targets):
        """Return the report of the node at `node_index` on connecting to `targets`, which are on one network."""
        spec = self._get_spec(targets[0].address)
        has_all_nodes = len(targets) == self.node_count
        targets_by_node = targets if has_all_nodes else {target.node_index: target for target in targets}
        source = targets_by_node[node_index]
        if node_index in spec.self_rejecting_nodes and source.rank_count != 1:
            is_required = source.rank_count > 1
            failure = ConnectFailure(node_index, node_index, "rejected", is_required)
            return requests.ConnectivityReport(int(is_required), 0, (failure,))

        rules = BACKEND_RULES[request.backend]
        failing_nodes = [
            peer_index
            for peer_index in self._list_unreachable_nodes(spec, node_index, request, targets)
            if peer_index != node_index
            and (has_all_nodes or peer_index in targets_by_node)
            and rules.initiates_connection(source.address, targets_by_node[peer_index].address)
        ]
        if request.retry_policy == "quick" or not failing_nodes:
            rtt = spec.rtt if request.retry_policy == "timed" else spec.first_rtt or spec.rtt
            return requests.ConnectivityReport(
                pending_count=len(failing_nodes), rtt=rtt, master_port_open=not failing_nodes
            )
        reported_nodes = failing_nodes[:MAX_FAILURES_PER_NODE]
        failures = tuple(ConnectFailure(node_index, peer_index, spec.outcome) for peer_index in reported_nodes)
        return requests.ConnectivityReport(len(failing_nodes), 0, failures)

    def _scan_paths(self, flow, port_count):
        slow_gbit = self._get_spec(flow.peer.address).slow_path_gbit
        return requests.PathStats(port_count, port_count // 4 if slow_gbit else 0, slow_gbit=slow_gbit)

    def _get_spec(self, address):
        return self.specs[int(address.split(".")[1])]

    def _list_unreachable_nodes(self, spec, node_index, request, targets):
        """Return the nodes that the node at `node_index` cannot connect to before `request` times out."""
        if self.elapsed_s + request.timeout_s >= spec.recovers_after_s:
            return []
        isolated_nodes = [*spec.blackholed_nodes, *spec.link_down_nodes]
        if node_index in isolated_nodes:
            return [target.node_index for target in targets]
        return [*spec.syn_dropping_nodes, *isolated_nodes]

    def _run_throughput_test(self, bodies):
        """Return each node's statistics for the flows in its item of `bodies`."""
        flow_specs, flow_senders = {}, {}
        for node_index, body in bodies.items():
            for flow in body.flows:
                if flow.peer:
                    flow_specs[flow.first_stream_id] = self._get_spec(flow.peer.address)
                if flow.is_sender:
                    flow_senders[flow.first_stream_id] = node_index

        replies = {}
        for node_index, body in bodies.items():
            active_specs = [flow_specs[flow.first_stream_id] for flow in body.flows]
            replies[node_index] = tuple(
                self._simulate_sender(spec, body)
                if flow.is_sender
                else self._simulate_receiver(spec, body, active_specs, flow_senders[flow.first_stream_id], node_index)
                for flow, spec in zip(body.flows, active_specs, strict=True)
            )
        return replies

    def _simulate_sender(self, spec, request):
        retransmits = int(spec.gbit * request.duration_s * _LOSSY_RETRANSMITS_PER_GBIT) if spec.lossy_gbit else 0
        return requests.FlowStats(retransmits=retransmits)

    def _simulate_receiver(self, spec, request, active_specs, sender, receiver):
        """Return the statistics of one flow on `spec`. `active_specs` has the network of each flow of `receiver`."""
        capacity_gbit = self._compute_capacity_gbit(spec, request, active_specs, sender, receiver)
        gbit = min(capacity_gbit * (1 - spec.background_share), request.stream_count * (spec.flow_cap_gbit or math.inf))
        if spec.lossy_gbit and request.duration_s > _RETRANSMISSION_TIMEOUT_S:
            gbit = spec.lossy_gbit

        burst_volume_gbit = _BURST_SPEED_GBIT * request.duration_s
        if spec.burst_gbit - self._used_burst_gbit[spec.name, sender] > burst_volume_gbit * request.warmup_fraction:
            gbit = _BURST_SPEED_GBIT
        self._used_burst_gbit[spec.name, sender] += burst_volume_gbit

        batch_count = gbit * request.duration_s / _OFFLOAD_BATCH_GBIT
        if batch_count < 1 and self.random.random() > batch_count:
            gbit = 0.0  # no second batch arrived in time

        is_outlier = self.random.random() < self.noise
        gbit *= self.random.uniform(0.05, 0.9) if is_outlier else self.random.uniform(0.99, 1.01)
        starved_fraction = 0.5 if is_outlier and self.random.random() < 0.5 else 0.0
        cpu_fraction = gbit / request.stream_count / spec.core_gbit if spec.core_gbit else float(spec.cpu_limited)
        return requests.FlowStats(
            gbit,
            cpu_fraction,
            starved_fraction,
            background_gbit=capacity_gbit * spec.background_share,
            min_stream_ratio=spec.slow_path_gbit / spec.gbit
            if spec.slow_path_gbit and request.stream_count > 1
            else 1.0,
        )

    def _compute_capacity_gbit(self, spec, request, active_specs, sender, receiver):
        """Return the share of the link from `sender` to `receiver` that one flow on `spec` has."""
        capacity_gbit = min(spec.node_gbit.get(node_index, spec.gbit) for node_index in (sender, receiver))
        if {sender, receiver} == set(spec.slow_pair[:2]):
            capacity_gbit = spec.slow_pair[2]
        if spec.uplink:
            capacity_gbit /= len({other.name for other in active_specs if other.uplink == spec.uplink})
        direction_count = 2 if any(flow.is_sender for flow in request.flows) else 1
        capacity_gbit /= active_specs.count(spec) // direction_count  # a rail with several shares has a flow for each
        if spec.bond_member_count > 1:
            used_members = {self.random.randrange(spec.bond_member_count) for _ in range(request.stream_count)}
            capacity_gbit *= len(used_members) / spec.bond_member_count
        return capacity_gbit


def run_probe_loop(nodes, session, full_check=False, **job_fields):
    """Return the complete probe results for `nodes`. `job_fields` are fields of `ProbeResults`, such as `backend`."""
    initial_results = ProbeResults(nodes, master="node0", **job_fields)
    coordinator = ProbeCoordinator(session, initial_results, lambda: session.now)
    return probe_loop.run_probe_loop(coordinator, Decider(initial_results, full_check))


def simulate_probes(
    node_count, specs, node_overrides=lambda node_index: {}, session=None, full_check=False, **job_fields
):
    """Return the complete probe results for the cluster that `make_nodes` builds. By default there is no noise."""
    nodes = make_nodes(node_count, specs, node_overrides)
    return run_probe_loop(nodes, session or SimulatedSession(node_count, specs), full_check, **job_fields)


def simulate_decision(
    node_count, specs, node_overrides=lambda node_index: {}, session=None, full_check=False, **job_fields
):
    """Return the decision for the results that `simulate_probes` gives with the same arguments."""
    results = simulate_probes(node_count, specs, node_overrides, session, full_check, **job_fields)
    return Decider(results, full_check).make_decision(results)


def get_effective_variables(decision, node_index=0):
    """Return the variables that the job would start with on the node at `node_index`."""
    node_config = decision.node_configs[node_index]
    return node_config.kept_variables | node_config.new_values


def get_chosen_labels(decision):
    return [row.network.label for row in decision.rows if row.chosen]


def get_ifname(decision, backend, node_index=0):
    """Return the effective NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME, by `backend`, or None if it is unset."""
    return get_effective_variables(decision, node_index).get(f"{backend.upper()}_SOCKET_IFNAME")


def get_interface_lists(decision):
    """Return NCCL's and Gloo's comma-separated interfaces on node 0, without NCCL's exact-match prefix."""
    variables = get_effective_variables(decision)
    return variables["NCCL_SOCKET_IFNAME"].lstrip("="), variables["GLOO_SOCKET_IFNAME"]
