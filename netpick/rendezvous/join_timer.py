"""The join deadline and the schedule of progress notices. No I/O: the caller supplies the time."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

from netpick.diagnostics.codes import Code
from netpick.errors import create_error
from netpick.model import Diagnosis
from netpick.rendezvous.messages import WaitStatus
from netpick.rendezvous.timeouts import RendezvousTimeouts

# Returns what the process is waiting for, given the elapsed seconds. It can be expensive, so it is called on demand.
WaitStatusProvider = Callable[[float], WaitStatus]

_NOTICE_BACKOFF_FACTOR = 3  # from the second notice on, the next interval is this multiple of the elapsed time
_STATUS_POLL_INTERVAL_S = 1.0  # from the second notice on, so that a new diagnosis need not wait for the next notice
_MIN_REMAINING_FOR_NOTICE_S = 0.5  # closer to the deadline, a notice would only repeat the error


class ProgressNotice(NamedTuple):
    """A "still waiting" log line that is due."""

    elapsed_s: float
    is_first: bool
    is_scheduled: bool = True  # if not, it is due only for a diagnosis with a new code

    def is_warning(self, status: WaitStatus) -> bool:
        """Return whether to log the whole diagnosis of `status`, instead of one informational line.

        Most failures can be transient while nodes start, so the first notice is informational. A master address that
        refers to this node itself is not transient.
        """
        return status.has_evidence and (not self.is_first or status.diagnosis.code == Code.RENDEZVOUS_LOOPBACK)


class JoinTimer:
    """Tracks the user's `timeout` for all ranks to join, starting at `now`.

    With `idle_timeout_s`, the deadline is instead that long after the last call of `record_progress`.
    """

    def __init__(self, timeout_s: float, now: float, idle_timeout_s: float | None = None) -> None:
        self.timeout_s = timeout_s
        self.deadline = now + min(timeout_s, idle_timeout_s or timeout_s)
        self._idle_timeout_s = idle_timeout_s
        self._started_at = now
        self._next_notice_s: float | None = None  # in elapsed time; None before the first notice
        self._next_poll_s = math.inf  # in elapsed time
        self._reported_lines: dict[str, tuple[str, ...]] = {}  # of the latest diagnosis with each code

    def get_elapsed_s(self, now: float) -> float:
        """Return the time spent waiting until `now`, without excluded time."""
        return now - self._started_at

    def exclude_time(self, duration_s: float) -> None:
        """Do not count `duration_s` towards the timeout or the elapsed time."""
        self._started_at += duration_s
        self.deadline += duration_s

    def extend_deadline(self, min_deadline: float) -> None:
        """Move the deadline to `min_deadline`, if that is later."""
        self.deadline = max(self.deadline, min_deadline)

    def record_progress(self, now: float) -> None:
        """Restart the idle timeout, if there is one, because a rank has arrived or the leader is still waiting."""
        if self._idle_timeout_s:
            self.extend_deadline(min(now + self._idle_timeout_s, self._started_at + self.timeout_s))

    def check_deadline(self, now: float, get_status: WaitStatusProvider, grace_s: float = 0.0) -> None:
        """Raise the diagnosis from `get_status` if `now` is at least `grace_s` past the deadline."""
        if now >= self.deadline + grace_s:
            raise create_error(get_status(self.get_elapsed_s(self.deadline)).diagnosis)

    def poll_notice(self, now: float, timeouts: RendezvousTimeouts) -> ProgressNotice | None:
        """Return the notice that is due at `now`, if any, and schedule the next one."""
        elapsed_s = self.get_elapsed_s(now)
        is_first = self._next_notice_s is None
        due_s = timeouts.first_notice_s if self._next_notice_s is None else self._next_notice_s
        if elapsed_s < min(due_s, self._next_poll_s) or self.deadline - now < _MIN_REMAINING_FOR_NOTICE_S:
            return None
        if not is_first:
            self._next_poll_s = elapsed_s + _STATUS_POLL_INTERVAL_S
        if elapsed_s < due_s:
            return ProgressNotice(elapsed_s, is_first, is_scheduled=False)
        if is_first:
            interval_s = timeouts.second_notice_s - timeouts.first_notice_s
        else:
            interval_s = min(_NOTICE_BACKOFF_FACTOR * elapsed_s, timeouts.max_notice_interval_s)
        self._next_notice_s = elapsed_s + interval_s
        return ProgressNotice(elapsed_s, is_first)

    def take_unreported(self, diagnosis: Diagnosis, notice: ProgressNotice) -> Diagnosis | None:
        """Return the part of `diagnosis` that `notice` should log, if any, and record it as reported."""
        reported_lines = self._reported_lines.get(diagnosis.code)
        if reported_lines is not None and not notice.is_scheduled:
            return None
        self._reported_lines[diagnosis.code] = diagnosis.lines
        if reported_lines is None:
            return diagnosis
        new_lines = tuple(line for line in diagnosis.lines if line not in reported_lines)
        return dataclasses.replace(diagnosis, lines=new_lines) if new_lines else None
