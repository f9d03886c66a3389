"""The RDMA probes and the resulting decision, on simulated fabrics."""

import random

import pytest
from msgspec.structs import replace

from netpick.rdma import prober
from netpick.selection.decider import Decider
from netpick.selection.rdma import gid_rules, report, rules
from netpick.selection.rdma.assessment import decide_rdma
from tests.support import simulated
from tests.support.fabrics import (
    SOCKET_VARIABLES,
    TCP_NETWORKS,
    FakeEndpoint,
    FakeFabric,
    are_assignable,
    make_efa_port,
    make_hca_variable,
    make_infiniband_port,
    make_rails,
    make_roce_port,
)


def run_and_decide(fabric, **result_fields):
    """Probe `fabric`, and return each node's variables, the warnings' codes, and their text."""
    decision = decide_rdma(fabric.run_probes(**result_fields))
    assert all(map(are_assignable, decision.variables))
    text = "\n".join(warning.format_text() for warning in decision.warnings)
    assert all(warning.nodes and warning.network == "RDMA" for warning in decision.warnings)
    return list(decision.variables), [warning.code for warning in decision.warnings], text


def make_bond_ports(node):
    return [make_roce_port(f"mlx5_bond_{rail}", node, rail) for rail in range(4)]


def make_infiniband_and_storage_ports(node):
    return [*make_rails(2, make_infiniband_port)(node), make_roce_port("mlx5_2", node, 2)]


@pytest.mark.parametrize(
    "get_ports",
    [
        make_rails(1),
        make_rails(8),
        make_rails(8, make_infiniband_port),
        make_bond_ports,
        make_infiniband_and_storage_ports,
    ],
)
@pytest.mark.parametrize("node_count", [2, 33])
def test_healthy_fabric_needs_one_round_and_no_change(get_ports, node_count):
    fabric = FakeFabric(node_count, get_ports)
    assert run_and_decide(fabric) == ([], [], "")
    assert fabric.request_counts[prober.OPEN] == 1


@pytest.mark.parametrize(
    ("node_count", "get_ports", "backend"),
    [(2, make_rails(0), "nccl"), (2, make_rails(2), "gloo"), (1, make_rails(2), "nccl")],
)
def test_a_job_that_sends_nothing_over_rdma_is_not_probed(node_count, get_ports, backend):
    fabric = FakeFabric(node_count, get_ports)
    assert run_and_decide(fabric, backend=backend) == ([], [], "")
    assert not fabric.request_counts


def test_slow_first_response_is_not_a_failure():
    assert run_and_decide(FakeFabric(3, responds_slowly=True)) == ([], [], "")


@pytest.mark.parametrize("is_routed", [False, True])
@pytest.mark.parametrize("make_port", [make_roce_port, make_infiniband_port])
def test_disconnected_adapter_excludes_its_rail_on_all_nodes(make_port, is_routed):
    variables, codes, text = run_and_decide(
        FakeFabric(12, make_rails(8, make_port), is_routed=is_routed, cabling_faults={(7, "mlx5_2"): None})
    )
    assert (variables, codes) == ([make_hca_variable(0, 1, 3, 4, 5, 6, 7)] * 12, ["rdma-adapter"])
    assert "RDMA reaches no peer through mlx5_2 on node7," in text


@pytest.mark.parametrize(
    ("fabric", "expected"),
    [
        (
            FakeFabric(3, make_infiniband_and_storage_ports, cabling_faults={(i, "mlx5_2"): None for i in range(3)}),
            [make_hca_variable(0, 1)] * 3,
        ),
        (
            FakeFabric(2, is_routed=True, cabling_faults={(0, "mlx5_1"): None, (1, "mlx5_0"): None}),
            [make_hca_variable(0), make_hca_variable(1)],
        ),
        (FakeFabric(2, make_rails(3), cabling_faults={(1, "mlx5_0"): 1, (1, "mlx5_1"): 0}), [make_hca_variable(2)] * 2),
        (FakeFabric(2, lambda i: make_rails(3)(i)[:: i + 1]), [make_hca_variable(0, 2), {}]),
        (
            FakeFabric(2, lambda i: [make_roce_port("mlx5_0", i), make_roce_port("mlx5_1", i, 1, gids=())]),
            [make_hca_variable(0)] * 2,
        ),
    ],
    ids=["storage", "different ports", "swapped cables", "a port is down", "no GID"],
)
def test_each_node_keeps_the_adapters_that_reach_their_peers(fabric, expected):
    assert run_and_decide(fabric)[0] == expected


