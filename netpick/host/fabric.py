"""Reads this node's RDMA ports, the PCI topology of its adapters and GPUs, and NCCL's network plugin.

It only reads files, and opens no device.
"""

import glob
import ipaddress
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from netpick.host.files import read_text_or_empty
from netpick.model.rdma import Gid, PciLocation, RdmaInventory, RdmaPort

ROOT = Path("/")  # tests replace this with a directory that holds a fake sysfs
_SYSTEM_LIBRARY_DIRECTORIES = ("/usr/lib64", "/usr/lib")
_PLUGIN_STEMS = ("libnccl-net", "librccl-net")
_PCI_ADDRESS = r"\w{4,5}:\w\w:\w\w\.\d"
_MAX_GID_COUNT = 256  # a queue pair's GID index is one byte
_CAP_IPC_LOCK = 1 << 14
_UNLIMITED_MEMLOCK_BYTES = 1 << 50
_NVIDIA_VENDOR_ID = "0x10de"
_AMD_VENDOR_ID = "0x1002"
_GPU_PCI_CLASSES = ("0x0300", "0x0302", "0x0380", "0x1200")
_NVSWITCH_PCI_CLASS = "0x0680"
_HGX_BLACKWELL_DEVICE_IDS = ("0x2901", "0x3182")  # B200 and B300, whose NVSwitches are not on the PCI bus
_PEER_MEMORY_PATTERNS = ("sys/kernel/mm/memory_peers/*", "sys/module/nvidia_peermem/version", "dev/kfd")
_GPU_LIST_VARIABLES = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES")  # Slurm renumbers the last
_PCI_EFFICIENCY = 0.75  # the fraction of a PCI link's transfer rate that NCCL counts as payload

type _SwitchesByAddress = Mapping[str, tuple[str, ...]]  # the PCI switches above each device


def read_inventory(environ: Mapping[str, str]) -> RdmaInventory:
    """Return this node's RDMA inventory under `environ`. GPUs and limits are read only if it has RDMA ports."""
    declared_switches = _read_topology_file(environ)
    port_directories = sorted(ROOT.glob("sys/class/infiniband/*/ports/*"))
    inventory = RdmaInventory(
        is_populated=True,
        ports=tuple(_read_port(directory, declared_switches) for directory in port_directories),
        slingshot=_matches_any_path("dev/cxi[0-9]*"),
        plugin_file=next(filter(os.path.isfile, _generate_plugin_paths(environ)), ""),
    )
    if not inventory.ports:
        return inventory
    gpu_directories, has_nvswitch = _find_gpus()
    has_dma_buf = "Open Kernel" in read_text_or_empty(ROOT / "proc/driver/nvidia/version")
    has_imex = _matches_any_path("dev/nvidia-caps-imex-channels/*") and environ.get("NCCL_MNNVL_ENABLE") != "0"
    return replace(
        inventory,
        memlock=_read_memlock_limit(),
        probe_error="NCCL_IBVERBS_LIB names another library" if environ.get("NCCL_IBVERBS_LIB") else "",
        gpus=tuple(_read_pci_location(directory, declared_switches) for directory in gpu_directories),
        assigned_gpus=_parse_assigned_gpus(environ),
        gpu_direct=has_dma_buf or any(map(_matches_any_path, _PEER_MEMORY_PATTERNS)),
        nvswitch=has_nvswitch,
        multi_node_nvlink=has_imex and not has_nvswitch,
    )


def read_numa_nodes(environ: Mapping[str, str], names: Sequence[str]) -> tuple[dict[str, str], tuple[str, ...]]:
    """Return the NUMA nodes of the interfaces in `names` and of the assigned GPUs, as NCCL sees them under `environ`.

    Both are empty if all of those share one NUMA node, or if there is no GPU.
    """
    declared_nodes, declared_gpus = _parse_declared_numa_nodes(_read_topology_xml(environ))

    def read_numa_node(directory: Path) -> str:
        return declared_nodes.get(directory.name) or read_text_or_empty(directory / "numa_node")

    interface_nodes = {}
    for name in names:
        # A virtio NIC is a child of its PCI device. A bond or a VLAN has none.
        pci_path = re.match(rf".*/{_PCI_ADDRESS}", os.path.realpath(ROOT / "sys/class/net" / name / "device"))
        interface_nodes[name] = declared_nodes.get(name) or (read_numa_node(Path(pci_path[0])) if pci_path else "")
    if not declared_nodes and set(interface_nodes.values()) <= {"", "-1"}:
        return {}, ()
    gpu_nodes = list(map(read_numa_node, _find_gpus()[0])) or [declared_nodes[address] for address in declared_gpus]
    assigned_nodes = [gpu_nodes[index] for index in _parse_assigned_gpus(environ) if index < len(gpu_nodes)]
    has_gpu_list = any(name in environ for name in _GPU_LIST_VARIABLES)
    if not assigned_nodes and has_gpu_list and len(set(gpu_nodes)) > 1:
        return {}, ()  # a list of UUIDs does not say which GPUs it selects
    job_nodes = tuple(assigned_nodes or gpu_nodes)
    if not job_nodes:
        return {}, ()
    # NCCL attaches an interface without a PCI device to the first CPU of its topology.
    first_node = next(iter(declared_nodes.values()), job_nodes[0])
    interface_nodes = {name: node or first_node for name, node in interface_nodes.items()}
    return (interface_nodes, job_nodes) if len({*interface_nodes.values(), *job_nodes}) > 1 else ({}, ())


