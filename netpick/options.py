"""Parses and validates the user's options, from keywords, flags or NETPICK_* variables."""

import ipaddress
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from netpick.errors import create_usage_error
from netpick.model import Backend
from netpick.model.addresses import is_numeric, is_v6
from netpick.variables import MAX_STREAMS

MAX_NODES = 4096
MAX_RANKS = 65536
MAX_MASTER_ADDRESSES = 64
_SCHEME = re.compile(r"^tcp://", re.IGNORECASE)
_HOST_PORT = re.compile(r"(?:\[([\w:.%-]+)\]|(\w[\w.-]{0,252}))\s*(?::\s*(\d{1,5}))?", re.ASCII)
_BOOLEANS = dict.fromkeys(["1", "true", "yes", "on"], True) | dict.fromkeys(["0", "false", "no", "off"], False)


class MasterAddress(NamedTuple):
    host: str
    port: int | None = None
    other_addresses: tuple[str, ...] = ()  # of the same host, and all are tried at once

    @property
    def hosts(self) -> tuple[str, ...]:
        return (self.host, *self.other_addresses)


class Options(Struct, frozen=True):
    backend: Backend | None = None
    unsupported_backend: str = ""  # one that netpick has no rules for, such as "mpi"
    master: MasterAddress | None = None
    rank: int | None = None
    world_size: int | None = None
    nnodes: int | None = None
    node_rank: int | None = None
    interfaces: tuple[str, ...] = ()
    timeout: float = 1800.0  # as long as init_process_group waits
    has_timeout: bool = False  # the user set `timeout`
    override: bool = False
    streams: int | Literal["auto"] | None = None  # for each connection; None tunes NCCL, and gives Gloo one
    min_gbit: float = 0.0  # a job on a slower network gets an error
    save: str | None = None
    network_only: bool = False  # `run --network-only`


def parse_options(environ: Mapping[str, str], **keywords: object) -> Options:
    """Build Options from `keywords`, and from the NETPICK_* variables in `environ` for those that are None."""
    values: dict[str, Any] = {}
    for name, parse in _PARSERS.items():
        if keywords.get(name) is not None:
            values[name] = parse_named_value(name, keywords[name], parse)
        elif (value := read_variable(environ, f"NETPICK_{name.upper()}", parse)) is not None:
            values[name] = value
    if values.get("backend") not in (None, "nccl", "gloo"):
        values["unsupported_backend"] = values.pop("backend")
    options = Options(**values, has_timeout="timeout" in values)
    if options.nnodes and (options.rank is not None or options.world_size):
        raise create_usage_error("give rank and world_size, or nnodes and node_rank, but not both kinds.")
    for index, count in (("rank", "world_size"), ("node_rank", "nnodes")):
        if values.get(index, -1) >= values.get(count, math.inf):
            raise create_usage_error(
                f"{index}={values[index]} must be below {count}={values[count]}: ranks count from 0."
            )
    return options


def read_mode(environ: Mapping[str, str]) -> Literal["on", "off", "watch"]:
    """Parse the NETPICK variable."""
    value = _normalize_text(environ.get("NETPICK", "")).lower() or "on"
    if value == "watch":
        return "watch"
    if value not in _BOOLEANS:
        raise create_usage_error(f"NETPICK={environ['NETPICK']!r:.80} must be 1, 0 or watch.")
    return "on" if _BOOLEANS[value] else "off"


def read_variable[T](environ: Mapping[str, str], name: str, parse: Callable[[Any], T]) -> T | None:
    """Parse `environ[name]` with `parse`, or return None if it is unset or empty."""
    return parse_named_value(name, environ[name], parse) if environ.get(name, "").strip() else None


def parse_named_value[T](name: str, value: object, parse: Callable[[Any], T]) -> T:
    """Return `parse(value)`, and turn its ValueError into a UsageError that quotes `name` and `value`."""
    try:
        return parse(value)
    except ValueError as error:
        raise create_usage_error(f"{name}={value!r:.80} {error}.") from None


def make_integer_parser(minimum: int, maximum: int) -> Callable[[object], int]:
    """Return a parser for decimal integers from `minimum` to `maximum`, inclusive."""

    def parse(value: object) -> int:
        text = _normalize_text(value)
        if not (text.isdecimal() and len(text) < 19 and minimum <= int(text) <= maximum):
            raise ValueError(f"must be an integer from {minimum} to {maximum}")
        return int(text)

    return parse


parse_rank, parse_world_size = make_integer_parser(0, MAX_RANKS - 1), make_integer_parser(1, MAX_RANKS)
parse_node_rank, parse_nnodes = make_integer_parser(0, MAX_NODES - 1), make_integer_parser(1, MAX_NODES)
parse_port = make_integer_parser(0, 65535)


