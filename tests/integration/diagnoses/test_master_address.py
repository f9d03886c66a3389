"""Diagnoses for a master that cannot be reached. Each test builds the real fault, and asserts the user's message."""

import re
import socket
import threading

import pytest

import netpick
from tests.support import Cluster, NetworkSpec, build_nft_command, get_return_values
from tests.support.helpers import UNSHAPED_NETWORK, get_error_messages, make_configure_job, make_training_job

PLAIN_CLUSTER = Cluster(2, [UNSHAPED_NETWORK])
# As between virtual machines on different hypervisors, each host has its own subnet on eth1.
HOST_ONLY_NETWORK = NetworkSpec("eth1", ["192.168.121.2/24", "192.168.122.2/24"], is_disconnected=True)
DISCONNECTED_NETWORK = NetworkSpec("eth1", "10.1.0.{n}/24", is_disconnected=True)
ADD_UNRESPONSIVE_GATEWAY = (
    "ip neigh add 192.168.12{n}.1 lladdr 02:00:00:00:00:01 dev eth1; ip route add default via 192.168.12{n}.1"
)


def make_firewalled_cluster(*rules):
    """Return two hosts, with the nftables input `rules` on host 0."""
    return Cluster(2, [UNSHAPED_NETWORK], {0: build_nft_command(*rules)})


def run_failing_rendezvous(run_cluster, cluster, master):
    """Assert that both ranks raise with MASTER_ADDR=`master`. Return the messages of the leader and the participant."""
    results = run_cluster(cluster, make_configure_job(timeout=2), env={"MASTER_ADDR": master})
    assert all(isinstance(result.error, netpick.NetpickError) for result in results), [result.log for result in results]
    return [str(result.error) for result in results]


def assert_training_succeeds(run_cluster, cluster, master):
    reports = get_return_values(run_cluster(cluster, make_training_job(), env={"MASTER_ADDR": master}))
    assert [report["size"] for report in reports] == [2, 2]


@pytest.mark.parametrize(
    ("cluster", "master", "code", "expected_text"),
    [
        (PLAIN_CLUSTER, "nodeO", "meeting-unresolved", "The name nodeO does not resolve."),
        (PLAIN_CLUSTER, "localhost", "meeting-loopback", "localhost is a loopback address (127.0.0.1) here. That is this node itself."),
        (PLAIN_CLUSTER, "node0", "meeting-refused", "10.0.0.1:29500 refuses the connection."),
        (PLAIN_CLUSTER, "10.7.0.1", "meeting-no-route", "10.7.0.1:29500 has no route from here."),
        (make_firewalled_cluster("tcp dport 29500 drop"), "node0", "meeting-dropped", "has that address, so a firewall or security group drops the port"),
        (
            make_firewalled_cluster("tcp dport 29500 reject with icmpx admin-prohibited"),
            "node0",
            "meeting-rejected",
            "10.0.0.1:29500 is reported unreachable.\n  A host on this network has that address, so a firewall",
        ),
    ],
    ids=["unresolved", "loopback", "refused", "no-route", "dropped", "rejected"],
)  # fmt: skip
def test_unreachable_master(run_cluster, cluster, master, code, expected_text):
    results = run_cluster(cluster, make_configure_job(timeout=0.7), absent_hosts=[0], env={"MASTER_ADDR": master})
    (message,) = get_error_messages(results, code)
    assert message.startswith(f"netpick: node1 has not reached the master, {master}:29500, in 1 s. [{code}]")
    assert expected_text in message


@pytest.mark.parametrize(
    ("handle_connection", "code", "expected_text"),
    [
        (lambda sock: sock.close(), "meeting-proxy", "accepts the connection and then closes it"),
        (lambda sock: None, "meeting-proxy", "accepts the connection and then does not respond"),
        (lambda sock: sock.send(b"HTTP/1.1 400"), "meeting-stranger", "responds, but not with the TCPStore protocol"),
    ],
    ids=["closes", "no-response", "http"],
)
def test_other_service_on_the_master_port(run_cluster, handle_connection, code, expected_text):
    def accept_connections(listener):
        connections = []  # referenced, so that garbage collection does not close them
        for _ in range(100):
            connections.append(listener.accept()[0])
            handle_connection(connections[-1])

    def job(rank):
        if rank.rank == 0:
            listener = socket.create_server(("", 29500))
            threading.Thread(target=accept_connections, args=(listener,), daemon=True).start()
        rank.barrier("listening")
        try:
            netpick.configure(timeout=1)
        finally:
            rank.barrier("done")

    results = run_cluster(PLAIN_CLUSTER, job)
    (leader_message,) = get_error_messages(results[:1], "meeting-port-held")
    assert "the master port, 29500, is held by " in leader_message
    assert "(pid " in leader_message
    assert f"10.0.0.1:29500 {expected_text}." in get_error_messages(results[1:], code)[0]