def is_roce_v1(a, b):
    return a.gid.roce_version == 1


def make_ports_with_shifted_gids(node):
    """Return ports whose IPv4 GIDs are two entries later on node 1, so that its index 3 is empty."""
    port = make_roce_port("mlx5_0", node)
    return [replace(port, gids=tuple(replace(gid, index=gid.index + 2 * node * (gid.index > 1)) for gid in port.gids))]


def get_old_nccl_overrides(node):
    return {"versions": {"NCCL": "2.19.3"}}


@pytest.mark.parametrize(
    ("fabric", "expected"),
    [
        (FakeFabric(2, settings={"NCCL_IB_GID_INDEX": "7"}), ["-1", "-1"]),
        (FakeFabric(2, settings={"NCCL_IB_GID_INDEX": "0"}, is_dropped=is_roce_v1), ["-1", "-1"]),
        (FakeFabric(2, make_ports_with_shifted_gids, settings={"NCCL_IB_GID_INDEX": "3"}), [None, "-1"]),
        (FakeFabric(2, get_overrides=lambda i: {"settings": {"NCCL_IB_GID_INDEX": "13"[i]}}), ["-1", None]),
        (FakeFabric(2, make_ports_with_shifted_gids, get_old_nccl_overrides, {"NCCL_IB_GID_INDEX": "9"}), ["3", "5"]),
        (FakeFabric(2, get_overrides=get_old_nccl_overrides, is_dropped=is_roce_v1), ["3", "3"]),
    ],
    ids=["empty", "fails", "empty on one", "differs", "pinned for old NCCL", "old default"],
)
def test_a_gid_that_fails_is_replaced(fabric, expected):
    variables, codes, _ = run_and_decide(fabric)
    assert variables == [{"NCCL_IB_GID_INDEX": value} if value else {} for value in expected]
    assert codes == ["rdma-gid"]


def test_working_preset_gid_is_kept():
    assert run_and_decide(FakeFabric(2, settings={"NCCL_IB_GID_INDEX": "0"})) == ([], [], "")
    assert run_and_decide(FakeFabric(2, make_rails(2, make_infiniband_port), settings={"NCCL_IB_GID_INDEX": "3"})) == (
        [],
        [],
        "",
    )
    assert (
        run_and_decide(FakeFabric(2, settings={"NCCL_IB_GID_INDEX": "0"}, cabling_faults={(0, "mlx5_0"): None}))[0]
        == [make_hca_variable(1)] * 2
    )


def test_empty_gid_and_disconnected_adapter_are_both_repaired():
    fabric = FakeFabric(3, settings={"NCCL_IB_GID_INDEX": "7"}, cabling_faults={(0, "mlx5_0"): None})
    assert run_and_decide(fabric)[:2] == (
        [{**make_hca_variable(1), "NCCL_IB_GID_INDEX": "-1"}] * 3,
        ["rdma-gid", "rdma-adapter"],
    )


@pytest.mark.parametrize(
    ("fabric", "code"),
    [
        (FakeFabric(2, make_rails(8), is_dropped=lambda a, b: True), "rdma-sockets"),
        (FakeFabric(5, is_dropped=lambda a, b: True, get_overrides=lambda i: {"plugin": "spcx"}), "rdma-sockets"),
        (FakeFabric(2, lambda i: [make_roce_port("mlx5_0", i, gids=())]), "rdma-sockets"),
        (FakeFabric(2, lambda i: [[make_roce_port, make_infiniband_port][i]("mlx5_0", i)]), "rdma-sockets"),
        (FakeFabric(2, lambda i: make_rails(i)(i)), "nodes-rdma-mixed"),
        (FakeFabric(2, get_overrides=lambda i: {"settings": {"NCCL_IB_DISABLE": str(i)}}), "nodes-rdma-mixed"),
    ],
)
def test_job_falls_back_to_tcp_if_no_two_nodes_connect(fabric, code):
    assert run_and_decide(fabric)[:2] == ([SOCKET_VARIABLES] * fabric.node_count, [code])
    assert decide_rdma(fabric.run_probes()).data_transport == ""
    assert not report.build_fabric_report(fabric.run_probes()).fault


