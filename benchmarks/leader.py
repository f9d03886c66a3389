"""The leader's time and memory for probe scheduling and the decision, with thousands of simulated nodes."""

import resource
import subprocess
import sys
import time

from netpick.job.probe_loop import run_probe_loop
from netpick.model import ProbeResults
from netpick.probe.coordinator import ProbeCoordinator
from netpick.rendezvous.messages import encode_payload
from netpick.selection.decider import Decider
from tests.support.simulated import NetworkSpec, SimulatedSession, make_nodes

NODE_COUNT = 4096
SCENARIOS = {
    "three networks": [NetworkSpec("eth0", 1), NetworkSpec("eth1", 10), NetworkSpec("eth2", 25)],
    "one unreachable node on the fastest": [
        NetworkSpec("eth0", 1),
        NetworkSpec("eth1", 10),
        NetworkSpec("eth2", 25, syn_dropping_nodes=(77,)),
    ],
    "two equal rails": [NetworkSpec("eth0", 1), NetworkSpec("eth1", 25), NetworkSpec("eth2", 25)],
}


def measure_leader(network_specs):
    """Run the probe loop and the decision for `network_specs` in this process, and return the table's cells."""
    initial_results = ProbeResults(make_nodes(NODE_COUNT, network_specs), backend="nccl")
    session = SimulatedSession(NODE_COUNT, network_specs)
    start_time = time.monotonic()
    decider = Decider(initial_results)
    results = run_probe_loop(ProbeCoordinator(session, initial_results, lambda: session.now), decider)
    decision = decider.make_decision(results)
    leader_s = time.monotonic() - start_time - session.simulation_s
    max_value_bytes = max(session.max_request_bytes, len(encode_payload(decision.node_configs[0])))
    peak_memory_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    return f"{leader_s:.2f} s", f"{peak_memory_mb} MB", f"{max_value_bytes / 1024:.0f} KiB", str(session.request_count)


def benchmark_leader():
    yield f"{NODE_COUNT:,} simulated nodes", "scheduling and decision", "peak memory", "largest store value", "requests"
    for title in SCENARIOS:
        # Forked by a shell, because a child's peak RSS starts at its parent's, and this process has imported torch.
        command = ["sh", "-c", '"$0" -m benchmarks.leader "$1"; exit', sys.executable, title]
        yield title, *subprocess.check_output(command, text=True).splitlines()


if __name__ == "__main__":
    print(*measure_leader(SCENARIOS[sys.argv[1]]), sep="\n")