def read_gids(port: RdmaPort) -> tuple[Gid, ...]:
    """Return the non-empty entries in the GID table of `port`. It has hundreds, so only the prober reads it."""
    directory = ROOT / "sys/class/infiniband" / port.device / "ports" / str(port.number)
    gids = []
    for index in range(_MAX_GID_COUNT):
        text = read_text_or_empty(directory / f"gids/{index}")
        if not text.removeprefix("fe80").strip("0:"):
            continue
        address = ipaddress.IPv6Address(text)
        roce_version = 0
        if port.is_roce:
            roce_version = 2 if read_text_or_empty(directory / f"gid_attrs/types/{index}") == "RoCE v2" else 1
        gids.append(Gid(index, str(address.ipv4_mapped or address), roce_version))
    return tuple(gids)


def _read_port(directory: Path, declared_switches: _SwitchesByAddress) -> RdmaPort:
    """Read the port whose sysfs directory is `directory`."""
    device_directory = directory.parents[1]
    pci_symlink = device_directory / "device"
    driver_symlink = pci_symlink / "driver"
    # A container's sysfs often shows all of the host's adapters, while it has device files for some or none.
    device_files = [entry.name for entry in pci_symlink.glob("infiniband_verbs/uverbs*")] or ["uverbs*"]
    has_device_file = any(_matches_any_path(f"dev/infiniband/{name}") for name in device_files)
    location = PciLocation()
    if pci_symlink.is_symlink():
        location = _read_pci_location(pci_symlink.resolve(), declared_switches)
    return RdmaPort(
        device=device_directory.name,
        number=int(directory.name),
        state=read_text_or_empty(directory / "state").rpartition(" ")[2],  # "4: ACTIVE"
        link_layer=read_text_or_empty(directory / "link_layer") or "InfiniBand",
        gbit=_read_leading_number(directory / "rate"),
        driver=driver_symlink.resolve().name if driver_symlink.exists() else "",
        pci=location.address,
        unusable_reason="" if has_device_file else "there is no device file for it in /dev/infiniband",
        location=location,
    )


def _find_gpus() -> tuple[list[Path], bool]:
    """Return the GPUs' sysfs directories, and whether NVSwitches connect the GPUs."""
    gpu_directories = []
    has_nvswitch = _matches_any_path("proc/driver/nvidia-nvswitch/devices/*")
    for directory in sorted(ROOT.glob("sys/bus/pci/devices/*")):
        vendor_id = read_text_or_empty(directory / "vendor")
        if vendor_id not in (_NVIDIA_VENDOR_ID, _AMD_VENDOR_ID):
            continue
        pci_class = read_text_or_empty(directory / "class")[:6]
        if pci_class in _GPU_PCI_CLASSES:
            gpu_directories.append(directory)
        if vendor_id == _NVIDIA_VENDOR_ID and (
            pci_class == _NVSWITCH_PCI_CLASS or read_text_or_empty(directory / "device") in _HGX_BLACKWELL_DEVICE_IDS
        ):
            has_nvswitch = True
    return gpu_directories, has_nvswitch


def _parse_assigned_gpus(environ: Mapping[str, str]) -> tuple[int, ...]:
    """Return the shortest list of GPU indexes that Slurm's or CUDA's variables in `environ` give."""
    values = (environ.get(name, "") for name in _GPU_LIST_VARIABLES)
    index_lists = [tuple(map(int, value.split(","))) for value in values if re.fullmatch(r"\d\d?(, ?\d\d?)*", value)]
    return min(index_lists, key=len, default=())


