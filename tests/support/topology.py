"""Describes a cluster's topology, and builds it from network namespaces, veth pairs and bridges."""

import subprocess
from dataclasses import dataclass, field
from pathlib import Path

STATE_DIRECTORY = Path("/run/cluster")  # private to one cluster, and shared by all of its hosts
_DISABLE_DUPLICATE_ADDRESS_DETECTION = "for f in /proc/sys/net/ipv6/conf/*/accept_dad; do echo 0 >$f; done"


def resolve_for_host(value, host):
    """Return the value that the per-host setting `value` has on the host with index `host`.

    A list holds one entry for each host. In a string, {i} is replaced with `host` and {n} with `host + 1`.
    """
    if isinstance(value, list):
        value = value[host]
    if isinstance(value, str):
        return value.replace("{i}", str(host)).replace("{n}", str(host + 1))
    return value


@dataclass
class NetworkSpec:
    """One switch, and the interface that each host attaches to it.

    Network 1 has the bridge `net1`, on which host 2 has the port `p1h2`. Fields of type `object` are per-host
    settings: see `resolve_for_host`.
    """

    interface: object
    address: object = ""  # in CIDR notation; separate several with spaces
    rate_mbit: object = None  # shaped in both directions; None is unshaped
    mtu: object = 1500
    switch_mtu: int | None = None  # defaults to `mtu`
    is_disconnected: bool = False  # the interfaces are up, but not attached to the bridge
    host_indices: list | None = None  # the hosts that have this interface; None is all hosts
    switch_index: int | None = None  # attach to the bridge of the network with this index instead
    delay_ms: int = 0  # added to the round-trip time between any two hosts
    nominal_speed_mbit: object = None  # shown in sysfs, where a veth reports 10000; -1 is unknown, as on Wi-Fi


@dataclass
class Cluster:
    """The hosts and networks of an emulated cluster."""

    host_count: int
    networks: list
    setup: dict = field(default_factory=dict)  # shell scripts, keyed by "switch", "all" or a host index
    hostnames: object = "node{i}"
    etc_hosts: object = None  # by default, each hostname resolves to its address on the first network
    resolv_conf: str = "nameserver 127.0.0.1"

    def get_attached_hosts(self, network):
        """Return the indices of the hosts that have an interface on `network`."""
        return range(self.host_count) if network.host_indices is None else network.host_indices

    def get_nominal_speeds(self, host):
        """Return {interface: Mbit/s} for the interfaces of `host` that have a `nominal_speed_mbit`."""
        speeds = {}
        for network in self.networks:
            if host not in self.get_attached_hosts(network):
                continue
            if speed_mbit := resolve_for_host(network.nominal_speed_mbit, host):
                speeds[resolve_for_host(network.interface, host)] = speed_mbit
        return speeds

    def render_hosts_file(self, host):
        """Return the content of /etc/hosts on `host`."""
        if self.etc_hosts is not None:
            return resolve_for_host(self.etc_hosts, host) + "\n"
        network = self.networks[0]
        lines = ["127.0.0.1 localhost\n"]
        for peer in self.get_attached_hosts(network):
            address = resolve_for_host(network.address, peer).split("/")[0]
            lines.append(f"{address} {resolve_for_host(self.hostnames, peer)}\n")
        return "".join(lines)


def build_nft_command(*rules, hook="input", family="inet"):
    """Return a shell command that installs the nftables `rules` in a chain on the netfilter `hook`."""
    chain_type = "nat" if hook == "postrouting" else "filter"
    statements = "; ".join([f"type {chain_type} hook {hook} priority 0", *rules])
    return f"nft 'table {family} t {{ chain {hook} {{ {statements}; }}; }}'"


def run_shell_script(script, *command_prefix):
    """Run `script` with `bash -e`, behind a `command_prefix` such as nsenter. Raise if it fails."""
    subprocess.run([*command_prefix, "bash", "-e"], input=script, text=True, check=True)


def get_shaper_burst(rate_mbit):
    """Return tc's `burst` argument for `rate_mbit`: 2 ms of traffic, and at least one 64 KiB GSO packet."""
    return f"{max(70, rate_mbit // 4)}kb"


@dataclass
class _NamespaceCommands:
    """The commands that configure one network namespace. `ip` and `tc` run once each, in batch mode."""

    ip: list = field(default_factory=lambda: ["link set lo up"])
    tc: list = field(default_factory=list)
    shell: list = field(default_factory=list)

    def render_script(self):
        return "\n".join([_render_batch("ip", self.ip), _render_batch("tc", self.tc), *self.shell])


