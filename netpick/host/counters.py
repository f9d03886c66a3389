"""Reads the link state, speed and counters of this node's interfaces and RDMA ports. It sends nothing."""

import contextlib
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import psutil

from netpick.host import fabric, interfaces
from netpick.host.files import read_text_or_empty
from netpick.model import Interface
from netpick.model.device_status import DeviceSnapshot, DeviceStatus
from netpick.model.rdma import RdmaPort

# rx_errors is left out: several drivers add buffer overruns to it, which a throughput test causes on a healthy link.
_INTERFACE_ERRORS = (
    *(f"statistics/{name}" for name in ("rx_crc_errors", "rx_frame_errors", "tx_carrier_errors")),
    "carrier_down_count",
)
_INTERFACE_DROPS = tuple(
    f"statistics/{name}" for name in ("rx_errors", "tx_errors", "rx_dropped", "tx_dropped", "rx_missed_errors")
)
_RDMA_ERRORS = tuple(
    f"counters/{name}"
    for name in ("symbol_error", "port_rcv_errors", "link_downed", "link_error_recovery", "local_link_integrity_errors")
)
_RDMA_DROPS = (
    "counters/port_xmit_discards",
    *(f"hw_counters/{name}" for name in ("out_of_buffer", "out_of_sequence", "packet_seq_err")),
    *(f"hw_counters/{name}" for name in ("local_ack_timeout_err", "retry_exceeded_err", "completer_retry_err")),
)
_VIRTUAL_DEVICE_MBIT = 10000  # what every veth and tun reports. A macvlan or ipvlan has its parent's real speed.
_BYTES_PER_RDMA_DATA_UNIT = 4  # port_rcv_data and port_xmit_data count 32-bit words
# A peer's decoder accepts numbers below 2**53. A counter that wraps there gives one interval without a value.
_COUNTER_MODULUS = 2**52


def read_snapshot() -> DeviceSnapshot:
    """Return the status of every interface that has an address, and of every RDMA port."""
    node_interfaces = interfaces.list_interfaces()
    rdma_ports = fabric.read_inventory({}).ports
    traffic, mac_addresses = {}, {}
    with contextlib.suppress(OSError):  # a sandbox may hide them
        mac_addresses = {
            name: entry.address
            for name, entries in psutil.net_if_addrs().items()
            for entry in entries
            if entry.family == psutil.AF_LINK
        }
        traffic = psutil.net_io_counters(pernic=True, nowrap=False)  # nowrap would keep state in the user's psutil
    monotonic_s = time.monotonic()
    return DeviceSnapshot(
        monotonic_s,
        (
            *map(_read_rdma_port, rdma_ports),
            *(_read_interface(interface, mac_addresses, traffic) for interface in node_interfaces),
        ),
    )


def get_link_mbit(interface: Interface) -> int:
    """Return the negotiated link speed of `interface`, or 0 if it is unknown or only a virtual device's constant."""
    return interface.mbit or (0 if interface.sysfs_mbit == _VIRTUAL_DEVICE_MBIT else interface.sysfs_mbit)


def _read_interface(interface: Interface, mac_addresses: dict[str, str], traffic: dict[str, Any]) -> DeviceStatus:
    """Return the status of `interface`. An alias such as eth0:1 has that of its device."""
    device = interface.name if interface.name in traffic else interface.name.partition(":")[0]
    directory = fabric.ROOT / "sys/class/net" / device
    driver_symlink = directory / "device/driver"
    device_traffic = traffic.get(device)
    return DeviceStatus(
        name=interface.name,
        is_up=interface.is_up,
        mbit=get_link_mbit(interface),
        addresses=interface.addresses,
        mac=mac_addresses.get(device, ""),
        mtu=interface.mtu,
        driver=driver_symlink.resolve().name if driver_symlink.exists() else "",
        rx_bytes=device_traffic.bytes_recv % _COUNTER_MODULUS if device_traffic else None,
        tx_bytes=device_traffic.bytes_sent % _COUNTER_MODULUS if device_traffic else None,
        errors=_read_counters(directory, _INTERFACE_ERRORS),
        drops=_read_counters(directory, _INTERFACE_DROPS),
    )


def _read_rdma_port(port: RdmaPort) -> DeviceStatus:
    directory = fabric.ROOT / "sys/class/infiniband" / port.device / "ports" / str(port.number)
    return DeviceStatus(
        name=port.name,
        is_rdma=True,
        is_up=port.state == "ACTIVE",
        mbit=round(port.gbit * 1000) if port.pci else 0,
        driver=port.driver,
        interface=read_text_or_empty(directory / "gid_attrs/ndevs/0") if port.is_roce else "",
        rx_bytes=_read_rdma_bytes(directory, "port_rcv_data", ("rx_bytes", "rcvd_bytes")),
        tx_bytes=_read_rdma_bytes(directory, "port_xmit_data", ("tx_bytes", "sent_bytes")),
        errors=_read_counters(directory, _RDMA_ERRORS),
        drops=_read_counters(directory, _RDMA_DROPS),
    )


def _read_rdma_bytes(directory: Path, standard_name: str, driver_names: Iterable[str]) -> int | None:
    """Return InfiniBand's counter `standard_name` in bytes, or else the first of the driver's own `driver_names`."""
    if words := _read_counters(directory / "counters", [standard_name]):
        return words[standard_name] * _BYTES_PER_RDMA_DATA_UNIT % _COUNTER_MODULUS
    return next(iter(_read_counters(directory / "hw_counters", driver_names).values()), None)


def _read_counters(directory: Path, relative_paths: Iterable[str]) -> dict[str, int]:
    """Return the value of each of `relative_paths` under `directory` that holds a number, by file name."""
    texts = {Path(path).name: read_text_or_empty(directory / path) for path in relative_paths}
    return {name: int(text) % _COUNTER_MODULUS for name, text in texts.items() if text.isdecimal()}
