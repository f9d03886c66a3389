"""From two readings of the kernel's sockets to doctor's report on a running job."""

import random

import pytest
from msgspec.structs import replace

from netpick.commands.doctor import rendering, reporting
from netpick.commands.doctor.running_job import assessment, connections, findings, observer
from netpick.commands.doctor.running_job.observer import NodeObservation
from netpick.host import socket_owners, tcp_sockets
from netpick.host.socket_owners import SocketOwner
from netpick.host.tcp_sockets import TcpSocket
from netpick.model import Interface, Node, ProbeResults, codec
from netpick.model.device_status import DeviceActivity, DeviceStatus
from netpick.model.doctor_report import CheckResults
from netpick.model.node_parts import TcpSettings
from netpick.model.observation import JobProcess, Observation, PeerTraffic
from tests.support.helpers import run_cli
from tests.support.reports import unwrap_text

RANK_PROCESS = SocketOwner(7, "python")
OTHER_PROCESS = SocketOwner(8, "raylet", has_collective_library=False)
SOCKET = TcpSocket("10.1.0.1", 40000, "10.1.0.2", 50000, inode=1, acked_bytes=1 << 30, idle_s=9.0)
BACKOFF = {"queued_bytes": 100, "timeout_count": 4, "backoff": 4, "rto_s": 3.2, "timer_s": 2.2}


def make_nodes(count=3, port_range="32768-60999", mbit=(0, 0)):
    return tuple(
        Node(
            f"node{rank}",
            tuple(Interface(f"eth{index}", (f"10.{index}.0.{rank + 1}",), 24, mbit=mbit[index]) for index in (0, 1)),
            rank,
            tcp=TcpSettings(port_range=port_range),
        )
        for rank in range(count)
    )


def summarize(start, end, owner=RANK_PROCESS, port_range="32768-60999"):
    """Return node0's traffic for one socket that was read as `start` and then as `end`."""
    nodes = make_nodes(port_range=port_range)
    connection_filter = connections.build_filter(nodes, job_store_port=29500, own_store_port=41000)
    readings = tuple([sock] if connection_filter.is_candidate(sock, nodes[0]) else [] for sock in (start, end))
    return connections.summarize_connections(nodes[0], connection_filter, readings, {1: owner} if owner else {}, 1.0)


def make_traffic(src, dst, interface="eth1", **fields):
    defaults = {"total_bytes": 1 << 30, "process": JobProcess(100 + src, "python")}
    return PeerTraffic(f"node{src}", f"node{dst}", interface, **(defaults | fields))


def build_passive_report(*traffic, nodes=None, **fields):
    results = ProbeResults(nodes or make_nodes())
    observation = Observation(results.node_names, 1.0, len(traffic), traffic, **fields)
    return reporting.build_report(results, CheckResults(observation=observation, is_passive=True))


def render_text(report):
    text = "\n\n".join(block.plain for block in rendering.render_report(report, 80) if block)
    assert max(map(len, text.splitlines())) <= 80, text
    return unwrap_text(text)


@pytest.mark.parametrize(
    ("fields", "owner", "is_counted"),
    [
        pytest.param({}, RANK_PROCESS, True, id="rank"),
        pytest.param({}, None, True, id="hidden-process"),
        pytest.param({"peer_port": 29500}, RANK_PROCESS, True, id="job-store"),
        pytest.param({}, OTHER_PROCESS, False, id="other-program"),
        pytest.param({"peer_port": 22}, None, False, id="ssh"),
        pytest.param({"peer_port": 2049}, None, False, id="nfs"),
        pytest.param({"peer_port": 41000}, RANK_PROCESS, False, id="own-store"),
        pytest.param({"peer_address": "10.0.0.1"}, RANK_PROCESS, False, id="same-node"),
        pytest.param({"peer_address": "10.1.0.9"}, RANK_PROCESS, False, id="other-host"),
        pytest.param({"peer_address": "10.1.0.9", **BACKOFF}, RANK_PROCESS, True, id="stalled-to-absent-node"),
        pytest.param({"inode": 0}, None, False, id="not-accepted"),
    ],
)
@pytest.mark.parametrize("port_range", ["32768-60999", "1024-65535"])
def test_only_the_connections_of_a_job_are_counted(fields, owner, is_counted, port_range):
    sock = SOCKET._replace(**fields)
    assert bool(summarize(sock, sock, owner, port_range)) == is_counted


