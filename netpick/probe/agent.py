"""Handles the leader's probe requests on one node."""

import functools
import time
from collections.abc import Mapping

from msgspec.structs import replace

from netpick import host, rdma
from netpick.backends import nccl
from netpick.host import comm_id, interfaces, routes
from netpick.model import Node, addresses
from netpick.model.node_parts import CommId
from netpick.net.event_loop import EventLoop
from netpick.options import Options
from netpick.output import log
from netpick.probe import requests, throughput_test
from netpick.probe.connectivity_check import ConnectivityChecker
from netpick.probe.listener import ProbeListener
from netpick.probe.requests import (
    ConnectivityParams,
    ConnectivityReport,
    DescribeParams,
    FlowStats,
    PathParams,
    PathStats,
    ProbeTarget,
    ThroughputParams,
)
from netpick.rdma.prober import VerbsProber
from netpick.rendezvous import RequestHandlers

_FAST_LOOKUP_TIMEOUT_S = 0.3  # a working resolver is much faster, and an unresponsive one much slower
_COMM_ID_LOOKUP_TIMEOUT_S = 1.0  # a slower lookup proves nothing, and must not delay the job


class ProbeAgent:
    """Provides the `handlers` for the requests of `netpick.probe.requests` and for the RDMA probe.

    It opens no socket before `describe_node`, which the leader requests of only one process on each node.
    """

    def __init__(self, loop: EventLoop, environ: Mapping[str, str], options: Options) -> None:
        self._loop = loop
        self._environ = environ
        self._options = options
        self.handlers: RequestHandlers = {
            requests.GET_NODE_INFO: lambda _: self._node,
            requests.DESCRIBE_NODE: self.describe_node,
            requests.CHECK_CONNECTIVITY: self._check_connectivity,
            requests.MEASURE_PATH_MTU: self._measure_path_mtu,
            requests.MEASURE_THROUGHPUT: self._measure_throughput,
            requests.TEST_PATHS: self._test_paths,
            **VerbsProber(loop, environ).handlers,
        }

    def describe_node(self, params: DescribeParams) -> Node:
        """Open the probe listener, and return this node's description with its routes and name lookups."""
        loop, master_addr = self._loop, self._environ.get("MASTER_ADDR")
        hostname_lookup = loop.start_thread(interfaces.resolve_own_hostname)
        master_lookup = loop.start_thread(
            lambda: tuple(interfaces.resolve_hostname(master_addr)) if master_addr else ()
        )
        node = self._node  # read while the lookups run

        self._token = bytes.fromhex(params.token)
        self._listener = ProbeListener(loop, self._token, params.node_index)
        self._checker = ConnectivityChecker(loop, self._listener, self._token, params.node_index)
        log.debug("probe listener of node index %d is on port %d", params.node_index, self._listener.port)
        node = routes.add_routes(node, params.leader_addresses)

        # A slow lookup is worth waiting for only if it may give Gloo an address that no interface name selects.
        needs_hostname = _has_address_not_selectable_by_name(node)
        hostname_timeout_s = requests.SLOW_LOOKUP_TIMEOUT_S if needs_hostname else _FAST_LOOKUP_TIMEOUT_S
        started_at = time.monotonic()
        lookups = replace(
            node.lookups,
            hostname_address=loop.wait_for_future(hostname_lookup, started_at + hostname_timeout_s),
            master_addresses=loop.wait_for_future(master_lookup, started_at + _FAST_LOOKUP_TIMEOUT_S),
            comm_id=self._resolve_comm_id(node),
        )
        return replace(node, tcp=replace(node.tcp, probe_port=self._listener.port), lookups=lookups)

    @functools.cached_property
    def _node(self) -> Node:
        return rdma.add_inventory(host.describe_node(self._environ, self._options), self._environ)

    def _resolve_comm_id(self, node: Node) -> CommId | None:
        """Return what NCCL_COMM_ID resolves to on `node`, or None if it is unset or the lookup times out."""
        value = node.settings.get(nccl.COMM_ID_VARIABLE)
        if value is None:
            return None
        return self._loop.call_in_thread(lambda: comm_id.resolve_comm_id(value), _COMM_ID_LOOKUP_TIMEOUT_S)

    def _check_connectivity(self, params: ConnectivityParams) -> tuple[ConnectivityReport, ...]:
        reports = self._checker.check_connectivity(params)
        log.debug(
            "local connectivity check (%s, %s): (failed, pending) by network: %s",
            params.backend,
            params.retry_policy,
            [(report.failed_count, report.pending_count) for report in reports],
        )
        return reports

    def _measure_path_mtu(self, target: ProbeTarget) -> int:
        path_mtu = self._checker.measure_path_mtu(target)
        log.debug("path MTU to %s: %d, with an interface MTU of %d", target.address, path_mtu, target.mtu)
        return path_mtu

    def _measure_throughput(self, params: ThroughputParams) -> tuple[FlowStats, ...]:
        flow_stats = throughput_test.run_throughput_test(self._loop, self._listener, self._token, params)
        for flow, stats in zip(params.flows, flow_stats, strict=True):
            log.debug(
                "local flow %d on %s: sender=%s gbit=%.3f cpu_fraction=%.2f retransmits=%s",
                flow.first_stream_id,
                flow.interface,
                flow.is_sender,
                stats.gbit,
                stats.cpu_fraction,
                stats.retransmits,
            )
        return flow_stats

    def _test_paths(self, params: PathParams) -> tuple[PathStats, ...]:
        from netpick.probe import path_test  # only doctor and bench need it

        path_stats = path_test.run_path_test(self._loop, self._listener, self._token, params)
        log.debug("local path tests: %s", path_stats)
        return path_stats


def _has_address_not_selectable_by_name(node: Node) -> bool:
    """Return whether `node` has a routable address other than the first address of an interface that is up."""
    for interface in node.interfaces:
        unselectable_addresses = interface.addresses[1:] if interface.is_up else interface.addresses
        if not all(map(addresses.is_local_only, unselectable_addresses)):
            return True
    return False
