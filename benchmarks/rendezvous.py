"""A real rendezvous of thousands of nodes through the built-in store. All but node 0 are threads.

It covers the join phase, one request to every node, the delivery of the node configs, and the store's shutdown.
"""

import contextlib
import gc
import math
import resource
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks import get_column_medians
from netpick.launch.spec import Launch, RankLayout, StoreEndpoint, StoreMode
from netpick.model import Edit, NetworkInfo, NodeConfig, ParticipantInfo
from netpick.net.event_loop import EventLoop
from netpick.rendezvous import JoinTimer, RendezvousContext, RequestType, join_rendezvous
from tests.support import get_return_values, run_cluster
from tests.support.links import make_single_network_cluster
from tests.support.topology import STATE_DIRECTORY

WORLD_SIZES = (1024, 4096)
RUN_COUNT = 3
RANKS_PER_PROCESS = 128
TIMEOUT_S = 300
ADD_RANK = RequestType("echo", int, int)
# The content of a typical NodeConfig.
EDITS = (Edit("GLOO_SOCKET_IFNAME", None, "eth2", "it measured faster than what the job would have used"),)
NETWORKS = tuple(
    NetworkInfo(f"eth{index}", f"10.{index}.0.1", index == 2, 10.0 * index, "slower than eth2") for index in range(3)
)


def run_rank(rank, world_size):
    """Take part in the rendezvous as `rank`, and check the responses and the NodeConfig."""
    launch = Launch(
        ranks=RankLayout(size=world_size, rank=rank, per_node=True),
        endpoint=StoreEndpoint(hosts=("10.0.0.1",), is_leader=rank == 0),
        store_mode=StoreMode.BUILTIN,
    )
    info = ParticipantInfo(f"node{rank}", f"{rank:016x}", world_size, rank, per_node=True)
    handlers = {ADD_RANK: lambda number: number + rank}
    with contextlib.closing(EventLoop()) as loop:
        context = RendezvousContext(loop, launch, info, handlers, JoinTimer(TIMEOUT_S, time.monotonic()))
        with join_rendezvous(context) as session:
            if session.is_leader:
                assert session.broadcast_request(ADD_RANK, 1) == {node: node + 1 for node in range(world_size)}
                session.send_node_configs(
                    [NodeConfig(EDITS, address=f"node{node}", networks=NETWORKS) for node in range(world_size)]
                )
            assert session.node_config.address == f"node{rank}"


def prepare_process():
    """Let this process run RANKS_PER_PROCESS ranks, or the store for all of them, with little overhead."""
    _, max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
    gc.disable()  # configure() also suppresses full collections
    threading.stack_size(512 << 10)
    sys.setswitchinterval(1)  # every thread that waits for the GIL wakes at this interval


def measure_leader(world_size):
    """Run rank 0. Return its CPU seconds with the store's, the store's traffic in bytes, and the elapsed seconds."""
    start_cpu_s, start_time = time.process_time(), time.monotonic()
    run_rank(0, world_size)
    cpu_s, elapsed_s = time.process_time() - start_cpu_s, time.monotonic() - start_time
    counters = psutil.net_io_counters(pernic=True)
    traffic_bytes = counters["eth0"].bytes_sent + counters["eth0"].bytes_recv + counters["lo"].bytes_sent
    return cpu_s, traffic_bytes, elapsed_s


def measure_rendezvous(world_size):
    """Run the leader on host 0 and all other ranks on host 1, and return the result of `measure_leader`."""
    process_count = math.ceil(world_size / RANKS_PER_PROCESS)
    all_forked_event = f"forked-{process_count - 1}"  # host 1's processes are forked last

    def job(context):
        prepare_process()
        if context.host == 1:
            context.set_event(f"forked-{context.local_rank}")
            while not (STATE_DIRECTORY / all_forked_event).exists():
                time.sleep(0.25)  # wait_for_event polls too often for this many processes
            ranks = range(1 + context.local_rank, world_size, process_count)
            with ThreadPoolExecutor(RANKS_PER_PROCESS) as pool:
                list(pool.map(lambda rank: run_rank(rank, world_size), ranks))
        elif context.local_rank == 0:
            context.wait_for_event(all_forked_event)
            return measure_leader(world_size)
        return None

    results = run_cluster(make_single_network_cluster(), job, ranks_per_host=process_count, timeout_s=TIMEOUT_S)
    return get_return_values(results)[0]


def benchmark_rendezvous():
    yield "ranks", "leader's CPU, with the store", "per rank", "store's traffic", "per rank", "whole rendezvous"
    for world_size in WORLD_SIZES:
        cpu_s, traffic_bytes, elapsed_s = get_column_medians(measure_rendezvous(world_size) for _ in range(RUN_COUNT))
        yield (
            f"{world_size:,}",
            f"{cpu_s:.2f} s",
            f"{cpu_s / world_size * 1000:.2f} ms",
            f"{traffic_bytes / 1e6:.1f} MB",
            f"{traffic_bytes / world_size / 1000:.1f} kB",
            f"{elapsed_s:.1f} s",
        )
