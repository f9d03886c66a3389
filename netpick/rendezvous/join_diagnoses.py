"""Explains why the rendezvous is not complete, from what one process can observe. Reads local addresses and routes.

Each diagnosis states what was observed, the cause that this supports best, and its fix. The other possible causes are
in the catalog, which `netpick explain CODE` prints.
"""

import contextlib
import ipaddress
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from netpick.diagnostics.codes import Code
from netpick.host import interfaces, pod, routes
from netpick.host.files import read_text_or_empty
from netpick.host.interfaces import LocalAddress
from netpick.launch.spec import Launch, is_loopback_host
from netpick.model import Diagnosis, ParticipantInfo, addresses
from netpick.model.node_parts import DivertedRoute
from netpick.model.text import format_explain_hint, format_list, format_number_ranges
from netpick.node_name import get_node_name
from netpick.rendezvous import job_size, membership
from netpick.rendezvous.endpoint_status import STORE_STATUSES, UNREACHABLE_STATUSES, Endpoint, EndpointStatus
from netpick.rendezvous.messages import WaitStatus
from netpick.selection.diverted_routes import describe_diverted_route

ResolvedHosts = Mapping[str, list[str]]  # a hostname's addresses; a name is absent until its first lookup has finished

RANK_ZERO_NOT_JOINED = "Rank 0 has not called netpick.configure() yet, or never does."
_BYPASS_PROXY_ADVICE = (
    "Give the master's own address, and exclude this port from any proxy, tunnel or service mesh.",
    format_explain_hint(Code.RENDEZVOUS_PROXY),
)
_MISSING_RANKS_ADVICE = "Start the missing ranks. If they have started, their own logs say what they observe."
_USE_NETPICK_ADVICE = "Call netpick.configure() on every rank, or start every node with `netpick run`."
_NUMERIC_ADDRESS_ADVICE = "Give the master's numeric address, or correct the name in DNS or /etc/hosts."
_SHARED_NETWORK_ADVICE = (
    "If rank 0 has an address on one of those networks, give that as the master address. Its own log lists them."
)
_ARP_FLAG_COMPLETE = 0x2  # ATF_COM in /proc/net/arp
_MAX_STORE_STALL_S = 30.0  # an unresponsive DNS server can stall a healthy store for most of this
_MAX_LISTED_ENDPOINTS = 4
_MAX_LISTED_ADDRESSES = 6


class _StatusDescription(NamedTuple):
    code: Code
    observation: str  # follows "HOST:PORT"
    advice: tuple[str, ...] = ()


# In order of priority: the most informative status comes first.
_STATUS_DESCRIPTIONS = {
    EndpointStatus.JOB_RENDEZVOUS: _StatusDescription(
        Code.LAUNCH_MISSING, "has a job's rendezvous, which this command does not join"
    ),
    EndpointStatus.STORE_IN_USE: _StatusDescription(
        Code.LAUNCH_SKIPPED, "has a store without netpick", (RANK_ZERO_NOT_JOINED,)
    ),
    EndpointStatus.NO_LEADER: _StatusDescription(
        Code.LAUNCH_MISSING, "has a store, but rank 0 has not joined it", (RANK_ZERO_NOT_JOINED, "Check its log.")
    ),
    EndpointStatus.LEADER_FOUND: _StatusDescription(
        Code.LAUNCH_MISSING, "had a rendezvous that has ended", (RANK_ZERO_NOT_JOINED,)
    ),
    EndpointStatus.PROTOCOL_MISMATCH: _StatusDescription(
        Code.RENDEZVOUS_UNEXPECTED_PEER,
        "responds, but not with the TCPStore protocol",
        ("Another program holds that port.", "Choose another MASTER_PORT."),
    ),
    EndpointStatus.CLOSED: _StatusDescription(
        Code.RENDEZVOUS_PROXY,
        "accepts the connection and then closes it",
        ("A proxy does that while its backend is down.", *_BYPASS_PROXY_ADVICE),
    ),
    EndpointStatus.NO_RESPONSE: _StatusDescription(
        Code.RENDEZVOUS_PROXY,
        "accepts the connection and then does not respond",
        ("A proxy does that while it cannot reach its backend.", *_BYPASS_PROXY_ADVICE),
    ),
    EndpointStatus.REFUSED: _StatusDescription(Code.RENDEZVOUS_REFUSED, "refuses the connection"),
    EndpointStatus.REJECTED: _StatusDescription(Code.RENDEZVOUS_REJECTED, "is reported unreachable"),
    EndpointStatus.DROPPED: _StatusDescription(Code.RENDEZVOUS_DROPPED, "does not respond: the connection timed out"),
    EndpointStatus.NO_ROUTE: _StatusDescription(Code.RENDEZVOUS_NO_ROUTE, "has no route from here"),
}


