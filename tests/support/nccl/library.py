"""Loads a release of NCCL, and replaces the functions that need a GPU.

CUDA's runtime is linked into the library, so LD_PRELOAD cannot replace it. The wheels keep their symbol table,
which gives each function's address, so this module overwrites its first instruction with a jump, in this process only.
"""

import ctypes
import functools
import hashlib
import mmap
import os
import platform
import re
import shutil
import struct
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

RELEASES = ("newest", "2.21.5")
_SOURCE_DIRECTORY = Path(__file__).parent
_CACHE_DIRECTORY = _SOURCE_DIRECTORY.parents[2] / ".cache/nccl"
_SHT_SYMTAB = 2  # ELF section types
_SHT_RELA = 4
_BUSY_WAIT_FUNCTIONS = ("accept", "recv", "send", "sched_yield")
libc = ctypes.CDLL(None, use_errno=True)


class NcclError(Exception):
    """NCCL failed or stalled."""


@dataclass(frozen=True)
class Gpus:
    """The GPUs that the stub reports to this process."""

    bus_ids: tuple = ("0000:f0:00.0",)  # as in one_gpu.xml
    current: int = 0
    machine: int = 0  # makes the UUIDs differ between machines
    compute_capability: int = 90
    nvswitch: bool = False
    gpu_direct: bool = False


def get_library_path(release):
    return _CACHE_DIRECTORY / release / "libnccl.so.2"


def get_skip_reason(releases=RELEASES):
    """Return why `releases` cannot run on this machine, or None if they can."""
    if platform.machine() != "x86_64":
        return "NCCL runs without a GPU only on x86-64"
    if not shutil.which("cc"):
        return "install gcc and libc6-dev"
    if not all(get_library_path(release).exists() for release in releases):
        return "run tests/support/get-nccl.sh"
    return None


@functools.cache
def get_version(release):
    """Return the version of `release`, such as "2.21.5"."""
    code = ctypes.c_int()
    ctypes.CDLL(get_library_path(release)).ncclGetVersion(ctypes.byref(code))
    return f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"


def build_shared_library(*sources, flags=()):
    """Compile the C files in `sources` and return the library's path. It is cached until they or `flags` change."""
    digest = hashlib.sha256(repr([flags, *(source.read_bytes() for source in sources)]).encode()).hexdigest()
    target = _CACHE_DIRECTORY / "built" / f"{sources[0].stem}-{digest[:16]}.so"
    if not target.exists():
        target.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as build_directory:  # several ranks may build it at once
            subprocess.run(
                ["cc", "-shared", "-fPIC", "-O", "-o", f"{build_directory}/out", *sources, *flags], check=True
            )
            os.replace(f"{build_directory}/out", target)
    return target


@functools.cache
def load_library(release):
    """Return the `Library` for `release`. Loading does not initialize NCCL, so a parent may call this before it forks."""
    return Library(release)


class Library:
    """A loaded NCCL whose CUDA calls and busy-waiting calls are redirected to the stub."""

    def __init__(self, release):
        # NCCL opens NVML by this name, so it loads the stub for that too.
        # Without -Bsymbolic, the stub's calls to itself would go to the real CUDA runtime that torch has loaded.
        stub_path = build_shared_library(
            _SOURCE_DIRECTORY / "gpu.c",
            _SOURCE_DIRECTORY / "spin_sleep.c",
            flags=("-Wl,-soname,libnvidia-ml.so.1", "-Wl,-Bsymbolic"),
        )
        self.gpu_stub, self.api = ctypes.CDLL(stub_path), ctypes.CDLL(get_library_path(release))
        offsets, imports = _read_elf(get_library_path(release))
        base = _get_address(self.api.ncclGetVersion) - offsets["ncclGetVersion"]
        self.symbols = {name: base + offset for name, offset in offsets.items() if offset}
        for name, address in self.symbols.items():
            if re.fullmatch(r"cuda[A-Z]\w+", name):
                _patch_memory(address, _encode_jump(getattr(self.gpu_stub, name, self.gpu_stub.return_success)))
        for name in imports.keys() & _BUSY_WAIT_FUNCTIONS:
            _patch_memory(
                base + imports[name], struct.pack("<Q", _get_address(getattr(self.gpu_stub, f"sleeping_{name}")))
            )
        self.set_gpus(Gpus())

    def set_gpus(self, gpus):
        """Make the stub report `gpus`. Call this before NCCL first queries them."""
        bus_ids = (ctypes.c_char_p * len(gpus.bus_ids))(*(bus_id.encode() for bus_id in gpus.bus_ids))
        properties = (gpus.current, gpus.machine, gpus.compute_capability, gpus.nvswitch, gpus.gpu_direct)
        self.gpu_stub.set_gpus(bus_ids, len(bus_ids), *properties)

    def set_spin_sleep(self, microseconds):
        """Make NCCL sleep for `microseconds` instead of busy-waiting. With 0 it busy-waits, as in a real job."""
        ctypes.c_int.in_dll(self.gpu_stub, "spin_sleep_us").value = microseconds

    def call(self, name, *arguments):
        """Call the NCCL function `name`, and raise NcclError if it fails."""
        if code := getattr(self.api, name)(*arguments):
            raise NcclError(f"{name} returned {code}")


def _get_address(function):
    return ctypes.cast(function, ctypes.c_void_p).value


def _encode_jump(function):
    return b"\x48\xb8" + struct.pack("<Q", _get_address(function)) + b"\xff\xe0"  # mov rax, function; jmp rax


def _patch_memory(address, data):
    """Write `data` at `address`, after making its pages writable."""
    page = address - address % mmap.PAGESIZE
    access = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
    if libc.mprotect(ctypes.c_void_p(page), ctypes.c_size_t(address + len(data) - page), access):
        raise OSError(ctypes.get_errno(), "mprotect failed")
    ctypes.memmove(address, data, len(data))


def _read_elf(file):
    """Return the offset of each symbol in `file`, including hidden ones, and of each imported function's pointer."""
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as elf:
        table_offset, header_size, section_count = struct.unpack_from("<40xQ10xHH", elf)
        sections = [
            struct.unpack_from("<4xI16xQQI", elf, table_offset + index * header_size) for index in range(section_count)
        ]

        def read_section(index):
            _, start, length, _ = sections[index]
            return elf[start : start + length]

        def read_symbols(index):
            names = read_section(sections[index][3])
            entries = struct.iter_unpack("<I4xQ8x", read_section(index))
            return [(names[start : names.index(0, start)].decode(), offset) for start, offset in entries]

        offsets, imports = {}, {}
        for index, (section_type, _, _, linked_index) in enumerate(sections):
            if section_type == _SHT_SYMTAB:
                offsets.update(read_symbols(index))
            elif section_type == _SHT_RELA:
                table, entries = read_symbols(linked_index), struct.iter_unpack("<Q4xI8x", read_section(index))
                imports.update((table[symbol][0], offset) for offset, symbol in entries if symbol)
    if not offsets:
        raise NcclError(f"{file} has no symbol table")
    return offsets, imports
