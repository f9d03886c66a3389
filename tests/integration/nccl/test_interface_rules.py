"""Compares netpick's model of NCCL's interface selection, and the values that it sets, with the real library."""

import os
import random
import subprocess
from pathlib import Path

import pytest

from netpick import host
from netpick.backends import nccl
from netpick.host import comm_id, settings
from netpick.options import Options
from tests.support import Cluster, NetworkSpec
from tests.support.helpers import UNSHAPED_NETWORK, get_return_values
from tests.support.nccl import library
from tests.support.nccl.bootstrap import Bootstrap
from tests.support.nodes import update_node

LAYOUT_COUNT = int(os.environ.get("NCCL_TEST_LAYOUTS", "25"))
INTERFACE_NAMES = (
    "eth0 eth1 eth10 eth1.100 ens3 e ib0 ib1 ibp5s0 bond0 docker0 docker_gwbridge virbr0 br-1f lowpan0 tailscale0"
)
HOME, OTHER_HOME, CUSTOM_CONF_FILE = "/etc/home", "/etc/elsewhere", "/etc/own.conf"
CONF_FILES = ("/etc/nccl.conf", f"{HOME}/.nccl.conf", f"{OTHER_HOME}/.nccl.conf", CUSTOM_CONF_FILE)


@pytest.fixture
def run_on_random_hosts(nccl_release, run_cluster):
    """Return a function that calls `check(bootstrap, rng)` on each of the random interface layouts for `seed`."""

    def run_check(check, seed):
        def job(rank):
            bootstrap = Bootstrap(library.get_library_path(nccl_release))
            mount_private_etc()
            for layout_index in range(LAYOUT_COUNT):
                rng = random.Random(f"{seed} {layout_index}")
                create_random_interfaces(rng)
                print(f"layout {layout_index}")  # shown if the test fails
                check(bootstrap, rng)

        get_return_values(
            run_cluster(
                Cluster(1, [NetworkSpec(UNSHAPED_NETWORK.interface, UNSHAPED_NETWORK.address, host_indices=[])]),
                job,
                set_rank_variables=False,
                timeout_s=60 + 5 * LAYOUT_COUNT,
            )
        )

    return run_check


def mount_private_etc():
    """Mount a minimal /etc in this host's mount namespace."""
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/etc"], check=True)
    Path("/etc/passwd").write_text(f"root:x:0:0::{HOME}:/bin/sh\n")
    Path("/etc/nsswitch.conf").write_text("passwd: files\nhosts: files\n")
    Path("/etc/hosts").write_text("10.1.0.9 head\n127.0.1.1 ubuntu\n")
    for directory in (HOME, OTHER_HOME):
        os.mkdir(directory)


def run_ip_commands(*lines):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(lines), text=True, check=True, stdout=subprocess.DEVNULL)


def create_random_interfaces(rng):
    """Replace this host's interfaces with random ones, and delete the configuration files."""
    lines = ["link add spare group 1 type bridge", "link del group 1", "addr replace 127.0.0.1/8 dev lo"]
    for index, name in enumerate(rng.sample(INTERFACE_NAMES.split(), rng.randint(0, 6))):
        lines.append(f"link add name {name} group 1 type veth peer name peer{index}")
        lines += [f"link set dev {device} addrgenmode none" for device in (name, f"peer{index}")]
        state = rng.choices(["running", "no carrier", "down"], [8, 1, 1])[0]
        if state != "down":
            lines.append(f"link set dev {name} up")
        if state == "running":
            lines.append(f"link set dev peer{index} up")
        v4, v6 = f"10.{index}.0.1/{rng.choice([8, 16, 24, 29, 32])}", f"fd0{index}::1/64 nodad"
        link_local, secondary = f"fe80::{index + 1}/64 nodad", f"10.{index + 10}.0.1/24"
        alias = f"10.{index + 20}.0.1/24 label {name[:13]}:1" if len(name) < 14 else secondary
        address_sets = [
            [v4],
            [v4, link_local],
            [v4, v6, link_local],
            [v6, link_local],
            [link_local],
            [v4, secondary],
            [v4, alias],
            [],
        ]
        lines += [f"addr add {address} dev {name}" for address in rng.choice(address_sets)]
    run_ip_commands(*lines)
    # The kernel marks a link as running after a delay, or when the link is queried.
    run_ip_commands(*(f"link show dev {line.split()[3]}" for line in lines if line.startswith("link add name")))
    for path in CONF_FILES:
        Path(path).unlink(missing_ok=True)


def describe_node(bootstrap, environ):
    """Return this host's `Node` as netpick reads it under `environ`."""
    values = settings.read_backend_settings(environ, bootstrap.version)
    node = host.describe_node({}, Options())
    resolved_comm_id = (
        comm_id.resolve_comm_id(values[nccl.COMM_ID_VARIABLE]) if nccl.COMM_ID_VARIABLE in values else None
    )
    return update_node(node, settings=values, comm_id=resolved_comm_id, versions={"NCCL": bootstrap.version})


def make_random_ifname(rng):
    existing_names = [name for name in os.listdir("/sys/class/net") if not name.startswith("peer")]
    candidates = [*sorted(existing_names) * 3, "eth", "ib", "en", "docker", "eth1:1", "nothing", ""]
    entries = rng.choices(candidates, k=rng.randint(1, 3))
    value = rng.choice(["", "", "=", "=", "^", "^=", "=^"]) + rng.choices([",", ", "], [5, 1])[0].join(entries)
    return rng.choices(["{}", " {}", "{} ", '"{}"', "{},", "{} # fast"], [15, 1, 1, 1, 1, 1])[0].format(value)


