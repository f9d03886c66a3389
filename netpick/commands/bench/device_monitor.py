"""Reads the nodes' counters while `bench` itself sends nothing, which shows other traffic and rising error counts."""

import time

from netpick.host import counters
from netpick.model.device_status import DeviceActivity, DeviceSnapshot, DeviceStatus, compute_activity
from netpick.net.event_loop import EventLoop
from netpick.rendezvous import LeaderSession, RequestHandlers, RequestType

_READ_DEVICES = RequestType("read-devices", float, tuple[DeviceSnapshot, DeviceSnapshot])  # the seconds between them
_SHORT_INTERVAL_S = 0.025
_LONG_INTERVAL_S = 1.0  # a training step communicates in bursts
_DRAIN_S = 0.05  # a switch's queue may still hold packets of the last test
_MAX_IDLE_GBIT = 0.005  # the control messages of the run itself stay below this
_READ_TIMEOUT_S = 5.0  # some drivers query the adapter's firmware for each counter

type _GbitByDevice = dict[tuple[int, str], float]  # by node index and device name


def create_handlers(loop: EventLoop) -> RequestHandlers:
    """Return the handler that every node needs for a `DeviceMonitor`."""

    def read_devices(interval_s: float) -> tuple[DeviceSnapshot, DeviceSnapshot]:
        before = counters.read_snapshot()
        if not interval_s:
            return before, before
        loop.run_until(time.monotonic() + min(interval_s, _LONG_INTERVAL_S))
        return before, counters.read_snapshot()

    return {_READ_DEVICES: read_devices}


class DeviceMonitor:
    """Watches the devices named `interface_names`, and all RDMA ports. `ranks` has the node ranks by node index."""

    def __init__(self, session: LeaderSession, ranks: list[int], interface_names: set[str]) -> None:
        self._session = session
        self._ranks = ranks
        self._interface_names = interface_names
        self._first_snapshots: dict[int, DeviceSnapshot] = {}
        self._last_snapshots: dict[int, DeviceSnapshot] = {}
        self._other_gbit: _GbitByDevice = {}

    def observe_initial_traffic(self) -> None:
        """Take the first reading. It is brief, unless it shows traffic."""
        if max(self._read_traffic(_SHORT_INTERVAL_S).values(), default=0) > _MAX_IDLE_GBIT:
            self.observe_traffic()

    def observe_traffic(self) -> None:
        """Watch the idle links for a second. Each device keeps the highest traffic of any such call."""
        time.sleep(_DRAIN_S)
        for device, gbit in self._read_traffic(_LONG_INTERVAL_S).items():
            self._other_gbit[device] = max(self._other_gbit.get(device, 0.0), gbit)

    def read_final_counters(self) -> None:
        self._read_traffic(0.0)

    def get_other_gbit(self, node_index: int, device: str) -> float:
        """Return the other traffic that was observed on `device` in its busier direction, or 0 if it is negligible."""
        gbit = self._other_gbit.get((node_index, device), 0.0)
        return gbit if gbit > _MAX_IDLE_GBIT else 0.0

    def list_rdma_ports(self) -> list[tuple[int, DeviceStatus]]:
        """Return each RDMA port with its node's index."""
        snapshots = self._last_snapshots.items()
        return [(index, device) for index, snapshot in snapshots for device in snapshot.devices if device.is_rdma]

    def list_activities(self) -> tuple[DeviceActivity, ...]:
        """Return how the counters changed from the first reading to the last, in rank order."""
        return tuple(
            activity
            for index in sorted(self._last_snapshots, key=self._ranks.__getitem__)
            for activity in self._compute_activity(index, self._first_snapshots[index], self._last_snapshots[index])
        )

    def _compute_activity(self, index: int, before: DeviceSnapshot, after: DeviceSnapshot) -> list[DeviceActivity]:
        activities = compute_activity(self._ranks[index], before, after)
        return [each for each in activities if each.status.is_rdma or each.status.name in self._interface_names]

    def _read_traffic(self, interval_s: float) -> _GbitByDevice:
        """Return each device's Gbit/s over `interval_s`. That of a RoCE port also counts for its interface."""
        traffic: _GbitByDevice = {}
        replies = self._session.broadcast_request(_READ_DEVICES, interval_s, interval_s + _READ_TIMEOUT_S)
        for index, (before, after) in replies.items():
            self._first_snapshots.setdefault(index, before)
            self._last_snapshots[index] = after
            for activity in self._compute_activity(index, before, after):
                gbit = max(activity.rx_gbit_per_s or 0.0, activity.tx_gbit_per_s or 0.0)
                for name in filter(None, (activity.status.name, activity.status.interface)):
                    traffic[index, name] = max(traffic.get((index, name), 0.0), gbit)
        return traffic