class _Explanation(NamedTuple):
    code: Code
    lines: Sequence[str]
    has_evidence: bool  # something indicates a fault, and not only a rank that is slow to start


def diagnose_unreachable_leader(
    launch: Launch,
    resolved: ResolvedHosts,
    statuses: Mapping[Endpoint, EndpointStatus],
    side_port: int | None,
    waited_s: float,
) -> WaitStatus:
    """Explain why this participant has found no leader in `waited_s` seconds.

    Args:
        launch: This process's launch.
        resolved: The addresses of the master's hostnames.
        statuses: The latest observation of each endpoint that was tried.
        side_port: The port that `doctor` and `bench` use if a job holds the master port, and otherwise None.
        waited_s: The time since this process began to wait.
    """
    hostname, master_host = get_node_name(), launch.endpoint.hosts[0]
    master = addresses.format_host_port(master_host, launch.endpoint.port)
    waiting_for = f"{'node' if launch.ranks.per_node else 'rank'} 0 at {master}"
    headline = f"{hostname} has not reached the master, {master}, in {waited_s:.0f} s."
    endpoints = _sort_endpoints_by_relevance(statuses, launch.endpoint.port, side_port)
    lines = [
        f"{addresses.format_host_port(*endpoint)} {_STATUS_DESCRIPTIONS[statuses[endpoint]].observation}."
        for endpoint in endpoints[:_MAX_LISTED_ENDPOINTS]
    ]

    has_found_store = any(statuses[endpoint] in STORE_STATUSES for endpoint in endpoints)
    if not has_found_store and not any(resolved.values()):
        if master_host in resolved:
            lines.append(f"The name {master_host} does not resolve.")
        else:
            lines.append(f"The resolver has not responded for {master_host}.")
        diagnosis = Diagnosis(Code.RENDEZVOUS_UNRESOLVED, headline, (*lines, *_advise_on_unresolved_name(master_host)))
        return WaitStatus(waiting_for, diagnosis, has_evidence=True)
    if not endpoints:
        return WaitStatus(waiting_for, Diagnosis(Code.RENDEZVOUS_DROPPED, headline))

    host, port = endpoints[0]
    if port == side_port:
        lines.append(
            f"Port {launch.endpoint.port} is in use there, so this command uses port {port} for its rendezvous."
        )
    explanation = _explain_endpoint(launch, host, port, statuses[host, port], waited_s)
    if explanation.code == Code.RENDEZVOUS_LOOPBACK:
        waiting_for += ", which is this node itself"
    lines += explanation.lines
    if launch.launcher == "mpirun":
        lines.append("Rank 0 is expected on mpirun's host. If it is elsewhere, pass -x NETPICK_MASTER=HOST.")
    diagnosis = Diagnosis(explanation.code, headline, tuple(lines), (hostname,))
    return WaitStatus(waiting_for, diagnosis, explanation.has_evidence)


def _advise_on_unresolved_name(master_host: str) -> list[str]:
    """Return the fix for a `master_host` that does not resolve. In a pod, that name comes from a headless Service."""
    if not pod.is_pod(os.environ):
        return [_NUMERIC_ADDRESS_ADVICE]
    lines = [
        "A pod's name resolves only while the pod is ready, and only if a headless Service matches its subdomain.",
        "Set publishNotReadyAddresses: true in that Service, or give every pod the leader's address as the master.",
    ]
    if master_host.partition(".")[0] != pod.get_short_hostname():
        return [*lines, "The leader's log has its address, and so does `kubectl get pods -o wide`."]
    address_list = format_list(map(str, interfaces.list_local_addresses()), _MAX_LISTED_ADDRESSES)
    return [*lines, f"This pod is the leader, and has {address_list or 'only a loopback address'}."]


