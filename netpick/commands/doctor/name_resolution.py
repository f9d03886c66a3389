"""Checks name resolution. dnspython shows what the system resolver hides, but does not replace it."""

import contextlib
import socket
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace

import dns.exception
import dns.message
import dns.query
import dns.resolver
from msgspec import Struct

from netpick.diagnostics.codes import Code
from netpick.host import interfaces
from netpick.model import Diagnosis, ProbeResults, addresses
from netpick.model.doctor_report import CheckResults
from netpick.model.text import format_list
from netpick.rendezvous import LeaderSession, RequestType

_DNS_PORT = 53
_QUERY_TIMEOUT_S = 2.0
_SLOW_QUERY_S = 0.5
_REQUEST_TIMEOUT_S = 30.0
_MAX_NAMESERVERS = 3  # the C library queries no more
_MAX_FINDINGS = 8
_MAX_MASTER_ADDRESSES = 8  # that are examined for each node
_MAX_LISTED_NODES = 4
_STARTUP_DELAY_NOTE = "TCPStore looks up each connection's host name, so every process stalls for seconds at start-up."


class DnsReport(Struct, frozen=True):
    """One node's results."""

    findings: tuple[Diagnosis, ...] = ()
    master_addresses: tuple[str, ...] = ()  # what the master's name resolves to on that node


CHECK_DNS = RequestType("names", str, DnsReport)


def check_cluster_dns(session: LeaderSession, results: ProbeResults) -> CheckResults:
    """Run `check_local_dns` on every node, and merge the findings that several nodes share."""
    reports = session.broadcast_request(CHECK_DNS, results.master, _REQUEST_TIMEOUT_S)
    names_by_finding: dict[Diagnosis, list[str]] = {}
    for index, report in reports.items():
        for finding in report.findings:
            names_by_finding.setdefault(finding, []).append(results.nodes[index].name)
    findings = [
        replace(finding, lines=(f"Observed on {format_list(names)}.", *finding.lines), nodes=tuple(names))
        for finding, names in names_by_finding.items()
    ]
    if len(findings) > _MAX_FINDINGS:
        # Every node has the same problem with its own name, so the first finding of each code is enough.
        findings = list({finding.code: finding for finding in reversed(findings)}.values())
    return CheckResults((*findings, *_diagnose_ambiguous_master(results, reports)))


def check_local_dns(master: str) -> DnsReport:
    """Check this node's resolvers. Queries only those, and only about this node's host name and `master`."""
    try:
        resolver = dns.resolver.Resolver()
    except (dns.exception.DNSException, ValueError, OSError):  # no resolver is configured, so only /etc/hosts applies
        return DnsReport(master_addresses=tuple(interfaces.resolve_hostname(master)))

    latencies = {str(server): _measure_latency(str(server)) for server in resolver.nameservers[:_MAX_NAMESERVERS]}
    findings = list(_diagnose_nameservers(latencies))
    if _QUERY_TIMEOUT_S in latencies.values():
        return DnsReport(tuple(findings))  # any further lookup would time out too

    resolver.nameservers = [server for server, latency_s in latencies.items() if latency_s is not None]
    resolver.lifetime = _QUERY_TIMEOUT_S
    if resolver.nameservers:
        for hostname in dict.fromkeys([socket.gethostname(), master]):
            if hostname and not addresses.is_numeric(hostname):
                findings += _diagnose_records(resolver, hostname)
    return DnsReport(tuple(findings), tuple(interfaces.resolve_hostname(master)))


def _diagnose_ambiguous_master(results: ProbeResults, reports: Mapping[int, DnsReport]) -> list[Diagnosis]:
    """Return `dns-split` if any node resolves the master's name to an address of a node other than the master."""
    master_node = results.nodes[0]
    lines_by_name = {}
    for index, report in reports.items():
        name = results.nodes[index].name
        for address in report.master_addresses[:_MAX_MASTER_ADDRESSES]:
            if addresses.is_loopback(address) or master_node.find_interface(address):
                continue
            if owner := next((node for node in results.nodes if node.find_interface(address)), None):
                lines_by_name[name] = f"{name} resolves it to {address}, which is {owner.name}."
    if not lines_by_name or not results.joined_at_master:
        return []
    lines = (
        *list(lines_by_name.values())[:_MAX_LISTED_NODES],
        f"The master is {master_node.name}. Correct the name in DNS or /etc/hosts, or use a numeric address.",
    )
    return [Diagnosis(Code.DNS_SPLIT, f"{results.master} resolves to different hosts.", lines, tuple(lines_by_name))]


