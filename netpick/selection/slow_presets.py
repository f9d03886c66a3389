"""Finds, at launch, a preset that excludes an evidently faster network. `doctor` measures every network instead.

A site may exclude a network on purpose, so the evidence is the link speeds, which cost no traffic. Only where those are
inconclusive, and the rendezvous itself ran over the other network, are the two sampled.
"""

from collections.abc import Sequence

from netpick.model import Diagnosis, Interface, Network
from netpick.model.probe_requests import ConnectivityRequest, Plan, ProbeSteps
from netpick.model.text import format_network_names, format_throughput
from netpick.selection import warnings
from netpick.selection.backend_selector import BackendSelection
from netpick.selection.sampling import Sampler
from netpick.selection.search import ConnectivityIndex

_MIN_SPEEDUP = 4
_WIRELESS_PREFIX = "wl"  # the kernel's wlan0, and systemd's wlp2s0, wlo1 and wlx...
_TYPICAL_WIRELESS_MBIT = 250  # Wi-Fi reports no link speed, and two stations share the medium
_VIRTUAL_DEVICE_MBIT = 10_000  # what a tunnel or a veth reports, whatever it carries
_CONNECT_TIMEOUT_S = 0.25  # only a warning depends on it


def find_slow_preset(
    sampler: Sampler, selection: BackendSelection, networks: Sequence[Network]
) -> ProbeSteps[Diagnosis | None]:
    """Return a warning if one of `networks` that the presets exclude is much faster than `selection.plan`."""
    preset_mbit = sum(_get_reported_mbit(network) for network in selection.networks)
    allowed_endpoints = selection.search_result.allowed_endpoints
    candidates = [
        network
        for network in networks
        if _get_reported_mbit(network) > preset_mbit
        and _is_direct(network)
        and any(each not in allowed for each, allowed in zip(network.endpoints, allowed_endpoints, strict=True))
    ]
    store_address = sampler.results.nodes[1].store_connection.store_address
    preset_is_known = all(map(_get_reported_mbit, selection.networks))
    for network in sorted(candidates, key=_get_reported_mbit, reverse=True):
        is_real_speed = network.mbit or _get_reported_mbit(network) != _VIRTUAL_DEVICE_MBIT
        if is_real_speed and preset_is_known:
            if _get_reported_mbit(network) >= _MIN_SPEEDUP * preset_mbit:
                return _build_link_speed_warning(sampler, selection.networks, preset_mbit, network)
        elif network.endpoints[0].address == store_address:
            return (yield from _compare_throughput(sampler, selection.plan, network))
    return None


def _is_direct(network: Network) -> bool:
    """Return whether the addresses and routes of `network` indicate that it connects all nodes."""
    has_defect = network.duplicate_address_nodes or network.misrouted_nodes or network.is_link_local
    return network.is_single_subnet and not has_defect


def _is_wireless(interface: Interface) -> bool:
    return interface.name.startswith(_WIRELESS_PREFIX)


def _get_reported_mbit(network: Network) -> int:
    """Return the lowest link speed on `network`, or 0 if one is unknown."""
    return min(
        _TYPICAL_WIRELESS_MBIT if _is_wireless(interface) else interface.mbit or interface.sysfs_mbit
        for interface, *_ in network.endpoints
    )


def _build_link_speed_warning(sampler: Sampler, preset_plan: Plan, preset_mbit: int, network: Network) -> Diagnosis:
    uses_wifi = any(_is_wireless(endpoint.interface) for each in preset_plan for endpoint in each.endpoints)
    preset_speed = "is Wi-Fi" if uses_wifi else f"reports {format_throughput(preset_mbit / 1000)}"
    comparison = (
        f"{network.label} reports a link speed of {format_throughput(_get_reported_mbit(network) / 1000)}, "
        f"and {format_network_names(preset_plan)} {preset_speed}."
    )
    return warnings.build_slow_preset_warning(sampler, preset_plan, (network,), comparison)


def _compare_throughput(sampler: Sampler, preset_plan: Plan, network: Network) -> ProbeSteps[Diagnosis | None]:
    """Sample `network` and `preset_plan` on a few links, and return a warning if `network` is much faster."""
    connectivity = ConnectivityIndex(sampler.results, sampler.backend)
    if connectivity.get_status(network) == "unchecked":
        yield ConnectivityRequest((network,), sampler.backend, False, "settled", _CONNECT_TIMEOUT_S)
    if connectivity.get_status(network) != "works":
        return None
    yield from sampler.sample_subset((network,))
    yield from sampler.sample_subset(preset_plan)
    threshold_gbit = sampler.get_throughput((network,)).gbit / _MIN_SPEEDUP
    yield from sampler.confirm_throughput(preset_plan, threshold_gbit)
    if not 0 < sampler.get_throughput(preset_plan).gbit < threshold_gbit:
        return None
    return warnings.build_slow_preset_warning(sampler, preset_plan, (network,))