def _sort_endpoints_by_relevance(
    statuses: Mapping[Endpoint, EndpointStatus], master_port: int, side_port: int | None
) -> list[Endpoint]:
    """Return the endpoints worth reporting, the most informative first.

    `side_port` counts only on a host where `master_port` is in use, and there it is the port that matters. A refused
    connection to one of this node's own addresses is the least informative.
    """
    hosts_with_port_in_use = {
        host
        for (host, port), status in statuses.items()
        if port == master_port and status not in (EndpointStatus.REFUSED, *UNREACHABLE_STATUSES)
    }

    def get_sort_key(endpoint: Endpoint) -> tuple[bool, bool, int]:
        host, port = endpoint
        is_refused_locally = statuses[endpoint] == EndpointStatus.REFUSED and interfaces.is_local_address(host)
        return port != side_port, is_refused_locally, list(_STATUS_DESCRIPTIONS).index(statuses[endpoint])

    endpoints = [(host, port) for host, port in statuses if port != side_port or host in hosts_with_port_in_use]
    return sorted(endpoints, key=get_sort_key)


def _explain_endpoint(launch: Launch, host: str, port: int, status: EndpointStatus, waited_s: float) -> _Explanation:
    """Return the likely causes of `status` at `host` and `port`, and their fixes."""
    code, _, advice = _STATUS_DESCRIPTIONS[status]
    if status in UNREACHABLE_STATUSES:
        return _Explanation(code, _explain_unreachable_host(host, port, status), has_evidence=True)
    if status == EndpointStatus.REFUSED:
        if interfaces.is_local_address(host) and not launch.endpoint.is_leader:
            return _explain_local_master(launch, host)
        return _explain_refused_connection(launch, port)
    if status == EndpointStatus.NO_RESPONSE:
        return _Explanation(code, advice, has_evidence=waited_s > _MAX_STORE_STALL_S)
    return _Explanation(code, advice, status in (EndpointStatus.PROTOCOL_MISMATCH, EndpointStatus.CLOSED))


def _explain_local_master(launch: Launch, address: str) -> _Explanation:
    """Explain a refused connection to the master's `address`, which belongs to this node."""
    if addresses.is_loopback(address):
        observation = f"{launch.endpoint.hosts[0]} is a loopback address ({address}) here. That is this node itself."
    else:
        observation = f"{address} is this node itself, and rank 0 has not started here."
    advice = "If rank 0 runs on another node, give every node an address of that one as the master address."
    ranks = launch.ranks
    rank_zero_is_elsewhere = ranks.per_node or ranks.local_rank not in (None, ranks.rank)
    lines = [observation, advice, *_suggest_first_scheduled_host(launch)]
    return _Explanation(Code.RENDEZVOUS_LOOPBACK, lines, has_evidence=rank_zero_is_elsewhere)


def _explain_refused_connection(launch: Launch, port: int) -> _Explanation:
    """Explain ECONNREFUSED from the master's `port`."""
    may_have_no_leader = launch.endpoint.is_leader is None  # the leader is whichever node owns the address
    foreign_master = "The master must be one of the job's own nodes. Nothing starts a store on a login node."
    if scheduler_advice := _suggest_first_scheduled_host(launch):
        lines = [foreign_master, *scheduler_advice]
    elif may_have_no_leader and not launch.endpoint.first_scheduled_host:
        lines = [foreign_master, "Unless that node is still starting, give every node the address of the first node."]
    else:
        lines = ["The host is up, but nothing listens on that port.", f"Start rank 0 on that host, with port {port}."]
    lines.append(format_explain_hint(Code.RENDEZVOUS_REFUSED))
    all_nodes_have_started = bool(launch.endpoint.first_scheduled_host)
    return _Explanation(Code.RENDEZVOUS_REFUSED, lines, has_evidence=may_have_no_leader or all_nodes_have_started)