@pytest.mark.parametrize(
    ("fabric", "expected_text"),
    [
        (
            FakeFabric(9, is_dropped=lambda a, b: bool({a.node, b.node} & {3, 5})),
            "RDMA works, except on node3 and node5.",
        ),
        (FakeFabric(4, lambda i: make_rails(2 * (i != 2))(i)), "node2: no RDMA."),
        (
            FakeFabric(4, is_dropped=lambda a, b: {a.node, b.node} == {1, 2}),
            "RDMA fails between some adapters of node1 and node2.",
        ),
    ],
)
def test_partial_failure_reports_the_faulty_nodes_and_changes_nothing(fabric, expected_text):
    variables, _, text = run_and_decide(fabric)
    assert variables == [] and expected_text in text
    assert decide_rdma(fabric.run_probes()).data_transport == "RDMA"
    assert report.build_fabric_report(fabric.run_probes()).fault


@pytest.mark.parametrize(
    ("fabric", "expected_text"),
    [
        (FakeFabric(2, failing_probe_ports=((1, "mlx5_1"),)), "node1: the probe fails from mlx5_1 to itself"),
        (
            FakeFabric(2, make_rails(1), failing_probe_ports=((0, "mlx5_0"), (1, "mlx5_0"))),
            "node0 and node1: the probe fails from mlx5_0",
        ),
        (
            FakeFabric(2, prober_errors={1: "the probe crashed"}, is_dropped=lambda a, b: True),
            "node1: the probe crashed.",
        ),
    ],
)
def test_probe_error_changes_nothing(fabric, expected_text):
    variables, codes, text = run_and_decide(fabric)
    assert (variables, codes) == ([], ["rdma-not-checked"]) and expected_text in text
    assert decide_rdma(fabric.run_probes()).data_transport == "RDMA"
    assert not report.build_fabric_report(fabric.run_probes()).fault


def test_failed_self_test_does_not_abort_the_check_of_other_ports():
    fabric = FakeFabric(2, make_rails(4), failing_probe_ports=((0, "mlx5_0"),), cabling_faults={(1, "mlx5_2"): None})
    assert run_and_decide(fabric)[0] == [make_hca_variable(1, 3)] * 2


@pytest.mark.parametrize(
    ("failure_outcome", "overrides", "settings", "timeout_s"),
    [
        ("silent", {}, {}, 34),
        ("unresolved", {}, {}, 60),
        ("silent", {"versions": {"NCCL": "2.21.5"}}, {}, 9),
        ("silent", {}, {"NCCL_IB_TIMEOUT": "22"}, 137),
    ],
)
def test_outage_shorter_than_the_nccl_timeout_changes_nothing(failure_outcome, overrides, settings, timeout_s):
    fabric = FakeFabric(
        2, get_overrides=lambda i: overrides, settings=settings, failure_outcome=failure_outcome, outage_s=timeout_s
    )
    assert run_and_decide(fabric) == ([], [], "")
    (warning,) = fabric.broadcast_warnings
    assert f"Retrying for about {timeout_s} s, as NCCL would" in warning.format_text()
    assert run_and_decide(replace(fabric, elapsed_s=0, outage_s=timeout_s + 20))[0] == [SOCKET_VARIABLES] * 2


def test_infinite_nccl_timeout_changes_nothing():
    fabric = FakeFabric(2, settings={"NCCL_IB_TIMEOUT": "0"}, is_dropped=lambda a, b: True)
    assert run_and_decide(fabric)[:2] == ([], ["rdma-cabling"]) and fabric.elapsed_s < 10


def test_empty_gid_is_replaced_without_retries():
    fabric = FakeFabric(2, settings={"NCCL_IB_GID_INDEX": "7"})
    assert run_and_decide(fabric)[:2] == ([{"NCCL_IB_GID_INDEX": "-1"}] * 2, ["rdma-gid"])
    assert (fabric.request_counts[prober.OPEN], fabric.elapsed_s) == (1, 0)


@pytest.mark.parametrize(
    "fabric", [FakeFabric(2, is_dropped=lambda a, b: True), FakeFabric(2, lambda i: make_rails(i)(i))]
)
def test_nccl_net_ib_is_never_overridden(fabric):
    fabric = replace(fabric, settings={"NCCL_NET": "IB"})
    decision = decide_rdma(fabric.run_probes(backend_is_explicit=True))
    assert (decision.variables, decision.fault.code) == ((), "rdma-demanded")
    implicit_decision = decide_rdma(fabric.run_probes())  # the job may use Gloo
    assert (implicit_decision.variables, implicit_decision.fault, implicit_decision.warnings[0]) == (
        (),
        None,
        decision.fault,
    )