def test_master_name_resolves_differently_on_one_node(run_cluster):
    cluster = Cluster(3, [UNSHAPED_NETWORK], etc_hosts=["10.0.0.1 head", "10.0.0.1 head", "10.0.0.2 head"])
    results = run_cluster(cluster, make_configure_job(timeout=1.5), env={"MASTER_ADDR": "head"})
    (message,) = set(get_error_messages(results[:2], "launch-missing"))
    assert "head is 10.0.0.1 here. It must name this host on every node." in message
    assert "10.0.0.2:29500 refuses the connection." in get_error_messages(results[2:], "meeting-refused")[0]


@pytest.mark.parametrize(
    ("cluster", "master", "expected_text"),
    [
        (Cluster(2, [UNSHAPED_NETWORK, HOST_ONLY_NETWORK], {"all": ADD_UNRESPONSIVE_GATEWAY}), "192.168.121.2", "is on none of this node's networks, so the connection was routed through eth1 to a gateway."),
        (Cluster(2, [UNSHAPED_NETWORK, HOST_ONLY_NETWORK]), "192.168.121.2", "has no route from here.\n  node1 has 10.0.0.2/24 on eth0 and 192.168.122.2/24 on eth1."),
        (Cluster(2, [UNSHAPED_NETWORK, DISCONNECTED_NETWORK]), "10.1.0.1", "No host on eth1's network replies to ARP for that address."),
        (PLAIN_CLUSTER, "10.0.0.{n}", "10.0.0.2 is this node itself, and rank 0 has not started here."),
        (PLAIN_CLUSTER, "localhost", "localhost is a loopback address (127.0.0.1) here. That is this node itself."),
        (PLAIN_CLUSTER, "nodeO", "The name nodeO does not resolve."),
    ],
    ids=["gateway", "no-route", "no-arp-reply", "own-address", "loopback", "unresolved"],
)  # fmt: skip
def test_address_printed_by_rank_0_fixes_a_wrong_master_address(run_cluster, cluster, master, expected_text):
    leader_message, participant_message = run_failing_rendezvous(run_cluster, cluster, master)
    assert expected_text in participant_message
    assert "Allow TCP" not in participant_message
    assert "firewall" not in leader_message
    assert_training_succeeds(run_cluster, cluster, re.search(r"node0 has ([\d.]+)/24", leader_message)[1])


@pytest.mark.parametrize("firewall_action", ["drop", "reject with icmpx admin-prohibited"])
def test_printed_firewall_rule_fixes_a_blocked_master_port(run_cluster, firewall_action):
    rules = ("iifname lo accept", f"tcp dport 29500 {firewall_action}")
    _, participant_message = run_failing_rendezvous(run_cluster, make_firewalled_cluster(*rules), "node0")
    port, destination, source = re.search(r"Allow TCP (\d+) to (\S+) from (\S+)", participant_message).groups()
    accept_rule = f"ip saddr {source} ip daddr {destination} tcp dport {port} accept"
    assert_training_succeeds(run_cluster, make_firewalled_cluster(accept_rule, *rules), "node0")


def test_store_of_another_slurm_job(run_cluster):
    env = {
        "SLURM_STEP_NUM_TASKS": 2,
        "SLURM_PROCID": "{i}",
        "SLURM_STEP_ID": 0,
        "SLURM_JOB_ID": "4{i}",
        "MASTER_ADDR": "node0",
        "MASTER_PORT": 29500,
    }
    results = run_cluster(PLAIN_CLUSTER, make_configure_job(timeout=1), set_rank_variables=False, env=env)
    (warning,) = results[1].value.warnings
    assert "[meeting-other-job]" in warning and "That is Slurm step 40.0, and this is Slurm step 41.0." in warning
