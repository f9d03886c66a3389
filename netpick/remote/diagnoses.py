"""The diagnoses for hosts on which the supervisor did not start, and for lost ssh connections."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import netpick
from netpick.diagnostics.codes import Code
from netpick.model import Diagnosis
from netpick.model.text import format_list
from netpick.remote.hostlist import SshHost
from netpick.remote.login import LoginConfig, quote_remote_path
from netpick.remote.protocol import Frame, FrameKind

_MAX_LISTED_HOSTS = 8
_ADVICE_BY_SSH_ERROR = {
    "Host key verification": "netpick never accepts a host key. Log in manually, and verify the key that ssh shows.",
    "Permission denied": "netpick cannot prompt for a password. Install your key with ssh-copy-id, or use ssh-add.",
}


def diagnose_login_failures(login: LoginConfig, failures: Mapping[SshHost, Frame]) -> list[Diagnosis]:
    """Return one diagnosis per kind of frame in `failures`, which holds each failed host's first frame."""
    reasons_by_kind: dict[str, dict[SshHost, str]] = {}
    for host, frame in failures.items():
        reasons_by_kind.setdefault(frame.kind, {})[host] = frame.text
    return [
        replace(_diagnose_hosts(login, kind, reasons), nodes=tuple(map(str, reasons)))
        for kind, reasons in reasons_by_kind.items()
    ]


def merge_login_failures(failures: Sequence[Diagnosis]) -> Diagnosis:
    """Combine `failures` into the one error of a command that has too few nodes to start."""
    first, *others = failures
    lines = list(first.lines)
    for failure in others:
        lines += [f"Also, {failure.headline} [{failure.code}]", *failure.lines]
    nodes = tuple(host for failure in failures for host in failure.nodes)
    return replace(first, lines=(*lines, "The command was not started on any node."), nodes=nodes)


def diagnose_lost_connection(host: SshHost, reason: str) -> Diagnosis:
    lines = (
        f"{host}: {reason}",
        f"If {host} is still up, it terminates the job's processes once its sshd detects the closed connection.",
        "A job ends with its ssh connections, so start a long job in tmux on one of the nodes.",
    )
    return Diagnosis(Code.LAUNCH_SSH_LOST, f"the connection to {host} was lost.", lines, nodes=(str(host),))


def _diagnose_hosts(login: LoginConfig, kind: str, reasons: Mapping[SshHost, str]) -> Diagnosis:
    """Return the diagnosis for the hosts in `reasons`, which all failed with a frame of `kind`."""
    hosts = list(reasons)
    names = format_list(map(str, hosts), _MAX_LISTED_HOSTS)
    reason_lines = [f"{host}: {reasons[host]}" for host in hosts[:_MAX_LISTED_HOSTS] if reasons[host]]
    login_test = f"This command must succeed without a prompt: {login.format_manual_command(hosts[0], 'true')}"
    match kind:
        case FrameKind.DISCONNECTED:
            fixes = [fix for error, fix in _ADVICE_BY_SSH_ERROR.items() if any(error in line for line in reason_lines)]
            headline = f"ssh could not log in to {names}."
            return Diagnosis(Code.LAUNCH_SSH, headline, (*reason_lines, *fixes, login_test))
        case FrameKind.TIMED_OUT:
            fix = "If the login is only slow, increase --timeout."
            return Diagnosis(Code.LAUNCH_SSH, f"the login to {names} timed out.", (*reason_lines, login_test, fix))
        case FrameKind.NO_DIRECTORY:
            headline = f"the working directory {login.working_directory} is missing on {names}."
            fix = "Copy it there, or set the nodes' working directory with --workdir DIR."
            return Diagnosis(Code.LAUNCH_NODE_SETUP, headline, (fix,))
        case FrameKind.NO_PYTHON:
            fix = "Pass the nodes' Python in which netpick is installed, for example: --python '~/venv/bin/python'"
            return Diagnosis(Code.LAUNCH_NODE_SETUP, f"{login.python} is missing on {names}.", (fix,))
        case FrameKind.NO_NETPICK:
            headline = f"netpick is not installed in {login.python} on {names}."
        case FrameKind.VERSION_MISMATCH:
            headline = f"this is netpick {netpick.__version__}, but another version is installed on {names}."
        case _:
            headline = f"{login.python} could not start netpick on {names}."
    alternative = "If netpick is installed in another Python there, pass that with --python PATH."
    lines = (*reason_lines, *_format_install_commands(login, hosts), alternative)
    return Diagnosis(Code.LAUNCH_NODE_SETUP, headline, lines)


def _format_install_commands(login: LoginConfig, hosts: Sequence[SshHost]) -> list[str]:
    """Return the lines that tell the user how to install this version of netpick on `hosts`."""
    source = _find_install_source()
    pip_command = f"{quote_remote_path(login.python)} -m pip install {shlex.quote(source)}"
    heading = f"Copy {source} there if it is not shared, and install it:" if source.startswith("/") else "Install it:"
    return [heading, *(f"  {login.format_manual_command(host, pip_command)}" for host in hosts[:_MAX_LISTED_HOSTS])]


def _find_install_source() -> str:
    """Return the pip requirement for this netpick. pip records it in direct_url.json, unless it used an index."""
    from importlib import metadata  # these two are slow to import
    from urllib import parse

    try:
        origin = json.loads(metadata.distribution("netpick").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:  # running from a checkout
        return str(Path(netpick.__file__).parents[1])
    if "url" not in origin:
        return f"netpick=={netpick.__version__}"
    if "vcs_info" in origin:
        return f"{origin['vcs_info']['vcs']}+{origin['url']}@{origin['vcs_info']['commit_id']}"
    url = parse.urlsplit(origin["url"])
    return parse.unquote(url.path) if url.scheme == "file" else str(origin["url"])