@pytest.mark.parametrize("overrides", [{"multi_node_nvlink": True}, {"plugin": "/opt/libnccl-net-new.so"}])
@pytest.mark.parametrize(
    "fabric", [FakeFabric(2, is_dropped=lambda a, b: True), FakeFabric(2, lambda i: make_rails(i)(i))]
)
def test_unpredictable_nccl_gets_no_change_and_no_prediction(fabric, overrides):
    fabric = replace(fabric, get_overrides=lambda i: overrides)
    variables, codes, text = run_and_decide(fabric)
    assert variables == [] and len(codes) == 1 and not fabric.broadcast_warnings
    assert "TCP" not in text and "NCCL will" not in text
    assert not report.build_fabric_report(fabric.run_probes()).fault


def test_nvlink_counts_even_where_only_the_node_that_has_rdma_reports_it():
    fabric = FakeFabric(2, lambda i: make_rails(i)(i), lambda i: {"multi_node_nvlink": i == 1})
    assert run_and_decide(fabric)[:2] == ([], ["nodes-rdma-mixed"])


def make_min_gbit_overrides(gbit):
    return lambda node: {"min_gbit": gbit}


def get_gbit_with_slow_adapter(a, b, is_concurrent):
    return 90 if (2, "mlx5_1") in ((a.node, a.port.name), (b.node, b.port.name)) else 380


@pytest.mark.parametrize(
    ("fabric", "faulty_nodes"),
    [
        (FakeFabric(4, get_overrides=make_min_gbit_overrides(200), get_gbit=get_gbit_with_slow_adapter), ("node2",)),
        (
            FakeFabric(4, get_overrides=make_min_gbit_overrides(200), is_dropped=lambda a, b: 3 in (a.node, b.node)),
            ("node3",),
        ),
        (FakeFabric(4, get_overrides=make_min_gbit_overrides(80), get_gbit=get_gbit_with_slow_adapter), None),
        (
            FakeFabric(
                4,
                get_overrides=make_min_gbit_overrides(200),
                get_gbit=get_gbit_with_slow_adapter,
                settings={"NCCL_IB_HCA": "mlx5_0"},
            ),
            None,
        ),
        (
            FakeFabric(4, get_overrides=make_min_gbit_overrides(200), get_gbit=get_gbit_with_slow_adapter, gpu_count=1),
            None,
        ),
        (
            FakeFabric(
                4,
                get_overrides=make_min_gbit_overrides(200),
                get_gbit=lambda a, b, is_concurrent: 150 if is_concurrent else 380,
            ),
            None,
        ),
    ],
    ids=["slow", "dead", "fast enough", "outside the list", "an auxiliary port", "slow only under concurrent load"],
)
def test_min_gbit_applies_to_the_adapters_that_carry_the_job(fabric, faulty_nodes):
    fault = decide_rdma(fabric.run_probes()).fault
    assert (fault and (fault.code, fault.nodes, fault.network)) == (
        faulty_nodes and ("network-too-slow", faulty_nodes, "RDMA")
    )


@pytest.mark.parametrize(
    "fabric",
    [
        FakeFabric(2, get_overrides=make_min_gbit_overrides(200), get_gbit=lambda a, b, is_concurrent: None),
        FakeFabric(2, lambda i: [make_efa_port()], lambda i: {"min_gbit": 200, "plugin": "ofi"}),
    ],
)
def test_unmeasurable_throughput_does_not_abort_the_job(fabric):
    decision = decide_rdma(fabric.run_probes())
    assert decision.fault is None and "min_gbit was not checked" in decision.warnings[0].format_text()


def test_per_rank_hca_setting_is_kept():
    assert run_and_decide(FakeFabric(2, is_dropped=lambda a, b: True), per_rank_settings=("NCCL_IB_HCA",))[:2] == (
        [],
        ["rdma-cabling"],
    )


@pytest.mark.parametrize(
    ("fabric", "code", "expected_text"),
    [
        (FakeFabric(2, settings={"NCCL_IB_HCA": "mlx4"}), "rdma-hca", "NCCL_IB_HCA=mlx4 matches no active adapter"),
        (
            FakeFabric(3, get_overrides=lambda i: {"plugin_file": "/p.so" if i else ""}),
            "rdma-plugin",
            "plugin is missing on node0.",
        ),
        (
            FakeFabric(3, lambda i: [make_efa_port()], lambda i: {"plugin": "ofi" if i else ""}),
            "rdma-plugin",
            "plugin is missing on node0.",
        ),
        (FakeFabric(2, lambda i: [make_efa_port()]), "rdma-plugin", "EFA is unused"),
        (FakeFabric(2, make_rails(0), settings={"NCCL_NET": "IB"}), "rdma-plugin", "NCCL_NET=IB requires RDMA"),
        (
            FakeFabric(2, get_overrides=lambda i: {"memlock": 65536 if i else None}),
            "rdma-memlock",
            "only 64 KiB of memory on node1.",
        ),
        (
            FakeFabric(2, lambda i: [make_roce_port("mlx5_0", i, unusable_reason="there is no libibverbs")]),
            "nodes-rdma-library",
            "rdma-core",
        ),
    ],
)
def test_configuration_problems_are_diagnosed_without_traffic(fabric, code, expected_text):
    variables, codes, text = run_and_decide(fabric)
    assert variables == [] and codes[-1] == code and expected_text in text


