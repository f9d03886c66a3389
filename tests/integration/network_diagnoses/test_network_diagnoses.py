"""Network faults built in namespaces. Each diagnosis must be correct, and its commands must fix the fault."""

import ipaddress
import re

import pytest

import netpick
from tests.support import Cluster, NetworkSpec, build_nft_command, training
from tests.support.helpers import (
    ALLOW_ONLY_MASTER_PORT,
    UNSHAPED_NETWORK,
    configure_with_leak_check,
    get_error_messages,
    get_return_values,
    make_configure_job,
    make_mtu_black_hole,
    make_nat_cluster,
    make_training_job,
)

TIMEOUT_S = 3  # connections that time out are retried for this long
DOCKER_BRIDGE = NetworkSpec("docker0", "172.17.0.1/16", is_disconnected=True)
ENABLE_FORWARDING = "echo 1 >/proc/sys/net/ipv4/ip_forward"
DESCENDING_ADDRESSES = ["10.0.0.9/24", "10.0.0.2/24"]  # Gloo connects from the larger address, here the master's


def build_ufw_script(incoming="DROP", outgoing="ACCEPT"):
    """Return a script that enables the real ufw with the master port open, on private copies of its files."""
    edits = f"/^DEFAULT_INPUT_POLICY/s/=.*/={incoming}/; /^DEFAULT_OUTPUT_POLICY/s/=.*/={outgoing}/; /^IPT_SYSCTL/d"
    commands = ["ufw allow 29500/tcp", "ufw --force enable"]
    if outgoing != "ACCEPT":
        commands.append("ufw allow out 29500/tcp")
    return f"""set -e
        cp -r /etc/ufw /run/ufw$HOST; mount --bind /run/ufw$HOST /etc/ufw; cp /usr/share/ufw/*.rules /etc/ufw
        sed '{edits}' /etc/default/ufw >/run/default$HOST; mount --bind /run/default$HOST /etc/default/ufw
        sed -i 's/^LOGLEVEL=.*/LOGLEVEL=off/' /etc/ufw/ufw.conf; {"; ".join(commands)}"""


def build_nat_script(*prerouting, postrouting):
    chains = f"""chain pre {{ type nat hook prerouting priority -100; {"".join(f"{rule}; " for rule in prerouting)}}}
        chain post {{ type nat hook postrouting priority 100; {postrouting}; }}"""
    return f"nft -f - <<'RULES'\ntable ip nat {{\n{chains}\n}}\nRULES"


def make_cloud_cluster(*subnets):
    """Return one private network with a host in each of `subnets`. The master also has the public address 203.0.113.1."""
    networks = [NetworkSpec("ens5", f"{subnet}.1{{n}}/24", host_indices=[host]) for host, subnet in enumerate(subnets)]
    gateways = [f"ip addr add {subnet}.1/24 dev net{host}" for host, subnet in enumerate(subnets)]
    public_nat = build_nat_script(
        f"ip daddr 203.0.113.1 dnat to {subnets[0]}.11", postrouting="ct status dnat snat to 203.0.113.2"
    )
    setup = {host: f"ip route add default via {subnet}.1" for host, subnet in enumerate(subnets)}
    return Cluster(len(subnets), networks, {"switch": "\n".join([ENABLE_FORWARDING, *gateways, public_nat]), **setup})


def make_separate_sites_cluster(*private_addresses, forward_match="ip daddr 203.0.113.1"):
    """Return hosts that are each behind their own NAT router, which forwards the packets that match `forward_match`."""
    networks = [
        NetworkSpec("ens5", f"{address}/24", host_indices=[host]) for host, address in enumerate(private_addresses)
    ]
    switch, setup = ["ip link add name wan up type bridge"], {}
    for host, address in enumerate(private_addresses):
        gateway = ipaddress.ip_interface(f"{address}/24").network[1]
        rules = build_nat_script(f"iifname out {forward_match} dnat to {address}", postrouting="oifname out masquerade")
        switch.append(f"""ip netns add r{host}
            ip link add name in{host} up master net{host} type veth peer name in netns r{host}
            ip link add name out{host} up master wan type veth peer name out netns r{host}
            nsenter --net=/run/netns/r{host} bash -e <<'ROUTER'
            ip link set dev in up; ip addr add {gateway}/24 dev in; ip route add blackhole default; {ENABLE_FORWARDING}
            ip link set dev out up; ip addr add 203.0.113.{host + 1}/24 dev out\n{rules}\nROUTER""")
        setup[host] = f"ip route add default via {gateway}"
    return Cluster(len(private_addresses), networks, {"switch": "\n".join(switch), **setup})


