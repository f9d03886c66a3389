"""The timing of `doctor`'s all-reduce. Its JSON is a released format: add fields with defaults, and remove none."""

from typing import Literal

from msgspec import Struct


class AllReduceSample(Struct, frozen=True):
    """The timing of one message size, with the definitions of nccl-tests. A GB is 10^9 bytes.

    Attributes:
        size_bytes: The size of each rank's tensor.
        latency_us: The mean time per all-reduce, on the slowest rank.
        algbw_gb_per_s: The algorithm bandwidth, which is the size divided by that time.
        busbw_gb_per_s: The bus bandwidth, which is the algorithm bandwidth times 2(n-1)/n for n ranks.
    """

    size_bytes: int
    latency_us: float
    algbw_gb_per_s: float
    busbw_gb_per_s: float


class AllReduceRun(Struct, frozen=True):
    """The result with one set of variables. It has `small` and `large` if it passed, and otherwise `errors`."""

    status: Literal["passed", "failed", "timed out"]
    small: AllReduceSample | None = None
    large: AllReduceSample | None = None
    errors: tuple[str, ...] = ()  # each starts with the names of its nodes


class AllReduceTiming(Struct, frozen=True):
    """The timed all-reduces, with one rank per node.

    Attributes:
        with_netpick: The run with netpick's variables, or None if nothing was timed.
        without_netpick: The run with the job's own variables, or None if there was only one run.
        skip_reason: Why the first of those two that is None was not timed.
    """

    with_netpick: AllReduceRun | None = None
    without_netpick: AllReduceRun | None = None
    skip_reason: str = ""


def compute_sample(size_bytes: int, operation_s: float, rank_count: int) -> AllReduceSample:
    """Return the sample for an all-reduce of `size_bytes` among `rank_count` ranks that took `operation_s`."""
    algbw = size_bytes / operation_s / 1e9
    return AllReduceSample(size_bytes, operation_s * 1e6, algbw, algbw * 2 * (rank_count - 1) / rank_count)
