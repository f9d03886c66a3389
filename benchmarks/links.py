"""`netpick bench` compared with iperf3, on the same link in the same run."""

import json
import sys
import time
from statistics import median

import netpick
from benchmarks import build_congestion_control_script, get_column_medians
from tests.support import Cluster, NetworkSpec, get_return_values, run_cluster
from tests.support.links import ADDRESS_TEMPLATE, make_single_network_cluster

RUN_COUNT = 5
RATES_AND_DELAYS = ((100, 0), (300, 0), (1000, 0), (2500, 0), (100, 20), (300, 20))  # Mbit/s and ms
HOST_COUNTS = (8, 64)
PRINT_STATUS_SOURCE = (
    "import sys; from netpick.cli import main; main(sys.argv[1:]); print(open('/proc/self/status').read())"
)


def measure_with_both_tools(cluster, **bench_options):
    """Return the throughput from host 0 to host 1 in Mbit/s, as measured by netpick and by iperf3."""

    def job(rank):
        result = netpick.bench(**bench_options)
        if rank.host == 1:
            rank.run_shell("iperf3 --server --one-off", timeout=30)
            return None
        time.sleep(0.3)  # iperf3's server signals nothing when it listens, and a test connection would use up its run
        report = json.loads(rank.run_shell("iperf3 --client 10.0.0.2 -t 3 -O 1 --json").stdout)
        return result.links[0].gbit_per_s * 1000, report["end"]["sum_received"]["bits_per_second"] / 1e6

    return get_return_values(run_cluster(cluster, job))[0]


def benchmark_accuracy():
    yield "link, Mbit/s", "congestion control", "netpick", "iperf3 -t 3 -O 1", "difference"
    for rate_mbit, delay_ms in RATES_AND_DELAYS:
        title = f"{rate_mbit}, {delay_ms} ms round trip" if delay_ms else str(rate_mbit)
        network = NetworkSpec("eth0", ADDRESS_TEMPLATE, rate_mbit, delay_ms=delay_ms)
        for algorithm in ("bbr", "cubic"):
            cluster = Cluster(2, [network], {"all": build_congestion_control_script(algorithm, network_count=1)})
            netpick_mbit, iperf_mbit = measure_with_both_tools(cluster)
            yield title, algorithm, f"{netpick_mbit:.1f}", f"{iperf_mbit:.1f}", f"{netpick_mbit / iperf_mbit - 1:+.1%}"


def measure_peak_memory_mb():
    """Return the largest peak RSS among the nodes of an 8-node `netpick bench`."""
    command = f'{sys.executable} -c "{PRINT_STATUS_SOURCE}" bench --master node0 --nnodes 8 | grep VmHWM'

    def job(rank):
        return int(rank.run_shell(command).stdout.split()[1])

    peaks_kb = get_return_values(run_cluster(make_single_network_cluster(8), job, set_rank_variables=False))
    return max(peaks_kb) >> 10


def benchmark_speed():
    yield "measurement", "netpick", "iperf3, one stream"
    for stream_count in (1, 2):
        runs = [measure_with_both_tools(make_single_network_cluster(), streams=stream_count) for _ in range(RUN_COUNT)]
        cells = [f"{mbit / 1000:.1f} Gbit/s" for mbit in get_column_medians(runs)]
        yield f"unshaped link, {stream_count} stream(s)", *cells
    for host_count in HOST_COUNTS:
        cluster = make_single_network_cluster(host_count, rate_mbit=1000)
        results = [
            get_return_values(run_cluster(cluster, lambda rank: netpick.bench(), timeout_s=200))[0]
            for _ in range(RUN_COUNT)
        ]
        throughputs_mbit = [link.gbit_per_s * 1000 for result in results for link in result.links]
        duration_s = median(result.seconds for result in results)
        title = f"{host_count} nodes at 1000 Mbit/s, {len(results[0].links)} links"
        yield title, f"{duration_s:.1f} s; {min(throughputs_mbit):.0f} to {max(throughputs_mbit):.0f} Mbit/s", ""
    yield "peak memory of a node", f"{measure_peak_memory_mb()} MB", ""
