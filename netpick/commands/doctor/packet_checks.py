"""Finds out where the packets of a failed connection are lost: in the network, or in the receiver's firewall."""

import asyncio
import os

from netpick.commands.doctor import packet_capture
from netpick.commands.doctor.packet_capture import CaptureRequest, CaptureResult
from netpick.diagnostics.codes import Code
from netpick.host import pod
from netpick.launch import Launch
from netpick.model import ConnectFailure, Diagnosis, Network, ProbeResults
from netpick.model.doctor_report import CheckResults
from netpick.model.text import format_list
from netpick.net.event_loop import EventLoop
from netpick.probe.coordinator import ProbeCoordinator
from netpick.selection.decider import Decision
from netpick.selection.search import ConnectivityIndex
from netpick.store.connections import is_process_listening

_LISTENER_POLL_INTERVAL_S = 1.0
_CAPTURE_INTERVAL_S = 10.0
_PREPARE_TIMEOUT_S = 30
_CAPTURE_TIMEOUT_S = 10
_MAX_NETWORKS = 3
# With these causes the destination address itself is wrong, so tracing its packets adds nothing.
_WRONG_ADDRESS_CAUSES = (Code.NETWORK_NAT, Code.NETWORK_SECONDARY_ADDRESS)


class MasterPortMonitor:
    """Captures SYNs for the master port while the leader waits for the other nodes.

    It cannot run after the rendezvous has failed, because by then the other nodes have stopped connecting.
    """

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._last_capture: CaptureResult | None = None
        self._is_stopped = False

    def start(self, loop: EventLoop) -> None:
        """Start capturing on `loop`, if this process may become the leader of a multi-node job."""
        if self._launch.endpoint.is_leader is not False and not self._launch.is_single_node:
            loop.spawn(self._capture_periodically(loop))

    def stop(self) -> None:
        self._is_stopped = True

    def get_results(self, node_name: str, has_other_node_joined: bool) -> CheckResults:
        """Return what the last capture shows about the missing nodes. `node_name` is this node's name."""
        capture, port = self._last_capture, self._launch.endpoint.port
        if capture is None:
            return CheckResults()
        if capture.skip_reason:
            note = f"Whether SYNs for port {port} reach {node_name}: {capture.skip_reason}."
            return CheckResults(not_checked=(note,))
        if capture.unanswered_sources:
            subject = f"SYNs for port {port} from {format_list(capture.unanswered_sources)}"
            return CheckResults((_diagnose_host_firewall(subject, node_name),))
        if has_other_node_joined:  # so the port is open, and the rendezvous error says all that is known
            return CheckResults()
        headline = f"no SYN from a missing node was captured for port {port} on {node_name}."
        lines = (
            f"So {node_name}'s own firewall blocked no connection during the capture.",
            "The missing nodes may never have been started. If they were, check their output.",
        )
        return CheckResults((Diagnosis(Code.PACKETS_NEVER_ARRIVE, headline, lines, (node_name,)),))

    async def _capture_periodically(self, loop: EventLoop) -> None:
        """Capture whenever this process listens on the master port, until a capture is conclusive or impossible."""
        port = self._launch.endpoint.port
        await asyncio.sleep(_LISTENER_POLL_INTERVAL_S)
        while not self._is_stopped:
            if not is_process_listening(port, include_parents=False):
                await asyncio.sleep(_LISTENER_POLL_INTERVAL_S)
                continue
            capture = await loop.await_thread(
                lambda: packet_capture.capture_unanswered_syns(None, port, should_stop=lambda: self._is_stopped)
            )
            self._last_capture = capture
            if capture.skip_reason or capture.unanswered_sources:
                return
            await asyncio.sleep(_CAPTURE_INTERVAL_S)


def check_failed_networks(coordinator: ProbeCoordinator, decision: Decision) -> CheckResults:
    """Examine one failed connection on each of the first _MAX_NETWORKS networks that drop packets."""
    results = coordinator.results
    connectivity = ConnectivityIndex(results, results.backend if decision.fault else decision.backend)
    network_checks: list[CheckResults] = []
    for row in decision.rows:
        if len(network_checks) == _MAX_NETWORKS:
            break
        check = connectivity.get_check(row.network)
        if check is None or row.cause in _WRONG_ADDRESS_CAUSES:
            continue
        first_failures: dict[str, ConnectFailure] = {}
        for failure in check.failures:
            if failure.is_required and failure.src != failure.dst:
                first_failures.setdefault(failure.outcome, failure)
        if "big-frames" in first_failures:
            network_checks.append(_report_path_mtu(results, row.network, first_failures["big-frames"], check.path_mtu))
        elif "dropped" in first_failures and not row.network.misrouted_nodes:
            network_checks.append(_trace_syns(coordinator, row.network, first_failures["dropped"]))
    return sum(network_checks, CheckResults())