def _suggest_first_scheduled_host(launch: Launch) -> list[str]:
    """Return the advice to use Slurm's first node as the master, if there is one and it is not the master already."""
    first_host = launch.endpoint.first_scheduled_host
    if not first_host or first_host in launch.endpoint.hosts:
        return []
    return [f"Slurm's first node is {first_host}. Give every node that name as the master address."]


def _explain_unreachable_host(host: str, port: int, status: EndpointStatus) -> list[str]:
    """Use the ARP cache and the routes to tell a firewall from a host that is down or on another network."""
    hostname, local_addresses = get_node_name(), interfaces.list_local_addresses()
    address_list = format_list(map(str, local_addresses), _MAX_LISTED_ADDRESSES)
    local_addresses_line = f"{hostname} has {address_list or 'only a loopback address'}."
    if status == EndpointStatus.NO_ROUTE:
        return [local_addresses_line, _SHARED_NETWORK_ADVICE]

    if route := _find_diverted_route(host):
        return describe_diverted_route(route, hostname)

    verb = "drops" if status == EndpointStatus.DROPPED else "rejects"
    source_address = interfaces.get_source_address(host)
    firewall_advice = f"Allow TCP {port} to {host} from {source_address or hostname} and the job's other nodes."
    if pod.has_pod_network(os.environ):
        firewall_advice = f"Allow TCP {port} to {host} from the job's other pods, in their NetworkPolicy."
    egress = next((local for local in local_addresses if local.address == source_address), None)
    arp_cache, explain_hint = _read_arp_cache(), format_explain_hint(_STATUS_DESCRIPTIONS[status].code)
    if arp_cache.get(host):
        cause = f"A host on this network has that address, so a firewall or security group {verb} the port."
        return [cause, firewall_advice, explain_hint]
    if host in arp_cache:
        network = f"{egress.interface}'s network" if egress else "its network"
        return [
            f"No host on {network} replies to ARP for that address. It is down or unplugged, or the address is wrong.",
            local_addresses_line,
            "Start that host, or give an address of rank 0 on one of those networks. Its own log lists them.",
        ]
    if egress and not any(_is_in_subnet(host, local) for local in local_addresses):
        return [
            f"{host} is on none of this node's networks, "
            f"so the connection was routed through {egress.interface} to a gateway.",
            local_addresses_line,
            _SHARED_NETWORK_ADVICE,
            explain_hint,
        ]
    return [f"If that host is up, a firewall or security group {verb} the port.", firewall_advice, explain_hint]


def _find_diverted_route(address: str) -> DivertedRoute | None:
    """Return the route to `address`, if it bypasses this node's interface in that subnet."""
    with contextlib.suppress(OSError):
        return next(iter(routes.find_diverted_routes(interfaces.list_interfaces(), [address])), None)
    return None


def _read_arp_cache() -> dict[str, bool]:
    """Return whether each IPv4 address in the kernel's ARP cache has replied. It is empty outside Linux."""
    rows = map(str.split, read_text_or_empty(Path("/proc/net/arp")).splitlines()[1:])
    return {address: bool(int(flags, 16) & _ARP_FLAG_COMPLETE) for address, _, flags, *_ in rows}


def _is_in_subnet(address: str, local: LocalAddress) -> bool:
    """Return whether `address` is in the subnet of `local`. An unknown prefix length is assumed to be a LAN's."""
    default_prefix = 64 if addresses.is_v6(address) else 24
    return addresses.is_same_subnet(addresses.normalize_address(address), local.address, local.prefix or default_prefix)


