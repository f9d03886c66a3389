"""How `run --hosts` forwards signals and terminates the nodes' processes."""

import os
import signal
import time

import psutil
import pytest

from tests.support import Cluster, build_nft_command, ssh
from tests.support.helpers import UNSHAPED_NETWORK, run_cli
from tests.support.ssh import BOTH_HOSTS, NETPICK_OFF, TWO_NODES_AND_TERMINAL, get_host_lines

# The first of these processes leaves its session and its parent.
PROCESS_TREE = "setsid -f sleep 7001; sh -c 'sleep 7002; :' & sleep 7003"
PROCESS_TREE_IGNORING_SIGTERM = f"(trap '' TERM; sleep 7004) & {PROCESS_TREE}"


@pytest.mark.parametrize(("last_command", "exit_code"), [("exit 7", 7), ("kill -KILL $$", 137)])
def test_first_failure_terminates_the_other_nodes_and_sets_the_exit_code(run_on_terminal, last_command, exit_code):
    # Host 1 fails once host 0's three processes have started. The hosts share a PID namespace.
    script = f"""if [ $HOST = 0 ]; then trap 'echo cleaning up; exit 1' TERM; {PROCESS_TREE} & wait; fi
        until [ $(grep -lsax '^sleep.700[1-3].$' /proc/*/cmdline | wc -l) = 3 ]; do sleep 0.05; done
        printf broken >&2; {last_command}"""

    def job(rank):
        return run_cli("run", *BOTH_HOSTS, "--", "sh", "-c", script), ssh.find_sleep_processes()

    result, remaining = run_on_terminal(TWO_NODES_AND_TERMINAL, job, env=NETPICK_OFF)
    assert (result.code, result.out, remaining) == (exit_code, "box0: cleaning up\n", [])
    assert "box1: broken\n" in result.err
    assert f"box1 exited with code {exit_code}, so netpick stopped box0." in result.err


def test_node_terminated_during_the_rendezvous_prints_nothing(run_on_terminal):
    def job(rank):
        (ssh.get_home_directory(0) / "train").symlink_to("/bin/true")
        return run_cli("run", *BOTH_HOSTS, "--workdir", "~", "--", "./train")

    result = run_on_terminal(TWO_NODES_AND_TERMINAL, job)
    assert result.code == 127 and "box1: netpick: ./train: not found" in result.err
    assert "interrupted" not in result.err and not get_host_lines("box0", result.err)


def test_successful_job_keeps_its_background_processes(run_on_terminal, tmp_path):
    upload = f"until [ -e {tmp_path}/go ]; do sleep 0.05; done; seq 100000 && touch {tmp_path}/uploaded"

    def job(rank):
        result = run_cli("run", "--hosts", "box0", "--", "sh", "-c", f"nohup sh -c '{upload}' &")
        (tmp_path / "go").touch()
        return result, ssh.wait_until((tmp_path / "uploaded").exists), ssh.wait_for_cleanup()

    result, has_uploaded, is_clean = run_on_terminal(Cluster(2, [UNSHAPED_NETWORK]), job, env=NETPICK_OFF)
    assert result.code == 0 and "box0: netpick: still running in the background: sh" in result.err
    assert has_uploaded and is_clean


def test_later_failure_terminates_background_processes_of_a_successful_node(run_on_terminal):
    script = "if [ $HOST = 0 ]; then setsid -f sleep 7001 >/dev/null 2>&1; else sleep 1; exit 3; fi"

    def job(rank):
        return run_cli("run", *BOTH_HOSTS, "--", "sh", "-c", script).code, ssh.find_sleep_processes()

    assert run_on_terminal(TWO_NODES_AND_TERMINAL, job, env=NETPICK_OFF) == (3, [])


def test_torchrun_workers_get_each_signal_once_and_have_time_to_checkpoint(run_on_terminal, tmp_path):
    (tmp_path / "train.sh").write_text("""
        trap 'echo usr1' USR1; trap 'echo usr2' USR2; trap 'echo term; stopped=1' TERM
        echo started; until [ $stopped ]; do sleep 0.05; done
        sleep 6 && echo saved within $TORCH_ELASTIC_SHUTDOWN_TIMEOUT""")

    def job(rank):
        script = f"torchrun --no-python sh {tmp_path}/train.sh; :"
        process = ssh.start_netpick_run("--hosts", "box0", "--shutdown-timeout", "60", "--", "sh", "-c", script)
        lines = []
        for signal_number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM):
            lines.append(process.stdout.readline())
            process.send_signal(signal_number)
        return "".join(lines) + process.communicate()[0], process.returncode

    stdout, exit_code = run_on_terminal(Cluster(2, [UNSHAPED_NETWORK]), job, env=NETPICK_OFF)
    assert get_host_lines("box0", stdout) == ["started", "usr1", "usr2", "term", "saved within 60"]
    assert exit_code == 143


