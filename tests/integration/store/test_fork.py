"""A child that another thread forks during configure() must not keep the store's sockets."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import netpick
from netpick.rendezvous.leader import LeaderSession
from netpick.rendezvous.participant import ParticipantSession
from tests.support import Cluster, get_return_values, training
from tests.support.helpers import UNSHAPED_NETWORK, assert_trained_on, make_cli_job

TWO_HOSTS = Cluster(2, [UNSHAPED_NETWORK])


def fork_idle_child():
    """Fork a child that waits for a signal, and return it once its fork handlers have run."""
    read_descriptor, write_descriptor = os.pipe()
    if pid := os.fork():
        os.read(read_descriptor, 1)
        return psutil.Process(pid)
    os.write(write_descriptor, b"x")
    signal.pause()
    os._exit(0)


@pytest.mark.parametrize("caller", ["configure", "env"])
def test_forked_child_does_not_keep_the_master_port(run_cluster, caller):
    def job(rank):
        session_type, method_name = (
            (ParticipantSession, "_leave_after_success") if rank.rank else (LeaderSession, "send_node_configs")
        )
        method, children = getattr(session_type, method_name), []

        def fork_and_continue(*arguments):
            with ThreadPoolExecutor() as pool:
                children.append(pool.submit(fork_idle_child).result())
            method(*arguments)

        setattr(session_type, method_name, fork_and_continue)
        try:
            if caller == "configure":
                netpick.configure()
            else:
                assert make_cli_job("env")(rank).code == 0
                os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
            (child,) = children
            addresses = [address for each in child.net_connections("tcp") for address in (each.laddr, each.raddr)]
            assert 29500 not in [address.port for address in addresses if address]
            return training.run_training()
        finally:
            for child in children:
                child.kill()

    assert_trained_on(get_return_values(run_cluster(TWO_HOSTS, job)), 2, "eth0")
