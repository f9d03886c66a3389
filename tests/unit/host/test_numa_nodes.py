"""The NUMA nodes of interfaces and GPUs, from a fake sysfs and from NCCL's topology file."""

import pytest

from netpick.host import fabric
from tests.support.cpu_sockets import build_topology_xml

NAMES = ["eth0", "eth1", "bond0"]


@pytest.fixture
def two_socket_sysfs(tmp_path, monkeypatch):
    """Create a sysfs with one NIC and one GPU on each of two NUMA nodes."""
    monkeypatch.setattr(fabric, "ROOT", tmp_path)
    for index in range(2):
        nic, gpu = (tmp_path / f"sys/bus/pci/devices/0000:{index}{slot}:00.0" for slot in range(2))
        for directory, vendor, pci_class in ((nic, "0x8086", "0x020000"), (gpu, "0x10de", "0x030200")):
            directory.mkdir(parents=True)
            for name, value in {"vendor": vendor, "class": pci_class, "numa_node": index}.items():
                (directory / name).write_text(f"{value}\n")
        interface_directory = tmp_path / f"sys/class/net/eth{index}"
        interface_directory.mkdir(parents=True)
        (interface_directory / "device").symlink_to(nic)


@pytest.mark.usefixtures("two_socket_sysfs")
@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({}, ({"eth0": "0", "eth1": "1", "bond0": "0"}, ("0", "1"))),
        ({"CUDA_VISIBLE_DEVICES": "1"}, ({"eth0": "0", "eth1": "1", "bond0": "1"}, ("1",))),
        ({"CUDA_VISIBLE_DEVICES": "GPU-8932f937"}, ({}, ())),
    ],
)
def test_sysfs_locates_interfaces_and_assigned_gpus(environ, expected):
    assert fabric.read_numa_nodes(environ, NAMES) == expected


def test_the_topology_file_locates_devices_that_sysfs_lacks(tmp_path, monkeypatch):
    monkeypatch.setattr(fabric, "ROOT", tmp_path)
    path = tmp_path / "topology.xml"
    path.write_text(build_topology_xml(["eth0", "eth1"], remote_names=["eth0"]))
    expected = ({"eth0": "1", "eth1": "0", "bond0": "0"}, ("0",))
    assert fabric.read_numa_nodes({"NCCL_TOPO_FILE": str(path)}, NAMES) == expected