@pytest.mark.parametrize(
    ("signal_number", "script", "exit_code"),
    [
        (signal.SIGINT, PROCESS_TREE_IGNORING_SIGTERM, 130),
        (signal.SIGHUP, PROCESS_TREE, -1),
        (signal.SIGKILL, PROCESS_TREE, -9),
    ],
    ids=["sigint", "sighup", "sigkill"],
)
def test_no_process_outlives_the_terminal(run_on_terminal, signal_number, script, exit_code):
    def job(rank):
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, netpick would inherit SIG_IGN
        flags = (*BOTH_HOSTS, "--shutdown-timeout", "1")
        process = ssh.start_netpick_run(*flags, "--", "sh", "-c", f"echo started; {script}")
        first_lines = sorted(process.stdout.readline() for _ in range(2))
        assert ssh.wait_until(lambda: len(ssh.find_sleep_processes()) == 2 * script.count("sleep"))
        os.killpg(process.pid, signal_number)
        return first_lines, process.wait(), ssh.wait_for_cleanup()

    expected_lines = ["box0: started\n", "box1: started\n"]
    assert run_on_terminal(TWO_NODES_AND_TERMINAL, job, env=NETPICK_OFF) == (expected_lines, exit_code, True)


def test_no_process_outlives_a_killed_supervisor(run_on_terminal):
    def job(rank):
        process = ssh.start_netpick_run("--hosts", "box0", "--", "sh", "-c", f"echo $PPID; {PROCESS_TREE}")
        supervisor_pid = int(process.stdout.readline().split()[-1])
        assert ssh.wait_until(lambda: len(ssh.find_sleep_processes()) == 3)
        os.kill(supervisor_pid, signal.SIGKILL)
        return process.communicate()[1], process.returncode, ssh.find_sleep_processes()

    stderr, exit_code, remaining = run_on_terminal(Cluster(2, [UNSHAPED_NETWORK]), job, env=NETPICK_OFF)
    assert (exit_code, remaining) == (1, []) and "box0: netpick's supervisor was killed" in stderr


def test_job_survives_an_outage_at_the_terminal(run_on_terminal, tmp_path):
    """The terminal is disconnected and suspended, like a laptop, for longer than the shutdown and login timeouts."""
    script = f"echo started; until [ -e {tmp_path}/resumed ]; do sleep 0.1; done; echo finished"

    def job(rank):
        process = ssh.start_netpick_run("--hosts", "box0", "--timeout", "20", "--", "sh", "-c", script)
        process.stdout.readline()
        process.send_signal(signal.SIGSTOP)
        rank.run_shell(build_nft_command("drop")).check_returncode()
        time.sleep(32)
        rank.run_shell("nft flush ruleset").check_returncode()
        process.send_signal(signal.SIGCONT)
        (tmp_path / "resumed").touch()
        return process.communicate()[0], process.returncode

    assert run_on_terminal(Cluster(2, [UNSHAPED_NETWORK]), job, env=NETPICK_OFF) == ("box0: finished\n", 0)


def test_lost_connection_ends_the_job_immediately(run_on_terminal):
    def job(rank):
        process = ssh.start_netpick_run(*BOTH_HOSTS, "--", "sh", "-c", PROCESS_TREE)
        assert ssh.wait_until(lambda: len(ssh.find_sleep_processes()) == 6)
        next(child for child in psutil.Process(process.pid).children() if "box1" in child.cmdline()).kill()
        return process.communicate()[1], process.returncode, ssh.wait_for_cleanup()

    stderr, exit_code, is_clean = run_on_terminal(TWO_NODES_AND_TERMINAL, job, env=NETPICK_OFF)
    assert exit_code == 1 and "the connection to box1 was lost." in stderr and is_clean
