"""Formatting helpers for messages."""

import itertools
import re
from collections.abc import Iterable

from netpick.model.groups import group_by
from netpick.model.nodes import Network


def escape_control_characters(text: str) -> str:
    """Return `text` with control characters escaped, so that a peer's text cannot control a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def get_natural_sort_key(text: str) -> list[tuple[int, str]]:
    """Return a key for `text` that sorts node2 before node10."""
    return [(int(part), "") if i % 2 else (-1, part) for i, part in enumerate(re.split(r"([0-9]{1,18})", text))]


def format_list(items: Iterable[str], max_items: int = 4) -> str:
    """Join the distinct `items` as 'a, b and c', or beyond `max_items` as 'a, b, c, d and 196 more'."""
    words = list(dict.fromkeys(items))
    if len(words) > max_items:
        words[max_items:] = [f"{len(words) - max_items} more"]
    if len(words) < 2:
        return "".join(words)
    return f"{', '.join(words[:-1])} and {words[-1]}"


def format_explain_hint(code: str) -> str:
    """Return the last line of a diagnosis with `code` that states only the most probable of several causes."""
    return f"Other causes: netpick explain {code}"


def format_network_names(networks: Iterable[Network]) -> str:
    return " + ".join(network.label for network in dict.fromkeys(networks))


def format_number_ranges(noun: str, numbers: Iterable[int]) -> str:
    """Format `numbers` as 'rank 2' or 'ranks 1, 4-7 and 9', where `noun` is 'rank'."""
    ordered = sorted(set(numbers))
    groups = itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])
    runs = ([number for _, number in group] for _, group in groups)
    spans = (str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    plural = "s" if len(ordered) > 1 else ""
    return f"{noun}{plural} {format_list(spans, 8)}"


def format_count(count: int, noun: str) -> str:
    """Format `count` as '1 node' or '2 nodes', where `noun` is 'node'."""
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def format_throughput(gbit: float) -> str:
    return f"{gbit:.3g} Gbit/s" if gbit >= 0.9995 else f"{gbit * 1000:.3g} Mbit/s"


def format_value_groups(values_by_node: Iterable[tuple[str, str]]) -> list[str]:
    """Group (node name, value) pairs by value, and return a line for each of the six rarest non-empty values."""
    groups = group_by(((name, value) for name, value in values_by_node if value), lambda pair: pair[1])
    rarest_first = sorted(groups, key=lambda value: len(groups[value]))
    return [f"{format_list(name for name, _ in groups[value])}: {value}." for value in rarest_first[:6]]
