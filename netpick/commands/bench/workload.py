"""The options that only `bench` has."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from netpick import options
from netpick.errors import create_usage_error
from netpick.probe.requests import MAX_STREAMS_PER_FLOW
from netpick.probe.throughput_test import MAX_TEST_DURATION_S

_MIN_DURATION_S = 0.01


class Workload(Struct, frozen=True):
    """What `bench` measures. The fields are named after the parameters of `bench()`.

    Attributes:
        duration: The seconds for each sample. With None, a sample ends once its throughput is stable.
        streams: The number of parallel TCP streams on each link.
        peers: The number of peers for each node. With None, it depends on the node count.
        all_at_once: Whether to add a test in which all nodes send concurrently.
        min_gbit: The threshold for every link, or 0. It is never read from NETPICK_MIN_GBIT, which applies only to
            the one network that a job uses.
    """

    duration: float | None = None
    streams: int = 1
    peers: int | None = None
    all_at_once: bool = False
    min_gbit: float = 0.0


def parse_workload(
    duration: object, streams: object, peers: object, all_pairs: bool, all_at_once: bool, min_gbit: object
) -> Workload:
    """Validate the command's flags or the arguments of `bench()`. None means the default. Raises UsageError."""
    if all_pairs and peers is not None:
        raise create_usage_error("pass peers or all_pairs, but not both.")
    values_and_parsers: dict[str, tuple[object, Callable[[object], Any]]] = {
        "duration": (duration, options.parse_positive_number),
        "streams": (streams, options.make_integer_parser(1, MAX_STREAMS_PER_FLOW)),
        "peers": (options.MAX_NODES if all_pairs else peers, options.parse_nnodes),
        "min_gbit": (min_gbit, options.parse_positive_number),
    }
    parsed_values = {
        name: options.parse_named_value(name, value, parser)
        for name, (value, parser) in values_and_parsers.items()
        if value is not None
    }
    workload = Workload(all_at_once=all_at_once, **parsed_values)
    if workload.duration is not None and not _MIN_DURATION_S <= workload.duration <= MAX_TEST_DURATION_S:
        raise create_usage_error(
            f"duration={duration} must be from {_MIN_DURATION_S:g} to {MAX_TEST_DURATION_S:g} seconds."
        )
    return workload
