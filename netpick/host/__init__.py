"""Reads this node's interfaces, settings, limits, RDMA devices and versions. Accesses only the local system."""

import contextlib
import hashlib
import os
import re
import socket
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

import psutil

from netpick.host import interfaces, pod, resources, settings
from netpick.host.files import read_text_or_empty
from netpick.model import Node
from netpick.model.node_parts import AddressLookups, NodeOptions, ResourceLimits, TcpSettings
from netpick.node_name import get_node_name
from netpick.options import Options

_GPU_DEVICE_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA, AMD, WSL
_PACKAGE_METADATA_NAME = re.compile(r"(?P<name>torch|nvidia_nccl_cu\d+)-(?P<version>[^-]+)(-.*)?\.(dist|egg)-info")


def describe_node(environ: Mapping[str, str], options: Options) -> Node:
    """Return what this node reports to the leader, except for the fields that need probes or name lookups."""
    versions = _read_package_versions() | _read_preloaded_version()
    nccl_version = versions.get("NCCL", "")
    local_interfaces = interfaces.list_interfaces()
    soft_limit, hard_limit = resources.get_open_file_limits()
    has_gpu = _has_gpu(environ)
    return Node(
        name=get_node_name(),
        interfaces=local_interfaces,
        machine_id=_hash_identifier(_get_boot_id()),
        limits=ResourceLimits(
            cpu_count=os.cpu_count() or 1,
            usable_cores=resources.count_usable_cores(),
            open_files=soft_limit,
            max_open_files=hard_limit,
            available_tasks=resources.count_available_tasks() if has_gpu or options.backend == "nccl" else 0,
        ),
        options=NodeOptions(
            streams=options.streams if isinstance(options.streams, int) else 0,
            auto_streams=options.streams == "auto",
            min_gbit=options.min_gbit,
            interface_patterns=options.interfaces,
        ),
        pci_vendors=resources.read_cloud_vendors(interface.name for interface in local_interfaces if interface.is_up),
        system="Windows" if sys.platform == "win32" else os.uname().sysname,
        tcp=TcpSettings(
            port_range="-".join(read_text_or_empty(Path("/proc/sys/net/ipv4/ip_local_port_range")).split()),
            probes_mtu=read_text_or_empty(Path("/proc/sys/net/ipv4/tcp_mtu_probing")) in ("1", "2"),
        ),
        lookups=AddressLookups(master_addr=environ.get("MASTER_ADDR")),
        pod=pod.describe_pod(environ),
        settings=settings.read_backend_settings(environ, nccl_version),
        has_torchcomms=_has_torchcomms(),
        typos=settings.find_typos(environ, nccl_version),
        has_gpu=has_gpu,
        versions=versions,
    )


def get_node_identity() -> str:
    """Return an id that is equal for all processes in one network namespace on one booted kernel.

    It does not depend on the host name, which may differ between those processes.
    """
    namespace = ""
    with contextlib.suppress(OSError):
        namespace = os.readlink("/proc/self/ns/net")
    # Machines restored from one snapshot share a boot id, but their MAC addresses differ.
    return _hash_identifier(f"{_get_boot_id()} {namespace} {_get_first_mac_address()}")


def _get_boot_id() -> str:
    """Return the kernel's boot id, or the host name on a system that has none."""
    return read_text_or_empty(Path("/proc/sys/kernel/random/boot_id")) or socket.gethostname()


def _get_first_mac_address() -> str:
    """Return the first nonzero MAC address in the order of interface indices, or "" if there is none."""
    with contextlib.suppress(OSError):
        entries_by_interface = psutil.net_if_addrs()
        for _, name in sorted(socket.if_nameindex()):
            for entry in entries_by_interface.get(name, []):
                if entry.family == psutil.AF_LINK and entry.address.strip("0:"):
                    return entry.address
    return ""


def _hash_identifier(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def _has_gpu(environ: Mapping[str, str]) -> bool:
    """Return whether NCCL can use a GPU, without initializing CUDA, which takes seconds and breaks a later fork."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and not distributed.is_nccl_available():
        return False
    return environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and any(map(os.path.exists, _GPU_DEVICE_FILES))


def _has_torchcomms() -> bool:
    """Return whether torchcomms is installed. If it is, importing torch.distributed has imported it."""
    return "torchcomms" in sys.modules if "torch.distributed" in sys.modules else bool(find_spec("torchcomms"))


def _read_package_versions() -> dict[str, str]:
    """Return the versions of "torch" and "NCCL", from the loaded torch or else from the package metadata."""
    torch = sys.modules.get("torch")
    if torch is None:
        # A package in an earlier directory shadows the others. Importing importlib.metadata would take 45 ms.
        paths = (path for directory in reversed(sys.path) for path in sorted(Path(directory).glob("[nt]*-info")))
        matches = filter(None, (_PACKAGE_METADATA_NAME.match(path.name) for path in paths))
        return {"torch" if match["name"] == "torch" else "NCCL": match["version"] for match in matches}
    versions = {"torch": str(torch.__version__)}
    if torch.distributed.is_nccl_available():
        versions["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()[:3]))
    return versions


def _read_preloaded_version() -> dict[str, str]:
    """Return the version of an "NCCL" in LD_PRELOAD, which replaces the one that torch was built with."""
    if "ccl" not in os.environ.get("LD_PRELOAD", ""):
        return {}
    import ctypes  # slow to import, and few jobs preload NCCL

    code = ctypes.c_int()
    get_version = getattr(ctypes.CDLL(None), "ncclGetVersion", None)
    if get_version is None or get_version(ctypes.byref(code)):
        return {}
    return {"NCCL": f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"}