PUBLIC_MASTER_ENV = {"MASTER_ADDR": "203.0.113.1"}


def extract_commands(node_name, text):
    """Return the commands in each "On NODES:" block of `text` that applies to `node_name`."""
    blocks = re.findall(r"^  On (.+):\n((?:    .+\n?)+)", text, re.MULTILINE)
    return "".join(
        lines
        for node_list, lines in blocks
        if node_list == "every node" or node_name in re.split(", | and ", node_list)
    )


def diagnose_fix_and_train(run_cluster, cluster, code, *, fault_script=None, env=None, **options):
    """Run `fault_script`, expect the error `code`, run only the commands in it, and then train. Return the error's text."""

    def job(rank):
        if fault_script:
            fault_result = rank.run_shell(fault_script)
            assert fault_result.returncode == 0, fault_result.stderr
        rank.barrier("fault-injected")
        with pytest.raises(netpick.NetworkError) as error:
            configure_with_leak_check(timeout=TIMEOUT_S, **options)
        assert error.value.code == code, error.value
        commands = extract_commands(f"node{rank.host}", str(error.value))
        if "type dummy" in commands and rank.run_shell("ip link add probe type dummy && ip link del probe").returncode:
            commands = commands.replace("type dummy", "type ifb")  # a kernel without the dummy driver has ifb
        assert fault_script or "ufw" not in commands  # it would write to this machine's own files
        fix_result = rank.run_shell(f"set -e\n{commands}")
        assert fix_result.returncode == 0, fix_result.stderr
        rank.barrier("fixed")
        configure_with_leak_check(timeout=20, **options)  # for NCCL, this checks both directions
        training.run_training()
        return str(error.value)

    (text,) = set(get_return_values(run_cluster(cluster, job, env=env)))
    return text


@pytest.mark.parametrize(
    ("cluster", "fault_script", "options", "code", "expected_parts"),
    [
        pytest.param(
            Cluster(2, [UNSHAPED_NETWORK], {1: "echo 20000 25000 >/proc/sys/net/ipv4/ip_local_port_range"}), build_ufw_script(), {"backend": "nccl"}, "network-firewall",
            ["eth0: node1 (10.0.0.2) -> node0 (10.0.0.1): port 29500 accepts connections, port ", "On node1:\n    ufw allow proto tcp from 10.0.0.1 to any port 20000:25000"],
            id="both-drop",
        ),
        pytest.param(
            Cluster(2, [NetworkSpec(["team0", "eno1"], DESCENDING_ADDRESSES), DOCKER_BRIDGE], {"all": "ip route add default via 10.0.0.254"}), build_ufw_script("REJECT"), {}, "network-firewall",
            ["team0/eno1: node1 (eno1, 10.0.0.2) -> node0 (team0, 10.0.0.9)"],
            id="both-reject-beside-docker",
        ),
        pytest.param(
            Cluster(2, [NetworkSpec("eth0", DESCENDING_ADDRESSES)]), [build_ufw_script("ACCEPT"), build_ufw_script("REJECT")], {}, "network-one-way",
            ["Outbound connections from node1 work, but a firewall blocks inbound connections."],
            id="only-the-worker",
        ),
        pytest.param(
            Cluster(2, [UNSHAPED_NETWORK]), [build_ufw_script("ACCEPT"), build_ufw_script("ACCEPT", outgoing="REJECT")], {}, "network-firewall",
            ["On node1:\n    ufw allow out proto tcp to 10.0.0.1 port "],
            id="outbound",
        ),
        pytest.param(
            make_cloud_cluster("172.31.0", "172.31.16"), build_ufw_script(), {"env": PUBLIC_MASTER_ENV}, "network-firewall",
            ["port 29500 accepts connections"],
            id="public-master-in-one-cloud",
        ),
        pytest.param(
            make_nat_cluster(), [build_ufw_script("REJECT"), build_ufw_script("ACCEPT")], {}, "network-firewall",
            ["ufw allow proto tcp from 10.0.0.2 to"],
            id="client-behind-nat",
        ),
        pytest.param(
            Cluster(5, [NetworkSpec("eth0", "fd00::{n}/64")]), build_ufw_script("REJECT"), {}, "network-firewall",
            ["On every node:\n    ufw allow proto tcp from fd00::/125 to"],
            id="five-on-ipv6",
        ),
    ],
)  # fmt: skip
def test_printed_firewall_rules_fix_the_job(
    run_cluster, require_program, cluster, fault_script, options, code, expected_parts
):
    require_program("ufw", "ufw")
    text = diagnose_fix_and_train(run_cluster, cluster, code, fault_script=fault_script, **options)
    assert [part for part in expected_parts if part not in text] == [], text
    assert "docker0" not in text and "NAT" not in text


