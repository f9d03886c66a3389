"""An ablation of the ranking rules: the same simulated clusters, with one rule disabled at a time."""

import contextlib
import math
import random
from unittest import mock

from netpick.selection import baseline, ranking, sampling, throughput
from netpick.selection.sampling import Sampler
from tests.support.simulated import (
    NetworkSpec,
    SimulatedSession,
    get_chosen_labels,
    override_all_nodes,
    simulate_decision,
)

CLUSTER_COUNT = 600
NOISY_SAMPLE_FRACTION = 0.1
CONDITIONS = ("none", "slow node", "burst", "background traffic", "loss", "slow links", "CPU-bound", "shared uplink")


def skip_step(*args, **kwargs):
    """Replace a Sampler step with one that requests nothing."""
    yield from ()


# For each rule, the (object, attribute, replacement) patches that disable it.
PATCHES_BY_RULE = {
    "none": [],
    "a low sample is repeated": [(Sampler, "confirm_throughput", skip_step)],
    "the winner is sampled on every node": [(Sampler, "sample_all_nodes", Sampler.sample_subset)],
    "the sustained sample": [(Sampler, "sample_sustained", skip_step), (Sampler, "rule_out_burst", skip_step)],
    "background traffic is counted": [(baseline, "should_count_background_traffic", lambda *_: False)],
    "high loss gets a longer sample": [(throughput, "_HIGH_LOSS_RATIO", math.inf)],
    "slow links get a longer sample": [
        (sampling, "MIN_SAMPLE_VOLUME_GBIT", 0),
        (throughput, "MIN_SAMPLE_VOLUME_GBIT", 0),
    ],
    "CPU-limited samples tie": [(throughput, "_CPU_LIMITED_TIE_RATIO", throughput.TIE_RATIO)],
    "a rail must add its share": [(ranking, "_MIN_RAIL_EFFICIENCY", -math.inf)],
}


def generate_cluster(seed):
    """Return a node count, the networks, and the names of the networks that netpick should select."""
    rng = random.Random(seed)
    node_count = rng.choice([2, 2, 3, 4, 9, 20])
    condition = rng.choice(CONDITIONS)
    best, other = NetworkSpec("best", 10), NetworkSpec("other", rng.choice([1, 4]))
    networks, expected_names = [best, other], {"best"}
    match condition:
        case "slow node":
            other.gbit, other.node_gbit = 25, {rng.randrange(node_count): 1}
        case "burst":
            other.burst_gbit = 4
        case "background traffic":
            best.background_share = 0.95
        case "loss":
            other.gbit, other.lossy_gbit = 25, 2
        case "slow links":
            best.gbit, other.gbit = 0.02, 0.008
        case "CPU-bound":  # the probe measures less on the interface whose nominal speed is four times as high
            best.gbit, best.nominal_mbit, best.cpu_limited = 14, 100_000, True
            other.gbit, other.nominal_mbit, other.cpu_limited = 20, 25_000, True
        case "shared uplink":
            other.gbit, other.mtu = 10, 1450
            best.uplink = other.uplink = "a"
            networks.append(NetworkSpec("rail", 10))
            expected_names.add("rail")
    rng.shuffle(networks)
    return node_count, networks, expected_names


def evaluate_clusters():
    """Return the number of clusters with a wrong selection, and the mean simulated probe time in seconds."""
    error_count, total_probe_s = 0, 0.0
    for seed in range(CLUSTER_COUNT):
        node_count, networks, expected_names = generate_cluster(seed)
        session = SimulatedSession(node_count, networks, NOISY_SAMPLE_FRACTION, seed)
        start_time = session.now
        decision = simulate_decision(node_count, networks, override_all_nodes(auto_streams=True), session)
        error_count += set(get_chosen_labels(decision)) != expected_names
        total_probe_s += session.now - start_time
    return error_count, total_probe_s / CLUSTER_COUNT


def benchmark_rule_ablation():
    yield "disabled rule", f"wrong choices of {CLUSTER_COUNT}", "mean time in throughput tests"
    for rule, patches in PATCHES_BY_RULE.items():
        with contextlib.ExitStack() as stack:
            for target, attribute, replacement in patches:
                stack.enter_context(mock.patch.object(target, attribute, replacement))
            error_count, mean_probe_s = evaluate_clusters()
        yield rule, error_count, f"{mean_probe_s * 1000:.0f} ms"
