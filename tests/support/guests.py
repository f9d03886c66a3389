"""Soft-RoCE nodes: QEMU guests that run Debian's kernel under emulation. `get-kernel.sh` prepares the kernel.

Create them inside `run_cluster(HOST_CLUSTER, ...)`, whose namespaces contain their switches and kill them on exit.
Guest n has 10.0.0.n+1 on its management interface, and 10.k+1.0.n+1 on adapter k.
"""

import compileall
import itertools
import select
import socket
import subprocess
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from tests.support.adapters import transfer
from tests.support.nccl import library
from tests.support.topology import Cluster, NetworkSpec, run_shell_script

_PROJECT_ROOT = Path(__file__).parents[2]
BOOT_FILES_DIRECTORY = _PROJECT_ROOT / ".cache/guest"
ADAPTERS = ("mlx5_0", "mlx5_1", "mlx5_10")
HOST_CLUSTER = Cluster(1, [NetworkSpec("eth0", "192.0.2.1/24")])
_HOST_ADDRESS = "10.0.0.100"
_SWITCHES = "abc"


class ProgramResult(NamedTuple):
    exit_code: int
    text: str


class Guests:
    """Boots `guest_count` guests, with adapter k of each cabled to switch k."""

    def __init__(self, guest_count):
        for directory in ("netpick", "tests/support"):  # a guest compiles slowly, and its file system is read-only
            compileall.compile_dir(_PROJECT_ROOT / directory, quiet=1)
        library.load_library(transfer.RELEASE)  # builds the stub GPU library, for the same reason
        self._store_ports = itertools.count(29500)
        lines = [f"ip link add name switch-{name} up type bridge" for name in ("m", *_SWITCHES)]
        lines.append(f"ip addr add {_HOST_ADDRESS}/24 dev switch-m")
        for guest in range(guest_count):
            lines += [f"ip tuntap add dev tap{guest}{nic} mode tap" for nic in range(len(ADAPTERS) + 1)]
            lines.append(f"ip link set dev tap{guest}0 master switch-m up")
        run_shell_script("\n".join(lines))
        self.connect_cables(*[_SWITCHES] * guest_count)
        listeners = [socket.create_server((_HOST_ADDRESS, 7000 + guest)) for guest in range(guest_count)]
        qemu_processes = [_boot_guest(guest) for guest in range(guest_count)]
        self._agents = list(map(_accept_agent, listeners, qemu_processes))

    def connect_cables(self, *switches_per_guest, mtu=9000):
        """Cable the adapters. Each guest's string names one switch per adapter: a, b, c, or - for none."""
        lines = []
        for guest, switches in enumerate(switches_per_guest):
            for nic, switch in enumerate(switches, 1):
                master = "nomaster" if switch == "-" else f"master switch-{switch}"
                lines.append(f"ip link set dev tap{guest}{nic} mtu {mtu} up {master}")
        run_shell_script("\n".join(lines))

    def run_programs(self, *programs, environs=None):
        """Run the Python source `programs[i]` on guest i, all concurrently."""
        agents = self._agents[: len(programs)]
        for agent, program, environ in zip(agents, programs, environs or [{}] * len(programs), strict=True):
            agent.send((program, environ))
        return [ProgramResult(*agent.recv()) for agent in agents]

    def run_job(self, *programs, **environ):
        """Run `programs` as torchrun workers. The store runs on the host: a guest takes minutes to import torch."""
        from torch.distributed import TCPStore

        store = TCPStore("127.0.0.1", next(self._store_ports), is_master=True)
        common_environ = {"WORLD_SIZE": len(programs), "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, **environ}
        common_environ |= {"MASTER_ADDR": _HOST_ADDRESS, "MASTER_PORT": store.port}
        common_environ |= {"TORCHELASTIC_RUN_ID": "test", "TORCHELASTIC_USE_AGENT_STORE": True}
        common_environ = {name: str(value) for name, value in common_environ.items()}
        return self.run_programs(
            *programs, environs=[common_environ | {"RANK": str(rank)} for rank in range(len(programs))]
        )


def _boot_guest(guest):
    agent = [sys.executable, str(Path(__file__).with_name("guest_agent.py")), str(guest), *ADAPTERS]
    command = ["qemu-system-x86_64", "-accel", "tcg", "-m", "768", "-nodefaults", "-display", "none", "-no-reboot"]
    command += [
        "-kernel",
        BOOT_FILES_DIRECTORY / "kernel",
        "-initrd",
        BOOT_FILES_DIRECTORY / "initramfs",
        "-serial",
        "file:/dev/stderr",
    ]
    command += ["-append", f"console=ttyS0 quiet panic=-1 mitigations=off -- {' '.join(agent)}"]
    command += ["-virtfs", "local,path=/,mount_tag=machine,readonly=on,security_model=none,multidevs=remap"]
    for nic in range(len(ADAPTERS) + 1):
        command += ["-netdev", f"tap,id=nic{nic},ifname=tap{guest}{nic},script=no,downscript=no"]
        command += ["-device", f"virtio-net-pci,netdev=nic{nic},mac=02:00:00:00:0{guest}:0{nic},romfile="]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL)


def _accept_agent(listener, qemu_process):
    while not select.select([listener], [], [], 0.5)[0]:
        assert qemu_process.poll() is None, "a guest exited during boot"
    return Connection(listener.accept()[0].detach())
