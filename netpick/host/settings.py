"""Reads the user's NCCL and Gloo settings from the environment and from NCCL's configuration files."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from netpick import options, variables
from netpick.backends import gloo, nccl
from netpick.host.files import read_text_or_empty

SYSTEM_CONF_DIRECTORY = Path("/etc")
_MAX_VALUE_LENGTH = 1023  # NCCL truncates a longer value from a file
_CONF_FILE_VARIABLE_VERSION = (2, 23)  # the first NCCL that reads NCCL_CONF_FILE
_HOME_VARIABLE_VERSION = (2, 30)  # the first NCCL that finds the user's file through HOME
_CRLF_SUPPORT_VERSION = (2, 30)  # the first NCCL that strips the carriage return from a line

# Most variables fail this prefix test, which is much faster than a lookup in the table.
_SETTING_PREFIXES = tuple(row.pattern.partition("*")[0] for row in variables.VARIABLES if row.is_user_setting)
_TYPO_CHECKED_NAMES = (
    nccl.IFNAME_VARIABLE,
    nccl.FAMILY_VARIABLE,
    gloo.IFNAME_VARIABLE,
    "NCCL_IB_DISABLE",
    "MASTER_ADDR",
    "MASTER_PORT",
)
_TYPO_CHECKED_PREFIXES = ("NC", "GL", "MAS", "NETP")
_MIN_TYPO_SIMILARITY = 0.88
# Other software reads these, although they resemble a checked name.
_SIMILAR_VALID_NAMES = {"UCCL_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME", "MCCL_SOCKET_IFNAME", "MASTER_PORTS"}


def read_backend_settings(environ: Mapping[str, str], nccl_version: str = "") -> dict[str, str]:
    """Return the user settings as Gloo and NCCL `nccl_version` read them, including any stray whitespace.

    `environ` takes precedence over the user's configuration file, and that over the system's. Only the variables that
    `netpick.variables` marks as user settings are returned, so a saved survey contains nothing unrelated.
    """
    values = dict(environ)
    for path in _list_conf_files(environ, nccl_version):
        values = parse_conf(read_text_or_empty(path, strip=""), nccl_version) | values
    names = sorted(filter(_is_user_setting, values))
    # An empty value counts as unset, except for NCCL_COMM_ID, where it is an error.
    return {name: values[name][:_MAX_VALUE_LENGTH] for name in names if values[name] or name == nccl.COMM_ID_VARIABLE}


def uses_rccl() -> bool:
    """Return whether the "nccl" backend on this node is AMD's RCCL, which has its own configuration files."""
    torch_version = sys.modules.get("torch.version")
    if torch_version and (torch_version.hip or torch_version.cuda):
        return bool(torch_version.hip)
    return os.path.exists("/dev/kfd") and not os.path.exists("/dev/nvidiactl")


def parse_conf(text: str, nccl_version: str = "") -> dict[str, str]:
    """Parse the `text` of nccl.conf. As in NCCL, a name's first line applies, and its value is everything after `=`."""
    strips_carriage_return = nccl.is_version_at_least(_CRLF_SUPPORT_VERSION, nccl_version)
    values: dict[str, str] = {}
    for line in text.split("\n"):
        name, separator, value = line.partition("=")
        if separator and name.startswith("NCCL_"):
            values.setdefault(name, value.removesuffix("\r") if strips_carriage_return else value)
    return values


def find_typos(environ: Mapping[str, str], nccl_version: str = "") -> dict[str, str]:
    """Map each misspelled variable in `environ`, and each line of nccl.conf that NCCL ignores, to its correction."""
    typos = _find_misspelled_variables(environ)
    for path in _list_conf_files(environ, nccl_version):
        for line in read_text_or_empty(path, strip="").split("\n"):
            # NCCL treats `export`, whitespace and a byte order mark as part of the name.
            literal_name, separator, _ = line.partition("=")
            name = literal_name.strip("\ufeff \t").removeprefix("export ").strip()
            is_ignored = bool(separator) and name != literal_name
            if is_ignored and name.startswith("NCCL_") and _is_user_setting(name) and name not in environ:
                typos[f"{literal_name!a:.80} in {path}"] = f"{name}=..., with nothing before the name or after it"
    return dict(sorted(typos.items()))


def _is_user_setting(name: str) -> bool:
    # A glob in the table also matches a malformed name, such as one with a trailing space, which NCCL ignores.
    return (
        name.startswith(_SETTING_PREFIXES)
        and re.fullmatch(r"\w+", name) is not None
        and variables.find_variable(name).is_user_setting
    )


def _find_misspelled_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Map each name in `environ` that closely resembles a known variable to that variable, unless both are set."""
    known_names = [*_TYPO_CHECKED_NAMES, *options.VARIABLES]
    corrections = {}
    for name in environ.keys() - {*known_names, *_SIMILAR_VALID_NAMES}:
        uppercase_name = name.upper()
        if uppercase_name.startswith(_TYPO_CHECKED_PREFIXES) and not uppercase_name.startswith("NCCL_OOB"):
            import difflib  # imported lazily, because most jobs never reach this line

            for match in difflib.get_close_matches(uppercase_name, known_names, n=1, cutoff=_MIN_TYPO_SIMILARITY):
                if match not in environ:
                    corrections[name] = match
    return corrections


def _list_conf_files(environ: Mapping[str, str], nccl_version: str) -> list[Path]:
    """Return the configuration files that NCCL `nccl_version` reads: the user's, then the system's."""
    file_name = "rccl.conf" if uses_rccl() else "nccl.conf"
    system_file = SYSTEM_CONF_DIRECTORY / file_name
    if environ.get("NCCL_CONF_FILE") and nccl.is_version_at_least(_CONF_FILE_VARIABLE_VERSION, nccl_version):
        return [Path(environ["NCCL_CONF_FILE"]), system_file]
    reads_home_variable = nccl.is_version_at_least(_HOME_VARIABLE_VERSION, nccl_version)
    home_directory = environ.get("HOME") if reads_home_variable else _get_passwd_home_directory()
    return [system_file] if home_directory is None else [Path(f"{home_directory}/.{file_name}"), system_file]


def _get_passwd_home_directory() -> str | None:
    """Return the current user's home directory from the password database, or None if it has no entry."""
    if sys.platform == "win32":
        return None
    import pwd

    try:
        return pwd.getpwuid(os.getuid()).pw_dir
    except KeyError:  # a container may run under a uid that has no account
        return None