@pytest.mark.parametrize(
    ("start_fields", "end_fields", "expected_state"),
    [
        pytest.param({}, {}, "idle", id="idle"),
        pytest.param({}, {"received_bytes": 112}, "idle", id="heartbeat"),
        pytest.param({}, {"acked_bytes": 1 << 31}, "active", id="sending"),
        pytest.param({"unread_bytes": 500}, {"unread_bytes": 500}, "blocked", id="not-reading"),
        pytest.param({"unread_bytes": 500}, {"unread_bytes": 500, "received_bytes": 1 << 20}, "active", id="reading"),
        pytest.param(BACKOFF, BACKOFF, "stalled", id="backoff"),
        pytest.param(BACKOFF, {**BACKOFF, "timeout_count": 2}, "waiting", id="transient-loss"),
        pytest.param(BACKOFF, {"acked_bytes": 1 << 31}, "active", id="recovered"),
        pytest.param(BACKOFF, {**BACKOFF, "timeout_count": 0}, "waiting", id="zero-window"),
        pytest.param({}, {"unanswered_probe_count": 5, "last_ack_s": 9.0}, "stalled", id="interface-down"),
    ],
)
def test_two_readings_give_the_state_of_the_job(start_fields, end_fields, expected_state):
    traffic = summarize(SOCKET._replace(**start_fields), SOCKET._replace(**end_fields))
    assert assessment.get_job_state(Observation(("node0",), traffic=tuple(traffic))) == expected_state


@pytest.mark.parametrize(
    ("fields", "expected_s"),
    [({"last_ack_s": 600.0}, 4.0), ({"timeout_count": 12, "backoff": 12, "rto_s": 120.0, "timer_s": 100.0}, 464.6)],
)
def test_the_duration_of_a_stall_follows_from_the_backoff(fields, expected_s):
    sock = SOCKET._replace(**(BACKOFF | fields))
    assert summarize(sock, sock)[0].stalled_s == expected_s


def test_a_reply_stays_small_and_keeps_the_stall_among_10000_connections(monkeypatch):
    generator = random.Random(1)
    sockets = [
        SOCKET._replace(inode=inode, peer_address=f"198.51.{generator.randrange(4)}.{generator.randrange(250)}")
        for inode in range(1, 10001)
    ]
    sockets[5000] = sockets[5000]._replace(**BACKOFF)
    monkeypatch.setattr(tcp_sockets, "list_tcp_sockets", lambda: sockets)
    monkeypatch.setattr(socket_owners, "find_socket_owners", lambda _: {})
    monkeypatch.setattr(observer, "INTERVAL_S", 0.0)
    reply = observer.observe_connections(connections.build_filter(make_nodes(1), 0, 0))
    assert (reply.connection_count, reply.has_hidden_owners) == (10000, True)
    assert reply.traffic[0].peer == sockets[5000].peer_address and len(codec.encode(reply)) < 16 << 10

    observation = observer.merge_observations([(node, reply) for node in make_nodes(200)])
    assert len(codec.encode(observation)) < 128 << 10
    assert "Run doctor as the job's user or as root" in observation.not_checked[0]


def test_connections_that_cannot_be_read_are_not_reported_as_no_job():
    nodes = make_nodes()
    observation = observer.merge_observations([(node, NodeObservation(error="permission denied")) for node in nodes])
    report = reporting.build_report(ProbeResults(nodes), CheckResults(observation=observation, is_passive=True))
    assert (report.job.state, report.is_healthy) == ("unknown", False)
    assert "connections on node0, node1 and node2: permission denied." in render_text(report)


def test_idle_control_connections_do_not_count_as_an_interface_of_the_job():
    report = build_passive_report(make_traffic(0, 1, is_active=True), make_traffic(0, 2, "eth0", total_bytes=9000))
    assert report.job.interfaces == ("eth1",)


@pytest.mark.parametrize(
    ("fields", "points_to_collectives"),
    [({}, True), ({"is_active": True}, False), ({"unread_bytes": 1}, False), ({"stalled_s": 3.0}, False)],
)
def test_only_an_idle_job_points_to_the_collectives(fields, points_to_collectives):
    report = build_passive_report(make_traffic(0, 1), make_traffic(1, 2, **fields))
    assert ("do not match" in render_text(report)) == points_to_collectives


