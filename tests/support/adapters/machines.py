"""Simulated machines with GPUs and RDMA adapters. The PCI trees follow vendors' diagrams, not real hardware."""

from msgspec import Struct
from msgspec.structs import replace

STORAGE_SUBNET, DISCONNECTED = 100, 200  # subnets; rail n has subnet n
H100, B200 = "0x2330", "0x2901"


class PciSlot(Struct, frozen=True):
    address: str
    socket: int = 0
    switches: tuple = ()


class Adapter(Struct, frozen=True):
    name: str
    slot: PciSlot
    subnet: int  # the subnet to which it should be cabled
    gbit: int = 400
    roce: bool = False
    is_up: bool = True
    lanes: int = 16


class Machine(Struct, frozen=True):
    gpus: tuple
    adapters: tuple
    rank_count: int = 0  # the ranks use the first GPUs; 0 means one rank per GPU
    nvswitch: bool = False
    gpu_direct: bool = True
    model: str = H100
    has_flat_sysfs: bool = False  # a VM, whose PCI switches appear only in a topology file

    def with_adapters(self, *names, **changes):
        changed = (replace(adapter, **changes) if adapter.name in names else adapter for adapter in self.adapters)
        return replace(self, adapters=tuple(changed))

    def with_ports_down(self, *names):
        return self.with_adapters(*names, is_up=False)


def make_slot(bus, socket=0, switch=None, function=0):
    return PciSlot(f"0000:{bus:02x}:00.{function}", socket, () if switch is None else (f"0000:{switch:02x}:00.0",))


def make_card(names, bus, socket=0, switch=None, subnet=STORAGE_SUBNET, **overrides):
    return [Adapter(name, make_slot(bus, socket, switch, i), subnet, **overrides) for i, name in enumerate(names)]


def make_board(rails, other_adapters=(), gpus=8, gpus_per_switch=1, gbit=400, roce=False, **overrides):
    """Return a machine with `gpus` on PCI switches, half per socket, and `rails` spread evenly over the switches."""

    def make_slot_near_gpu(gpu, offset):
        first_gpu = gpu - gpu % gpus_per_switch
        return make_slot(0x10 + 0x18 * gpu + offset, 2 * gpu // gpus, 0x10 + 0x18 * first_gpu)

    adapters = [
        Adapter(name, make_slot_near_gpu(i * gpus // len(rails), 2), i, gbit, roce) for i, name in enumerate(rails)
    ]
    by_address = sorted([*adapters, *other_adapters], key=lambda adapter: adapter.slot.address)
    return Machine(
        tuple(make_slot_near_gpu(gpu, 4) for gpu in range(gpus)), tuple(by_address), **{"nvswitch": True, **overrides}
    )


def make_mlx5_names(*numbers):
    return [f"mlx5_{number}" for number in numbers]


def make_dgx_h100(storage_gbit=400, **overrides):
    """Return a machine with eight rails, and a storage card on each socket."""
    port_options = {"gbit": storage_gbit, "roce": overrides.get("roce", False)}
    storage_ports = [
        *make_card(make_mlx5_names(1, 2), 0x20, 0, **port_options),
        *make_card(make_mlx5_names(7, 8), 0x80, 1, **port_options),
    ]
    return make_board(make_mlx5_names(0, 3, 4, 5, 6, 9, 10, 11), storage_ports, **overrides)


def make_ndv5(**overrides):
    """Return an Azure VM. Its accelerated networking is a ninth RDMA adapter, which reaches no peer."""
    frontend_ports = make_card(["mlx5_an0"], 0xF0, subnet=DISCONNECTED, gbit=100, roce=True)
    return make_board([f"mlx5_ib{i}" for i in range(8)], frontend_ports, has_flat_sysfs=True, **overrides)


def make_hgx_b200(**overrides):
    """Return an HGX B200. Four ports of one card manage the NVSwitches, and reach no peer."""
    management_ports = make_card(make_mlx5_names(0, 1, 2, 3), 0x05, subnet=DISCONNECTED, gbit=100)
    return make_board(make_mlx5_names(4, 7, 8, 9, 10, 13, 14, 15), management_ports, model=B200, **overrides)


def make_spark(first_cable, second_cable):
    """Return a DGX Spark. Each of its two connectors appears on two x4 PCI links, so each cable has two subnets."""
    adapters = [
        Adapter(
            f"roce{link}s0f{port}",
            PciSlot(f"000{2 * link_index}:01:00.{port}"),
            2 * cable + link_index,
            200,
            True,
            lanes=4,
        )
        for link_index, link in enumerate(("p1", "P2p1"))
        for port, cable in enumerate((first_cable, second_cable))
    ]
    return Machine((PciSlot("000f:01:00.0"),), tuple(adapters), gpu_direct=False)


def make_spark_ring(node_count):
    return [make_spark(i, (i + 1) % node_count) for i in range(node_count)]


def make_server(adapters, gpus=1, **overrides):
    """Return a machine without PCI switches. With several `gpus`, half are on each socket."""
    return Machine(tuple(make_slot(0xA0 + 4 * i, 2 * i // gpus) for i in range(gpus)), tuple(adapters), **overrides)
