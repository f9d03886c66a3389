"""The requests with which the leader opens, connects and tests a set of RDMA links at once."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from netpick.model import addresses
from netpick.model.rdma import RdmaEndpoint
from netpick.rdma import prober
from netpick.rdma.prober import EndpointConfig, EndpointResult, StepName, StepRequest
from netpick.rendezvous import LeaderSession, RequestType
from netpick.selection.rdma import rules
from netpick.selection.rdma.topology import EndpointPair, RdmaTopology

type _LinkSide = tuple[EndpointPair, int]  # a link, and the index of one of its two endpoints


class ProbeRound:
    """One queue pair at each end of `links`, with `timeout_s` for each step.

    With `for_throughput`, the queue pairs get buffers that are large enough to measure throughput.

    Attributes:
        failures: The result of each link that has failed. Later steps skip these links.
    """

    def __init__(
        self,
        session: LeaderSession,
        topology: RdmaTopology,
        links: Sequence[EndpointPair],
        timeout_s: float,
        for_throughput: bool,
    ) -> None:
        self._session = session
        self._timeout_s = timeout_s
        self.failures = {
            link: EndpointResult("mismatch", mismatch) for link in links if (mismatch := _find_mismatch(topology, link))
        }
        # Both are by node index, in the order of that node's workers.
        self._link_sides: defaultdict[int, list[_LinkSide]] = defaultdict(list)
        self._configs: defaultdict[int, list[EndpointConfig]] = defaultdict(list)
        self._open_results: dict[_LinkSide, EndpointResult] = {}
        for link in links:
            if link in self.failures:
                continue
            for side, endpoint in enumerate(link):
                self._link_sides[endpoint.node].append((link, side))
                self._configs[endpoint.node].append(_build_endpoint_config(topology, endpoint, for_throughput))

    def test_connectivity(self) -> None:
        """Open and connect the queue pairs, and write over them in both directions."""
        bodies = {index: tuple(configs) for index, configs in self._configs.items()}
        self._open_results = self._send_requests(prober.OPEN, bodies)
        self.run_step("connect")
        self.run_step("test_writes")

    def run_step(self, name: StepName, sides: Sequence[int] = (0, 1)) -> dict[_LinkSide, EndpointResult]:
        """Run the step `name` at the given `sides` of each link that has not failed."""
        bodies = {}
        for index, link_sides in self._link_sides.items():
            peer_addresses = tuple(
                self._open_results[link, 1 - side].address if side in sides and link not in self.failures else ""
                for link, side in link_sides
            )
            if any(peer_addresses):
                bodies[index] = StepRequest(name, peer_addresses, self._timeout_s)
        return self._send_requests(prober.STEP, bodies)

    def _send_requests(
        self, request_type: RequestType[Any, Any], bodies: Mapping[int, Any]
    ) -> dict[_LinkSide, EndpointResult]:
        """Send `bodies` to their nodes, update `failures`, and return each endpoint's result."""
        replies = self._session.send_requests(request_type, bodies, prober.WORKER_TIMEOUT_S) if bodies else {}
        results: dict[_LinkSide, EndpointResult] = {}
        for index, reply in replies.items():
            results.update(zip(self._link_sides[index], reply, strict=True))
        for (link, _), result in results.items():
            # "not-checked" takes precedence: if the probe failed at one end, a timeout at the other proves nothing.
            if result.outcome == "not-checked" or (result.outcome != "passed" and link not in self.failures):
                self.failures[link] = result
        return results


def _build_endpoint_config(topology: RdmaTopology, endpoint: RdmaEndpoint, for_throughput: bool) -> EndpointConfig:
    """Return the parameters with which NCCL would open `endpoint`."""
    node, port, gid = topology.nodes[endpoint.node], topology.get_port(endpoint), topology.get_gid(endpoint)

    def get_unsigned_setting(name: str) -> int:
        return max(node.get_integer_setting(name, 0), 0)

    return EndpointConfig(
        device=port.device,
        port=port.number,
        gid_index=endpoint.gid_index,
        gid=gid.address if gid else "",
        pkey_index=node.get_integer_setting("NCCL_IB_PKEY", 0),
        pkey_value=get_unsigned_setting("NCCL_IB_PKEY_VALUE") if rules.is_nccl_at_least(node, 2, 31) else 0,
        service_level=get_unsigned_setting("NCCL_IB_SL") & 0xFF,
        traffic_class=get_unsigned_setting("NCCL_IB_TC") & 0xFF,
        for_throughput=for_throughput,
    )


def _find_mismatch(topology: RdmaTopology, link: EndpointPair) -> str:
    """Return the incompatible link layers or address families of `link`, or "" if its endpoints are compatible."""
    if len({topology.get_port(endpoint).link_layer for endpoint in link}) > 1:
        return "InfiniBand and RoCE"
    families = {addresses.is_v6(gid.address) for gid in map(topology.get_gid, link) if gid}
    return "IPv4 and IPv6" if len(families) > 1 else ""
