"""Links that a single TCP connection cannot saturate.

Each `make_..._cluster` function returns a cluster with one such link, on eth0. To combine one with other networks,
leave the interface's `rate_mbit` unset, and add the result of a `build_..._script` function to `setup["all"]`.
"""

from tests.support.topology import Cluster, NetworkSpec, build_nft_command, get_shaper_burst

ADDRESS_TEMPLATE = "10.0.0.{n}/24"
# New connections are assigned to HTB classes round-robin, so two share a class only if they are this many apart.
_FLOW_CLASS_COUNT = 512
_FIRST_CLASS_ID = 0x1000
_ROOT_HANDLE = 0x10000  # tc's "1:", as a packet priority


def build_flow_limit_script(interface, flow_mbit=200, port_mbit=1000):
    """Return a script that limits `interface` to `port_mbit` and each connection to `flow_mbit`, as clouds do."""
    class_by_mark = ", ".join(f"{index + 1} : 1:{_FIRST_CLASS_ID + index:x}" for index in range(_FLOW_CLASS_COUNT))
    rules = [
        f"oifname {interface} meta l4proto tcp ct mark 0 ct mark set numgen inc mod {_FLOW_CLASS_COUNT} offset 1",
        f"oifname {interface} meta priority set ct mark map {{ {class_by_mark} }}",
    ]
    return _build_htb_script(interface, _FLOW_CLASS_COUNT, flow_mbit, port_mbit, rules)


def build_bond_script(interface, member_count=2, member_mbit=500):
    """Return a script that makes `interface` emulate a layer3+4 bond of `member_count` links of `member_mbit`.

    A hash of the TCP ports selects one shaped class. This needs no bonding driver, which many VM kernels lack.
    """
    port_hash = f"jhash tcp sport . tcp dport mod {member_count} offset {_ROOT_HANDLE + _FIRST_CLASS_ID}"
    rule = f"oifname {interface} meta priority set {port_hash}"
    return _build_htb_script(interface, member_count, member_mbit, member_count * member_mbit, [rule])


def build_degraded_path_script(interface, healthy_mbit, slow_mbit):
    """Return a script that emulates ECMP on `interface`: a quarter of the ports get `slow_mbit`, not `healthy_mbit`."""
    commands = [f"qdisc add dev {interface} root handle 1: htb default 1"]
    for class_id, mbit in enumerate((healthy_mbit, slow_mbit), start=1):
        limit = f"rate {mbit}mbit burst {get_shaper_burst(mbit)} cburst {get_shaper_burst(mbit)}"
        commands.append(f"class add dev {interface} parent 1: classid 1:{class_id} htb {limit} quantum 65536")
    commands.append(f"filter add dev {interface} parent 1: protocol ip u32 match ip sport 2 0x3 flowid 1:2")
    return "\n".join(["tc -batch - <<'END'", *commands, "END"])


def build_tcp_buffer_script(buffer_kib=128):
    """Return a script that limits TCP's buffers to `buffer_kib`, and so a connection's throughput at high latency."""
    sizes = f"4096 {buffer_kib << 10} {buffer_kib << 10}"
    return f"echo {sizes} >/proc/sys/net/ipv4/tcp_rmem; echo {sizes} >/proc/sys/net/ipv4/tcp_wmem"


def make_flow_limited_cluster(host_count=2, flow_mbit=200, port_mbit=1000):
    """Return a cluster that limits each connection to `flow_mbit`, and each interface to `port_mbit`."""
    script = build_flow_limit_script("eth0", flow_mbit, port_mbit)
    return Cluster(host_count, [NetworkSpec("eth0", ADDRESS_TEMPLATE)], {"all": script})


def make_bonded_cluster(host_count=2, member_count=2, member_mbit=500):
    """Return a cluster in which eth0 emulates a bond of `member_count` links of `member_mbit`."""
    script = build_bond_script("eth0", member_count, member_mbit)
    return Cluster(host_count, [NetworkSpec("eth0", ADDRESS_TEMPLATE)], {"all": script})


def make_high_latency_cluster(host_count=2, rate_mbit=300, delay_ms=20, buffer_kib=128):
    """Return a cluster in which `buffer_kib` and `delay_ms` limit each connection. Needs wirefilter and vde_switch."""
    network = NetworkSpec("eth0", ADDRESS_TEMPLATE, rate_mbit, delay_ms=delay_ms)
    return Cluster(host_count, [network], {"all": build_tcp_buffer_script(buffer_kib)})


def make_single_network_cluster(host_count=2, rate_mbit=None):
    """Return the control case, a link of `rate_mbit` that one connection saturates. With None, it is CPU-bound."""
    return Cluster(host_count, [NetworkSpec("eth0", ADDRESS_TEMPLATE, rate_mbit)])


def _build_htb_script(interface, class_count, class_mbit, port_mbit, rules):
    """Return a script that divides `port_mbit` on `interface` into `class_count` HTB classes of up to `class_mbit`.

    The nftables `rules` set each outgoing packet's priority, which selects its class.
    """
    port_burst = get_shaper_burst(port_mbit)
    port_limit = f"rate {port_mbit}mbit burst {port_burst} cburst {port_burst}"
    # HTB guarantees a class its `rate` regardless of the parent's. So `rate` is tiny, and the class borrows the rest.
    class_limit = f"rate 500kbit ceil {class_mbit}mbit cburst {get_shaper_burst(class_mbit)}"
    commands = [
        f"qdisc add dev {interface} root handle 1: htb",
        f"class add dev {interface} parent 1: classid 1:1 htb {port_limit} quantum 65536",
    ]
    for class_id in range(_FIRST_CLASS_ID, _FIRST_CLASS_ID + class_count):
        commands.append(f"class add dev {interface} parent 1:1 classid 1:{class_id:x} htb {class_limit} quantum 65536")
    return "\n".join(["tc -batch - <<'END'", *commands, "END", build_nft_command(*rules, hook="output")])