def diagnose_missing_ranks(
    launch: Launch,
    participants: Sequence[ParticipantInfo],
    resolved: ResolvedHosts,
    local_addresses: Sequence[LocalAddress],
    waited_s: float,
    idle_s: float,
) -> WaitStatus:
    """Explain, on the leader, why only `participants` have joined in `waited_s` seconds.

    `resolved` has the addresses of the master's hostnames, and `local_addresses` those of the leader's node.
    `idle_s` is the time since a process last joined.
    """
    leader = participants[0]
    if missing_ranks := membership.find_missing_ranks(participants):
        waiting_for = format_number_ranges(membership.get_rank_label(leader), missing_ranks)
    else:
        waiting_for = f"{leader.size - len(participants)} of {leader.size} nodes"
    headline = f"{waiting_for} did not reach {leader.name} on port {leader.store_port} in {waited_s:.0f} s."
    present_line = f"Present: {len(participants)} of {leader.size}, on {membership.format_node_names(participants)}."

    has_remote_participant = any(participant.node_id != leader.node_id for participant in participants)
    if launch.uses_agent_store:
        lines: Sequence[str] = (
            "torchrun has started them, but they have not called netpick.configure().",
            "Call it on every rank, before any slow step.",
        )
        explanation = _Explanation(Code.LAUNCH_MISSING, lines, has_evidence=False)
    elif has_remote_participant:
        explanation = _explain_some_nodes_missing(launch.endpoint.hosts[0], resolved)
    else:
        explanation = _explain_all_nodes_missing(launch, leader.name, resolved, local_addresses)
    size_lines = job_size.explain_excess_size(launch, os.environ, len(participants), missing_ranks, idle_s)
    if size_lines and not explanation.has_evidence:
        # A leader that no node has reached cannot rule out its own address or port, so that explanation stays.
        hint = format_explain_hint(explanation.code)
        lines = (*size_lines, hint) if has_remote_participant else (*explanation.lines, *size_lines)
        explanation = _Explanation(explanation.code, lines, has_evidence=True)
    suspect_nodes = () if has_remote_participant else (leader.name,)
    diagnosis = Diagnosis(explanation.code, headline, (present_line, *explanation.lines), suspect_nodes)
    return WaitStatus(waiting_for, diagnosis, explanation.has_evidence)


def _explain_some_nodes_missing(master_host: str, resolved: ResolvedHosts) -> _Explanation:
    """Explain missing ranks when other nodes have reached the leader at `master_host`."""
    lines = [
        "Other nodes have connected, so the master's address and port work.",
        _MISSING_RANKS_ADVICE,
    ]
    master_addresses = resolved.get(master_host, [])
    if not addresses.is_numeric(master_host) and not all(map(addresses.is_loopback, master_addresses)):
        lines.append(_format_name_resolution(master_host, master_addresses))
    return _Explanation(Code.LAUNCH_MISSING, lines, has_evidence=False)


def _explain_all_nodes_missing(
    launch: Launch, hostname: str, resolved: ResolvedHosts, local_addresses: Sequence[LocalAddress]
) -> _Explanation:
    """Explain missing ranks when no other node has reached the leader on `hostname`, which may itself be at fault."""
    master_host = launch.endpoint.hosts[0]
    master_addresses = resolved.get(master_host, [])
    for local in local_addresses:
        # The replies to the other nodes take the same route as traffic to an adjacent address.
        adjacent_address = local.address in master_addresses and _get_adjacent_address(local.address)
        if adjacent_address and (route := _find_diverted_route(adjacent_address)):
            return _Explanation(Code.LAUNCH_MISSING, describe_diverted_route(route, hostname), has_evidence=True)
    code, has_evidence = Code.LAUNCH_MISSING, True
    lines = ["No other node has connected to this port.", _MISSING_RANKS_ADVICE]
    if master_host in resolved and not any(resolved.values()):
        code = Code.RENDEZVOUS_UNRESOLVED
        lines += [f"The name {master_host} does not resolve here.", *_advise_on_unresolved_name(master_host)]
    elif is_loopback_host(master_host) and launch.ranks.per_node:  # every node then acts as the master
        code = Code.RENDEZVOUS_LOOPBACK
    elif launch.agent.uses_c10d and launch.endpoint.is_leader is None:
        lines.append(f"The endpoint, {master_host}, is this node itself. Every node needs the same endpoint.")
    else:
        all_nodes_have_started = bool(launch.endpoint.first_scheduled_host)
        owns_master_address = any(local.address in master_addresses for local in local_addresses)
        has_evidence = all_nodes_have_started or not owns_master_address
    lines += _describe_leader_addresses(hostname, master_host, master_addresses, local_addresses)
    if code == Code.LAUNCH_MISSING and pod.is_pod(os.environ) and not addresses.is_numeric(master_host):
        # The leader may resolve its own name through /etc/hosts, while DNS has no record of it.
        lines.append(f"If {master_host} does not resolve in the other pods, set publishNotReadyAddresses: true.")
    lines += _suggest_first_scheduled_host(launch)
    return _Explanation(code, lines, has_evidence)


