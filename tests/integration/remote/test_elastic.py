"""Elastic jobs under `run --hosts`, which continue without some of their nodes."""

from netpick.remote import session
from tests.support import Cluster, build_nft_command, ssh
from tests.support.helpers import UNSHAPED_NETWORK, run_cli
from tests.support.ssh import BOTH_HOSTS, NETPICK_OFF, TWO_NODES_AND_TERMINAL

THREE_NODES_AND_TERMINAL = Cluster(4, [UNSHAPED_NETWORK])


def test_job_shrinks_when_a_node_fails(run_on_terminal, tmp_path):
    (tmp_path / "train.sh").write_text("""
        [ $WORLD_SIZE = 1 ] && exec echo finished alone
        [ $HOST = 1 ] && kill -KILL $PPID; sleep 3; exit 1""")
    rdzv_conf = "last_call_timeout=4,keep_alive_interval=1,keep_alive_max_attempt=3"
    elastic_flags = ("--nnodes", "1:2", "--rdzv-backend", "c10d", "--rdzv-conf", rdzv_conf, "--max-restarts", "3")
    arguments = ("run", *BOTH_HOSTS, "--", "torchrun", *elastic_flags, "--no-python", "sh", tmp_path / "train.sh")
    result = run_on_terminal(TWO_NODES_AND_TERMINAL, lambda rank: run_cli(*arguments))
    assert (result.code, result.out) == (0, "box0: finished alone\n"), result.err
    assert "box1 exited with code 137. The job is elastic, so it continues without that node." in result.err


def test_job_does_not_wait_for_an_unresponsive_node(run_on_terminal, monkeypatch):
    """box0 finishes, box1 drops all packets, and box2 prints nothing for longer than the ping timeout."""
    monkeypatch.setattr(session, "PING_TIMEOUT_S", 2.0)
    drop_all = build_nft_command("drop")
    script = f"case $HOST in 0) sleep 2;; 1) sleep 0.5; {drop_all}\n sleep 20;; 2) sleep 5; echo finished;; esac"
    arguments = ("run", "--hosts", "box[0-2]", "--env", "PET_NNODES=2:3", "--", "sh", "-c", script)
    result = run_on_terminal(THREE_NODES_AND_TERMINAL, lambda rank: run_cli(*arguments), env=NETPICK_OFF)
    assert (result.code, result.out) == (0, "box2: finished\n") and "the connection to box1 was lost." in result.err


def test_job_starts_without_an_unreachable_host(run_on_terminal):
    arguments = ("run", "--hosts", "box[0-2]", "--", "torchrun", "--nnodes", "2:3", "--rdzv-backend", "c10d")
    arguments += ("--rdzv-conf", "last_call_timeout=1", "--no-python", "printenv", "WORLD_SIZE")
    result = run_on_terminal(THREE_NODES_AND_TERMINAL, lambda rank: run_cli(*arguments), no_sshd=[0, 3])
    assert (result.code, sorted(result.out.splitlines())) == (0, ["box1: 2", "box2: 2"]), result.err
    assert "starts although ssh could not log in to box0" in result.err


def test_job_ends_below_its_minimum_node_count(run_on_terminal):
    script = "sleep 1; [ $HOST = 0 ] && sleep 7001; exit 4"

    def job(rank):
        result = run_cli("run", "--hosts", "box[0-2]", "--env", "PET_NNODES=2:3", "--", "sh", "-c", script)
        return result, ssh.find_sleep_processes()

    result, remaining = run_on_terminal(THREE_NODES_AND_TERMINAL, job, env=NETPICK_OFF)
    assert (result.code, remaining) == (4, [])
    assert result.err.count("is elastic") == 1 and "stopped box0." in result.err
