"""`doctor --passive`: its duration, its cost to the job that it observes, and the size of a node's reply."""

import contextlib
import multiprocessing
import resource
import socket
import subprocess
import sys
import time
from statistics import median
from unittest import mock

from benchmarks import get_column_medians
from netpick.commands.doctor import runner
from netpick.commands.doctor.running_job import observer
from netpick.commands.doctor.running_job.connections import ConnectionFilter
from netpick.model import codec
from tests.support import Cluster, NetworkSpec, run_cluster
from tests.support.helpers import make_cli_job
from tests.support.nccl import library
from tests.support.reports import run_on_each_host
from tests.support.running_job import GLOO, start_job

HOST_COUNT = 8
PORT_MBIT = 100
RUN_COUNT = 5
COST_HOST_COUNT = 4
COST_STEP_BYTES = 512 << 10
CONNECTION_COUNTS = (100, 1000, 10000)
PEER_ADDRESS_COUNT = 200
SERVER_PORT = 40000


def make_cluster(host_count):
    return Cluster(host_count, [NetworkSpec("eth0", "10.0.0.{n}/24"), NetworkSpec("eth1", "10.1.0.{n}/24", PORT_MBIT)])


def list_backends():
    """Return the label and the `start_job` backend of Gloo, and of NCCL if its library is installed."""
    release = library.RELEASES[0]
    return [("Gloo", GLOO), *([] if library.get_skip_reason([release]) else [("NCCL", release)])]


def time_passive_doctor(rank):
    """Run `doctor --passive`. On node 0, return the seconds from the last node's arrival to the printed report."""
    start_probing, start_times = runner.start_probing, []

    def start_probing_with_timer(*arguments):
        start_times.append(time.monotonic())
        return start_probing(*arguments)

    with mock.patch.object(runner, "start_probing", start_probing_with_timer):
        output = make_cli_job("doctor", "--passive")(rank)
    assert output.code == 0 and "is moving data" in output.out, output
    return time.monotonic() - start_times[0] if start_times else None


def benchmark_duration():
    """Each run has a new cluster, so that it includes the import of pyroute2, as a real command does."""
    yield f"job on {HOST_COUNT} hosts", f"seconds after the join, median of {RUN_COUNT}", "maximum"
    for label, backend in list_backends():

        def job(rank, backend=backend):
            with start_job(rank, backend, "eth1"):
                return time_passive_doctor(rank)

        durations_s = [run_on_each_host(run_cluster, make_cluster(HOST_COUNT), job)[0] for _ in range(RUN_COUNT)]
        yield label, f"{median(durations_s):.2f}", f"{max(durations_s):.2f}"


def measure_step_rate(running_job, action):
    """Return the steps per second of `running_job` while `action` runs. Both ends are aligned with a step."""
    running_job.wait_for_steps(1)
    start_count, start_time = running_job.step_count, time.monotonic()
    action()
    running_job.wait_for_steps(1)
    return (running_job.step_count - start_count) / (time.monotonic() - start_time)


def benchmark_job_cost():
    """Alternate between the whole command, with Python's start-up, and a pause."""
    yield f"job on {COST_HOST_COUNT} hosts", "steps/s alone", "during doctor --passive", "cost"
    command = [sys.executable, "-m", "netpick", "doctor", "--passive", "--master=node0", f"--nnodes={COST_HOST_COUNT}"]
    for label, backend in list_backends():

        def job(rank, backend=backend):
            rates = []
            with start_job(rank, backend, "eth1", COST_STEP_BYTES) as running_job:
                for run_index in range(RUN_COUNT):
                    rank.barrier(f"alone{run_index}")
                    alone = measure_step_rate(running_job, lambda: time.sleep(3))
                    rank.barrier(f"observed{run_index}")
                    observed = measure_step_rate(
                        running_job, lambda: subprocess.run(command, check=True, capture_output=True)
                    )
                    rates.append((alone, observed))
            return get_column_medians(rates)

        alone, observed = run_on_each_host(run_cluster, make_cluster(COST_HOST_COUNT), job, timeout_s=200)[0]
        yield label, f"{alone:.2f}", f"{observed:.2f}", f"{1 - observed / alone:.1%}"


def hold_connections(rank, connection_count, peer_addresses):
    """Keep `connection_count` connections open from host 0 to `peer_addresses` on host 1, until the event "done"."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    with contextlib.ExitStack() as stack:
        if rank.host == 1:
            server = stack.enter_context(socket.create_server(("", SERVER_PORT), backlog=4096))
            rank.set_event("listening")
        rank.wait_for_event("listening")
        for index in range(connection_count):
            address = (peer_addresses[index % len(peer_addresses)], SERVER_PORT)
            stack.enter_context(server.accept()[0] if rank.host == 1 else socket.create_connection(address))
        rank.barrier("connected")
        rank.wait_for_event("done")


def benchmark_message_size():
    """Observe real connections to many addresses, each of which stands for one node."""
    yield f"connections, to {PEER_ADDRESS_COUNT} nodes", "reply, bytes", "seconds", "CPU seconds"
    peer_addresses = [f"10.0.0.{index + 2}" for index in range(PEER_ADDRESS_COUNT)]
    cluster = Cluster(2, [NetworkSpec("eth0", ["10.0.0.1/24", " ".join(f"{each}/24" for each in peer_addresses)])])
    names_by_address = {address: f"node{index + 1}" for index, address in enumerate(peer_addresses)}
    for connection_count in CONNECTION_COUNTS:

        def job(rank, connection_count=connection_count):
            arguments = (rank, connection_count, peer_addresses)
            holder = multiprocessing.get_context("fork").Process(target=hold_connections, args=arguments)
            holder.start()
            if rank.host == 1:
                return holder.join()
            rank.wait_for_event("connected-0")
            start_time, start_cpu_s = time.monotonic(), time.process_time()
            reply = observer.observe_connections(ConnectionFilter(names_by_address, (32768, 60999)))
            elapsed_s, cpu_s = time.monotonic() - start_time, time.process_time() - start_cpu_s
            rank.set_event("done")
            assert reply.connection_count == connection_count, reply
            return connection_count, len(codec.encode(reply)), f"{elapsed_s:.2f}", f"{cpu_s:.2f}"

        yield run_on_each_host(run_cluster, cluster, job)[0]
