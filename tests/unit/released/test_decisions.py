"""The requests and decisions for seeded simulated clusters, compared with recorded ones.

After an intended change of behaviour, record them again with `python -m tests.unit.released.test_decisions`.
"""

import json
import random
from pathlib import Path

import pytest

from netpick.output import saving
from netpick.probe import requests
from netpick.selection.decider import Decider
from tests.support import simulated

RECORDING = Path(__file__).with_name("decisions.json")
SEEDS = range(80)
PRESETS = [{}, {}, {}, {"NCCL_SOCKET_IFNAME": "eth0"}, {"GLOO_SOCKET_IFNAME": "eth1"}, {"NCCL_SOCKET_IFNAME": "eth9"}]


class RecordingSession(simulated.SimulatedSession):
    """Records whether each request is a connectivity check or a throughput test."""

    def __init__(self, *args):
        super().__init__(*args)
        self.request_kinds = []

    def send_requests(self, request_type, *args, **kwargs):
        if request_type is not requests.TEST_PATHS:
            self.request_kinds.append("check" if request_type is requests.CHECK_CONNECTIVITY else "test")
        return super().send_requests(request_type, *args, **kwargs)


def make_random_network(generator, index, node_count):
    gbit, node = generator.choice([0.1, 1, 1, 5, 10, 10, 25]), generator.randrange(node_count)
    healthy = simulated.NetworkSpec(f"eth{index}", gbit)
    return generator.choice(
        [
            *[healthy] * 4,
            simulated.NetworkSpec(healthy.name, gbit, node_gbit={node: gbit / 10}),
            simulated.NetworkSpec(healthy.name, gbit, blackholed_nodes=(node,)),
            simulated.NetworkSpec(healthy.name, gbit, syn_dropping_nodes=(node,)),
            simulated.NetworkSpec(healthy.name, gbit, flow_cap_gbit=gbit / 5),
            simulated.NetworkSpec(healthy.name, gbit, bond_member_count=2),
            simulated.NetworkSpec(healthy.name, gbit, nominal_mbit=25000),
            simulated.NetworkSpec(healthy.name, gbit, background_share=0.9),
            simulated.NetworkSpec(healthy.name, gbit, rtt=0.02),
        ]
    )


def run_simulation(seed):
    generator = random.Random(seed)
    node_count = generator.choice([2, 2, 3, 4, 12])
    networks = [make_random_network(generator, index, node_count) for index in range(generator.randint(1, 3))]
    settings, backend = generator.choice(PRESETS), generator.choice(["nccl", "gloo"])
    full_check = generator.random() < 0.2
    session = RecordingSession(node_count, networks, generator.choice([0, 0.1]), seed)
    results = simulated.simulate_probes(
        node_count, networks, lambda index: {"settings": settings}, session, full_check, backend=backend
    )
    decision = Decider(results, full_check).make_decision(results)
    saved = json.loads(saving.encode_survey(results, None))["survey"]
    return {
        "order": "".join(kind[0] for kind in session.request_kinds),
        "checks": [
            f"{check['network'].split()[0]} {check['backend']} {check['effort']} {check['everyone']}"
            for check in saved["sweeps"]
        ],
        "tests": [
            f"{'+'.join(key.split()[0] for key in test['networks'])} {test['seconds']:.3f}s x{test['streams']} "
            + ",".join(f"{sample['src']}>{sample['dst']}" for sample in test["samples"])
            for test in saved["trials"]
        ],
        "error": decision.fault and decision.fault.code,
        "warnings": [warning.code for warning in decision.warnings],
        "variables": None if decision.fault else simulated.get_effective_variables(decision),
    }


@pytest.mark.parametrize("seed", SEEDS)
def test_requests_and_decision_match_the_recording(seed):
    assert run_simulation(seed) == json.loads(RECORDING.read_text())[seed]


if __name__ == "__main__":
    RECORDING.write_text("[\n" + ",\n".join(json.dumps(run_simulation(seed)) for seed in SEEDS) + "\n]\n")
