"""Parses --hosts and --hostfile into a list of hosts in rank order."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec import Struct

from netpick import options
from netpick.errors import create_usage_error
from netpick.model import addresses
from netpick.model.text import format_list
from netpick.output import log

MAX_HOSTS = 1024  # each costs the terminal an ssh process, a thread and four file descriptors
_MAX_HOSTFILE_MIB = 4  # a scheduler's node file repeats each host once per core
_MAX_SLOTS = 512  # a larger number after a colon is more likely a port
_MAX_EXPANDED_NAMES = 16 * MAX_HOSTS  # from all distinct entries of one flag or file, whose ranges may overlap

# ssh may pass a name to a shell, as %h in a ProxyCommand, and would parse a leading dash as an option.
_USER_NAME = re.compile(r"\w[\w.@-]{0,254}", re.ASCII)
_HOST_NAME = re.compile(r"\w[\w.+-]{0,254}", re.ASCII)
# A comma, or a word whose brackets may contain commas and spaces. Brackets do not nest, which keeps the scan linear.
_TOKEN = re.compile(r"(?:\[[^][]*\]|[^,\s])+|,")
_SLOT_COUNT = re.compile(r"\d{1,9}")
_SLOTS_SUFFIX = re.compile(r"(.+):([0-9]{1,9})")
_BRACKETS = re.compile(r"\[([^][]*)\]")
_LIST_LITERAL = re.compile(r"\[([^]]*)\]")  # such as [a, b]
_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")
_COMMENT = re.compile(r"#.*|//.*")
_QUOTES = "'\""

# The settings of Open MPI's and MPICH's host files. The command starts once per host, so only slots=0 has an effect.
_SLOT_SETTINGS = ("slots", "max_slots", "slots_max", "cpu", "max_cpu", "cpu_max", "count", "max_count", "count_max")
_USER_SETTINGS = ("user", "username", "user_name")


class SshHost(Struct, frozen=True):
    """One ssh destination. `name` may be an alias in the terminal's ssh_config, which the nodes cannot resolve."""

    name: str
    user: str = ""
    port: int | None = None

    @property
    def destination(self) -> str:
        return f"{self.user}@{self.name}" if self.user else self.name

    @property
    def hostfile_line(self) -> str:
        return f"{self.destination} port={self.port}" if self.port else self.destination

    def __str__(self) -> str:
        return f"{self.destination}:{self.port}" if self.port else self.destination


class _ParseState:
    """What accumulates while --hosts, or one host file, is parsed.

    Attributes:
        ignored: The settings and entries that have no effect.
    """

    def __init__(self) -> None:
        self.ignored: list[str] = []
        self._name_count = 0

    def count_names(self, name_count: int) -> None:
        """Add `name_count` to the names expanded so far, and raise ValueError above `_MAX_EXPANDED_NAMES`."""
        self._name_count += name_count
        if self._name_count > _MAX_EXPANDED_NAMES:
            raise ValueError(f"the entries expand to more than {_MAX_EXPANDED_NAMES} names. List each host once")


def parse_host_flags(values: Sequence[str]) -> list[SshHost]:
    """Parse the values of --hosts, such as 'gpu1,me@gpu2', 'gpu1:8,gpu2:8' and 'node[01-04,07]'."""
    hosts: dict[str, SshHost] = {}
    state = _ParseState()
    for value in values:
        text = value.strip().strip(_QUOTES)
        if list_literal := _LIST_LITERAL.fullmatch(text):
            text = list_literal[1]
        try:
            for host in _parse_line(text, state, requires_commas=False):
                if not _add_host(hosts, host):
                    raise ValueError(f"{host} is listed twice. List each node once, regardless of its GPU count")
        except ValueError as error:
            raise create_usage_error(f"--hosts: {error}.") from None
    if not hosts:
        raise create_usage_error("--hosts lists no host.", "For example: --hosts gpu1,gpu2 or --hosts 'node[0-3]'")
    _log_ignored("--hosts", state.ignored)
    return list(hosts.values())