def can_nccl_run(fabric, nodes):
    """Return whether `fabric` connects adapter i of each of `nodes` to adapter i of the next."""
    endpoints = [
        [
            FakeEndpoint(i, port, port.get_gid(gid_rules.get_effective_gid_index(node, port)))
            for port in rules.list_usable_ports(node)
        ]
        for i, node in enumerate(nodes)
    ]
    if not any(endpoints):
        return True
    pairs = zip(endpoints, endpoints[1:] + endpoints[:1], strict=True)
    return all(fabric.is_reachable(a, b) for local, remote in pairs for a, b in zip(local, remote, strict=True))


def test_a_job_that_would_run_is_never_changed_and_a_changed_job_runs():
    changed_count = 0
    for seed in range(80):
        rng = random.Random(seed)
        node_count, rail_count = rng.randint(2, 5), rng.randint(1, 3)
        devices = [(node, f"mlx5_{rail}") for node in range(node_count) for rail in range(rail_count)]
        fabric = FakeFabric(
            node_count,
            make_rails(rail_count),
            settings=rng.choice([{}, {}, {"NCCL_IB_GID_INDEX": "0"}, {"NCCL_IB_GID_INDEX": "5"}]),
            is_routed=rng.random() < 0.5,
            cabling_faults={device: rng.choice([None, 0, 1]) for device in devices if rng.random() < 0.15},
            is_dropped=rng.choice([lambda a, b: False, is_roce_v1]),
            responds_slowly=rng.random() < 0.2,
            failing_probe_ports=tuple(device for device in devices if rng.random() < 0.03),
        )
        results = fabric.run_probes()
        decision = decide_rdma(results)
        if variables := decision.variables:
            changed_count += 1
            updated_nodes = [
                replace(n, settings={**n.settings, **added}) for n, added in zip(results.nodes, variables, strict=True)
            ]
            assert not can_nccl_run(fabric, results.nodes), seed
            # An empty GID is replaced even if a warning says that something else still fails.
            still_fails = decision.warnings[-1].code in ("rdma-nodes", "rdma-cabling", "rdma-not-checked")
            assert still_fails or can_nccl_run(fabric, updated_nodes), seed
    assert changed_count > 20


@pytest.mark.parametrize(
    ("fabric", "expected"),
    [
        (FakeFabric(3), {"NCCL_SOCKET_IFNAME": "eth0"}),
        (FakeFabric(3, cabling_faults={(1, "mlx5_0"): None}), {"NCCL_SOCKET_IFNAME": "eth0", **make_hca_variable(1)}),
        (FakeFabric(3, is_dropped=lambda a, b: True), {"NCCL_SOCKET_IFNAME": "eth1", **SOCKET_VARIABLES}),
        (FakeFabric(3, make_rails(0), lambda i: {"plugin": "spcx"}), {"NCCL_SOCKET_IFNAME": "eth1"}),
        (
            FakeFabric(3, make_rails(0), settings={"NCCL_FASTRAK_IFNAME": "eth1", "NCCL_SOCKET_IFNAME": "eth"}),
            {"NCCL_SOCKET_IFNAME": "eth"},
        ),
    ],
    ids=["healthy", "repaired", "moved to TCP", "a plugin alone", "a plugin's preset"],
)
def test_nccl_gets_the_fastest_tcp_network_only_where_tcp_carries_its_data(fabric, expected):
    probed = fabric.run_probes()
    results = simulated.run_probe_loop(
        probed.nodes, simulated.SimulatedSession(3, TCP_NETWORKS), backend="nccl", rdma=probed.rdma
    )
    variables = simulated.get_effective_variables(Decider(results).make_decision(results), 2)
    assert {name: value for name, value in variables.items() if name.startswith("NCCL")} == expected
