"""The time that netpick adds to a job's start-up. Each figure is a median.

The ranks import netpick themselves, as a script does, so nothing that this module imports may import it.
"""

import importlib
import os
import resource
import shlex
import subprocess
import sys
import time
from statistics import median

from benchmarks import get_column_maxima, get_column_medians
from tests.support import Cluster, NetworkSpec, get_return_values, run_cluster, training

RUN_COUNT = 5
LARGE_CLUSTER_RUN_COUNT = 3
IMPORT_RUN_COUNT = 11
LARGE_HOST_COUNTS = (8, 64, 128)
SLOW_NETWORK = NetworkSpec("eth0", "10.0.0.{n}/24", rate_mbit=100, nominal_speed_mbit=1000)
MEDIUM_NETWORK = NetworkSpec("eth2", "10.2.0.{n}/24", rate_mbit=300, nominal_speed_mbit=2500)
FAST_NETWORK = NetworkSpec("eth1", "10.1.0.{n}/24", rate_mbit=1000, nominal_speed_mbit=10000)
THREE_NETWORKS = [SLOW_NETWORK, MEDIUM_NETWORK, FAST_NETWORK]
PRINT_PEAK_MEMORY = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1], shell=True, check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)
ADD_500_VETHS = (
    "for i in $(seq 250); do echo link add veth$i up type veth peer name vethp$i; echo link set vethp$i up; done"
    " | ip -batch -"
)


def wait_for_all_ranks(rank):
    assert "netpick" not in sys.modules
    rank.barrier("started")


def time_import_and_configure(clock):
    """Return the readings of `clock` before `import netpick`, after it, and after configure()."""
    start_time = clock()
    netpick = importlib.import_module("netpick")
    import_end_time = clock()
    netpick.configure()
    assert os.environ["GLOO_SOCKET_IFNAME"] == FAST_NETWORK.interface
    return start_time, import_end_time, clock()


def time_manual_start(cluster, ranks_per_host):
    """Return the seconds until every rank has its process group, with the network set manually."""

    def job(rank):
        wait_for_all_ranks(rank)
        if rank.rank != 0:  # a rank that finds no store backs off for 0.5 s, which would bias this in netpick's favor
            time.sleep(0.1 + rank.world_size / 200)
        os.environ.update(GLOO_SOCKET_IFNAME=FAST_NETWORK.interface, MASTER_ADDR="10.1.0.1")
        return time.monotonic(), training.init_process_group()

    timestamps = get_return_values(run_cluster(cluster, job, ranks_per_host=ranks_per_host))
    start_time, ready_time = get_column_maxima(timestamps)
    return ready_time - start_time


def time_netpick_start(cluster, ranks_per_host):
    """Return the seconds for `import netpick`, for configure(), and until every rank has its process group."""

    def job(rank):
        wait_for_all_ranks(rank)
        return *time_import_and_configure(time.monotonic), training.init_process_group()

    timestamps = get_return_values(run_cluster(cluster, job, ranks_per_host=ranks_per_host))
    start_time, import_end_time, configure_end_time, ready_time = get_column_maxima(timestamps)
    return import_end_time - start_time, configure_end_time - import_end_time, ready_time - start_time


def benchmark_small_clusters():
    slow_networks = [NetworkSpec(f"n{index}", f"10.{index + 10}.0.{{n}}/24", 100 + 20 * index) for index in range(15)]
    disconnected_network = NetworkSpec("ib0", "10.3.0.{n}/24", is_disconnected=True)
    scenarios = [
        ("2 nodes, one network", Cluster(2, [FAST_NETWORK]), 1),
        ("2 nodes, three networks", Cluster(2, THREE_NETWORKS), 1),
        ("the same, and a disconnected network", Cluster(2, [*THREE_NETWORKS, disconnected_network]), 1),
        ("8 nodes, three networks", Cluster(8, THREE_NETWORKS), 1),
        ("2 nodes, 8 ranks each, three networks", Cluster(2, THREE_NETWORKS), 8),
        ("2 nodes, 16 networks", Cluster(2, [*slow_networks, FAST_NETWORK]), 1),
        ("2 nodes, three networks, 500 veths each", Cluster(2, THREE_NETWORKS, {"all": ADD_500_VETHS}), 1),
    ]
    yield "cluster", "ready, manual", "`import netpick`", "`configure()`", "ready, with netpick", "added"
    for title, cluster, ranks_per_host in scenarios:
        manual_s = median(time_manual_start(cluster, ranks_per_host) for _ in range(RUN_COUNT))
        runs = [time_netpick_start(cluster, ranks_per_host) for _ in range(RUN_COUNT)]
        import_s, configure_s, ready_s = get_column_medians(runs)
        durations_s = (manual_s, import_s, configure_s, ready_s, ready_s - manual_s)
        yield title, *(f"{duration_s * 1000:.0f} ms" for duration_s in durations_s)