def read_hostfiles(paths: Sequence[str]) -> list[SshHost]:
    """Read files with one host per line and settings such as slots=8. As in Open MPI, a repeated host is one node."""
    hosts: dict[str, SshHost] = {}
    for path in paths:
        state = _ParseState()
        parsed_lines: set[str] = set()
        for line_number, line in enumerate(_read_hostfile_text(path).splitlines(), start=1):
            if line in parsed_lines:
                continue
            parsed_lines.add(line)
            try:
                for host in _parse_line(_COMMENT.sub("", line), state, requires_commas=True):
                    _add_host(hosts, host)
            except ValueError as error:
                example = "Each line lists one host, such as `gpu1` or `me@gpu2 slots=8`. A comment starts with #."
                raise create_usage_error(f"{path}, line {line_number}: {error}.", example) from None
        _log_ignored(path, state.ignored)
    if not hosts:
        raise create_usage_error(f"--hostfile {', '.join(paths)} lists no host.")
    return list(hosts.values())


def assign_node_names(hosts: Sequence[SshHost]) -> dict[SshHost, str]:
    """Return each host's name for reports. It includes the user and port only if several hosts share a name."""
    name_counts = Counter(host.name.lower() for host in hosts)
    return {host: host.name if name_counts[host.name.lower()] == 1 else str(host) for host in hosts}


def _log_ignored(source: str, ignored: Sequence[str]) -> None:
    if ignored:
        log.info(f"{source}: ignoring {format_list(ignored)}.")


def _add_host(hosts: dict[str, SshHost], host: SshHost) -> bool:
    """Add `host` to `hosts`. Return False if it is a duplicate."""
    key = str(host).lower()
    if key in hosts:
        return False
    if len(hosts) == MAX_HOSTS:
        raise ValueError(f"there are more than {MAX_HOSTS} hosts. Use a scheduler for a job of this size")
    hosts[key] = host
    return True


def _read_hostfile_text(path: str) -> str:
    max_length = _MAX_HOSTFILE_MIB << 20
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig", errors="replace") as file:
            text = file.read(max_length + 1)
    except OSError as error:
        raise create_usage_error(f"{path} cannot be read: {error.strerror}.") from None
    if len(text) > max_length:
        raise create_usage_error(f"{path} is larger than {_MAX_HOSTFILE_MIB} MiB, the limit for a host file.")
    if "\0" in text:
        raise create_usage_error(
            f"{path} is not UTF-8 text.", "If it was saved as UTF-16 or 'Unicode', save it as UTF-8."
        )
    return text


def _parse_line(text: str, state: _ParseState, requires_commas: bool) -> list[SshHost]:
    """Parse entries that are each followed by their NAME=VALUE settings. Raises ValueError for invalid text.

    Args:
        text: A value of --hosts, or a line of a host file.
        state: Receives the ignored settings and the count of names.
        requires_commas: Rejects entries separated only by spaces, so that a line of /etc/hosts is not two hosts.
    """
    normalized_text = re.sub(r" ?= ?", "=", " ".join(text.split()))
    entries: list[tuple[str, dict[str, str]]] = []
    previous_token = ","
    for token in _TOKEN.findall(normalized_text):
        name, equals_sign, value = token.strip(_QUOTES).partition("=")
        if equals_sign and entries:
            _, settings = entries[-1]
            settings[name.lower().replace("-", "_")] = value
        elif token != ",":
            if requires_commas and previous_token != ",":
                raise ValueError(f"{token!r:.60} follows the host, but is not a setting such as slots=8")
            entries.append((token.strip(_QUOTES), {}))
        previous_token = token
    return [host for entry, settings in entries for host in _parse_entry(entry, settings, state)]


