"""Selects the terminal's environment variables that are forwarded to the nodes, by the table in netpick.variables.

Values may be secrets, such as tokens or TLS keys. Only names may be logged.
"""

import fnmatch
import re
from collections.abc import Mapping, Sequence

from msgspec import Struct

from netpick.errors import create_usage_error
from netpick.model.text import format_list
from netpick.output import log
from netpick.variables import Forwarding, find_variable

_VARIABLE_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_GLOB = re.compile(r"[\w*?\[\]!-]*[*?\]][\w*?]*", re.ASCII)
_MAX_LISTED_VARIABLES = 16


class ForwardedVariables(Struct, frozen=True):
    """The forwarded variables, grouped by how they combine with a node's login environment."""

    overrides: dict[str, str]  # replace the login's values
    defaults: dict[str, str]  # apply only if the login has no value
    search_paths: dict[str, str]  # are prepended to the login's values


class _EnvFlags(Struct, frozen=True):
    """The parsed values of --env."""

    literals: dict[str, str]  # given as NAME=VALUE
    names: set[str]  # given as NAME
    glob_matches: set[str]  # the variables that a 'GLOB*' matches


def select_forwarded_variables(
    environ: Mapping[str, str], env_flags: Sequence[str], same_python: bool
) -> ForwardedVariables:
    """Return the variables to forward, and log the names of those that are withheld because they are node-specific.

    Args:
        environ: The terminal's environment.
        env_flags: The values of --env. Each is NAME=VALUE, or a comma-separated list of names and globs.
        same_python: Whether the nodes run the terminal's Python, and so need its search paths.
    """
    requested = _parse_env_flags(env_flags, environ)
    forwarded = ForwardedVariables({}, {}, {})
    withheld_names = []
    for name, value in {**environ, **requested.literals}.items():
        policy = find_variable(name).forwarding
        is_literal = name in requested.literals
        is_named = is_literal or name in requested.names
        if policy is Forwarding.REPLACED:
            continue
        if policy is Forwarding.NODE_LOCAL:
            # Users expect all NCCL_* variables to be forwarded, so an exception is reported even without --env.
            if is_named or name in requested.glob_matches or name.startswith("NCCL_"):
                withheld_names.append(name)
        elif policy is Forwarding.ONLY_LITERAL and not is_literal:
            # An interface in --env NAME=VALUE is meant for all nodes. One from the environment is the terminal's.
            withheld_names.append(name)
        elif is_named or policy is Forwarding.AS_OVERRIDE or (policy is Forwarding.WITH_PYTHON and same_python):
            forwarded.overrides[name] = value
        elif policy is Forwarding.PREPENDED and same_python and value:
            forwarded.search_paths[name] = value
        elif policy is Forwarding.AS_DEFAULT or name in requested.glob_matches:
            forwarded.defaults[name] = value

    if withheld_names:
        names = format_list(sorted(withheld_names), _MAX_LISTED_VARIABLES)
        log.info(f"not forwarding {names}: an interface, address or rank is specific to one node.")
    return ForwardedVariables(forwarded.overrides, dict(sorted(forwarded.defaults.items())), forwarded.search_paths)


def _parse_env_flags(env_flags: Sequence[str], environ: Mapping[str, str]) -> _EnvFlags:
    """Parse the values of --env. Raises UsageError for an invalid name, or a name that `environ` lacks."""
    parsed = _EnvFlags({}, set(), set())
    for flag in env_flags:
        name, equals_sign, value = flag.partition("=")
        if equals_sign:
            parsed.literals[_parse_variable_name(name)] = value
            continue
        for item in map(str.strip, flag.split(",")):
            if _GLOB.fullmatch(item):
                matches = fnmatch.filter(environ, item)
                if not matches:
                    log.info(f"--env {item} matches no variable on this machine.")
                parsed.glob_matches.update(matches)
            elif _parse_variable_name(item) in environ:
                parsed.names.add(item)
            else:
                raise create_usage_error(
                    f"--env {item}: the variable is not set on this machine.",
                    f"Export it first, or pass --env {item}=VALUE.",
                )
    return parsed


def _parse_variable_name(text: str) -> str:
    name = text.strip()
    if not _VARIABLE_NAME.fullmatch(name):
        raise create_usage_error(
            f"--env takes NAME, 'GLOB*' or NAME=VALUE, but {text!r:.60} is not a valid variable name."
        )
    return name
