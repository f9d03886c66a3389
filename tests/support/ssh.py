"""Runs Debian's sshd on the hosts of a test cluster, and a test's job on the host that logs in to them."""

import os
import shutil
import subprocess
import time
from pathlib import Path

from tests.support import Cluster, NetworkSpec, get_return_values
from tests.support.helpers import SLOW_NETWORK
from tests.support.runner import TOOL_SEARCH_PATH, run_cluster
from tests.support.topology import STATE_DIRECTORY, resolve_for_host

SSH_DIRECTORY = STATE_DIRECTORY / "ssh"
_CLIENT_KEY = SSH_DIRECTORY / "key"
_HOST_KEY = SSH_DIRECTORY / "host-key"
_KNOWN_HOSTS = SSH_DIRECTORY / "known-hosts"
_CLIENT_CONFIG = SSH_DIRECTORY / "config"
_SSH_LISTENER = "00000000:0016"  # 0.0.0.0:22 in /proc/net/tcp

# Two nodes with a fast network, and a terminal host that has only the slow one.
FABRIC_NETWORK = NetworkSpec("eth1", "10.1.0.{n}/24", rate_mbit=1000, host_indices=[0, 1])
TWO_NODES_AND_TERMINAL = Cluster(3, [SLOW_NETWORK, FABRIC_NETWORK])
BOTH_HOSTS = ("--hosts", "box[0-1]")
NETPICK_OFF = {"NETPICK": "0"}  # the nodes then do not import torch, which takes most of a test's time


def run_on_terminal_host(cluster, job, *, terminal=None, no_sshd=None, sshd_options="", timeout_s=120, **run_options):
    """Call `job(rank)` on the terminal host, and return its result.

    The terminal's ssh knows the hosts as box0, box1 and so on, at their addresses on the first network. No other
    resolver knows those names. Host keys are checked strictly, and a login has no virtual environment.

    Args:
        terminal: The index of the terminal host. The default is the last.
        no_sshd: The indices of the hosts that run no sshd. The default is the terminal host.
        sshd_options: Lines for sshd_config, or a list of them by host.
        run_options: Passed to `run_cluster`.
    """
    terminal = cluster.host_count - 1 if terminal is None else terminal
    no_sshd = [terminal] if no_sshd is None else no_sshd

    def run_host(rank):
        if rank.host == terminal:
            _set_up_client(cluster)
        rank.barrier("keys")
        if rank.host not in no_sshd:
            _start_sshd(rank, sshd_options)
        rank.barrier("sshd")
        return job(rank) if rank.host == terminal else None

    results = run_cluster(cluster, run_host, set_rank_variables=False, timeout_s=timeout_s, **run_options)
    return get_return_values(results)[terminal]


def get_home_directory(host_index):
    """Return the $HOME of a login to that host."""
    return SSH_DIRECTORY / f"home{host_index}"


def write_login_script(host_index, script):
    (get_home_directory(host_index) / ".bashrc").write_text(script)


def prepend_client_config(text):
    """Insert `text` at the top of the terminal's ssh_config, where it takes precedence."""
    _CLIENT_CONFIG.write_text(f"{text}\nHost *\n{_CLIENT_CONFIG.read_text()}")


def start_netpick_run(*arguments):
    """Start `netpick run ARGUMENTS` as a process in a new session, so that a test can signal it."""
    pipe = subprocess.PIPE
    return subprocess.Popen(["netpick", "run", *arguments], start_new_session=True, stdout=pipe, stderr=pipe, text=True)


def get_host_lines(host, output):
    """Return the lines of `output` that have the prefix of `host`, without that prefix."""
    prefix = f"{host}: "
    return [line.removeprefix(prefix) for line in output.splitlines() if line.startswith(prefix)]


def find_command_lines(substring):
    """Return the command lines that contain `substring`, from all hosts."""
    command_lines = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            command_lines.append(path.read_bytes().replace(b"\0", b" ").decode(errors="replace").strip())
        except OSError:  # the process has just exited
            continue
    return [line for line in command_lines if substring in line]


def find_sleep_processes():
    """Return the command lines of the `sleep 700N` processes with which the tests simulate a job."""
    return [line for line in find_command_lines("sleep 700") if line.startswith("sleep")]


def wait_for_cleanup():
    """Wait until no job, supervisor or ssh client is left on any host. Return False on timeout."""
    return wait_until(
        lambda: not (find_sleep_processes() or find_command_lines("serve_node") or find_command_lines("-oBatchMode"))
    )


def wait_until(condition, timeout_s=30):
    """Poll `condition` until it is true. Return False on timeout."""
    deadline = time.monotonic() + timeout_s
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return bool(condition())


def _set_up_client(cluster):
    """Generate the keys, and mount an ssh_config with an alias for each host."""
    SSH_DIRECTORY.mkdir()
    Path("/run/sshd").mkdir()
    for key_path in (_CLIENT_KEY, _HOST_KEY):
        subprocess.run(["ssh-keygen", "-q", "-N", "", "-t", "ed25519", "-f", key_path], check=True)
    _KNOWN_HOSTS.write_text(f"* {_HOST_KEY.with_suffix('.pub').read_text()}")
    network = cluster.networks[0]
    aliases = [
        f"Host box{host}\n  HostName {resolve_for_host(network.address, host).split('/')[0]}\n"
        for host in cluster.get_attached_hosts(network)
    ]
    defaults = f"Host *\n  IdentityFile {_CLIENT_KEY}\n  IdentityAgent none\n  UserKnownHostsFile {_KNOWN_HOSTS}\n"
    _CLIENT_CONFIG.write_text("".join(aliases) + defaults)
    _run_mount("--bind", _CLIENT_CONFIG, "/etc/ssh/ssh_config")
    _hide_user_ssh_directory()


def _hide_user_ssh_directory():
    """Mount an empty directory over ~/.ssh, so that the developer's keys and settings cannot affect a test."""
    directory = Path("~root/.ssh").expanduser()
    if directory.is_dir():
        _run_mount("-t", "tmpfs", "tmpfs", directory)


def _start_sshd(rank, sshd_options):
    home_directory = get_home_directory(rank.host)  # so that a login reads none of the developer's startup files
    home_directory.mkdir()
    _hide_user_ssh_directory()
    config_path = SSH_DIRECTORY / f"sshd{rank.host}"
    config_path.write_text(f"""{resolve_for_host(sshd_options, rank.host)}
        HostKey {_HOST_KEY}
        AuthorizedKeysFile {_CLIENT_KEY}.pub
        PidFile none
        StrictModes no
        SetEnv HOME={home_directory} HOST={rank.host} OMP_NUM_THREADS=1
    """)
    # sshd daemonizes, and is killed with the cluster's PID namespace.
    sshd_path = shutil.which("sshd", path=TOOL_SEARCH_PATH)
    subprocess.run([sshd_path, "-f", config_path], check=True, env={"PATH": os.defpath})
    assert wait_until(lambda: _SSH_LISTENER in Path("/proc/net/tcp").read_text())


def _run_mount(*arguments):
    subprocess.run(["mount", *arguments], check=True)
