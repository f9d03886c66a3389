"""Generates a random job from a seed: a cluster, user settings, a launch method and a runtime behavior.

Most of these jobs run without netpick, but few at full speed. Tests pin seeds, so a change in the order or number of
random draws changes what they cover.
"""

import random
import shlex
from dataclasses import dataclass, field

from tests.support import links
from tests.support.nccl import library
from tests.support.random_networks import (
    WORKING_VARIANTS,
    add_network,
    add_random_networks,
    append_setup,
    choose_weighted,
    draw_link_speeds,
    get_host_address,
)
from tests.support.topology import Cluster

MASTER_PORT = 29500
# What a job does after it starts, with relative weights. random_training.py and differential.py implement these.
BEHAVIORS = {
    "none": 10,
    "many groups": 2,  # under the default limit on open files
    "restarts": 2,  # every rank fails once
    "inner launcher": 2,  # runs `torchrun --standalone`
    "late joiner": 2,  # an elastic job grows, or single-node jobs form one group
    "copies NCCL_SOCKET_IFNAME": 1,  # to GLOO_SOCKET_IFNAME
    "compares MASTER_ADDR": 4,  # with its own hostname
}
_TORCHRUN_PROBABILITY = 0.25
# How the jobs that do not use torchrun call netpick, with relative weights.
FORKED_LAUNCH_METHODS = {"configure": 6, "keywords": 1, "once per node": 1, "env": 2}


@dataclass
class RandomJob:
    """Everything that is needed to run one generated job."""

    seed: int
    cluster: Cluster
    notes: list = field(default_factory=list)  # lines that describe the cluster in a failure report
    env: dict = field(default_factory=dict)
    nccl_conf: str = ""  # the content of ~/.nccl.conf
    remote_interfaces: list = field(default_factory=list)  # those on another CPU socket than the GPU
    backends: tuple = ("gloo",)
    nccl_release: str = "newest"
    behavior: str = "none"  # a key of BEHAVIORS
    ranks_per_host: int = 1
    master: str = "node0"
    launch_method: str = "configure"  # "torchrun", or a key of FORKED_LAUNCH_METHODS
    torchrun_command: str = ""  # calls netpick through $RUN, $ENV and $CONFIGURE, which are empty in the baseline run

    @property
    def world_size(self):
        return self.cluster.host_count * self.ranks_per_host

    def __str__(self):
        lines = [
            f"seed {self.seed}: {self.cluster.host_count} hosts, {self.ranks_per_host} ranks per host, "
            f"{' and '.join(self.backends)}, master {self.master}, {self.launch_method} {self.torchrun_command}",
            *self.notes,
            f"behavior: {self.behavior}",
            f"NCCL: {self.nccl_release}",
            f"environment: {self.env}",
        ]
        if self.nccl_conf:
            lines.append(f"nccl.conf: {self.nccl_conf!r}")
        return "\n  ".join(lines)


def generate_job(seed):
    """Return the RandomJob for `seed`."""
    rng = random.Random(seed)
    job = RandomJob(seed, Cluster(rng.choice([1, *[2] * 10, 3, 3, 3, 4]), []))
    job.ranks_per_host = rng.choice([1, 1, 1, 2])
    job.backends = rng.choice([("gloo",), ("gloo",), ("nccl",), ("nccl",), ("nccl", "gloo")])
    job.nccl_release = rng.choice(library.RELEASES)

    hostname_network, variants = add_random_networks(job, rng, MASTER_PORT)
    networks_with_variants = list(zip(job.cluster.networks, variants, strict=True))
    working_networks = [network for network, variant in networks_with_variants if variant in WORKING_VARIANTS]
    # A backend that is given an interface name uses the interface's first address.
    usable_networks = [
        network
        for network, variant in networks_with_variants
        if variant in WORKING_VARIANTS and variant != "second address"
    ]
    if rng.random() < 0.3:
        append_setup(job.cluster, "all", "ip link add docker0 up type bridge; ip addr add 172.17.0.1/16 dev docker0")
        job.notes.append("a docker bridge")
    hostname_is_loopback = rng.random() < 0.15
    _set_hosts_files(job, hostname_network, hostname_is_loopback)
    if rng.random() < 0.3:
        job.master = get_host_address(rng.choice(working_networks), 0)

    preferred_networks = usable_networks or working_networks
    _add_gloo_setting(job, rng, preferred_networks, default_fails=hostname_is_loopback)
    _add_nccl_setting(job, rng, preferred_networks, default_may_fail=len(usable_networks) < len(variants))
    _add_other_settings(job, rng)
    _add_behavior(job, rng, preferred_networks, hostname_is_loopback)
    if rng.random() < _TORCHRUN_PROBABILITY:
        job.launch_method = "torchrun"
        job.torchrun_command = _build_torchrun_command(job, rng, hostname_is_loopback)
    else:
        job.launch_method = choose_weighted(rng, FORKED_LAUNCH_METHODS)
    _add_incidental_configuration(job, rng)
    _add_uneven_hardware(job, rng, [network for network, variant in networks_with_variants if variant == "plain"])
    return job


