"""Formats environment changes for each shell, with its own quoting. An interface may legally be named `a;b$(c)`."""

import json
import re
import shlex
from collections.abc import Callable, Mapping
from typing import NamedTuple


class _Syntax(NamedTuple):
    format_assignment: Callable[[str, str], str]  # takes the name and the value
    unset_template: str
    failure_statement: str


def _format_fish_assignment(name: str, value: str) -> str:
    escaped = re.sub(r"[\\']", r"\\\g<0>", value)
    return f"set -gx {name} '{escaped}';"


def _format_powershell_assignment(name: str, value: str) -> str:
    escaped = re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", value)  # PowerShell also treats curly quotes as quotes
    return f"$env:{name} = '{escaped}';"


def _format_sh_assignment(name: str, value: str) -> str:
    # shlex leaves `=eth1` unquoted, which zsh would expand to the path of a command named eth1.
    quoted = shlex.quote(value)
    return f"export {name}={quoted};" if quoted.startswith("'") else f"export {name}='{quoted}';"


# Each statement ends in a semicolon, since an unquoted `eval $(...)` joins the lines.
_SYNTAX_BY_FORMAT = {
    "sh": _Syntax(_format_sh_assignment, "unset {};", "false"),
    "fish": _Syntax(_format_fish_assignment, "set -e {}; or true;", "false"),
    "powershell": _Syntax(_format_powershell_assignment, "$env:{} = $null;", "throw 'netpick env failed'"),
    "docker": _Syntax("{}={}".format, "", "netpick env failed"),  # Docker rejects a name with spaces
}
FORMATS = (*_SYNTAX_BY_FORMAT, "json")


def format_changes(output_format: str, changes: Mapping[str, str | None]) -> str:
    """Return the statements in `output_format` that apply `changes`. A value of None unsets the variable."""
    if output_format == "json":
        return json.dumps(changes, indent=2)
    syntax = _SYNTAX_BY_FORMAT[output_format]
    statements = (
        syntax.unset_template.format(name) if value is None else syntax.format_assignment(name, value)
        for name, value in changes.items()
    )
    return "\n".join(filter(None, statements))


def get_failure_statement(output_format: str) -> str:
    """Return output that makes a consumer of `output_format` fail. For JSON, that is text that does not parse."""
    return _SYNTAX_BY_FORMAT.get(output_format, _SYNTAX_BY_FORMAT["docker"]).failure_statement
