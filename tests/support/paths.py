"""Faults that a single throughput sample does not reliably show."""

from tests.support.topology import build_nft_command, get_shaper_burst

_FIRST_CLASS_PRIORITY = 0x10001  # tc's "1:1", as a packet priority


def build_degraded_path_script(interface, slow_mbit, healthy_mbit, path_count=4):
    """Return a script that hashes the TCP ports onto `path_count` paths out of `interface`, of which one is slow."""
    commands = [
        f"tc qdisc del dev {interface} root 2>/dev/null || true",
        f"tc qdisc add dev {interface} root handle 1: htb",
    ]
    for path, mbit in enumerate([slow_mbit] + [healthy_mbit] * (path_count - 1), start=1):
        limit = f"rate {mbit}mbit burst {get_shaper_burst(mbit)} cburst {get_shaper_burst(mbit)} quantum 60000"
        commands.append(f"tc class add dev {interface} parent 1: classid 1:{path} htb {limit}")
    port_hash = f"jhash tcp sport . tcp dport mod {path_count} offset {_FIRST_CLASS_PRIORITY}"
    return "\n".join(
        [*commands, build_nft_command(f"oifname {interface} meta priority set {port_hash}", hook="output")]
    )


def build_packet_loss_script(interface, percent):
    """Return a script that drops `percent` of the packets that arrive on `interface`, at random."""
    return build_nft_command(f"iifname {interface} numgen random mod 1000 < {round(percent * 10)} drop")
