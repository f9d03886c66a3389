"""The DNS checks of `doctor`, against resolvers inside the emulated hosts."""

import os
import socket
import threading
import time

import pytest

from tests.support import Cluster
from tests.support.helpers import SLOW_NETWORK, UNSHAPED_NETWORK, run_cli
from tests.support.reports import run_doctor, run_on_each_host, run_single_node_doctor, unwrap_text

NXDOMAIN_FLAGS = b"\x81\x83"


def test_a_master_name_that_also_resolves_to_another_node_is_reported(run_cluster):
    cluster = Cluster(2, [SLOW_NETWORK], etc_hosts=["10.0.0.1 node0", "10.0.0.1 node0\n10.0.0.2 node0 node1"])
    text = run_doctor(run_cluster, cluster, env={"RESOLV_MULTI": "on"})[0].out
    assert "node0 resolves to different hosts. [dns-split]\n  node1 resolves it to 10.0.0.2, which is node1." in text


@pytest.mark.parametrize(
    ("record_flags", "expected_text"),
    [
        ("--host-record=node0,10.0.0.1", None),
        (
            "--host-record=node0,10.0.0.77",
            "node0 is 10.0.0.1 in /etc/hosts, but 10.0.0.77 in DNS. [dns-hosts]",
        ),
        (
            "--address=/node0/10.0.0.1 --ptr-record=1.0.0.10.in-addr.arpa,old-name",
            "node0 is 10.0.0.1, whose reverse record is old-name. [dns-reverse]",
        ),
    ],
    ids=["consistent", "stale-address", "stale-reverse-record"],
)
def test_inconsistent_records_in_a_real_dns_server_are_reported(
    run_cluster, require_program, record_flags, expected_text
):
    require_program("dnsmasq", "dnsmasq-base")
    # With --no-daemon, dnsmasq does not switch to another user, which would fail in a user namespace.
    dnsmasq_command = f"dnsmasq --no-daemon -C /dev/null --no-resolv --no-hosts --local=// {record_flags}"
    setup_script = f"""setsid -f {dnsmasq_command} &>/dev/null </dev/null
        for _ in $(seq 100); do ss -lun | grep -q :53 && break; sleep 0.02; done"""
    output = run_single_node_doctor(run_cluster, Cluster(1, [UNSHAPED_NETWORK], {0: setup_script}))
    if expected_text:
        assert expected_text in unwrap_text(output.out)
    else:
        assert "[dns-" not in output.out


@pytest.mark.parametrize(
    ("delay_s", "expected_text"),
    [(None, "does not respond within 2 s. [dns-dead]"), (0.7, "takes over 0.5 s to respond. [dns-slow]")],
    ids=["unresponsive", "slow"],
)
def test_an_unresponsive_or_slow_resolver_is_reported(run_cluster, delay_s, expected_text):
    def serve_nxdomain(server):
        for _ in range(20):
            query, client_address = server.recvfrom(512)
            time.sleep(delay_s)
            server.sendto(query[:2] + NXDOMAIN_FLAGS + query[4:], client_address)

    def job(rank):
        server = socket.socket(type=socket.SOCK_DGRAM)
        server.bind(("127.0.0.1", 53))
        if delay_s:
            threading.Thread(target=serve_nxdomain, args=(server,), daemon=True).start()
        os.environ["RES_OPTIONS"] = "timeout:1 attempts:1"
        return run_cli("doctor")

    (output,) = run_on_each_host(run_cluster, Cluster(1, [UNSHAPED_NETWORK]), job)
    assert f"the resolver 127.0.0.1 {expected_text}" in unwrap_text(output.out)