def _parse_entry(entry: str, settings: Mapping[str, str], state: _ParseState) -> list[SshHost]:
    """Return the hosts of one `[USER@]PATTERN[:SLOTS]` entry with its `settings`."""
    user, at_sign, pattern = entry.rpartition("@")
    pattern, slots = _split_slots_suffix(pattern)
    if slots:
        settings = {"slots": slots, **settings}
    users, port = _parse_settings(settings, state.ignored)
    if at_sign:
        users.add(user)
    if len(users) > 1:
        raise ValueError(f"{pattern!r:.60} has two different users")
    if users:
        user = users.pop()
        if not _USER_NAME.fullmatch(user):
            raise ValueError(f"{user!r:.60} is not a user name")
    hosts = [SshHost(name, user, port) for name in _expand_pattern(pattern)]
    state.count_names(len(hosts))
    if int(settings.get("slots", 1)) == 0:  # the convention for excluding a head node from the job
        state.ignored.append(f"{pattern:.60} (0 slots)")
        return []
    return hosts


def _split_slots_suffix(pattern: str) -> tuple[str, str]:
    """Split MPICH's `HOST:SLOTS`. The slot count is empty if there is none, or if `pattern` is an IPv6 address."""
    match = _SLOTS_SUFFIX.fullmatch(pattern)
    if not match or addresses.is_numeric(pattern.partition("%")[0]):
        return pattern, ""
    host, slots = match[1], match[2]
    if int(slots) > _MAX_SLOTS:
        raise ValueError(
            f"the number in {pattern!r:.60} is a slot count, as in MPICH. For a port, write '{host:.60} port={slots}'"
        )
    return host, slots


def _parse_settings(settings: Mapping[str, str], ignored: list[str]) -> tuple[set[str], int | None]:
    """Return the user names and the port in `settings`. Unknown settings are appended to `ignored`."""
    users, port = set(), None
    for name, value in settings.items():
        if name in _USER_SETTINGS:
            users.add(value)
        elif name == "port":
            try:
                port = options.make_integer_parser(1, 65535)(value)
            except ValueError as error:
                raise ValueError(f"the port {error}") from None
        elif name not in _SLOT_SETTINGS:
            ignored.append(f"{name:.60}={value:.60}")
        elif not _SLOT_COUNT.fullmatch(value):
            raise ValueError(f"{name} is {value!r:.60}, which is not a number")
    return users, port


def _expand_pattern(pattern: str) -> list[str]:
    """Expand an IP address, a host name or a range. For example, 'r[1-2]n[8,9]' gives r1n8, r1n9, r2n8 and r2n9."""
    address, _, scope = pattern.removeprefix("[").removesuffix("]").partition("%")
    if addresses.is_numeric(address) and (not scope or _HOST_NAME.fullmatch(scope)):
        return [f"{address}%{scope}" if scope else address]
    parts = _BRACKETS.split(pattern)  # literal text at even indices, and the brackets' contents at odd indices
    alternatives: list[list[str]] = []
    name_count = 1
    for index, part in enumerate(parts):
        alternatives.append(_expand_ranges(part) if index % 2 else [part])
        name_count *= len(alternatives[-1])
        if name_count > MAX_HOSTS:
            raise ValueError(f"{pattern!r:.60} expands to more than {MAX_HOSTS} hosts")
    names = []
    for name in map("".join, itertools.product(*alternatives)):
        if not _HOST_NAME.fullmatch(name) or name.isdecimal():  # the resolver parses a bare number as an address
            raise ValueError(f"{pattern!r:.60} is not a host name or a range such as node[0-3]")
        names.append(name)
    return names


def _expand_ranges(ranges: str) -> list[str]:
    """Expand comma-separated ranges, keeping zero padding. For example, '08-10,15' gives 08, 09, 10 and 15."""
    numbers: list[str] = []
    for part in ranges.split(","):
        match = _RANGE.fullmatch("".join(part.split()))
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise ValueError(f"[{ranges:.60}] is not an ascending range such as [0-3] or [01-04,07]")
        first, last = match[1], match[2] or match[1]
        span = range(int(first), int(last) + 1)
        if len(numbers) + len(span) > MAX_HOSTS:
            raise ValueError(f"[{ranges:.60}] expands to more than {MAX_HOSTS} hosts")
        numbers.extend(str(number).zfill(len(first)) for number in span)
    return numbers
