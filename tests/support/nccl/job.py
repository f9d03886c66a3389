"""One rank of an NCCL job. It performs its rendezvous through torch's store, as init_process_group does."""

import itertools
import os
import pickle
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from tests.support import training
from tests.support.nccl import library
from tests.support.nccl.communicator import get_channel_devices
from tests.support.nccl.ring import MAX_MESSAGE_BYTES, Ring
from tests.support.nccl.transport import SocketTransport
from tests.support.topology import STATE_DIRECTORY


class Peers:
    """The ranks that RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT describe."""

    def __init__(self, timeout_s):
        store, self.rank, self.size = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout_s)))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun's store outlives a restart
        self.store, self._rounds = dist.PrefixStore(f"attempt {attempt}", store), itertools.count()

    def gather(self, value=None):
        """Return every rank's `value`, in rank order. This is also a barrier."""
        prefix = f"round {next(self._rounds)}"
        self.store.set(f"{prefix}/{self.rank}", pickle.dumps(value))
        return [pickle.loads(self.store.get(f"{prefix}/{rank}")) for rank in range(self.size)]

    def leave(self):
        """Finish using the store. Rank 0 may host it, so rank 0 waits for the others."""
        keys = [f"left/{rank}" for rank in range(self.size)]
        if self.rank == 0:
            self.store.wait(keys[1:])
        else:
            self.store.set(keys[self.rank], "")


def fake_installed_release(release):
    """Make netpick detect `release` as torch's NCCL, in this process and its children."""
    version = library.get_version(release)
    dist.is_nccl_available = lambda: True
    torch.cuda.nccl.version = lambda: tuple(map(int, version.split(".")))
    site_directory = tempfile.mkdtemp(dir=STATE_DIRECTORY)
    metadata = Path(site_directory, f"nvidia_nccl_cu12-{version}.dist-info", "METADATA")
    metadata.parent.mkdir()
    metadata.write_text(f"Metadata-Version: 2.1\nName: nvidia-nccl-cu12\nVersion: {version}\n")
    sys.path.append(site_directory)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), site_directory]))


def get_channel_interfaces(release, timeout_s=30):
    """Create a communicator, and return the interface on which each of this rank's channels receives."""
    nccl, peers = library.load_library(release), Peers(timeout_s)
    devices = get_channel_devices(nccl, peers)
    peers.leave()
    return list(map(SocketTransport(nccl).get_interface_name, devices))


def run_ring_transfer(release, total_bytes=8 << 20, message_bytes=MAX_MESSAGE_BYTES // 4, spin=False, timeout_s=30):
    """Send about `total_bytes` from each rank to the next, divided evenly among the channels, and return a report.

    In the report, "mbit" is one rank's send throughput, which nccl-tests calls the bus bandwidth, and "threads" counts
    the transport's helper threads. With `spin`, NCCL busy-waits as in a real job, which needs a core for each thread.
    """
    environ, nccl, peers = dict(os.environ), library.load_library(release), Peers(timeout_s)
    devices = get_channel_devices(nccl, peers)
    ready_time = time.monotonic()
    ring = Ring(nccl, peers, devices, timeout_s)
    if spin:
        nccl.set_spin_sleep(0)
    threads_before = list_thread_ids()
    # Warm up, so that TCP leaves slow start and the token buckets are empty.
    ring.transfer_bytes(total_bytes / 4, message_bytes)
    helper_threads = list_thread_ids() - threads_before
    peers.gather()
    counters_before, start_time = training.read_transmitted_bytes(), time.monotonic()
    transferred_bytes = ring.transfer_bytes(total_bytes, message_bytes)
    elapsed_s = max(peers.gather(time.monotonic() - start_time))
    sent_bytes = {name: count - counters_before[name] for name, count in training.read_transmitted_bytes().items()}
    peers.leave()
    return {
        "channels": list(map(SocketTransport(nccl).get_interface_name, devices)),
        "sent": sent_bytes,
        "carried": sorted(name for name, size in sent_bytes.items() if size > total_bytes / 20),
        "mbit": transferred_bytes * 8 / elapsed_s / 1e6,
        "threads": len(helper_threads),
        "rank": peers.rank,
        "size": peers.size,
        "env": environ,
        "ready": ready_time,
    }


def list_thread_ids():
    return set(os.listdir("/proc/self/task"))
