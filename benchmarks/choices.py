"""How often netpick selects the faster network under CPU load, packet loss and delay."""

import contextlib
import subprocess
import time
from collections import Counter
from statistics import median
from typing import NamedTuple

import netpick
from benchmarks import build_congestion_control_script
from tests.support import Cluster, NetworkSpec, build_nft_command, get_return_values, run_cluster

# Segmentation offloads are disabled, so that the rule drops single frames and not whole GSO packets.
PACKET_LOSS_SCRIPT = f"""{build_nft_command("numgen random mod 200 == 0 drop")}
for interface in eth0 eth1; do ethtool -K $interface tso off gso off; done
"""


class Scenario(NamedTuple):
    rates_mbit: tuple  # of eth0 and eth1
    condition: str
    run_count: int
    busy_loop_count: int = 0
    setup_script: str = ""
    delay_ms: int = 0


def build_lossy_script(congestion_control):
    return PACKET_LOSS_SCRIPT + build_congestion_control_script(congestion_control, network_count=2)


SCENARIOS = (
    Scenario((400, 1000), "two busy loops", run_count=100, busy_loop_count=2),
    Scenario((500, 500), "two busy loops", run_count=100, busy_loop_count=2),
    Scenario((400, 1000), "0.5% loss, cubic", run_count=30, setup_script=build_lossy_script("cubic")),
    Scenario((400, 1000), "0.5% loss, bbr", run_count=30, setup_script=build_lossy_script("bbr")),
    Scenario((100, 250), "20 ms round trip", run_count=10, delay_ms=20),
)


def make_cluster(scenario):
    networks = [
        NetworkSpec(f"eth{index}", f"10.{index}.0.{{n}}/24", rate_mbit, delay_ms=scenario.delay_ms)
        for index, rate_mbit in enumerate(scenario.rates_mbit)
    ]
    return Cluster(2, networks, {"all": scenario.setup_script})


@contextlib.contextmanager
def run_busy_loops(count):
    """Load the CPU with `count` processes for the duration of the block."""
    processes = [subprocess.Popen(["timeout", "900", "sh", "-c", "while :; do :; done"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.terminate()
            process.wait()


def time_configure(rank):
    """Return the interface that configure() selected, and its duration in seconds."""
    rank.barrier("started")
    start_time = time.monotonic()
    return netpick.configure().variables["GLOO_SOCKET_IFNAME"], time.monotonic() - start_time


def benchmark_selection_accuracy():
    yield "networks, Mbit/s", "condition", "choices", "median", "maximum"
    for scenario in SCENARIOS:
        cluster = make_cluster(scenario)
        with run_busy_loops(scenario.busy_loop_count):
            runs = [get_return_values(run_cluster(cluster, time_configure))[0] for _ in range(scenario.run_count)]
        interfaces, durations_s = zip(*runs, strict=True)
        counts = [f"{interface}: {count} of {len(runs)}" for interface, count in Counter(interfaces).most_common()]
        yield (
            "eth0 {}, eth1 {}".format(*scenario.rates_mbit),
            scenario.condition,
            ", ".join(counts),
            f"{median(durations_s):.2f} s",
            f"{max(durations_s):.2f} s",
        )
