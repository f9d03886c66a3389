"""The real NCCL's ring throughput: with its defaults, with the best interface set manually, and with netpick.

NCCL's real network code runs on a stub GPU, without GPU kernels. To run a subset:
python -m benchmarks.nccl --nodes 2 --links fifth tenth --runs 1
"""

import argparse
import os
import sys
import time
from statistics import median
from typing import NamedTuple

import netpick
from benchmarks import print_table
from tests.support import Cluster, NetworkSpec, get_return_values, links, run_cluster
from tests.support.nccl import communicator, library
from tests.support.nccl.job import Peers, fake_installed_release, list_thread_ids
from tests.support.nccl.ring import MAX_MESSAGE_BYTES, Ring


class Workload(NamedTuple):
    message_bytes: int
    pass_s: float  # the target duration of one pass
    pass_count: int  # the fastest pass counts


# A pass must be long relative to the time that the ring takes to fill and drain.
LARGE_MESSAGES = Workload(MAX_MESSAGE_BYTES, pass_s=2.0, pass_count=1)
# Small messages are CPU-bound, so their throughput is noisy and needs several passes.
SMALL_MESSAGES = Workload(4096, pass_s=0.06, pass_count=5)

# The fastest interface's rate for each node count. It decreases, so that the links are the limit and not the CPU.
MAX_MBIT_BY_NODE_COUNT = {2: 1000, 4: 500, 8: 250}
SPIN_SLEEP_US = 20  # replaces NCCL's busy-waiting, because its threads do not have a core each here
TIMEOUT_S = 60
BEST_INTERFACE = "eth0"
MODES = ("default", "manual", "netpick")
FLOW_LIMIT_DIVISORS = {"fifth": 5, "tenth": 10}
LINK_TITLES = {
    "fifth": "10G, each flow limited to 20%",
    "tenth": "10G, each flow limited to 10%",
    "plain": "10G and 1G",
    "unshaped": "10G, unshaped",
    "rails": "two rails of 10G",
    "2.5G": "2.5G and 1G",
    "25G": "10G, and 25G with lower throughput",
}


class Measurement(NamedTuple):
    large_message_mbit: float
    small_message_mbit: float
    thread_count: int  # started by NCCL's transport
    reported_gain: float | None  # Choice.stream_gain


