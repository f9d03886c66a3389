"""How much the host order that `doctor` and `bench` print speeds up a real all-reduce, and what the search costs."""

import os
import time
from statistics import median
from unittest import mock

import torch.distributed as dist

from netpick.commands.doctor import collective, ring
from netpick.model import codec
from netpick.model.doctor_report import CheckResults, DoctorReport
from tests.support import get_return_values, run_cluster, training
from tests.support.helpers import make_cli_job
from tests.support.links import make_single_network_cluster
from tests.support.racks import build_racked_cluster, count_rack_crossings, interleave_racks

PORT_MBIT = 200
HOST_AND_RACK_COUNTS = ((8, 2), (8, 4), (16, 2), (16, 4))
RUN_COUNT = 3
SINGLE_SWITCH_RUN_COUNT = 50
PASS_COUNT = 4  # 16 ranks share two cores, so one pass can be a third slower than another with the same order


def run_doctor(rank):
    """Run `netpick doctor`. Return its DoctorReport, and on node 0 the seconds that it spent measuring the ring."""
    measure_ring = ring.measure_ring
    durations_s = []

    def measure_ring_with_timer(*args, **kwargs):
        start_time = time.monotonic()
        measured_ring = measure_ring(*args, **kwargs)
        durations_s.append(time.monotonic() - start_time)
        return measured_ring

    with (
        mock.patch.object(ring, "measure_ring", measure_ring_with_timer),
        # doctor's own all-reduce is irrelevant here, and would import torch again on each host.
        mock.patch.object(collective, "check_all_reduce", return_value=CheckResults()),
    ):
        report = codec.decode(DoctorReport, make_cli_job("doctor", "--json")(rank).out)
    return report, sum(durations_s)


def measure_all_reduce_mbit(rank, host_order, master_port, pass_count=PASS_COUNT):
    """Return the best throughput of `pass_count` all-reduces, with the ranks that `--hosts` in `host_order` gives."""
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    init_method = f"tcp://10.0.0.1:{master_port}"
    dist.init_process_group("gloo", init_method, rank=host_order.index(rank.host), world_size=rank.world_size)
    try:
        return max(training.measure_all_reduce(bucket_bytes=1 << 20)["mbit"] for _ in range(pass_count))
    finally:
        dist.destroy_process_group()


def compare_orders(rack_by_host):
    """Return the Mbit/s of the original and of the optimal host order, and a list of results for the printed order.

    The list has (Mbit/s, links between racks, seconds for the search) for each run of doctor.
    """
    original_order = tuple(range(len(rack_by_host)))
    optimal_order = tuple(sorted(original_order, key=rack_by_host.__getitem__))

    def job(rank):
        printed_order_runs = []
        for run_index in range(RUN_COUNT):
            rank.barrier(f"run{run_index}")
            report, search_s = run_doctor(rank)
            printed_order = ring.find_better_order(report.ring) or original_order
            mbit = measure_all_reduce_mbit(rank, printed_order, 29600 + run_index)
            printed_order_runs.append((mbit, count_rack_crossings(rack_by_host, printed_order), search_s))
        original_mbit = measure_all_reduce_mbit(rank, original_order, 29700, pass_count=1)
        return original_mbit, measure_all_reduce_mbit(rank, optimal_order, 29701), printed_order_runs

    cluster = build_racked_cluster(rack_by_host, PORT_MBIT, PORT_MBIT)
    return get_return_values(run_cluster(cluster, job, set_rank_variables=False, timeout_s=300))[0]


def benchmark_ring_order():
    yield (
        "hosts",
        "racks",
        "interleaved, Mbit/s",
        "optimal order",
        f"printed order, worst of {RUN_COUNT}",
        "its links between racks",
        "longest search",
    )
    for host_count, rack_count in HOST_AND_RACK_COUNTS:
        original_mbit, optimal_mbit, printed_order_runs = compare_orders(interleave_racks(host_count, rack_count))
        printed_mbit, crossing_counts, searches_s = zip(*printed_order_runs, strict=True)
        yield (
            host_count,
            rack_count,
            f"{original_mbit:.0f}",
            f"{optimal_mbit:.0f}",
            f"{min(printed_mbit):.0f} ({min(printed_mbit) / optimal_mbit:.0%})",
            max(crossing_counts),
            f"{max(searches_s):.1f} s",
        )


def benchmark_false_positives():
    """Run doctor repeatedly on one switch, where it should find nothing and stop after one round."""

    def job(rank):
        runs = []
        for run_index in range(SINGLE_SWITCH_RUN_COUNT):
            rank.barrier(f"run{run_index}")
            runs.append(run_doctor(rank))
        return runs

    cluster = make_single_network_cluster(8, PORT_MBIT)
    runs = get_return_values(run_cluster(cluster, job, set_rank_variables=False, timeout_s=600))[0]
    reports, searches_s = zip(*runs, strict=True)
    false_positive_count = sum(bool(report.findings) for report in reports)
    single_round_count = sum(len(report.ring.rounds) == 1 for report in reports if report.ring)
    yield "8 hosts on one switch", "runs with a finding", "runs with one round", "median time for the ring"
    yield f"{len(runs)} runs", false_positive_count, single_round_count, f"{median(searches_s):.2f} s"
