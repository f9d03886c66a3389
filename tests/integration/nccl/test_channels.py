"""Compares netpick's prediction of NCCL's channels with the real library, on random combinations of nominal speeds."""

import multiprocessing
import os
import random

import pytest

from netpick.backends import channels
from netpick.host import fabric, interfaces
from netpick.model import Endpoint, Node
from tests.support import Cluster, NetworkSpec
from tests.support.cpu_sockets import build_topology_xml
from tests.support.helpers import get_return_values
from tests.support.nccl import job as nccl
from tests.support.nccl import library
from tests.support.topology import STATE_DIRECTORY

COMBINATION_COUNT = int(os.environ.get("NCCL_TEST_MIXES", "8"))
SPEEDS_MBIT = [-1, 100, 1000, 1000, 2500, 5000, 10000, 10000, 20000, 25000, 25000, 40000, 50000, 56000, 100000, 100000]
NETWORKS = [
    NetworkSpec(f"p{index:02}", f"10.{index}.0.{{n}}/24", nominal_speed_mbit=speed)
    for index, speed in enumerate(SPEEDS_MBIT)
]
HOPPER, AMPERE = 90, 80  # compute capabilities


def query_channel_interfaces(nccl_release, capability, interface_names, master_port):
    """Return the interface of each channel that the real NCCL creates on `interface_names`."""
    os.environ.update(NCCL_SOCKET_IFNAME="=" + ",".join(interface_names), MASTER_PORT=str(master_port))
    library.load_library(nccl_release).set_gpus(library.Gpus(compute_capability=capability))
    return nccl.get_channel_interfaces(nccl_release)


@pytest.mark.parametrize("capability", [HOPPER, AMPERE], ids=["Hopper", "Ampere"])
def test_predicted_channel_counts_match_nccl(run_cluster, nccl_release, capability):
    library.load_library(nccl_release)
    rng = random.Random(f"{nccl_release} {capability}")
    all_names = [network.interface for network in NETWORKS]
    combinations = [sorted(rng.sample(all_names, rng.randint(1, 4))) for _ in range(COMBINATION_COUNT)]

    # Every second combination has some of its interfaces on another CPU socket than the GPU.
    remote_names = [
        rng.sample(names, rng.randint(1, len(names)) * (index % 2)) for index, names in enumerate(combinations)
    ]

    def job(rank):
        interfaces_by_name = {interface.name: interface for interface in interfaces.list_interfaces()}
        rows = []
        for index, names in enumerate(combinations):
            topology_path = STATE_DIRECTORY / f"topology-{os.getpid()}.xml"
            topology_path.write_text(build_topology_xml(names if index % 2 else [], remote_names[index]))
            os.environ["NCCL_TOPO_FILE"] = str(topology_path)
            interface_nodes, gpu_nodes = fabric.read_numa_nodes(os.environ, names)
            node = Node("node", (), interface_numa_nodes=interface_nodes, gpu_numa_nodes=gpu_nodes)
            endpoints = [Endpoint(interfaces_by_name[name], "") for name in names]
            inputs = (tuple(map(channels.get_nominal_mbit, endpoints)), channels.list_remote_indices(node, endpoints))
            with multiprocessing.get_context("fork").Pool(1) as pool:  # NCCL lists its interfaces once per process
                channel_names = pool.apply(query_channel_interfaces, (nccl_release, capability, names, 29600 + index))
            rows.append((inputs, channels.predict_channel_counts(*inputs), tuple(map(channel_names.count, names))))
        return rows

    rows = get_return_values(run_cluster(Cluster(2, NETWORKS), job, timeout_s=30 + 5 * COMBINATION_COUNT))[0]
    prediction_index = 0 if capability == HOPPER else -1
    predicted = [(inputs, predictions[prediction_index]) for inputs, predictions, _ in rows if predictions]
    actual = [(inputs, counts) for inputs, predictions, counts in rows if predictions]
    assert len(predicted) >= COMBINATION_COUNT / 2
    assert actual == predicted
