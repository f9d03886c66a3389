"""Generates the networks of a random job (see random_jobs.py): their speeds, unusual configurations and faults."""

from typing import NamedTuple

from tests.support import links
from tests.support.topology import NetworkSpec, build_nft_command, resolve_for_host

# The nominal speeds, in Mbit/s, that occur together in one cluster. -1 is Wi-Fi, or a virtual NIC that reports none.
_NOMINAL_SPEED_SETS = (
    (1000, 2500),
    (1000, 2500, -1),
    (1000, 10000),
    (1000, 10000, 10000, 25000),
    (10000,),
    (10000, 25000),
    (25000, 40000),
    (10000, 25000, 100000),
    (-1,),
)
# The shaped throughput of a cluster's fastest link. It is scaled down, so that the links are the limit, not the CPU.
_MAX_RATES_MBIT = (100, 200, 200, 400)
_MIN_RATE_MBIT = 20
_FRACTIONS_OF_NOMINAL_SPEED = (1, 1, 1, 1, 0.7, 0.5, 0.25)  # an interface can be attached to a slower switch
_INTERFACE_NAMES = ("eth0", "eth1", "eth10", "eth1.100", "ens3", "eno1", "ib0", "ib1", "bond0", "e", "enp{n}s0", "net{n}")  # fmt: skip

# The variants of a network that connect all hosts, and those that do not, with relative weights.
WORKING_VARIANTS = {
    "plain": 14,
    "dual stack": 2,
    "second address": 2,
    "alias": 1,
    "one slow host": 2,
    "large token bucket": 1,
    "flow limit": 2,
    "routed": 1,
    "IPv6 only": 1,
}
_FAULTY_VARIANTS = {
    "disconnected": 2,
    "one host drops SYNs": 2,
    "firewall": 1,
    "one host rejects SYNs": 1,
    "MTU black hole": 1,
    "missing on one host": 1,
    "down on one host": 1,
    "same subnet": 1,
}


class LinkSpeed(NamedTuple):
    nominal_mbit: int  # as sysfs reports it
    rate_mbit: int  # as it is shaped


def choose_weighted(rng, weight_by_item):
    """Return a random key of `weight_by_item`."""
    return rng.choices(list(weight_by_item), list(weight_by_item.values()))[0]


def get_host_address(network, host):
    """Return the first address of `host` on `network`, without its prefix length."""
    return resolve_for_host(network.address, host).split("/")[0]


def append_setup(cluster, key, command):
    """Append a shell `command` to `cluster.setup[key]`."""
    cluster.setup[key] = f"{cluster.setup.get(key, '')}\n{command}"


def draw_link_speeds(rng, count):
    """Return a LinkSpeed for each of `count` networks."""
    nominal_speeds = rng.choice(_NOMINAL_SPEED_SETS)
    max_rate_mbit = rng.choice(_MAX_RATES_MBIT)
    link_speeds = []
    for _ in range(count):
        nominal_mbit = rng.choice(nominal_speeds)
        relative_speed = nominal_mbit / max(nominal_speeds) if nominal_mbit > 0 else rng.choice([1, 0.3])
        rate_mbit = round(max_rate_mbit * relative_speed * rng.choice(_FRACTIONS_OF_NOMINAL_SPEED))
        if link_speeds and rng.random() < 0.25:
            link_speeds.append(link_speeds[-1])  # a second, equal rail
        else:
            link_speeds.append(LinkSpeed(nominal_mbit, max(_MIN_RATE_MBIT, rate_mbit)))
    return link_speeds


def add_random_networks(job, rng, master_port):
    """Add one to four networks to `job`. Return the one that hostnames should resolve to, and the variant of each."""
    count = rng.choice([1, 2, 2, 2, 3, 3, 4])
    hostname_network_index = rng.randrange(count)
    variants = []
    for index in range(count):
        is_working = index == hostname_network_index or rng.random() < 0.6
        variants.append(choose_weighted(rng, WORKING_VARIANTS if is_working else _FAULTY_VARIANTS))
    interfaces = rng.sample(_INTERFACE_NAMES, count)
    for interface, link_speed, variant in zip(interfaces, draw_link_speeds(rng, count), variants, strict=True):
        add_network(job, rng, interface, link_speed, variant, hostname_network_index, master_port)
    return job.cluster.networks[hostname_network_index], variants


