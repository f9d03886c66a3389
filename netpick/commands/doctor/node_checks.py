"""Checks that need no second node, as in a scheduler's prolog: link state, link speed and shared memory."""

import shutil
from collections.abc import Iterable, Mapping

from msgspec import Struct

from netpick.diagnostics.codes import Code
from netpick.host import gpus
from netpick.host.counters import get_link_mbit
from netpick.model import Diagnosis, Endpoint, Node, ProbeResults, addresses, group_by
from netpick.model.doctor_report import CheckResults
from netpick.model.text import format_list, format_throughput
from netpick.rendezvous import LeaderSession, RequestType
from netpick.selection.candidates import matches_interfaces_option

# NCCL's segments take 4 to 10 MiB each. Docker's default of 64 MiB is enough for two GPUs, and not for four (nccl#525).
_SHM_MIB_PER_GPU = 32
_TYPICAL_GPU_COUNT = 8


class SharedMemory(Struct, frozen=True):
    """A node's /dev/shm. `free_mib` is None if there is none, or NCCL_SHM_DISABLE is set."""

    free_mib: int | None = None
    gpu_count: int = 0


READ_SHARED_MEMORY = RequestType("shared-memory", bool, SharedMemory)  # the body is unused


def read_shared_memory(environ: Mapping[str, str]) -> SharedMemory:
    """Return this node's free shared memory, and the number of GPUs that a job with `environ` would use."""
    if environ.get("NCCL_SHM_DISABLE", "").strip() == "1":
        return SharedMemory()
    try:
        return SharedMemory(shutil.disk_usage("/dev/shm").free >> 20, gpus.count_visible_gpus(environ))
    except OSError:
        return SharedMemory()


def check_shared_memory(session: LeaderSession, results: ProbeResults) -> CheckResults:
    """Check /dev/shm on every node, if the job would use NCCL."""
    if results.backend != "nccl":
        return CheckResults()
    replies = session.broadcast_request(READ_SHARED_MEMORY, True)
    return diagnose_shared_memory((results.nodes[index].name, reply) for index, reply in replies.items())


def diagnose_shared_memory(memory_by_node: Iterable[tuple[str, SharedMemory]]) -> CheckResults:
    """Return `node-shm-small` for the nodes in `memory_by_node`, as (name, memory), that have too little."""
    shortages = [
        (name, memory.free_mib, required_mib)
        for name, memory in memory_by_node
        if memory.free_mib is not None
        and memory.free_mib < (required_mib := _SHM_MIB_PER_GPU * (memory.gpu_count or _TYPICAL_GPU_COUNT))
    ]
    if not shortages:
        return CheckResults()
    node_names = tuple(name for name, _, _ in shortages)
    name, free_mib, required_mib = shortages[0]
    lines = (
        f"It has {free_mib} MiB free on {name}. NCCL may need {required_mib} MiB, or {_SHM_MIB_PER_GPU} for each GPU.",
        "NCCL fails with 'Error while creating shared memory segment' when it is full.",
        "Start the container with --shm-size=1g, mount a memory-backed emptyDir there, or delete stale files.",
    )
    headline = f"/dev/shm is too small for NCCL on {format_list(node_names)}."
    return CheckResults((Diagnosis(Code.NODE_SHM_SMALL, headline, lines, node_names),))


def check_links(node: Node, physical_names: Iterable[str]) -> CheckResults:
    """Check the state of the interfaces of `node`, and their speed against its `min_gbit`.

    If the `interfaces` option names some, each of those must pass. Otherwise the fastest interface or RDMA port must.
    `physical_names` are the interfaces that have a driver: a virtual one, such as docker0, is often down.
    """
    are_named = any(not pattern.startswith("!") for pattern in node.options.interface_patterns)
    selected = [
        interface
        for interface in node.interfaces
        if any(
            not addresses.is_local_only(address) and matches_interfaces_option(node, Endpoint(interface, address))
            for address in interface.addresses
        )
    ]
    by_state = group_by(selected, lambda interface: interface.is_up)
    required_names = {interface.name for interface in selected} if are_named else set(physical_names)
    down = [_diagnose_down_link(node, each.name) for each in by_state.get(False, []) if each.name in required_names]
    if not node.options.min_gbit:
        return CheckResults(tuple(down))
    if down and are_named:
        return CheckResults(tuple(down[1:]), fault=down[0])

    gbit_by_name = {interface.name: get_link_mbit(interface) / 1000 for interface in by_state.get(True, [])}
    if not are_named:
        gbit_by_name |= {port.name: port.gbit for port in node.rdma.inventory.ports if port.state == "ACTIVE"}
    return CheckResults(tuple(down)) + _check_link_speeds(node, gbit_by_name, are_named)


def _check_link_speeds(node: Node, gbit_by_name: Mapping[str, float], must_all_pass: bool) -> CheckResults:
    """Compare the links in `gbit_by_name`, in which 0 is an unknown speed, with the `min_gbit` of `node`."""
    min_gbit = node.options.min_gbit
    threshold = f"--min-gbit {min_gbit:g}"
    slow = {name: gbit for name, gbit in gbit_by_name.items() if 0 < gbit < min_gbit}
    unknown_names = [name for name, gbit in gbit_by_name.items() if not gbit]
    if not must_all_pass and any(gbit >= min_gbit for gbit in gbit_by_name.values()):
        return CheckResults()
    if not gbit_by_name:
        headline = f"no interface of {node.name} is up with an address, so none reaches {threshold}."
        lines = ("Check its cables and its switch ports.",)
        return CheckResults(fault=Diagnosis(Code.NODE_LINK_DOWN, headline, lines, (node.name,)))
    if slow:
        name = min(slow, key=slow.__getitem__) if must_all_pass else max(slow, key=slow.__getitem__)
        headline = f"{name} on {node.name} has a link speed of {format_throughput(slow[name])}, below {threshold}."
        advice = (
            "No job can be faster than the negotiated speed." if must_all_pass else "No link reports a higher speed.",
            "Check the cable, the transceiver and the switch port's speed.",
        )
        return CheckResults(fault=Diagnosis(Code.NODE_LINK_SLOW, headline, advice, (node.name,), name))
    if unknown_names:
        note = f"{threshold}: the link speed of {format_list(unknown_names)} is unknown. `netpick bench` measures it."
        return CheckResults(not_checked=(note,), is_threshold_unchecked=True)
    return CheckResults()


def _diagnose_down_link(node: Node, name: str) -> Diagnosis:
    lines = ("It has an address, but is disabled or has no carrier.", "Check its cable and its switch port.")
    return Diagnosis(Code.NODE_LINK_DOWN, f"{name} is down on {node.name}.", lines, (node.name,), name)
