"""Generates the files under /sys and /dev that NCCL and netpick read on a simulated machine."""

import os
from pathlib import PurePosixPath

from tests.support.adapters.machines import PciSlot

TOPOLOGY_FILE = "sys/topology.xml"
_NVIDIA, _MELLANOX = "0x10de", "0x15b3"
_GPU, _NVSWITCH, _ADAPTER, _BRIDGE = "0x030200", "0x068000", "0x020700", "0x060400"
_SPEED = "32.0 GT/s PCIe"


class Symlink(str):
    """The target of a symbolic link, relative to the root of the tree."""


def build_tree(machine, node):
    """Return the content of each file of `machine`, by path. `node` makes its GUIDs and addresses unique."""
    tree = {TOPOLOGY_FILE: _build_topology_xml(machine)}
    if machine.gpu_direct:
        tree["sys/kernel/mm/memory_peers/nv_mem/version"] = "1"
    for gpu in machine.gpus:
        _add_pci_device(tree, machine, gpu, _GPU, _NVIDIA, machine.model)
    if machine.nvswitch and machine.model == "0x2330":
        _add_pci_device(tree, machine, PciSlot("0000:e0:00.0"), _NVSWITCH, _NVIDIA)
    cards = [adapter.slot.address[:-2] for adapter in machine.adapters]
    for index, adapter in enumerate(machine.adapters):
        device = f"sys/class/infiniband/{adapter.name}"
        pci_directory = _add_pci_device(tree, machine, adapter.slot, _ADAPTER, _MELLANOX, lanes=adapter.lanes)
        tree |= {f"{device}/device": Symlink(pci_directory), f"dev/infiniband/uverbs{index}": ""}
        tree[f"{device}/sys_image_guid"] = f"{node + 1:x}{cards.index(cards[index]):02x}"
        tree[f"{pci_directory}/infiniband_verbs/uverbs{index}/ibdev"] = adapter.name
        tree[f"sys/class/infiniband_verbs/uverbs{index}/ibdev"] = adapter.name
        tree |= {f"{device}/ports/1/{name}": text for name, text in _build_port_files(adapter, node, index).items()}
    return tree


def write_tree(root, tree):
    for name, text in tree.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(text, Symlink):
            path.symlink_to(os.path.relpath(root / text, path.parent))
        else:
            path.write_text(text + "\n")


def _build_port_files(adapter, node, adapter_index):
    tree = {"state": "4: ACTIVE" if adapter.is_up else "1: DOWN", "rate": f"{adapter.gbit} Gb/sec"}
    tree["link_layer"] = "Ethernet" if adapter.roce else "InfiniBand"
    tree["gids/0"] = f"fe80:0000:0000:0000:0200:0000:{node + 1:04x}:{adapter_index + 1:04x}"
    if adapter.roce:
        tree["gids/1"] = "0000:" * 5 + f"ffff:0a00:{adapter.subnet:02x}{(32 * node + adapter_index + 1) % 256:02x}"
        tree["gid_attrs/types/0"] = tree["gid_attrs/types/1"] = "RoCE v2"
    return tree


def _add_pci_device(tree, machine, slot, pci_class, vendor, model="0x0000", lanes=16):
    """Add the device at `slot` and its switches to `tree`, each behind its own bridge, and return its directory."""
    chain = [*(() if machine.has_flat_sysfs else slot.switches), slot.address]
    directory = PurePosixPath(f"sys/devices/pci{chain[0][:7]}")
    tree[f"sys/devices/system/node/node{slot.socket}/cpumap"] = "ffffffff"
    for address in chain:
        bus, is_switch = address[:7], address != slot.address
        bridge = directory / f"{bus}:1f.0"
        directory = bridge / address
        link = {"max_link_speed": _SPEED, "max_link_width": "16" if is_switch else str(lanes)}
        attributes = {"class": _BRIDGE, "vendor": _MELLANOX} if is_switch else {"class": pci_class, "vendor": vendor}
        attributes |= {"device": "0x0000" if is_switch else model, "numa_node": str(slot.socket)}
        attributes |= {"subsystem_vendor": "0x0000", "subsystem_device": "0x0000", "subsystem": Symlink("sys/bus/pci")}
        tree |= {f"{bridge}/{name}": text for name, text in link.items()}
        tree |= {f"{directory}/{name}": text for name, text in (link | attributes).items()}
        tree[f"{bridge}/pci_bus/{bus}/cpuaffinity"] = "ffffffff"
        tree[f"sys/class/pci_bus/{bus}"] = Symlink(f"{bridge}/pci_bus/{bus}")
        tree[f"sys/bus/pci/devices/{address}"] = Symlink(directory)
    return str(directory)


def _build_topology_xml(machine):
    """Return NCCL's topology file. It always lists the CPUs, or NCCL would read those of the test host."""

    def format_pci_tag(address, pci_class, children=None):
        ids = 'vendor="0x0" device="0x0" subsystem_vendor="0x0" subsystem_device="0x0"'
        tag = f'<pci busid="{address}" class="{pci_class}" {ids} link_speed="{_SPEED}" link_width="16"'
        return f"{tag}/>" if children is None else f"{tag}>{children}</pci>"

    devices = [(gpu, _GPU) for gpu in machine.gpus] + [(adapter.slot, _ADAPTER) for adapter in machine.adapters]
    cpus = ""
    for socket in (0, 1):
        tags_by_switch = {}
        for slot, pci_class in devices:
            if machine.has_flat_sysfs and slot.switches and slot.socket == socket:
                tags_by_switch.setdefault(slot.switches[0], []).append(format_pci_tag(slot.address, pci_class))
        switches = "".join(
            format_pci_tag(f"ffff{switch[4:]}", _BRIDGE, "".join(tags)) for switch, tags in tags_by_switch.items()
        )
        model = 'arch="x86_64" vendor="GenuineIntel" familyid="6" modelid="143"'
        cpus += f'<cpu numaid="{socket}" affinity="ffffffff" {model}>{switches}</cpu>'
    return f'<system version="1">{cpus}</system>'