@pytest.mark.parametrize("path_mtu", [1500, 1380])
def test_printed_mtu_commands_fix_a_black_hole(run_cluster, path_mtu):
    network = make_mtu_black_hole(switch_mtu=path_mtu)
    network.interface = ["ens1", "enp5s0"]
    text = diagnose_fix_and_train(run_cluster, Cluster(2, [network]), "network-mtu")
    assert f"On node0:\n    ip link set dev ens1 mtu {path_mtu}\n  On node1:\n    ip link set dev enp5s0 mtu" in text


LOOPBACK_ADDRESS_CLUSTER = Cluster(
    2,
    [NetworkSpec("lan0", "fe80::a{n}/64", is_disconnected=True)],
    {
        "switch": f"""{ENABLE_FORWARDING}; for host in 0 1; do ip addr add fe80::1/64 dev p0h$host nodad
            ip route add 10.0.0.$((host + 1)) via inet6 fe80::a$((host + 1)) dev p0h$host; done""",
        "all": "ip addr add 10.0.0.{n}/32 dev lo; ip -4 route add default via inet6 fe80::1 dev lan0 src 10.0.0.{n}",
    },
    etc_hosts="127.0.0.1 localhost\n10.0.0.1 node0\n10.0.0.2 node1",
)
SECONDARY_IPV4_CLUSTER = Cluster(
    2, [NetworkSpec("eth0", ["10.0.0.1/24", "192.168.7.2/24 10.0.0.2/24"])], etc_hosts="10.0.0.1 node0"
)
SECONDARY_IPV6_CLUSTER = Cluster(
    2, [NetworkSpec("eth0", ["192.168.1.5/24 fd00::1/64", "192.168.9.5/24 fd00::2/64"])], etc_hosts="fd00::1 node0"
)


@pytest.mark.parametrize(
    ("cluster", "expected_text"),
    [
        (LOOPBACK_ADDRESS_CLUSTER, "10.0.0.1 is a secondary address of lo on node0, whose first address is 127.0.0.1."),
        (
            SECONDARY_IPV4_CLUSTER,
            "10.0.0.2 is a secondary address of eth0 on node1, whose first address is 192.168.7.2.",
        ),
        (
            SECONDARY_IPV6_CLUSTER,
            "fd00::2 is a secondary address of eth0 on node1, whose first address is 192.168.9.5.",
        ),
    ],
)
def test_printed_interface_commands_fix_a_secondary_address(run_cluster, cluster, expected_text):
    backend = (
        "gloo" if cluster is SECONDARY_IPV6_CLUSTER else "nccl"
    )  # for NCCL, NCCL_SOCKET_FAMILY would select the address
    assert expected_text in diagnose_fix_and_train(run_cluster, cluster, "network-secondary-address", backend=backend)


ONE_WAY_CLUSTER = Cluster(2, [UNSHAPED_NETWORK], {1: build_nft_command("iifname eth0 ct state new drop")})
ETH1 = NetworkSpec("eth1", "10.1.0.{n}/24")
NCCL_OPTIONS = {"backend": "nccl"}
ETH1_OPTIONS = {"interfaces": "eth1"}
FORWARDING_TEXT = "node1 reached node0 at 203.0.113.1, which is not an address of node0"
ISOLATED_WORKERS_SETUP = {"switch": "for port in p0h1 p0h2; do bridge link set dev $port isolated on; done"}


