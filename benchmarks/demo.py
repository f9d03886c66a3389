"""`make demo`: real NCCL and Gloo jobs on two emulated hosts, without netpick and then with it.

Each interface reports a realistic nominal speed, by which NCCL assigns its channels. It is shaped to a tenth of that
speed, which two cores can saturate.
"""

import sys
from typing import NamedTuple

import netpick
from tests.support import Cluster, NetworkSpec, get_skip_reason, links, run_cluster, training
from tests.support.nccl import library
from tests.support.nccl.job import fake_installed_release, run_ring_transfer

NCCL_RELEASE = "newest"
MIB = 1 << 20


class Scenario(NamedTuple):
    backend: str
    description: str
    cluster: Cluster


def make_two_network_cluster(eno1_nominal_mbit):
    """Return two hosts whose eno1 is shaped to 100 Mbit/s, and whose 10G interface ens2 to 1000 Mbit/s."""
    networks = [
        NetworkSpec("eno1", "10.0.0.{n}/24", rate_mbit=100, nominal_speed_mbit=eno1_nominal_mbit),
        NetworkSpec("ens2", "10.1.0.{n}/24", rate_mbit=1000, nominal_speed_mbit=10000),
    ]
    return Cluster(2, networks)


SCENARIOS = [
    Scenario(
        "nccl",
        "a cloud's 10G interface limits each connection to 20% of its speed",
        Cluster(
            2,
            [NetworkSpec("ens2", links.ADDRESS_TEMPLATE, nominal_speed_mbit=10000)],
            {"all": links.build_flow_limit_script("ens2", flow_mbit=200, port_mbit=1000)},
        ),
    ),
    Scenario(
        "nccl",
        "eno1 and ens2 both report 10G, but eno1's switch has a 1G uplink",
        make_two_network_cluster(eno1_nominal_mbit=10000),
    ),
    Scenario(
        "gloo",
        "the hostnames resolve to the 1G management interface eno1, and ens2 is 10G",
        make_two_network_cluster(eno1_nominal_mbit=1000),
    ),
]


def run_scenario(scenario, with_netpick):
    """Run the job of `scenario`, print netpick's output and the job's throughput, and return that in Mbit/s."""

    def job(rank):
        if scenario.backend == "nccl":
            fake_installed_release(NCCL_RELEASE)
        if with_netpick:
            netpick.configure(backend=scenario.backend)
        if scenario.backend == "nccl":
            return run_ring_transfer(NCCL_RELEASE, total_bytes=32 * MIB, message_bytes=MIB)
        return training.run_training(bucket_bytes=2 * MIB)

    result = run_cluster(scenario.cluster, job)[0]
    report = result.value
    if report is None:
        sys.exit(result.log)
    for line in result.log.splitlines():
        if line.startswith("netpick"):
            print(f"    {line}")
    title = "with netpick.configure():" if with_netpick else "without netpick:"
    print(f"  {title:<26}{report['mbit']:4.0f} Mbit/s, over {' and '.join(report['carried'])}")
    return report["mbit"]


def main():
    if skip_reason := get_skip_reason():
        sys.exit(f"This machine cannot build the demo's cluster: {skip_reason}")
    print("Two emulated hosts. Each link is scaled down to a tenth of its speed.")
    if nccl_skip_reason := library.get_skip_reason([NCCL_RELEASE]):
        print(f"NCCL is skipped: {nccl_skip_reason}.")
    else:
        print(
            f"NCCL {library.get_version(NCCL_RELEASE)} runs its real network code on a stub GPU, without GPU kernels."
        )
    for scenario in SCENARIOS:
        if scenario.backend == "nccl" and nccl_skip_reason:
            continue
        print(f"\n{'NCCL' if scenario.backend == 'nccl' else 'Gloo'}, where {scenario.description}:")
        baseline_mbit = run_scenario(scenario, with_netpick=False)
        netpick_mbit = run_scenario(scenario, with_netpick=True)
        print(f"  That is {netpick_mbit / baseline_mbit:.1f} times as fast.")


if __name__ == "__main__":
    main()