def make_random_settings(rng):
    values = {}
    if rng.random() < 0.6:
        values[nccl.IFNAME_VARIABLE] = make_random_ifname(rng)
    if rng.random() < 0.3:
        values[nccl.FAMILY_VARIABLE] = rng.choice(["AF_INET", "AF_INET6", "AF_INET6", "af_inet6", "AF_INET6 ", ""])
    return values


def write_random_conf_files(rng):
    """Write configuration files with common formatting mistakes, and return the variables that locate them."""
    for path in CONF_FILES:
        lines = ["# the site's settings", "", "NCCL_BUFFSIZE=4194304"]
        for name, value in [*make_random_settings(rng).items(), *make_random_settings(rng).items()]:
            template = rng.choices(["{}={}", "export {}={}", " {}={}", "{} = {}", "#{}={}"], [8, 1, 1, 1, 1])[0]
            lines.append(template.format(name, value))
        rng.shuffle(lines)
        line_ending = rng.choices(["\n", "\r\n"], [4, 1])[0]
        text = rng.choices(["", "\ufeff"], [6, 1])[0] + line_ending.join(lines) + rng.choice([line_ending, ""])
        Path(path).write_bytes(text.encode() if rng.random() < 0.6 else b"")
    environs = [{}, {"HOME": HOME}, {"HOME": OTHER_HOME}, {"HOME": HOME, "NCCL_CONF_FILE": CUSTOM_CONF_FILE}]
    return rng.choice([*environs, {"HOME": HOME, "NCCL_CONF_FILE": ""}, {"NCCL_CONF_FILE": "/missing"}])


def get_name_address_pairs(endpoints):
    return [(endpoint.name, endpoint.address) for endpoint in endpoints]


def assert_selects_in_order(bootstrap, environ, expected):
    """Assert that NCCL selects `expected`. It logs only its first interface, so flush each one to expose the next."""
    for name, address in expected:
        assert bootstrap.get_listen_endpoint(environ) == (name, address), (environ, expected)
        run_ip_commands(f"addr flush dev {name} label {name}")


def test_first_interface_matches_under_random_settings_and_conf_files(run_on_random_hosts):
    def check_first_interface(bootstrap, rng):
        for _ in range(12):
            environ = write_random_conf_files(rng) | (make_random_settings(rng) if rng.random() < 0.6 else {})
            node = describe_node(bootstrap, environ)
            files = {path: Path(path).read_bytes() for path in CONF_FILES}
            expected = get_name_address_pairs(nccl.get_default_endpoints(node))
            assert bootstrap.get_listen_endpoint(environ) == (expected[0] if expected else None), (environ, files, node)

    run_on_random_hosts(check_first_interface, seed="first")


def test_full_interface_list_matches(run_on_random_hosts):
    def check_all_interfaces(bootstrap, rng):
        environ = make_random_settings(rng)
        assert_selects_in_order(
            bootstrap, environ, get_name_address_pairs(nccl.get_default_endpoints(describe_node(bootstrap, environ)))
        )
        if len(environ.get(nccl.IFNAME_VARIABLE, "")) > 1:  # if it is unset, NCCL falls back to its next default filter
            assert bootstrap.get_listen_endpoint(environ) is None, environ

    run_on_random_hosts(check_all_interfaces, seed="whole")


def test_formatted_values_select_exactly_the_chosen_addresses(run_on_random_hosts):
    def check_formatted_values(bootstrap, rng):
        node = describe_node(bootstrap, rng.choice([{}, {nccl.IFNAME_VARIABLE: "old"}]))  # a plain value may stay plain
        endpoints = nccl.list_endpoints(node)
        for endpoint in endpoints:
            family = {nccl.FAMILY_VARIABLE: "AF_INET6"} if endpoint.selector == "ipv6" else {}
            environ = {nccl.IFNAME_VARIABLE: nccl.format_ifname_value([endpoint.name], node), **family}
            assert [bootstrap.get_listen_endpoint(environ)] == get_name_address_pairs([endpoint]), environ
        rails = [endpoint for endpoint in endpoints if endpoint.selector == "first" and rng.random() < 0.6]
        if rails:
            environ = {
                nccl.IFNAME_VARIABLE: nccl.format_ifname_value([endpoint.name for endpoint in reversed(rails)], node)
            }
            assert_selects_in_order(bootstrap, environ, get_name_address_pairs(rails))
            assert bootstrap.get_listen_endpoint(environ) is None, environ

    run_on_random_hosts(check_formatted_values, seed="written")


def test_comm_id_determines_the_bootstrap_address_regardless_of_other_settings(run_on_random_hosts):
    def check_bootstrap_address(bootstrap, rng):
        roots = """10.0.0.1:2345 10.1.0.5:2345 10.2.7.7:2345 10.11.0.9:2345 10.21.0.9 10.1:2345 192.0.2.1:2345 head:2345
            ubuntu:2345 unknown:2345 [fd01::9]:2345 [FD00:0::1]:2345 fd01::9:2345 [fd01::9 [fe80::9]:2345
            [fe80::9%eth0]:2345 :2345 "10.0.0.1:2345" tcp://10.0.0.1:2345"""
        for root in rng.sample([*roots.split(), "", " 10.0.0.1:2345"], 8):
            environ = make_random_settings(rng) | {nccl.COMM_ID_VARIABLE: root}
            node, listen_endpoint = describe_node(bootstrap, environ), bootstrap.get_listen_endpoint(environ)
            assert (listen_endpoint[1] if listen_endpoint else "") == node.lookups.comm_id.local, (environ, node)
            assert listen_endpoint or nccl.check_comm_id([node]).code == "network-comm-id"

    run_on_random_hosts(check_bootstrap_address, seed="bootstrap")