def make_cluster(link, node_count):
    """Return the cluster for `link`, a key of LINK_TITLES."""
    max_mbit = MAX_MBIT_BY_NODE_COUNT[node_count]
    if link in FLOW_LIMIT_DIVISORS:
        script = links.build_flow_limit_script(BEST_INTERFACE, max_mbit // FLOW_LIMIT_DIVISORS[link], max_mbit)
        network = NetworkSpec(BEST_INTERFACE, links.ADDRESS_TEMPLATE, nominal_speed_mbit=10000)
        return Cluster(node_count, [network], {"all": script})
    nominal_and_shaped_mbit = {
        "plain": [(10000, max_mbit), (1000, max_mbit // 10)],
        "unshaped": [(10000, None)],
        "rails": [(10000, max_mbit // 2), (10000, max_mbit // 2)],
        "2.5G": [(2500, max_mbit // 2), (1000, max_mbit // 5)],
        "25G": [(10000, max_mbit * 7 // 10), (25000, max_mbit // 2)],
    }[link]
    networks = [
        NetworkSpec(f"eth{index}", f"10.{index}.0.{{n}}/24", rate_mbit, nominal_speed_mbit=nominal_mbit)
        for index, (nominal_mbit, rate_mbit) in enumerate(nominal_and_shaped_mbit)
    ]
    return Cluster(node_count, networks)


def measure_ring_mbit(peers, ring, workload):
    """Return each rank's send throughput for `workload`. Untimed passes warm up and calibrate the size of a pass."""

    def run_pass(total_bytes):
        peers.gather()
        start_time = time.monotonic()
        sent_bytes = ring.transfer_bytes(total_bytes, workload.message_bytes)
        return sent_bytes, max(peers.gather(time.monotonic() - start_time))

    sent_bytes, elapsed_s = run_pass(workload.message_bytes)
    while elapsed_s < workload.pass_s / 5:
        sent_bytes, elapsed_s = run_pass(sent_bytes * 3)
    pass_bytes = sent_bytes * workload.pass_s / elapsed_s
    passes = [run_pass(pass_bytes) for _ in range(workload.pass_count)]
    return max(sent_bytes * 8 / elapsed_s / 1e6 for sent_bytes, elapsed_s in passes)


def measure_job(cluster, mode, release, env):
    """Run one job on `cluster` with NCCL `release`, configured according to `mode`. Return rank 0's Measurement."""

    def job(rank):
        fake_installed_release(release)
        reported_gain = netpick.configure(backend="nccl").stream_gain if mode == "netpick" else None
        if mode == "manual":
            os.environ["NCCL_SOCKET_IFNAME"] = f"={BEST_INTERFACE}"
        nccl = library.load_library(release)
        peers = Peers(TIMEOUT_S)
        ring = Ring(nccl, peers, communicator.get_channel_devices(nccl, peers), TIMEOUT_S)
        nccl.set_spin_sleep(SPIN_SLEEP_US)
        threads_before = list_thread_ids()
        large_message_mbit = measure_ring_mbit(peers, ring, LARGE_MESSAGES)
        small_message_mbit = measure_ring_mbit(peers, ring, SMALL_MESSAGES)
        thread_count = len(list_thread_ids() - threads_before)
        peers.leave()
        return Measurement(large_message_mbit, small_message_mbit, thread_count, reported_gain)

    return get_return_values(run_cluster(cluster, job, env=env, timeout_s=120))[0]


def format_throughputs(default_mbit, manual_mbit, netpick_mbit):
    speedup = netpick_mbit / max(default_mbit, manual_mbit)
    return f"{default_mbit:.0f}, {manual_mbit:.0f}, {netpick_mbit:.0f} ({speedup:.2f})"


def measure_row(link, node_count, run_count, release, env):
    """Return the table row for `link` and `node_count`, from `run_count` runs in each mode."""
    cluster = make_cluster(link, node_count)
    runs_by_mode = {mode: [] for mode in MODES}
    for _ in range(run_count):  # interleaved, so that a drift in the machine's speed affects all modes
        for mode in MODES:
            runs_by_mode[mode].append(measure_job(cluster, mode, release, env))
    large_mbit = [median(run.large_message_mbit for run in runs_by_mode[mode]) for mode in MODES]
    small_mbit = [median(run.small_message_mbit for run in runs_by_mode[mode]) for mode in MODES]
    _, manual_mbit, netpick_mbit = large_mbit
    thread_counts = sorted({run.thread_count for run in runs_by_mode["netpick"]})
    reported_gains = [run.reported_gain for run in runs_by_mode["netpick"] if run.reported_gain]
    return (
        LINK_TITLES[link],
        node_count,
        format_throughputs(*large_mbit),
        format_throughputs(*small_mbit),
        f"{netpick_mbit / MAX_MBIT_BY_NODE_COUNT[node_count]:.1%}" if link in FLOW_LIMIT_DIVISORS else "",
        " or ".join(map(str, thread_counts)),
        f"{median(reported_gains):.1f}, {netpick_mbit / manual_mbit:.1f}" if reported_gains else "",
    )


def benchmark_nccl_ring(
    link_names=tuple(LINK_TITLES), node_counts=tuple(MAX_MBIT_BY_NODE_COUNT), run_count=3, release="newest", env=None
):
    """Yield median throughputs. In parentheses is netpick's speedup over the faster of the other two modes.

    Packet headers take 4.4% of a link, which bounds its utilization.
    """
    if skip_reason := library.get_skip_reason([release]):
        sys.exit(f"NCCL cannot run on this machine: {skip_reason}")
    library.load_library(release)
    unit = f"Mbit/s: {', '.join(MODES)}"
    yield (
        f"NCCL {library.get_version(release)}",
        "nodes",
        f"1 MiB messages, {unit}",
        f"4 KiB, {unit}",
        "link utilization",
        "threads",
        "gain: reported, measured",
    )
    for link in link_names:
        for node_count in node_counts:
            yield measure_row(link, node_count, run_count, release, env)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.nccl", description=__doc__.splitlines()[0])
    parser.add_argument("--links", nargs="+", choices=LINK_TITLES, default=list(LINK_TITLES))
    parser.add_argument(
        "--nodes", nargs="+", type=int, choices=MAX_MBIT_BY_NODE_COUNT, default=list(MAX_MBIT_BY_NODE_COUNT)
    )
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--release", choices=library.RELEASES, default="newest")
    parser.add_argument("--env", nargs="+", default=[], metavar="NAME=VALUE", help="variables for every job")
    args = parser.parse_args()
    env = dict(assignment.split("=", 1) for assignment in args.env)
    print_table(benchmark_nccl_ring(args.links, args.nodes, args.runs, args.release, env))


if __name__ == "__main__":
    main()