@pytest.mark.parametrize(
    ("cluster", "env", "options", "code", "expected_text"),
    [
        pytest.param(make_nat_cluster(), {}, NCCL_OPTIONS, "network-nat", "node1 has 172.17.0.2, but its connections arrive from 10.0.0.2", id="container"),
        pytest.param(make_nat_cluster("9.9.9"), {}, {}, "network-nat", "docker run --network host", id="container-that-gloo-connects-to"),
        pytest.param(make_separate_sites_cluster("172.31.40.6", "172.31.9.7"), PUBLIC_MASTER_ENV, {}, "network-nat", FORWARDING_TEXT, id="two-regions"),
        pytest.param(make_separate_sites_cluster("10.1.0.6", "192.168.1.7", forward_match="tcp dport 29500"), PUBLIC_MASTER_ENV, {}, "network-nat", FORWARDING_TEXT, id="forwarded-port"),
        pytest.param(make_separate_sites_cluster("172.17.0.2", "172.17.0.2"), PUBLIC_MASTER_ENV, {}, "network-nat", "the same address, 172.17.0.2", id="containers-with-one-address"),
        pytest.param(make_separate_sites_cluster("192.168.1.5", "192.168.1.8"), PUBLIC_MASTER_ENV, {}, "network-(nat|unreachable)", FORWARDING_TEXT, id="two-homes-with-one-subnet"),
        pytest.param(Cluster(3, [UNSHAPED_NETWORK], ISOLATED_WORKERS_SETUP), {}, {}, "network-unreachable", "Both nodes reach node0, but every node must also reach every other node.", id="hub-and-spokes"),
        pytest.param(Cluster(2, [UNSHAPED_NETWORK, NetworkSpec("eth1", ["10.1.0.1/24", "fd00::2/64"])]), {}, ETH1_OPTIONS, "network-family", "node0 can use only IPv4.\n  node1 can use only IPv6.", id="families"),
        pytest.param(Cluster(2, [UNSHAPED_NETWORK, NetworkSpec("eth1", "172.17.0.2/16", is_disconnected=True)]), {}, ETH1_OPTIONS, "network-duplicate", "eth1: node0 and node1 have the same address, 172.17.0.2.", id="duplicate"),
        pytest.param(
            Cluster(4, [UNSHAPED_NETWORK, ETH1], {"switch": "ip link set dev p1h2 nomaster"}), {}, ETH1_OPTIONS, "network-unreachable",
            "of eth1 on node2.", id="unplugged",
        ),
    ],
)  # fmt: skip
def test_fault_without_a_fix_command_is_diagnosed_without_firewall_rules(
    run_cluster, cluster, env, options, code, expected_text
):
    results = run_cluster(cluster, make_configure_job(timeout=TIMEOUT_S, **options), env=env)
    (text,) = set(get_error_messages(results, results[0].error.code))
    assert re.match(rf"netpick: no network connects all {cluster.host_count} nodes.* \[{code}\]\n", text), text
    assert expected_text in text and "ufw" not in text, text


def test_firewall_is_reported_together_with_nat(run_cluster):
    cluster = make_nat_cluster()
    cluster.setup[0] = ALLOW_ONLY_MASTER_PORT
    (text,) = set(
        get_error_messages(run_cluster(cluster, make_configure_job(timeout=TIMEOUT_S, **NCCL_OPTIONS)), "network-nat")
    )
    assert "its connections arrive from 10.0.0.2" in text and "ufw allow proto tcp from 10.0.0.2 " in text


def test_black_hole_is_only_a_warning_with_tcp_mtu_probing(run_cluster):
    cluster = Cluster(2, [make_mtu_black_hole()], {"all": "echo 1 >/proc/sys/net/ipv4/tcp_mtu_probing"})
    for choice in get_return_values(run_cluster(cluster, make_configure_job(timeout=TIMEOUT_S))):
        assert "[network-mtu]" in choice.warnings[0]
        assert "GLOO_SOCKET_IFNAME" not in choice.variables


def test_one_way_connectivity_suffices_in_the_direction_that_gloo_connects(run_cluster):
    reports = get_return_values(run_cluster(ONE_WAY_CLUSTER, make_training_job()))
    assert [report["carried"] for report in reports] == [["eth0"]] * 2
