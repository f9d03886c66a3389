"""Asks the real NCCL which adapters it connects for its rings and trees. Results are cached under .cache."""

import ctypes
import hashlib
import json
import multiprocessing
import os
import re
import tempfile
from pathlib import Path

from tests import support
from tests.support.adapters import sysfs
from tests.support.adapters.machines import B200
from tests.support.nccl import library
from tests.support.nccl.communicator import UniqueId
from tests.support.topology import Cluster, NetworkSpec

_SOURCE_DIRECTORY = Path(__file__).parent
_CACHE_DIRECTORY = _SOURCE_DIRECTORY.parents[2] / ".cache/adapters"
_SANDBOX = Cluster(1, [NetworkSpec("eth0", "192.0.2.1/24")])
_CLONE_NEWNS, _MS_BIND = 0x20000, 0x1000
_SPIN_SLEEP_US = 3000  # longer sleeps use less CPU while sixteen ranks wait for each other
_SETTINGS = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_DEBUG": "WARN",
    "NCCL_TOPO_FILE": f"/{sysfs.TOPOLOGY_FILE}",
    "NCCL_GIN_TYPE": "0",  # needs mlx5's own verbs
}


def get_connections(release, machines, variables):
    """Return the set of (node, adapter, higher node, its adapter) under each node's `variables`.

    The result is None if NCCL rejects the link layers as incompatible.
    """
    trees = [sysfs.build_tree(machine, node) for node, machine in enumerate(machines)]
    rank_layouts = [(machine.rank_count, machine.nvswitch) for machine in machines]
    cache_key = json.dumps([library.get_version(release), trees, rank_layouts, variables], sort_keys=True).encode()
    cache_file = (
        _CACHE_DIRECTORY / hashlib.sha256(cache_key + (_SOURCE_DIRECTORY / "verbs.c").read_bytes()).hexdigest()[:32]
    )
    if not cache_file.exists():
        connections = _query_nccl(release, machines, trees, variables)
        _CACHE_DIRECTORY.mkdir(exist_ok=True)
        temporary_file = cache_file.with_suffix(f".{os.getpid()}")
        temporary_file.write_text(json.dumps(connections))
        temporary_file.replace(cache_file)
    connections = json.loads(cache_file.read_text())
    return connections and set(map(tuple, connections))


def _query_nccl(release, machines, trees, variables):
    with tempfile.TemporaryDirectory() as directory:
        for node, tree in enumerate(trees):
            sysfs.write_tree(Path(directory, str(node)), tree)
        (result,) = support.run_cluster(
            _SANDBOX,
            lambda _: _run_ranks(release, machines, variables, directory),
            set_rank_variables=False,
            env=_SETTINGS,
            timeout_s=600,
        )
    if result.value is not True:
        if re.search("incompatible|link layer", result.log, re.IGNORECASE):  # InfiniBand with RoCE
            return None
        raise library.NcclError(f"NCCL failed to initialize: {result.error!r}\n{result.log[-2000:]}")
    connected_indexes = {tuple(map(int, line)) for line in re.findall(r"CONNECTED (\d+) (\d+) (\d+) (\d+)", result.log)}
    return sorted(
        (a, machines[a].adapters[i].name, b, machines[b].adapters[j].name) for a, i, b, j in connected_indexes if a < b
    )


def _run_ranks(release, machines, variables, directory):
    """Fork the ranks, and return whether all of them connected. The sandbox kills any that remain."""
    for name in ("libibverbs.so", "libmlx5.so"):  # preloaded under these sonames, so NCCL skips the system's
        ctypes.CDLL(
            library.build_shared_library(
                _SOURCE_DIRECTORY / "verbs.c",
                flags=(f"-Wl,--version-script={_SOURCE_DIRECTORY}/verbs.map,-soname,{name}",),
            )
        )
    nccl, fork_context = library.load_library(release), multiprocessing.get_context("fork")
    nccl.set_spin_sleep(_SPIN_SLEEP_US)
    rank_locations = [
        (node, gpu) for node, machine in enumerate(machines) for gpu in range(machine.rank_count or len(machine.gpus))
    ]
    barrier, unique_id = fork_context.Barrier(len(rank_locations)), fork_context.RawValue(UniqueId)

    def run_rank(rank, node, gpu):
        machine, libc = machines[node], library.libc
        os.environ.update(variables[node], NCCL_HOSTID=f"node{node}", SIMULATED_NODE=str(node))
        assert not libc.unshare(_CLONE_NEWNS)
        for source, target in ((f"{directory}/{node}/sys", b"/sys"), (directory, b"/dev/shm")):
            assert not libc.mount(source.encode(), target, None, _MS_BIND, None)
        addresses, capability = tuple(slot.address for slot in machine.gpus), 100 if machine.model == B200 else 90
        nccl.set_gpus(library.Gpus(addresses, gpu, node, capability, machine.nvswitch, machine.gpu_direct))
        if rank == 0:
            nccl.call("ncclGetUniqueId", ctypes.byref(unique_id))
        barrier.wait()
        try:
            nccl.call("ncclCommInitRank", ctypes.byref(ctypes.c_void_p()), len(rank_locations), unique_id, rank)
        finally:
            libc.fflush(None)
        barrier.wait()

    for rank, location in enumerate(rank_locations):
        fork_context.Process(target=run_rank, args=(rank, *location)).start()
    return not any(os.wait()[1] for _ in rank_locations)
