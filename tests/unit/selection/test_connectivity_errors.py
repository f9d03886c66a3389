"""The cause that is diagnosed from given probe results, for topologies that are expensive to build."""

import pytest

from netpick.model import ConnectFailure, ConnectivityCheck, Endpoint, Interface, Network, ProbeResults
from netpick.selection.connectivity_errors import diagnose_no_network
from tests.support.nodes import make_node, update_node

MASTER_ADDRESS = "10.0.0.1"


def diagnose_failures(
    failed_connections,
    *,
    node_count=2,
    store_address=MASTER_ADDRESS,
    separate_subnets=False,
    backend="nccl",
    node_fields=None,
    store_client_addresses=(),
    is_delayed=False,
    **check_fields,
):
    """Return the diagnosis for a single network, eth0, with `failed_connections` of (src, dst, outcome)."""
    nodes = []
    for index in range(node_count):
        address = f"10.0.{index if separate_subnets else 0}.{index + 1}"
        node = make_node(
            f"node{index}",
            (Interface("eth0", (address,), 24),),
            rank=index,
            probe_port=40000,
            port_range="32768-60999",
            source_address=address,
            store_address=store_address if index else "127.0.0.1",
        )
        nodes.append(update_node(node, **(node_fields or {})))
    endpoints = tuple(Endpoint(node.interfaces[0], node.store_connection.source_address) for node in nodes)
    network = Network(endpoints, ("eth0",) * node_count)
    failures = tuple(
        # Gloo requires only the connection from the larger address.
        ConnectFailure(src, dst, outcome, is_required=backend == "nccl" or src >= dst, is_delayed=is_delayed)
        for src, dst, outcome in failed_connections
    )
    check = ConnectivityCheck(network.key, backend, True, "patient", len(failures), failures=failures, **check_fields)
    results = ProbeResults(
        tuple(nodes), backend, connectivity_checks=(check,), store_client_addresses=store_client_addresses
    )
    return diagnose_no_network(results, backend, [network])


def fail_both_directions(outcome, first=0, second=1):
    return [(first, second, outcome), (second, first, outcome)]


@pytest.mark.parametrize(
    ("failed_connections", "scenario", "expected_code", "expected_text"),
    [
        pytest.param(fail_both_directions("dropped"), {"store_address": "10.96.0.7", "separate_subnets": True, "master_port_open": True}, "network-firewall", "port 29500 accepts connections", id="service-address-and-network-policy"),
        pytest.param(fail_both_directions("dropped"), {"store_address": "203.0.113.1"}, "network-unreachable", "must allow TCP 32768-60999", id="nat-or-security-group-in-one-subnet"),
        pytest.param(fail_both_directions("no-route"), {"store_address": "127.0.0.1", "separate_subnets": True}, "network-nat", "a tunnel or NAT forwards only the master port", id="ssh-tunnel"),
        pytest.param(fail_both_directions("rejected"), {"is_delayed": True}, "network-firewall", "port 29500 accepts connections", id="rate-limited-firewall-errors"),
        pytest.param(fail_both_directions("stranger"), {}, "network-unreachable", "typically a proxy or service mesh", id="service-mesh"),
        pytest.param([(1, 0, "dropped")], {}, "network-firewall", "If node1 filters outbound traffic", id="inbound-or-outbound-filter"),
        pytest.param([(1, 1, "dropped")], {}, "network-unreachable", "The ranks on node1 connect to each other at 10.0.0.2", id="own-address"),
        pytest.param(
            fail_both_directions("dropped", 0, 2) + fail_both_directions("dropped", 1, 2), {"node_count": 3, "store_address": "203.0.113.1", "separate_subnets": True, "master_port_clients": (1,)},
            "network-nat", "node2 reached node0 at 203.0.113.1", id="one-node-in-another-cloud",
        ),
        pytest.param(fail_both_directions("dropped"), {"node_fields": {"system": "Windows", "port_range": ""}}, "network-firewall", "Allow TCP 49152-65535 from the other nodes, in the firewall of node0 and node1.", id="windows"),
    ],
)  # fmt: skip
def test_diagnosed_cause(failed_connections, scenario, expected_code, expected_text):
    diagnosis = diagnose_failures(failed_connections, **scenario)
    text = diagnosis.format_text()
    assert diagnosis.code == expected_code, text
    assert expected_text in text
    assert expected_code == "network-firewall" or "ufw" not in text


@pytest.mark.parametrize("outcome", ["dropped", "refused", "rejected"])
def test_firewall_on_both_nodes_gives_the_same_message_for_both_backends(outcome):
    failures = fail_both_directions(outcome)
    assert diagnose_failures(failures, backend="gloo").lines == diagnose_failures(failures, backend="nccl").lines


def test_firewall_rule_never_allows_a_range_of_public_addresses():
    public_addresses = ("8.1.0.1", "9.1.0.1", "11.1.0.1", "12.1.0.1")
    failures = [(src, 0, "dropped") for src in range(1, 5)]
    diagnosis = diagnose_failures(failures, node_count=5, backend="gloo", store_client_addresses=public_addresses)
    rules = [line for line in diagnosis.lines if line.startswith("  ufw")]
    assert sorted(rule.split()[5] for rule in rules) == sorted(public_addresses)
