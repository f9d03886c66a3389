"""The state and the counters of a node's network interfaces and RDMA ports. Reports save them: keep the keys."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class DeviceStatus:
    """One reading of a network interface or an RDMA port.

    Attributes:
        name: The interface's name, or the RDMA port's as in NCCL_IB_HCA.
        is_rdma: Whether it is an RDMA port.
        is_up: Whether it is enabled and has a carrier. For an RDMA port, whether it is ACTIVE.
        mbit: The negotiated link speed, or 0 if it is unknown or the device is virtual.
        addresses: Its IP addresses.
        mac: Its hardware address, or "" if it has none.
        mtu: Its MTU, or 0 if unknown.
        driver: The kernel driver's name, or "" for a virtual device.
        interface: For a RoCE port, the interface that shares its link. That one's counters omit RDMA traffic.
        rx_bytes, tx_bytes: The traffic since the counters were reset, or None if they are not readable.
        errors: The counters that stay constant on a healthy link, however loaded it is, by the kernel's names.
        drops: The counters that congestion or unwanted packets also raise.
    """

    name: str
    is_rdma: bool = False
    is_up: bool = True
    mbit: int = 0
    addresses: tuple[str, ...] = ()
    mac: str = ""
    mtu: int = 0
    driver: str = ""
    interface: str = ""
    rx_bytes: int | None = None
    tx_bytes: int | None = None
    errors: dict[str, int] = field(default_factory=dict, hash=False)
    drops: dict[str, int] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class DeviceActivity:
    """How one device's counters changed between two readings.

    Attributes:
        rank: The node rank.
        status: The second reading.
        seconds: The time between the readings.
        rx_gbit_per_s, tx_gbit_per_s: The mean traffic, or None if the counters are not readable.
        new_errors, new_drops: The increase of each counter in `status.errors` and `status.drops` that rose.
    """

    rank: int
    status: DeviceStatus
    seconds: float = 0.0
    rx_gbit_per_s: float | None = None
    tx_gbit_per_s: float | None = None
    new_errors: dict[str, int] = field(default_factory=dict, hash=False)
    new_drops: dict[str, int] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class DeviceSnapshot:
    """All of a node's devices, read at `monotonic_s` on that node's monotonic clock."""

    monotonic_s: float
    devices: tuple[DeviceStatus, ...]


def compute_activity(rank: int, before: DeviceSnapshot, after: DeviceSnapshot) -> list[DeviceActivity]:
    """Return the activity of each device of node `rank` that is in both `before` and `after`."""
    seconds = after.monotonic_s - before.monotonic_s
    earlier = {(device.name, device.is_rdma): device for device in before.devices}

    def compute_gbit(start_bytes: int | None, end_bytes: int | None) -> float | None:
        if start_bytes is None or end_bytes is None or end_bytes < start_bytes or seconds <= 0:
            return None
        return round((end_bytes - start_bytes) * 8 / seconds / 1e9, 6)

    return [
        DeviceActivity(
            rank,
            end,
            round(seconds, 3),
            compute_gbit(start.rx_bytes, end.rx_bytes),
            compute_gbit(start.tx_bytes, end.tx_bytes),
            _compute_increases(start.errors, end.errors),
            _compute_increases(start.drops, end.drops),
        )
        for end in after.devices
        if (start := earlier.get((end.name, end.is_rdma)))
    ]


def _compute_increases(before: dict[str, int], after: dict[str, int]) -> dict[str, int]:
    return {name: count - before[name] for name, count in after.items() if count > before.get(name, count)}