def _read_pci_location(directory: Path, declared_switches: _SwitchesByAddress) -> PciLocation:
    """Read the location of the PCI device at `directory`. An entry in `declared_switches` overrides sysfs."""
    # The path names a root port, then the upstream and downstream port of each switch, and then the device.
    path_addresses = re.findall(rf"/({_PCI_ADDRESS})", str(directory.resolve()))
    upstream_ports = tuple(path_addresses[1:-1:2])
    lane_speed = _read_leading_number(directory / "max_link_speed")
    lane_count = _read_leading_number(directory / "max_link_width")
    return PciLocation(
        address=directory.name,
        switches=declared_switches.get(directory.name, upstream_ports),
        numa_node=read_text_or_empty(directory / "numa_node"),
        gbit=lane_speed * lane_count * _PCI_EFFICIENCY,
    )


def _read_topology_file(environ: Mapping[str, str]) -> _SwitchesByAddress:
    """Return the PCI switches that NCCL's topology file declares. Clouds supply it because a VM's sysfs has none."""
    switches_by_address = {}
    ancestors: list[str] = []
    for tag in re.findall(r"</?pci\b[^>]*>", _read_topology_xml(environ)):
        if bus_id := re.search(r'busid="([^"]*)"', tag):
            switches_by_address[bus_id[1].lower()] = tuple(ancestors)
            ancestors.append(bus_id[1])
        if tag.startswith("</") or tag.endswith("/>"):
            ancestors = ancestors[:-1]
    return switches_by_address


def _read_topology_xml(environ: Mapping[str, str]) -> str:
    """Return the text of NCCL's topology file under `environ` without its comments, or "" if there is none."""
    path = Path(environ.get("NCCL_TOPO_FILE") or ROOT / "run/nvidia-topologyd/virtualTopology.xml")
    return re.sub(r"(?s)<!--.*?-->", "", read_text_or_empty(path))


def _parse_declared_numa_nodes(xml: str) -> tuple[dict[str, str], list[str]]:
    """Return the NUMA node of each PCI address and interface name in the topology `xml`, and the GPUs' addresses."""
    numa_nodes, gpu_addresses = {}, []
    numa_node = ""
    for tag, attribute_text in re.findall(r"<(cpu|pci|net)\b([^>]*)>", xml):
        attributes = dict(re.findall(r'(\w+)="([^"]*)"', attribute_text))
        if tag == "cpu":
            numa_node = attributes.get("numaid", "")
        elif key := attributes.get("name") if tag == "net" else attributes.get("busid", "").lower():
            numa_nodes[key] = numa_node
            if attributes.get("class", "").startswith(_GPU_PCI_CLASSES):
                gpu_addresses.append(key)
    return numa_nodes, sorted(gpu_addresses)


def _read_leading_number(path: Path) -> float:
    """Return the number at the start of the file at `path`: 400 for "400 Gb/sec (4X NDR)", and 0 for "Unknown"."""
    match = re.match(r"\d+(\.\d+)?", read_text_or_empty(path))
    return float(match[0]) if match else 0.0


def _matches_any_path(pattern: str) -> bool:
    """Return whether the glob `pattern` matches a path under `ROOT`."""
    return any(glob.iglob(pattern, root_dir=ROOT))


def _read_memlock_limit() -> int | None:
    """Return how many bytes this process may lock, or None if it is unlimited or has CAP_IPC_LOCK."""
    import resource  # not available on Windows

    for line in read_text_or_empty(Path("/proc/self/status")).splitlines():
        if line.startswith("CapEff:") and int(line.split()[1], 16) & _CAP_IPC_LOCK:
            return None
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    return soft_limit if 0 <= soft_limit < _UNLIMITED_MEMLOCK_BYTES else None


def _generate_plugin_paths(environ: Mapping[str, str]) -> Iterator[str]:
    """Yield the paths that the dynamic linker would search, for each plugin file name that NCCL would try."""
    plugin_setting = environ.get("NCCL_NET_PLUGIN", "")
    if plugin_setting.lower() == "none":
        return
    file_names = [f"{stem}.so" for stem in _PLUGIN_STEMS]
    if plugin_setting:
        file_names = []
        for name in plugin_setting.split(","):
            file_names += [name, *(f"{stem}-{name}.so" for stem in _PLUGIN_STEMS)]
    directories = _list_library_directories(environ)
    for file_name in file_names:
        if "/" in file_name:
            yield file_name
        else:
            yield from (os.path.join(directory, file_name) for directory in directories)


def _list_library_directories(environ: Mapping[str, str]) -> list[str]:
    """Return the dynamic linker's search path under `environ`."""
    directories = list(filter(None, environ.get("LD_LIBRARY_PATH", "").split(":")))
    for config_file in ROOT.glob("etc/ld.so.conf.d/*.conf"):
        lines = map(str.strip, read_text_or_empty(config_file).splitlines())
        directories += [line for line in lines if line.startswith("/")]
    return [*directories, *_SYSTEM_LIBRARY_DIRECTORIES]