def _report_path_mtu(results: ProbeResults, network: Network, failure: ConnectFailure, path_mtu: int) -> CheckResults:
    """Report the `path_mtu` of an MTU black hole between the nodes of `failure`. It is 0 if it is unknown."""
    if not path_mtu:
        note = f"The path MTU of {network.label}: no frame size could be tested, or none passed."
        return CheckResults(not_checked=(note,))
    sender, receiver = results.nodes[failure.src].name, results.nodes[failure.dst].name
    headline = f"on {network.label}, the largest frame that passes between {sender} and {receiver} is {path_mtu} bytes."
    fix = f"Set that interface's MTU to {path_mtu} on every node, or raise the switch's MTU to {network.mtu}."
    return CheckResults((Diagnosis(Code.PACKETS_LARGEST_FRAME, headline, (fix,), (sender, receiver), network.label),))


def _trace_syns(coordinator: ProbeCoordinator, network: Network, failure: ConnectFailure) -> CheckResults:
    """Repeat the connection of `failure`, and report whether its SYNs reach the receiver."""
    nodes = coordinator.results.nodes
    sender, receiver = nodes[failure.src].name, nodes[failure.dst].name
    capture = _capture_connection(coordinator, network, failure)
    if capture.skip_reason:
        note = f"Whether {sender}'s dropped SYNs reach {receiver} on {network.label}: {capture.skip_reason}."
        return CheckResults(not_checked=(note,))
    subject = f"{sender}'s SYNs on {network.label}"
    if capture.unanswered_sources:
        return CheckResults((_diagnose_host_firewall(subject, receiver, network.label),))
    if capture.answered_sources:  # so it is the other direction that fails
        headline = f"{subject} reach {receiver} and get a SYN-ACK, but the connection fails."
        lines = (
            "So the replies are dropped on the way back.",
            f"Check the path from {receiver} to {sender}, and {sender}'s inbound rules and rp_filter.",
        )
        return CheckResults((Diagnosis(Code.PACKETS_REPLIES_LOST, headline, lines, (sender, receiver), network.label),))
    headline = f"{subject} never reach {receiver}."
    fix = "Check security groups, switch ACLs, cables and the sender's outbound rules."
    if pod.has_pod_network(os.environ):
        fix = "Check the NetworkPolicies that select these pods."
    lines = ("So they are dropped in the network, or were never sent.", fix)
    return CheckResults((Diagnosis(Code.PACKETS_NEVER_ARRIVE, headline, lines, (sender, receiver), network.label),))


def _capture_connection(coordinator: ProbeCoordinator, network: Network, failure: ConnectFailure) -> CaptureResult:
    """Return what node `failure.dst` captures while node `failure.src` connects to it on `network`."""
    session = coordinator.session
    replies = session.send_requests(packet_capture.PREPARE_CAPTURE, {failure.dst: True}, _PREPARE_TIMEOUT_S)
    if skip_reason := replies[failure.dst]:
        return CaptureResult(skip_reason=skip_reason)
    target = coordinator.get_target(network, failure.dst)
    requests = {
        failure.src: CaptureRequest(target, is_sender=True),
        failure.dst: CaptureRequest(target, is_sender=False),
    }
    return session.send_requests(packet_capture.RUN_CAPTURE, requests, _CAPTURE_TIMEOUT_S)[failure.dst]


def _diagnose_host_firewall(subject: str, node_name: str, network: str = "") -> Diagnosis:
    """Return `packets-host-firewall` for SYNs that reached `node_name`. `subject` describes those SYNs."""
    headline = f"{subject} reach {node_name}, but get no SYN-ACK."
    fix = "Check its nftables, iptables, ufw or firewalld rules, and rp_filter."
    if pod.has_pod_network(os.environ):
        fix = "Check the NetworkPolicies that select this pod, and the rules that a sidecar has installed in it."
    lines = (f"So {node_name}'s own firewall drops or rejects them.", fix)
    return Diagnosis(Code.PACKETS_HOST_FIREWALL, headline, lines, (node_name,), network)
