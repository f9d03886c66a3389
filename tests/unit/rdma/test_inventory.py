"""Reading a node's RDMA inventory from a simulated sysfs, and starting the prober on it."""

import contextlib
import os
import sys

import psutil
import pytest

from netpick import rdma
from netpick.host import fabric
from netpick.model.rdma import Gid
from netpick.net.event_loop import EventLoop
from netpick.rdma import prober
from netpick.selection.rdma import rules
from tests.support.fabrics import FakeFabric, make_rails


@pytest.fixture
def read_fake_node(tmp_path, monkeypatch):
    """Return a function that writes `files` under a temporary root, and reads a node's RDMA inventory from there."""
    monkeypatch.setattr(fabric, "ROOT", tmp_path)

    def read_node(files, **environ):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        return rdma.add_inventory(FakeFabric(1, make_rails(0)).make_nodes()[0], environ)

    return read_node


def test_ports_are_read_from_sysfs(read_fake_node):
    files = {"dev/infiniband/uverbs0": ""}
    for i, name in enumerate(("mlx5_bond_0", "mlx5_2")):
        port = f"sys/class/infiniband/{name}/ports/1"
        files |= {f"{port}/state": "4: ACTIVE", f"{port}/link_layer": "Ethernet", f"{port}/rate": "200 Gb/sec (4X HDR)"}
        files |= {f"{port}/gids/0": "0000:" * 7 + "0000", f"{port}/gids/1": "fe80:" + "0000:" * 6 + "0000"}
        files |= {f"{port}/gids/11": "0000:" * 5 + "ffff:0a01:0002", f"{port}/gid_attrs/types/11": "RoCE v2"}
        files[f"sys/class/infiniband/{name}/device/infiniband_verbs/uverbs{i}/dev"] = ""
    node = read_fake_node(files)
    (port,) = rules.list_usable_ports(node)  # only one of the two has a device file
    assert (port.name, port.link_layer, port.gbit) == ("mlx5_bond_0", "Ethernet", 200)
    assert fabric.read_gids(port) == (Gid(11, "10.1.0.2", 2),)
    assert node.rdma.active_devices == ("mlx5_2", "mlx5_bond_0")


def test_another_verbs_library_is_not_probed(read_fake_node):
    node = read_fake_node({"sys/class/infiniband/mlx5_0/ports/1/state": "4: ACTIVE"}, NCCL_IBVERBS_LIB="/x.so")
    assert "NCCL_IBVERBS_LIB" in node.rdma.inventory.probe_error


@pytest.mark.parametrize(("environ", "expected"), [({}, True), ({"NCCL_MNNVL_ENABLE": "0"}, False)])
def test_imex_channel_indicates_multi_node_nvlink(read_fake_node, environ, expected):
    files = {"sys/class/infiniband/mlx5_0/ports/1/state": "4: ACTIVE", "dev/nvidia-caps-imex-channels/channel0": ""}
    assert read_fake_node(files, **environ).rdma.inventory.multi_node_nvlink == expected


@pytest.mark.parametrize(
    ("file", "plugin_setting", "is_found"),
    [
        ("path/libnccl-net.so", "", True),
        ("path/librccl-net.so", "", True),
        ("linker/libnccl-net-ofi.so", "spcx,ofi", True),
        ("path/libother.so", "libother.so", True),
        ("path/libnccl-net.so", "None", False),
        ("path/libnccl-net.so", "spcx", False),
        ("elsewhere/libnccl-net.so", "", False),
    ],
)
def test_plugin_search_follows_the_dynamic_linker(read_fake_node, tmp_path, file, plugin_setting, is_found):
    files = {file: "", "etc/ld.so.conf.d/nccl.conf": f"# a comment\n{tmp_path}/linker"}
    node = read_fake_node(files, LD_LIBRARY_PATH=f"/none:{tmp_path}/path", NCCL_NET_PLUGIN=plugin_setting)
    assert node.rdma.inventory.plugin_file == (str(tmp_path / file) if is_found else "")


@pytest.mark.parametrize(
    ("package_source", "unusable_reason", "probe_error"),
    [
        ("raise ImportError('could not load libibverbs.so.1')", "there is no libibverbs", ""),
        ("raise ImportError('a damaged wheel')", "", "a damaged wheel"),
        ("import os; os.abort()", "", "the probe crashed"),
        ("import time; time.sleep(99)", "", "the probe hung"),
        (None, "", "the Python package ibverbs is not installed"),
    ],
)
def test_missing_libibverbs_makes_ports_unusable_but_a_faulty_package_is_a_probe_error(
    read_fake_node, tmp_path, monkeypatch, package_source, unusable_reason, probe_error
):
    files = {"dev/infiniband/uverbs0": "", "sys/class/infiniband/mlx5_0/ports/1/state": "4: ACTIVE"}
    node = read_fake_node({**files, "site/ibverbs/__init__.py": package_source or ""})
    if "hung" in probe_error:
        monkeypatch.setattr(prober, "WORKER_TIMEOUT_S", 0.5)
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setitem(sys.modules, "ibverbs", None)
    if package_source:
        monkeypatch.delitem(sys.modules, "ibverbs")
    initial_children = psutil.Process().children()
    with contextlib.closing(EventLoop()) as loop:
        inventory = prober.VerbsProber(loop, os.environ).start(node.rdma.inventory)
    assert (inventory.ports[0].unusable_reason, inventory.probe_error) == (unusable_reason, probe_error)
    assert psutil.Process().children() == initial_children