def add_network(job, rng, interface, link_speed, variant, hostname_network_index, master_port):
    """Add a network of the given `variant` to `job`. A firewall leaves only `master_port` open."""
    cluster = job.cluster
    affected_host = rng.choice(range(cluster.host_count))  # for the variants that affect a single host
    address = f"10.{len(cluster.networks)}.0.{{n}}/24"
    network = NetworkSpec(interface, address, link_speed.rate_mbit, nominal_speed_mbit=link_speed.nominal_mbit)
    if variant in WORKING_VARIANTS:
        _apply_working_variant(cluster, rng, network, variant, affected_host)
    else:
        _apply_fault(cluster, network, variant, affected_host, hostname_network_index, master_port)
    # A 64 KiB GSO packet would occupy a slow link for so long that short transfers would be uneven.
    for host in cluster.get_attached_hosts(network):
        append_setup(cluster, host, f"ip link set dev {resolve_for_host(interface, host)} gso_max_size 16000")
    cluster.networks.append(network)
    job.notes.append(
        f"{interface} {network.address}, {link_speed.rate_mbit} Mbit/s, nominal {network.nominal_speed_mbit}, "
        f"variant: {variant} (affected host: {affected_host})"
    )


def _apply_working_variant(cluster, rng, network, variant, affected_host):
    """Apply a key of WORKING_VARIANTS to `network`, which is about to be appended to `cluster`."""
    hosts, index = range(cluster.host_count), len(cluster.networks)
    interface, rate_mbit, nominal_mbit = network.interface, network.rate_mbit, network.nominal_speed_mbit
    match variant:
        case "dual stack":
            network.address += f" fd0{index}::{{n}}/64"
        case "IPv6 only":
            network.address = f"fd0{index}::{{n}}/64"
        case "second address":  # the first address is unreachable from the other hosts
            flush_command = f"ip addr flush dev {interface} scope global"
            append_setup(cluster, "all", f"{flush_command}; ip addr add 10.{index + 50}.{{n}}.1/24 dev {interface}")
            append_setup(cluster, "all", f"ip addr add {network.address} dev {interface}")
        case "alias":
            append_setup(cluster, "all", f"ip addr add 10.{index + 50}.0.{{n}}/24 dev {interface} label {interface}:1")
        case "one slow host":
            network.rate_mbit = [rate_mbit // 4 if host == affected_host else rate_mbit for host in hosts]
            if nominal_mbit > 0 and rng.random() < 0.5:  # its NIC negotiated a lower speed, and reports it
                reduced_mbit = 1000 if nominal_mbit > 1000 else 100
                network.nominal_speed_mbit = [reduced_mbit if host == affected_host else nominal_mbit for host in hosts]
        case "large token bucket":
            network.rate_mbit = None
            shaper = f"root tbf rate {rate_mbit}mbit burst 4mb latency 20ms"
            append_setup(cluster, "all", f"tc qdisc add dev {interface} {shaper}")
        case "flow limit":
            network.rate_mbit = None
            append_setup(cluster, "all", links.build_flow_limit_script(interface, rate_mbit // 4, rate_mbit))
        case "routed":
            network.address = f"10.{index}.{{n}}.2/24"
            gateway_commands = [f"ip addr add 10.{index}.{host + 1}.1/24 dev net{index}" for host in hosts]
            append_setup(cluster, "switch", "; ".join(["echo 1 >/proc/sys/net/ipv4/ip_forward", *gateway_commands]))
            append_setup(cluster, "all", f"ip route add 10.{index}.0.0/16 via 10.{index}.{{n}}.1")


def _apply_fault(cluster, network, variant, affected_host, hostname_network_index, master_port):
    """Apply a faulty or link-local `variant` to `network`, which is about to be appended to `cluster`."""
    incoming_syn = f'iifname "{network.interface}" tcp flags & (syn|ack) == syn'

    def run_on_affected_host(command):
        append_setup(cluster, affected_host, resolve_for_host(command, affected_host))

    match variant:
        case "link-local" | "link-local, disconnected":
            network.address = "fe80::{n}/64"
            network.is_disconnected = "disconnected" in variant
        case "disconnected":
            network.is_disconnected = True
        case "one host drops SYNs":
            run_on_affected_host(build_nft_command(f"{incoming_syn} drop"))
        case "firewall":
            append_setup(cluster, "all", build_nft_command(f"{incoming_syn} tcp dport != {master_port} drop"))
        case "one host rejects SYNs":
            run_on_affected_host(build_nft_command(f"{incoming_syn} reject with tcp reset"))
        case "MTU black hole":
            network.mtu, network.switch_mtu = 9000, 1500
        case "missing on one host":
            network.host_indices = [host for host in range(cluster.host_count) if host != affected_host]
        case "down on one host":
            run_on_affected_host(f"ip link set dev {network.interface} down")
        case "same subnet" if hostname_network_index < len(cluster.networks):
            network.address = f"10.{hostname_network_index}.0.10{{n}}/24"
            network.switch_index = hostname_network_index
