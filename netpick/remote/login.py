"""Builds the ssh command and the shell script that start the supervisor on a node.

The remote command is only the word `sh`, because the quoting rules of the user's login shell are unknown. Everything
else is sent through stdin, where `ps` cannot show a secret.
"""

import getpass
import os
import shlex
import subprocess
import sys
from pathlib import Path

from msgspec import Struct

import netpick
from netpick.host import interfaces
from netpick.remote.forwarding import ForwardedVariables
from netpick.remote.hostlist import SshHost
from netpick.remote.protocol import FRAME_PREFIX, FrameKind

CONNECT_TIMEOUT_S = 7  # covers two lost SYNs and the login to a jump host
# ssh uses the first value of an option, so those in --ssh take precedence. None of these affects host key checking.
_SSH_OPTIONS = (
    "BatchMode=yes",
    f"ConnectTimeout={CONNECT_TIMEOUT_S}",
    "LogLevel=ERROR",  # prints the reason for a failure, but no banner
    "RemoteCommand=none",
)
# This must run on any Python, with any version of netpick or none. It removes the working directory from sys.path, so
# that a file such as random.py there cannot shadow a module. It imports the subcommand before it reports READY, so that
# a broken installation is detected before any node starts.
_PYTHON_BOOTSTRAP = """\
import importlib.util, sys
sys.path = [directory for directory in sys.path if directory]
if not importlib.util.find_spec("netpick"):
    print("\\n{prefix} {kinds.NO_NETPICK} 0")
    sys.exit()
import netpick
version = getattr(netpick, "__version__", "unknown")
if version != "{version}":
    print("\\n{prefix} {kinds.VERSION_MISMATCH} %d\\n%s" % (len(version), version))
    sys.exit()
importlib.import_module("netpick.cli.{subcommand}")
from netpick.cli import serve_node
serve_node()
"""


class LoginConfig(Struct, frozen=True):
    """The login settings that all nodes share.

    Attributes:
        ssh_command: The program and arguments from --ssh.
        subcommand: The netpick subcommand that the nodes run.
        python: The path of the nodes' Python interpreter.
        working_directory: The directory in which the command starts.
        requires_working_directory: Whether the login fails if that directory is missing.
        variables: The environment variables to forward.
        shutdown_timeout_s: The time between SIGTERM and SIGKILL.
    """

    ssh_command: tuple[str, ...]
    subcommand: str
    python: str
    working_directory: str
    requires_working_directory: bool
    variables: ForwardedVariables
    shutdown_timeout_s: float

    @property
    def is_openssh(self) -> bool:
        """Whether the program is named ssh. Another program may not accept OpenSSH's options."""
        return Path(self.ssh_command[0]).stem.lower() == "ssh"

    def build_ssh_command(self, host: SshHost) -> list[str]:
        """Return the argv that starts `sh` on `host`."""
        if not self.is_openssh:
            return [*self._build_command_prefix(host), host.destination, "sh"]
        options = [f"-o{option}" for option in _SSH_OPTIONS]
        return [*self._build_command_prefix(host), "-T", *options, "--", host.destination, "sh"]

    def format_manual_command(self, host: SshHost, remote_command: str) -> str:
        """Return the command line that a user would type to run `remote_command` on `host`."""
        return shlex.join([*self._build_command_prefix(host), host.destination, remote_command])

    def build_bootstrap_script(self) -> str:
        """Return the script for `sh` that sets up the environment and execs the supervisor. It may contain secrets."""
        python = quote_remote_path(self.python)
        program = _PYTHON_BOOTSTRAP.format(
            prefix=FRAME_PREFIX, kinds=FrameKind, version=netpick.__version__, subcommand=self.subcommand
        )
        on_missing_directory = _format_abort(FrameKind.NO_DIRECTORY) if self.requires_working_directory else "true"
        lines = [
            "{",  # sh runs nothing until it has read the closing brace
            *(f"export {name}={shlex.quote(value)}" for name, value in self.variables.overrides.items()),
            *(_format_prepend(name, directories) for name, directories in self.variables.search_paths.items()),
            f"cd -- {quote_remote_path(self.working_directory)} 2>/dev/null || {on_missing_directory}",
            f"command -v {python} >/dev/null || {_format_abort(FrameKind.NO_PYTHON)}",
        ]
        if "PATH" not in self.variables.overrides and "/" in self.python:  # as if its virtual environment were active
            lines.append(f'export PATH="$(cd -- "$(dirname -- {python})" >/dev/null && pwd):$PATH"')
        return "\n".join([*lines, f"exec {python} -c {shlex.quote(program)}", "}"])

    def is_local_login(self, host: SshHost) -> bool:
        """Return whether ssh to `host` would log the current user in to this machine.

        A port other than 22 may lead to a container, and a proxy may lead to another machine, so neither is local.
        """
        if not self.is_openssh or sys.platform == "win32":
            return False
        try:
            config = self._query_ssh_config(host)
            user = getpass.getuser()
        except (OSError, KeyError, subprocess.TimeoutExpired):
            return False
        if config.get("user") != user or config.get("port") != "22" or {"proxyjump", "proxycommand"} & config.keys():
            return False
        resolved_addresses = interfaces.resolve_hostname(config["hostname"])
        return bool(resolved_addresses) and all(map(interfaces.is_local_address, resolved_addresses))

    def _query_ssh_config(self, host: SshHost) -> dict[str, str]:
        """Return ssh's effective configuration for `host`, from `ssh -G`."""
        command = [*self._build_command_prefix(host), "-G", "--", host.destination]
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=CONNECT_TIMEOUT_S)
        return dict(line.split(" ", 1) for line in os.fsdecode(result.stdout).splitlines() if " " in line)

    def _build_command_prefix(self, host: SshHost) -> list[str]:
        return [*self.ssh_command, "-p", str(host.port)] if host.port else list(self.ssh_command)


def quote_remote_path(path: str) -> str:
    """Quote `path` for sh. A leading ~ stays unquoted, so that it expands to the home directory on the node."""
    if path == "~" or path.startswith("~/"):
        return "~/" + shlex.quote(path[2:])
    return shlex.quote(path)


def _format_prepend(name: str, directories: str) -> str:
    """Return the sh statement that prepends `directories` to the search path in the variable `name`."""
    return f'export {name}={shlex.quote(directories)}"${{{name}:+:${name}}}"'


def _format_abort(kind: FrameKind) -> str:
    """Return the sh statement that sends an empty frame of `kind` and exits."""
    return f"{{ echo; echo {FRAME_PREFIX} {kind} 0; exit; }}"
