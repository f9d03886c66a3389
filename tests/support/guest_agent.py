"""The first process of a QEMU guest: sets up soft-RoCE, and then runs each program that the test sends.

    python guest_agent.py GUEST_INDEX ADAPTER...

Importing is slow under emulation, so netpick and NCCL are loaded once and each program runs in a fork.
"""

import importlib
import os
import pkgutil
import socket
import subprocess
import sys
import traceback
from multiprocessing.connection import Client
from pathlib import Path

sys.path[0] = str(Path(__file__).parents[2])
sys.dont_write_bytecode = True


def configure_network(guest_index, adapters):
    socket.sethostname(f"node{guest_index}")
    lines = ["link set lo up"]
    for nic in range(len(adapters) + 1):
        lines += [
            f"link set eth{nic} mtu {9000 if nic else 1500} up",
            f"addr add 10.{nic}.0.{guest_index + 1}/24 dev eth{nic}",
        ]
    # Otherwise an interface replies to ARP for all the guest's addresses.
    Path("/proc/sys/net/ipv4/conf/all/arp_ignore").write_text("1")
    subprocess.run(["ip", "-batch", "-"], input="\n".join(lines), text=True, check=True)
    for nic, adapter in enumerate(adapters, 1):
        subprocess.run(["rdma", "link", "add", adapter, "type", "rxe", "netdev", f"eth{nic}"], check=True)


def run_program(program, environ):
    """Run the Python source `program` in a fork with `environ` added, and return its exit code and output."""
    with open("/run/output", "w+") as output:
        if not (pid := os.fork()):
            exit_code = 0
            try:
                os.dup2(output.fileno(), 1)
                os.dup2(output.fileno(), 2)
                os.environ.update(environ)
                exec(program, {})
            except SystemExit as exit_request:
                exit_code = exit_request.code or 0
            except BaseException:
                traceback.print_exc()
                exit_code = 99
            sys.stdout.flush()
            os._exit(exit_code)
        exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        output.seek(0)
        return exit_code, output.read()


def preload_modules():
    for package in ("selection", "host", "launch", "probe", "rendezvous"):
        for module in pkgutil.iter_modules([f"{sys.path[0]}/netpick/{package}"]):
            importlib.import_module(f"netpick.{package}.{module.name}")
    for module in ("api", "rdma.prober", "rdma.coordinator"):
        importlib.import_module(f"netpick.{module}")
    transfer = importlib.import_module("tests.support.adapters.transfer")
    transfer.library.load_library(transfer.RELEASE)


def main():
    guest_index = int(sys.argv[1])
    os.environ.update(PATH="/usr/sbin:/usr/bin:/sbin:/bin", HOME="/run", PYTHONDONTWRITEBYTECODE="1")
    configure_network(guest_index, sys.argv[2:])
    preload_modules()
    with Client(("10.0.0.100", 7000 + guest_index)) as connection:
        while True:
            connection.send(run_program(*connection.recv()))


main()
