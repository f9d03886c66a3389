"""Builds the NCCL topology file of a machine with two CPU sockets and one GPU."""

_CPU = '<cpu numaid="{}" affinity="ffffffff" arch="x86_64" vendor="GenuineIntel" familyid="6" modelid="143">{}</cpu>'
_PCI = (
    '<pci busid="0000:{:02x}:00.0" class="{}" vendor="{}" device="0x2330" subsystem_vendor="0x0" '
    'subsystem_device="0x0" link_speed="32.0 GT/s PCIe" link_width="16">{}</pci>'
)
_GPU_BUS = 0xF0  # as in nccl/one_gpu.xml


def build_topology_xml(interface_names, remote_names):
    """Return a topology with `remote_names` on socket 1, and the GPU and the other `interface_names` on socket 0."""
    devices = [_PCI.format(_GPU_BUS, "0x030200", "0x10de", ""), ""]
    for bus, name in enumerate(interface_names, start=0x10):
        devices[name in remote_names] += _PCI.format(bus, "0x020000", "0x8086", f'<nic><net name="{name}"/></nic>')
    return f'<system version="1">{_CPU.format(0, devices[0])}{_CPU.format(1, devices[1])}</system>'
