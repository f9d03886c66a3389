"""The sizing, arithmetic, threshold and text of `doctor`'s timed all-reduce."""

import pytest

from netpick.commands.doctor import bus_bandwidth, collective
from netpick.commands.doctor.all_reduce_worker import measure_large_message
from netpick.commands.doctor.collective import WorkerResult
from netpick.model import Diagnosis
from netpick.model.all_reduce import AllReduceRun, AllReduceTiming, compute_sample
from netpick.model.doctor_report import DoctorReport

MAX_BYTES = 256 << 20


def make_run(busbw):
    return AllReduceRun("passed", compute_sample(4096, 1e-4, 2), compute_sample(1 << 20, (1 << 20) / busbw / 1e9, 2))


def render_text(timing):
    return " ".join(bus_bandwidth.render_timing(timing, 80).plain.split())


@pytest.mark.parametrize(("rank_count", "expected_busbw"), [(2, 4.0), (4, 6.0), (8, 7.0)])
def test_bandwidths_follow_the_definitions_of_nccl_tests(rank_count, expected_busbw):
    sample = compute_sample(10**9, 0.25, rank_count)
    assert (sample.latency_us, sample.algbw_gb_per_s, sample.busbw_gb_per_s) == (250_000, 4.0, expected_busbw)


@pytest.mark.parametrize("gbit", [0.01, 0.1, 1, 25, 200, 3200])
@pytest.mark.parametrize("delayed_pass_index", [None, 0, 1, 2, 3, 4])
def test_the_large_message_is_quick_and_accurate_at_any_link_speed(gbit, delayed_pass_index):
    durations_s = []

    def time_pass(size_bytes):
        delay_s = 0.2 if len(durations_s) == delayed_pass_index else 0.0
        durations_s.append(8 * (2e-5 + size_bytes * 8 / gbit / 1e9) + delay_s)
        return durations_s[-1]

    size_bytes, elapsed_s = measure_large_message(time_pass, 0.25, MAX_BYTES)
    assert size_bytes <= MAX_BYTES
    assert 8 * size_bytes * 8 / elapsed_s / 1e9 == pytest.approx(gbit, rel=0.05)
    assert sum(durations_s) < 1.2


@pytest.mark.parametrize(
    ("timing", "min_busbw", "expected_code", "expected_text"),
    [
        (None, 0, None, ""),
        (AllReduceTiming(make_run(2), make_run(0.1)), 1.5, None, ""),
        (AllReduceTiming(make_run(2), make_run(9)), 2.5, "collective-too-slow", "2 GB/s, below --min-busbw 2.5."),
        (AllReduceTiming(skip_reason="no GPU on node1"), 1, "collective-not-measured", "checked: no GPU on node1."),
    ],
)
def test_the_threshold_applies_to_the_run_with_netpick(timing, min_busbw, expected_code, expected_text):
    report = bus_bandwidth.apply_threshold(DoctorReport(is_healthy=True, all_reduce_timing=timing), min_busbw)
    assert (report.is_healthy, report.fault and report.fault.code) == (not expected_code, expected_code)
    assert expected_text in (report.fault.headline if report.fault else "")
    assert bus_bandwidth.apply_threshold(report, min_busbw) == report


def test_the_threshold_keeps_an_earlier_fault():
    fault = Diagnosis("network-none", "no network connects all 2 nodes.")
    report = bus_bandwidth.apply_threshold(DoctorReport(fault=fault), 1)
    assert (report.fault, [finding.code for finding in report.findings]) == (fault, ["collective-not-measured"])


@pytest.mark.parametrize(
    ("own_run", "expected"),
    [
        (make_run(0.5), "give 4 times the bus bandwidth"),
        (make_run(4), "give 0.5 times the bus bandwidth"),
        (make_run(1.9), "about the same"),
        (AllReduceRun("failed", errors=("node1: \x1b[2J.",)), r"the job would fail. node1: \x1b[2J."),
        (None, "It ran only once, because nothing differs."),
    ],
)
def test_the_report_compares_the_runs(own_run, expected):
    text = render_text(AllReduceTiming(make_run(2), own_run, "nothing differs"))
    assert "netpick's 1 MiB 0.524 ms 2 GB/s 2 GB/s" in text
    assert expected in text


def test_a_timeout_on_one_node_takes_precedence_over_the_resulting_errors():
    results = [("node0", WorkerResult("timed out", is_timeout=True)), ("node1", WorkerResult("connection reset"))]
    run = collective.summarize_run(results)
    assert run == AllReduceRun("timed out", errors=("node0: timed out.", "node1: connection reset."))
