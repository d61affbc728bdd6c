"""Runs the CPU kernels' ARM build under qemu-user, as a device that the tests can use like any other.

An x86 Python cannot load that library. So callee.c loads it under qemu, and makes the calls that it is sent. Both
processes map one file at the same address, and every buffer lies in it, so pointers mean the same on both sides.
"""

import ctypes
import mmap
import os
import shlex
import shutil
import struct
import subprocess
import tempfile
from functools import cache
from itertools import count
from pathlib import Path

import numpy as np
import pytest

from engine.backends.cpu import abi
from engine.backends.cpu.device import CpuDevice
from engine.memory.host import HostBuffer
from engine.programs.operands import Matrix
from engine.units import GIB, round_up
from testkit.kernel_library import WARNINGS, build_kernels

COMPILER = shlex.split(os.environ.get("ARM_CC", "aarch64-linux-gnu-gcc"))
SYSTEM_ROOT = "/usr/aarch64-linux-gnu"  # Where Debian puts the cross compiler's libc.
WITH_DOT_PRODUCT, WITHOUT_DOT_PRODUCT = "cortex-a76", "cortex-a53"
SHARED_BYTES = 16 * GIB  # Only addresses: the file is sparse.
_FREE_ADDRESSES = count(1 << 44, SHARED_BYTES)  # Far from all that Linux or qemu maps unasked.


@cache
def _build():
    if not (shutil.which(COMPILER[0]) and shutil.which("qemu-aarch64")):
        pytest.fail("needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user", pytrace=False)
    folder = tempfile.TemporaryDirectory()
    build_kernels(COMPILER, Path(folder.name))
    source = Path(__file__).with_name("callee.c")
    subprocess.run([*COMPILER, *WARNINGS, source, "-ldl", "-o", f"{folder.name}/callee"], check=True)
    return folder


@cache
def _symbol_bytes(library):
    listing = subprocess.check_output(["nm", "--dynamic", "--defined-only", "--portability", library], text=True)
    return {name: int(size, 16) for name, _, _, size in map(str.split, listing.splitlines())}


class SharedMemory:
    """A file that is mapped at an address which the other process has free too. It is reused once it is all free."""

    def __init__(self):
        self.descriptor, self.address = os.memfd_create("arm"), next(_FREE_ADDRESSES)
        os.ftruncate(self.descriptor, SHARED_BYTES)
        self.mmap_arguments = self.address, SHARED_BYTES, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED
        self.mmap_arguments += self.descriptor, 0
        libc = ctypes.CDLL(None)
        libc.mmap.restype = ctypes.c_long
        assert libc.mmap(*map(ctypes.c_long, self.mmap_arguments)) == self.address
        self._bytes = np.frombuffer((ctypes.c_uint8 * SHARED_BYTES).from_address(self.address), np.uint8)
        self._end = self._pieces = 0

    def take(self, nbytes):
        start, self._end = self._end, round_up(self._end + nbytes, mmap.PAGESIZE)
        assert self._end <= SHARED_BYTES
        self._pieces += 1
        self._bytes[start : start + nbytes] = 0
        return self._bytes[start : start + nbytes]

    def give_back(self, pieces):
        self._pieces -= pieces
        if not self._pieces:
            self._end = 0


class SharedBuffer(HostBuffer):
    def __init__(self, memory, nbytes):
        self._memory, self.bytes = memory, memory.take(nbytes)
        self._mapping, self.address = self.bytes, self.bytes.ctypes.data

    def free(self):
        self._memory.give_back(1)


class ArmLibrary:
    """Stands in for the library that abi.load_library returns, on the processor that qemu calls `processor`."""

    def __init__(self, processor):
        folder, self.memory, self._copies = _build().name, SharedMemory(), 0
        command = ["qemu-aarch64", "-cpu", processor, "-L", SYSTEM_ROOT, f"{folder}/callee", f"{folder}/kernels.so"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [self.memory.descriptor]}
        self._process = subprocess.Popen(command, **pipes)
        assert self._call("mmap", *self.memory.mmap_arguments) == self.memory.address
        self._native = abi.load_library()
        self._handle = self._native._handle  # So abi.fill_grid fills the native library's grid, for `copy_grid`.

    def kernels_for(self, name):
        return self._call("kernels_for", name + b"\0")

    def pool_open(self, kernels, threads):
        return self._call("pool_open", kernels, threads)

    def pool_run(self, pool, records, op_count, step):
        copy = abi.Step.from_buffer_copy(step)
        # ctypes lists the objects that a struct points to by the field's number, in hexadecimal.
        for field, data in step._objects.items():
            setattr(copy, step._fields_[int(field, 16)][0], self.share(data))
        return self._call("pool_run", pool, bytes(records), op_count, bytes(copy)) & 0xFF

    def pool_close(self, pool):
        self._call("pool_close", pool)
        self._process.communicate()
        os.ftruncate(self.memory.descriptor, 0)
        os.close(self.memory.descriptor)

    def interleave(self, *arguments):
        self._call("interleave", *arguments)

    def copy_grid(self, block_type):
        name = f"grid_{block_type.name.lower()}"
        grid = bytes((ctypes.c_uint8 * _symbol_bytes(self._native._name)[name]).in_dll(self._native, name))
        self._call("memcpy", self._call("dlsym", self._call(""), name.encode() + b"\0"), grid, len(grid))

    def share(self, data):
        """Copy bytes to the shared memory, where they last until the end of the next call. Return their address."""
        copy = self.memory.take(len(data))
        copy[:] = np.frombuffer(data, np.uint8)
        self._copies += 1
        return copy.ctypes.data

    def _call(self, name, *arguments):
        values = [self.share(each) if isinstance(each, bytes) else each for each in arguments]
        self._process.stdin.write(struct.pack("32s6q", name.encode(), *values, *[0] * (6 - len(values))))
        self._process.stdin.flush()
        reply = self._process.stdout.read(8)
        assert reply, f"qemu ended with status {self._process.wait()} in {name}"
        self.memory.give_back(self._copies)
        self._copies = 0
        return struct.unpack("q", reply)[0]


class ArmDevice(CpuDevice):
    """Has the kernels that Parkade would choose on `processor`."""

    def __init__(self, threads, processor=WITH_DOT_PRODUCT, *, beside_card=False):
        super().__init__(threads, library=ArmLibrary(processor), beside_card=beside_card)
        self.loading_threads = 1

    def allocate(self, lease):
        return SharedBuffer(self._library.memory, lease.nbytes)

    def upload(self, weight, slices, buffer):
        if not isinstance(weight, Matrix):
            super().upload(weight, slices, buffer)
            return
        rows = np.concatenate([each.copy() for each in slices])
        shared = self._library.memory.take(rows.size).reshape(rows.shape)
        shared[:] = rows
        super().upload(weight, [shared], buffer)
        self._library.memory.give_back(1)
        if weight.type.has_grid:
            self._library.copy_grid(weight.type)