def measure_cpu_time(host_count):
    """Return the CPU seconds for the import and configure(): the leader's with its store, then the others' median."""
    networks = [
        NetworkSpec("eth0", SLOW_NETWORK.address, rate_mbit=10),
        NetworkSpec("docker0", "172.17.0.1/16", is_disconnected=True),
        NetworkSpec(FAST_NETWORK.interface, FAST_NETWORK.address, rate_mbit=100),
    ]

    def job(rank):
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        wait_for_all_ranks(rank)
        start_time, import_end_time, configure_end_time = time_import_and_configure(time.process_time)
        return import_end_time - start_time, configure_end_time - import_end_time

    leader_times, *participant_times = get_return_values(run_cluster(Cluster(host_count, networks), job, timeout_s=300))
    return *leader_times, *get_column_medians(participant_times)


def format_cpu_time(import_s, configure_s):
    import_ms, configure_ms = round(import_s * 1000), round(configure_s * 1000)
    return f"{import_ms} + {configure_ms} = {import_ms + configure_ms} ms"


def benchmark_large_clusters():
    """Yield CPU times, because on shared cores the wall-clock time would be the sum of all hosts' work."""
    yield "hosts", "leader's CPU: import + `configure()`", "a participant's CPU: import + `configure()`"
    for host_count in LARGE_HOST_COUNTS:
        times_s = get_column_medians(measure_cpu_time(host_count) for _ in range(LARGE_CLUSTER_RUN_COUNT))
        yield host_count, format_cpu_time(*times_s[:2]), format_cpu_time(*times_s[2:])


def time_import(preloaded_modules):
    """Return the median seconds for `import netpick` in a new process that has imported `preloaded_modules`."""
    source = (
        f"import {', '.join(['time', *preloaded_modules])}; "
        "start_time = time.monotonic(); import netpick; print(time.monotonic() - start_time)"
    )
    command = [sys.executable, "-c", source]
    return median(float(subprocess.check_output(command, cwd="/")) for _ in range(IMPORT_RUN_COUNT))


def benchmark_import():
    yield "`import netpick`, in a new process", "time"
    yield "without torch", f"{time_import([]) * 1000:.0f} ms"
    yield "after torch", f"{time_import(['torch']) * 1000:.0f} ms"


def time_command(command):
    """Return the median seconds that the slower of two nodes with three networks needs for the shell `command`."""

    def job(rank):
        rank.barrier("started")
        start_time = time.monotonic()
        process = rank.run_shell(command, cwd="/")
        assert process.returncode == 0, process.stderr
        return time.monotonic() - start_time

    cluster = Cluster(2, THREE_NETWORKS)
    return median(max(get_return_values(run_cluster(cluster, job, set_rank_variables=False))) for _ in range(RUN_COUNT))


def benchmark_torchrun_overhead():
    yield "torchrun of `true`, 2 nodes, three networks", "without netpick", "with `netpick run`", "added"
    for title, flags in (
        ("with `--master-addr`", "--node-rank {i} --master-addr node0"),
        ("with `--rdzv-backend c10d`", "--rdzv-backend c10d --rdzv-endpoint node0"),
    ):
        command = f"torchrun --nnodes 2 {flags} --no-python true"
        baseline_s = time_command(command)
        netpick_s = time_command(f"netpick run -- {command}")
        yield title, f"{baseline_s:.2f} s", f"{netpick_s:.2f} s", f"{netpick_s - baseline_s:.2f} s"


def measure_peak_memory(command):
    """Return the peak resident bytes of the largest process of the shell `command`, on node 0 of two."""

    def job(rank):
        # Linux carries a process's peak across exec, so the command must not be a direct child of this large one.
        process = rank.run_shell(shlex.join([sys.executable, "-S", "-c", PRINT_PEAK_MEMORY, command]), cwd="/")
        assert process.returncode == 0, process.stderr
        return int(process.stdout.split()[-1]) * 1024

    return get_return_values(run_cluster(Cluster(2, THREE_NETWORKS), job, set_rank_variables=False))[0]


def benchmark_commands():
    job_flags, import_command = " --master node0 --nnodes 2", "python -c 'import torch'"
    commands = (
        import_command,
        "netpick --help",
        f"netpick env{job_flags}",
        f"netpick run{job_flags} -- true",
        f"netpick doctor{job_flags}",
        f"netpick bench{job_flags}",
    )
    durations_s = {}
    yield "whole process, 2 nodes, three networks", "time", "relative to `import torch`", "node 0's peak memory"
    for command in commands:
        duration_s = durations_s[command] = time_command(command)
        yield (
            f"`{command.replace(job_flags, '')}`",
            f"{duration_s:.2f} s",
            f"{duration_s / durations_s[import_command]:.2f}",
            f"{measure_peak_memory(command) / 1e6:.0f} MB",
        )
