"""Runs ncclCommInitRank: the bootstrap, the topology search, and the connections of each channel."""

import ctypes
import os
import re
import tempfile
import time
from pathlib import Path

from tests.support.nccl.library import NcclError, libc

# NCCL fills its buffers with zeros, which takes most of its time here. No kernel uses them, so they can be small.
_SMALL_BUFFERS = {
    "NCCL_BUFFSIZE": "65536",
    "NCCL_LL_BUFFSIZE": "65536",
    "NCCL_LL128_BUFFSIZE": "65536",
    "NCCL_P2P_NET_CHUNKSIZE": "8192",
}


class UniqueId(ctypes.Structure):
    """ncclUniqueId. It must be a structure, because NCCL takes it by value."""

    _fields_ = (("data", ctypes.c_ubyte * 128),)


def get_channel_devices(library, peers):
    """Create a communicator, and return the index of the device on which each channel receives from the previous rank.

    Each rank acts as a machine with one GPU. If the network fails, this may hang, as NCCL does.
    """
    with tempfile.NamedTemporaryFile("r", errors="replace") as log:
        os.environ.update(_SMALL_BUFFERS, NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=log.name, NCCL_HOSTID=f"rank{peers.rank}")
        os.environ.setdefault("NCCL_TOPO_FILE", str(Path(__file__).with_name("one_gpu.xml")))  # sysfs has no GPU
        try:
            create_communicator(library, peers)
        except NcclError as error:
            libc.fflush(None)
            raise NcclError("\n".join([str(error), *re.findall(r"NCCL WARN (.*)", log.read())])) from None
        libc.fflush(None)
        previous_rank = (peers.rank - 1) % peers.size
        pattern = rf"Channel (\d+)/0 : {previous_rank}\[\w+\] -> {peers.rank}\[\w+\] \[receive\] via NET/Socket/(\d+)"
        devices = {int(channel): int(device) for channel, device in re.findall(pattern, log.read())}
    return [devices[channel] for channel in sorted(devices)]


def create_communicator(library, peers):
    """Create a communicator among `peers`. Each additional process group of a job does this once."""
    unique_id = UniqueId()
    if peers.rank == 0:
        library.call("ncclGetUniqueId", ctypes.byref(unique_id))
    unique_id = UniqueId.from_buffer_copy(peers.gather(bytes(unique_id))[0])
    if peers.rank and "NCCL_COMM_ID" in os.environ:
        # Rank 0 starts to listen only inside the next call, and before NCCL 2.24 a refused connection is fatal.
        time.sleep(0.3)
    library.call("ncclCommInitRank", ctypes.byref(ctypes.c_void_p()), peers.size, unique_id, peers.rank)
