"""The probes that a decision can request, and the plans that they measure."""

import math
from collections import Counter
from collections.abc import Generator, Sequence

from msgspec import Struct

from netpick.model import Backend, Network, RetryPolicy
from netpick.model.schedule import Link
from netpick.model.text import format_network_names

# The kernel repeats a lost ARP request after a second, and no new connection can succeed before that.
ARP_RETRY_TIMEOUT_S = 1.1

Plan = tuple[Network, ...]  # networks that a job would use together; one that is listed twice gets two shares


class ConnectivityRequest(Struct, frozen=True):
    """Asks for a `ConnectivityCheck` of each of `networks`.

    Attributes:
        timeout_s: How long to wait for a peer that does not respond.
        is_final_attempt: Whether the job gets an error unless one of the networks starts to work.
        node_indices: The nodes that connect to their neighbors, if not all do.
    """

    networks: tuple[Network, ...]
    backend: Backend
    all_pairs: bool
    retry_policy: RetryPolicy
    timeout_s: float = 0.0
    is_final_attempt: bool = False
    node_indices: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"whether all nodes reach each other on {self.networks[0].label}"


class ThroughputRequest(Struct, frozen=True):
    """Asks for a `ThroughputTest` that loads all of `links` at once.

    Attributes:
        warmup_fraction: The part of `duration_s`, at the start, that is excluded from the result.
    """

    networks: Plan
    backend: Backend
    links: tuple[Link, ...]
    duration_s: float
    streams: int = 1
    is_sustained: bool = False
    warmup_fraction: float = 0.25

    def __str__(self) -> str:
        return (
            f"a {'sustained ' if self.is_sustained else ''}throughput sample on {format_network_names(self.networks)}"
        )


class PathScanRequest(Struct, frozen=True):
    """Asks for a `PathScan` of each of `links` at once. `expected_gbit` is the throughput of one healthy stream."""

    network: Network
    links: tuple[Link, ...]
    expected_gbit: float

    def __str__(self) -> str:
        return f"a comparison of source ports on {self.network.label}"


ProbeRequest = ConnectivityRequest | ThroughputRequest | PathScanRequest
# A step of the decision yields a request when it lacks a probe result. In a live run it is never resumed: the leader
# runs the probe and calls the step again. Only `replay_steps` resumes it, so that it decides without that result.
type ProbeSteps[T] = Generator[ProbeRequest, None, T]


def replay_steps[T](steps: ProbeSteps[T]) -> tuple[T, ProbeRequest | None]:
    """Run `steps` to the end without probing. Returns their result, and their first request, if any."""
    requests = []
    try:
        while True:
            requests.append(next(steps))
    except StopIteration as end:
        return end.value, requests[0] if requests else None


def deduplicate_plan(plan: Sequence[Network]) -> Plan:
    return tuple(dict.fromkeys(plan))


def reduce_plan(plan: Sequence[Network]) -> Plan:
    """Return the shortest plan that gives each network the same share of traffic as `plan`."""
    shares = Counter(plan)
    return tuple(network for network, count in shares.items() for _ in range(count // math.gcd(*shares.values())))