@pytest.mark.parametrize(
    ("gbit", "expected_text"),
    [
        (180.0, "mlx5_0:1 180 Gbit/s 180 Gbit/s node1: packet_seq_err +3"),
        (0.0, "cannot tell an idle job from a stalled one"),
        (None, "no readable traffic counters"),
    ],
)
def test_idle_tcp_connections_prove_nothing_beside_rdma(gbit, expected_text):
    port = DeviceActivity(1, DeviceStatus("mlx5_0:1", is_rdma=True), 1.0, gbit, gbit, new_drops={"packet_seq_err": 3})
    report = build_passive_report(make_traffic(0, 1, "eth0"), nodes=make_nodes(mbit=(1000, 100000)), devices=(port,))
    text = render_text(report)
    assert expected_text in text and "do not match" not in text and report.findings == ()


def test_the_reader_at_the_end_of_a_chain_is_named():
    report = build_passive_report(make_traffic(1, 0, unread_bytes=5000), make_traffic(2, 1, unread_bytes=5000))
    assert [finding.headline for finding in report.findings] == ["python (pid 102) on node2 is not reading."]


@pytest.mark.parametrize("is_passive", [False, True])
def test_a_stall_to_an_unknown_peer_does_not_fail_the_prolog_of_one_node(is_passive):
    observation = Observation(("node0",), traffic=(PeerTraffic("node0", "10.1.0.9", "eth1", stalled_s=5.0),))
    checks = CheckResults(observation=observation, is_passive=is_passive)
    report = reporting.build_report(ProbeResults(make_nodes(1)), checks)
    text = render_text(report)
    assert report.is_healthy != is_passive and "[job-stalled-link]" in text and "healthy" not in text


def test_a_node_that_every_stalled_link_involves_is_named():
    traffic = tuple(make_traffic(src, 9, stalled_s=12.0) for src in range(8))
    stall = findings.diagnose_stall(Observation(("node0",), traffic=traffic))
    assert stall.nodes == ("node9",) and stall.headline.endswith("12 s on eth1, between node9 and 8 other nodes.")


@pytest.mark.parametrize(
    ("mbit", "other_gbit", "expected_codes", "is_noted"),
    [
        ((1000, 25000), 0.0, ["job-slow-network"], False),
        ((1000, 25000), 5.0, [], False),
        ((25000, 25000), 0.0, [], False),
        ((1000, 0), 0.0, [], True),
    ],
)
def test_an_idle_network_is_called_faster_only_on_evidence(mbit, other_gbit, expected_codes, is_noted):
    device = DeviceActivity(2, DeviceStatus("eth1"), 1.0, other_gbit, 0.0)
    traffic = make_traffic(0, 1, "eth0", is_active=True)
    report = build_passive_report(traffic, nodes=make_nodes(mbit=mbit), devices=(device,))
    assert [finding.code for finding in report.findings] == expected_codes
    assert any("idle eth1" in note for note in report.not_checked) == is_noted


@pytest.mark.parametrize(
    ("gbit", "sent_segments", "retransmits", "expected_codes"),
    [
        (0.1, 9000, 100, ["job-retransmits"]),
        (0.1, 90_000, 100, ["job-retransmits"]),
        (1.0, 90_000, 100, []),
        (0.01, 900, 19, []),
    ],
    ids=["full-segments", "tiny-segments", "low-ratio", "one-burst"],
)
def test_retransmits_are_compared_with_full_segments(gbit, sent_segments, retransmits, expected_codes):
    traffic = make_traffic(0, 1, is_active=True, gbit_per_s=gbit, sent_segments=sent_segments, retransmits=retransmits)
    assert [finding.code for finding in build_passive_report(traffic).findings] == expected_codes


def test_long_host_names_leave_the_figures_within_80_columns():
    entry = make_traffic(0, 1, is_active=True, gbit_per_s=23.4, sent_segments=10**6, retransmits=7)
    entry = replace(entry, node=f"{'a' * 40}.example.com", peer=f"{'b' * 40}.example.com")
    lines = [
        line for block in rendering.render_report(build_passive_report(entry), 80) for line in block.plain.split("\n")
    ]
    assert any("eth1 23.4 Gbit/s 7 (0.0%) active" in unwrap_text(line[:80]) for line in lines)


def test_passive_rejects_a_threshold_that_it_cannot_check():
    output = run_cli("doctor", "--passive", "--min-gbit", "10")
    assert output.code == 2 and "--passive sends no test traffic" in output.err
