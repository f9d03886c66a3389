"""Writes a bench result for node_exporter's textfile collector, in Prometheus's base units."""

import os
from collections.abc import Iterator
from datetime import datetime

from prometheus_client import CollectorRegistry, Gauge, write_to_textfile

from netpick.diagnostics.codes import Code
from netpick.errors import create_error
from netpick.model import Diagnosis, group_by
from netpick.model.reports import BenchResult
from netpick.model.text import escape_control_characters
from netpick.output import saving

_BYTES_PER_GBIT = 1e9 / 8
_HELP_BY_METRIC = {
    "bench_success": "1 if the run completed and passed --min-gbit and --baseline.",
    "bench_complete": "1 if the run completed.",
    "bench_timestamp_seconds": "When the run ended.",
    "bench_duration_seconds": "How long the measurements took.",
    "bench_findings": "The number of findings with this diagnosis code.",
    "host_passed": "0 if the host is faulty or unreachable.",
    "link_measured": "0 if the link was in use by other traffic, and so has no other metrics.",
    "link_up": "0 if the link is broken.",
    "link_throughput_bytes_per_second": "TCP throughput from src to dst.",
    "link_baseline_throughput_bytes_per_second": "The throughput in the --baseline file.",
    "link_degraded_path_throughput_bytes_per_second": "The throughput of the slowest source port, if it is degraded.",
    "link_cpu_limited": "1 if a CPU limited the throughput, so that the link may be faster.",
    "link_rtt_median_seconds": "Median round-trip time.",
    "link_rtt_tail_seconds": "99th percentile of the round-trip time.",
    "link_retransmitted_segments": "TCP retransmits during the throughput sample, including those due to congestion.",
    "link_packet_loss_ratio": "The fraction of packets lost at 5% load, if the link was tested.",
    "rdma_link_up": "0 if the RDMA link is broken.",
    "rdma_link_throughput_bytes_per_second": "RDMA write throughput from src to dst.",
    "device_speed_bytes_per_second": "Negotiated link speed of an interface or RDMA port.",
    "device_new_errors": "The increase of its error counters during the run.",
}

type _Sample = tuple[str, dict[str, str], float | None]  # the metric, its labels, and its value if there is one


def check_writable(path: str) -> None:
    """Raise UsageError unless `path` can be replaced by renaming a new file in its directory."""
    saving.check_writable(path)
    target = _resolve_path(path)
    if not os.access(os.path.dirname(target), os.W_OK) or (os.path.exists(target) and not os.path.isfile(target)):
        fix = "Pass --prometheus a regular file in a writable directory, such as node_exporter's textfile directory."
        raise create_error(Diagnosis(Code.USAGE_FILE, f"{path} cannot be replaced atomically.", (fix,)))


def write_metrics(path: str, result: BenchResult) -> None:
    """Replace the file at `path` atomically with the metrics of `result`. Raises UsageError if that fails."""
    registry = CollectorRegistry()
    samples = [(name, labels, value) for name, labels, value in _generate_samples(result) if value is not None]
    for name, group in group_by(samples, lambda sample: sample[0]).items():
        gauge = Gauge(name, _HELP_BY_METRIC[name], list(group[0][1]), namespace="netpick", registry=registry)
        for _, labels, value in group:
            (gauge.labels(*map(escape_control_characters, labels.values())) if labels else gauge).set(value)
    try:
        write_to_textfile(_resolve_path(path), registry)
    except OSError as error:
        raise create_error(Diagnosis(Code.USAGE_FILE, f"{path} cannot be written: {error.strerror}.")) from None


def _resolve_path(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))  # a rename would replace a symlink itself


def _generate_samples(result: BenchResult) -> Iterator[_Sample]:
    yield "bench_success", {}, not result.failures
    yield "bench_complete", {}, not result.stopped
    yield "bench_timestamp_seconds", {}, datetime.fromisoformat(result.time).timestamp() if result.time else None
    yield "bench_duration_seconds", {}, result.seconds
    for code, group in group_by(dict.fromkeys((*result.findings, *result.failures)), lambda each: each.code).items():
        yield "bench_findings", {"code": code}, len(group)
    for has_passed, hosts in ((True, result.good_hosts), (False, result.bad_hosts)):
        for hostfile_line in hosts:
            yield "host_passed", {"host": hostfile_line.partition(" ")[0]}, has_passed
    yield from _generate_link_samples(result)
    for activity in result.devices:
        labels = {"host": result.nodes[activity.rank], "device": activity.status.name}
        yield "device_speed_bytes_per_second", labels, _convert_gbit(activity.status.mbit / 1000 or None)
        yield "device_new_errors", labels, sum(activity.new_errors.values()) if activity.status.errors else None


def _generate_link_samples(result: BenchResult) -> Iterator[_Sample]:
    def get_labels(src: int, dst: int, **other_labels: str) -> dict[str, str]:
        return {"src": result.nodes[src], "dst": result.nodes[dst], **other_labels}

    for link in result.in_use:
        yield "link_measured", get_labels(link.src, link.dst, network=link.network), False
    for link in result.links:
        labels = get_labels(link.src, link.dst, network=link.network)
        path_gbit = link.degraded_path.gbit_per_s if link.degraded_path else None
        yield "link_measured", labels, True
        yield "link_up", labels, not link.broken
        yield "link_throughput_bytes_per_second", labels, _convert_gbit(link.gbit_per_s)
        yield "link_baseline_throughput_bytes_per_second", labels, _convert_gbit(link.baseline_gbit_per_s)
        yield "link_degraded_path_throughput_bytes_per_second", labels, _convert_gbit(path_gbit)
        yield "link_cpu_limited", labels, link.cpu_limited
        yield "link_rtt_median_seconds", labels, _convert_ms(link.rtt_median_ms)
        yield "link_rtt_tail_seconds", labels, _convert_ms(link.rtt_p99_ms)
        yield "link_retransmitted_segments", labels, link.retransmits
        yield "link_packet_loss_ratio", labels, link.loss
    for rdma in result.rdma:
        labels = get_labels(rdma.src, rdma.dst, adapter=rdma.adapter, peer_adapter=rdma.peer_adapter)
        yield "rdma_link_up", labels, None if rdma.outcome == "not-checked" else rdma.outcome == "passed"
        yield "rdma_link_throughput_bytes_per_second", labels, _convert_gbit(rdma.gbit_per_s)


def _convert_gbit(gbit: float | None) -> float | None:
    return None if gbit is None else round(gbit * _BYTES_PER_GBIT)


def _convert_ms(milliseconds: float | None) -> float | None:
    return None if milliseconds is None else round(milliseconds / 1000, 6)