def build_cluster(cluster):
    """Create the namespaces `h0`, `h1`... of `cluster`. The caller's own network namespace holds the switches."""
    run_shell_script(f"mount -t tmpfs tmpfs /run; mkdir {STATE_DIRECTORY}")
    switch_commands = _NamespaceCommands()
    commands_by_host = [_NamespaceCommands() for _ in range(cluster.host_count)]
    switch_commands.ip += [f"netns add h{host}" for host in range(cluster.host_count)]
    for network_index, network in enumerate(cluster.networks):
        switch_commands.ip.append(f"link add name net{network_index} up type bridge")
        for host in cluster.get_attached_hosts(network):
            _add_link(network, network_index, host, switch_commands, commands_by_host[host])
    switch_commands.shell.append(cluster.setup.get("switch", ""))
    run_shell_script(switch_commands.render_script())

    for host, host_commands in enumerate(commands_by_host):
        _write_host_files(cluster, host)
        host_commands.shell += [resolve_for_host(cluster.setup.get("all", ""), host), cluster.setup.get(host, "")]
        script = f"{_DISABLE_DUPLICATE_ADDRESS_DETECTION}\n{host_commands.render_script()}"
        run_shell_script(script, "nsenter", f"--net=/run/netns/h{host}")


def _add_link(network, network_index, host, switch_commands, host_commands):
    """Append the commands that connect `host` to `network` to `switch_commands` and `host_commands`."""
    bridge = f"net{network_index if network.switch_index is None else network.switch_index}"
    port = f"p{network_index}h{host}"
    interface = resolve_for_host(network.interface, host)
    mtu = resolve_for_host(network.mtu, host)

    switch_commands.ip.append(f"link add name {port} type veth peer name {interface} netns h{host}")
    switch_commands.ip.append(f"link set dev {port} mtu {network.switch_mtu or mtu} up")
    if network.delay_ms:
        # A round trip crosses two ports in each direction.
        switch_commands.shell.append(_build_delay_script(port, bridge, network.delay_ms / 4))
    elif not network.is_disconnected:
        switch_commands.ip.append(f"link set dev {port} master {bridge}")

    host_commands.ip.append(f"link set dev {interface} mtu {mtu} up")
    for address in resolve_for_host(network.address, host).split():
        host_commands.ip.append(f"addr add {address} dev {interface}")

    if rate_mbit := resolve_for_host(network.rate_mbit, host):
        shaper = f"root tbf rate {rate_mbit}mbit burst {get_shaper_burst(rate_mbit)} latency 20ms"
        switch_commands.tc.append(f"qdisc add dev {port} {shaper}")
        host_commands.tc.append(f"qdisc add dev {interface} {shaper}")


def _write_host_files(cluster, host):
    """Write the files that `runner.enter_host` bind-mounts over /etc and sysfs on `host`."""
    (STATE_DIRECTORY / f"hosts{host}").write_text(cluster.render_hosts_file(host))
    (STATE_DIRECTORY / f"resolv.conf{host}").write_text(cluster.resolv_conf + "\n")
    for interface, speed_mbit in cluster.get_nominal_speeds(host).items():
        (STATE_DIRECTORY / f"speed{host}-{interface}").write_text(f"{speed_mbit}\n")


def _render_batch(program, commands):
    return "\n".join([f"{program} -batch - <<'END'", *commands, "END"]) if commands else ""


def _build_delay_script(port, bridge, delay_ms):
    """Return a script that attaches `port` to `bridge` through wirefilter, which delays each frame by `delay_ms`.

    Unlike netem, wirefilter needs no kernel module.
    """
    socket_directory = STATE_DIRECTORY / port
    return f"""
ip link add name w{port} up type bridge
for end in x y; do ip tuntap add dev ${{end}}{port} mode tap; ip link set dev ${{end}}{port} txqueuelen 10000 up; done
ip link set dev {port} master w{port}; ip link set dev x{port} master w{port}; ip link set dev y{port} master {bridge}
vde_switch --daemon --hub --tap x{port} --sock {socket_directory} </dev/null >/dev/null 2>&1
until [ -e {socket_directory}/ctl ]; do sleep 0.01; done
setsid -f sh -c 'sleep infinity | wirefilter -v {socket_directory}:tap://y{port} -d {delay_ms}' </dev/null >/dev/null 2>&1
for _ in $(seq 300); do ip link show dev y{port} | grep -q 'state UP' && break; sleep 0.01; done
"""
