"""The inputs that all parts of one process's rendezvous share."""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct, field

from netpick.launch import Launch
from netpick.model import ParticipantInfo
from netpick.net.event_loop import EventLoop
from netpick.output import log
from netpick.rendezvous.join_timer import JoinTimer, WaitStatusProvider
from netpick.rendezvous.messages import RequestType
from netpick.rendezvous.timeouts import DEFAULT_TIMEOUTS, RendezvousTimeouts
from netpick.store.tls import TlsContexts

__all__ = ["JoinTimer", "RendezvousContext", "RequestHandlers"]

RequestHandlers = Mapping[RequestType[Any, Any], Callable[[Any], object]]


class RendezvousContext(Struct, frozen=True):
    """This process's identity, launch, request handlers and timeouts. The state machines never use `loop`."""

    loop: EventLoop
    launch: Launch
    participant_info: ParticipantInfo
    handlers: RequestHandlers
    join_timer: JoinTimer
    is_diagnostic: bool = False  # `doctor` or `bench`, which must not disturb a job that holds the master port
    timeouts: RendezvousTimeouts = field(default_factory=lambda: DEFAULT_TIMEOUTS)
    tls: TlsContexts | None = None  # for every store connection, if the job's own store uses TLS

    @property
    def is_watch(self) -> bool:
        return self.participant_info.purpose.startswith("watch")

    @property
    def is_doctor(self) -> bool:
        return self.participant_info.purpose.startswith("doctor")

    @property
    def peer_timeout_s(self) -> float:
        """How long a peer or the store may be unresponsive after the join phase."""
        return min(max(self.join_timer.timeout_s, self.timeouts.min_peer_s), self.timeouts.max_peer_s)

    @property
    def liveness_interval_s(self) -> float:
        """How often the leader and the participants check on each other.

        The interval grows with the job's size, so that the load on the store stays constant.
        """
        return min(0.5 + self.launch.ranks.size / 200, self.peer_timeout_s / 3)

    def check_join_timeout(
        self, now: float, get_status: WaitStatusProvider, grace_s: float = 0.0, log_progress: bool = True
    ) -> None:
        """Raise the diagnosis from `get_status` once the join deadline and `grace_s` have passed.

        Until then, log a progress notice whenever one is due, if `log_progress` is set. A diagnosis is logged
        once, and after that only its lines that have changed.
        """
        self.join_timer.check_deadline(now, get_status, grace_s)
        notice = self.join_timer.poll_notice(now, self.timeouts)
        if notice is None or not log_progress:
            return
        status = get_status(notice.elapsed_s)
        if notice.is_warning(status) and (diagnosis := self.join_timer.take_unreported(status.diagnosis, notice)):
            log.warn(diagnosis, "still waiting: ")
        elif notice.is_scheduled:
            log.info(f"still waiting for {status.waiting_for} ({notice.elapsed_s:.0f} s so far).")
