"""Clusters whose hosts are in racks, and rate limits between two particular hosts."""

from tests.support.topology import Cluster, NetworkSpec

ADDRESS_TEMPLATE = "10.0.0.{n}/24"


def build_racked_cluster(racks, port_mbit=200, uplink_mbit=200):
    """Return a leaf-spine cluster. `racks` has each host's rack index, and each rack has a switch with one uplink."""
    uplink_qdisc = f"root tbf rate {uplink_mbit}mbit burst 70kb latency 20ms"
    commands = []
    for rack in sorted(set(racks)):
        commands += [
            f"ip link add name leaf{rack} up type bridge",
            f"ip link add name tospine{rack} up master leaf{rack} type veth peer name toleaf{rack}",
            f"ip link set dev toleaf{rack} up master net0",
            *(f"tc qdisc add dev {direction}{rack} {uplink_qdisc}" for direction in ("tospine", "toleaf")),
        ]
    commands += [f"ip link set dev p0h{host} master leaf{rack}" for host, rack in enumerate(racks)]
    return Cluster(len(racks), [NetworkSpec("eth0", ADDRESS_TEMPLATE, port_mbit)], {"switch": "\n".join(commands)})


def interleave_racks(host_count, rack_count):
    """Return each host's rack index, assigned round-robin, which is the worst order for a ring."""
    return [host % rack_count for host in range(host_count)]


def count_rack_crossings(racks, order):
    """Return how many links of the ring of hosts in `order` connect two different racks."""
    return sum(racks[host] != racks[order[index - 1]] for index, host in enumerate(order))


def build_rate_limit_script(peer_index, limit_mbit, port_mbit):
    """Return a script that limits traffic to host `peer_index` to `limit_mbit`, and the rest to `port_mbit`."""
    return f"""tc qdisc replace dev eth0 root handle 1: htb default 2
        tc class add dev eth0 parent 1: classid 1:1 htb rate {limit_mbit}mbit quantum 1514
        tc class add dev eth0 parent 1: classid 1:2 htb rate {port_mbit}mbit burst 70kb cburst 70kb quantum 65536
        tc filter add dev eth0 parent 1: u32 match ip dst 10.0.0.{peer_index + 1} flowid 1:1"""
