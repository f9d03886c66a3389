"""Random pairs of machines whose ports are down, disconnected or miscabled, and netpick's outcome on each."""

import random

from msgspec.structs import replace

from tests.support.adapters import machines
from tests.support.adapters.machines import DISCONNECTED, STORAGE_SUBNET, make_card, make_mlx5_names
from tests.support.adapters.sites import Site
from tests.support.nccl import library

CHANGED_NEEDLESSLY, STILL_BROKEN = "changed, though NCCL would have run", "changed, and still broken"


def make_site(seed):
    rng = random.Random(seed)
    machine = _choose_machine(rng)
    if rng.random() < 0.12:
        machine = replace(machine, gpu_direct=False)
    if rng.random() < 0.15:
        machine = replace(machine, rank_count=rng.randint(1, len(machine.gpus)))
    pair, cabling_faults = [machine, machine], {}
    for _ in range(rng.choice([0, 1, 1, 1, 2, 2, 3])):
        node, fault = rng.randrange(2), rng.choice(["down", "dead", "swapped"])
        adapter, other_adapter = rng.sample(machine.adapters, 2)
        if fault == "dead":
            cabling_faults[node, adapter.name] = DISCONNECTED
        elif fault == "swapped":
            cabling_faults |= {(node, adapter.name): other_adapter.subnet, (node, other_adapter.name): adapter.subnet}
        elif sum(adapter.is_up for adapter in pair[node].adapters) > 1:
            pair[node] = pair[node].with_ports_down(adapter.name)
    return Site(pair, rng.random() < 0.5, cabling_faults, release=rng.choice(library.RELEASES))


def classify_outcome(site):
    """Describe whether NCCL runs on `site` without netpick, what netpick does, and whether that helps."""
    decision = site.make_decision()
    if site.can_nccl_run():
        return (
            CHANGED_NEEDLESSLY if decision.variables else "healthy, with a warning" if decision.warnings else "healthy"
        )
    if not decision.variables:
        return "broken, with a warning" if decision.warnings else "broken, undetected"
    if not site.can_nccl_run(decision.variables):
        return STILL_BROKEN
    return "broken, moved to sockets" if "NCCL_NET" in decision.variables[0] else "broken, repaired"


def _choose_machine(rng):
    roce = rng.random() < 0.4
    port_options = {"gbit": rng.choice([100, 200, 400]), "roce": roce}
    storage = make_card(make_mlx5_names(20, 21)[: rng.randint(1, 2)], 0x08, gbit=rng.choice([25, 100, 200]), roce=roce)
    first_card, second_card = (
        make_card(make_mlx5_names(0), 0x30, subnet=0, **port_options),
        make_card(make_mlx5_names(1), 0x60, rng.randrange(2), subnet=1, **port_options),
    )
    dual_port_card = [
        replace(port, subnet=i) for i, port in enumerate(make_card(make_mlx5_names(0, 1), 0x30, **port_options))
    ]
    slow_card = make_card(make_mlx5_names(2), 0x70, subnet=STORAGE_SUBNET, gbit=25, roce=roce)
    gpus, gpus_per_switch, rails = rng.choice([2, 4]), rng.choice([1, 2]), rng.choice([4, 8])
    return rng.choice(
        [
            machines.make_dgx_h100(rng.choice([100, 400]), roce=roce),
            machines.make_dgx_h100(roce=roce),
            machines.make_ndv5(),
            machines.make_hgx_b200(),
            machines.make_board(make_mlx5_names(*range(rails)), storage, gpus_per_switch=2, **port_options),
            machines.make_board(make_mlx5_names(*range(4)), storage, 4, gpus_per_switch, **port_options),
            machines.make_board(make_mlx5_names(*range(gpus)), storage, gpus, nvswitch=False, **port_options),
            machines.make_server(dual_port_card, rng.choice([1, 2])),
            machines.make_server([*first_card, *second_card], rng.choice([1, 2, 4])),
            machines.make_server([*rng.choice([first_card, dual_port_card]), *slow_card], rng.choice([1, 2])),
        ]
    )
