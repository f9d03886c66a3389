"""How `run --hosts` relays the nodes' output."""

import pytest

from tests.support import Cluster, ssh
from tests.support.helpers import UNSHAPED_NETWORK, run_cli
from tests.support.ssh import BOTH_HOSTS, NETPICK_OFF, TWO_NODES_AND_TERMINAL, get_host_lines

LINE_COUNT = 300_000
SEQ_OUTPUT = [str(number) for number in range(1, LINE_COUNT + 1)]


def test_each_host_has_a_log_file_and_a_progress_bar_is_one_line(run_on_terminal, tmp_path):
    script = "echo out $HOST; for step in $(seq 65); do printf '\\r%s/65' $step >&2; done; echo >&2"
    (tmp_path / "box0.log").write_text("an earlier run\n")
    arguments = ("run", *BOTH_HOSTS, "--log-dir=~/", "--", "sh", "-c", script)
    env = {"HOME": str(tmp_path), **NETPICK_OFF}
    result = run_on_terminal(TWO_NODES_AND_TERMINAL, lambda rank: run_cli(*arguments), env=env)
    assert get_host_lines("box0", result.err) == ["65/65"] and get_host_lines("box1", result.out) == ["out 1"]
    logs = {path.name: sorted(path.read_text().splitlines()) for path in tmp_path.glob("*.log")}
    assert logs == {"box0.log": ["65/65", "an earlier run", "out 0"], "box1.log": ["65/65", "out 1"]}


def test_large_output_reaches_a_slow_reader_intact(run_on_terminal):
    script = f"netpick run --hosts box0,box1 -- seq {LINE_COUNT} | (sleep 2; cat)"
    stdout = run_on_terminal(TWO_NODES_AND_TERMINAL, lambda rank: rank.run_shell(script).stdout, env=NETPICK_OFF)
    assert get_host_lines("box0", stdout) == get_host_lines("box1", stdout) == SEQ_OUTPUT


def test_background_output_of_a_login_script_corrupts_no_frame(run_on_terminal):
    def job(rank):
        ssh.write_login_script(0, "(while printf 'you have mail'; do sleep 0.002; done) &")
        return run_cli("run", "--hosts", "box0", "--", "seq", LINE_COUNT)

    result = run_on_terminal(Cluster(2, [UNSHAPED_NETWORK]), job, env=NETPICK_OFF)
    assert result.code == 0 and "box0: you have mail" in result.err
    assert get_host_lines("box0", result.out) == SEQ_OUTPUT


@pytest.mark.parametrize("hosts_flag", ["", "--hosts box0"])
def test_exit_code_is_preserved_with_closed_streams(run_on_terminal, hosts_flag):
    def job(rank):
        command = f"netpick run --nnodes 1 {hosts_flag} -- sh -c 'echo; exit 5'"
        redirections = (">&-", "<&- >&- 2>&-", "2>/dev/full")
        return [rank.run_shell(f"{command} {redirection}").returncode for redirection in redirections]

    assert run_on_terminal(Cluster(2, [UNSHAPED_NETWORK]), job) == [5, 5, 5]


def test_broken_pipe_or_full_disk_ends_the_job(run_on_terminal):
    def job(rank):
        command = "netpick run --hosts box0 -- sh -c 'sleep 7001 & yes'"
        return rank.run_shell(f"{command} | head -1"), rank.run_shell(f"{command} >/dev/full"), ssh.wait_for_cleanup()

    broken_pipe, full_disk, is_clean = run_on_terminal(Cluster(2, [UNSHAPED_NETWORK]), job)
    assert broken_pipe.stdout == "box0: y\n" and "Traceback" not in broken_pipe.stderr + full_disk.stderr and is_clean
    assert full_disk.returncode == 2 and "No space left on device. [usage-file]" in full_disk.stderr