def _get_adjacent_address(address: str) -> str:
    """Return a neighbor of `address` in its /30, other than a possible network or broadcast address."""
    parsed = ipaddress.ip_address(address)
    return str(parsed + 1 if int(parsed) % 4 < 2 else parsed - 1)


def _describe_leader_addresses(
    hostname: str, master_host: str, master_addresses: Sequence[str], local_addresses: Sequence[LocalAddress]
) -> list[str]:
    """Return lines on what `master_host` resolves to on the leader, and on the addresses that could replace it."""
    matching = [local for local in local_addresses if local.address in master_addresses]
    alternatives = [local for local in local_addresses if local.address not in master_addresses]
    lines = []
    if master_addresses and all(map(addresses.is_loopback, master_addresses)):
        lines.append(
            f"{master_host} is a loopback address ({master_addresses[0]}) here. "
            "A node that resolves it the same way connects only to itself."
        )
    elif master_addresses and local_addresses and not matching:
        lines.append(
            f"The master address, {format_list(master_addresses)}, is not one of {hostname}'s. "
            "It works only if it is forwarded."
        )
    elif master_addresses and not addresses.is_numeric(master_host):
        lines.append(_format_name_resolution(master_host, master_addresses))
    if local_addresses:
        lines.append(f"{hostname} has {format_list(map(str, alternatives + matching), _MAX_LISTED_ADDRESSES)}.")
        lines.append("If the other nodes cannot reach the master address, give all nodes one of these that they can.")
    return lines


def _format_name_resolution(master_host: str, master_addresses: Sequence[str]) -> str:
    return f"{master_host} is {format_list(master_addresses)} here. It must name this host on every node."


def diagnose_store_in_use(store_description: str, is_leader: bool) -> Diagnosis:
    """Report that a job already uses the store without netpick. `store_description` starts with its HOST:PORT.

    With `is_leader`, this process would have started the store, so it is not its own job's.
    """
    if is_leader:
        advice = "This rank has not started that store. Give each job its own MASTER_PORT."
    else:
        advice = f"No rank 0 has opened a rendezvous in it. {_USE_NETPICK_ADVICE}"
    lines = (advice, format_explain_hint(Code.LAUNCH_SKIPPED))
    return Diagnosis(Code.LAUNCH_SKIPPED, f"the store at {store_description} is in use without netpick.", lines)


def diagnose_rank_without_netpick(participants: Sequence[ParticipantInfo], is_stranded: bool) -> Diagnosis:
    """Report a rank that connected to the store as a plain torch client, while `participants` are in the rendezvous.

    `is_stranded` means that it connected to netpick's own store, which must close before the job can start.
    """
    leader = participants[0]
    missing = "one or more nodes"
    if missing_ranks := membership.find_missing_ranks(participants):
        missing = format_number_ranges(membership.get_rank_label(leader), missing_ranks)
    lines = (
        f"A plain torch client connected to port {leader.store_port}, where the others are in netpick's rendezvous.",
        f"Missing: {missing}.",
        _USE_NETPICK_ADVICE,
    )
    code = Code.LAUNCH_MIXED if is_stranded else Code.LAUNCH_SKIPPED
    return Diagnosis(code, "a rank has started without netpick.", (*lines, format_explain_hint(code)))


def diagnose_store_lost(subject: str, failure: str) -> Diagnosis:
    """Report that `subject`, the leader or a store, is gone. `failure` is a phrase such as "closed the connection"."""
    lines = ("Its process has died, been suspended or lost its network.", "Check rank 0's log.")
    return Diagnosis(Code.RENDEZVOUS_LEADER_LOST, f"{subject} {failure} during the rendezvous.", lines)