def _measure_latency(nameserver: str) -> float | None:
    """Return the seconds that `nameserver` takes to respond, which equal _QUERY_TIMEOUT_S only on a timeout.

    Returns None if the query is refused immediately, which delays no process.
    """
    start_time = time.monotonic()
    try:
        with socket.socket(addresses.get_family(nameserver), socket.SOCK_DGRAM) as sock:
            sock.connect((nameserver, _DNS_PORT))  # only a connected UDP socket receives ECONNREFUSED
            sock.setblocking(False)
            dns.query.udp(dns.message.make_query(socket.gethostname(), "A"), nameserver, _QUERY_TIMEOUT_S, sock=sock)
    except dns.exception.Timeout:
        return _QUERY_TIMEOUT_S
    except (OSError, dns.exception.DNSException):
        return None
    return min(time.monotonic() - start_time, _QUERY_TIMEOUT_S * 0.99)


def _diagnose_nameservers(latencies: Mapping[str, float | None]) -> Iterator[Diagnosis]:
    """Yield `dns-dead` or `dns-slow` for each nameserver in `latencies` that timed out or was slow."""
    for nameserver, latency_s in latencies.items():
        if latency_s == _QUERY_TIMEOUT_S:
            headline = f"the resolver {nameserver} does not respond within {_QUERY_TIMEOUT_S:g} s."
            fix = "Remove it from /etc/resolv.conf, or repair it."
            yield Diagnosis(Code.DNS_DEAD, headline, (_STARTUP_DELAY_NOTE, fix))
        elif latency_s and latency_s > _SLOW_QUERY_S:
            headline = f"the resolver {nameserver} takes over {_SLOW_QUERY_S} s to respond."
            fix = "Use a closer resolver, or a caching one."
            yield Diagnosis(Code.DNS_SLOW, headline, (_STARTUP_DELAY_NOTE, fix))


def _query_addresses(resolver: dns.resolver.Resolver, hostname: str) -> list[str]:
    """Return the A and AAAA records of `hostname`, sorted."""
    records = []
    for record_type in ("A", "AAAA"):
        with contextlib.suppress(dns.exception.DNSException):
            records += [str(record) for record in resolver.resolve(hostname, record_type, search=True)]
    return sorted(records)


def _diagnose_records(resolver: dns.resolver.Resolver, hostname: str) -> Iterator[Diagnosis]:
    """Yield `dns-hosts` if /etc/hosts contradicts DNS about `hostname`, and `dns-reverse` if its PTR record does."""
    dns_addresses = _query_addresses(resolver, hostname)
    # A loopback entry, such as Debian's 127.0.1.1, is reported with Gloo's default address instead.
    system_addresses = sorted(
        address for address in interfaces.resolve_hostname(hostname) if not addresses.is_loopback(address)
    )
    if not dns_addresses:
        return
    if system_addresses and set(dns_addresses).isdisjoint(system_addresses):
        headline = (
            f"{hostname} is {format_list(system_addresses)} in /etc/hosts, but {format_list(dns_addresses)} in DNS."
        )
        lines = ("Nodes without that /etc/hosts entry connect to the DNS address.", "Remove the stale record.")
        yield Diagnosis(Code.DNS_HOSTS, headline, lines)

    address = dns_addresses[0]
    try:
        reverse_name = str(next(iter(resolver.resolve_address(address))))
    except dns.exception.DNSException:
        return
    if address not in _query_addresses(resolver, reverse_name):
        headline = f"{hostname} is {address}, whose reverse record is {reverse_name.rstrip('.')}."
        lines = (
            f"torchrun announces a node by its reverse name, which does not resolve to {address}.",
            "Correct the PTR record.",
        )
        yield Diagnosis(Code.DNS_REVERSE, headline, lines)
