"""Finds the container runtime in a command line, and reads its network and environment options."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import Struct


class Runtime(Struct, frozen=True):
    """A container runtime's command line.

    Attributes:
        subcommands: Those that start a container.
        variable_prefixes: It copies a host variable PREFIX + NAME into the container as NAME. If there are none, a
            variable needs an --env option.
        isolates_network: Whether a container has its own network namespace by default.
    """

    subcommands: tuple[str, ...]
    variable_prefixes: tuple[str, ...] = ()
    isolates_network: bool = False


RUNTIMES = {
    "apptainer": Runtime(("exec", "run", "shell"), ("APPTAINERENV_",)),
    # Apptainer installs itself under this name too, and logs a message for a variable with only the older prefix.
    "singularity": Runtime(("exec", "run", "shell"), ("APPTAINERENV_", "SINGULARITYENV_")),
    "docker": Runtime(("run",), isolates_network=True),
    "podman": Runtime(("run",), isolates_network=True),
    "enroot": Runtime(("start",)),
}
_ENV_OPTIONS = ("--env", "-e")
_ASSIGNMENT = re.compile(r"(?:^|,)\s*(\w+)=", re.MULTILINE)


class Container(Struct, frozen=True):
    """A container that a command starts.

    Attributes:
        program: A key of `RUNTIMES`.
        program_index: The index of its word in the command.
        options_start: The index of the word after the subcommand.
        assigned_names: The variables to which its --env and --env-file options give a value.
        forwarded_names: The variables that an --env option without a value copies from the host.
    """

    program: str
    program_index: int
    options_start: int
    shares_host_network: bool
    assigned_names: frozenset[str]
    forwarded_names: frozenset[str]

    @property
    def runtime(self) -> Runtime:
        return RUNTIMES[self.program]


def find_container(words: Sequence[str]) -> Container | None:
    """Return the first container that `words` start, if any."""
    for index, word in enumerate(words):
        program = os.path.basename(word)
        if program not in RUNTIMES:
            continue
        runtime = RUNTIMES[program]
        subcommand_index = index + 1 + _count_option_words(words[index + 1 :], runtime.subcommands)
        if "container" in words[subcommand_index : subcommand_index + 1]:  # docker container run
            subcommand_index += 1
        if subcommand_index < len(words) and words[subcommand_index] in runtime.subcommands:
            arguments = words[subcommand_index + 1 :]
            options = list(_parse_options(arguments[: _count_option_words(arguments)]))
            shares_network = _shares_host_network(runtime, options)
            forwarded = frozenset(value for name, value in options if name in _ENV_OPTIONS and "=" not in value)
            assigned = _list_assigned_names(options)
            return Container(program, index, subcommand_index + 1, shares_network, assigned, forwarded)
    return None


def _count_option_words(words: Sequence[str], subcommands: Sequence[str] = ()) -> int:
    """Return how many of the leading `words`, before any of `subcommands`, can be options or their values.

    An image after a boolean option counts as its value, but the program after that image does not.
    """
    may_be_value = False
    for index, word in enumerate(words):
        if word in subcommands or not (word.startswith("-") or may_be_value):
            return index
        may_be_value = word.startswith("-") and "=" not in word
    return len(words)


def _parse_options(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each option in `words`, with the text after its "=" or else the next word."""
    for word, next_word in itertools.pairwise([*words, ""]):
        if word.startswith("-"):
            name, separator, value = word.partition("=")
            yield name, value if separator else next_word


def _shares_host_network(runtime: Runtime, options: Sequence[tuple[str, str]]) -> bool:
    if runtime.isolates_network:
        return any(name in ("--network", "--net") and value == "host" for name, value in options)
    return not any(name in ("--net", "-n") for name, _ in options)


def _list_assigned_names(options: Sequence[tuple[str, str]]) -> frozenset[str]:
    texts = [value for name, value in options if name in _ENV_OPTIONS]
    for name, path in options:
        if name == "--env-file" and os.path.isfile(path):  # reading a pipe would take its content from the runtime
            with contextlib.suppress(OSError):
                texts.append(Path(path).read_text(errors="replace").replace("export ", ""))
    return frozenset(_ASSIGNMENT.findall("\n".join(texts)))
