"""How --hosts logs in to the nodes, and what it reports when a login fails."""

import shlex
import subprocess
import sys

import netpick
from netpick.remote import session
from tests.support import Cluster, NetworkSpec, build_nft_command, ssh
from tests.support.helpers import UNSHAPED_NETWORK, run_cli
from tests.support.ssh import BOTH_HOSTS, NETPICK_OFF, TWO_NODES_AND_TERMINAL, get_host_lines


def test_unreachable_hosts_are_reported_with_the_ssh_error(run_on_terminal, tmp_path):
    def job(rank):
        command = ("--", "touch", tmp_path / "ran")
        refused = run_cli("run", "--hosts", "box0,box1,nowhere", *command)
        dropped = run_cli("run", "--hosts", "box0,box2", "--ssh", "ssh -o ConnectTimeout=1", *command)
        return refused, dropped, ssh.wait_for_cleanup()

    cluster = Cluster(4, [UNSHAPED_NETWORK], {2: build_nft_command("drop")})
    refused, dropped, is_clean = run_on_terminal(cluster, job, no_sshd=[1, 3], env=NETPICK_OFF)
    assert refused.code == dropped.code == 1 and is_clean and not (tmp_path / "ran").exists()
    assert "ssh could not log in to box1 and nowhere. [launch-ssh]" in refused.err
    assert "box1: ssh: connect to host 10.0.0.2 port 22: Connection refused" in refused.err
    assert "nowhere: ssh: Could not resolve hostname nowhere" in refused.err
    assert "box2: ssh: connect to host 10.0.0.3 port 22: Connection timed out" in dropped.err


def test_ssh_never_prompts_and_never_accepts_an_unknown_host_key(run_on_terminal, require_program, tmp_path):
    require_program("script", "bsdutils")
    askpass_path = tmp_path / "askpass"
    askpass_path.write_text(f"#!/bin/sh\ntouch {tmp_path}/prompted; echo yes")
    askpass_path.chmod(0o755)

    def job(rank):
        ssh.prepend_client_config(f"""
            Host box0\n UserKnownHostsFile {tmp_path}/known
            Host box1\n PubkeyAuthentication no
            Host proxied\n HostName 10.0.0.2\n ProxyJump box0""")
        command_on_tty = "script -qec 'netpick run --hosts box0,box1,proxied -- true' /dev/null"
        return rank.run_shell(command_on_tty, stdin=subprocess.DEVNULL)

    result = run_on_terminal(TWO_NODES_AND_TERMINAL, job, env={"DISPLAY": ":0", "SSH_ASKPASS": str(askpass_path)})
    assert result.returncode == 1 and sorted(path.name for path in tmp_path.iterdir()) == ["askpass"]
    assert "box0: Host key verification failed." in result.stdout and "proxied: Host key verification" in result.stdout
    assert "Permission denied" in get_host_lines("  box1", result.stdout)[0] and "ssh-copy-id" in result.stdout


def test_ports_jump_hosts_and_control_masters_in_ssh_config_are_used(run_on_terminal):
    """The nodes are behind a jump host that accepts two concurrent logins."""
    networks = [
        NetworkSpec("eth0", "10.0.0.{n}/24", host_indices=[0, 5]),
        NetworkSpec("eth1", "10.1.0.{n}/24", host_indices=range(5)),
    ]

    def job(rank):
        aliases = "".join(f"Host in{host}\n HostName 10.1.0.{host + 1}\n" for host in range(1, 5))
        multiplexing = f"ControlMaster auto\n ControlPersist 60\n ControlPath {ssh.SSH_DIRECTORY}/%h"
        ssh.prepend_client_config(
            f"{aliases}Host in*\n Port 2222\n ProxyJump box0\n RequestTTY force\n RemoteCommand tmux\n {multiplexing}"
        )
        return [run_cli("run", "--hosts", "in[1-4]", "--", "hostname") for _ in range(2)]

    sshd_options = ["MaxStartups 2", *["Port 22\nPort 2222"] * 5]
    cluster = Cluster(6, networks, etc_hosts="127.0.0.1 localhost")
    for result in run_on_terminal(cluster, job, sshd_options=sshd_options, env=NETPICK_OFF):
        assert sorted(result.out.splitlines()) == [f"in{host}: node{host}" for host in range(1, 5)], result.err


def test_logins_with_a_custom_command_are_concurrent_and_bounded(run_on_terminal, monkeypatch, tmp_path):
    monkeypatch.setattr(session, "MAX_CONCURRENT_LOGINS", 2)
    wrapper_path, log_path = tmp_path / "my login", tmp_path / "log"
    # Each login takes a second, and logs a + line when it starts and a - line when it ends.
    wrapper_path.write_text(f'#!/bin/sh\necho "+ $*" >>{log_path}; sleep 1; echo - >>{log_path}; exec ssh "$@"')
    wrapper_path.chmod(0o755)
    arguments = ("run", "--hosts", "box[0-3]", "--ssh", shlex.quote(str(wrapper_path)), "--", "true")
    assert run_on_terminal(Cluster(5, [UNSHAPED_NETWORK]), lambda rank: run_cli(*arguments), env=NETPICK_OFF).code == 0
    events = log_path.read_text().splitlines()
    assert sorted(event for event in events if event != "-") == [f"+ box{host} sh" for host in range(4)]
    concurrent_counts = [count - 2 * events[:count].count("-") for count in range(len(events))]
    assert max(concurrent_counts) == 2


def test_hung_login_is_reported_and_terminated(run_on_terminal):
    def job(rank):
        ssh.write_login_script(1, "while read -r line; do :; done")
        return run_cli("run", *BOTH_HOSTS, "--timeout", "4", "--", "true"), ssh.wait_for_cleanup()

    result, is_clean = run_on_terminal(TWO_NODES_AND_TERMINAL, job)
    assert result.code == 1 and "box1: no response in 4 s." in result.err and is_clean


def test_incomplete_node_setup_is_reported_with_its_fix(run_on_terminal, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "empty"], check=True)
    empty_python = tmp_path / "empty/bin/python"
    for name, source in {"old": "__version__ = '0.0.9'", "broken": "import missing_dependency"}.items():
        (tmp_path / name / "netpick").mkdir(parents=True)
        (tmp_path / name / "netpick/__init__.py").write_text(source)
    version_message = f"netpick {netpick.__version__}, but another version is installed on box0 and box1"
    messages_by_flags = {
        ("--python", "/no/python"): "/no/python is missing on box0 and box1.",
        ("--workdir", "/no/directory"): "the working directory /no/directory is missing on box0 and box1.",
        ("--python", empty_python): f"ssh box1 '{empty_python} -m pip install ",
        ("--env", f"PYTHONPATH={tmp_path}/old"): version_message,
        ("--env", f"PYTHONPATH={tmp_path}/broken"): "box1: ModuleNotFoundError: No module named 'missing_dependency'",
    }

    def job(rank):
        return [run_cli("run", *BOTH_HOSTS, *flags, "--", "echo", "ran") for flags in messages_by_flags]

    for result, message in zip(run_on_terminal(TWO_NODES_AND_TERMINAL, job), messages_by_flags.values(), strict=True):
        assert (result.code, result.out) == (1, "") and message in result.err and "[launch-node-setup]" in result.err