def parse_streams(value: object) -> int | Literal["auto"]:
    if _normalize_text(value).lower() == "auto":
        return "auto"
    try:
        return make_integer_parser(1, MAX_STREAMS)(value)
    except ValueError as error:
        raise ValueError(f"{error}, or auto") from None


def parse_positive_number(value: object) -> float:
    try:
        number = value.total_seconds() if isinstance(value, timedelta) else float(_normalize_text(value))
    except ValueError:
        number = math.nan
    if not 0 < number < 1e9:
        raise ValueError("must be a number above 0, without a unit")
    return number


def parse_boolean(value: object) -> bool:
    if (word := _normalize_text(value).lower()) not in _BOOLEANS:
        raise ValueError("must be 1 or 0")
    return _BOOLEANS[word]


def parse_master(value: object) -> MasterAddress:
    """Parse one address of the master, or several separated by commas. Any of them may have the port."""
    words = _normalize_text(value).split(",") if isinstance(value, str) else [value]
    if len(words) > MAX_MASTER_ADDRESSES:
        raise ValueError(f"may list at most {MAX_MASTER_ADDRESSES} addresses")
    addresses = [parse_host_port(word) for word in words]
    ports = {address.port for address in addresses if address.port}
    if len(ports) > 1:
        raise ValueError("must name only one port, since its addresses all belong to one host")
    first, *others = dict.fromkeys(address.host for address in addresses)
    return MasterAddress(first, ports.pop() if ports else None, tuple(others))


def parse_host_port(value: object) -> MasterAddress:
    """Parse HOST or HOST:PORT. An IPv6 address needs brackets only before a port."""
    text = _SCHEME.sub("", _normalize_text(value)).rstrip("/")
    match = _HOST_PORT.fullmatch(f"[{text}]" if is_v6(text) and is_numeric(text.partition("%")[0]) else text)
    if not isinstance(value, str) or not match or (match[3] and not 0 < int(match[3]) < 65536):
        raise ValueError("must be HOST or HOST:PORT, such as node0, 10.0.0.1:29500 or [fd00::1]:29500")
    return MasterAddress(match[1] or match[2], int(match[3]) if match[3] else None)


def _parse_backend(value: object) -> str:
    # torch also takes one backend for each device, as in "cpu:gloo,cuda:nccl". NCCL's requirements include Gloo's.
    names = {word.rpartition(":")[2].strip() for word in _normalize_text(value).lower().split(",")}
    if not isinstance(value, str) or not all(re.fullmatch(r"[a-z][\w-]*", name, re.ASCII) for name in names):
        raise ValueError("must name a backend of torch, such as nccl or gloo")
    if names & {"nccl", "nccl2", "nccl-lazy", "nccl-legacy", "rccl"}:
        return "nccl"
    return "gloo" if "gloo" in names else min(names)


def parse_interface_patterns(value: object) -> tuple[str, ...]:
    """Split a string or a list into globs and subnets, each with an optional leading `!`."""
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(item, str) for item in items):
        raise ValueError("must be names, globs or subnets, such as 'eth*,!eth0,10.1.0.0/16'")
    # Strip brackets around the whole list. Those in eth[01] belong to the glob.
    joined = re.sub(r"^\[([^]]*)\]$", r"\1", ",".join(map(_normalize_text, items)))
    words = [re.sub(r"^!\s+", "!", _normalize_text(word)) for word in joined.split(",") if word.strip()]
    for word in words:
        if word[:1] in ("", "^", "=") or word == "!":
            raise ValueError("takes globs and subnets, and ! to exclude, such as 'eth*,!eth0'")
        if "/" in word:
            try:
                ipaddress.ip_network(word.removeprefix("!"), strict=False)
            except ValueError:
                raise ValueError(f"has {word!r:.60}, which is not a subnet such as 10.1.0.0/16") from None
    return tuple(words)


def _normalize_text(value: object) -> str:
    """Strip whitespace and quotes, which env files keep and a shell would remove."""
    return str(value).strip().strip("'\"").strip()


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "backend": _parse_backend,
    "master": parse_master,
    "rank": parse_rank,
    "world_size": parse_world_size,
    "nnodes": parse_nnodes,
    "node_rank": parse_node_rank,
    "interfaces": parse_interface_patterns,
    "timeout": parse_positive_number,
    "override": parse_boolean,
    "streams": parse_streams,
    "min_gbit": parse_positive_number,
    "save": lambda value: os.path.expanduser(_normalize_text(value)),
}
VARIABLES = tuple(f"NETPICK_{name.upper()}" for name in _PARSERS)