def _set_hosts_files(job, network, hostname_is_loopback):
    """Make the hostnames resolve to `network`. With `hostname_is_loopback`, a host's own resolves as on Ubuntu."""
    hosts = range(job.cluster.host_count)
    job.cluster.etc_hosts = []
    for host in hosts:
        lines = ["127.0.0.1 localhost"]
        for peer in hosts:
            address = "127.0.1.1" if hostname_is_loopback and peer == host else get_host_address(network, peer)
            lines.append(f"{address} node{peer}")
        job.cluster.etc_hosts.append("\n".join(lines))
    loopback_note = ", but each host's own to 127.0.1.1" if hostname_is_loopback else ""
    job.notes.append(f"hostnames resolve to {network.interface}{loopback_note}")


def _draw_interface_names(job, rng, preferred_networks):
    """Return up to three interface names that a user might set, usually from `preferred_networks`."""
    networks = preferred_networks if rng.random() < 0.85 else job.cluster.networks
    count = min(len(networks), rng.choice([1, 1, 2, 3]))
    return [network.interface for network in rng.sample(networks, count)]


def _add_gloo_setting(job, rng, preferred_networks, default_fails):
    """Sometimes set GLOO_SOCKET_IFNAME, and always if Gloo's `default_fails`, as a user would have."""
    if default_fails or rng.random() < 0.35:
        names = _draw_interface_names(job, rng, preferred_networks) * rng.choice([1, 1, 1, 2])
        suffix = "," if names == ["e"] else ""  # Gloo ignores a value of one character
        job.env["GLOO_SOCKET_IFNAME"] = ",".join(names) + suffix


def _add_nccl_setting(job, rng, preferred_networks, default_may_fail):
    """Sometimes set NCCL_SOCKET_IFNAME, in the environment or nccl.conf, and usually if NCCL's `default_may_fail`."""
    probability = 0.9 if default_may_fail and "nccl" in job.backends else 0.45
    if rng.random() >= probability:
        return
    names = _draw_interface_names(job, rng, preferred_networks)
    other_names = [network.interface for network in job.cluster.networks if network.interface not in names]
    weight_by_value = {
        ",".join(names): 4,
        "=" + ",".join(names): 4,
        "^=" + ",".join([*other_names, "lo", "docker0"]): 2,
        "^docker,lo": 1,
        names[0][:2]: 1,
        ", ".join(names): 1,
        "^lo,docker, " + names[0]: 1,
        "stale0": 1,
    }
    value = choose_weighted(rng, weight_by_value)
    if rng.random() < 0.3:
        job.nccl_conf = rng.choice(["", "", "", "export ", "# "]) + f"NCCL_SOCKET_IFNAME={value}\n"
    else:
        job.env["NCCL_SOCKET_IFNAME"] = value


def _add_other_settings(job, rng):
    """Set each of several less common variables with a low probability."""
    variables = {
        "NCCL_SOCKET_FAMILY": rng.choice(["AF_INET", "AF_INET", "AF_INET6"]),
        "NCCL_IB_DISABLE": "1",
        "NCCL_NET_PLUGIN": "ofi",
        "NCCL_SOCKET_NTHREADS": "2",
        "NCCL_COMM_ID": rng.choice(["node0:23456", "192.0.2.1:23456"]),
        "TP_SOCKET_IFNAME": "stale0",
        "VLLM_HOST_IP": "192.0.2.7",
    }
    job.env |= {name: value for name, value in variables.items() if rng.random() < 0.06}
    if "nccl" in job.backends or rng.random() < 0.2:  # there is no GPU from which to infer the backend
        job.env["NETPICK_BACKEND"] = job.backends[0]


def _add_incidental_configuration(job, rng):
    """Sometimes add an interface with only a link-local address, or a limit on NCCL's channel count."""
    if rng.random() < 0.1:
        (link_speed,) = draw_link_speeds(rng, 1)
        variant = rng.choice(["link-local", "link-local, disconnected"])
        add_network(job, rng, "eth7", link_speed, variant, hostname_network_index=0, master_port=MASTER_PORT)
    if rng.random() < 0.08:
        job.env[rng.choice(["NCCL_MIN_NCHANNELS", "NCCL_MAX_NCHANNELS"])] = rng.choice("1346")


def _add_uneven_hardware(job, rng, plain_networks):
    """Sometimes give an NCCL job two CPU sockets, or a degraded path on one of `plain_networks`."""
    if job.backends != ("nccl",):
        return
    interfaces = [network.interface for network in job.cluster.networks]
    if len(interfaces) > 1 and rng.random() < 0.25:
        job.remote_interfaces = rng.sample(interfaces, rng.randrange(1, len(interfaces)))
        job.notes.append(f"on the CPU socket without the GPU: {job.remote_interfaces}")
    if plain_networks and rng.random() < 0.15:
        network = rng.choice(plain_networks)
        script = links.build_degraded_path_script(network.interface, network.rate_mbit, network.rate_mbit // 10)
        append_setup(job.cluster, "all", script)
        network.rate_mbit = None
        job.notes.append(f"a quarter of the source ports on {network.interface} get a tenth of its rate")


def _add_behavior(job, rng, preferred_networks, hostname_is_loopback):
    """Set `job.behavior` and the settings that it needs. A behavior that does not suit the cluster becomes "none"."""
    job.behavior = choose_weighted(rng, BEHAVIORS)
    match job.behavior:
        case "late joiner" if job.cluster.host_count == 1:
            job.behavior = "none"
        case "copies NCCL_SOCKET_IFNAME":
            job.env["NCCL_SOCKET_IFNAME"] = rng.choice(preferred_networks).interface
            job.backends = tuple(dict.fromkeys([*job.backends, "gloo"]))
        case "compares MASTER_ADDR" if len(job.cluster.networks) > 1 or hostname_is_loopback:
            job.behavior = "none"  # netpick keeps the name only if it resolves to the selected address on every node


def _build_torchrun_command(job, rng, hostname_is_loopback):
    """Return a shell command that starts `job` with torchrun, with random flags, wrappers and netpick entry point."""
    statements, arguments = _format_torchrun_flags(job, rng, _draw_torchrun_flags(job, rng, hostname_is_loopback))
    program = rng.choice(["torchrun", "torchrun", "python -m torch.distributed.run", "$(command -v torchrun)"])
    command = f"{program} {' '.join(arguments)} $JOB"

    wrapper = rng.choice(["", "", "", "env A=1 B=2 ", "nice -n 1 ", "timeout 100 stdbuf -oL ", "bash -c", "script"])
    if job.behavior == "inner launcher" and wrapper in ("bash -c", "script"):
        command = f"torchrun --standalone $PREPARE && {command}"
    if wrapper == "bash -c":
        command = f"bash -c {shlex.quote(command)}"
    elif wrapper == "script":
        statements.append(f"echo {shlex.quote(command)} >$HOME/job.sh")
        command = "bash $HOME/job.sh"
    else:
        command = wrapper + command

    env_weight = 0 if job.behavior == "late joiner" else 1
    entry_point = choose_weighted(rng, {"run": 5, "configure": 2, "both": 2, "env": env_weight, "disabled": 1})
    if entry_point in ("configure", "both"):
        statements.append('JOB="$JOB $CONFIGURE"')
    if entry_point == "disabled":
        job.env["NETPICK"] = "0"
    prefix = {"configure": "", "env": 'eval "$($ENV)" && '}.get(entry_point, "$RUN ")
    return "; ".join([*statements, prefix + command])


def _draw_torchrun_flags(job, rng, hostname_is_loopback):
    """Return {flag: value} for a standalone, static or c10d rendezvous. The value of a boolean flag is None."""
    host_count, master = job.cluster.host_count, job.master
    port = rng.choice([MASTER_PORT, MASTER_PORT, 23400])
    flags = {"nnodes": host_count, "nproc-per-node": job.ranks_per_host}
    is_elastic = job.behavior == "late joiner"
    restarts_workers = is_elastic or job.behavior == "restarts"
    if host_count == 1 and rng.random() < 0.5:
        flags["standalone"] = None
    elif not is_elastic and rng.random() < 0.6:
        flags |= {"node-rank": "{i}", "master-addr": master}
        if port != MASTER_PORT or rng.random() < 0.5:
            flags["master-port"] = port
    else:
        endpoint = f"[{master}]:{port}" if ":" in master else f"{master}:{port}"
        flags |= {"rdzv-backend": "c10d", "rdzv-endpoint": endpoint, "rdzv-id": "job7"}
        flags["nnodes"] = rng.choice(
            [host_count, host_count, f"{host_count}:{host_count}", f"{host_count}:{host_count + 1}"]
        )
        if is_elastic:
            flags["nnodes"] = f"{host_count - 1}:{host_count}"
        if restarts_workers:
            job.env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # torch cannot repeat the rendezvous without it
        flags["rdzv-conf"] = "last_call_timeout=1"
        if master != "node0" or hostname_is_loopback or rng.random() < 0.3:
            flags["rdzv-conf"] += ",is_host=$((HOST == 0))"
    if restarts_workers:
        flags["max-restarts"] = 1
    return flags


def _format_torchrun_flags(job, rng, flags):
    """Return `flags` as (export statements for PET_* variables, arguments), in a random order and syntax."""
    statements, arguments = [], []
    for flag, value in rng.sample(list(flags.items()), len(flags)):
        if value is None:
            arguments.append(f"--{flag}")
        elif rng.random() < 0.15 and job.behavior != "inner launcher":  # which would inherit the variable
            statements.append(f"export PET_{flag.upper().replace('-', '_')}={value}")
        else:
            name = rng.choice([flag, flag, flag.replace("-", "_"), flag[:-1]])
            arguments.append(f"--{name}{rng.choice('= ')}{value}")
    return statements, arguments
